"""The start of a stream: shards, read in order, shuffled, or split among ranks."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic

import numpy as np

from feedline.core.batch import Indices
from feedline.core.keys import derive
from feedline.core.read_ahead import map_ahead
from feedline.core.stream import C, Chunks, Context, Cursor, Position, Reader
from feedline.streams import lanes
from feedline.streams.identity import StepIdentity
from feedline.streams.plan import Lot, Part, Plan, Shuffling, Stride, Window
from feedline.streams.shards import BYTES, ROWS, SHARD, BlockShards, CountedShards, SequentialShards, Shards, Span

if TYPE_CHECKING:
    from feedline.core.user_code.effects import Effects

_PICK_BYTES = 4 << 20  # A window is gathered in chunks that stay in the processor's cache.


@dataclass(frozen=True)
class _Shard(Generic[C]):
    shards: SequentialShards[C]
    number: int

    def open(self, context: Context, cursor: Cursor) -> Chunks[C]:
        return self.shards.read(self.number, context, cursor)


@dataclass(frozen=True, eq=False)
class _InOrder(Plan[C]):
    """These shards in this order, with `width` of them open at a time, `step` rows from each in turn."""

    shards: Shards[C]
    numbers: Sequence[int]
    width: int = 1
    step: int = 1

    def open(self, context: Context, cursor: Cursor) -> Chunks[C]:
        if isinstance(self.shards, CountedShards):
            return self._blocks(self.shards, context, *cursor or (0, 0))
        assert isinstance(self.shards, SequentialShards)
        return self._groups(self.shards, context, *cursor or (0, None))

    def _blocks(self, shards: CountedShards[C], context: Context, first: int, first_block: int) -> Chunks[C]:
        def jobs() -> Iterator[tuple[Span, Cursor]]:
            all_sizes = map_ahead(shards.sizes, self.numbers[first:], shards.threads)
            for place, sizes in enumerate(all_sizes, first):
                for block in range(first_block if place == first else 0, len(sizes), shards.together):
                    rows, nbytes = sizes[block].tolist()
                    if rows:
                        span = Span(self.numbers[place], block, shards.together, nbytes * shards.together)
                        yield span, [place, block]

        return shards.read_ahead(context, jobs())

    def _groups(
        self, shards: SequentialShards[C], context: Context, first: int, saved: Sequence[Position | None] | None
    ) -> Chunks[C]:
        def opened() -> Iterator[list[Reader[C]]]:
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
class Source(Plan[C]):
    """The first step of a stream. It carries out the shuffles and splits that later steps have handed on to it."""

    shards: Shards[C]
    chosen: range  # The numbers of the shards in use.
    shuffling: Shuffling | None = None
    parts: tuple[Part, ...] = ()
    sides: set[str] = dataclasses.field(default_factory=set)  # Shared by all its copies. See `streams.sides`.

    @classmethod
    def of(cls, shards: Shards[C]) -> Source[C]:
        """All these shards, in order."""
        return cls(shards, range(len(shards)))

    @property
    def num_shards(self) -> int:
        return len(self.chosen) if self._in_lanes else len(self._deal(list(self.chosen), self.parts)[0])

    @property
    def seeded(self) -> bool:
        return self.shuffling is None or self.shuffling.seed is not None

    @property
    def _in_lanes(self) -> bool:
        """Whether it is shuffled as `streams.lanes` describes, which needs the sizes of the blocks."""
        if self.shuffling is None or not isinstance(self.shards, CountedShards):
            return False
        return self.shuffling.rows or not self.shuffling.thorough

    @property
    def lot(self) -> Lot | None:
        return self.shuffling and self.shuffling.lot

    @property
    def effects(self) -> Effects | None:
        return self.shards.effects

    @property
    def strides(self) -> list[Part]:
        """The parts that are taken row by row."""
        return [] if self._in_lanes else self._deal(list(self.chosen), self.parts)[1]

    @property
    def goes_by_place(self) -> bool:
        return bool(self.strides) or (self._in_lanes and len(self.parts) > 1)

    @property
    def elastic(self) -> bool:
        return self._in_lanes and len(self.parts) <= 1 and all(part.of_ranks for part in self.parts)

    @property
    def strided(self) -> bool:
        by_row = not self._in_lanes and len(self.parts) == 1 and bool(len(self.chosen) % self.parts[0].total)
        return by_row and self.parts[0].of_ranks

    def describe(self) -> str:
        how = "" if self.shuffling is None else f", shuffled {'in lanes' if self._in_lanes else 'by shard'}"
        return self.shards.describe() + how

    def identity(self) -> StepIdentity:
        shards, chosen, by = self.shards.identity(), self.chosen, self.shuffling
        shuffling = by and [by.seed, by.buffer_size, by.inputs, by.rows]
        return StepIdentity(
            "source", shards=shards, start=chosen.start, stop=chosen.stop, step=chosen.step, shuffling=shuffling
        )

    def shuffled(self, shuffling: Shuffling) -> Plan[C]:
        if not isinstance(self.shards, CountedShards):
            return Window(self.reordered(shuffling), shuffling)
        return self.reordered(shuffling)

    def reordered(self, shuffling: Shuffling) -> Plan[C]:
        if (earlier := self.shuffling) is not None:
            seed = None if None in (earlier.seed, shuffling.seed) else derive(earlier.seed or 0, shuffling.seed or 0)
            if seed is None and shuffling.thorough:  # The lot is then the seed, and the given ones must count too.
                given = (each.seed for each in (earlier, shuffling) if each.seed is not None)
                shuffling = shuffling._replace(branch=(*earlier.branch, *shuffling.branch, *given))
            size = max(earlier.buffer_size, shuffling.buffer_size)
            rows, lot = earlier.rows or shuffling.rows, shuffling.lot or earlier.lot
            shuffling = shuffling._replace(seed=seed, buffer_size=size, rows=rows, lot=lot)
        return dataclasses.replace(self, shuffling=shuffling)

    def resharded(self) -> Plan[C]:
        if not isinstance(self.shards, CountedShards) or not len(blocks := self._blocks()):
            return self
        return dataclasses.replace(self, shards=BlockShards(self.shards, blocks), chosen=range(len(blocks)))

    def splits_whole(self, part: Part) -> bool:
        return not self._in_lanes and len(self._deal(list(self.chosen), (*self.parts, part))[1]) == len(self.strides)

    def split(self, part: Part) -> Plan[C]:
        return dataclasses.replace(self, parts=(*self.parts, part))

    def sharded(self, total: int, number: int, contiguous: bool) -> Plan[C]:
        if self.parts:  # Ranks must go on agreeing on the shards.
            return self.split(Part(number, total, of_ranks=False))
        edges = lanes.equal_edges(len(self.chosen), total)
        return dataclasses.replace(
            self, chosen=self.chosen[edges[number] : edges[number + 1]] if contiguous else self.chosen[number::total]
        )

    def _order(self, context: Context) -> list[int]:
        """This part's shards. The epoch decides which they are, and a reshuffle only changes their order."""
        if self.shuffling is None:
            return self._deal(list(self.chosen), self.parts)[0]
        numbers = self.shuffling.epoch_rng(context, "shards").permutation(list(self.chosen)).tolist()
        numbers = self._deal(numbers, self.parts)[0]
        return self.shuffling.rng(context, "shards").permutation(numbers).tolist() if context.reshuffles else numbers

    @staticmethod
    def _deal(numbers: list[int], parts: Sequence[Part]) -> tuple[list[int], list[Part]]:
        """The shards that are left after these splits, and the splits that must be done row by row instead.

        Ranks get whole shards only if all get equally many. Workers get them whenever there is one for each.
        """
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
        return catalog if len(self.chosen) == len(self.shards) else catalog[np.isin(catalog[:, SHARD], self.chosen)]

    def counts(self, context: Context) -> Indices | None:
        if not isinstance(self.shards, CountedShards) or len(self.parts) > 1 or not all(p.of_ranks for p in self.parts):
            return None
        blocks, world = self._blocks(), self.parts[0].total if self.parts else 1
        if self._in_lanes or len(self.chosen) % world:
            return np.diff(lanes.equal_edges(len(lanes.unread(int(blocks[:, ROWS].sum()), context.cuts)), world))
        by_shard = np.bincount(blocks[:, SHARD], blocks[:, ROWS], len(self.shards)).astype(np.int64)
        dealt = dataclasses.replace(self, parts=())._order(dataclasses.replace(context, reshuffles=0))
        return by_shard[dealt].reshape(-1, world).sum(0)

    def open(self, context: Context, cursor: Cursor) -> Chunks[C]:
        if self._in_lanes:
            return self._lane(context, cursor or 0)
        numbers = self._order(context)
        plan: Plan[C] = _InOrder(self.shards, numbers)
        if self.shuffling is not None and self.shuffling.rows:
            width = max(min(self.shuffling.inputs, len(numbers)), 1)
            plan = _InOrder(self.shards, numbers, width, max(self.shuffling.buffer_size // width, 1))
        return functools.reduce(Stride, self.strides, plan).open(context, cursor)

    def _windows(
        self, context: Context, edges: Indices, nbytes: Indices, start: int, stop: int
    ) -> Iterator[lanes.BlockWindow]:
        """The windows of the lane from `start` to `stop`. A later pass permutes its blocks, and leaves it the same
        rows.
        """
        assert self.shuffling is not None
        slices, size = lanes.slices_of(edges, start, stop), lanes.WindowSize(1)
        if context.reshuffles:
            slices = [slices[n] for n in self.shuffling.rng(context, "lane", start).permutation(len(slices))]
        if self.shuffling.rows:
            rule = lanes.WindowSize.thorough if self.shuffling.thorough else lanes.WindowSize.first
            size = rule(self.shuffling.buffer_size, self.shuffling.inputs, len(slices))
        return lanes.windows(slices, nbytes, start, size)

    def plan_lane(self, context: Context, row: int) -> tuple[Indices, list[tuple[lanes.BlockWindow, int, int]]]:
        """The permuted blocks, and each window that this part reads from `row` on, with the start and the stop of its
        rows there.
        """
        assert self.shuffling is not None
        blocks = self._blocks()
        blocks = blocks[self.shuffling.epoch_rng(context, "blocks").permutation(len(blocks))]
        edges = np.concatenate([[0], blocks[:, ROWS].cumsum()])
        mine = lanes.unread(int(edges[-1]), context.cuts)
        for part in self.parts:
            mine = mine.share(part.number, part.total)
        world = self.parts[0].total if self.parts else 1
        if context.cuts:  # The lanes stay those of the ranks that began the epoch.
            world = context.cuts[0][0]
        lane_edges = lanes.equal_edges(int(edges[-1]), world).tolist()
        wanted = []
        for start, stop in mine.between(row, len(mine)):
            for low, high in itertools.pairwise(lane_edges):
                if max(low, start) < min(high, stop):
                    found = self._windows(context, edges, blocks[:, BYTES], low, high)
                    spans = ((window, max(start, window.start), min(stop, window.stop)) for window in found)
                    wanted += [span for span in spans if span[1] < span[2]]
        return blocks, wanted

    def _lane(self, context: Context, row: int) -> Chunks[C]:
        """Read this part's share of the lanes. A cursor is the number of a row in that share."""
        assert self.shuffling is not None and isinstance(self.shards, CountedShards)
        blocks, wanted = self.plan_lane(context, row)
        wholes = self.shards.read_windows(context, blocks, [window for window, *_ in wanted])
        for (window, start, stop), whole in zip(wanted, wholes, strict=True):
            mine = slice(start - window.start, stop - window.start)
            if not self.shuffling.rows:
                yield whole.cut(mine.start, mine.stop), row
            else:
                order = self.shuffling.rng(context, "window", window.start).permutation(len(whole))[mine]
                _, _, rows, nbytes = blocks[window.slices[0][0]].tolist()
                step = max(_PICK_BYTES * rows // max(nbytes, 1), 1)
                yield from ((whole.pick(order[at : at + step]), row + at) for at in range(0, len(order), step))
            row += stop - start
