"""`cache list` and `cache prune`."""

from __future__ import annotations

import datetime
import json
import shutil
import time
from pathlib import Path
from typing import Any

from feedline.cli.report import Report
from feedline.storage import cache


def _entries() -> list[dict[str, Any]]:
    """The most recently used first. Whatever else is in the folder is not ours."""
    entries = []
    for note in cache.cache_folder().glob(f"{'[0-9a-f]' * 32}/{cache.ENTRY}"):
        size = sum(file.stat().st_size for file in note.parent.iterdir())
        columns = list(json.loads(note.read_text())["features"])
        entries.append({"path": str(note.parent), "bytes": size, "last_used": note.stat().st_mtime, "columns": columns})
    return sorted(entries, key=lambda entry: -entry["last_used"])


def _total(entries: list[dict[str, Any]]) -> str:
    size = sum(entry["bytes"] for entry in entries)
    return f"{len(entries):,} entries of {size / 1e6:,.1f} MB in {cache.cache_folder()}"


def listed() -> Report:
    entries = _entries()
    lines = [
        f"{Path(entry['path']).name[:12]}  {entry['bytes'] / 1e6:10,.1f} MB  "
        f"{datetime.datetime.fromtimestamp(entry['last_used']):%Y-%m-%d %H:%M}  {', '.join(entry['columns'])[:60]}"
        for entry in entries
    ]
    return Report({"folder": str(cache.cache_folder()), "entries": entries}, [*lines, f"{_total(entries)}."])


def prune(days: float) -> Report:
    old = [entry for entry in _entries() if time.time() - entry["last_used"] >= days * 24 * 3600]
    for path in (Path(entry["path"]) for entry in old):
        with cache.locked(path):
            (path / cache.ENTRY).unlink()  # First, so that no one takes what is left for a whole entry.
            shutil.rmtree(path)
    return Report({"deleted": old}, [f"Deleted {_total(old)}."])
