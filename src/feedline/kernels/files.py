"""Stat and read many small files in one call.

On Linux a kernel calls the C library, so a whole batch goes by without the GIL. Elsewhere Python does the same.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import time

import numpy as np
from numba import types
from numpy.typing import NDArray

from feedline.kernels.draw import scramble
from feedline.kernels.jit import helper, kernel

Ints = NDArray[np.int64]
Bytes = NDArray[np.uint8]

NATIVE = sys.platform == "linux" and hasattr(ctypes.CDLL(None), "statx")

_int, _word = types.int32, types.int64
_open = types.ExternalFunction("open", _int(_word, _int))
_read = types.ExternalFunction("read", _word(_int, _word, _word))
_close = types.ExternalFunction("close", _int(_int))
_statx = types.ExternalFunction("statx", _int(_int, _word, _int, _int, _word))
_AT_FDCWD, _BASIC_STATS = -100, 0x7FF
# 64-bit words of `struct statx`, on every processor.
_INODE, _SIZE, _CTIME, _MTIME, _DEVICE = 4, 5, 12, 14, 17
_READ_ONLY = os.O_RDONLY | getattr(os, "O_CLOEXEC", 0)


@kernel
def _stamp(identity: tuple[int, int, int, int], changed: int, now: int) -> int:
    # A file written twice within one tick of its clock keeps its times, so one that has only just changed gets
    # no stamp. Whole seconds suggest a file system with a coarse clock.
    if abs(now - changed) < (20_000_000 if changed % 1_000_000_000 else 2_000_000_000):
        return 0
    stamp = np.uint64(changed)
    for part in identity:
        stamp = scramble(scramble(stamp, np.uint64(0)), np.uint64(part))
    return int(np.int64(stamp | np.uint64(1)))


@helper
def _nanoseconds(status: Ints, word: int) -> int:
    return status[word] * 1_000_000_000 + (status[word + 1] & 0xFFFFFFFF)


@kernel
def _stamp_natively(names: Bytes, starts: Ints, indices: Ints, now: int, stamps: Ints) -> None:
    status = np.empty(32, np.int64)
    for i in range(len(indices)):
        name = np.int64(names.ctypes.data) + starts[indices[i]]
        if _statx(_AT_FDCWD, name, 0, _BASIC_STATS, np.int64(status.ctypes.data)) == 0:
            identity = status[_DEVICE], status[_INODE], status[_SIZE], _nanoseconds(status, np.int64(_MTIME))
            stamps[i] = _stamp(identity, _nanoseconds(status, np.int64(_CTIME)), now)


def stamp_files(names: Bytes, starts: Ints, indices: Ints) -> Ints:
    """For each file a number that changes when the file does, or 0 if there can be none.

    File `i` is named by the zero-terminated bytes at `names[starts[i]]`.
    """
    stamps, now = np.zeros(len(indices), np.int64), time.time_ns()
    if NATIVE:
        _stamp_natively(names, starts, indices, now, stamps)
        return stamps
    for i, index in enumerate(indices):
        with contextlib.suppress(OSError):
            status = os.stat(names[starts[index] : starts[index + 1] - 1].tobytes())
            identity = status.st_dev % 2**63, status.st_ino % 2**63, status.st_size, status.st_mtime_ns
            stamps[i] = _stamp(identity, status.st_ctime_ns, now)
    return stamps


@kernel
def read_files(names: Bytes, starts: Ints, indices: Ints, buffer: Bytes, spans: Ints) -> int:
    """Read files into `buffer` until it is half full, with the address and size of each in `spans`.

    Stops before a file that does not fit or cannot be read. Returns how many it read. Needs `NATIVE`.
    """
    used, base = 0, np.int64(buffer.ctypes.data)
    for i in range(len(indices)):
        descriptor = _open(np.int64(names.ctypes.data) + starts[indices[i]], _READ_ONLY)
        if descriptor < 0:
            return i
        start, count = used, 1
        while count > 0 and used < len(buffer):
            count = _read(descriptor, base + used, len(buffer) - used)
            used += max(count, 0)
        _close(descriptor)
        if count != 0:
            return i
        spans[i, 0], spans[i, 1] = base + start, used - start
        if 2 * used >= len(buffer):
            return i + 1
    return len(indices)
