"""To and from the objects of Hugging Face `datasets`, without copying their rows."""

from __future__ import annotations

import copy
import operator
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

import pyarrow as pa

from feedline.core.batch import Batch, Indices, Rows
from feedline.core.indexed import Indexed, Planning, behaves_as
from feedline.core.keys import RandomKey
from feedline.datasets._formats.formatting import Format
from feedline.datasets._formats.source import TableSource
from feedline.datasets._io.disk import Saved
from feedline.datasets._table.table import Table, as_array, hash_table
from feedline.datasets.features import Audio, Feature, Features, Image, List, Opaque, Value
from feedline.datasets.info import DatasetInfo
from feedline.storage.types import is_number, is_text

if TYPE_CHECKING:
    import datasets

_DESCRIPTIVE = ("description", "citation", "homepage", "license", "builder_name", "dataset_name", "config_name")


class _TheirTable:
    """A `Holder` for a table of `datasets`. It pickles as that does, which is by path if it is on disk."""

    def __init__(self, theirs: datasets.table.Table) -> None:
        self._theirs = theirs

    @property
    def table(self) -> pa.Table:
        return self._theirs.table

    @property
    def fingerprint(self) -> str:
        return hash_table(self.table)


def _format(theirs: datasets.Dataset) -> Format:
    return Format.checked(
        theirs._format_type, theirs._format_columns, theirs._output_all_columns, dict(theirs._format_kwargs)
    )


def _table(theirs: datasets.Dataset) -> Table:
    features = Features.from_arrow_schema(theirs.data.schema, Features.from_dict(theirs.features.to_dict()))
    table = Table.held_by([_TheirTable(theirs.data)], features)
    return table if theirs._indices is None else table.select(theirs._indices.column(0).to_numpy().view("i8"))


def from_theirs(theirs: datasets.Dataset) -> Saved:
    info = DatasetInfo(**{name: getattr(theirs.info, name) for name in _DESCRIPTIVE})
    return Saved(_table(theirs), _format(theirs), info, theirs.split and str(theirs.split))


def to_theirs(saved: Saved) -> datasets.Dataset:
    import datasets

    table, format, indices = saved.table, saved.format, None
    indexes = [view.index for view in table.views.values()]
    one_index = indexes and all(index is indexes[0] for index in indexes) and not isinstance(indexes[0], range)
    if one_index and len({view.store.length for view in table.views.values()}) == 1:
        rows = pa.table({name: view.store.data for name, view in table.views.items()})
        indices = datasets.table.InMemoryTable(pa.table({"indices": as_array(indexes[0]).view("u8")}))
    else:
        rows = table.arrow()
    features = datasets.Features.from_dict(table.features.to_dict())
    info = datasets.DatasetInfo(features=features, **{name: getattr(saved.info, name) for name in _DESCRIPTIVE})
    theirs = datasets.Dataset(
        rows.cast(features.arrow_schema),
        info,
        saved.split and datasets.Split(saved.split),
        indices,
        os.urandom(8).hex(),
    )
    if format.options.keys() & {"layout", "keep_dtypes"} or isinstance(format.options.get("transform"), dict):
        raise ValueError(
            f"`datasets` has no counterpart for the format options {format.options}. Call with_format() first."
        )
    theirs.set_format(format.type, format.columns and list(format.columns), format.output_all_columns, **format.options)
    return theirs


class _TheirSource(TableSource):
    """Where our formats refuse a value, such as a null among integers or an image at a URL, theirs has an answer."""

    def __init__(self, theirs: datasets.Dataset, table: Table, format: Format, planning: Planning) -> None:
        super().__init__(table, format, planning)
        self._theirs = copy.copy(theirs)  # Its format stays that of this plan.

    def take(self, indices: Indices, key: RandomKey) -> Batch:
        try:
            return super().take(indices, key)
        except (OSError, ValueError):
            if self.transform is not None:  # It must not be called twice.
                raise
            return Rows(self._theirs.__getitems__(indices.tolist()))


def _reads_alike(feature: Feature, format: Format) -> bool:
    """Whether we give the very samples that they do."""
    if isinstance(feature, Mapping):
        return all(_reads_alike(inner, format) for inner in feature.values())
    if isinstance(feature, List):
        return _reads_alike(feature.feature, format)
    gives_arrays = format.type in ("torch", "numpy")
    if isinstance(feature, Image):  # Their PIL images know their files, and their `mode` clips 16 bits.
        return not feature.decode or (gives_arrays and feature.mode is None)
    if isinstance(feature, Value) and gives_arrays:
        return is_number(feature.pa_type) or is_text(feature.pa_type) or feature.dtype in ("bool", "binary")
    return not isinstance(feature, Audio | Opaque)


def _settings(theirs: datasets.Dataset) -> tuple[object, ...]:
    return theirs._format_type, theirs._format_columns, theirs._output_all_columns, theirs._format_kwargs, theirs.data


def plan_theirs(theirs: datasets.Dataset, planning: Planning) -> Indexed | None:
    """None for a dataset that has to be read by its own methods."""
    import datasets

    settings = _settings(theirs)
    planning.watch(lambda: all(map(operator.is_, _settings(theirs), settings)))
    is_stock = behaves_as(theirs, datasets.Dataset) and type(theirs)._getitem is datasets.Dataset._getitem
    if not is_stock or vars(theirs).keys() & {"_getitem", "__getitems__"}:
        return None
    if theirs._format_type not in (None, "torch", "numpy", "custom"):
        return None
    if theirs._format_kwargs.keys() - {"transform", "device"}:  # They pass options on to torch or NumPy.
        return None
    format = _format(theirs)
    table = planning.keep((theirs._fingerprint, id(theirs.data), repr(theirs.features)), lambda: _table(theirs))
    # In the NumPy format, their single rows have other types than their batches.
    if (format.type == "numpy" and not planning.collated) or not _reads_alike(table.features, format):
        return None
    return _TheirSource(theirs, table, format, planning)
