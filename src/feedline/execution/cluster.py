"""Workers on a Ray cluster: one actor for each worker. The plan goes to the cluster once, and jobs are small."""

from __future__ import annotations

import contextlib
import os
import pickle
import socket
import sys
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Generic

import torch

from feedline.core.errors import locate, missing_extra
from feedline.core.memory import buffers
from feedline.execution.executor import J, Outcome, R, Reply, V, Worker, WorkerDiedError, size_of
from feedline.execution.pickling import Pickled, dumps, dumps_by_value, pack_outcome

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorHandle


def connected_ray() -> ModuleType:
    """The `ray` module, if the user has connected it to a cluster."""
    try:
        import ray
    except ImportError as error:
        raise missing_extra("ray", error) from error
    if not ray.is_initialized():
        raise RuntimeError('feedline starts no Ray cluster. Connect to yours first, with ray.init(address="auto").')
    return ray


def _explained(error: BaseException | None) -> BaseException | None:
    if isinstance(error, FileNotFoundError):
        advice = "every node needs the data and FEEDLINE_CACHE at the same paths, on shared or remote storage"
        return locate(error, f"on the Ray node {socket.gethostname()}: {advice}")
    if isinstance(error, ModuleNotFoundError):
        return locate(error, f"on the Ray node {socket.gethostname()}: install it there, or name it in runtime_env")
    return error


class _Actor:
    """One worker. It sends and takes `Pickled` values, since Ray moves their arrays without pickling them again."""

    def __init__(self, plan: Pickled, folder: str, worker_id: int, num_workers: int) -> None:
        torch.set_num_threads(1)
        self._pool = buffers.BufferPool(spare=4)
        buffers.current_pool.set(self._pool)
        with contextlib.suppress(OSError):  # Relative paths mean the same here, if this node has the folder.
            os.chdir(folder)
        self._failure = None
        try:
            self._worker = pickle.loads(plan.body, buffers=[array.copy() for array in plan.arrays])
            self._worker.start(worker_id, num_workers)
        except Exception as error:
            self._failure = error

    def run(self, message: bytes) -> tuple[list[Pickled], float, int]:
        buffers.current_pool.set(self._pool)
        began = time.perf_counter()
        jobs = pickle.loads(message)
        made = [Outcome(error=self._failure)] * len(jobs) if self._failure else self._worker.run(jobs)
        rows, nbytes = [], 0
        for value, error, report in made:
            outcome = Outcome(value, _explained(error), report)
            body, arrays = pack_outcome(lambda row: dumps(row, buffers.SMALL), outcome)
            # User code may refill its arrays for the next job of this task.
            rows.append(Pickled(body, [array.copy() for array in arrays] if len(jobs) > 1 else arrays))
            nbytes = nbytes or size_of(value)
        return rows, time.perf_counter() - began, nbytes


def _kill(actors: dict[int, ActorHandle], owner: int) -> None:
    ray = sys.modules["ray"]
    while actors and os.getpid() == owner and ray.is_initialized():
        ray.kill(actors.popitem()[1])


class Cluster(Generic[J, V, R]):
    """Each actor reserves a CPU while some are free. Others reserve none, so that a lost node stalls nothing."""

    def __init__(self, worker: Worker[J, V, R], num_workers: int) -> None:
        self.num_workers = num_workers
        self._ray = connected_ray()
        self._plan = self._ray.put(dumps_by_value(worker, buffers.SMALL))
        self._free = int(self._ray.available_resources().get("CPU", 0))
        self._actors: dict[int, ActorHandle] = {}
        self._replies: defaultdict[int, deque[ObjectRef]] = defaultdict(deque)
        self._pool = buffers.BufferPool(spare=4)
        self._kind = self._ray.remote(_Actor)
        weakref.finalize(self, _kill, self._actors, os.getpid())

    def submit(self, worker_id: int, jobs: Sequence[J]) -> None:
        if worker_id not in self._actors:
            kind = self._kind.options(num_cpus=int(self._free > 0), scheduling_strategy="SPREAD")
            self._actors[worker_id] = kind.remote(self._plan, os.getcwd(), worker_id, self.num_workers)
            self._free -= 1
        self._replies[worker_id].append(self._actors[worker_id].run.remote(dumps_by_value(jobs).body))

    def receive(self, worker_id: int, timeout: float | None) -> Reply[V, R]:
        errors = self._ray.exceptions
        try:
            rows, seconds, nbytes = self._ray.get(self._replies[worker_id][0], timeout=timeout)
        except errors.GetTimeoutError:
            raise TimeoutError from None
        except errors.RayTaskError:
            raise
        except errors.RayError as error:  # The actor, its node or its reply is gone.
            if getattr(error, "actor_init_failed", False):
                raise RuntimeError(f"A Ray worker could not start. Is feedline installed on every node? {error}")
            self._ray.kill(self._actors.pop(worker_id))
            self._replies[worker_id].clear()
            self._free = 0
            raise WorkerDiedError(f"Ray worker {worker_id} was lost ({type(error).__name__}).") from None
        self._replies[worker_id].popleft()
        return Reply(list(map(self._unpack, rows)), seconds, nbytes)

    def _unpack(self, row: Pickled) -> Outcome[V, R]:
        copies = [self._pool.take(len(array)) for array in row.arrays]  # Ray's memory is read-only.
        for copy, array in zip(copies, row.arrays, strict=True):
            copy[:] = array
        return Outcome(*pickle.loads(row.body, buffers=copies))

    def forget(self) -> None:
        self._replies.clear()

    def stop(self) -> None:
        self.forget()
        _kill(self._actors, os.getpid())
