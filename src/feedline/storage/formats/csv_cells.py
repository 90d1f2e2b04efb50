"""A CSV file's cells, as text.

The file is cut into blocks of whole rows here, so that they can be parsed on several threads. Arrow's own streaming
reader would also call Python's file objects from its threads, which aborts the interpreter if it is exiting.
"""

from __future__ import annotations

import codecs
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyarrow import compute as pc
from pyarrow import csv as arrow_csv

from feedline.core.read_ahead import map_ahead
from feedline.storage.files import DataFile
from feedline.storage.formats.csv_layout import Layout
from feedline.storage.formats.text import BlockStart, is_ascii, line_blocks, parsing_threads

BLOCK_BYTES = 8 << 20
_LONGEST_QUOTE = 64 << 20
_TAIL_BYTES = 32 << 10  # These mostly tell where a block's last row ends.
_BLANK = " \t\x1a"


def _row_ends(block: bytes, start: int, quote: str, separator: str) -> np.ndarray:
    """The line breaks from the line at `start` on that are certain to end a row.

    Only a run of quotes of odd length changes anything. At the start of a cell, it opens or closes a quotation.
    Anywhere else it closes one or is plain text, so that none is open after it, whatever came before.
    """
    data = np.frombuffer(block, np.uint8, offset=start)
    quotes = np.flatnonzero(data == ord(quote))
    runs = np.flatnonzero(np.diff(quotes, prepend=-2) > 1)
    odd = quotes[runs[np.diff(runs, append=len(quotes)) % 2 == 1]]
    toggles = (odd == 0) | np.isin(data[odd - 1], list(f"\r\n{separator}".encode()))
    numbers = np.arange(len(odd) + 1)  # From here on, entry n is about the text after n such runs.
    last_closed = np.maximum.accumulate(np.where(np.append(True, toggles), 0, numbers))
    outside = ((numbers - last_closed) % 2 == 0) & ((last_closed > 0) | (start == 0))
    ends = np.flatnonzero((data == ord("\n")) | (data == ord("\r")))
    return start + ends[outside[odd.searchsorted(ends)]]


def _without_empty_rows(table: pa.Table) -> pa.Table:
    if table.num_columns > 1 and any(column.null_count == 0 for column in table.itercolumns()):
        return table
    filled = [pc.fill_null(pc.not_equal(pc.utf8_trim(column, _BLANK), ""), False) for column in table.columns]
    return table.filter(functools.reduce(pc.or_, filled))


@dataclass
class CsvCells:
    file: DataFile
    layout: Layout
    header: bool = True
    quote: str | None = '"'
    escape: str | None = None

    @functools.cached_property
    def _types(self) -> dict[str, pa.DataType]:
        return dict.fromkeys(map(str, range(len(self.layout.header))), pa.string())

    def _whole_rows(self, block: bytes) -> int:
        """How many of these bytes are whole rows. They start with a row, and end with a line or the file."""
        if not block.endswith((b"\n", b"\r")):
            return len(block)
        if self.escape:
            block = re.sub(re.escape(self.escape.encode()) + b".", b"__", block, flags=re.DOTALL)
        elif not self.quote or self.quote.encode() not in block:
            return len(block)
        tail = block.rfind(b"\n", 0, max(len(block) - _TAIL_BYTES, 0)) + 1
        for start in (tail, 0):
            if len(ends := _row_ends(block, start, self.quote or "\0", self.layout.separator)):
                return int(ends[-1]) + 1
        return 0

    def _blocks(self, size: int) -> Iterator[tuple[bytes, int]]:
        """Each with the number of lines before it."""
        lines = self.layout.lines_above + (self.layout.header_lines if self.header else 0)
        rest = b""
        for block, mark in line_blocks(self.file, BlockStart(self.layout.encoding), size):
            if mark.offset == 0:
                block = re.sub(rb"\A(?:[^\r\n]*(?:\r\n?|\n|\Z)){%d}" % lines, b"", block, count=1)
            block = rest + block
            end = self._whole_rows(block)
            if end:
                yield block[:end], lines
                data = np.frombuffer(block, np.uint8, end)
                lines += int(np.count_nonzero(data == data[-1]))  # Lines end as this one does, with LF or CR.
            rest = block[end:]
            if len(rest) > _LONGEST_QUOTE:
                raise ValueError(
                    f"Line {lines + 1} of {self.file} opens a quote that is not closed within {_LONGEST_QUOTE >> 20} "
                    "MB. If quotes mean nothing in this file, pass quoting=3."
                )
        if rest:
            yield rest, lines

    def _parse(self, numbered: tuple[bytes, int]) -> pa.Table:
        (block, lines), separator = numbered, self.layout.separator
        if block.startswith(codecs.BOM_UTF8):  # Arrow would drop it, but here it is part of a cell.
            block = b"\n" + block
        reading = arrow_csv.ReadOptions(column_names=list(self._types), block_size=len(block) + 1, use_threads=False)
        cutting = arrow_csv.ParseOptions(
            delimiter=separator,
            quote_char=self.quote or False,
            escape_char=self.escape or False,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if row.text.strip(_BLANK + separator) else "skip",
        )
        typing = arrow_csv.ConvertOptions(
            column_types=self._types, null_values=[""], strings_can_be_null=True, check_utf8=not is_ascii(block)
        )
        try:
            return _without_empty_rows(arrow_csv.read_csv(pa.BufferReader(block), reading, cutting, typing))
        except pa.ArrowInvalid as error:
            reason = re.sub(r"(?<=Row #)\d+", lambda row: str(int(row[0]) + lines), str(error), count=1)
            raise ValueError(
                f"Cannot read {self.file} as {self.layout.encoding} with {separator!r} between cells: {reason}. "
                "If the guess is wrong, pass encoding= or sep=."
            ) from None

    def tables(self, streaming: bool = False) -> Iterator[pa.Table]:
        """One or more, whose columns are named by their numbers. Empty rows are left out.

        A stream reads no further ahead than it must, but has large blocks, since the first one decides its types.
        """
        size, threads = (BLOCK_BYTES, 0) if streaming else (BLOCK_BYTES // 2, parsing_threads(self.file))
        tables = map_ahead(self._parse, self._blocks(size), threads)
        first = next(tables, None)
        yield pa.Table.from_batches([], pa.schema(self._types)) if first is None else first
        yield from tables
