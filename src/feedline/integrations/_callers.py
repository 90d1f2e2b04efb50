"""Finding a framework's objects on the call stack, where it calls our code without handing them over."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType


def callers_in(module: ModuleType) -> Iterator[object]:
    """The `self` of each running method that this module defines, from the innermost outwards."""
    frame, names = inspect.currentframe(), vars(module)
    while frame is not None:
        if frame.f_globals is names and (owner := frame.f_locals.get("self")) is not None:
            yield owner
        frame = frame.f_back


def is_called_by(function: Callable[..., object]) -> bool:
    """Whether this function has directly called the one that asks."""
    return sys._getframe(2).f_code is function.__code__
