"""JSON Lines, and JSON documents that hold a list of records.

Arrow's parser does the work. Python's takes over where Arrow's would change a value or cannot say what is wrong.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute as pc
from pyarrow import json as arrow_json

from feedline.core.read_ahead import map_ahead
from feedline.storage.files import DataFile
from feedline.storage.formats.text import BlockStart, is_ascii, line_blocks, numbered, parsing_threads
from feedline.storage.limits import whole
from feedline.storage.types import array_of, leaves, map_leaves

_RECORDS = 50_000  # In one block of a document.
_DEEPEST = 100
_AS_SQUARE, _NOT_MARKS = bytes.maketrans(b"{}", b"[]"), bytes(set(range(256)) - set(b"[]{}\n"))
_SPACE = re.compile(r"[\s\x1a]*")


def _is_exact(table: pa.Table) -> bool:
    """Arrow reads an integer as a double if it is too large, or stands among decimals."""
    found = (leaf for column in table.columns for chunk in column.chunks for leaf in leaves(chunk))
    doubles = [leaf for leaf in found if pa.types.is_float64(leaf.type)]
    return not doubles or (pc.max(pc.abs(pa.concat_arrays(doubles))).as_py() or 0) < 2**53


def _too_deep(block: bytes) -> bool:
    """Arrow's parser recurses, and would overflow the stack. Brackets in strings only send us the slow way."""
    data = np.frombuffer(block, np.uint8)
    opens = data | 0x20 == ord("{")  # That bit is all that tells [ from {.
    if np.count_nonzero(opens) <= _DEEPEST:
        return False
    lines = np.flatnonzero(data == ord("\n")).searchsorted(np.flatnonzero(opens))
    if not (lines[_DEEPEST:] == lines[:-_DEEPEST]).any():  # No line has that many at all.
        return False
    marks = np.frombuffer(b"\n" + block.translate(_AS_SQUARE, _NOT_MARKS), np.uint8)
    depth = np.cumsum((marks == ord("[")).view(np.int8) - (marks == ord("]")).view(np.int8), dtype=np.int32)
    starts = np.flatnonzero(marks == ord("\n"))
    return bool((np.maximum.reduceat(depth, starts) - np.minimum.reduceat(depth, starts)).max() > _DEEPEST)


def _undated(kind: pa.DataType) -> pa.DataType:
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _parse(block: bytes, strings: pa.Schema) -> tuple[pa.Table | None, pa.Schema]:
    """None if it takes Python's parser.

    Arrow takes strings that look like dates for timestamps, so such columns are read again. `strings` are those that
    are known, and they come back with any that are new.
    """
    if _too_deep(block):
        return None, strings
    whole_block = arrow_json.ReadOptions(use_threads=False, block_size=len(block) + 1)
    try:
        table = arrow_json.read_json(pa.BufferReader(block), whole_block, arrow_json.ParseOptions(strings))
        table.validate(full=not is_ascii(block))  # The full check is for UTF-8.
    except pa.ArrowException:
        return None, strings
    dated = {field.name: kind for field in table.schema if (kind := map_leaves(field.type, _undated)) != field.type}
    if dated:
        known = dict(zip(strings.names, strings.types, strict=True))
        again, strings = _parse(block, pa.schema(known | dated))
        return None if again is None else again.select(table.column_names), strings
    return table if _is_exact(table) else None, strings


def _parsed(
    blocks: Iterator[tuple[bytes, BlockStart]], threads: int
) -> Iterator[tuple[pa.Table | None, bytes, BlockStart]]:
    """The first block is parsed alone, and the others start from the `strings` that it has found."""
    if (first := next(blocks, None)) is not None:
        table, strings = _parse(first[0], pa.schema([]))
        yield table, *first
        yield from map_ahead(lambda pair: (_parse(pair[0], strings)[0], pair[0], pair[1]), blocks, threads)


def _table(records: list[Any], file: DataFile, first_row: int) -> pa.Table:
    if not any(isinstance(record, dict) for record in records):
        records = [{"text": record} for record in records]
    for number, record in enumerate(records):
        if not isinstance(record, dict):
            raise ValueError(f"Row {first_row + number + 1} of {file} is not an object, as the others are.")
    names = dict.fromkeys(itertools.chain.from_iterable(records))
    return pa.table(
        {name: array_of([r.get(name) for r in records], f"column {name!r} of {file}", first_row) for name in names}
    )


@dataclass
class JsonReader:
    field: str | None = None
    encoding: str | None = None

    def blocks(self, file: DataFile) -> Iterator[pa.Table]:
        return (table for table, _ in self.resume(file, None))

    def resume(self, file: DataFile, start: Any) -> Iterator[tuple[pa.Table, Any]]:
        """A block of lines is named by the rows before it and its mark, and a block of a document by its number."""
        rows, *mark = start if isinstance(start, list) else (0, self.encoding)
        blocks = line_blocks(file, BlockStart(*mark))
        first = list(itertools.islice(blocks, 1))
        opening = re.match(rb"\s*([^\r\n]*)", first[0][0] if first else b"")[1].strip()  # type: ignore[index]
        if not rows and (self.field is not None or not (opening.startswith(b"{") and opening.endswith(b"}"))):
            document = whole((block for block, _ in itertools.chain(first, blocks)), f"The JSON document {file}", b"")
            yield from numbered(self._document(document, file), start)
            return
        names: dict[str, None] = {}  # In the order of their first appearance, which Arrow does not keep for `strings`.
        for table, block, place in _parsed(itertools.chain(first, blocks), parsing_threads(file)):
            if table is None:
                table = _table(self._values(block, file, place.lines), file, rows)
            else:
                names |= dict.fromkeys(table.column_names)
                table = table.select(list(filter(set(table.column_names).__contains__, names)))
            yield table, [rows, *place]
            rows += len(table)

    def _values(self, data: bytes, file: DataFile, lines: int = 0) -> list[Any]:
        """Every JSON value in `data`, however they are spread over lines."""
        values, decoder = [], json.JSONDecoder()
        try:
            text = data.decode()
            place = _SPACE.match(text).end()  # type: ignore[union-attr]
            while place < len(text):
                value, place = decoder.raw_decode(text, place)
                values.append(value)
                place = _SPACE.match(text, place).end()  # type: ignore[union-attr]
        except json.JSONDecodeError as error:
            raise ValueError(f"Line {lines + error.lineno} of {file} is not valid JSON: {error.msg}.") from None
        except UnicodeDecodeError as error:
            line = lines + data.count(b"\n", 0, error.start) + 1
            raise ValueError(f"Line {line} of {file} is not UTF-8. Pass the file's encoding=.") from None
        except RecursionError:
            raise ValueError(f"{file} is nested too deeply.") from None
        return values

    def _document(self, data: bytes, file: DataFile) -> Iterator[pa.Table]:
        records: Any = self._values(data, file)
        if self.field is not None:
            if len(records) != 1 or not isinstance(records[0], dict) or self.field not in records[0]:
                keys = f" Its keys are {list(records[0])[:20]}." if records and isinstance(records[0], dict) else ""
                raise ValueError(f"{file} is not one object with the field {self.field!r}.{keys}")
            records = records[0][self.field]
            if isinstance(records, dict):  # Columns, not records.
                yield pa.table({name: array_of(cells, f"column {name!r} of {file}") for name, cells in records.items()})
                return
        elif len(records) == 1 and isinstance(records[0], list):
            records = records[0]
        for start in range(0, len(records), _RECORDS):
            yield _table(records[start : start + _RECORDS], file, start)
