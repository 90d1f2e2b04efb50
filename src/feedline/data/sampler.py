"""torch's samplers, with orders held in arrays, and a sampler that groups by length."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.utils.data as stock
from numpy.typing import ArrayLike
from torch.utils.data import BatchSampler, Sampler, SequentialSampler

from feedline.core.batch import Indices
from feedline.core.keys import draw_seed

__all__ = [
    "BatchSampler",
    "LengthGroupedSampler",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "SubsetRandomSampler",
    "WeightedRandomSampler",
]

_MULTINOMIAL_LIMIT = 2**24  # The most weights that `torch.multinomial` takes.
_BATCHES_PER_SORT = 50
_LISTED = 4096


def each(order: Indices) -> Iterator[int]:
    """The indices as Python's ints, made a few at a time: a list of them all takes five times the memory."""
    return itertools.chain.from_iterable(order[at : at + _LISTED].tolist() for at in range(0, len(order), _LISTED))


def permutation(size: int, generator: torch.Generator | None) -> Indices:
    """torch's `randperm`, on the CPU whatever the default device is."""
    return torch.randperm(size, generator=generator, device="cpu").numpy()


def weighted_order(weights: torch.Tensor, count: int, replacement: bool, generator: torch.Generator | None) -> Indices:
    """The draws of `torch.multinomial`. For more weights than that takes, other draws of the same distribution."""
    weights = weights.cpu()
    if len(weights) <= _MULTINOMIAL_LIMIT:
        return torch.multinomial(weights, count, replacement, generator=generator).numpy()
    if not (weights.min() >= 0 and 0 < weights.sum() < torch.inf):
        raise ValueError("The weights must be finite, none may be negative, and one at least must be positive.")
    if replacement:
        totals = weights.cumsum(0)
        draws = 1 - torch.rand(count, generator=generator, dtype=torch.float64, device="cpu")
        return torch.searchsorted(totals, draws * totals[-1]).numpy()
    if count > weights.count_nonzero():
        raise ValueError(f"Cannot draw {count} samples without replacement: fewer than that have any weight.")
    # Each sample arrives after an exponential wait at the rate of its weight. The first to arrive are the draw.
    return (weights / torch.empty_like(weights).exponential_(generator=generator)).topk(count).indices.numpy()


def grouped_order(lengths: Indices, batch_size: int, generator: torch.Generator | None) -> Indices:
    """Shuffle, sort by length within runs of batches, and shuffle the batches. The short batch stays last."""
    order = permutation(len(lengths), generator)
    whole = order[: len(order) // batch_size * batch_size]
    run = np.arange(len(whole)) // (batch_size * _BATCHES_PER_SORT)
    batches = whole[np.lexsort((lengths[whole], run))].reshape(-1, batch_size)
    whole[:] = batches[permutation(len(batches), generator)].ravel()
    return order


def as_lengths(lengths: ArrayLike, batch_size: int) -> Indices:
    """The lengths as an array. It raises ValueError if they or the batch size cannot be used."""
    array = np.asarray(lengths)
    if array.ndim != 1 or array.dtype.kind not in "iuf":
        raise ValueError("lengths must hold one number for each sample.")
    if batch_size <= 0:
        raise ValueError(f"batch_size must be positive, not {batch_size}.")
    return array


class RandomSampler(stock.RandomSampler):
    """As torch's, with the same order. The usual shuffle is drawn once and kept as an array, to save memory."""

    def __iter__(self) -> Iterator[int]:
        if self.generator is None and not self.replacement and self.num_samples <= len(self.data_source):
            generator = torch.Generator().manual_seed(draw_seed())
            yield from each(permutation(len(self.data_source), generator)[: self.num_samples])
        else:
            yield from super().__iter__()


class SubsetRandomSampler(stock.SubsetRandomSampler):
    """The given indices in a random order, which is the same as torch's."""

    def __iter__(self) -> Iterator[int]:
        indices = self.indices
        for place in each(permutation(len(indices), self.generator)):
            yield indices[place]


class WeightedRandomSampler(stock.WeightedRandomSampler):
    """As torch's, and also for more than 2^24 weights."""

    def __iter__(self) -> Iterator[int]:
        yield from each(weighted_order(self.weights, self.num_samples, self.replacement, self.generator))


class LengthGroupedSampler(Sampler[int]):
    """A random order in which each `batch_size` samples in a row have similar lengths, so batches need little padding.

    >>> sampler = LengthGroupedSampler([len(text) for text in texts], batch_size=32)
    >>> loader = DataLoader(texts, batch_size=32, sampler=sampler, collate_fn=PadCollate())
    """

    def __init__(self, lengths: Sequence[int], batch_size: int, generator: torch.Generator | None = None) -> None:
        self.lengths = as_lengths(lengths, batch_size)
        self.batch_size = batch_size
        self.generator = generator

    def __iter__(self) -> Iterator[int]:
        yield from each(grouped_order(self.lengths, self.batch_size, self.generator))

    def __len__(self) -> int:
        return len(self.lengths)
