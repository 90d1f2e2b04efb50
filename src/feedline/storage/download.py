"""Whole files, fetched from mirrors and unpacked. Each appears by one rename, so none is ever seen half written."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import glob
import gzip
import hashlib
import posixpath
import shutil
import tarfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from filelock import FileLock
from tqdm.auto import tqdm

from feedline.storage.atomic import replacing_file
from feedline.storage.remote import Remote, RemoteFile, file_system, is_http, redact

_PIECE = 1 << 18
_PROBE_SECONDS = 10

md5 = functools.partial(hashlib.md5, usedforsecurity=False)


def is_intact(path: Path, checksum: str | None) -> bool:
    """Whether the file is there with this MD5. None stands for any."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return checksum is None or hashlib.file_digest(file, md5).hexdigest() == checksum


def filling(folder: Path) -> FileLock:
    """The lock to hold while calling anything below. Ranks that wait for it then find the files in place."""
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / ".lock")


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[IO[bytes]]:
    for abandoned in path.parent.glob(f".{'[0-9a-f]' * 8}.{glob.escape(path.name)}"):  # By a process that was killed.
        abandoned.unlink()
    with replacing_file(path) as partial, partial.open("wb") as file:
        yield file


def _answers(url: str) -> bool:
    import requests

    try:
        with requests.get(url, stream=True, timeout=_PROBE_SECONDS, headers={"Range": "bytes=0-0"}) as response:
            return response.ok
    except requests.RequestException:
        return False


def _in_turn(urls: Sequence[str]) -> Iterator[str]:
    """Retrying a dead mirror can take minutes, so one that does not answer at once goes last."""
    silent = []
    for url in urls:
        if len(urls) == 1 or not is_http(url) or _answers(url):
            yield url
        else:
            silent.append(url)
    yield from silent


def _open(url: str) -> tuple[RemoteFile | IO[bytes], int]:
    if is_http(url):  # The servers behind one name may differ in their tags, and the checksum covers a change.
        remote = dataclasses.replace(Remote.ask(url, {}), pinned=True)
        return RemoteFile(remote), remote.size
    system, path = file_system(url, {})
    return system.open(path), system.size(path)


def _fetch(url: str, file: IO[bytes], name: str, checksum: str | None) -> None:
    (source, size), digest = _open(url), md5()
    with source, tqdm(desc=name, total=size, unit="B", unit_scale=True) as bar:
        while piece := source.read(_PIECE):
            file.write(piece)
            digest.update(piece)
            bar.update(len(piece))
    if checksum not in (None, digest.hexdigest()):
        raise ValueError(f"its MD5 checksum is {digest.hexdigest()}, not {checksum}")


def download(urls: Sequence[str], path: Path, checksum: str | None) -> None:
    """Make `path` the file with this MD5, from the first of `urls` that has it, unless it is that file already."""
    if is_intact(path, checksum):
        return
    failures = []
    with _writing(path) as file:
        for url in _in_turn(urls):
            file.seek(0)
            file.truncate()
            try:
                _fetch(url, file, path.name, checksum)
                return
            except (ConnectionError, FileNotFoundError, PermissionError, ValueError) as error:  # Not a full disk.
                failures.append(redact(f"\n  {url}: {error}"))
        raise RuntimeError(f"Cannot download {path.name}. Try again, or put it at {path}.{''.join(failures)}")


@contextlib.contextmanager
def _unpacking(archive: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, gzip.BadGzipFile, tarfile.TarError, zlib.error) as error:
        raise RuntimeError(f"Cannot unpack {archive}: {error}. Delete it, and download it again.") from error


def gunzip(archive: Path, path: Path) -> None:
    with _unpacking(archive), gzip.open(archive) as source, _writing(path) as file:
        shutil.copyfileobj(source, file, _PIECE)


def untar(archive: Path, paths: Mapping[str, Path]) -> None:
    """Copy the regular files of these names to these paths. The archive has no say in where anything is written."""
    missing = {posixpath.normpath(name): path for name, path in paths.items()}
    with _unpacking(archive), tarfile.open(archive) as members:
        for member in members:
            name = posixpath.normpath(member.name)
            if name in missing and member.isfile() and (source := members.extractfile(member)):
                with source, _writing(missing.pop(name)) as file:
                    shutil.copyfileobj(source, file, _PIECE)
    if missing:
        raise RuntimeError(f"{archive} has no regular file named {', '.join(missing)}.")
