"""In place of `torch.utils.data` and torchdata's `StatefulDataLoader`."""

from typing import Any

import torch.utils.data
from torch.utils.data import default_convert, get_worker_info

from feedline.core.collate import default_collate
from feedline.data.dataloader import DataLoader, StatefulDataLoader
from feedline.data.dataset import (
    ChainDataset,
    ConcatDataset,
    Dataset,
    IterableDataset,
    StackDataset,
    Subset,
    TensorDataset,
    random_split,
)
from feedline.data.distributed import (
    DistributedLengthGroupedSampler,
    DistributedSampler,
    DistributedWeightedSampler,
)
from feedline.data.padding import PadCollate, Padded
from feedline.data.sampler import (
    BatchSampler,
    LengthGroupedSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

__all__ = [
    "BatchSampler",
    "ChainDataset",
    "ConcatDataset",
    "DataLoader",
    "Dataset",
    "DistributedLengthGroupedSampler",
    "DistributedSampler",
    "DistributedWeightedSampler",
    "IterableDataset",
    "LengthGroupedSampler",
    "PadCollate",
    "Padded",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "StackDataset",
    "StatefulDataLoader",
    "Subset",
    "SubsetRandomSampler",
    "TensorDataset",
    "WeightedRandomSampler",
    "default_collate",
    "default_convert",
    "get_worker_info",
    "random_split",
]


def __getattr__(name: str) -> Any:
    """The rest of torch's public names are torch's own."""
    if name in torch.utils.data.__all__:
        return getattr(torch.utils.data, name)
    raise AttributeError(f"module 'feedline.data' has no attribute {name!r}")
