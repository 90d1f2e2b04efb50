"""From Arrow to Python objects, arrays or tensors, with one operation for each column."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from feedline.core.batch import ArrayBatch, Batch, Form, Record, Rows, merge
from feedline.core.deferred import has_torch, is_pil_image, is_tensor, torch
from feedline.core.errors import missing_extra
from feedline.core.memory import buffers
from feedline.core.names import Names, listed
from feedline.core.ragged import columnar, lists
from feedline.datasets._formats.encoding import encode_columns
from feedline.datasets.features import ArrayND, Audio, Feature, Image, List, Opaque, is_media
from feedline.storage.types import is_number, list_parts

if TYPE_CHECKING:
    import pandas as pd

_ALIASES = {
    "python": None,
    "pytorch": "torch",
    "pt": "torch",
    "np": "numpy",
    "pd": "pandas",
    "pa": "arrow",
    "pyarrow": "arrow",
}
_ARRAYS = {"layout", "keep_dtypes", "dtype"}
_OPTIONS = {None: set(), "pandas": set(), "arrow": set(), "custom": {"transform"}, "numpy": _ARRAYS}
_OPTIONS |= dict.fromkeys(("torch", "jax"), _ARRAYS | {"device"})


@dataclass(frozen=True)
class Format:
    """How rows come out.

    `columns` are the formatted ones. With `output_all_columns`, the rest come as Python objects.
    """

    type: str | None = None
    columns: tuple[str, ...] | None = None
    output_all_columns: bool = False
    options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def checked(
        cls, type: str | None, columns: Names | None, output_all_columns: bool, options: dict[str, Any]
    ) -> Format:
        type = _ALIASES.get(type, type) if type else None
        if type not in _OPTIONS:
            raise ValueError(f"There is no format {type!r}. There are torch, numpy, jax, pandas, arrow and None.")
        if unknown := options.keys() - _OPTIONS[type]:
            raise TypeError(f"The {type} format has no option {unknown.pop()!r}. It has {sorted(_OPTIONS[type])}.")
        if options.get("layout", "CHW") not in ("CHW", "HWC"):
            raise ValueError(f'layout must be "CHW" or "HWC", not {options["layout"]!r}.')
        return cls(type, None if columns is None else tuple(listed(columns)), output_all_columns, options)

    @property
    def gives_frames(self) -> bool:
        """Whether even one row comes as a table, and not as a dict."""
        return self.type in ("arrow", "pandas")

    def following(self, renamed: Mapping[str, str], before: Iterable[str], after: Iterable[str]) -> Format:
        """For a table whose columns have changed. New ones are formatted."""
        if self.columns is None:
            return self
        left_out = {renamed.get(name, name) for name in before if name not in self.columns}
        return dataclasses.replace(self, columns=tuple(name for name in after if name not in left_out))


def joined_list(arrays: Sequence[pa.Array]) -> list[object]:
    return arrays[0].to_pylist() if len(arrays) == 1 else pa.chunked_array(arrays).to_pylist()


def map_arrays(value: object, change: Callable[[Any], object]) -> Any:
    if is_tensor(value) or (isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"):
        return change(value)
    if isinstance(value, dict):
        return {key: map_arrays(inner, change) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        items = [map_arrays(inner, change) for inner in value]
        return type(value)(*items) if hasattr(value, "_fields") else items
    return value


class Formatter:
    """Makes a `Batch` of one column. What it returns never shares memory with the dataset."""

    def __init__(self, type: str | None = None, **options: Any) -> None:
        self.type, self.device, self.dtype = type, options.get("device"), options.get("dtype")
        self.keep_dtypes = options.get("keep_dtypes", False)
        self.channels_last = options.get("layout", "CHW" if type == "torch" else "HWC") == "HWC"
        self.form: Form = "python" if type is None else "tensor" if type == "torch" else "numpy"
        self._widest = np.dtype(np.int64)
        if type == "jax":
            import jax

            self._widest = np.dtype(jax.dtypes.canonicalize_dtype(np.int64))

    def column(self, arrays: Sequence[pa.Array], feature: Feature, name: str, stacked: bool = False) -> Batch:
        """`stacked` says that the cells are read as one array. The NumPy format narrows a float only in an array."""
        if len(arrays) == 1:
            return self.batch(arrays[0], feature, name, stacked)
        edges = itertools.pairwise(itertools.accumulate(map(len, arrays), initial=0))
        batches = [self.batch(array, feature, name, stacked) for array in arrays]
        return merge(batches, [np.arange(*edge) for edge in edges])

    def batch(self, array: pa.Array, feature: Feature, name: str, stacked: bool = False) -> Batch:
        if type(array) is list:
            return Rows(array) if self.type is None else self._objects(array, name, stacked)
        is_flag = pa.types.is_boolean(array.type)
        if is_number(array.type) or (is_flag and not array.null_count):
            return self._numbers(array, name, stacked)
        if self.type is None and not is_media(feature):
            return Rows(array.to_pylist())
        if isinstance(feature, ArrayND | Opaque):
            return self.batch(array, feature.as_lists() if isinstance(feature, ArrayND) else feature.stored, name)
        if not (is_flag or isinstance(feature, List | Mapping | Image | Audio)):
            return self._others(array)
        if array.null_count:
            present = iter(self.batch(array.drop_null(), feature, name).rows())
            return Rows([next(present) if valid else None for valid in array.is_valid().to_pylist()])
        if isinstance(feature, List):
            offsets, values = list_parts(array)
            return lists(offsets, self.batch(values, feature.feature, name, stacked=True), self.form)
        if isinstance(feature, Mapping) and feature:
            fields = [
                self.batch(child, inner, name) for child, inner in zip(array.flatten(), feature.values(), strict=True)
            ]
            return Record(fields, list(feature))
        if isinstance(feature, Image | Audio) and feature.decode and len(array):
            return self._media(array, feature, name)
        return Rows(array.to_pylist())

    def cell(self, array: pa.Array, row: int, feature: Feature, name: str) -> object:
        """`self.batch(...).rows()[row]`, without the other rows."""
        if self.type is None and not is_media(feature):
            return array[row].as_py()
        if isinstance(feature, List) and (items := array[row].values) is not None:
            return columnar(self.batch(items, feature.feature, name, stacked=True), self.form)
        return self.batch(array.slice(row, 1), feature, name).rows()[0]

    def _objects(self, cells: list[Any], name: str, stacked: bool) -> Batch:
        """What user code has made in a stream. Tensors and images need not go through Arrow, and others cannot."""
        if all(is_tensor(cell) for cell in cells):
            return Rows(cells if self.type == "torch" else [cell.numpy(force=True) for cell in cells])
        if all(map(is_pil_image, cells)):
            from feedline.datasets._formats.images import as_arrays

            return as_arrays(cells, self.form, self.channels_last)
        try:
            table, features, *_ = encode_columns({name: cells})
        except (TypeError, ValueError):
            return Rows(cells)
        return self.column(table[name].chunks, features[name], name, stacked)

    def _others(self, array: pa.Array) -> Batch:
        if pa.types.is_null(array.type) and len(array) == 0:  # The items of lists that are all empty.
            return ArrayBatch(np.empty(0, np.float32), self.form)
        times = pa.types.is_timestamp(array.type) or pa.types.is_duration(array.type) or pa.types.is_date(array.type)
        return Rows(list(array.to_numpy(zero_copy_only=False)) if times and self.type == "numpy" else array.to_pylist())

    def _media(self, array: pa.Array, feature: Image | Audio, name: str) -> Batch:
        try:
            if isinstance(feature, Audio):
                from feedline.datasets._formats.audio import decode_sounds

                return decode_sounds(array, feature, self.form, name)
            from feedline.datasets._formats.images import decode_images

            return decode_images(array, feature, self.form, self.channels_last, name)
        except ModuleNotFoundError as error:
            raise missing_extra("audio" if isinstance(feature, Audio) else "vision", error) from error

    @functools.cached_property
    def _asked_dtype(self) -> np.dtype[np.generic] | None:
        if has_torch() and isinstance(self.dtype, torch.dtype):
            dtype = torch.float32 if self.dtype is torch.bfloat16 else self.dtype
            return torch.empty(0, dtype=dtype).numpy().dtype
        return None if self.dtype is None else np.dtype(self.dtype)

    def _target(self, stored: np.dtype[np.generic], stacked: bool) -> np.dtype[np.generic]:
        if self.type is None:  # As Python's ints and floats are collated.
            return stored if stored.kind == "b" else np.dtype(np.float64 if stored.kind == "f" else np.int64)
        if self._asked_dtype is not None:
            return self._asked_dtype
        if self.type == "numpy" and stored == np.float64 and not stacked:
            return stored
        if stored.kind == "b" or (self.keep_dtypes and stored.itemsize <= self._widest.itemsize):
            return stored
        return np.dtype(np.float32) if stored.kind == "f" else self._widest

    def _numbers(self, array: pa.Array, name: str, stacked: bool) -> Batch:
        if self.type is None and (array.null_count or pa.types.is_uint64(array.type)):
            return Rows(array.to_pylist())
        if array.null_count and not pa.types.is_floating(array.type):  # Among floats it becomes NaN.
            raise ValueError(
                f"The column {name!r} has a null, which the {self.type} format cannot hold. Fill it with `map`, drop "
                "its row with `filter`, or leave the column out with `columns=`."
            )
        values = array.to_numpy(zero_copy_only=False)
        out = buffers.empty(values.shape, self._target(values.dtype, stacked))
        if np.can_cast(values.dtype, out.dtype):
            out[:] = values
        else:
            self._narrow(values, out, name)
        if self.dtype is not None and has_torch() and self.dtype is torch.bfloat16:  # NumPy has no such type.
            return ArrayBatch(torch.from_numpy(out).bfloat16(), self.form)
        return ArrayBatch(out, self.form)

    def _narrow(self, values: np.ndarray, out: np.ndarray, name: str) -> None:
        with np.errstate(all="ignore"):
            out[:] = values
        rounds = out.dtype.kind == values.dtype.kind == "f"
        changed = np.isinf(out) if rounds else out != values
        if changed.any() and (lost := values[changed & np.isfinite(values) if rounds else changed]).size:
            way_out = "Turn on jax_enable_x64" if self.type == "jax" else "Pass keep_dtypes=True to the format"
            raise ValueError(
                f"The column {name!r} has {lost[0]}, which {out.dtype} cannot hold. {way_out}, or cast the column."
            )

    @property
    def converts(self) -> bool:
        """Whether `convert` has anything to do for rows."""
        return self.type == "jax" or self.device is not None

    def convert(self, value: Any) -> Any:
        """The last step for rows and batches: to the device, or to this format's kind of array."""
        if self.type == "jax":
            import jax

            device = self.device
            if isinstance(device, str):
                device = next((each for each in jax.devices() if str(each) == device), device)
            return map_arrays(value, lambda array: jax.device_put(np.asarray(array), device))
        return value if self.device is None else map_arrays(value, lambda tensor: tensor.to(self.device))


def to_pandas(table: pa.Table, features: Mapping[str, Feature]) -> pd.DataFrame:
    """Integers with nulls get pandas' nullable types, since floats would round them."""
    import pandas as pd

    frame = table.to_pandas(integer_object_nulls=True)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if column.null_count and pa.types.is_integer(column.type):
            frame[name] = pd.array(frame[name], str(column.type).replace("u", "U").replace("int", "Int"))
        elif isinstance(features[name], ArrayND):
            arrays = Formatter("numpy", keep_dtypes=True).column(column.chunks, features[name], name).rows()
            frame[name] = pd.Series(arrays, dtype=object)
    return frame
