"""Datasets made of datasets. No row is copied."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeGuard, overload

import numpy as np

from feedline.core.deferred import Deferred
from feedline.datasets._build.columns import end_to_end, side_by_side
from feedline.datasets._formats.formatting import Format
from feedline.datasets._io.disk import Saved
from feedline.datasets._table import selection
from feedline.datasets.dataset import Dataset
from feedline.datasets.info import DatasetInfo

if TYPE_CHECKING:
    from feedline.datasets.iterable import IterableDataset

streams = Deferred("feedline.datasets._iterable_combining")


def _are_tables(datasets: Sequence[object]) -> TypeGuard[Sequence[Dataset]]:
    """False if they are all streams. A mixture raises."""
    if datasets and all(isinstance(dataset, Dataset) for dataset in datasets):
        return True
    if datasets and all(isinstance(dataset, streams.IterableDataset) for dataset in datasets):
        return False
    kinds = [type(dataset).__name__ for dataset in datasets]
    raise ValueError(f"Expected some Datasets or some IterableDatasets, not {kinds}. Of a dict, pick a split.")


def _common_format(parts: Sequence[Saved]) -> Format:
    """As in `datasets`, formats are the same if they choose the same columns, by naming them or by naming none."""
    first, *others = (
        dataclasses.replace(format, columns=tuple(sorted(table.views if format.columns is None else format.columns)))
        for table, format, _, _ in parts
    )
    return parts[0].format if all(format == first for format in others) else Format()


@overload
def concatenate_datasets(
    dsets: Sequence[Dataset], info: DatasetInfo | None = ..., split: str | None = ..., axis: int = ...
) -> Dataset: ...
@overload
def concatenate_datasets(
    dsets: Sequence[IterableDataset], info: DatasetInfo | None = ..., split: str | None = ..., axis: int = ...
) -> IterableDataset: ...
def concatenate_datasets(
    dsets: Sequence[Dataset | IterableDataset], info: DatasetInfo | None = None, split: str | None = None, axis: int = 0
) -> Dataset | IterableDataset:
    """Join datasets end to end, or with `axis=1` side by side. The format is kept if they all have the same.

    >>> len(concatenate_datasets([dataset, dataset]))
    8
    """
    if axis not in (0, 1):
        raise ValueError(f"axis must be 0 or 1, not {axis}.")
    if not _are_tables(dsets):
        return streams.concatenated(dsets, axis, info, split)
    saved = [dataset.as_saved() for dataset in dsets]
    table = (side_by_side if axis else end_to_end)([part.table for part in saved])
    format = _common_format(saved)
    return Dataset.from_saved(saved[0]._replace(table=table, format=format, info=info or saved[0].info, split=split))


@overload
def interleave_datasets(
    datasets: Sequence[Dataset],
    probabilities: Sequence[float] | None = ...,
    seed: int | None = ...,
    info: DatasetInfo | None = ...,
    split: str | None = ...,
    stopping_strategy: str = ...,
) -> Dataset: ...
@overload
def interleave_datasets(
    datasets: Sequence[IterableDataset],
    probabilities: Sequence[float] | None = ...,
    seed: int | None = ...,
    info: DatasetInfo | None = ...,
    split: str | None = ...,
    stopping_strategy: str = ...,
) -> IterableDataset: ...
def interleave_datasets(
    datasets: Sequence[Dataset | IterableDataset],
    probabilities: Sequence[float] | None = None,
    seed: int | None = None,
    info: DatasetInfo | None = None,
    split: str | None = None,
    stopping_strategy: str = "first_exhausted",
) -> Dataset | IterableDataset:
    """Take rows from the datasets in turn, or by lot with these `probabilities`.

    It stops when one runs out, or with "all_exhausted" when each has, starting the short ones over. With
    "all_exhausted_without_replacement" each row comes once.
    """
    selection.check_mix(len(datasets), probabilities, stopping_strategy)
    if not _are_tables(datasets):
        return streams.interleaved(datasets, probabilities, seed, stopping_strategy, info, split)
    joined = concatenate_datasets(datasets, info, split)
    return joined.select(
        selection.interleaved(np.array(list(map(len, datasets))), probabilities, seed, stopping_strategy)
    )
