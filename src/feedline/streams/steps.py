"""Steps that are the same for any kind of row."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from feedline.core import generators
from feedline.core.batch import Indices
from feedline.core.keys import derive
from feedline.core.stream import Chunks, Context, Cursor, Reader
from feedline.streams.plan import Local, Plan, Shuffling, Step, Window


@dataclass(frozen=True, eq=False)
class Change(Local):
    """A quick, built-in change to each row."""

    change: Callable[[Any], Any]
    name: str

    rowwise = keeps_count = True

    def describe(self) -> str:
        return self.name

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        return ((self.change(chunk), start) for chunk, start in self.upstream.open(context, cursor))


class Function(Protocol):
    """User code, as a step runs it."""

    @property
    def name(self) -> str: ...

    @property
    def rowwise(self) -> bool: ...

    @property
    def keeps_count(self) -> bool: ...

    @property
    def keeps_columns(self) -> bool: ...

    def unit(self, index: int, sample: Any) -> int:
        """How many rows to give it from row `index` on. `sample` is a chunk of them."""

    def compute(self, chunk: Any, index: int) -> Any:
        """May run in another process, so it returns no more than it must."""

    def merge(self, chunk: Any, computed: Any) -> Any: ...


class Seeded:
    """A job is a chunk, the number of its first row, and the key to draw from, or None for no seeding."""

    def __init__(self, function: Any) -> None:
        self.function, self.stage = function, function.name

    def __call__(self, job: tuple[Any, int, int | None]) -> Any:
        chunk, index, key = job
        return generators.call_seeded(key, index, self.function.compute, chunk, index)


def key_of(step: Plan, context: Context) -> int:
    """What the user code of this step draws from."""
    return derive(context.key, *context.lap, sum(1 for _ in step.walk()))


@dataclass(frozen=True, eq=False)
class Apply(Local):
    """Run user code on units of rows. Units and seeds go by row number, so workers change only the speed."""

    seeded_function: Seeded

    @classmethod
    def of(cls, upstream: Plan, function: Function) -> Apply:
        return cls(upstream, Seeded(function))

    @property
    def function(self) -> Function:
        return self.seeded_function.function

    @property
    def work(self) -> Callable[[Any], Any]:
        return self.seeded_function

    @property
    def rowwise(self) -> bool:
        return self.function.rowwise

    @property
    def keeps_count(self) -> bool:
        return self.function.keeps_count

    def describe(self) -> str:
        return self.function.name

    def _jobs(self, context: Context, cursor: Cursor) -> Iterator[tuple[Any, Any]]:
        position, index = cursor or (None, 0)
        reader = Reader(self.upstream, context, position)
        key = key_of(self, context)
        while reader.available():
            position = reader.position
            chunk = reader.read(self.function.unit(index, reader.at_hand))
            yield (chunk, index, key), (chunk, [position, index])
            index += len(chunk)

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        if context.peeking and self.function.keeps_columns:
            yield from self.upstream.open(context, cursor)
            return
        for computed, (chunk, start) in context.run(self.work, self._jobs(context, cursor)):
            yield self.function.merge(chunk, computed), start


@dataclass(frozen=True, eq=False)
class Slice(Step):
    """It always picks the same rows of an input that ends, so that a `take` and a `skip` stay apart.

    A later shuffle or split leaves that input alone, and an earlier shuffle only reorders the rows in later epochs.
    """

    start: int
    stop: int | None
    reorders: bool = True
    anew: bool = False  # If so, it takes from whatever order its input has this time.

    @property
    def endless(self) -> bool:
        return self.stop is None and self.upstream.endless

    @property
    def _pins(self) -> bool:
        return not (self.anew or self.upstream.endless) and (self.start, self.stop) != (0, None)

    @property
    def _shuffling(self) -> Shuffling | None:
        """That of its input's rows, if they are shuffled."""
        step = self.upstream
        while isinstance(step, Step) and not isinstance(step, Window | Group):
            step = step.upstream
        return getattr(step, "shuffling", None)

    def counts(self, context: Context) -> Indices | None:
        counts = self.upstream.counts(context)
        return None if counts is None else np.maximum(np.clip(counts, 0, self.stop) - self.start, 0)

    def describe(self) -> str:
        return f"skip {self.start}" if self.stop is None else f"take {self.stop}"

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        if context.peeking:
            yield from self.upstream.open(context, cursor)
            return
        if self._pins:
            if self.reorders and any(context.turn) and self._shuffling is not None:
                yield from Window(dataclasses.replace(self, reorders=False), self._shuffling).open(context, cursor)
                return
            context = dataclasses.replace(context, pinned=len(context.lap))
        position, index = cursor or ([None, self.start], self.start)
        reader = Reader(self.upstream, context, position)
        while (self.stop is None or index < self.stop) and (count := reader.available()):
            count = count if self.stop is None else min(count, self.stop - index)
            position = reader.position
            yield reader.read(count), [position, index]
            index += count


def in_lap(context: Context, lap: int) -> Context:
    """Each lap after the first is shuffled anew."""
    return dataclasses.replace(context, lap=(*context.lap, lap)) if lap else context


@dataclass(frozen=True, eq=False)
class Repeat(Local):
    times: int | None

    @property
    def endless(self) -> bool:
        return self.times is None or self.upstream.endless

    def counts(self, context: Context) -> Indices | None:
        counts = None if self.times is None else self.upstream.counts(context)
        return None if counts is None or self.times is None else counts * self.times

    def describe(self) -> str:
        return "repeat without end" if self.times is None else f"repeat {self.times} times"

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        first, inner = cursor or (0, None)
        for lap in itertools.count(first) if self.times is None else range(first, self.times):
            rows = 0
            for chunk, start in self.upstream.open(in_lap(context, lap), inner):
                rows += len(chunk)
                yield chunk, [lap, start]
            if rows == 0 and inner is None:
                return
            inner = None


def count_batches(rows: Any, size: int, drop_last: bool) -> Any:
    return (rows + (0 if drop_last else size - 1)) // size


@dataclass(frozen=True, eq=False)
class Group(Local):
    """Each `size` rows become one. `nest(chunk, size)` does that to a chunk, whose last group may be short."""

    size: int
    drop_last: bool
    nest: Callable[[Any, int], Any]

    def counts(self, context: Context) -> Indices | None:
        counts = self.upstream.counts(context)
        return None if counts is None else count_batches(counts, self.size, self.drop_last)

    def describe(self) -> str:
        return f"batch {self.size}"

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        reader = Reader(self.upstream, context, cursor)
        while count := reader.available():
            position = reader.position
            chunk = reader.read(max(count // self.size, 1) * self.size)
            if len(chunk) >= self.size or not self.drop_last:
                yield self.nest(chunk, self.size), position
