"""Replace files so that a process killed at any moment leaves the old ones or the new ones, never a mix."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from filelock import FileLock

from feedline.storage.urls import UrlPath, files_in, remove_folder

P = TypeVar("P", Path, UrlPath)
_COMMITTED, _MANIFEST = ".saved", "manifest.json"
_OLD_STAGING = ".saving"  # What a killed save of version 0.1 has left.


@contextlib.contextmanager
def replacing_file(path: P) -> Iterator[P]:
    """A path to write. It takes the place of `path` if the block ends well."""
    if isinstance(path, Path):
        path = path.resolve()
        if path.exists() and not path.is_file():  # A pipe or a device.
            yield path
            return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.parent / f".{os.urandom(4).hex()}.{path.name}"
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class Committed(Generic[P]):
    """A folder as its last complete save has it, even if that was killed while moving its files into place."""

    def __init__(self, folder: P) -> None:
        self.folder: P = folder
        self._pending: P = folder / _COMMITTED
        manifest = self._pending / _MANIFEST
        self._manifest = json.loads(manifest.read_text()) if manifest.exists() else {"new": [], "old": []}

    def locate(self, name: str) -> P:
        if os.path.isabs(name) or ".." in Path(name).parts:
            raise ValueError(f"{self.folder} names the file {name!r}, which is outside it.")
        pending = name in self._manifest["new"] and (self._pending / name).exists()
        return (self._pending if pending else self.folder) / name

    def exists(self, name: str) -> bool:
        return (name in self._manifest["new"] or name not in self._manifest["old"]) and self.locate(name).exists()

    def settle(self) -> None:
        """Finish the move. It can be killed and done again."""
        for name in self._manifest["old"]:
            if name not in self._manifest["new"] or (self._pending / name).exists():
                (self.folder / name).unlink(missing_ok=True)
        for name in self._manifest["new"]:
            if (self._pending / name).exists():
                (self.folder / name).parent.mkdir(exist_ok=True)
                (self._pending / name).replace(self.folder / name)
        for emptied in {Path(name).parent for name in self._manifest["old"]} - {Path()}:
            with contextlib.suppress(OSError):
                (self.folder / emptied).rmdir()
        remove_folder(self._pending)


@contextlib.contextmanager
def replacing(folder: P, old_files: Callable[[Committed[P]], Iterable[str]], last: Sequence[str]) -> Iterator[P]:
    """A folder to fill. If the block ends well, its files take the place of the `old_files` in `folder`.

    The save is committed when its manifest appears. The files named `last` go first and come last, so other readers
    never see a mix either. An object store has no locks, so only one process at a time may save to a URL.
    """
    folder.mkdir(parents=True, exist_ok=True)
    staging = folder / _COMMITTED
    with FileLock(folder / ".lock") if isinstance(folder, Path) else contextlib.nullcontext():
        Committed(folder).settle()
        remove_folder(folder / _OLD_STAGING)
        staging.mkdir()
        try:
            yield staging
            new = sorted(files_in(staging), key=lambda file: last.index(file.name) if file.name in last else -1)
            current = Committed(folder)
            old = [name for name in old_files(current) if current.exists(name)]
            with replacing_file(staging / _MANIFEST) as manifest:
                manifest.write_text(json.dumps({"new": [file.as_posix() for file in new], "old": old}))
        finally:
            Committed(folder).settle()  # Without a manifest, this only removes what was written.
