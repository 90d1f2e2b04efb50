"""Text files, and what CSV and JSON share with them: encodings, and blocks of whole lines."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass

import charset_normalizer
import pyarrow as pa
from pyarrow import compute as pc

from feedline.storage.files import DataFile

SAMPLE_BYTES = 1 << 20
BLOCK_BYTES = 8 << 20
LONGEST_LINE = 1 << 30
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def detect_encoding(sample: bytes, name: object) -> str:
    """`sample` is a file's first SAMPLE_BYTES."""
    if len(sample) >= SAMPLE_BYTES:  # Do not end inside a character.
        end = max(sample.rfind(b"\n"), sample.rfind(b" "))
        sample = sample[: end // 4 * 4 if b"\0" in sample[:64] else end]
    found = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=1, preemptive_behaviour=False)
    # Text that is valid UTF-8 is next to never anything else, however odd its characters look.
    match = next((m for m in found if "utf_8" in m.could_be_from_charset and b"\0" not in sample[:64]), found.best())
    if match is None:
        raise ValueError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252. Pass its encoding=.")
    return "utf_8" if "utf_8" in match.could_be_from_charset else match.encoding


def line_blocks(file: DataFile, encoding: str | None) -> Iterator[bytes]:
    """The file as UTF-8 without a byte order mark, in blocks that end where lines do."""
    with file.open() as stream:
        data = stream.read(BLOCK_BYTES)
        codec = codecs.lookup(encoding or detect_encoding(data[:SAMPLE_BYTES], file))
        decoder = None if codec.name == "utf-8" else codec.incrementaldecoder()
        pieces, first = list[bytes](), True
        while data:
            data = data if decoder is None else decoder.decode(data).encode()
            data, first = data.removeprefix(codecs.BOM_UTF8) if first else data, False
            end = data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1
            if end:
                yield b"".join([*pieces, memoryview(data)[:end]])
                pieces = []
            pieces.append(data[end:])
            if len(pieces) * BLOCK_BYTES > LONGEST_LINE:
                raise ValueError(f"{file} has a line of more than {LONGEST_LINE >> 20} MB.")
            data = stream.read(BLOCK_BYTES)
        if rest := b"".join(pieces) + (decoder.decode(b"", True).encode() if decoder else b""):
            yield rest


@dataclass
class TextReader:
    encoding: str | None = None
    keep_linebreaks: bool = False
    sample_by: str = "line"

    def blocks(self, file: DataFile) -> Iterator[pa.Table]:
        if self.sample_by not in ("line", "paragraph", "document"):
            raise ValueError(f'sample_by must be "line", "paragraph" or "document", not {self.sample_by!r}.')
        lines, held = 0, ""
        for block in line_blocks(file, self.encoding):
            block = re.sub(rb"\r\n?", b"\n", block) if b"\r" in block else block
            try:
                text = block.decode()
            except UnicodeDecodeError as error:
                line = lines + block.count(b"\n", 0, error.start) + 1
                raise ValueError(f"Line {line} of {file} is not UTF-8. Pass the file's encoding=.") from None
            lines += block.count(b"\n")
            if self.sample_by == "document":
                held += text
            elif self.sample_by == "paragraph":
                *paragraphs, held = (held + text).split("\n\n")
                yield pa.table({"text": pa.array([part for part in paragraphs if part], pa.string())})
            elif self.keep_linebreaks:
                yield pa.table({"text": re.findall(r"[^\n]*\n|[^\n]+", text)})
            else:
                yield pa.table({"text": pc.split_pattern(pa.array([text.removesuffix("\n")]), "\n").values})
        yield pa.table({"text": pa.array([held] if held or self.sample_by == "document" else [], pa.string())})
