"""Copy rows out of many Arrow chunks in one pass.

A *run* is a row of (chunk, start, count). Each chunk's buffer is given by its address.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from feedline.kernels.jit import kernel
from feedline.kernels.memory import bytes_at, ints_at, move_bytes, words_at

Ints = NDArray[np.int64]


@kernel
def find_rows(edges: Ints, indices: Ints, runs: Ints) -> None:
    """One run for each index. `edges` are the first rows of the chunks, and the end."""
    for i in range(len(indices)):
        low, size = 0, len(edges) - 1
        while size > 1:  # A search without branches, which shuffled indices would mispredict.
            half = size // 2
            low += half * (edges[low + half] <= indices[i])
            size -= half
        runs[i, 0], runs[i, 1], runs[i, 2] = low, indices[i] - edges[low], 1


@kernel
def copy_values(runs: Ints, addresses: Ints, width: int, out: NDArray[np.uint8]) -> None:
    target = np.int64(out.ctypes.data)
    for i in range(len(runs)):
        source, size = addresses[runs[i, 0]] + runs[i, 1] * width, runs[i, 2] * width
        if size == 8:
            move_bytes(target, source, 8)  # A constant size makes it a single load.
        else:
            move_bytes(target, source, size)
        target += size


@kernel
def copy_bits(runs: Ints, bitmaps: Ints, out: NDArray[np.uint8]) -> None:
    """`bitmaps` has an address and a first bit for each chunk. An address of 0 means all ones. `out` is zero."""
    place = 0
    for i in range(len(runs)):
        address, first = bitmaps[runs[i, 0], 0], bitmaps[runs[i, 0], 1] + runs[i, 1]
        for bit in range(first, first + runs[i, 2]):
            if address == 0 or bytes_at(address)[bit >> 3] >> (bit & 7) & 1:
                out[place >> 3] |= 1 << (place & 7)
            place += 1


@kernel
def follow_offsets(runs: Ints, addresses: Ints, wide: bool, limits: Ints, offsets: Ints, inner: Ints) -> int:
    """Fill the result's `offsets`, and the `inner` runs of values that they span.

    Returns the number of values, or -1 if the data points outside the `limits` of its chunks.
    """
    place = total = offsets[0] = 0
    for i in range(len(runs)):
        chunk, row = runs[i, 0], runs[i, 1]
        first = last = 0
        for k in range(runs[i, 2] + 1 if runs[i, 2] else 0):
            offset = words_at(addresses[chunk])[row + k] if wide else ints_at(addresses[chunk])[row + k]
            if not last <= offset <= limits[chunk]:
                return -1
            if k == 0:
                first = offset
            else:
                place += 1
                offsets[place] = total + offset - first
            last = offset
        inner[i, 0], inner[i, 1], inner[i, 2] = chunk, first, last - first
        total += last - first
    return total
