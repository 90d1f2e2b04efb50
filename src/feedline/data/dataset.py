"""torch's dataset classes. Our loader gathers a batch from them in one step, however they are nested."""

from __future__ import annotations

import copy
import itertools
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.utils.data as stock
from torch.utils.data import ChainDataset, Dataset, IterableDataset, StackDataset

from feedline.core.indexed import behaves_as, in_range

__all__ = [
    "ChainDataset",
    "ConcatDataset",
    "Dataset",
    "IterableDataset",
    "StackDataset",
    "Subset",
    "TensorDataset",
    "random_split",
]

T = TypeVar("T")
_FEW = 8  # Fewer samples than this are quicker to index one by one.


def _is_ours(method: Any) -> bool:
    return str(getattr(method, "__module__", None)).startswith("feedline.")


def batch_getter(dataset: Any) -> Callable[[Any], Any] | None:
    """Its `__getitems__`, unless a wrapper's `__getattr__` has found one of ours, which would bypass the wrapper."""
    many = getattr(dataset, "__getitems__", None)
    return None if _is_ours(many) and getattr(many, "__self__", dataset) is not dataset else many


def _samples_of(dataset: Any, indices: list[int]) -> list[Any]:
    """In one step if the dataset is ours. Another's `__getitems__` may return a finished batch instead."""
    if behaves_as(dataset, stock.Subset):
        return _samples_of(dataset.dataset, [dataset.indices[index] for index in indices])
    many = batch_getter(dataset)
    return many(indices) if many and _is_ours(many) else [dataset[index] for index in indices]


def _with_transform(dataset: Any, transform: Callable[[Any], Any] | None) -> Any:
    if isinstance(dataset, stock.Subset):
        changed = copy.copy(dataset)
        changed.dataset = _with_transform(dataset.dataset, transform)
        return changed
    if isinstance(dataset, stock.ConcatDataset):
        joined = copy.copy(dataset)
        joined.datasets = [_with_transform(part, transform) for part in dataset.datasets]
        return joined
    if hasattr(dataset, "with_transform"):
        return dataset.with_transform(transform)
    if not hasattr(dataset, "transform"):
        raise TypeError(f"{type(dataset).__name__} has no `transform` attribute, so there is none to replace.")
    dataset = copy.copy(dataset)
    dataset.transform = transform
    if hasattr(vars(dataset).get("transforms"), "target_transform"):  # Some of torchvision's go through this pair.
        dataset.transforms = copy.copy(dataset.transforms)
        dataset.transforms.transform = transform
    return dataset


class TensorDataset(stock.TensorDataset):
    """Sample `i` is row `i` of each tensor."""

    def __repr__(self) -> str:
        fields = ", ".join(f"{tuple(tensor.shape[1:])} {tensor.dtype}" for tensor in self.tensors)
        return f"{type(self).__name__} of {len(self):,} samples: {fields}"

    def __getitems__(self, indices: list[int]) -> list[Any]:
        plain = type(self).__getitem__ is TensorDataset.__getitem__ and all(
            t.layout == torch.strided for t in self.tensors
        )
        if not plain or len(indices) < _FEW or type(indices[0]) is not int:
            return [self[index] for index in indices]
        if self.tensors[0].nbytes > 4096 * len(self):  # Long rows are better viewed than copied.
            return [self[index] for index in indices]
        rows = torch.from_numpy(np.array(indices))
        return list(zip(*[tensor[rows].unbind() for tensor in self.tensors], strict=True))


class Subset(stock.Subset[T]):
    """The samples of `dataset` at `indices`."""

    def __repr__(self) -> str:
        return f"{type(self).__name__} of {len(self):,} samples from {self.dataset!r}"

    def with_transform(self, transform: Callable[[Any], Any] | None) -> Subset[T]:
        """The same samples under another transform. The dataset and its other subsets stay as they are.

        >>> train, val = random_split(ImageFolder("photos", augment), [0.9, 0.1])
        >>> val = val.with_transform(plain)
        """
        return _with_transform(self, transform)


class ConcatDataset(stock.ConcatDataset[T]):
    """Datasets end to end."""

    def __repr__(self) -> str:
        parts = [*map(repr, self.datasets[:_FEW]), *["..."] * (len(self.datasets) > _FEW)]
        return textwrap.indent("\n".join([f"{type(self).__name__} of {len(self):,} samples", *parts]), "    ").lstrip()

    def __getitems__(self, indices: list[int]) -> list[Any]:
        if (
            type(self).__getitem__ is not ConcatDataset.__getitem__
            or len(indices) < _FEW
            or type(indices[0]) is not int
        ):
            return [self[index] for index in indices]
        samples: list[Any] = [None] * len(indices)
        for part, places, inner in split_among(np.array([0, *self.cumulative_sizes]), np.array(indices)):
            for place, sample in zip(places.tolist(), _samples_of(self.datasets[part], inner.tolist()), strict=True):
                samples[place] = sample
        return samples


def split_among(edges: np.ndarray, indices: np.ndarray) -> list[tuple[int, np.ndarray, np.ndarray]]:
    """For each part that `indices` touch: its number, their places among `indices`, and their indices inside it."""
    indices = in_range(indices, int(edges[-1]))
    parts = edges.searchsorted(indices, "right") - 1
    order = parts.argsort(kind="stable")
    parts = parts[order]
    inner = indices[order] - edges[parts]
    cuts = [0, *(np.flatnonzero(parts[1:] != parts[:-1]) + 1).tolist(), len(parts)]
    return [(int(parts[a]), order[a:b], inner[a:b]) for a, b in itertools.pairwise(cuts)]


def random_split(
    dataset: Dataset[T],
    lengths: Sequence[int | float],
    generator: torch.Generator | None = torch.default_generator,
) -> list[Subset[T]]:
    """torch's split, as subsets that have `with_transform`. `lengths` are counts or fractions."""
    return [Subset(dataset, part.indices) for part in stock.random_split(dataset, lengths, generator)]
