"""Datasets made of datasets. No row is copied."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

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

D = TypeVar("D", Dataset, "IterableDataset")
streams = Deferred("feedline.datasets._iterable_combining")


def _check_kinds(datasets: Sequence[object]) -> None:
    kind = Dataset if datasets and isinstance(datasets[0], Dataset) else streams.IterableDataset
    if not (datasets and all(isinstance(dataset, kind) for dataset in datasets)):
        kinds = [type(dataset).__name__ for dataset in datasets]
        raise ValueError(f"Expected some Datasets or some IterableDatasets, not {kinds}. Of a dict, pick a split.")


def _common_format(parts: Sequence[Saved]) -> Format:
    """As in `datasets`, formats are the same if they choose the same columns, by naming them or by naming none."""
    first, *others = (
        dataclasses.replace(format, columns=tuple(sorted(table.views if format.columns is None else format.columns)))
        for table, format, _, _ in parts
    )
    return parts[0].format if all(format == first for format in others) else Format()


def concatenate_datasets(
    dsets: Sequence[D], info: DatasetInfo | None = None, split: str | None = None, axis: int = 0
) -> D:
    """Join datasets end to end, or with `axis=1` side by side. The format is kept if they all have the same.

    >>> len(concatenate_datasets([dataset, dataset]))
    8
    """
    if axis not in (0, 1):
        raise ValueError(f"axis must be 0 or 1, not {axis}.")
    _check_kinds(dsets)
    if not isinstance(dsets[0], Dataset):
        return streams.concatenated(dsets, axis, info, split)
    saved = [dataset.as_saved() for dataset in dsets]
    table = (side_by_side if axis else end_to_end)([part.table for part in saved])
    format = _common_format(saved)
    return Dataset.from_saved(saved[0]._replace(table=table, format=format, info=info or saved[0].info, split=split))


def interleave_datasets(
    datasets: Sequence[D],
    probabilities: Sequence[float] | None = None,
    seed: int | None = None,
    info: DatasetInfo | None = None,
    split: str | None = None,
    stopping_strategy: str = "first_exhausted",
) -> D:
    """Take rows from the datasets in turn, or by lot with these `probabilities`.

    It stops when one runs out, or with "all_exhausted" when each has, starting the short ones over. With
    "all_exhausted_without_replacement" each row comes once.
    """
    selection.check_mix(len(datasets), probabilities, stopping_strategy)
    _check_kinds(datasets)
    if not isinstance(datasets[0], Dataset):
        return streams.interleaved(datasets, probabilities, seed, stopping_strategy, info, split)
    joined = concatenate_datasets(datasets, info, split)
    order = selection.interleaved(np.array(list(map(len, datasets))), probabilities, seed, stopping_strategy)
    return joined.select(order)
