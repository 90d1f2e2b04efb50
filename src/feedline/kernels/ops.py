"""The records that the Python side and the kernels exchange.

A *step* is a transform before any draw, such as "a random crop of 224". For one image and one key, the steps
resolve to *moves*, such as "crop at row 3, column 17". A *view* says where one decoded image lies in memory.
"""

from __future__ import annotations

from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

# Steps, and what their `args` hold.
RESIZE = 0  # shorter side (0: use height and width), longest allowed side (0: none)
CENTER_CROP = 1
RANDOM_CROP = 2  # whether to pad an image that is too small
RESIZED_CROP = 3  # least and most share of the area, least and most aspect ratio
HFLIP = 4  # probability
VFLIP = 5  # probability
PAD = 6  # left, top, right, bottom
GREY = 7  # channels of the result
JITTER = 8  # least and most brightness, contrast, saturation and hue. Its method is 1 if blends round.
ERASE = 9  # least and most share of the area, least and most aspect ratio, probability

# Moves are RESIZE, HFLIP, VFLIP, PAD, GREY, ERASE and these.
CROP = 10
BRIGHTNESS, CONTRAST, SATURATION, HUE = 11, 12, 13, 14
MOVES_PER_STEP = 4

RESIZES = (RESIZE, RESIZED_CROP)

# A step's `method`: a resampling filter under Pillow's number for it, or a way to pad.
NEAREST, LANCZOS, BILINEAR, BICUBIC, BOX, HAMMING = range(6)
CONSTANT, EDGE, REFLECT, SYMMETRIC = range(4)

Records = NDArray[np.void]  # An array of one of the three kinds of record below. Kernels read its fields as attributes.


class StepRecord(Protocol):
    """One step. The comments on the steps' numbers above say what `args` holds for each."""

    op: int
    salt: np.uint64  # It sets this step's draws apart from those of the other steps.
    height: int
    width: int
    method: int
    args: NDArray[np.float64]
    fill: NDArray[np.float64]  # The value of padded or erased pixels, by channel.
    noise: NDArray[np.float64]  # The standard deviation of erased pixels around `fill`.


class MoveRecord(Protocol):
    """`height` and `width` are those of the result, or of the erased box. A PAD has a negative `top` and `left`."""

    op: int
    step: int
    top: int
    left: int
    height: int
    width: int
    amount: float


class ViewRecord(Protocol):
    """Where the pixels of one image lie, and what has been done to them."""

    address: int  # It is 0 while there is nothing to render, either not yet or not any more.
    planes: int  # 1 or 3. One plane stands for every channel of the output.
    height: int
    width: int
    plane_stride: int
    row_stride: int
    column_stride: int
    steps_done: int  # The number of steps that were applied to these pixels before they were cached.
    stamp: int  # The version of the file, or 0 to keep these pixels out of the cache.
    entry: int  # The address of this image's place in the cache's table.


def _dtype(record: type, **others: DTypeLike) -> np.dtype[np.void]:
    """The fields of `record`, in order. Those that `others` does not name are 64-bit integers."""
    return np.dtype([(name, others.get(name, "i8")) for name in record.__annotations__])


STEP = _dtype(StepRecord, salt="u8", args="8f8", fill="3f8", noise="3f8")
MOVE = _dtype(MoveRecord, amount="f8")
VIEW = _dtype(ViewRecord)
