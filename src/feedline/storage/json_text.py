"""Arrow data as JSON, a column at a time. Python's encoder takes only the values that Arrow cannot write."""

from __future__ import annotations

import base64
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute as pc

from feedline.storage.types import in_bulk, is_list, is_text, list_parts, one_array

_TEXT = pa.large_string()


def as_text(value: Any) -> str:
    """For a value that JSON has no type for."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def text_of(cells: pa.Array) -> pa.Buffer:
    """Large strings, end to end."""
    _, offsets, data = cells.buffers()
    edges = np.frombuffer(offsets, np.int64, len(cells) + 1, 8 * cells.offset)
    return data[edges[0] : edges[-1]]


def _joined(*parts: Any) -> pa.Array:
    """Null wherever a part is."""
    return pc.binary_join_element_wise(*(pa.scalar(p, _TEXT) if type(p) is str else p for p in (*parts, "")))


def _floats(doubles: pa.Array) -> pa.Array:
    """Arrow writes 4.0 as 4."""
    text = doubles.cast(_TEXT)
    if pc.any(pc.equal(pc.floor(doubles), doubles)).as_py():
        return pc.replace_substring_regex(text, r"^-?\d+$", r"\0.0")
    return text


class JsonText:
    def __init__(self, ensure_ascii: bool) -> None:
        self._encode = json.JSONEncoder(ensure_ascii=ensure_ascii, default=as_text, separators=(",", ":")).encode
        self._highest = 0x7E if ensure_ascii else 0xFF  # The last byte that stands for itself in a string.

    def _needs_escapes(self, strings: pa.Array) -> bool:
        data = np.frombuffer(text_of(strings), np.uint8)
        if len(data) and (data.min() < ord(" ") or data.max() > self._highest):
            return True
        return bool((data == ord('"')).any() or (data == ord("\\")).any())

    def _text(self, array: pa.Array) -> pa.Array:
        kind = array.type
        if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
            return array.cast(_TEXT)
        if pa.types.is_floating(kind) and pc.all(pc.is_finite(doubles := array.cast(pa.float64()))).as_py():
            return _floats(doubles)
        if is_text(kind) and len(array) and not self._needs_escapes(strings := array.cast(_TEXT)):
            return _joined('"', strings, '"')
        if is_list(kind):
            offsets, values = list_parts(array)
            items = pa.LargeListArray.from_arrays(offsets, self._cells(values), mask=array.is_null())
            return _joined("[", pc.binary_join(items, pa.scalar(",", _TEXT)), "]")
        if pa.types.is_struct(kind) and kind.num_fields:
            objects = self._objects(kind.names, array.flatten(), "}")
            return pc.if_else(array.is_valid(), objects, None) if array.null_count else objects
        return pa.array(list(map(self._encode, array.to_pylist())), _TEXT)

    def _cells(self, array: pa.Array) -> pa.Array:
        text = self._text(array)
        return text.fill_null("null") if text.null_count else text

    def _objects(self, names: Sequence[str], columns: Sequence[pa.Array], ending: str) -> pa.Array:
        alike, texts = defaultdict(list), dict[int, pa.Array]()
        for place, column in enumerate(columns):
            alike[column.type if pa.types.is_primitive(column.type) else place].append(place)
        for places in alike.values():
            texts.update(zip(places, in_bulk(self._cells, [columns[place] for place in places]), strict=True))
        keys = pa.array([f"{',' if place else '{'}{self._encode(name)}:" for place, name in enumerate(names)], _TEXT)
        return _joined(*(part for place, key in enumerate(keys) for part in (key, texts[place])), ending)

    def records(self, table: pa.Table, ending: str) -> pa.Array:
        """An object for each row, with `ending` after it."""
        columns = list(map(one_array, table.columns))
        return self._objects(table.column_names, columns, "}" + ending)
