"""WebDataset shards: tar files in which neighbours that share a name up to its first dot are one sample."""

from __future__ import annotations

import io
import json
import posixpath
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.storage.files import AUDIO, IMAGES, DataFile
from feedline.storage.folders import is_litter
from feedline.storage.limits import check_size
from feedline.storage.types import array_of

_BLOCK_BYTES, _BLOCK_ROWS = 4 << 20, 1000
_MEDIA = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_FEATURES = dict.fromkeys(IMAGES, "Image") | dict.fromkeys(AUDIO, "Audio")
_DECODERS: dict[str, Callable[[bytes], object]] = {
    "json": json.loads,
    "npy": lambda data: np.load(io.BytesIO(data), allow_pickle=False).tolist(),
    **dict.fromkeys(("txt", "text", "transcript"), bytes.decode),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), int),
}


class _Forward:
    """What `tarfile` needs, over a stream that cannot seek."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._position, self.last = stream, 0, b""

    def read(self, size: int) -> bytes:
        self.last = self._stream.read(size)
        self._position += len(self.last)
        return self.last

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        while self._position < position and self.read(min(position - self._position, _BLOCK_BYTES)):
            pass


class _Sample(NamedTuple):
    start: int
    key: str
    files: dict[str, bytes]  # By extension.

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.files.values()))


def _samples(file: DataFile, start: int) -> Iterator[_Sample]:
    with file.open(start) as stream:
        source, sample = _Forward(stream), _Sample(start, "", {})
        try:
            archive = tarfile.TarFile(fileobj=source)  # type: ignore[arg-type]
            while (member := archive.next()) is not None:
                archive.members.clear()  # type: ignore[attr-defined]
                folder, name = posixpath.split(member.name)
                stem, _, extension = name.partition(".")
                if not member.isfile() or not extension or is_litter(name) or "__MACOSX" in folder:
                    continue
                if (key := posixpath.join(folder, stem)) != sample.key:
                    if sample.files:
                        yield sample
                    sample = _Sample(start + member.offset, key, {})
                if extension.lower() in sample.files:
                    raise ValueError(f"{file} has {member.name} twice in a row.")
                check_size(member.size + sample.nbytes, f"The sample {key} of {file}")
                sample.files[extension.lower()] = source.read(member.size)
        except tarfile.TarError as error:
            raise ValueError(f"{file} is cut short or is not a tar file: {error}") from None
        if source.last != bytes(tarfile.BLOCKSIZE):  # `tarfile` takes a damaged header for the end.
            raise ValueError(f"{file} is cut short or damaged at byte {start + source.tell()}.")
        if sample.files:
            yield sample


def _cell(data: bytes | None, path: str, media: bool, file: DataFile) -> object:
    if media:
        return {"bytes": data, "path": path} if data else None
    try:
        return None if data is None else _DECODERS.get(path.rpartition(".")[2], bytes)(data)
    except ValueError as error:
        raise ValueError(f"Cannot read {path} in {file}: {error}") from None


def _table(samples: list[_Sample], file: DataFile) -> pa.Table:
    columns, features = dict[str, pa.Array](), dict[str, dict[str, str]]()
    for name in dict.fromkeys(name for _, _, files in samples for name in files):
        extension = "." + name.rpartition(".")[2]
        media = _FEATURES.get(extension)
        cells = [_cell(files.get(name), f"{key}.{name}", bool(media), file) for _, key, files in samples]
        columns[name] = pa.array(cells, _MEDIA) if media else array_of(cells, f"column {name!r} of {file}")
        if media:
            features[name] = {"_type": media}
    columns |= {"__key__": [key for _, key, _ in samples], "__url__": [str(file)] * len(samples)}
    return pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})


@dataclass
class WebDatasetReader:
    """A file that is not text, JSON, a class, an array, an image or a sound stays bytes. Pickles are never loaded."""

    def blocks(self, file: DataFile) -> Iterator[pa.Table]:
        return (table for table, _ in self.resume(file, None))

    def resume(self, file: DataFile, start: int | None) -> Iterator[tuple[pa.Table, int]]:
        samples, size = [], 0
        for sample in _samples(file, start or 0):
            samples.append(sample)
            size += sample.nbytes
            if size >= _BLOCK_BYTES or len(samples) >= _BLOCK_ROWS:
                yield _table(samples, file), samples[0].start
                samples, size = [], 0
        if samples:
            yield _table(samples, file), samples[0].start
