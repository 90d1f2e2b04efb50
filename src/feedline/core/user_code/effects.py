"""What a user's function touches apart from its item, as far as its code shows.

A function that keeps state, such as a set of the items that it has seen, is only right if one copy of it gets all the
items in order. So it must not be spread over workers, and a resume must call it again on the items before.
"""

from __future__ import annotations

import dis
import enum
import functools
import io
import itertools
import queue
import random
import re
import sys
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from inspect import getattr_static
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from feedline.core.user_code.functions import MISSING, cells_of, content_of, inner_code, instructions_of, is_library

T = TypeVar("T")
_Start = tuple[int | None, int | None] | None  # The line and column at which an expression begins, if they are known.
_ARRAYS = np.ndarray | torch.Tensor | bytearray
_CONTAINERS = list | dict | set | deque
CONSTANTS = (
    *(type(None), int, float, complex, str, bytes, range, slice, frozenset, tuple, type, ModuleType, enum.Enum),
    *(re.Pattern, PurePath, np.generic, np.dtype, torch.dtype, torch.device),
)
_CODE = (ModuleType, type, FunctionType, MethodType, BuiltinFunctionType, np.ufunc)
# Objects that change merely by being used.
_USED_UP = (Iterator, defaultdict, queue.Queue, queue.SimpleQueue)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
# The methods by which a list, a dict, a set or a deque changes, and so whatever is modelled on them.
_CHANGERS = frozenset({
    "__next__", "__setitem__", "add", "append", "appendleft", "clear", "discard", "extend", "extendleft", "insert",
    "pop", "popitem", "popleft", "remove", "reverse", "rotate", "setdefault", "sort", "update",
})  # fmt: skip
_LOOK_UPS = ("LOAD_ATTR", "LOAD_METHOD")
_MOST_PARTS = 32  # Only so many items of a list or a dict are searched for functions.


class Trailing(functools.partial[T]):
    """As `partial`, but its arguments follow those of the call."""

    def __call__(self, /, *given: object, **more: object) -> T:
        return self.func(*given, *self.args, **self.keywords, **more)


class _Use(NamedTuple):
    """An expression that starts with a variable, such as `self.seen.add`."""

    variable: str
    is_global: bool
    attributes: tuple[str, ...]
    stored: bool  # Whether it, or an element of it, is assigned to.
    alias: str | None  # The local variable that it is assigned to.
    arguments: tuple[int | None, ...] = ()  # If it is called, the places of the instructions that start its arguments.


def _start(instruction: dis.Instruction) -> _Start:
    return instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)


def _names(instruction: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13 on, one instruction may handle two variables."""
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def _argument_places(instructions: list[dis.Instruction], first: int, last: int) -> tuple[int | None, ...]:
    """Each argument of a call starts where the stack is one deeper than for the argument before."""
    places: dict[int, int] = {}
    depth = 0
    for place in range(first + (instructions[first].opname == "PUSH_NULL"), last):
        each = instructions[place]
        if each.opname.startswith("LOAD_"):
            places.setdefault(depth + len(_names(each)) - 1 if "FAST" in each.opname else depth, place)
        depth += dis.stack_effect(each.opcode, each.arg, jump=False)
    return tuple(places.get(number) for number in range(max(places, default=-1) + 1))


@functools.lru_cache(1024)
def _uses(code: CodeType) -> list[tuple[int, _Use]]:
    """The expressions in the code that start with a variable, each with the place of its first instruction.

    Source positions show what is assigned to. In `counts[key].total += 1` the instruction that stores begins at the
    same column as the one that loads `counts`.
    """
    instructions = instructions_of(code)
    stores = {_start(each) for each in instructions if each.opname.startswith(("STORE_S", "DELETE_SUBSCR"))}
    set_attributes = {_start(each): each.argval for each in instructions if each.opname == "STORE_ATTR"}
    for before, each in itertools.pairwise(instructions):
        of_element = before.opname == "BINARY_SUBSCR" or before.argrepr == "[]"
        if of_element and each.opname in _LOOK_UPS and each.argval in _CHANGERS:
            stores.add(_start(each))
    calls: dict[_Start, int] = {}
    for place, each in enumerate(instructions):
        if each.opname in ("PRECALL", "CALL", "CALL_KW"):
            calls.setdefault(_start(each), place)
    uses = []
    for place, each in enumerate(instructions):
        is_global = each.opname.endswith("_GLOBAL")
        if each.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            uses.append((place, _Use(each.argval, is_global, (), True, None)))
        elif each.opname in ("LOAD_GLOBAL", "LOAD_DEREF") or "LOAD_FAST" in each.opname:
            following = instructions[place + 1 :]
            chain = list(itertools.takewhile(lambda later: later.opname in _LOOK_UPS, following))
            after = following[len(chain)]
            attributes = tuple(link.argval for link in chain)
            start = _start(each if len(_names(each)) == 1 else following[0])
            stored = start in stores or start in set_attributes
            if start in set_attributes and start not in stores:
                attributes += (set_attributes[start],)
            alias = _names(after)[0] if after.opname.startswith("STORE_FAST") else None
            arguments = _argument_places(instructions, place + 1 + len(chain), calls.get(start, 0))
            uses += [(place, _Use(name, is_global, (), False, None)) for name in _names(each)[:-1]]
            uses.append((place, _Use(_names(each)[-1], is_global, attributes, stored, alias, arguments)))
    return uses


def _attribute(owner: object, name: str) -> object:
    """Looks it up without running any of the owner's code."""
    value = getattr_static(owner, name, MISSING)
    if isinstance(value, staticmethod):
        return value.__func__
    if isinstance(value, classmethod):
        return MethodType(value.__func__, owner if isinstance(owner, type) else type(owner))
    if isinstance(value, FunctionType) and value is getattr_static(type(owner), name, None):
        return MethodType(value, owner)
    return value


def _as_written(function: object) -> object:
    """The method inside those that torch and we wrap around a pipe's `__iter__` and `__next__`."""
    while isinstance(function, FunctionType) and is_library(function) and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return function


@dataclass
class Effects:
    """What some user code changes and reads.

    In `changes` and `reaches`, an object stands as its id. A variable stands as the id of its cell, or, if it is
    global, as the id of its module's globals together with its name.
    """

    changes: set[Hashable] = field(default_factory=set)
    reaches: set[Hashable] = field(default_factory=set)
    names: set[str] = field(default_factory=set)  # The global variables and attributes that the code mentions.
    holds_objects: bool = False  # Whether it uses an object that might change in a way that the code does not show.
    holds_arrays: bool = False
    may_draw: bool = False  # Whether it calls anything that could use a global random generator.
    reads_settings: bool = False  # Whether it reads a value that the training loop might change.


class _Search:
    def __init__(self) -> None:
        self.found = Effects()
        self._ways_to: dict[int, set[Hashable]] = {}  # The variables and objects through which each was reached.
        self._visited: dict[
            Hashable, tuple[object, ...]
        ] = {}  # It holds the objects, so that their ids stay their own.

    def callable(
        self, value: object, given: bool, args: tuple[object, ...] = (), kwargs: Mapping[str, object] = {}
    ) -> None:
        """Search what a call would run. A library's code is searched only if that very function was `given`."""
        value = _as_written(value)
        self.found.may_draw |= _may_draw(value)
        if isinstance(value, Trailing):
            self.callable(value.func, given, (*(args or [MISSING]), *value.args), value.keywords)
        elif isinstance(value, functools.partial):
            self.callable(value.func, given, (*value.args, *args), {**value.keywords, **kwargs})
        elif isinstance(value, MethodType):
            self.callable(value.__func__, given, (value.__self__, *args), kwargs)
        elif isinstance(value, BuiltinFunctionType | MethodWrapperType):
            if value.__name__ in _CHANGERS and not isinstance(value.__self__, CONSTANTS):
                self.found.changes.add(id(value.__self__))
        elif not self._is_new(value, *args):
            return
        elif isinstance(value, FunctionType):
            if given or not is_library(value):
                self._function(value, args, kwargs)
        elif not isinstance(value, type):
            self.callable(
                _attribute(value, "forward" if isinstance(value, torch.nn.Module) else "__call__"), given, args
            )
            for part in getattr(value, "__dict__", {}).values():
                self._functions_in(part)

    def _is_new(self, *objects: object) -> bool:
        key = tuple(map(id, objects))
        return callable(objects[0]) and self._visited.setdefault(key, objects) is objects

    def _functions_in(self, value: object) -> None:
        """Search the value if it is callable, or the callables that it holds, such as the steps of a `Compose`."""
        parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        for part in itertools.islice(parts, _MOST_PARTS):
            if callable(part):
                self.callable(part, given=False)

    def _function(self, function: FunctionType, args: tuple[object, ...], kwargs: Mapping[str, object]) -> None:
        code = function.__code__
        parameters = code.co_varnames[: code.co_argcount]
        outside = dict(zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False))
        outside |= {**(function.__kwdefaults__ or {}), **dict(zip(parameters, args, strict=False)), **kwargs}
        self._code(function, code, outside, cells_of(function))

    def _code(
        self, function: FunctionType, code: CodeType, outside: dict[str, object], cells: dict[str, CellType]
    ) -> None:
        """`outside` has the local variables whose values outlive a call."""
        self.found.names.update(code.co_names)
        values: dict[int | None, object] = {}
        for place, use in _uses(code):
            variable: Hashable = None
            if use.is_global:
                variable = id(function.__globals__), use.variable
                value = function.__globals__.get(use.variable, MISSING)
            elif (cell := cells.get(use.variable)) is not None:
                variable, value = id(cell), content_of(cell)
            elif (value := outside.get(use.variable, MISSING)) is MISSING:
                continue
            value = values[place] = self._follow(use, variable, value, is_library(function))
            if use.alias is not None and not isinstance(value, CONSTANTS):
                outside[use.alias] = value
        for place, use in _uses(code):  # A helper may change an object that it is handed.
            handed = (values.get(argument, MISSING) for argument in use.arguments)
            args = tuple(MISSING if callable(each) or isinstance(each, CONSTANTS) else each for each in handed)
            if callable(helper := values.get(place)) and any(each is not MISSING for each in args):
                self.callable(helper, given=False, args=args)
        for inner in inner_code(code):
            shared = {name: outside[name] for name in inner.co_freevars if name in outside}
            self._code(function, inner, shared, {name: cells[name] for name in inner.co_freevars if name in cells})

    def _follow(self, use: _Use, variable: Hashable, value: object, in_library: bool) -> object:
        """Note all that the expression passes through, and return its value."""
        path, changed = [value], use.stored
        for name in use.attributes:
            if isinstance(value, _ARRAYS):
                changed |= name == "fill" or (name.endswith("_") and not name.startswith("_"))
                break
            following = _attribute(value, name)
            searchable = isinstance(following, MethodType) and not is_library(_as_written(following.__func__))
            if name in _CHANGERS and not (searchable or isinstance(value, CONSTANTS)):
                changed = True
                break
            if following is MISSING:
                break
            path.append(value := following)
        objects = [each for each in path if each is not MISSING and not isinstance(each, CONSTANTS)]
        if in_library:
            # Libraries cache things and set themselves up, which does no harm. A counter or a set is another matter.
            changed = changed and type(value) in (int, set)
        else:
            changed |= any(map(_changes_by_use, objects))
            self.found.holds_objects |= any(not callable(each) for each in objects)
            self.found.holds_arrays |= any(isinstance(each, _ARRAYS) for each in objects)
        if not (in_library and use.is_global):
            self.found.reads_settings |= any(each is not MISSING and not isinstance(each, _CODE) for each in path)
        self.found.may_draw |= isinstance(value, ModuleType) or (callable(value) and _may_draw(value))
        keys = {variable, *(id(each) for each in objects if not isinstance(each, FunctionType | MethodType))} - {None}
        keys |= self._ways_to.get(id(path[0]), set())
        if objects:
            self._ways_to.setdefault(id(objects[-1]), set()).update(keys)
        self.found.reaches |= keys
        if changed:
            self.found.changes |= keys
        if value is not MISSING:
            self._functions_in(value)
        return value


def _may_draw(function: object) -> bool:
    """Whether this is library code that could draw. The user's own functions are searched instead.

    In Python's standard library, only the functions of `random` draw.
    """
    function = function.__func__ if isinstance(function, MethodType) else function
    if isinstance(function, functools.partial) or function is MISSING or not is_library(function):
        return False
    if not isinstance(function, type) and not is_library(getattr_static(type(function), "__call__", None)):
        return False
    home = getattr(
        function.__objclass__ if isinstance(function, MethodDescriptorType) else function, "__module__", None
    )
    return (
        not isinstance(home, str)
        or home.lstrip("_") == random.__name__
        or home.partition(".")[0] not in sys.stdlib_module_names
    )


def _changes_by_use(value: object) -> bool:
    """Nobody looks things up in an empty container, so one is there to be filled."""
    if isinstance(value, _USED_UP + _GENERATORS):
        return not isinstance(value, io.IOBase)
    return isinstance(value, _CONTAINERS) and not value


def effects_of_iterable(iterable: object) -> Effects:
    """The effects of iterating it. An iterator is itself changed by that."""
    effects = effects_of(_attribute(iterable, "__iter__"), _attribute(iterable, "__next__"))
    if isinstance(iterable, Iterator):
        effects.changes.add(id(iterable))
    return effects


def effects_of(*functions: object) -> Effects:
    """The effects of calling these functions, with those of the user's code that they call in turn."""
    search = _Search()
    for function in functions:
        search.callable(function, given=True)
    return search.found
