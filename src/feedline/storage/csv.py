"""CSV files as people save them."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from pyarrow import compute as pc
from pyarrow import csv as arrow_csv

from feedline.storage.csv_layout import Layout, sniff
from feedline.storage.csv_types import Kind, number_with_comma, parse
from feedline.storage.files import DataFile
from feedline.storage.text import SAMPLE_BYTES, numbered
from feedline.storage.types import first_failure

BLOCK_BYTES = 8 << 20


class ReadAgain(Exception):
    """A late cell has changed what a column is. The reader now knows, and its blocks so far are void."""


def _without_empty_rows(table: pa.Table) -> pa.Table:
    if table.num_columns > 1 and any(column.null_count == 0 for column in table.columns):
        return table
    filled = [pc.fill_null(pc.not_equal(pc.utf8_trim(column, " \t\x1a"), ""), False) for column in table.columns]
    return table.filter(functools.reduce(pc.or_, filled))


def read_cells(file: DataFile, layout: Layout, *, header: bool = True, **parsing: Any) -> Iterator[pa.Table]:
    """Every cell as the text that it is, in columns named by their numbers. Empty rows are left out."""
    names = [str(number) for number in range(len(layout.header))]
    lines = layout.lines_above + (layout.header_lines if header else 0)
    yield pa.table({name: pa.array([], pa.string()) for name in names})
    if layout.lines is not None and layout.lines <= lines:
        return
    blank = " \t\x1a" + layout.separator
    reading = arrow_csv.ReadOptions(
        column_names=names, encoding=layout.encoding, skip_rows=lines, block_size=BLOCK_BYTES, use_threads=False
    )
    cutting = arrow_csv.ParseOptions(delimiter=layout.separator, newlines_in_values=True, **parsing)
    cutting.invalid_row_handler = lambda row: "error" if row.text.strip(blank) else "skip"
    typing = arrow_csv.ConvertOptions(
        column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
    )
    with file.open() as stream:
        try:
            for batch in arrow_csv.open_csv(stream, reading, cutting, typing):
                yield _without_empty_rows(pa.Table.from_batches([batch]))
        except (pa.ArrowInvalid, UnicodeError) as error:
            raise ValueError(
                f"Cannot read {file} as {layout.encoding} with {layout.separator!r} between cells: {error}. "
                f"If the guess is wrong, pass encoding= or sep=. A row may have up to {BLOCK_BYTES >> 20} MB."
            ) from None


def _column_names(header: list[str]) -> list[str]:
    """As pandas names unnamed and repeated columns."""
    names: dict[str, None] = {}
    for number, cell in enumerate(header):
        name, copy = cell or f"Unnamed: {number}", 0
        while name in names:
            name, copy = f"{cell}.{copy + 1}", copy + 1
        names[name] = None
    return list(names)


@dataclass
class CsvReader:
    """The options are those of `pandas.read_csv`. One reader takes all the files of a dataset, and types them alike."""

    sep: str | None = None
    delimiter: str | None = None
    encoding: str | None = None
    header: Any = "infer"
    names: Sequence[str] | None = None
    column_names: Sequence[str] | None = None
    usecols: Sequence[Any] | None = None
    skiprows: int = 0
    decimal: str | None = None
    thousands: str | None = None
    quotechar: str = '"'
    escapechar: str | None = None
    quoting: int = 0
    na_values: Sequence[str] | str | None = None
    text_columns: Sequence[str] = ()  # Those that `features=` declares as text.

    _kinds: dict[str, Kind] = field(default_factory=dict, init=False, repr=False)
    _worded: set[str] = field(default_factory=set, init=False, repr=False)  # EMPTY columns with words such as NA.
    _commas: set[DataFile] = field(default_factory=set, init=False, repr=False)  # Files with decimal commas.
    _settled: bool = field(default=False, init=False, repr=False)  # No column may change its kind any more.
    _streams: bool = field(default=False, init=False, repr=False)
    _rows: int = field(default=0, init=False, repr=False)
    _void: bool = field(default=False, init=False, repr=False)

    def _layout(self, file: DataFile) -> Layout:
        separator = self.sep or self.delimiter or ("\t" if file.extension == ".tsv" else None)
        if separator is not None and len(separator) != 1:
            raise ValueError(f"sep must be one character, not {separator!r}.")
        above = self.skiprows + (self.header if isinstance(self.header, int) else 0)
        stated = above or self.header != "infer" or self.names or self.column_names
        layout = sniff(file.read(SAMPLE_BYTES), file, self.encoding, separator, above if stated else None, self.quoting)
        by_name = separator is not None and not (self.sep or self.delimiter or stated)
        if by_name and len(layout.header) == 1 and (other := next((c for c in ",;" if c in layout.header[0]), None)):
            raise ValueError(
                f"{file} is named .tsv, but its header {layout.header[0]!r:.100} has no tab. "
                f'Pass sep="{other}", or sep="\\t" if it is one column.'
            )
        return layout

    def blocks(self, file: DataFile) -> Iterator[pa.Table]:
        layout, given = self._layout(file), self.names or self.column_names
        header = self.header is not None and not (self.header == "infer" and given)
        names = list(given or (_column_names(layout.header) if header else map(str, range(len(layout.header)))))
        if len(names) != len(layout.header):
            raise ValueError(f"{file} has {len(layout.header)} columns, but {len(names)} names were given.")
        wanted = names if self.usecols is None else [names[c] if isinstance(c, int) else c for c in self.usecols]
        if missing := [name for name in wanted if name not in names]:
            raise ValueError(f"{file} has no column {missing[0]!r}. Its columns are {names}.")
        # Spreadsheets save separators for columns that were only ever formatted.
        trailing = (
            names[max((n + 1 for n, cell in enumerate(layout.header) if cell), default=0) :]
            if header and not given
            else []
        )
        quoting = {"quote_char": self.quoting != 3 and self.quotechar, "escape_char": self.escapechar or False}
        for cells in read_cells(file, layout, header=header, **quoting):
            columns = {
                name: column.combine_chunks()
                for name, column in zip(names, cells.columns, strict=True)
                if name in wanted
            }
            columns = {name: c for name, c in columns.items() if name not in trailing or c.null_count < len(c)}
            self._look_for_commas(columns, file, layout)
            table = pa.table({name: self._typed(name, column, file, layout) for name, column in columns.items()})
            self._rows += len(table)
            if self._streams or not self._void:
                yield table

    def resume(self, file: DataFile, start: int | None) -> Iterator[tuple[pa.Table, int]]:
        self._streams, self._rows = True, 0
        return numbered(self.blocks(file), start)

    def settle(self) -> None:
        """For a stream: the columns stay what the blocks so far have made them."""
        self._kinds |= {name: Kind.TEXT for name in self._worded if self._kinds[name] is Kind.EMPTY}
        self._settled = True

    def _look_for_commas(self, columns: dict[str, pa.Array], file: DataFile, layout: Layout) -> None:
        if self.decimal or self.thousands or file in self._commas:
            return
        for name, cells in columns.items():
            undecided = name not in self.text_columns and self._kinds.get(name) is not Kind.TEXT
            if (
                undecided
                and b"," in memoryview(cells.buffers()[2] or b"").tobytes()
                and (cell := number_with_comma(cells))
            ):
                if (
                    layout.separator != ";"
                    or parse(cells, Kind.FLOAT, ",", ".") is None
                    or ("." in cell and cell.index(",") < cell.rindex("."))
                ):
                    raise ValueError(
                        f"Column {name!r} of {file} has {cell!r}, which can be read in more than one way. "
                        'Pass decimal="," or thousands=",", or decimal="." to keep it as text.'
                    )
                self._commas.add(file)  # Semicolons are there because the comma is taken.
                self._void |= any(kind is Kind.FLOAT for kind in self._kinds.values())
                return

    def _typed(self, name: str, cells: pa.Array, file: DataFile, layout: Layout) -> pa.Array:
        if layout.padded:
            cells = pc.utf8_trim(cells, " ")
            cells = pc.if_else(pc.equal(cells, ""), None, cells)
        if self.na_values is not None:
            words = [self.na_values] if isinstance(self.na_values, str) else list(map(str, self.na_values))
            cells = pc.if_else(pc.is_in(cells, pa.array(words, pa.string())), None, cells)
        before = Kind.TEXT if name in self.text_columns else self._kinds.get(name, Kind.EMPTY)
        marks = (",", ".") if file in self._commas else (self.decimal or ".", self.thousands)
        kind, values = next((k, v) for k in Kind if k >= before and (v := parse(cells, k, *marks)) is not None)
        if self._settled and before not in (kind, Kind.EMPTY):
            row = first_failure(len(cells), lambda rows: len(parse(cells[:rows], before, *marks)))  # type: ignore[arg-type]
            raise ValueError(
                f"Row {self._rows + row + 1} in column {name!r} of {file} is {cells[row].as_py()!r}, but the stream's "
                f"first rows have made that column {before.name.lower()}. To choose its type, pass features=."
            )
        if kind is Kind.EMPTY and cells.null_count < len(cells):
            self._worded.add(name)
        self._void |= kind != before and (before is not Kind.EMPTY or (kind is Kind.TEXT and name in self._worded))
        self._kinds[name] = kind
        return values

    def finish(self) -> None:
        """After the last file. Raises ReadAgain if the blocks are void."""
        for name in self._worded:
            if self._kinds[name] is Kind.EMPTY:
                self._kinds[name], self._void = Kind.TEXT, True
        if self._void:
            self._void = False
            raise ReadAgain
