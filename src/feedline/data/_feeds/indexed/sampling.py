"""How a loader gets its indices, and which samplers' orders we can draw at once."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeGuard, TypeVar

import numpy as np
import torch
import torch.utils.data as stock

from feedline.core.batch import Indices
from feedline.core.digest import digest
from feedline.data import distributed
from feedline.data import sampler as ours
from feedline.data._feeds.hooks import has_hooks
from feedline.data._loader.feed import SamplerIdentity
from feedline.data._loader.settings import Settings

S = TypeVar("S")
# What states call each known sampler. A subclass stands before its base.
_SAVED_NAMES: dict[str, type] = {
    "DistributedWeightedSampler": distributed.DistributedWeightedSampler,
    "DistributedLengthGroupedSampler": distributed.DistributedLengthGroupedSampler,
    "DistributedSampler": stock.DistributedSampler,
    "LengthGroupedSampler": ours.LengthGroupedSampler,
    "RandomSampler": stock.RandomSampler,
    "SequentialSampler": stock.SequentialSampler,
    "SubsetRandomSampler": stock.SubsetRandomSampler,
    "WeightedRandomSampler": stock.WeightedRandomSampler,
}
_BLOCK = 1 << 16
_MOST_DRAWS = 1 << 27  # A RandomSampler with more than this is meant to be endless, and is iterated.


def iterates_as(sampler: object, kind: type[S], *others: type[S]) -> TypeGuard[S]:
    """Whether it is one of these kinds, and gives its indices as that kind does."""
    return not has_hooks(sampler) and any(
        isinstance(sampler, each) and getattr(type(sampler), "__iter__") is getattr(each, "__iter__")  # noqa: B009
        for each in (kind, *others)
    )


class LongDraw:
    """A random order that is longer than its dataset, or has repeats. It is drawn as its slices are read, in turn."""

    def __init__(self, count: int, draw_block: Callable[[], Indices]) -> None:
        self._count, self._draw_block = count, draw_block
        self._start, self._block = 0, np.empty(0, np.int64)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, span: slice) -> Indices:
        start, stop, _ = span.indices(self._count)
        parts = [self._block[start - self._start : stop - self._start]]
        while (end := self._start + len(self._block)) < stop:
            self._start, self._block = end, self._draw_block()
            if start < end + len(self._block):
                parts.append(self._block[max(start - end, 0) : stop - end])
        return np.concatenate(parts)


WholeOrder = Indices | range | LongDraw
# A sampler's whole order, from the generator that it is to use and the number of ranks that began the pass.
Draw = Callable[[torch.Generator | None, int], WholeOrder]


def _random(sampler: stock.RandomSampler, generator: torch.Generator | None, world: int) -> WholeOrder:
    size, count = len(sampler.data_source), sampler.num_samples
    if sampler.replacement:
        block = (min(count, _BLOCK),)
        return LongDraw(count, lambda: torch.randint(size, block, generator=generator, device="cpu").numpy())
    if count > size > 0:
        return LongDraw(count, lambda: ours.permutation(size, generator))
    return ours.permutation(size, generator)[:count]


def _known_draw(sampler: object) -> Draw | None:
    if type(sampler) is distributed.DealtSampler and (inner := _known_draw(sampler.sampler)) is not None:
        return lambda generator, _: sampler.share(inner(generator, 1)[:])
    if iterates_as(sampler, stock.SequentialSampler):
        return lambda *_: range(len(sampler.data_source))
    if iterates_as(sampler, stock.RandomSampler, ours.RandomSampler):
        # With the user's generator, any other kind draws from it all through the epoch.
        one_draw = not sampler.replacement and sampler.num_samples == len(sampler.data_source)
        known = one_draw or (sampler.generator is None and sampler.num_samples <= _MOST_DRAWS)
        return functools.partial(_random, sampler) if known else None
    if iterates_as(sampler, stock.SubsetRandomSampler, ours.SubsetRandomSampler):
        if len(sampler.indices) == 0 or not isinstance(sampler.indices[0], int | np.integer):
            return None
        return lambda draws, _: np.asarray(sampler.indices, np.int64)[ours.permutation(len(sampler.indices), draws)]
    if iterates_as(sampler, stock.WeightedRandomSampler, ours.WeightedRandomSampler):
        return lambda draws, _: ours.weighted_order(sampler.weights, sampler.num_samples, sampler.replacement, draws)
    if iterates_as(sampler, ours.LengthGroupedSampler):
        return lambda generator, _: ours.grouped_order(sampler.lengths, sampler.batch_size, generator)
    if iterates_as(sampler, stock.DistributedSampler, distributed.DistributedSampler):
        known = distributed.has_usual_size(sampler)
        return (lambda _, world: distributed.whole_order(sampler, world)) if known else None
    return None


@dataclass(frozen=True)
class Sampling:
    sampler: Any
    batch_size: int | None  # None: each item of the sampler is one job as it is.
    drop_last: bool
    batched: bool  # Whether a job is a list of indices.
    batcher: stock.BatchSampler | None = None  # Set where we do its work.

    @classmethod
    def of(cls, settings: Settings | stock.DataLoader[object]) -> Sampling:
        batches = settings.batch_sampler
        if iterates_as(batches, stock.BatchSampler):
            return cls(batches.sampler, batches.batch_size, batches.drop_last, True, batches)
        return cls(settings.sampler if batches is None else batches, None, False, batches is not None)

    def next_size(self) -> int:
        """Unless it drops the last batch, torch's `BatchSampler` reads its size anew for each."""
        return (self.batch_size or 1) if self.batcher is None or self.drop_last else self.batcher.batch_size

    @property
    def draw(self) -> Draw | None:
        return None if self.batched and self.batch_size is None else _known_draw(self.sampler)

    @property
    def drawing(self) -> Any:
        """The sampler whose seed or generator decides the order."""
        return self.sampler.sampler if type(self.sampler) is distributed.DealtSampler else self.sampler

    @property
    def distributed(self) -> stock.DistributedSampler[int] | None:
        """The sampler that splits by rank, if there is one."""
        dealt = type(self.sampler) is distributed.DealtSampler  # Its own is one order for all ranks.
        found = () if dealt else (self.sampler, getattr(self.sampler, "sampler", None))
        return next((sampler for sampler in found if isinstance(sampler, stock.DistributedSampler)), None)

    @property
    def split(self) -> tuple[int, int] | None:
        """The number of this rank's share and the number of shares, where a sampler says."""
        for sampler in (self.sampler, getattr(self.sampler, "sampler", None)):
            for names in (("rank", "num_replicas"), ("process_index", "num_processes")):
                rank, world = (getattr(sampler, name, None) for name in names)
                if isinstance(rank, int | np.integer) and isinstance(world, int | np.integer):
                    return int(rank), int(world)
        return None

    @property
    def seeded(self) -> stock.DistributedSampler[int] | None:
        """The sampler whose `seed` a state must bring back, if there is one."""
        return self.drawing if isinstance(self.drawing, stock.DistributedSampler) else self.distributed

    @property
    def elastic(self) -> bool:
        """Whether the order over all ranks is the same however many there are."""
        grouped = isinstance(self.sampler, distributed.DistributedLengthGroupedSampler)
        return self.distributed is self.sampler and self.draw is not None and not grouped

    def identity(self) -> SamplerIdentity:
        sampler = self.drawing
        if self.draw is None:
            return {"class": type(sampler).__name__, "batch_size": self.batch_size}
        settings = [getattr(sampler, name, None) for name in ("shuffle", "replacement", "batch_size")]
        arrays = [np.asarray(getattr(sampler, name, ())) for name in ("indices", "lengths")]
        size = len(sampler.dataset) if self.distributed else len(sampler)
        return {
            "kind": next(name for name, kind in _SAVED_NAMES.items() if isinstance(sampler, kind)),
            "dealt_in": None if sampler is self.sampler else self.batch_size,
            "settings": digest([settings, arrays, getattr(sampler, "weights", None), size])[:8],
        }
