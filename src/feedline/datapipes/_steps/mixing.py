"""The plan of `SampleMultiplexer`."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.core.keys import derive
from feedline.core.stream import Chunks, Context, Cursor, Reader
from feedline.datapipes._items import Items
from feedline.datapipes._steps.lazy import END, lazily
from feedline.streams.identity import StepIdentity
from feedline.streams.plan import Part, Plan, for_input

_DRAWS = 250  # Lots are drawn in rounds of this many.


class _MixCursor(NamedTuple):
    round: int
    inputs: list[list[Any]]  # For each input, 1 if it has come up short or else 0, and its position.


@dataclass(frozen=True, eq=False)
class Sampled(Plan):
    """Each item comes from an input that is drawn by lot. A lot for an input that has ended is passed over."""

    streams: tuple[Plan, ...]
    shares: tuple[float, ...]
    seed: int | None
    least_share: float  # Once the inputs that are left have less than this, the lots are for them alone.

    @property
    def inputs(self) -> tuple[Plan, ...]:
        return self.streams

    def identity(self) -> StepIdentity:
        return StepIdentity("mix", probabilities=self.shares, seed=self.seed, until_all=True, restarts=False)

    def describe(self) -> str:
        return f"mix by {list(self.shares)}, seed {self.seed}, until all are exhausted"

    def split(self, part: Part) -> Plan:
        return dataclasses.replace(self, streams=tuple(stream.split(part) for stream in self.streams))

    def _lots(self, context: Context, number: int, ended: Sequence[bool]) -> NDArray[np.int64]:
        """The input that each item of this round is to come from."""
        shares = np.array(self.shares)
        if (left := np.where(ended, 0, shares)).sum() < self.least_share:
            shares = left / left.sum()
        seed = context.shuffle_seed if self.seed is None else self.seed
        bits = np.random.PCG64(derive(seed, *context.turn) if any(context.turn) else seed)
        return np.random.Generator(bits.advance(number * _DRAWS)).choice(len(shares), _DRAWS, p=shares)

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        first, saved = _MixCursor(*cursor) if cursor else _MixCursor(0, [[0, None]] * len(self.streams))
        ended = [bool(flag) for flag, _ in saved]
        readers = [Reader(stream, for_input(context, n), saved[n][1]) for n, stream in enumerate(self.streams)]
        for number in itertools.count(first):
            if all(ended):
                return
            inputs = [[int(flag), reader.position] for flag, reader in zip(ended, readers, strict=True)]
            lots = self._lots(context, number, ended)
            parts, places = [], []
            for source, reader in enumerate(readers):
                turns = np.flatnonzero(lots == source)
                part = reader.read(len(turns)) or Items([])
                ended[source] |= len(part) < len(turns)
                parts.append(part)
                places.append(turns[: len(part)])
            if len(order := np.concatenate(places).argsort()):
                yield Items.join(parts).pick(order), list(_MixCursor(number, inputs))

    def items(self, context: Context) -> Iterator[object]:
        sources = [lazily(stream, for_input(context, n)) for n, stream in enumerate(self.streams)]
        ended = [False] * len(sources)
        for number in itertools.count():
            if all(ended):
                return
            for source in self._lots(context, number, ended).tolist():
                if ended[source]:
                    continue
                if (item := next(sources[source], END)) is END:
                    ended[source] = True
                else:
                    yield item
