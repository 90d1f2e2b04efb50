"""Pipes that look into archives and compressed files. They write nothing."""

from __future__ import annotations

import bz2
import copy
import functools
import gzip
import lzma
import os
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, Self

from feedline.datapipes._checks import StatedLength, pipe
from feedline.datapipes._files import File, Lease, name_and_stream, naming
from feedline.datapipes._items import Member
from feedline.datapipes._setting import Setting
from feedline.datapipes._steps.basic import Expand, Fresh, Regroup
from feedline.datapipes._steps.ops import mapping
from feedline.datapipes._steps.stage import then
from feedline.datapipes._types import FileObject, NamedBinary, NamedFile
from feedline.datapipes.iter.base import IterDataPipe
from feedline.storage.remote import redact
from feedline.streams.identity import StepIdentity
from feedline.streams.plan import Plan

_HELD_BYTES = 64 << 20  # A larger member is read in place, and keeps its archive open.
_OPENERS: dict[str, Callable[[IO[bytes]], object]] = {
    "gzip": gzip.open,
    "lzma": lzma.open,
    "bzip2": bz2.open,
    "bz2": bz2.open,
    "tar": lambda file: tarfile.open(fileobj=file, tarinfo=_Header),  # noqa: SIM115
    "zip": zipfile.ZipFile,
}
_ENDINGS = {".tar": "tar", ".tgz": "tar", ".gz": "gzip", ".xz": "lzma", ".bz2": "bzip2", ".zip": "zip"}
_NAME = re.compile(r"(.*?)(\.[^/]*)")  # Splits a path at the first dot of its last part.


def _member(archive: str, name: str, size: int, file: Any, lease: Lease) -> NamedBinary:
    """Users write to these paths, so none may lead out of the archive's."""
    if re.match(r"[/\\]|[A-Za-z]:[/\\]", name) or ".." in re.split(r"[/\\]", name):
        raise ValueError(f"{redact(archive)} has a member outside its own folder: {name!r}")
    path = os.path.normpath(os.path.join(archive, name))
    if size > _HELD_BYTES:
        file.lease = lease
        return path, file
    with file:
        member = Member(file.read())
    member.name = path
    return path, member


def _binary(file: FileObject, name: str) -> IO[bytes]:
    if isinstance(file.read(0), str):
        raise TypeError(f'{redact(name)} is open as text. Open archives with mode="b".')
    return file


class _Header(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        """`tarfile` would take a header that is damaged or missing for the end."""
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(f"it is cut short or damaged at byte {archive.offset}") from None


@pipe
class TarArchiveLoader(StatedLength, IterDataPipe[NamedBinary]):
    """Gives the members of tar archives. See `IterDataPipe.load_from_tar`."""

    datapipe: Iterable[NamedFile]
    mode: str = "r:*"
    length: int = -1

    def _members(self, item: NamedFile) -> Iterator[NamedBinary]:
        name, stream = name_and_stream(item, "load_from_tar")
        with naming(name):
            lease = Lease(stream)
            archive: FileObject | tarfile.TarFile = lease.file
            if not isinstance(archive, tarfile.TarFile):
                mode: Any = self.mode if _binary(archive, name).seekable() else self.mode.replace(":", "|")
                archive = tarfile.open(mode=mode, fileobj=archive, tarinfo=_Header)  # noqa: SIM115
            while (header := archive.next()) is not None:
                archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
                if header.isfile():
                    yield _member(name, header.name, header.size, archive.extractfile(header), lease)

    def _plan(self, setting: Setting) -> Plan:
        return Expand(setting.plan(self.datapipe), "load from tar", StepIdentity("load_from_tar"), self._members)


@pipe
class ZipArchiveLoader(StatedLength, IterDataPipe[NamedBinary]):
    """Gives the members of zip archives. See `IterDataPipe.load_from_zip`."""

    datapipe: Iterable[NamedFile]
    length: int = -1

    def _members(self, item: NamedFile) -> Iterator[NamedBinary]:
        name, stream = name_and_stream(item, "load_from_zip")
        with naming(name):
            lease = Lease(stream)
            archive: FileObject | zipfile.ZipFile = lease.file
            if not isinstance(archive, zipfile.ZipFile):
                archive = zipfile.ZipFile(_binary(archive, name))
            for header in archive.infolist():
                if not header.is_dir():
                    yield _member(name, header.filename, header.file_size, archive.open(header), lease)

    def _plan(self, setting: Setting) -> Plan:
        return Expand(setting.plan(self.datapipe), "load from zip", StepIdentity("load_from_zip"), self._members)


def _open_copy(kind: str, name: str, stream: FileObject) -> object:
    return _OPENERS[kind](_binary(copy.copy(stream), name))


def _kind_of(name: str) -> str:
    stem, ending = os.path.splitext(redact(name).lower())
    if stem.endswith(".tar"):
        return "tar"
    if ending not in _ENDINGS:
        raise ValueError(f"The name {redact(name)} does not say how it is compressed. Pass file_type=.")
    return _ENDINGS[ending]


def _decompressed(kind: str | None, item: NamedFile) -> tuple[str, object]:
    name, stream = name_and_stream(item, "decompress")
    kind = kind or _kind_of(name)
    if isinstance(stream, File | Member):
        return name, File(redact(name), functools.partial(_open_copy, kind, name, stream))
    return name, _OPENERS[kind](_binary(stream, name))


@pipe
class Decompressor(IterDataPipe[tuple[str, Any]]):
    """Opens each file through its compression. See `IterDataPipe.decompress`."""

    source_datapipe: Iterable[NamedFile]
    file_type: str | None = None

    def __post_init__(self) -> None:
        self.file_type = self.file_type and self.file_type.lower()
        if self.file_type not in (None, *_OPENERS):
            raise ValueError(f"file_type must be one of {list(_OPENERS)}, not {self.file_type!r}.")

    def _plan(self, setting: Setting) -> Plan:
        opened = functools.partial(_decompressed, self.file_type)
        op = mapping("decompress", StepIdentity("decompress"), opened, user_code=False)
        return then(setting.plan(self.source_datapipe), op)


def _samples(pairs: Iterator[tuple[str, object]]) -> Iterator[dict[str, object] | Fresh]:
    sample: dict[str, object] = {}
    for path, value in pairs:
        if (parts := _NAME.fullmatch(path.replace("\\", "/"))) is None:
            continue
        key, extension = parts.groups()
        if sample and key != sample["__key__"]:
            yield sample
            yield Fresh(back=1)
            sample = {}
        if extension in sample:
            raise ValueError(f"webdataset has met {redact(path)} twice in a row.")
        sample |= {"__key__": key, extension: value}
    if sample:
        yield sample


@pipe
class WebDataset(IterDataPipe[dict[str, Any]]):
    """Gathers the files of each sample into a dict. See `IterDataPipe.webdataset`."""

    source_datapipe: Iterable[tuple[str, object]]

    def _plan(self, setting: Setting) -> Plan:
        inputs = (setting.plan(self.source_datapipe),)
        return Regroup("webdataset", StepIdentity("webdataset"), inputs, _samples, within_files=True)
