"""Copying, padding and writing out images.

In a kernel an image is a uint8 array of planes, rows and columns with any strides, so crops and flips are free.
"""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from feedline.kernels import ops
from feedline.kernels.jit import helper
from feedline.kernels.memory import bytes_at, floats_at, move_bytes
from feedline.kernels.ops import StepRecord
from feedline.kernels.simd import LANES, TILE, normalise

Image = NDArray[np.uint8]


@helper
def round_up(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES


@helper
def blank(planes: int, height: int, width: int) -> Image:
    """An image to fill. Its rows have room up to the next whole vector."""
    stride = round_up(width)
    memory = np.empty(planes * height * stride, np.uint8)
    return as_strided(memory, (planes, height, width), (height * stride, stride, 1))


@helper
def row_address(image: Image, plane: int, row: int) -> int:
    return int(np.int64(image.ctypes.data)) + plane * image.strides[0] + row * image.strides[1]


@helper
def copy_row(target: int, source: int, step: int, count: int) -> None:
    to, origin = bytes_at(target), bytes_at(source)
    # A loop is vectorised only if its step is a constant.
    if step == 1:
        move_bytes(target, source, count)
    elif step == 3:
        for x in range(count):
            to[x] = origin[3 * x]
    elif step == -1:
        for x in range(count):
            to[x] = origin[-x]
    else:
        for x in range(count):
            to[x] = origin[step * x]


@helper
def copy_into(target: int, plane_stride: int, row_stride: int, planes: int, image: Image) -> None:
    """Write `image` as `planes` planes with adjacent columns. A grey image fills them all."""
    _, height, width = image.shape
    # A turned photo is read across its stored rows. Short pieces keep those rows in the processor's cache.
    piece = 128 if abs(image.strides[2]) > 4 else width
    for left in range(0, width, piece):
        for y in range(height):
            for plane in range(planes):
                source = row_address(image, min(plane, len(image) - 1), y) + left * image.strides[2]
                place = target + plane * plane_stride + y * row_stride + left
                copy_row(place, source, image.strides[2], min(piece, width - left))


@helper
def copy(image: Image) -> Image:
    result = blank(len(image), image.shape[1], image.shape[2])
    copy_into(np.int64(result.ctypes.data), result.strides[0], result.strides[1], len(image), image)
    return result


@helper
def _fold(index: int, size: int, method: int) -> int:
    """The row or column whose value padding repeats at `index`."""
    if method == ops.EDGE or size == 1:
        return min(max(index, 0), size - 1)
    period = 2 * size - 2 if method == ops.REFLECT else 2 * size
    index %= period
    return index if index < size else period - index - (method == ops.SYMMETRIC)


@helper
def pad(image: Image, step: StepRecord, top: int, left: int, height: int, width: int) -> Image:
    """The window of `image` at `top` and `left`, which may reach past any of its edges."""
    planes, rows, columns = image.shape
    constant = step.method == ops.CONSTANT
    if constant and not step.fill[0] == step.fill[1] == step.fill[2]:
        planes = 3
    result = blank(planes, height, width)
    start = min(max(-left, 0), width)
    stop = max(min(columns - left, width), start)
    column_stride = image.strides[2]
    for plane in range(planes):
        if constant:  # One long fill costs less than one for each short row.
            whole = bytes_at(row_address(result, np.int64(plane), np.int64(0)))
            fill = np.uint8(step.fill[plane])
            for place in range(result.strides[0]):
                whole[place] = fill
        for y in range(height):
            target = row_address(result, np.int64(plane), y)
            to = bytes_at(target)
            inside = 0 <= top + y < rows
            if constant and not inside:
                continue
            row = top + y if inside else _fold(top + y, rows, step.method)
            source = row_address(image, min(plane, len(image) - 1), row)
            copy_row(target + start, source + (left + start) * column_stride, column_stride, stop - start)
            if not constant:
                for margin in range(width - (stop - start)):
                    x = margin if margin < start else margin + stop - start
                    to[x] = bytes_at(source)[_fold(left + x, columns, step.method) * column_stride]
    return result


@helper
def write_floats(target: int, channels: int, image: Image, normalization: NDArray[np.float32]) -> None:
    """Write `(pixel / scale - mean) / std` densely. `normalization` has one row of these three for each channel."""
    _, height, width = image.shape
    mirrored = image.strides[2] == -1
    if width >= TILE and image.strides[1] == width and not mirrored:  # Rows without gaps are one long row.
        height, width = 1, height * width
    for channel in range(channels):
        scale, mean, std = normalization[channel, 0], normalization[channel, 1], normalization[channel, 2]
        for y in range(height):
            source = row_address(image, min(channel, len(image) - 1), y)
            row = target + 4 * width * (channel * height + y)
            if width < TILE:
                for x in range(width):
                    floats_at(row)[x] = (np.float32(bytes_at(source)[x * image.strides[2]]) / scale - mean) / std
                continue
            for start in range(0, width, TILE):
                x = min(start, width - TILE)  # The last vector overlaps the one before it.
                normalise(row + 4 * x, source - x - TILE + 1 if mirrored else source + x, mirrored, scale, mean, std)
