"""Steps that are the same for any kind of row."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Never, Protocol, TypeVar

import numpy as np

from feedline.core.batch import Indices
from feedline.core.keys import derive
from feedline.core.stream import C, Chunks, Context, Cursor, Demand, Reader, Result
from feedline.core.user_code import generators
from feedline.streams.identity import StepIdentity
from feedline.streams.plan import Local, Plan, Shuffling, Step, Window, for_input

Count = TypeVar("Count", int, Indices)
_In = TypeVar("_In", contravariant=True)
_Out = TypeVar("_Out", covariant=True)
_NEAR_END = 2048  # Within this many rows of the end of a `take`, user code runs only on the rows that it needs.


@dataclass(frozen=True, eq=False)
class Change(Local[C]):
    """A quick, built-in change to each row."""

    change: Callable[[C], C]
    name: str  # Saved states depend on it.

    rowwise = keeps_count = True

    def identity(self) -> StepIdentity:
        return StepIdentity("columns", change=self.name)

    def describe(self) -> str:
        return f"columns: {self.name}"

    def open(self, context: Context, cursor: Cursor) -> Chunks[C]:
        return ((self.change(chunk), start) for chunk, start in self.upstream.open(context, cursor))


class _Computes(Protocol[_In, _Out]):
    @property
    def name(self) -> str: ...

    def compute(self, chunk: _In, index: int, /) -> _Out: ...


_Function = TypeVar("_Function", bound=_Computes[Never, object], covariant=True)


class Seeded(Generic[_Function]):
    """A function as a worker runs it.

    A job is a chunk, the number of its first row, and the key to draw from, or None for no seeding.
    """

    def __init__(self, function: _Function) -> None:
        self.function, self.stage = function, function.name

    def __call__(self: Seeded[_Computes[C, Result]], job: tuple[C, int, int | None]) -> Result:
        chunk, index, key = job
        return generators.call_seeded(key, index, self.function.compute, chunk, index)


def key_of(step: Plan[C], context: Context) -> int:
    """The key for the user code of this step. It depends on the number of steps, so adding one changes later draws."""
    return derive(context.key, *context.lap, sum(1 for _ in step.walk()))


@dataclass(frozen=True, eq=False)
class Slice(Step[C]):
    """The rows from `start` up to `stop`, for `take` and `skip`.

    If its input ends, it picks from the order of one `epoch`, so that a `take` and a `skip` never overlap. A later
    shuffle or split therefore leaves that input alone, and an earlier shuffle only reorders the picked rows in other
    passes.
    """

    start: int
    stop: int | None
    reorders: bool = True
    anew: bool = False  # If so, it takes from whatever order its input has this time.
    epoch: int = 0  # See `streams.sides`.

    @property
    def endless(self) -> bool:
        return self.stop is None and self.upstream.endless

    @property
    def pins(self) -> bool:
        """Whether it holds its input to the order of its `epoch`."""
        return not (self.anew or self.upstream.endless) and (self.start, self.stop) != (0, None)

    @property
    def side(self) -> str:
        """Which side of a `Lot` it is."""
        return "skip" if self.stop is None else "take"

    @property
    def _shuffling(self) -> Shuffling | None:
        """The options with which the rows of its input are shuffled, if they are."""
        step = self.upstream
        while isinstance(step, Step) and not isinstance(step, Window | Group):
            step = step.upstream
        return getattr(step, "shuffling", None)

    def counts(self, context: Context) -> Indices | None:
        counts = self.upstream.counts(context)
        return None if counts is None else np.maximum(np.clip(counts, 0, self.stop) - self.start, 0)

    def identity(self) -> StepIdentity:
        return StepIdentity("slice", start=self.start, stop=self.stop)

    def describe(self) -> str:
        return f"skip {self.start}" if self.stop is None else f"take {self.stop}"

    def _held(self, context: Context) -> Context:
        """The context in which its input has the order of its `epoch`. User code still draws anew in each lap."""
        if not self.epoch:
            return dataclasses.replace(context, pinned=len(context.lap))
        if context.lap:
            lap = derive(0, *context.lap)
            context = dataclasses.replace(for_input(context, lap), common=derive(context.common, lap), lap=())
        return dataclasses.replace(context, epoch=self.epoch)

    def open(self, context: Context, cursor: Cursor) -> Chunks[C]:
        if self.pins:
            is_later = context.turn[0] != self.epoch or any(context.turn[1:])
            if self.reorders and is_later and self._shuffling is not None:
                yield from Window(dataclasses.replace(self, reorders=False), self._shuffling).open(context, cursor)
                return
            context = self._held(context)
            for lot in filter(None, (step.lot for step in self.upstream.walk())):
                lot.sides_read.add(self.side)
        position, index = cursor or ([None, self.start], self.start)
        demand = context.demand and Demand(context.demand)
        shifted = None if self.start else context.shifted  # Going back might give rows that were to be skipped.
        reader = Reader(self.upstream, dataclasses.replace(context, demand=demand, shifted=shifted), position)
        while self.stop is None or index < self.stop:
            if demand is not None and self.stop is not None and self.stop - index <= _NEAR_END:
                demand.bound = self.stop - index
            if not (count := reader.available()):
                return
            count = count if self.stop is None else min(count, self.stop - index)
            position = reader.position
            yield reader.take(count), [position, index]
            index += count


def in_lap(context: Context, lap: int) -> Context:
    """The context for one repetition of a stream. Each lap after the first is shuffled anew."""
    return dataclasses.replace(context, lap=(*context.lap, lap)) if lap else context


@dataclass(frozen=True, eq=False)
class Repeat(Local[C]):
    """Its input so many `times`, or without end for None."""

    times: int | None

    @property
    def endless(self) -> bool:
        return self.times is None or self.upstream.endless

    def counts(self, context: Context) -> Indices | None:
        return None if self.times is None or (counts := self.upstream.counts(context)) is None else counts * self.times

    def identity(self) -> StepIdentity:
        return StepIdentity("repeat", times=self.times)

    def describe(self) -> str:
        return "repeat without end" if self.times is None else f"repeat {self.times} times"

    def open(self, context: Context, cursor: Cursor) -> Chunks[C]:
        first, inner = cursor or (0, None)
        for lap in itertools.count(first) if self.times is None else range(first, self.times):
            rows = 0
            for chunk, start in self.upstream.open(in_lap(context, lap), inner):
                rows += len(chunk)
                yield chunk, [lap, start]
            # User code may give rows in a later lap, but waiting for that without end would hang.
            if rows == 0 and inner is None and self.times is None:
                return
            inner = None


def count_batches(rows: Count, size: int, drop_last: bool) -> Count:
    """The number of batches that so many rows make."""
    return (rows + (0 if drop_last else size - 1)) // size


@dataclass(frozen=True, eq=False)
class Group(Local[C]):
    """Makes each `size` rows into one. `nest(chunk, size)` does that to a chunk, whose last group may be short."""

    size: int
    drop_last: bool
    nest: Callable[[C, int], C]
    ordered: bool = False

    @property
    def needs_order(self) -> bool:
        return self.ordered

    def counts(self, context: Context) -> Indices | None:
        counts = self.upstream.counts(context)
        return None if counts is None else count_batches(counts, self.size, self.drop_last)

    def identity(self) -> StepIdentity:
        return StepIdentity("batch", size=self.size)

    def describe(self) -> str:
        return f"batch {self.size}"

    def open(self, context: Context, cursor: Cursor) -> Chunks[C]:
        reader = Reader(self.upstream, context, cursor)
        while count := reader.available():
            position = reader.position
            chunk = reader.take(max(count // self.size, 1) * self.size)
            if len(chunk) >= self.size or not self.drop_last:
                yield self.nest(chunk, self.size), position
