"""Parquet files."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyarrow import parquet as pq

from feedline.storage.files import DataFile

_BLOCK_BYTES = 32 << 20


@dataclass
class ParquetReader:
    columns: list[str] | None = None
    filters: Any = None  # An Arrow expression, or a list of (column, operator, value).

    @contextlib.contextmanager
    def open(self, file: DataFile, metadata: Any = None) -> Iterator[pq.ParquetFile]:
        with file.open() as stream:
            parquet = pq.ParquetFile(
                stream if file.codec is None else pa.BufferReader(stream.read()), metadata=metadata
            )
            names = parquet.schema_arrow.names
            if missing := [name for name in self.columns or () if name not in names]:
                raise ValueError(f"{file} has no column {missing[0]!r}. Its columns are {names}.")
            yield parquet

    def finish(self, table: pa.Table) -> pa.Table:
        if self.filters is not None:
            table = table.filter(pq.filters_to_expression(self.filters))
        return table if self.columns is None else table.select(self.columns)

    def blocks(self, file: DataFile) -> Iterator[pa.Table]:
        with self.open(file) as parquet:
            yield self.finish(pa.Table.from_batches([], parquet.schema_arrow))
            wanted = self.columns if self.filters is None else None  # A filter may look at any column.
            for number in range(parquet.num_row_groups):
                group = parquet.metadata.row_group(number)
                # Dictionaries can make the decoded size many times the stored one, hence the cap on rows.
                rows = min(max(group.num_rows * _BLOCK_BYTES // max(group.total_byte_size, 1), 1), 1 << 16)
                for batch in parquet.iter_batches(rows, [number], wanted):
                    yield self.finish(
                        pa.Table.from_batches([batch]).replace_schema_metadata(parquet.schema_arrow.metadata)
                    )
