"""One pass over a user's `IterableDataset`, with each sample delivered once.

torch runs a whole copy in every worker. We start one worker first, and the others only if the dataset has asked
which worker it is in by the time of its first sample.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from time import perf_counter
from typing import Any

from feedline.core.errors import locate
from feedline.core.indexed import Traits
from feedline.data._engine import only_seeds, place_work
from feedline.data._epoch import Epoch
from feedline.data._lanes import Checkpoint, IterableFetcher, Opening
from feedline.data._progress import Pass
from feedline.execution.executor import WorkerDiedError
from feedline.execution.prefetch import Prefetcher


def _opening(run: Pass, lane: int, workers: int) -> Opening:
    return Opening(run.base_seed, run.pipe_seed, run.lanes[lane], probing=len(run.lanes) < workers)


def _revive(run: Pass, workers: int, lane: int, job: tuple[int, Any]) -> tuple[int, Opening]:
    return job[0], _opening(run, lane, workers)


def _ask_lane(run: Pass, fetcher: IterableFetcher) -> None:
    run.lanes[0] = fetcher.checkpoint()


class IterableEpoch(Epoch):
    """Workers take turns, as in torch. A resumed pass keeps the number of lanes that it began with."""

    _fetcher: IterableFetcher

    def _begin(self, run: Pass) -> None:
        loader = self._loader
        placement = place_work(loader, Traits())
        workers = loader.num_workers if placement.place == "processes" else 1
        if run.resumed and any(lane.batches or lane.done for lane in run.lanes):
            workers = len(run.lanes)
            placement = placement if workers == 1 else dataclasses.replace(placement, place="processes")
        else:
            # A worker_init_fn may shard by its argument, which we cannot see.
            all_at_once = self._engine.shards_itself or not only_seeds(loader.worker_init_fn)
            carried = (run.lanes if run.resumed else self._carried()) or [Checkpoint()]
            lanes = workers if all_at_once or len(carried) == workers else 1
            run.lanes = carried if len(carried) == lanes else [Checkpoint()] * lanes
        common = self._common(placement, self._draw_seeds(run))
        self._fetcher = IterableFetcher(
            *common, loader.batch_size, loader.drop_last, loader.snapshot_every_n_steps, loader.ranks
        )
        self._workers, self._turn = workers, run.turn
        self._asked: dict[int, int] = {}  # By lane, the number of the next batch to ask for.
        if placement.place != "inline":
            self._fill(self._start_workers(self._fetcher, workers, False, functools.partial(_revive, run, workers)))

    def _counts(self, run: Pass) -> Callable[[], tuple[int, int]]:
        size = self._loader.batch_size or 1
        return lambda: (run.batches, run.batches * size - sum(lane.short for lane in run.lanes))

    def _job(self, lane: int) -> tuple[int, Opening | None]:
        opening = None if lane in self._asked else _opening(self._pass, lane, self._workers)
        number = self._asked.get(lane, self._pass.lanes[lane].batches)
        self._asked[lane] = number + 1
        return number, opening

    @property
    def _probing(self) -> bool:
        first = self._pass.lanes[0]
        return len(self._pass.lanes) < self._workers and not (first.batches or first.done)

    def _fill(self, prefetcher: Prefetcher) -> None:
        lanes = self._pass.lanes
        while (
            prefetcher.room > 0 and not all(lane.done for lane in lanes) and not (self._probing and prefetcher.waiting)
        ):
            lane, self._turn = self._turn, (self._turn + 1) % len(lanes)
            if not lanes[lane].done:
                prefetcher.put(lane, self._job(lane))

    def __next__(self) -> Any:
        while not self._over:
            run, prefetcher = self._pass, self._prefetcher
            if prefetcher is None:
                lane, began = 0, perf_counter()
                batch, error, checkpoint = self._fetcher.fetch_inline(self._job(0))
                self._tally.waited += perf_counter() - began
            elif prefetcher.waiting:
                lane, job, _, (batch, error, checkpoint) = self._get(prefetcher)
                if isinstance(error, WorkerDiedError):
                    prefetcher.stop()
                    error = locate(error, f"each time, in batch {job[0]} of {type(self._fetcher.dataset).__name__}")
            else:
                return self._end()
            if error is None and not run.lanes[lane].done:
                self._advance(lane, checkpoint)
            elif error is not None:
                self._fail(error)
            if prefetcher is not None:
                self._fill(prefetcher)
            if error is not None:
                raise error
            if not run.lanes[lane].done:
                if not self._delivered:
                    self._first_delivery()
                if self._progress.current is not run:
                    self._progress.return_to(run)
                run.batches += 1
                return batch if self._mover is None else self._moved(self._mover, batch)
            if all(each.done for each in run.lanes):
                return self._end()
        raise StopIteration

    def _advance(self, lane: int, checkpoint: Checkpoint) -> None:
        run, probing = self._pass, self._probing
        run.lanes[lane] = checkpoint
        if probing and checkpoint.sharded:
            self._engine.shards_itself = True
            run.lanes += [Checkpoint()] * (self._workers - 1)
            self._turn = 1
        run.turn = (lane + 1) % len(run.lanes)
        if self._prefetcher is None:
            run.refresh = run.refresh or functools.partial(_ask_lane, run, self._fetcher)
        elif lane == len(run.lanes) - 1 > 0 and checkpoint.batches == 1 and not checkpoint.done:
            self._refuse_copies()

    def _refuse_copies(self) -> None:
        lanes = self._pass.lanes
        if not any(lane.sharded for lane in lanes) and len({lane.first for lane in lanes}) == 1:
            self.close()
            raise RuntimeError(
                f"All {len(lanes)} workers gave the same first batch, and neither the dataset nor the worker_init_fn "
                "asks which worker it is in, so every sample would come once from each worker. "
                "Shard by get_worker_info(), or use one worker, or drop the worker_init_fn."
            )

    def close(self) -> None:
        run = getattr(self, "_pass", None)
        if run is not None and run.refresh is not None:  # Let go of the user's iterator.
            refresh, run.refresh = run.refresh, None
            refresh()
        super().close()
