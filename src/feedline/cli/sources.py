"""Opening what the user has named."""

from __future__ import annotations

from typing import Any

from feedline.datasets import ClassLabel, Features, Value, load_dataset, load_from_disk
from feedline.datasets._io import disk

_LABEL_NAMES = ("label", "labels", "class", "target")


def open_splits(source: str, split: str | None, config: str | None, streaming: bool = False) -> dict[str, Any]:
    if not disk.is_saved(source):
        found = load_dataset(source, config, split=split, streaming=streaming)
        return dict(found) if split is None else {split: found}
    saved = load_from_disk(source)
    splits = dict(saved) if isinstance(saved, dict) else {saved.split or "train": saved}
    if split is not None and split not in splits:
        raise ValueError(f"There is no split {split!r}. The splits are {list(splits)}.")
    chosen = {name: dataset.with_format(None) for name, dataset in splits.items() if split in (None, name)}
    return {name: dataset.to_iterable_dataset() for name, dataset in chosen.items()} if streaming else chosen


def main_split(splits: dict[str, Any]) -> Any:
    return splits["train" if "train" in splits else next(iter(splits))]


def columns_of(features: Features, kind: type) -> list[str]:
    return [name for name, feature in features.items() if isinstance(feature, kind)]


def label_columns(features: Features) -> list[str]:
    """The class labels, or else plain columns that are named like one."""
    plain = [name for name in columns_of(features, Value) if "float" not in features[name].dtype]
    return columns_of(features, ClassLabel) or [name for name in plain if name.lower() in _LABEL_NAMES]
