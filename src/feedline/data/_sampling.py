"""How a loader gets its indices, and which samplers' orders we can draw at once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.utils.data as stock

from feedline.core.batch import Indices
from feedline.core.digest import digest
from feedline.data import distributed
from feedline.data import sampler as ours
from feedline.data._hooks import has_hooks

Draw = Callable[[Any, torch.Generator | None], Indices | range]
_MOST_DRAWS = 1 << 27  # A RandomSampler with more than this is meant to be endless, and is iterated.


def iterates_as(sampler: Any, *kinds: type) -> bool:
    return not has_hooks(sampler) and any(
        isinstance(sampler, kind) and getattr(type(sampler), "__iter__") is getattr(kind, "__iter__")  # noqa: B009
        for kind in kinds
    )


def _random(sampler: Any, generator: torch.Generator | None) -> Indices:
    size, count = len(sampler.data_source), sampler.num_samples
    if sampler.replacement:
        return torch.randint(size, (count,), generator=generator, device="cpu").numpy()
    rounds = [ours.permutation(size, generator) for _ in range(-(-count // size))]
    return (rounds[0] if len(rounds) == 1 else np.concatenate(rounds))[:count]


def _known_draw(sampler: Any) -> Draw | None:
    if type(sampler) is distributed.DealtSampler and (inner := _known_draw(sampler.sampler)) is not None:
        return lambda dealt, generator: dealt.share(inner(dealt.sampler, generator))
    if iterates_as(sampler, stock.SequentialSampler):
        return lambda sampler, _: range(len(sampler.data_source))
    if iterates_as(sampler, stock.RandomSampler, ours.RandomSampler):
        # With the user's generator, any other kind draws from it all through the epoch.
        one_draw = not sampler.replacement and sampler.num_samples == len(sampler.data_source)
        return _random if one_draw or (sampler.generator is None and sampler.num_samples <= _MOST_DRAWS) else None
    if iterates_as(sampler, stock.SubsetRandomSampler, ours.SubsetRandomSampler):
        if len(sampler.indices) == 0 or not isinstance(sampler.indices[0], int | np.integer):
            return None
        return lambda s, generator: np.asarray(s.indices, np.int64)[ours.permutation(len(s.indices), generator)]
    if iterates_as(sampler, stock.WeightedRandomSampler, ours.WeightedRandomSampler):
        return lambda s, generator: ours.weighted_order(s.weights, s.num_samples, s.replacement, generator)
    if iterates_as(sampler, ours.LengthGroupedSampler):
        return lambda s, generator: ours.grouped_order(s.lengths, s.batch_size, generator)
    if iterates_as(sampler, stock.DistributedSampler, distributed.DistributedSampler) and distributed.has_usual_size(
        sampler
    ):
        return lambda sampler, _: distributed.whole_order(sampler)
    return None


@dataclass(frozen=True)
class Sampling:
    sampler: Any
    batch_size: int | None  # None: each item of the sampler is one job as it is.
    drop_last: bool
    batched: bool  # Whether a job is a list of indices.

    @classmethod
    def of(cls, loader: Any) -> Sampling:
        batches = loader.batch_sampler
        if iterates_as(batches, stock.BatchSampler):
            return cls(batches.sampler, batches.batch_size, batches.drop_last, True)
        return cls(loader.sampler if batches is None else batches, None, False, batches is not None)

    @property
    def draw(self) -> Draw | None:
        return None if self.batched and self.batch_size is None else _known_draw(self.sampler)

    @property
    def drawing(self) -> Any:
        """The sampler whose seed or generator decides the order."""
        return self.sampler.sampler if type(self.sampler) is distributed.DealtSampler else self.sampler

    @property
    def distributed(self) -> Any:
        """The sampler that splits by rank, if there is one."""
        dealt = type(self.sampler) is distributed.DealtSampler  # Its own is one order for all ranks.
        found = () if dealt else (self.sampler, getattr(self.sampler, "sampler", None))
        return next((sampler for sampler in found if isinstance(sampler, stock.DistributedSampler)), None)

    @property
    def seeded(self) -> Any:
        """The sampler whose `seed` a state must bring back, if there is one."""
        return self.drawing if isinstance(self.drawing, stock.DistributedSampler) else self.distributed

    @property
    def elastic(self) -> bool:
        """Whether the order over all ranks is the same however many there are."""
        grouped = isinstance(self.sampler, distributed.DistributedLengthGroupedSampler)
        return self.distributed is self.sampler and self.draw is not None and not grouped

    def identity(self) -> str:
        sampler = self.drawing
        if self.draw is None:
            return f"{type(sampler).__name__} in batches of {self.batch_size}"
        kind = next(k for k in type(sampler).__mro__ if k.__module__.startswith(("torch.", "feedline.")))
        settings = [getattr(sampler, name, None) for name in ("shuffle", "replacement", "batch_size")]
        arrays = [np.asarray(getattr(sampler, name, ())) for name in ("indices", "lengths")]
        size = len(sampler.dataset) if self.distributed else len(sampler)
        dealt = "" if sampler is self.sampler else f", dealt in batches of {self.batch_size}"
        return f"{kind.__name__}{dealt} {digest([settings, arrays, getattr(sampler, 'weights', None), size])[:8]}"
