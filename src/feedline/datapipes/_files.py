"""The files that pipes hand on."""

from __future__ import annotations

import codecs
import contextlib
import io
import lzma
import tarfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, Self

from feedline.datapipes._types import FileObject, NamedFile
from feedline.storage.formats.encodings import SAMPLE_BYTES, detect_encoding
from feedline.storage.remote import redact

_MOST_OPEN = 128
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)
_NOT_REACHED = (FileNotFoundError, PermissionError, ConnectionError, IsADirectoryError)
_open: weakref.WeakValueDictionary[int, File] = weakref.WeakValueDictionary()  # The oldest first.


class File:
    """A file that opens when it is first used. So thousands can wait in a shuffle, and any can go to a worker.

    If too many are left open, the oldest are closed. Such a file opens again at the same place if it is used again.
    """

    _file: Any = None

    def __init__(self, name: str, opener: Callable[[], object], position: int = 0) -> None:
        self.name = name
        self._opener = opener
        self._position = position

    @property
    def file_obj(self) -> Any:
        if self._file is None:
            if len(_open) >= _MOST_OPEN:
                _open.pop(next(iter(_open)))._rest()
            self._file = self._opener()
            _open[id(self)] = self
            if self._position:
                self._file.seek(self._position)
        return self._file

    @property
    def in_use(self) -> bool:
        return self._file is not None

    def _rest(self) -> None:
        with contextlib.suppress(AttributeError, OSError, ValueError):  # It cannot tell where it is, so it stays open.
            if self._file.readable() and self._file.seekable():
                position = self._file.tell()
                self.close()
                self._position = position

    def release(self) -> FileObject:
        """The real file, which is now the caller's to close."""
        file = self.file_obj
        self._file = None
        self._position = 0
        _open.pop(id(self), None)
        return file

    def close(self) -> None:
        if self._file is not None:
            self.release().close()

    __del__ = close

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.file_obj, name)

    def __iter__(self) -> Iterator[Any]:
        """The lines of a file, or the members of a tar archive."""
        return self if hasattr(self.file_obj, "readline") else (member for member in self.file_obj)

    def __next__(self) -> Any:
        if line := self.file_obj.readline():
            return line
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[type[File], tuple[str, Callable[[], object], int]]:
        return File, (self.name, self._opener, self._position if self._file is None else self._file.tell())

    def __repr__(self) -> str:
        return f"File({self.name!r})"


def as_text(
    stream: Any, name: str, encoding: str | None, errors: str = "strict", newline: str | None = None
) -> IO[str]:
    """A binary file as text, without a byte order mark."""
    buffered = io.BufferedReader(stream, SAMPLE_BYTES)
    start = buffered.peek()
    encoding = encoding or detect_encoding(start, redact(name))
    marked = encoding.lower().replace("_", "-") in ("utf-8", "utf8") and start.startswith(codecs.BOM_UTF8)
    return io.TextIOWrapper(buffered, "utf-8-sig" if marked else encoding, errors, newline)


def name_and_stream(item: object, pipe: str) -> NamedFile:
    if not isinstance(item, tuple) or len(item) != 2 or isinstance(item[1], str | bytes):
        raise TypeError(f"{pipe} takes pairs of a name and an open file, as open_files gives them, not {item!r:.100}")
    return item


def _real_file(stream: FileObject | File) -> FileObject:
    return stream.release() if isinstance(stream, File) else stream


class Lease:
    """A stream's real file, which is closed when nothing holds this any more."""

    file: FileObject

    def __init__(self, stream: FileObject) -> None:
        self.file = _real_file(stream)

    def __del__(self) -> None:
        if hasattr(self, "file"):  # Opening it may have failed.
            self.file.close()


class naming:
    """Turns errors that come of a file's content into ValueErrors that name the file.

    It is a class because `contextlib.contextmanager` would make parsing the small members of an archive a third slower.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> object:
        return None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, _DAMAGE) and not isinstance(error, _NOT_REACHED):
            raise ValueError(f"Cannot read {redact(self._name)}: {error}") from error


class reading(naming):
    """Also gives the stream's real file, and closes it afterwards."""

    def __init__(self, name: str, stream: FileObject) -> None:
        self._name, self._stream = name, stream

    def __enter__(self) -> FileObject:
        with naming(self._name):
            self._file = _real_file(self._stream)
        return self._file

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._file.close()
        super().__exit__(kind, error, traceback)
