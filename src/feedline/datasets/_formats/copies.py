"""Copies of the values in a row, for values that the user's code may change after we have seen them."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.core.deferred import is_pil_image, is_tensor
from feedline.core.digest import digest

if TYPE_CHECKING:
    from PIL.Image import Image

IMMUTABLE = {int, float, str, bytes, bool}


def copy_of(value: Any) -> Any:
    """A copy of whatever a column can hold. Other objects are passed on as they are."""
    kind = type(value)
    if isinstance(value, dict):
        copied = value.copy() if kind is dict else copy.copy(value)
        for key, item in value.items():
            if type(item) not in IMMUTABLE:
                copied[key] = copy_of(item)
        return copied
    if kind is list:  # The items of a list are of one type, so the first stands for all.
        return value.copy() if not value or type(value[0]) in IMMUTABLE else list(map(copy_of, value))
    if kind in IMMUTABLE or value is None:
        return value
    if kind is tuple:
        return tuple(map(copy_of, value))
    if isinstance(value, np.ndarray) and value.dtype.hasobject and value.ndim == 1:
        return np.fromiter(map(copy_of, value), object, len(value))
    if isinstance(value, np.ndarray | bytearray) or is_pil_image(value):
        return value.copy()
    return value.clone() if is_tensor(value) else value


def is_unchanged(value: Any, before: Any) -> bool:
    """Whether `value` still is what `copy_of` has made of it."""
    if value is before:
        return True
    if type(value) is list and type(before) is list and (not before or type(before[0]) in IMMUTABLE):
        try:
            return value == before
        except (RuntimeError, ValueError):  # An array has been put into the list.
            return False
    if isinstance(value, Mapping) and isinstance(before, Mapping):
        return list(value) == list(before) and all(map(is_unchanged, value.values(), before.values()))
    if is_pil_image(value) and is_pil_image(before):
        return _pixels(value) == _pixels(before)
    if type(value) is not type(before):
        return False
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype.hasobject):
        return len(value) == len(before) and all(map(is_unchanged, value, before))
    return digest(value) == digest(before) if isinstance(value, np.ndarray) or is_tensor(value) else value == before


def _pixels(image: Image) -> tuple[object, ...]:
    return image.mode, image.size, image.getpalette(), image.tobytes()
