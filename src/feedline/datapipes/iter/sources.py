"""Where pipes begin: iterables, folders, files and URLs."""

from __future__ import annotations

import fnmatch
import functools
import io
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import IO, Any

import numpy as np
import torch

from feedline.core.names import listed
from feedline.datapipes._checks import SameLength, StatedLength, len_of, pipe
from feedline.datapipes._custom import plan_iterable
from feedline.datapipes._files import File, as_text
from feedline.datapipes._pipe import Pipe
from feedline.datapipes._setting import Setting
from feedline.datapipes._steps.basic import Expand, FromSequence, deep_copy
from feedline.datapipes._steps.ops import Op, mapping
from feedline.datapipes._steps.stage import then
from feedline.datapipes._types import FileObject, NamedBinary, NamedFile, Path, T
from feedline.datapipes._user_code import UserCode
from feedline.datapipes.iter.base import IterDataPipe
from feedline.storage.remote import Remote, RemoteFile, file_system, is_url, redact, retrying
from feedline.streams.identity import StepIdentity
from feedline.streams.plan import Plan

log = logging.getLogger("feedline")


@pipe
class IterableWrapper(IterDataPipe[T]):
    """The items of any iterable. With `deepcopy`, steps that change items in place leave the original alone."""

    iterable: Iterable[T]
    deepcopy: bool = True

    def _plan(self, setting: Setting) -> Plan:
        if type(self.iterable) in (list, tuple, range, np.ndarray, torch.Tensor):
            return FromSequence(self.iterable, self.deepcopy)
        if isinstance(self.iterable, Pipe):
            return setting.plan(self.iterable)
        return plan_iterable(self.iterable, setting, functools.partial(self._for_one_pass, setting.user))

    def _for_one_pass(self, user: UserCode, iterable: Iterable[T]) -> Iterable[T]:
        """torch's workers each get a generator as it was at the fork. Ours is read here, and so only once."""
        copy = deep_copy(iterable) if self.deepcopy else iterable
        if user.fresh and copy is self.iterable and isinstance(copy, Iterator) and not self._first_reader(user):
            raise RuntimeError(
                f"An earlier pass has read from this {type(copy).__name__}, which cannot start over. Wrap an object "
                "whose __iter__ makes a new one, or pass persistent_workers=True to go on from where it is."
            )
        return copy

    def _first_reader(self, user: UserCode) -> bool:
        return vars(self).setdefault("_read_by", user.token) == user.token

    def __len__(self) -> int:
        return len_of(self.iterable)


def _matching(names: list[str], masks: str | Sequence[str]) -> list[str]:
    found = {name for mask in listed(masks or "*") for name in fnmatch.filter(names, mask)}
    return [name for name in names if name in found]


def _reraise(error: OSError) -> None:
    raise error


class _Lister(IterDataPipe[str]):
    root: Path | Iterable[Path]

    def _list(self, root: Path) -> Iterator[str]:
        raise NotImplementedError

    def _plan(self, setting: Setting) -> Plan:
        if not isinstance(self.root, str | os.PathLike | list | tuple):
            return Expand(setting.plan(self.root), "list files", StepIdentity("list_files"), self._list)
        roots = self.root if isinstance(self.root, list | tuple) else [self.root]
        return FromSequence([path for root in roots for path in self._list(root)])


@pipe
class FileLister(StatedLength, _Lister):
    """Lists the files under `root`. The order is always the sorted one, whatever `non_deterministic` allows.

    >>> FileLister("shards", "*.tar").open_files("b").load_from_tar()
    """

    root: Path | Iterable[Path] = "."
    masks: str | Sequence[str] = ""
    _: KW_ONLY
    recursive: bool = False
    abspath: bool = False
    non_deterministic: bool = False
    length: int = -1

    def _list(self, root: Path) -> Iterator[str]:
        root = os.path.abspath(root) if self.abspath else os.fspath(root)
        if os.path.isfile(root):
            if _matching([os.path.basename(root)], self.masks):
                yield root
            return
        for folder, folders, names in os.walk(root, onerror=_reraise):
            folders[:] = sorted(folders) if self.recursive else []
            prefix = os.path.join(folder, "")
            yield from (prefix + name for name in _matching(sorted(names), self.masks))


class FSSpecFileLister(_Lister):
    """Lists the entries at URLs. See `IterDataPipe.list_files_by_fsspec`."""

    def __init__(self, root: Path | Iterable[Path], masks: str | Sequence[str] = "", **kwargs: object) -> None:
        self.root, self.masks, self.options = root, masks, kwargs

    def _list(self, root: Path) -> Iterator[str]:
        root = os.fspath(root)
        system, path = file_system(root, self.options)
        paths = retrying(lambda: None if system.isfile(path) else sorted(system.ls(path, detail=False)), root)
        if paths is None:
            yield root
            return
        for found in _matching(paths, self.masks):
            yield system.unstrip_protocol(found) if is_url(root) else found


def _open_local(path: str, binary: bool, encoding: str | None) -> FileObject:
    return open(path, "rb") if binary else as_text(io.FileIO(path), path, encoding)


@pipe
class FileOpener(StatedLength, IterDataPipe[NamedFile]):
    """Pairs each path with its open file. See `IterDataPipe.open_files`."""

    datapipe: Path | Iterable[Path]
    mode: str = "r"
    encoding: str | None = None
    length: int = -1

    def __post_init__(self) -> None:
        if self.mode not in ("r", "t", "rt", "b", "rb") or ("b" in self.mode and self.encoding):
            raise ValueError(f'mode must be "r", or "b" without an encoding, not {self.mode!r}.')
        if isinstance(self.datapipe, str | os.PathLike):
            self.datapipe = [self.datapipe]

    def _plan(self, setting: Setting) -> Plan:
        binary, encoding = "b" in self.mode, self.encoding

        def opened(path: Path) -> tuple[str, File]:
            path = os.fspath(path)
            return path, File(path, functools.partial(_open_local, path, binary, encoding))

        op = mapping("open files", StepIdentity("open_files"), opened, user_code=False)
        return then(_paths(self.datapipe, setting), op)


def _paths(source: Path | Iterable[Path], setting: Setting) -> Plan:
    paths = source if isinstance(source, Iterable) else [source]
    return FromSequence(paths) if type(paths) in (list, tuple) else setting.plan(paths)


def _open_by_fsspec(url: str, options: dict[str, object], mode: str, how: Mapping[str, Any]) -> FileObject:
    system, path = file_system(url, options)
    if mode not in ("r", "rt"):
        return retrying(lambda: system.open(path, mode, **how), url)
    rest = {name: value for name, value in how.items() if name not in ("encoding", "errors", "newline")}
    file = retrying(lambda: system.open(path, "rb", **rest), url)
    return as_text(file, redact(url), how.get("encoding"), how.get("errors", "strict"), how.get("newline"))


class FSSpecFileOpener(SameLength, IterDataPipe[NamedFile]):
    """Pairs each URL with its open file. See `IterDataPipe.open_files_by_fsspec`."""

    source_datapipe: Iterable[str]

    def __init__(
        self,
        source_datapipe: Iterable[str],
        mode: str = "r",
        *,
        kwargs_for_open: Mapping[str, object] | None = None,
        **kwargs: object,
    ) -> None:
        self.source_datapipe = source_datapipe
        self.mode = mode
        self.options = kwargs
        self.kwargs_for_open = kwargs_for_open or {}

    def _plan(self, setting: Setting) -> Plan:
        options, mode, how = self.options, self.mode, self.kwargs_for_open

        def opened(url: str) -> tuple[str, File]:
            return url, File(redact(url), functools.partial(_open_by_fsspec, url, options, mode, how))

        op = mapping("open by fsspec", StepIdentity("open_files_by_fsspec"), opened, user_code=False)
        return then(_paths(self.source_datapipe, setting), op)


def _open_url(url: str, options: dict[str, object], known: Remote | None = None) -> IO[bytes]:
    return io.BufferedReader(RemoteFile(known or Remote.ask(url, options)))


class HttpReader(StatedLength, IterDataPipe[NamedBinary]):
    """Pairs each URL with its content as a binary file. See `IterDataPipe.read_from_http`."""

    def __init__(
        self,
        source_datapipe: Iterable[str],
        timeout: float | None = None,
        skip_on_error: bool = False,
        **kwargs: object,
    ) -> None:
        self.source_datapipe, self.skip_on_error, self.length = source_datapipe, skip_on_error, -1
        self.options = kwargs if timeout is None else {**kwargs, "timeout": timeout}

    def _plan(self, setting: Setting) -> Plan:
        options, skips = self.options, self.skip_on_error

        def opened(urls: Iterator[str]) -> Iterator[tuple[str, File]]:
            for url in urls:
                try:
                    known = Remote.ask(url, options) if skips else None
                except OSError as error:
                    log.warning("%s. Leaving it out.", error)
                    continue
                yield url, File(redact(url), functools.partial(_open_url, url, options, known))

        # Asking the server first is slow and decides which items there are, so it is treated as user code.
        op = Op("read from HTTP", StepIdentity("read_from_http"), opened, group=None if skips else 1, user_code=skips)
        return then(_paths(self.source_datapipe, setting), op)

    def __len__(self) -> int:
        return super().__len__() if self.skip_on_error else len_of(self.source_datapipe)
