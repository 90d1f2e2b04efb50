"""Streams made of several."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic

import numpy as np

from feedline.core.batch import Indices
from feedline.core.keys import derive
from feedline.core.stream import C, Chunks, Context, Cursor, Position, Reader
from feedline.streams.identity import StepIdentity
from feedline.streams.plan import Abreast, Lot, Part, Plan, Shuffling, Window, for_input, seed_of
from feedline.streams.steps import in_lap

_DRAWS = 250  # Rows in one round of a mix.
_ROWS = 1000


@dataclass(frozen=True, eq=False)
class _Joined(Plan[C]):
    streams: tuple[Plan[C], ...]

    @property
    def inputs(self) -> tuple[Plan[C], ...]:
        return self.streams

    def with_inputs(self, change: Callable[[Plan[C]], Plan[C]]) -> Plan[C]:
        return dataclasses.replace(self, streams=tuple(map(change, self.streams)))


@dataclass(frozen=True, eq=False)
class _Spreading(_Joined[C]):
    """A join that hands each shuffle and split on to all its inputs."""

    def _each_shuffled(self, shuffling: Shuffling) -> Plan[C]:
        branches = (shuffling._replace(branch=(*shuffling.branch, number)) for number in itertools.count())
        return self.with_inputs(lambda stream: stream.shuffled(next(branches)))

    def shuffled(self, shuffling: Shuffling) -> Plan[C]:
        return Window(self._each_shuffled(shuffling), shuffling) if shuffling.thorough else super().shuffled(shuffling)

    def splits_whole(self, part: Part) -> bool:
        return all(stream.splits_whole(part) for stream in self.streams)

    def reordered(self, shuffling: Shuffling) -> Plan[C]:
        return self.with_inputs(lambda stream: stream.reordered(shuffling))

    def resharded(self) -> Plan[C]:
        return self.with_inputs(lambda stream: stream.resharded())

    def split(self, part: Part) -> Plan[C]:
        return self.with_inputs(lambda stream: stream.split(part))

    def sharded(self, total: int, number: int, contiguous: bool) -> Plan[C]:
        return self.with_inputs(lambda stream: stream.sharded(total, number, contiguous))


@dataclass(frozen=True, eq=False)
class Concatenate(_Spreading[C]):
    """All the rows of each input, one input after another."""

    @property
    def num_shards(self) -> int:
        return sum(stream.num_shards for stream in self.streams)

    def identity(self) -> StepIdentity:
        return StepIdentity("concatenate")

    def shuffled(self, shuffling: Shuffling) -> Plan[C]:
        if not shuffling.thorough:
            return super().shuffled(shuffling)
        return Window(Abreast(self._each_shuffled(shuffling), shuffling, by_shard=False), shuffling)

    def strands(self, context: Context, shuffling: Shuffling) -> list[Plan[C]]:
        streams = [self.streams[n] for n in shuffling.rng(context, "inputs").permutation(len(self.streams))]
        count = min(shuffling.inputs, len(streams))
        return [Concatenate(tuple(streams[first::count])) for first in range(count)]

    def sharded(self, total: int, number: int, contiguous: bool) -> Plan[C]:
        """Each input is dealt out from where the one before it stopped."""
        dealt = itertools.accumulate((stream.num_shards for stream in self.streams), initial=0)
        return self.with_inputs(lambda stream: stream.sharded(total, (number - next(dealt)) % total, contiguous))

    def counts(self, context: Context) -> Indices | None:
        known = [counts for stream in self.streams if (counts := stream.counts(context)) is not None]
        return sum(known[1:], known[0]) if len(known) == len(self.streams) else None

    def open(self, context: Context, cursor: Cursor) -> Chunks[C]:
        first, inner = cursor or (0, None)
        for number in range(first, len(self.streams)):
            chunks = self.streams[number].open(for_input(context, number), inner if number == first else None)
            yield from ((chunk, [number, start]) for chunk, start in chunks)


@dataclass(frozen=True, eq=False)
class Zip(_Joined[C]):
    """Rows side by side. `beside(chunks)` joins chunks, of which some may be short or None at the end."""

    beside: Callable[[Sequence[C | None]], C]
    shortest: bool = False  # End with the first input that does, and read none further than its chunk at hand.

    goes_by_place = True

    def identity(self) -> StepIdentity:
        return StepIdentity("zip")

    def open(self, context: Context, cursor: Cursor) -> Chunks[C]:
        context = dataclasses.replace(context, shifted=None)  # The inputs must stay in step.
        starts = enumerate(zip(self.streams, cursor or [None] * len(self.streams), strict=True))
        readers = [Reader(stream, for_input(context, number), start) for number, (stream, start) in starts]
        while count := (min if self.shortest else max)(reader.available() for reader in readers):
            positions = [reader.position for reader in readers]
            chunks = [reader.read(count if self.shortest else context.wanted or _ROWS) for reader in readers]
            yield self.beside(chunks), positions


class _Input(Generic[C]):
    """One input of a mix, which may be started over."""

    def __init__(self, stream: Plan[C], context: Context, lap: int = 0, position: Position | None = None) -> None:
        self._stream, self._context, self.lap = stream, context, lap
        self._reader = Reader(stream, in_lap(context, lap), position)

    def cursor(self) -> Cursor:
        return [self.lap, self._reader.position]

    @property
    def exhausted(self) -> bool:
        return self.lap > 0 or not self._reader.available()

    def take(self, count: int, restarts: bool) -> tuple[list[C], int | None]:
        """Read up to `count` rows. If that ends its first lap, also return how many of them belonged to that lap."""
        parts, ended, fresh = [], None, not self.exhausted
        while count and (part := self._reader.read(count) or self._restart(count, restarts)) is not None:
            parts.append(part)
            count -= len(part)
            if fresh and ended is None and self.exhausted:
                ended = len(part)
        return parts, ended

    def _restart(self, count: int, allowed: bool) -> C | None:
        if not allowed:
            return None
        self.lap += 1
        self._reader = Reader(self._stream, in_lap(self._context, self.lap))
        return self._reader.read(count)


@dataclass(frozen=True, eq=False)
class Mix(_Spreading[C]):
    """Rows from the inputs in turn, or drawn with `probabilities`.

    It ends when one input has run out or, with `until_all`, when each has run out at least once.
    """

    probabilities: tuple[float, ...] | None
    seed: int | None
    until_all: bool
    restarts: bool
    own_lot: Lot | None = None

    @property
    def lot(self) -> Lot | None:
        return self.own_lot

    @property
    def seeded(self) -> bool:
        return (self.probabilities is None or self.seed is not None) and super().seeded

    @property
    def endless(self) -> bool:
        return (any if self.until_all else all)(stream.endless for stream in self.streams)

    def identity(self) -> StepIdentity:
        ending = {"until_all": self.until_all, "restarts": self.restarts}
        return StepIdentity("mix", probabilities=self.probabilities, seed=self.seed, **ending)

    def describe(self) -> str:
        how = "in turn" if self.probabilities is None else f"by {list(self.probabilities)}, seed {self.seed}"
        return f"mix {how}, until {'all are' if self.until_all else 'one is'} exhausted{', restarting' * self.restarts}"

    def _draws(self, context: Context, number: int) -> Indices:
        """The input that each row of this round comes from."""
        if self.probabilities is None:
            return (np.arange(_DRAWS) + number * _DRAWS) % len(self.streams)
        seed = seed_of(self.seed, self.lot, context)
        seed = derive(seed, "again", context.reshuffles) if context.reshuffles else seed
        bits = np.random.PCG64(derive(seed, *context.turn) if any(context.turn) else seed)
        rng = np.random.Generator(bits.advance(number * _DRAWS))
        return rng.choice(len(self.streams), _DRAWS, p=self.probabilities)

    def open(self, context: Context, cursor: Cursor) -> Chunks[C]:
        """A cursor holds the number of a round and the inputs' cursors. If the chunk is only part of a round, it also
        holds the bounds of that part.
        """
        number, saved, *bounds = cursor or (0, [None] * len(self.streams))
        first, stop = bounds or (0, _DRAWS if cursor else None)
        inputs = [_Input(stream, for_input(context, n), *saved[n] or ()) for n, stream in enumerate(self.streams)]
        drawn = [each for n, each in enumerate(inputs) if self.probabilities is None or self.probabilities[n] > 0]
        over = all if self.until_all else any
        while not over([each.exhausted for each in drawn]):
            stop = stop or min(first + (context.wanted or _DRAWS), _DRAWS)
            start = [number, [each.cursor() for each in inputs], *([] if stop - first == _DRAWS else [first, stop])]
            draws = self._draws(context, number)[first:stop]
            parts, places, endings = [], [], []
            for source, each in enumerate(inputs):
                turns = np.flatnonzero(draws == source)
                taken, ended = each.take(len(turns), self.restarts) if len(turns) else ([], None)
                parts += taken
                places.append(turns[: sum(map(len, taken))])
                endings += [] if ended is None else [turns[ended - 1]]
            turns = np.concatenate(places)
            order = turns.argsort()
            if over([each.exhausted for each in drawn]):
                order = order[turns[order] <= (max if self.until_all else min)(endings)]
            if len(order):
                yield parts[0].join(parts).pick(order), start
            number, first, stop = number + stop // _DRAWS, stop % _DRAWS, None
