"""A quick test of whether transforms have been changed since they were read.

It runs before every batch, and before every image that user code sees. Reading a transform again takes microseconds,
so its attributes and those of its classes are compared with a copy instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch

from feedline.imaging.steps import Transform, parts_of, read


def _copy(value: object) -> object:
    """Lists and dicts can be edited in place, so they are copied. All else compares by identity first."""
    if type(value) is list:
        return list(map(_copy, value))
    return {key: _copy(each) for key, each in value.items()} if isinstance(value, dict) else value


def _holds_arrays(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_arrays, value))
    return isinstance(value, np.ndarray | torch.Tensor)


def _read_objects(transform: Transform | None) -> Iterator[object]:
    """The transforms and containers whose settings a reading copies. Those that are just called are left out."""
    if (parts := parts_of(transform)) is not None:
        yield transform
        if isinstance(held := getattr(transform, "transforms", None), torch.nn.ModuleList):
            yield held
        for part in parts:
            yield from _read_objects(part)
    elif read(transform) is not None:
        yield transform


def watch(transforms: Iterable[Transform | None]) -> Callable[[], bool]:
    """A test that passes for as long as nothing that these transforms go by has been touched."""
    objects = [each for transform in transforms for each in _read_objects(transform)]
    classes = {kind for each in objects for kind in type(each).__mro__} - {torch.nn.Module, object}
    live = [*map(vars, objects), *map(vars, classes)]
    copies = [*(_copy(vars(each)) for each in objects), *(dict(vars(kind)) for kind in classes)]
    # An array can be edited in place too, such as the mean of a `Normalize`. Its transform is read again each time.
    with_arrays = [each for each in objects if _holds_arrays([v for n, v in vars(each).items() if n[0] != "_"])]
    steps, dtype = list(map(read, with_arrays)), torch.get_default_dtype()  # `ToTensor` goes by that type.

    def untouched() -> bool:
        try:
            return live == copies and torch.get_default_dtype() is dtype and list(map(read, with_arrays)) == steps
        except (RuntimeError, ValueError):  # An array has been replaced, and `==` has no one answer for it.
            return False

    return untouched
