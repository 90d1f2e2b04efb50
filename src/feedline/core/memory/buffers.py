"""Leased output buffers.

Fresh memory costs a page fault every 4 KB, which for a large batch is more than filling it. So batches are written
into slots, and a slot returns to its pool when the last array or tensor on it dies.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections import defaultdict
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from feedline.core.deferred import torch

SMALL = 64 << 10  # Below this, malloc reuses memory as well as we do.
_SPARE_BYTES = 128 << 20  # Idle slots of one size are kept up to this, however many they are.


@functools.cache
def _free_a_large_block() -> None:
    """Let glibc see what it would see in a program that did not lease its batches.

    Until glibc has seen one large block freed, it hands freed memory back to the system and faults it in again, which
    every decoded image and every large sample would pay for. Any program that frees a batch teaches it otherwise, but
    a pool never frees one. This is done when the first pool is made, so importing feedline changes nothing.
    """
    np.empty(31 << 20, np.uint8)  # glibc ignores blocks of 32 MB and more.


def address_of(array: NDArray[np.generic]) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def lease(memory: memoryview, start: int, size: int) -> NDArray[np.uint8]:
    """An array on `memory` that lives as long as any view of it.

    NumPy points views at the array that owns the data, skipping those in between, but never looks past a memoryview.
    """
    return np.frombuffer(memory, np.uint8, size, start)


class BufferPool:
    """Slots by size. An empty pool allocates, so keeping a batch never blocks and never changes it."""

    def __init__(self, spare: int) -> None:
        _free_a_large_block()
        self.spare = spare  # Idle slots to keep of each size.
        self._idle: defaultdict[int, list[memoryview]] = defaultdict(list)
        self._leases: dict[int, weakref.ref[NDArray[np.uint8]]] = {}

    def take(self, size: int) -> NDArray[np.uint8]:
        """An array of `size` bytes, whose slot comes back when the array and all views of it have died."""
        capacity = 1 << (size - 1).bit_length()  # Pages that are never touched cost nothing.
        idle, leases = self._idle[capacity], self._leases
        try:
            slot = idle.pop()
        except IndexError:
            slot = self._allocate(capacity)
        most, pool = max(self.spare, _SPARE_BYTES // capacity), weakref.ref(self)

        def give_back(reference: weakref.ref[NDArray[np.uint8]]) -> None:
            del leases[id(reference)]
            if (owner := pool()) is None:
                return
            if len(idle) < most and owner._reusable(slot):
                idle.append(slot)
            else:
                owner._discard(slot)

        array = lease(slot, 0, size)
        reference = weakref.ref(array, give_back)
        leases[id(reference)] = reference
        return array

    def _allocate(self, capacity: int) -> memoryview:
        memory = np.empty(capacity + 64, np.uint8)
        return memory[-address_of(memory) % 64 :].data  # torch's kernels are fastest on whole cache lines.

    def _reusable(self, slot: memoryview) -> bool:
        return True

    def _discard(self, slot: memoryview) -> None:
        """Called for a slot that the pool lets go."""

    def __del__(self) -> None:
        self._leases.clear()  # The callbacks refer to this dict. Without them, each slot dies with its last array.


current_pool: ContextVar[BufferPool | None] = ContextVar("current_pool", default=None)


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Like `np.empty`, but inside a loader's task a large array is leased from the loader's pool."""
    size, pool = math.prod(shape) * np.dtype(dtype).itemsize, current_pool.get()
    if pool is None or size < SMALL:
        return np.empty(shape, dtype)
    return pool.take(size).view(dtype).reshape(shape)


def empty_tensor(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor | None:
    """A leased tensor, or None where torch may as well allocate. Made for `out=` arguments."""
    size, pool = math.prod(shape) * dtype.itemsize, current_pool.get()
    if pool is None or size < SMALL:
        return None
    return torch.from_numpy(pool.take(size)).view(dtype).view(shape)
