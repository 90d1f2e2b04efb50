"""Images that are files of their own."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image

from feedline.core import timing
from feedline.core.batch import Batch, Indices, Rows
from feedline.core.errors import locate
from feedline.core.indexed import Planning, SlowPath, Traits
from feedline.core.keys import RandomKey
from feedline.core.memory import buffers
from feedline.imaging.chain import Chain
from feedline.imaging.images import Images, names
from feedline.imaging.program import Kind
from feedline.imaging.renderer import STAGING_BYTES, Renderer, load_kernels
from feedline.imaging.steps import Transform
from feedline.kernels import files
from feedline.storage.paths import PathList

_PNG_COLOUR_TYPE = 25  # Its offset in the file.
_IN_COLOUR = 2  # A bit of the colour type.
_PROBES = 32


class Paths(Protocol):
    """A `PathList`, or paths that are read where they lie."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> str | os.PathLike[str]: ...

    def identity(self) -> list[bytes]: ...


def load_image(path: str, mode: str, exif: bool) -> Image.Image:
    """One file as a PIL image, with the pixels that a batch of `ImageFiles` starts from."""
    images = ImageFiles(PathList([os.fspath(path)]), None, Planning(), channels=1 if mode == "L" else 3, exif=exif)
    return images.take(np.zeros(1, np.int64), RandomKey(0, range(1))).rows()[0]


def all_grey(paths: PathList) -> bool:
    """Whether no file is in colour. One that cannot be read raises when it is loaded, not here."""
    for index in range(len(paths)):
        with contextlib.suppress(OSError, Image.DecompressionBombError), open(paths[index], "rb", 0) as file:
            start = file.read(_PNG_COLOUR_TYPE + 1)
            if start.startswith(b"\x89PNG") and len(start) > _PNG_COLOUR_TYPE:  # Ten times as fast as asking Pillow.
                if start[_PNG_COLOUR_TYPE] & _IN_COLOUR:
                    return False
            elif Image.getmodebase(Image.open(file).mode) != "L":
                return False
    return True


def render_files(renderer: Renderer, paths: PathList, indices: Indices, start: int, stop: int, exif: bool) -> None:
    """Read, decode and render the files `indices[start:stop]`, a staging buffer at a time."""
    staging = buffers.empty((STAGING_BYTES,), np.uint8)
    spans = np.empty((stop - start, 2), np.int64)
    while start < stop:
        wanted = paths.names, paths.starts, indices[start:stop], staging, spans
        count = timing.stage("reading files", files.read_files, *wanted) if files.NATIVE else 0
        if count == 0:  # The file is larger than the staging buffer, or Python has an error to raise.
            data = np.frombuffer(Path(paths[int(indices[start])]).read_bytes(), np.uint8)
            spans[0] = buffers.address_of(data), len(data)
            count = 1
        renderer.render_encoded(start, spans[:count], exif)
        start += count


class ImageFiles(Images):
    """Image files under a transform. With `exif`, photos are turned upright first."""

    def __init__(
        self,
        paths: Paths,
        transform: Transform | None,
        planning: Planning,
        *,
        kind: Kind = "pil",
        channels: int = 3,
        exif: bool = True,
    ) -> None:
        self.paths, self.exif = paths, exif
        # A few paths tell whether the cache is worth keeping. Each image in it is checked against its file anyway.
        probes = [paths[index] for index in range(0, len(paths), len(paths) // _PROBES + 1)]
        super().__init__(transform, planning, (len(paths), probes, exif, type(self), kind), kind, channels)

    def __len__(self) -> int:
        return len(self.paths)

    def identity(self) -> list[object]:
        return [*self.paths.identity()]

    def _name(self, index: int) -> str:
        return f"in the image {self.paths[index]}"

    def _packed(self, indices: Indices) -> tuple[PathList, Indices]:
        """These files' paths as the kernels read them, and their numbers there."""
        if isinstance(self.paths, PathList):
            return self.paths, indices
        return PathList([os.fsdecode(self.paths[index]) for index in indices.tolist()]), np.arange(len(indices))

    def _stamps(self, indices: Indices) -> Indices:
        paths, numbers = self._packed(indices)
        return files.stamp_files(paths.names, paths.starts, numbers)

    def _read(self, renderer: Renderer, indices: Indices, start: int, stop: int) -> None:
        numbers = indices.copy()
        paths, numbers[start:stop] = self._packed(indices[start:stop])
        render_files(renderer, paths, numbers, start, stop, self.exif)


class LoadedFiles:
    """`transform(loader(path))`, for a loader of the user's."""

    def __init__(self, paths: Paths, transform: Transform | None, loader: Transform, planning: Planning) -> None:
        self.paths = paths
        self.chain = Chain(loader, transform)
        planning.watch(self.chain.is_current)
        if any(self.chain.steps):
            load_kernels()

    def __len__(self) -> int:
        return len(self.paths)

    def identity(self) -> list[object]:
        return [*self.paths.identity()]

    def traits(self) -> Traits:
        steps = self.chain.transforms
        advice = "runs file by file. Without loader=, files are decoded without the GIL, and cached."
        return Traits((f"image by image: {names(steps)}",), (SlowPath(f"the image loader {names(steps[:1])}", advice),))

    def one_by_one(self, indices: Indices, key: RandomKey) -> Iterator[object]:
        for path in map(self.paths.__getitem__, indices.tolist()):
            chain = self.chain if self.chain.is_current() else Chain(*self.chain.given)
            try:
                sample = chain.run(path)
            except Exception as error:
                raise locate(error, f"in the image {path}")
            yield sample

    def take(self, indices: Indices, key: RandomKey) -> Batch:
        return Rows(list(self.one_by_one(indices, key)))
