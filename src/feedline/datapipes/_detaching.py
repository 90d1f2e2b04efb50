"""A copy of a function, or of a user's pipe, that has a state of its own.

torch's workers get such a copy in each epoch, so a set of the items that were seen is empty again in the next. Our
loader runs code that keeps state in the training process, and so makes the copy itself.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Hashable
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, MethodWrapperType
from typing import Any

import numpy as np
import torch

from feedline.core.user_code.effects import CONSTANTS, effects_of
from feedline.core.user_code.functions import MISSING, content_of, is_library
from feedline.datapipes._types import T


class Detacher:
    """Copies what user code changes, and what leads there. What two functions share, their copies share too."""

    def __init__(self, changes: set[Hashable]) -> None:
        self._changes = changes
        self._copies: dict[Hashable, Any] = {}

    def __call__(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if isinstance(value, MethodType) and is_library(value.__func__) and id(value.__self__) not in self._changes:
            return value
        if isinstance(value, MethodType):
            return MethodType(self(value.__func__), self(value.__self__))
        if isinstance(value, BuiltinFunctionType | MethodWrapperType):
            return getattr(self(value.__self__), value.__name__) if id(value.__self__) in self._changes else value
        if isinstance(value, functools.partial):
            keywords = {name: self(each) for name, each in value.keywords.items()}
            return type(value)(self(value.func), *map(self, value.args), **keywords)
        if isinstance(value, FunctionType):
            return value if is_library(value) else self._function(value)
        if isinstance(value, CONSTANTS) or id(value) not in self._changes or _is_shared(value):
            return value
        return self._object(value)

    def _note(self, value: object, twin: T) -> T:
        self._copies[id(value)] = value, twin  # The original is held, so that its id stays its own.
        return twin

    def _object(self, value: T) -> T:
        has_fields = hasattr(value, "__dict__") and not isinstance(value, dict | list | set | torch.Tensor)
        try:
            twin = self._note(value, copy.copy(value) if has_fields else copy.deepcopy(value))
        except Exception:  # A generator, a lock or a queue between processes cannot be copied.
            return value
        if has_fields:
            vars(twin).update({name: self(each) for name, each in vars(value).items()})
        return twin

    def _function(self, function: FunctionType) -> FunctionType:
        module = function.__globals__
        if id(module) not in self._copies:
            self._note(module, dict(module))
        _, variables = self._copies[id(module)]
        fresh = [cell for cell in function.__closure__ or () if id(cell) not in self._copies]
        for cell in fresh:
            self._note(cell, CellType())
        cells = tuple(self._copies[id(cell)][1] for cell in function.__closure__ or ())
        twin = self._note(function, FunctionType(function.__code__, variables, function.__name__, None, cells))
        twin.__defaults__ = tuple(map(self, function.__defaults__ or ()))
        twin.__kwdefaults__ = {name: self(each) for name, each in (function.__kwdefaults__ or {}).items()}
        for cell in fresh:
            if (content := content_of(cell)) is not MISSING:
                self._copies[id(cell)][1].cell_contents = self(content)
        variables.update({name: self(module[name]) for name in effects_of(function).names & module.keys()})
        return twin


def _is_shared(value: object) -> bool:
    """Whether a worker would write to the very same memory."""
    if isinstance(value, torch.Tensor):
        return value.is_shared()
    if isinstance(value, np.ndarray):
        return not value.flags.owndata
    return getattr(value, "_b_needsfree_", 1) == 0  # A ctypes object over other memory, as `RawValue` gives.
