"""From the arguments of `load_dataset` to a reader and the files of each split."""

from __future__ import annotations

import contextlib
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from urllib.parse import quote

from feedline.core.read_ahead import map_ahead
from feedline.datasets._io.cards import Card, files_of
from feedline.datasets._io.media_folders import EXTENSIONS, is_metadata
from feedline.datasets._io.reading import BUILDERS, READERS
from feedline.datasets._io.splits import detect_splits
from feedline.datasets._types import DataFiles
from feedline.datasets.features import Features
from feedline.storage.files import DataFile
from feedline.storage.finding import Finder
from feedline.storage.remote import StorageOptions, Token, is_http, is_url, redact

_BY_EXTENSION = BUILDERS | {
    extension: builder for builder, extensions in EXTENSIONS.items() for extension in extensions
}
_NOT_DATA = {"readme.md", "readme.txt", "license.txt", "config.json", "dataset_info.json", "dataset_infos.json"}
_NOT_OPTIONS = {"config_name", "data_files", "data_dir", "default", "description", "version", "features"}

Files = dict[str, list[DataFile]]


class Located(NamedTuple):
    builder: str
    files: Files
    config_name: str = "default"
    options: Mapping[str, object] = {}  # For the reader, from the README.
    features: Features | None = None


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


def _describing(metadata: Sequence[DataFile], members: Sequence[DataFile]) -> list[DataFile]:
    """The metadata files that lie beside or above any of the members."""
    folders = {os.path.dirname(str(file)) + "/" for file in members} if metadata else set()
    return [file for file in metadata if any(folder.startswith(os.path.dirname(str(file)) + "/") for folder in folders)]


def _detect(files: Sequence[DataFile], builder: str, base: str) -> Files:
    files = list(filter(_is_data, _usable(files, builder)))
    if not files:
        raise FileNotFoundError(f"{base} holds no {builder} files.")
    data = [file for file in files if builder not in EXTENSIONS or not is_metadata(file)]
    names = [str(file).removeprefix(base.rstrip("/") + "/") for file in data]
    found = detect_splits(names)
    if builder in EXTENSIONS and sum(map(len, found.values())) < len(data):
        # A photo or a class may be called "test tube". Only folders that include one for training make splits.
        found = detect_splits([os.path.join(os.path.dirname(name), "_") for name in names])
        found = found if "train" in found and len(found) > 1 else {"train": list(range(len(data)))}
    splits = {split: [data[n] for n in numbers] for split, numbers in found.items()}
    metadata = list(filter(is_metadata, files)) if builder in EXTENSIONS else []
    for members in splits.values():
        members += _describing(metadata, members)
    return splits


def _listed(data_files: DataFiles, finder: Finder, folder: str) -> Files:
    by_split = data_files if isinstance(data_files, Mapping) else {"train": data_files}
    splits = {}
    for split, given in by_split.items():
        listed = [os.fsdecode(each) for each in ([given] if isinstance(given, str | os.PathLike) else given)]
        patterns = [
            pattern if is_url(pattern) else os.path.join(folder, os.path.expanduser(pattern)) for pattern in listed
        ]
        found = map_ahead(finder.find, patterns, 16) if all(map(is_http, patterns)) else map(finder.find, patterns)
        splits[str(split)] = [file for files in found for file in files]
        if not splits[str(split)]:
            raise FileNotFoundError(f"data_files names no file for the split {split!r}.")
    return splits


def _base(path: str, revision: str | None) -> str:
    """The folder or URL that `path` stands for."""
    on_hub = (
        not os.path.exists(path)
        and re.fullmatch(r"\w[\w.-]*/[\w.-]+", path)
        and not os.path.isdir(os.path.dirname(path))
    )
    if on_hub:
        return f"hf://datasets/{path}" + (f"@{quote(revision, safe='')}" if revision else "")
    if revision is not None:
        raise ValueError(f"revision= is for a dataset on the Hub, and {redact(path)} is not one.")
    if not is_url(path) and not os.path.exists(path):
        formats = [*READERS, *EXTENSIONS]
        raise FileNotFoundError(
            f"{path!r} is neither a file, a folder, an owner/name on the Hub, nor one of {formats}."
        )
    return path if is_url(path) else os.path.abspath(path)


def _is_one_file(base: str, path: str) -> bool:
    return DataFile(redact(path)).extension in _BY_EXTENSION if is_url(path) else os.path.isfile(base)


def _from_card(files: Files) -> Files:
    """A card's patterns are loose, and may take in the card itself."""
    builder = _guess_builder([file for members in files.values() for file in members], "The configuration")
    return {split: list(filter(_is_data, _usable(members, builder))) or members for split, members in files.items()}


def locate(
    path: str,
    name: str | None,
    data_dir: str | os.PathLike[str] | None = None,
    data_files: DataFiles | None = None,
    revision: str | None = None,
    token: Token = None,
    options: StorageOptions | None = None,
) -> Located:
    builder = path if path in READERS or path in EXTENSIONS else None
    base, card = _base(os.curdir if builder else path, revision), Card({}, "")
    if builder is None and not base.lower().endswith(".zip") and _is_one_file(base, path):
        base, data_files = "", base
    finder = Finder(base, options, token)
    if builder is None and base and not is_http(base) and not base.lower().endswith(".zip"):
        if is_url(base):
            finder.find("")  # If the place itself is missing, this says so.
        with contextlib.suppress(FileNotFoundError):
            card = Card.parse(finder.find("README.md")[0].read().decode(errors="replace"))
    chosen = data_files is not None or data_dir is not None
    config_name, config = ("default", {}) if chosen and name is None else card.config(name, redact(path))
    folder = os.fspath(data_dir or config.get("data_dir") or "")
    settings = {key: value for key, value in config.items() if key not in _NOT_OPTIONS}
    features = None if chosen else card.features(config_name)
    if data_files is not None:
        splits = _listed(data_files, finder, folder)
    elif (listed := files_of(config)) is not None:
        splits = _from_card(_listed(listed, finder, folder))
    else:
        files = finder.find(folder or (base if is_http(base) else ""))
        top = folder if is_url(folder) else os.path.join(re.sub(r"@[^/]*", "", base) if is_url(base) else base, folder)
        top = redact(top.rpartition("::")[2]) if is_url(top) else os.path.abspath(os.path.expanduser(top))
        builder = builder or _guess_builder(files, top)
        return Located(builder, _detect(files, builder, top), config_name, settings, features)
    builder = builder or _guess_builder([file for files in splits.values() for file in files], redact(path))
    # A file that is named is read whatever it is called, but an archive may also hold notes and the like.
    splits = {
        s: [f for f in files if f.member is None or _usable([f], builder)] or files for s, files in splits.items()
    }
    return Located(builder, splits, config_name, settings, features)
