"""Data files as the shards of a stream. A stream has the features of its first block, unless it is given others."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import compute as pc

from feedline.core.batch import Indices
from feedline.core.read_ahead import read_ahead
from feedline.core.stream import Chunks, Context, Cursor
from feedline.datasets._formats.encoding import Block
from feedline.datasets._io.reading import FileReader, make_reader, threads_for
from feedline.datasets._stream.chunk import TableChunk
from feedline.datasets.features import Features, storage_type
from feedline.storage.files import DataFile
from feedline.storage.formats.csv import CsvReader
from feedline.storage.formats.parquet import ParquetReader, read_footer
from feedline.storage.types import widen
from feedline.streams.identity import StepIdentity
from feedline.streams.plan import Plan
from feedline.streams.shards import CountedShards, SequentialShards, Shards, Span
from feedline.streams.source import Source

_ADVICE = " A stream takes its types from its first rows. To choose them, pass features=."
_PROBED_BYTES = 256 << 20  # Of local files together, that go into a stream's identity.
_FOOTERS = 64  # Kept in memory.
Tables = Iterator[tuple[pa.Table, Cursor]]  # Each with its reader's name for it.


class _Files(Shards[TableChunk]):
    def __init__(self, builder: str, files: Sequence[DataFile], reader: FileReader, features: Features | None) -> None:
        self.builder, self.files, self.reader, self.declared = builder, files, reader, features
        self.threads = threads_for(files)
        self._footers: dict[int, tuple[pq.FileMetaData, Indices]] = {}  # Only Parquet has any.

    def __len__(self) -> int:
        return len(self.files)

    def describe(self) -> str:
        return f"{len(self.files)} {self.builder} files"

    @functools.cached_property
    def _tags(self) -> list[tuple[str, object]]:
        budget = max(_PROBED_BYTES // len(self.files), 16 << 10)
        return [(os.path.basename(str(file)), file.content_tag(budget)) for file in self.files]

    def identity(self) -> StepIdentity:
        """An option counts only if it is set, so that a reader can gain options without refusing saved states."""
        given = ((field, getattr(self.reader, field.name)) for field in dataclasses.fields(self.reader) if field.init)
        options = {field.name: v for field, v in given if type(v) is not type(field.default) or v != field.default}
        return StepIdentity("files", builder=self.builder, options=options, files=self._tags)

    def _first_features(self) -> Features:
        raise NotImplementedError

    @functools.cached_property
    def features(self) -> Features:
        return self.declared or self._first_features()

    def blank(self) -> TableChunk:
        return TableChunk.empty(self.features)

    @functools.cached_property
    def _schema(self) -> pa.Schema:
        return pa.schema(self.features.type)

    def _chunk(self, table: pa.Table, file: DataFile, first_row: int) -> TableChunk:
        features = self.features
        if self.declared is not None:
            return TableChunk.of(Block.of(table, str(file), first_row).conform(features), features)
        if table.schema.equals(self._schema):
            return TableChunk.of(table, features)
        block = Block.of(table, str(file), first_row)
        for name, feature in block.features.items():
            if name in features and widen(storage_type(features[name]), storage_type(feature)) is None:
                row = first_row + max(pc.index(table[name].is_valid(), True).as_py(), 0)
                raise ValueError(
                    f"Row {row + 1} in column {name!r} of {file} is {feature}, not {features[name]}.{_ADVICE}"
                )
        return TableChunk.of(block.conform(features, _ADVICE), features)


class ParquetShards(_Files, CountedShards[TableChunk]):
    """Parquet files, whose blocks are their row groups."""

    reader: ParquetReader

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_footers": {}}

    def _footer(self, shard: int) -> tuple[pq.FileMetaData, Indices]:
        """The file's footer, and the rows and bytes of each of its row groups."""
        found = self._footers.get(shard)
        if found is None:
            footer = read_footer(self.files[shard])
            groups = map(footer.row_group, range(footer.num_row_groups))
            sizes = np.array([(group.num_rows, group.total_byte_size) for group in groups], np.int64).reshape(-1, 2)
            found = self._footers[shard] = footer, sizes
            for old in list(self._footers)[:-_FOOTERS]:
                self._footers.pop(old, None)
        return found

    def _first_features(self) -> Features:
        return Block.of(self.reader.empty(self.files[0], self._footer(0)[0])).features

    def sizes(self, shard: int) -> Indices:
        return self._footer(shard)[1]

    def read(self, span: Span) -> TableChunk:
        file, (footer, sizes) = self.files[span.shard], self._footer(span.shard)
        return self._chunk(self.reader.group(file, footer, span.first), file, int(sizes[: span.first, 0].sum()))


def _with_rows(tables: Tables) -> Tables:
    return ((table, start) for table, start in tables if len(table))


class FileShards(_Files, SequentialShards[TableChunk]):
    """Files that are read from their start. A cursor holds the number of rows before a block, and the reader's name for
    it.
    """

    _learnt: tuple[FileReader, Features] | None = None  # The reader that each file gets a copy of, and the features.

    def _learn(self) -> tuple[int, Tables] | None:
        """Take the types from the first block with rows. Returns its file's number and the blocks from it on."""
        reader = copy.copy(self.reader)
        for number, file in enumerate(self.files):
            tables = _with_rows(reader.resume(file, None))
            if (first := next(tables, None)) is None:
                continue
            if isinstance(reader, CsvReader) and reader.settle():
                tables = _with_rows(reader.resume(file, None))
                first = next(tables)
            self._learnt = copy.copy(reader), Block.of(first[0]).features
            return number, itertools.chain([first], tables)
        self._learnt = reader, Features()
        return None

    def _first_features(self) -> Features:
        if self._learnt is None:
            self._learn()
        assert self._learnt is not None
        return self._learnt[1]

    def _tables(self, shard: int, token: Cursor) -> Tables:
        if self._learnt is None and self.declared is None:
            begun = self._learn()
            if begun is not None and begun[0] == shard and token is None:
                return begun[1]
        reader = self.reader if self._learnt is None else self._learnt[0]
        return copy.copy(reader).resume(self.files[shard], token)

    def _chunks(self, tables: Tables, file: DataFile, rows: int) -> Chunks[TableChunk]:
        for table, start in _with_rows(tables):
            yield self._chunk(table, file, rows), [rows, start]
            rows += len(table)

    def read(self, shard: int, context: Context, cursor: Cursor) -> Chunks[TableChunk]:
        file, (rows, token) = self.files[shard], cursor or (0, None)
        if isinstance(self.reader, CsvReader):
            token = rows or None  # Saved states may name the block by its number, but all have the rows before it.
        chunks = self._chunks(self._tables(shard, token), file, rows)
        return chunks if file.is_small else read_ahead(chunks)


def file_shards(
    builder: str, files: Sequence[DataFile], options: dict[str, object], features: Features | None
) -> Shards[TableChunk]:
    """The shards for these files. They are counted if their format and their storage allow it."""
    reader = make_reader(builder, options, features)
    counted = isinstance(reader, ParquetReader) and reader.filters is None and all(file.seeks for file in files)
    return (ParquetShards if counted else FileShards)(builder, files, reader, features)


def narrowed(plan: Plan[TableChunk], keep: Callable[[list[str]], list[str]]) -> Plan[TableChunk]:
    """A Parquet source that reads only the columns that `keep` picks from its own. Any other plan is left as it is."""
    if not (isinstance(plan, Source) and isinstance(old := plan.shards, ParquetShards)):
        return plan
    features = Features({name: old.features[name] for name in keep(list(old.features))})
    reader = dataclasses.replace(old.reader, columns=list(features))
    shards = ParquetShards(old.builder, old.files, reader, old.declared and features)
    return dataclasses.replace(plan, shards=shards) if features else plan
