"""Batches from a worker to its parent, through slots of shared memory that are used again and again.

The worker collates into a slot and lends it to the parent, which gives it back when the last tensor on it has died.
A slot's descriptor crosses once, and both sides close it as soon as they have mapped it. A slot that was on loan
when the parent forked is never used again, since the child may still be reading the batch in it.
"""

from __future__ import annotations

import itertools
import os
import pickle
import socket
import weakref
from collections import deque
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from feedline.core.memory import shared_memory
from feedline.core.memory.buffers import SMALL, BufferPool, address_of, current_pool, lease
from feedline.execution import channel
from feedline.execution.pickling import dumps

_INLINE = 16 << 10  # A smaller array, or pickle, travels in the message itself.
_PARCEL = 4 << 20  # Small arrays are copied into slots of up to this size.
_MOST_LOANS = 8192  # A process may have 65,530 mappings. Past this many kept batches, new ones are copied out.
_loans: dict[int, weakref.ref[NDArray[np.uint8]]] = {}  # A weak reference calls back only for as long as it is held.

_MOST_SLOTS = 1024  # Of one worker, for making batches in. User code may keep any number of the arrays that we make.
_forks = 0  # It changes whenever this process forks.

# A worker says once that it has started. Each reply then has its generation, its seconds and the size of one outcome.
Header = Literal["started"] | tuple[int, float, int]
_Place = tuple[int, int, int]  # Of an array: its slot's address, its offset and its size.
Returned = tuple[int, bool]  # The token of a loan, and whether its slot may be used again.


def _note_fork() -> None:
    global _forks
    _forks += 1


def _leave_pool() -> None:
    """A child that a worker forks must not fill the worker's slots."""
    current_pool.set(None)


os.register_at_fork(before=_note_fork, after_in_parent=_note_fork, after_in_child=_leave_pool)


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
        self._lent: dict[int, NDArray[np.uint8]] = {}  # By token. Holding an array keeps its slot out of the pool.
        self._retired: set[int] = set()  # The addresses of the slots to drop as soon as they are free.
        self._packed: list[tuple[bytes, list[_Place]]] = []  # The values of the next message.
        self._holders: dict[int, NDArray[np.uint8]] = {}  # An array on each slot that they are in, by its address.
        self._parcel = np.empty(0, np.uint8)  # The slot into which their other arrays are being copied.
        self._filled = 0

    def take(self, size: int) -> NDArray[np.uint8]:
        return super().take(size) if len(self._leases) < _MOST_SLOTS else np.empty(size, np.uint8)

    def _allocate(self, capacity: int) -> memoryview:
        descriptor = shared_memory.create(capacity)
        memory = shared_memory.attach(descriptor, capacity)
        self._slots[address_of(memory)] = capacity
        self._news.append((address_of(memory), capacity, descriptor))
        if len(self._news) >= channel.MOST_DESCRIPTORS:
            self._post(None)
        return memory.data

    def _reusable(self, slot: memoryview) -> bool:
        return not self._retired or address_of(np.frombuffer(slot, np.uint8)) not in self._retired

    def _discard(self, slot: memoryview) -> None:
        address = address_of(np.frombuffer(slot, np.uint8))
        self._retired.discard(address)
        del self._slots[address]
        self._news.append((address, 0, -1))

    def give_back(self, loans: list[Returned]) -> None:
        for token, reusable in loans:
            if not reusable:
                self._retired.add(address_of(self._lent[token]))
            del self._lent[token]

    def _post(self, content: tuple[Header, bytes | _Place, dict[int, int]] | None) -> None:
        news, self._news = self._news, []
        descriptors = [descriptor for _, size, descriptor in news if size]
        channel.send(self._end, pickle.dumps((news, content), 5), descriptors)
        for descriptor in descriptors:
            os.close(descriptor)

    def _place(self, array: NDArray[np.uint8]) -> _Place:
        """An array that was not made in a slot is copied into one."""
        address, size = address_of(array), array.nbytes
        if address in self._slots:
            self._holders[address] = array
            return address, 0, size
        if self._filled + size > len(self._parcel):  # Each is larger than the last, so that a message has few.
            self._parcel, self._filled = super().take(max(size, min(4 * len(self._parcel), _PARCEL), SMALL)), 0
            self._holders[address_of(self._parcel)] = self._parcel
        offset, self._filled = self._filled, self._filled + aligned(size)
        self._parcel[offset : offset + size] = array
        return address_of(self._parcel), offset, size

    def pack(self, value: object) -> None:
        """Add a value to the next message, as it is now. User code may refill it for the next batch."""
        body, arrays = dumps(value, _INLINE)
        self._packed.append((body, list(map(self._place, arrays))))

    def send(self, header: Header) -> None:
        """Send the values that have been packed, after a `header`."""
        pickled = pickle.dumps(self._packed, 5)
        # A long pickle would fill the socket and stall the worker, so it goes into a slot too.
        contents = pickled if len(pickled) < 2 * _INLINE else self._place(np.frombuffer(pickled, np.uint8))
        tokens = {slot: next(self._tokens) for slot in self._holders}
        self._lent |= {tokens[slot]: holder for slot, holder in self._holders.items()}
        self._packed, self._holders, self._parcel, self._filled = [], {}, np.empty(0, np.uint8), 0
        self._post((header, contents, tokens))


class Receiver:
    """The parent's side."""

    def __init__(self, end: socket.socket) -> None:
        self._end = end
        self._slots: dict[int, memoryview] = {}
        self._returned: deque[Returned] = deque()

    def returned(self) -> list[Returned]:
        """The loans that have ended since the last call."""
        return [self._returned.popleft() for _ in range(len(self._returned))]

    def receive(self) -> tuple[Header, list[Any]] | None:
        """The next header and its values, or None if the message only announced slots."""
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
        header, contents, tokens = content
        borrowed = {slot: self._borrow(slot, token) for slot, token in tokens.items()}

        def array_at(place: _Place) -> NDArray[np.uint8]:
            slot, offset, size = place
            array = borrowed[slot][offset : offset + size]
            # A small array is copied, so that keeping it does not keep a whole slot.
            return array.copy() if size < SMALL or len(_loans) > _MOST_LOANS else array

        packed = pickle.loads(contents if isinstance(contents, bytes) else array_at(contents).data)
        return header, [pickle.loads(body, buffers=map(array_at, places)) for body, places in packed]

    def _borrow(self, slot: int, token: int) -> NDArray[np.uint8]:
        returned, loans, forks = self._returned, _loans, _forks

        def give_back(reference: weakref.ref[NDArray[np.uint8]]) -> None:
            del loans[id(reference)]
            returned.append((token, forks == _forks))

        array = lease(self._slots[slot], 0, len(self._slots[slot]))
        reference = weakref.ref(array, give_back)
        loans[id(reference)] = reference
        return array
