"""Resolve each image's moves to one row of numbers, from which the GPU kernel can render it in a single pass."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from feedline.kernels import ops
from feedline.kernels.draw import new_moves, resolve, scramble
from feedline.kernels.jit import kernel
from feedline.kernels.ops import Records

# A row is the source's address and plane stride, the step whose fill pads it, whether rows are resized first, and then
# for the rows and for the columns an axis.
ADDRESS, PLANE_STRIDE, FILLING, ROWS_FIRST, AXES = range(5)
# Output pixel `i` is pixel `START + STEP * i` of the `SOURCE` pixels resized to `SIZE`, if `LOW <= i < HIGH`.
STRIDE, SOURCE, SIZE, START, STEP, LOW, HIGH, AXIS = range(8)
WIDTH = AXES + 2 * AXIS


@kernel
def place(views: Records, positions: NDArray[np.int64], seed: int, steps: Records, table: NDArray[np.int64]) -> int:
    """Fill `table`, with the draws that `render` would make. Returns the first image that a step refuses, or -1."""
    moves = new_moves(steps)
    for i in range(len(views)):
        view, row = views[i], table[i]
        key = scramble(np.uint64(seed), np.uint64(positions[i]))
        count = resolve(steps, view.steps_done, len(steps), key, view.height, view.width, moves)[0]
        if count < 0:
            return i
        row[ADDRESS] = view.address
        row[PLANE_STRIDE] = view.plane_stride if view.planes > 1 else 0  # One plane stands for every channel.
        row[FILLING] = 0
        for across in range(2):
            axis = row[AXES + across * AXIS :]
            stride, length = (view.column_stride, view.width) if across else (view.row_stride, view.height)
            source = size = length
            start, step = 0, 1
            low, high = 0, length
            for move in moves[:count]:
                offset, extent = (move.left, move.width) if across else (move.top, move.height)
                if move.op == ops.RESIZE:  # What came before it only chose the source.
                    row[ADDRESS] += start * stride
                    stride *= step
                    source, size = length, extent
                    start, step = 0, 1
                    low, high = 0, extent
                elif move.op == ops.CROP or move.op == ops.PAD:
                    start += step * offset
                    low, high = max(low - offset, 0), min(high - offset, extent)
                    if move.op == ops.PAD:
                        row[FILLING] = move.step
                elif move.op == (ops.HFLIP if across else ops.VFLIP):
                    start, step = start + step * (length - 1), -step
                    low, high = length - high, length - low
                length = extent
            axis[STRIDE], axis[SOURCE], axis[SIZE], axis[START] = stride, source, size, start
            axis[STEP], axis[LOW], axis[HIGH] = step, low, high
        lost_rows = row[AXES + SOURCE] - row[AXES + SIZE]
        lost_columns = row[AXES + AXIS + SOURCE] - row[AXES + AXIS + SIZE]
        row[ROWS_FIRST] = lost_rows > max(2 * lost_columns, 0)  # As `resize` chooses.
    return -1
