"""What a `Dataset` holds, how it is indexed, and the format in which its rows come out."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, SupportsIndex, TypedDict, overload

import pyarrow as pa

from feedline.core import html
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
from feedline.datasets._types import Columnar, Example, Transform
from feedline.datasets.features import ClassLabel, Feature, Features, Value
from feedline.datasets.info import DatasetInfo

_ITERATED_BYTES = 1 << 20


def _copied(feature: Feature) -> Feature:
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


class FormatDict(TypedDict):
    """What `Dataset.format` gives."""

    type: str | None
    format_kwargs: dict[str, Any]
    columns: list[str]
    output_all_columns: bool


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

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_last_source"}

    def __fingerprint__(self) -> object:
        """What the cache of `map` knows a dataset by, when a function uses one."""
        return self.__getstate__() | {"_table": data_key(self._table), "info": vars(self.info)}

    # Looking at it

    @property
    def features(self) -> Features:
        """The feature of each column. It is a copy, so it can be edited and given to `cast`."""
        features = (self.info.features or Features()).items()
        return Features({name: kind if type(kind) is Value else _copied(kind) for name, kind in features})

    @property
    def column_names(self) -> list[str]:
        """The names of the columns, in order."""
        return list(self._table.views)

    @property
    def num_rows(self) -> int:
        """The same as `len(dataset)`."""
        return len(self._table)

    @property
    def num_columns(self) -> int:
        """How many columns there are."""
        return len(self._table.views)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and of columns."""
        return self.num_rows, self.num_columns

    @property
    def data(self) -> pa.Table:
        """The rows as an Arrow table. That copies them, unless they are in their stored order."""
        return self._table.arrow()

    @property
    def cache_files(self) -> list[dict[str, str]]:
        """The files that hold the rows, each as `{"filename": path}`. A dataset in memory has none."""
        holders = (holder for view in self._table.views.values() for holder, _ in view.store.parts)
        return [{"filename": path} for path in dict.fromkeys(h.path for h in holders if isinstance(h, OnDisk))]

    def __len__(self) -> int:
        return len(self._table)

    def __repr__(self) -> str:
        return f"Dataset({{\n    features: {self.column_names},\n    num_rows: {self.num_rows}\n}})"

    def _repr_html_(self) -> str:
        plain = TableSource(self._table, Format())
        labels = {name: feature.names for name, feature in self.features.items() if isinstance(feature, ClassLabel)}

        def row(index: int) -> Example:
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

    @overload
    def __getitem__(self, key: str) -> Column[Any]: ...
    @overload
    def __getitem__(self, key: SupportsIndex | slice | Iterable[int]) -> Example: ...
    def __getitem__(self, key: str | SupportsIndex | slice | Iterable[int]) -> object:
        """A number gives a row, a slice or a list gives a batch of columns, and a name gives a column.

        Under the pandas and Arrow formats, rows and batches are tables of that library.

        >>> dataset[0], dataset[:2]["text"]
        ({'text': 'a', 'label': 0}, ['a', 'b'])
        """
        if type(key) is int or selection.is_one_row(key):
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

    def __getitems__(self, keys: Sequence[int]) -> list[Example]:
        """The rows of one batch, for torch's loader. Each column is read and converted once for them all."""
        if type(self).__getitem__ is not DatasetBase.__getitem__ or self._format.gives_frames:
            return [self[key] for key in keys]
        return self._source.read(selection.rows_of(keys, len(self)), stacked=True).rows()

    def __iter__(self) -> Iterator[Example]:
        source = self._source
        if source.has_media or self._format.type in ("arrow", "pandas", "custom"):
            return map(source.row, range(len(self)))
        spans = self._table.spans(min(max(_ITERATED_BYTES // max(self._table.row_bytes, 1), 1), 1000))
        return (row for rows in spans for row in source.read(rows).rows())

    def iter(self, batch_size: int, drop_last_batch: bool = False) -> Iterator[Columnar]:
        """Go through the rows in batches.

        >>> [batch["text"] for batch in dataset.iter(3)]
        [['a', 'b', 'c'], ['d']]
        """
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
        """The different values of a column, in the order in which they first appear.

        >>> dataset.unique("label")
        [0, 1]
        """
        return column_verbs.unique(self._table, column).to_pylist()

    # Formats

    @property
    def format(self) -> FormatDict:
        """The arguments of the last call of `set_format`."""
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
        **format_kwargs: object,
    ) -> None:
        """Choose how rows come out: "torch", "numpy", "jax", "pandas", "arrow", or None for Python objects.

        Integers become int64 and floats float32, unless `keep_dtypes=True` or a `dtype=` says otherwise. Images are
        channels first in torch, unless `layout="HWC"`. `device=` is for torch and JAX.

        >>> dataset.set_format("torch", columns="label")
        >>> dataset[1]
        {'label': tensor(1)}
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
        """As `set_format`, but it returns a new dataset and leaves this one as it is.

        >>> dataset.with_format("numpy")[:]["label"]
        array([0, 1, 0, 1])
        """
        dataset = self._with(self._table)
        dataset.set_format(type, columns, output_all_columns, **format_kwargs)
        return dataset

    def reset_format(self) -> None:
        """Give Python objects again, with all the columns and no transform.

        >>> dataset.reset_format()
        """
        self.set_format()

    @contextlib.contextmanager
    def formatted_as(
        self,
        type: str | None = None,
        columns: Names | None = None,
        output_all_columns: bool = False,
        **format_kwargs: object,
    ) -> Iterator[None]:
        """As `set_format`, but only until the block ends.

        >>> with dataset.formatted_as("numpy"):
        ...     dataset[:]["label"]
        array([0, 1, 0, 1])
        """
        before = self._format
        self.set_format(type, columns, output_all_columns, **format_kwargs)
        try:
            yield
        finally:
            self.set_format(before.type, before.columns, before.output_all_columns, **before.options)

    def set_transform(
        self, transform: Transform | None, columns: Names | None = None, output_all_columns: bool = False
    ) -> None:
        """Apply a function to each batch of columns as it is read, in place of a format.

        A dict gives a function for the cells of each column that it names, and the others come as tensors. Transforms
        of an image column are then fused: `dataset.with_transform({"image": Compose([...])})`. A function of your own
        gets the image as it is stored.

        >>> dataset.set_transform(lambda batch: {"length": [len(text) for text in batch["text"]]})
        >>> dataset[0]
        {'length': 1}
        """
        if transform is None:
            self.set_format(None, columns, output_all_columns)
        else:
            self.set_format("custom", columns, output_all_columns, transform=transform)

    def with_transform(
        self, transform: Transform | None, columns: Names | None = None, output_all_columns: bool = False
    ) -> Self:
        """As `set_transform`, but it returns a new dataset and leaves this one as it is.

        >>> dataset.with_transform({"text": str.upper})[0]
        {'text': 'A', 'label': tensor(0)}
        """
        dataset = self._with(self._table)
        dataset.set_transform(transform, columns, output_all_columns)
        return dataset
