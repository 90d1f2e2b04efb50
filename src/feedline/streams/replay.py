"""Resuming what can only be read from its start, such as a user's generator."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from feedline.core.digest import digest
from feedline.core.stream import Chunks, Cursor


def replayed(parts: Iterator[Any], scope: AbstractContextManager[Any], cursor: Cursor, name: str) -> Chunks:
    """Each part, made inside `scope`. A cursor is its number and a digest of the very first row.

    The digest keeps a resume from passing over rows that were never seen, as it would with a live queue.
    """
    (skipped, expected), first = cursor or (0, None), None
    for number in itertools.count():
        with scope:
            part = next(parts, ())
        first = first or digest(list(itertools.islice(part, 1)))
        if expected not in (None, first) or (not len(part) and cursor and number <= skipped):
            raise RuntimeError(f"Cannot resume: {name} does not give the same rows again.")
        if not len(part):
            return
        if number >= skipped:
            yield part, [number, first]
