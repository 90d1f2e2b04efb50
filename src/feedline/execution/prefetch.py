"""Ordered prefetching over any executor: how far ahead to work, in what pieces, and what to do when a worker dies."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from feedline.core.host import available_memory
from feedline.execution.executor import Executor, Outcome, Reply, WorkerDiedError

RETRIES = 3  # Times that a job is run again after its worker has died.
_TASK_SECONDS = 0.004  # Quick jobs are grouped into tasks of about this length, which hides the cost of sending.
_TASK_BYTES = 4 << 20
_TASK_JOBS = 256
_MEMORY_SHARE = 0.25  # Of the available memory, for batches that wait.

log = logging.getLogger("feedline")


@dataclass(slots=True)
class _Lane:
    unsent: list[Any] = field(default_factory=list)
    running: int = 0
    ready: deque[Outcome] = field(default_factory=deque)
    deaths: int = 0  # Since its last reply.


@dataclass(slots=True)
class Times:
    waited: float = 0  # For replies, by the caller.
    worked: float = 0  # By the workers.


class Prefetcher:
    """`put` jobs while there is `room`. `get` gives their outcomes in the same order.

    Unless `flexible`, the number of jobs ahead never depends on timing, since someone can see how far we have read.
    `revive(lane, job)` adapts the first job of a replaced worker. Batches that wait take up to `memory` bytes.
    """

    def __init__(
        self,
        executor: Executor,
        ahead: int,
        timeout: float,
        *,
        flexible: bool,
        revive: Callable[[int, Any], Any],
        memory: int | None = None,
    ) -> None:
        self.executor = executor
        self.times = Times()
        self.waiting: deque[tuple[int, Any, Any]] = deque()  # Lane, job, and the caller's note on it.
        self._ahead = ahead
        self._timeout = timeout or None
        self._flexible = flexible
        self._revive = revive
        self._limit = memory
        self._lanes: defaultdict[int, _Lane] = defaultdict(_Lane)
        self._stopped = False
        self._group = 1  # The jobs in a task.
        self._window = min(ahead, executor.lanes) if flexible else ahead  # Until we know the size of a batch.

    @property
    def room(self) -> int:
        return self._window - len(self.waiting)

    def put(self, number: int, job: Any, note: Any = None) -> None:
        self.waiting.append((number, job, note))
        lane = self._lanes[number]
        lane.unsent.append(job)
        if len(lane.unsent) >= self._group:
            self._send(number)

    def flush(self) -> None:
        """Send the groups that are not full."""
        for number in self._lanes:
            self._send(number)

    def _send(self, number: int) -> None:
        lane = self._lanes[number]
        if lane.unsent and not self._stopped:
            jobs, lane.unsent = lane.unsent, []
            lane.running += len(jobs)
            self.executor.submit(number, jobs)

    def get(self) -> tuple[int, Any, Any, Outcome]:
        """The oldest job's lane, the job, its note and its outcome. To go on after a WorkerDiedError, `stop` first."""
        if self._stopped:
            self._stopped = False
            for number in self._lanes:
                self._resubmit(number)
        number, job, note = self.waiting[0]
        lane = self._lanes[number]
        while not lane.ready:
            if not lane.running:
                self._send(number)
            try:
                self._receive(number, self._timeout)
            except TimeoutError:
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds") from None
        self.waiting.popleft()
        return number, job, note, lane.ready.popleft()

    def _receive(self, number: int, timeout: float | None) -> None:
        lane = self._lanes[number]
        began = time.perf_counter()
        try:
            reply = self.executor.receive(number, timeout)
        except WorkerDiedError as death:
            lane.deaths += 1
            if lane.deaths > RETRIES:
                lane.deaths = 0
                lane.ready.append(Outcome(error=death))
            else:
                log.warning("%s Starting another, and making its batches again.", death)
                self._resubmit(number)
        else:
            lane.running -= len(reply.outcomes)
            lane.deaths = 0
            lane.ready += reply.outcomes
            self._adapt(reply)
            self.times.waited += time.perf_counter() - began
            self.times.worked += reply.seconds

    def change_next(self, change: Callable[[Any], Any]) -> None:
        """Put the value that `get` will give next through `change` now, if it is ready."""
        if self._stopped or not self.waiting:
            return
        number, _, _ = self.waiting[0]
        lane = self._lanes[number]
        if lane.running and not lane.ready:
            with contextlib.suppress(TimeoutError):
                self._receive(number, 0)
        if lane.ready and lane.ready[0].error is None:
            lane.ready[0] = lane.ready[0]._replace(value=change(lane.ready[0].value))

    def stop(self) -> None:
        """End the workers. The next `get` starts new ones, and runs the waiting jobs on them."""
        self._stopped = True
        self.executor.stop()

    def _resubmit(self, number: int) -> None:
        """One job to a task, so that another death points at one job."""
        jobs = [job for lane, job, _ in self.waiting if lane == number]
        lane = self._lanes[number]
        lane.unsent.clear()
        lane.ready.clear()
        lane.running = len(jobs)
        for position, job in enumerate(jobs):
            self.executor.submit(number, [job if position else self._revive(number, job)])

    @functools.cached_property
    def _memory(self) -> int:
        return self._limit or int(_MEMORY_SHARE * available_memory())

    def _adapt(self, reply: Reply) -> None:
        nbytes = max(reply.nbytes, 1)
        if self._flexible:
            by_time = int(_TASK_SECONDS * len(reply.outcomes) / max(reply.seconds, 1e-9))
            self._group = max(1, min(by_time, _TASK_BYTES // nbytes, _TASK_JOBS, 4 * self._group))
        self._window = self._ahead * self._group
        if self._window * nbytes > 64 * _TASK_BYTES:  # Less is always allowed, without asking for the free memory.
            self._window = max(1, min(self._window, self._memory // nbytes))
