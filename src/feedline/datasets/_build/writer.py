"""Make a table from blocks, in bounded memory, and keep it in the cache."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

import pyarrow as pa
from pyarrow import compute as pc

from feedline.core.digest import digest
from feedline.datasets._formats.encoding import Block, no_columns
from feedline.datasets._table.table import OnDisk, Table, Temporary
from feedline.datasets.features import Features, from_type, storage_type
from feedline.storage import cache
from feedline.storage.formats.arrow import map_table
from feedline.storage.scratch import Scratch
from feedline.storage.types import widen

_FORMAT = 1  # Of cache entries. Raise it when the same inputs would give another result.
_enabled = True


class Caching(TypedDict, total=False):
    """The options of `materialise`, for the functions that pass them on."""

    reuse: bool
    in_memory: bool | None
    cache_dir: str | os.PathLike[str] | None


class Notes(TypedDict, total=False):
    """What `map` learns while it runs. It is kept with the cached table, as JSON."""

    dropped: list[str]  # The columns that every call has deleted.
    wrote: bool  # Whether any call has returned a column.


def enable_caching() -> None:
    """Let `map`, `filter` and `cast` reuse their earlier results, which is the default."""
    global _enabled
    _enabled = True


def disable_caching() -> None:
    """Make `map`, `filter` and `cast` compute their results every time, in temporary files."""
    global _enabled
    _enabled = False


def is_caching_enabled() -> bool:
    """False after `disable_caching`, until `enable_caching` is called."""
    return _enabled


def widen_features(features: Features, block: Block) -> Features:
    """Features that hold these and the block's."""
    merged = Features(features)
    for name, feature in block.features.items():
        known = features.get(name, feature)
        kind = storage_type(known) if known == feature else widen(storage_type(known), storage_type(feature))
        if kind is None:
            row = max(pc.index(block.table[name].is_valid(), True).as_py(), 0)
            raise ValueError(
                f"Row {block.first_row + row + 1} in column {name!r} of {block.origin} is {feature}, but the rows "
                f"before it are {known}. Mend the data, or pass features=."
            )
        merged[name] = from_type(kind, feature if storage_type(known) != kind == storage_type(feature) else known)
    return merged


@dataclass
class Build:
    """The blocks of a table. What is learnt while they are made goes into the other fields."""

    blocks: Iterable[Block]
    notes: Notes = field(default_factory=Notes)
    repeatable: bool = True
    complete: Callable[[Block, Features], Block] = lambda block, _: block  # Adds columns that other blocks have.
    originals: Features = field(default_factory=Features)  # Those of the columns that it would add.


class _Segment:
    """Consecutive blocks with the same features."""

    def __init__(self, features: Features, path: Path | None) -> None:
        self.features, self.path, self._blocks = features, path, list[tuple[int, str, int]]()
        self._sink = pa.BufferOutputStream() if path is None else pa.OSFile(str(path), "wb")
        self._schema = pa.schema(features.type)
        self._writer = pa.ipc.new_stream(self._sink, self._schema)

    def add(self, block: Block) -> None:
        ready = block.features == self.features and block.table.schema.equals(self._schema)
        self._writer.write_table(block.table if ready else block.conform(self.features))
        self._blocks.append((len(block.table), block.origin, block.first_row))

    def close(self) -> None:
        if not self._sink.closed:
            self._writer.close()
            self._sink.close()

    def table(self) -> pa.Table:
        self.close()
        return pa.ipc.open_stream(self._sink.getvalue()).read_all() if self.path is None else map_table(str(self.path))

    def blocks(self) -> Iterator[Block]:
        table, start = self.table(), 0
        for rows, origin, first_row in self._blocks:
            yield Block(
                table.slice(start, rows) if self.features else no_columns(rows), self.features, origin, first_row
            )
            start += rows


def _write(build: Build, folder: Path | None) -> tuple[list[_Segment], Features]:
    """Blocks are written as they come. Those whose types a later one has widened are then written again."""
    segments, features = list[_Segment](), Features()
    with contextlib.ExitStack() as stack:

        def start(features: Features, name: str) -> _Segment:
            segment = _Segment(features, folder and folder / f"{name}.arrow")
            stack.callback(segment.close)
            return segment

        for block in build.blocks:
            if not segments or list(block.features.items()) != list(segments[-1].features.items()):
                features = widen_features(features, block)
                if segments:
                    segments[-1].close()
                segments.append(start(block.features, str(len(segments))))
            segments[-1].add(block)
        partial = [
            name for name in build.originals if name in features and any(name not in s.features for s in segments)
        ]
        originals = Features({name: build.originals[name] for name in partial})
        features = widen_features(features, Block(pa.schema(originals.type).empty_table(), originals, "the dataset"))
        final: list[_Segment] = []
        for number, segment in enumerate(segments):
            # Equal features may still have the fields of a struct in another order.
            if segment.features == features and set(segment.features.type) == set(features.type):
                final.append(segment)
                continue
            if not final or final[-1] in segments:
                final.append(start(features, f"{number}-widened"))
            for block in segment.blocks():
                final[-1].add(build.complete(block, features))
            if segment.path is not None:
                segment.path.unlink()
    return final, features


def _open(folder: Path, scratch: Scratch | None = None) -> tuple[Table, Notes]:
    entry = json.loads((folder / cache.ENTRY).read_text())
    with contextlib.suppress(OSError):  # The cache may be another user's.
        os.utime(folder / cache.ENTRY)
    holders = [Temporary(folder / name, scratch) if scratch else OnDisk(folder / name) for name in entry["files"]]
    known = Features.from_dict(entry["features"])
    features = Features.from_arrow_schema(holders[0].table.select(list(known)).schema, known) if holders else known
    return Table.held_by(holders, features), entry["notes"]


def _fill(build: Build, scratch: Scratch) -> None:
    segments, features = _write(build, scratch.path)
    files = [segment.path.name for segment in segments if segment.path]
    (scratch.path / cache.ENTRY).write_text(
        json.dumps({"files": files, "features": features.to_dict(), "notes": build.notes})
    )


def materialise(
    make: Callable[[], Build],
    key: Sequence[object] | None,
    *,
    reuse: bool = True,
    in_memory: bool | None = False,
    cache_dir: str | os.PathLike[str] | None = None,
) -> tuple[Table, Notes]:
    """The table and its notes. With a `key` of None, the table is made anew and its files go when it does."""
    if in_memory:
        build = make()
        segments, features = _write(build, None)
        tables = [segment.table().select(list(features)) for segment in segments]
        return Table.in_memory(pa.concat_tables(tables) if tables else pa.table({}), features), build.notes
    root = cache.cache_folder(cache_dir)
    entry = None if key is None else root / digest([_FORMAT, key])
    if entry is not None and reuse:
        with contextlib.suppress(OSError, ValueError):  # The entry is not there, or is damaged.
            return _open(entry)
    with contextlib.nullcontext() if entry is None else cache.locked(entry):
        if entry is not None and reuse:
            with contextlib.suppress(OSError, ValueError):  # Another rank may have made it while we waited.
                return _open(entry)
        scratch, build = Scratch(root), make()
        _fill(build, scratch)
        if entry is None or not build.repeatable:
            return _open(scratch.path, scratch)
        scratch.publish(entry)
        return _open(entry)
