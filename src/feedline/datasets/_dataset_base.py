"""What a `Dataset` holds, how it is indexed, and the format in which its rows come out."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import pyarrow as pa

from feedline.core import html
from feedline.core.deferred import Deferred
from feedline.core.errors import checked_count
from feedline.core.indexed import Indexed, Planning, behaves_as
from feedline.core.names import Names
from feedline.datasets._build import columns as column_verbs
from feedline.datasets._column import Column
from feedline.datasets._formats.encoding import Block
from feedline.datasets._formats.formatting import Format
from feedline.datasets._formats.media import data_key
from feedline.datasets._formats.source import TableSource
from feedline.datasets._table import selection
from feedline.datasets._table.table import OnDisk, Table
from feedline.datasets.features import ClassLabel, Features, Value
from feedline.datasets.info import DatasetInfo

lazy_rows = Deferred("feedline.datasets._formats.lazy_rows")  # It extends torch's collation.
_ITERATED_BYTES = 1 << 20


def _copied(feature: Any) -> Any:
    """Class names may be many, and this is called in loops, so they are not copied one by one."""
    if not isinstance(feature, ClassLabel):
        return copy.deepcopy(feature)
    label = copy.copy(feature)
    label.names = feature.names.copy()
    return label


def _planned(table: Table, format: Format, planning: Planning) -> TableSource:
    source = TableSource(table, format, planning)
    if functions := source.by_column:
        planning.watch(lambda: functions == format.options["transform"])
    return source


class DatasetBase:
    _last_source: tuple[TableSource, Planning] | None = None

    def __init__(
        self, arrow_table: pa.Table | Table, info: DatasetInfo | None = None, split: str | None = None
    ) -> None:
        if isinstance(arrow_table, pa.Table):
            block = Block.of(arrow_table)
            features = block.features if info is None or info.features is None else Features(info.features)
            arrow_table = Table.in_memory(block.conform(features), features)
        self._table, self._format, self.split = arrow_table, Format(), split and str(split)
        self.info = dataclasses.replace(info or DatasetInfo(), features=arrow_table.features.copy())

    def _with(self, table: Table, renamed: Mapping[str, str] | None = None) -> Self:
        dataset = copy.copy(self)
        dataset._table = table
        dataset._format = self._format.following(renamed or {}, self._table.views, table.views)
        dataset.info = dataclasses.replace(self.info, features=Features(table.features))
        return dataset

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_last_source"}

    def __fingerprint__(self) -> Any:
        """What the cache of `map` knows a dataset by, when a function uses one."""
        return self.__getstate__() | {"_table": data_key(self._table), "info": vars(self.info)}

    # Looking at it

    @property
    def features(self) -> Features:
        """A copy, as in `datasets`, so that it can be edited and given to `cast`."""
        features = (self.info.features or Features()).items()
        return Features({name: kind if type(kind) is Value else _copied(kind) for name, kind in features})

    @property
    def column_names(self) -> list[str]:
        return list(self._table.views)

    @property
    def num_rows(self) -> int:
        return len(self._table)

    @property
    def num_columns(self) -> int:
        return len(self._table.views)

    @property
    def shape(self) -> tuple[int, int]:
        return self.num_rows, self.num_columns

    @property
    def data(self) -> pa.Table:
        """The rows as an Arrow table. That copies them, unless they are in their stored order."""
        return self._table.arrow()

    @property
    def cache_files(self) -> list[dict[str, str]]:
        holders = (holder for view in self._table.views.values() for holder, _ in view.store.parts)
        return [{"filename": path} for path in dict.fromkeys(h.path for h in holders if isinstance(h, OnDisk))]

    def __len__(self) -> int:
        return len(self._table)

    def __repr__(self) -> str:
        return f"Dataset({{\n    features: {self.column_names},\n    num_rows: {self.num_rows}\n}})"

    def _repr_html_(self) -> str:
        plain = TableSource(self._table, Format())
        labels = {name: feature.names for name, feature in self.features.items() if isinstance(feature, ClassLabel)}

        def row(index: int) -> dict[str, Any]:
            cells = plain.row(index)
            return cells | {
                n: f"{cells[n]} ({names[cells[n]]})" for n, names in labels.items() if cells[n] in range(len(names))
            }

        headers = {
            name: kind.dtype if type(kind) is Value else type(kind).__name__ for name, kind in self.features.items()
        }
        return html.table(f"Dataset of {len(self):,} rows", headers, len(self), row)

    @property
    def _source(self) -> TableSource:
        """It is kept from one read to the next, unless the transform of a column has changed."""
        if self._last_source is not None:
            source, planning = self._last_source
            if not source.by_column or planning.is_current():
                return source
        planning = Planning()
        self._last_source = _planned(self._table, self._format, planning), planning
        return self._last_source[0]

    def __getitem__(self, key: Any) -> Any:
        """A number gives a row, a slice or list a batch of columns, and a name a column."""
        if type(key) is int or (hasattr(key, "__index__") and getattr(key, "ndim", 0) == 0):
            index, length = operator.index(key), self._table.length
            if not -length <= index < length:
                raise IndexError(f"Index {index} is out of range for a dataset of {length} rows.")
            return self._source.row(index % length)
        if not isinstance(key, str):
            return self._source.batch(selection.rows_of(key, len(self)))
        if self._source.transform is not None:  # It may need every column, and may make this one.
            return Column(self._source, (key,))
        source = TableSource(self._table.only([key]), dataclasses.replace(self._format, output_all_columns=True))
        if self._format.gives_frames:
            return source.batch(range(len(self)))[key]
        return Column(source, (key,))

    def __getitems__(self, keys: Sequence[int]) -> list[Any]:
        if type(self).__getitem__ is not DatasetBase.__getitem__ or self._format.gives_frames:
            return [self[key] for key in keys]
        batch = self._source.read(selection.rows_of(keys, len(self)))
        return lazy_rows.LazyRows(batch, len(keys)) if self._format.type == "torch" and len(keys) > 1 else batch.rows()

    def __iter__(self) -> Iterator[Any]:
        source = self._source
        if source.has_media or self._format.type in ("arrow", "pandas", "custom"):
            return map(source.row, range(len(self)))
        spans = self._table.spans(min(max(_ITERATED_BYTES // max(self._table.row_bytes, 1), 1), 1000))
        return (row for rows in spans for row in source.read(rows).rows())

    def iter(self, batch_size: int, drop_last_batch: bool = False) -> Iterator[Any]:
        """Batches of consecutive rows."""
        batch_size = checked_count("batch_size", batch_size)
        end = len(self) - len(self) % batch_size * drop_last_batch
        step = batch_size * max(min(_ITERATED_BYTES // max(self._table.row_bytes, 1), 4096) // batch_size, 1)
        return self._source.batches(batch_size, (range(at, min(at + step, end)) for at in range(0, end, step)))

    def __plan__(self, planning: Planning) -> Indexed | None:
        format = self._format
        planning.watch(lambda: self._format is format)
        plannable = behaves_as(self, DatasetBase) and not self._format.gives_frames
        return _planned(self._table, format, planning) if plannable else None

    def unique(self, column: str) -> list[Any]:
        return column_verbs.unique(self._table, column).to_pylist()

    # Formats

    @property
    def format(self) -> dict[str, Any]:
        format = self._format
        columns = self.column_names if format.columns is None else list(format.columns)
        return {
            "type": format.type,
            "format_kwargs": format.options,
            "columns": columns,
            "output_all_columns": format.output_all_columns,
        }

    def set_format(
        self,
        type: str | None = None,
        columns: Names | None = None,
        output_all_columns: bool = False,
        **format_kwargs: Any,
    ) -> None:
        """Choose how rows come out: "torch", "numpy", "jax", "pandas", "arrow", or None for Python objects.

        Integers become int64 and floats float32, unless `keep_dtypes=True` or a `dtype=` says otherwise. Images are
        channels first in torch, unless `layout="HWC"`. `device=` is for torch and JAX.
        """
        format = Format.checked(type, columns, output_all_columns, format_kwargs)
        transform = format_kwargs.get("transform")
        self._table.check([*(format.columns or ()), *(transform if isinstance(transform, Mapping) else ())])
        self._format = format
        self._last_source = None

    def with_format(
        self,
        type: str | None = None,
        columns: Names | None = None,
        output_all_columns: bool = False,
        **format_kwargs: Any,
    ) -> Self:
        dataset = self._with(self._table)
        dataset.set_format(type, columns, output_all_columns, **format_kwargs)
        return dataset

    def reset_format(self) -> None:
        self.set_format()

    @contextlib.contextmanager
    def formatted_as(
        self,
        type: str | None = None,
        columns: Names | None = None,
        output_all_columns: bool = False,
        **format_kwargs: Any,
    ) -> Iterator[None]:
        before = self._format
        self.set_format(type, columns, output_all_columns, **format_kwargs)
        try:
            yield
        finally:
            self.set_format(before.type, before.columns, before.output_all_columns, **before.options)

    def set_transform(self, transform: Any, columns: Names | None = None, output_all_columns: bool = False) -> None:
        """Apply a function to each batch of columns as it is read, in place of a format.

        A dict gives a function for the cells of each column that it names, and the others come as tensors. Transforms
        of an image column are then fused: `dataset.with_transform({"image": Compose([...])})`. A function of your own
        gets the image as it is stored.
        """
        if transform is None:
            self.set_format(None, columns, output_all_columns)
        else:
            self.set_format("custom", columns, output_all_columns, transform=transform)

    def with_transform(self, transform: Any, columns: Names | None = None, output_all_columns: bool = False) -> Self:
        dataset = self._with(self._table)
        dataset.set_transform(transform, columns, output_all_columns)
        return dataset
