"""Temporary folders in the cache, and finding those that a killed process has left.

Each process has one folder under `scratch/`, and holds the lock beside it for as long as it uses that. The system frees
the lock when the process dies, however that happens.
"""

from __future__ import annotations

import contextlib
import os
import platform
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from feedline.storage.cache import writing_to

_HOST = f"{platform.node()}@"


def _lock_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.lock")


def remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        _lock_of(folder).unlink()


def _close(folder: Path, process: int, keeper: object) -> None:
    """A forked child leaves its parent's folders alone. `keeper` only has to last until now."""
    if os.getpid() == process:
        remove(folder)


def is_from_this_host(folder: Path) -> bool:
    """Some shared file systems do not show one host's locks to another, so only then does a free lock prove a death."""
    return folder.name.startswith(_HOST)


def unused_folders(root: Path) -> Iterator[Path]:
    for folder in sorted((root / "scratch").glob("*/")):
        with contextlib.suppress(OSError):  # It is held, or is another user's.
            if folder.is_dir():
                with FileLock(_lock_of(folder), timeout=0):
                    pass
                yield folder


class _ProcessFolder:
    def __init__(self, root: Path) -> None:
        self.path = root / "scratch" / f"{_HOST}{os.urandom(8).hex()}"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        for folder in filter(is_from_this_host, unused_folders(root)):
            remove(folder)
        lock = FileLock(_lock_of(self.path), thread_local=False)
        lock.acquire()  # First, so that no one finds the folder without it.
        self.path.mkdir()
        weakref.finalize(self, _close, self.path, os.getpid(), lock)


_process_folders = weakref.WeakValueDictionary[tuple[Path, int], _ProcessFolder]()


class Scratch:
    """A folder that lasts as long as this object, unless it is published."""

    def __init__(self, root: Path) -> None:
        with writing_to(root):
            home = _process_folders.get((root, os.getpid()))
            if home is None or not home.path.exists():
                home = _process_folders[root, os.getpid()] = _ProcessFolder(root)
            self.path = Path(tempfile.mkdtemp(dir=home.path))
        self.path.chmod(home.path.parent.stat().st_mode)  # So that a team can share the cache.
        self._finalizer = weakref.finalize(self, _close, self.path, os.getpid(), home)

    def publish(self, entry: Path) -> None:
        if entry.exists():  # Those who have its files mapped keep them.
            waste = Scratch(entry.parent)
            entry.rename(waste.path / "replaced")
        self.path.rename(entry)
        self._finalizer.detach()
