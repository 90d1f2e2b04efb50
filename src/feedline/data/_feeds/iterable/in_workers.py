"""A user's iterable in workers, with each sample delivered once.

torch runs a whole copy in every worker. We start one worker first, and the others only if the dataset has asked which
worker it is in. Where it could know that without asking, all start, and we compare what they give.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from feedline.core.errors import locate
from feedline.data._feeds.iterable.cursor import CopyCursor, carried_over
from feedline.data._feeds.iterable.fetch import CopyFetcher, Opening, Report
from feedline.data._loader.passes import Batches, Position, State
from feedline.data._loader.workers import Workers
from feedline.execution.executor import WorkerDiedError
from feedline.execution.prefetch import Prefetcher


class Cursor(NamedTuple):
    copies: tuple[CopyCursor, ...]
    turn: int  # The worker that gives the next batch.
    compared: bool  # Whether the workers have all given the same batches so far, of which one each is delivered.


class WorkerBatches(Batches[Cursor]):
    """Workers take turns, as in torch. `opening` is what each is opened with, but for its own cursor."""

    def __init__(
        self, fetcher: CopyFetcher, opening: Opening, start: Position[Cursor], count: int, workers: Workers
    ) -> None:
        self._dataset = fetcher.dataset
        self._opening, self._count, self._workers = opening, count, workers
        self.start = self._at = start
        self.copies, self._turn, self._compared = list(start.cursor.copies), start.cursor.turn, start.cursor.compared
        self._asked: dict[int, int] = {}  # By worker, the number of the next batch to ask for.
        self._received: deque[tuple[int, tuple[object, BaseException | None, Report]]] = deque()
        workers.start(fetcher, fetcher.setup.place, count, revive=self._revive)
        self._fill()

    @property
    def _prefetcher(self) -> Prefetcher:
        assert self._workers.prefetcher is not None
        return self._workers.prefetcher

    def _opening_of(self, worker: int) -> Opening:
        probing = len(self.copies) < self._count
        return self._opening._replace(cursor=self.copies[worker], probing=probing, compared=self._compared)

    def _revive(self, worker: int, job: tuple[int, Opening | None]) -> tuple[int, Opening]:
        return job[0], self._opening_of(worker)

    def _fill(self) -> None:
        copies, prefetcher = self.copies, self._prefetcher
        probing = len(copies) < self._count and not (copies[0].batches or copies[0].done)
        while prefetcher.room > 0 and not all(each.done for each in copies) and not (probing and prefetcher.waiting):
            worker, self._turn = self._turn, (self._turn + 1) % len(copies)
            if not copies[worker].done:
                opening = None if worker in self._asked else self._opening_of(worker)
                number = self._asked.get(worker, copies[worker].batches)
                self._asked[worker] = number + 1
                prefetcher.put(worker, (number, opening), None)

    def _receive(self) -> tuple[int, tuple[object, BaseException | None, Report]]:
        if not self._prefetcher.waiting:
            self._fill()
        worker, job, _, outcome = self._workers.get(self._prefetcher)
        if isinstance(outcome.error, WorkerDiedError):
            self._prefetcher.stop()
            raise locate(outcome.error, f"each time, in batch {job[0]} of {type(self._dataset).__name__}")
        # There is no report if the worker could not start, or could not send its batch.
        report = outcome.report if type(outcome.report) is Report else Report(self.copies[worker])
        return worker, (outcome.value, outcome.error, report)

    def _receive_round(self) -> None:
        """One batch from each worker. If they are all the same, they stand for one."""
        while len(self._received) < len(self.copies):
            self._received.append(self._receive())
        reports = [report for _, (_, _, report) in self._received]
        equal = len({(report.content, report.cursor.done) for report in reports}) == 1
        if equal and not any(report.cursor.sharded for report in reports):
            while len(self._received) > 1:
                worker, (_, _, report) = self._received.pop()
                self.copies[worker] = report.cursor
        elif self.copies[0].batches:
            raise RuntimeError(
                f"All {len(reports)} workers gave the same first {self.copies[0].batches} batches, so each was "
                f"delivered once, but now they differ. Make {type(self._dataset).__name__} shard itself by "
                "get_worker_info() from its start, or use one worker."
            )
        else:
            self._compared = False

    def next(self) -> tuple[object, Position[Cursor]] | None:
        while not all(each.done for each in self.copies):
            if self._compared:
                self._receive_round()
            worker, (batch, error, report) = self._received.popleft() if self._received else self._receive()
            if not self.copies[worker].done and (error is None or report.cursor.batches > self.copies[worker].batches):
                self._advance(worker, report.cursor)
            self._fill()
            if error is not None:
                try:
                    raise error
                finally:
                    del error  # Or it and this frame would keep each other, and so the workers, alive.
            if not self.copies[worker].done:
                return batch, self._delivered(worker)
        return None

    def _advance(self, worker: int, cursor: CopyCursor) -> None:
        self.copies[worker] = cursor
        if cursor.sharded and len(self.copies) < self._count:
            self.copies += [CopyCursor()] * (self._count - 1)
            self._turn = 1

    def _delivered(self, worker: int) -> Position[Cursor]:
        turn = 0 if self._compared else (worker + 1) % len(self.copies)
        samples = sum(each.samples for each in self.copies[: 1 if self._compared else None])
        self._at = Position(self._at.batches + 1, samples, Cursor(tuple(self.copies), turn, self._compared))
        return self._at

    def change_next(self, change: Callable[[object], object]) -> None:
        if not self._compared:
            self._workers.change_next(change)

    def save(self, position: Position[Cursor]) -> State:
        copies, turn, compared = position.cursor
        return {"lanes": [cursor.to_json() for cursor in copies], "turn": turn, "compared": compared}

    def carry(self) -> State:
        return carried_over(self._dataset, self.copies, in_workers=True) if self._opening.persistent else {}

    def close(self) -> None:
        self._received.clear()
