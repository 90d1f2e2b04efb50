"""What a stream is read from."""

from __future__ import annotations

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple

import numpy as np

from feedline.core.batch import Indices
from feedline.core.read_ahead import map_ahead
from feedline.core.stream import C, Chunks, Context, Cursor, Note
from feedline.streams import lanes
from feedline.streams.identity import StepIdentity

if TYPE_CHECKING:
    from feedline.core.user_code.effects import Effects

SHARD, BLOCK, ROWS, BYTES = range(4)  # The columns of a catalog.
_QUEUED = 8  # Blocks beyond those being read, or a window if that is more, so that no thread runs dry.
_AHEAD_BYTES, _AHEAD_SPANS = 256 << 20, 256


class Span(NamedTuple):
    """Consecutive blocks of one shard. `nbytes` is roughly their size."""

    shard: int
    first: int
    blocks: int
    nbytes: int

    @classmethod
    def of(cls, entry: Indices) -> Span:
        """The block in this row of a catalog."""
        shard, block, _, nbytes = entry.tolist()
        return cls(shard, block, 1, nbytes)


class Shards(ABC, Generic[C]):
    """The parts that a stream's data comes in, such as files. Each can be read without the others."""

    threads = 2  # Reads to have under way. More for a distant store.
    effects: Effects | None = None  # Set if they are user code, which may give two readers of a shard other rows.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def describe(self) -> str:
        """A few words for `explain` and for messages."""

    @abstractmethod
    def identity(self) -> StepIdentity:
        """What a saved state must agree on. It changes when the data does."""

    def blank(self) -> C | None:
        """A chunk with the columns and no rows, if those are known."""
        return None


class SequentialShards(Shards[C]):
    """Shards that can only be read from their start onwards, such as compressed files and generators."""

    @abstractmethod
    def read(self, shard: int, context: Context, cursor: Cursor) -> Chunks[C]:
        """The chunks of one shard, from this cursor on. It may start reading at once, in the background."""


class CountedShards(Shards[C]):
    """Shards that are made of blocks, which can be read in any order and whose sizes are known."""

    together = 1  # The most blocks in a span. That many are read as one when the order is not shuffled.

    @abstractmethod
    def sizes(self, shard: int) -> Indices:
        """The rows and the bytes of each block."""

    @abstractmethod
    def read(self, span: Span) -> C:
        """The rows of these blocks. It is called on several threads at once."""

    @abstractmethod
    def blank(self) -> C: ...

    @functools.cached_property
    def catalog(self) -> Indices:
        """An array with a row for every block that is not empty: its shard, its number, its rows and its bytes."""
        batches = np.array_split(np.arange(len(self)), min(len(self), 256))
        found = map_ahead(lambda batch: list(map(self.sizes, batch.tolist())), batches, 2 * self.threads)
        sizes = list(itertools.chain.from_iterable(found))
        counts = np.array(list(map(len, sizes)))
        numbers = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        catalog = np.column_stack([np.repeat(np.arange(len(self)), counts), numbers, np.concatenate(sizes)])
        return catalog[catalog[:, ROWS] > 0]

    @functools.cached_property
    def reading(self) -> Callable[[Span], C]:
        """The method `read` as one lasting object, since workers recognise their work by identity."""
        return self.read

    def read_ahead(
        self, context: Context, jobs: Iterable[tuple[Span, Note]], queued: int = 0
    ) -> Iterator[tuple[C, Note]]:
        """Read each span ahead of its use, and give its chunk together with its note."""
        if context.reads_away:
            return (result for group in _weighed(jobs) for result in context.run(self.reading, iter(group)))
        return map_ahead(lambda job: (self.read(job[0]), job[1]), jobs, self.threads, _weight, queued)

    def read_windows(self, context: Context, blocks: Indices, windows: Sequence[lanes.BlockWindow]) -> Iterator[C]:
        """The rows of each window as one chunk. `blocks` are the rows of the catalog that the windows number."""
        jobs = ((Span.of(blocks[number]), rows) for window in windows for number, *rows in window.slices)
        reads = self.read_ahead(context, jobs, max(len(windows[0].slices) if windows else 0, _QUEUED))
        for window in windows:
            parts = [chunk.cut(*rows) for chunk, rows in itertools.islice(reads, len(window.slices))]
            yield parts[0].join(parts)


def _weight(job: tuple[Span, object]) -> float:
    return job[0].nbytes / _AHEAD_BYTES


def _weighed(jobs: Iterable[tuple[Span, Note]]) -> Iterator[list[tuple[Span, Note]]]:
    """Group the jobs, with as many in each group as may be read ahead."""
    group, weight = [], 0
    for span, note in jobs:
        group.append((span, note))
        weight += span.nbytes
        if weight >= _AHEAD_BYTES or len(group) >= _AHEAD_SPANS:
            yield group
            group, weight = [], 0
    yield group


class BlockShards(CountedShards[C]):
    """Each of some blocks as a shard of its own."""

    def __init__(self, whole: CountedShards[C], blocks: Indices) -> None:
        self._whole, self._blocks, self.threads = whole, blocks, whole.threads

    def __len__(self) -> int:
        return len(self._blocks)

    def describe(self) -> str:
        return f"{self._whole.describe()}, as {len(self)} shards"

    def identity(self) -> StepIdentity:
        return StepIdentity("blocks", shards=self._whole.identity(), blocks=self._blocks)

    def blank(self) -> C:
        return self._whole.blank()

    def sizes(self, shard: int) -> Indices:
        return self._blocks[shard : shard + 1, ROWS:]

    def read(self, span: Span) -> C:
        return self._whole.read(Span.of(self._blocks[span.shard]))
