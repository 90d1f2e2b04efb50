"""Pixels of files that Pillow has only identified. Loading them through it would copy each one four times or more.

Anything unusual or damaged gives None, and is left to Pillow.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from feedline.core.memory import buffers

# By Pillow's name for a layout: the bytes of a pixel, the place of red, and the step to green.
_LAYOUTS = {"L": (1, 0, 0), "RGB": (3, 0, 1), "RGBX": (4, 0, 1), "RGBA": (4, 0, 1)}
_LAYOUTS |= {"BGR": (3, 2, -1), "BGRX": (4, 2, -1), "BGRA": (4, 2, -1)}


def _in_place(image: Any, data: bytes) -> NDArray[np.uint8] | None:
    """A view of rows that lie uncompressed and in one piece."""
    if not image.tile:  # The file is damaged, and Pillow will say so.
        return None
    (width, height), (codec, _, start, arguments) = image.size, image.tile[0]
    if codec != "raw":
        return None
    layout, stride, direction = (arguments, 0, 1) if isinstance(arguments, str) else arguments
    if layout not in _LAYOUTS or image.mode not in (("L",) if layout == "L" else ("RGB", "RGBA")):
        return None
    size, red, step = _LAYOUTS[layout]
    stride, done = stride or width * size, 0
    for strip in image.tile:
        left, top, right, bottom = strip.extents or (0, 0, width, height)  # None stands for the whole image.
        if (left, top, right, strip.offset, strip.args) != (0, done, width, start + done * stride, arguments):
            return None
        done = bottom
    if done != height or stride < width * size or start + height * stride > len(data):
        return None
    first = start + red + (0 if direction > 0 else (height - 1) * stride)
    shape = (1 if layout == "L" else 3, height, width)
    return np.ndarray(shape, np.uint8, data, first, (step, stride if direction > 0 else -stride, size))


@functools.cache
def _webp_decoder() -> Callable[[bytes, int, int, int, int], int | None] | None:
    """The decoder of the libwebp that Pillow links, or None if the wheel hides it."""
    from PIL import _webp

    decoder = getattr(ctypes.CDLL(_webp.__file__), "WebPDecodeRGBInto", None)
    if decoder is not None:
        decoder.argtypes = ctypes.c_char_p, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
        decoder.restype = ctypes.c_void_p
    return decoder


def _from_webp(image: Image.Image, data: bytes) -> NDArray[np.uint8] | None:
    decoder, out = _webp_decoder(), buffers.empty((image.height, image.width, 3), np.uint8)
    if decoder is None or not decoder(data, len(data), buffers.address_of(out), out.nbytes, out.strides[0]):
        return None
    return out.transpose(2, 0, 1)


_READERS = {"BMP": _in_place, "PPM": _in_place, "TIFF": _in_place, "WEBP": _from_webp}


def _is_upright(image: Image.Image) -> bool:
    with contextlib.suppress(Exception):  # Damaged metadata fails in many ways.
        return image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    return False


def direct_pixels(image: Image.Image, data: bytes) -> NDArray[np.uint8] | None:
    """Planes, rows and columns. `image` is `data`, opened and not yet loaded."""
    reader = _READERS.get(image.format or "")
    return reader(image, data) if reader is not None and _is_upright(image) else None
