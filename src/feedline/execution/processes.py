"""Worker processes, for user code."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import os
import pickle
import select
import signal
import socket
import sys
import time
import weakref
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np

from feedline.core import shared_memory
from feedline.core.buffers import SMALL
from feedline.execution import channel, worker_process
from feedline.execution.executor import Outcome, Reply, Worker, WorkerDiedError
from feedline.execution.pickling import dumps, dumps_for_new_process
from feedline.execution.transport import Receiver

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
        self._descriptor, self._edges = -1, list[tuple[int, int]]()

    def __reduce__(self) -> tuple[Any, ...]:
        body, left_out = dumps_for_new_process(self._worker, SMALL)
        sizes = [buffer.raw().nbytes for buffer in left_out]
        starts = [0, *itertools.accumulate(-(-size // 64) * 64 for size in sizes)]
        edges = [(start, start + size) for start, size in zip(starts, sizes, strict=False)]
        if edges != self._edges and edges:
            self._descriptor, self._edges = shared_memory.create(starts[-1]), edges
            weakref.finalize(self, os.close, self._descriptor)
            whole = shared_memory.attach(self._descriptor, starts[-1])
            for (start, stop), buffer in zip(edges, left_out, strict=True):
                whole[start:stop] = np.frombuffer(buffer.raw(), np.uint8)
        return _unpack, (body, DupFd(self._descriptor) if edges else None, edges)


class _Child:
    def __init__(self, context: Any, worker: Any, lane: int, lanes: int, spare: int) -> None:
        self.end, theirs = channel.open_channel()
        self.receiver, self.started = Receiver(self.end), False
        self.process = context.Process(
            target=worker_process.main,
            args=(worker, theirs, lane, lanes, spare),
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
    """Closing its channel tells a worker to go."""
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
            channel.send(child.end, dumps((self._generation, jobs, child.receiver.returned()), sys.maxsize)[0])

    def receive(self, lane: int, timeout: float | None) -> Reply:
        child = self._children[lane]
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            while True:
                child.wait(deadline)
                message = child.receiver.receive()
                if message == worker_process.STARTED:
                    child.started = True
                elif message is not None and message[0] == self._generation:
                    return Reply([Outcome(*row) for row in message[1]], *message[2:])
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
