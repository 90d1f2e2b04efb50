"""From paths, patterns and URLs to data files. A zip archive stands for its members."""

from __future__ import annotations

import glob
import os
import re
import zipfile
from collections.abc import Iterable
from typing import Any

from feedline.storage import hub
from feedline.storage.files import DataFile
from feedline.storage.folders import files_under, is_litter
from feedline.storage.remote import (
    Remote,
    StorageOptions,
    Token,
    file_system,
    is_http,
    is_url,
    redact,
    retrying,
    tag_of,
)


def _expand(file: DataFile) -> list[DataFile]:
    if not file.path.lower().endswith(".zip"):
        return [file]
    with file.open() as stream:
        archive = zipfile.ZipFile(stream)
    names = sorted(info.filename for info in archive.infolist() if not info.is_dir())
    return [DataFile(file.path, name, file.remote) for name in names if not any(map(is_litter, name.split("/")))]


def _wanted(name: str, pattern: str) -> bool:
    return not any(is_litter(part) and part not in pattern for part in name.split("/"))


def _matching(names: Iterable[str], pattern: str) -> list[str]:
    from fsspec.utils import glob_translate

    pattern = os.path.normpath(pattern or ".")
    regex = re.compile(glob_translate(re.sub(r"\*\*(?=[^/])", "**/*", pattern)))
    folder = "" if pattern == "." else f"{pattern}/"
    return [
        name
        for name in names
        if (name == pattern or name.startswith(folder) or regex.match(name)) and _wanted(name, pattern)
    ]


class Finder:
    """Looks below `base`, which is a folder or a URL."""

    def __init__(self, base: str = "", options: StorageOptions | None = None, token: Token = None) -> None:
        self.base, self._options, self._token = base, options or {}, token
        self._repositories: dict[tuple[str, str | None], dict[str, DataFile]] = {}

    def find(self, pattern: str | os.PathLike[str]) -> list[DataFile]:
        """The files, in order. Raises FileNotFoundError, which says what there is instead."""
        pattern = os.path.expanduser(pattern)
        if is_url(pattern) or (is_url(self.base) and not os.path.isabs(pattern)):
            url = pattern if is_url(pattern) else f"{self.base.rstrip('/')}/{pattern}"
            files = self._on_hub(url) if url.startswith("hf://") else self._at(url)
        else:
            files = self._local(pattern)
        return [member for file in files for member in _expand(file)]

    def _local(self, pattern: str) -> list[DataFile]:
        base = "" if is_url(self.base) else self.base
        path = os.path.abspath(os.path.join(base, pattern))
        if os.path.exists(path):
            paths = list(files_under(path)) if os.path.isdir(path) else [path]
        else:
            matches = [
                name
                for name in sorted(glob.glob(pattern, root_dir=base or None, recursive=True))
                if _wanted(name, pattern)
            ]
            paths = [full for name in matches if os.path.isfile(full := os.path.abspath(os.path.join(base, name)))]
        if not paths:
            folder = os.path.dirname(path)
            there = f" {folder} holds {sorted(os.listdir(folder))[:20]}." if os.path.isdir(folder) else ""
            raise FileNotFoundError(f"No file matches {path}.{there}")
        return list(map(DataFile, paths))

    def _on_hub(self, url: str) -> list[DataFile]:
        repo_id, revision, pattern = hub.parse_url(url)
        if (repo_id, revision) not in self._repositories:
            token = self._options.get("token") if self._token is None else self._token
            self._repositories[repo_id, revision] = hub.list_repository(repo_id, revision, token)
        files = self._repositories[repo_id, revision]
        if not (names := _matching(files, pattern)):
            raise FileNotFoundError(f"No file of {repo_id} matches {pattern!r}. It has {list(files)[:20]}.")
        return [files[name] for name in names]

    def _at(self, url: str) -> list[DataFile]:
        if is_http(url):
            return [DataFile(redact(url), remote=Remote.ask(url, self._options))]
        system, path = file_system(url, self._options)
        # In a chain, caches stand before the link that names the files, and the archive that holds them after it.
        caches, inner, archive = re.fullmatch(r"((?:\w+::)*)(.*?)(::[\w/.].*)?", url).groups("")  # type: ignore[union-attr]
        single = is_http(inner) or not glob.has_magic(path)

        def listing() -> dict[str, dict[str, Any]]:
            system.invalidate_cache()  # Or files that were written since an earlier load would be missed.
            if single and system.exists(path) and (is_http(inner) or not system.isdir(path)):
                return {path: system.info(path)}
            return system.find(path, detail=True) if single else system.glob(path, detail=True)

        found = {
            name: info
            for name, info in sorted(retrying(listing, url).items())
            if info["type"] == "file" and _wanted(name, path)
        }
        if not found:
            parent = re.split(r"[*?\[]", path)[0].rpartition("/")[0]
            there = (
                f" {parent} holds {system.ls(parent, detail=False)[:20]}."
                if not is_http(inner) and system.exists(parent)
                else ""
            )
            raise FileNotFoundError(redact(f"No file matches {url} .{there}").replace(" .", ".", 1))
        files = []
        for name, info in found.items():
            own = inner if name == path else f"{inner.partition('://')[0]}://{name}"
            remote = Remote(caches + own + archive, info["size"], tag_of(info), self._options)
            files.append(DataFile(f"{redact(archive[2:])}/{name}" if archive else redact(own), remote=remote))
        return files
