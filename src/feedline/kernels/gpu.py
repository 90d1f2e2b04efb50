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

# The layout of `placing`'s rows. Triton reads only globals that are constexpr.
_ADDRESS = tl.constexpr(placing.ADDRESS)
_PLANE_STRIDE = tl.constexpr(placing.PLANE_STRIDE)
_FILLING = tl.constexpr(placing.FILLING)
_ROWS_FIRST = tl.constexpr(placing.ROWS_FIRST)
_AXES = tl.constexpr(placing.AXES)
_AXIS = tl.constexpr(placing.AXIS)
_WIDTH = tl.constexpr(placing.WIDTH)
_STRIDE = tl.constexpr(placing.STRIDE)
_SOURCE = tl.constexpr(placing.SOURCE)
_SIZE = tl.constexpr(placing.SIZE)
_START = tl.constexpr(placing.START)
_STEP = tl.constexpr(placing.STEP)
_LOW = tl.constexpr(placing.LOW)
_HIGH = tl.constexpr(placing.HIGH)


@triton.jit
def _taps(axis: tl.tensor, place: tl.tensor, CUBIC: tl.constexpr) -> tuple:
    """For each output pixel: whether it is in the image, its first source pixel, how many, and how to weigh them."""
    source, size = tl.load(axis + _SOURCE), tl.load(axis + _SIZE)
    inside = (place >= tl.load(axis + _LOW)) & (place < tl.load(axis + _HIGH))
    pixel = tl.where(inside, tl.load(axis + _START) + tl.load(axis + _STEP) * place, 0)
    # In units of 1 / (2 * size) of a source pixel, so that the bounds are exact.
    centre = (2 * pixel + 1) * source
    reach = (4 if CUBIC else 2) * tl.maximum(source, size)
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
    normalization: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    CUBIC: tl.constexpr,
    FLOATS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = (height * width + BLOCK - 1) // BLOCK  # Of each image.
    image = (tl.program_id(0) // blocks).to(tl.int64)
    spot = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    row = table + image * _WIDTH
    # `near` is the axis that the first pass resizes, and `far` that of the second.
    rows_first = tl.load(row + _ROWS_FIRST)
    near = row + _AXES + (1 - rows_first) * _AXIS
    far = row + _AXES + rows_first * _AXIS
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
        total, weights = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        j = far_most * 0  # A zero of the bound's type.
        while j < far_most:
            line, line_weights = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
            k = near_most * 0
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
            own = normalization + 3 * channel
            scale, mean, std = tl.load(own), tl.load(own + 1), tl.load(own + 2)
            value = (value / scale - mean) / std
        target = out + (image * CHANNELS + channel) * height * width + spot
        tl.store(target, value.to(out.dtype.element_ty), mask=spot < height * width)


def render(
    table: torch.Tensor, fills: torch.Tensor, normalization: torch.Tensor, cubic: bool, out: torch.Tensor
) -> None:
    """`table` is from `placing.place`, and `fills` has three values for each step. `out` is bytes or floats, NCHW."""
    count, channels, height, width = out.shape
    # One axis, since CUDA ends the others at 65,535 blocks, which is less than an image of 4096x4096.
    grid = (count * triton.cdiv(height * width, _BLOCK),)
    with _launching:
        _render[grid](table, fills, normalization, out, height, width, channels, cubic, out.is_floating_point(), _BLOCK)
