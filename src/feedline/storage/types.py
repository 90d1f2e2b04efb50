"""Arrow types: making arrays without changing a value, and finding the type that holds two others."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

DEEPEST = 60  # Arrow's file format takes 64 levels of nesting.
_JOINED_CELLS = 1 << 15
_VIEWED = {pa.string_view().id: pa.string(), pa.binary_view().id: pa.binary()}
_REFUSALS = (pa.ArrowException, OverflowError, TypeError, ValueError)


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def list_parts(array: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """The offsets of any kind of list array, from 0, and the values that they span."""
    if pa.types.is_fixed_size_list(array.type):
        size = array.type.list_size
        return np.arange(len(array) + 1) * size, array.values.slice(array.offset * size, len(array) * size)
    offsets = array.offsets.to_numpy().astype(np.int64) if len(array) else np.zeros(1, np.int64)
    return offsets - offsets[0], array.values.slice(offsets[0], offsets[-1] - offsets[0])


def one_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Unlike `combine_chunks`, it copies only if there are several."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def list_like(kind: pa.DataType, item: pa.DataType | pa.Field) -> pa.DataType:
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(item, kind.list_size)
    return pa.large_list(item) if pa.types.is_large_list(kind) else pa.list_(item)


def map_leaves(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType], depth: int = 0) -> pa.DataType:
    """`kind` with every type that is not a list or a struct changed, and with all fields nullable."""
    if not kind.num_fields:
        return change(kind)
    if depth >= DEEPEST:
        raise ValueError(f"The data is nested more than {DEEPEST} levels deep.")
    if is_list(kind):
        return list_like(kind, map_leaves(kind.value_type, change, depth + 1))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, map_leaves(field.type, change, depth + 1)) for field in kind])
    return change(kind)


def leaves(array: pa.Array) -> Iterator[pa.Array]:
    if is_list(array.type):
        yield from leaves(array.flatten())
    elif pa.types.is_struct(array.type):
        for child in array.flatten():
            yield from leaves(child)
    else:
        yield array


def _plain_leaf(leaf: pa.DataType) -> pa.DataType:
    if isinstance(leaf, pa.BaseExtensionType):
        return plain(leaf.storage_type)
    if pa.types.is_dictionary(leaf):
        return plain(leaf.value_type)
    return _VIEWED.get(leaf.id, leaf)


def plain(kind: pa.DataType) -> pa.DataType:
    """`kind` without the ways of storing that change no value: dictionaries, views and extensions."""
    return map_leaves(kind, _plain_leaf)


def widen(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """The type that holds both, or None if they conflict."""
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if is_list(first) and is_list(second):
        item = widen(first.value_type, second.value_type)
        if item is None:
            return None
        return list_like(first, item) if list_like(first, item) == list_like(second, item) else pa.list_(item)
    if pa.types.is_struct(first) and pa.types.is_struct(second):
        fields = {field.name: field.type for field in first}
        fields |= {field.name: widen(fields.get(field.name, pa.null()), field.type) for field in second}
        return None if any(kind is None for kind in fields.values()) else pa.struct(fields)
    if is_number(first) and is_number(second):
        if pa.types.is_floating(first) or pa.types.is_floating(second):
            return pa.float64()
        return pa.uint64() if pa.uint64() in (first, second) else pa.int64()
    with contextlib.suppress(pa.ArrowException):
        if is_text(first) == is_text(second):
            schemas = [pa.schema([("value", kind)]) for kind in (first, second)]
            return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    return None


def in_bulk(change: Callable[[pa.Array], pa.Array | None], columns: Sequence[pa.Array]) -> Iterator[pa.Array | None]:
    """`map` over columns of one type and length, for a `change` that goes cell by cell or gives None.

    Short columns are joined, since an Arrow call costs as much as a hundred cells do.
    """
    rows = len(columns[0]) if columns else 0
    step = max(_JOINED_CELLS // max(rows, 1), 1)
    for start in range(0, len(columns), step):
        group = columns[start : start + step]
        if len(group) > 1 and (joined := change(pa.concat_arrays(group))) is not None:
            yield from (joined.slice(number * rows, rows) for number in range(len(group)))
        else:
            yield from map(change, group)


def first_failure(count: int, attempt: Callable[[int], object]) -> int:
    """The row at which `attempt(rows)` starts to raise. It does for `count`."""
    good, bad = 0, count
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            attempt(middle)
            good = middle
        except _REFUSALS:
            bad = middle
    return good


def _array(values: Sequence[object]) -> pa.Array:
    try:
        array = pa.array(values)
    except OverflowError:
        return pa.array(values, pa.uint64())
    if pa.types.is_floating(array.type) and isinstance(values, list) and bool in set(map(type, values)):
        raise TypeError("it mixes booleans and numbers")
    if pa.types.is_binary(array.type) and isinstance(values, list) and str in set(map(type, values)):
        raise TypeError("it mixes text and bytes")
    return array


def array_of(values: Sequence[object], where: str, first_row: int = 0) -> pa.Array:
    """An array of the type that these Python values have. An error names the row that does not fit."""
    try:
        return _array(values)
    except _REFUSALS as error:
        row = first_failure(len(values), lambda rows: _array(values[:rows]))
        raise ValueError(
            f"Row {first_row + row + 1} in {where} does not fit the rows before it: {values[row]!r:.80} ({error})."
        ) from None
