"""Threads, for work that releases the GIL."""

from __future__ import annotations

import itertools
import threading
import time
from collections import defaultdict, deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from feedline.execution.executor import Outcome, Reply, Worker, size_of


class Threads:
    """Any free thread takes the next task. Lanes only sort the replies."""

    def __init__(self, worker: Worker, lanes: int) -> None:
        self.worker, self.lanes = worker, lanes
        self._pool: ThreadPoolExecutor | None = None
        self._futures: defaultdict[int, deque[Future[Reply]]] = defaultdict(deque)

    def submit(self, lane: int, jobs: list[Any]) -> None:
        if self._pool is None:
            self._pool = ThreadPoolExecutor(self.lanes, "feedline")
            self._task = _Task(self.worker, self.lanes)
        self._futures[lane].append(self._pool.submit(self._task, jobs))

    def receive(self, lane: int, timeout: float | None) -> Reply:
        reply = self._futures[lane][0].result(timeout)
        self._futures[lane].popleft()
        return reply

    def forget(self) -> None:
        for future in itertools.chain(*self._futures.values()):
            future.cancel()
        self._futures.clear()

    def stop(self) -> None:
        self.forget()
        if self._pool is not None:
            self._pool.shutdown(wait=False)  # A thread cannot be interrupted. It ends when its task does.
            self._pool = None


class _Task:
    """What the threads of one pool call. Each starts the worker before its first jobs."""

    def __init__(self, worker: Worker, lanes: int) -> None:
        self._worker, self._lanes = worker, lanes
        self._thread = threading.local()
        self._numbers = itertools.count()

    def __call__(self, jobs: list[Any]) -> Reply:
        if not hasattr(self._thread, "started"):
            try:
                self._worker.start(next(self._numbers) % self._lanes, self._lanes)
            except Exception as error:
                return Reply([Outcome(error=error)] * len(jobs), seconds=1.0, nbytes=0)
            self._thread.started = True
        began = time.perf_counter()
        outcomes = list(self._worker.run(jobs))
        return Reply(outcomes, time.perf_counter() - began, size_of(outcomes[0].value))
