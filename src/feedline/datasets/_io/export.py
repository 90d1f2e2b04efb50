"""Write a table as Parquet, CSV or JSON. A file appears whole, or not at all. Each returns the bytes written."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import lzma
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from pyarrow import parquet as pq

from feedline.core.read_ahead import map_ahead
from feedline.datasets._io.disk import portable_blocks
from feedline.datasets._progress import progress_bar
from feedline.datasets._table.selection import shard
from feedline.datasets._table.table import BLOCK_BYTES, Table
from feedline.datasets.features import is_media
from feedline.storage.atomic import replacing_file
from feedline.storage.files import DataFile
from feedline.storage.formats.as_text import CsvText, JsonText, text_of
from feedline.storage.remote import StorageOptions
from feedline.storage.urls import writable_place

Target = str | os.PathLike[str] | IO[bytes] | IO[str]
_ROW_GROUP_BYTES = 64 << 20


class _Counted:
    closed = False

    def __init__(self, file: Any) -> None:
        self._file, self.count = file, 0

    def write(self, data: bytes | pa.Buffer) -> None:
        self.count += len(data)
        if not isinstance(self._file, pa.NativeFile):  # Others may not know Arrow's buffers.
            data = bytes(data)
        self._file.write(data.decode() if isinstance(self._file, io.TextIOBase) else data)


@contextlib.contextmanager
def _output(target: Target, storage_options: StorageOptions | None) -> Iterator[_Counted]:
    """A path or a URL, compressed if its name says so, or an open file."""
    if not isinstance(target, str | os.PathLike):
        yield _Counted(target)
        return
    codec = DataFile(os.fspath(target)).codec
    opener = lzma.open if codec == "xz" else lambda path, _: pa.output_stream(path, compression=codec)
    destination: Any = writable_place(target, storage_options)
    with (
        replacing_file(destination) as path,
        contextlib.nullcontext(path) if isinstance(path, Path) else path.open("wb") as sink,
        opener(sink, "wb") as file,
    ):
        yield _Counted(file)


def write_parquet(
    table: Table,
    target: Target,
    batch_size: int | None,
    storage_options: StorageOptions | None = None,
    **options: object,
) -> int:
    if any(map(is_media, table.features.values())):
        options.setdefault(
            "use_dictionary", [name for name, feature in table.features.items() if not is_media(feature)]
        )
    with (
        _output(target, storage_options) as file,
        progress_bar("Writing", len(table)) as bar,
        pq.ParquetWriter(file, table.features.arrow_schema, **options) as writer,
    ):
        for block in portable_blocks(table, _ROW_GROUP_BYTES):
            writer.write_table(block, batch_size)
            bar.update(len(block))
    return file.count


def write_shards(table: Table, folder: Path, split: str, count: int) -> Iterator[Path]:
    """Parquet files under the names by which their split is found. Each is given as soon as it is written."""
    for number in range(count):
        file = folder / f"{split}-{number:05}-of-{count:05}.parquet"
        write_parquet(table.select(shard(len(table), count, number, True)), file, None, write_page_index=True)
        yield file


def _blocks(table: Table, size: int | None) -> Iterator[pa.Table]:
    with progress_bar("Writing", len(table)) as bar:
        for rows in table.spans(size):
            yield table.arrow(rows)
            bar.update(len(rows))


def _threads(table: Table) -> int:
    return 0 if table.row_bytes * len(table) <= BLOCK_BYTES else 2


def write_json(
    table: Table,
    target: Target,
    batch_size: int | None,
    lines: bool,
    force_ascii: bool,
    indent: int | None,
    storage_options: StorageOptions | None,
) -> int:
    if lines and indent is not None:
        raise ValueError("JSON Lines cannot be indented. Pass lines=False.")
    write = functools.partial(JsonText(force_ascii).records, ending="\n" if lines else "")
    with _output(target, storage_options) as file:
        file.write(b"" if lines else b"[")
        for number, records in enumerate(map_ahead(write, _blocks(table, batch_size), _threads(table))):
            if lines:
                file.write(text_of(records))
                continue
            texts = records.to_pylist()
            if indent is not None:
                texts = [json.dumps(json.loads(text), ensure_ascii=force_ascii, indent=indent) for text in texts]
            file.write((("," if number else "") + ",".join(texts)).encode())
        file.write(b"" if lines else b"]")
    return file.count


def write_csv(
    table: Table,
    target: Target,
    batch_size: int | None,
    sep: str,
    header: bool,
    for_spreadsheet: bool,
    storage_options: StorageOptions | None,
) -> int:
    writer = CsvText(sep, for_spreadsheet)
    with _output(target, storage_options) as file:
        if header and table.views:
            names = pa.array(list(table.views), pa.string())
            file.write(text_of(writer.rows([names.slice(place, 1) for place in range(len(names))])))
        for rows in map_ahead(writer.rows, (block.columns for block in _blocks(table, batch_size)), _threads(table)):
            file.write(text_of(rows))
    return file.count
