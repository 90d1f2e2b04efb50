"""The memory behind a loader's cache, and its budget."""

from __future__ import annotations

import os
import weakref
from multiprocessing.reduction import DupFd

import numpy as np

from feedline.core.host import available_memory
from feedline.core.memory import shared_memory
from feedline.core.memory.buffers import address_of

AUTO_SHARE = 0.25  # Of this rank's available memory, for all the loaders of a process together.
LEDGER_LINES = 256  # The most arenas that can share one budget. Any more get no room.
_COUNTERS = 64  # The hits, the misses and the refusals stand first in an arena, as 64-bit words.

# What a kernel needs to store in an arena: its address, the budget, the address of the ledger, and its line there.
Room = tuple[int, int, int, int]
NO_ROOM: Room = (0, 0, 0, 0)

_automatic: weakref.WeakSet[Arena] = weakref.WeakSet()


class _SharedWords:
    """Shared memory, as 64-bit words. A worker process that is started with it maps the same memory."""

    def __init__(self, descriptor: int) -> None:
        self.process = os.getpid()
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self.words = shared_memory.attach(descriptor, os.fstat(descriptor).st_size // 8 * 8).view(np.int64)

    def __getstate__(self) -> shared_memory.SentDescriptor:
        return DupFd(self._descriptor)

    def __setstate__(self, descriptor: shared_memory.SentDescriptor) -> None:
        _SharedWords.__init__(self, descriptor.detach())


def _clear_line(ledger: _SharedWords, line: int) -> None:
    if ledger.process == os.getpid():  # A forked copy of an arena may die while the original is in use.
        ledger.words[line] = 0


class Arena:
    """Memory that the loader's threads and worker processes fill, first come first served.

    Nothing is evicted. Under shuffling, evicting would only trade one future hit for another.

    The arenas that share a budget each count their bytes on one line of a ledger. That is shared memory too, so a
    worker process also sees the arenas that were opened after it started.
    """

    def __init__(self, budget: int | None) -> None:
        """With no `budget`, the arena shares the automatic one."""
        self.budget = budget
        self._memory: _SharedWords | None = None  # Until `open`.
        self._ledger: _SharedWords | None = None
        self._line = 0

    def open(self) -> None:
        if self._memory is not None:
            return
        if self.budget is None:
            self._share_automatic_budget()
        self._memory = _SharedWords(shared_memory.create((self.budget or 0) + _COUNTERS))
        self._ledger = self._ledger or _SharedWords(shared_memory.create(8 * LEDGER_LINES))
        self._ledger.words[self._line] = _COUNTERS
        weakref.finalize(self, _clear_line, self._ledger, self._line)

    def _share_automatic_budget(self) -> None:
        others = [arena for arena in _automatic if arena._ledger and arena._ledger.process == os.getpid()]
        free = set(range(LEDGER_LINES)) - {arena._line for arena in others}
        if not free:
            self.budget = 0
            return
        self.budget = int(AUTO_SHARE * (available_memory() + sum(arena.used for arena in others)))
        self._ledger, self._line = others[0]._ledger if others else None, min(free)
        _automatic.add(self)

    @property
    def address(self) -> int:
        """Where the memory starts in this process, or 0 until `open` has been called."""
        return 0 if self._memory is None else address_of(self._memory.words)

    @property
    def room(self) -> Room:
        if self._ledger is None:
            return NO_ROOM
        return self.address, self.budget or 0, address_of(self._ledger.words), self._line

    @property
    def used(self) -> int:
        return 0 if self._ledger is None else int(self._ledger.words[self._line])

    @property
    def full(self) -> bool:
        """Whether something could not be stored for lack of room."""
        return self._memory is not None and bool(self._memory.words[2])

    @property
    def hits_and_misses(self) -> tuple[int, int]:
        return (0, 0) if self._memory is None else (int(self._memory.words[0]), int(self._memory.words[1]))

    def limit(self) -> int:
        """The size to which this arena may grow, given what the others hold now."""
        others = 0 if self._ledger is None else int(self._ledger.words.sum()) - self.used
        return max((self.budget or 0) - others, 0)
