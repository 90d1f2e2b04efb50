"""A quick test of whether transforms have been changed since they were read.

It runs before every batch, and before every image that user code sees. Reading a transform again takes microseconds,
so its attributes are compared with a copy instead.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from feedline.imaging.steps import methods_of, parts_of, read

_Test = Callable[[], bool]


def _copy(value: Any) -> Any:
    """Lists and dicts can be edited in place, so they are copied. All else compares by identity first."""
    if type(value) is list:
        return list(map(_copy, value))
    return {key: _copy(each) for key, each in value.items()} if isinstance(value, dict) else value


def _holds_arrays(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_arrays, value))
    return isinstance(value, np.ndarray | torch.Tensor)


def _same_attributes(transform: Any) -> _Test:
    kind, attributes = type(transform), _copy(vars(transform))
    methods = methods_of(kind)
    return lambda: vars(transform) == attributes and methods_of(type(transform)) == methods


def _tests(transform: Any) -> Iterator[_Test]:
    """A transform that is called as written needs none."""
    if (parts := parts_of(transform)) is not None:
        yield _same_attributes(transform)
        if type(getattr(transform, "transforms", [])) not in (list, tuple):  # `_copy` cannot see into a ModuleList.
            yield lambda: parts_of(transform) == parts
        for part in parts:
            yield from _tests(part)
    elif (steps := read(transform)) is not None:
        yield _same_attributes(transform)
        if any(_holds_arrays(value) for name, value in vars(transform).items() if not name.startswith("_")):
            yield lambda: read(transform) == steps


def watch(transforms: Iterable[Any]) -> _Test:
    """The test for these transforms, and for those nested in them."""
    tests = [test for transform in transforms for test in _tests(transform)]
    dtype = torch.get_default_dtype()  # `ToTensor` goes by it.

    def unchanged() -> bool:
        try:
            return torch.get_default_dtype() is dtype and all(map(operator.call, tests))
        except (RuntimeError, ValueError):  # An array has been replaced, and `==` has no one answer for it.
            return False

    return unchanged
