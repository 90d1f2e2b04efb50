"""Batches whose samples are lists, held as all their items end to end."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.core.batch import Array, ArrayBatch, Batch, Form, Indices
from feedline.core.deferred import is_tensor, torch


class Ragged(Batch):
    """Sample `i` is `items[offsets[i] : offsets[i + 1]]`. `form` is as for an `ArrayBatch`."""

    __slots__ = ("form", "items", "offsets")

    def __init__(self, offsets: Indices, items: Batch, form: Form) -> None:
        self.offsets, self.items, self.form = offsets, items, form

    def rows(self) -> list[object]:
        if type(self.items) is ArrayBatch and self.form == "tensor":
            return list(self.items.collate().split(np.diff(self.offsets).tolist()))
        spans = itertools.pairwise(self.offsets.tolist())
        return [columnar(self.items.cut(start, stop), self.form) for start, stop in spans]

    def cut(self, start: int, stop: int) -> Batch:
        offsets = self.offsets[start : stop + 1]
        return lists(offsets - offsets[0], self.items.cut(int(offsets[0]), int(offsets[-1])), self.form)


def lists(offsets: Indices, items: Batch, form: Form) -> Batch:
    """A batch of lists: an `ArrayBatch` if they all have one length, and else a `Ragged`."""
    count = len(offsets) - 1
    if type(items) is ArrayBatch and form != "python":
        length = int(offsets[1]) if count else 0
        if offsets[-1] == count * length and (count < 3 or (offsets[1:] - offsets[:-1] == length).all()):
            return ArrayBatch(items.data.reshape(count, length, *items.data.shape[1:]), form)
    return Ragged(offsets, items, form)


def _can_stack(rows: Sequence[Array]) -> bool:
    first = rows[0]
    return all(type(row) is type(first) and row.shape == first.shape and row.dtype == first.dtype for row in rows)


def columnar(batch: Batch, form: Form) -> Any:
    """A batch as one value: an array if its samples stack, and else a list. For NumPy, that list is an array too."""
    if type(batch) is ArrayBatch:
        if batch.form == "python":
            return batch.rows()
        return batch.data if batch.form == "numpy" else batch.collate()
    rows = batch.rows()
    if form == "python" or not rows:
        return rows
    if (is_tensor(rows[0]) or isinstance(rows[0], np.ndarray | np.generic)) and _can_stack(rows):
        return torch.stack(rows) if form == "tensor" else np.stack(rows)
    if form == "tensor":
        return rows
    return np.array(rows) if all(type(row) is str for row in rows) else np.fromiter(rows, object, len(rows))
