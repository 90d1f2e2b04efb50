"""Replace files so that a process killed at any moment leaves the old ones or the new ones, never a mix."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from filelock import FileLock

_STAGING, _COMMITTED, _MANIFEST = ".saving", ".saved", "manifest.json"


@contextlib.contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """A path to write. It takes the place of `path` if the block ends well."""
    path = path.resolve()
    if path.exists() and not path.is_file():  # A pipe or a device.
        yield path
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.urandom(4).hex()}.{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class Committed:
    """A folder as its last complete save has it, even if that was killed while moving its files into place."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._pending = folder, folder / _COMMITTED
        manifest = self._pending / _MANIFEST
        self._manifest = json.loads(manifest.read_text()) if manifest.exists() else {"new": [], "old": []}

    def locate(self, name: str) -> Path:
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
        shutil.rmtree(self._pending, ignore_errors=True)


@contextlib.contextmanager
def replacing(folder: Path, old_files: Callable[[Committed], Iterable[str]], last: Sequence[str]) -> Iterator[Path]:
    """A folder to fill. If the block ends well, its files take the place of the `old_files` in `folder`.

    One rename commits the save. The files named `last` go first and come last, so other readers never see a mix either.
    """
    folder.mkdir(parents=True, exist_ok=True)
    staging = folder / _STAGING
    with FileLock(folder / ".lock"):
        Committed(folder).settle()
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            yield staging
            new = [file.relative_to(staging) for file in staging.rglob("*") if file.is_file()]
            new.sort(key=lambda file: last.index(file.name) if file.name in last else -1)
            current = Committed(folder)
            old = [name for name in old_files(current) if current.exists(name)]
            (staging / _MANIFEST).write_text(json.dumps({"new": list(map(str, new)), "old": old}))
            staging.rename(folder / _COMMITTED)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        Committed(folder).settle()
