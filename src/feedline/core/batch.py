"""Batches on their way through the engine: columns where we made the samples, a list where user code did."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline.core.deferred import Deferred, torch
from feedline.core.memory import buffers

Indices = NDArray[np.int64]
Array: TypeAlias = "NDArray[np.generic] | torch.Tensor"
Form = Literal["tensor", "numpy", "python"]  # What the user is to get for numbers: tensors, arrays, or Python's own.
_collation = Deferred("feedline.core.collate")


class Batch(ABC):
    """Some samples that have not been collated yet. They can be given out one by one, or collated as a whole."""

    __slots__ = ()

    @abstractmethod
    def rows(self) -> list[Any]:
        """The samples, as indexing the dataset gives them."""

    @abstractmethod
    def cut(self, start: int, stop: int) -> Batch:
        """Some consecutive samples, without a copy."""

    def collate(self) -> Any:
        """What `default_collate(self.rows())` gives."""
        return _collation.default_collate(self.rows())

    def merge(self, parts: Sequence[Self], places: Sequence[Indices]) -> Batch | None:
        """Merge `parts`, which are all of this type, column by column. None if they do not line up."""
        return None


class Rows(Batch):
    """Samples of any kind, in a list."""

    __slots__ = ("samples",)

    def __init__(self, samples: list[Any]) -> None:
        self.samples = samples

    def rows(self) -> list[Any]:
        return self.samples

    def cut(self, start: int, stop: int) -> Batch:
        return Rows(self.samples[start:stop])


class ArrayBatch(Batch):
    """Samples along the first axis of an array. `form` is what one sample is: a tensor, an array or a number."""

    __slots__ = ("data", "form")

    def __init__(self, data: Array, form: Form = "tensor") -> None:
        self.data = data  # It is a tensor only where NumPy has no such type or device.
        self.form = form

    def rows(self) -> list[Any]:
        if self.form == "tensor":
            return list(self.collate().unbind())
        return list(self.data) if self.form == "numpy" else self.data.tolist()

    def cut(self, start: int, stop: int) -> Batch:
        return ArrayBatch(self.data[start:stop], self.form)

    def collate(self) -> Any:
        if not isinstance(self.data, np.ndarray):
            return self.data
        # torch collates arrays and numbers onto the default device, and leaves tensors where they are.
        return torch.from_numpy(self.data) if self.form == "tensor" else torch.as_tensor(self.data)

    def _layout(self) -> tuple[object, ...]:
        return self.form, type(self.data), self.data.dtype, self.data.shape[1:], self.data.device

    def merge(self, parts: Sequence[Self], places: Sequence[Indices]) -> Batch | None:
        if any(part._layout() != self._layout() for part in parts):
            return None
        shape = (sum(map(len, places)), *self.data.shape[1:])
        data = self.data
        out: Any = buffers.empty(shape, data.dtype) if isinstance(data, np.ndarray) else data.new_empty(shape)
        for part, place in zip(parts, places, strict=True):
            out[place] = part.data
        return ArrayBatch(out, self.form)


class Record(Batch):
    """Samples that are tuples, or dicts if there are `names`, with one batch for each field."""

    __slots__ = ("fields", "names")

    def __init__(self, fields: Sequence[Batch], names: Sequence[str] | None = None) -> None:
        self.fields = fields
        self.names = names

    def rows(self) -> list[tuple[object, ...]] | list[dict[str, object]]:
        samples = zip(*[field.rows() for field in self.fields], strict=True)
        if self.names is None:
            return list(samples)
        return list(map(dict, map(zip, itertools.repeat(self.names), samples)))

    def cut(self, start: int, stop: int) -> Batch:
        return Record([field.cut(start, stop) for field in self.fields], self.names)

    def collate(self) -> dict[str, object] | list[object]:
        try:
            fields = [field.collate() for field in self.fields]
        except (KeyError, RuntimeError, TypeError):
            fields = None
        if fields is None:
            return super().collate()  # It fails too, but can name the field.
        if self.names is not None:
            return dict(zip(self.names, fields, strict=True))
        if Rows not in map(type, self.fields):
            return fields
        # Strings collate to the sequence that holds them, which for a field of a tuple is a tuple.
        unchanged = [field is getattr(part, "samples", None) for field, part in zip(fields, self.fields, strict=True)]
        return [tuple(field) if same else field for field, same in zip(fields, unchanged, strict=True)]

    def merge(self, parts: Sequence[Self], places: Sequence[Indices]) -> Batch | None:
        if any(part.names != self.names or len(part.fields) != len(self.fields) for part in parts):
            return None
        columns = zip(*[part.fields for part in parts], strict=True)
        return Record([merge(column, places) for column in columns], self.names)


def merge(parts: Sequence[Batch], places: Sequence[Indices]) -> Batch:
    """One batch in which the samples of `parts[i]` stand at `places[i]`. Each part's places ascend."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if all(type(part) is type(first) for part in parts) and (merged := first.merge(parts, places)) is not None:
        return merged
    samples: list[object] = [None] * sum(map(len, places))
    for part, place in zip(parts, places, strict=True):
        for position, sample in zip(place.tolist(), part.rows(), strict=True):
            samples[position] = sample
    return Rows(samples)
