"""Fuse the leading transforms of a chain into one program for the render kernel."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from feedline.imaging.steps import (
    FROM_PIL,
    NEVER_WIDENS_TENSORS,
    NORMALIZE,
    TO_BYTES,
    TO_FLOATS,
    TO_RGB,
    UNWRAP,
    WRAP,
    Operation,
    Steps,
    as_records,
    random_steps,
)
from feedline.kernels import ops

Kind = Literal["pil", "bytes", "floats"]  # A PIL image, a uint8 tensor or a float32 tensor.
# The filters with which torch resizes a tensor as the kernel does.
_TENSOR_FILTERS: dict[Kind, tuple[int, ...]] = {"bytes": (ops.BILINEAR, ops.BICUBIC), "floats": (ops.BILINEAR,)}


def _border_keeps_info() -> bool:
    """Whether `ImageOps.expand` passes on an image's `info`, which it does only in newer Pillows."""
    image = Image.new("L", (1, 1))
    image.info["dpi"] = 1, 1
    return bool(ImageOps.expand(image, 1).info)


def _keeps_info(step: Operation) -> bool:
    if step.op == ops.PAD:
        return step.method == ops.CONSTANT and _border_keeps_info()
    if step.op == ops.JITTER:  # Of its four parts, only saturation does.
        return (step.args[:4], step.args[6:]) == ((1, 1, 1, 1), (0, 0))
    return (step.op, step.args) != (ops.GREY, (3,))


@dataclass(frozen=True)
class Program:
    """Transforms that one call of the kernel makes, and the kind of image that they give.

    Pixels stay bytes through all steps. They become `(byte / scale - mean) / std` as they are written out.
    """

    kind: Kind
    channels: int
    length: int = 0  # The number of transforms that it stands for.
    steps: Steps = ()
    size: tuple[int, int] | None = None  # The height and width of every result, if the steps fix them.
    scale: float = 1
    mean: tuple[float, ...] = ()  # Empty until the first Normalize.
    std: tuple[float, ...] = ()
    wrapped: bool = False  # As a torchvision `tv_tensors.Image`.

    @functools.cached_property
    def records(self) -> ops.Records:
        return as_records(self.steps)

    @functools.cached_property
    def normalization(self) -> NDArray[np.float32]:
        """The scale, mean and std of each channel. It has no rows if the pixels stay bytes."""
        if self.kind != "floats":
            return np.empty((0, 3), np.float32)
        means = self.mean or (0,) * self.channels
        stds = self.std or (1,) * self.channels
        return np.array([(self.scale, mean, std) for mean, std in zip(means, stds, strict=True)], np.float32)

    @functools.cached_property
    def random(self) -> list[int]:
        return random_steps(self.steps)

    @property
    def fixed(self) -> int:
        """How many steps lead the first random one."""
        return self.random[0] if self.random else len(self.steps)

    @functools.cached_property
    def keeps_info(self) -> bool:
        """Whether it gives a PIL image to which Pillow would have passed on the `info` of the first, such as EXIF."""
        return self.kind == "pil" and all(map(_keeps_info, self.steps))

    @functools.cached_property
    def only_moves_pixels(self) -> bool:
        """Whether Pillow or torch would do no more than copy or view pixels, which the kernel cannot beat."""
        return self.kind != "floats" and not any(step.op in (*ops.RESIZES, ops.JITTER) for step in self.steps)


def _per_channel(values: tuple[float, ...], channels: int) -> tuple[float, ...] | None:
    if len(values) == 1:
        return values * channels
    return values if len(values) == channels else None


def _rescale(program: Program, mean: tuple[float, ...], std: tuple[float, ...]) -> Steps:
    """The steps, with erased values put through `(value - mean) / std`, since erasing comes last."""
    return tuple(
        step._replace(
            fill=tuple((fill - m) / s for fill, m, s in zip(step.fill, mean, std, strict=True)),
            noise=tuple(noise / s for noise, s in zip(step.noise, std, strict=True)),
        )
        if step.op == ops.ERASE
        else step
        for step in program.steps
    )


def _normalize(program: Program, step: Operation) -> Program | None:
    mean = _per_channel(step.fill, program.channels)
    std = _per_channel(step.noise, program.channels)
    if program.kind != "floats" or mean is None or std is None:
        return None
    if not all(1e-30 < abs(s) < 1e30 for s in std):  # The kernel needs their reciprocals as float32.
        return None
    steps = _rescale(program, mean, std)
    if program.std:  # Two in a row make one.
        mean = tuple(m0 + m * s0 for m0, m, s0 in zip(program.mean, mean, program.std, strict=True))
        std = tuple(s0 * s for s0, s in zip(program.std, std, strict=True))
    return replace(program, mean=mean, std=std, steps=steps)


def _convert(program: Program, step: Operation) -> Program | None:
    kind, channels = program.kind, program.channels
    if step.op == TO_BYTES:
        takes = "pil" if step.method == FROM_PIL else "bytes"
        return replace(program, kind="bytes") if kind == takes else None
    if step.op == TO_FLOATS:
        if kind != "bytes":
            return program if kind == "floats" else None
        steps = _rescale(program, (0,) * channels, step.args * channels)
        return replace(program, kind="floats", scale=step.args[0], steps=steps)
    if step.op == WRAP:
        return replace(program, kind="bytes" if kind == "pil" else kind, wrapped=True)
    return replace(program, wrapped=False)


def _erase(program: Program, step: Operation) -> Program | None:
    fill = _per_channel(step.fill, program.channels)
    if fill is None or program.kind == "pil" or (program.kind == "bytes" and any(step.noise)):
        return None
    step = step._replace(fill=fill, noise=step.noise * program.channels)
    return replace(program, steps=(*program.steps, step))


def _fill_in_bytes(program: Program, step: Operation) -> tuple[float, ...] | None:
    """The bytes that are written out as the step's fill, if there are any."""
    fill = _per_channel(tuple(value * program.scale for value in step.fill), program.channels)
    if program.std or fill is None or not all(0 <= value <= 255 and value == int(value) for value in fill):
        return None
    return fill


def _extend(program: Program, step: Operation) -> Program | None:
    """`program` followed by `step`, or None if the kernel would not give what the step gives."""
    op, kind = step.op, program.kind
    if op in (TO_BYTES, TO_FLOATS, WRAP, UNWRAP):
        return _convert(program, step)
    if op == NORMALIZE:
        return _normalize(program, step)
    if op == ops.ERASE:
        return _erase(program, step)
    if program.steps and program.steps[-1].op == ops.ERASE:  # The kernel erases in the output, after all else.
        return None
    if op in ops.RESIZES and kind != "pil" and not (step.antialias and step.method in _TENSOR_FILTERS[kind]):
        return None
    if (op == ops.JITTER and kind == "floats") or (op in (ops.GREY, TO_RGB) and program.std):
        return None
    if op == ops.GREY and step.method == NEVER_WIDENS_TENSORS and kind != "pil" and program.channels == 1:
        return program
    if op == TO_RGB:
        return replace(program, channels=3)
    if op in (ops.PAD, ops.CENTER_CROP, ops.RANDOM_CROP) and step.method == ops.CONSTANT:
        if (fill := _fill_in_bytes(program, step)) is None:
            return None
        step = step._replace(fill=fill)
    channels, size = program.channels, program.size
    if op == ops.GREY:
        channels = int(step.args[0])
    elif op not in (ops.HFLIP, ops.VFLIP, ops.JITTER):
        size = (step.height, step.width) if step.height > 0 and step.width > 0 else None
    if channels not in (1, 3):
        return None
    return replace(program, steps=(*program.steps, step), channels=channels, size=size)


@functools.lru_cache(maxsize=256)
def fuse(chain: tuple[Steps | None, ...], kind: Kind, channels: int) -> Program:
    """The program for as many leading transforms as the kernel can run on an image of this kind."""
    program = Program(kind, channels)
    for steps in chain:
        if steps is None:
            return program
        longer = program  # A transform is fused whole or not at all.
        for step in steps:
            if (extended := _extend(longer, step)) is None:
                return program
            longer = extended
        program = replace(longer, length=program.length + 1)
    return program
