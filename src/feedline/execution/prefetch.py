"""Ordered prefetching over any executor: how far ahead to work, in what pieces, and what to do when a worker dies."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from feedline.core.host import available_memory
from feedline.execution.executor import Executor, J, Outcome, R, Reply, V, WorkerDiedError

N = TypeVar("N")  # The caller's note on a job, which stays in this process.

RETRIES = 3  # Times that a job is run again after its worker has died.
_TASK_SECONDS = 0.004  # Quick jobs are grouped into tasks of about this length, which hides the cost of sending.
_TASK_BYTES = 4 << 20
_TASK_JOBS = 256
_MEMORY_SHARE = 0.25  # Of the available memory, for batches that wait.

log = logging.getLogger("feedline")


@dataclass(slots=True)
class _Queue(Generic[J, V, R]):
    """The jobs of one worker, in the three stages that they go through."""

    unsent: list[J] = field(default_factory=list)
    running: int = 0
    ready: deque[Outcome[V, R]] = field(default_factory=deque)
    deaths: int = 0  # Since its last reply.


@dataclass(slots=True)
class Times:
    """The seconds that the caller has waited for replies, and that the workers have spent on jobs."""

    waited: float = 0
    worked: float = 0


class Prefetcher(Generic[J, V, R, N]):
    """`put` jobs while there is `room`. `get` gives their outcomes in the same order.

    Unless `flexible`, the number of jobs ahead never depends on timing, since someone can see how far we have read.
    `revive(worker_id, job)` adapts the first job of a replaced worker. Batches that wait take up to `memory` bytes.
    """

    def __init__(
        self,
        executor: Executor[J, V, R],
        ahead: int,
        timeout: float,
        *,
        flexible: bool,
        revive: Callable[[int, J], J],
        memory: int | None = None,
    ) -> None:
        self.executor = executor
        self.times = Times()
        self.waiting: deque[tuple[int, J, N]] = deque()  # Each job, between its worker's number and its note.
        self._ahead = ahead
        self._timeout = timeout or None
        self._flexible = flexible
        self._revive = revive
        self._limit = memory
        self._queues: defaultdict[int, _Queue[J, V, R]] = defaultdict(_Queue)
        self._stopped = False
        self._group = 1  # The jobs in a task.
        self._window = min(ahead, executor.num_workers) if flexible else ahead  # Until `_adapt` has seen a batch.

    @property
    def room(self) -> int:
        """How many more jobs may be put now."""
        return self._window - len(self.waiting)

    def put(self, worker_id: int, job: J, note: N) -> None:
        """Give a job to a worker. `get` gives the note back with its outcome."""
        self.waiting.append((worker_id, job, note))
        queue = self._queues[worker_id]
        queue.unsent.append(job)
        if len(queue.unsent) >= self._group:
            self._send(worker_id)

    def flush(self) -> None:
        """Send the groups that are not full."""
        for worker_id in self._queues:
            self._send(worker_id)

    def _send(self, worker_id: int) -> None:
        queue = self._queues[worker_id]
        if queue.unsent and not self._stopped:
            jobs, queue.unsent = queue.unsent, []
            queue.running += len(jobs)
            self.executor.submit(worker_id, jobs)

    def get(self) -> tuple[int, J, N, Outcome[V, R]]:
        """The oldest job's worker, the job, its note and its outcome. After a WorkerDiedError, `stop` to go on."""
        if self._stopped:
            self._stopped = False
            for worker_id in self._queues:
                self._resubmit(worker_id)
        worker_id, job, note = self.waiting[0]
        queue = self._queues[worker_id]
        while not queue.ready:
            if not queue.running:
                self._send(worker_id)
            try:
                self._receive(worker_id, self._timeout)
            except TimeoutError:
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds") from None
        self.waiting.popleft()
        return worker_id, job, note, queue.ready.popleft()

    def _receive(self, worker_id: int, timeout: float | None) -> None:
        queue = self._queues[worker_id]
        began = time.perf_counter()
        try:
            reply = self.executor.receive(worker_id, timeout)
        except WorkerDiedError as death:
            queue.deaths += 1
            if queue.deaths > RETRIES:
                queue.deaths = 0
                queue.ready.append(Outcome(error=death))
            else:
                log.warning("%s Starting another, and making its batches again.", death)
                self._resubmit(worker_id)
        else:
            queue.running -= len(reply.outcomes)
            queue.deaths = 0
            queue.ready += reply.outcomes
            self._adapt(reply)
            self.times.waited += time.perf_counter() - began
            self.times.worked += reply.seconds

    def change_next(self, change: Callable[[V], V]) -> None:
        """Put the value that `get` will give next through `change` now, if it is ready."""
        if self._stopped or not self.waiting:
            return
        worker_id, _, _ = self.waiting[0]
        queue = self._queues[worker_id]
        if queue.running and not queue.ready:
            with contextlib.suppress(TimeoutError):
                self._receive(worker_id, 0)
        if queue.ready and queue.ready[0].error is None and (value := queue.ready[0].value) is not None:
            queue.ready[0] = queue.ready[0]._replace(value=change(value))

    def stop(self) -> None:
        """End the workers. The next `get` starts new ones, and runs the waiting jobs on them."""
        self._stopped = True
        self.executor.stop()

    def _resubmit(self, worker_id: int) -> None:
        """Send a worker's jobs again, each as a task of its own, so that another death points at one job."""
        jobs = [job for owner, job, _ in self.waiting if owner == worker_id]
        queue = self._queues[worker_id]
        queue.unsent.clear()
        queue.ready.clear()
        queue.running = len(jobs)
        for position, job in enumerate(jobs):
            self.executor.submit(worker_id, [job if position else self._revive(worker_id, job)])

    @functools.cached_property
    def _memory(self) -> int:
        return self._limit or int(_MEMORY_SHARE * available_memory())

    def _adapt(self, reply: Reply[V, R]) -> None:
        nbytes = max(reply.nbytes, 1)
        if self._flexible:
            by_time = int(_TASK_SECONDS * len(reply.outcomes) / max(reply.seconds, 1e-9))
            self._group = max(1, min(by_time, _TASK_BYTES // nbytes, _TASK_JOBS, 4 * self._group))
        self._window = self._ahead * self._group
        if self._window * nbytes > 64 * _TASK_BYTES:  # Less is always allowed, without asking for the free memory.
            self._window = max(1, min(self._window, self._memory // nbytes))
