"""The caller's own thread, for batches that are quicker to make than to hand over."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from feedline.execution.executor import Outcome, Reply


class Inline:
    """A job runs when its reply is asked for."""

    lanes = 1

    def __init__(self, run: Callable[[Any], Outcome]) -> None:
        self._run, self._jobs = run, deque[Any]()

    def submit(self, lane: int, jobs: list[Any]) -> None:
        self._jobs += jobs

    def receive(self, lane: int, timeout: float | None) -> Reply:
        return Reply([self._run(self._jobs.popleft())], 0.0, 0)

    def forget(self) -> None:
        self._jobs.clear()

    stop = forget
