"""To and from the objects of Hugging Face `datasets`, without copying their rows."""

from __future__ import annotations

import os
from typing import Any

import pyarrow as pa

from feedline.core.indexed import Indexed, Planning, behaves_as
from feedline.datasets.disk import Saved
from feedline.datasets.features import Audio, Features, Opaque, contains
from feedline.datasets.formatting import Format
from feedline.datasets.info import DatasetInfo
from feedline.datasets.source import TableSource
from feedline.datasets.table import Table, as_array, hash_table

_DESCRIPTIVE = ("description", "citation", "homepage", "license", "builder_name", "dataset_name", "config_name")


class _TheirTable:
    """It pickles as theirs does, which is by path if it is on disk."""

    def __init__(self, theirs: Any) -> None:
        self._theirs = theirs

    @property
    def table(self) -> pa.Table:
        return self._theirs.table

    @property
    def fingerprint(self) -> str:
        return hash_table(self.table)


def _format(theirs: Any) -> Format:
    return Format.checked(
        theirs._format_type, theirs._format_columns, theirs._output_all_columns, dict(theirs._format_kwargs)
    )


def _table(theirs: Any) -> Table:
    features = Features.from_arrow_schema(theirs.data.schema, Features.from_dict(theirs.features.to_dict()))
    table = Table.held_by([_TheirTable(theirs.data)], features)
    return table if theirs._indices is None else table.select(theirs._indices.column(0).to_numpy().view("i8"))


def from_theirs(theirs: Any) -> Saved:
    info = DatasetInfo(**{name: getattr(theirs.info, name) for name in _DESCRIPTIVE})
    return Saved(_table(theirs), _format(theirs), info, theirs.split and str(theirs.split))


def to_theirs(saved: Saved) -> Any:
    import datasets

    table, format, indices = saved.table, saved.format, None
    indexes = [view.index for view in table.views.values()]
    one_index = indexes and all(index is indexes[0] for index in indexes) and not isinstance(indexes[0], range)
    if one_index and len({len(view.store.data) for view in table.views.values()}) == 1:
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


def plan_theirs(theirs: Any, planning: Planning) -> Indexed | None:
    import datasets

    if not behaves_as(theirs, datasets.Dataset) or theirs._format_type not in (None, "torch", "numpy", "custom"):
        return None
    try:
        format = _format(theirs)
    except TypeError:  # An option that they pass on to torch.
        return None
    table = planning.keep((theirs._fingerprint, id(theirs.data)), lambda: _table(theirs))
    if contains(table.features, Audio | Opaque):  # They decode these their own way.
        return None
    return TableSource(table, format, planning, tensors_only=True)
