"""The rows of a dataset: immutable Arrow columns, each seen through an index.

Every column has its own index. So a verb that changes one column of a shuffled dataset leaves the others where they
are.
"""

from __future__ import annotations

import bisect
import functools
import hashlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa

from feedline.core.batch import Indices
from feedline.core.digest import digest
from feedline.core.names import checked
from feedline.datasets._table.casting import cast
from feedline.datasets._table.gathering import Gatherer
from feedline.datasets.features import Feature, Features, from_type
from feedline.storage.formats.arrow import map_table
from feedline.storage.types import plain

Rows = range | Indices  # A range always has a step of 1.
BLOCK_BYTES = 4 << 20
_PICKLED_BYTES = 64 << 20


class Holder(Protocol):
    """Where Arrow data lives. How it pickles is how its columns reach a worker."""

    @property
    def table(self) -> pa.Table: ...

    @property
    def fingerprint(self) -> str: ...


class _Hasher:
    closed = False

    def __init__(self) -> None:
        self.state = hashlib.sha256()
        self.write = self.state.update


def hash_table(table: pa.Table) -> str:
    sink = _Hasher()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.state.hexdigest()


class InMemory:
    def __init__(self, table: pa.Table) -> None:
        self.table = table

    @functools.cached_property
    def fingerprint(self) -> str:
        return hash_table(self.table)


class OnDisk:
    """A memory-mapped file, which pickles as its path."""

    def __init__(self, path: str | os.PathLike[str], expected: str | None = None) -> None:
        self.path = os.path.abspath(path)
        self._status = status = os.stat(self.path)
        self._version = digest([self.path, status.st_size, status.st_mtime_ns])
        if expected not in (None, self._version):
            raise RuntimeError(f"{self.path} has changed since the dataset was opened. Load it again.")
        self.table = map_table(self.path)

    @functools.cached_property
    def fingerprint(self) -> str:
        """`cp -p` and `tar` set the time of modification, but nothing can set the time of the last change."""
        return digest([self._version, self._status.st_ctime_ns])

    def __reduce__(self) -> tuple[object, ...]:
        return OnDisk, (self.path, self._version)

    def __deepcopy__(self, memo: object) -> OnDisk:
        return self


class Temporary(OnDisk):
    """A file that is removed when its `keeper` goes."""

    def __init__(self, path: str | os.PathLike[str], keeper: object) -> None:
        super().__init__(path)
        self._keeper = keeper

    @functools.cached_property
    def fingerprint(self) -> str:
        """By content, so that a step which is computed every time does not keep the next one out of the cache."""
        return hash_table(self.table)

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle may outlive the file, so it holds the rows, unless each worker would then get a large copy."""
        if self._status.st_size <= _PICKLED_BYTES:
            return InMemory, (self.table,)
        return _reopened, (self.path, self._version)


def _reopened(path: str, version: str) -> OnDisk:
    if not os.path.exists(path):
        raise FileNotFoundError(
            f"The rows of this pickled dataset were in {path}, which was removed with the dataset. To keep a dataset, "
            "use save_to_disk, or make it with keep_in_memory=True."
        )
    return OnDisk(path, version)


def _part(chunk: pa.Array, start: int, stop: int) -> pa.Array:
    if start > 0:
        return chunk.slice(start, stop - start)
    return chunk.slice(0, stop) if stop < len(chunk) else chunk


class ColumnData:
    """One column, from the parts that hold it. A part's path leads to a column, and on into any structs."""

    def __init__(self, parts: Sequence[tuple[Holder, tuple[str, ...]]], length: int | None = None) -> None:
        self.parts = tuple(parts)
        self.length = sum(len(holder.table) for holder, _ in self.parts) if length is None else length

    def __reduce__(self) -> tuple[object, ...]:
        return ColumnData, (self.parts, self.length)

    @functools.cached_property
    def data(self) -> pa.ChunkedArray:
        columns = []
        for holder, (name, *fields) in self.parts:
            column = holder.table[name]
            if column.type != plain(column.type):
                feature = from_type(plain(column.type))
                column = pa.chunked_array([cast(chunk, feature) for chunk in column.chunks], plain(column.type))
            for field in fields:
                column = column.flatten()[column.type.get_field_index(field)]
            columns.append(column)
        if len(columns) == 1:
            return columns[0]
        return pa.chunked_array([chunk for column in columns for chunk in column.chunks], columns[0].type)

    @functools.cached_property
    def gatherer(self) -> Gatherer:
        return Gatherer(self.data)

    @functools.cached_property
    def chunks(self) -> tuple[list[pa.Array], list[int]]:
        """The chunks, and the row at which each starts."""
        chunks = [chunk for chunk in self.data.chunks if len(chunk)]
        return chunks, [0, *itertools.accumulate(map(len, chunks))]

    @functools.cached_property
    def row_bytes(self) -> int:
        chunks = self.chunks[0][:: max(len(self.chunks[0]) // 16, 1)]
        return sum(chunk.nbytes for chunk in chunks) // max(sum(map(len, chunks)), 1) + 1

    def take(self, rows: Rows) -> list[pa.Array]:
        """These rows, in one array or several. Even for no rows there is an array, so that the type is known."""
        if len(rows) == 0:
            return [pa.nulls(0, self.data.type)]
        if not isinstance(rows, range):
            return self.gatherer.take(rows)
        chunks, starts = self.chunks
        numbers = range(bisect.bisect_right(starts, rows.start) - 1, bisect.bisect_left(starts, rows.stop))
        return [_part(chunks[n], rows.start - starts[n], rows.stop - starts[n]) for n in numbers]


def compose(index: Rows, rows: Rows) -> Rows:
    """The rows of a store that these rows of a view stand for."""
    if isinstance(rows, range):
        return index[rows.start : rows.stop]
    if isinstance(index, range):
        return rows + index.start if index.start else rows
    return index[rows]


def as_array(rows: Rows) -> Indices:
    return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows


@dataclass(frozen=True, eq=False)
class View:
    """A column as a table sees it: the stored values, and an index that picks and orders them."""

    store: ColumnData
    index: Rows

    @classmethod
    def of(cls, holders: Sequence[Holder], name: str) -> View:
        store = ColumnData([(holder, (name,)) for holder in holders])
        return cls(store, range(store.length))

    def take(self, rows: Rows) -> list[pa.Array]:
        return self.store.take(compose(self.index, rows))

    def column(self, rows: Rows | None = None) -> pa.ChunkedArray:
        stored = self.index if rows is None else compose(self.index, rows)
        if isinstance(stored, range) and 0 < len(stored) == self.store.length:
            return self.store.data
        return pa.chunked_array(self.store.take(stored))

    def locate(self, row: int) -> tuple[pa.Array, int]:
        """The chunk that holds a row, and its place there."""
        chunks, starts = self.store.chunks
        row = int(self.index[row])
        number = bisect.bisect_right(starts, row) - 1
        return chunks[number], row - starts[number]


class Table:
    """Columns of one length, with their features."""

    def __init__(self, views: Mapping[str, View], features: Mapping[str, Feature]) -> None:
        self.views, self.features = dict(views), Features({name: features[name] for name in views})
        self.length = next((len(view.index) for view in views.values()), 0)

    @classmethod
    def held_by(cls, holders: Sequence[Holder], features: Features) -> Table:
        return cls({name: View.of(holders, name) for name in features}, features)

    @classmethod
    def in_memory(cls, table: pa.Table, features: Features) -> Table:
        """Each column is held alone, so that dropping one frees it."""
        return cls({name: View.of([InMemory(table.select([name]))], name) for name in features}, features)

    def __len__(self) -> int:
        return self.length

    def check(self, names: str | Iterable[str]) -> list[str]:
        """One name or several, as a list. It raises if one is not a column."""
        return checked(names, self.views)

    def only(self, names: Sequence[str]) -> Table:
        return Table({name: self.views[name] for name in self.check(names)}, self.features)

    def updated(self, other: Table) -> Table:
        return Table(self.views | other.views, {**self.features, **other.features})

    def _reindexed(self, change: Callable[[Rows], Rows]) -> Table:
        indexes = {id(view.index): view.index for view in self.views.values()}
        changed = {key: change(index) for key, index in indexes.items()}  # Once for the columns that share one.
        return Table(
            {name: View(view.store, changed[id(view.index)]) for name, view in self.views.items()}, self.features
        )

    def select(self, rows: Rows) -> Table:
        return self._reindexed(lambda index: compose(index, rows))

    def arrow(self, rows: Rows | None = None) -> pa.Table:
        return pa.table({name: view.column(rows) for name, view in self.views.items()})

    @property
    def row_bytes(self) -> int:
        return sum(view.store.row_bytes for view in self.views.values())

    def spans(self, size: int | None = None) -> Iterator[range]:
        """Rows in blocks of `size`, or else of about BLOCK_BYTES."""
        size = size or max(BLOCK_BYTES // max(self.row_bytes, 1), 1)
        return (range(start, min(start + size, self.length)) for start in range(0, self.length, size))

    def fingerprint(self) -> str:
        """A digest that changes whenever the data may have changed."""
        indexes = {id(view.index): view.index for view in self.views.values()}
        hashed = {key: repr(index) if isinstance(index, range) else digest(index) for key, index in indexes.items()}
        parts = {name: [(held.fingerprint, path) for held, path in v.store.parts] for name, v in self.views.items()}
        columns = [(hashed[id(view.index)], parts[name]) for name, view in self.views.items()]
        return digest([self.features.to_dict(), columns])


def concatenate(tables: Sequence[Table]) -> Table:
    """Tables with the same features, end to end, without a copy and without a look at their chunks."""
    views, joined = {}, dict[tuple[tuple[range | int, int], ...], Rows]()
    for name in tables[0].views:
        parts = [table.views[name] for table in tables]
        is_whole = all(isinstance(part.index, range) and len(part.index) == part.store.length for part in parts)
        stores = [part.store for part in parts]
        if not is_whole:  # Rows that are picked from one store share it, or cutting and joining would double it.
            stores = list(dict.fromkeys(stores))
        pieces = tuple(itertools.chain.from_iterable(store.parts for store in stores))
        store = ColumnData(pieces, sum(store.length for store in stores))
        if is_whole:
            views[name] = View(store, range(store.length))
            continue
        starts = dict(zip(stores, itertools.accumulate((store.length for store in stores), initial=0), strict=False))
        key = tuple((p.index if isinstance(p.index, range) else id(p.index), starts[p.store]) for p in parts)
        if key not in joined:
            joined[key] = np.concatenate([as_array(part.index) + starts[part.store] for part in parts])
        views[name] = View(store, joined[key])
    return Table(views, tables[0].features)
