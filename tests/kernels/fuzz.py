"""Run the kernels on hostile input that lies against unreadable pages, so that a stray access kills the process.

`python fuzz.py TARGET ROUNDS [SEED]` prints how many inputs gave a result, and how many were refused.
"""

import collections
import ctypes
import faulthandler
import io
import itertools
import json
import math
import mmap
import random
import struct
import sys
import warnings
import zlib

import numpy as np
import pyarrow as pa
from PIL import Image

from feedline.core.keys import RandomKey
from feedline.core.memory import buffers
from feedline.datasets._table.gathering import Gatherer
from feedline.imaging import renderer
from feedline.imaging.program import Program
from feedline.imaging.steps import Operation
from feedline.kernels import jpeg, ops

PAGE = mmap.PAGESIZE
protect = ctypes.CDLL(None).mprotect
protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
rng = random.Random(0)
pick = rng.choice


class Declined(Exception):
    """The file would have gone to Pillow."""


def decline(*_):
    raise Declined


def fenced(shape, dtype=np.uint8, at_end=None):
    """An array that starts or ends at an unreadable page."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size > 1 << 26:
        raise MemoryError
    room = -(-size // PAGE) * PAGE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * PAGE), np.uint8)
    assert protect(memory.ctypes.data, PAGE, 0) == protect(memory.ctypes.data + PAGE + room, PAGE, 0) == 0
    start = PAGE + (room - size) * (rng.random() < 0.5 if at_end is None else at_end)
    return np.ndarray(shape, dtype, memory, start)


def fence(data, at_end=None):
    array = fenced((len(data),), at_end=at_end)
    array[:] = np.frombuffer(data, np.uint8)
    return array


def side():
    return pick([1, 1, 2, 3, 15, 16, 17, 31, 32, 33, 64, rng.randint(1, 90)])


def number():
    return pick([0, 1e-300, 0.08, 0.5, 0.5, 1, 1, 3, -1, 1e300, math.inf, -math.inf, math.nan])


def step(wild):
    op, size = rng.randrange(ops.ERASE), (side(), side())
    if wild:
        size = pick([size, (0, 5), (-3, 4), (2**32, 2**32), (2**62, 4), (1, 2**63 - 1)])
    if op == ops.PAD:
        far = [2**31 - 1, 2**31, 2**32, 2**62, -(2**62), 2.0**63, math.inf, math.nan] * wild
        borders = [pick([0, 1, -1, -20, 7, 100, *far]) for _ in range(pick([1, 2, 4]))]
        return Operation(op, method=rng.randrange(4), args=tuple(borders * 4)[:4], fill=pick([(0,), (1, 2, 3)]))
    if op == ops.RESIZE:
        args = pick([(), (), (rng.randint(1, 8), pick([0, 40]))])
        return Operation(op, *size, rng.randrange(6), args)
    args = tuple(number() for _ in range(8)) if rng.random() < 0.5 else (0.5, 1, 0.1, 10)
    return Operation(op, *size, rng.randrange(6 if op == ops.RESIZED_CROP else 4), args)


def sheet(wild=False):
    steps = [step(wild and rng.random() < 0.4) for _ in range(rng.randrange(4))]
    steps += [Operation(ops.ERASE, args=(*(number() for _ in range(4)), 1), noise=(pick([0, 1]),))] * (
        rng.random() < 0.2
    )
    program = Program(pick(["bytes", "floats"]), pick([1, 3]), steps=tuple(steps))
    return renderer.Renderer(program, RandomKey(rng.getrandbits(32), range(1)))


def geometry():
    shape = pick([1, 3]), *pick([(side(), side())] * 6 + [(1, 3000), (3000, 1), (0, side()), (side(), 0)])
    order = rng.sample(range(3), 3)
    pixels = fenced([shape[axis] for axis in order]).transpose(np.argsort(order))
    sheet(wild=True).render_pixels(0, pixels[:: pick([1, -1]), :: pick([1, -1]), :: pick([1, 1, -1])])


def mutated(data, reach=None):
    data = bytearray(data)
    for _ in range(pick([0, 1, 1, 2, 5]) if data else 0):
        data[rng.randrange(min(reach or len(data), len(data)))] = pick([0, 1, 0x7F, 0xFF, rng.randrange(256)])
    return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.15 else data)


def encoded(format, mode, **options):
    size, file = (side(), side()), io.BytesIO()
    Image.frombytes("RGB", size, rng.randbytes(3 * math.prod(size))).convert(mode).save(file, format, **options)
    return file.getvalue()


def decode(data):
    paper = sheet()
    for at_end in (False, True):
        file = fence(data, at_end)
        jpeg.whole_and_orientation(file.ctypes.data, len(data))
    file = fence(data)
    paper.render_encoded(0, np.array([[file.ctypes.data, len(data)]]), True)


def exif_segment():
    order, entries = pick("<>"), pick([1, 1, 2, 0xFFFF])
    fields = 42, pick([8, 8, 8, rng.randrange(30), 2**32 - 1]), entries, 0x112, pick([3, 4]), 1, rng.randrange(10), 0
    body = b"Exif\0\0" + mutated((b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIHHHIHH", *fields))
    return b"\xff\xe1" + struct.pack(">H", len(body) + 2) + body


def exif():
    decode(b"\xff\xd8" + exif_segment() + pick([b"", b"\xff", b"\xff\xda\0\2", b"\xff\xda\0\2\xff"]))


def jpegs():
    options = {"subsampling": rng.randrange(3), "progressive": pick([0, 1]), "restart_marker_blocks": pick([0, 2])}
    data = bytearray(encoded("JPEG", pick(["L", "RGB", "RGB", "RGB", "CMYK"]), **options))
    frame = data.index(b"\xff\xc2" if options["progressive"] else b"\xff\xc0")
    if rng.random() < 0.3:  # Another size, or sampling factors that Pillow does not write.
        data[frame + 5 : frame + 9] = struct.pack(">HH", side(), side())
        data[frame + 11] = 16 * rng.randint(1, 4) + rng.randint(1, 4)
    decode(mutated(data[:2] + exif_segment() + data[2:], pick([None, frame + 60])))


def pngs():
    """Built by hand, so that the checksums hold and the damage gets past them."""
    height, width, (colour, samples) = side(), side(), pick([(0, 1), (2, 3), (3, 1), (4, 2), (6, 4), (7, 1)])
    rows = b"".join(bytes([rng.randrange(5)]) + rng.randbytes(width * samples) for _ in range(height))
    packed, cut = zlib.compress(pick([rows, rows, mutated(rows), rows + b"\0"]), 1), rng.randrange(20)
    header = struct.pack(">IIBBBBB", width, height, 8, colour, 0, 0, 0)
    chunks = [(b"IHDR", pick([header, header, mutated(header)])), (b"PLTE", rng.randbytes(pick([0, 2, 3, 768, 800])))]
    chunks += [(b"tEXt", b"a"[: pick([0, 1])]), (b"IDAT", packed[:cut]), (b"IDAT", packed[cut:]), (b"IEND", b"")]
    data = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        for kind, body in chunks[: pick([3, 6, 6, 6, 6])]
    )
    decode(pick([data, mutated(data)]))


def damaged_array(kinds, length):
    """Its first and last offsets are right, which is all that is checked when a file is opened."""
    kind, *inner = kinds
    valid = pick([None, pa.py_buffer(fence(rng.randbytes((length + 7) // 8)))])
    offsets = np.array([0, *itertools.accumulate(rng.randrange(4) for _ in range(length))], np.int64)
    total = int(offsets[-1])
    if length > 1 and rng.random() < 0.3:
        offsets[rng.randrange(1, length)] = pick([-1, 0, total, total + 1, 2**31 - 1, -(2**31), 2**63 - 1])
    wide = kind in (pa.large_binary, pa.large_list)
    parts = [valid, pa.py_buffer(fence(offsets.astype(np.int64 if wide else np.int32).tobytes()))]
    if inner:
        child = damaged_array(inner, total)
        return pa.Array.from_buffers(kind(child.type), length, parts, children=[child])
    if kind in (pa.binary, pa.large_binary):
        return pa.Array.from_buffers(kind(), length, [*parts, pa.py_buffer(fenced((total,)))])
    return pa.Array.from_buffers(kind(), length, [valid, pa.py_buffer(fenced((-(-length * kind().bit_width // 8),)))])


def arrow():
    kinds = rng.choices([pa.list_, pa.large_list], k=rng.randrange(3))
    kinds.append(pick([pa.binary, pa.large_binary, pa.bool_, pa.int8, pa.int64]))
    data = pa.chunked_array([damaged_array(kinds, rng.randint(2, 17))[pick([0, 1]) :] for _ in range(pick([1, 3]))])
    for array in Gatherer(data).take(np.array(rng.choices(range(len(data)), k=8))):
        try:
            array.validate(full=True)
        except pa.ArrowInvalid as error:
            raise AssertionError from error


def overrun():
    """A file that claims one byte more than it has, which must be fatal."""
    file = fence(b"\xff\xd8\xff\xe0\0", True)
    jpeg.whole_and_orientation(file.ctypes.data, len(file) + 1)


def main(target, rounds, seed=0):
    faulthandler.enable()
    warnings.simplefilter("ignore")
    rng.seed(int(seed))
    # The smallest staging buffer, so that each image asks for just what it needs.
    buffers.empty, renderer.decode, renderer.STAGING_BYTES = fenced, decline, 2048
    Image.MAX_IMAGE_PIXELS = 1 << 16
    counts = collections.Counter()
    for name in target.split(","):
        for _ in range(int(rounds)):
            try:
                globals()[name]()
                counts[f"{name} done"] += 1
            except (Declined, ValueError, MemoryError):
                counts[f"{name} refused"] += 1
    print(json.dumps(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
