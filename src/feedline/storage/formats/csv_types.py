"""What the cells of a CSV column stand for. A column that is not wholly of one kind stays text, as typed."""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from pyarrow import compute as pc

from feedline.storage.types import in_bulk

_FEW = 64  # Cells that are tried before a whole column is.
_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "null", "NULL", "None"]
_WITH_COMMAS = r"^[-+]?(\d+(,\d+)?|\d{1,3}(\.\d{3})+(,\d+)?|\d{1,3}(,\d{3})+(\.\d+)?|\d+\.\d+)$"
_WORD = re.compile(r"\s*[^\W\d]|.{0,40}?[^\W\d_aefinty]", re.IGNORECASE)  # No number is, apart from those below.
_INFINITE = re.compile(r"\s*(inf|infinity|nan)\s*", re.IGNORECASE)


class Kind(enum.IntEnum):
    """In the order in which they are tried."""

    EMPTY = 0  # Nothing but empty cells and words for "missing", so far.
    BOOL = 1
    INT = 2
    FLOAT = 3
    TEXT = 4


def present(cells: pa.Array) -> pa.Array:
    """The cells without surrounding space, and null where they say that nothing is there."""
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(cells, pa.array(_MISSING, pa.string())), None, cells)


def _is_code(cells: pa.Array) -> bool:
    """Whether a cell starts as 007 or 0x1F do, which a number would not give back."""
    if len(cells) == cells.null_count:
        return False
    offsets = np.frombuffer(cells.buffers()[1], np.int32, len(cells) + 1, 4 * cells.offset)
    data = np.frombuffer(cells.buffers()[2], np.uint8)
    starts = offsets[:-1][np.diff(offsets) > 1]
    first, second = data[starts], data[starts + 1]
    return bool(((first == ord("0")) & (second != ord(".")) & (second | 32 != ord("e"))).any())


def _is_rounded(cells: pa.Array, numbers: pa.Array) -> bool:
    """Whether a double has changed an integer, or has overflowed."""
    sizes = pc.abs(numbers)
    if (pc.max(sizes).as_py() or 0) < 2**53:
        return False
    large = cells.filter(pc.greater_equal(sizes, 2.0**53))
    return pc.any(pc.match_substring_regex(large, r"^[-+]?\d+$|\d[eE]\+?\d{3,}$")).as_py() and not _fits(large)


def _is_dialled(cells: pa.Array) -> bool:
    """Whether they are like +4930, with no decimal point among them."""
    return pc.any(pc.starts_with(cells, "+")).as_py() and not pc.any(pc.match_substring(cells, ".")).as_py()


def _numbers(cells: pa.Array, kind: Kind) -> pa.Array | None:
    target = pa.int64() if kind is Kind.INT else pa.float64()
    try:
        if len(cells) > _FEW:
            cells[:_FEW].cast(target)  # A cast goes on to the end before it fails.
        numbers = cells.cast(target)
    except pa.ArrowInvalid:
        return None
    if _is_code(cells) or (kind is Kind.FLOAT and (_is_rounded(cells, numbers) or _is_dialled(cells))):
        return None
    return numbers


def _fits(cells: pa.Array) -> bool:
    """Whether a double holds these large values as they are written."""
    return all(
        float(cell) == int(cell) if cell.lstrip("+-").isdigit() else abs(float(cell)) < np.inf
        for cell in cells.to_pylist()
    )


def _without_marks(cells: pa.Array, decimal: str, thousands: str | None) -> pa.Array:
    cells = pc.replace_substring_regex(cells, "(\\d)[\u00a0\u202f](\\d{3})", r"\1\2") if decimal == "," else cells
    if thousands:
        grouped = pc.match_substring_regex(
            cells, rf"^[-+]?[1-9]\d{{0,2}}({re.escape(thousands)}\d{{3}})+({re.escape(decimal)}\d+)?$"
        )
        cells = pc.if_else(grouped, pc.replace_substring(cells, thousands, ""), cells)
    return cells if decimal == "." else pc.replace_substring(cells, decimal, ".")


def parse(cells: pa.Array, kind: Kind, decimal: str = ".", thousands: str | None = None) -> pa.Array | None:
    """The cells as values of this kind, or None unless they all are. Empty cells are null already."""
    if kind is Kind.TEXT:
        return cells
    if kind is Kind.EMPTY and cells.null_count == len(cells):
        return pa.nulls(len(cells))
    if kind >= Kind.INT and decimal == "." and not thousands:
        numbers = _numbers(cells, kind)
        if numbers is not None and not (kind is Kind.FLOAT and pc.any(pc.is_nan(numbers)).as_py()):
            return numbers
    if len(cells) > _FEW and parse(cells[:_FEW], kind, decimal, thousands) is None:
        return None
    cells = present(cells)
    if kind is Kind.EMPTY:
        return pa.nulls(len(cells)) if cells.null_count == len(cells) else None
    if kind is Kind.BOOL:
        words = pc.utf8_lower(cells)
        known = pc.all(pc.is_in(words.drop_null(), pa.array(["true", "false"])), min_count=0).as_py()
        return pc.equal(words, "true") if known else None
    return _numbers(_without_marks(cells, decimal, thousands), kind)


def least_kind(cells: pa.Array, decimal: str = ".", thousands: str | None = None) -> Kind:
    """No earlier kind fits the first cell, so none needs to be tried."""
    cell = (cells[0].as_py() or "").strip() if len(cells) else ""
    if cell in _MISSING:
        return Kind.EMPTY
    if len(cell) <= len("false") and cell.lower() in ("true", "false"):
        return Kind.BOOL
    if _WORD.match(cell) and not _INFINITE.fullmatch(cell):
        return Kind.TEXT
    return Kind.FLOAT if decimal in cell and decimal != thousands else Kind.INT


def parse_columns(
    columns: Mapping[str, pa.Array], least: Mapping[str, Kind], decimal: str, thousands: str | None
) -> dict[str, tuple[Kind, pa.Array]]:
    """Each column as the first kind that fits it, from its `least` on."""
    found: dict[str, tuple[Kind, pa.Array]] = {}
    for kind in Kind:
        as_kind = functools.partial(parse, kind=kind, decimal=decimal, thousands=thousands)
        likely = [name for name in columns if least[name] is kind]
        cells = [columns[name] for name in likely]
        results = dict(zip(likely, cells if kind is Kind.TEXT else in_bulk(as_kind, cells), strict=True))
        # Whether +4930 is a number depends on the rest of its column, so one that has failed before goes alone.
        results |= {name: as_kind(columns[name]) for name in columns if least[name] < kind and name not in found}
        found |= {name: (kind, values) for name, values in results.items() if values is not None}
    return found


def number_with_comma(cells: pa.Array) -> str | None:
    """A cell such as 1,5 or 1,234, if all the cells could be numbers and one has a comma."""
    if least_kind(cells) is Kind.TEXT or b"," not in bytes(cells.buffers()[2] or b""):
        return None
    for part in (cells[:_FEW], cells):
        part = present(part).drop_null()
        if not pc.all(pc.match_substring_regex(part, _WITH_COMMAS), min_count=0).as_py():
            return None
    found = part.filter(pc.match_substring(part, ","))
    return found[0].as_py() if len(found) else None
