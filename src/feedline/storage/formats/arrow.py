"""Arrow IPC files, in the stream form that Hugging Face `datasets` uses or in the file form."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from feedline.storage.files import DataFile
from feedline.storage.formats.text import numbered
from feedline.storage.types import map_leaves

_MAGIC = b"ARROW1"
_END = b"\xff\xff\xff\xff\0\0\0\0"


def _cut_short(name: object) -> ValueError:
    return ValueError(f"{name} is cut short or is not an Arrow file: its end marker is missing.")


def _as_bytes(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_string(kind):
        return pa.binary()
    return pa.large_binary() if pa.types.is_large_string(kind) else kind


def _checked(table: pa.Table, name: object) -> pa.Table:
    """Arrow trusts offsets, and a damaged one would crash it. Text is checked as bytes, so that it is not read."""
    try:
        table.validate()
        for column in table.columns:
            kind = map_leaves(column.type, _as_bytes)
            for chunk in () if pa.types.is_primitive(kind) else column.chunks:
                chunk.view(kind).validate(full=True)
    except pa.ArrowException as error:
        raise ValueError(f"Cannot read {name}: {error}") from error
    return table


def map_table(path: str) -> pa.Table:
    """The file's table, without reading it. No descriptor stays open."""
    if os.path.getsize(path) < len(_END):
        raise _cut_short(path)
    with pa.memory_map(path) as source:
        data = source.read_buffer()
    as_file = data[: len(_MAGIC)].to_pybytes() == _MAGIC
    # A stream that is cut between two batches reads without an error.
    if not data[-len(_END) :].to_pybytes().endswith(_MAGIC if as_file else _END):
        raise _cut_short(path)
    try:
        table = (pa.ipc.open_file if as_file else pa.ipc.open_stream)(data).read_all()
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"Cannot read {path}: {error}") from error
    return _checked(table, path)


class _Tail:
    """Passes reads on, and remembers the last bytes."""

    closed = False

    def __init__(self, stream: pa.NativeFile) -> None:
        self._stream, self.last = stream, b""

    def read(self, size: int = -1) -> bytes:
        data = self._stream.read(size)
        self.last = (self.last + data[-len(_END) :])[-len(_END) :]
        return data


@dataclass
class ArrowReader:
    def resume(self, file: DataFile, start: int | None) -> Iterator[tuple[pa.Table, int]]:
        return numbered(self.blocks(file), start)

    def blocks(self, file: DataFile) -> Iterator[pa.Table]:
        as_file = file.read(len(_MAGIC)) == _MAGIC
        with file.open() as stream:
            if as_file:  # After its magic, the file form holds a stream.
                stream.read(8)
            tail = _Tail(stream)
            reader = pa.ipc.open_stream(tail)
            yield pa.Table.from_batches([], reader.schema)
            yield from (_checked(pa.Table.from_batches([batch]), file) for batch in reader)
        if tail.last != _END:
            raise _cut_short(file)
