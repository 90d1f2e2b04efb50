"""Several ordered stages of a pipeline, on one set of workers."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from feedline.core import timing
from feedline.core.stream import run_inline
from feedline.execution.executor import UNSENDABLE, Outcome, WorkerDiedError
from feedline.execution.prefetch import Prefetcher

_MISSES = 3  # After this many results in a row that could not be sent back, a stage stays in this process.


class Dispatcher:
    """A job is the number of one of `works`, which the workers have too, and its argument.

    The report of its outcome is the seconds that it took.
    """

    def __init__(
        self, prefetcher: Prefetcher, works: Sequence[Callable[[Any], Any]], ahead: int, lanes: int | None = None
    ) -> None:
        self._prefetcher = prefetcher
        self._works = list(works)
        self._ahead = ahead
        self._lanes = itertools.cycle(range(lanes or prefetcher.executor.lanes))

    def _outcome(self, ticket: list[Outcome]) -> Outcome:
        while not ticket:  # Outcomes come in the order of all stages' jobs. Those of others wait in their tickets.
            _, _, owner, outcome = self._prefetcher.get()
            if isinstance(outcome.error, WorkerDiedError):  # Its lane's other jobs are lost, but may be wanted first.
                self._prefetcher.stop()
            owner.append(outcome)
        return ticket[0]

    def run(self, work: Callable[[Any], Any], jobs: Iterator[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
        """A job whose result cannot be pickled, such as an open file, is run again here."""
        number = next((n for n, known in enumerate(self._works) if known is work), None)
        if number is not None:
            yield from self._run_on_workers(number, jobs)
        yield from run_inline(work, jobs)

    def _run_on_workers(self, number: int, jobs: Iterator[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
        """It leaves the rest of the jobs if their results keep failing to come back."""
        work = self._works[number]
        waiting: deque[tuple[list[Outcome], Any, Any]] = deque()  # A job's ticket, the job and its note.
        failure = None
        misses = 0
        while True:
            room = self._ahead - len(waiting) if misses < _MISSES else 0
            try:
                for job, note in itertools.islice(jobs, room):
                    ticket: list[Outcome] = []
                    waiting.append((ticket, job, note))
                    self._prefetcher.put(next(self._lanes), (number, job), ticket)
            except Exception as error:  # It is raised in its turn, after the rows before it.
                failure = failure or error
            if not waiting:
                break
            ticket, job, note = waiting.popleft()
            value, fault, report = timing.stage(None, self._outcome, ticket)
            misses = misses + 1 if report == UNSENDABLE else 0
            if fault is not None and not misses:
                raise fault
            timing.spent_elsewhere(timing.name_of(work), 0 if misses else report)
            yield work(job) if misses else value, note
        if failure is not None:
            raise failure
