"""Known objects are planned, and others are called.

A dataset of ours plans itself, through `__plan__`. torch's and torchvision's classes are recognised here.
"""

from __future__ import annotations

import functools
import operator
import sys
from typing import Any, TypeGuard

import numpy as np
import torch
import torch.utils.data as stock

from feedline.core.collate import collates_as_stock
from feedline.core.indexed import Indexed, Planning, as_indices, as_it_is_now, behaves_as
from feedline.core.stacking import fields_of
from feedline.data._feeds.indexed.sources import (
    ArraySource,
    ByRows,
    CalledSource,
    ConcatSource,
    Following,
    ListSource,
    StackSource,
    SubsetSource,
)
from feedline.data._loader.protocols import Indexable
from feedline.data.dataset import ConcatDataset, TensorDataset

_PLAIN, _FEW_FIELDS = (bool, int, float, str, bytes), 16
# Labels, weights and small arrays are copied for workers, since a loop may edit them. Large data would cost too much.
_LABEL_BYTES, _SMALL_BYTES = 16, 1 << 20


def _is_dense(data: object) -> TypeGuard[torch.Tensor | np.ndarray]:
    if type(data) is torch.Tensor:
        return data.ndim > 0 and data.layout == torch.strided and not (data.is_nested or data.is_quantized)
    return type(data) is np.ndarray and data.ndim > 0 and data.dtype.kind in "biufc" and data.dtype.isnative


def _plain_bytes(sample: object) -> int | None:
    """The size of a sample that is a number, a string, an array, or a few of those. None for any other."""
    fields = fields_of(sample)
    plain = len(fields) <= _FEW_FIELDS and all(type(field) in _PLAIN or _is_dense(field) for field in fields)
    return sum(getattr(field, "nbytes", 8) for field in fields) if plain else None


def _plan_subset(subset: stock.Subset[object], planning: Planning) -> Indexed | None:
    source, listed = _plan_part(_watched(subset, "dataset", planning), planning), _watched(subset, "indices", planning)
    indices = planning.keep(listed, lambda: as_indices(listed)) if type(listed) in (list, range) else as_indices(listed)
    # User code must get the kind of index that it would get from torch, such as a tensor.
    if indices is None or (isinstance(source, CalledSource) and type(listed[0]) is not int):
        return None
    by_name = type(listed[0]) is not int and getattr(source, "known_as", None) is not None
    picked = SubsetSource(source, indices, CalledSource(subset) if by_name else None)
    picked.listed = listed if planning.live and type(listed) is list else None
    return picked


def _plan_rows(data: torch.Tensor | np.ndarray, planning: Planning) -> Indexed:
    if isinstance(data, torch.Tensor):  # Assigning to its `data` moves it to other memory.
        tensor, address = data, data.data_ptr()
        planning.watch(lambda: tensor.data_ptr() == address)
    if planning.collated and not planning.live and data.nbytes <= max(_LABEL_BYTES * len(data), _SMALL_BYTES):
        data = as_it_is_now(data)
    return ArraySource(data, planning.destination)


def _watched(dataset: object, name: str, planning: Planning) -> Any:
    """An attribute that the plan copies. A subset's list is too long to compare, so it is read as it is used."""
    value = getattr(dataset, name)
    planning.watch(lambda: getattr(dataset, name) is value)
    if name != "indices" and type(value) is list:
        items = list(value)
        planning.watch(lambda: len(value) == len(items) and all(map(operator.is_, value, items)))
    return value


def _is_instance(dataset: object, module: str, name: str) -> bool:
    """Whether it is of a library's class, without importing that library."""
    return isinstance(dataset, getattr(sys.modules.get(module), name, ()))


def _plan_known(dataset: Any, planning: Planning) -> Indexed | None:
    if hasattr(type(dataset), "__plan__"):
        return dataset.__plan__(planning)
    if type(dataset) in (list, tuple, range) and dataset and (size := _plain_bytes(dataset[0])) is not None:
        return ListSource(
            as_it_is_now(dataset) if planning.collated and not planning.live else dataset, planning.collated, size
        )
    if _is_dense(dataset):
        return _plan_rows(dataset, planning)
    if behaves_as(dataset, TensorDataset) or behaves_as(dataset, stock.TensorDataset):
        tensors = _watched(dataset, "tensors", planning)
        dense = tensors and all(map(_is_dense, tensors))
        return StackSource([_plan_rows(tensor, planning) for tensor in tensors]) if dense else None
    if behaves_as(dataset, stock.Subset):
        return _plan_subset(dataset, planning)
    if behaves_as(dataset, ConcatDataset) or behaves_as(dataset, stock.ConcatDataset):
        parts = _watched(dataset, "datasets", planning)
        return ConcatSource(
            [_plan_part(part, planning) for part in parts], _watched(dataset, "cumulative_sizes", planning)
        )
    if behaves_as(dataset, stock.StackDataset):
        parts = _watched(dataset, "datasets", planning)
        if isinstance(parts, dict):
            return StackSource([_plan_part(part, planning) for part in parts.values()], list(parts))
        return StackSource([_plan_part(part, planning) for part in parts])
    if _is_instance(dataset, "datasets.arrow_dataset", "Dataset"):
        from feedline.datasets._io.hf import plan_theirs

        return plan_theirs(dataset, planning)
    if _is_instance(dataset, "torchvision.datasets", "VisionDataset"):
        try:
            from feedline.vision.datasets.foreign import plan_torchvision
        except ImportError:  # Without the `vision` extra, it runs as written.
            return None
        return plan_torchvision(dataset, planning)
    return None


def _plan_part(dataset: Indexable[object], planning: Planning) -> Indexed:
    source = _plan_known(dataset, planning)
    return CalledSource(dataset, planning.collated) if source is None else source


def _plan_in_worker(dataset: Indexable[object], planning: Planning) -> Indexed:
    planning.live = True  # User code that has changed the dataset once will do so again.
    return plan(dataset, planning.restart())


def plan(dataset: Indexable[object], planning: Planning) -> Indexed:
    own_collators = planning.collated and not collates_as_stock()
    source = _plan_part(dataset, planning)
    if own_collators:
        source = CalledSource(dataset) if type(source) is CalledSource else ByRows(source)
    planning.calls_user_code = bool(source.traits().user_code)
    if planning.live or isinstance(source, CalledSource) or (planning.collated and not planning.calls_user_code):
        return source
    return Following(source, planning.is_current, functools.partial(_plan_in_worker, dataset, planning))
