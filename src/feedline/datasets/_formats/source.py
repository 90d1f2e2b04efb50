"""A table under a format: the one way in which rows are read, by indexing, by `map` and by the loader."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from feedline.core.batch import ArrayBatch, Batch, Form, Indices, Record, Rows
from feedline.core.deferred import is_tensor
from feedline.core.indexed import Planning, SlowPath, Traits, in_range
from feedline.core.keys import RandomKey, draw_seed
from feedline.core.ragged import columnar
from feedline.datasets._formats.formatting import Format, Formatter, joined_list, to_pandas
from feedline.datasets._table import table as tables
from feedline.datasets._table.table import InMemory, Table, View, as_array
from feedline.datasets._types import Cells, Columnar, Example
from feedline.datasets.features import Feature, Image, Objects, is_media, storage_type

if TYPE_CHECKING:
    import pandas as pd

    from feedline.datasets._formats.images import TableImages

_PROBES = 16  # Rows that go into a table's identity.
_LONG_ROW = 16 << 10  # Such rows become objects where they lie, since gathering them would be one more copy.
_PYTHON = Formatter()
TRANSFORM = SlowPath("the transform", 'runs in Python. with_transform({"image": Compose(...)}) is fused.')


class Converted(Batch):
    """A batch that is moved to a device, or made into another kind of array, once it is rows or is collated."""

    __slots__ = ("batch", "formatter")

    def __init__(self, batch: Batch, formatter: Formatter) -> None:
        self.batch, self.formatter = batch, formatter

    def rows(self) -> list[Example]:
        return self.formatter.convert(self.batch.rows())

    def cut(self, start: int, stop: int) -> Batch:
        return Converted(self.batch.cut(start, stop), self.formatter)

    def collate(self) -> Columnar:
        return self.formatter.convert(self.batch.collate())


def as_batch(values: Cells) -> Batch:
    """One column that user code has returned. It is copied, since the next call may refill it."""
    if is_tensor(values):
        return ArrayBatch(values.clone(), "tensor")
    if isinstance(values, np.ndarray) and values.dtype.kind in "biufc":
        return ArrayBatch(values.copy(), "numpy")
    return Rows(list(values))


class TableSource:
    """A table and the format in which its rows come out. To the loader it is an `Indexed`."""

    def __init__(self, table: Table, format: Format, planning: Planning | None = None) -> None:
        self.table, self.format = table, format
        transform = format.options.get("transform")
        self.by_column: dict[str, Callable[..., object]] = dict(transform) if isinstance(transform, Mapping) else {}
        self.transform = None if isinstance(transform, Mapping) else transform
        self.formatter = Formatter("torch") if self.by_column else _PYTHON
        if format.type in ("torch", "numpy", "jax"):
            self.formatter = Formatter(format.type, **format.options)
        chosen = table.views if format.columns is None else set(format.columns)
        self.formatted = dict.fromkeys(name for name in table.views if name in chosen)
        self.names = list(self.formatted | dict.fromkeys(table.views) if format.output_all_columns else self.formatted)
        self._images = {name: self._plan_images(name, planning) for name in self.by_column if name in self.formatted}

    def _plan_images(self, name: str, planning: Planning | None) -> TableImages | None:
        feature = self.table.features[name]
        if not (isinstance(feature, Image) and feature.decode and feature.mode in (None, "L", "RGB")):
            return None
        from feedline.datasets._formats.images import TableImages, wants_stored_image

        if feature.mode is None and wants_stored_image(self.by_column[name]):
            return None
        view = self.table.views[name]
        if not isinstance(view, View):  # A piece of a stream.
            view = View.of([InMemory(self.table.only([name]).arrow(range(len(self.table))))], name)
        return TableImages(view, name, feature, self.by_column[name], planning or Planning())

    def __len__(self) -> int:
        return len(self.table)

    def formatter_of(self, name: str) -> Formatter:
        return self.formatter if name in self.formatted else _PYTHON

    def column(self, name: str, rows: tables.Rows, key: RandomKey | None = None, stacked: bool = False) -> Batch:
        """One column, before any transform of the whole batch."""
        if (images := self._images.get(name)) is not None and len(rows):
            key = key or RandomKey(draw_seed() if images.traits().draws else 0, range(len(rows)))
            return images.take(as_array(rows), key.branch(name))
        arrays, feature = self.table.views[name].take(rows), self.table.features[name]
        if name in self._images:
            return Rows(list(map(self.by_column[name], _PYTHON.column(arrays, feature, name).rows())))
        return self.formatter_of(name).column(arrays, feature, name, stacked)

    def transformed(self, rows: tables.Rows) -> Columnar:
        assert self.transform is not None
        result = self.transform({name: self.column(name, rows).rows() for name in self.formatted})
        others = {name: self.column(name, rows).rows() for name in self.names if name not in self.formatted}
        return {**result, **others} if others else result

    def read(self, rows: tables.Rows, key: RandomKey | None = None, stacked: bool = False) -> Batch:
        if self.transform is None:
            if not self.names:
                return Rows([{} for _ in rows])
            record = Record([self.column(name, rows, key, stacked) for name in self.names], self.names)
            return Converted(record, self.formatter) if self.formatter.converts else record
        result = self.transformed(rows)
        if (
            not isinstance(result, Mapping)
            or len({len(v) if hasattr(v, "__len__") else None for v in result.values()} - {0}) != 1
        ):
            raise TypeError(
                f"A transform must return a dict of columns, each with an item for each row, not {result!r:.200}"
            )
        return Record([as_batch(values) for values in result.values()], list(result))

    def take(self, indices: Indices, key: RandomKey) -> Batch:
        """As in `datasets`, a loader gets the numbers that indexing with several rows gives."""
        return self.read(in_range(indices, len(self.table)), key, stacked=True)

    def values(self, name: str, rows: tables.Rows) -> Any:
        """One column as one value, stacked if it can be."""
        formatter = self.formatter_of(name)
        view, feature = self.table.views[name], self.table.features[name]
        if formatter is _PYTHON and not is_media(feature) and type(feature) is not Objects:
            if not isinstance(rows, range) and view.store.row_bytes > _LONG_ROW:
                return [chunk[row].as_py() for chunk, row in map(view.locate, rows.tolist())]
            return joined_list(view.take(rows))
        # Text stays a list.
        form: Form = "tensor" if formatter.type == "jax" and self._is_text(name) else formatter.form
        values = columnar(self.column(name, rows, stacked=True), form)
        return formatter.convert(values) if formatter.converts else values

    def _is_text(self, name: str) -> bool:
        return getattr(self.table.features[name], "dtype", "").endswith("string")

    def batch(self, rows: tables.Rows) -> Columnar:
        """What indexing with several rows gives."""
        if self.format.gives_frames:
            return self._framed(self.table.only(self.names).arrow(rows))
        return (
            {name: self.values(name, rows) for name in self.names} if self.transform is None else self.transformed(rows)
        )

    def batches(self, size: int, spans: Iterable[range]) -> Iterator[Columnar]:
        """`batch` for each `size` rows. Arrow data and Python objects are made a span at a time, and then cut."""
        # Thousands of lists and dicts at a time would keep the garbage collector busy.
        nested = size >= 32 and any(storage_type(self.table.features[name]).num_fields for name in self.names)
        for span in spans:
            starts = range(0, len(span), size)
            if self.format.gives_frames:
                table = self.table.only(self.names).arrow(span)
                yield from (self._framed(table.slice(start, size)) for start in starts)
            elif self.format.type is None and not (nested or self.has_media):
                columns = self.batch(span).items()
                yield from ({name: cells[start : start + size] for name, cells in columns} for start in starts)
            else:
                yield from (self.batch(span[start : start + size]) for start in starts)

    def _framed(self, table: pa.Table) -> pa.Table | pd.DataFrame:
        return table if self.format.type == "arrow" else to_pandas(table, self.table.features)

    @functools.cached_property
    def _cells(
        self,
    ) -> Sequence[tuple[str, Callable[[int], tuple[pa.Array, int]], Callable[..., object], Feature]] | None:
        """What `row` needs for each column, looked up once. None under a format that has no single cells."""
        if self.format.type in ("arrow", "pandas", "custom"):
            return None
        return [(n, self.table.views[n].locate, self.formatter_of(n).cell, self.table.features[n]) for n in self.names]

    def row(self, index: int) -> Example:
        """What indexing with one row gives."""
        if self._cells is None:
            rows = range(index, index + 1)
            return self.read(rows).rows()[0] if self.format.type == "custom" else self.batch(rows)
        row = {name: cell(*locate(index), feature, name) for name, locate, cell, feature in self._cells}
        return self.formatter.convert(row) if self.formatter.converts else row

    @functools.cached_property
    def has_media(self) -> bool:
        return any(is_media(self.table.features[name]) for name in self.names)

    def traits(self) -> Traits:
        note = f"table columns, gathered a batch at a time: {', '.join(self.names)}"
        size = 1 << 20 if self.has_media else sum(self.table.views[name].store.row_bytes for name in self.names)
        traits = Traits((note,), sample_bytes=size, immutable=not self.has_media)
        if self.transform is not None:
            traits += Traits(("the transform, called as written",), (TRANSFORM,))
        for name, images in self._images.items():
            traits += Traits(user_code=(SlowPath(f"the transform of {name!r}"),)) if images is None else images.traits()
        return traits

    def identity(self) -> list[object]:
        """A few of the rows stand for the table, so that the same data is recognised on another machine."""
        rows = np.linspace(0, len(self.table) - 1, min(len(self.table), _PROBES), dtype=np.int64)
        plain = [name for name, feature in self.table.features.items() if not is_media(feature)]
        return [len(self.table), list(self.table.views), repr(self.table.only(plain).arrow(rows).to_pydict())]
