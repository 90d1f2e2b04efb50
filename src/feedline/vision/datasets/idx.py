"""MNIST's file format: a magic number, the size of each axis, then the bytes."""

from __future__ import annotations

import math
import struct
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

_UNSIGNED_BYTES = b"\0\0\x08"
_LONGEST_HEADER = 4 + 4 * 255


def read_shape(path: Path) -> tuple[int, ...]:
    """Raises ValueError unless the file is as long as its header says, so a header alone allocates nothing."""
    with path.open("rb") as file:
        header = file.read(_LONGEST_HEADER)
    if not _UNSIGNED_BYTES.startswith(header[:3]):
        raise ValueError(f"it starts with {header[:4]!r}, so it is not an idx file of unsigned bytes")
    if len(header) < 4 or len(header) < 4 + 4 * header[3]:
        raise ValueError("it ends inside its header")
    shape = struct.unpack_from(f">{header[3]}I", header, 4)
    declared, held = math.prod(shape), path.stat().st_size - 4 - 4 * len(shape)
    if declared != held or not declared:
        raise ValueError(f"its header declares the shape {shape}, or {declared:,} bytes, and it holds {held:,}")
    return shape


def is_whole(path: Path) -> bool:
    try:
        read_shape(path)
    except (FileNotFoundError, ValueError):
        return False
    return True


def read_idx(path: Path, axes: int) -> NDArray[np.uint8]:
    shape = read_shape(path)
    if len(shape) != axes:
        raise ValueError(f"it has the shape {shape}, where a shape of length {axes} belongs")
    return np.fromfile(path, np.uint8, math.prod(shape), offset=4 + 4 * axes).reshape(shape)
