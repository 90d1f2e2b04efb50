"""Colour adjustments with Pillow's arithmetic, on images whose columns are adjacent."""

from __future__ import annotations

import math

import numpy as np

from feedline.kernels import ops
from feedline.kernels.jit import helper
from feedline.kernels.memory import bytes_at
from feedline.kernels.planes import Image, blank, row_address

_F = np.float32


@helper
def grey(image: Image) -> Image:
    """The luma of ITU-R 601, with weights in 16-bit fixed point."""
    planes, height, width = image.shape
    if planes == 1:
        return image
    result = blank(np.int64(1), height, width)
    for y in range(height):
        source, gap = row_address(image, np.int64(0), y), image.strides[0]
        r, g, b = bytes_at(source), bytes_at(source + gap), bytes_at(source + 2 * gap)
        target = bytes_at(row_address(result, np.int64(0), y))
        for x in range(width):
            target[x] = np.uint32(r[x] * 19595 + g[x] * 38470 + b[x] * 7471 + 0x8000) >> 16
    return result


@helper
def _mix(base: np.float32, value: np.float32, amount: np.float32, half: np.float32) -> np.int32:
    return np.int32(min(max(base + amount * (value - base) + half, _F(0)), _F(255)))


@helper
def _mean(plane: Image) -> int:
    total = 0
    for y in range(plane.shape[1]):
        row = bytes_at(row_address(plane, np.int64(0), y))
        for x in range(plane.shape[2]):
            total += row[x]
    return int(total / plane.size + 0.5)


@helper
def _stretch(image: Image, base: np.float32, amount: np.float32, half: np.float32) -> None:
    for plane in range(len(image)):
        for y in range(image.shape[1]):
            row = bytes_at(row_address(image, np.int64(plane), y))
            for x in range(image.shape[2]):
                row[x] = _mix(base, _F(row[x]), amount, half)


@helper
def _saturate(image: Image, luma: Image, amount: np.float32, half: np.float32) -> None:
    for plane in range(len(image)):
        for y in range(image.shape[1]):
            row = bytes_at(row_address(image, np.int64(plane), y))
            base = bytes_at(row_address(luma, np.int64(0), y))
            for x in range(image.shape[2]):
                row[x] = _mix(_F(base[x]), _F(row[x]), amount, half)


@helper
def _turn_hue(image: Image, turn: int) -> None:
    """Through 8-bit HSV and back. The mix of single and double precision is Pillow's."""
    for y in range(image.shape[1]):
        address, gap = row_address(image, np.int64(0), y), image.strides[0]
        red, green, blue = bytes_at(address), bytes_at(address + gap), bytes_at(address + 2 * gap)
        for x in range(image.shape[2]):
            r, g, b = _F(red[x]), _F(green[x]), _F(blue[x])
            value = max(r, g, b)
            spread = value - min(r, g, b)
            origin = 0.0 if r == value else 2.0 if g == value else 4.0
            ahead = b if r == value else r if g == value else g
            behind = g if r == value else b if g == value else r
            divisor = max(spread, _F(1))
            hue = _F(origin + (value - ahead) / divisor - (value - behind) / divisor) / 6.0 + 1.0
            hue_byte = (np.int32(_F(hue - math.floor(hue)) * 255.0) + turn) & 255
            saturation = _F(np.int32(spread / max(value, _F(1)) * 255.0) / 255.0)

            sixths = hue_byte * 6.0 / 255.0
            sector = np.floor(sixths)
            part = _F(sixths - sector)
            low = _F(np.floor(value * (1.0 - saturation) + 0.5))
            falling = _F(np.floor(value * (1.0 - saturation * part) + 0.5))
            rising = _F(np.floor(value * (1.0 - saturation * (1.0 - part)) + 0.5))
            sector = 0.0 if sector == 6 else sector
            r = falling if sector == 1 else rising if sector == 4 else low if 2 <= sector <= 3 else value
            g = rising if sector == 0 else falling if sector == 3 else low if sector >= 4 else value
            b = rising if sector == 2 else falling if sector == 5 else low if sector <= 1 else value
            red[x], green[x], blue[x] = np.int32(r), np.int32(g), np.int32(b)


@helper
def adjust(image: Image, op: int, amount: float, rounds: int) -> None:
    """Make one colour move, in place. Unless it `rounds`, a blend of two values is cut down to a whole number."""
    half = _F(0.5 * rounds)
    if op == ops.BRIGHTNESS:
        _stretch(image, _F(0), _F(amount), half)
    elif op == ops.CONTRAST:
        _stretch(image, _F(_mean(grey(image))), _F(amount), half)
    elif len(image) == 3:  # Grey has neither saturation nor hue.
        if op == ops.SATURATION:
            _saturate(image, grey(image), _F(amount), half)
        else:
            _turn_hue(image, int(amount * 255))
