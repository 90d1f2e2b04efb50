"""Antialiased resizing with Pillow's arithmetic, and so with Pillow's result.

Both passes blend whole rows, which vectorises. For the horizontal pass, a strip of rows is transposed first.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from feedline.kernels import ops
from feedline.kernels.jit import helper
from feedline.kernels.planes import Image, blank, copy, round_up, row_address
from feedline.kernels.simd import LANES, TILE, WEIGHT_BITS, blend, transpose

# One row per output pixel: its first source pixel, how many it blends, and their weights.
Taps = NDArray[np.int32]
_FIRST, _COUNT, _WEIGHTS = 0, 1, 2
_SUPPORT = (0.0, 3.0, 1.0, 2.0, 0.5, 1.0)  # How far each filter reaches, by its number in `ops`.


@helper
def _sinc(x: float) -> float:
    return 1.0 if x == 0 else math.sin(math.pi * x) / (math.pi * x)


@helper
def _weight(method: int, offset: float) -> float:
    x = abs(offset)
    if method == ops.BILINEAR:
        return max(1.0 - x, 0.0)
    if method == ops.BICUBIC:
        if x < 1:
            return (1.5 * x - 2.5) * x * x + 1
        return -0.5 * (((x - 5) * x + 8) * x - 4) if x < 2 else 0.0
    if method == ops.LANCZOS:
        return _sinc(x) * _sinc(x / 3) if x < 3 else 0.0
    if method == ops.HAMMING:
        return _sinc(x) * (np.float32(0.54) + np.float32(0.46) * math.cos(math.pi * x)) if x < 1 else 0.0
    return 1.0 if -0.5 < offset <= 0.5 else 0.0


@helper
def _nearest_taps(source: int, size: int, start: int, count: int) -> Taps:
    taps = np.empty((count, _WEIGHTS + 1), np.int32)
    scale = source / size
    centre = scale / 2
    for i in range(-start, count):
        if i >= 0:
            taps[i, _FIRST] = min(int(centre), source - 1)
            taps[i, _COUNT] = 1
            taps[i, _WEIGHTS] = 1 << WEIGHT_BITS
        centre += scale  # Pillow sums too; a product would round differently.
    return taps


@helper
def _taps(method: int, source: int, size: int, start: int, count: int) -> Taps:
    """The taps of `count` pixels from `start`, on an axis that goes from `source` to `size` pixels."""
    if method == ops.NEAREST or source == size:
        return _nearest_taps(source, size, start, count)
    scale = source / size
    stretch = max(scale, 1.0)
    reach = stretch * _SUPPORT[method]
    most = 2 * math.ceil(reach) + 1
    taps = np.empty((count, _WEIGHTS + most), np.int32)
    weights = np.empty(most, np.float64)
    shrink = 1 / stretch
    for i in range(count):
        centre = (start + i + 0.5) * scale
        first = max(int(centre - reach + 0.5), 0)
        used = min(int(centre + reach + 0.5), source) - first
        total = 0.0
        for k in range(used):
            weights[k] = _weight(method, (first + k - centre + 0.5) * shrink)
            total += weights[k]
        for k in range(used):
            share = weights[k] / total if total else 0.0
            taps[i, _WEIGHTS + k] = int(share * (1 << WEIGHT_BITS) + math.copysign(0.5, share))
        taps[i, _FIRST], taps[i, _COUNT] = first, used
    return taps


@helper
def _span(taps: Taps) -> tuple[np.int64, np.int64]:
    last = len(taps) - 1
    return np.int64(taps[0, _FIRST]), np.int64(taps[last, _FIRST]) + taps[last, _COUNT]


@helper
def _horizontal(result: Image, image: Image, taps: Taps, scratch: Image) -> None:
    """`image` is just the columns that the taps reach, readable for TILE bytes. `result` has whole strips of rows."""
    planes, rows, columns = image.shape
    width = len(taps)
    reach = max(columns, TILE)
    stride = result.strides[1]
    turned = np.int64(scratch.ctypes.data)  # A strip of the source, one line of LANES bytes for each column.
    blended = turned + reach * LANES  # The same strip at its new width.
    weights = np.int64(taps.ctypes.data) + 4 * _WEIGHTS
    for plane in range(planes):
        for y in range(0, rows, LANES):
            source, target = row_address(image, np.int64(plane), y), row_address(result, np.int64(plane), y)
            for start in range(0, reach, TILE):
                x = min(start, reach - TILE)
                transpose(turned + x * LANES, LANES, source + x, image.strides[1], rows - 1 - y)
            for x in range(width):
                lines = turned + (taps[x, _FIRST] - taps[0, _FIRST]) * LANES
                blend(blended + x * LANES, lines, LANES, weights + x * taps.strides[0], taps[x, _COUNT])
            for x in range(0, width, LANES):
                for row in range(0, LANES, TILE):
                    transpose(target + row * stride + x, stride, blended + x * LANES + row, LANES, LANES)


@helper
def _vertical(result: Image, image: Image, taps: Taps) -> None:
    """`image` is just the rows that the taps reach, readable for LANES bytes."""
    weights = np.int64(taps.ctypes.data) + 4 * _WEIGHTS
    reach = max(image.shape[2], LANES)
    for plane in range(len(image)):
        for y in range(len(taps)):
            target = row_address(result, np.int64(plane), y)
            lines = row_address(image, np.int64(plane), np.int64(taps[y, _FIRST]) - taps[0, _FIRST])
            for start in range(0, reach, LANES):
                x = min(start, reach - LANES)  # The last vector overlaps the one before it.
                blend(target + x, lines + x, image.strides[1], weights + y * taps.strides[0], taps[y, _COUNT])


@helper
def resize(image: Image, method: int, size: tuple[int, int], window: tuple[int, int, int, int]) -> Image:
    """The `window` (top, left, height, width) of `image` resized to `size`. The rest is never computed."""
    planes, height, width = image.shape
    down = _taps(method, height, size[0], window[0], window[2])
    across = _taps(method, width, size[1], window[1], window[3])
    (top, bottom), (left, right) = _span(down), _span(across)
    image = image[:, top:bottom, left:right]
    if image.strides[2] != 1 or right - left < LANES:
        image = copy(image)
    vertical_first = height - size[0] > max(2 * (width - size[1]), 0)  # Pillow's choice, since version 13.
    for vertical in (vertical_first, not vertical_first):
        rows, columns = image.shape[1:]
        if vertical:
            result = blank(planes, window[2], columns)
            _vertical(result, image, down)
        else:
            result = blank(planes, round_up(rows), window[3])[:, :rows, :]
            scratch = np.empty((max(columns, TILE) + round_up(window[3])) * LANES, np.uint8)
            _horizontal(result, image, across, scratch)
        image = result
    return image
