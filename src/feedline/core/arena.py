"""The memory behind a loader's cache, and its budget."""

from __future__ import annotations

import os
import weakref
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np

from feedline.core import shared_memory
from feedline.core.buffers import address_of
from feedline.core.host import available_memory

AUTO_SHARE = 0.25  # Of this rank's available memory, for all the loaders of a process together.
_COUNTERS = 64  # The bytes used, the hits, the misses and the refusals stand first, as 64-bit words.

_automatic: weakref.WeakSet[Arena] = weakref.WeakSet()


class Arena:
    """Memory that the loader's threads and worker processes fill, first come first served.

    Nothing is evicted. Under shuffling, evicting would only trade one future hit for another.
    """

    def __init__(self, budget: int | None) -> None:
        """With no `budget`, the arena shares the automatic one."""
        self.budget = budget
        self.address = 0  # Until `open`.
        self._counters = np.zeros(4, np.int64)

    def open(self) -> None:
        if self.address:
            return
        if self.budget is None:
            self.budget = int(AUTO_SHARE * (available_memory() + sum(arena.used for arena in _automatic)))
            _automatic.add(self)
        self._attach(shared_memory.create(max(self.budget, _COUNTERS)))
        self._counters[0] = _COUNTERS

    def _attach(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self._counters = shared_memory.attach(descriptor, os.fstat(descriptor).st_size)[:_COUNTERS].view(np.int64)
        self.address = address_of(self._counters)

    @property
    def used(self) -> int:
        return int(self._counters[0])

    @property
    def full(self) -> bool:
        """Whether something has been turned away."""
        return bool(self._counters[3])

    @property
    def hits_and_misses(self) -> tuple[int, int]:
        return int(self._counters[1]), int(self._counters[2])

    def limit(self) -> int:
        """The size to which this arena may grow, given what the others hold now."""
        others = sum(arena.used for arena in _automatic if arena is not self) if self in _automatic else 0
        return max((self.budget or 0) - others, 0)

    def __getstate__(self) -> tuple[int | None, Any]:
        return (self.limit(), DupFd(self._descriptor)) if self.address else (self.budget, None)

    def __setstate__(self, state: tuple[int | None, Any]) -> None:
        Arena.__init__(self, state[0])
        if state[1] is not None:
            self._attach(state[1].detach())
