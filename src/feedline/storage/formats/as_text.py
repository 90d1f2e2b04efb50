"""Arrow data as JSON or CSV, a column at a time. Python writes only the values that Arrow cannot."""

from __future__ import annotations

import base64
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyarrow import compute as pc

from feedline.storage.types import in_bulk, is_list, is_text, list_parts, one_array

_TEXT = pa.large_string()
_SHORT_BYTES = 64 << 10
_FORMULA = r"^([-=+@\t\r])"


def _other(value: object) -> str:
    """For a value that JSON has no type for."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def text_of(cells: pa.Array) -> pa.Buffer:
    """Large strings, end to end."""
    _, offsets, data = cells.buffers()
    edges = np.frombuffer(offsets, np.int64, len(cells) + 1, 8 * cells.offset)
    return data[edges[0] : edges[-1]]


def _joined(*parts: pa.Array | str) -> pa.Array:
    """Null wherever a part is."""
    return pc.binary_join_element_wise(*(pa.scalar(p, _TEXT) if type(p) is str else p for p in (*parts, "")))


def _floats(doubles: pa.Array) -> pa.Array:
    """Arrow writes 4.0 as 4."""
    text = doubles.cast(_TEXT)
    if pc.any(pc.equal(pc.floor(doubles), doubles)).as_py():
        return pc.replace_substring_regex(text, r"^-?\d+$", r"\0.0")
    return text


def _each(write: Callable[[pa.Array], pa.Array], columns: Sequence[pa.Array]) -> list[pa.Array]:
    """`write` for each column. Short ones of one plain type go together."""
    alike, texts = defaultdict(list), dict[int, pa.Array]()
    for place, column in enumerate(columns):
        alike[place if column.type.num_fields or column.nbytes > _SHORT_BYTES else column.type].append(place)
    for places in alike.values():
        texts.update(zip(places, in_bulk(write, [columns[place] for place in places]), strict=True))
    return [texts[place] for place in range(len(columns))]


def _has_any(strings: pa.Array, characters: str) -> bool:
    data = text_of(strings).to_pybytes()
    return any(character.encode() in data for character in characters)


class JsonText:
    def __init__(self, ensure_ascii: bool) -> None:
        self._encode = json.JSONEncoder(ensure_ascii=ensure_ascii, default=_other, separators=(",", ":")).encode
        self._highest = 0x7E if ensure_ascii else 0xFF  # The last byte that stands for itself in a string.

    def _needs_escapes(self, strings: pa.Array) -> bool:
        data = np.frombuffer(text_of(strings), np.uint8)
        if len(data) and (data.min() < ord(" ") or data.max() > self._highest):
            return True
        return _has_any(strings, '"\\')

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
        keys = pa.array([f"{',' if place else '{'}{self._encode(name)}:" for place, name in enumerate(names)], _TEXT)
        return _joined(*itertools.chain(*zip(keys, _each(self._cells, columns), strict=True)), ending)

    def records(self, table: pa.Table, ending: str) -> pa.Array:
        """An object for each row, with `ending` after it."""
        columns = list(map(one_array, table.columns))
        return self._objects(table.column_names, columns, "}" + ending)


@dataclass
class CsvText:
    """Quoted as Python's `csv` does. Lists and structs are JSON, and bytes are base64."""

    separator: str
    for_spreadsheet: bool  # Text that looks like a formula gets a `'` before it.

    def __post_init__(self) -> None:
        if len(self.separator) != 1 or self.separator in '"\r\n':
            raise ValueError(
                f"sep must be one character, and neither a quote nor a line break, not {self.separator!r}."
            )

    def _text(self, array: pa.Array) -> pa.Array:
        kind = array.type
        if pa.types.is_floating(kind):
            return _floats(array.cast(pa.float64()))
        if is_text(kind) and self.for_spreadsheet:
            return pc.replace_substring_regex(array.cast(_TEXT), _FORMULA, r"'\1", max_replacements=1)
        if pa.types.is_integer(kind) or is_text(kind):
            return array.cast(_TEXT)
        write: Callable[[object], str] = _other if pa.types.is_binary(kind) or pa.types.is_large_binary(kind) else str
        if pa.types.is_nested(kind):
            write = json.JSONEncoder(ensure_ascii=False, default=_other).encode
        return pa.array([None if cell is None else write(cell) for cell in array.to_pylist()], _TEXT)

    def _cells(self, array: pa.Array) -> pa.Array:
        text, special = self._text(array).fill_null(""), f'"\r\n{self.separator}'
        if not _has_any(text, special):
            return text
        quoted = _joined('"', pc.replace_substring(text, '"', '""'), '"')
        return pc.if_else(pc.match_substring_regex(text, f"[{re.escape(special)}]"), quoted, text)

    def rows(self, columns: Sequence[pa.Array | pa.ChunkedArray]) -> pa.Array:
        cells = _each(self._cells, list(map(one_array, columns)))
        if len(cells) == 1:  # An empty line would be no row.
            cells = [pc.if_else(pc.equal(cells[0], ""), pa.scalar('""', _TEXT), cells[0])]
        return _joined(pc.binary_join_element_wise(*cells, pa.scalar(self.separator, _TEXT)), "\r\n")
