"""Worker processes, for user code."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import select
import signal
import socket
import time
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.context import BaseContext
from multiprocessing.reduction import DupFd
from typing import Any, Generic

from feedline.core.memory import shared_memory
from feedline.core.memory.buffers import SMALL
from feedline.execution import channel, open_files, worker_process
from feedline.execution.executor import J, Outcome, R, Reply, V, Worker, WorkerDiedError
from feedline.execution.pickling import dumps, dumps_for_new_process
from feedline.execution.transport import Receiver, aligned

_PULSE_SECONDS = 0.5  # A dead worker's channel stays open if a child of its own holds it, so we also ask.


def _unpack(body: bytes, memory: shared_memory.SentDescriptor | None, edges: list[tuple[int, int]]) -> object:
    arrays = []
    if memory is not None:
        descriptor = memory.detach()
        whole = shared_memory.attach(descriptor, os.fstat(descriptor).st_size, shared=False)
        os.close(descriptor)
        arrays = [whole[start:stop] for start, stop in edges]
    return pickle.loads(body, buffers=arrays)


class _Parcel:
    """A worker on its way to a process that does not fork. All such processes share one copy of its arrays."""

    def __init__(self, worker: object) -> None:
        self._worker = worker
        self._descriptor = -1
        self._edges: list[tuple[int, int]] = []  # Of each array in the shared copy.

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        body, arrays = dumps_for_new_process(self._worker, SMALL)
        edges, size = [], 0
        for array in arrays:
            edges.append((size, size + array.nbytes))
            size += aligned(array.nbytes)
        if edges and edges != self._edges:
            self._descriptor = shared_memory.create(size)
            self._edges = edges
            weakref.finalize(self, os.close, self._descriptor)
            whole = shared_memory.attach(self._descriptor, size)
            for (start, stop), array in zip(edges, arrays, strict=True):
                whole[start:stop] = array
        return _unpack, (body, DupFd(self._descriptor) if edges else None, edges)


class _Child:
    """One worker process, and the parent's end of the channel to it. `context` is one of `multiprocessing`'s."""

    def __init__(self, context: Any, worker: object, worker_id: int, num_workers: int, spare: int) -> None:
        self.end, theirs = channel.open_channel()
        self.receiver = Receiver(self.end)
        self.started = False
        offsets = open_files.read_offsets() if context.get_start_method() == "fork" else {}
        self.process = context.Process(
            target=worker_process.main,
            args=([worker], theirs, worker_id, num_workers, spare, offsets),
            name=f"feedline-{worker_id}",
            daemon=True,
        )
        with theirs:
            try:
                self.process.start()
            except BaseException:
                self.end.close()
                raise
        self.poll = select.poll()
        self.poll.register(self.end, select.POLLIN)

    def wait(self, deadline: float | None) -> None:
        """Wait until there is something to read. Raises EOFError if there never will be."""
        while True:
            left = _PULSE_SECONDS if deadline is None else min(_PULSE_SECONDS, deadline - time.monotonic())
            if self.poll.poll(1000 * max(left, 0)):
                return
            if not self.process.is_alive():
                raise EOFError
            if left <= 0:
                raise TimeoutError


def _end(children: dict[int, _Child], owner: int) -> None:
    """End the workers by closing their channels. Only the process `owner` does so, and not a fork of it."""
    ending = list(children.values()) if os.getpid() == owner else []
    children.clear()
    for child in ending:
        with contextlib.suppress(OSError):
            child.end.shutdown(socket.SHUT_RDWR)
        child.end.close()
    deadline = time.monotonic() + worker_process.GRACE_SECONDS
    try:
        for child in ending:
            child.process.join(max(deadline - time.monotonic(), 0))
    finally:
        for child in ending:
            child.process.kill()
            child.process.join()


def _cause(code: int | None) -> str:
    if code is None or code >= 0:
        return f"exited with code {code}"
    hint = ", as happens when memory runs out" if -code == signal.SIGKILL else ""
    return f"was killed by signal {-code} ({signal.strsignal(-code)}{hint})"


class Processes(Generic[J, V, R]):
    """Each worker is a process, which keeps up to `spare` idle buffers of each size for its batches."""

    def __init__(self, worker: Worker[J, V, R], num_workers: int, context: BaseContext | None, spare: int) -> None:
        self.num_workers, self._spare = num_workers, spare
        self._context = context or multiprocessing.get_context()
        self._worker = worker if self._context.get_start_method() == "fork" else _Parcel(worker)
        self._children: dict[int, _Child] = {}
        self._generation = 0  # Each reply carries this number, so that replies to forgotten jobs can be dropped.
        weakref.finalize(self, _end, self._children, os.getpid())

    def _child(self, worker_id: int) -> _Child:
        if worker_id not in self._children:
            self._children[worker_id] = _Child(self._context, self._worker, worker_id, self.num_workers, self._spare)
        return self._children[worker_id]

    def start_all(self) -> None:
        """Start the workers now. Otherwise each starts with its first job."""
        for worker_id in range(self.num_workers):
            self._child(worker_id)

    def submit(self, worker_id: int, jobs: Sequence[J]) -> None:
        child = self._child(worker_id)
        with contextlib.suppress(ConnectionError):  # `receive` finds out that it has died.
            channel.send(child.end, dumps((self._generation, jobs, child.receiver.returned())).body)

    def receive(self, worker_id: int, timeout: float | None) -> Reply[V, R]:
        child = self._children[worker_id]
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            while True:
                child.wait(deadline)
                message = child.receiver.receive()
                if message is None:
                    continue
                header, rows = message
                if header == worker_process.STARTED:
                    child.started = True
                    continue
                generation, seconds, nbytes = header
                if generation == self._generation:
                    return Reply([Outcome(*row) for row in rows], seconds, nbytes)
        except EOFError:
            _end({worker_id: self._children.pop(worker_id)}, os.getpid())
        what = f"DataLoader worker {worker_id} (pid {child.process.pid}) {_cause(child.process.exitcode)}"
        if not child.started and child.process.exitcode >= 0:
            raise RuntimeError(
                f"{what} before it could start; its error is printed above. Unless workers fork, the script's "
                "main code must stand under `if __name__ == '__main__':`."
            )
        raise WorkerDiedError(f"{what}.")

    def forget(self) -> None:
        self._generation += 1

    def stop(self) -> None:
        _end(self._children, os.getpid())
