"""Tables of training data, in place of Hugging Face `datasets`."""

import importlib
from typing import TYPE_CHECKING, Any

from feedline.datasets._build.writer import disable_caching, enable_caching, is_caching_enabled
from feedline.datasets._column import Column
from feedline.datasets._combining import concatenate_datasets, interleave_datasets
from feedline.datasets._loading import load_dataset, load_from_disk
from feedline.datasets._progress import disable_progress_bars, enable_progress_bars
from feedline.datasets.dataset import Dataset, DatasetDict
from feedline.datasets.features import (
    Array2D,
    Array3D,
    Array4D,
    Array5D,
    Audio,
    ClassLabel,
    Features,
    Image,
    LargeList,
    List,
    Sequence,
    Value,
)
from feedline.datasets.info import DatasetInfo, Split

if TYPE_CHECKING:
    from feedline.datasets.iterable import IterableDataset
    from feedline.datasets.iterable_dict import IterableDatasetDict

__all__ = [
    "Array2D",
    "Array3D",
    "Array4D",
    "Array5D",
    "Audio",
    "ClassLabel",
    "Column",
    "Dataset",
    "DatasetDict",
    "DatasetInfo",
    "Features",
    "Image",
    "IterableDataset",
    "IterableDatasetDict",
    "LargeList",
    "List",
    "Sequence",
    "Split",
    "Value",
    "concatenate_datasets",
    "disable_caching",
    "disable_progress_bars",
    "enable_caching",
    "enable_progress_bars",
    "interleave_datasets",
    "is_caching_enabled",
    "load_dataset",
    "load_from_disk",
]

_STREAMS = {"IterableDataset": "iterable", "IterableDatasetDict": "iterable_dict"}


def __getattr__(name: str) -> Any:
    """A stream is one of torch's datasets, so its module waits until it is asked for."""
    if name not in _STREAMS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_STREAMS[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
