"""Find out how a CSV file was saved: its encoding, its separator, and where its header is."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from feedline.storage.formats.encodings import detect_encoding

Quoting = Literal[0, 1, 2, 3]  # The QUOTE_ constants of `csv`.
SEPARATORS = ",;\t|"
_SAMPLE_ROWS = 50
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")


@dataclass(frozen=True)
class Layout:
    encoding: str
    separator: str
    header: list[str]  # The cells of the first row of the table.
    lines_above: int  # Titles and empty lines before that row.
    header_lines: int
    padded: bool  # Whether a space follows every separator.


def _separator(text: str) -> str:
    stated = re.match(r'"?sep=(.)"?\s*?[\r\n]', text)  # Excel reads and writes this first line.
    if stated:
        return stated[1]
    lines = [line for line in text[: csv.field_size_limit()].splitlines()[:_SAMPLE_ROWS] if line.strip()]
    present = [
        separator for separator in SEPARATORS if sum(separator in line for line in lines[:10]) > len(lines[:10]) / 2
    ]
    present = present or [separator for separator in SEPARATORS if lines and separator in lines[0]]
    if len(present) < 2:
        return present[0] if present else ","
    from clevercsv import Detector  # Slow to import, and most files leave no doubt.

    dialect = Detector().detect("\n".join(lines)[:20_000], delimiters=present)
    return dialect.delimiter if dialect is not None and dialect.delimiter in present else present[0]


def _used(row: list[str]) -> int:
    """The cells up to the last one that holds something."""
    count = len(row)
    while count and not row[count - 1].strip():
        count -= 1
    return count


def _groups_columns(row: list[str], below: list[list[str]]) -> bool:
    """Whether this row, with gaps, spans a full row of names that has numbers under it."""
    if len(below) < 2 or all(cell.strip() for cell in row[1:]) or not all(cell.strip() for cell in below[0]):
        return False
    numeric = [any(_NUMBER.fullmatch(cell.strip()) for cell in cells) for cells in below]
    return numeric == [False, True]


def _header_row(rows: list[list[str]]) -> int:
    """The first row that is not a title: one cell alone, or a short row that an empty one sets apart."""
    used = list(map(_used, rows))
    filled = [number for number, count in enumerate(used) if count]
    width = max(Counter(filter(None, used)).items(), key=lambda item: item[::-1])[0]  # The commonest, then the widest.
    for number in filled:
        if _groups_columns(rows[number], rows[number + 1 : number + 3]):
            continue
        set_apart = 0 in used[number + 1 : number + 4]
        if used[number] >= width or (used[number] > 1 and not set_apart):
            # Numbers make this a row of data, so what looked like a title was the header after all.
            numeric = any(_NUMBER.fullmatch(cell.strip()) for cell in rows[number])
            previous = filled[max(filled.index(number) - 1, 0)]
            return previous if numeric and len(rows[previous]) == len(rows[number]) else number
    return filled[0]


def sniff(
    sample: bytes,
    name: object,
    encoding: str | None = None,
    separator: str | None = None,
    rows_above: int | None = None,
    quoting: Quoting = csv.QUOTE_MINIMAL,
) -> Layout:
    """`sample` is the file's first SAMPLE_BYTES. The other arguments are what the user has stated."""
    encoding = encoding or detect_encoding(sample, name)
    text = sample.decode(encoding, "replace").removeprefix("\ufeff")
    separator = separator or _separator(text)
    reader = csv.reader(io.StringIO(text[: csv.field_size_limit()], newline=""), delimiter=separator, quoting=quoting)
    rows, ends = list[list[str]](), [0]
    for row in itertools.islice(reader, (rows_above or 0) + _SAMPLE_ROWS):
        rows.append([] if not rows and re.fullmatch(r"sep=.?", "".join(row)) else row)
        ends.append(reader.line_num)
    first = next((number for number in range(rows_above or 0, len(rows)) if _used(rows[number])), None)
    if first is None:
        raise ValueError(f"{name} is empty.")
    top = _header_row(rows) if rows_above is None else first
    header = rows[top]
    padded = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    stripped = [cell.strip() for cell in header]
    return Layout(encoding, separator, stripped, ends[top], ends[top + 1] - ends[top], padded)
