"""Data files: finding them, and opening them through any compression."""

from __future__ import annotations

import contextlib
import glob
import lzma
import os
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from feedline.storage.folders import files_under, is_litter

_CODECS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4", ".xz": "xz"}


@dataclass(frozen=True)
class DataFile:
    path: str
    member: str | None = None  # Of a zip archive.

    def __str__(self) -> str:
        return self.path if self.member is None else f"{self.path}/{self.member}"

    @property
    def codec(self) -> str | None:
        return _CODECS.get(os.path.splitext(str(self))[1].lower())

    @property
    def extension(self) -> str:
        """That of the content, so `.csv` for `a.CSV.gz`."""
        name = str(self).lower()
        return os.path.splitext(os.path.splitext(name)[0] if self.codec else name)[1]

    @property
    def is_plain(self) -> bool:
        """Whether the content can be mapped into memory as it is."""
        return self.member is None and self.codec is None

    def version(self) -> tuple[Any, ...]:
        """Changes when the file does."""
        status = os.stat(self.path)
        return str(self), status.st_size, status.st_mtime_ns, status.st_ctime_ns

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        """The content, as a binary file. Errors in reading it name the file."""
        try:
            with contextlib.ExitStack() as stack:
                file: Any
                if self.member is None:
                    file = stack.enter_context(pa.OSFile(self.path))
                else:
                    file = stack.enter_context(stack.enter_context(zipfile.ZipFile(self.path)).open(self.member))
                if self.codec == "xz":
                    file = stack.enter_context(lzma.open(file))
                elif self.codec is not None:
                    file = stack.enter_context(pa.input_stream(file, compression=self.codec))
                yield file
        except FileNotFoundError:
            raise
        except (OSError, EOFError, UnicodeError, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException) as error:
            raise ValueError(f"Cannot read {self}: {error}") from error

    def read(self, size: int | None = None) -> bytes:
        with self.open() as file:
            return file.read() if size is None else file.read(size)


def read_bytes(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _expand(path: str) -> list[DataFile]:
    if not path.lower().endswith(".zip"):
        return [DataFile(path)]
    try:
        with zipfile.ZipFile(path) as archive:
            names = sorted(info.filename for info in archive.infolist() if not info.is_dir())
    except zipfile.BadZipFile as error:
        raise ValueError(f"Cannot read {path}: {error}") from error
    return [DataFile(path, name) for name in names if not any(map(is_litter, name.split("/")))]


def find_files(pattern: str | os.PathLike[str], base: str = "") -> list[DataFile]:
    """The files that a path, a folder or a glob pattern names, in order. A zip archive stands for its members."""
    pattern = os.path.expanduser(pattern)
    path = os.path.abspath(os.path.join(base, pattern))
    if os.path.isdir(path):
        paths = list(files_under(path))
    elif os.path.exists(path):
        paths = [path]
    else:
        matches = sorted(glob.glob(pattern, root_dir=base or None, recursive=True))
        matches = [
            name for name in matches if not any(is_litter(part) and part not in pattern for part in name.split("/"))
        ]
        paths = [full for name in matches if os.path.isfile(full := os.path.abspath(os.path.join(base, name)))]
    if not paths:
        folder = os.path.dirname(path)
        there = f" {folder} holds {sorted(os.listdir(folder))[:20]}." if os.path.isdir(folder) else ""
        raise FileNotFoundError(f"No file matches {path}.{there}")
    return [file for path in paths for file in _expand(path)]
