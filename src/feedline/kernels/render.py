"""From decoded pixels to the batch buffer. One compiled kernel runs any chain of steps."""

from __future__ import annotations

import math

import numpy as np
from numba import carray
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from feedline.core.memory.arena import Room
from feedline.kernels import ops
from feedline.kernels.cache import store
from feedline.kernels.colour import adjust, grey
from feedline.kernels.draw import new_moves, resolve, scramble, uniform
from feedline.kernels.jit import helper, kernel
from feedline.kernels.memory import bytes_at, floats_at, prefetch
from feedline.kernels.ops import MoveRecord, Records, StepRecord, ViewRecord
from feedline.kernels.planes import Image, copy, copy_into, pad, write_floats
from feedline.kernels.resize import resize

# The cache keeps an image as it is after the leading fixed steps, unless they grow it by more than this.
_MOST_GROWTH = 1.5
_PAGE, _LINE = 4096, 64


@helper
def _fetch_ahead(view: ViewRecord) -> None:
    """Shuffled thumbnails lie all over memory, and each ends before the processor's own prefetcher gets going."""
    size = view.planes * view.height * view.width
    if view.address and size <= _PAGE:
        for offset in range(0, size + _LINE - 1, _LINE):
            prefetch(view.address + offset)


@helper
def _apply(image: Image, steps: Records, moves: Records, count: int) -> Image:
    """Make all moves but ERASE. The source is never written to."""
    writable = False  # Whether `image` has become a copy of our own.
    number = 0
    while number < count:
        move = moves[number]
        op, step = move.op, steps[move.step]
        top, left, height, width = move.top, move.left, move.height, move.width
        number += 1
        if op in (ops.RESIZE, ops.PAD):
            if number < count and moves[number].op == ops.CROP:  # Compute only what the crop keeps.
                crop = moves[number]
                top, left, height, width = top + crop.top, left + crop.left, crop.height, crop.width
                number += 1
            if op == ops.PAD:
                image = pad(image, step, top, left, height, width)
            else:
                image = resize(image, step.method, (move.height, move.width), (top, left, height, width))
            writable = True
        elif op == ops.CROP:
            image = image[:, top : top + height, left : left + width]
        elif op == ops.HFLIP:
            image = image[:, :, ::-1]
        elif op == ops.VFLIP:
            image = image[:, ::-1, :]
        elif op != ops.ERASE:
            if image.strides[2] != 1 or not (writable or op == ops.GREY):
                image, writable = copy(image), True
            if op == ops.GREY:
                image = grey(image)
            else:
                adjust(image, op, move.amount, steps[move.step].method)
    return image


@helper
def _erase(
    target: int, shape: tuple[int, int, int], floats: bool, step: StepRecord, move: MoveRecord, key: np.uint64
) -> None:
    channels, height, width = shape
    for channel in range(channels):
        fill, noise = step.fill[channel], step.noise[channel]
        for y in range(move.top, move.top + move.height):
            start = (channel * height + y) * width + move.left
            for place in range(start, start + move.width):
                value = fill
                if noise:  # A normal draw, by the Box-Muller method.
                    radius = math.sqrt(-2 * math.log(1 - uniform(key, np.uint64(2 * place))))
                    value += noise * radius * math.cos(2 * math.pi * uniform(key, np.uint64(2 * place + 1)))
                if floats:
                    floats_at(target)[place] = value
                else:
                    bytes_at(target)[place] = np.int64(value)


@kernel
def render(
    views: Records,
    positions: NDArray[np.int64],
    seed: int,
    steps: Records,
    normalization: NDArray[np.float32],
    out: tuple[int, int, int, int],
    cache: tuple[Room, int],
) -> int:
    """Write each pending view to its row of the output, and clear its address.

    `out` is the output's address, channels, height and width. It holds float32 if `normalization` has rows, and
    uint8 if it has none. `cache` is the room in the arena, and the number of leading steps that draw nothing.

    A view stays pending if its result has another size, or if a step cannot take it. Returns how many stay.
    """
    address, channels, out_height, out_width = out
    room, fixed = cache
    floats = len(normalization) > 0
    area = out_height * out_width
    moves = new_moves(steps)
    pending = 0
    for i in range(len(views)):
        view = views[i]
        if view.address == 0:
            continue
        if i + 1 < len(views):
            _fetch_ahead(views[i + 1])
        image = as_strided(
            carray(bytes_at(view.address), 1),
            (view.planes, view.height, view.width),
            (view.plane_stride, view.row_stride, view.column_stride),
        )
        key = scramble(np.uint64(seed), np.uint64(positions[i]))
        done = view.steps_done
        if view.stamp and room[0]:
            count, height, width = resolve(steps, done, fixed, key, view.height, view.width, moves)
            if count >= 0 and height * width <= _MOST_GROWTH * view.height * view.width:
                image, done = _apply(image, steps, moves, count), fixed
            store(room, view, image, done)
            view.stamp = 0
        count, height, width = resolve(steps, done, len(steps), key, image.shape[1], image.shape[2], moves)
        if count < 0 or height != out_height or width != out_width:
            pending += 1
            continue
        image = _apply(image, steps, moves, count)
        target = address + i * channels * area * (4 if floats else 1)
        if floats:
            write_floats(target, channels, image if abs(image.strides[2]) == 1 else copy(image), normalization)
        else:
            copy_into(target, area, width, channels, image)
        for number in range(count):
            move = moves[number]
            if move.op == ops.ERASE:
                step = steps[move.step]
                _erase(target, (channels, height, width), floats, step, move, scramble(key, ~step.salt))
        view.address = 0
    return pending
