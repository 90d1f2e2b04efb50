"""`info` and `show`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from feedline.cli.report import Report
from feedline.cli.sources import columns_of, label_columns, main_split, open_splits
from feedline.core.html import shortened
from feedline.core.stream import Context
from feedline.datasets import Image
from feedline.storage.atomic import replacing_file


def _plain(value: Any) -> Any:
    """As JSON can hold it. Bytes are only counted."""
    if isinstance(value, Mapping):
        return {str(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return f"<{len(value):,} bytes>"
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def info(source: str, split: str | None, config: str | None, rows: int) -> Report:
    """Parquet is counted from its footers, and folders from their listing. Other files are loaded."""
    facts, lines = {}, []
    for name, stream in open_splits(source, split, config, streaming=True).items():
        if (counts := stream.plan.counts(Context())) is None:
            table = open_splits(source, name, config)[name]
            stream, counts = table.to_iterable_dataset(), [len(table)]
        first = [_plain(row) for row in stream.decode(False).take(rows)]
        facts[name] = {"rows": int(counts[0]), "features": stream.features.to_dict(), "first_rows": first}
        lines.append(f"{name}: {int(counts[0]):,} rows")
        width = max(map(len, stream.features), default=0)
        lines += [f"  {column:{width}}  {shortened(repr(kind), 90)}" for column, kind in stream.features.items()]
        lines += [
            f"  {number}: " + ", ".join(f"{k}={shortened(repr(v), 60)}" for k, v in row.items())
            for number, row in enumerate(first)
        ]
    return Report({"splits": facts}, lines)


def show(source: str, split: str | None, config: str | None, count: int, output: Path) -> Report:
    from feedline.vision import show as draw

    stream = main_split(open_splits(source, split, config, streaming=True))
    images, labels = columns_of(stream.features, Image)[:1], label_columns(stream.features)[:1]
    if not images:
        raise ValueError(f"There is no column of images. The columns are {list(stream.features)}.")
    chosen = stream.select_columns(images + labels).decode().shuffle(0, buffer_size=count).take(count)
    rows = [row for row in chosen if row[images[0]] is not None]
    if not rows:
        raise ValueError("There are no images to show.")
    sheet = draw([[row[name] for row in rows] for name in images + labels], chosen, limit=count)
    with replacing_file(output) as path:
        sheet.save(path, "PNG")
    return Report({"output": str(output), "images": len(rows)}, [f"Drew {len(rows)} images in {output}."])
