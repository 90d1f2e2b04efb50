"""The caller's own thread, for batches that are quicker to make than to hand over."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from feedline.execution.executor import Outcome, Reply, size_of


class Inline:
    """A task runs when its reply is asked for."""

    lanes = 1

    def __init__(self, run: Callable[[list[Any]], list[Outcome]]) -> None:
        self._run = run
        self._tasks: deque[list[Any]] = deque()

    def submit(self, lane: int, jobs: list[Any]) -> None:
        self._tasks.append(jobs)

    def receive(self, lane: int, timeout: float | None) -> Reply:
        began = time.perf_counter()
        outcomes = self._run(self._tasks.popleft())
        return Reply(outcomes, time.perf_counter() - began, size_of(outcomes[0].value))

    def forget(self) -> None:
        self._tasks.clear()

    stop = forget
