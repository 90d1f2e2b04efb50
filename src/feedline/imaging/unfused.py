"""One transform on whatever it is given: a PIL image of any mode, or a tensor of any type, shape and device.

The draws are the kernel's. Pillow and torch make the moves.
"""

from __future__ import annotations

import functools
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageEnhance
from torch.nn import functional

from feedline.imaging.renderer import resolve
from feedline.imaging.steps import PADDINGS, Operation, Steps, as_records, random_steps, with_fresh_draws
from feedline.kernels import ops

Picture = TypeVar("Picture", Image.Image, torch.Tensor)
Box = tuple[int, int, int, int]  # Top, left, height, width.
Moves = list[tuple[int, Operation, Box, float]]  # Each with its op, its step and its amount.
_ENHANCERS: dict[int, type[ImageEnhance.Brightness | ImageEnhance.Contrast | ImageEnhance.Color]] = {
    ops.BRIGHTNESS: ImageEnhance.Brightness,
    ops.CONTRAST: ImageEnhance.Contrast,
    ops.SATURATION: ImageEnhance.Color,
}
_PADDING_NAMES: dict[int, Any] = {method: name for name, method in PADDINGS.items()}
_TORCH_PADDINGS = {ops.EDGE: "replicate", ops.REFLECT: "reflect"}


def size_of(image: object) -> tuple[int, int]:
    """The height and width. Raises TypeError for what is not an image."""
    if isinstance(image, Image.Image):
        return image.height, image.width
    if isinstance(image, torch.Tensor) and image.ndim >= 2:
        return image.shape[-2], image.shape[-1]
    raise TypeError(f"Expected a PIL image or a tensor of shape (..., height, width), not {type(image).__name__}")


@functools.lru_cache(maxsize=256)
def _records(steps: Steps) -> tuple[ops.Records, list[int]]:
    return as_records(steps), random_steps(steps)


def _moves(steps: Steps, records: ops.Records, height: int, width: int) -> Moves:
    moves, _, _ = resolve(records, 0, 0, height, width)
    return [(op, steps[number], (top, left, h, w), amount) for op, number, top, left, h, w, amount in moves.tolist()]


@functools.lru_cache(maxsize=256)
def _fixed_moves(steps: Steps, height: int, width: int) -> Moves:
    return _moves(steps, _records(steps)[0], height, width)


def draw(steps: Steps, height: int, width: int) -> Moves:
    """The moves of `steps`, drawn from torch's generator."""
    records, random = _records(steps)
    if not random:
        return _fixed_moves(steps, height, width)
    return _moves(steps, with_fresh_draws(records, random), height, width)


def draw_box(step: Operation, image: Image.Image | torch.Tensor) -> Box:
    """Where a step that begins with a crop would crop this image."""
    _, _, box, _ = draw((step,), *size_of(image))[0]
    return box


def apply(steps: Steps, image: Picture, mode: str = "", inplace: bool = False) -> Picture:
    """Draw the moves of `steps` and make them. `mode` names the filter, since torch has one more than Pillow."""
    for op, step, box, amount in draw(steps, *size_of(image)):
        if isinstance(image, Image.Image):
            image = _move_image(image, op, step, box, amount)
        elif op == ops.RESIZE:
            image = _resize_tensor(image, box[2:], mode, step.antialias)
        elif op == ops.ERASE:
            image = _erase(image if inplace else image.clone(), step, box)
        else:
            image = _move_tensor(image, op, step, box, amount)
    return image


def _fill(step: Operation, channels: int) -> tuple[float, ...]:
    if len(step.fill) not in (1, channels):
        raise ValueError(f"Cannot fill an image of {channels} channels with the {len(step.fill)} values {step.fill}")
    return (step.fill * channels)[:channels]


def _repeated(step: Operation, start: int, size: int, padded: int) -> NDArray[np.int64]:
    """The rows or columns that make up a padded axis."""
    return np.pad(np.arange(size), (-start, padded - size + start), _PADDING_NAMES[step.method])


def _move_image(image: Image.Image, op: int, step: Operation, box: Box, amount: float) -> Image.Image:
    top, left, height, width = box
    if op == ops.CROP:
        return image.crop((left, top, left + width, top + height))
    if op == ops.RESIZE:
        return image.resize((width, height), step.method)
    if op in (ops.HFLIP, ops.VFLIP):
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT if op == ops.HFLIP else Image.Transpose.FLIP_TOP_BOTTOM)
    if op == ops.GREY:
        return image.convert("L") if step.args[0] == 1 else image.convert("L").convert("RGB")
    if op in _ENHANCERS:
        return _ENHANCERS[op](image).enhance(amount)
    if op == ops.HUE:
        if Image.getmodebase(image.mode) == "L":
            return image
        hue, *others = image.convert("HSV").split()
        hue = hue.point([(value + int(amount * 255)) % 256 for value in range(256)])
        return Image.merge("HSV", (hue, *others)).convert(image.mode)
    if op == ops.ERASE:
        raise TypeError("RandomErasing takes a tensor, not a PIL image: put it after ToTensor")
    return _pad_image(image, step, box)


def _pad_image(image: Image.Image, step: Operation, box: Box) -> Image.Image:
    top, left, height, width = box
    if step.method == ops.CONSTANT:
        fill = _fill(step, len(image.getbands()))
        colour: tuple[float, ...] = fill if image.mode == "F" else tuple(map(int, fill))
        padded = Image.new(image.mode, (width, height), colour[0] if len(colour) == 1 else colour)
        padded.paste(image, (-left, -top))
    else:
        values = np.asarray(image)
        margins = (-top, height - image.height + top), (-left, width - image.width + left), (0, 0)
        values = np.pad(values, margins[: values.ndim], _PADDING_NAMES[step.method])
        if image.mode == "1":  # Its raw form is packed bits.
            padded = Image.fromarray(values)
        else:
            padded = Image.frombytes(image.mode, (width, height), values.data)
    if image.mode == "P":
        padded.putpalette(image.getpalette() or [])
    return padded


def _resize_tensor(image: torch.Tensor, size: tuple[int, ...], mode: str, antialias: bool) -> torch.Tensor:
    smooth = mode in ("bilinear", "bicubic")
    planes = image.reshape(-1, *image.shape[-3:]) if image.ndim > 2 else image[None, None]
    as_bytes = image.dtype is torch.uint8 and image.is_cpu and mode != "bicubic"
    direct = as_bytes or image.dtype in (torch.float32, torch.float64)
    source = planes if direct else planes.float()
    result = functional.interpolate(source, size, mode=mode, antialias=antialias and smooth)
    if not direct and not image.is_floating_point():
        result = result.round().clamp(0, 255) if image.dtype is torch.uint8 else result.round()
    return result.to(image.dtype).reshape(*image.shape[:-2], *size)


def _by_channel(step: Operation, image: torch.Tensor) -> torch.Tensor:
    fill = _fill(step, image.shape[-3] if image.ndim > 2 else 1)
    values = torch.tensor(fill, dtype=torch.float64).to(image.dtype).to(image.device)
    return values[:, None, None] if image.ndim > 2 else values


def _erase(image: torch.Tensor, step: Operation, box: Box) -> torch.Tensor:
    top, left, height, width = box
    values = torch.randn(*image.shape[-3:-2], height, width) if step.noise[0] else _by_channel(step, image)
    image[..., top : top + height, left : left + width] = values
    return image


def _grey(image: torch.Tensor) -> torch.Tensor:
    if image.ndim < 3 or image.shape[-3] not in (1, 3):
        raise TypeError(f"Expected an image of 1 or 3 channels, not one of shape {tuple(image.shape)}")
    if image.shape[-3] == 1:
        return image.clone()
    red, green, blue = image.unbind(-3)
    return (0.2989 * red).add_(0.587 * green).add_(0.114 * blue).to(image.dtype).unsqueeze(-3)


def _turn_hue(image: torch.Tensor, amount: float) -> torch.Tensor:
    red, green, blue = image.split(1, -3)
    value = image.amax(-3, keepdim=True)
    spread = value - image.amin(-3, keepdim=True)
    unless_red = torch.where(value == green, blue - red + 2 * spread, red - green + 4 * spread)
    rise = torch.where(value == red, green - blue, unless_red)
    sixths = rise / torch.where(spread > 0, spread, 1) + 6 * amount
    angle = (sixths + image.new_tensor([5, 3, 1])[:, None, None]) % 6
    return value - spread * torch.minimum(angle, 4 - angle).clamp(0, 1)


def _pad_tensor(image: torch.Tensor, step: Operation, box: Box) -> torch.Tensor:
    """torch's own padding is the quickest, but takes only some modes, types and shapes."""
    top, left, height, width = box
    rows, columns = image.shape[-2:]
    margins = (-left, width - columns + left, -top, height - rows + top)
    mode = _TORCH_PADDINGS.get(step.method)
    if step.method == ops.CONSTANT and step.fill == (0,):
        return functional.pad(image, margins)
    if step.method == ops.CONSTANT:
        padded = _by_channel(step, image).expand(*image.shape[:-2], height, width).clone()
        padded[..., -top : rows - top, -left : columns - left] = image
        return padded
    if mode and image.ndim == 3 and image.dtype in (torch.uint8, torch.float32) and max(margins) < min(rows, columns):
        return functional.pad(image, margins, mode)
    return image[..., _repeated(step, top, rows, height), :][..., _repeated(step, left, columns, width)]


def _move_tensor(image: torch.Tensor, op: int, step: Operation, box: Box, amount: float) -> torch.Tensor:
    top, left, height, width = box
    if op == ops.CROP:
        return image[..., top : top + height, left : left + width]
    if op in (ops.HFLIP, ops.VFLIP):
        return image.flip(-1 if op == ops.HFLIP else -2)
    if op == ops.PAD:
        return _pad_tensor(image, step, box)
    if op == ops.GREY:
        grey = _grey(image)
        return grey if step.args[0] == 1 else grey.expand(*image.shape[:-3], 3, -1, -1).contiguous()
    return _adjust_tensor(image, op, amount)


def _adjust_tensor(image: torch.Tensor, op: int, amount: float) -> torch.Tensor:
    """A colour move. All but the hue are a blend with a `base`: black, the mean grey, or the image in grey."""
    white = 1.0 if image.is_floating_point() else torch.iinfo(image.dtype).max
    base: torch.Tensor | int = 0 if op == ops.BRIGHTNESS else _grey(image)
    if op in (ops.SATURATION, ops.HUE) and image.shape[-3] == 1:
        return image
    if op == ops.HUE:
        turned = _turn_hue(image / white, amount)
        return turned if image.is_floating_point() else (turned * (white + 0.999)).to(image.dtype)
    if op == ops.CONTRAST and isinstance(base, torch.Tensor):
        base = (base if base.is_floating_point() else base.float()).mean((-3, -2, -1), keepdim=True)
    return (amount * image + (1 - amount) * base).clamp(0, white).to(image.dtype)
