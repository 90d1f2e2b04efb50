"""Listing folders of data, without what operating systems and tools leave in them."""

from __future__ import annotations

import os
from collections.abc import Iterator

_LITTER = frozenset({"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini", "lost+found", "$recycle.bin"})


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def subfolders(folder: str | os.PathLike[str]) -> list[str]:
    with os.scandir(folder) as entries:
        return sorted(entry.name for entry in entries if entry.is_dir() and not is_litter(entry.name))


def _walk(folder: str, above: frozenset[tuple[int, int]]) -> Iterator[tuple[str, list[str]]]:
    status = os.stat(folder)
    identity = status.st_dev, status.st_ino
    if identity in above:  # A link to a folder above would repeat its files without end.
        return
    files: list[str] = []
    folders: list[str] = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if not is_litter(entry.name):
                (folders if entry.is_dir() else files).append(entry.name)
    yield folder, sorted(files)
    for name in folders:
        yield from _walk(os.path.join(folder, name), above | {identity})


def files_under(folder: str) -> Iterator[str]:
    """The files at any depth, by folder and then by name. Links are followed; an unreadable folder raises."""
    for parent, names in sorted(_walk(folder, frozenset())):
        prefix = os.path.join(parent, "")
        yield from (prefix + name for name in names)
