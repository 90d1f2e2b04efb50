"""Rows for a stock torch loader, which asks for a list of samples only to stack them again.

The list makes its rows when someone looks past the first. That first row has a type of its own in torch's table of
collate functions, so `default_collate` comes to us, and gets the columns as they are.
"""

from __future__ import annotations

import operator
from typing import Any

from feedline.core.batch import Batch
from feedline.core.collate import default_collate
from feedline.core.torch_private import collate_fn_map


class _FirstRow(dict[str, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class LazyRows(list[Any]):
    """Only for rows of tensors. C code that reads a list directly, as Arrow's does, cannot take those anyway."""

    def __init__(self, batch: Batch, count: int) -> None:
        self._first = batch.cut(0, 1).rows()[0]
        self._batch: Batch | None = batch
        super().__init__([_FirstRow(self._first), *[None] * (count - 1)])

    def _fill(self) -> None:
        if self._batch is not None:
            batch, self._batch = self._batch, None
            self[1:] = batch.rows()[1:]

    def __getitem__(self, index: Any) -> Any:
        if index != 0:
            self._fill()
        return super().__getitem__(index)

    def __radd__(self, other: list[Any]) -> list[Any]:
        return [*other, *self]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (list(self),)

    def untouched(self) -> Batch | None:
        """A tensor that was edited in place is a view of its column, but a list or a dict is not."""
        if self._batch is None or list(self[0]) != list(self._first):
            return None
        values = self._first.values()
        same = all(map(operator.is_, self[0].values(), values)) and not any(isinstance(v, list | dict) for v in values)
        return self._batch if same else None


def _filling(name: str) -> Any:
    def method(self: LazyRows, *args: Any, **kwargs: Any) -> Any:
        self._fill()
        return getattr(list, name)(self, *args, **kwargs)

    return method


_NEEDS_NO_ROWS = {"__new__", "__len__", "__getattribute__", "__class_getitem__", "__hash__", "__sizeof__", "__doc__"}
for _name in vars(list).keys() - vars(LazyRows).keys() - _NEEDS_NO_ROWS:
    setattr(LazyRows, _name, _filling(_name))


def _collate(rows: Any, collate_fn_map: Any = None) -> Any:
    batch = rows.untouched() if isinstance(rows, LazyRows) else None
    return default_collate([dict(row) for row in rows]) if batch is None else batch.collate()


collate_fn_map[_FirstRow] = _collate
