"""Places to write to: a local path, or one at a URL that answers to the same few methods."""

from __future__ import annotations

import contextlib
import os
import posixpath
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING

from feedline.storage.remote import StorageOptions, file_system, is_http, is_url, redact

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem


@dataclass(frozen=True)
class UrlPath:
    """A path in one of fsspec's file systems."""

    system: AbstractFileSystem
    path: str

    def __str__(self) -> str:
        return redact(self.system.unstrip_protocol(self.path))

    def __truediv__(self, name: str | os.PathLike[str]) -> UrlPath:
        return UrlPath(self.system, posixpath.join(self.path, name).rstrip("/"))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> UrlPath:
        return UrlPath(self.system, posixpath.dirname(self.path))

    def exists(self) -> bool:
        return self.system.exists(self.path)

    def open(self, mode: str) -> IO[bytes]:
        return self.system.open(self.path, mode)

    def read_text(self) -> str:
        return self.system.cat_file(self.path).decode()

    def write_text(self, text: str) -> None:
        self.system.pipe_file(self.path, text.encode())

    def mkdir(self, parents: bool = False, exist_ok: bool = True) -> None:
        self.system.makedirs(self.path, exist_ok=True)

    def rmdir(self) -> None:
        """Only if it is empty. An object store has no folders, and its `rmdir` is for buckets."""
        if self.exists() and not self.system.find(self.path):
            self.system.rm(self.path, recursive=True)

    def unlink(self, missing_ok: bool = True) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.system.rm_file(self.path)

    def replace(self, target: UrlPath) -> None:
        self.system.cp_file(self.path, target.path)
        self.unlink()


Place = Path | UrlPath


def place(path: str | os.PathLike[str], storage_options: StorageOptions | None = None) -> Place:
    text = os.fspath(path)
    if not is_url(text):
        return Path(text).expanduser()
    system, inner = file_system(text, storage_options or {})
    if "file" in system.protocol and not isinstance(system.protocol, str):
        return Path(inner)
    system.invalidate_cache()
    return UrlPath(system, inner.rstrip("/"))


def writable_place(path: str | os.PathLike[str], storage_options: StorageOptions | None) -> Place:
    if is_http(os.fspath(path)):
        raise ValueError(f"Cannot write to {redact(os.fspath(path))}. Give a folder, or a URL such as s3://bucket/key.")
    return place(path, storage_options)


def files_in(folder: Place) -> Iterator[Path]:
    """The files at any depth, by their paths from `folder`."""
    if isinstance(folder, Path):
        return (file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    return (Path(posixpath.relpath(file, folder.path)) for file in folder.system.find(folder.path))


def remove_folder(folder: Place) -> None:
    if isinstance(folder, Path):
        shutil.rmtree(folder, ignore_errors=True)
    elif folder.exists():
        folder.system.rm(folder.path, recursive=True)
