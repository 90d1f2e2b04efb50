"""The caller's own thread, for batches that are quicker to make than to hand over."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic

from feedline.execution.executor import J, Outcome, R, Reply, V, size_of


class Inline(Generic[J, V, R]):
    """A task runs when its reply is asked for."""

    num_workers = 1

    def __init__(self, run: Callable[[Sequence[J]], list[Outcome[V, R]]]) -> None:
        self._run = run
        self._tasks: deque[Sequence[J]] = deque()

    def submit(self, worker_id: int, jobs: Sequence[J]) -> None:
        self._tasks.append(jobs)

    def receive(self, worker_id: int, timeout: float | None) -> Reply[V, R]:
        began = time.perf_counter()
        outcomes = self._run(self._tasks.popleft())
        return Reply(outcomes, time.perf_counter() - began, size_of(outcomes[0].value))

    def forget(self) -> None:
        self._tasks.clear()

    stop = forget
