"""The life of a worker process."""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import queue
import signal
import socket
import threading
import time
from collections.abc import Iterable

import torch

from feedline.core import buffers
from feedline.core.collate import stack_tensors
from feedline.core.torch_private import collate_fn_map, stock_collators
from feedline.execution import channel
from feedline.execution.executor import Outcome, Worker, size_of
from feedline.execution.pickling import packed, sendable
from feedline.execution.transport import Sender

GRACE_SECONDS = 2.0  # For the running job to end and for the user's files to close, once the parent has let go.
_REPLY_SECONDS = 0.02  # If a task's jobs turn out slow, finished ones do not wait for the rest.
STARTED = "started"


class _Inbox:
    """Reads in a thread of its own, so the parent never blocks on sending, and a stuck worker still sees it go."""

    def __init__(self, end: socket.socket) -> None:
        self.messages: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.closed = False
        threading.Thread(target=self._read, args=(end,), daemon=True).start()

    def _read(self, end: socket.socket) -> None:
        with contextlib.suppress(EOFError):
            while True:
                message, _ = channel.receive(end)
                self.messages.put(message)
        self.closed = True
        self.messages.put(None)
        time.sleep(GRACE_SECONDS)
        os._exit(0)


def _reply(sender: Sender, generation: int, outcomes: list[Outcome], seconds: float) -> None:
    nbytes = size_of(outcomes[0].value)
    rows = list(map(packed, outcomes))
    try:
        sender.send((generation, rows, seconds, nbytes))
    except ConnectionError:
        raise
    except Exception:  # Some outcome cannot be pickled.
        sender.send((generation, list(map(sendable, rows)), seconds, nbytes))


def _answer(sender: Sender, generation: int, coming: Iterable[Outcome]) -> None:
    """Run one task. It is a function of its own so that its outcomes, which hold slots, go when it ends."""
    outcomes = []
    began = time.perf_counter()
    for outcome in coming:
        outcomes.append(outcome)
        if (now := time.perf_counter()) - began > _REPLY_SECONDS:
            _reply(sender, generation, outcomes, now - began)
            outcomes = []
            began = now
    if outcomes:
        _reply(sender, generation, outcomes, time.perf_counter() - began)


def _serve(worker: Worker, failure: Exception | None, inbox: _Inbox, sender: Sender) -> None:
    """A worker that could not start answers each job with that `failure`."""
    while (message := inbox.messages.get()) is not None and not inbox.closed:
        generation, jobs, returned = pickle.loads(message)
        sender.give_back(returned)
        _answer(sender, generation, worker.run(jobs) if failure is None else [Outcome(error=failure)] * len(jobs))


def main(worker: Worker, end: socket.socket, lane: int, lanes: int, spare: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group. It is the parent's to handle.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.freeze()  # A collection would write to every inherited object, and so copy the parent's memory.
    torch.set_num_threads(1)
    if collate_fn_map[torch.Tensor] is stock_collators[torch.Tensor]:
        collate_fn_map[torch.Tensor] = stack_tensors  # For a collate_fn that calls torch's, which would use /dev/shm.
    inbox, sender = _Inbox(end), Sender(end, spare)
    buffers.current_pool.set(sender)
    with contextlib.suppress(ConnectionError):
        sender.send(STARTED)
        failure = None
        try:
            worker.start(lane, lanes)
        except Exception as error:
            failure = error
        _serve(worker, failure, inbox, sender)
    worker.finish()
