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

from feedline.core.quorum import Quorum
from feedline.core.stream import Runner, run_inline
from feedline.core.timing import timed
from feedline.data._engine import Placement
from feedline.data._epoch import Epoch
from feedline.data._fetch import Fetcher
from feedline.data._progress import Pass
from feedline.execution.dispatch import Dispatcher
from feedline.execution.executor import Outcome

_COUNTED_ROWS = 10_000  # What a rank has left is counted up to this, or up to as many as it has delivered.

log = logging.getLogger("feedline")


@dataclass
class _WorksFetcher(Fetcher):
    works: Sequence[Callable[[Any], Any]]

    def run(self, jobs: Sequence[tuple[int, Any]]) -> Iterator[Outcome]:
        for number, job in jobs:
            try:
                began = perf_counter()
                yield Outcome(self.works[number](job), None, perf_counter() - began)
            except Exception as error:
                yield Outcome(error=error)


class PlanEpoch(Epoch):
    """A batch comes with its mark: the position after it, the rows so far, and what full batches would have made."""

    _batches: Iterator[tuple[Any, list[Any]]]
    _coming: Any = None
    _rows = 0
    _endless: bool
    _quorum: Quorum | None = None  # Set if the ranks stop together.
    _last: int | None = None  # The rows of the largest rank, if it is known that this one is to wait for it.
    _others_go_on = False

    @property
    def knows_its_end(self) -> bool:  # type: ignore[override]
        return self._quorum is None

    def _runner(self, placement: Placement, worker_seed: int, works: Sequence[Callable[[Any], Any]]) -> Runner:
        self._engine.user_code = placement.user_code
        if placement.place == "inline":
            return run_inline
        self._fetcher = _WorksFetcher(*self._common(placement, worker_seed), works)
        prefetcher = self._start_workers(self._fetcher, self._loader.num_workers, False, lambda _, job: job)
        return Dispatcher(prefetcher, works, max(self._ahead, 1)).run

    def _counts(self, run: Pass) -> Callable[[], tuple[int, int]]:
        start = self._rows
        return lambda: (run.batches, start if run.cursor is None else run.cursor[1])

    def _reached(self, mark: list[Any]) -> None:
        """Called for each batch that is delivered."""

    def _peek(self) -> Any:
        """The next batch and its mark, an error that waits for its turn, or None at the end."""
        if self._coming is None:
            try:
                self._coming = next(self._batches, ())
                if self._mover is not None and self._coming:
                    self._coming = self._mover.start(self._coming[0]), self._coming[1]
            except Exception as error:
                self._coming = error
            except BaseException:
                self.close()
                raise
        return self._coming or None

    def __next__(self) -> Any:
        if self._over:
            raise StopIteration
        coming, run = self._peek(), self._pass
        if isinstance(coming, Exception):
            if self._prefetcher is not None:
                self._prefetcher.stop()
            raise coming  # Again each time: a stream that has failed goes on only from a state.
        if not (coming is not None if self._quorum is None else self._agree(coming is not None)):
            self._leave_rest()
            return self._end(others_go_on=self._others_go_on and self._quorum is None)
        (batch, run.cursor), self._coming = coming, None
        if not self._delivered:
            self._first_delivery()
        if self._progress.current is not run:
            self._progress.return_to(run)
        run.batches, self._rows = run.batches + 1, run.cursor[1]
        self._reached(run.cursor)
        alone = self._last is None or run.cursor[2] >= self._last
        if alone and self._quorum is None and self._peek() is None:
            self._progress.finish(run, self._holders)
        return batch if self._mover is None else timed(self._tally.stages, "copying", self._mover.deliver, batch)

    def _agree(self, has_batch: bool) -> bool:
        """Whether every rank has a batch."""
        if self._quorum is None or self._loader.ranks[1] == 1:
            return has_batch
        if not dist.is_initialized():
            raise RuntimeError("To stop the ranks together, torch.distributed must be initialised.")
        return self._quorum.all(has_batch)

    def _leave_rest(self) -> None:
        """Count the rows that this rank had left when another ran out. They may have no end, so that has a bound."""
        left, bound, rank = 0, max(self._rows, _COUNTED_ROWS), self._loader.ranks[0]
        if self._peek() is not None and self._endless:
            log.warning("Another rank has run out, so rank %d ends its endless stream.", rank)
        elif self._peek() is not None:
            for _, mark in itertools.chain([self._coming], self._batches):
                if (left := mark[1] - self._rows) > bound:
                    break
            count = f"at least {left}" if left > bound else left
            log.warning("Another rank has run out, so rank %d leaves out %s rows.", rank, count)
        self._engine.left_over = left

    def close(self) -> None:
        self._batches, self._coming = iter(()), None
        super().close()
