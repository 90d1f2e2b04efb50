"""The three vector operations that LLVM does not find in plain loops.

They use generic vectors, which LLVM maps onto whatever the processor has.
"""

from __future__ import annotations

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils

from feedline.kernels.memory import instruction, pointer

LANES = 32  # Pixels in one `blend`, and rows in one `transpose`.
TILE = 16  # Columns in one `transpose`, and pixels in one `normalise`.
WEIGHT_BITS = 22  # Pillow's fixed-point precision. Sharing it makes our pixels equal to Pillow's.

_I8, _I32, _I64, _F32 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()


def _load(builder: IRBuilder, address: Value, count: int) -> Value:
    vector = ir.VectorType(_I8, count)
    return builder.load(pointer(builder, address, vector), align=1, typ=vector)


def _store(builder: IRBuilder, address: Value, vector: Value) -> None:
    builder.store(vector, pointer(builder, address, vector.type), align=1)


def _shuffle(builder: IRBuilder, first: Value, second: Value, picks: list[int]) -> Value:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(picks)), picks))


def _splat(builder: IRBuilder, value: Value, count: int) -> Value:
    vector = builder.insert_element(ir.Constant(ir.VectorType(value.type, count), None), value, _I32(0))
    return _shuffle(builder, vector, vector, [0] * count)


@instruction(types.none(*[types.int64] * 5))
def transpose(
    builder: IRBuilder, target: Value, target_stride: Value, source: Value, source_stride: Value, last_row: Value
) -> None:
    """Turn LANES rows of TILE bytes into TILE rows of LANES bytes. Rows past `last_row` repeat it."""

    def load_row(row: int) -> Value:
        clamped = builder.select(builder.icmp_signed("<", last_row, _I64(row)), last_row, _I64(row))
        return _load(builder, builder.add(source, builder.mul(clamped, source_stride)), TILE)

    # Two squares side by side in each vector. Four rounds of interleaving transpose a square of 16.
    rows = [_shuffle(builder, load_row(r), load_row(r + TILE), list(range(LANES))) for r in range(TILE)]
    low = [square + i + side for square in (0, TILE) for i in range(8) for side in (0, LANES)]
    halves = (low, [pick + 8 for pick in low])
    for _round in range(4):
        rows = [_shuffle(builder, rows[r], rows[r + 8], half) for r in range(8) for half in halves]
    for number, row in enumerate(rows):
        _store(builder, builder.add(target, builder.mul(_I64(number), target_stride)), row)


@instruction(types.none(*[types.int64] * 5))
def blend(builder: IRBuilder, target: Value, source: Value, stride: Value, weights: Value, count: Value) -> None:
    """Write the weighted sum of `count` rows of LANES bytes, rounded and clipped to bytes."""
    wide = ir.VectorType(_I32, LANES)
    total = cgutils.alloca_once(builder, wide)
    builder.store(wide([1 << (WEIGHT_BITS - 1)] * LANES), total)
    with cgutils.for_range(builder, count) as loop:
        row = _load(builder, builder.add(source, builder.mul(loop.index, stride)), LANES)
        place = pointer(builder, builder.add(weights, builder.mul(loop.index, _I64(4))), _I32)
        weight = _splat(builder, builder.load(place, typ=_I32), LANES)
        builder.store(builder.add(builder.load(total), builder.mul(builder.zext(row, wide), weight)), total)
    value = builder.ashr(builder.load(total), wide([WEIGHT_BITS] * LANES))
    for comparison, bound in (("<", wide([0] * LANES)), (">", wide([255] * LANES))):
        value = builder.select(builder.icmp_signed(comparison, value, bound), bound, value)
    _store(builder, target, builder.trunc(value, ir.VectorType(_I8, LANES)))


@instruction(types.none(types.int64, types.int64, types.boolean, *[types.float32] * 3))
def normalise(
    builder: IRBuilder, target: Value, source: Value, mirrored: Value, scale: Value, mean: Value, std: Value
) -> None:
    """Write `(byte / scale - mean) / std` as float32 for TILE bytes, last byte first if `mirrored`."""
    floats = ir.VectorType(_F32, TILE)
    fma = cgutils.get_or_insert_function(builder.module, ir.FunctionType(floats, [floats] * 3), f"llvm.fma.v{TILE}f32")

    def divide(value: Value, divisor: Value) -> Value:
        # The reciprocal, corrected by its exact residual, rounds like a division at a fraction of the cost.
        inverse = _splat(builder, builder.fdiv(_F32(1), divisor), TILE)
        guess = builder.fmul(value, inverse)
        residual = builder.call(fma, [guess, _splat(builder, builder.fneg(divisor), TILE), value])
        return builder.call(fma, [residual, inverse, guess])

    row = _load(builder, source, TILE)
    row = builder.select(mirrored, _shuffle(builder, row, row, list(range(TILE))[::-1]), row)
    value = divide(builder.uitofp(row, floats), scale)
    _store(builder, target, divide(builder.fsub(value, _splat(builder, mean, TILE)), std))
