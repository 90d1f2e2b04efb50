"""`save_to_disk` and `load_from_disk`, in the layout of Hugging Face `datasets`."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from feedline.core.read_ahead import read_ahead
from feedline.datasets._build.columns import rewrite
from feedline.datasets._formats.formatting import Format
from feedline.datasets._formats.media import embed, linked_files
from feedline.datasets._progress import progress_bar
from feedline.datasets._table.selection import shard
from feedline.datasets._table.table import BLOCK_BYTES, OnDisk, Table, Temporary
from feedline.datasets.features import Features, is_media
from feedline.datasets.info import DatasetInfo
from feedline.storage.atomic import Committed, P, replacing
from feedline.storage.cache import cache_folder
from feedline.storage.remote import StorageOptions
from feedline.storage.scratch import Scratch
from feedline.storage.urls import Place, place, writable_place

_UNITS = {unit: 1000**power for power, unit in enumerate(["B", "KB", "MB", "GB", "TB"])}
_UNITS |= {unit: 1024**power for power, unit in enumerate(["KIB", "MIB", "GIB", "TIB"], 1)}
_SHARED_OPTIONS = ("device",)  # Format options that `datasets` understands as text.


class Saved(NamedTuple):
    """The four parts of a dataset, which are all that is needed to make it again."""

    table: Table
    format: Format
    info: DatasetInfo
    split: str | None


def stored_bytes(table: Table) -> int:
    """About how large the table is when saved, which includes the files that its cells point to."""
    media = [(view, table.features[name]) for name, view in table.views.items() if is_media(table.features[name])]
    sample = range(min(len(table), 1000))
    paths = (path for view, feature in media for chunk in view.take(sample) for path in linked_files(chunk, feature))
    linked = sum(os.path.getsize(path) for path in paths if "://" not in path)
    return (table.row_bytes + linked // max(len(sample), 1)) * len(table)


def count_shards(table: Table, max_shard_size: str | int | None, num_shards: int | None) -> int:
    if num_shards is not None:
        if max_shard_size is not None or num_shards < 1:
            raise ValueError("Pass either max_shard_size or a positive num_shards.")
        return num_shards
    match = re.fullmatch(r"([\d.]+)\s*([a-zA-Z]*)", str(max_shard_size or "500MB"))
    if match is None or (match[2].upper() or "B") not in _UNITS:
        raise ValueError(f'max_shard_size must be a number of bytes or a size such as "500MB", not {max_shard_size!r}.')
    return max(min(math.ceil(stored_bytes(table) / (float(match[1]) * _UNITS[match[2].upper() or "B"])), len(table)), 1)


def portable_blocks(table: Table, block_bytes: int = BLOCK_BYTES) -> Iterator[pa.Table]:
    """The rows in order, with their files inside, under the schema that `datasets` reads."""
    schema = table.features.arrow_schema
    for rows in table.spans(max(block_bytes * len(table) // max(stored_bytes(table), 1), 1)):
        columns = [
            pa.chunked_array([embed(part, table.features[name]) for part in view.take(rows)])
            for name, view in table.views.items()
        ]
        yield pa.Table.from_arrays(columns, schema=schema)


def _write(saved: Saved, folder: Place, shards: int, threads: int) -> None:
    table, format = saved.table, Format() if saved.format.type == "custom" else saved.format
    names = [f"data-{number:05}-of-{shards:05}.arrow" for number in range(shards)]
    folder.mkdir(exist_ok=True)

    def write_shard(number: int) -> None:
        path = folder / names[number]
        with (
            pa.OSFile(str(path), "wb") if isinstance(path, Path) else path.open("wb") as file,
            pa.ipc.new_stream(file, table.features.arrow_schema) as writer,
        ):
            for block in read_ahead(portable_blocks(table.select(shard(len(table), shards, number, True)))):
                writer.write_table(block)
                bar.update(len(block))

    with progress_bar("Saving", len(table)) as bar, ThreadPoolExecutor(threads) as pool:
        list(pool.map(write_shard, range(shards)))
    options = {
        name: value if isinstance(value, bool) else str(value)
        for name, value in format.options.items()
        if name != "dtype"
    }
    state = {
        "_data_files": [{"filename": name} for name in names],
        "_fingerprint": os.urandom(8).hex(),
        "_format_columns": format.columns,
        "_format_kwargs": {name: options.pop(name) for name in _SHARED_OPTIONS if name in options},
        "_format_type": format.type,
        "_output_all_columns": format.output_all_columns,
        "_split": saved.split,
        "_feedline_format_kwargs": options,
    }
    info = {name: value for name, value in vars(saved.info).items() if value is not None} | {
        "features": table.features.to_dict()
    }
    (folder / "dataset_info.json").write_text(json.dumps(info, indent=2))
    (folder / "state.json").write_text(json.dumps(state, indent=2))


def _files(folder: Committed[P], prefix: str = "") -> Iterator[str]:
    """The files of a dataset that is saved in the folder. The ones that declare it come first."""
    for marker, key in (("dataset_dict.json", "splits"), ("state.json", "_data_files")):
        if folder.exists(prefix + marker):
            yield prefix + marker
            entries: list[Any] = json.loads(folder.locate(prefix + marker).read_text()).get(key, ())
            if key == "splits":
                yield from (file for split in entries for file in _files(folder, f"{prefix}{split}/"))
            else:
                yield from (prefix + name for name in ("dataset_info.json", *(entry["filename"] for entry in entries)))


def save(
    content: Saved | Mapping[str, Saved],
    path: str | os.PathLike[str],
    max_shard_size: str | int | None,
    num_shards: int | Mapping[str, int] | None,
    num_proc: int | None,
    storage_options: StorageOptions | None = None,
) -> None:
    """Save a dataset or its splits. Any other files in the folder are left alone."""
    splits = {"": content} if isinstance(content, Saved) else content
    if bad := [name for name in splits if content is splits and not re.fullmatch(r"\w[\w.-]*", name)]:
        raise ValueError(f"{bad[0]!r} cannot name a split's folder. Use letters, digits, `_`, `.` and `-`.")
    folder: Any = writable_place(path, storage_options)
    with replacing(folder, _files, last=("state.json", "dataset_dict.json")) as staging:
        for name, saved in splits.items():
            shards = count_shards(
                saved.table, max_shard_size, num_shards.get(name) if isinstance(num_shards, Mapping) else num_shards
            )
            _write(saved, staging / name, shards, num_proc or 1)
        if content is splits:
            (staging / "dataset_dict.json").write_text(json.dumps({"splits": list(splits)}))


def _mapped(file: Place) -> OnDisk:
    """A file at a URL is downloaded first, and kept for as long as the dataset is."""
    if isinstance(file, Path):
        return OnDisk(file)
    scratch = Scratch(cache_folder())
    file.system.get_file(file.path, str(scratch.path / file.name))
    return Temporary(scratch.path / file.name, scratch)


def _read(folder: Committed[P], prefix: str, in_memory: bool) -> Saved:
    state, info = (json.loads(folder.locate(prefix + name).read_text()) for name in ("state.json", "dataset_info.json"))
    holders = [_mapped(folder.locate(prefix + entry["filename"])) for entry in state["_data_files"]]
    known = Features.from_dict(info["features"]) if info.get("features") else None
    if not holders:
        table = Table.in_memory(pa.schema((known or Features()).type).empty_table(), known or Features())
    elif odd := [holder.path for holder in holders if holder.table.schema != holders[0].table.schema]:
        raise ValueError(f"{odd[0]} has other columns or types than {holders[0].path}.")
    else:
        table = Table.held_by(holders, Features.from_arrow_schema(holders[0].table.schema, known))
    if in_memory:
        table = rewrite(table, table.features, "Loading", in_memory=True)
    options = {**state["_format_kwargs"], **state.get("_feedline_format_kwargs", {})}
    format = Format.checked(state["_format_type"], state["_format_columns"], state["_output_all_columns"], options)
    fields = {field.name for field in dataclasses.fields(DatasetInfo)} - {"features"}
    return Saved(table, format, DatasetInfo(**{name: info[name] for name in fields & info.keys()}), state["_split"])


def _holds_a_save(folder: Committed[P]) -> bool:
    return folder.exists("dataset_dict.json") or (folder.exists("state.json") and folder.exists("dataset_info.json"))


def is_saved(path: str | os.PathLike[str]) -> bool:
    """Whether this is a local folder that `save_to_disk` has written."""
    return _holds_a_save(Committed(Path(path).expanduser()))


def load(
    path: str | os.PathLike[str], in_memory: bool, storage_options: StorageOptions | None = None
) -> Saved | dict[str, Saved]:
    found: Any = place(path, storage_options)
    if not _holds_a_save(folder := Committed(found)):
        raise FileNotFoundError(
            f"{found} is not a folder that save_to_disk has written. For data files, use load_dataset."
        )
    if not folder.exists("dataset_dict.json"):
        return _read(folder, "", in_memory)
    splits = json.loads(folder.locate("dataset_dict.json").read_text())["splits"]
    return {name: _read(folder, f"{name}/", in_memory) for name in splits}
