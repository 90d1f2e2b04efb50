"""A batch as a contact sheet."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont, ImageOps

from feedline.imaging.steps import NORMALIZE, Transform, flatten, read
from feedline.kernels.decode import to_pixels

Picture = Image.Image | torch.Tensor | NDArray[np.generic]
PerChannel = Sequence[float] | NDArray[np.float64]
_TILE, _GAP, _CAPTION = 128, 6, 18
_LABEL_NAMES = ("label", "target", "class")
# Means and standard deviations that are in wide use.
_USUAL = [
    ((0,), (1,)),  # From 0 to 1.
    ((0,), (1 / 255,)),  # From 0 to 255.
    ((0.5,), (0.5,)),  # From -1 to 1.
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),  # ImageNet.
    ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),  # CLIP.
    ((0.1307,), (0.3081,)),  # MNIST.
    ((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),  # CIFAR-10.
]


def _is_image(value: object) -> bool:
    return isinstance(value, Image.Image) or (isinstance(value, torch.Tensor | np.ndarray) and value.ndim in (2, 3))


def _are_images(field: Any) -> bool:
    is_array = isinstance(field, torch.Tensor | np.ndarray) and field.ndim > 0
    return (is_array or isinstance(field, Sequence)) and len(field) > 0 and _is_image(field[0])


def _are_labels(field: Any) -> bool:
    try:
        return np.ndim(field[0]) == 0
    except (LookupError, TypeError, ValueError):
        return False


def _images_and_labels(batch: object) -> tuple[Sequence[Picture], Sequence[object] | None]:
    """The first field of each kind. One that is named like labels may hold masks, so it is tried last as images."""
    named: list[Any] = []
    if isinstance(batch, Mapping):
        named = [batch[name] for name in batch if str(name).startswith(_LABEL_NAMES)]
        others = [batch[name] for name in batch if not str(name).startswith(_LABEL_NAMES)]
    elif isinstance(batch, list | tuple) and not all(map(_is_image, batch)):
        others = list(batch)
    else:
        others = [batch]
    images = next(filter(_are_images, others + named), None)
    if images is None:
        raise TypeError("show takes a batch of images, alone or in a tuple or dict with their labels.")
    return images, next((field for field in named + others if field is not images and _are_labels(field)), None)


def _planes(image: Picture) -> np.ndarray:
    if isinstance(image, Image.Image):
        return to_pixels(image)
    if isinstance(image, torch.Tensor):
        image = (image.detach().float() if image.is_floating_point() else image).cpu().numpy()
    if image.ndim == 2:
        image = image[None]
    elif len(image) not in (1, 3, 4):  # The channels are last.
        image = image.transpose(2, 0, 1)
    return image[:3] if len(image) >= 3 else image[:1]


def _levels(planes: np.ndarray, mean: PerChannel, std: PerChannel) -> np.ndarray:
    return 255 * (planes * np.reshape(std, (-1, 1, 1)) + np.reshape(mean, (-1, 1, 1)))


def _gives_whole_levels(values: np.ndarray, mean: PerChannel, std: PerChannel) -> bool:
    if len(mean) not in (1, len(values)):
        return False
    levels = _levels(values, mean, std)
    return bool(levels.min() > -0.1 and levels.max() < 255.1 and np.median(np.abs(levels - levels.round())) < 0.01)


def _normalization(images: list[np.ndarray], transform: Transform | None) -> tuple[PerChannel, PerChannel]:
    """The mean and std to undo.

    They are the transform's if it has them. Otherwise they are a usual pair under which the values are whole levels,
    and failing that a pair that spans the range of the values.
    """
    steps = [step for each in flatten(transform) for step in read(each) or () if step.op == NORMALIZE]
    if len(steps) == 1:
        return steps[0].fill, steps[0].noise
    channels = max(map(len, images))  # Grey images may stand among colour ones.
    flat = [np.nan_to_num(image).reshape(len(image), -1, 1) for image in images]
    values = np.concatenate([np.broadcast_to(each, (channels, *each.shape[1:])) for each in flat], 1)
    for mean, std in _USUAL:
        if _gives_whole_levels(values, mean, std):
            return mean, std
    low, high = values.min((1, 2)), values.max((1, 2))
    span = np.maximum(high - low, 1e-12)
    return ((0,), (1,)) if low.min() >= 0 and high.max() <= 1 else (-low / span, 1 / span)


def _described(dataset: object) -> tuple[Transform | None, Sequence[str] | None]:
    """Its transform and its class names, through loaders and subsets."""
    while not hasattr(dataset, "transform") and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    features = getattr(dataset, "features", None) or {}
    named = (feature.names for feature in features.values() if hasattr(feature, "names"))
    return getattr(dataset, "transform", None), getattr(dataset, "classes", None) or next(named, None)


def _tile(planes: np.ndarray) -> Image.Image:
    image = Image.fromarray(np.broadcast_to(planes, (3, *planes.shape[1:])).transpose(1, 2, 0).copy())
    enlarges = max(image.size) < _TILE  # Then each pixel is shown as it is.
    return ImageOps.contain(image, (_TILE, _TILE), Image.Resampling.NEAREST if enlarges else Image.Resampling.LANCZOS)


def _caption(label: Any, classes: Sequence[str] | None) -> str:
    label = label.item() if hasattr(label, "item") else label
    name = classes[int(label)] if classes and label in range(len(classes)) else label
    return " ".join(str(name).split())[:40]


def _sheet(tiles: list[Image.Image], captions: list[str], columns: int) -> Image.Image:
    across, down = _TILE + _GAP, _TILE + _GAP + (_CAPTION if captions else 0)
    sheet = Image.new("RGB", (columns * across + _GAP, math.ceil(len(tiles) / columns) * down + _GAP), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)
    for number, tile in enumerate(tiles):
        left, top = _GAP + number % columns * across, _GAP + number // columns * down
        sheet.paste(tile, (left + (_TILE - tile.width) // 2, top + _TILE - tile.height))
        if captions:
            text = captions[number]
            while draw.textlength(text, font) > _TILE:
                text = f"{text[:-2]}…"
            draw.text((left + _TILE // 2, top + _TILE + 3), text, "black", font, anchor="ma")
    return sheet


def show(batch: object, dataset: object = None, *, columns: int = 8, limit: int = 64) -> Image.Image:
    """The first `limit` images of a batch with their labels, as a picture that a notebook displays.

    Normalisation is undone. The `dataset`, or its loader, gives the class names and the exact normalisation.

    >>> show(next(iter(loader)), loader).save("batch.png")
    """
    if columns < 1 or limit < 1:
        raise ValueError(f"columns and limit must be at least 1, not {columns} and {limit}.")
    images, labels = _images_and_labels(batch)
    transform, classes = _described(dataset)
    arrays = [_planes(image) for image in images[:limit]]
    if arrays[0].dtype != np.uint8:
        mean, std = _normalization(arrays, transform)
        arrays = [np.nan_to_num(_levels(planes, mean, std)).round().clip(0, 255).astype(np.uint8) for planes in arrays]
    captions = [] if labels is None else [_caption(labels[number], classes) for number in range(len(arrays))]
    return _sheet(list(map(_tile, arrays)), captions, min(columns, len(arrays)))
