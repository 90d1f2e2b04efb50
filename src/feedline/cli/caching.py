"""`cache list` and `cache prune`."""

from __future__ import annotations

import datetime
import json
import shutil
import time
from pathlib import Path
from typing import NotRequired, TypedDict

from feedline.cli.report import Report
from feedline.storage import cache, scratch


class _Entry(TypedDict):
    path: str
    bytes: int
    last_used: float
    columns: list[str]
    abandoned: NotRequired[bool]


def _entries() -> list[_Entry]:
    """The most recently used first. Whatever else is in the folder is not ours."""
    entries: list[_Entry] = []
    for note in cache.cache_folder().glob(f"{'[0-9a-f]' * 32}/{cache.ENTRY}"):
        size = sum(file.stat().st_size for file in note.parent.iterdir())
        columns = list(json.loads(note.read_text())["features"])
        entries.append({"path": str(note.parent), "bytes": size, "last_used": note.stat().st_mtime, "columns": columns})
    return sorted(entries, key=lambda entry: -entry["last_used"])


def _abandoned() -> list[_Entry]:
    """The temporary files of processes that are no longer there."""
    entries: list[_Entry] = []
    for folder in scratch.unused_folders(cache.cache_folder()):
        statuses = [file.stat() for file in folder.rglob("*") if file.is_file()]
        size, used = sum(status.st_size for status in statuses), max(s.st_mtime for s in [folder.stat(), *statuses])
        entries.append({"path": str(folder), "bytes": size, "last_used": used, "columns": [], "abandoned": True})
    return entries


def _total(entries: list[_Entry]) -> str:
    size = sum(entry["bytes"] for entry in entries)
    return f"{len(entries):,} entries of {size / 1e6:,.1f} MB in {cache.cache_folder()}"


def _line(entry: _Entry) -> str:
    content = "(temporary files of a job that has ended)" if "abandoned" in entry else ", ".join(entry["columns"])
    used = datetime.datetime.fromtimestamp(entry["last_used"])
    return (
        f"{Path(entry['path']).name[:12]:12}  {entry['bytes'] / 1e6:10,.1f} MB  {used:%Y-%m-%d %H:%M}  {content[:60]}"
    )


def listed() -> Report:
    entries = _entries() + _abandoned()
    return Report(
        {"folder": str(cache.cache_folder()), "entries": entries}, [*map(_line, entries), f"{_total(entries)}."]
    )


def prune(days: float) -> Report:
    def is_old(entry: _Entry) -> bool:
        return time.time() - entry["last_used"] >= days * 24 * 3600

    old = list(filter(is_old, _entries()))
    for path in (Path(entry["path"]) for entry in old):
        with cache.locked(path):
            (path / cache.ENTRY).unlink()  # First, so that no one takes what is left for a whole entry.
            shutil.rmtree(path)
    dead = [entry for entry in _abandoned() if is_old(entry) or scratch.is_from_this_host(Path(entry["path"]))]
    for entry in dead:
        scratch.remove(Path(entry["path"]))
    return Report({"deleted": old + dead}, [f"Deleted {_total(old + dead)}."])
