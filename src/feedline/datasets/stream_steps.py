"""The steps of a table stream that know about columns: `map`, `filter` and `pack`."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from feedline.core.stream import Chunks, Context, Cursor
from feedline.datasets.applying import Call
from feedline.datasets.casting import make_lists
from feedline.datasets.encoding import check_columns
from feedline.datasets.features import List, from_type
from feedline.datasets.formatting import Format, is_media
from feedline.datasets.piece import Piece
from feedline.datasets.source import TableSource
from feedline.storage.types import is_list, is_number, list_parts
from feedline.streams.plan import Local

_WARM_UP = 1024  # Until this row units are small, so that a short stream reaches every worker and starts soon.
_AWAITED = 64  # The fewest calls of a coroutine function to have under way together.


@dataclass
class _TableFunction:
    call: Call
    format: Format

    @property
    def rowwise(self) -> bool:
        return not (self.call.batched or self.call.with_indices)

    def unit(self, index: int, sample: Piece) -> int:
        rows = 16 if index < _WARM_UP or any(map(is_media, sample.features.values())) else 256
        size = self.call.batch_size if self.call.batched else 1
        return max(rows // size, _AWAITED if self.call.is_async else 1) * size

    def _source(self, piece: Piece) -> TableSource:
        format = self.format
        if self.call.input_columns is not None:
            format = dataclasses.replace(format, columns=tuple(piece.check(self.call.input_columns)))
        return piece.source(format)


@dataclass
class Filter(_TableFunction):
    name, keeps_count, keeps_columns = "filter", False, True

    def compute(self, piece: Piece, index: int) -> np.ndarray:
        return self.call.keep(self._source(piece), range(len(piece)), index)

    def merge(self, piece: Piece, keep: np.ndarray) -> Piece:
        return piece if keep.all() else piece.pick(np.flatnonzero(keep))


@dataclass
class Map(_TableFunction):
    """What the function returns stays as the objects that it is, unless there are `features`."""

    drop_last_batch: bool

    keeps_columns = False

    @property
    def name(self) -> str:
        return f"map in batches of {self.call.batch_size}" if self.call.batched else "map"

    @property
    def keeps_count(self) -> bool:
        return not self.call.batched

    def compute(self, piece: Piece, index: int) -> list[tuple[range, Piece, set[str]]]:
        results = []
        length = len(piece) - (len(piece) % self.call.batch_size if self.drop_last_batch and self.call.batched else 0)
        if length == 0:
            return []
        for span, written, dropped in self.call.results(self._source(piece), range(length), index):
            made = Piece({}, {}, check_columns(written, "the result of map") if written else len(span))
            for name, cells in written.items():
                arrow = isinstance(cells, pa.Array | pa.ChunkedArray)
                made = made.updated(
                    Piece.of(pa.table({name: cells}), {name: from_type(cells.type)})
                    if arrow
                    else Piece.of_objects({name: cells}, len(cells))
                )
            declared = {name: feature for name, feature in (self.call.features or {}).items() if name in written}
            results.append((span, made.cast(declared) if declared else made, dropped))
        return results

    def merge(self, piece: Piece, results: list[tuple[range, Piece, set[str]]]) -> Piece:
        parts = []
        for span, made, dropped in results:
            gone = {*self.call.remove_columns, *dropped}
            kept = piece.cut(span.start, span.stop).only([name for name in piece.columns if name not in gone])
            parts.append(kept.updated(made))
        merged, features = Piece.join(parts) if parts else piece.cut(0, 0), self.call.features
        if features is None or not parts:
            return merged
        merged = merged.cast({n: f for n, f in features.items() if merged.features.get(n) != f})
        return merged.only({**features, **merged.features})


def _tokens(piece: Piece, name: str) -> tuple[np.ndarray, np.ndarray] | None:
    """The lengths of a column's sequences and all their items, or None if it does not hold sequences of numbers."""
    cells = piece.columns[name]
    if type(cells) is list and not isinstance(cells[0], list | tuple | np.ndarray | torch.Tensor):
        return None
    array = (piece.only([name]).block().table[0] if type(cells) is list else cells).combine_chunks()
    if not is_list(array.type) or not (is_number(array.type.value_type) or pa.types.is_null(array.type.value_type)):
        return None
    offsets, values = list_parts(array)
    if array.null_count or values.null_count:
        raise ValueError(f"The column {name!r} has a null, which cannot be packed.")
    return np.diff(offsets), values.to_numpy() if len(values) else np.empty(0, np.int32)


@dataclass(frozen=True, eq=False)
class Pack(Local):
    """A cursor is that of the chunk which holds the first token not yet given, and that token's place in it."""

    length: int
    columns: Sequence[str]
    drop_last: bool

    def describe(self) -> str:
        return f"pack to {self.length}"

    def _flat(self, piece: Piece) -> dict[str, np.ndarray]:
        found = {name: _tokens(piece, name) for name in piece.check(self.columns or piece.columns)}
        sequences = {name: tokens for name, tokens in found.items() if tokens is not None}
        if not sequences or (self.columns and len(sequences) < len(found)):
            raise ValueError(
                f"pack needs columns of token sequences, and among {list(found)} there are only {list(sequences)}."
            )
        first, *others = (lengths for lengths, _ in sequences.values())
        if not all(np.array_equal(first, lengths) for lengths in others):
            raise ValueError(f"The columns {list(sequences)} differ in their lengths. Choose some with columns=.")
        return {name: values for name, (_, values) in sequences.items()}

    def _rows(self, held: deque[list[Any]], count: int) -> tuple[Piece, Cursor]:
        """Take `count` tokens from `held`: cursors, the tokens used of each, and the rest."""
        start, offsets = held[0][:2], np.append(np.arange(0, count, self.length), count)
        columns = {name: pa.array(np.concatenate([part[2][name] for part in held])[:count]) for name in held[0][2]}
        while held and count >= (size := len(next(iter(held[0][2].values())))):
            count -= size
            held.popleft()
        if held:
            held[0][1:] = held[0][1] + count, {name: values[count:] for name, values in held[0][2].items()}
        features = {name: List(from_type(values.type)) for name, values in columns.items()}
        return Piece.of(
            pa.table({n: make_lists(offsets, v, features[n], None) for n, v in columns.items()}), features
        ), start

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        inner, used = cursor or (None, 0)
        held, total = deque[list[Any]](), 0
        for piece, start in self.upstream.open(context, inner):
            if len(piece) == 0:
                continue
            flat = self._flat(piece)
            size = len(next(iter(flat.values())))
            if size > used:
                held.append([start, used, {name: values[used:] for name, values in flat.items()}])
            total, used = total + max(size - used, 0), max(used - size, 0)
            if total >= self.length:
                yield self._rows(held, total - total % self.length)
                total %= self.length
        if total and not self.drop_last:
            yield self._rows(held, total)
