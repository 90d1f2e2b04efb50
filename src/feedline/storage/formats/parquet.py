"""Parquet files. Of a distant one, only the footer and the column chunks that are needed are fetched."""

from __future__ import annotations

import bisect
import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import pyarrow as pa
from pyarrow import parquet as pq

from feedline.storage.files import DataFile
from feedline.storage.limits import check_size, read_whole
from feedline.storage.remote import RemoteFile

_BLOCK_BYTES = 32 << 20
_THREADED_BYTES = 256 << 10
_FOOTER_BYTES = 16 << 10  # A first guess.
_GAP_BYTES = 8 << 10  # Ranges this close are fetched as one.


def read_footer(file: DataFile) -> pq.FileMetaData:
    with file.open() as stream:
        if not isinstance(stream, RemoteFile) or file.remote is None:
            return pq.read_metadata(stream if file.seeks else pa.BufferReader(read_whole(stream, file)))
        size = file.remote.size
        tail = stream.fetch(max(size - _FOOTER_BYTES, 0), size)
        length = int.from_bytes(tail[-8:-4], "little") + 8 if tail.endswith(b"PAR1") else 0
        return pq.read_metadata(pa.BufferReader(stream.fetch(max(size - length, 0), size - len(tail)) + tail))


class _Fetched(io.RawIOBase):
    """A file of which some ranges are in memory."""

    def __init__(self, stream: RemoteFile, size: int, ranges: list[list[int]]) -> None:
        self._stream, self._size, self._position = stream, size, 0
        self._starts = [start for start, _ in ranges]
        self._data = [stream.fetch(*span) for span in ranges]

    def read(self, size: int = -1) -> bytes:
        start, number = self._position, bisect.bisect_right(self._starts, self._position) - 1
        data = self._data[number][start - self._starts[number] :][:size] if number >= 0 else b""
        data = data if len(data) == size else self._stream.fetch(start, start + size)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True


class RowGroup(NamedTuple):
    """A row group, which is read as `blocks` is iterated."""

    number: int
    nbytes: int
    blocks: Iterator[pa.Table]


@dataclass
class ParquetReader:
    columns: list[str] | None = None
    filters: Any = None  # An Arrow expression, or a list of (column, operator, value).

    @property
    def _wanted(self) -> list[str] | None:
        if self.columns is None or self.filters is None:
            return self.columns
        if not isinstance(self.filters, list):  # An expression may look at any column.
            return None
        tests = itertools.chain(*self.filters) if isinstance(self.filters[0][0], list | tuple) else self.filters
        return list(dict.fromkeys([*self.columns, *(name for name, *_ in tests)]))

    def _finish(self, table: pa.Table) -> pa.Table:
        if self.filters is not None:
            table = table.filter(pq.filters_to_expression(self.filters))
        return table if self.columns is None else table.select(self.columns)

    def empty(self, file: DataFile, footer: pq.FileMetaData) -> pa.Table:
        schema = pq.ParquetFile(pa.BufferReader(b""), metadata=footer).schema_arrow
        if missing := [name for name in self.columns or () if name not in schema.names]:
            raise ValueError(f"{file} has no column {missing[0]!r}. Its columns are {schema.names}.")
        return self._finish(pa.Table.from_batches([], schema))

    def _ranges(self, group: pq.RowGroupMetaData) -> list[list[int]]:
        ranges, wanted = list[list[int]](), self._wanted
        for column in map(group.column, range(group.num_columns)):
            if wanted is None or any(f"{column.path_in_schema}.".startswith(f"{name}.") for name in wanted):
                start = min(column.dictionary_page_offset or column.data_page_offset, column.data_page_offset)
                if not ranges or not 0 <= start - ranges[-1][1] <= _GAP_BYTES:
                    ranges.append([start, start])
                ranges[-1][1] = start + column.total_compressed_size
        return sorted(ranges)

    def _open(
        self, stream: IO[bytes] | _Fetched, file: DataFile, footer: pq.FileMetaData, number: int
    ) -> pq.ParquetFile:
        if isinstance(stream, RemoteFile) and file.remote is not None:
            stream = _Fetched(stream, file.remote.size, self._ranges(footer.row_group(number)))
        return pq.ParquetFile(stream, metadata=footer, pre_buffer=False)

    def group(self, file: DataFile, footer: pq.FileMetaData, number: int) -> pa.Table:
        """One row group of a file that seeks."""
        if self.columns is None:
            check_size(footer.row_group(number).total_byte_size, f"Row group {number} of {file}")
        with file.open() as stream:
            table = self._open(stream, file, footer, number).read_row_group(number, self._wanted, use_threads=False)
        if self.columns is not None and set(self.columns) - set(table.column_names):
            self.empty(file, footer)
        return self._finish(table)

    def _groups(self, footer: pq.FileMetaData) -> list[int]:
        """Those whose statistics do not rule the filters out."""
        if self.filters is None:
            return list(range(footer.num_row_groups))
        from pyarrow import dataset

        footer.write_metadata_file(sink := pa.BufferOutputStream())
        fragment = dataset.ParquetFileFormat().make_fragment(pa.BufferReader(sink.getvalue()))
        return [group.id for group in fragment.subset(pq.filters_to_expression(self.filters)).row_groups]

    def _batches(self, file: DataFile, footer: pq.FileMetaData, number: int, whole: bytes | None) -> Iterator[pa.Table]:
        group = footer.row_group(number)
        # Dictionaries can make the decoded size many times the stored one, hence the cap on rows.
        rows = min(max(group.num_rows * _BLOCK_BYTES // max(group.total_byte_size, 1), 1), 1 << 16)
        use_threads = file.remote is None and group.total_byte_size > _THREADED_BYTES
        with file.open() if whole is None else pa.BufferReader(whole) as stream:
            opened = self._open(stream, file, footer, number)
            metadata = opened.schema_arrow.metadata
            for batch in opened.iter_batches(rows, [number], self._wanted, use_threads):
                yield self._finish(pa.Table.from_batches([batch]).replace_schema_metadata(metadata))

    def parts(self, file: DataFile) -> Iterator[RowGroup]:
        """They can be read at the same time. A first one with no rows checks the columns, or is all there is."""
        footer, whole = read_footer(file), None if file.seeks else file.read()
        if self.columns is not None or self.filters is not None or footer.num_rows == 0:
            yield RowGroup(-1, 0, iter([self.empty(file, footer)]))
        for number in self._groups(footer):
            yield RowGroup(number, footer.row_group(number).total_byte_size, self._batches(file, footer, number, whole))

    def resume(self, file: DataFile, start: list[int] | None) -> Iterator[tuple[pa.Table, list[int]]]:
        """A block is named by its row group and its number there."""
        first, passed = start or (-1, 0)
        for number, _, blocks in self.parts(file):
            if number < first:
                continue
            for place, table in enumerate(blocks):
                if number > first or place >= passed:
                    yield table, [number, place]
