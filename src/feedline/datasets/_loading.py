"""`load_dataset` and `load_from_disk`."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Unpack, overload

from feedline import datasets
from feedline.datasets._build.columns import cast_table
from feedline.datasets._build.writer import Caching
from feedline.datasets._combining import concatenate_datasets
from feedline.datasets._io import disk
from feedline.datasets._io.locating import Files, Located, locate
from feedline.datasets._io.media_folders import EXTENSIONS, MediaFolder
from feedline.datasets._io.reading import read_files
from feedline.datasets._io.splits import parse_request
from feedline.datasets._stream.file_shards import file_shards
from feedline.datasets._stream.table_shards import TableShards
from feedline.datasets._table.selection import rows_of
from feedline.datasets._table.table import Table
from feedline.datasets._types import DataFiles, Path
from feedline.datasets.dataset import Dataset, DatasetDict
from feedline.datasets.features import ClassLabel, Features
from feedline.datasets.info import DatasetInfo
from feedline.storage.remote import StorageOptions, Token, redact
from feedline.streams.shards import Shards
from feedline.streams.source import Source

_MODES = {None: True, "reuse_dataset_if_exists": True, "reuse_cache_if_exists": False, "force_redownload": False}
_MOST_SHARDS = 1024  # Of a folder of images or sounds.


@dataclass
class Found:
    """The files of each split, and how to read them. `caching` is as for `materialise`."""

    builder: str
    files: Files
    options: dict[str, Any]
    features: Features | None
    caching: Caching

    @classmethod
    def of(
        cls, located: Located, options: dict[str, object], features: Features | None, **caching: Unpack[Caching]
    ) -> Found:
        if features is None and not options and located.builder not in EXTENSIONS:  # Options may change the columns.
            features = located.features
        return cls(located.builder, located.files, {**located.options, **options}, features, caching)

    @functools.cached_property
    def _folder(self) -> tuple[MediaFolder, ClassLabel | None]:
        folder = MediaFolder(self.builder, **self.options)
        return folder, folder.classes(self.files)

    def table(self, split: str, linked: bool = False) -> Table:
        if self.builder not in EXTENSIONS:
            return read_files(self.builder, self.files[split], self.options, self.features, **self.caching)
        folder, classes = self._folder
        table = folder.read(self.files[split], classes, linked, **self.caching)
        return table if self.features is None else cast_table(table, self.features)

    def shards(self, split: str) -> Shards:
        if self.builder not in EXTENSIONS:
            return file_shards(self.builder, self.files[split], self.options, self.features)
        table = self.table(split, linked=True)
        distant = {str(file): file for file in self.files[split] if not file.is_plain}
        return TableShards(table, max(min(len(table), _MOST_SHARDS), 1), distant)


@overload
def load_dataset(
    path: Path, name: str | None = ..., *, split: None = ..., streaming: Literal[False] = ..., **options: Any
) -> DatasetDict: ...
@overload
def load_dataset(
    path: Path, name: str | None = ..., *, split: str, streaming: Literal[False] = ..., **options: Any
) -> Dataset: ...
@overload
def load_dataset(
    path: Path, name: str | None = ..., *, split: None = ..., streaming: Literal[True], **options: Any
) -> datasets.IterableDatasetDict: ...
@overload
def load_dataset(
    path: Path, name: str | None = ..., *, split: str, streaming: Literal[True], **options: Any
) -> datasets.IterableDataset: ...
@overload
def load_dataset(path: Path, *args: Any, **options: Any) -> Any: ...
def load_dataset(
    path: Path,
    name: str | None = None,
    data_dir: str | None = None,
    data_files: DataFiles | None = None,
    split: str | Sequence[str] | None = None,
    cache_dir: str | None = None,
    features: Features | None = None,
    *,
    download_mode: str | None = None,
    keep_in_memory: bool | None = None,
    revision: str | None = None,
    token: Token = None,
    streaming: bool = False,
    num_proc: int | None = None,
    storage_options: StorageOptions | None = None,
    trust_remote_code: bool | None = None,
    **options: object,
) -> Any:
    """Load data files. Returns a dict of splits, or one dataset if `split` names one.

    `path` is a folder, a file, a URL, or `owner/name` on the Hub. Or it is one of parquet, arrow, csv, json, text,
    webdataset, imagefolder and audiofolder, to go with `data_files` or `data_dir`. `options` are the reader's, such as
    `sep` or `columns`. Reading uses threads, whatever `num_proc` says. Scripts are never run, whatever
    `trust_remote_code` says.

    With `streaming=True`, rows are read as they are used, and nothing is written to disk.

    >>> load_dataset("csv", data_files={"train": "train-*.csv"}, split="train[:10%]")
    """
    path, features = os.path.expanduser(path), None if features is None else Features(features)
    mode = getattr(download_mode, "value", download_mode)
    if mode not in _MODES:
        raise ValueError(f"download_mode must be one of {list(_MODES)}, not {download_mode!r}.")
    if disk.is_saved(path) and data_files is None and data_dir is None:
        raise ValueError(f"{path} was written by save_to_disk. Open it with load_from_disk.")
    located = locate(path, name, data_dir, data_files, revision, token, storage_options)
    found = Found.of(located, options, features, cache_dir=cache_dir, in_memory=keep_in_memory, reuse=_MODES[mode])
    info = DatasetInfo(
        builder_name=found.builder, dataset_name=os.path.basename(redact(path)), config_name=located.config_name
    )

    def read(name: str) -> Any:
        if streaming:
            return datasets.IterableDataset(Source.of(found.shards(name)), info, name)
        return Dataset(found.table(name), info, name)

    def requested(request: str) -> Any:
        parts = []
        for name, cut in parse_request(str(request), list(found.files)):
            if streaming and cut is not None:
                raise ValueError(f"A stream cannot be sliced as in {request!r}. Use take and skip.")
            whole = read(name)
            parts.append(whole if cut is None else whole.select(rows_of(cut(len(whole)), len(whole))))
        return parts[0] if len(parts) == 1 else concatenate_datasets(parts, split=request)

    by_split = datasets.IterableDatasetDict if streaming else DatasetDict
    if split is None:
        return by_split({name: read(name) for name in found.files})
    if isinstance(split, Mapping):
        return by_split({name: requested(request) for name, request in split.items()})
    return list(map(requested, split)) if isinstance(split, list | tuple) else requested(str(split))


def load_from_disk(
    dataset_path: Path,
    keep_in_memory: bool | None = None,
    storage_options: StorageOptions | None = None,
) -> Dataset | DatasetDict:
    """Open what `save_to_disk` has written, ours or that of `datasets`. Local files are mapped, not read.

    >>> load_from_disk("folder")  # doctest: +SKIP
    """
    saved = disk.load(dataset_path, bool(keep_in_memory), storage_options)
    if isinstance(saved, disk.Saved):
        return Dataset.from_saved(saved)
    return DatasetDict({name: Dataset.from_saved(split) for name, split in saved.items()})
