"""`load_dataset` and `load_from_disk`."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from feedline.datasets import disk
from feedline.datasets.columns import cast_table
from feedline.datasets.combining import concatenate_datasets
from feedline.datasets.dataset import Dataset
from feedline.datasets.dataset_dict import DatasetDict
from feedline.datasets.features import Features
from feedline.datasets.info import DatasetInfo
from feedline.datasets.media_folders import EXTENSIONS, MediaFolder, is_metadata
from feedline.datasets.reading import BUILDERS, READERS, read_files
from feedline.datasets.selection import rows_of
from feedline.datasets.splits import detect_splits, parse_request
from feedline.storage.files import DataFile, find_files

_BY_EXTENSION = BUILDERS | {
    extension: builder for builder, extensions in EXTENSIONS.items() for extension in extensions
}
_NOT_DATA = {"readme.md", "readme.txt", "license.txt", "config.json", "dataset_info.json", "dataset_infos.json"}
_MODES = {None: True, "reuse_dataset_if_exists": True, "reuse_cache_if_exists": False, "force_redownload": False}

Files = dict[str, list[DataFile]]


def _usable(files: Sequence[DataFile], builder: str) -> list[DataFile]:
    return [f for f in files if _BY_EXTENSION.get(f.extension) == builder or (builder in EXTENSIONS and is_metadata(f))]


def _is_data(file: DataFile) -> bool:
    return os.path.basename(str(file)).lower() not in _NOT_DATA


def _guess_builder(files: Sequence[DataFile], where: str) -> str:
    counts = Counter(_BY_EXTENSION.get(file.extension) for file in files if _is_data(file) and not is_metadata(file))
    found = max(
        (builder for builder in (*READERS, *EXTENSIONS) if counts[builder]), key=counts.__getitem__, default=None
    )
    if found is None:
        names = [os.path.basename(str(file)) for file in files[:10]]
        raise FileNotFoundError(
            f"{where} holds no data file of a kind that we read, only {names}. Scripts are never run."
        )
    return found


def _detect(files: Sequence[DataFile], builder: str, base: str) -> Files:
    files = list(filter(_is_data, _usable(files, builder)))
    if not files:
        raise FileNotFoundError(f"{base} holds no {builder} files.")
    data = [file for file in files if builder not in EXTENSIONS or not is_metadata(file)]
    names = [os.path.relpath(str(file), base) for file in data]
    found = detect_splits(names)
    if builder in EXTENSIONS and sum(map(len, found.values())) < len(data):
        # A photo or a class may be called "test tube". Only folders that include one for training make splits.
        found = detect_splits([os.path.join(os.path.dirname(name), "_") for name in names])
        found = found if "train" in found and len(found) > 1 else {"train": list(range(len(data)))}
    splits = {split: [data[n] for n in numbers] for split, numbers in found.items()}
    for members in splits.values() if builder in EXTENSIONS else ():
        folders = {os.path.dirname(str(file)) + "/" for file in members}
        members += [
            f
            for f in files
            if is_metadata(f) and any(folder.startswith(os.path.dirname(str(f)) + "/") for folder in folders)
        ]
    return splits


def _listed(data_files: Any, base: str) -> Files:
    by_split = data_files if isinstance(data_files, Mapping) else {"train": data_files}
    patterns = {
        str(split): [given] if isinstance(given, str | os.PathLike) else given for split, given in by_split.items()
    }
    return {
        split: [file for pattern in listed for file in find_files(pattern, base)] for split, listed in patterns.items()
    }


def resolve(path: str, data_dir: str | None, data_files: Any) -> tuple[str, Files]:
    """The builder, and each split's files."""
    builder = path if path in READERS or path in EXTENSIONS else None
    if builder is None and not os.path.exists(path):
        raise FileNotFoundError(
            f"{path!r} is neither a file, a folder, nor one of the formats {[*READERS, *EXTENSIONS]}."
        )
    if builder is None and os.path.isfile(path) and not path.lower().endswith(".zip"):
        path, data_files = "", os.path.abspath(path)
    base = os.path.abspath(os.path.expanduser(os.path.join("" if builder else path, data_dir or "")))
    if data_files is None:
        files = find_files(base)
        builder = builder or _guess_builder(files, base)
        return builder, _detect(files, builder, base)
    splits = _listed(data_files, base)
    if empty := [split for split, files in splits.items() if not files]:
        raise FileNotFoundError(f"data_files names no file for the split {empty[0]!r}.")
    builder = builder or _guess_builder([file for files in splits.values() for file in files], base)
    # A file that is named is read whatever it is called, but an archive may also hold notes and the like.
    return builder, {
        s: [f for f in files if f.member is None or _usable([f], builder)] or files for s, files in splits.items()
    }


def load_dataset(
    path: str | os.PathLike[str],
    name: str | None = None,
    data_dir: str | None = None,
    data_files: Any = None,
    split: str | Sequence[str] | None = None,
    cache_dir: str | None = None,
    features: Features | None = None,
    *,
    download_mode: str | None = None,
    keep_in_memory: bool | None = None,
    num_proc: int | None = None,
    **options: Any,
) -> Any:
    """Load local files. Returns a `DatasetDict`, or a `Dataset` if `split` names one.

    `path` is a folder, a file, or one of parquet, arrow, csv, json, text, imagefolder and audiofolder, to go with
    `data_files` or `data_dir`. `options` are the reader's, such as `sep` or `columns`. Reading uses threads, whatever
    `num_proc` says.

    >>> load_dataset("csv", data_files={"train": "train-*.csv"}, split="train[:10%]")
    """
    path, features = os.path.expanduser(path), None if features is None else Features(features)
    if name not in (None, "default"):
        raise ValueError(f"Local files have no configuration {name!r}. Choose them with data_dir= or data_files=.")
    if getattr(download_mode, "value", download_mode) not in _MODES:
        raise ValueError(f"download_mode must be one of {list(_MODES)}, not {download_mode!r}.")
    if disk.is_saved(path) and data_files is None and data_dir is None:
        raise ValueError(f"{path} was written by save_to_disk. Open it with load_from_disk.")
    builder, files = resolve(path, data_dir, data_files)
    caching = {
        "cache_dir": cache_dir,
        "in_memory": keep_in_memory,
        "reuse": _MODES[getattr(download_mode, "value", download_mode)],
    }
    folder = MediaFolder(builder, **options) if builder in EXTENSIONS else None
    classes = None if folder is None else folder.classes(files)

    def read(name: str) -> Dataset:
        if folder is None:
            table = read_files(builder, files[name], options, features, **caching)
        else:
            table = folder.read(files[name], classes, **caching)
            table = table if features is None else cast_table(table, features)
        return Dataset(
            table, DatasetInfo(builder_name=builder, dataset_name=os.path.basename(path), config_name="default"), name
        )

    def requested(request: str) -> Dataset:
        parts = []
        for name, cut in parse_request(str(request), list(files)):
            whole = read(name)
            parts.append(whole if cut is None else whole.select(rows_of(cut(len(whole)), len(whole))))
        return parts[0] if len(parts) == 1 else concatenate_datasets(parts, split=request)

    if split is None:
        return DatasetDict({name: read(name) for name in files})
    if isinstance(split, Mapping):
        return DatasetDict({name: requested(request) for name, request in split.items()})
    return list(map(requested, split)) if isinstance(split, list | tuple) else requested(str(split))


def load_from_disk(dataset_path: str | os.PathLike[str], keep_in_memory: bool | None = None) -> Any:
    """Open what `save_to_disk` has written, ours or that of `datasets`. The files are mapped, not read."""
    saved = disk.load(dataset_path, bool(keep_in_memory))
    if isinstance(saved, disk.Saved):
        return Dataset.from_saved(saved)
    return DatasetDict({name: Dataset.from_saved(split) for name, split in saved.items()})
