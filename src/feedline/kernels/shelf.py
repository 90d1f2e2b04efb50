"""Decoded images in memory that threads and processes share.

The arena starts with four counters. Tables and records follow as they are reserved, and a record never changes
once a table points to it, so no reader needs a lock. A table holds one offset per image; 0 means not stored.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.kernels.jit import helper, kernel
from feedline.kernels.memory import atomic_add, observe, publish, words_at
from feedline.kernels.planes import Image, copy_into

_HITS, _MISSES, _REFUSALS = 8, 16, 24  # The offsets of the counters that follow the bytes used.
_HEADER = 5 * 8  # A record's stamp, steps done, planes, height and width. Its pixels follow.


@kernel
def reserve(arena: int, limit: int, size: int) -> int:
    """The offset of `size` fresh bytes, or 0 if the arena would pass `limit`."""
    size = (size + 7) // 8 * 8
    if observe(arena) + size <= limit:
        offset = atomic_add(arena, size)
        if offset + size <= limit:
            return offset
    if 2 * observe(arena) > limit:  # One giant must not close an arena that is mostly empty.
        atomic_add(arena + _REFUSALS, 1)
    return 0


@helper
def store(arena: int, limit: int, view: Any, image: Image, steps_done: int) -> None:
    planes, height, width = image.shape
    offset = reserve(arena, limit, _HEADER + image.size)
    if offset:
        header = words_at(arena + offset)
        header[0], header[1], header[2], header[3], header[4] = view.stamp, steps_done, planes, height, width
        copy_into(arena + offset + _HEADER, height * width, width, planes, image)
        publish(view.entry, offset)


@kernel
def look_up(arena: int, table: int, indices: NDArray[np.int64], stamps: NDArray[np.int64], views: NDArray[Any]) -> int:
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
