"""The steps of a table stream that run user code: `map` and `filter`."""

from __future__ import annotations

import dataclasses
import functools
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from feedline.core.errors import locate
from feedline.core.user_code.effects import effects_of
from feedline.datasets._formats.copies import copy_of
from feedline.datasets._formats.encoding import check_columns
from feedline.datasets._formats.formatting import Format
from feedline.datasets._formats.source import TableSource
from feedline.datasets._map.calls import Call
from feedline.datasets._map.rows import DELETED, Row
from feedline.datasets._stream.chunk import TableChunk
from feedline.datasets._types import Example
from feedline.datasets.features import from_type, is_media
from feedline.streams.applying import Computed
from feedline.streams.identity import StepIdentity

_WARM_UP = 1024  # Until this row units are small, so that a short stream reaches every worker and starts soon.
_AWAITED = 64  # The fewest calls of a coroutine function to have under way together.


R = TypeVar("R", "_Verdicts", "_Written")


class StreamCall(Call):
    """Merges as the streams of `datasets` do: the result is laid over the columns that the function was given.

    So deleting a key drops no column, and assigning one counts only if the row is returned. A value that is edited in
    place counts in any case.
    """

    def _update(self, source: TableSource, row: Row, result: object) -> Example:
        if result is row:
            row.written = {name: value for name, value in row.written.items() if value is not DELETED}
        elif type(result) is dict or isinstance(result, Mapping):
            result, row.written = dict(result), {}
        return super()._update(source, row, result)


class _UntilError:
    """Stands for a function that is called row by row. From its first error on it gives None, and keeps that error."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._function, self.rows = function, 0
        self.error: Exception | None = None

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if self.error is None:
            try:
                result = self._function(*args, **kwargs)
                self.rows += 1
                return result
            except Exception as error:
                self.error = error
        return None


def checksum(numbers: Sequence[int] | np.ndarray) -> int:
    """A CRC of some integers, which is the same on every machine."""
    return zlib.crc32(np.asarray(numbers, "<i8").tobytes())


@dataclass
class _TableFunction(ABC, Generic[R]):
    """What `map` and `filter` share as a `streams.applying.Function`."""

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

    def _source(self, chunk: TableChunk) -> TableSource:
        format = self.format
        if self.call.input_columns is not None:
            format = dataclasses.replace(format, columns=tuple(chunk.check(self.call.input_columns)))
        return chunk.source(format)

    @abstractmethod
    def _results(self, call: Call, chunk: TableChunk, index: int) -> list[R]:
        """What the calls on these rows give, in parts that can each be cut to their `first` rows."""

    def _parts(self, chunk: TableChunk) -> Iterable[TableChunk]:
        """Cut a chunk for the calls, so that a function which takes one row sees just the keys that its row has."""
        if self._is_async:
            return [chunk] if self.call.batched else chunk.runs()
        if not (self.call.batched or self.format.gives_frames):
            return chunk.runs()
        size = self.call_rows
        return (chunk.cut(start, min(start + size, len(chunk))) for start in range(0, len(chunk), size))

    def compute(self, chunk: TableChunk, index: int) -> Computed[list[R]]:
        results, done = list[R](), 0
        by_row = not (self._is_async or self.call.batched or self.format.gives_frames)
        for part in self._parts(chunk):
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
class Filter(_TableFunction[_Verdicts]):
    """The function of a `filter`."""

    name, keeps_count = "filter", False

    def identity(self) -> StepIdentity:
        return StepIdentity("filter")

    def _results(self, call: Call, chunk: TableChunk, index: int) -> list[_Verdicts]:
        return [_Verdicts(call.keep(self._source(chunk), range(len(chunk)), index))]

    def _kept(self, results: list[_Verdicts]) -> np.ndarray:
        return np.flatnonzero(np.concatenate([result.keep for result in results]))

    def merge(self, chunk: TableChunk, results: list[_Verdicts]) -> TableChunk:
        kept = self._kept(results)
        return chunk if len(kept) == len(chunk) else chunk.pick(kept)

    def shape(self, results: list[_Verdicts]) -> int:
        return checksum(self._kept(results))


class _Written(NamedTuple):
    """The columns that a `map` has made of so many `rows`, and those that it has deleted."""

    rows: int
    made: TableChunk
    dropped: set[str]

    def first(self, rows: int) -> _Written:
        return _Written(rows, self.made.cut(0, rows), self.dropped)


@dataclass
class Map(_TableFunction[_Written]):
    """The function of a `map`. What it returns stays as Python objects, unless the user has given `features`."""

    drop_last_batch: bool

    @property
    def name(self) -> str:
        return f"map in batches of {self.call.batch_size}" if self.call.batched else "map"

    @property
    def keeps_count(self) -> bool:
        return not self.call.batched

    def identity(self) -> StepIdentity:
        return StepIdentity("map", batch_size=self.call.batch_size if self.call.batched else None)

    def _results(self, call: Call, chunk: TableChunk, index: int) -> list[_Written]:
        results = []
        length = len(chunk) - (len(chunk) % call.batch_size if self.drop_last_batch and call.batched else 0)
        if length == 0:
            return []
        for span, written, dropped in call.results(self._source(chunk), range(length), index):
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

    def merge(self, chunk: TableChunk, results: list[_Written]) -> TableChunk:
        parts, start = [], 0
        for rows, made, dropped in results:
            gone = {*self.call.remove_columns, *dropped}
            kept = chunk.cut(start, start + rows).only([name for name in chunk.columns if name not in gone])
            parts.append((kept.filled() if self.call.batched else kept).updated(made))
            start += rows
        merged, features = TableChunk.join(parts) if parts else chunk.cut(0, 0), self.call.features
        if features is None or not parts:
            return merged
        merged = merged.with_columns(features)
        return merged.cast({n: f for n, f in features.items() if merged.features.get(n) != f})

    def shape(self, results: list[_Written]) -> int | None:
        return None if self.keeps_count else checksum([len(result.made) for result in results])
