"""Plain 8-bit PNGs, many to a call: libdeflate inflates them, and a loop undoes the row filters.

Whatever is unusual or damaged is declined, and left to Pillow.
"""

from __future__ import annotations

import numpy as np
from numba import types
from numba.core.typing import Signature
from numpy.typing import NDArray

from feedline.kernels.foreign import bind, fall_back
from feedline.kernels.jit import helper, kernel
from feedline.kernels.memory import bytes_at, move_bytes
from feedline.kernels.ops import Records

_word = types.int64


def _libdeflate(name: str, signature: Signature) -> types.ExternalFunction:
    return bind("deflate._deflate", f"libdeflate_{name}", signature)


_new_inflater = _libdeflate("alloc_decompressor", _word())
_free_inflater = _libdeflate("free_decompressor", types.void(_word))
_inflate = _libdeflate("zlib_decompress", types.int32(_word, _word, _word, _word, _word, _word))
_crc = _libdeflate("crc32", types.uint32(types.uint32, _word, _word))
AVAILABLE = _inflate is not None

_MAGIC, _LINE_ENDS = map(int.from_bytes, (b"\x89PNG", b"\r\n\x1a\n"))  # The two halves of the signature.
_IHDR, _PLTE, _IDAT, _IEND, _EXIF = map(int.from_bytes, (b"IHDR", b"PLTE", b"IDAT", b"IEND", b"eXIf"))
_TEXT, _ZTXT, _ITXT = map(int.from_bytes, (b"tEXt", b"zTXt", b"iTXt"))
_RAW, _EXIF_KEY = map(int.from_bytes, (b"Raw ", b"exif"))  # How the key of a text that holds EXIF starts.
_SUB, _UP, _AVERAGE, _PAETH = 1, 2, 3, 4  # Row filters.
_PALETTE = 3  # A colour type.
_SAMPLES = (1, 0, 3, 1, 2, 0, 4)  # By colour type.
_AFTER_HEADER = 33
_BEST_RATIO = 1032  # Deflate cannot compress more.


def fallback() -> str | None:
    """None if `decode_pngs` may be called. Otherwise a note that says why not."""
    return None if AVAILABLE else fall_back("PNG", "the `deflate` package hides its library")


@helper
def _u32(address: int) -> np.int64:
    data = bytes_at(address)
    return np.int64(data[0]) << 24 | np.int64(data[1]) << 16 | np.int64(data[2]) << 8 | np.int64(data[3])


@helper
def _header(file: int, size: int, most_pixels: int) -> tuple[int, int, int]:
    """Height, width and colour type. The height is 0 for a file that we decline."""
    if size < _AFTER_HEADER or _u32(file) != _MAGIC or _u32(file + 4) != _LINE_ENDS:
        return 0, 0, 0
    width, height, fields = _u32(file + 16), _u32(file + 20), bytes_at(file + 24)
    depth, colour = int(np.int64(fields[0])), int(np.int64(fields[1]))
    plain = depth == 8 and colour < len(_SAMPLES) and _SAMPLES[colour] and not (fields[2] | fields[3] | fields[4])
    sane = 0 < width < 2**30 and height < 2**30 and width * height <= min(most_pixels, size * _BEST_RATIO)
    if plain and sane and _u32(file + 8) == 13 and _u32(file + 12) == _IHDR:
        return height, width, colour
    return 0, 0, 0


@helper
def _chunks(file: int, size: int, stream: int) -> tuple[int, int, int]:
    """Join the compressed pieces at `stream`. Returns its length (0: declined), the palette and its colours."""
    place, length, palette, colours = 8, 0, 0, 0
    while place + 12 <= size:
        count, kind, body = _u32(file + place), _u32(file + place + 4), file + place + 8
        place += 12 + count
        if place > size:
            break
        if kind == _IDAT:  # zlib's own checksum covers the pixels.
            move_bytes(stream + length, body, count)
            length += count
        elif kind == _IEND:
            return length, palette, colours
        elif _crc(0, body - 4, count + 4) != _u32(body + count):
            break
        elif kind == _PLTE:
            palette, colours = body, count // 3
        elif kind == _EXIF or (kind in (_TEXT, _ZTXT, _ITXT) and _u32(body) in (_RAW, _EXIF_KEY)):
            break  # It may hold an orientation.
    return 0, 0, 0


@helper
def _paeth(left: np.uint8, above: np.uint8, corner: np.uint8) -> np.int32:
    """The neighbour nearest to left + above - corner, with few steps that wait for `left`."""
    a, b, c = np.int32(left), np.int32(above), np.int32(corner)
    threshold, low, high = 3 * c - b - a, min(a, b), max(a, b)
    return high if threshold <= low else low if high <= threshold else c


@helper
def _unfilter(data: int, height: int, length: int, samples: int) -> bool:
    """Undo the filters in place. The `length + 1` bytes before `data` are zero."""
    for y in range(height):
        start = data + y * (length + 1) + 1
        row, above, method = bytes_at(start), bytes_at(start - length - 1), bytes_at(start)[-1]
        if method > _PAETH:
            return False
        if method == _UP:
            for x in range(length):
                row[x] += above[x]
        elif method == _PAETH and samples == 3:  # The filter of photographs. Three chains overlap in the processor.
            r = g = b = corner_r = corner_g = corner_b = np.uint8(0)
            for x in range(0, length, 3):
                above_r, above_g, above_b = above[x], above[x + 1], above[x + 2]
                r = np.uint8(row[x] + _paeth(r, above_r, corner_r))
                g = np.uint8(row[x + 1] + _paeth(g, above_g, corner_g))
                b = np.uint8(row[x + 2] + _paeth(b, above_b, corner_b))
                row[x], row[x + 1], row[x + 2] = r, g, b
                corner_r, corner_g, corner_b = above_r, above_g, above_b
        elif method:
            for sample in range(samples):
                left = corner = np.uint8(0)
                for x in range(sample, length, samples):
                    if method == _SUB:
                        left = np.uint8(row[x] + left)
                    elif method == _AVERAGE:
                        left = np.uint8(row[x] + ((left + above[x]) >> 1))
                    else:
                        left, corner = np.uint8(row[x] + _paeth(left, above[x], corner)), above[x]
                    row[x] = left
    return True


@helper
def _colour_in(target: int, data: int, height: int, width: int, palette: int, colours: int) -> None:
    to, table = bytes_at(target), bytes_at(palette)
    for y in range(height):
        row = bytes_at(data + y * (width + 1) + 1)
        for x in range(width):
            for plane in range(3):
                to[(plane * height + y) * width + x] = table[3 * row[x] + plane] if row[x] < colours else 0


@kernel
def decode_pngs(
    spans: NDArray[np.int64], buffer: NDArray[np.uint8], views: Records, most_pixels: int
) -> tuple[int, int]:
    """Decode the files at `spans` (address, size) into `buffer`, and point their `views` at the pixels.

    The span of a decoded file gets the address 0, and such spans are passed over. Returns how many files were
    looked at before the buffer ran out, and the size that the next one needs.
    """
    inflater, free = _new_inflater(), np.int64(buffer.ctypes.data)
    end = free + len(buffer)
    for i in range(len(spans)):
        file, size = spans[i, 0], spans[i, 1]
        height, width, colour = _header(file, size if file else 0, most_pixels)
        if height == 0 or inflater == 0:
            continue
        samples = _SAMPLES[colour]
        stride = width * samples + 1
        data = free + stride  # After a row of zeros, which the first row's filter reads.
        filtered = height * stride
        spare = data + filtered  # Holds the compressed stream, and after that a palette image's colours.
        coloured = 3 * height * width if colour == _PALETTE else 0
        if spare + max(size, coloured) > end:
            _free_inflater(inflater)
            return i, spare + max(size, coloured) - free
        for x in range(stride):
            bytes_at(free)[x] = 0
        length, palette, colours = _chunks(file, size, spare)
        if length == 0 or (colour == _PALETTE and colours == 0) or _inflate(inflater, spare, length, data, filtered, 0):
            continue
        if not _unfilter(data, height, stride - 1, samples):
            continue
        view = views[i]
        view.height, view.width, view.planes = height, width, 3 if colour & 2 else 1
        if colour == _PALETTE:
            _colour_in(spare, data, height, width, palette, colours)
            view.address = spare
            view.plane_stride, view.row_stride, view.column_stride = height * width, width, 1
        else:  # The strides step over the filter bytes and the alpha channel.
            view.address = data + 1
            view.plane_stride, view.row_stride, view.column_stride = 1, stride, samples
        free = spare + coloured
        spans[i, 0] = 0
    _free_inflater(inflater)
    return len(spans), 0
