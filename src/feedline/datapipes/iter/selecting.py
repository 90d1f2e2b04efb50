"""Pipes that choose which items come, and in what order."""

from __future__ import annotations

import functools
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import KW_ONLY
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.core.keys import derive
from feedline.datapipes._checks import at_least, len_of, pipe
from feedline.datapipes._setting import Setting
from feedline.datapipes._steps.basic import Numbered, Pinned, Shuffle
from feedline.datapipes._types import K, T
from feedline.datapipes.iter.base import IterDataPipe
from feedline.datapipes.iter.grouping import UnBatcher
from feedline.streams.identity import StepIdentity
from feedline.streams.plan import Plan
from feedline.streams.steps import Repeat, Slice

Seed = int | float | str | bytes
_LARGEST_WINDOW = 10_000  # A part of a split is shuffled again in windows of at most this many items.


@pipe
class Shuffler(IterDataPipe[T]):
    """Shuffles the items within windows of `buffer_size`. See `IterDataPipe.shuffle`."""

    datapipe: Iterable[T]
    _: KW_ONLY
    buffer_size: int = 10000
    unbatch_level: int = 0

    def __post_init__(self) -> None:
        at_least(1, buffer_size=self.buffer_size)
        if self.unbatch_level:
            self.datapipe = UnBatcher(self.datapipe, self.unbatch_level)

    def _plan(self, setting: Setting) -> Plan:
        upstream = setting.plan(self.datapipe)
        return upstream if setting.shuffle is False else Shuffle.of(upstream, self.buffer_size, setting.number(self))

    def __len__(self) -> int:
        return len_of(self.datapipe)


@pipe
class Header(IterDataPipe[T]):
    """Gives the first `limit` items. See `IterDataPipe.header`."""

    source_datapipe: Iterable[T]
    limit: int | None = 10

    def __post_init__(self) -> None:
        at_least(0, limit=self.limit)

    def _plan(self, setting: Setting) -> Plan:
        upstream = setting.plan(self.source_datapipe)
        return upstream if self.limit is None else Slice(upstream, 0, self.limit, anew=True)

    def __len__(self) -> int:
        """Its limit, if the input has no length."""
        if self.limit is None:
            return len_of(self.source_datapipe)
        try:
            return min(len_of(self.source_datapipe), self.limit)
        except TypeError:
            return self.limit


@pipe
class Cycler(IterDataPipe[T]):
    """Gives all the items several times. See `IterDataPipe.cycle`."""

    source_datapipe: Iterable[T]
    count: int | None = None

    def __post_init__(self) -> None:
        at_least(0, count=self.count)

    def _plan(self, setting: Setting) -> Plan:
        return Repeat(setting.plan(self.source_datapipe), self.count)

    def __len__(self) -> int:
        if self.count is None:
            raise TypeError("A pipe that cycles without end has no length.")
        return self.count * len_of(self.source_datapipe)


@pipe
class LengthSetter(IterDataPipe[T]):
    """States the length of a pipe. See `IterDataPipe.set_length`."""

    source_datapipe: Iterable[T]
    length: int

    def __post_init__(self) -> None:
        at_least(0, length=self.length)

    def _plan(self, setting: Setting) -> Plan:
        return setting.plan(self.source_datapipe)

    def __len__(self) -> int:
        return self.length


@functools.lru_cache(4)
def _lots(weights: tuple[float, ...], total: int, seed: Seed) -> NDArray[np.int16]:
    """The part of each item: drawn by what the parts still lack. It is torchdata's split for the same seed."""
    rng = random.Random(seed)
    lots = np.empty(total, np.int16)
    parts = range(len(weights))
    lacking = [weight * total / sum(weights) for weight in weights]
    for number in range(total):
        lots[number] = part = rng.choices(parts, lacking)[0]
        lacking[part] -= 1
        if lacking[part] < 0:
            lacking[part] = 0
            lacking = [share * (total - number - 1) / (sum(lacking) or 1) for share in lacking]
    return lots


@pipe
class _SplitPart(IterDataPipe[T]):
    source_datapipe: Iterable[T]
    weights: tuple[float, ...]
    total_length: int
    seed: Seed
    number: int

    @functools.cached_property
    def _chosen(self) -> NDArray[np.bool_]:
        return _lots(self.weights, self.total_length, self.seed) == self.number

    def _mine(self, items: Iterable[object], before: int) -> Iterator[object]:
        chosen = self._chosen.data
        for number, item in enumerate(items, before):
            if number == self.total_length:
                raise ValueError(f"random_split has more items than its total_length of {self.total_length}.")
            if chosen[number]:
                yield item

    def _plan(self, setting: Setting) -> Plan:
        """A shuffle before it must not move items between the parts, so it is frozen, and the part shuffled again."""
        upstream = setting.apart().but(frozen=True).plan(self.source_datapipe)
        name = f"random_split, part {self.number} of {list(self.weights)}"
        identity = StepIdentity("random_split", part=self.number, weights=list(self.weights))
        part = Numbered(Pinned(upstream, derive(repr(self.seed))), name, identity, self._mine)
        sizes = [step.shuffling.buffer_size for step in upstream.walk() if isinstance(step, Shuffle)]
        if not sizes or setting.shuffle is False:
            return part
        return Shuffle.of(part, min(max(sizes), _LARGEST_WINDOW), setting.number(self))

    def __len__(self) -> int:
        return int(np.count_nonzero(self._chosen))


class RandomSplitter(IterDataPipe[T]):
    """Divides the items at random among several pipes. See `IterDataPipe.random_split`."""

    def __new__(
        cls,
        source_datapipe: Iterable[T],
        weights: Mapping[K, float],
        seed: Seed,
        total_length: int | None = None,
        target: K | None = None,
    ) -> Any:
        if seed is None or min(weights.values()) < 0 or not sum(weights.values()):
            raise ValueError(f"random_split needs a seed, and weights that are not negative, not {dict(weights)}.")
        if target is not None and target not in weights:
            raise KeyError(f"The target {target!r} is not one of {list(weights)}.")
        try:
            total = len_of(source_datapipe) if total_length is None else total_length
        except TypeError:
            raise TypeError("random_split needs total_length=, since its input has no length.") from None
        parts = [_SplitPart(source_datapipe, tuple(weights.values()), total, seed, n) for n in range(len(weights))]
        return parts if target is None else parts[list(weights).index(target)]
