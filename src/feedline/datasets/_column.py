"""One column of a dataset, read when it is used."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, SupportsIndex, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from feedline.datasets._formats.media import data_key
from feedline.datasets._formats.source import TableSource
from feedline.datasets._table.selection import is_one_row, rows_of

T = TypeVar("T")
_BLOCK = 1000


class Column(Sequence[T]):
    """What `dataset["name"]` gives. `column[:]` is all of it, as a list or an array."""

    def __init__(self, source: TableSource, path: tuple[str, ...]) -> None:
        self._source, self._path = source, path

    def __fingerprint__(self) -> object:
        return data_key(self._source.table), self._source.format, self._path

    def __len__(self) -> int:
        return len(self._source)

    def _inside(self, cell: Any, start: int = 0) -> Any:
        for key in self._path[start:]:
            cell = None if cell is None else cell[key]
        return cell

    def __getitem__(self, key: str | SupportsIndex | slice | Iterable[int]) -> Any:
        if isinstance(key, str):
            return Column(self._source, (*self._path, key))
        if is_one_row(key):
            return self._inside(self._source.row(range(len(self))[operator.index(key)]))
        values = self._source.batch(rows_of(key, len(self)))[self._path[0]]
        return values if len(self._path) == 1 else [self._inside(cell, 1) for cell in values]

    def __iter__(self) -> Iterator[T]:
        size = 1 if self._source.has_media else _BLOCK
        for start in range(0, len(self), size):
            if self._source.format.type == "numpy":  # It narrows the floats of a slice, but not those of a row.
                yield from map(self._inside, self._source.read(range(len(self))[start : start + size]).rows())
            else:
                yield from self[start : start + size]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __eq__(self, other: object) -> bool:
        return list(self) == (list(other) if isinstance(other, Column) else other)

    def __add__(self, other: Iterable[T]) -> list[T]:
        return [*self, *other]

    def __radd__(self, other: Iterable[T]) -> list[T]:
        return [*other, *self]

    def __repr__(self) -> str:
        return f"Column({repr(list(self[:5]))[:-1]}{', ...' * (len(self) > 5)}])"
