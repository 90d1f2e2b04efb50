"""One batch of images on its way through the kernels: encoded or decoded in, rendered out."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from feedline.core import timing
from feedline.core.batch import ArrayBatch, Batch, Indices, Rows
from feedline.core.errors import locate
from feedline.core.keys import RandomKey
from feedline.core.memory import buffers
from feedline.core.memory.arena import NO_ROOM, Room
from feedline.imaging.program import Program
from feedline.imaging.steps import wrap
from feedline.kernels import jpeg, ops, png
from feedline.kernels.decode import Pixels, decode, most_pixels
from feedline.kernels.draw import resolve_one
from feedline.kernels.render import render

Rendered = NDArray[np.uint8 | np.float32]
STAGING_BYTES = 1 << 20  # Files and pixels wait in groups of about this size, which stay in the processor's cache.


def resolve(
    records: ops.Records, seed: int, position: int, height: int, width: int, start: int = 0
) -> tuple[ops.Records, int, int]:
    """The moves that these steps make on an image of this size, and the size of the result."""
    moves = np.empty(ops.MOVES_PER_STEP * len(records) + 1, ops.MOVE)
    count, height, width = resolve_one(records, start, seed, position, height, width, moves)
    if count >= 0:
        return moves[:count], height, width
    step = records[-1 - count]
    if step["op"] == ops.RANDOM_CROP:
        wanted = f"a crop of {step['height']}x{step['width']}; resize it first, or pass pad_if_needed=True"
        raise ValueError(f"An image of {height}x{width} is too small for {wanted}")
    raise ValueError(
        f"Nothing is left of an image of {height}x{width} after it is resized, cropped or padded, "
        "or a side would reach 2**30 pixels"
    )


def as_sample(pixels: Rendered, program: Program) -> Image.Image | torch.Tensor:
    """One rendered image, as the program's last transform would have returned it."""
    if program.kind != "pil":
        return wrap(torch.from_numpy(pixels)) if program.wrapped else torch.from_numpy(pixels)
    size = pixels.shape[2], pixels.shape[1]
    if len(pixels) == 1:
        return Image.frombytes("L", size, pixels.data)
    return Image.frombytes("RGB", size, np.ascontiguousarray(pixels.swapaxes(0, 1)).data, "raw", "RGB;L")


class _Wrapped(ArrayBatch):
    """Images that are `tv_tensors.Image` one by one. Stacked, they are a plain tensor, as in torchvision."""

    def rows(self) -> list[torch.Tensor]:
        return [wrap(row) for row in super().rows()]

    def cut(self, start: int, stop: int) -> Batch:
        return _Wrapped(self.data[start:stop])

    def merge(self, parts: Sequence[Self], places: Sequence[Indices]) -> Batch | None:
        merged = super().merge(parts, places)
        return _Wrapped(merged.data) if isinstance(merged, ArrayBatch) else None


class Renderer:
    """Runs a program on the images of one batch, and writes the results to `out`.

    `views` says where the pixels of each image lie. They may be filled in any order, but a view owns nothing, so each
    must be rendered while its pixels are alive. `name` describes an image by its number, for error messages.
    """

    def __init__(self, program: Program, key: RandomKey, name: Callable[[int], str] | None = None) -> None:
        self.program = program
        self.records = program.records
        self.name = name
        self.seed, self.positions = key.seed, key.array()
        self.views = np.zeros(len(self.positions), ops.VIEW)
        self._cache = NO_ROOM, 0  # As `render` takes it.
        self.odd: dict[int, Rendered] = {}  # Results whose size is not that of the first.
        # What decodes the files that the kernels decline, from their number and content, in place of our own rules.
        self.decoder: Callable[[int, bytes], Pixels] | None = None
        self._open((0, 0) if program.size is None else program.size)

    def keep_in(self, room: Room, fixed: int) -> None:
        """From now on, cache the images whose views have a stamp, as they are after the first `fixed` steps."""
        self._cache = room, fixed

    def _open(self, size: tuple[int, int]) -> None:
        dtype = np.float32 if self.program.kind == "floats" else np.uint8
        self.out = buffers.empty((len(self.views), self.program.channels, *size), dtype)

    def _run_kernel(self, start: int, stop: int, out: Rendered) -> int:
        """Returns how many views stay pending, since their result has another size than `out` or a step refuses."""
        _, channels, height, width = out.shape
        target = buffers.address_of(out), channels, height, width
        views, positions = self.views[start:stop], self.positions[start:stop]
        arguments = views, positions, self.seed, self.records, self.program.normalization, target, self._cache
        return timing.stage("transforming images", render, *arguments)

    def _locate(self, error: Exception, number: int) -> Exception:
        return error if self.name is None else locate(error, self.name(number))

    def render(self, start: int, stop: int) -> None:
        """Render the views in this range that have pixels."""
        if not self._run_kernel(start, stop, self.out[start:]):
            return
        for number in (start + np.flatnonzero(self.views["address"][start:stop])).tolist():
            view = self.views[number]
            if not view["address"]:  # An earlier turn of this loop has rendered it.
                continue
            try:
                position, done = int(self.positions[number]), int(view["steps_done"])
                _, *size = resolve(self.records, self.seed, position, int(view["height"]), int(view["width"]), done)
            except ValueError as error:
                raise self._locate(error, number) from None
            if self.out.size == 0:  # The steps fix no size, so the first image does.
                self._open((size[0], size[1]))
                if not self._run_kernel(number, stop, self.out[number:]):
                    return
            else:
                out = np.empty((1, self.program.channels, *size), self.out.dtype)
                self._run_kernel(number, number + 1, out)
                self.odd[number] = out[0]

    def _fields(self) -> NDArray[np.int64]:
        """`views` as plain numbers, which are quicker to set. A row starts with address, shape and strides."""
        return self.views.view(np.int64).reshape(len(self.views), -1)

    def render_pixels(self, number: int, pixels: Pixels) -> None:
        place = (buffers.address_of(pixels), *pixels.shape, *pixels.strides)
        self._fields()[number, : len(place)] = place
        self.render(number, number + 1)

    def render_rows(self, images: NDArray[np.generic], indices: NDArray[np.int64]) -> None:
        """Render the whole batch from `images[indices]`, where they lie. The indices must be in range."""
        place = (buffers.address_of(images), *images.shape[1:], *images.strides[1:])
        fields = self._fields()
        fields[:, : len(place)] = place
        fields[:, 0] += indices * images.strides[0]
        self.render(0, len(indices))

    def _decode(
        self, is_png: bool, start: int, spans: NDArray[np.int64], staging: NDArray[np.uint8], exif: bool
    ) -> tuple[int, int]:
        if is_png:
            return png.decode_pngs(spans, staging, self.views[start:], most_pixels())
        options = jpeg.INTERFACE, exif, self._cache[0] != NO_ROOM
        draws = self.records, self.seed, self.positions[start:]
        return jpeg.decode_jpegs(spans, staging, self.views[start:], most_pixels(), options, draws)

    def _render_by_kernel(self, is_png: bool, start: int, spans: NDArray[np.int64], exif: bool) -> None:
        """Render the files that one kernel takes, a staging buffer at a time, and clear their addresses."""
        first, size = 0, STAGING_BYTES
        while first < len(spans):
            staging = buffers.empty((size,), np.uint8)
            count, needed = timing.stage("decoding", self._decode, is_png, start + first, spans[first:], staging, exif)
            self.render(start + first, start + first + count)
            first += count
            size = max(needed, STAGING_BYTES)
            del staging  # So that the next turn leases the same slot.

    def _render_by_pillow(self, number: int, data: bytes, exif: bool) -> None:
        try:
            if self.decoder is None:
                pixels = timing.stage("decoding", decode, data, exif)
            else:
                pixels = timing.stage("decoding", self.decoder, number, data)
        except Exception as error:
            raise self._locate(error, number)
        self.render_pixels(number, pixels)

    def render_encoded(self, start: int, spans: NDArray[np.int64], exif: bool) -> None:
        """Decode and render files in a row. `spans` has the address and size of each, and is used up."""
        address, size = spans[0].tolist()
        pngs_first = bool(size) and ctypes.string_at(address, 1) == b"\x89"  # The others are most likely the same.
        for is_png in (pngs_first, not pngs_first):
            if (png.fallback() if is_png else jpeg.fallback()) is None:
                self._render_by_kernel(is_png, start, spans, exif)
                if not spans[:, 0].any():
                    return
        for number in np.flatnonzero(spans[:, 0]).tolist():
            self._render_by_pillow(start + number, ctypes.string_at(*spans[number].tolist()), exif)

    def finish(self) -> Batch:
        """The results, once every view has been rendered. They are one array unless they are PIL images or ragged."""
        if self.odd or self.program.kind == "pil":
            return Rows([as_sample(self.odd.get(number, row), self.program) for number, row in enumerate(self.out)])
        return _Wrapped(self.out) if self.program.wrapped else ArrayBatch(self.out)


@functools.cache
def load_kernels() -> None:
    """Load the kernels now, so that forked workers inherit them instead of each loading its own in each epoch."""
    renderer = Renderer(Program("bytes", 1), RandomKey(0, range(1)))
    renderer.render_pixels(0, np.zeros((1, 1, 1), np.uint8))
