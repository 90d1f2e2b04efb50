"""One pass over a map-style dataset."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from feedline.core.keys import derive
from feedline.data._engine import place_work
from feedline.data._epoch import Epoch
from feedline.data._fetch import DeviceFetcher, Job, MapFetcher, Skipped
from feedline.data._hooks import has_hooks
from feedline.data._lanes import Checkpoint
from feedline.data._orders import DrawnOrder, IteratedOrder, Order
from feedline.data._progress import Pass
from feedline.data._sampling import Sampling
from feedline.data._sources import Called
from feedline.execution.executor import WorkerDiedError
from feedline.execution.prefetch import RETRIES, Prefetcher

_ALWAYS_SKIPPABLE = 5  # So that one bad file does not end a trial run on a handful.
_NEVER = 1 << 62


def _state_of(run: Pass, lane: int) -> Any:
    return run.dataset_states()[lane] if run.lanes else None


def _revive(run: Pass, lane: int, job: Job) -> Job:
    return job[0], job[1], job[2], _state_of(run, lane)


def _ask_dataset(run: Pass, dataset: Any) -> None:
    run.lanes[0] = Checkpoint(snapshot={"dataset": copy.deepcopy(dataset.state_dict())})


class MapEpoch(Epoch):
    """Batch `k` goes to worker `k % workers`, as in torch, so that a generator which the dataset holds repeats."""

    _fetcher: MapFetcher

    @property
    def knows_its_end(self) -> bool:  # type: ignore[override]
        return Sampling.of(self._loader).draw is not None

    def _begin(self, run: Pass) -> None:
        loader, progress = self._loader, self._progress
        source, self._sampling = self._engine.plan(loader), Sampling.of(loader)
        placement = place_work(loader, source.traits())
        self._lanes = 1 if placement.place == "inline" else loader.num_workers
        if has_hooks(loader.dataset):
            carried = run.lanes or self._carried()
            if run.resumed and len(carried) != self._lanes:  # Each copy's state goes on until the pass ends.
                self._lanes = len(carried)
                placement = dataclasses.replace(placement, place="processes")
            run.lanes = carried if len(carried) == self._lanes else [Checkpoint()] * self._lanes

        seed = None if loader.seed is None else progress.seed_for(loader.seed, "order")
        if self._sampling.draw is None:
            ahead = bool(self._ahead) or placement.place != "inline"
            run.order = IteratedOrder(self._sampling, seed, run.saved_order, ahead, progress.carried["sampler"])
        else:
            run.order = DrawnOrder(self._sampling, seed, run.saved_order)
        self._order: Order = run.order
        common = self._common(placement, self._draw_seeds(run))
        skips, user_code = loader.on_error == "skip", bool(placement.user_code)
        fields = *common, source, self._engine.planning, self._sampling.batched, run.order.fixed, skips, user_code
        self._fetcher = MapFetcher(*fields)
        if self._mover is not None and (there := self._engine.planning.destination) and there.works_there:
            self._mover.working.follow_current()
            self._fetcher = DeviceFetcher(*fields, self._mover.working)
        self._key = derive(run.base_seed, loader.ranks[0])
        self._jobs: Iterator[tuple[Any, int, Any]] | None = None
        self._number, self._position = run.batches, run.samples
        self._deferred: Exception | None = None
        self._unloaded = {lane for lane in range(len(run.lanes)) if _state_of(run, lane) is not None}
        if loader.num_workers:  # Without workers, torch asks its sampler only at the first batch.
            self._open()

    def _open(self) -> Iterator[tuple[Any, int, Any]]:
        run, order, place = self._pass, self._order, self._fetcher.place
        # A short list is quicker to send than an array.
        self._jobs = order.jobs(
            as_lists=isinstance(self._fetcher.source, Called) and (self._loader.batch_size or 1) <= 128
        )
        self._last = _NEVER if order.steps is None else run.batches + order.steps
        self._exhausted = run.batches + order.exhausted_at - self._ahead if order.exhausted_at else _NEVER
        self._milestone = min(self._last, self._exhausted)
        if run.batches >= self._exhausted:
            order.exhaust()
        # Inline too, a sampler can tell how far ahead it is read, and small batches are quicker to make together.
        together = order.fixed and not self._fetcher.user_code and self._fetcher.source.traits().immutable
        if place != "inline" or (self._ahead and not order.fixed) or together:
            self._fill(self._start_workers(self._fetcher, self._lanes, order.fixed, functools.partial(_revive, run)))
        return self._jobs

    def _job(self, lane: int, indices: Any, count: int) -> Job:
        state = None
        if self._unloaded and lane in self._unloaded:
            self._unloaded.remove(lane)
            state = _state_of(self._pass, lane)
        self._number, self._position = self._number + 1, self._position + count
        return indices, self._key, self._position - count, state

    def _fill(self, prefetcher: Prefetcher) -> None:
        assert self._jobs is not None
        for _ in range(prefetcher.room):
            try:
                indices, count, cursor = next(self._jobs)
            except Exception as error:  # The end, or the sampler's error, which is raised in its turn.
                self._deferred = self._deferred or (None if isinstance(error, StopIteration) else error)
                prefetcher.flush()
                return
            lane = self._number % self._lanes
            job = self._job(lane, indices, count)
            prefetcher.put(lane, job, (self._number, self._position, cursor))

    def __next__(self) -> Any:
        while not self._over:
            jobs, prefetcher, run = self._jobs or self._open(), self._prefetcher, self._pass
            if prefetcher is None:
                pulled = next(jobs, None)
                if pulled is None:
                    return self._run_out()
                lane, began = 0, perf_counter()
                batch, error, report = self._fetcher.fetch_inline(self._job(0, pulled[0], pulled[1]))
                self._tally.waited += perf_counter() - began
                reached = self._number, self._position, pulled[2]
            else:
                if not prefetcher.waiting:
                    return self._run_out()
                lane, job, reached, (batch, error, report) = self._get(prefetcher)
                if isinstance(error, WorkerDiedError):
                    error = self._blame(prefetcher, job, error)
                elif error is not None:
                    self._fail(error)
                self._fill(prefetcher)
            if error is not None:
                raise self._fail(error)
            if not self._delivered:
                self._first_delivery()
            if self._progress.current is not run:
                self._progress.return_to(run)
            if report is not None:
                self._record(lane, *report)
            run.batches, run.samples, run.cursor = reached
            if run.batches >= self._milestone:
                self._reach_milestone()
            if report is None or not report[0] or self._sampling.batched:  # Without batches, a bad sample has no step.
                return batch if self._mover is None else self._moved(self._mover, batch)
        raise StopIteration

    def _first_delivery(self) -> None:
        super()._first_delivery()
        if self._pass.lanes and self._fetcher.place == "inline":
            self._pass.refresh = functools.partial(_ask_dataset, self._pass, self._loader.dataset)

    def _reach_milestone(self) -> None:
        if self._pass.batches >= self._exhausted:
            self._order.exhaust()
        if self._pass.batches > self._last:
            self._progress.reopen(self._pass)
        elif self._pass.batches == self._last and not (self._prefetcher and self._prefetcher.waiting):
            self._progress.finish(self._pass, self._holders)

    def _run_out(self) -> Any:
        if self._deferred is not None:
            error, self._deferred = self._deferred, None
            raise self._fail(error)
        self._order.exhaust()
        return self._end(others_go_on=self._order.fixed and bool(self._order.steps))

    def _record(self, lane: int, skipped: list[Skipped], state: Any, stages: Any = None) -> None:
        run, loader = self._pass, self._loader
        if stages is not None:
            self._tally.shares.update(stages)
        if state is not None:
            run.lanes[lane] = Checkpoint(snapshot={"dataset": state})
        if not skipped:
            return
        run.skipped += len(skipped)
        self._engine.skipped.update((repr(sample.index), sample) for sample in skipped)
        total = max(self._position, 0 if self._last == _NEVER else self._last * (self._sampling.batch_size or 1))
        if run.skipped > max(_ALWAYS_SKIPPABLE, loader.max_skipped * total):
            raise self._fail(
                RuntimeError(
                    f"{run.skipped} of this epoch's {total} samples could not be loaded, which is more than "
                    f"max_skipped={loader.max_skipped} allows. See loader.skipped. The last: {skipped[-1].error}"
                )
            )

    def _blame(self, prefetcher: Prefetcher, job: Job, death: BaseException) -> BaseException:
        """Find the sample that kills workers, by giving a new one the batch's samples one at a time."""
        indices, key, position, _ = job
        singles = [indices[n : n + 1] for n in range(len(indices))] if self._sampling.batched else []
        culprit = f"the batch of samples {[int(i) for i in indices] if hasattr(indices, 'dtype') else indices}"
        prefetcher.stop()
        try:
            for number, single in enumerate(singles):
                prefetcher.executor.submit(0, [(single, key, position + number, None)])
                prefetcher.executor.receive(0, self._loader.timeout or None)
        except WorkerDiedError:
            culprit = f"sample {single[0]}"
        finally:
            prefetcher.stop()
        culprit = culprit if singles else f"sample {indices}"
        return WorkerDiedError(f"{death} That happened {RETRIES + 1} times in loading {culprit}.")
