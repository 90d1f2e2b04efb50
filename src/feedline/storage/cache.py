"""The cache folder. An entry is a folder that appears whole, by a rename, or not at all."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

import platformdirs
from filelock import FileLock

ENTRY = "entry.json"  # It describes an entry, and its time is that of the last use.
_ABANDONED_SECONDS = 7 * 24 * 3600


def cache_folder(chosen: str | os.PathLike[str] | None = None) -> Path:
    folder = chosen or os.environ.get("FEEDLINE_CACHE") or platformdirs.user_cache_dir("feedline")
    return Path(folder).expanduser().absolute()


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def _writing_to(root: Path) -> Iterator[None]:
    try:
        (root / "scratch").mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise OSError(f"Cannot write to the cache folder {root} ({error}). Set FEEDLINE_CACHE.") from error


class Scratch:
    """A folder that lasts as long as this object, unless it is published."""

    def __init__(self, root: Path) -> None:
        with _writing_to(root):
            self.path = Path(tempfile.mkdtemp(dir=root / "scratch"))
        self.path.chmod(self.path.parent.stat().st_mode)  # So that a team can share the cache.
        self._finalizer = weakref.finalize(self, _remove, self.path, os.getpid())
        for other in self.path.parent.iterdir():  # What killed processes have left.
            with contextlib.suppress(OSError):
                if time.time() - other.stat().st_mtime > _ABANDONED_SECONDS:
                    shutil.rmtree(other)

    def publish(self, entry: Path) -> None:
        if entry.exists():  # Those who have its files mapped keep them.
            waste = Scratch(entry.parent)
            entry.rename(waste.path / "replaced")
        self.path.rename(entry)
        self._finalizer.detach()


@contextlib.contextmanager
def locked(entry: Path) -> Iterator[None]:
    """Of several ranks that want one entry, the first fills it while the others wait."""
    with contextlib.ExitStack() as stack:
        with _writing_to(entry.parent):
            stack.enter_context(FileLock(entry.with_name(f"{entry.name}.lock")))
        yield
