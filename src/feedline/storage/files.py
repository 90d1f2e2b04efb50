"""A data file, local or distant, and opening it through any compression."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import lzma
import os
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa
from isal import igzip, isal_zlib

from feedline.storage.limits import read_whole
from feedline.storage.remote import Remote, RemoteFile

IMAGES = frozenset({".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp", ".gif", ".avif"})
AUDIO = frozenset({".wav", ".flac", ".mp3", ".ogg", ".opus", ".oga", ".aiff", ".aif"})
_CODECS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4", ".xz": "xz"}
_DAMAGE: Any = (OSError, EOFError, UnicodeError, isal_zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)
Version = tuple[str | int, ...]
_PROBES = 4
_SMALL = 256 << 10


@functools.lru_cache(maxsize=8)
def _archive(file: DataFile, version: Version, owner: int) -> zipfile.ZipFile:
    """Kept open, since listing a large one again for each member would take quadratic time."""
    return zipfile.ZipFile(file.path if file.remote is None else RemoteFile(file.remote, ahead=False))


@dataclass(frozen=True)
class DataFile:
    path: str  # For a distant file, its URL without any credentials.
    member: str | None = None  # Of a zip archive.
    remote: Remote | None = None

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
    def seeks(self) -> bool:
        return self.member is None and self.codec is None

    @property
    def is_plain(self) -> bool:
        """Whether anyone can open its path and find the content."""
        return self.seeks and self.remote is None

    @property
    def is_small(self) -> bool:
        """Whether it is read sooner than a thread would hand it over."""
        return self.remote is None and os.path.getsize(self.path) < _SMALL

    def version(self) -> Version:
        """Changes when the file does. URLs that differ only in their query are different files."""
        if self.remote is not None:
            address = "" if self.remote.pinned else hashlib.sha256(self.remote.url.encode()).hexdigest()
            return str(self), address, self.remote.size, self.remote.tag
        status = os.stat(self.path)
        return str(self), status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def content_tag(self, budget: int) -> tuple[int, str]:
        """The same for a copy on another machine. A local file larger than `budget` is sampled."""
        if self.remote is not None:
            return self.remote.size, self.remote.tag
        size, state, piece = os.path.getsize(self.path), hashlib.sha256(), budget // _PROBES
        with open(self.path, "rb") as file:
            for probe in range(_PROBES) if size > budget else [0]:
                file.seek((size - piece) * probe // (_PROBES - 1))
                state.update(file.read(piece if size > budget else size))
        return size, state.hexdigest()

    @contextlib.contextmanager
    def open(self, start: int = 0) -> Iterator[IO[bytes]]:
        """The content from byte `start`, as a binary file. Errors in reading it name the file."""
        try:
            with contextlib.ExitStack() as stack:
                file: Any
                if self.member is not None:
                    whole = DataFile(self.path, remote=self.remote)
                    file = stack.enter_context(_archive(whole, whole.version(), os.getpid()).open(self.member))
                else:
                    file = stack.enter_context(pa.OSFile(self.path) if self.remote is None else RemoteFile(self.remote))
                if self.codec == "xz":
                    file = stack.enter_context(lzma.open(file))
                elif self.codec == "gzip":  # ISA-L inflates faster than Arrow's zlib.
                    file = stack.enter_context(igzip.open(file))
                elif self.codec is not None:
                    file = stack.enter_context(pa.input_stream(file, compression=self.codec))
                if self.seeks:
                    file.seek(start)
                while start and not self.seeks and (passed := len(file.read(min(start, 1 << 22)))):
                    start -= passed
                yield file
        except (FileNotFoundError, PermissionError, ConnectionError):
            raise
        except _DAMAGE as error:
            raise ValueError(f"Cannot read {self}: {error}") from error

    def read(self, size: int | None = None) -> bytes:
        with self.open() as file:
            if isinstance(file, RemoteFile) and self.remote is not None:
                return file.fetch(0, self.remote.size if size is None else size)
            if size is not None:
                return file.read(size)
            return file.read() if self.seeks else read_whole(file, self)
