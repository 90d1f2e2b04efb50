"""A digest of a function and of all the user code and data that it reaches.

User code counts by its bytecode and by the values that it refers to. An installed library counts by its name and by the
time at which it was installed. Whatever cannot be pinned down gives no fingerprint, and so is never cached.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import hashlib
import importlib
import importlib.util
import os
import pickle
import random
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

_LIBRARIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib")),
    str(Path(__file__).parents[1]) + os.sep,
)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
# Code that uses these gives another result each time, without touching the global generators.
_UNREPEATABLE = {"default_rng", "RandomState", "Random", "SystemRandom", "urandom", "uuid1", "uuid4", "secrets"}
_UNREPEATABLE |= {"time", "time_ns", "now", "utcnow", "today"}
_BOOKKEEPING = {
    "__dict__",
    "__weakref__",
    "__doc__",
    "__firstlineno__",
    "_abc_impl",
    "__slotnames__",
    "__dataclass_fields__",
}


def _is_library(file: str | None) -> bool:
    return file is None or file.startswith((*_LIBRARIES, "<frozen")) or "-packages" + os.sep in file


def _is_users(module: Any) -> bool:
    file = vars(module).get("__file__") or next(iter(vars(module).get("__path__") or ()), None)
    return module.__name__ in ("__main__", "__mp_main__") or not _is_library(file)


@functools.cache
def _installed(name: str) -> tuple[Any, ...]:
    file = getattr(sys.modules.get(name.partition(".")[0]), "__file__", None)
    return name, os.stat(file).st_mtime_ns if file and os.path.exists(file) else sys.version


def _all_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _all_code(constant)


def _imports(function: FunctionType) -> Iterator[ModuleType]:
    """The user's modules that the function imports in its body."""
    for code in _all_code(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for number, step in enumerate(steps):
            if step.opname != "IMPORT_NAME":
                continue
            level, members = steps[number - 2].argval, steps[number - 1].argval
            name = importlib.util.resolve_name("." * level + step.argval, function.__globals__.get("__package__"))
            top = sys.modules.get(name.partition(".")[0]) or importlib.util.find_spec(name.partition(".")[0])
            if top is not None and (
                _is_users(top) if isinstance(top, ModuleType) else not _is_library(top.origin or "")
            ):
                yield __import__(name, fromlist=members or ["__name__"])


class _Hasher(pickle.Pickler):
    def __init__(self) -> None:
        self.state = hashlib.sha256()
        self.write = self.state.update
        super().__init__(self, 5)
        self.containers: list[tuple[Any, int]] = []  # Those that the code refers to, and their sizes.
        self._seen: dict[Any, Any] = {}

    def _once(self, key: Any, value: Any) -> int | None:
        """None the first time, and after that the number of that time."""
        if key in self._seen:
            return self._seen[key][0]
        self._seen[key] = len(self._seen), value
        return None

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind in (str, int, float, tuple, list, dict, bytes):
            return None
        if kind in (set, frozenset):  # Their order changes from one process to the next.
            return sorted(repr(item) if type(item) in (str, int) else _digest(item).state.hexdigest() for item in value)
        if isinstance(value, _GENERATORS):
            raise TypeError("a random generator")
        if isinstance(value, torch.Tensor):
            return (
                str(value.dtype),
                tuple(value.shape),
                value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy(),
            )
        if hasattr(kind, "__fingerprint__"):
            return (value.__fingerprint__(),)
        if kind is CodeType:
            return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_argcount, value.co_flags
        if kind in (property, functools.cached_property, staticmethod, classmethod):
            return (getattr(value, "fget", None) or getattr(value, "func", None) or value.__func__,)
        if isinstance(value, ModuleType):
            return self._module(value, None)
        if isinstance(value, type | FunctionType) or kind is type(_installed):  # Or wrapped by `functools.cache`.
            if (earlier := self._once(id(value), value)) is not None:
                return (earlier,)
            return self._class(value) if isinstance(value, type) else self._function(value)
        return None

    def _module(self, module: ModuleType, names: frozenset[str] | None) -> Any:
        """The members by these `names`, or all of them.

        The file counts too, for members that are looked up otherwise.
        """
        if not _is_users(module):
            return _installed(module.__name__)
        if (earlier := self._once((id(module), names), module)) is not None:
            return (earlier,)
        file = vars(module).get("__file__")
        wanted = [name for name in vars(module) if not name.startswith("__") and (names is None or name in names)]
        members = [(name, self._reached(vars(module)[name], names)) for name in sorted(wanted)]
        return Path(file).read_bytes() if file else None, members

    def _reached(self, value: Any, names: frozenset[str] | None) -> Any:
        if isinstance(value, list | dict | set):
            self.containers.append((value, len(value)))
        return self._module(value, names) if isinstance(value, ModuleType) else value

    def _class(self, kind: type) -> Any:
        module = sys.modules.get(kind.__module__)
        if module is not None and not _is_users(module):
            return _installed(kind.__module__), kind.__qualname__
        members = {
            name: member
            for name, member in vars(kind).items()
            if name not in _BOOKKEEPING and "descriptor" not in type(member).__name__
        }
        return kind.__qualname__, kind.__bases__, sorted(members.items(), key=lambda item: item[0])

    def _function(self, function: Any) -> Any:
        if not isinstance(function, FunctionType):  # Wrapped by `functools.cache`.
            return (function.__wrapped__,)
        code, cells = function.__code__, []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):
                cells.append(cell.cell_contents)
        if _is_library(code.co_filename):  # Its closure may hold a user's function, as a decorator's does.
            return _installed(function.__module__ or ""), function.__qualname__, cells
        names = frozenset(name for inner in _all_code(code) for name in inner.co_names)
        if names & _UNREPEATABLE:
            raise TypeError("a result that differs every time")
        read = {
            step.argval
            for inner in _all_code(code)
            for step in dis.get_instructions(inner)
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
        }
        scope = function.__globals__
        reached = [*cells, *(scope[name] for name in sorted(read) if name in scope), *_imports(function)]
        return code, function.__defaults__, function.__kwdefaults__, [self._reached(value, names) for value in reached]


def _digest(value: Any) -> _Hasher:
    hasher = _Hasher()
    hasher.dump(value)
    return hasher


class Fingerprint:
    """`digest` is None if the value has no fingerprint."""

    def __init__(self, value: Any) -> None:
        self.digest: str | None = None
        self._containers: list[tuple[Any, int]] = []
        with contextlib.suppress(Exception):  # Pickling fails in many ways.
            hasher = _digest(value)
            self.digest, self._containers = hasher.state.hexdigest(), hasher.containers

    @property
    def had_effects(self) -> bool:
        """Whether the function has since filled a list or dict of the user's, which a cached result would not do."""
        return any(len(container) != size for container, size in self._containers)
