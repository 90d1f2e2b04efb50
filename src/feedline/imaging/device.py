"""Images that are rendered on the device: from its cache, from its decoder, or from pixels that the CPU has made."""

from __future__ import annotations

import ctypes
import dataclasses
import importlib
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.core import buffers
from feedline.core.batch import Batch, Column, Indices
from feedline.core.destination import Destination, Untoned
from feedline.core.errors import locate, missing_extra
from feedline.core.keys import RandomKey
from feedline.imaging.canvas import Canvas, resolve
from feedline.imaging.program import Program
from feedline.kernels import ops, placing

Views = NDArray[Any]
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly over [0, 1), for any run of indices.


def gpu_module(name: str) -> Any:
    try:
        return importlib.import_module(f"feedline.kernels.{name}")
    except ImportError as error:
        raise missing_extra("cuda", error) from error


class Toned(Column):
    """Bytes that become floats once they are on the device."""

    def __init__(self, data: Any, tone: Any) -> None:
        super().__init__(data)
        self.tone = tuple(map(tuple, np.asarray(tone).tolist()))

    def collate(self) -> Untoned:
        return Untoned(super().collate(), self.tone)

    def rows(self) -> list[Any]:
        return list(self.collate().finished())

    def cut(self, start: int, stop: int) -> Batch:
        return Toned(self.data[start:stop], self.tone)

    def merge(self, parts: Sequence[Any], places: Sequence[Indices]) -> Batch | None:
        merged = super().merge(parts, places) if all(part.tone == self.tone for part in parts) else None
        return Toned(merged.data, self.tone) if isinstance(merged, Column) else None


def as_bytes(program: Program, done: int | None = None) -> Program:
    """Its first `done` steps, or all, with pixels that stay bytes."""
    size = program.size if done in (None, len(program.steps)) else None
    return dataclasses.replace(program, kind="bytes", steps=program.steps[:done], size=size, wrapped=False)


def can_render(program: Program, done: int) -> bool:
    return program.kind != "pil" and program.size is not None and placing.fits(program.steps[done:])


def render(program: Program, views: Views, key: RandomKey, device: torch.device, name: Callable[[int], str]) -> Batch:
    """The views must be of the device's memory."""
    assert program.size is not None
    table, positions = np.empty((len(views), placing.WIDTH), np.int64), key.array()
    if (bad := placing.place(views, positions, key.seed, program.records, table)) >= 0:
        try:
            sizes = (int(views[bad][field]) for field in ("height", "width", "steps_done"))
            resolve(program.records, key.seed, int(positions[bad]), *sizes)
        except ValueError as error:
            raise locate(error, name(bad)) from None
    floats, steps = program.kind == "floats", program.steps[views["steps_done"].min() :]
    cubic = any(step.op in (ops.RESIZE, ops.RESIZED_CROP) and step.method == ops.BICUBIC for step in steps)
    constants = np.concatenate([np.resize(program.tone, (3, 3)), program.records["fill"], [[0] * 3]], dtype=np.float32)
    tone, fills = torch.from_numpy(constants).to(device).split([3, len(constants) - 3])
    shape = len(views), program.channels, *program.size
    out = torch.empty(shape, dtype=torch.float32 if floats else torch.uint8, device=device)
    gpu_module("gpu").render(torch.from_numpy(table).to(device), fills, tone, cubic, out)
    return Column(out)


def views_of_rows(images: torch.Tensor, indices: Indices, done: int) -> Views:
    """`images` is shaped (images, height, width) or (images, height, width, 3)."""
    planes = images[:, None] if images.ndim == 3 else images.permute(0, 3, 1, 2)
    views = np.full(len(indices), np.array((0, *planes.shape[1:], *planes.stride()[1:], done, 0, 0), ops.VIEW))
    views["address"] = planes.data_ptr() + indices * planes.stride(0)
    return views


class Shelf:
    """Decoded images in the device's memory, first come first served. The table stays on the host."""

    def __init__(self, destination: Destination, length: int) -> None:
        self._destination, self._views = destination, np.zeros(length, ops.VIEW)
        self.hits = self.misses = 0
        self._blobs: list[torch.Tensor] = []
        self._lock = threading.Lock()
        weakref.finalize(self, lambda blobs: destination.release(sum(map(len, blobs))), self._blobs)

    def look_up(self, indices: Indices, stamps: Indices) -> Views:
        """One that is not there, or has changed, has no address."""
        with self._lock:
            views = self._views[indices]
            views["address"] *= views["stamp"] == stamps
            found = int(np.count_nonzero(views["address"]))
            self.hits, self.misses = self.hits + found, self.misses + len(views) - found
        return views

    def keep(self, indices: Indices, stamps: Indices, views: Views, blob: torch.Tensor) -> None:
        """The blob may still be in the making, since all who read it come later on the same stream."""
        if stamps.any() and self._destination.reserve(len(blob)):
            views["stamp"] = stamps
            with self._lock:
                self._blobs.append(blob)
                self._views[indices[stamps != 0]] = views[stamps != 0]


class _Files:
    """Stands in for a canvas, and keeps the encoded files that it is given."""

    def __init__(self) -> None:
        self.files: list[np.ndarray] = []
        self.exif = True

    def paint_encoded(self, start: int, spans: NDArray[np.int64], exif: bool) -> None:
        self.files += [np.frombuffer(ctypes.string_at(*span), np.uint8) for span in spans.tolist()]
        self.exif = exif


def _upright(height: int, width: int, orientation: int) -> tuple[int, ...]:
    """The view of rows of RGB pixels under an EXIF orientation, with an offset for its address."""
    down, across = 3 * width, 3
    if orientation >= 5:
        height, width, down, across = width, height, across, down
    up, back = orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)
    corner = up * (height - 1) * down + back * (width - 1) * across
    return corner, 3, height, width, 1, -down if up else down, -across if back else across, 0, 0, 0


def _joined(parts: list[Any], views: list[tuple[int, ...]], device: torch.device) -> tuple[torch.Tensor, Views]:
    """Dense images as one blob on the device, and their views of it."""
    if isinstance(parts[0], torch.Tensor):
        blob = torch.cat([part.reshape(-1) for part in parts])
    else:
        staged = buffers.empty((sum(part.size for part in parts),), np.uint8)
        blob = torch.from_numpy(np.concatenate([part.ravel() for part in parts], out=staged)).to(device, copy=True)
    placed, sizes = np.array(views, ops.VIEW), np.array([np.prod(part.shape) for part in parts])
    placed["address"] += blob.data_ptr() + sizes.cumsum() - sizes
    return blob, placed


class DeviceImages:
    """The CPU makes the steps before `done` for the images that it decodes: the fixed ones for a cache, else all."""

    def __init__(self, images: Any, destination: Destination, shelf: Shelf | None) -> None:
        self._images, self._destination, self._shelf = images, destination, shelf
        program = images.program
        self._done = len(program.steps) if shelf is None else program.fixed
        self.decodes = bool(destination.share) and can_render(program, 0) and (shelf is None or not self._done)

    def _decode(self, indices: Indices, hardware: bool) -> tuple[Indices, list[Any], list[Any]]:
        """Which of them the device could decode, their pixels, and their views."""
        encoded = _Files()
        self._images._read(encoded, indices, 0, len(indices))
        results = gpu_module("gpu_decode").decode(encoded.files, self._destination.device, hardware)
        good = [result for result in results if result is not None]
        views = [_upright(pixels.shape[0], pixels.shape[1], turn if encoded.exif else 1) for pixels, turn in good]
        return np.flatnonzero([result is not None for result in results]), [pixels for pixels, _ in good], views

    def _on_host(self, indices: Indices, key: RandomKey) -> tuple[list[Any], list[Any]]:
        program, pixels = as_bytes(self._images.program, self._done), []
        token = buffers.current_pool.set(buffers.current_pool.get() if program.size else None)
        try:  # A canvas is as large as its first image times its count, so images of unknown sizes go one by one.
            for part in np.array_split(np.arange(len(indices)), 1 if program.size else len(indices)):
                canvas = Canvas(program, key.select(part), lambda n, part=part: self._images._name(indices[part[n]]))  # type: ignore[misc]
                self._images._paint(canvas, indices[part])
                pixels += list(canvas.out)
        finally:
            buffers.current_pool.reset(token)
        return pixels, [(0, *image.shape, *image.strides, self._done, 0, 0) for image in pixels]

    def take(self, indices: Indices, key: RandomKey) -> Batch:
        device, shelf, blobs = self._destination.device, self._shelf, []
        stamps = self._images._stamps(indices) if shelf else np.zeros_like(indices)
        views = shelf.look_up(indices, stamps) if shelf else np.zeros(len(indices), ops.VIEW)

        def add(places: Indices, parts: list[Any], their_views: list[Any]) -> None:
            blob, views[places] = _joined(parts, their_views, device)
            blobs.append(blob)
            if shelf:
                shelf.keep(indices[places], stamps[places], views[places], blob)

        if self.decodes:
            lots = indices * _GOLDEN % 1 / self._destination.share
            hardware = lots < gpu_module("gpu_decode").HARDWARE_SHARE
            for engine, chosen in ((True, hardware), (False, ~hardware & (lots < 1))):
                if len(places := np.flatnonzero(chosen & (views["address"] == 0))):
                    decoded, *made = self._decode(indices[places], engine)
                    if len(decoded):
                        add(places[decoded], *made)
        if len(places := np.flatnonzero(views["address"] == 0)):
            add(places, *self._on_host(indices[places], key.select(places)))
        return render(self._images.program, views, key, device, lambda n: self._images._name(int(indices[n])))
