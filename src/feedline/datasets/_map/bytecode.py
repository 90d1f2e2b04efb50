"""What a piece of compiled Python refers to, with the functions and comprehensions inside it."""

from __future__ import annotations

import dis
import functools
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


@functools.lru_cache(1024)
def references(code: CodeType) -> References:
    found = References(set(), set(), {text for text in code.co_consts if type(text) is str}, [])
    steps = instructions_of(code)
    for number, step in enumerate(steps):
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
    return found


def meaning(code: CodeType) -> tuple[object, ...]:
    """All that decides what the code does. Its file and its line numbers do not."""
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    arguments = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    return code.co_code, code.co_consts, code.co_exceptiontable, names, arguments
