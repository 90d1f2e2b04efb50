"""Opening what the user has named."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeVar

from feedline.datasets import ClassLabel, Dataset, Features, Value, load_dataset, load_from_disk
from feedline.datasets._io import disk

if TYPE_CHECKING:
    from feedline.datasets import IterableDataset

T = TypeVar("T")
_LABEL_NAMES = ("label", "labels", "class", "target")


def open_splits(source: str, split: str | None, config: str | None) -> dict[str, Dataset]:
    if not disk.is_saved(source):
        return load_dataset(source, config) if split is None else {split: load_dataset(source, config, split=split)}
    saved = load_from_disk(source)
    splits = dict(saved) if isinstance(saved, dict) else {saved.split or "train": saved}
    if split is not None and split not in splits:
        raise ValueError(f"There is no split {split!r}. The splits are {list(splits)}.")
    return {name: dataset.with_format(None) for name, dataset in splits.items() if split in (None, name)}


def open_stream(source: str, split: str | None, config: str | None) -> IterableDataset:
    """The split that is named, or else the main one."""
    if disk.is_saved(source):
        return main_split(open_splits(source, split, config)).to_iterable_dataset()
    if split is None:
        return main_split(load_dataset(source, config, streaming=True))
    return load_dataset(source, config, split=split, streaming=True)


def main_split(splits: Mapping[str, T]) -> T:
    return splits["train" if "train" in splits else next(iter(splits))]


def columns_of(features: Features, kind: type) -> list[str]:
    return [name for name, feature in features.items() if isinstance(feature, kind)]


def label_columns(features: Features) -> list[str]:
    """The class labels, or else plain columns that are named like one."""
    plain = [name for name, kind in features.items() if isinstance(kind, Value) and "float" not in kind.dtype]
    return columns_of(features, ClassLabel) or [name for name in plain if name.lower() in _LABEL_NAMES]
