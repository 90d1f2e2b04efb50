"""`check`: rows that cannot be decoded, copies across splits, and the balance of the classes."""

from __future__ import annotations

import functools
import hashlib
from collections import Counter
from collections.abc import Iterator

import numpy as np
from pyarrow import compute as pc

from feedline.cli.report import Report
from feedline.cli.sources import label_columns, open_splits
from feedline.core.errors import describe
from feedline.core.host import cores_here
from feedline.core.read_ahead import map_ahead
from feedline.datasets import Dataset
from feedline.datasets._progress import progress_bar
from feedline.datasets.features import is_media

Place = dict[str, str | int | None]
_ROWS = 32  # For one job of decoding.
_SHOWN = 20  # The most that a list for people has.


def _feed(state: hashlib.blake2b, value: object) -> None:
    """Decoded values count, so a copy with other metadata is still a copy."""
    if isinstance(value, list | dict):
        for inner in value if isinstance(value, list) else [v for key, v in value.items() if key != "path"]:
            _feed(state, inner)
    elif value is not None:
        state.update(repr(getattr(value, "size", "")).encode())
        state.update(value.tobytes() if hasattr(value, "tobytes") else repr(value).encode())
        if hasattr(value, "getpalette"):  # Its bytes may be only places in that.
            state.update(bytes(value.getpalette() or ()))


def _decode(media: Dataset, rows: range) -> list[bytes | Exception | None]:
    results: list[bytes | Exception | None] = []
    for index in rows:
        try:
            row, state = media[index], hashlib.blake2b(digest_size=16)
            _feed(state, row)
            results.append(state.digest() if any(cell is not None for cell in row.values()) else None)
        except Exception as error:
            results.append(error)
    return results


def _digests(dataset: Dataset) -> Iterator[bytes | Exception | None]:
    """Of each row's images and sounds if it has such, and else of the whole row."""
    media = [name for name, feature in dataset.features.items() if is_media(feature)]
    if not media:
        return (hashlib.blake2b(repr(row).encode(), digest_size=16).digest() for row in dataset)
    spans = (range(start, min(start + _ROWS, len(dataset))) for start in range(0, len(dataset), _ROWS))
    decoded = map_ahead(functools.partial(_decode, dataset.select_columns(media)), spans, cores_here())
    return (result for results in decoded for result in results)


def _place(splits: dict[str, Dataset], split: str, row: int) -> Place:
    cells = splits[split].select([row]).to_list()[0].values()
    paths = [cell["path"] for cell in cells if isinstance(cell, dict) and cell.get("path")]
    return {"split": split, "row": row, "path": paths[0] if paths else None}


def _named(place: Place) -> str:
    return str(place["path"] or f"{place['split']} row {place['row']}")


def _balance(dataset: Dataset, column: str) -> dict[str, int]:
    names = getattr(dataset.features[column], "names", [])
    counts = Counter(dict.fromkeys(names, 0))
    for entry in pc.value_counts(dataset.select_columns(column).data[0]).to_pylist():
        value = entry["values"]
        counts[names[value] if value in range(len(names)) else str(value)] = entry["counts"]
    return dict(counts.most_common())


def _some(title: str, lines: list[str]) -> list[str]:
    more = [f"  and {len(lines) - _SHOWN:,} more, which --json lists"] * (len(lines) > _SHOWN)
    return [f"{title}: {len(lines):,}", *(f"  {line}" for line in lines[:_SHOWN]), *more]


def _spread(counts: dict[str, int]) -> str:
    shown = [f"{name} {count:,}" for name, count in counts.items()]
    if len(shown) <= _SHOWN:
        return ", ".join(shown)
    ends = ", ".join([*shown[:3], "…", *shown[-3:]])
    return f"{len(shown):,} classes, median {np.median(list(counts.values())):,.0f}: {ends}"


def _faults(splits: dict[str, Dataset]) -> tuple[list[Place], list[list[Place]]]:
    """The rows that raise, and the pairs of equal rows in different splits."""
    bad, duplicates = [], []
    seen: dict[bytes, tuple[str, int]] = {}
    for name, dataset in splits.items():
        with progress_bar(f"Checking {name}", len(dataset)) as bar:
            for row, result in enumerate(_digests(dataset)):
                if isinstance(result, Exception):
                    bad.append(_place(splits, name, row) | {"error": describe(result)})
                elif result is not None:
                    first_split, first_row = seen.setdefault(result, (name, row))
                    if first_split != name:
                        duplicates.append([_place(splits, first_split, first_row), _place(splits, name, row)])
                bar.update()
    return bad, duplicates


def check(source: str, split: str | None, config: str | None) -> Report:
    splits = open_splits(source, split, config)
    rows = {name: len(dataset) for name, dataset in splits.items()}
    bad, duplicates = _faults(splits)
    lines = [f"{name}: {count:,} rows" for name, count in rows.items()]
    lines += _some("Bad rows", [f"{_named(entry)}: {entry['error']}" for entry in bad])
    lines += _some("Duplicates across splits", [" = ".join(map(_named, pair)) for pair in duplicates])
    classes = {}
    for name, dataset in splits.items():
        classes[name] = {column: _balance(dataset, column) for column in label_columns(dataset.features)}
        lines += [f"{column} in {name}: {_spread(counts)}" for column, counts in classes[name].items()]
    return Report({"rows": rows, "bad": bad, "duplicates": duplicates, "classes": classes}, lines)
