"""Fuse the leading transforms of a chain into one program for the render kernel."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from feedline.imaging.steps import (
    NORMALIZE,
    RANDOM,
    TO_BYTES,
    TO_FLOATS,
    TO_RGB,
    UNWRAP,
    WRAP,
    Step,
    Steps,
    as_records,
)
from feedline.kernels import ops

Kind = Literal["pil", "bytes", "floats"]  # A PIL image, a uint8 tensor or a float32 tensor.
_RESIZES = (ops.RESIZE, ops.RESIZED_CROP)
_FILTERS: dict[Kind, tuple[int, ...]] = {"bytes": (ops.BILINEAR, ops.BICUBIC), "floats": (ops.BILINEAR,)}


@dataclass(frozen=True)
class Program:
    """Pixels stay bytes through all steps. They become `(byte / scale - mean) / std` as they are written out."""

    kind: Kind
    channels: int
    length: int = 0  # The transforms that it stands for.
    steps: Steps = ()
    size: tuple[int, int] | None = None  # Of every result, if the steps fix it.
    scale: float = 1
    mean: tuple[float, ...] = ()  # Empty until the first Normalize.
    std: tuple[float, ...] = ()
    wrapped: bool = False  # As a torchvision `tv_tensors.Image`.

    @functools.cached_property
    def records(self) -> NDArray[Any]:
        return as_records(self.steps)

    @functools.cached_property
    def tone(self) -> NDArray[np.float32]:
        mean, std = self.mean or (0,) * self.channels, self.std or (1,) * self.channels
        rows = [(self.scale, *pair) for pair in zip(mean, std, strict=True)] if self.kind == "floats" else []
        return np.array(rows, np.float32).reshape(-1, 3)

    @functools.cached_property
    def random(self) -> list[int]:
        return [number for number, step in enumerate(self.steps) if step.op in RANDOM]

    @property
    def fixed(self) -> int:
        """How many steps lead the first random one."""
        return self.random[0] if self.random else len(self.steps)

    @functools.cached_property
    def only_moves_pixels(self) -> bool:
        """Whether Pillow or torch would do no more than copy or view pixels, which the kernel cannot beat."""
        return self.kind != "floats" and not any(step.op in (*_RESIZES, ops.JITTER) for step in self.steps)


def _per_channel(values: tuple[float, ...], channels: int) -> tuple[float, ...] | None:
    return values * channels if len(values) == 1 else values if len(values) == channels else None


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


def _convert(program: Program, step: Step) -> Program | None:
    replace, kind, channels = functools.partial(dataclasses.replace, program), program.kind, program.channels
    if step.op == TO_BYTES:  # Method 1 converts a tensor, and method 0 a PIL image.
        return replace(kind="bytes") if kind == ("bytes" if step.method else "pil") else None
    if step.op == TO_FLOATS:
        if kind != "bytes":
            return program if kind == "floats" else None
        steps = _rescale(program, (0,) * channels, step.args * channels)
        return replace(kind="floats", scale=step.args[0], steps=steps)
    if step.op == NORMALIZE:
        mean, std = _per_channel(step.fill, channels), _per_channel(step.noise, channels)
        if kind != "floats" or mean is None or std is None or not all(1e-30 < abs(s) < 1e30 for s in std):
            return None
        steps = _rescale(program, mean, std)
        if program.std:
            mean = tuple(m0 + m * s0 for m0, m, s0 in zip(program.mean, mean, program.std, strict=True))
            std = tuple(s0 * s for s0, s in zip(program.std, std, strict=True))
        return replace(mean=mean, std=std, steps=steps)
    if step.op == WRAP:
        return replace(kind="bytes" if kind == "pil" else kind, wrapped=True)
    return replace(wrapped=False)


def _extend(program: Program, step: Step) -> Program | None:
    """`program` followed by `step`, or None if the kernel would not give what the step gives."""
    op, kind, channels, size = step.op, program.kind, program.channels, program.size
    if op in (TO_BYTES, TO_FLOATS, NORMALIZE, WRAP, UNWRAP):
        return _convert(program, step)
    if op == ops.ERASE:
        fill = _per_channel(step.fill, channels)
        if fill is None or kind == "pil" or (kind == "bytes" and any(step.noise)):
            return None
        return dataclasses.replace(
            program, steps=(*program.steps, step._replace(fill=fill, noise=step.noise * channels))
        )
    if program.steps and program.steps[-1].op == ops.ERASE:
        return None
    if op in _RESIZES and kind != "pil" and not (step.antialias and step.method in _FILTERS[kind]):
        return None
    if (op == ops.JITTER and kind == "floats") or (op in (ops.GREY, TO_RGB) and program.std):
        return None
    if op in (ops.PAD, ops.CENTER_CROP, ops.RANDOM_CROP) and step.method == ops.CONSTANT:
        fill = _per_channel(tuple(value * program.scale for value in step.fill), channels)
        if program.std or fill is None or not all(0 <= value <= 255 and value == int(value) for value in fill):
            return None
        step = step._replace(fill=fill)
    if op == TO_RGB:
        return dataclasses.replace(program, channels=3)
    if op == ops.GREY:
        channels = int(step.args[0])
    elif op not in (ops.HFLIP, ops.VFLIP, ops.JITTER):
        size = (step.height, step.width) if step.height > 0 and step.width > 0 else None
    if channels not in (1, 3):
        return None
    return dataclasses.replace(program, steps=(*program.steps, step), channels=channels, size=size)


@functools.lru_cache(maxsize=256)
def fuse(chain: tuple[Steps | None, ...], kind: Kind, channels: int) -> Program:
    """The program for as many leading transforms as the kernel can run on an image of this kind."""
    program = Program(kind, channels)
    for steps in chain:
        longer: Program | None = None if steps is None else program
        for step in steps or ():
            longer = longer and _extend(longer, step)
        if longer is None:
            break
        program = dataclasses.replace(longer, length=program.length + 1)
    return program
