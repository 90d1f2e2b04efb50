"""Resolve steps to moves. Every random parameter is drawn here, with the distribution that torchvision uses."""

from __future__ import annotations

import math

import numpy as np

from feedline.kernels import ops
from feedline.kernels.jit import helper, kernel
from feedline.kernels.ops import Records, StepRecord

_TRIES = 10  # Boxes to draw before giving up on finding one that fits.
_SIDE_LIMIT = 2**30  # Below it, a row's number fits in 32 bits and an image's bytes in 64.


@helper
def scramble(key: np.uint64, number: np.uint64) -> np.uint64:
    """Output `number` of the SplitMix64 generator that starts at `key`."""
    z = key + (number + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@helper
def uniform(key: np.uint64, number: np.uint64) -> float:
    """Draw `number` of `key`, in [0, 1)."""
    return float(scramble(key, number) >> np.uint64(11)) * 2.0**-53


@helper
def _push(moves: Records, op: np.int64, box: tuple[int, int, int, int], amount: float) -> None:
    """Append a move. The last record counts the moves, and holds the number of the current step."""
    tally = moves[len(moves) - 1]
    move = moves[tally.op]
    move.op, move.step, move.amount = op, tally.step, amount
    move.top, move.left, move.height, move.width = box
    tally.op += 1


@helper
def _resized(step: StepRecord, height: int, width: int) -> tuple[int, int]:
    target, most = int(step.args[0]), int(step.args[1])
    if target == 0 and most == 0:
        return step.height, step.width
    short, long = min(height, width), max(height, width)
    if target:
        short, long = target, int(target * long / short)
    if most and (long > most or target == 0):
        short, long = int(most * short / long), most
    return (long, short) if width <= height else (short, long)


@helper
def _random_box(step: StepRecord, key: np.uint64, height: int, width: int, erasing: bool) -> tuple[int, int, int, int]:
    """A box of random area and aspect ratio that fits in the image, or one of height -1."""
    args = step.args
    low, high = math.log(args[2]), math.log(args[3])
    for attempt in range(_TRIES):
        first = np.uint64(4 * attempt + 1)
        area = height * width * (args[0] + (args[1] - args[0]) * uniform(key, first))
        ratio = math.exp(low + (high - low) * uniform(key, first + np.uint64(1)))
        h, w = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if erasing:  # Here the ratio is height to width, and the box must leave a margin.
            h, w = w, h
        if (0 <= h < height and 0 <= w < width) if erasing else (0 < h <= height and 0 < w <= width):
            top = int(uniform(key, first + np.uint64(2)) * (height - h + 1))
            left = int(uniform(key, first + np.uint64(3)) * (width - w + 1))
            return top, left, h, w
    return 0, 0, -1, -1


@helper
def _central_box(step: StepRecord, height: int, width: int) -> tuple[int, int, int, int]:
    """The largest box in the middle whose aspect ratio is allowed."""
    low, high = min(step.args[2], step.args[3]), max(step.args[2], step.args[3])
    h, w = height, width
    if width / height < low:
        h = max(1, round(width / low))
    elif width / height > high:
        w = max(1, round(height * high))
    return (height - h) // 2, (width - w) // 2, h, w


@helper
def _jitter(step: StepRecord, key: np.uint64, moves: Records, height: int, width: int) -> None:
    order = int(uniform(key, np.uint64(4)) * 24)  # One of the 24 orders of four adjustments.
    waiting = 0x3210  # Those not yet made, one per hexadecimal digit.
    for remaining in range(4, 0, -1):
        shift = 4 * (order % remaining)
        order //= remaining
        which = (waiting >> shift) & 15
        waiting = (waiting & ((1 << shift) - 1)) | (waiting >> (shift + 4) << shift)
        low, high = step.args[2 * which], step.args[2 * which + 1]
        neutral = 0 if ops.BRIGHTNESS + which == ops.HUE else 1
        if not low == high == neutral:
            amount = low + (high - low) * uniform(key, np.uint64(which))
            _push(moves, np.int64(ops.BRIGHTNESS + which), (0, 0, height, width), amount)


@helper
def _resolve_step(step: StepRecord, key: np.uint64, moves: Records, height: int, width: int) -> tuple[int, int]:
    """Append the moves of one step. Returns the new size, which is not positive if the image is too small."""
    op, args = step.op, step.args
    h, w = step.height, step.width
    erasing = op == ops.ERASE
    crop, pad, resize = np.int64(ops.CROP), np.int64(ops.PAD), np.int64(ops.RESIZE)
    if op == ops.RESIZE:
        h, w = _resized(step, height, width)
        if (h, w) != (height, width):
            _push(moves, resize, (0, 0, h, w), 0.0)
    elif op == ops.RESIZED_CROP:
        box = _random_box(step, key, height, width, erasing)
        _push(moves, crop, box if box[2] > 0 else _central_box(step, height, width), 0.0)
        _push(moves, resize, (0, 0, h, w), 0.0)
    elif op == ops.CENTER_CROP:
        if h > height or w > width:
            top, left = max(h - height, 0) // 2, max(w - width, 0) // 2
            height, width = max(h, height), max(w, width)
            _push(moves, pad, (-top, -left, height, width), 0.0)
        _push(moves, crop, (round((height - h) / 2), round((width - w) / 2), h, w), 0.0)
    elif op == ops.RANDOM_CROP:
        if h > height or w > width:
            if not args[0]:
                return 0, 0
            top, left = max(h - height, 0), max(w - width, 0)
            height, width = height + 2 * top, width + 2 * left
            _push(moves, pad, (-top, -left, height, width), 0.0)
        top = int(uniform(key, np.uint64(0)) * (height - h + 1))
        left = int(uniform(key, np.uint64(1)) * (width - w + 1))
        _push(moves, crop, (top, left, h, w), 0.0)
    elif op == ops.PAD:
        for side in range(4):
            if not abs(args[side]) < _SIDE_LIMIT:  # Or is NaN.
                return 0, 0
        left, top, right, bottom = int(args[0]), int(args[1]), int(args[2]), int(args[3])
        if min(left, top, right, bottom) < 0:  # Negative padding crops, and does so first.
            height, width = height + min(top, 0) + min(bottom, 0), width + min(left, 0) + min(right, 0)
            if height <= 0 or width <= 0:
                return 0, 0
            _push(moves, crop, (max(-top, 0), max(-left, 0), height, width), 0.0)
        h, w = height + max(top, 0) + max(bottom, 0), width + max(left, 0) + max(right, 0)
        _push(moves, pad, (-max(top, 0), -max(left, 0), h, w), 0.0)
    else:
        h, w = height, width
        if op == ops.JITTER:
            _jitter(step, key, moves, h, w)
        elif erasing:
            box = _random_box(step, key, h, w, erasing)
            if uniform(key, np.uint64(0)) < args[4] and box[2] >= 0:
                _push(moves, op, box, 0.0)
        elif op == ops.GREY or uniform(key, np.uint64(0)) < args[0]:  # The others are the flips.
            _push(moves, op, (0, 0, h, w), 0.0)
    return h, w


@helper
def new_moves(steps: Records) -> Records:
    return np.empty(ops.MOVES_PER_STEP * len(steps) + 1, ops.MOVE)


@helper
def resolve(
    steps: Records, start: int, stop: int, key: np.uint64, height: int, width: int, moves: Records
) -> tuple[int, int, int]:
    """Fill `moves` for `steps[start:stop]`. Returns their number and the size of the result.

    If step `n` is given or would make an image that is empty or too large, returns `-1 - n` and the size that the
    image has there. The kernels that make the moves check no bounds, and rely on this.
    """
    tally = moves[len(moves) - 1]
    tally.op = 0
    for number in range(start, stop):
        tally.step = number
        h, w = _resolve_step(steps[number], scramble(key, steps[number].salt), moves, height, width)
        if min(height, width, h, w) <= 0 or max(height, width, h, w) >= _SIDE_LIMIT:
            return -1 - number, height, width
        height, width = h, w
    return tally.op, height, width


@helper
def source_window(moves: Records, count: int, height: int, width: int) -> tuple[int, int, int, int]:
    """The top, left, height and width of the part of an image that the first `count` moves can read."""
    mirrored = count > 0 and moves[0].op == ops.HFLIP
    first = 1 if mirrored else 0
    top, left, bottom, right = 0, 0, height, width
    if count > first and moves[first].op == ops.CROP:
        top, left = moves[first].top, moves[first].left
        bottom, right = top + moves[first].height, left + moves[first].width
    elif count > first + 1 and moves[first].op == ops.RESIZE and moves[first + 1].op == ops.CROP:
        crop = moves[first + 1]
        down, across = height / moves[first].height, width / moves[first].width
        reach = 3 * max(down, across, 1.0) + 2  # That of the widest filter.
        top = max(int(crop.top * down - reach), 0)
        left = max(int(crop.left * across - reach), 0)
        bottom = min(int((crop.top + crop.height) * down + reach), height)
        right = min(int((crop.left + crop.width) * across + reach), width)
    return top, width - right if mirrored else left, bottom - top, right - left


@kernel
def resolve_one(
    steps: Records, start: int, seed: int, position: int, height: int, width: int, moves: Records
) -> tuple[int, int, int]:
    """`resolve` for the image at `position`, with the draws that rendering it would make."""
    key = scramble(np.uint64(seed), np.uint64(position))
    return resolve(steps, start, len(steps), key, height, width, moves)
