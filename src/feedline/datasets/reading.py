"""Data files to a table in the cache."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from feedline.datasets.building import Build, materialise
from feedline.datasets.encoding import Block
from feedline.datasets.features import Audio, ClassLabel, Features, Image, storage_type
from feedline.datasets.progress import progress_bar
from feedline.datasets.table import Table
from feedline.execution.read_ahead import map_ahead, read_ahead
from feedline.storage.arrow import ArrowReader
from feedline.storage.csv import CsvReader, ReadAgain
from feedline.storage.files import DataFile
from feedline.storage.json import JsonReader
from feedline.storage.parquet import ParquetReader
from feedline.storage.text import TextReader
from feedline.storage.types import is_text
from feedline.storage.webdataset import WebDatasetReader

READERS: dict[str, Any] = {
    "parquet": ParquetReader,
    "arrow": ArrowReader,
    "csv": CsvReader,
    "json": JsonReader,
    "text": TextReader,
    "webdataset": WebDatasetReader,
}
BUILDERS = {
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "text",
    ".tar": "webdataset",
}
BUILDERS |= dict.fromkeys((".json", ".jsonl", ".ndjson"), "json")
_REMOTE_GROUPS, _AHEAD_BYTES = 16, 256 << 20  # Of Parquet, that are read at the same time.


def make_reader(builder: str, options: dict[str, Any], features: Features | None) -> Any:
    known = [
        field.name for field in dataclasses.fields(READERS[builder]) if field.init and field.name != "text_columns"
    ]
    if unknown := options.keys() - set(known):
        raise TypeError(f"The {builder} reader has no option {unknown.pop()!r}. It has {known}.")
    if builder == "csv" and features is not None:  # These must come as they are typed.
        text = [n for n, f in features.items() if isinstance(f, ClassLabel | Image | Audio) or is_text(storage_type(f))]
        options = options | {"text_columns": text}
    return READERS[builder](**options)


def _tables(reader: Any, file: DataFile) -> Iterator[pa.Table]:
    if not isinstance(reader, ParquetReader):
        return reader.blocks(file)
    started = map_ahead(
        lambda part: itertools.chain(list(itertools.islice(part.blocks, 1)), part.blocks),
        reader.parts(file),
        _REMOTE_GROUPS if file.remote else 2,
        lambda part: part.nbytes / _AHEAD_BYTES,
    )
    return itertools.chain.from_iterable(started)


def file_blocks(reader: Any, file: DataFile, features: Features | None) -> Iterator[Block]:
    rows = 0
    for table in _tables(reader, file):
        block = Block.of(table, str(file), rows)
        # A JSON key may be absent from any block, but other files have all their columns from the start.
        if (
            features is not None
            and not isinstance(reader, JsonReader)
            and (missing := features.keys() - block.features.keys())
        ):
            raise ValueError(
                f"{file} has no column {sorted(missing)[0]!r}, which features= names. It has {list(block.features)}."
            )
        yield block if features is None else block._replace(table=block.conform(features), features=features)
        rows += len(table)


def read_files(
    builder: str, files: Sequence[DataFile], options: dict[str, Any], features: Features | None, **caching: Any
) -> Table:
    """`caching` is as for `materialise`. The entry is made anew when a file or an option changes."""
    reader = make_reader(builder, options, features)

    def blocks() -> Iterator[Block]:
        with progress_bar("Reading") as bar:
            for block in read_ahead(block for file in files for block in file_blocks(reader, file, features)):
                bar.update(len(block.table))
                yield block
        if isinstance(reader, CsvReader):
            reader.finish()

    filters = str(options.get("filters"))
    key = [builder, [file.version() for file in files], repr(reader), filters, features and features.to_dict()]
    while True:
        with contextlib.suppress(ReadAgain):
            return materialise(lambda: Build(blocks()), key, **caching)[0]
