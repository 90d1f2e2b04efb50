"""CSV files as people save them."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import pyarrow as pa
from pyarrow import compute as pc

from feedline.storage.files import DataFile
from feedline.storage.formats.csv_cells import CsvCells
from feedline.storage.formats.csv_layout import Layout, Quoting, sniff
from feedline.storage.formats.csv_types import Kind, least_kind, number_with_comma, parse, parse_columns
from feedline.storage.formats.encodings import SAMPLE_BYTES
from feedline.storage.types import first_failure, one_array


class ReadAgain(Exception):
    """A late cell has changed what a column is. The reader now knows, and its blocks so far are void."""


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
    header: int | Literal["infer"] | None = "infer"
    names: Sequence[str] | None = None
    column_names: Sequence[str] | None = None
    usecols: Sequence[str | int] | None = None
    skiprows: int = 0
    decimal: str | None = None
    thousands: str | None = None
    quotechar: str = '"'
    escapechar: str | None = None
    quoting: Quoting = 0
    na_values: Sequence[str] | str | None = None
    text_columns: Sequence[str] = ()  # Those that `features=` declares as text.

    _kinds: dict[str, Kind] = field(default_factory=dict, init=False, repr=False)
    _worded: set[str] = field(default_factory=set, init=False, repr=False)  # EMPTY columns with words such as NA.
    _commas: set[DataFile] = field(default_factory=set, init=False, repr=False)  # Files with decimal commas.
    _settled: bool = field(default=False, init=False, repr=False)  # No column may change its kind any more.
    _streams: bool = field(default=False, init=False, repr=False)
    _rows: int = field(default=0, init=False, repr=False)
    _void: bool = field(default=False, init=False, repr=False)

    def __copy__(self) -> CsvReader:
        """One that knows what this one has learnt, and goes on by itself."""
        other = CsvReader()
        vars(other).update({name: copy.copy(value) for name, value in vars(self).items()})
        return other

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

    def _names(self, file: DataFile, layout: Layout, header: bool) -> dict[str, int]:
        """The columns that are wanted, and their places."""
        given = self.names or self.column_names
        names = list(given or (_column_names(layout.header) if header else map(str, range(len(layout.header)))))
        if len(names) != len(layout.header):
            raise ValueError(f"{file} has {len(layout.header)} columns, but {len(names)} names were given.")
        places = {name: place for place, name in enumerate(names)}
        if self.usecols is None:
            return places
        wanted = [names[column] if isinstance(column, int) else column for column in self.usecols]
        if missing := [name for name in wanted if name not in places]:
            raise ValueError(f"{file} has no column {missing[0]!r}. Its columns are {names}.")
        return {name: place for name, place in places.items() if name in wanted}

    def blocks(self, file: DataFile) -> Iterator[pa.Table]:
        layout, given = self._layout(file), self.names or self.column_names
        header = self.header is not None and not (self.header == "infer" and given)
        places, named = self._names(file, layout, header), len(layout.header)
        if header and not given:  # Spreadsheets save separators for columns that were only ever formatted.
            named = max((place + 1 for place, cell in enumerate(layout.header) if cell), default=0)
        text = CsvCells(file, layout, header, None if self.quoting == 3 else self.quotechar, self.escapechar)
        for cells in text.tables(self._streams):
            arrays = list(map(one_array, cells.columns))
            columns = {
                name: arrays[place]
                for name, place in places.items()
                if place < named or arrays[place].null_count < len(cells)
            }
            self._look_for_commas(columns, file, layout)
            table = self._typed({name: self._cleaned(column, layout) for name, column in columns.items()}, file)
            self._rows += len(table)
            if self._streams or not self._void:
                yield table

    def resume(self, file: DataFile, start: int | None) -> Iterator[tuple[pa.Table, int]]:
        """A block is named by the rows before it."""
        self._streams, self._rows = True, 0
        for table in self.blocks(file):
            first = max(self._rows - len(table), start or 0)
            if first < self._rows:
                yield table.slice(len(table) - (self._rows - first)), first

    def settle(self) -> bool:
        """For a stream: the columns stay what the blocks so far have made them. Returns whether those are void."""
        self._settled = True
        return self._keep_words()

    def _look_for_commas(self, columns: dict[str, pa.Array], file: DataFile, layout: Layout) -> None:
        if self.decimal or self.thousands or file in self._commas:
            return
        for name, cells in columns.items():
            if self._kind(name) is Kind.TEXT or (cell := number_with_comma(cells)) is None:
                continue
            point_is_last = "." in cell and cell.index(",") < cell.rindex(".")
            if layout.separator != ";" or point_is_last or parse(cells, Kind.FLOAT, ",", ".") is None:
                raise ValueError(
                    f"Column {name!r} of {file} has {cell!r}, which can be read in more than one way. "
                    'Pass decimal="," or thousands=",", or decimal="." to keep it as text.'
                )
            self._commas.add(file)  # Semicolons are there because the comma is taken.
            self._void |= Kind.FLOAT in self._kinds.values()
            return

    def _kind(self, name: str) -> Kind:
        return Kind.TEXT if name in self.text_columns else self._kinds.get(name, Kind.EMPTY)

    def _cleaned(self, cells: pa.Array, layout: Layout) -> pa.Array:
        if layout.padded:
            cells = pc.utf8_trim(cells, " ")
            cells = pc.if_else(pc.equal(cells, ""), None, cells)
        if self.na_values is not None:
            words = [self.na_values] if isinstance(self.na_values, str) else list(map(str, self.na_values))
            cells = pc.if_else(pc.is_in(cells, pa.array(words, pa.string())), None, cells)
        return cells

    def _typed(self, columns: dict[str, pa.Array], file: DataFile) -> pa.Table:
        marks = (",", ".") if file in self._commas else (self.decimal or ".", self.thousands)
        before = {name: self._kind(name) for name in columns}
        least = {name: max(before[name], least_kind(cells, *marks)) for name, cells in columns.items()}
        found = parse_columns(columns, least, *marks)
        for name, cells in columns.items():
            was, kind = before[name], found[name][0]
            if self._settled and was not in (kind, Kind.EMPTY):
                row = first_failure(len(cells), lambda rows: len(parse(cells[:rows], was, *marks)))  # type: ignore[arg-type]  # noqa: B023
                raise ValueError(
                    f"Row {self._rows + row + 1} in column {name!r} of {file} is {cells[row].as_py()!r}, but the "
                    f"stream's first rows have made that column {was.name.lower()}. To choose its type, pass features=."
                )
            if kind is Kind.EMPTY and cells.null_count < len(cells):
                self._worded.add(name)
            self._void |= kind != was and (was is not Kind.EMPTY or (kind is Kind.TEXT and name in self._worded))
            self._kinds[name] = kind
        return pa.table({name: found[name][1] for name in columns})

    def _keep_words(self) -> bool:
        """Columns with nothing but words such as NA are text after all. Returns whether there were any."""
        wordy = {name: Kind.TEXT for name in self._worded if self._kinds[name] is Kind.EMPTY}
        self._kinds |= wordy
        return bool(wordy)

    def finish(self) -> None:
        """After the last file. Raises ReadAgain if the blocks are void."""
        if self._keep_words() or self._void:
            self._void = False
            raise ReadAgain
