"""Find out how a CSV file was saved: its encoding, its separator, and where its header is."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections import Counter
from dataclasses import dataclass

import charset_normalizer
from clevercsv import Detector

SAMPLE_BYTES = 1 << 20
SEPARATORS = ",;\t|"
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_SAMPLE_ROWS = 50
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")


@dataclass(frozen=True)
class Layout:
    encoding: str
    separator: str
    header: list[str]  # The cells of the first row of the table.
    lines_above: int  # Titles and empty lines before that row.
    header_lines: int


def detect_encoding(sample: bytes, name: str) -> str:
    match = charset_normalizer.from_bytes(
        sample, cp_isolation=_ENCODINGS, threshold=1, preemptive_behaviour=False
    ).best()
    if match is None:
        raise ValueError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252. Pass its encoding=.")
    return match.encoding


def _separator(text: str) -> str:
    stated = re.match(r'"?sep=(.)"?\s*?[\r\n]', text)  # Excel reads and writes this first line.
    if stated:
        return stated[1]
    lines = [line for line in text.splitlines()[:_SAMPLE_ROWS] if line.strip()]
    present = [
        separator for separator in SEPARATORS if sum(separator in line for line in lines[:10]) > len(lines[:10]) / 2
    ]
    present = present or [separator for separator in SEPARATORS if lines and separator in lines[0]]
    if len(present) < 2:
        return present[0] if present else ","
    dialect = Detector().detect("\n".join(lines)[:20_000], delimiters=present)
    return dialect.delimiter if dialect is not None and dialect.delimiter in present else present[0]


def _used(row: list[str]) -> int:
    """The cells up to the last one that holds something."""
    return max((number + 1 for number, cell in enumerate(row) if cell.strip()), default=0)


def _header_row(rows: list[list[str]]) -> int:
    """The first row that is not a title: one cell alone, or a short row that an empty one sets apart."""
    filled = [number for number, row in enumerate(rows) if _used(row)]
    width = max(Counter(_used(rows[number]) for number in filled).items(), key=lambda item: item[::-1])[0]
    for number in filled:
        set_apart = any(not _used(row) for row in rows[number + 1 : number + 4])
        if _used(rows[number]) >= width or (_used(rows[number]) > 1 and not set_apart):
            # Numbers make this a row of data, so what looked like a title was the header after all.
            numeric = any(_NUMBER.fullmatch(cell.strip()) for cell in rows[number])
            previous = filled[max(filled.index(number) - 1, 0)]
            return previous if numeric and len(rows[previous]) == len(rows[number]) else number
    return filled[0]


def sniff(sample: bytes, name: str, encoding: str | None = None, separator: str | None = None) -> Layout:
    """`sample` is the file's first SAMPLE_BYTES."""
    if len(sample) >= SAMPLE_BYTES:  # Do not end inside a character.
        sample = sample[: sample.rfind(b"\n") // 4 * 4] if b"\0" in sample[:64] else sample[: sample.rfind(b"\n")]
    encoding = encoding or detect_encoding(sample, name)
    text = sample.decode(encoding, "replace").removeprefix("\ufeff")
    separator = separator or _separator(text)
    reader = csv.reader(io.StringIO(text[:130_000], newline=""), delimiter=separator)
    rows, ends = list[list[str]](), [0]
    for row in itertools.islice(reader, _SAMPLE_ROWS):
        rows.append([] if not rows and re.fullmatch(r"sep=.?", "".join(row)) else row)
        ends.append(reader.line_num)
    if not any(map(_used, rows)):
        raise ValueError(f"{name} is empty")
    header = _header_row(rows)
    return Layout(
        encoding,
        separator,
        [cell.strip() for cell in rows[header]],
        ends[header],
        ends[header + 1] - ends[header],
    )
