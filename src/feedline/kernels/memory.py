"""Raw memory access for kernels. An address is a plain integer, and nothing here checks bounds.

Numba frees an array after its last use by name. So take the address of an array only where it is an argument,
which the caller keeps alive.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


def pointer(builder: Any, address: Any, pointee: Any) -> Any:
    return builder.inttoptr(address, pointee.as_pointer())


def _pointer_to(element: Any) -> Any:
    @intrinsic
    def at(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), emit

    return at


bytes_at = _pointer_to(types.uint8)
floats_at = _pointer_to(types.float32)
ints_at = _pointer_to(types.int32)
words_at = _pointer_to(types.int64)


@intrinsic
def move_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    """Copy `count` bytes. The two ranges may overlap."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, origin = (pointer(builder, address, ir.IntType(8)) for address in args[:2])
        cgutils.raw_memmove(builder, to, origin, args[2], 1)

    return types.none(types.int64, types.int64, types.int64), emit


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start loading the cache line at `address`. It is only a hint, so any address is safe."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        place, number = pointer(builder, args[0], ir.IntType(8)), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [place.type, number, number, number])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(hint, [place, number(0), number(3), number(1)])  # To read, at every level, as data.

    return types.none(types.int64), emit


@intrinsic
def atomic_add(_: Any, address: Any, amount: Any) -> Any:
    """Add to the 64-bit word at `address`, and return what it held before."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", pointer(builder, args[0], ir.IntType(64)), args[1], "monotonic")

    return types.int64(types.int64, types.int64), emit


@intrinsic
def publish(_: Any, address: Any, word: Any) -> Any:
    """Store a word, so that whoever reads it with `observe` also sees everything written before it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.atomic_rmw("xchg", pointer(builder, args[0], ir.IntType(64)), args[1], "release")

    return types.none(types.int64, types.int64), emit


@intrinsic
def observe(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(64)
        return builder.load_atomic(pointer(builder, args[0], word), "acquire", 8, typ=word)

    return types.int64(types.int64), emit
