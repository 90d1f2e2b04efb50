"""torch's collation, into leased buffers and with errors that name the field."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.core.memory import buffers
from feedline.core.torch_private import Collator, collate_fn_map, stock_collate, stock_collators

_NUMERIC = frozenset("biufc")
_STOCK_KINDS = {*stock_collators, str, bytes, (np.bool_, np.number, np.object_)}  # The keys of torch's table.
_CHECKED_BYTES = 512  # Checking smaller tensors one by one costs more than a leased buffer saves.


def default_collate(batch: Sequence[object]) -> Any:
    """Turn a list of samples into a batch, exactly as `torch.utils.data.default_collate` does.

    >>> default_collate([(1, "a"), (2, "b")])
    [tensor([1, 2]), ('a', 'b')]
    """
    try:
        return _collate(batch)
    except Exception as error:
        reason = _fault(batch, "sample")
        if reason is None:
            raise
        kind = next(
            (kind for kind in (TypeError, KeyError, IndexError, ValueError) if isinstance(error, kind)), RuntimeError
        )
        raise kind(f"Cannot collate this batch: {reason}. Make the samples alike, or pass a collate_fn.") from error


def collates_as_stock() -> bool:
    """Whether tensors, arrays, numbers and their containers collate as torch has it. Users can change its table."""
    same = all(collate_fn_map.get(kind) in (stock, _FASTER[stock]) for kind, stock in stock_collators.items())
    return same and not any(issubclass(container, kind) for kind in collate_fn_map for container in (dict, list, tuple))


def _collate(batch: Sequence[Any]) -> object:
    first = batch[0]
    kind = type(first)
    collator = collate_fn_map.get(kind)  # Users extend torch's table, and their entries come first.
    if collator is not None:
        return _FASTER.get(collator, collator)(batch, collate_fn_map=collate_fn_map)
    plain = collate_fn_map.keys() <= _STOCK_KINDS  # An added entry, such as `Mapping`, may take in these types.
    if plain and kind is dict:
        return {key: _collate([sample[key] for sample in batch]) for key in first}
    if plain and (kind is tuple or kind is list):
        if len(set(map(len, batch))) > 1:
            raise RuntimeError("the samples differ in length")
        return [_collate(field) for field in zip(*batch, strict=True)]
    table = {key: _FASTER.get(collator, collator) for key, collator in collate_fn_map.items()}
    return stock_collate(batch, collate_fn_map=table)


def stack_tensors(batch: Sequence[torch.Tensor], collate_fn_map: object = None) -> torch.Tensor:
    """`torch.stack`, into a leased buffer where the tensors are large and plain. torch passes the unused argument."""
    first = batch[0]
    if first.is_nested or first.layout != torch.strided:
        return stock_collators[torch.Tensor](batch)  # It raises, and says what to do.
    out = None
    large = first.nbytes >= _CHECKED_BYTES and first.nbytes * len(batch) >= buffers.SMALL
    if large and type(first) is torch.Tensor and not first.is_quantized:
        dtype = first.dtype
        if all(type(t) is torch.Tensor and t.dtype is dtype and t.is_cpu and not t.requires_grad for t in batch):
            out = buffers.empty_tensor((len(batch), *first.shape), dtype)
    return torch.stack(tuple(batch), out=out)


def _stack_arrays(batch: Sequence[NDArray[np.generic]], collate_fn_map: object = None) -> torch.Tensor:
    dtype, shape = batch[0].dtype, batch[0].shape
    if dtype.kind not in _NUMERIC:
        raise TypeError(f"arrays of type {dtype} have no tensor form")
    if not all(type(array) is np.ndarray and array.dtype == dtype and array.shape == shape for array in batch):
        return stack_tensors([torch.as_tensor(array) for array in batch])
    if batch[0].nbytes * len(batch) < buffers.SMALL:
        return torch.as_tensor(np.array(batch, order="C"))  # As in torch, it goes to the default device.
    out = buffers.empty((len(batch), *shape), dtype)
    for row, array in enumerate(batch):
        out[row] = array
    return torch.as_tensor(out)


def _numbers(dtype: type, stock: Collator) -> Collator:
    """A collator for Python's numbers that goes through NumPy, which converts a list faster than torch does."""

    def collate(batch: Sequence[float], collate_fn_map: object = None) -> torch.Tensor:
        try:
            array = np.array(batch)
        except (RuntimeError, TypeError, ValueError):  # torch takes more, such as tensors among the numbers.
            return stock(batch)
        return torch.as_tensor(array) if array.dtype == dtype else stock(batch)

    return collate


_FASTER: dict[object, Collator] = {
    stock_collators[torch.Tensor]: stack_tensors,
    stock_collators[np.ndarray]: _stack_arrays,
    stock_collators[int]: _numbers(np.int64, stock_collators[int]),
    stock_collators[float]: _numbers(np.float64, stock_collators[float]),
}


def _form(value: object) -> str:
    """What all samples must have in common at this place, in words for an error message."""
    if isinstance(value, np.ndarray) or (isinstance(value, torch.Tensor) and not value.is_nested):
        return f"shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"keys {sorted(map(str, value))}"
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return f"length {len(value)}"
    return "a number" if isinstance(value, int | float | np.number | np.bool_) else f"type {type(value).__name__}"


def _fault(batch: Sequence[Any], field: str) -> str | None:
    """What keeps `batch` from being collated, or None if we cannot tell."""
    if len(batch) == 0:
        return None
    first, form = batch[0], _form(batch[0])
    for number, value in enumerate(batch):
        if _form(value) != form:
            return f"{field} has {form} at item 0 of the batch, but {_form(value)} at item {number}"
    if form.startswith(("keys", "length")):
        keys = first if isinstance(first, Mapping) else range(len(first))
        faults = (_fault([sample[key] for sample in batch], f"{field}[{key!r}]") for key in keys)
        return next(filter(None, faults), None)
    if isinstance(first, np.ndarray) and first.dtype.kind not in _NUMERIC:
        return f"{field} is an array of {first.dtype}, which has no tensor form"
    return None if isinstance(first, tuple(collate_fn_map)) else f"{field} has {form}, which has no tensor form"
