"""What image and audio columns share: a cell holds a file's bytes, or its path."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa

from feedline.core.digest import digest
from feedline.core.read_ahead import map_ahead
from feedline.datasets._table.casting import make_lists, null_mask
from feedline.datasets._table.table import Table
from feedline.datasets.features import MEDIA, Audio, Feature, Image, List, is_media
from feedline.storage.files import DataFile
from feedline.storage.types import list_parts


def contents(array: pa.Array) -> list[bytes]:
    """The bytes of each cell, none of which is null."""
    embedded = array.field("bytes").to_pylist()
    if None not in embedded:
        return embedded
    paths = array.field("path").to_pylist()
    return [
        Path(path).read_bytes() if data is None and path else data or b""
        for data, path in zip(embedded, paths, strict=True)
    ]


def describe_cell(array: pa.Array, column: str, number: int, row: int | None = None) -> str:
    path = array.field("path")[number].as_py()
    return f"in {path or ('a file' if row is None else f'row {row}')} of the column {column!r}"


def embed(array: pa.Array, feature: Feature, files: Mapping[str, DataFile] | None = None) -> pa.Array:
    """With the bytes of every file inside, and paths cut to their names, so that the data can be moved.

    `files` are those that cannot simply be opened by their paths.
    """
    if not is_media(feature):
        return array
    if isinstance(feature, List):
        offsets, values = list_parts(array)
        return make_lists(offsets, embed(values, feature.feature, files), feature, null_mask(array))
    children = array.flatten()
    if isinstance(feature, Mapping):
        return pa.StructArray.from_arrays(
            [embed(child, inner, files) for child, inner in zip(children, feature.values(), strict=True)],
            list(feature),
            mask=null_mask(array),
        )
    data, paths = children[0], children[1].to_pylist()
    if data.null_count > array.null_count:

        def content(cell: tuple[bytes | None, str | None]) -> bytes | None:
            data, path = cell
            return data if data is not None or not path else ((files or {}).get(path) or DataFile(path)).read()

        cells = zip(data.to_pylist(), paths, strict=True)
        data = pa.array(list(map_ahead(content, cells, 8) if files else map(content, cells)), pa.binary())
    names = pa.array([path and os.path.basename(path) for path in paths], pa.string())
    return pa.StructArray.from_arrays([data, names], MEDIA.names, mask=null_mask(array))


def linked_files(array: pa.Array, feature: Feature) -> Iterator[str]:
    """The paths of the cells that hold no bytes."""
    if isinstance(feature, Image | Audio):
        data, paths = array.flatten()
        yield from paths.filter(data.is_null()).drop_null().to_pylist() if data.null_count else ()
    elif isinstance(feature, List) and is_media(feature):
        yield from linked_files(array.flatten(), feature.feature)
    elif isinstance(feature, Mapping):
        for child, inner in zip(array.flatten(), feature.values(), strict=True):
            yield from linked_files(child, inner)


def data_key(table: Table) -> str:
    """The table's fingerprint, extended to the files that its cells point to."""
    versions = []
    for name in (name for name, feature in table.features.items() if is_media(feature)):
        for chunk in table.views[name].store.chunks[0]:
            for path in linked_files(chunk, table.features[name]):
                try:
                    status = os.stat(path)
                    versions += [status.st_ctime_ns, status.st_mtime_ns, status.st_size]
                except OSError:
                    versions.append(-1)
    return digest([table.fingerprint(), np.array(versions, np.int64)])
