"""Reading a Python function without running it: whose it is, what its closure holds, and what its code contains."""

from __future__ import annotations

import dis
import os
import site
import sysconfig
from collections.abc import Iterator
from pathlib import PurePath
from types import CellType, CodeType, FunctionType

MISSING = object()
_OURS = str(PurePath(__file__).parents[2])
_FOLDERS = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"), _OURS)
_LIBRARIES = (*(os.path.join(folder, "") for folder in _FOLDERS), "<frozen ")


def is_library(function: object) -> bool:
    """Whether it is compiled, or comes from Python, an installed package or feedline. All other code is the user's."""
    return not isinstance(function, FunctionType) or function.__code__.co_filename.startswith(_LIBRARIES)


def cells_of(function: FunctionType) -> dict[str, CellType]:
    """The variables of its closure, by name."""
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def content_of(cell: CellType) -> object:
    """The value of a closure's variable, or `MISSING` if it has none yet."""
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def instructions_of(code: CodeType) -> list[dis.Instruction]:
    """Its instructions, without those that only carry the high bytes of the next one's argument."""
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def inner_code(code: CodeType) -> Iterator[CodeType]:
    """The code of the functions, classes and comprehensions that are written directly inside it."""
    return (constant for constant in code.co_consts if isinstance(constant, CodeType))


def names_in(code: CodeType) -> list[str]:
    """The globals and attributes that the code names, in its inner functions too."""
    return [*code.co_names, *(name for inner in inner_code(code) for name in names_in(inner))]
