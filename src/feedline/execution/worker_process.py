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
from typing import Final

import torch

from feedline.core.collate import stack_tensors
from feedline.core.memory import buffers
from feedline.core.torch_private import collate_fn_map, set_worker_info, stock_collators
from feedline.execution import channel, open_files
from feedline.execution.executor import J, Outcome, R, V, Worker, size_of
from feedline.execution.pickling import pack_outcome
from feedline.execution.transport import Sender

GRACE_SECONDS = 5.0  # For the running job and the user's finalisers, once the parent has let go. It is torch's too.
_REPLY_SECONDS = 0.02  # If a task's jobs turn out slow, finished ones do not wait for the rest.
STARTED: Final = "started"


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


def _answer(sender: Sender, generation: int, coming: Iterable[Outcome[V, R]]) -> None:
    """Run one task. It is a function of its own so that its outcomes, which hold slots, go when it ends."""
    nbytes = None  # Of the first outcome that waits to be sent.
    began = time.perf_counter()
    for outcome in coming:
        nbytes = size_of(outcome.value) if nbytes is None else nbytes
        pack_outcome(sender.pack, outcome)
        if (now := time.perf_counter()) - began > _REPLY_SECONDS:
            sender.send((generation, now - began, nbytes))
            nbytes, began = None, now
    if nbytes is not None:
        sender.send((generation, time.perf_counter() - began, nbytes))


def _serve(worker: Worker[J, V, R], failure: Exception | None, inbox: _Inbox, sender: Sender) -> None:
    """A worker that could not start answers each job with that `failure`."""
    while (message := inbox.messages.get()) is not None and not inbox.closed:
        generation, jobs, returned = pickle.loads(message)
        sender.give_back(returned)
        _answer(sender, generation, worker.run(jobs) if failure is None else [Outcome(error=failure)] * len(jobs))


def _leave_signals_to_the_parent() -> None:
    """Ctrl-C reaches the whole group, and is the parent's to handle."""
    signal.set_wakeup_fd(-1)  # Or an event loop in the parent would take this process's signals for its own.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        # With SIG_IGN, the programs that user code starts would ignore it too, and outlive the run.
        signal.signal(signal.SIGINT, lambda number, frame: None)


def main(
    held: list[Worker[J, V, R]],
    end: socket.socket,
    worker_id: int,
    num_workers: int,
    spare: int,
    offsets: dict[int, int],
) -> None:
    """Serve tasks until the parent lets go. The settings that this changes are those of the worker process alone."""
    worker = held.pop()  # The process object keeps its arguments, and would keep the dataset's `__del__` from running.
    _leave_signals_to_the_parent()
    open_files.reopen(offsets)
    gc.freeze()  # A collection would write to every inherited object, and so copy the parent's memory.
    torch.set_num_threads(1)
    # A user's collate_fn often calls torch's, which in a worker stacks into a new file in /dev/shm. Ours gives the same
    # tensor in a slot, which is sent without a copy. torch documents this table as the way to change its collation.
    if collate_fn_map[torch.Tensor] is stock_collators[torch.Tensor]:
        collate_fn_map[torch.Tensor] = stack_tensors
    inbox, sender = _Inbox(end), Sender(end, spare)
    buffers.current_pool.set(sender)
    with contextlib.suppress(ConnectionError):
        sender.send(STARTED)
        failure = None
        try:
            worker.start(worker_id, num_workers)
        except Exception as error:
            failure = error
        _serve(worker, failure, inbox, sender)
    worker.finish()
    set_worker_info(None)
    gc.unfreeze()  # A process that was not forked collects its objects at exit.
