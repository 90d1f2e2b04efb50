"""Bring an Arrow array to a feature. A value arrives unchanged, or the error names its column and row."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from pyarrow import compute as pc

from feedline.datasets.features import (
    MEDIA,
    ArrayND,
    Audio,
    ClassLabel,
    Feature,
    Image,
    LargeList,
    List,
    Opaque,
    from_type,
    storage_type,
)
from feedline.storage.types import first_failure, is_list, is_number, is_text, list_parts, plain


def null_mask(array: pa.Array) -> pa.Array | None:
    return array.is_null() if array.null_count else None


def make_lists(offsets: np.ndarray, values: pa.Array, feature: List, mask: pa.Array | None) -> pa.Array:
    if isinstance(feature, LargeList):
        return pa.LargeListArray.from_arrays(pa.array(offsets, pa.int64()), values, mask=mask)
    lists = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values, mask=mask)
    return lists if feature.length < 0 else lists.cast(pa.list_(values.type, feature.length))


def _check_shape(array: pa.Array, shape: tuple[int | None, ...]) -> None:
    for size in shape:
        if size is not None and not pc.all(pc.equal(pc.list_value_length(array), size), min_count=0).as_py():
            raise ValueError(f"it does not have the shape {shape}")
        array = array.flatten()


def _labels(array: pa.Array, feature: ClassLabel) -> pa.Array:
    if is_text(array.type):
        encoded = array.dictionary_encode()
        return pa.array(feature.str2int(encoded.dictionary.to_pylist()), pa.int64()).take(encoded.indices)
    array = array.cast(pa.int64())
    if (pc.max(array).as_py() or -1) >= feature.num_classes:
        raise ValueError(f"there are only {feature.num_classes} classes")
    return array


def _media(array: pa.Array) -> pa.Array:
    if pa.types.is_struct(array.type):
        fields = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
    else:
        fields = {"path" if is_text(array.type) else "bytes": array}
    if not fields.keys() <= {"bytes", "path"} or any(
        is_number(part.type) or is_list(part.type) for part in fields.values()
    ):
        raise TypeError("it is neither a path, nor bytes, nor a dict of those")
    parts = [fields.get(field.name, pa.nulls(len(array))).cast(field.type) for field in MEDIA]
    return pa.StructArray.from_arrays(parts, MEDIA.names, mask=null_mask(array))


def _value(array: pa.Array, kind: pa.DataType) -> pa.Array:
    result = array.cast(kind)
    narrowed = pa.types.is_floating(array.type) and pa.types.is_floating(kind) and kind.bit_width < array.type.bit_width
    if narrowed and pc.any(pc.and_(pc.is_inf(result.cast(pa.float64())), pc.is_finite(array))).as_py():
        raise ValueError("it is too large")
    if pa.types.is_boolean(kind) and is_number(array.type) and not result.cast(array.type).equals(array):
        raise ValueError("it is neither 0 nor 1")
    return result


def cast(array: pa.Array, feature: Feature) -> pa.Array:
    if isinstance(array.type, pa.BaseExtensionType):
        array = array.storage
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), storage_type(feature))
    if pa.types.is_dictionary(array.type):
        array = array.cast(plain(array.type))
    if isinstance(feature, Opaque):
        return cast(array, feature.stored)
    if isinstance(feature, Image | Audio):
        return array if array.type == MEDIA else _media(array)
    if isinstance(feature, ClassLabel):
        return _labels(array, feature)
    if isinstance(feature, ArrayND):
        array = cast(array, feature.as_lists())
        _check_shape(array, feature.shape)
        return array
    if isinstance(feature, List):
        if not is_list(array.type):
            raise TypeError("it is not a list")
        offsets, values = list_parts(array)
        return make_lists(offsets, cast(values, feature.feature), feature, null_mask(array))
    if isinstance(feature, Mapping):
        return _struct(array, feature)
    return array if array.type == (kind := storage_type(feature)) else _value(array, kind)


def _struct(array: pa.Array, feature: Mapping[str, Feature]) -> pa.Array:
    if is_list(array.type) and pa.types.is_struct(array.type.value_type):  # Dicts in a list, for a dict of lists.
        offsets, values = list_parts(array)
        columns = [make_lists(offsets, column, List(from_type(column.type)), None) for column in values.flatten()]
        array = pa.StructArray.from_arrays(columns, values.type.names, mask=null_mask(array))
    if not pa.types.is_struct(array.type):
        raise TypeError("it is not a dict")
    fields = dict(zip(array.type.names, array.flatten(), strict=True))
    if extra := [name for name, values in fields.items() if name not in feature and values.null_count < len(values)]:
        raise ValueError(f"the feature has no key {extra[0]!r}")
    children = [cast(fields.get(name, pa.nulls(len(array))), inner) for name, inner in feature.items()]
    return pa.StructArray.from_arrays(children, list(feature), mask=null_mask(array)) if children else array


def cast_column(
    column: pa.Array | pa.ChunkedArray, feature: Feature, where: str, first_row: int = 0, advice: str = ""
) -> pa.ChunkedArray:
    chunks = []
    for chunk in getattr(column, "chunks", [column]):
        try:
            chunks.append(cast(chunk, feature))
        except (pa.ArrowException, TypeError, ValueError) as error:
            row = first_failure(len(chunk), lambda rows: cast(chunk[:rows], feature))  # noqa: B023
            row = max(row, pc.index(chunk.is_valid(), True).as_py())
            value = f"{chunk[row].as_py()!r:.80}" if len(chunk) else chunk.type
            raise ValueError(
                f"Row {first_row + row + 1} in {where} is {value}, which does not fit {feature}: {error}.{advice}"
            ) from None
        first_row += len(chunk)
    return pa.chunked_array(chunks, storage_type(feature))
