"""Several ordered stages of a pipeline, on one set of workers."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from feedline.execution.executor import Outcome
from feedline.execution.prefetch import Prefetcher


class Dispatcher:
    """A job is the number of one of `works`, which the workers have too, and its argument."""

    def __init__(self, prefetcher: Prefetcher, works: Sequence[Callable[[Any], Any]], ahead: int) -> None:
        self._prefetcher, self._works, self._ahead = prefetcher, list(works), ahead
        self._lanes = itertools.cycle(range(prefetcher.executor.lanes))

    def _result(self, ticket: list[Outcome]) -> Any:
        while not ticket:  # Outcomes come in the order of all stages' jobs. Those of others wait in their tickets.
            _, _, owner, outcome = self._prefetcher.get()
            owner.append(outcome)
        if ticket[0].error is not None:
            raise ticket[0].error
        return ticket[0].value

    def run(self, work: Callable[[Any], Any], jobs: Iterator[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
        number = next((n for n, known in enumerate(self._works) if known is work), None)
        if number is None:
            yield from ((work(job), note) for job, note in jobs)
            return
        waiting: deque[tuple[list[Outcome], Any]] = deque()
        failure = None
        while True:
            try:
                for job, note in itertools.islice(jobs, self._ahead - len(waiting)):
                    waiting.append(([], note))
                    self._prefetcher.put(next(self._lanes), (number, job), waiting[-1][0])
            except Exception as error:  # It is raised in its turn, after the rows before it.
                failure = failure or error
            if not waiting:
                break
            ticket, note = waiting.popleft()
            yield self._result(ticket), note
        if failure is not None:
            raise failure
