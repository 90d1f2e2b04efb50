"""torch's dataset classes. Our loader gathers a batch from them in one step, however they are nested."""

from __future__ import annotations

import copy
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.utils.data as stock
from torch.utils.data import ChainDataset, Dataset, IterableDataset, StackDataset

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
_Transform = Callable[[Any], object]
_SHOWN_PARTS = 8


def _with_transform(dataset: Any, transform: _Transform | None) -> Any:
    """A copy of the dataset, and of any subsets and joins around it, in which only the transform differs."""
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


class Subset(stock.Subset[T]):
    """The samples of `dataset` at `indices`."""

    def __repr__(self) -> str:
        return f"{type(self).__name__} of {len(self):,} samples from {self.dataset!r}"

    def with_transform(self, transform: _Transform | None) -> Subset[T]:
        """The same samples under another transform. The dataset and its other subsets stay as they are.

        >>> train, val = random_split(ImageFolder("photos", augment), [0.9, 0.1])
        >>> val = val.with_transform(plain)
        """
        return _with_transform(self, transform)


class ConcatDataset(stock.ConcatDataset[T]):
    """Datasets end to end."""

    def __repr__(self) -> str:
        parts = [*map(repr, self.datasets[:_SHOWN_PARTS]), *["..."] * (len(self.datasets) > _SHOWN_PARTS)]
        return textwrap.indent("\n".join([f"{type(self).__name__} of {len(self):,} samples", *parts]), "    ").lstrip()


def random_split(
    dataset: Dataset[T],
    lengths: Sequence[int | float],
    generator: torch.Generator | None = torch.default_generator,
) -> list[Subset[T]]:
    """torch's split, as subsets that have `with_transform`. `lengths` are counts or fractions."""
    return [Subset(dataset, part.indices) for part in stock.random_split(dataset, lengths, generator)]
