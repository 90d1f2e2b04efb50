"""How much of a file may be held at once. A few compressed kilobytes can unpack to any size."""

from __future__ import annotations

import functools
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import IO, Any, AnyStr

from feedline.core.host import available_memory

LONGEST_LINE = 1 << 30
_BUFFERED = (io.BufferedReader, io.BytesIO, io.TextIOWrapper)
_LARGEST_WHOLE = 16 << 30
_PIECE = 16 << 20  # Up to this, no one needs to ask how much memory there is.


def check_size(size: int, what: object, most: int = _LARGEST_WHOLE) -> None:
    """The limit is `most`, or a quarter of the available memory if that is less."""
    if size > _PIECE and size > (limit := min(most, available_memory() // 4)):
        raise ValueError(f"{what} has more than {limit >> 20:,} MB, which is the most that is held in memory at once.")


def whole(pieces: Iterable[AnyStr], what: object, empty: AnyStr) -> AnyStr:
    """The pieces joined by `empty`. It raises as soon as they are too large to hold."""
    held, size = [], 0
    for piece in pieces:
        held.append(piece)
        size += len(piece)
        check_size(size, what)
    return empty.join(held)


def read_whole(file: IO[AnyStr], what: object) -> AnyStr:
    first = file.read(_PIECE)
    if len(first) < _PIECE and isinstance(file, _BUFFERED):  # Only these never stop short of the end.
        return first
    nothing = first[:0]
    return whole(itertools.chain([first], iter(functools.partial(file.read, _PIECE), nothing)), what, nothing)


def lines(file: IO[Any], name: object) -> Iterator[Any]:
    """The lines of a file. It raises for one that is too long to hold."""
    while line := file.readline(_PIECE):
        if len(line) == _PIECE:
            pieces = [line]
            while len(pieces[-1]) == _PIECE and pieces[-1][-1:] not in ("\n", b"\n", "\r"):
                check_size(_PIECE * len(pieces), f"A line of {name}", LONGEST_LINE)
                pieces.append(file.readline(_PIECE))
            line = line[:0].join(pieces)
        yield line
