"""Grey and colour JPEGs, many to a call, by the libjpeg-turbo that Pillow links.

Called directly, it decodes only the window that a crop keeps, to the same pixels. A file that it so much as warns
about is declined, and left to Pillow.
"""

from __future__ import annotations

import ctypes
import functools

import numpy as np
from numba import types
from numba.core.typing import Signature
from numpy.typing import NDArray
from PIL import _imaging, features

from feedline.kernels.draw import new_moves, resolve, scramble, source_window
from feedline.kernels.foreign import bind, fall_back, jump_back, set_jump
from feedline.kernels.jit import helper, kernel
from feedline.kernels.memory import bytes_at, ints_at, words_at
from feedline.kernels.ops import Records, ViewRecord

_word, _int = types.int64, types.int32


def _libjpeg(name: str, signature: Signature) -> types.ExternalFunction:
    return bind("PIL._imaging", f"jpeg_{name}", signature)


_error_handler = _libjpeg("std_error", _word(_word))
_create = _libjpeg("CreateDecompress", types.void(_word, _int, _word))
_destroy = _libjpeg("destroy_decompress", types.void(_word))
_read_from = _libjpeg("mem_src", types.void(_word, _word, _word))
_read_header = _libjpeg("read_header", _int(_word, _int))
_multiple_scans = _libjpeg("has_multiple_scans", _int(_word))
_start = _libjpeg("start_decompress", _int(_word))
_crop = _libjpeg("crop_scanline", types.void(_word, _word, _word))
_skip = _libjpeg("skip_scanlines", _int(_word, _int))
_read = _libjpeg("read_scanlines", _int(_word, _word, _int))
_find_byte = types.ExternalFunction("memchr", _word(_word, _int, _word))

# The version and struct size of the two interfaces that libjpeg-turbo is built with. It checks both itself.
INTERFACE = {"6.2": (62, 632), "8.0": (80, 656)}.get(features.version_codec("jpg") or "", (0, 0))
AVAILABLE = INTERFACE != (0, 0) and _crop is not None and int((features.version("libjpeg_turbo") or "0")[0]) >= 3

_CLIENT_DATA, _WIDTH, _HEIGHT, _COMPONENTS = 24, 48, 52, 56  # In `jpeg_decompress_struct`, the same in both.
_HANDLER, _JUMP, _ARGUMENTS, _STATE_BYTES = 1024, 1280, 1792, 2048  # Where the rest of our state follows it.
_ON_ERROR, _ON_WARNING = 0, 2  # The words of `jpeg_error_mgr` that hold `error_exit` and `output_message`.
# The header of a colour image, 5 high and 7 wide. The stray byte after its first marker makes libjpeg warn once.
_PROBE = bytes.fromhex("ffd8 2a ffc0 0011 08 0005 0007 03 011100 021100 031100 ffda 000c 03 0100 0200 0300 003f00")
_APP1, _SCAN, _END = 0xE1, 0xDA, 0xD9  # Markers.
_EXIF = int.from_bytes(b"Exif")
_ORIENTATION_TAG, _LONG_TYPE = 0x112, 4  # In an EXIF directory.
_DECLINED, _DECODED = -1, 0  # A positive status is the room that the image needs and the buffer lacks.


@functools.cache
def _has_known_layout(version: int, size: int) -> bool:
    """Read one header as the kernel would, and see that every field that the kernel uses is where it expects.

    This goes through ctypes, so it compiles nothing. Its callbacks return instead of jumping, since a jump through
    a misplaced field would crash.
    """
    library, state = ctypes.CDLL(_imaging.__file__), (ctypes.c_int64 * (_STATE_BYTES // 8))()
    heard: list[int] = []
    callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    callbacks = {word: callback(lambda _, word=word: heard.append(word)) for word in (_ON_ERROR, _ON_WARNING)}
    library.jpeg_std_error(ctypes.byref(state, _HANDLER))
    for word, function in callbacks.items():
        state[_HANDLER // 8 + word] = ctypes.cast(function, ctypes.c_void_p).value or 0
    state[0], state[_CLIENT_DATA // 8] = ctypes.addressof(state) + _HANDLER, _JUMP
    library.jpeg_CreateDecompress(state, version, ctypes.c_size_t(size))
    if not heard:  # It reports an error if the version or the size is not its own.
        library.jpeg_mem_src(state, _PROBE, ctypes.c_ulong(len(_PROBE)))
        library.jpeg_read_header(state, 1)
    found = [ctypes.c_int32.from_buffer(state, field).value for field in (_CLIENT_DATA, _HEIGHT, _WIDTH, _COMPONENTS)]
    library.jpeg_destroy_decompress(state)
    return heard == [_ON_WARNING] and found == [_JUMP, 5, 7, 3]


def fallback() -> str | None:
    """None if `decode_jpegs` may be called. Otherwise a note that says why not."""
    if not AVAILABLE:
        return fall_back("JPEG", "it does not bring a libjpeg-turbo 3 or later that we can call")
    return None if _has_known_layout(*INTERFACE) else fall_back("JPEG", "its libjpeg has a layout that we do not know")


@helper
def _number(address: int, size: int, little: bool) -> int:
    value = 0
    for place in range(size):
        value = value << 8 | bytes_at(address)[size - 1 - place if little else place]
    return value


@helper
def _orientation(tiff: int, size: int) -> int:
    """From the first directory of an EXIF block."""
    little = bytes_at(tiff)[0] == ord("I")
    two, four = np.int64(2), np.int64(4)
    directory = _number(tiff + 4, four, little)
    if directory + 2 > size:
        return 1
    for entry in range(min(_number(tiff + directory, two, little), (size - directory - 2) // 12)):
        field = tiff + directory + 2 + 12 * entry
        if _number(field, two, little) == _ORIENTATION_TAG:
            value = _number(field + 8, four if _number(field + 2, two, little) == _LONG_TYPE else two, little)
            return value if 1 <= value <= 8 else 1
    return 1


@helper
def _next_marker(file: int, place: int, size: int) -> int:
    """The marker that ends the scan at `place`, or 0 if the file ends first."""
    while place < size - 1:
        found = _find_byte(file + place, 0xFF, size - 1 - place)
        if found == 0:
            break
        place = found - file + 1
        marker = np.int64(bytes_at(file)[place])
        if marker != 0 and marker != 0xFF and not 0xD0 <= marker <= 0xD7:
            return int(marker)
    return 0


@helper
def _survey(file: int, size: int) -> tuple[int, int]:
    """The orientation, and the marker after the first scan. Stopping early must not miss that a file is cut short."""
    data = bytes_at(file)
    little, two = np.bool_(False), np.int64(2)
    place = 2
    orientation = 0
    if size < 4 or data[0] != 0xFF or data[1] != 0xD8:
        return 0, 0
    while place + 4 <= size and data[place] == 0xFF:
        marker, length = data[place + 1], _number(file + place + 2, two, little)
        if marker == _SCAN:
            return orientation, _next_marker(file, place + 2 + length, size)
        metadata = marker == _APP1 and length >= 16 and place + 2 + length <= size
        if metadata and orientation == 0 and _number(file + place + 4, 2 * two, little) == _EXIF:
            orientation = _orientation(file + place + 10, length - 8)
        place += 2 + length
    return 0, 0


@helper
def _open(state: int, file: int, size: int, interface: tuple[int, int]) -> bool:
    words_at(state)[0] = _error_handler(state + _HANDLER)
    words_at(state + _HANDLER)[_ON_ERROR] = words_at(state + _HANDLER)[_ON_WARNING] = jump_back()
    words_at(state + _CLIENT_DATA)[0] = state + _JUMP
    if set_jump(state + _JUMP):
        return False
    _create(state, interface[0], interface[1])
    _read_from(state, file, size)
    return _read_header(state, 1) == 1


@helper
def _decode(state: int, top: int, rows: int, target: int, stride: int) -> bool:
    """Decode `rows` from `top`, and the columns that the arguments hold. It widens those to whole blocks."""
    if set_jump(state + _JUMP):
        return False
    _start(state)
    _crop(state, state + _ARGUMENTS, state + _ARGUMENTS + 4)
    if top:
        _skip(state, top)
    for row in range(rows):
        words_at(state + _ARGUMENTS)[1] = target + row * stride
        if _read(state, state + _ARGUMENTS + 8, 1) != 1:
            return False
    return True


@helper
def _decode_window(
    state: int, view: ViewRecord, orientation: int, window: tuple[int, int, int, int], free: int, end: int
) -> tuple[int, int]:
    """`view` has the upright size, and `window` is upright too. Returns the status and the bytes needed."""
    top, left, rows, columns = window
    transposed = orientation >= 5
    up, back = orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)
    if up:
        top = view.height - top - rows
    if back:
        left = view.width - left - columns
    width = view.height if transposed else view.width
    if transposed:
        top, left, rows, columns = left, top, columns, rows
    # Colour is interpolated from the neighbours, and an unfinished progressive image is smoothed with them.
    margin = 48 if _multiple_scans(state) else 4
    right = min(max(left + columns + margin, 16), width)
    left = max(min(left - margin, width - 16), 0)
    # An odd address, since the library writes aligned rows past the processor's cache, and we read them next.
    target = free | 1
    stride = ((right - left + 32) * view.planes + 63) // 64 * 64
    needed = rows * stride + 64
    if free + needed > end:
        return needed, needed
    ints_at(state + _ARGUMENTS)[0], ints_at(state + _ARGUMENTS)[1] = left, right - left
    if not _decode(state, top, rows, target, stride):
        return _DECLINED, 0
    down, across = (view.planes, stride) if transposed else (stride, view.planes)
    corner = target - top * stride - ints_at(state + _ARGUMENTS)[0] * view.planes
    view.address = corner + up * (view.height - 1) * down + back * (view.width - 1) * across
    view.plane_stride, view.row_stride, view.column_stride = 1, -down if up else down, -across if back else across
    return _DECODED, needed


@kernel
def decode_jpegs(
    spans: NDArray[np.int64],
    buffer: NDArray[np.uint8],
    views: Records,
    most_pixels: int,
    options: tuple[tuple[int, int], bool, bool],
    draws: tuple[Records, int, NDArray[np.int64]],
) -> tuple[int, int]:
    """As `png.decode_pngs`. A view's pixels are there only where the steps will look.

    `options` are INTERFACE, whether to apply EXIF, and whether views with a stamp go to the cache and so must be
    whole. `draws` are the steps, the seed and the positions that the views will be rendered with.
    """
    interface, exif, caching = options
    steps, seed, positions = draws
    moves = new_moves(steps)
    state = np.int64(buffer.ctypes.data)
    free, end = state + _STATE_BYTES, state + len(buffer)
    for i in range(len(spans)):
        file, size = spans[i, 0], spans[i, 1]
        view = views[i]
        status = _DECLINED
        orientation, marker = _survey(file, size if file else 0)
        if marker == 0:
            continue
        if _open(state, file, size, interface) and (marker == _END or _multiple_scans(state)):
            orientation = orientation if exif else 1
            height, width = np.int64(ints_at(state + _HEIGHT)[0]), np.int64(ints_at(state + _WIDTH)[0])
            view.height, view.width = (width, height) if orientation >= 5 else (height, width)
            view.planes = ints_at(state + _COMPONENTS)[0]
            if height * width <= most_pixels and view.planes in (1, 3):
                key = scramble(np.uint64(seed), np.uint64(positions[i]))
                count = resolve(steps, np.int64(0), len(steps), key, view.height, view.width, moves)[0]
                window = source_window(moves, 0 if caching and view.stamp else count, view.height, view.width)
                status, used = _decode_window(state, view, orientation, window, free, end)
                free += used
        _destroy(state)
        if status > 0:
            return i, _STATE_BYTES + status
        if status == _DECODED:
            spans[i, 0] = 0
    return len(spans), 0


@kernel
def whole_and_orientation(file: int, size: int) -> tuple[bool, int]:
    """Whether this is a JPEG of one scan that is all there, and its EXIF orientation."""
    orientation, marker = _survey(file, size)
    return marker == _END, max(orientation, 1)
