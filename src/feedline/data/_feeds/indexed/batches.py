"""One pass over a map-style dataset."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import torch

from feedline.core.host import rank_and_world_size
from feedline.core.indexed import Indexed
from feedline.core.user_code import generators
from feedline.data._feeds.hooks import Precaution, has_hooks, load_into, state_from
from feedline.data._feeds.indexed.fetch import CopyState, DeviceFetcher, Fetcher, Job, Report
from feedline.data._feeds.indexed.orders import DrawnOrder, IteratedOrder, NextIndices, Order
from feedline.data._feeds.indexed.sampling import Sampling
from feedline.data._feeds.indexed.seeding import RankSeeds
from feedline.data._feeds.indexed.sources import CalledSource
from feedline.data._loader.feed import Feed
from feedline.data._loader.passes import Batches, Pass, Position, State
from feedline.data._loader.placement import Placement, needed_init_fn
from feedline.data._loader.protocols import Indexable
from feedline.data._loader.settings import Settings
from feedline.data._loader.workers import Workers
from feedline.execution.executor import WorkerDiedError
from feedline.execution.prefetch import RETRIES, Prefetcher

_ALWAYS_SKIPPABLE = 5  # So that one bad file does not end a trial run on a handful.
_DEVICE_BYTES = 1 << 30  # For batches that wait in the memory of a device.
_NEVER = 1 << 62


@dataclasses.dataclass(slots=True)
class _Cursor:
    order: Any
    skipped: int
    copies: tuple[CopyState | None, ...]  # One for each worker.


class IndexedBatches(Batches[_Cursor]):
    """Batch `k` goes to worker `k % workers`, as in torch, so that a generator which the dataset holds repeats."""

    def __init__(
        self,
        feed: Feed[Indexable[object]],
        plan: Callable[[Settings, bool], tuple[Indexed, Placement]],
        settings: Settings,
        run: Pass,
        workers: Workers,
    ) -> None:
        self._feed, self._plan, self._settings, self._workers = feed, plan, settings, workers
        self._sampling, saved = Sampling.of(settings), run.saved or {}
        self._planned = source, placement = plan(settings, True)
        count = 1 if placement.place == "inline" else settings.num_workers
        snapshots = [lane["snapshot"] for lane in saved["lanes"]] if saved else run.carried.get("snapshots", [])
        if saved and snapshots and len(snapshots) != count:  # Each copy's state goes on until the pass ends.
            count, placement = len(snapshots), dataclasses.replace(placement, place="processes")
        snapshots = snapshots if len(snapshots) == count else [None] * count
        self._copies = tuple(snapshot and _copy_from(snapshot) for snapshot in snapshots)
        self._unloaded = {worker for worker, copy in enumerate(self._copies) if copy is not None}
        if isinstance(run.previous, IndexedBatches) and len(run.previous._copies) == count and not self._unloaded:
            self._copies, self._unloaded = run.previous._copies, set(run.previous._unloaded)
        # The dataset, if it has hooks and runs in this thread, so that they can be asked at any time.
        self._stateful = feed.dataset if has_hooks(feed.dataset) and placement.place == "inline" else None
        self._precaution = Precaution()
        if self._stateful is not None and self._unloaded:
            load_into(self._stateful, snapshots[self._unloaded.pop()]["dataset"])

        self._order = self._make_order(run, placement)
        self._worker_seed = run.draw_base_seed(settings, settings.seed)
        self._rank_seeds = self._make_rank_seeds(run)
        self._fetcher = self._make_fetcher(source, placement)
        self._key = feed.random_key(settings, run)
        self._steps: Iterator[NextIndices] | None = None
        self._asked, self._asked_samples = run.position.batches, run.position.samples
        self._skipped = saved.get("skipped", 0)
        self._deferred: Exception | None = None
        self.start = Position(self._asked, self._asked_samples, _Cursor(None, self._skipped, self._copies))
        self._idle_at: Position[_Cursor] | None = self.start  # Where the user's objects stand, unless they are at work.
        self.knows_its_end, self._live = self._order.fixed, settings.num_workers == 0
        # Without workers, torch's `BatchSampler` and its random samplers draw their order only for the first batch.
        self.opens_late = self._live and (settings.batched or not self._sampling.distributed)
        if not self.opens_late:
            self._open()

    def _make_order(self, run: Pass, placement: Placement) -> Order:
        settings, saved = self._settings, run.saved and run.saved["order"]
        seed = None if settings.order_seed is None else run.seed_for(settings.order_seed, "order")
        if self._sampling.draw is not None:
            return DrawnOrder(self._sampling, seed, saved)
        ahead = bool(settings.ahead) or placement.place != "inline"
        return IteratedOrder(self._sampling, seed, saved, ahead, run.carried.get("sampler"))

    def _make_rank_seeds(self, run: Pass) -> RankSeeds | None:
        rank, world = rank_and_world_size()
        if world == 1 or self._sampling.split is not None or run.keyed_by_rank:
            return None
        seeds = RankSeeds(rank, dict(run.saved["rank_seeds"]) if run.saved else {})
        # torch's generator is in the key already, and a seed= that the user has given stands for all three.
        if run.saved is None and self._settings.num_workers == 0 and self._settings.given_seed is None:
            seeds.note(generators.snapshot(), {"python", "numpy"})
        return seeds

    def _make_fetcher(self, source: Indexed, placement: Placement) -> Fetcher:
        settings, planning, mover = self._settings, self._feed.resources.planning, self._workers.mover
        setup = self._workers.setup(self._feed.dataset, placement, self._worker_seed, needed_init_fn(settings))
        how = settings.batched, self._order.fixed, settings.on_error == "skip", bool(placement.user_code)
        if mover is not None and planning.destination is not None and planning.destination.works_there:
            mover.working.follow_current()
            return DeviceFetcher(
                setup, self._feed.dataset, settings.collate_fn, source, planning, *how, None, mover.working
            )
        return Fetcher(setup, self._feed.dataset, settings.collate_fn, source, planning, *how, self._rank_seeds)

    def _open(self) -> Iterator[NextIndices]:
        order, fetcher, ahead = self._order, self._fetcher, self._settings.ahead
        # A short list is quicker to send than an array.
        as_lists = isinstance(fetcher.source, CalledSource) and (self._settings.batch_size or 1) <= 128
        self._steps = order.open(as_lists)
        self._expected = 0 if order.steps is None else (self._asked + order.steps) * (self._sampling.batch_size or 1)
        self._exhausted = self._asked + order.exhausted_at - ahead if order.exhausted_at else _NEVER
        if self._asked >= self._exhausted:
            order.exhaust()
        # Inline too, a sampler can tell how far ahead it is read, and small batches are quicker to make together.
        together = order.fixed and not fetcher.user_code and fetcher.source.traits().immutable
        if fetcher.setup.place != "inline" or (ahead and not order.fixed) or together:
            self._fill(self._start_workers())
        return self._steps

    def _start_workers(self) -> Prefetcher:
        fetcher = self._fetcher
        return self._workers.start(
            fetcher,
            fetcher.setup.place,
            len(self._copies),
            flexible=self._order.fixed,
            revive=lambda worker, job: (*job[:3], self._copies[worker]),
            memory=_DEVICE_BYTES if isinstance(fetcher, DeviceFetcher) else None,
        )

    def _job(self, worker: int, step: NextIndices) -> tuple[Job, tuple[int, int, object, bool]]:
        """The job of a step, and what its batch will have reached."""
        indices, count, cursor, last = step
        copy, first = None, self._asked_samples
        if self._unloaded and worker in self._unloaded:
            self._unloaded.remove(worker)
            copy = self._copies[worker]
        self._asked, self._asked_samples = self._asked + 1, first + count
        return (indices, self._key, first, copy), (self._asked, self._asked_samples, cursor, last)

    def _fill(self, prefetcher: Prefetcher) -> None:
        assert self._steps is not None
        for _ in range(prefetcher.room):
            try:
                step = next(self._steps)
            except Exception as error:  # The end, or the sampler's error, which is raised in its turn.
                self._deferred = self._deferred or (None if isinstance(error, StopIteration) else error)
                prefetcher.flush()
                return
            worker = self._asked % len(self._copies)
            prefetcher.put(worker, *self._job(worker, step))

    def _follow(self, planned: tuple[Indexed, Placement]) -> None:
        """Without workers, torch reads the dataset anew for each batch, so what the loop changes shows at once."""
        if self._fetcher.setup.place != "inline":
            return
        self._planned, self._fetcher = planned, self._make_fetcher(*planned)
        if (before := self._workers.prefetcher) is not None:
            after = self._start_workers()
            for worker, job, reached in before.waiting:
                after.put(worker, job, reached)

    def next(self) -> tuple[object, Position[_Cursor]] | None:
        self._idle_at = None
        if self._live and (planned := self._plan(self._settings, False)) is not self._planned:
            self._follow(planned)
        while True:
            steps, prefetcher = self._steps or self._open(), self._workers.prefetcher
            if prefetcher is None and (step := next(steps, None)) is not None:
                worker, (job, reached), began = 0, self._job(0, step), perf_counter()
                batch, error, report = self._fetcher.fetch_inline(job)
                self._workers.tally.waited += perf_counter() - began
            elif prefetcher is not None and prefetcher.waiting:
                worker, job, reached, (batch, error, report) = self._workers.get(prefetcher)
                if report is None and isinstance(error, WorkerDiedError):
                    error = self._blame(prefetcher, job, error)
                self._fill(prefetcher)
            else:
                self._run_out()
                return None
            if type(report) is Report:
                self._record(worker, report)
            if error is not None:
                try:
                    raise error
                finally:
                    del error  # Or it and this frame would keep each other, and so the workers, alive.
            batches, samples, cursor, last = reached
            if batches >= self._exhausted:
                self._order.exhaust()
            # Unbatched, a bad sample has no step.
            if type(report) is not Report or not report.skipped or self._sampling.batched:
                break
        if self._stateful is not None:
            self._precaution.take(self._ask_dataset)
        last = last and not (prefetcher and prefetcher.waiting)
        self._idle_at = Position(batches, samples, _Cursor(cursor, self._skipped, self._copies), last)
        return batch, self._idle_at

    def _run_out(self) -> None:
        if self._deferred is not None:
            error, self._deferred = self._deferred, None
            raise error
        self._order.exhaust()

    def _ask_dataset(self) -> None:
        if self._stateful is not None:
            self._copies = (CopyState(state_from(self._stateful)),)

    def _record(self, worker: int, report: Report) -> None:
        for stage, seconds in (report.stages or {}).items():
            self._workers.tally.shares[stage] += seconds
        if report.copy is not None:
            self._copies = (*self._copies[:worker], report.copy, *self._copies[worker + 1 :])
        if not report.skipped:
            return
        self._skipped += len(report.skipped)
        self._feed.resources.skipped.update((repr(sample.index), sample) for sample in report.skipped)
        total, share = max(self._asked_samples, self._expected), self._settings.max_skipped
        if self._skipped > max(_ALWAYS_SKIPPABLE, share * total):
            raise RuntimeError(
                f"{self._skipped} of this epoch's {total} samples could not be loaded, which is more than "
                f"max_skipped={share} allows. See loader.skipped. The last: {report.skipped[-1].error}"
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
                prefetcher.executor.receive(0, self._settings.timeout or None)
        except WorkerDiedError:
            culprit = f"sample {single[0]}"
        finally:
            prefetcher.stop()
        culprit = culprit if singles else f"sample {indices}"
        return WorkerDiedError(f"{death} That happened {RETRIES + 1} times in loading {culprit}.")

    def change_next(self, change: Callable[[object], object]) -> None:
        self._workers.change_next(change)

    def goes_on(self, position: Position[_Cursor]) -> bool:
        """A sampler's `len` may be wrong. Without workers, only asking it for more can tell."""
        if self._order.fixed or self._steps is None or self._workers.prefetcher is not None:
            return False
        if position is not self._idle_at:
            return self._asked > position.batches
        if (step := next(self._steps, None)) is not None:
            self._steps = itertools.chain([step], self._steps)
        return step is not None

    def _snapshots(self, copies: tuple[CopyState | None, ...]) -> list[State | None]:
        if not has_hooks(self._feed.dataset):
            return []
        if failure := next((copy.failure for copy in copies if copy is not None and copy.failure), None):
            raise RuntimeError(f"The state_dict of {type(self._feed.dataset).__name__} failed in a worker: {failure}")
        return [None if copy is None else {"dataset": copy.hooks} for copy in copies]

    def save(self, position: Position[_Cursor]) -> State:
        order, skipped, copies = position.cursor.order, position.cursor.skipped, position.cursor.copies
        idle = position is self._idle_at
        if idle and self._steps is None and has_hooks(self._sampling.sampler):
            self._open()  # As in torchdata, its hook is asked only after its `__iter__`.
        if self._stateful is not None and (idle or copies[0] is None):
            copies = (CopyState(state_from(self._stateful)),)
        lanes = [{"snapshot": snapshot} for snapshot in self._snapshots(copies)]
        rank_seeds = self._rank_seeds.states if self._rank_seeds else {}
        return {"order": self._order.save(order, idle), "skipped": skipped, "lanes": lanes, "rank_seeds": rank_seeds}

    def carry(self) -> State:
        self._ask_dataset()
        lives_on = self._settings.num_workers == 0 or self._settings.persistent_workers
        return {"sampler": self._order.carry(), "snapshots": self._snapshots(self._copies) if lives_on else []}

    def generator_at_end(self, generator: torch.Generator) -> torch.Generator:
        return self._order.generator_at_end(generator)


def _copy_from(snapshot: State) -> CopyState:
    return CopyState(snapshot["dataset"])
