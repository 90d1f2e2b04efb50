"""A table as the shards of a stream."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from feedline.core.batch import Indices
from feedline.core.stream import Context
from feedline.datasets._formats.formatting import Format
from feedline.datasets._formats.media import embed
from feedline.datasets._formats.source import TableSource
from feedline.datasets._io.reading import REMOTE_THREADS
from feedline.datasets._stream.chunk import TableChunk
from feedline.datasets._table.selection import shard as shard_rows
from feedline.datasets._table.table import BLOCK_BYTES, Table
from feedline.storage.files import DataFile
from feedline.streams.identity import StepIdentity
from feedline.streams.lanes import BlockWindow, equal_edges
from feedline.streams.shards import BLOCK, SHARD, CountedShards, Span

_SMALL_BYTES = 64 << 10  # A smaller block is read sooner than it is handed over.
_LINKED_BYTES = 200_000  # A guess at the size of a file that a row names.


class TableShards(CountedShards[TableChunk]):
    """A table, cut into `count` shards of consecutive rows. If its cells name `files`, those are fetched as they are
    read.
    """

    def __init__(self, table: Table, count: int, files: Mapping[str, DataFile] | None = None) -> None:
        self.table, self.count, self.files = table, count, files
        # Blocks are what is permuted, so there must be many.
        most = 16 if files else max(min(BLOCK_BYTES // max(table.row_bytes, 1), 1000), 1)
        self._rows = most if files else max(min(most, len(table) // 256), 1)
        self.together = most // self._rows
        self._small = not files and self._rows * table.row_bytes <= _SMALL_BYTES
        copies = not all(isinstance(view.index, range) for view in table.views.values())
        self.threads = REMOTE_THREADS if files else int(copies and not self._small)

    def __len__(self) -> int:
        return self.count

    def describe(self) -> str:
        return f"a table in {self.count} shards"

    def identity(self) -> StepIdentity:
        tags = [file.content_tag(0) for file in (self.files or {}).values()]
        return StepIdentity("table", rows=TableSource(self.table, Format()).identity(), files=tags)

    def blank(self) -> TableChunk:
        return TableChunk.empty(self.table.features)

    def sizes(self, shard: int) -> Indices:
        length = len(shard_rows(len(self.table), self.count, shard, True))
        rows = np.diff(np.append(np.arange(0, length, self._rows), length))
        return np.stack([rows, rows * (self.table.row_bytes + (_LINKED_BYTES if self.files else 0))], 1)

    def read_windows(self, context: Context, blocks: Indices, windows: Sequence[BlockWindow]) -> Iterator[TableChunk]:
        """Small blocks are gathered all at once, since each would cost a slice for every column."""
        if not self._small:
            yield from super().read_windows(context, blocks, windows)
            return
        starts = equal_edges(len(self.table), self.count)[blocks[:, SHARD]] + blocks[:, BLOCK] * self._rows
        for window in windows:
            rows = np.concatenate([starts[n] + np.arange(low, high) for n, low, high in window.slices])
            yield TableChunk.of(self.table.arrow(rows), self.table.features)

    def read(self, span: Span) -> TableChunk:
        rows = shard_rows(len(self.table), self.count, span.shard, True)
        table = self.table.arrow(rows[span.first * self._rows : (span.first + span.blocks) * self._rows])
        chunk = TableChunk.of(table, self.table.features)
        if self.files:
            for name, feature in chunk.features.items():
                chunk.columns[name] = pa.chunked_array([embed(c, feature, self.files) for c in table[name].chunks])
        return chunk
