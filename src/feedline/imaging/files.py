"""Image files as an indexed source: from the cache or from the disk, straight to the batch buffer."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from feedline.core import buffers
from feedline.core.batch import Batch, Indices, Rows
from feedline.core.errors import locate
from feedline.core.indexed import Planning, Traits, in_range
from feedline.core.keys import RandomKey
from feedline.imaging.canvas import STAGING_BYTES, Canvas, load_kernels
from feedline.imaging.chain import run_chain
from feedline.imaging.program import Kind, fuse
from feedline.imaging.steps import Step, flatten, read
from feedline.kernels import files, ops, shelf
from feedline.storage.paths import PathList

_PIECE = 16  # Images rendered at once for a step that is called one by one, if their size is known.


def _names(transforms: list[Any]) -> str:
    return ", ".join(getattr(step, "__name__", type(step).__name__) for step in transforms)


def load_image(path: str, mode: str, exif: bool) -> Image.Image:
    """One file as a PIL image, with the pixels that a batch of `ImageFiles` starts from."""
    images = ImageFiles(PathList([os.fspath(path)]), None, Planning(), channels=len(mode), exif=exif)
    return images.take(np.zeros(1, np.int64), RandomKey(0, range(1))).rows()[0]


def all_grey(paths: PathList) -> bool:
    """Whether no file is in colour. One that cannot be read raises when it is loaded, not here."""
    for index in range(len(paths)):
        with contextlib.suppress(OSError, Image.DecompressionBombError), open(paths[index], "rb", 0) as file:
            start = file.read(26)
            if start.startswith(b"\x89PNG") and len(start) == 26:  # Ten times as fast as asking Pillow.
                if start[25] & 2:
                    return False
            elif Image.getmodebase(Image.open(file).mode) != "L":
                return False
    return True


class ImageFiles:
    """`transform(image)` for each of `paths`.

    The first transform is given a `kind` of image with `channels` channels, or whatever `loader(path)` returns.
    """

    def __init__(
        self,
        paths: PathList,
        transform: Any,
        planning: Planning,
        *,
        kind: Kind = "pil",
        channels: int = 3,
        exif: bool = True,
        loader: Callable[[str], Any] | None = None,
    ) -> None:
        self.paths, self.exif, self.loader = paths, exif, loader
        transforms = flatten(transform)
        chain = tuple(map(read, transforms))
        opening = (Step(ops.GREY, args=(1,)),) if channels == 1 else ()
        self.program = fuse((opening, *(chain if loader is None else ())), kind, 3)
        done = self.program.length - 1
        self.fused, self.rest, self.rest_chain = _names(transforms[:done]), transforms[done:], chain[done:]

        load_kernels()
        self.arena, self.table = planning.arena, 0
        if self.arena is not None and loader is None:
            cached = (paths, exif, self.program.steps[: self.program.fixed])
            self.table = planning.keep(cached, self._reserve_table, cached=True)

    def _reserve_table(self) -> int:
        assert self.arena is not None
        self.arena.open()
        return shelf.reserve(self.arena.address, self.arena.limit(), 8 * len(self.paths))

    def __len__(self) -> int:
        return len(self.paths)

    def traits(self) -> Traits:
        notes = []
        user_code = [f"the transform {_names(self.rest[:1])}"] if self.rest else []
        if self.loader is None:
            notes.append(f"image files, fused: {', '.join(filter(None, ['decode', self.fused]))}")
        else:
            user_code.insert(0, f"the image loader {_names([self.loader])}")
        if self.rest:
            notes.append(f"image by image: {_names(self.rest)}")
        return Traits(tuple(notes), tuple(user_code), sample_bytes=1 << 20, draws=bool(self.program.random))

    def identity(self) -> list[Any]:
        return ["image files", *self.paths.identity()]

    def take(self, indices: Indices, key: RandomKey) -> Batch:
        indices = in_range(indices, len(self.paths))
        if self.loader is None and not self.rest:
            return self._render(indices, key)
        samples = []
        piece = _PIECE if self.program.size else 1  # Whole photos are too large to hold a batch of.
        for start in range(0, len(indices), piece):
            part = slice(start, start + piece)
            images = [None] if self.loader else self._render(indices[part], key.select(part)).rows()
            for index, image in zip(indices[part].tolist(), images, strict=True):
                try:
                    image = self.loader(self.paths[index]) if self.loader else image
                    samples.append(run_chain(self.rest, image, self.rest_chain))
                except Exception as error:
                    raise locate(error, self._name(index))
        return Rows(samples)

    def _name(self, index: int) -> str:
        return f"in the image {self.paths[index]}"

    def _render(self, indices: Indices, key: RandomKey) -> Batch:
        canvas = Canvas(self.program, key, lambda number: self._name(int(indices[number])))
        if not self.table:
            self._read(canvas, indices, 0, len(indices))
            return canvas.finish()
        assert self.arena is not None
        stamps = files.stamp_files(self.paths.names, self.paths.starts, indices)
        misses = shelf.look_up(self.arena.address, self.table, indices, stamps, canvas.views)
        if not misses:
            canvas.paint(0, len(indices))
            return canvas.finish()
        edges = np.flatnonzero(np.diff(canvas.views["address"] == 0, prepend=False, append=False))
        canvas.paint(0, len(indices))
        if not self.arena.full:
            canvas.cache = self.arena.address, self.arena.limit(), self.program.fixed
        for start, stop in edges.reshape(-1, 2).tolist():
            self._read(canvas, indices, start, stop)
        return canvas.finish()

    def _read(self, canvas: Canvas, indices: Indices, start: int, stop: int) -> None:
        staging, spans = buffers.empty((STAGING_BYTES,), np.uint8), np.empty((stop - start, 2), np.int64)
        while start < stop:
            count = 0
            if files.NATIVE:
                count = files.read_files(self.paths.names, self.paths.starts, indices[start:stop], staging, spans)
            if count == 0:  # The file is larger than the staging buffer, or Python has an error to raise.
                data, count = np.frombuffer(Path(self.paths[int(indices[start])]).read_bytes(), np.uint8), 1
                spans[0] = buffers.address_of(data), len(data)
            canvas.paint_encoded(start, spans[:count], self.exif)
            start += count
