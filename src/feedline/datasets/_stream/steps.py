"""The steps of a table stream that know about columns: `map`, `filter` and `pack`."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import zlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from feedline.core.errors import locate
from feedline.core.stream import Chunks, Context, Cursor
from feedline.core.user_code.effects import effects_of
from feedline.datasets._formats.copies import copy_of
from feedline.datasets._formats.encoding import check_columns
from feedline.datasets._formats.formatting import Format
from feedline.datasets._formats.source import TableSource
from feedline.datasets._map.calls import Call
from feedline.datasets._stream.chunk import TableChunk
from feedline.datasets._table.casting import make_lists
from feedline.datasets.features import Features, List, from_type, is_media
from feedline.storage.types import is_list, is_number, list_parts
from feedline.streams.applying import Computed, note_shift
from feedline.streams.identity import StepIdentity
from feedline.streams.plan import Local

_WARM_UP = 1024  # Until this row units are small, so that a short stream reaches every worker and starts soon.
_AWAITED = 64  # The fewest calls of a coroutine function to have under way together.


class _UntilError:
    """Stands for a function that is called row by row. From its first error on it gives None, and keeps that error."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self.rows = function, 0
        self.error: Exception | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.error is None:
            try:
                result = self._function(*args, **kwargs)
                self.rows += 1
                return result
            except Exception as error:
                self.error = error
        return None


def _checksum(numbers: Sequence[int] | np.ndarray, before: int = 0) -> int:
    return zlib.crc32(np.asarray(numbers, "<i8").tobytes(), before)


@dataclass
class _TableFunction(ABC):
    call: Call
    format: Format

    def __post_init__(self) -> None:
        self.effects = effects_of(functools.partial(self.call.function, **self.call.fn_kwargs))
        self._is_async = self.call.is_async

    @property
    def rowwise(self) -> bool:
        return not (self.call.batched or self.call.with_indices)

    @property
    def sees_indices(self) -> bool:
        return self.call.with_indices

    @property
    def call_rows(self) -> int:
        return self.call.batch_size if self.call.batched else 1

    @property
    def least_rows(self) -> int:
        return self.call_rows * (_AWAITED if self._is_async else 1)

    def unit(self, index: int, sample: TableChunk) -> int:
        rows = 16 if index < _WARM_UP or any(map(is_media, sample.features.values())) else 256
        return max(rows // self.call_rows * self.call_rows, self.least_rows)

    def _source(self, piece: TableChunk) -> TableSource:
        format = self.format
        if self.call.input_columns is not None:
            format = dataclasses.replace(format, columns=tuple(piece.check(self.call.input_columns)))
        return piece.source(format)

    @abstractmethod
    def _results(self, call: Call, piece: TableChunk, index: int) -> list[Any]:
        """What the calls on these rows give, in parts that can each be cut to their `first` rows."""

    def _parts(self, piece: TableChunk) -> Iterable[TableChunk]:
        """A function that takes one row sees just the keys that its row has."""
        if self._is_async:
            return [piece] if self.call.batched else piece.runs()
        if not (self.call.batched or self.format.gives_frames):
            return piece.runs()
        size = self.call_rows
        return (piece.cut(start, min(start + size, len(piece))) for start in range(0, len(piece), size))

    def compute(self, piece: TableChunk, index: int) -> Computed:
        results, done = list[Any](), 0
        by_row = not (self._is_async or self.call.batched or self.format.gives_frames)
        for part in self._parts(piece):
            guard = _UntilError(self.call.function)
            call = dataclasses.replace(self.call, function=guard) if by_row else self.call
            try:
                made = self._results(call, part, index + done)
            except Exception as error:
                return Computed(results, done, error)
            if guard.error is not None:
                results += [made[0].first(guard.rows)] if guard.rows else []
                return Computed(results, done + guard.rows, locate(guard.error, f"in row {index + done + guard.rows}"))
            results += made
            done += len(part)
        return Computed(results, done)


class _Verdicts(NamedTuple):
    keep: np.ndarray

    def first(self, rows: int) -> _Verdicts:
        return _Verdicts(self.keep[:rows])


@dataclass
class Filter(_TableFunction):
    name, keeps_count = "filter", False

    def identity(self) -> StepIdentity:
        return StepIdentity("filter")

    def _results(self, call: Call, piece: TableChunk, index: int) -> list[_Verdicts]:
        return [_Verdicts(call.keep(self._source(piece), range(len(piece)), index))]

    def _kept(self, results: list[_Verdicts]) -> np.ndarray:
        return np.flatnonzero(np.concatenate([result.keep for result in results]))

    def merge(self, piece: TableChunk, results: list[_Verdicts]) -> TableChunk:
        kept = self._kept(results)
        return piece if len(kept) == len(piece) else piece.pick(kept)

    def shape(self, results: list[_Verdicts]) -> int:
        return _checksum(self._kept(results))


class _Written(NamedTuple):
    """The columns that a `map` has made of so many `rows`, and those that it has deleted."""

    rows: int
    made: TableChunk
    dropped: set[str]

    def first(self, rows: int) -> _Written:
        return _Written(rows, self.made.cut(0, rows), self.dropped)


@dataclass
class Map(_TableFunction):
    """What the function returns stays as the objects that it is, unless there are `features`."""

    drop_last_batch: bool

    @property
    def name(self) -> str:
        return f"map in batches of {self.call.batch_size}" if self.call.batched else "map"

    @property
    def keeps_count(self) -> bool:
        return not self.call.batched

    def identity(self) -> StepIdentity:
        return StepIdentity("map", batch_size=self.call.batch_size if self.call.batched else None)

    def _results(self, call: Call, piece: TableChunk, index: int) -> list[_Written]:
        results = []
        length = len(piece) - (len(piece) % call.batch_size if self.drop_last_batch and call.batched else 0)
        if length == 0:
            return []
        for span, written, dropped in call.results(self._source(piece), range(length), index):
            made = TableChunk({}, {}, check_columns(written, "the result of map") if written else len(span))
            for name, cells in written.items():
                if isinstance(cells, pa.Array | pa.ChunkedArray):
                    made = made.updated(TableChunk.of(pa.table({name: cells}), {name: from_type(cells.type)}))
                else:  # The next call may fill the same buffer. For single rows, `Call` has seen to that.
                    made = made.updated(
                        TableChunk.of_objects({name: copy_of(cells) if call.batched else cells}, len(cells))
                    )
            declared = {name: feature for name, feature in (call.features or {}).items() if name in written}
            results.append(_Written(len(span), made.cast(declared) if declared else made, dropped))
        return results

    def merge(self, piece: TableChunk, results: list[_Written]) -> TableChunk:
        parts, start = [], 0
        for rows, made, dropped in results:
            gone = {*self.call.remove_columns, *dropped}
            kept = piece.cut(start, start + rows).only([name for name in piece.columns if name not in gone])
            parts.append((kept.filled() if self.call.batched else kept).updated(made))
            start += rows
        merged, features = TableChunk.join(parts) if parts else piece.cut(0, 0), self.call.features
        if features is None or not parts:
            return merged
        merged = merged.with_columns(features)
        return merged.cast({n: f for n, f in features.items() if merged.features.get(n) != f})

    def shape(self, results: list[_Written]) -> int | None:
        return None if self.keeps_count else _checksum([len(result.made) for result in results])


def _tokens(piece: TableChunk, name: str) -> tuple[np.ndarray, np.ndarray] | None:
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


class _Held(NamedTuple):
    """A chunk whose tokens have not all been given."""

    cursor: Cursor
    used: int
    rest: dict[str, np.ndarray]
    lengths: np.ndarray

    @property
    def size(self) -> int:
        return len(next(iter(self.rest.values())))

    def after(self, count: int) -> _Held:
        return self._replace(used=self.used + count, rest={name: values[count:] for name, values in self.rest.items()})


@dataclass(frozen=True, eq=False)
class Pack(Local):
    """A cursor is that of the chunk which holds the first token not yet given, and that token's place in it.

    Places count tokens, so it also has the number of the sequences that were held, and a checksum of their lengths.
    """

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

    def _flat(self, piece: TableChunk) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The lengths of the sequences, and the tokens of each column."""
        found = {name: _tokens(piece, name) for name in piece.check(self.columns or piece.columns)}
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
            Features({name: List(from_type(before.columns[name].type.value_type)) for name in names})
        )

    def _rows(self, held: deque[_Held], count: int) -> tuple[TableChunk, Cursor]:
        """Take `count` tokens from `held`."""
        lengths = np.concatenate([part.lengths for part in held])
        start = [held[0].cursor, held[0].used, len(lengths), _checksum(lengths)]
        offsets = np.append(np.arange(0, count, self.length), count)
        columns = {name: pa.array(np.concatenate([part.rest[name] for part in held])[:count]) for name in held[0].rest}
        while held and count >= held[0].size:
            count -= held.popleft().size
        if held:
            held[0] = held[0].after(count)
        features = {name: List(from_type(values.type)) for name, values in columns.items()}
        table = pa.table({name: make_lists(offsets, values, features[name], None) for name, values in columns.items()})
        return TableChunk.of(table, features), start

    def _resumed(self, parts: Iterator[_Held], context: Context, cursor: Cursor) -> Iterator[_Held]:
        """Without the tokens that were given before, unless the sequences have changed since."""
        _, used, *check = cursor
        first: list[_Held] = []
        if check:
            sequences, checksum = check
            while sum(len(part.lengths) for part in first) < sequences and (part := next(parts, None)) is not None:
                first.append(part)
            lengths = np.concatenate([[], *(part.lengths for part in first)])[:sequences]
            if _checksum(lengths) != checksum and not context.shifted:
                note_shift(self, context)
        for part in itertools.chain(first, parts):
            passed = 0 if context.shifted else min(used, part.size)
            used -= passed
            yield part.after(passed)

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        context = dataclasses.replace(context, free_key=None)
        chunks = self.upstream.open(context, cursor and cursor[0])
        flats = ((start, *self._flat(piece)) for piece, start in chunks if len(piece))
        parts: Iterator[_Held] = (_Held(start, 0, tokens, lengths) for start, lengths, tokens in flats)
        held, total = deque[_Held](), 0
        for part in self._resumed(parts, context, cursor) if cursor else parts:
            if held or part.size:
                held.append(part)
            total += part.size
            if total >= self.length:
                yield self._rows(held, total - total % self.length)
                total %= self.length
        if total and not self.drop_last:
            yield self._rows(held, total)
