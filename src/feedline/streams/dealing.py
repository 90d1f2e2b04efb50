"""Dealing whole batches out to the ranks in turn, as accelerate does."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from feedline.core.batch import Indices
from feedline.core.stream import C, Chunks, Context, Cursor, Reader
from feedline.streams.identity import StepIdentity
from feedline.streams.plan import Plan, Shuffling, Step, agreed, late


@dataclass(eq=False)
class Dealing:
    """How batches of `size` rows go to the ranks. In each *round*, every rank gets one batch.

    If it `pads`, a last round that is short is filled with repeated rows, so that all ranks get a full batch.
    """

    rank: int
    world: int
    size: int
    pads: bool
    drop_last: bool
    remainder: int = -1  # The rows in that round that are not repeats, once they are known.

    def note(self, rows: int) -> None:
        """Set `remainder` for a stream that ends with so many rows."""
        self.remainder = rows % (self.size * self.world) if self.pads and not self.drop_last else -1

    def count(self, rows: int) -> int:
        """How many of so many rows this rank gets."""
        rounds, short = divmod(rows, self.size * self.world)
        if self.drop_last or not short:
            return rounds * self.size
        last = self.size if self.pads and self.world > 1 else min(max(short - self.rank * self.size, 0), self.size)
        return rounds * self.size + last

    def places(self, rows: int) -> Indices:
        """The numbers of the rows that this rank gets, out of so many."""
        rounds, within = np.divmod(np.arange(self.count(rows)), self.size)
        return ((rounds * self.world + self.rank) * self.size + within) % max(rows, 1)


@dataclass(frozen=True, eq=False)
class Deal(Step[C]):
    """Keeps this rank's batches. Every rank reads all of the input, so this needs no row counts and loses no row."""

    dealing: Dealing
    shuffling: Shuffling | None = None  # If set, it reorders this rank's rows. A short last round stays last.

    @property
    def goes_by_place(self) -> bool:
        return self.dealing.world > 1

    def identity(self) -> StepIdentity:
        return StepIdentity("deal", size=self.dealing.size, world=self.dealing.world)

    def describe(self) -> str:
        return f"batches of {self.dealing.size} dealt to {self.dealing.world} ranks"

    def open(self, context: Context, cursor: Cursor) -> Chunks[C]:
        position, number = (cursor, 0) if self.shuffling is None else cursor or (None, 0)
        reader = Reader(self.upstream, agreed(self.upstream, context), position)
        size, turn = self.dealing.size, self.dealing.size * self.dealing.world
        while count := reader.available():
            rounds = count // turn if self.shuffling is None else self.shuffling.buffer_size // size
            position, chunk = reader.position, reader.take(max(rounds, 1) * turn)
            self.dealing.note(len(chunk))
            places = self.dealing.places(len(chunk))
            if self.shuffling is not None:
                self.shuffling.rng(context, "dealt", number).shuffle(places[: len(chunk) // turn * size])
                position, number = [position, number], number + 1
            if len(places):
                yield chunk.pick(places), position


def deal(plan: Plan[C], dealing: Dealing) -> Plan[C]:
    """This rank's batches of the plan."""
    return late(plan, lambda upstream: Deal(upstream, dealing))
