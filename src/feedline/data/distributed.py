"""Samplers that give each rank its share of one order that all ranks agree on.

They all inherit from torch's `DistributedSampler`, which is how frameworks know not to shard them again.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Sized
from typing import Any, Protocol

import numpy as np
import torch
import torch.utils.data as stock

from feedline.core.batch import Indices
from feedline.core.keys import derive
from feedline.core.reshuffled import Reshuffled
from feedline.data.sampler import as_lengths, each, grouped_order, permutation, weighted_order
from feedline.streams.dealing import Dealing

__all__ = ["DistributedLengthGroupedSampler", "DistributedSampler", "DistributedWeightedSampler"]


class SizedSampler(Sized, Protocol):
    """Anything that gives a known number of indices."""

    def __iter__(self) -> Iterator[int]: ...


def _size_of(sampler: stock.DistributedSampler[object]) -> int:
    assert isinstance(sampler.dataset, Sized)  # torch's constructor has taken its length.
    return len(sampler.dataset)


def _order_of(sampler: stock.DistributedSampler[object], epoch: int) -> Indices:
    if isinstance(sampler, DistributedWeightedSampler | DistributedLengthGroupedSampler):
        return sampler.draw(torch.Generator().manual_seed(derive(int(sampler.seed), int(epoch))))
    if not sampler.shuffle:
        return np.arange(_size_of(sampler))
    return permutation(_size_of(sampler), torch.Generator().manual_seed(sampler.seed + epoch))


def whole_order(sampler: stock.DistributedSampler[object], world: int) -> Indices:
    """The order over all of `world` ranks, for one of our samplers or torch's."""
    if not (isinstance(sampler, DistributedSampler) and sampler.reshuffles and sampler.shuffle):
        return _order_of(sampler, sampler.epoch)
    if world == 1 or getattr(sampler, "replacement", False):  # No other rank counts on this one's order.
        return _order_of(sampler, sampler.epoch + sampler.reshuffles)
    # A round is one sample or one batch for each rank. Shuffling whole rounds leaves each rank the same samples.
    order = _order_of(sampler, sampler.epoch)
    width = world * (sampler.batch_size if isinstance(sampler, DistributedLengthGroupedSampler) else 1)
    rounds = order[: len(order) // width * width].reshape(-1, width)
    seed = derive(int(sampler.seed), int(sampler.epoch), sampler.reshuffles)
    rounds[:] = rounds[permutation(len(rounds), torch.Generator().manual_seed(seed))]
    return order


def places(sampler: stock.DistributedSampler[object], size: int, start: int, rank: int) -> range:
    """A rank's places in an order of `size`, from `start` on. Places past the end are padding, and wrap around."""
    world, left = sampler.num_replicas, max(size - start, 0)
    if sampler.drop_last:
        left -= left % world
    elif getattr(sampler, "pad", True):
        left += -left % world
    return range(start + rank, start + left, world)


def has_usual_size(sampler: stock.DistributedSampler[object]) -> bool:
    """Whether `places` describes it. A subclass may set another `total_size`, most often to do without padding."""
    return sampler.total_size == places(sampler, _size_of(sampler), 0, 0).stop


def share(sampler: stock.DistributedSampler[object], order: Indices, start: int = 0) -> Indices:
    """This rank's indices in the order of all ranks, from the place `start` on."""
    mine = places(sampler, len(order), start, sampler.rank)
    return order.take(np.arange(mine.start, mine.stop, mine.step), mode="wrap")


class DistributedSampler(stock.DistributedSampler[int], Reshuffled):
    """As torch's. In our loader it resumes on any number of ranks, and each pass has a new order.

    `set_epoch` deals the samples to the ranks anew. Without it, each rank reshuffles its own share.

    With `pad=False` no sample is repeated to even out the ranks, which is what evaluation needs. Some ranks may then
    take one step fewer, so the loop must not wait for the others at each step.

    >>> loader = DataLoader(dataset, batch_size=32, sampler=DistributedSampler(dataset))
    """

    def __init__(
        self,
        dataset: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        pad: bool = True,
    ) -> None:
        super().__init__(dataset, num_replicas, rank, shuffle, seed, drop_last)
        self.pad = pad
        if not pad and not drop_last:
            self.num_samples = len(places(self, len(dataset), 0, self.rank))
            self.total_size = len(dataset)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "epoch":  # Here, since a subclass's `set_epoch` need not call ours.
            self.note_epoch_set()
        super().__setattr__(name, value)

    def __iter__(self) -> Iterator[int]:
        self.was_read = True
        order = whole_order(self, self.num_replicas)
        padded = order if self.total_size <= len(order) else np.resize(order, self.total_size)
        return each(padded[self.rank : self.total_size : self.num_replicas])


class DistributedWeightedSampler(DistributedSampler):
    """One weighted draw of `num_samples` in all, dealt out to the ranks. By default, as many as there are weights."""

    def __init__(
        self,
        weights: Sequence[float],
        num_samples: int | None = None,
        replacement: bool = True,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        checked = stock.WeightedRandomSampler(
            weights, len(weights) if num_samples is None else num_samples, replacement
        )
        super().__init__(range(checked.num_samples), num_replicas, rank, True, seed, drop_last)
        self.weights = checked.weights
        self.replacement = replacement
        self._count = checked.num_samples

    def draw(self, generator: torch.Generator) -> Indices:
        """One epoch's order for all ranks together."""
        return weighted_order(self.weights, self._count, self.replacement, generator)


class DistributedLengthGroupedSampler(DistributedSampler):
    """Like `LengthGroupedSampler`, with similar lengths on all ranks in each step. `batch_size` is one rank's."""

    def __init__(
        self,
        lengths: Sequence[int],
        batch_size: int,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self.lengths, self.batch_size = as_lengths(lengths, batch_size), batch_size
        super().__init__(self.lengths, num_replicas, rank, True, seed, drop_last)

    def draw(self, generator: torch.Generator) -> Indices:
        """One epoch's order for all ranks together."""
        return grouped_order(self.lengths, self.batch_size * self.num_replicas, generator)


class DealtSampler(stock.Sampler[int]):
    """This rank's batches of an order that all ranks draw alike."""

    def __init__(self, sampler: SizedSampler, dealing: Dealing) -> None:
        self.sampler, self.dealing, self.dealt_from = sampler, dealing, [sampler]
        self.rank, self.num_replicas = dealing.rank, dealing.world
        dealing.note(len(sampler))

    @property
    def generator(self) -> torch.Generator | None:
        return getattr(self.sampler, "generator", None)

    def share(self, order: Sequence[int] | Indices) -> Indices:
        """This rank's indices in the order of all ranks."""
        return np.asarray(order)[self.dealing.places(len(order))]

    def __iter__(self) -> Iterator[int]:
        return each(self.share(list(self.sampler)))

    def __len__(self) -> int:
        return self.dealing.count(len(self.sampler))
