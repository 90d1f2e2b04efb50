"""What a piece of compiled Python refers to, with the functions and comprehensions inside it."""

from __future__ import annotations

import dis
import functools
import itertools
from types import CodeType
from typing import NamedTuple

from feedline.core.user_code.functions import inner_code, instructions_of


class Import(NamedTuple):
    name: str
    members: tuple[str, ...] | None
    level: int


class References(NamedTuple):
    globals: set[str]  # Read, assigned or deleted.
    attributes: set[str]
    texts: set[str]
    imports: list[Import]
    opened: set[str]  # The globals, attributes and closure variables that are used for more than `in` and `len`.


@functools.lru_cache(1024)
def references(code: CodeType) -> References:
    found = References(set(), set(), {text for text in code.co_consts if type(text) is str}, [], set())
    steps = instructions_of(code)
    for number, step in enumerate(steps):
        is_named = step.opcode in dis.hasname or step.opname.endswith("_DEREF")
        if is_named and not _is_tested(steps, number) and not _is_counted(steps, number):
            found.opened.add(step.argval)
        if step.opname == "IMPORT_NAME":
            found.imports.append(Import(step.argval, steps[number - 1].argval, steps[number - 2].argval))
            found.attributes.update(step.argval.split(".")[1:])
        elif step.opcode in dis.hasname:
            is_global = step.opname.endswith(("_GLOBAL", "_GLOBALS", "_NAME"))
            (found.globals if is_global else found.attributes).add(step.argval)
    for inner in map(references, inner_code(code)):
        found.globals.update(inner.globals)
        found.attributes.update(inner.attributes)
        found.texts.update(inner.texts)
        found.imports.extend(inner.imports)
        found.opened.update(inner.opened)
    return found


def _is_tested(steps: list[dis.Instruction], number: int) -> bool:
    """Whether what this step gives is the right side of an `in`."""
    return steps[number + 1].opname == "CONTAINS_OP"


def _is_counted(steps: list[dis.Instruction], number: int) -> bool:
    """Whether this step loads the name in `len(name)`."""
    before = steps[number - 1]
    is_variable = steps[number].opname in ("LOAD_GLOBAL", "LOAD_DEREF")
    if not is_variable or (before.opname, before.argval) != ("LOAD_GLOBAL", "len"):
        return False
    after = next(step for step in steps[number + 1 :] if step.opname != "PRECALL")
    return (after.opname, after.argval) == ("CALL", 1)


def _is_counted_or_sorted(steps: list[dis.Instruction], number: int) -> bool:
    """Whether this step loads the `set` of `len(set(x))` or `sorted(set(x))`."""
    outer, place = steps[number - 1], steps[number].positions
    if outer.opname != "LOAD_GLOBAL" or outer.argval not in ("len", "sorted") or not place or place.col_offset is None:
        return False
    later = [step for step in steps[number + 1 :] if step.opname != "PRECALL"]
    for step, after in itertools.pairwise(later):
        # The call of `set` is the first one whose text starts where that name does.
        if step.opname == "CALL" and step.positions and step.positions[::2] == place[::2]:
            return (after.opname, after.argval) == ("CALL", 1)
    return False


@functools.lru_cache(1024)
def makes_sets(code: CodeType) -> bool:
    """Whether the code makes a set whose order it may see."""
    steps = instructions_of(code)
    for number, step in enumerate(steps):
        is_written_out = step.opname == "BUILD_SET" or type(step.argval) is frozenset
        is_called = step.opname == "LOAD_GLOBAL" and step.argval in ("set", "frozenset")
        if (is_written_out and not _is_tested(steps, number)) or (
            is_called and not _is_counted_or_sorted(steps, number)
        ):
            return True
    return any(map(makes_sets, inner_code(code)))


def meaning(code: CodeType) -> tuple[object, ...]:
    """All that decides what the code does. Its file and its line numbers do not."""
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    arguments = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    constants = [sorted(value, key=repr) if type(value) is frozenset else value for value in code.co_consts]
    return code.co_code, constants, code.co_exceptiontable, names, arguments
