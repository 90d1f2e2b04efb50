"""The Triton kernel: crop, antialiased resize, flip, pad, normalise and layout, for images of any sizes.

It rounds to bytes between its two passes, as Pillow does, but weighs in floating point.
"""

from __future__ import annotations

import threading

import torch
import triton
import triton.language as tl

from feedline.kernels import placing

_BLOCK = 256
_launching = threading.Lock()  # The first launch compiles, and the interpreter has global state.
_ADDRESS, _PLANE_STRIDE, _FILLING, _ROWS_FIRST, _AXES, _AXIS, _WIDTH = (
    tl.constexpr(getattr(placing, name))
    for name in ("ADDRESS", "PLANE_STRIDE", "FILLING", "ROWS_FIRST", "AXES", "AXIS", "WIDTH")
)
_STRIDE, _SOURCE, _SIZE, _START, _STEP, _LOW, _HIGH = (
    tl.constexpr(getattr(placing, name)) for name in ("STRIDE", "SOURCE", "SIZE", "START", "STEP", "LOW", "HIGH")
)


@triton.jit
def _taps(axis: tl.tensor, place: tl.tensor, CUBIC: tl.constexpr) -> tuple:
    """For each output pixel: whether it is in the image, its first source pixel, how many, and how to weigh them."""
    source, size = tl.load(axis + _SOURCE), tl.load(axis + _SIZE)
    inside = (place >= tl.load(axis + _LOW)) & (place < tl.load(axis + _HIGH))
    pixel = tl.where(inside, tl.load(axis + _START) + tl.load(axis + _STEP) * place, 0)
    # In units of 1 / (2 * size) of a source pixel, so that the bounds are exact.
    centre, reach = (2 * pixel + 1) * source, (4 if CUBIC else 2) * tl.maximum(source, size)
    first = tl.maximum(centre - reach + size, 0) // (2 * size)
    count = tl.minimum((centre + reach + size) // (2 * size), source) - first
    shrink = size.to(tl.float32) / tl.maximum(source, size).to(tl.float32)
    offset = ((2 * first + 1) * size - centre).to(tl.float32) / (2 * size).to(tl.float32)
    return inside, first, count.to(tl.int32), offset, shrink


@triton.jit
def _weight(offset: tl.tensor, CUBIC: tl.constexpr) -> tl.tensor:
    x = tl.abs(offset)
    if CUBIC:
        far = tl.where(x < 2, -0.5 * (((x - 5) * x + 8) * x - 4), 0.0)
        weight = tl.where(x < 1, (1.5 * x - 2.5) * x * x + 1, far)
    else:
        weight = tl.maximum(1 - x, 0.0)
    return weight


@triton.jit
def _to_byte(total: tl.tensor, weights: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.floor(total / tl.maximum(weights, 1e-6) + 0.5), 0.0), 255.0)


@triton.jit
def _render(
    table: tl.tensor,
    fills: tl.tensor,
    tone: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    CUBIC: tl.constexpr,
    FLOATS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    image = tl.program_id(0).to(tl.int64)
    row = table + image * _WIDTH
    spot = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    rows_first = tl.load(row + _ROWS_FIRST)
    near, far = (
        row + _AXES + (1 - rows_first) * _AXIS,
        row + _AXES + rows_first * _AXIS,
    )  # Of the first pass, and the last.
    near_place = tl.where(rows_first == 1, spot // width, spot % width)
    far_place = tl.where(rows_first == 1, spot % width, spot // width)
    near_inside, near_first, near_count, near_offset, near_shrink = _taps(near, near_place, CUBIC)
    far_inside, far_first, far_count, far_offset, far_shrink = _taps(far, far_place, CUBIC)
    inside = near_inside & far_inside & (spot < height * width)
    near_stride, far_stride = tl.load(near + _STRIDE), tl.load(far + _STRIDE)
    corner = tl.load(row + _ADDRESS).to(tl.pointer_type(tl.uint8)) + near_first * near_stride + far_first * far_stride
    near_most, far_most = tl.max(near_count), tl.max(far_count)

    for channel in tl.static_range(CHANNELS):
        source = corner + channel * tl.load(row + _PLANE_STRIDE)
        total, weights, j = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32), far_most * 0
        while j < far_most:
            line, line_weights, k = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32), near_most * 0
            while k < near_most:
                used = inside & (j < far_count) & (k < near_count)
                weight = tl.where(used, _weight((near_offset + k) * near_shrink, CUBIC), 0.0)
                line += weight * tl.load(source + j * far_stride + k * near_stride, mask=used, other=0).to(tl.float32)
                line_weights += weight
                k += 1
            far_weight = tl.where(j < far_count, _weight((far_offset + j) * far_shrink, CUBIC), 0.0)
            total += far_weight * _to_byte(line, line_weights)
            weights += far_weight
            j += 1

        value = tl.where(inside, _to_byte(total, weights), tl.load(fills + 3 * tl.load(row + _FILLING) + channel))
        if FLOATS:
            own = tone + 3 * channel
            value = (value / tl.load(own) - tl.load(own + 1)) / tl.load(own + 2)
        target = out + (image * CHANNELS + channel) * height * width + spot
        tl.store(target, value.to(out.dtype.element_ty), mask=spot < height * width)


def render(table: torch.Tensor, fills: torch.Tensor, tone: torch.Tensor, cubic: bool, out: torch.Tensor) -> None:
    """`table` is from `placing.place`, and `fills` has three values for each step. `out` is bytes or floats, NCHW."""
    count, channels, height, width = out.shape
    grid = count, triton.cdiv(height * width, _BLOCK)
    with _launching:
        _render[grid](table, fills, tone, out, height, width, channels, cubic, out.is_floating_point(), _BLOCK)
