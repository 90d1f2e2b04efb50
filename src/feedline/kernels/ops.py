"""The records that planners and kernels exchange.

A *step* is a transform before any draw, such as "a random crop of 224". For one image and one key, the steps
resolve to *moves*, such as "crop at row 3, column 17". A *view* says where one decoded image lies in memory.
"""

from __future__ import annotations

import numpy as np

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

STEP = np.dtype(
    [
        ("op", "i8"),
        ("salt", "u8"),  # Sets this step's draws apart from those of the other steps.
        ("height", "i8"),
        ("width", "i8"),
        ("method", "i8"),
        ("args", "f8", (8,)),
        ("fill", "f8", (3,)),  # The value of padded or erased pixels, by channel.
        ("noise", "f8", (3,)),  # The standard deviation of erased pixels around `fill`.
    ]
)

# `height` and `width` are those of the result, or of the erased box. A PAD has a negative `top` and `left`.
MOVE = np.dtype(
    [
        ("op", "i8"),
        ("step", "i8"),
        ("top", "i8"),
        ("left", "i8"),
        ("height", "i8"),
        ("width", "i8"),
        ("amount", "f8"),
    ]
)

VIEW = np.dtype(
    [
        ("address", "i8"),  # 0: nothing to render, either not yet or not any more.
        ("planes", "i8"),  # 1 or 3. One plane stands for every channel of the output.
        ("height", "i8"),
        ("width", "i8"),
        ("plane_stride", "i8"),
        ("row_stride", "i8"),
        ("column_stride", "i8"),
        ("steps_done", "i8"),  # Steps that the cache has applied to these pixels already.
        ("stamp", "i8"),  # The version of the file. 0: do not put these pixels in the cache.
        ("entry", "i8"),  # The address of this image's place in the cache's table.
    ]
)
