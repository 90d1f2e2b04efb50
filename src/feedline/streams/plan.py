"""What every stream can do as a plan. Plans are immutable, and running state lives in their generators.

Shuffling and splitting are pushed up towards the source as far as they commute with the steps, since that is where
they can change what is read.
"""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, NamedTuple

import numpy as np

from feedline.core.batch import Indices
from feedline.core.digest import digest
from feedline.core.keys import derive
from feedline.core.stream import C, Chunks, Context, Cursor, OpaqueWork, Reader
from feedline.streams.identity import StepIdentity

if TYPE_CHECKING:
    from feedline.core.user_code.effects import Effects


@dataclass(eq=False)
class Lot:
    """The seed of a shuffle or a mix that was given none. All the streams that are made from it share this object.

    A `take` and a `skip` after one shuffle are its two *sides*, and usually serve as a validation split and a training
    split.
    """

    seed: int
    split_seed: int  # It becomes the seed once both a `take` and a `skip` depend on it, so that they are repeatable.
    sides: set[str] = field(default_factory=set)  # Which of "take" and "skip" depend on it.
    sides_read: set[str] = field(default_factory=set)

    def add_side(self, side: str) -> None:
        """Once there are two sides, they must be the same in every run. So they get a fixed seed, unless one has been
        read.
        """
        if len(self.sides) == 1 and side not in self.sides and not self.sides_read:
            self.seed = self.split_seed
        self.sides.add(side)


def seed_of(seed: int | None, lot: Lot | None, context: Context) -> int:
    """The seed that the user gave, or else that of the lot, or else that of the pass."""
    return seed if seed is not None else context.shuffle_seed if lot is None else lot.seed


class Shuffling(NamedTuple):
    """The options of one `shuffle`, which travel up the plan to the step that carries it out."""

    seed: int | None
    buffer_size: int
    inputs: int  # Shards or blocks to mix at a time.
    rows: bool = True  # If not, only whole shards change places. Unless `thorough`, so do blocks.
    thorough: bool = False  # Whether it mixes `inputs` sources through any step. See `datasets._stream.layouts`.
    lot: Lot | None = None
    branch: tuple[int, ...] = ()  # Sets the inputs of a join apart, which may be the same stream.

    def rng(self, context: Context, *purpose: int | str) -> np.random.Generator:
        """A generator for one `purpose`, which draws differently in each epoch, lap and pass."""
        again = ("again", context.reshuffles) if context.reshuffles else ()
        seed = seed_of(self.seed, self.lot, context)
        return np.random.default_rng(derive(seed, *context.turn, *again, *self.branch, *purpose))

    def epoch_rng(self, context: Context, *purpose: int | str) -> np.random.Generator:
        """As `rng`, but the same in all the passes of an epoch. An order that is divided among ranks needs that."""
        return self.rng(dataclasses.replace(context, reshuffles=0), *purpose)


class Part(NamedTuple):
    """One of `total` shares of a stream, for a rank or for a worker of torch's loader."""

    number: int
    total: int
    of_ranks: bool  # If False, it is the share of a worker of torch's loader.
    run: int = 1  # Where rows are dealt out, this many go to a part at a time.


class Plan(ABC, Generic[C]):
    """A source of chunks, or a step together with all that it reads from.

    A subclass must give `open` and `identity`. The other methods have defaults that are right for any step. A step
    overrides one where it can tell more, or can hand a shuffle or a split on to its input.
    """

    @abstractmethod
    def open(self, context: Context, cursor: Cursor) -> Chunks[C]:
        """Start a pass, at the chunk that had this cursor, or at the beginning for None."""

    @property
    def inputs(self) -> tuple[Plan[C], ...]:
        """The plans that this step reads from."""
        return ()

    def with_inputs(self, change: Callable[[Plan[C]], Plan[C]]) -> Plan[C]:
        """The same step, with each of its inputs put through `change`."""
        return self

    def walk(self) -> Iterator[Plan[C]]:
        """All the steps up to and including this one. Each comes after its inputs."""
        for upstream in self.inputs:
            yield from upstream.walk()
        yield self

    @property
    def num_shards(self) -> int:
        """Among how many readers its shards could be divided."""
        return min(upstream.num_shards for upstream in self.inputs)

    @property
    def work(self) -> OpaqueWork | None:
        """The user code that this step hands to `context.run`."""
        return None

    @property
    def decides_rows(self) -> bool:
        """Whether user code at this step decides which rows there are."""
        return False

    @property
    def goes_by_place(self) -> bool:
        """Whether this step may divide the rows, or pair them with something, by their places in its input."""
        return False

    @property
    def effects(self) -> Effects | None:
        """What the user code at this step touches, apart from its rows."""
        return None

    @property
    def keeps_state(self) -> bool:
        """Whether the user code at this step changes anything that outlives its call."""
        return self.effects is not None and bool(self.effects.changes)

    @property
    def lot(self) -> Lot | None:
        """Where this step gets its seed, if it is a shuffle or a mix that was given none."""
        return None

    @property
    def seeded(self) -> bool:
        """Whether the user has given a seed to each of its shuffles and mixes."""
        return all(upstream.seeded for upstream in self.inputs)

    @property
    def endless(self) -> bool:
        """Whether it is known to go on for ever, if it has rows."""
        return any(upstream.endless for upstream in self.inputs)

    @property
    def elastic(self) -> bool:
        """Whether its state can resume on another number of ranks. Its rows must be those of a source's lanes, one for
        one.
        """
        return False

    @property
    def strided(self) -> bool:
        """Whether each rank keeps one row in so many, and thus learns at its end how many the others have."""
        return False

    def counts(self, context: Context) -> Indices | None:
        """The rows on each rank, or one number if it is not split. None if only reading it would tell."""
        return None

    def describe(self) -> str:
        """A line for `explain` and for messages. No saved state depends on it."""
        return type(self).__name__.lower()

    def identity(self) -> StepIdentity:
        """What a saved state must agree on at this step. It names no rank, since ranks may load each other's states."""
        raise NotImplementedError(f"{type(self).__name__} has no identity, so no state can be saved with it.")

    def digest(self) -> str:
        """The identities of all the steps, as a state holds them."""
        return digest([step.identity().encoded() for step in self.walk()])

    def shuffled(self, shuffling: Shuffling) -> Plan[C]:
        """This plan with its shards and its rows shuffled."""
        return Window(self.reordered(shuffling._replace(rows=False)), shuffling)

    def splits_whole(self, part: Part) -> bool:
        """Whether `split` gives the part whole shards, in which rows that follow one another stay together."""
        return False

    def strands(self, context: Context, shuffling: Shuffling) -> list[Plan[C]]:
        """Streams that make up this one, for a shuffle to read side by side."""
        counts = range(min(shuffling.inputs, self.num_shards), 1, -1)
        count = next((count for count in counts if self.splits_whole(Part(0, count, of_ranks=False))), None)
        return [self] if count is None else [self.split(Part(n, count, of_ranks=False)) for n in range(count)]

    def reordered(self, shuffling: Shuffling) -> Plan[C]:
        """This plan with its shards shuffled."""
        return self

    def resharded(self) -> Plan[C]:
        """This plan with each block of its source as a shard."""
        return self

    def split(self, part: Part) -> Plan[C]:
        """One part of its rows. All the parts together have each row once."""
        return Stride(self, part)

    def sharded(self, total: int, number: int, contiguous: bool) -> Plan[C]:
        """A share of its whole shards, for `IterableDataset.shard`."""
        return Stride(self, Part(number, total, of_ranks=False))


@dataclass(frozen=True, eq=False)
class Step(Plan[C]):
    """A plan that reads from one other plan."""

    upstream: Plan[C]

    @property
    def inputs(self) -> tuple[Plan[C], ...]:
        return (self.upstream,)

    def over(self, upstream: Plan[C]) -> Plan[C]:
        """The same step on another input."""
        return dataclasses.replace(self, upstream=upstream)

    def with_inputs(self, change: Callable[[Plan[C]], Plan[C]]) -> Plan[C]:
        return self.over(change(self.upstream))


class SameRows(Step[C]):
    """A step that gives the rows of its input, though perhaps in another order."""

    @property
    def strided(self) -> bool:
        return self.upstream.strided

    def counts(self, context: Context) -> Indices | None:
        return self.upstream.counts(context)


@dataclass(frozen=True, eq=False)
class Local(Step[C]):
    """A step that can run on any whole shards of its input. Unless it `needs_order`, on any rows in any order."""

    @property
    def needs_order(self) -> bool:
        """Whether its result may depend on which rows follow one another."""
        return False

    @property
    def remembers(self) -> bool:
        """Whether its result may depend on all the rows before, through their number or through state."""
        return False

    @property
    def rowwise(self) -> bool:
        """Whether it treats each row by itself."""
        return False

    @property
    def keeps_count(self) -> bool:
        """Whether it gives exactly one row for each row that it gets."""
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

    def shuffled(self, shuffling: Shuffling) -> Plan[C]:
        if self.needs_order:
            return Window(Abreast(self.reordered(shuffling._replace(rows=False)), shuffling), shuffling)
        if self.rowwise:
            return self.over(self.upstream.shuffled(shuffling))
        if shuffling.thorough:
            return Window(self.over(self.upstream.shuffled(shuffling)), shuffling)
        return super().shuffled(shuffling)

    def splits_whole(self, part: Part) -> bool:
        return self.upstream.splits_whole(part)

    def strands(self, context: Context, shuffling: Shuffling) -> list[Plan[C]]:
        return list(map(self.over, self.upstream.strands(context, shuffling)))

    def reordered(self, shuffling: Shuffling) -> Plan[C]:
        return self.over(self.upstream.reordered(shuffling))

    def resharded(self) -> Plan[C]:
        return self.over(self.upstream.resharded())

    def split(self, part: Part) -> Plan[C]:
        # Rows that are shuffled already have no neighbours to keep.
        is_sensitive = self.needs_order and (self.remembers or row_shuffling(self.upstream) is None)
        if is_sensitive and not self.upstream.splits_whole(part):
            return Stride(self, part, passes_shards=True)
        return self.over(self.upstream.split(part))

    def sharded(self, total: int, number: int, contiguous: bool) -> Plan[C]:
        return self.over(self.upstream.sharded(total, number, contiguous))


@dataclass(frozen=True, eq=False)
class Window(SameRows[C], Local[C]):
    """Shuffle each `buffer_size` rows among themselves."""

    shuffling: Shuffling

    @property
    def lot(self) -> Lot | None:
        return self.shuffling.lot

    @property
    def seeded(self) -> bool:
        return self.shuffling.seed is not None and self.upstream.seeded

    def identity(self) -> StepIdentity:
        return StepIdentity("window", size=self.shuffling.buffer_size, seed=self.shuffling.seed)

    def describe(self) -> str:
        return f"shuffle in windows of {self.shuffling.buffer_size}, seed {self.shuffling.seed}"

    def open(self, context: Context, cursor: Cursor) -> Chunks[C]:
        position, number = cursor or (None, 0)
        reader = Reader(self.upstream, context, position)
        while reader.available():
            position = reader.position
            window, rng = reader.take(self.shuffling.buffer_size), self.shuffling.rng(context, "window", number)
            yield window.pick(rng.permutation(len(window))), [position, number]
            number += 1


@dataclass(frozen=True, eq=False)
class Abreast(Local[C]):
    """Reads the strands of its input side by side, each in step with its shards, for the `Window` that follows."""

    shuffling: Shuffling
    by_shard: bool = True  # Whether it takes its input apart by shards. Else the strands are those of a concatenation.

    def counts(self, context: Context) -> Indices | None:
        return None if self.by_shard else self.upstream.counts(context)

    def identity(self) -> StepIdentity:
        return StepIdentity("abreast", inputs=self.shuffling.inputs)

    def describe(self) -> str:
        return f"read {self.shuffling.inputs} shards side by side"

    def strands(self, context: Context, shuffling: Shuffling) -> list[Plan[C]]:
        return [self]

    def split(self, part: Part) -> Plan[C]:
        pushed = self.upstream.split(part)
        if self.by_shard and any(isinstance(step, Stride) and step.part is part for step in pushed.walk()):
            return Stride(self, part, passes_shards=True)
        return self.over(pushed)

    def open(self, context: Context, cursor: Cursor) -> Chunks[C]:
        strands = self.upstream.strands(context, self.shuffling)
        starts = enumerate(zip(strands, cursor or [None] * len(strands), strict=True))
        readers = [Reader(strand, for_input(context, number), start) for number, (strand, start) in starts]
        shards = [max(strand.num_shards, 1) for strand in strands]
        steps = [max(self.shuffling.buffer_size * count // sum(shards), 1) for count in shards]
        while any([reader.available() for reader in readers]):  # noqa: C419  Every reader must be asked.
            positions = [reader.position for reader in readers]
            parts = [part for part in map(Reader.read, readers, steps) if part is not None]
            yield parts[0].join(parts), positions


def row_shuffling(plan: Plan[C]) -> Shuffling | None:
    """The options of the last shuffle of rows in this plan, if it has one."""
    found = [getattr(step, "shuffling", None) for step in plan.walk()]
    return next((shuffling for shuffling in reversed(found) if shuffling is not None and shuffling.rows), None)


def for_input(context: Context, number: int) -> Context:
    """The context for one input of a join. Each input gets other random numbers."""
    return dataclasses.replace(
        context,
        key=derive(context.key, number),
        free_key=None if context.free_key is None else derive(context.free_key, number),
        user_seeds=context.user_seeds and context.user_seeds.branch(number),
    )


def agreed(plan: Plan[C], context: Context) -> Context:
    """The context for a plan that several processes read, of which each keeps some rows by their place.

    If user code decides which rows there are, it must draw the same numbers in all of them, or rows would be lost.
    """
    context = dataclasses.replace(context, shifted=None)  # A row that comes twice would move the others' rows here.
    if any(step.decides_rows for step in plan.walk()):
        return dataclasses.replace(context, key=derive(context.common, int(context.epoch)))
    return context


@dataclass(frozen=True, eq=False)
class Stride(Step[C]):
    """Keeps one row in every `part.total`. It divides any stream, but each part has to read all of it."""

    part: Part
    passes_shards: bool = False  # Whether a worker's whole shards are picked before it, so that none repeats work.

    @property
    def goes_by_place(self) -> bool:
        return self.part.total > 1

    @property
    def strided(self) -> bool:
        return self.part.of_ranks and not is_split(self.upstream)

    def split(self, part: Part) -> Plan[C]:
        if self.passes_shards and not part.of_ranks and self.upstream.splits_whole(part):
            return self.over(self.upstream.split(part))
        return super().split(part)

    def sharded(self, total: int, number: int, contiguous: bool) -> Plan[C]:
        return self.split(Part(number, total, of_ranks=False))

    def counts(self, context: Context) -> Indices | None:
        if self.part.of_ranks and is_split(self.upstream):
            return None
        counts, (number, total, of_ranks, _) = self.upstream.counts(context), self.part
        return None if counts is None else (counts - (np.arange(total) if of_ranks else number) + total - 1) // total

    def identity(self) -> StepIdentity:
        return StepIdentity("stride", total=self.part.total)

    def describe(self) -> str:
        return f"one row in {self.part.total}"

    def open(self, context: Context, cursor: Cursor) -> Chunks[C]:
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


def is_split(plan: Plan[C]) -> bool:
    """Whether any of it is divided among ranks."""
    parts = (part for step in plan.walk() for part in getattr(step, "parts", [getattr(step, "part", None)]))
    return any(isinstance(part, Part) and part.of_ranks for part in parts)


def late(plan: Plan[C], divide: Callable[[Plan[C]], Plan[C]]) -> Plan[C]:
    """Divide before any last steps that treat each row by itself, so that a part runs those on its own rows only."""
    if isinstance(plan, Local) and plan.rowwise and plan.keeps_count and not plan.needs_order:
        return plan.over(late(plan.upstream, divide))
    return divide(plan)
