"""From Python objects, arrays and tensors to Arrow."""

from __future__ import annotations

import contextlib
import io
import itertools
import operator
import os
import sys
from collections.abc import Mapping, Sequence
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.core.deferred import is_instance, is_pil_image, is_tensor, torch
from feedline.datasets._table.casting import cast_column, make_lists
from feedline.datasets._types import Cells
from feedline.datasets.features import MEDIA, Audio, Feature, Features, Image, List, from_type, storage_type
from feedline.storage.types import array_of, map_leaves, one_array, plain

if TYPE_CHECKING:
    pass

Encoded = tuple[pa.Array | pa.ChunkedArray, Feature]
_LIST_LIMIT = 2**31 - 1
_PLAIN = (NoneType, int, float, str, bytes, bool)


class Block(NamedTuple):
    """Some rows with their features. `origin` says where they came from, for errors."""

    table: pa.Table
    features: Features
    origin: str = "the data"
    first_row: int = 0

    @classmethod
    def of(cls, table: pa.Table, origin: str = "the data", first_row: int = 0, known: Features | None = None) -> Block:
        return cls(table, Features.from_arrow_schema(table.schema, known), origin, first_row)

    def conform(self, features: Features, advice: str = "") -> pa.Table:
        """The rows under these features. A column that they lack is null."""
        table = self.table
        extra = [name for name in table.column_names if name not in features and table[name].null_count < len(table)]
        if extra:
            raise ValueError(
                f"The column {extra[0]!r} of {self.origin} is not among the features {list(features)}.{advice}"
            )
        columns = {}
        for name, feature in features.items():
            column = table[name] if name in self.features else pa.chunked_array([pa.nulls(len(table))])
            ready = self.features.get(name) == feature and column.type == storage_type(feature)
            where = f"column {name!r} of {self.origin}"
            columns[name] = column if ready else cast_column(column, feature, where, self.first_row, advice)
        return pa.table(columns)


def no_columns(rows: int) -> pa.Table:
    return pa.table({"": pa.nulls(rows)}).drop_columns("")


def _as_numpy(value: object) -> Any:
    if is_tensor(value):
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value) if is_instance(value, "jax", "Array") else value


def _is_pandas(value: object) -> bool:
    pd = sys.modules.get("pandas")
    return pd is not None and isinstance(value, pd.Series | pd.Index | pd.api.extensions.ExtensionArray)


def _image(value: object) -> dict[str, bytes | None]:
    from feedline.datasets._formats.images import pil_image

    image, file = value if is_pil_image(value) else pil_image(_as_numpy(value)), io.BytesIO()
    # Always without loss. The file that an image was opened from may no longer be what it holds.
    options = {"compress_level": 1} if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else None
    image.save(file, "TIFF" if options is None else "PNG", **options or {})
    return {"bytes": file.getvalue(), "path": None}


def _media(value: Any, feature: Image | Audio) -> Mapping[str, object] | None:
    if value is None:
        return None
    if isinstance(value, str | os.PathLike):
        return {"bytes": None, "path": os.fspath(value)}
    if isinstance(value, bytes | bytearray):
        return {"bytes": bytes(value), "path": None}
    if isinstance(value, Mapping) and "array" not in value:
        return {"bytes": value.get("bytes"), "path": value.get("path")}
    if isinstance(feature, Image):
        return _image(value)
    from feedline.datasets._formats.audio import encode

    return {"bytes": encode(_as_numpy(value["array"]), int(value["sampling_rate"])), "path": None}


def _nested(array: np.ndarray) -> pa.Array:
    """Rows of any number of dimensions, as lists."""
    values = pa.array(np.ascontiguousarray(array).reshape(-1))
    for axis in range(array.ndim - 1, 0, -1):
        offsets = np.arange(int(np.prod(array.shape[:axis])) + 1) * array.shape[axis]
        values = make_lists(offsets, values, List(from_type(values.type)), None)
    return values


def _sample(value: Any) -> object:
    """The first thing inside `value` that is not a plain list."""
    while type(value) in (list, tuple):
        value = next((item for item in value if item is not None and (type(item) is not list or item)), None)
    return value


def _encode(values: Any, hint: Feature | None, where: str, first_row: int) -> Encoded:
    """An array, and its feature. `hint` is the feature that is wanted or that the column had."""
    values = _as_numpy(values)
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values, from_type(plain(values.type))
    if _is_pandas(values) and values.dtype != object:
        return _encode(pa.array(values), hint, where, first_row)
    if isinstance(values, np.ndarray) and values.dtype != object and not isinstance(hint, Image | Audio):
        step = max(_LIST_LIMIT // max(values[:1].size, 1), 1)
        parts = [_nested(values[start : start + step].copy()) for start in range(0, max(len(values), 1), step)]
        return _encode(parts[0] if len(parts) == 1 else pa.chunked_array(parts), hint, where, first_row)
    return _encode_objects(values if type(values) is list else list(values), hint, where, first_row)


def _encode_objects(values: list[Any], hint: Feature | None, where: str, first_row: int) -> Encoded:
    first = next((value for value in values if value is not None), None)
    if is_pil_image(first) or isinstance(hint, Image | Audio):
        feature = hint if isinstance(hint, Image | Audio) else Image()
        return pa.array([_media(value, feature) for value in values], MEDIA), feature
    if isinstance(first, Mapping):
        return _encode_dicts(values, hint, where, first_row)
    if isinstance(first, os.PathLike):
        values = [os.fspath(value) if isinstance(value, os.PathLike) else value for value in values]
    # Arrow itself takes single values, and lists of plain ones.
    holds_objects = isinstance(first, Sequence) and type(_sample(values)) not in _PLAIN
    holds_media = isinstance(getattr(hint, "feature", None), Image | Audio) and first is not None
    if holds_objects or holds_media or isinstance(_as_numpy(first), np.ndarray):
        return _encode_lists(values, hint, where, first_row)
    return _encode(array_of(values, where, first_row), hint, where, first_row)


def _checked_types(values: Sequence[object], kinds: type | UnionType, where: str, first_row: int) -> set[type]:
    """The types that there are. All but that of None must be among `kinds`."""
    types = set(map(type, values))
    if misfits := {kind for kind in types - {NoneType} if not issubclass(kind, kinds)}:
        row, value = next(pair for pair in enumerate(values) if type(pair[1]) in misfits)
        raise ValueError(f"Row {first_row + row + 1} in {where} does not fit the rows before it: {value!r:.80}")
    return types


def _nulls(values: Sequence[object]) -> pa.Array:
    return pa.array([value is None for value in values])


def _fields(rows: Sequence[Mapping[str, object]]) -> dict[str, list[object]]:
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(itertools.chain.from_iterable(rows))}


def _encode_dicts(values: list[Any], hint: Feature | None, where: str, first_row: int) -> Encoded:
    mask = _nulls(values) if NoneType in _checked_types(values, Mapping, where, first_row) else None
    fields = _fields(values if mask is None else [{} if value is None else value for value in values])
    if not fields:
        return pa.array(values, pa.struct([])), {}
    hints = hint if isinstance(hint, Mapping) else {}
    parts = {name: _encode(cells, hints.get(name), f"{name!r} in {where}", first_row) for name, cells in fields.items()}
    array = pa.StructArray.from_arrays([one_array(part) for part, _ in parts.values()], list(parts), mask=mask)
    return array, {name: feature for name, (_, feature) in parts.items()}


def _encode_lists(values: list[Any], hint: Feature | None, where: str, first_row: int) -> Encoded:
    if not set(map(type, values)) <= {list, np.ndarray, NoneType}:
        values = list(map(_as_numpy, values))
    rows = [value for value in values if value is not None]
    if isinstance(rows[0], np.ndarray) and rows[0].ndim == 0:
        return _encode([None if value is None else np.asarray(value)[()] for value in values], hint, where, first_row)
    types = _checked_types(values, list | tuple | range | np.ndarray, where, first_row) - {NoneType}
    alike = all(issubclass(kind, np.ndarray) for kind in types) and len({(r.shape[1:], r.dtype) for r in rows}) == 1
    flat = np.concatenate(rows) if alike else list(itertools.chain.from_iterable(rows))
    items, feature = _encode(flat, getattr(hint, "feature", None), f"the items of {where}", 0)
    offsets = np.cumsum([0, *map(operator.length_hint, values)])  # That of None is 0.
    mask = _nulls(values) if len(rows) < len(values) else None
    return make_lists(offsets, one_array(items), List(feature), mask), List(feature)


def _kinds(kind: pa.DataType) -> pa.DataType:
    """`kind` without its widths and lengths."""
    if pa.types.is_fixed_size_list(kind) or pa.types.is_large_list(kind):
        kind = pa.list_(kind.value_type)
    if pa.types.is_list(kind):
        return pa.list_(_kinds(kind.value_type))
    widest = (
        (pa.types.is_integer, pa.int64()),
        (pa.types.is_floating, pa.float64()),
        (pa.types.is_large_string, pa.string()),
    )
    return map_leaves(kind, lambda leaf: next((wide for test, wide in widest if test(leaf)), leaf))


def _as_before(values: Cells, before: Feature | None, where: str, first_row: int) -> Encoded:
    """A column keeps the feature that it had, if its new values are of the same kind and fit."""
    first = next((value for value in values if value is not None), None) if isinstance(before, Image | Audio) else None
    still_media = (
        first is None or is_pil_image(first) or (isinstance(first, Mapping) and {"array", "bytes", "path"} & set(first))
    )
    array, feature = _encode(values, before if still_media else None, where, first_row)
    if before is not None and (array.null_count == len(array) or _kinds(array.type) == _kinds(storage_type(before))):
        with contextlib.suppress(ValueError):
            return cast_column(array, before, where), before
    return array, feature


def check_columns(columns: Mapping[str, Cells], origin: str) -> int:
    """The length that the columns share. It raises if they have none, or if one is not a column."""
    for name, values in columns.items():
        if (
            isinstance(values, str | bytes | Mapping)
            or not hasattr(values, "__len__")
            or getattr(values, "ndim", 1) == 0
        ):
            raise TypeError(
                f"The column {name!r} of {origin} must be a list with an item for each row, not {values!r:.60}"
            )
    lengths = {name: len(values) for name, values in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The columns of {origin} differ in length: {lengths}")
    return max(lengths.values(), default=0)


def encode_columns(
    columns: Mapping[str, Cells],
    features: Mapping[str, Feature] | None = None,
    before: Mapping[str, Feature] | None = None,
    origin: str = "the data",
    first_row: int = 0,
) -> Block:
    """Columns of Python objects as Arrow.

    A column that `features` names must fit that feature. Any other keeps the feature that it had `before`, if it can.
    """
    arrays, found = {}, {}
    check_columns(columns, origin)
    for name, values in columns.items():
        where = f"column {name!r} of {origin}"
        if features is not None and name in features:
            found[name] = features[name]
            arrays[name] = cast_column(_encode(values, found[name], where, first_row)[0], found[name], where, first_row)
        else:
            array, found[name] = _as_before(values, (before or {}).get(name), where, first_row)
            arrays[name] = array if array.type == storage_type(found[name]) else cast_column(array, found[name], where)
    return Block(pa.table(arrays), Features(found), origin, first_row)


def columns_of(rows: Sequence[Mapping[str, object]]) -> dict[str, list[object]]:
    """A key that a row lacks is None there."""
    _checked_types(rows, Mapping, "the data, whose rows must be dicts,", 0)
    return _fields(rows)
