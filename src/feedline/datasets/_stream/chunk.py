"""Some rows of a stream. A column is Arrow as it was read, or the objects that user code has made."""

from __future__ import annotations

import enum
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from feedline.core.batch import Indices
from feedline.core.indexed import Planning
from feedline.core.names import checked
from feedline.datasets._build.columns import common_features
from feedline.datasets._formats.encoding import Block, encode_columns
from feedline.datasets._formats.formatting import Format, Formatter
from feedline.datasets._formats.source import TableSource
from feedline.datasets._table.casting import make_lists
from feedline.datasets._table.gathering import Gatherer
from feedline.datasets.features import Feature, Features, List, Objects, decoding, storage_type
from feedline.storage.types import one_array

_OBJECTS = Objects()
ColumnData: TypeAlias = list[object] | pa.ChunkedArray


class _Gap(enum.Enum):
    ABSENT = enum.auto()


ABSENT = _Gap.ABSENT  # In a column of objects, the cell of a row that has no such key. In a batch it becomes None.


class _ColumnView:
    """What `TableSource` needs of a column."""

    __slots__ = ("data",)

    def __init__(self, data: ColumnData) -> None:
        self.data = data

    def take(self, rows: range) -> list[list[object] | pa.Array]:
        part = self.data[rows.start : rows.stop]
        if isinstance(part, list):
            return [part]
        return [array for array in part.chunks if len(array)] or [pa.nulls(0, part.type)]


def _from_stream(
    data: pa.Buffer, objects: dict[str, list[object]], features: dict[str, Feature], length: int
) -> TableChunk:
    table = pa.ipc.open_stream(data).read_all()
    return TableChunk({name: objects[name] if name in objects else table[name] for name in features}, features, length)


class TableChunk:
    """The `Chunk` of a stream of table rows. Each column is an Arrow array or a list of Python objects."""

    def __init__(self, columns: dict[str, ColumnData], features: Mapping[str, Feature], length: int) -> None:
        self.columns, self.features, self.length = columns, features, length

    @classmethod
    def of(cls, table: pa.Table, features: Mapping[str, Feature]) -> TableChunk:
        return cls(dict(zip(table.column_names, table.columns, strict=True)), features, len(table))

    @classmethod
    def of_objects(cls, columns: Mapping[str, Sequence[object]], length: int) -> TableChunk:
        return cls({name: list(cells) for name, cells in columns.items()}, dict.fromkeys(columns, _OBJECTS), length)

    @classmethod
    def of_rows(cls, rows: Sequence[Mapping[str, object]]) -> TableChunk:
        names = dict.fromkeys(itertools.chain.from_iterable(rows))
        return cls.of_objects({name: [row.get(name, ABSENT) for row in rows] for name in names}, len(rows))

    @classmethod
    def empty(cls, features: Features) -> TableChunk:
        return cls.of(pa.schema(features.type).empty_table(), features)

    def __len__(self) -> int:
        return self.length

    def __reduce__(self) -> tuple[object, ...]:
        """A slice of Arrow data would pickle all that it was cut from."""
        objects = {name: cells for name, cells in self.columns.items() if isinstance(cells, list)}
        table = pa.table({name: cells for name, cells in self.columns.items() if name not in objects})
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        features = {name: self.features[name] for name in self.columns}
        return _from_stream, (sink.getvalue(), objects, features, self.length)

    @functools.cached_property
    def views(self) -> dict[str, _ColumnView]:
        return {name: _ColumnView(cells) for name, cells in self.columns.items()}

    @property
    def has_objects(self) -> bool:
        return any(isinstance(cells, list) for cells in self.columns.values())

    @functools.cached_property
    def uneven(self) -> list[str]:
        """The names of the columns that some rows lack."""
        lists = ((name, cells) for name, cells in self.columns.items() if isinstance(cells, list))
        return [name for name, cells in lists if any(map(operator.is_, cells, itertools.repeat(ABSENT)))]

    def runs(self) -> Iterator[TableChunk]:
        """Its rows, cut wherever their keys change."""
        if not self.uneven:
            yield self
            return
        start, gaps = 0, ([cell is ABSENT for cell in self.columns[name]] for name in self.uneven)
        for lacks, rows in itertools.groupby(zip(*gaps, strict=True)):
            stop = start + sum(1 for _ in rows)
            yield self.cut(start, stop).without(list(itertools.compress(self.uneven, lacks)))
            start = stop

    def filled(self) -> TableChunk:
        """This chunk with None wherever a row lacks a column."""
        cells = {name: [None if cell is ABSENT else cell for cell in self.columns[name]] for name in self.uneven}
        return TableChunk(self.columns | cells, self.features, self.length) if cells else self

    def with_columns(self, names: Iterable[str]) -> TableChunk:
        """This chunk with these columns first, and with None wherever a row lacks one."""
        missing = {name: [None] * self.length for name in names if name not in self.columns}
        chunk = self.filled().updated(TableChunk.of_objects(missing, self.length))
        return chunk.only({**dict.fromkeys(names), **chunk.columns})

    def source(self, format: Format, planning: Planning | None = None) -> TableSource:
        """A reader of its rows under a format. A chunk has all that the reader needs of a table."""
        return TableSource(self.filled(), format, planning)  # type: ignore[arg-type]

    def check(self, names: Iterable[str]) -> list[str]:
        """The names as a list. It raises if there is no column of one of them."""
        return checked(names, self.columns)

    def only(self, names: Iterable[str]) -> TableChunk:
        return self._named({name: name for name in self.check(names)})

    def without(self, names: Iterable[str]) -> TableChunk:
        removed = self.check(names)
        return self.only([name for name in self.columns if name not in removed])

    def renamed(self, mapping: Mapping[str, str]) -> TableChunk:
        self.check(mapping)
        names = {mapping.get(name, name): name for name in self.columns}
        if len(names) < len(self.columns):
            raise ValueError(f"Renaming {dict(mapping)} would give two of the columns {list(self.columns)} one name.")
        return self._named(names)

    def _named(self, old_names: Mapping[str, str]) -> TableChunk:
        columns = {new: self.columns[old] for new, old in old_names.items()}
        return TableChunk(columns, {new: self.features[old] for new, old in old_names.items()}, self.length)

    def updated(self, other: TableChunk) -> TableChunk:
        """This chunk with the columns of `other` added, or put in the place of those that have their names."""
        length = other.length if other.columns else self.length
        return TableChunk(self.columns | other.columns, {**self.features, **other.features}, length)

    def cast(self, features: Mapping[str, Feature]) -> TableChunk:
        """This chunk with the named columns as Arrow, under these features."""
        self.check(features)
        block = encode_columns(self.only(features).filled().columns, features, origin="the stream")
        return self.updated(TableChunk.of(block.table, block.features))

    def decoding(self, enable: bool) -> TableChunk:
        return TableChunk(self.columns, {n: decoding(kind, enable) for n, kind in self.features.items()}, self.length)

    def conformed(self, features: Features) -> TableChunk:
        """This chunk as Arrow, with exactly these features."""
        return TableChunk.of(self.block().conform(features), features)

    def block(self) -> Block:
        """All the columns as Arrow."""
        known = {name: self.features[name] for name, cells in self.columns.items() if not isinstance(cells, list)}
        return encode_columns(self.filled().columns, known, origin="the stream")

    def arrow(self, rows: range) -> pa.Table:
        return self.cut(rows.start, rows.stop).block().table

    def stored(self, name: str) -> pa.ChunkedArray:
        """A column that is known to be Arrow."""
        return self.columns[name]

    def objects(self, name: str) -> list[object]:
        """One column as Python objects."""
        cells = self.columns.get(name, [ABSENT] * self.length)
        if isinstance(cells, list):
            return cells
        return Formatter().column(self.views[name].take(range(self.length)), self.features[name], name).rows()

    def cut(self, start: int, stop: int) -> TableChunk:
        if start == 0 and stop == self.length:
            return self
        return TableChunk(
            {name: cells[start:stop] for name, cells in self.columns.items()}, self.features, stop - start
        )

    @functools.cached_property
    def _gatherers(self) -> dict[str, Gatherer]:
        return {name: Gatherer(cells) for name, cells in self.columns.items() if not isinstance(cells, list)}

    def pick(self, indices: Indices) -> TableChunk:
        if len(indices) == 0:
            return self.cut(0, 0)
        columns = {
            name: list(map(cells.__getitem__, indices.tolist()))
            if isinstance(cells, list)
            else pa.chunked_array(self._gatherers[name].take(indices))
            for name, cells in self.columns.items()
        }
        return TableChunk(columns, self.features, len(indices))

    @classmethod
    def join(cls, chunks: Sequence[TableChunk]) -> TableChunk:
        """The rows of all the chunks, end to end. An Arrow column that some of them lack is None there."""
        if len(chunks) == 1:
            return chunks[0]
        first, length = chunks[0], sum(map(len, chunks))
        if all(chunk.features is first.features for chunk in chunks) and not first.has_objects:
            arrays = {
                name: [array for chunk in chunks for array in chunk.stored(name).chunks] for name in first.columns
            }
            joined = {name: pa.chunked_array(arrays[name], first.stored(name).type) for name in first.columns}
            return cls(joined, first.features, length)
        columns, features = dict[str, ColumnData](), dict[str, Feature]()
        for name in dict.fromkeys(itertools.chain.from_iterable(chunk.columns for chunk in chunks)):
            kinds = [chunk.features[name] for chunk in chunks if name in chunk.columns]
            if any(type(kind) is Objects for kind in kinds):
                columns[name] = [cell for chunk in chunks for cell in chunk.objects(name)]
                features[name] = _OBJECTS
                continue
            alike = all(kind is kinds[0] or kind == kinds[0] for kind in kinds)
            features[name] = kinds[0] if alike else common_features([Features({name: kind}) for kind in kinds])[name]
            kind = storage_type(features[name])
            parts = [
                chunk.stored(name).cast(kind).chunks if name in chunk.columns else [pa.nulls(chunk.length, kind)]
                for chunk in chunks
            ]
            columns[name] = pa.chunked_array(itertools.chain(*parts), kind)
        return cls(columns, features, length)

    def nested(self, size: int) -> TableChunk:
        """A chunk in which each `size` rows have become one row of lists."""
        offsets = np.append(np.arange(0, self.length, size), self.length)
        columns, features = dict[str, ColumnData](), dict[str, Feature]()
        for name, cells in self.filled().columns.items():
            if isinstance(cells, list):
                columns[name] = [cells[a:b] for a, b in itertools.pairwise(offsets.tolist())]
                features[name] = _OBJECTS
            else:
                features[name] = listed = List(self.features[name])
                columns[name] = pa.chunked_array([make_lists(offsets, one_array(cells), listed, None)])
        return TableChunk(columns, features, len(offsets) - 1)


def beside(chunks: Sequence[TableChunk | None]) -> TableChunk:
    """The columns of all the chunks, side by side. None stands for a stream that has ended, which is an error."""
    present = [chunk for chunk in chunks if chunk is not None]
    names = [name for chunk in present for name in chunk.columns]
    if len(set(names)) < len(names) or len(present) < len(chunks) or len(set(map(len, present))) > 1:
        raise ValueError(f"Side by side, streams need different columns and equal lengths. The columns are {names}.")
    return functools.reduce(TableChunk.updated, present)
