"""The step that joins token sequences end to end, and cuts them into rows of one length."""

from __future__ import annotations

import dataclasses
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from feedline.core.stream import Chunks, Context, Cursor
from feedline.datasets._stream.chunk import TableChunk
from feedline.datasets._stream.steps import checksum
from feedline.datasets._table.casting import make_lists
from feedline.datasets.features import Features, List, from_type
from feedline.storage.types import is_list, is_number, list_parts
from feedline.streams.applying import note_shift
from feedline.streams.identity import StepIdentity
from feedline.streams.plan import Local


def _tokens(chunk: TableChunk, name: str) -> tuple[np.ndarray, np.ndarray] | None:
    """The lengths of a column's sequences and all their items, or None if it does not hold sequences of numbers."""
    cells = chunk.columns[name]
    if isinstance(cells, list) and not isinstance(cells[0], list | tuple | np.ndarray | torch.Tensor):
        return None
    array = (chunk.only([name]).block().table[0] if isinstance(cells, list) else cells).combine_chunks()
    if not is_list(array.type) or not (is_number(array.type.value_type) or pa.types.is_null(array.type.value_type)):
        return None
    offsets, values = list_parts(array)
    if array.null_count or values.null_count:
        raise ValueError(f"The column {name!r} has a null, which cannot be packed.")
    return np.diff(offsets), values.to_numpy() if len(values) else np.empty(0, np.int32)


class _PackCursor(NamedTuple):
    """Where the first token that has not been given is."""

    upstream: Cursor = None  # That of the chunk which holds the token.
    used: int = 0  # The tokens before it in that chunk.
    # That count is only right if the sequences come again with the same lengths. Release 0.1 did not check this.
    sequences: int = 0
    checksum: int | None = None


class _Unpacked(NamedTuple):
    """A chunk whose tokens have not all been given."""

    cursor: Cursor
    used: int
    rest: dict[str, np.ndarray]
    lengths: np.ndarray

    @property
    def size(self) -> int:
        return len(next(iter(self.rest.values())))

    def after(self, count: int) -> _Unpacked:
        return self._replace(used=self.used + count, rest={name: values[count:] for name, values in self.rest.items()})


@dataclass(frozen=True, eq=False)
class Pack(Local[TableChunk]):
    """Joins the sequences of each column end to end, and cuts them into rows of `length` tokens."""

    length: int
    columns: Sequence[str]
    drop_last: bool
    agrees: bool = True  # Whether ranks that each keep some of its rows draw alike in the user code before it.

    @property
    def decides_rows(self) -> bool:
        return self.agrees and any(step.work for step in self.upstream.walk())

    def identity(self) -> StepIdentity:
        return StepIdentity("pack", length=self.length)

    def describe(self) -> str:
        return f"pack to {self.length}"

    def _flat(self, chunk: TableChunk) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The lengths of the sequences, and the tokens of each column."""
        found = {name: _tokens(chunk, name) for name in chunk.check(self.columns or chunk.columns)}
        sequences = {name: tokens for name, tokens in found.items() if tokens is not None}
        if not sequences or (self.columns and len(sequences) < len(found)):
            raise ValueError(
                f"pack needs columns of token sequences, and among {list(found)} there are only {list(sequences)}."
            )
        first, *others = (lengths for lengths, _ in sequences.values())
        if not all(np.array_equal(first, lengths) for lengths in others):
            raise ValueError(f"The columns {list(sequences)} differ in their lengths. Choose some with columns=.")
        return first, {name: values for name, (_, values) in sequences.items()}

    def blank(self, before: TableChunk) -> TableChunk:
        names = self._flat(before)[1]
        return TableChunk.empty(
            Features({name: List(from_type(before.stored(name).type.value_type)) for name in names})
        )

    def _rows(self, held: deque[_Unpacked], count: int) -> tuple[TableChunk, Cursor]:
        """Take `count` tokens from `held`."""
        lengths = np.concatenate([part.lengths for part in held])
        start = list(_PackCursor(held[0].cursor, held[0].used, len(lengths), checksum(lengths)))
        offsets = np.append(np.arange(0, count, self.length), count)
        columns = {name: pa.array(np.concatenate([part.rest[name] for part in held])[:count]) for name in held[0].rest}
        while held and count >= held[0].size:
            count -= held.popleft().size
        if held:
            held[0] = held[0].after(count)
        features = {name: List(from_type(values.type)) for name, values in columns.items()}
        table = pa.table({name: make_lists(offsets, values, features[name], None) for name, values in columns.items()})
        return TableChunk.of(table, features), start

    def _resumed(self, parts: Iterator[_Unpacked], context: Context, saved: _PackCursor) -> Iterator[_Unpacked]:
        """Without the tokens that were given before, unless the sequences have changed since."""
        first, used, sequences = list[_Unpacked](), saved.used, saved.sequences
        if saved.checksum is not None:
            while sum(len(part.lengths) for part in first) < sequences and (part := next(parts, None)) is not None:
                first.append(part)
            lengths = np.concatenate([[], *(part.lengths for part in first)])[:sequences]
            if checksum(lengths) != saved.checksum and not context.shifted:
                note_shift(self, context)
        for part in itertools.chain(first, parts):
            passed = 0 if context.shifted else min(used, part.size)
            used -= passed
            yield part.after(passed)

    def open(self, context: Context, cursor: Cursor) -> Chunks[TableChunk]:
        context, saved = dataclasses.replace(context, free_key=None), _PackCursor(*cursor or ())
        chunks = self.upstream.open(context, saved.upstream)
        flats = ((start, *self._flat(chunk)) for chunk, start in chunks if len(chunk))
        parts: Iterator[_Unpacked] = (_Unpacked(start, 0, tokens, lengths) for start, lengths, tokens in flats)
        held, total = deque[_Unpacked](), 0
        for part in self._resumed(parts, context, saved) if cursor else parts:
            if held or part.size:
                held.append(part)
            total += part.size
            if total >= self.length:
                yield self._rows(held, total - total % self.length)
                total %= self.length
        if total and not self.drop_last:
            yield self._rows(held, total)
