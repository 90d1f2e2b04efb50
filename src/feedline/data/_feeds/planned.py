"""One pass over a stream or a pipe of ours.

The parent reads it and keeps its order. Only pure jobs go to the workers: user code on some rows, and making rows into
a batch. So one file keeps them all busy, and their number changes nothing.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch.distributed as dist

from feedline.core.rank_sync import RankSync
from feedline.core.stream import Cursor, OpaqueWork, Runner, run_inline
from feedline.data._loader.feed import Feed
from feedline.data._loader.passes import Batches, Position, State
from feedline.data._loader.placement import Placement, needed_init_fn
from feedline.data._loader.settings import Settings
from feedline.data._loader.workers import Workers, WorkerSetup
from feedline.execution.dispatch import Dispatcher
from feedline.execution.executor import Outcome
from feedline.execution.processes import Processes

_COUNTED_ROWS = 10_000  # What a rank has left is counted up to this, or up to as many as it has delivered.

log = logging.getLogger("feedline")


@dataclass(slots=True)
class BatchMark:
    """Where a pass is after a batch. A state holds it as a list."""

    position: Cursor = None  # In the plan, as a `Reader` gives it.
    rows: int = 0  # Those that this rank has delivered.
    nominal: int = 0  # For a stream, the rows that there would have been if all those batches were full.


@dataclass
class _PlanWorker:
    setup: WorkerSetup
    works: Sequence[OpaqueWork]

    def start(self, worker: int, workers: int) -> None:
        self.setup.start(worker, workers)
        self.setup.call_init_fn(worker)

    def run(self, jobs: Sequence[tuple[int, Any]]) -> Iterator[Outcome[object, float]]:
        for number, job in jobs:
            try:
                began = perf_counter()
                yield Outcome(self.works[number](job), None, perf_counter() - began)
            except Exception as error:
                yield Outcome(error=error)

    def finish(self) -> None:
        pass


def start_runner(
    dataset: object,
    settings: Settings,
    placement: Placement,
    worker_seed: int,
    works: Sequence[OpaqueWork],
    workers: Workers,
) -> Runner:
    """Start the workers, if there are any, and return the `Runner` that sends them the jobs of `works`."""
    setup = workers.setup(dataset, placement, worker_seed, needed_init_fn(settings))
    if placement.place == "inline":
        return run_inline
    prefetcher = workers.start(_PlanWorker(setup, works), placement.place, settings.num_workers)
    if isinstance(prefetcher.executor, Processes):
        # Reading starts threads. A process that is forked while those run may inherit a lock that is never released.
        prefetcher.executor.start_all()
    return Dispatcher(prefetcher, works, max(settings.ahead, 1)).run


@dataclass
class PlannedBatches(Batches):
    """The batches of a stream or a pipe. `marked` gives each with its mark, which is the cursor of its position."""

    feed: Feed
    settings: Settings
    workers: Workers
    start: Position
    marked: Iterator[tuple[object, BatchMark]]
    save_mark: Callable[[BatchMark], State]
    endless: bool
    rank_sync: RankSync | None = None  # Set if the ranks stop together.
    most_rows: int | None = None  # The rows of the rank that has the most, if this rank's epoch ends only with that.

    def __post_init__(self) -> None:
        self.knows_its_end = self.rank_sync is None
        self._at = self.start
        self._coming: tuple[object, BatchMark] | Exception | None = None

    def _peek(self) -> tuple[object, BatchMark] | Exception | None:
        """The next batch and its mark, an error that waits for its turn, or None at the end."""
        if self._coming is None:
            try:
                self._coming = next(self.marked, None)  # It is a generator, so once it has ended it stays so.
            except Exception as error:
                self._coming = error
            except BaseException:
                self._coming = RuntimeError("This pass was interrupted. Load the loader's state, or start a new pass.")
                self.workers.close()
                raise
        return self._coming

    def next(self) -> tuple[object, Position] | None:
        coming = self._peek()
        if isinstance(coming, Exception):
            self.workers.close()
            raise coming  # Again each time: a stream that has failed goes on only from a state.
        if not self._all_ranks_have(coming is not None) or coming is None:
            self._leave_rest()
            return None
        (batch, mark), self._coming = coming, None
        alone = self.most_rows is None or mark.nominal >= self.most_rows
        last = alone and self.rank_sync is None and self._peek() is None
        self._at = Position(self._at.batches + 1, mark.rows, mark, last)
        return batch, self._at

    def _all_ranks_have(self, has_batch: bool) -> bool:
        if self.rank_sync is None or self.feed.ranks(self.settings)[1] == 1:
            return has_batch
        if not dist.is_initialized():
            raise RuntimeError("To stop the ranks together, torch.distributed must be initialised.")
        return self.rank_sync.all(has_batch)

    def _leave_rest(self) -> None:
        """Count the rows that this rank had left when another ran out. They may have no end, so that has a bound."""
        rows, rank = self._at.samples, self.feed.ranks(self.settings)[0]
        left, bound = 0, max(rows, _COUNTED_ROWS)
        if self._peek() is not None and self.endless:
            log.warning("Another rank has run out, so rank %d ends its endless stream.", rank)
        elif isinstance(coming := self._peek(), tuple):
            for _, mark in itertools.chain([coming], self.marked):
                if (left := mark.rows - rows) > bound:
                    break
            count = f"at least {left}" if left > bound else left
            log.warning("Another rank has run out, so rank %d leaves out %s rows.", rank, count)
        self.feed.resources.left_over = left

    def change_next(self, change: Callable[[object], object]) -> None:
        if isinstance(self._coming, tuple):
            batch, mark = self._coming
            self._coming = change(batch), mark

    def save(self, position: Position) -> State:
        return {"order": self.save_mark(position.cursor)}

    def close(self) -> None:
        self.marked, self._coming = iter(()), None
