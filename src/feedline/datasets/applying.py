"""Call a user's function on some rows of a table, for `map` and `filter`.

Columns are decoded when the function first looks at them, and only what it has written is encoded again.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.core.digest import digest
from feedline.core.errors import locate
from feedline.datasets.encoding import Block, check_columns, encode_columns, no_columns
from feedline.datasets.features import ClassLabel, Features, Objects, Value
from feedline.datasets.formatting import is_media
from feedline.datasets.source import TableSource
from feedline.execution import awaiting

_DELETED: Any = object()
ORIGIN = "the result of map"


def nothing(*_: Any) -> None:
    """What `map` does without a function."""


class _OnDemand:
    """A column whose cells are decoded one at a time. It keeps only the last, since they are whole photos."""

    def __init__(self, source: TableSource, name: str, rows: range) -> None:
        self._cell = functools.lru_cache(1)(lambda place: source.column(name, rows[place : place + 1]).rows()[0])

    def __getitem__(self, place: int) -> Any:
        return self._cell(place)


class _Columns(dict[str, Any]):
    """The columns that have been looked at. For a batch, each is a list of one: the batch's."""

    def __init__(self, source: TableSource, rows: range, batched: bool) -> None:
        self.source = source
        self.rows = rows
        self.batched = batched
        self.names = dict.fromkeys(source.names)
        if source.transform is not None:
            spans = [rows] if batched else [rows[place : place + 1] for place in range(len(rows))]
            results = [source.transformed(span) for span in spans]
            self.names = dict.fromkeys(results[0])
            self.update(
                {name: [result[name] if batched else result[name][0] for result in results] for name in self.names}
            )

    def load(self, name: str) -> Any:
        source = self.source
        if self.batched:
            return [source.values(name, self.rows)]
        if is_media(source.table.features[name]):
            return _OnDemand(source, name, self.rows)
        cells = source.column(name, self.rows).rows()
        return source.formatter.convert(cells) if source.formatter.converts else cells

    def __missing__(self, name: str) -> Any:
        if name not in self.names:
            raise KeyError(f"{name!r} is not one of the columns {list(self.names)}")
        self[name] = self.load(name)
        return self[name]

    def edited_in_place(self) -> list[str]:
        if self.source.transform is not None:
            return []
        features, plain = self.source.table.features, self.source.formatter.type is None
        mutable = [
            n
            for n in self
            if not is_media(features[n]) and (self.batched or not isinstance(features[n], Value | ClassLabel))
        ]
        return [n for n in mutable if type(features[n]) is Objects or not _same(self[n], self.load(n), plain)]


def _same(now: Any, before: Any, plain: bool) -> bool:
    try:
        return now == before if plain else digest(now) == digest(before)
    except (ValueError, RuntimeError):  # An array has been put into a list.
        return False


class Row(MutableMapping[str, Any]):
    """What the function is given: one row, or one batch."""

    __slots__ = ("_columns", "_place", "written")

    def __init__(self, columns: _Columns, place: int) -> None:
        self._columns, self._place = columns, place
        self.written: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self.written:
            return self._columns[name][self._place]
        if self.written[name] is _DELETED:
            raise KeyError(name)
        return self.written[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.written[name] = value

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        self.written[name] = _DELETED

    def __contains__(self, name: Any) -> bool:
        return self.written[name] is not _DELETED if name in self.written else name in self._columns.names

    def __iter__(self) -> Iterator[str]:
        return (name for name in {**self._columns.names, **self.written} if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def copy(self) -> dict[str, Any]:
        return dict(self)

    def __or__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**self, **other}

    def __ror__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**other, **self}

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __repr__(self) -> str:
        return repr(dict(self))


@dataclass
class Mapped:
    """The columns written for some rows. Any of the source's that are `dropped` are there too, as nulls."""

    block: Block
    dropped: set[str]
    count: int  # A table without columns forgets its length when it is pickled.
    aligned: bool  # Whether it has a row for each row of the source.


@dataclass
class Call:
    """A function, and how it is to be called."""

    function: Callable[..., Any]
    with_indices: bool = False
    with_rank: bool = False
    input_columns: Sequence[str] | None = None
    batched: bool = False
    batch_size: int = 1000
    fn_kwargs: dict[str, Any] = field(default_factory=dict)
    remove_columns: Sequence[str] = ()
    features: Features | None = None

    @property
    def is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))

    def _spans(self, source: TableSource, rows: range) -> list[range]:
        unbatched = 1 if source.format.gives_frames else len(rows)
        size = self.batch_size if self.batched else unbatched
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def _call(
        self, source: TableSource, rows: range, offset: int, rank: int | None
    ) -> tuple[Any, list[Any], list[Any]]:
        """The columns, the inputs and the results. `offset` makes a row's number into its index."""
        columns = None
        if source.format.gives_frames:
            inputs = [source.batch(rows)]
        else:
            columns = _Columns(source, rows, self.batched)
            inputs = [Row(columns, place) for place in range(1 if self.batched else len(rows))]
        function = functools.partial(self.function, **self.fn_kwargs) if self.fn_kwargs else self.function
        results: list[Any] = []
        indices = range(rows.start + offset, rows.stop + offset)
        try:
            if self.input_columns is None and not (self.with_indices or self.with_rank):
                for given in inputs:
                    results.append(function(given))
            else:
                for index, given in zip(indices, inputs, strict=False):
                    arguments = [given] if self.input_columns is None else [given[name] for name in self.input_columns]
                    if self.with_indices:
                        arguments.append(list(indices) if self.batched else index)
                    if self.with_rank:
                        arguments.append(rank)
                    results.append(function(*arguments))
        except Exception as error:
            raise self._located(error, indices, len(results))
        return columns, inputs, results

    def _located(self, error: Exception, indices: range, done: int) -> Exception:
        return locate(error, f"in rows {indices[0]} to {indices[-1]}" if self.batched else f"in row {indices[done]}")

    def _calls(self, source: TableSource, rows: range, offset: int, rank: int | None) -> Iterator[tuple[Any, ...]]:
        """Each span, and what `_call` gives for it. Coroutines all run together."""
        calls = ((span, *self._call(source, span, offset, rank)) for span in self._spans(source, rows))
        if not self.is_async:
            yield from calls
            return
        started: list[Any] = [(*call, list(map(awaiting.start, coroutines))) for *call, coroutines in calls]
        try:
            for span, columns, inputs, futures in started:
                for done, future in enumerate(futures):
                    if isinstance(error := future.exception(), Exception):
                        raise self._located(error, range(span.start + offset, span.stop + offset), done)
                yield span, columns, inputs, [future.result() for future in futures]
        finally:
            for future in itertools.chain(*(call[-1] for call in started)):
                future.cancel()

    def keep(self, source: TableSource, rows: range, offset: int = 0, rank: int | None = None) -> np.ndarray:
        """For `filter`: which of the rows stay."""
        masks = []
        for span, _, _, results in self._calls(source, rows, offset, rank):
            verdicts = results[0] if self.batched or source.format.gives_frames else results
            verdicts = verdicts.fill_null(False) if isinstance(verdicts, pa.Array | pa.ChunkedArray) else verdicts
            mask = (
                np.fromiter(map(bool, verdicts), bool)
                if type(verdicts) is list
                else np.atleast_1d(np.asarray(verdicts, bool))
            )
            if mask.shape != (len(span),):
                raise ValueError(
                    f"The function of filter must give one answer for each of {len(span)} rows, not {verdicts!r:.100}"
                )
            masks.append(mask)
        return np.concatenate(masks)

    def results(
        self, source: TableSource, rows: range, offset: int = 0, rank: int | None = None
    ) -> Iterator[tuple[range, Mapping[str, Any], set[str]]]:
        """For `map`: the rows of each call or calls, the columns that were written, and those that were deleted."""
        kept = [name for name in source.table.views if name not in self.remove_columns]
        for span, columns, inputs, results in self._calls(source, rows, offset, rank):
            written, dropped = (
                self._from_table(results[0], kept) if columns is None else self._from_rows(columns, inputs, results)
            )
            count = check_columns(written, ORIGIN) if written else len(span)
            if count != len(span) and (stuck := [name for name in kept if name not in written and name not in dropped]):
                raise ValueError(
                    f"The function of map made {count} rows out of {len(span)}, so the columns {stuck} no "
                    "longer line up. Return them too, or name them in remove_columns."
                )
            yield span, written, dropped

    def apply(self, source: TableSource, rows: range, offset: int = 0, rank: int | None = None) -> list[Mapped]:
        """`results` as Arrow."""
        mapped = []
        for span, written, dropped in self.results(source, rows, offset, rank):
            block = encode_columns(written, self.features, source.table.features, ORIGIN, span.start)
            aligned = not written or len(block.table) == len(span)
            block = block if written else block._replace(table=no_columns(len(span)))
            for name in dropped:
                table = block.table.append_column(name, pa.nulls(len(block.table)))
                block = block._replace(table=table, features=Features(block.features | {name: Value("null")}))
            mapped.append(Mapped(block, dropped, len(block.table), aligned))
        return mapped

    def _from_table(self, result: Any, kept: list[str]) -> tuple[Mapping[str, Any], set[str]]:
        """A table that is returned takes the place of all columns."""
        if result is None or isinstance(result, Mapping):
            return {name: cells if self.batched else [cells] for name, cells in (result or {}).items()}, set()
        table = result if isinstance(result, pa.Table) else pa.Table.from_pandas(result, preserve_index=False)
        return dict(zip(table.column_names, table.columns, strict=True)), set(kept) - set(table.column_names)

    def _from_rows(self, columns: _Columns, rows: list[Row], results: list[Any]) -> tuple[dict[str, Any], set[str]]:
        if all(result is None for result in results):
            return {}, set()
        updates = []
        for row, result in zip(rows, results, strict=True):
            update: Mapping[str, Any] = row.written
            if self.remove_columns and update:
                update = {name: value for name, value in update.items() if name not in self.remove_columns}
            if type(result) is dict or (result is not row and isinstance(result, Mapping)):
                update = {**update, **result} if update else result
            elif result is not None and result is not row:
                raise TypeError(f"The function of map must return a dict or None, not {result!r:.100}")
            updates.append(update)
        # Finding edits costs a second decoding, so it is only for a function that hands its input back.
        edited = columns.edited_in_place() if any(map(operator.is_, rows, results)) else []
        edited = [name for name in edited if name not in self.remove_columns]
        written, dropped = {}, set()
        for name in dict.fromkeys(itertools.chain(*updates, edited)):
            try:
                cells = [update[name] for update in updates]
            except KeyError:
                old = columns[name] if name in columns.names and name not in self.remove_columns else [None] * len(rows)
                cells = [update[name] if name in update else old[place] for place, update in enumerate(updates)]
            if any(cell is _DELETED for cell in cells):
                if all(cell is _DELETED for cell in cells):
                    dropped.add(name)
                    continue
                cells = [None if cell is _DELETED else cell for cell in cells]
            written[name] = cells[0] if self.batched else cells
        return written, dropped
