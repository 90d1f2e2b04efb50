"""Run a chain of transforms on one image: fused wherever the kernel applies, and called as written elsewhere."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from feedline.core.keys import RandomKey
from feedline.core.memory import buffers
from feedline.imaging.program import Kind, Program, fuse
from feedline.imaging.renderer import Renderer, as_sample
from feedline.imaging.steps import Steps, Transform, flatten, read, with_fresh_draws
from feedline.imaging.watching import watch
from feedline.kernels.decode import Pixels

_ALONE = RandomKey(0, np.zeros(1, np.int64))  # For one image, whose draws come from `with_fresh_draws`.


def _form(image: object) -> tuple[Kind, int] | None:
    """The kind and channels of an image that the kernel can read."""
    if isinstance(image, Image.Image):
        channels = {"L": 1, "RGB": 3}.get(image.mode)
        return ("pil", channels) if channels and image.width and image.height else None
    if type(image) is torch.Tensor and image.dtype is torch.uint8 and image.is_cpu and image.ndim == 3:
        return ("bytes", len(image)) if len(image) in (1, 3) and image.numel() else None
    return None


def _pixels(image: Image.Image | torch.Tensor, channels: int) -> Pixels:
    if isinstance(image, torch.Tensor):
        return image.numpy()
    data = image.tobytes()
    return np.ndarray((channels, image.height, image.width), np.uint8, data, 0, (1, channels * image.width, channels))


def stack_unnormalized(
    images: Sequence[Any], chain: tuple[Steps | None, ...]
) -> tuple[Pixels, NDArray[np.float32]] | None:
    """The images as one array, and the normalization that `chain` makes. None if it would do anything more."""
    forms = set(map(_form, images))
    if len(forms) > 1 or (form := forms.pop()) is None:
        return None
    kind, channels = form
    program = fuse(chain, kind, channels)
    pixels = [_pixels(image, channels) for image in images]
    whole = program.length == len(chain) and program.kind == "floats" and program.channels == channels
    if not whole or len({each.shape for each in pixels}) > 1:
        return None
    return np.stack(pixels, out=buffers.empty((len(pixels), *pixels[0].shape), np.uint8)), program.normalization


def run_program(program: Program, pixels: Pixels) -> Image.Image | torch.Tensor:
    """Render one image, with draws from torch's generator."""
    renderer = Renderer(program, _ALONE)
    renderer.records = with_fresh_draws(program.records, program.random)
    renderer.render_pixels(0, pixels)
    return as_sample(renderer.out[0], program)


class Chain:
    """Transforms in a row, however they were nested, and what `read` gives for each."""

    def __init__(self, *given: Transform | None) -> None:
        self.given = given
        self.transforms = [inner for transform in given for inner in flatten(transform)]
        self.steps = tuple(map(read, self.transforms))
        self._untouched = watch(given)

    def is_current(self) -> bool:
        """Whether reading the transforms again would give the same."""
        if self._untouched():
            return True
        again = Chain(*self.given)
        if again.steps != self.steps or not all(map(operator.is_, again.transforms, self.transforms)):
            return False
        self._untouched = again._untouched
        return True

    def __reduce__(self) -> tuple[type[Chain], tuple[Transform | None, ...]]:
        return Chain, self.given

    def run(self, image: Any, start: int = 0, stop: int | None = None) -> Any:
        """Apply `transforms[start:stop]`."""
        steps, done = self.steps[:stop], start
        while done < len(steps):
            if steps[done] is not None and (form := _form(image)) is not None:
                program = fuse(steps[done:], *form)
                if not program.only_moves_pixels:
                    result = run_program(program, _pixels(image, form[1]))
                    if isinstance(result, Image.Image) and program.keeps_info:
                        result.info = image.info.copy()
                    image, done = result, done + program.length
                    continue
            image = self.transforms[done](image)
            done += 1
            if steps[done - 1] is None and any(steps[done:]) and not self.is_current():  # It has changed a later one.
                steps = tuple(map(read, self.transforms[:stop]))
        return image
