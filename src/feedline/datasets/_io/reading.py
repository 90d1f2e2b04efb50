"""Data files to a table in the cache."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import pickle
from collections.abc import Iterator, Sequence
from typing import Any, Unpack

import pyarrow as pa
from pyarrow import compute as pc

from feedline.core.read_ahead import map_ahead, read_ahead
from feedline.datasets._build.writer import Build, Caching, materialise
from feedline.datasets._formats.encoding import Block
from feedline.datasets._progress import progress_bar
from feedline.datasets._table.table import Table
from feedline.datasets.features import Audio, ClassLabel, Features, Image, storage_type
from feedline.storage.files import DataFile
from feedline.storage.formats.arrow import ArrowReader
from feedline.storage.formats.csv import CsvReader, ReadAgain
from feedline.storage.formats.json import JsonReader
from feedline.storage.formats.parquet import ParquetReader
from feedline.storage.formats.text import TextReader
from feedline.storage.formats.webdataset import WebDatasetReader
from feedline.storage.types import is_text

FileReader = ParquetReader | ArrowReader | CsvReader | JsonReader | TextReader | WebDatasetReader
READERS: dict[str, type[FileReader]] = {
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
REMOTE_THREADS = 16
_AHEAD_BYTES = 256 << 20  # Of row groups that are read at the same time.


def threads_for(files: Sequence[DataFile]) -> int:
    """How many reads to have under way. A few of the files stand for all."""
    if any(file.remote for file in files):
        return REMOTE_THREADS
    return 0 if all(file.is_small for file in files[:: len(files) // 8 + 1]) else 2


def make_reader(builder: str, options: dict[str, Any], features: Features | None) -> FileReader:
    known = [
        field.name for field in dataclasses.fields(READERS[builder]) if field.init and field.name != "text_columns"
    ]
    if unknown := options.keys() - set(known):
        raise TypeError(f"The {builder} reader has no option {unknown.pop()!r}. It has {known}.")
    if builder == "csv" and features is not None:  # These must come as they are typed.
        text = [n for n, f in features.items() if isinstance(f, ClassLabel | Image | Audio) or is_text(storage_type(f))]
        options = options | {"text_columns": text}
    return READERS[builder](**options)


def _tables(reader: FileReader, file: DataFile) -> Iterator[pa.Table]:
    if not isinstance(reader, ParquetReader):
        return reader.blocks(file)
    started = map_ahead(
        lambda part: itertools.chain(list(itertools.islice(part.blocks, 1)), part.blocks),
        reader.parts(file),
        threads_for([file]),
        lambda part: part.nbytes / _AHEAD_BYTES,
    )
    return itertools.chain.from_iterable(started)


def _blocks(reader: FileReader, files: Sequence[DataFile], features: Features | None) -> Iterator[Block]:
    schema, found = pa.schema([]), Features()
    for file in files:
        rows = 0
        for table in _tables(reader, file):
            if not table.schema.equals(schema, check_metadata=True):
                schema, found = table.schema, Features.from_arrow_schema(table.schema)
            block = Block(table, found, str(file), rows)
            rows += len(table)
            if features is None:
                yield block
                continue
            # A JSON key may be absent from any block, but other files have all their columns from the start.
            if not isinstance(reader, JsonReader) and (missing := sorted(features.keys() - found.keys())):
                raise ValueError(f"{file} has no column {missing[0]!r}, which features= names. It has {list(found)}.")
            yield block._replace(table=block.conform(features), features=features)


def read_files(
    builder: str,
    files: Sequence[DataFile],
    options: dict[str, object],
    features: Features | None,
    **caching: Unpack[Caching],
) -> Table:
    """`caching` is as for `materialise`. The entry is made anew when a file or an option changes."""
    reader = make_reader(builder, options, features)

    def blocks() -> Iterator[Block]:
        read = _blocks(reader, files, features)
        with progress_bar("Reading") as bar:
            for block in read_ahead(read) if threads_for(files) else read:
                bar.update(len(block.table))
                yield block
        if isinstance(reader, CsvReader):
            reader.finish()

    filters = options.get("filters")
    filters = pickle.dumps(filters) if isinstance(filters, pc.Expression) else str(filters)  # Its text is abridged.
    key = [builder, [file.version() for file in files], repr(reader), filters, features and features.to_dict()]
    while True:
        with contextlib.suppress(ReadAgain):
            return materialise(lambda: Build(blocks()), key, **caching)[0]
