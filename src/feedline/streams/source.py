"""The start of a stream: shards, read in order, shuffled, or split among ranks."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.core.batch import Indices
from feedline.core.keys import derive
from feedline.core.stream import Chunks, Context, Cursor, Reader
from feedline.execution.read_ahead import map_ahead
from feedline.streams import lanes
from feedline.streams.plan import Part, Plan, Shuffling, Stride, Window

_AHEAD_BYTES, _AHEAD_BLOCKS = 256 << 20, 256
_PICK_BYTES = 4 << 20  # A window is gathered in pieces that stay in the processor's cache.


class Shards(ABC):
    threads = 2  # Reads to have under way. More for a distant store.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def identity(self) -> Any: ...

    def blank(self) -> Any:
        """A chunk with the columns and no rows, if those are known."""
        return None


class SequentialShards(Shards):
    """Each can only be read from one end."""

    @abstractmethod
    def read(self, shard: int, context: Context, cursor: Cursor) -> Chunks:
        """It may start reading at once, in the background."""


class CountedShards(Shards):
    """Each is made of blocks that can be read alone, and whose sizes are known."""

    together = 1  # The blocks that are read as one when the order is not shuffled.

    @abstractmethod
    def sizes(self, shard: int) -> Indices:
        """The rows and the bytes of each block."""

    @abstractmethod
    def read(self, shard: int, block: int) -> Any: ...

    def read_together(self, shard: int, first: int) -> Any:
        return self.read(shard, first)

    def read_windows(self, context: Context, blocks: Indices, windows: Sequence[lanes.Window]) -> Iterator[Any]:
        """The rows of each window as one chunk. `blocks` are the rows of the catalog that the windows number."""
        needed = (blocks[n].tolist() for window in windows for n, *_ in window.pieces)
        reads = self.read_blocks(context, needed, len(windows[0].pieces) if windows else 0)  # A window ahead.
        for window in windows:
            parts = [next(reads)[0].cut(low, high) for _, low, high in window.pieces]
            yield parts[0].join(parts)

    @functools.cached_property
    def catalog(self) -> Indices:
        """The shard, number, rows and bytes of every block that has rows."""
        batches = np.array_split(np.arange(len(self)), min(len(self), 256))
        sizes = [
            size
            for batch in map_ahead(lambda b: list(map(self.sizes, b.tolist())), batches, 2 * self.threads)
            for size in batch
        ]
        counts = np.array(list(map(len, sizes)))
        numbers = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        catalog = np.column_stack([np.repeat(np.arange(len(self)), counts), numbers, np.concatenate(sizes)])
        return catalog[catalog[:, 2] > 0]

    @functools.cached_property
    def read_row(self) -> Callable[[Sequence[int]], Any]:
        """Reads the block of a row like those of the catalog. It is one object, by which workers know it."""
        return functools.partial(_read_row, self)

    def read_blocks(
        self, context: Context, blocks: Iterator[Sequence[int]], queued: int = 0
    ) -> Iterator[tuple[Any, Sequence[int]]]:
        """Each block and its row."""
        if context.reads_away:
            groups = _weighed(blocks)
            return (pair for group in groups for pair in context.run(self.read_row, zip(group, group, strict=True)))
        return map_ahead(
            lambda row: (self.read_row(row), row), blocks, self.threads, lambda row: row[3] / _AHEAD_BYTES, queued
        )


def _read_row(shards: CountedShards, row: Sequence[int]) -> Any:
    """A row that is read in order has the place of its shard as a fifth field."""
    return (shards.read_together if len(row) > 4 else shards.read)(row[0], row[1])


def _weighed(blocks: Iterator[Sequence[int]]) -> Iterator[list[Sequence[int]]]:
    """As many at a time as may be read ahead."""
    group, weight = [], 0
    for row in blocks:
        group.append(row)
        if (weight := weight + row[3]) >= _AHEAD_BYTES or len(group) >= _AHEAD_BLOCKS:
            yield group
            group, weight = [], 0
    yield group


class _Blocks(CountedShards):
    """Each of some blocks as a shard of its own."""

    def __init__(self, whole: CountedShards, blocks: Indices) -> None:
        self._whole, self._blocks, self.threads = whole, blocks, whole.threads

    def __len__(self) -> int:
        return len(self._blocks)

    def describe(self) -> str:
        return f"{self._whole.describe()}, as {len(self)} shards"

    def identity(self) -> Any:
        return [self._whole.identity(), self._blocks]

    def sizes(self, shard: int) -> Indices:
        return self._blocks[shard : shard + 1, 2:]

    def read(self, shard: int, block: int) -> Any:
        return self._whole.read(*self._blocks[shard, :2].tolist())


@dataclass(frozen=True)
class _Shard:
    shards: SequentialShards
    number: int

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        return self.shards.read(self.number, context, cursor)


@dataclass(frozen=True, eq=False)
class _InOrder(Plan):
    """These shards in this order, with `width` of them open at a time, `step` rows from each in turn."""

    shards: Shards
    numbers: Sequence[int]
    width: int = 1
    step: int = 1

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        if isinstance(self.shards, CountedShards):
            return self._blocks(self.shards, context, *cursor or (0, 0))
        assert isinstance(self.shards, SequentialShards)
        return self._groups(self.shards, context, *cursor or (0, None))

    def _blocks(self, shards: CountedShards, context: Context, first: int, first_block: int) -> Chunks:
        sizes = enumerate(map_ahead(shards.sizes, self.numbers[first:], shards.threads), first)
        blocks = (
            (self.numbers[place], block, *(shard[block] * shards.together).tolist(), place)
            for place, shard in sizes
            for block in range(first_block if place == first else 0, len(shard), shards.together)
            if shard[block, 0]
        )
        return ((chunk, [row[4], row[1]]) for chunk, row in shards.read_blocks(context, blocks))

    def _groups(self, shards: SequentialShards, context: Context, first: int, saved: Any) -> Chunks:
        def opened() -> Iterator[list[Reader]]:
            for start in range(first, len(self.numbers), self.width):
                group = self.numbers[start : start + self.width]
                positions = saved if start == first and saved else [None] * len(group)
                yield [Reader(_Shard(shards, n), context, p) for n, p in zip(group, positions, strict=True)]

        groups = opened()
        ready = deque(itertools.islice(groups, max(shards.threads // (2 * self.width), 1)))
        for start in range(first, len(self.numbers), self.width):
            ready.extend(itertools.islice(groups, 1))
            readers = ready.popleft()
            while counts := [count for reader in readers if (count := reader.available())]:
                positions = [reader.position for reader in readers]
                step = counts[0] if len(readers) == 1 else self.step
                parts = [part for reader in readers if (part := reader.read(step)) is not None]
                yield parts[0].join(parts), [start, positions]


@dataclass(frozen=True, eq=False)
class Source(Plan):
    shards: Shards
    chosen: range  # The numbers of the shards in use.
    shuffling: Shuffling | None = None
    parts: tuple[Part, ...] = ()

    @classmethod
    def of(cls, shards: Shards) -> Source:
        return cls(shards, range(len(shards)))

    @property
    def num_shards(self) -> int:
        return len(self.chosen) if self._in_lanes else len(self._deal(list(self.chosen), self.parts)[0])

    @property
    def seeded(self) -> bool:
        return self.shuffling is None or self.shuffling.seed is not None

    @property
    def _in_lanes(self) -> bool:
        return self.shuffling is not None and isinstance(self.shards, CountedShards)

    @property
    def elastic(self) -> bool:
        return self._in_lanes and all(part.of_ranks for part in self.parts)

    @property
    def strided(self) -> bool:
        by_row = not self._in_lanes and len(self.parts) == 1 and bool(len(self.chosen) % self.parts[0].total)
        return by_row and self.parts[0].of_ranks

    def describe(self) -> str:
        how = "" if self.shuffling is None else f", shuffled {'in lanes' if self._in_lanes else 'by shard'}"
        return self.shards.describe() + how

    def identity(self) -> Any:
        return [self.shards.identity(), repr(self.chosen), self.shuffling]

    def shuffled(self, shuffling: Shuffling) -> Plan:
        if not isinstance(self.shards, CountedShards):
            return Window(self.reordered(shuffling), shuffling)
        return self.reordered(shuffling)

    def reordered(self, shuffling: Shuffling) -> Plan:
        if (earlier := self.shuffling) is not None:
            seed = None if None in (earlier.seed, shuffling.seed) else derive(earlier.seed or 0, shuffling.seed or 0)
            size = max(earlier.buffer_size, shuffling.buffer_size)
            shuffling = Shuffling(seed, size, shuffling.inputs, earlier.rows or shuffling.rows)
        return dataclasses.replace(self, shuffling=shuffling)

    def resharded(self) -> Plan:
        if not isinstance(self.shards, CountedShards) or not len(blocks := self._blocks()):
            return self
        return dataclasses.replace(self, shards=_Blocks(self.shards, blocks), chosen=range(len(blocks)))

    def split(self, part: Part) -> Plan:
        return dataclasses.replace(self, parts=(*self.parts, part))

    def sharded(self, total: int, number: int, contiguous: bool) -> Plan:
        if self.parts:  # Ranks must go on agreeing on the shards.
            return self.split(Part(number, total, of_ranks=False))
        edges = lanes.equal_edges(len(self.chosen), total)
        return dataclasses.replace(
            self, chosen=self.chosen[edges[number] : edges[number + 1]] if contiguous else self.chosen[number::total]
        )

    def _order(self, context: Context) -> list[int]:
        numbers = list(self.chosen)
        return (
            numbers if self.shuffling is None else self.shuffling.rng(context, "shards").permutation(numbers).tolist()
        )

    @staticmethod
    def _deal(numbers: list[int], parts: Sequence[Part]) -> tuple[list[int], list[Part]]:
        """Whole shards where they go round evenly, or for workers at all. The other parts are taken row by row."""
        strides = []
        for part in parts:
            if len(numbers) % part.total == 0 if part.of_ranks else len(numbers) >= part.total:
                numbers = numbers[part.number :: part.total]
            else:
                strides.append(part)
        return numbers, strides

    def _blocks(self) -> Indices:
        assert isinstance(self.shards, CountedShards)
        catalog = self.shards.catalog
        return catalog if len(self.chosen) == len(self.shards) else catalog[np.isin(catalog[:, 0], self.chosen)]

    def counts(self, context: Context) -> Indices | None:
        if not isinstance(self.shards, CountedShards) or len(self.parts) > 1 or not all(p.of_ranks for p in self.parts):
            return None
        blocks, world = self._blocks(), self.parts[0].total if self.parts else 1
        if self._in_lanes or len(self.chosen) % world:
            return np.diff(lanes.equal_edges(len(lanes.unread(int(blocks[:, 2].sum()), context.cuts)), world))
        by_shard = np.bincount(blocks[:, 0], blocks[:, 2], len(self.shards)).astype(np.int64)
        return by_shard[self.chosen].reshape(-1, world).sum(0)

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        if context.peeking:
            return self._peek(context, cursor)
        if self._in_lanes:
            return self._lane(context, cursor or 0)
        numbers, strides = self._deal(self._order(context), self.parts)
        plan: Plan = _InOrder(self.shards, numbers)
        if self.shuffling is not None and self.shuffling.rows:
            width = max(min(self.shuffling.inputs, len(numbers)), 1)
            plan = _InOrder(self.shards, numbers, width, max(self.shuffling.buffer_size // width, 1))
        return functools.reduce(Stride, strides, plan).open(context, cursor)

    def _peek(self, context: Context, cursor: Cursor) -> Chunks:
        yield from _InOrder(self.shards, self.chosen).open(context, cursor)
        if (blank := self.shards.blank()) is not None:
            yield blank, None

    def plan_lane(self, context: Context, row: int) -> tuple[Indices, list[tuple[lanes.Window, int, int]]]:
        """The permuted blocks, and from `row` on the windows that this part reads, with the places that it takes."""
        assert self.shuffling is not None
        blocks = self._blocks()
        blocks = blocks[self.shuffling.rng(context, "blocks").permutation(len(blocks))]
        edges = np.concatenate([[0], blocks[:, 2].cumsum()])
        mine = lanes.unread(int(edges[-1]), context.cuts)
        for part in self.parts:
            mine = mine.share(part.number, part.total)
        world = context.cuts[0][0] if context.cuts else self.parts[0].total if self.parts else 1
        lane_edges = lanes.equal_edges(int(edges[-1]), world).tolist()
        size = (self.shuffling.buffer_size, self.shuffling.inputs) if self.shuffling.rows else (1, 1)
        wanted = []
        for start, stop in mine.between(row, len(mine)):
            for low, high in itertools.pairwise(lane_edges):
                if max(low, start) < min(high, stop):
                    found = lanes.windows(edges, blocks[:, 3], low, high, *size)
                    spans = ((window, max(start, window.start), min(stop, window.stop)) for window in found)
                    wanted += [span for span in spans if span[1] < span[2]]
        return blocks, wanted

    def _lane(self, context: Context, row: int) -> Chunks:
        """The cursor is the number of a row in this part."""
        assert self.shuffling is not None and isinstance(self.shards, CountedShards)
        blocks, wanted = self.plan_lane(context, row)
        wholes = self.shards.read_windows(context, blocks, [window for window, *_ in wanted])
        for (window, start, stop), whole in zip(wanted, wholes, strict=True):
            mine = slice(start - window.start, stop - window.start)
            if not self.shuffling.rows:
                yield whole.cut(mine.start, mine.stop), row
            else:
                order = self.shuffling.rng(context, "window", window.start).permutation(len(whole))[mine]
                _, _, rows, nbytes = blocks[window.pieces[0][0]].tolist()
                step = max(_PICK_BYTES * rows // max(nbytes, 1), 1)
                yield from ((whole.pick(order[at : at + step]), row + at) for at in range(0, len(order), step))
            row += stop - start
