"""Collate large samples as they are made.

Each array is copied to the batch buffer while it is still in the processor's cache, and its memory then serves the
next sample. Stacking at the end would move every byte through main memory twice.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch

from feedline.core.batch import Array, ArrayBatch, Batch, Form, Record, Rows
from feedline.core.memory import buffers

_LARGE = 32 << 10


def _layout(value: object) -> tuple[Form, tuple[int, ...], object] | None:
    """The form, shape and dtype that the rows of a column must share. None for a value that is not a plain array."""
    if type(value) is np.ndarray:
        return ("numpy", value.shape, value.dtype) if value.dtype.kind in "biufc" and value.dtype.isnative else None
    if type(value) is not torch.Tensor or not value.is_cpu or value.layout != torch.strided:
        return None
    is_special = value.requires_grad or value.is_nested or value.is_quantized
    return None if is_special else ("tensor", value.shape, value.dtype)


def fields_of(sample: object) -> Collection[Any]:
    """The values of a tuple or a dict. Anything else is its own one field."""
    if type(sample) is dict:
        return sample.values()
    return sample if type(sample) is tuple else (sample,)


def _is_large(value: Array) -> bool:
    return _layout(value) is not None and value.nbytes >= _LARGE


def has_large_arrays(sample: object) -> bool:
    """Whether the sample is a large array, or a tuple or dict that holds one."""
    return any(map(_is_large, fields_of(sample)))


def _column(value: Array, count: int) -> Array:
    shape = (count, *value.shape)
    if isinstance(value, np.ndarray):
        return buffers.empty(shape, value.dtype)
    leased = buffers.empty_tensor(shape, value.dtype)
    return value.new_empty(shape) if leased is None else leased


def stack(first: Any, rest: Iterator[Any], count: int) -> Batch:
    """A batch of `count` samples. If they turn out to differ, it is a plain list of them."""
    kind, names = type(first), list(first) if type(first) is dict else None
    layouts = [_layout(value) if _is_large(value) else None for value in fields_of(first)]
    columns: list[Any] = [
        _column(value, count) if layout else [] for value, layout in zip(fields_of(first), layouts, strict=True)
    ]

    def batch(rows: int) -> Batch:
        parts = [
            ArrayBatch(c[:rows], layout[0]) if layout else Rows(c) for c, layout in zip(columns, layouts, strict=True)
        ]
        return Record(parts, names) if kind in (tuple, dict) else parts[0]

    for row in range(count):
        sample = next(rest) if row else first
        values = fields_of(sample)
        alike = type(sample) is kind and len(values) == len(layouts) and (names is None or list(sample) == names)
        if not alike or any(layout and _layout(value) != layout for value, layout in zip(values, layouts, strict=True)):
            return Rows([*batch(row).rows(), sample, *rest])
        for value, column, layout in zip(values, columns, layouts, strict=True):
            if layout:
                column[row] = value
            else:
                column.append(value)
        sample, values, value = None, (), None  # So that the next sample can have this one's memory.
    return batch(count)
