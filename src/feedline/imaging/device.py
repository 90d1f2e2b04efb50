"""Images that are rendered on the device: from its cache, from its decoder, or from pixels that the CPU has made."""

from __future__ import annotations

import ctypes
import dataclasses
import importlib
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from feedline.core.batch import Array, ArrayBatch, Batch, Indices
from feedline.core.destination import Destination, Unnormalized
from feedline.core.errors import locate, missing_extra
from feedline.core.keys import RandomKey
from feedline.core.memory import buffers
from feedline.imaging.program import Program
from feedline.imaging.renderer import Renderer, resolve
from feedline.kernels import ops, placing

if TYPE_CHECKING:
    from feedline.imaging.images import Images

Views = ops.Records
_View = tuple[int, ...]  # The fields of one of them.
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly over [0, 1), for any run of indices.


def gpu_module(name: str) -> ModuleType:
    """A module of kernels that needs the `cuda` extra."""
    try:
        return importlib.import_module(f"feedline.kernels.{name}")
    except ImportError as error:
        raise missing_extra("cuda", error) from error


class UnnormalizedBatch(ArrayBatch):
    """Bytes that become floats once they are on the device."""

    def __init__(self, data: Array, normalization: ArrayLike) -> None:
        super().__init__(data)
        self.normalization = tuple(map(tuple, np.asarray(normalization).tolist()))

    def collate(self) -> Unnormalized:
        return Unnormalized(super().collate(), self.normalization)

    def rows(self) -> list[torch.Tensor]:
        return list(self.collate().finished())

    def cut(self, start: int, stop: int) -> Batch:
        return UnnormalizedBatch(self.data[start:stop], self.normalization)

    def merge(self, parts: Sequence[Self], places: Sequence[Indices]) -> Batch | None:
        alike = all(part.normalization == self.normalization for part in parts)
        merged = super().merge(parts, places) if alike else None
        return UnnormalizedBatch(merged.data, self.normalization) if isinstance(merged, ArrayBatch) else None


def as_bytes(program: Program, done: int | None = None) -> Program:
    """The program of the first `done` steps, or of all, with pixels that stay bytes."""
    size = program.size if done in (None, len(program.steps)) else None
    return dataclasses.replace(program, kind="bytes", steps=program.steps[:done], size=size, wrapped=False)


def can_render(program: Program, done: int) -> bool:
    """Whether the GPU kernel can run the steps after the first `done`: one resize at most, and no padding before it."""
    resized = False
    fills: set[tuple[float, ...]] = set()  # A row of `placing` has room for one.
    for step in program.steps[done:]:
        if step.op in ops.RESIZES:
            if resized or fills or step.method not in (ops.BILINEAR, ops.BICUBIC):
                return False
            resized = True
        elif step.op in (ops.PAD, ops.CENTER_CROP) or (step.op == ops.RANDOM_CROP and any(step.args)):
            if step.method != ops.CONSTANT:
                return False
            fills.add(step.fill)
        elif step.op not in (ops.RANDOM_CROP, ops.HFLIP, ops.VFLIP):
            return False
    return program.kind != "pil" and program.size is not None and len(fills) <= 1


def _normalization_and_fills(program: Program, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Both in one copy. The kernel loads a fill even where nothing is padded, so there is always a spare one."""
    normalization = np.resize(program.normalization, (3, 3))
    both = np.concatenate([normalization, program.records["fill"], np.zeros((1, 3))], dtype=np.float32)
    sent = torch.from_numpy(both).to(device)
    return sent[: len(normalization)], sent[len(normalization) :]


def render(program: Program, views: Views, key: RandomKey, device: torch.device, name: Callable[[int], str]) -> Batch:
    """Run a program on the device. The views must be of its memory, whose owners must live until this returns."""
    assert program.size is not None
    positions = key.array()
    table = np.empty((len(views), placing.WIDTH), np.int64)
    if (bad := placing.place(views, positions, key.seed, program.records, table)) >= 0:
        height, width, done = (int(views[field][bad]) for field in ("height", "width", "steps_done"))
        try:  # This raises the error that the CPU gives for an image that a step cannot take.
            resolve(program.records, key.seed, int(positions[bad]), height, width, done)
        except ValueError as error:
            raise locate(error, name(bad)) from None
    steps = program.steps[views["steps_done"].min() :]
    cubic = any(step.op in ops.RESIZES and step.method == ops.BICUBIC for step in steps)
    normalization, fills = _normalization_and_fills(program, device)
    dtype = torch.float32 if program.kind == "floats" else torch.uint8
    out = torch.empty((len(views), program.channels, *program.size), dtype=dtype, device=device)
    gpu_module("gpu").render(torch.from_numpy(table).to(device), fills, normalization, cubic, out)
    return ArrayBatch(out)


def _view(offset: int, shape: Sequence[int], strides: Sequence[int], done: int) -> _View:
    """The fields of an `ops.VIEW` with no stamp. The address of its blob is still to be added to the `offset`."""
    return offset, *shape, *strides, done, 0, 0


def views_of_rows(images: torch.Tensor, indices: Indices, done: int) -> Views:
    """`images` is shaped (images, height, width) or (images, height, width, 3)."""
    planes = images[:, None] if images.ndim == 3 else images.permute(0, 3, 1, 2)
    views = np.full(len(indices), np.array(_view(0, planes.shape[1:], planes.stride()[1:], done), ops.VIEW))
    views["address"] = planes.data_ptr() + indices * planes.stride(0)
    return views


class DeviceCache:
    """Decoded images in the device's memory, first come first served. The table stays on the host."""

    def __init__(self, destination: Destination, length: int) -> None:
        self._destination = destination
        self._views = np.zeros(length, ops.VIEW)
        self.hits = self.misses = 0
        self._blobs: list[torch.Tensor] = []
        self._lock = threading.Lock()
        weakref.finalize(self, lambda blobs: destination.release(sum(map(len, blobs))), self._blobs)

    def look_up(self, indices: Indices, stamps: Indices) -> Views:
        """The views of these images. One that is not here, or whose file has changed, has the address 0."""
        with self._lock:
            views = self._views[indices]
            views["address"][views["stamp"] != stamps] = 0
            found = int(np.count_nonzero(views["address"]))
            self.hits += found
            self.misses += len(views) - found
        return views

    def keep(self, indices: Indices, stamps: Indices, views: Views, blob: torch.Tensor) -> None:
        """Cache the images in `blob` if they fit. It need not be filled yet, since readers use the same stream."""
        if stamps.any() and self._destination.reserve(len(blob)):
            views["stamp"] = stamps
            with self._lock:
                self._blobs.append(blob)
                self._views[indices[stamps != 0]] = views[stamps != 0]


class _Files(Renderer):
    """Stands in for a renderer, and keeps the encoded files that it is given."""

    def __init__(self) -> None:
        self.files: list[NDArray[np.uint8]] = []
        self.exif = True

    def render_encoded(self, start: int, spans: NDArray[np.int64], exif: bool) -> None:
        self.files += [np.frombuffer(ctypes.string_at(*span), np.uint8) for span in spans.tolist()]
        self.exif = exif


def _upright(height: int, width: int, orientation: int) -> _View:
    """The view of rows of RGB pixels under an EXIF orientation, as `jpeg._decode_window` makes it."""
    down, across = 3 * width, 3
    if orientation >= 5:
        height, width, down, across = width, height, across, down
    up, back = orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)
    corner = up * (height - 1) * down + back * (width - 1) * across
    return _view(corner, (3, height, width), (1, -down if up else down, -across if back else across), done=0)


def _joined(parts: Sequence[Array], views: list[_View], device: torch.device) -> tuple[torch.Tensor, Views]:
    """Dense images as one blob on the device, and their views of it."""
    sizes = np.array([math.prod(part.shape) for part in parts])
    if isinstance(parts[0], torch.Tensor):
        blob = torch.cat([part.reshape(-1) for part in parts if isinstance(part, torch.Tensor)])
    else:
        staged = buffers.empty((int(sizes.sum()),), np.uint8)
        np.concatenate([part.ravel() for part in parts], out=staged)
        blob = torch.from_numpy(staged).to(device, copy=True)  # It waits for the copy, so the lease may end.
    placed = np.array(views, ops.VIEW)
    placed["address"] += blob.data_ptr() + sizes.cumsum() - sizes
    return blob, placed


class DeviceImages:
    """Makes batches on the device, from its cache, from its JPEG decoder, or from images that the CPU has decoded.

    On those last ones the CPU also makes some steps: the leading fixed ones if there is a cache, and otherwise all.
    """

    def __init__(self, images: Images, destination: Destination, cache: DeviceCache | None) -> None:
        self._images, self._destination, self._cache = images, destination, cache
        program = images.program
        self._done = len(program.steps) if cache is None else program.fixed
        # A cache holds images after their fixed steps, and the decoder cannot make those.
        self.decodes = bool(destination.share) and can_render(program, 0) and (cache is None or not self._done)

    def _decode(self, indices: Indices, hardware: bool) -> tuple[Indices, list[torch.Tensor], list[_View]]:
        """Which of them the device could decode, their pixels, and their views."""
        encoded = _Files()
        self._images._read(encoded, indices, 0, len(indices))
        results = gpu_module("gpu_decode").decode(encoded.files, self._destination.device, hardware)
        good = [result for result in results if result is not None]
        views = [_upright(pixels.shape[0], pixels.shape[1], turn if encoded.exif else 1) for pixels, turn in good]
        return np.flatnonzero([result is not None for result in results]), [pixels for pixels, _ in good], views

    def _on_host(self, indices: Indices, key: RandomKey) -> tuple[Sequence[Array], list[_View]]:
        """Their pixels after the CPU's steps, and their views."""
        program = as_bytes(self._images.program, self._done)
        if program.size:
            pixels = list(self._images._rendered(program, indices, key).out)
        else:
            # A renderer is as large as its first image times its count, so images of unknown sizes go one by one,
            # and not into slots of every size that the pool would keep.
            singles = [slice(number, number + 1) for number in range(len(indices))]
            token = buffers.current_pool.set(None)
            try:
                pixels = [self._images._rendered(program, indices[one], key.select(one)).out[0] for one in singles]
            finally:
                buffers.current_pool.reset(token)
        return pixels, [_view(0, image.shape, image.strides, self._done) for image in pixels]

    def _shares(self, indices: Indices) -> list[tuple[bool, NDArray[np.bool_]]]:
        """For each of the device's decoders, whether it is the hardware one, and which images it gets."""
        if not self.decodes:
            return []
        lots = indices * _GOLDEN % 1 / self._destination.share  # By the index alone, since the decoders' pixels differ.
        hardware = lots < gpu_module("gpu_decode").HARDWARE_SHARE
        return [(True, hardware), (False, ~hardware & (lots < 1))]

    def take(self, indices: Indices, key: RandomKey) -> Batch:
        device, cache = self._destination.device, self._cache
        if cache is None:
            views = np.zeros(len(indices), ops.VIEW)
        else:
            stamps = self._images._stamps(indices)
            views = cache.look_up(indices, stamps)
        blobs = []  # Views own nothing. Once the kernel is launched, the order of the stream keeps the memory safe.

        def add(places: Indices, parts: Sequence[Array], their_views: list[_View]) -> None:
            blob, views[places] = _joined(parts, their_views, device)
            blobs.append(blob)
            if cache is not None:
                cache.keep(indices[places], stamps[places], views[places], blob)

        for hardware, chosen in self._shares(indices):
            if len(places := np.flatnonzero(chosen & (views["address"] == 0))):
                decoded, parts, their_views = self._decode(indices[places], hardware)
                if len(decoded):
                    add(places[decoded], parts, their_views)
        if len(places := np.flatnonzero(views["address"] == 0)):
            add(places, *self._on_host(indices[places], key.select(places)))
        return render(self._images.program, views, key, device, self._images._namer(indices))
