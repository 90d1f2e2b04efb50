"""What every stream can do as a plan. Plans are immutable, and running state lives in their generators.

Shuffling and splitting are pushed up towards the source as far as they commute with the steps, since that is where
they can change what is read.
"""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline.core.batch import Indices
from feedline.core.keys import derive
from feedline.core.stream import Chunks, Context, Cursor, Reader


class Shuffling(NamedTuple):
    seed: int | None
    buffer_size: int
    inputs: int  # Shards or blocks to mix at a time.
    rows: bool = True  # If not, only whole blocks and shards change places.

    def rng(self, context: Context, *purpose: int | str) -> np.random.Generator:
        seed = context.entropy if self.seed is None else self.seed
        return np.random.default_rng(derive(seed, *context.turn, *purpose))


class Part(NamedTuple):
    number: int
    total: int
    of_ranks: bool  # Else it is that of a worker of torch's.
    run: int = 1  # Where rows are dealt out, this many go to a part at a time.


class Plan(ABC):
    @abstractmethod
    def open(self, context: Context, cursor: Cursor) -> Chunks: ...

    @property
    def inputs(self) -> tuple[Plan, ...]:
        return ()

    def walk(self) -> Iterator[Plan]:
        """Sources first."""
        for upstream in self.inputs:
            yield from upstream.walk()
        yield self

    @property
    def num_shards(self) -> int:
        return min(upstream.num_shards for upstream in self.inputs)

    @property
    def work(self) -> Callable[[Any], Any] | None:
        """The user code that this step hands to `context.run`."""
        return None

    @property
    def decides_rows(self) -> bool:
        """Whether user code at this step decides which rows there are."""
        return False

    @property
    def seeded(self) -> bool:
        return all(upstream.seeded for upstream in self.inputs)

    @property
    def endless(self) -> bool:
        """Whether it is known to go on for ever, if it has rows."""
        return any(upstream.endless for upstream in self.inputs)

    @property
    def elastic(self) -> bool:
        """Whether its rows are those of a source's lanes, one for one."""
        return False

    @property
    def strided(self) -> bool:
        """Whether each rank keeps one row in so many, and thus learns at its end how many the others have."""
        return False

    def counts(self, context: Context) -> Indices | None:
        """The rows on each rank, or one number if it is not split. None if only reading it would tell."""
        return None

    def describe(self) -> str:
        """Also what a saved state must agree on, so it names no rank."""
        return type(self).__name__.lower()

    def identity(self) -> Any:
        return self.describe()

    def shuffled(self, shuffling: Shuffling) -> Plan:
        return Window(self.reordered(shuffling._replace(rows=False)), shuffling)

    def reordered(self, shuffling: Shuffling) -> Plan:
        return self

    def resharded(self) -> Plan:
        return self

    def split(self, part: Part) -> Plan:
        return Stride(self, part)

    def sharded(self, total: int, number: int, contiguous: bool) -> Plan:
        return Stride(self, Part(number, total, of_ranks=False))


@dataclass(frozen=True, eq=False)
class Step(Plan):
    upstream: Plan

    @property
    def inputs(self) -> tuple[Plan, ...]:
        return (self.upstream,)

    def over(self, upstream: Plan) -> Plan:
        return dataclasses.replace(self, upstream=upstream)


@dataclass(frozen=True, eq=False)
class Local(Step):
    """A step that can run on any part of its input, in any order."""

    @property
    def rowwise(self) -> bool:
        """Whether it treats each row by itself."""
        return False

    @property
    def keeps_count(self) -> bool:
        return False

    @property
    def decides_rows(self) -> bool:
        return self.work is not None and not self.keeps_count

    @property
    def elastic(self) -> bool:
        return self.keeps_count and self.upstream.elastic

    @property
    def strided(self) -> bool:
        return self.keeps_count and self.upstream.strided

    def counts(self, context: Context) -> Indices | None:
        return self.upstream.counts(context) if self.keeps_count else None

    def shuffled(self, shuffling: Shuffling) -> Plan:
        return self.over(self.upstream.shuffled(shuffling)) if self.rowwise else super().shuffled(shuffling)

    def reordered(self, shuffling: Shuffling) -> Plan:
        return self.over(self.upstream.reordered(shuffling))

    def resharded(self) -> Plan:
        return self.over(self.upstream.resharded())

    def split(self, part: Part) -> Plan:
        return self.over(self.upstream.split(part))

    def sharded(self, total: int, number: int, contiguous: bool) -> Plan:
        return self.over(self.upstream.sharded(total, number, contiguous))


@dataclass(frozen=True, eq=False)
class Window(Local):
    """Shuffle each `buffer_size` rows among themselves."""

    shuffling: Shuffling

    @property
    def seeded(self) -> bool:
        return self.shuffling.seed is not None and self.upstream.seeded

    @property
    def strided(self) -> bool:
        return self.upstream.strided

    def counts(self, context: Context) -> Indices | None:
        return self.upstream.counts(context)

    def describe(self) -> str:
        return f"shuffle in windows of {self.shuffling.buffer_size}, seed {self.shuffling.seed}"

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        if context.peeking:
            yield from self.upstream.open(context, cursor)
            return
        position, number = cursor or (None, 0)
        reader = Reader(self.upstream, context, position)
        while reader.available():
            position = reader.position
            window = reader.read(self.shuffling.buffer_size)
            yield (
                window.pick(self.shuffling.rng(context, "window", number).permutation(len(window))),
                [position, number],
            )
            number += 1


def agreed(plan: Plan, context: Context) -> Context:
    """Where user code decides which rows there are, parts that each keep some of them must draw alike."""
    if any(step.decides_rows for step in plan.walk()):
        return dataclasses.replace(context, key=derive(context.common, int(context.epoch)))
    return context


@dataclass(frozen=True, eq=False)
class Stride(Step):
    """One row in every `part.total`."""

    part: Part

    @property
    def strided(self) -> bool:
        return self.part.of_ranks

    def counts(self, context: Context) -> Indices | None:
        counts, (number, total, of_ranks, _) = self.upstream.counts(context), self.part
        return None if counts is None else (counts - (np.arange(total) if of_ranks else number) + total - 1) // total

    def describe(self) -> str:
        return f"one row in {self.part.total}"

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        inner, before = cursor or (None, 0)
        number, total, of_ranks, run = self.part
        context = agreed(self.upstream, context)
        for chunk, start in self.upstream.open(context, inner):
            picks = np.flatnonzero(np.arange(before, before + len(chunk)) // run % total == number)
            if len(picks):
                yield chunk.pick(picks), [start, before]
            before += len(chunk)
        if of_ranks:
            context.totals.append(before)


def late(plan: Plan, divide: Callable[[Plan], Plan]) -> Plan:
    """Divide before any last steps that treat each row by itself, so that a part runs those on its own rows only."""
    if isinstance(plan, Local) and plan.rowwise and plan.keeps_count:
        return plan.over(late(plan.upstream, divide))
    return divide(plan)
