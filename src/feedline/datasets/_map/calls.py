"""Call a user's function on some rows of a table, for `map` and `filter`.

Columns are decoded when the function first looks at them, and only what it has written is encoded again.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.core.errors import locate
from feedline.datasets._formats.copies import copy_of
from feedline.datasets._formats.encoding import Block, check_columns, encode_columns, no_columns
from feedline.datasets._formats.source import TableSource
from feedline.datasets._map.rows import DELETED, Columns, Row, RowCopy
from feedline.datasets._types import Columnar, Example
from feedline.datasets.features import Features, Value
from feedline.execution import awaiting

ORIGIN = "the result of map"


def nothing(*_: object) -> None:
    """What `map` does without a function."""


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
    missing: object = None  # The cell of a row that lacks a column which other rows have.
    # As in `datasets`: whether edits to the input count even if the function returns something else, and deleting a key
    # drops its column. They do, except on a table that has a format or `input_columns`.
    merges_input: bool = True

    @property
    def is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))

    def _spans(self, source: TableSource, rows: range) -> list[range]:
        unbatched = 1 if source.format.gives_frames else len(rows)
        size = self.batch_size if self.batched else unbatched
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def _call(
        self, source: TableSource, rows: range, offset: int, rank: int | None, maps: bool
    ) -> tuple[Columns | None, list[Any]]:
        """The columns and the results. `offset` makes a row's number into its index."""
        columns = None if source.format.gives_frames else Columns(source, rows, self.batched)
        tracks = maps and (self.merges_input or self.input_columns is None)
        function = functools.partial(self.function, **self.fn_kwargs) if self.fn_kwargs else self.function
        is_plain = self.input_columns is None and not (self.with_indices or self.with_rank)
        finish = self._awaited_update if self.is_async else self._update
        gives_updates = maps and columns is not None
        results: list[Any] = []
        indices = range(rows.start + offset, rows.stop + offset)
        try:
            for place in range(1 if self.batched else len(rows)):
                given: Any = source.batch(rows) if columns is None else Row(columns, place, tracks)
                result = function(given) if is_plain else function(*self._arguments(given, indices, place, rank))
                results.append(finish(source, given, result) if gives_updates else result)
        except Exception as error:
            raise self._located(error, indices, len(results))
        return columns, results

    def _arguments(self, given: Row | Columnar, indices: range, place: int, rank: int | None) -> list[object]:
        arguments: list[object] = (
            [given] if self.input_columns is None else [given[name] for name in self.input_columns]
        )
        if self.with_indices:
            arguments.append(list(indices) if self.batched else indices[place])
        if self.with_rank:
            arguments.append(rank)
        return arguments

    def _update(self, source: TableSource, row: Row, result: object) -> Example:
        """The cells that one call has written. They are copied at once, since the next call may refill them."""
        if result is None:
            return {}
        if type(result) is not dict and not isinstance(result, Mapping):
            raise TypeError(f"The function of map must return a dict or None, not {result!r:.100}")
        if type(result) is dict and not (row.written or row.lent):  # The usual case.
            update = result
        elif self.merges_input:
            update = row.changes(result is row, {} if result is row else result)
            if type(result) is RowCopy:
                update, result = update | result, row
            if self.remove_columns and update:
                update = {name: value for name, value in update.items() if name not in self.remove_columns}
            if result is not row:
                update = {**update, **result}
        elif result is row and source.format.type != "custom":
            # The other columns stay as they are stored, and do not pass through the format's narrower types.
            changed = row.changes(True, {})
            update = {
                name: changed[name] if name in changed else row[name]
                for name in row
                if name in changed or name in self.remove_columns
            }
        else:
            update = dict(result)
        return update if self.batched else copy_of(update)

    async def _awaited_update(self, source: TableSource, row: Row, result: Awaitable[object]) -> Example:
        return self._update(source, row, await result)

    def _located(self, error: Exception, indices: range, done: int) -> Exception:
        return locate(error, f"in rows {indices[0]} to {indices[-1]}" if self.batched else f"in row {indices[done]}")

    def _calls(
        self, source: TableSource, rows: range, offset: int, rank: int | None, maps: bool
    ) -> Iterator[tuple[range, Columns | None, list[Any]]]:
        """Each span, and what `_call` gives for it. Coroutines all run together."""
        calls = ((span, *self._call(source, span, offset, rank, maps)) for span in self._spans(source, rows))
        if not self.is_async:
            yield from calls
            return
        started = [(span, columns, list(map(awaiting.start, coroutines))) for span, columns, coroutines in calls]
        try:
            for span, columns, futures in started:
                for done, future in enumerate(futures):
                    if isinstance(error := future.exception(), Exception):
                        raise self._located(error, range(span.start + offset, span.stop + offset), done)
                yield span, columns, [future.result() for future in futures]
        finally:
            for future in itertools.chain(*(call[-1] for call in started)):
                future.cancel()

    def keep(self, source: TableSource, rows: range, offset: int = 0, rank: int | None = None) -> np.ndarray:
        """For `filter`: which of the rows stay."""
        masks = []
        for span, _, results in self._calls(source, rows, offset, rank, maps=False):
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
    ) -> Iterator[tuple[range, Columnar, set[str]]]:
        """For `map`: the rows of each call or calls, the columns that were written, and those that were deleted."""
        kept = [name for name in source.table.views if name not in self.remove_columns]
        for span, columns, results in self._calls(source, rows, offset, rank, maps=True):
            written, dropped = (
                self._from_table(results[0], kept) if columns is None else self._from_rows(columns, results)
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

    def _from_table(self, result: object, kept: list[str]) -> tuple[Columnar, set[str]]:
        """A table that is returned takes the place of all columns."""
        if result is None or isinstance(result, Mapping):
            return {name: cells if self.batched else [cells] for name, cells in (result or {}).items()}, set()
        table = result if isinstance(result, pa.Table) else pa.Table.from_pandas(result, preserve_index=False)
        return dict(zip(table.column_names, table.columns, strict=True)), set(kept) - set(table.column_names)

    def _from_rows(self, columns: Columns, updates: list[Example]) -> tuple[Columnar, set[str]]:
        written, dropped = {}, set()
        for name in dict.fromkeys(itertools.chain.from_iterable(updates)):
            try:
                cells = [update[name] for update in updates]
            except KeyError:
                old = (
                    columns[name]
                    if name in columns.names and name not in self.remove_columns
                    else [self.missing] * len(updates)
                )
                cells = [update[name] if name in update else old[place] for place, update in enumerate(updates)]
            if any(cell is DELETED for cell in cells):
                if all(cell is DELETED for cell in cells):
                    dropped.add(name)
                    continue
                cells = [self.missing if cell is DELETED else cell for cell in cells]
            written[name] = cells[0] if self.batched else cells
        return written, dropped
