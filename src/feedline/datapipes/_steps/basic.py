"""The pipes' smaller steps: sources, shard points, shuffles, and steps that change the number of items."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline.core.digest import digest
from feedline.core.keys import derive
from feedline.core.stream import Chunks, Context, Cursor, Position, Reader
from feedline.datapipes._items import CHUNK_BYTES, Items, batches, chunks_of, copied
from feedline.datapipes._steps.lazy import Chunked, by_chunks, lazily, seeded
from feedline.datapipes._steps.ops import draws_for
from feedline.datapipes._steps.stage import Stage
from feedline.datapipes._types import T
from feedline.execution.executor import size_of
from feedline.streams.identity import StepIdentity
from feedline.streams.plan import Local, Part, Plan, Shuffling, Step, Stride, Window
from feedline.streams.replay import replayed
from feedline.streams.steps import key_of

_SEQUENCE_CHUNK_ITEMS = 1024


def deep_copy(value: T, memo: dict[int, object] | None = None) -> T:
    """What cannot be copied, such as a generator or an open file, is used as it is."""
    try:
        return copy.deepcopy(value, memo)
    except TypeError:
        if memo:
            memo.clear()  # It may hold half a copy.
        return value


@dataclass(frozen=True, eq=False)
class FromSequence(Plan):
    """The items of a sequence, copied if `copies` is set. With `whole`, the sequence is a range, and is one chunk."""

    sequence: Any
    copies: bool = False
    whole: bool = False

    def describe(self) -> str:
        return f"{len(self.sequence)} items"

    def identity(self) -> StepIdentity:
        length = len(self.sequence)
        probes = digest([length, *(self.sequence[n] for n in range(0, length, length // 16 + 1))])
        return StepIdentity("sequence", probes=probes)

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        sequence = self.sequence
        if self.whole:
            yield Items(sequence), 0
            return
        if not len(sequence):
            yield Items([]), 0
            return
        if self.copies and type(sequence) is list:
            sequence = sequence.copy()  # What happens to the list from now on is for the next pass.
        step = max(min(CHUNK_BYTES // (size_of(sequence[0]) + 1), _SEQUENCE_CHUNK_ITEMS), 1)
        start = cursor or 0
        while start < len(sequence):  # A list that is not copied may grow.
            part = sequence[start : start + step]
            if self.copies:
                part = copied(part, functools.partial(deep_copy, memo={}))
            yield Items(list(part)), start
            start += len(part)

    def items(self, context: Context) -> Iterator[object]:
        return by_chunks(self, context) if self.copies and type(self.sequence) is not range else iter(self.sequence)


class PassThrough(Step):
    """A step that passes its items on as they are, and tells something by where it stands."""

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        return self.upstream.open(context, cursor)

    def items(self, context: Context) -> Iterator[object]:
        return lazily(self.upstream, context)


class ShardPoint(PassThrough):
    """Where a `sharding_filter` stands, which is where torch's workers divide the items."""

    divides = True

    def identity(self) -> StepIdentity:
        return StepIdentity("sharding_filter")

    def describe(self) -> str:
        return "sharding_filter"


def with_shard_point(upstream: Plan) -> Plan:
    """The point goes before a stage that ends here, so that workers share that stage and later ops can join it."""
    if isinstance(upstream, Stage) and not upstream.in_order:
        return upstream.over(ShardPoint(upstream.upstream))
    return ShardPoint(upstream)


def has_shard_point(plan: Plan) -> bool:
    """Whether it has a `sharding_filter`, or a user's pipe that divides its items when it is told to."""
    return any(getattr(step, "divides", False) for step in plan.walk())


class _OfPass(Shuffling):
    """Its `seed` only tells one shuffle of a pipe from another."""

    def rng(self, context: Context, *purpose: int | str) -> np.random.Generator:
        return np.random.default_rng(derive(context.shuffle_seed, self.seed or 0, *context.lap, *purpose))


class Shuffle(Window):
    @classmethod
    def of(cls, upstream: Plan, size: int, number: int) -> Shuffle:
        return cls(upstream, _OfPass(number, size, 1))

    def identity(self) -> StepIdentity:
        return StepIdentity("shuffle", size=self.shuffling.buffer_size)

    def describe(self) -> str:
        return f"shuffle in windows of {self.shuffling.buffer_size}"

    def split(self, part: Part) -> Plan:
        """Workers mix best if they all shuffle everything alike. They do that unless it would repeat work."""
        spares_work = has_shard_point(self) or any(step.work for step in self.walk())
        return super().split(part) if spares_work else Stride(self, part)

    def _windows(self, items: Iterator[object]) -> Iterator[Items]:
        return batches(items, self.shuffling.buffer_size, False, Items)

    def items(self, context: Context) -> Iterator[object]:
        listed = isinstance(self.upstream, FromSequence)
        return by_chunks(self if listed else self.over(Chunked(self.upstream, self._windows)), context)


@dataclass(frozen=True, eq=False)
class _Named(Plan):
    """A step that serves several pipes, each of which gives it a name to show and an identity to save."""

    name: str
    known_as: StepIdentity

    def identity(self) -> StepIdentity:
        return self.known_as

    def describe(self) -> str:
        return self.name


class _ExpandCursor(NamedTuple):
    position: Position | None = None  # That of the input item which is being expanded.
    number: int = 0  # How many input items came before that one.
    inner: Cursor = None  # The place among the items that it becomes.


@dataclass(frozen=True, eq=False)
class Expand(_Named, Step):
    """Each item, such as a file, becomes many, in this process. A resume reads the one that was open again."""

    expand: Callable[[Any], Iterable[object]] | None  # None if the items are iterables of user code's.

    @property
    def decides_rows(self) -> bool:
        return self.expand is None

    def split(self, part: Part) -> Plan:
        return self.over(self.upstream.split(part._replace(run=1))) if has_shard_point(self) else Stride(self, part)

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        position, index, inner = _ExpandCursor(*cursor or ())
        reader = Reader(self.upstream, context, position)
        key = key_of(self, context)
        while count := reader.available():
            position = reader.position
            sources = reader.take(1 if self.expand else count).items
            for chunk, mark in self._chunks(sources, context, (key, index), inner):
                yield chunk, list(_ExpandCursor(position, index, mark))
            index += len(sources)
            inner = None

    def _chunks(self, sources: list[Iterable[object]], context: Context, key: tuple[int, int], inner: Cursor) -> Chunks:
        """Only a user's iterators are seeded. A list needs no seed, since reading it runs no user code."""
        if self.expand is not None:
            chunks = chunks_of(iter(self.expand(sources[0])), room=64)
            return replayed(chunks, contextlib.nullcontext(), inner, self.name)
        items = itertools.chain.from_iterable(sources)
        if all(type(source) is list for source in sources):
            return iter([(Items(list(items)), None)])
        return replayed(chunks_of(items), draws_for(context, *key), inner, self.name)

    def items(self, context: Context) -> Iterator[object]:
        if context.seeds and self.expand is None:
            return by_chunks(self.over(Chunked(self.upstream)), context)
        sources: Iterator[Any] = lazily(self.upstream, context)
        return itertools.chain.from_iterable(sources if self.expand is None else map(self.expand, sources))


class _NumberedCursor(NamedTuple):
    inner: Cursor = None  # That of the input's chunk.
    before: int = 0  # How many input items came before that chunk.


@dataclass(frozen=True, eq=False)
class Numbered(_Named, Step):
    """`change(items, number of the first)` gives the new items, lazily."""

    change: Callable[[Iterable[object], int], Iterator[object]]

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        inner, before = _NumberedCursor(*cursor or ())
        for chunk, start in self.upstream.open(context, inner):
            yield Items(list(self.change(chunk, before)), chunk.fleeting), list(_NumberedCursor(start, before))
            before += len(chunk)

    def items(self, context: Context) -> Iterator[object]:
        return self.change(lazily(self.upstream, context), 0)


@dataclass(frozen=True, eq=False)
class Pinned(Step):
    """The same items in the same order, in every pass."""

    seed: int

    def identity(self) -> StepIdentity:
        return StepIdentity("pinned", seed=self.seed)

    def describe(self) -> str:
        return f"in one order, by seed {self.seed}"

    @property
    def _draws_matter(self) -> bool:
        return any(step.decides_rows for step in self.walk())

    def _fixed(self, context: Context) -> Context:
        key = self.seed if self._draws_matter else context.key
        return dataclasses.replace(context, shuffle_seed=self.seed, common=self.seed, key=key, epoch=0, lap=())

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        seeds = context.seeds or self._draws_matter
        return self.upstream.open(dataclasses.replace(self._fixed(context), seeds=seeds), cursor)

    def items(self, context: Context) -> Iterator[object]:
        return (seeded if self._draws_matter else lazily)(self.upstream, self._fixed(context))


class Fresh(NamedTuple):
    """A regrouping function yields this to say that a resume may start it anew, `back` items before its next one."""

    back: int = 0


class _Tracked:
    """A stream item by item. `cursor` and `taken` are the position after the last that it gave."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.cursor, self.taken = reader.position

    def __iter__(self) -> Iterator[object]:
        while count := self._reader.available():
            self.cursor, skip = self._reader.position
            for self.taken, item in enumerate(self._reader.take(count), skip + 1):  # noqa: B020
                yield item


class _RegroupCursor(NamedTuple):
    starts: Sequence[Position | None]  # The inputs' positions at the last `Fresh`.
    passed: int = 0  # How many results have come since then.


@dataclass(frozen=True, eq=False)
class Regroup(_Named):
    """A function with a buffer of its own, from iterators to an iterator. A resume goes back to its last `Fresh`."""

    streams: tuple[Plan, ...]
    function: Callable[..., Iterator[object]]
    keeps_state: bool = False
    within_files: bool = False  # Whether no group spans two of the items of an `Expand` before it.

    decides_rows = True

    @property
    def inputs(self) -> tuple[Plan, ...]:
        return self.streams

    def split(self, part: Part) -> Plan:
        step = self.streams[0]
        while isinstance(step, Local):
            step = step.upstream
        if self.within_files and isinstance(step, Expand) and has_shard_point(step):
            return dataclasses.replace(self, streams=(self.streams[0].split(part),))
        return Stride(self, part)

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        first, passed = _RegroupCursor(*cursor or [[None] * len(self.streams)])
        sources = [_Tracked(Reader(stream, context, start)) for stream, start in zip(self.streams, first, strict=True)]
        marks: list[Cursor] = []  # Of the results in the chunk that is being filled.

        def results() -> Iterator[object]:
            starts, count, skip = first, 0, passed
            for result in self.function(*map(iter, sources)):
                if type(result) is Fresh:
                    starts = [[source.cursor, source.taken - result.back] for source in sources]
                    count = skip = 0
                    continue
                count += 1
                if count > skip:
                    marks.append(list(_RegroupCursor(starts, count - 1)))
                    yield result

        for chunk in chunks_of(results()):
            yield chunk, marks[0]
            marks.clear()

    def items(self, context: Context) -> Iterator[object]:
        results = self.function(*(lazily(stream, context) for stream in self.streams))
        return (result for result in results if type(result) is not Fresh)
