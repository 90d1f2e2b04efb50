"""The cache folder. An entry is a folder that appears whole, by a rename, or not at all."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import platformdirs
from filelock import FileLock

ENTRY = "entry.json"  # It describes an entry, and its time is that of the last use.


def cache_folder(chosen: str | os.PathLike[str] | None = None) -> Path:
    folder = chosen or os.environ.get("FEEDLINE_CACHE") or platformdirs.user_cache_dir("feedline")
    if "://" in os.fspath(folder):
        raise ValueError("The cache must be a local folder, since its files are memory-mapped. It cannot be a URL.")
    return Path(folder).expanduser().absolute()


@contextlib.contextmanager
def writing_to(root: Path) -> Iterator[None]:
    try:
        root.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise OSError(f"Cannot write to the cache folder {root} ({error}). Set FEEDLINE_CACHE.") from error


@contextlib.contextmanager
def locked(entry: Path) -> Iterator[None]:
    """Of several ranks that want one entry, the first fills it while the others wait."""
    with contextlib.ExitStack() as stack:
        with writing_to(entry.parent):
            stack.enter_context(FileLock(entry.with_name(f"{entry.name}.lock")))
        yield
