"""Tables of training data, in place of Hugging Face `datasets`."""

from feedline.datasets.building import disable_caching, enable_caching, is_caching_enabled
from feedline.datasets.column import Column
from feedline.datasets.combining import concatenate_datasets, interleave_datasets
from feedline.datasets.dataset import Dataset
from feedline.datasets.dataset_dict import DatasetDict, IterableDatasetDict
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
from feedline.datasets.iterable import IterableDataset
from feedline.datasets.loading import load_dataset, load_from_disk
from feedline.datasets.progress import disable_progress_bars, enable_progress_bars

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
