"""Raw memory access for kernels. An address is a plain integer, and nothing here checks bounds.

Numba frees an array after its last use by name. So take the address of an array only where it is an argument,
which the caller keeps alive.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.core.typing import Signature
from numba.extending import intrinsic

Emitter = Callable[..., Value]


def instruction(signature: Signature) -> Callable[[Emitter], Callable[..., Any]]:
    """Make a function that emits LLVM code into one that kernels can call, with the types of `signature`.

    The function is given LLVM's builder and then the arguments of the call, which a kernel makes without the builder.
    """

    def decorate(emit: Emitter) -> Callable[..., Any]:
        @functools.wraps(emit)  # Numba reads the number of arguments from the signature that this copies.
        def typed(*argument_types: object) -> tuple[Signature, Emitter]:
            return signature, lambda context, builder, _, arguments: emit(builder, *arguments)

        return intrinsic(typed)

    return decorate


def pointer(builder: IRBuilder, address: Value, pointee: ir.Type) -> Value:
    return builder.inttoptr(address, pointee.as_pointer())


def _pointer_to(element: types.Type, pointee: ir.Type) -> Callable[..., Any]:
    @instruction(types.CPointer(element)(types.int64))
    def at(builder: IRBuilder, address: Value) -> Value:
        return pointer(builder, address, pointee)

    return at


bytes_at = _pointer_to(types.uint8, ir.IntType(8))
floats_at = _pointer_to(types.float32, ir.FloatType())
ints_at = _pointer_to(types.int32, ir.IntType(32))
words_at = _pointer_to(types.int64, ir.IntType(64))


@instruction(types.none(types.int64, types.int64, types.int64))
def move_bytes(builder: IRBuilder, target: Value, source: Value, count: Value) -> None:
    """Copy `count` bytes. The two ranges may overlap."""
    to, origin = (pointer(builder, address, ir.IntType(8)) for address in (target, source))
    cgutils.raw_memmove(builder, to, origin, count, 1)


@instruction(types.none(types.int64))
def prefetch(builder: IRBuilder, address: Value) -> None:
    """Start loading the cache line at `address`. It is only a hint, so any address is safe."""
    place, number = pointer(builder, address, ir.IntType(8)), ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [place.type, number, number, number])
    hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(hint, [place, number(0), number(3), number(1)])  # To read, at every level, as data.


@instruction(types.int64(types.int64, types.int64))
def atomic_add(builder: IRBuilder, address: Value, amount: Value) -> Value:
    """Add to the 64-bit word at `address`, and return what it held before."""
    return builder.atomic_rmw("add", pointer(builder, address, ir.IntType(64)), amount, "monotonic")


@instruction(types.none(types.int64, types.int64))
def publish(builder: IRBuilder, address: Value, word: Value) -> None:
    """Store a word, so that whoever reads it with `observe` also sees everything written before it."""
    builder.atomic_rmw("xchg", pointer(builder, address, ir.IntType(64)), word, "release")


@instruction(types.int64(types.int64))
def observe(builder: IRBuilder, address: Value) -> Value:
    """Read a word that another thread or process may have stored with `publish`."""
    word = ir.IntType(64)
    return builder.load_atomic(pointer(builder, address, word), "acquire", 8, typ=word)
