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
from multiprocessing.reduction import DupFd
from typing import Any

from feedline.core.memory import shared_memory
from feedline.core.memory.buffers import SMALL
from feedline.execution import channel, open_files, worker_process
from feedline.execution.executor import Outcome, Reply, Worker, WorkerDiedError
from feedline.execution.pickling import dumps, dumps_for_new_process
from feedline.execution.transport import Receiver, aligned

_PULSE_SECONDS = 0.5  # A dead worker's channel stays open if a child of its own holds it, so we also ask.


def _unpack(body: bytes, memory: Any, edges: list[tuple[int, int]]) -> Worker:
    arrays = []
    if edges:
        descriptor = memory.detach()
        whole = shared_memory.attach(descriptor, os.fstat(descriptor).st_size, shared=False)
        os.close(descriptor)
        arrays = [whole[start:stop] for start, stop in edges]
    return pickle.loads(body, buffers=arrays)


class _Parcel:
    """A worker on its way to a process that does not fork. All such processes share one copy of its arrays."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._descriptor = -1
        self._edges: list[tuple[int, int]] = []  # Of each array in the shared copy.

    def __reduce__(self) -> tuple[Any, ...]:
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
    def __init__(self, context: Any, worker: Any, lane: int, lanes: int, spare: int) -> None:
        self.end, theirs = channel.open_channel()
        self.receiver = Receiver(self.end)
        self.started = False
        offsets = open_files.read_offsets() if context.get_start_method() == "fork" else {}
        self.process = context.Process(
            target=worker_process.main,
            args=([worker], theirs, lane, lanes, spare, offsets),
            name=f"feedline-{lane}",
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
        """Until there is something to read. Raises EOFError if there never will be."""
        while True:
            left = _PULSE_SECONDS if deadline is None else min(_PULSE_SECONDS, deadline - time.monotonic())
            if self.poll.poll(1000 * max(left, 0)):
                return
            if not self.process.is_alive():
                raise EOFError
            if left <= 0:
                raise TimeoutError


def _end(children: dict[int, _Child], owner: int) -> None:
    """Closing its channel tells a worker to go. A fork of the `owner` leaves them alone."""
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


class Processes:
    def __init__(self, worker: Worker, lanes: int, context: Any, spare: int) -> None:
        self.lanes, self._spare = lanes, spare
        self._context = context or multiprocessing.get_context()
        self._worker = worker if self._context.get_start_method() == "fork" else _Parcel(worker)
        self._children: dict[int, _Child] = {}
        self._generation = 0  # Replies to forgotten jobs carry an older one.
        weakref.finalize(self, _end, self._children, os.getpid())

    def submit(self, lane: int, jobs: list[Any]) -> None:
        child = self._children.get(lane)
        if child is None:
            child = self._children[lane] = _Child(self._context, self._worker, lane, self.lanes, self._spare)
        with contextlib.suppress(ConnectionError):  # `receive` finds out that it has died.
            channel.send(child.end, dumps((self._generation, jobs, child.receiver.returned())).body)

    def receive(self, lane: int, timeout: float | None) -> Reply:
        child = self._children[lane]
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
            _end({lane: self._children.pop(lane)}, os.getpid())
        what = f"DataLoader worker {lane} (pid {child.process.pid}) {_cause(child.process.exitcode)}"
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
