"""A stream's rows, as the user gets them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from feedline.core.batch import Batch, Rows
from feedline.core.destination import Destination
from feedline.core.indexed import Planning
from feedline.core.keys import RandomKey
from feedline.datasets._formats.formatting import Format
from feedline.datasets._formats.source import TableSource
from feedline.datasets._stream.chunk import TableChunk
from feedline.datasets.features import is_media


class Reading:
    """The last step of a stream, which makes a chunk into rows or a `Batch` under the stream's format."""

    def __init__(self, format: Format) -> None:
        self.format = format

    @property
    def user_code(self) -> bool:
        """Whether the format calls a transform that we cannot run as built-in code."""
        transform = self.format.options.get("transform")
        if not isinstance(transform, Mapping):
            return transform is not None
        from feedline.imaging.images import fuses_whole

        return not all(map(fuses_whole, transform.values()))

    def is_heavy(self, chunk: TableChunk) -> bool:
        """Whether its rows are so costly to make that none should be made before it is needed."""
        return self.format.type in ("custom", "arrow", "pandas") or any(map(is_media, chunk.features.values()))

    def source(self, chunk: TableChunk) -> TableSource:
        return chunk.source(self.format)

    def batch(self, chunk: TableChunk, key: RandomKey, destination: Destination | None = None) -> Batch:
        if chunk.uneven and self.format.type != "custom":
            return Rows([row for run in chunk.runs() for row in self.batch(run, key).rows()])
        return chunk.source(self.format, Planning(None, destination)).read(range(len(chunk)), key)

    def rows(self, chunk: TableChunk, key: RandomKey) -> Sequence[object]:
        if self.format.gives_frames:
            return [self.source(chunk).batch(range(len(chunk)))]
        return self.batch(chunk, key).rows()
