"""Every use of torch's private names, so that a new release of torch is checked in one place."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import torch
from torch.nn.modules import module as _module
from torch.utils.data import dataloader as _dataloader
from torch.utils.data._utils import collate as _collate
from torch.utils.data._utils import worker as _worker
from torch.utils.data.datapipes import datapipe as _datapipe

T = TypeVar("T")
Collator = Callable[..., torch.Tensor]  # It takes the samples, and torch's table as the keyword `collate_fn_map`.
WorkerInfo = _worker.WorkerInfo
stock_collate = _collate.collate
collate_fn_map = _collate.default_collate_fn_map
stock_collators: dict[type, Collator] = {
    torch.Tensor: _collate.collate_tensor_fn,
    np.ndarray: _collate.collate_numpy_array_fn,
    int: _collate.collate_int_fn,
    float: _collate.collate_float_fn,
}
share_seed_between_ranks = _dataloader._share_dist_seed


def set_worker_info(info: WorkerInfo | None) -> None:
    """Make `torch.utils.data.get_worker_info()` return `info` in this process."""
    _worker._worker_info = info


def unwrap_pipe(dataset: object) -> Any:
    """The pipe that the user gave to a loader, which torch's constructor wraps."""
    while isinstance(dataset, _datapipe._DataPipeSerializationWrapper):
        dataset = vars(dataset)["_datapipe"]
    return dataset


def index_sampler_of(loader: _dataloader.DataLoader[T]) -> tuple[Iterable[object], bool]:
    """What torch's iterator would take its indices from, and whether that gives batches. A subclass can change both."""
    return loader._index_sampler, loader._auto_collation


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling the module runs any forward hook, its own or a global one."""
    everywhere = _module._global_forward_hooks or _module._global_forward_pre_hooks
    return bool(module._forward_hooks or module._forward_pre_hooks or everywhere)


def wraps_no_memory(tensor: torch.Tensor) -> bool:
    """Whether this is a subclass, such as a DTensor, whose data is not simply its storage."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
