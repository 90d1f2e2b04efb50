"""The objects that some user code can reach: its attributes, its closures, and the globals that it names.

The search is bounded, so it can miss things. Use it only where a miss leaves matters as they would be without it.
"""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType, ModuleType

from feedline.core.user_code.functions import MISSING, content_of, is_library, names_in

_MOST_OBJECTS = 50_000
_LONG, _HEAD = 256, 16  # A container of more items is taken for data, and only its first few are looked at.
_ENTRIES = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")


@functools.lru_cache(256)
def _member_names(kind: type) -> list[str]:
    """The methods by which a dataset or a transform is used, and the members of its class that those name."""
    names = list(_ENTRIES)
    for name in names:
        for member in _members(kind, name):
            if isinstance(member, FunctionType) and not is_library(member):
                names += [new for new in dict.fromkeys(names_in(member.__code__)) if new not in names]
    return [name for name in names if _members(kind, name)]


def _members(kind: type, name: str) -> list[object]:
    return [vars(base)[name] for base in kind.__mro__ if name in vars(base)]


def _parts_of_function(function: FunctionType) -> Iterator[object]:
    yield from (value for value in map(content_of, function.__closure__ or ()) if value is not MISSING)
    yield from function.__defaults__ or ()
    names = [] if is_library(function) else names_in(function.__code__)  # A library's globals would lead everywhere.
    for value in (function.__globals__[name] for name in names if name in function.__globals__):
        yield value
        if isinstance(value, ModuleType | type):
            members = (vars(value)[name] for name in names if name in vars(value))
            yield from (member for member in members if not isinstance(member, MethodType))


def _parts(value: object) -> Iterable[object]:
    kind = type(value)
    if isinstance(value, FunctionType):
        return _parts_of_function(value)
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if issubclass(kind, ModuleType | type):
        return ()
    if isinstance(value, dict | list | tuple) and kind.__module__ in ("builtins", "collections"):
        items = value.values() if isinstance(value, dict) else value
        holds_data = len(items) > _LONG and not hasattr(next(iter(items)), "__dict__")
        return list(itertools.islice(items, _HEAD if holds_data else _MOST_OBJECTS))
    attributes = object.__getattribute__(value, "__dict__").values() if kind.__dictoffset__ else ()
    members = (member for name in _member_names(kind) for member in _members(kind, name))  # type: ignore[arg-type]
    return [*attributes, *members]


def reachable(*roots: object) -> list[object]:
    """The roots and what they lead to, each once, and in the same order in every process."""
    found: dict[int, object] = {}
    waiting = deque(roots)
    while waiting and len(found) < _MOST_OBJECTS:
        value = waiting.popleft()
        if id(value) not in found:
            found[id(value)] = value
            waiting.extend(_parts(value))
    return list(found.values())
