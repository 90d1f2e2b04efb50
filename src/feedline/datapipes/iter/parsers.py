"""Pipes that read open files: as bytes, lines, CSV or JSON. An error names the file and the line."""

from __future__ import annotations

import contextlib
import csv
import functools
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY
from typing import Any

from feedline.datapipes._checks import SameLength, at_least, pipe
from feedline.datapipes._files import as_text, name_and_stream, reading
from feedline.datapipes._setting import Setting
from feedline.datapipes._steps.basic import Expand
from feedline.datapipes._steps.ops import Op, mapping
from feedline.datapipes._steps.stage import then
from feedline.datapipes._types import FileObject, NamedFile
from feedline.datapipes.iter.base import IterDataPipe
from feedline.storage import limits
from feedline.storage.formats import csv_rows
from feedline.storage.formats.csv_layout import Layout, sniff
from feedline.storage.remote import redact
from feedline.streams.identity import StepIdentity
from feedline.streams.plan import Plan

_SAMPLE_LINES = 50


def _is_text(file: FileObject) -> bool:
    return isinstance(file, io.TextIOBase) or isinstance(file.read(0), str)


def _undecodable(error: UnicodeDecodeError, name: str, lines_read: int, where: str = "") -> ValueError:
    line = lines_read + error.object.count(b"\n", 0, error.start) + 1
    return ValueError(f"Line {line} of {redact(name)} is not {error.encoding}. Pass the file's encoding={where}.")


def _pieces(item: NamedFile, size: int | None) -> Iterator[tuple[str, str | bytes]]:
    name, stream = name_and_stream(item, "read_from_stream")
    with reading(name, stream) as file:
        try:
            while size and (piece := file.read(size)):
                yield name, piece
            if not size and (content := limits.read_whole(file, redact(name))):
                yield name, content
        except UnicodeDecodeError as error:
            raise ValueError(f'{redact(name)} is not {error.encoding}. Pass its encoding=, or mode="b".') from None


def _contents(items: Iterator[NamedFile]) -> Iterator[tuple[str, str | bytes]]:
    return (pair for item in items for pair in _pieces(item, None))


@pipe
class StreamReader(IterDataPipe[tuple[str, Any]]):
    """Gives the content of open files. See `IterDataPipe.read_from_stream`."""

    datapipe: Iterable[NamedFile]
    chunk: int | None = None

    def _plan(self, setting: Setting) -> Plan:
        upstream, identity = setting.plan(self.datapipe), StepIdentity("read_from_stream", chunk=self.chunk)
        if self.chunk is None:
            return then(upstream, Op("read", identity, _contents, group=None, user_code=False))
        pieces = functools.partial(_pieces, size=self.chunk)
        return Expand(upstream, f"read in pieces of {self.chunk}", identity, pieces)


@pipe
class LineReader(IterDataPipe[Any]):
    """Gives the lines of open files. See `IterDataPipe.readlines`."""

    source_datapipe: Iterable[NamedFile]
    _: KW_ONLY
    skip_lines: int = 0
    strip_newline: bool = True
    decode: bool = False
    encoding: str | None = None
    errors: str = "strict"
    return_path: bool = True

    def __post_init__(self) -> None:
        at_least(0, skip_lines=self.skip_lines)

    def _lines(self, item: NamedFile) -> Iterator[object]:
        name, stream = name_and_stream(item, "readlines")
        with reading(name, stream) as file:
            text = _is_text(file)
            lines = as_text(file, name, self.encoding, self.errors, newline="") if self.decode and not text else file
            ends = "\r\n" if text or self.decode else b"\r\n"
            skipped, strips, with_path = self.skip_lines, self.strip_newline, self.return_path
            number = 0
            try:
                for number, line in enumerate(limits.lines(lines, redact(name)), 1):
                    if number > skipped:
                        line = line.rstrip(ends) if strips else line
                        yield (name, line) if with_path else line
            except UnicodeDecodeError as error:
                raise _undecodable(error, name, number) from None

    def _plan(self, setting: Setting) -> Plan:
        identity = StepIdentity("readlines", skip=self.skip_lines)
        return Expand(setting.plan(self.source_datapipe), f"read lines after {self.skip_lines}", identity, self._lines)


def _widths(lines: list[str], separator: str) -> list[int]:
    with contextlib.suppress(csv.Error):
        return [len(row) for row in csv.reader(lines, delimiter=separator) if len(row) > 1 or "".join(row).strip()]
    return []


def _is_table(lines: list[str], separator: str) -> bool:
    widths = set(_widths(lines, separator))
    return len(widths) == 1 and widths != {1}


def _beyond_doubt(lines: list[str], separator: str, title_lines: int) -> bool:
    """Whether to read by another separator than the comma, which torchdata always takes.

    One column of text may well hold semicolons, and its header then looks like a title.
    """
    title, table = lines[:title_lines], lines[title_lines:]
    if title and all(line.strip(f"{separator} \r\n") and separator not in line for line in title):
        return False
    if separator == "\t" and _is_table(table, separator):
        return True
    return min(_widths(table, separator), default=1) > 1 and _widths(table, ",")[:1] in ([1], [])


class _CsvRows:
    """The rows of one file, without its blank lines. With `header`, from the header on, past any title.

    `plain` reads as version 0.1 did, for its states: it guessed more, and left out rows of empty cells.
    """

    def __init__(
        self, lines: Iterable[str], name: str, skip: int, options: dict[str, Any], *, header: bool, plain: bool
    ) -> None:
        self._lines = iter(lines)
        self._name = name
        self._skip = skip
        self._options = options
        self._header, self._plain = header, plain
        self._head: list[str] = []  # The lines that the layout is judged by.
        self._reader: Any = None

    @property
    def line(self) -> int:
        return len(self._head) if self._reader is None else self._skip + self._reader.line_num

    def _layout(self, table: list[str], stated: str | None) -> Layout:
        sample = "".join(table).encode(errors="replace")
        layout = sniff(sample, self._name, "utf-8", stated)
        if (
            stated
            or self._plain
            or layout.separator == ","
            or _beyond_doubt(table, layout.separator, layout.lines_above)
        ):
            return layout
        return sniff(sample, self._name, "utf-8", ",")

    def _open(self) -> None:
        self._head.extend(itertools.islice(self._lines, self._skip + _SAMPLE_LINES + 1))
        options = dict(self._options) if "dialect" in self._options else {"strict": True, **self._options}
        if self._head and re.fullmatch(r'"?sep=.?"?\s*', self._head[0]):  # Excel's note of the separator.
            self._skip += 1
        table = self._head[self._skip :]
        if "dialect" not in options and any(line.strip(",; \t\r\n") for line in table):
            layout = self._layout(table, options.get("delimiter") or ("," if _is_table(table, ",") else None))
            options = {"delimiter": layout.separator, "skipinitialspace": layout.padded and self._header, **options}
            if self._header:
                self._skip += layout.lines_above
        self._reader = csv_rows.reader(itertools.chain(self._head[self._skip :], self._lines), **options)

    def __iter__(self) -> Iterator[list[str]]:
        try:
            self._open()
            for row in self._reader:
                if self._plain and not (any(row) or 0 in row):  # Under QUOTE_NONNUMERIC a cell may be the number 0.
                    continue
                # An empty cell by itself was written in quotes. \x1a is the end-of-file mark of DOS.
                if len(row) > 1 or (row and (row == [""] or str(row[0]).strip(" \t\x1a"))):
                    yield row
        except UnicodeDecodeError as error:
            raise _undecodable(error, self._name, self.line) from None
        except csv_rows.ERRORS as error:
            raise self.fault(str(error)) from None

    def fault(self, cause: str) -> ValueError:
        return ValueError(f"Cannot parse line {self.line} of {redact(self._name)}: {cause}")


class CSVParser(IterDataPipe[Any]):
    """Gives each row of CSV files as a list. See `IterDataPipe.parse_csv`."""

    def __init__(
        self,
        source_datapipe: Iterable[NamedFile],
        *,
        skip_lines: int = 0,
        encoding: str | None = None,
        errors: str = "strict",
        return_path: bool = False,
        as_tuple: bool = False,
        **fmtparams: Any,
    ) -> None:
        at_least(0, skip_lines=skip_lines)
        self.source_datapipe = source_datapipe
        self.skip_lines = skip_lines
        self.encoding, self.errors = encoding, errors
        self.return_path, self.as_tuple = return_path, as_tuple
        self.fmtparams = fmtparams
        self.fmtparams.pop("decode", None)  # torchdata's switch: there is no parsing without it.

    def _shaped(self, lines: Iterable[str], name: str, plain: bool) -> Iterable[object]:
        rows = _CsvRows(lines, name, self.skip_lines, self.fmtparams, header=False, plain=plain)
        return map(tuple, rows) if self.as_tuple else rows

    def _rows(self, plain: bool, item: NamedFile) -> Iterator[object]:
        name, stream = name_and_stream(item, "parse_csv")
        with reading(name, stream) as file:
            text = file if _is_text(file) else as_text(file, name, self.encoding, self.errors, newline="")
            rows = self._shaped(limits.lines(text, redact(name)), name, plain)
            yield from zip(itertools.repeat(name), rows) if self.return_path else rows

    def _plan(self, setting: Setting) -> Plan:
        identity, rows = StepIdentity("parse_csv", skip=self.skip_lines), functools.partial(self._rows, setting.plain)
        return Expand(setting.plan(self.source_datapipe), f"parse CSV after {self.skip_lines} lines", identity, rows)


class CSVDictParser(CSVParser):
    """Gives each row of CSV files as a dict. See `IterDataPipe.parse_csv_as_dict`."""

    def _shaped(self, lines: Iterable[str], name: str, plain: bool) -> Iterator[dict[str, object]]:
        options = dict(self.fmtparams)
        names, rest_key, rest_value = (options.pop(key, None) for key in ("fieldnames", "restkey", "restval"))
        source = _CsvRows(
            lines, name, self.skip_lines, options, header=names is None and not self.skip_lines, plain=plain
        )
        rows = iter(source)
        if names is None:
            names = [cell.strip() for cell in next(filter(any, rows), [])]
        named = [column for column in names if column]
        if len(set(named)) < len(named):
            raise source.fault(f"two of the columns {names} have one name.")
        for row in rows:
            record: dict[str, object] = dict(zip(names, row, strict=False))
            if names[-1:] == [""] and not record.get("", True):  # A separator at the end of each line.
                del record[""]
            if len(row) < len(names):
                record |= dict.fromkeys(names[len(row) :], rest_value)
            elif len(row) > len(names) and rest_key is not None:
                record[rest_key] = row[len(names) :]
            elif len(row) > len(names) and any(row[len(names) :]):
                raise source.fault(f"it has {len(row)} cells for {len(names)} columns. restkey= keeps the rest.")
            yield record


def _parse_json(item: NamedFile, options: dict[str, Any]) -> tuple[str, object]:
    name, stream = name_and_stream(item, "parse_json_files")
    with reading(name, stream) as file:
        try:
            return name, json.loads(limits.read_whole(file, redact(name)), **options)
        except UnicodeDecodeError as error:
            raise _undecodable(error, name, 0, ' to open_files, with mode="r"') from None
        except json.JSONDecodeError as error:
            hint = " For JSON Lines, use readlines and map(json.loads)." if error.msg == "Extra data" else ""
            error.args = (f"Cannot parse line {error.lineno} of {redact(name)}: {error.msg}.{hint}",)
            raise
        except RecursionError:
            raise ValueError(f"Cannot parse {redact(name)}: it is nested too deeply.") from None


class JsonParser(SameLength, IterDataPipe[tuple[str, Any]]):
    """Pairs the name of each JSON file with its value. See `IterDataPipe.parse_json_files`."""

    def __init__(self, source_datapipe: Iterable[NamedFile], **kwargs: object) -> None:
        self.source_datapipe, self.options = source_datapipe, kwargs

    def _plan(self, setting: Setting) -> Plan:
        options = self.options
        op = mapping("parse JSON", StepIdentity("parse_json_files"), lambda item: _parse_json(item, options))
        return then(setting.plan(self.source_datapipe), op)
