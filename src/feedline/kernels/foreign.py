"""Calling the C libraries that wheels bring along, from kernels."""

from __future__ import annotations

import ctypes
import functools
import importlib
import logging

from llvmlite import binding, ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.core.typing import Signature

from feedline.kernels.memory import instruction, pointer

_WORD, _INT = ir.IntType(64), ir.IntType(32)


@functools.cache
def fall_back(format: str, cause: str) -> str:
    """A note for `explain` that files of this format go to Pillow. It is logged the first time that it is made."""
    note = f"{format} files are decoded by Pillow, which is slower, since {cause}"
    logging.getLogger("feedline").warning("%s.", note)
    return note


def bind(module: str, name: str, signature: Signature) -> types.ExternalFunction | None:
    """A function of the extension `module` or of a library that it links, or None if the wheel hides it."""
    library = ctypes.CDLL(importlib.import_module(module).__file__)
    if not hasattr(library, name) or ctypes.sizeof(ctypes.c_void_p) != 8:
        return None
    # Under a name of our own, since other wheels load other builds of the same libraries.
    binding.add_symbol(f"feedline_{name}", ctypes.cast(library[name], ctypes.c_void_p).value)
    return types.ExternalFunction(f"feedline_{name}", signature)


@instruction(types.int32(types.int64))
def set_jump(builder: IRBuilder, buffer: Value) -> Value:
    """C's `setjmp`: 0 at first, and 1 when the `jump_back` callback has been called. Hold no array across it."""
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_INT, [_WORD]), "_setjmp")
    function.attributes.add("returns_twice")
    builder.function.attributes.add("noinline")
    return builder.call(function, [buffer])


@instruction(types.int64())
def jump_back(builder: IRBuilder) -> Value:
    """The address of a callback for libjpeg, which jumps to the buffer in its argument's fourth word."""
    module = builder.module
    callback = ir.Function(module, ir.FunctionType(ir.VoidType(), [_WORD]), module.get_unique_name("jump_back"))
    callback.linkage = "internal"
    body = ir.IRBuilder(callback.append_basic_block())
    buffer = body.load(pointer(body, body.add(callback.args[0], _WORD(24)), _WORD), typ=_WORD)
    jump = cgutils.get_or_insert_function(module, ir.FunctionType(ir.VoidType(), [_WORD, _INT]), "_longjmp")
    body.call(jump, [buffer, _INT(1)])
    body.unreachable()
    return builder.ptrtoint(callback, _WORD)
