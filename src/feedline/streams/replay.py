"""Resuming what can only be read from its start, such as a user's generator."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sized
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

from feedline.core.digest import digest
from feedline.core.stream import Chunks, Cursor


class _Rows(Sized, Iterable[object], Protocol): ...


Rows = TypeVar("Rows", bound=_Rows)


def replayed(parts: Iterator[Rows], scope: AbstractContextManager[object], cursor: Cursor, name: str) -> Chunks[Rows]:
    """Give each of the `parts` with a cursor. They are made inside `scope`, and a resume makes them again from the
    start.

    A cursor is the part's number and a digest of the very first row. The digest keeps a resume from passing over rows
    that were never seen, as it would with a live queue.
    """
    (skipped, expected), first = cursor or (0, None), None
    for number in itertools.count():
        with scope:
            part = next(parts, None)
        first = first or digest(list(itertools.islice(part or (), 1)))
        if expected not in (None, first) or (not part and cursor and number <= skipped):
            raise RuntimeError(f"Cannot resume: {name} does not give the same rows again.")
        if not part:
            return
        if number >= skipped:
            yield part, [number, first]
