"""The steps that only pipes have. Shuffling, batching, mixing and the like are those of `feedline.streams`."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline.core.digest import digest
from feedline.core.keys import derive
from feedline.core.stream import Chunks, Context, Cursor, Reader
from feedline.datapipes._items import CHUNK_BYTES, Items, chunks_of, copied
from feedline.datapipes._stage import Stage, draws_for
from feedline.execution.executor import size_of
from feedline.streams.plan import Local, Part, Plan, Shuffling, Step, Stride, Window
from feedline.streams.replay import replayed
from feedline.streams.steps import key_of

_LISTED_ITEMS = 1024


def deep_copy(value: Any, memo: dict[int, Any] | None = None) -> Any:
    """What cannot be copied, such as a generator or an open file, is used as it is."""
    try:
        return copy.deepcopy(value, memo)
    except TypeError:
        if memo:
            memo.clear()  # It may hold half a copy.
        return value


@dataclass(frozen=True, eq=False)
class Listed(Plan):
    """A sequence. With `whole`, a range that comes as one chunk."""

    sequence: Any
    copies: bool = False
    whole: bool = False

    def describe(self) -> str:
        return f"{len(self.sequence)} items"

    def identity(self) -> Any:
        length = len(self.sequence)
        return digest([length, *(self.sequence[n] for n in range(0, length, length // 16 + 1))])

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        sequence = self.sequence
        if self.whole:
            yield Items(sequence), 0
            return
        if not len(sequence):
            yield Items([]), 0
            return
        step = max(min(CHUNK_BYTES // (size_of(sequence[0]) + 1), _LISTED_ITEMS), 1)
        for start in range(cursor or 0, len(sequence), step):
            part = sequence[start : start + step]
            if self.copies:
                part = copied(part, functools.partial(deep_copy, memo={}))
            yield Items(list(part)), start


@dataclass(frozen=True, eq=False)
class Mark(Step):
    """Where a `sharding_filter` stands, which is where torch's workers divide the items."""

    def describe(self) -> str:
        return "sharding_filter"

    def split(self, part: Part) -> Plan:
        return Stride(self, part)

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        return self.upstream.open(context, cursor)


def marked(upstream: Plan) -> Plan:
    """The mark goes before a stage that ends here, so that the stage is shared out too, and can go on."""
    return upstream.over(Mark(upstream.upstream)) if isinstance(upstream, Stage) else Mark(upstream)


def has_mark(plan: Plan) -> bool:
    return any(isinstance(step, Mark) for step in plan.walk())


class _OfPass(Shuffling):
    """Its `seed` only tells one shuffle of a pipe from another."""

    def rng(self, context: Context, *purpose: int | str) -> np.random.Generator:
        return np.random.default_rng(derive(context.entropy, self.seed or 0, *context.lap, *purpose))


class Shuffle(Window):
    @classmethod
    def of(cls, upstream: Plan, size: int, number: int) -> Shuffle:
        return cls(upstream, _OfPass(number, size, 1))

    def describe(self) -> str:
        return f"shuffle in windows of {self.shuffling.buffer_size}"

    def split(self, part: Part) -> Plan:
        """Workers mix best if they all shuffle everything alike. They do that unless it would repeat work."""
        spares_work = any(step.work or isinstance(step, Mark) for step in self.upstream.walk())
        return super().split(part) if spares_work else Stride(self, part)


@dataclass(frozen=True, eq=False)
class Expand(Step):
    """Each item, such as a file, becomes many, in this process. A resume reads the one that was open again."""

    name: str
    expand: Callable[[Any], Iterable[Any]] | None  # None if the items are iterables of user code's.

    @property
    def decides_rows(self) -> bool:
        return self.expand is None

    def describe(self) -> str:
        return self.name

    def split(self, part: Part) -> Plan:
        return self.over(self.upstream.split(part._replace(run=1))) if has_mark(self) else Stride(self, part)

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        position, index, inner = cursor or (None, 0, None)
        reader = Reader(self.upstream, context, position)
        key = key_of(self, context)
        while count := reader.available():
            position = reader.position
            sources = reader.read(1 if self.expand else count).items
            for chunk, mark in self._chunks(sources, context, (key, index), inner):
                yield chunk, [position, index, mark]
            index += len(sources)
            inner = None

    def _chunks(self, sources: list[Any], context: Context, key: tuple[int, int], inner: Cursor) -> Chunks:
        """Only user code is seeded, and lists have none left to run."""
        if self.expand is not None:
            chunks = chunks_of(iter(self.expand(sources[0])), room=64)
            return replayed(chunks, contextlib.nullcontext(), inner, self.name)
        items = itertools.chain.from_iterable(sources)
        if all(type(source) is list for source in sources):
            return iter([(Items(list(items)), None)])
        return replayed(chunks_of(items), draws_for(context, *key), inner, self.name)


@dataclass(frozen=True, eq=False)
class Numbered(Step):
    """`change(items, number of the first)` makes each chunk anew."""

    name: str
    change: Callable[[Items, int], list[Any]]

    def describe(self) -> str:
        return self.name

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        inner, before = cursor or (None, 0)
        for chunk, start in self.upstream.open(context, inner):
            yield Items(self.change(chunk, before), chunk.fleeting), [start, before]
            before += len(chunk)


@dataclass(frozen=True, eq=False)
class Pinned(Step):
    """The same items in the same order, in every pass."""

    seed: int

    def describe(self) -> str:
        return f"in one order, by seed {self.seed}"

    def split(self, part: Part) -> Plan:
        return Stride(self, part)

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        context = dataclasses.replace(context, entropy=self.seed, common=self.seed, epoch=0, lap=())
        if any(step.decides_rows for step in self.walk()):
            context = dataclasses.replace(context, key=self.seed, seeds=True)
        return self.upstream.open(context, cursor)


class Fresh(NamedTuple):
    """From a regrouping function: begun anew `back` items before its next, it would go on just as it does now."""

    back: int = 0


class _Feed:
    """A stream item by item. `cursor` and `taken` are the position after the last that it gave."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.cursor, self.taken = reader.position

    def __iter__(self) -> Iterator[Any]:
        while count := self._reader.available():
            self.cursor, skip = self._reader.position
            for self.taken, item in enumerate(self._reader.read(count), skip + 1):  # noqa: B020
                yield item


@dataclass(frozen=True, eq=False)
class Regroup(Plan):
    """A function with a buffer of its own, from iterators to an iterator. A resume goes back to its last `Fresh`."""

    streams: tuple[Plan, ...]
    name: str
    function: Callable[..., Iterator[Any]]
    within_files: bool = False  # Whether no group spans two of the items of an `Expand` before it.

    decides_rows = True

    @property
    def inputs(self) -> tuple[Plan, ...]:
        return self.streams

    def describe(self) -> str:
        return self.name

    def split(self, part: Part) -> Plan:
        step = self.streams[0]
        while isinstance(step, Local):
            step = step.upstream
        if self.within_files and isinstance(step, Expand) and has_mark(step):
            return dataclasses.replace(self, streams=(self.streams[0].split(part),))
        return Stride(self, part)

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        """A cursor holds the inputs' positions at the last `Fresh`, and the number of results since then."""
        first, passed = cursor or ([None] * len(self.streams), 0)
        feeds = [_Feed(Reader(stream, context, start)) for stream, start in zip(self.streams, first, strict=True)]
        marks: list[Cursor] = []  # Of the results in the chunk that is being filled.

        def results() -> Iterator[Any]:
            starts: Any = first
            count, skip = 0, passed
            for result in self.function(*map(iter, feeds)):
                if type(result) is Fresh:
                    starts = [[feed.cursor, feed.taken - result.back] for feed in feeds]
                    count = skip = 0
                    continue
                count += 1
                if count > skip:
                    marks.append([starts, count - 1])
                    yield result

        for chunk in chunks_of(results()):
            yield chunk, marks[0]
            marks.clear()
