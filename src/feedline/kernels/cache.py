"""Decoded images in memory that threads and processes share.

The arena starts with three counters. Tables and records follow as they are reserved, and a record never changes
once a table points to it, so no reader needs a lock. A table holds one offset per image; 0 means not stored.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from feedline.core.memory.arena import LEDGER_LINES, Room
from feedline.kernels.jit import helper, kernel
from feedline.kernels.memory import atomic_add, observe, publish, words_at
from feedline.kernels.ops import Records, ViewRecord
from feedline.kernels.planes import Image, copy_into

_HITS, _MISSES, _REFUSALS = 0, 8, 16  # The offsets of the counters.
_HEADER = 5 * 8  # A record's stamp, steps done, planes, height and width. Its pixels follow.


@helper
def _total(ledger: int) -> int:
    """The bytes used by all the arenas that share a budget."""
    total = 0
    for line in range(LEDGER_LINES):
        total += observe(ledger + 8 * line)
    return total


@kernel
def reserve(room: Room, size: int) -> int:
    """The offset of `size` fresh bytes, or 0 if they would pass the budget."""
    arena, budget, ledger, line = room
    size = (size + 7) // 8 * 8
    if _total(ledger) + size <= budget:
        offset = atomic_add(ledger + 8 * line, size)
        if _total(ledger) <= budget:  # Others may have added to the ledger meanwhile.
            return offset
    if 2 * _total(ledger) > budget:  # One giant must not close an arena that is mostly empty.
        atomic_add(arena + _REFUSALS, 1)
    return 0


@helper
def store(room: Room, view: ViewRecord, image: Image, steps_done: int) -> None:
    planes, height, width = image.shape
    arena, offset = room[0], reserve(room, _HEADER + image.size)
    if offset:
        header = words_at(arena + offset)
        header[0], header[1], header[2], header[3], header[4] = view.stamp, steps_done, planes, height, width
        copy_into(arena + offset + _HEADER, height * width, width, planes, image)
        publish(view.entry, offset)


@kernel
def look_up(arena: int, table: int, indices: NDArray[np.int64], stamps: NDArray[np.int64], views: Records) -> int:
    """Point `views` at the images stored under these stamps, and mark the others for storing. Counts misses."""
    misses = 0
    for i in range(len(indices)):
        view, entry = views[i], arena + table + 8 * indices[i]
        offset = observe(entry)
        header = words_at(arena + offset)
        if offset and header[0] == stamps[i]:
            view.address, view.steps_done = arena + offset + _HEADER, header[1]
            view.planes, view.height, view.width = header[2], header[3], header[4]
            view.plane_stride, view.row_stride, view.column_stride = view.height * view.width, view.width, 1
        else:
            view.stamp, view.entry = stamps[i], entry
            misses += 1
    atomic_add(arena + _HITS, len(indices) - misses)
    atomic_add(arena + _MISSES, misses)
    return misses
