"""Several ordered stages of a pipeline, on one set of workers."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from feedline.core import timing
from feedline.core.stream import run_inline
from feedline.execution.executor import UNSENDABLE, J, Outcome, V, WorkerDiedError
from feedline.execution.prefetch import N, Prefetcher

_MISSES = 3  # After this many results in a row that could not be sent back, a stage stays in this process.
# The stages of a pipeline take and give different types, so only `Dispatcher.run` can name them.
_Ticket = list[Outcome[Any, float]]  # It is empty until the outcome of its job has come.


class Dispatcher:
    """A job is the number of one of `works`, which the workers have too, and its argument.

    The report of its outcome is the seconds that it took.
    """

    def __init__(
        self,
        prefetcher: Prefetcher[tuple[int, Any], object, float, _Ticket],
        works: Sequence[Callable[..., object]],
        ahead: int,
        num_workers: int | None = None,
    ) -> None:
        self._prefetcher = prefetcher
        self._works = list(works)
        self._ahead = ahead
        self._turns = itertools.cycle(range(num_workers or prefetcher.executor.num_workers))

    def _outcome(self, ticket: _Ticket) -> Outcome[Any, float]:
        while not ticket:  # Outcomes come in the order of all stages' jobs. Those of others wait in their tickets.
            _, _, owner, outcome = self._prefetcher.get()
            # A dead worker's other jobs are lost too, but another stage may want them first.
            if isinstance(outcome.error, WorkerDiedError):
                self._prefetcher.stop()
            owner.append(outcome)
        return ticket[0]

    def run(self, work: Callable[[J], V], jobs: Iterator[tuple[J, N]]) -> Iterator[tuple[V, N]]:
        """The result of `work` for each job, in order, with the job's note.

        A job whose result cannot be pickled, such as an open file, is run again in this process.
        """
        number = next((n for n, known in enumerate(self._works) if known is work), None)
        if number is not None:
            yield from self._run_on_workers(number, jobs)
        yield from run_inline(work, jobs)

    def _run_on_workers(self, number: int, jobs: Iterator[tuple[J, N]]) -> Iterator[tuple[Any, N]]:
        """If results keep failing to come back, this returns early and leaves the other jobs in `jobs`."""
        waiting: deque[tuple[_Ticket, J, N]] = deque()  # A job's ticket, the job and its note.
        failure, misses = None, 0
        while True:
            room = self._ahead - len(waiting) if misses < _MISSES else 0
            try:
                for job, note in itertools.islice(jobs, room):
                    ticket: _Ticket = []
                    waiting.append((ticket, job, note))
                    self._prefetcher.put(next(self._turns), (number, job), ticket)
            except Exception as error:  # It is raised in its turn, after the rows before it.
                failure = failure or error
            if not waiting:
                break
            ticket, job, note = waiting.popleft()
            value, fault, report = timing.stage(None, self._outcome, ticket)
            misses = misses + 1 if report is UNSENDABLE else 0
            if fault is not None and not misses:
                raise fault
            timing.spent_elsewhere(timing.name_of(self._works[number]), report if isinstance(report, float) else 0)
            yield self._works[number](job) if misses else value, note
        if failure is not None:
            raise failure
