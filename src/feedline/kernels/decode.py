"""Decoding with Pillow, which takes what the JPEG and PNG kernels decline and has the last word on what is damaged.

The content decides the format, never the file's name.
"""

from __future__ import annotations

import io

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from feedline.kernels.direct import direct_pixels

Pixels = NDArray[np.uint8]  # Planes (1 or 3), rows and columns, with any strides.
_TURNS = {  # By EXIF orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def most_pixels() -> int:
    """The size up to which Pillow opens an image without a word. Larger ones are left to its checks."""
    return min(int(Image.MAX_IMAGE_PIXELS or 2**40), 2**40)


def _orientation(image: Image.Image) -> int:
    for key in ("xmp", "XML:com.adobe.xmp"):  # Pillow would look there too. Browsers and our kernels do not.
        image.info.pop(key, None)
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Damaged metadata fails in many ways, and takes nothing away from the pixels.
        return 1
    return value if isinstance(value, int) and value in _TURNS else 1


def _identified(data: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data))
    except UnidentifiedImageError:
        cause = "is not an image in any format that Pillow knows" if len(data) else "is empty"
        raise UnidentifiedImageError(f"The file {cause}") from None
    if image.format == "EPS":
        raise UnidentifiedImageError("The file is PostScript, which is a program and is not run")
    return image


def _loaded(image: Image.Image, exif: bool) -> Image.Image:
    image.load()
    if exif and (orientation := _orientation(image)) != 1:
        return image.transpose(_TURNS[orientation])
    return image


def open_image(data: bytes, exif: bool) -> Image.Image:
    """Decode with Pillow, in the mode that the file has."""
    return _loaded(_identified(data), exif)


def decode(data: bytes, exif: bool) -> Pixels:
    """What `to_pixels(open_image(data, exif))` gives."""
    image = _identified(data)
    pixels = direct_pixels(image, data)
    return to_pixels(_loaded(image, exif)) if pixels is None else pixels


def to_pixels(image: Image.Image) -> Pixels:
    """Grey or RGB bytes. Alpha is dropped, and 16 bits are scaled to 8."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return (np.asarray(image) >> 8).astype(np.uint8)[None]
    if image.mode in ("I", "F"):
        values = np.asarray(image)
        if not ((values >= 0) & (values <= 255) & (values == np.rint(values))).all():
            raise ValueError("The image has 32-bit values that 8 bits cannot hold; pass a loader= that scales them")
        return values.astype(np.uint8)[None]
    if image.mode in ("1", "L", "LA"):
        return np.asarray(image if image.mode == "L" else image.convert("L"))[None]
    if image.mode not in ("RGB", "RGBA"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return np.asarray(image).transpose(2, 0, 1)[:3]
