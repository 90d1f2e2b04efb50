"""The row, or batch, that the function of `map` or `filter` is given, and what the function has changed in it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, MutableMapping, Sequence

from feedline.datasets._formats.copies import IMMUTABLE, copy_of, is_unchanged
from feedline.datasets._formats.source import TableSource
from feedline.datasets._types import Example
from feedline.datasets.features import Objects, is_media

DELETED = object()


class _OnDemand:
    """A column whose cells are decoded one at a time. It keeps only the last, since they are whole photos."""

    def __init__(self, source: TableSource, name: str, rows: range) -> None:
        self._cell = functools.lru_cache(1)(lambda place: source.column(name, rows[place : place + 1]).rows()[0])

    def __getitem__(self, place: int) -> object:
        return self._cell(place)


class Columns(dict[str, Sequence[object] | _OnDemand]):
    """The columns that have been looked at. For a batch, each is a list of one: the batch's."""

    def __init__(self, source: TableSource, rows: range, batched: bool) -> None:
        self.source = source
        self.rows = rows
        self.batched = batched
        self.names = dict.fromkeys(source.names)
        if source.transform is not None:
            spans = [rows] if batched else [rows[place : place + 1] for place in range(len(rows))]
            results = [copy_of(dict(source.transformed(span))) for span in spans]
            self.names = dict.fromkeys(results[0])
            self.update(
                {name: [result[name] if batched else result[name][0] for result in results] for name in self.names}
            )

    def load(self, name: str) -> Sequence[object] | _OnDemand:
        source = self.source
        if self.batched:
            return [source.values(name, self.rows)]
        if is_media(source.table.features[name]):
            return _OnDemand(source, name, self.rows)
        cells = source.column(name, self.rows).rows()
        return source.formatter.convert(cells) if source.formatter.converts else cells

    def __missing__(self, name: str) -> Sequence[object] | _OnDemand:
        if name not in self.names:
            raise KeyError(f"{name!r} is not one of the columns {list(self.names)}")
        self[name] = self.load(name)
        return self[name]


class RowCopy(Example):
    """What `row.copy()` and `row | more` give. As with the row itself, `remove_columns` applies to it."""


class Row(MutableMapping[str, object]):
    """One row, or one batch. If it `tracks`, it keeps a copy of each value that could be edited in place."""

    __slots__ = ("_columns", "_place", "_tracks", "lent", "written")

    def __init__(self, columns: Columns, place: int, tracks: bool) -> None:
        self._columns, self._place, self._tracks = columns, place, tracks
        self.written: Example = {}
        self.lent: dict[str, tuple[object, object]] = {}  # Each value as it was handed out, and its copy.

    def __getitem__(self, name: str) -> object:
        if name in self.written:
            if self.written[name] is DELETED:
                raise KeyError(name)
            return self.written[name]
        if name in self.lent:
            return self.lent[name][0]
        value = self._columns[name][self._place]
        if self._tracks and type(value) not in IMMUTABLE:
            self.lent[name] = value, copy_of(value)
        return value

    def changes(self, is_returned: bool, replaced: Mapping[str, object]) -> Example:
        """What has been assigned, deleted or edited in place. Columns that are `replaced` anyway are not compared."""
        if not self.lent:
            return self.written
        lent, self.lent = self.lent, {}  # They may be whole photos.
        features = self._columns.source.table.features
        edited = {
            name: value
            for name, (value, before) in lent.items()
            if name not in self.written
            and name not in replaced
            # A stream may hold objects of any class, in which an edit cannot be seen.
            and ((is_returned and type(features.get(name)) is Objects) or not is_unchanged(value, before))
        }
        return self.written | edited

    def __setitem__(self, name: str, value: object) -> None:
        self.written[name] = value

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        self.written[name] = DELETED

    def __contains__(self, name: object) -> bool:
        return self.written[name] is not DELETED if name in self.written else name in self._columns.names

    def __iter__(self) -> Iterator[str]:
        return (name for name in {**self._columns.names, **self.written} if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def copy(self) -> Example:
        return RowCopy(self)

    def __or__(self, other: Mapping[str, object]) -> Example:
        return RowCopy({**self, **other})

    def __ror__(self, other: Mapping[str, object]) -> Example:
        return RowCopy({**other, **self})

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)

    def __repr__(self) -> str:
        return repr(dict(self))
