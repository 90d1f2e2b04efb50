"""Images that are files of their own."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from feedline.core import buffers, timing
from feedline.core.batch import Batch, Indices, Rows
from feedline.core.errors import locate
from feedline.core.indexed import Planning, Traits
from feedline.core.keys import RandomKey
from feedline.imaging.canvas import STAGING_BYTES, Canvas, load_kernels
from feedline.imaging.chain import run_chain
from feedline.imaging.images import Images, names
from feedline.imaging.program import Kind
from feedline.imaging.steps import flatten, read
from feedline.kernels import files
from feedline.storage.paths import PathList

_PNG_COLOUR_TYPE = 25  # Its offset in the file.
_IN_COLOUR = 2  # A bit of the colour type.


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


def paint_files(canvas: Canvas, paths: PathList, indices: Indices, start: int, stop: int, exif: bool) -> None:
    staging = buffers.empty((STAGING_BYTES,), np.uint8)
    spans = np.empty((stop - start, 2), np.int64)
    while start < stop:
        wanted = paths.names, paths.starts, indices[start:stop], staging, spans
        count = timing.stage("reading files", files.read_files, *wanted) if files.NATIVE else 0
        if count == 0:  # The file is larger than the staging buffer, or Python has an error to raise.
            data = np.frombuffer(Path(paths[int(indices[start])]).read_bytes(), np.uint8)
            spans[0] = buffers.address_of(data), len(data)
            count = 1
        canvas.paint_encoded(start, spans[:count], exif)
        start += count


class ImageFiles(Images):
    def __init__(
        self,
        paths: PathList,
        transform: Any,
        planning: Planning,
        *,
        kind: Kind = "pil",
        channels: int = 3,
        exif: bool = True,
    ) -> None:
        self.paths, self.exif = paths, exif
        super().__init__(transform, planning, (paths, exif), kind, channels)

    def __len__(self) -> int:
        return len(self.paths)

    def identity(self) -> list[Any]:
        return self.paths.identity()

    def _name(self, index: int) -> str:
        return f"in the image {self.paths[index]}"

    def _stamps(self, indices: Indices) -> Indices:
        return files.stamp_files(self.paths.names, self.paths.starts, indices)

    def _read(self, canvas: Canvas, indices: Indices, start: int, stop: int) -> None:
        paint_files(canvas, self.paths, indices, start, stop, self.exif)


class LoadedFiles:
    """`transform(loader(path))`, for a loader of the user's."""

    def __init__(self, paths: PathList, transform: Any, loader: Callable[[str], Any]) -> None:
        self.paths = paths
        self.steps = [loader, *flatten(transform)]
        self.chain = tuple(map(read, self.steps))
        if any(self.chain):
            load_kernels()

    def __len__(self) -> int:
        return len(self.paths)

    def identity(self) -> list[Any]:
        return self.paths.identity()

    def traits(self) -> Traits:
        return Traits((f"image by image: {names(self.steps)}",), (f"the image loader {names(self.steps[:1])}",))

    def take(self, indices: Indices, key: RandomKey) -> Batch:
        samples = []
        for path in map(self.paths.__getitem__, indices.tolist()):
            try:
                samples.append(run_chain(self.steps, path, self.chain))
            except Exception as error:
                raise locate(error, f"in the image {path}")
        return Rows(samples)
