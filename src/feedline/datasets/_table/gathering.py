"""Take rows from an array in many chunks, at a cost that depends only on the rows taken.

Arrow's own `take` first joins all the chunks, which copies the column and overflows past 2 GB.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np
import pyarrow as pa

from feedline.core.batch import Indices
from feedline.core.deferred import Deferred, has_torch
from feedline.core.memory import buffers

gather = Deferred("feedline.kernels.gather")  # Numba takes as long to import as all else that a table needs.

_NARROW_LIMIT = 2**31 - 1
_preloads = ContextVar("preloads", default=True)


class _TooLarge(Exception):
    """The result needs 64-bit offsets, and its type has 32."""


def _addresses(chunks: list[pa.Array], number: int) -> np.ndarray:
    return np.array([buffer.address if (buffer := chunk.buffers()[number]) else 0 for chunk in chunks], np.int64)


class _Layout:
    """Where one level of a type lies in each chunk."""

    def __init__(self, chunks: list[pa.Array], kind: pa.DataType) -> None:
        self.kind, self.children = kind, list[_Layout]()
        starts, types = np.array([chunk.offset for chunk in chunks], np.int64), pa.types
        nulls = not types.is_null(kind) and any(chunk.null_count for chunk in chunks)
        self.validity = np.stack([_addresses(chunks, 0), starts], 1) if nulls else None
        self.wide = types.is_large_list(kind) or types.is_large_string(kind) or types.is_large_binary(kind)
        self.limits = self.values = self.offsets = self.bits = None
        if types.is_struct(kind):
            self.children = [_Layout([chunk.field(n) for chunk in chunks], field.type) for n, field in enumerate(kind)]
        elif types.is_fixed_size_list(kind):
            self.children = [
                _Layout([chunk.values[chunk.offset * kind.list_size :] for chunk in chunks], kind.value_type)
            ]
        elif types.is_boolean(kind):
            self.bits = np.stack([_addresses(chunks, 1), starts], 1)
        elif types.is_list(kind) or types.is_large_list(kind):
            self.offsets = _addresses(chunks, 1) + starts * (8 if self.wide else 4)
            self.children = [_Layout([chunk.values for chunk in chunks], kind.value_type)]
            self.limits = np.array([len(chunk.values) for chunk in chunks], np.int64)
        elif self.wide or types.is_string(kind) or types.is_binary(kind):
            self.offsets = _addresses(chunks, 1) + starts * (8 if self.wide else 4)
            self.values = _addresses(chunks, 2)
            self.limits = np.array([len(chunk.buffers()[2] or b"") for chunk in chunks], np.int64)
        elif types.is_primitive(kind) or types.is_decimal(kind) or types.is_fixed_size_binary(kind):
            self.values = None if types.is_null(kind) else _addresses(chunks, 1) + starts * kind.byte_width
        else:
            raise NotImplementedError

    def _copy_bits(self, runs: Indices, bitmaps: Indices, count: int) -> pa.Buffer:
        bits = np.zeros((count + 7) // 8, np.uint8)
        gather.copy_bits(runs, bitmaps, bits)
        return pa.py_buffer(bits)

    def _copy_values(self, runs: Indices, width: int, count: int) -> pa.Buffer:
        out = buffers.empty((count * width,), np.uint8)
        gather.copy_values(runs, self.values, width, out)
        return pa.py_buffer(out)

    def take(self, runs: Indices, count: int) -> pa.Array:
        parts = [None if self.validity is None else self._copy_bits(runs, self.validity, count)]
        inner, total = runs, count
        if self.offsets is not None:
            offsets, inner = np.empty(count + 1, np.int64), np.empty_like(runs)
            total = gather.follow_offsets(runs, self.offsets, self.wide, self.limits, offsets, inner)
            if total < 0:
                raise ValueError("The Arrow data is damaged: its offsets point outside its values.")
            if total > _NARROW_LIMIT and not self.wide:
                raise _TooLarge
            parts.append(pa.py_buffer(offsets if self.wide else offsets.astype(np.int32)))
        elif isinstance(self.kind, pa.FixedSizeListType):
            inner = runs * (1, self.kind.list_size, self.kind.list_size)
            total = count * self.kind.list_size
        if self.values is not None:
            parts.append(self._copy_values(inner, self.kind.byte_width if self.offsets is None else 1, total))
        elif self.bits is not None:
            parts.append(self._copy_bits(runs, self.bits, count))
        children = [child.take(inner, total) for child in self.children]
        return pa.Array.from_buffers(self.kind, count, parts, children=children or None)


class Gatherer:
    def __init__(self, data: pa.ChunkedArray) -> None:
        self._chunks = [chunk for chunk in data.chunks if len(chunk)]  # Holding them keeps the addresses valid.
        self._edges = np.cumsum([0, *map(len, self._chunks)])
        try:
            self._layout: _Layout | None = _Layout(self._chunks, data.type)
        except NotImplementedError:  # Maps, unions and the like go row by row.
            self._layout = None

    def take(self, indices: Indices) -> list[pa.Array]:
        """One array, unless the rows are too large for one. The indices must be in range."""
        runs = np.empty((len(indices), 3), np.int64)
        gather.find_rows(self._edges, indices, runs)
        if self._layout is None:
            return [pa.concat_arrays([self._chunks[chunk].slice(row, 1) for chunk, row, _ in runs.tolist()])]
        try:
            return [self._layout.take(runs, len(runs))]
        except _TooLarge:
            return [*self.take(indices[: len(indices) // 2]), *self.take(indices[len(indices) // 2 :])]


@functools.cache
def _load_kernels() -> None:
    Gatherer(pa.chunked_array([["a", None]])).take(np.zeros(1, np.int64))


def _before_fork() -> None:
    """Any fork of a process that has torch may start a loader's workers, so the kernels are loaded first.

    Otherwise each worker would take a third of a second to load them, in every epoch.
    """
    if has_torch() and _preloads.get():
        _load_kernels()


@contextlib.contextmanager
def forking_without_kernels() -> Iterator[None]:
    """For workers that start only once, and so gain nothing by inheriting kernels that they may never need."""
    token = _preloads.set(False)
    try:
        yield
    finally:
        _preloads.reset(token)


os.register_at_fork(before=_before_fork)
