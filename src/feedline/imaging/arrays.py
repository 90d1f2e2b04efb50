"""Images that are the rows of one array. The kernel reads them where they lie, so there is nothing to cache."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import torch

from feedline.core.batch import Array, Batch, Indices
from feedline.core.indexed import Planning
from feedline.core.keys import RandomKey
from feedline.imaging import device
from feedline.imaging.images import Transformed
from feedline.imaging.program import Program
from feedline.imaging.renderer import Renderer, resolve
from feedline.imaging.steps import Transform

_PROBES = 64  # Images that go into the identity.


def holds_images(data: Array) -> bool:
    """Whether `data` is bytes in memory, shaped (images, height, width) or (images, height, width, 3)."""
    if type(data) is torch.Tensor:
        dense = data.dtype is torch.uint8 and data.is_cpu and data.layout == torch.strided and not data.is_nested
    else:
        dense = type(data) in (np.ndarray, np.memmap) and data.dtype == np.uint8
    return dense and data.ndim >= 3 and data.shape[3:] in ((), (3,)) and 0 not in data.shape[1:]


@functools.lru_cache(maxsize=256)
def _sized(program: Program, height: int, width: int) -> Program:
    """No draw changes the size of a result, so images of one size fix it."""
    try:
        return dataclasses.replace(program, size=resolve(program.records, 0, 0, height, width)[1:])
    except ValueError:  # Rendering raises it again, and names the sample.
        return program


class ImageArray(Transformed):
    """`data` is an array or a tensor that `holds_images`. The first transform is given PIL images."""

    origin = "gather"

    def __init__(self, data: Array, transform: Transform | None, planning: Planning) -> None:
        super().__init__(transform, "pil", 1 if data.ndim == 3 else 3, planning)
        self.data = data
        self.program = _sized(self.program, *data.shape[1:3])
        shape = data.shape
        planning.watch(lambda: data.shape == shape)

    def __len__(self) -> int:
        return self.data.shape[0]

    def identity(self) -> list[object]:
        return [len(self), np.asarray(self.data[:: max(len(self) // _PROBES, 1)])]

    def _name(self, index: int) -> str:
        return f"in image {index}"

    def _device_take(self) -> Callable[[Indices, RandomKey], Batch] | None:
        there = self.destination
        done = 1 if self.data.ndim == 3 else 0  # The first step only makes images grey, and these are.
        if there is None or not there.works_there or not device.can_render(self.program, done):
            return None
        if (images := there.copy_of(self.data)) is None:
            return None

        def take(indices: Indices, key: RandomKey) -> Batch:
            views = device.views_of_rows(images, indices, done)
            return device.render(self.program, views, key, there.device, self._namer(indices))

        return take

    def _render(self, renderer: Renderer, indices: Indices) -> None:
        # The view is not kept, since torch moves a tensor's memory when it shares it with a process.
        array = self.data.numpy() if isinstance(self.data, torch.Tensor) else self.data
        renderer.render_rows(array[:, None] if array.ndim == 3 else array.transpose(0, 3, 1, 2), indices)
