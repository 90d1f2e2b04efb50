"""Batches from a worker to its parent, through slots of shared memory that are used again and again.

The worker collates into a slot and lends it to the parent, which gives it back when the last tensor on it has died.
A slot's descriptor crosses once, and both sides close it as soon as they have mapped it.
"""

from __future__ import annotations

import itertools
import os
import pickle
import socket
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.core import shared_memory
from feedline.core.buffers import SMALL, BufferPool, address_of, lease
from feedline.execution import channel
from feedline.execution.pickling import dumps

_INLINE = 16 << 10  # A smaller array, or pickle, travels in the message itself.
_MOST_LOANS = 8192  # A process may have 65,530 mappings. Past this many kept batches, new ones are copied out.
_loans: dict[int, weakref.ref[Any]] = {}  # A weak reference calls back only for as long as it is held.

_Place = tuple[int, int, int]  # Of an array: its slot's address, its offset and its size.


def aligned(size: int) -> int:
    """Rounded up to whole cache lines."""
    return -(-size // 64) * 64


class Sender(BufferPool):
    """The worker's side, and the pool that its batches are made in."""

    def __init__(self, end: socket.socket, spare: int) -> None:
        super().__init__(spare)
        self._end = end
        self._slots: dict[int, int] = {}  # Sizes by address. The address names the slot to the parent too.
        self._news: list[tuple[int, int, int]] = []  # Address, size and descriptor. A size of 0 drops the slot.
        self._tokens = itertools.count()
        self._lent: dict[int, Any] = {}  # By token. Holding an array keeps its slot out of the pool.

    def _allocate(self, capacity: int) -> memoryview:
        descriptor = shared_memory.create(capacity)
        memory = shared_memory.attach(descriptor, capacity)
        self._slots[address_of(memory)] = capacity
        self._news.append((address_of(memory), capacity, descriptor))
        if len(self._news) >= channel.MOST_DESCRIPTORS:
            self._post(None)
        return memory.data

    def _discard(self, slot: memoryview) -> None:
        address = address_of(np.frombuffer(slot, np.uint8))
        del self._slots[address]
        self._news.append((address, 0, -1))

    def give_back(self, tokens: list[int]) -> None:
        for token in tokens:
            del self._lent[token]

    def _post(self, content: Any) -> None:
        news, self._news = self._news, []
        descriptors = [descriptor for _, size, descriptor in news if size]
        channel.send(self._end, pickle.dumps((news, content), 5), descriptors)
        for descriptor in descriptors:
            os.close(descriptor)

    def _place(self, arrays: list[NDArray[np.uint8]]) -> tuple[list[_Place], dict[int, Any]]:
        """Where each array is, and what holds each slot. Those that were not made in a slot are copied into one."""
        places = [(address_of(array), 0, array.nbytes) for array in arrays]
        holders = {slot: array for (slot, _, _), array in zip(places, arrays, strict=True) if slot in self._slots}
        strays = [number for number, (slot, _, _) in enumerate(places) if slot not in holders]
        if strays:
            parcel = self.take(sum(aligned(arrays[number].nbytes) for number in strays))
            slot, offset = address_of(parcel), 0
            holders[slot] = parcel
            for number in strays:
                size = arrays[number].nbytes
                parcel[offset : offset + size] = arrays[number]
                places[number] = slot, offset, size
                offset += aligned(size)
        return places, holders

    def send(self, value: Any) -> None:
        body, arrays = dumps(value, _INLINE)
        if len(body) >= 2 * _INLINE:  # It would fill the socket and stall the worker, so it goes as the last array.
            arrays.append(np.frombuffer(body, np.uint8))
            body = b""
        places, holders = self._place(arrays)
        tokens = {slot: next(self._tokens) for slot in holders}
        self._lent |= {tokens[slot]: holder for slot, holder in holders.items()}
        self._post((body, places, tokens))


class Receiver:
    """The parent's side."""

    def __init__(self, end: socket.socket) -> None:
        self._end = end
        self._slots: dict[int, memoryview] = {}
        self._returned: deque[int] = deque()

    def returned(self) -> list[int]:
        """The tokens of the slots that have come free since the last call."""
        return [self._returned.popleft() for _ in range(len(self._returned))]

    def receive(self) -> Any:
        """The next value, or None if the message only announced slots."""
        message, descriptors = channel.receive(self._end)
        news, content = pickle.loads(message)
        for address, size, _ in news:
            if size:
                descriptor = descriptors.pop(0)
                self._slots[address] = shared_memory.attach(descriptor, size).data
                os.close(descriptor)
            else:
                del self._slots[address]
        if content is None:
            return None
        body, places, tokens = content
        borrowed = {slot: self._borrow(slot, token) for slot, token in tokens.items()}
        arrays = [borrowed[slot][offset : offset + size] for slot, offset, size in places]
        body = body or arrays.pop().data
        # A small array is copied, so that keeping it does not keep a whole slot.
        arrays = [array.copy() if len(array) < SMALL or len(_loans) > _MOST_LOANS else array for array in arrays]
        return pickle.loads(body, buffers=arrays)

    def _borrow(self, slot: int, token: int) -> NDArray[np.uint8]:
        returned, loans = self._returned, _loans

        def give_back(reference: weakref.ref[Any]) -> None:
            del loans[id(reference)]
            returned.append(token)

        array = lease(self._slots[slot], 0, len(self._slots[slot]))
        reference = weakref.ref(array, give_back)
        loans[id(reference)] = reference
        return array
