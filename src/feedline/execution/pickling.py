"""Pickling that keeps array data out of the pickle, takes lambdas, and keeps an error's type."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import io
import pickle
import sys
import traceback
from collections import ChainMap
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from types import FunctionType, NotImplementedType
from typing import Any, ClassVar, NamedTuple, TypeVar

import cloudpickle
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from feedline.core.errors import locate
from feedline.core.torch_private import wraps_no_memory
from feedline.execution.executor import UNSENDABLE, Outcome

T = TypeVar("T")
_Reduced = tuple[Callable[..., object], tuple[object, ...]]  # A function that rebuilds an object, and its arguments.
_PICKLING_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__slots__")
_NUMPY_TYPES = {
    torch.from_numpy(np.empty(0, code)).dtype
    for code in ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8", "c16"]
}


class Pickled(NamedTuple):
    body: bytes
    arrays: list[NDArray[np.uint8]]  # The buffers that were left out of it, as views. `pickle.loads` needs them.


def _from_bytes(data: bytes | bytearray | NDArray[np.uint8], code: str, shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, code).reshape(shape))


def _restore(dense: Tensor, dtype: torch.dtype, axes: list[int], kind: type, state: dict[str, object]) -> Tensor:
    tensor = dense.view(dtype).permute(axes)
    tensor = tensor if kind is Tensor else tensor.as_subclass(kind)
    vars(tensor).update(state)
    return tensor


def _pickles_itself(kind: type) -> bool:
    """Whether a subclass of tensors has a way of its own, as `Parameter` has."""
    return any(getattr(kind, name, None) is not getattr(Tensor, name, None) for name in _PICKLING_HOOKS)


def _reduce_tensor(tensor: Tensor) -> _Reduced | NotImplementedType:
    """Describe a tensor by a NumPy buffer, which the pickler hands over instead of copying it."""
    kind = type(tensor)
    if kind is not Tensor and (wraps_no_memory(tensor) or _pickles_itself(kind)):
        return NotImplemented
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.requires_grad or tensor.is_quantized:
        return NotImplemented
    if tensor.is_nested or tensor.is_conj() or tensor.is_neg() or tensor.numel() == 0:
        return NotImplemented
    if kind is Tensor and tensor.dtype in _NUMPY_TYPES and tensor.is_contiguous() and not vars(tensor):
        array = tensor.numpy()
        return _from_bytes, (pickle.PickleBuffer(array.data), array.dtype.str, array.shape)
    order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])  # Keeps channels last, if they are.
    dense = tensor.as_subclass(Tensor).permute(order).contiguous()
    if dense.dtype not in _NUMPY_TYPES:
        dense = dense.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[dense.dtype.itemsize])
    axes = [order.index(axis) for axis in range(tensor.ndim)]
    return _restore, (dense, tensor.dtype, axes, kind, vars(tensor))


class _ByName(pickle.Pickler):
    def reducer_override(self, value: object) -> _Reduced | NotImplementedType:
        return _reduce_tensor(value) if isinstance(value, Tensor) else NotImplemented


class _ByValue(cloudpickle.Pickler):
    """For lambdas, and for classes that cannot be imported."""

    def reducer_override(self, value: object) -> _Reduced | NotImplementedType:
        return _reduce_tensor(value) if isinstance(value, Tensor) else super().reducer_override(value)


@functools.cache
def _defined_on_import() -> set[str]:
    """The functions and classes of the main script that a new process gets by importing it."""
    try:
        statements = ast.parse(inspect.getsource(sys.modules["__main__"])).body
    except (OSError, TypeError):  # A notebook or a prompt.
        return set()
    return {node.name for node in statements if isinstance(node, ast.FunctionDef | ast.ClassDef)}


class _ForNewProcess(_ByValue):
    """Also takes queues, locks and shared tensors, as `multiprocessing` does."""

    dispatch_table: ClassVar[ChainMap[type, Any]] = ChainMap({}, cloudpickle.Pickler.dispatch_table)

    def reducer_override(self, value: object) -> _Reduced | NotImplementedType:
        if isinstance(value, Tensor) and value.layout == torch.strided and value.is_shared():
            return NotImplemented
        named = value if isinstance(value, type | FunctionType) else None
        if named is not None and named.__module__ == "__main__" and named.__qualname__ in _defined_on_import():
            return NotImplemented
        return super().reducer_override(value)


def _dumps(pickler: type[pickle.Pickler], value: object, least: int) -> Pickled:
    file = io.BytesIO()
    left_out: list[NDArray[np.uint8]] = []

    def keep_in(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < least:
            return True
        left_out.append(np.frombuffer(buffer.raw(), np.uint8))
        return False

    pickler(file, 5, buffer_callback=keep_in).dump(value)
    return Pickled(file.getvalue(), left_out)


def dumps(value: object, least: int = sys.maxsize) -> Pickled:
    """The pickle, and the buffers of `least` bytes or more that it leaves out. By default it leaves out none."""
    try:
        return _dumps(_ByName, value, least)
    except (pickle.PicklingError, AttributeError):
        return dumps_by_value(value, least)


def dumps_by_value(value: object, least: int = sys.maxsize) -> Pickled:
    """As `dumps`, for a process that cannot import the main script."""
    return _dumps(_ByValue, value, least)


def dumps_for_new_process(value: object, least: int) -> Pickled:
    """As `dumps`, while `multiprocessing` is starting the process."""
    _ForNewProcess.dispatch_table.maps[0] = ForkingPickler(io.BytesIO()).dispatch_table  # Imports add to it.
    return _dumps(_ForNewProcess, value, least)


class WorkerTraceback(Exception):
    """Where in the worker an error was raised. It is shown as that error's cause."""


def _error_types(base: type[BaseException] = BaseException) -> Iterator[type[BaseException]]:
    yield base
    for kind in base.__subclasses__():
        yield from _error_types(kind)


def _unpack_error(
    whole: bytes, parts: bytes, lineage: list[tuple[str, str]], message: str, notes: list[str], trace: str
) -> BaseException:
    error = None
    with contextlib.suppress(Exception):
        error = pickle.loads(whole)
    if error is None or str(error) != message:  # Many error classes cannot be called with their own `args`.
        known = {(kind.__module__, kind.__qualname__): kind for kind in _error_types()}
        kind = next(known[name] for name in lineage if name in known)
        error = kind.__new__(kind)
        error.args = (message,)
        with contextlib.suppress(Exception):
            error.args, error.__dict__ = pickle.loads(parts)
    if notes:
        error.__notes__ = notes
    error.__cause__ = WorkerTraceback(f"\n{trace}")
    return error


class PackedError:
    """Unpickles as the error that it was made from, whatever that holds."""

    def __init__(self, error: BaseException) -> None:
        whole = parts = b""
        with contextlib.suppress(Exception):
            parts = cloudpickle.dumps((error.args, vars(error)))
            whole = pickle.dumps(error)
        # A spawned worker has imported the main script under another name.
        kinds = type(error).__mro__
        lineage = [(kind.__module__.replace("__mp_main__", "__main__"), kind.__qualname__) for kind in kinds]
        trace = "".join(traceback.format_exception(error))
        self._fields = whole, parts, lineage, str(error), getattr(error, "__notes__", []), trace

    def __reduce__(self) -> _Reduced:
        return _unpack_error, self._fields


def pack_outcome(pack: Callable[[tuple[object, PackedError | None, object]], T], outcome: Outcome[object, object]) -> T:
    """Give its fields to `pack`, which pickles them. If that fails, `pack` is given the error in their place."""
    try:
        return pack((outcome.value, None if outcome.error is None else PackedError(outcome.error), outcome.report))
    except ConnectionError:  # The parent has gone.
        raise
    except Exception as error:
        return pack((None, PackedError(locate(error, "in sending a batch from a worker")), UNSENDABLE))
