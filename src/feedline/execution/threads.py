"""Threads, for work that releases the GIL."""

from __future__ import annotations

import itertools
import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic

from feedline.execution.executor import J, Outcome, R, Reply, V, Worker, size_of


class Threads(Generic[J, V, R]):
    """Any free thread takes the next task. The number of a worker only says in which queue its reply waits."""

    def __init__(self, worker: Worker[J, V, R], num_workers: int) -> None:
        self.worker, self.num_workers = worker, num_workers
        self._pool: ThreadPoolExecutor | None = None
        self._futures: defaultdict[int, deque[Future[Reply[V, R]]]] = defaultdict(deque)

    def submit(self, worker_id: int, jobs: Sequence[J]) -> None:
        if self._pool is None:
            self._pool = ThreadPoolExecutor(self.num_workers, "feedline")
            self._task = _Task(self.worker, self.num_workers)
        self._futures[worker_id].append(self._pool.submit(self._task, jobs))

    def receive(self, worker_id: int, timeout: float | None) -> Reply[V, R]:
        reply = self._futures[worker_id][0].result(timeout)
        self._futures[worker_id].popleft()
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


class _Task(Generic[J, V, R]):
    """What the threads of one pool call. Each starts the worker before its first jobs."""

    def __init__(self, worker: Worker[J, V, R], num_workers: int) -> None:
        self._worker, self._lanes = worker, num_workers
        self._thread = threading.local()
        self._numbers = itertools.count()

    def __call__(self, jobs: Sequence[J]) -> Reply[V, R]:
        if not hasattr(self._thread, "started"):
            try:
                self._worker.start(next(self._numbers) % self._lanes, self._lanes)
            except Exception as error:
                return Reply([Outcome(error=error)] * len(jobs), seconds=1.0, nbytes=0)
            self._thread.started = True
        began = time.perf_counter()
        outcomes = list(self._worker.run(jobs))
        return Reply(outcomes, time.perf_counter() - began, size_of(outcomes[0].value))
