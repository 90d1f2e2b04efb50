"""Text files, and what CSV and JSON share with them: encodings, and blocks of whole lines."""

from __future__ import annotations

import codecs
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute as pc

from feedline.core.host import cores_here
from feedline.storage.files import DataFile
from feedline.storage.formats.encodings import SAMPLE_BYTES, detect_encoding
from feedline.storage.limits import LONGEST_LINE, check_size

BLOCK_BYTES = 4 << 20


class BlockStart(NamedTuple):
    """Where a block of lines starts."""

    encoding: str | None
    offset: int = 0  # In the file as UTF-8.
    lines: int = 0


def _as_utf8(file: DataFile, start: BlockStart, size: int) -> Iterator[tuple[bytes, str, bool]]:
    """Pieces of the file, with its encoding and whether they are the last."""
    direct = start.encoding is not None and codecs.lookup(start.encoding).name == "utf-8"
    unwanted = 0 if direct else start.offset
    with file.open(start.offset if direct else 0) as stream:
        data = stream.read(size)
        codec = codecs.lookup(start.encoding or detect_encoding(data[:SAMPLE_BYTES], file))
        decoder = None if codec.name == "utf-8" else codec.incrementaldecoder()
        while True:
            following = stream.read(size) if len(data) < size else None  # A short read may not be the end.
            last = following == b""
            text = data if decoder is None else decoder.decode(data, last).encode()
            yield text[unwanted:], codec.name, last
            if last:
                return
            data, unwanted = following or stream.read(size), max(unwanted - len(text), 0)


def _whole_lines(data: bytes) -> int:
    """A CR at the very end may be half of a CR LF."""
    end = data.rfind(b"\n") + 1
    return data.rfind(b"\r", end, -1) + 1 or end


def line_blocks(file: DataFile, start: BlockStart, size: int | None = None) -> Iterator[tuple[bytes, BlockStart]]:
    """The file as UTF-8 without a byte order mark, in blocks that end where lines do. A short file is one block."""
    pieces, (_, offset, lines) = list[bytes](), start
    for data, encoding, last in _as_utf8(file, start, size or BLOCK_BYTES):
        end = len(data) if last else _whole_lines(data)
        if (end or last) and (block := b"".join([*pieces, memoryview(data)[:end]])):
            pieces = []
            yield block if offset else block.removeprefix(codecs.BOM_UTF8), BlockStart(encoding, offset, lines)
            offset += len(block)
            lines += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
        pieces.append(data[end:])
        check_size(sum(map(len, pieces)), f"Line {lines + 1} of {file}", LONGEST_LINE)


def is_ascii(block: bytes) -> bool:
    """Unlike `bytes.isascii`, it releases the GIL."""
    return bool(np.frombuffer(block, np.int8).min(initial=0) >= 0)


def parsing_threads(file: DataFile) -> int:
    """More than a few would only wait for the one that cuts the blocks."""
    return 0 if file.is_small else min(cores_here(), 4)


def numbered(blocks: Iterator[pa.Table], start: int | None) -> Iterator[tuple[pa.Table, int]]:
    """For what can only be resumed by reading it again."""
    return itertools.islice(zip(blocks, itertools.count(), strict=False), start, None)


@dataclass
class TextReader:
    encoding: str | None = None
    keep_linebreaks: bool = False
    sample_by: str = "line"

    def _texts(self, file: DataFile, start: BlockStart) -> Iterator[tuple[str, BlockStart]]:
        for block, mark in line_blocks(file, start):
            try:
                yield (re.sub(rb"\r\n?", b"\n", block) if b"\r" in block else block).decode(), mark
            except UnicodeDecodeError as error:
                line = mark.lines + error.object.count(b"\n", 0, error.start) + 1
                raise ValueError(f"Line {line} of {file} is not UTF-8. Pass the file's encoding=.") from None

    def _lines(self, text: str) -> pa.Table:
        if self.keep_linebreaks:
            return pa.table({"text": re.findall(r"[^\n]*\n|[^\n]+", text)})
        return pa.table({"text": pc.split_pattern(pa.array([text.removesuffix("\n")]), "\n").values})

    def _passages(self, file: DataFile) -> Iterator[pa.Table]:
        held, size = list[str](), 0
        for text, _ in self._texts(file, BlockStart(self.encoding)):
            held.append(text)
            check_size(size := size + len(text), f"A {self.sample_by} of {file}")
            if self.sample_by == "paragraph" and "\n\n" in "".join(part[-1:] for part in held[-2:-1]) + text:
                *paragraphs, rest = "".join(held).split("\n\n")
                held, size = [rest], len(rest)
                yield pa.table({"text": pa.array([part for part in paragraphs if part], pa.string())})
        last = ["".join(held)] if size or self.sample_by == "document" else []
        yield pa.table({"text": pa.array(last, pa.string())})

    def resume(self, file: DataFile, start: Any) -> Iterator[tuple[pa.Table, Any]]:
        if self.sample_by in ("paragraph", "document"):
            return numbered(self._passages(file), start)
        if self.sample_by != "line":
            raise ValueError(f'sample_by must be "line", "paragraph" or "document", not {self.sample_by!r}.')
        return (
            (self._lines(text), list(mark)) for text, mark in self._texts(file, BlockStart(*start or [self.encoding]))
        )

    def blocks(self, file: DataFile) -> Iterator[pa.Table]:
        tables = (table for table, _ in self.resume(file, None))
        yield next(tables, pa.Table.from_batches([], pa.schema({"text": pa.string()})))
        yield from tables
