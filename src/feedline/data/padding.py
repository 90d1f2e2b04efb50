"""Collation for sequences of different lengths."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from feedline.core.batch import ArrayBatch, Batch, Indices, Record
from feedline.core.collate import default_collate
from feedline.core.memory import buffers
from feedline.core.ragged import Ragged


class Padded(NamedTuple):
    """Sequences padded to one length, and the length that each really has."""

    values: torch.Tensor
    lengths: torch.Tensor


def _is_sequence(value: object) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.ndim > 0
    return isinstance(value, list) and (not value or isinstance(value[0], int | float | np.number))


class PadCollate:
    """Like `default_collate`, but each sequence becomes `Padded(values, lengths)`.

    A sequence is a tensor, an array or a list of numbers, and is padded along its first axis. `fields` names the
    keys or positions to pad, if not all. `value` is the padding, or one for each field.

    >>> PadCollate()([{"ids": [5, 6, 7], "label": 0}, {"ids": [8], "label": 1}])
    {'ids': Padded(values=tensor([[5, 6, 7], [8, 0, 0]]), lengths=tensor([3, 1])), 'label': tensor([0, 1])}
    """

    def __init__(
        self,
        value: float | Mapping[Any, float] = 0,
        *,
        fields: Sequence[Hashable] | None = None,
        side: Literal["right", "left"] = "right",
        multiple_of: int = 1,
    ) -> None:
        if side not in ("right", "left") or multiple_of < 1:
            raise ValueError(
                f'side must be "right" or "left" and multiple_of positive, not {side!r} and {multiple_of}.'
            )
        self.value, self.side, self.multiple_of = value, side, multiple_of
        self.fields = [fields] if isinstance(fields, str) else fields

    def __call__(self, batch: Sequence[object]) -> Any:
        first = batch[0]
        if isinstance(first, Mapping | tuple):
            self._check_fields(list(first) if isinstance(first, Mapping) else list(range(len(first))))
        return self._collate(batch, None)

    def from_columns(self, batch: Batch, field: Hashable = None) -> object:
        """What calling it on `batch.rows()` gives, without making the rows."""
        if type(batch) is Record:
            keys: list[Hashable] = list(range(len(batch.fields)) if batch.names is None else batch.names)
            if field is None:
                self._check_fields(keys)
            parts = [
                self.from_columns(part, key if field is None else field)
                for key, part in zip(keys, batch.fields, strict=True)
            ]
            return parts if batch.names is None else dict(zip(keys, parts, strict=True))
        if type(batch) is ArrayBatch and (batch.data.ndim == 1 or not self._pads(field)):
            return batch.collate()
        if type(batch) is ArrayBatch:
            rows = batch.collate()
            return self._pad(rows.flatten(0, 1), np.full(len(rows), rows.shape[1]), field)
        if type(batch) is Ragged and type(batch.items) is ArrayBatch and batch.form != "python" and self._pads(field):
            return self._pad(batch.items.collate(), np.diff(batch.offsets), field)
        return self(batch.rows()) if field is None else self._collate(batch.rows(), field)

    def _check_fields(self, present: Sequence[Hashable]) -> None:
        named = [*(self.fields or ()), *(self.value if isinstance(self.value, Mapping) else ())]
        if unknown := [field for field in named if field not in present]:
            raise KeyError(f"PadCollate was given the fields {unknown}, but a sample has {present}.")

    def _pads(self, field: Hashable) -> bool:
        return self.fields is None or field is None or field in self.fields

    def _collate(self, batch: Sequence[Any], field: Hashable) -> Any:
        first = batch[0]
        if _is_sequence(first) and self._pads(field):
            try:
                return self._pad(_concatenate(batch), np.fromiter(map(len, batch), np.int64, len(batch)), field)
            except (RuntimeError, TypeError, ValueError) as error:
                raise ValueError(
                    f"Cannot pad {'the samples' if field is None else f'the field {field!r}'}: {error}"
                ) from error
        if isinstance(first, Mapping):
            return {key: self._collate([s[key] for s in batch], key if field is None else field) for key in first}
        if isinstance(first, tuple):
            columns = enumerate(zip(*batch, strict=True))
            parts = [self._collate(column, number if field is None else field) for number, column in columns]
            return type(first)(*parts) if hasattr(first, "_fields") else parts
        return default_collate(batch)

    def _pad(self, flat: torch.Tensor, lengths: Indices, field: Hashable) -> Padded:
        """`flat` holds the sequences end to end."""
        width = -(-int(lengths.max()) // self.multiple_of) * self.multiple_of
        value = self.value.get(field, 0) if isinstance(self.value, Mapping) else self.value
        columns = np.arange(width, dtype=np.int32)
        real = (columns if self.side == "right" else columns[::-1]) < lengths.astype(np.int32)[:, None]
        shape = (len(lengths), width, *flat.shape[1:])
        if flat.is_cpu and not flat.requires_grad and flat.dtype is not torch.bfloat16:  # NumPy's masks are faster.
            out = buffers.empty(shape, flat.numpy().dtype)
            out.fill(value)
            out[real] = flat.numpy()
            return Padded(torch.from_numpy(out), torch.from_numpy(lengths))
        mask = torch.from_numpy(real).to(flat.device)
        return Padded(flat.new_full(shape, value).index_put((mask,), flat), torch.from_numpy(lengths))


def _concatenate(batch: Sequence[Any]) -> torch.Tensor:
    filled = [sequence for sequence in batch if len(sequence)] or [batch[0]]  # An empty list has no type to go by.
    if isinstance(filled[0], torch.Tensor):
        return torch.cat(filled)
    if isinstance(filled[0], np.ndarray):
        return torch.from_numpy(np.concatenate(filled))
    flat = torch.from_numpy(np.array(list(itertools.chain.from_iterable(filled)) or np.empty(0, np.int64)))
    return flat.to(torch.get_default_dtype()) if flat.is_floating_point() else flat
