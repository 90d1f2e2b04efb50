"""`info` and `show`."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from feedline.cli.report import Report
from feedline.cli.sources import columns_of, label_columns, open_splits, open_stream
from feedline.core.html import shortened
from feedline.core.stream import Context, Reader
from feedline.datasets import Features, Image
from feedline.datasets._formats.formatting import Format
from feedline.datasets._io import disk
from feedline.datasets._io.locating import locate
from feedline.datasets._loading import Found
from feedline.datasets._stream.table_shards import TableShards
from feedline.storage.atomic import replacing_file
from feedline.streams.shards import ROWS, CountedShards
from feedline.streams.source import Source


def _plain(value: object) -> Any:
    """As JSON can hold it. Bytes are only counted."""
    if isinstance(value, Mapping):
        return {str(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return f"<{len(value):,} bytes>"
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _counted(source: str, split: str | None, config: str | None) -> dict[str, CountedShards]:
    """Parquet is counted from its footers, and folders from their listing. Other files are loaded."""
    if not disk.is_saved(source):
        found = Found.of(locate(os.path.expanduser(source), config), {}, None)
        if split is None or split in found.files:
            shards = {name: found.shards(name) for name in found.files if split in (None, name)}
            return {
                name: each if isinstance(each, CountedShards) else TableShards(found.table(name), 1)
                for name, each in shards.items()
            }
    splits = open_splits(source, split, config)
    return {name: TableShards(dataset.as_saved().table, 1) for name, dataset in splits.items()}


def info(source: str, split: str | None, config: str | None, rows: int) -> Report:
    """It reads the shards themselves, since a stream would import torch."""
    facts, lines = {}, []
    for name, shards in _counted(source, split, config).items():
        count, features = int(shards.catalog[:, ROWS].sum()), shards.blank().features
        piece = Reader(Source.of(shards), Context()).read(rows)
        first = [] if piece is None else _plain(piece.decoding(False).source(Format()).read(range(len(piece))).rows())
        facts[name] = {"rows": count, "features": features.to_dict(), "first_rows": first}
        lines.append(f"{name}: {count:,} rows")
        width = max(map(len, features), default=0)
        lines += [f"  {column:{width}}  {shortened(repr(kind), 90)}" for column, kind in features.items()]
        lines += [
            f"  {number}: " + ", ".join(f"{k}={shortened(repr(v), 60)}" for k, v in row.items())
            for number, row in enumerate(first)
        ]
    return Report({"splits": facts}, lines)


def show(source: str, split: str | None, config: str | None, count: int, output: Path) -> Report:
    from feedline.vision import show as draw

    stream = open_stream(source, split, config)
    features = stream.features or Features()
    images, labels = columns_of(features, Image)[:1], label_columns(features)[:1]
    if not images:
        raise ValueError(f"There is no column of images. The columns are {list(features)}.")
    chosen = stream.select_columns(images + labels).decode().shuffle(0, buffer_size=count).take(count)
    rows = [row for row in chosen if row[images[0]] is not None]
    if not rows:
        raise ValueError("There are no images to show.")
    sheet = draw([[row[name] for row in rows] for name in images + labels], chosen, limit=count)
    with replacing_file(output) as path:
        sheet.save(path, "PNG")
    return Report({"output": str(output), "images": len(rows)}, [f"Drew {len(rows)} images in {output}."])
