"""Calling the C libraries that wheels bring along, from kernels."""

from __future__ import annotations

import ctypes
import importlib
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from feedline.kernels.memory import pointer

_WORD, _INT = ir.IntType(64), ir.IntType(32)


def bind(module: str, name: str, signature: Any) -> Any:
    """A function of the extension `module` or of a library that it links, or None if the wheel hides it."""
    library = ctypes.CDLL(importlib.import_module(module).__file__)
    if not hasattr(library, name) or ctypes.sizeof(ctypes.c_void_p) != 8:
        return None
    # Under a name of our own, since other wheels load other builds of the same libraries.
    binding.add_symbol(f"feedline_{name}", ctypes.cast(library[name], ctypes.c_void_p).value)
    return types.ExternalFunction(f"feedline_{name}", signature)


@intrinsic
def set_jump(_: Any, buffer: Any) -> Any:
    """C's `setjmp`: 0 at first, and 1 when the `jump_back` callback has been called. Hold no array across it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_INT, [_WORD]), "_setjmp")
        function.attributes.add("returns_twice")
        builder.function.attributes.add("noinline")
        return builder.call(function, args)

    return types.int32(types.int64), emit


@intrinsic
def jump_back(_: Any) -> Any:
    """The address of a callback for libjpeg, which jumps to the buffer in its argument's fourth word."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        module = builder.module
        callback = ir.Function(module, ir.FunctionType(ir.VoidType(), [_WORD]), module.get_unique_name("jump_back"))
        callback.linkage = "internal"
        body = ir.IRBuilder(callback.append_basic_block())
        buffer = body.load(pointer(body, body.add(callback.args[0], _WORD(24)), _WORD), typ=_WORD)
        jump = cgutils.get_or_insert_function(module, ir.FunctionType(ir.VoidType(), [_WORD, _INT]), "_longjmp")
        body.call(jump, [buffer, _INT(1)])
        body.unreachable()
        return builder.ptrtoint(callback, _WORD)

    return types.int64(), emit
