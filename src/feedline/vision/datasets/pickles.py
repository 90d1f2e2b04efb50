"""Read CIFAR's pickles without running anything that they name.

NumPy is not let in either: an array of objects over raw bytes gives a pickle pointers of its own choosing. The names
that arrays are saved under lead to stand-ins, which only ever make arrays of integers.
"""

from __future__ import annotations

import io
import pickle
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray


def _as_bytes(data: str | bytes) -> bytes:
    """Python 2 saved bytes as strings, and Python 3 does so in the old protocols."""
    return data.encode("latin1") if isinstance(data, str) else data


class _Type:
    def __init__(self, code: str, *flags: object) -> None:
        if not re.fullmatch("[iu][1248]", code):
            raise pickle.UnpicklingError(f"it holds an array of the type {code!r}, not of integers")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[int, Literal["<", ">", "|"], *tuple[object, ...]]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


def _from_buffer(data: str | bytes, kind: _Type, shape: Sequence[int], order: Literal["C", "F"]) -> NDArray[np.integer]:
    return np.frombuffer(_as_bytes(data), kind.dtype).reshape(shape, order=order)


class _Array:
    def __init__(self, *arguments: object) -> None:
        """Before protocol 5 an array is made empty, and its contents follow."""

    def __setstate__(self, state: tuple[int, Sequence[int], _Type, bool, str | bytes]) -> None:
        _, shape, kind, by_columns, data = state
        self.array = _from_buffer(data, kind, shape, "F" if by_columns else "C")


class _Buffer(_Array):
    def __init__(self, *arguments: Any) -> None:
        self.array = _from_buffer(*arguments)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., object]:
        # Functions are made anew, since a pickle can set the attributes of one.
        match f"{module}.{name}".replace("numpy._core.", "numpy.core."):
            case "numpy.dtype":
                return _Type
            case "numpy.ndarray" | "numpy.core.multiarray._reconstruct":
                return _Array
            case "numpy.core.numeric._frombuffer":
                return _Buffer
            case "numpy.core.multiarray.scalar":
                return lambda kind, data: _from_buffer(data, kind, (), "C").item()
            case "_codecs.encode":
                return lambda text, encoding: _as_bytes(text)
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which a file of data has no need of")


def load_record(data: bytes) -> dict[str, object]:
    """A pickled dict of plain values and arrays of integers. Raises ValueError for anything else."""
    try:
        record = _Unpickler(io.BytesIO(data), encoding="latin1").load()
        return {key: value.array if isinstance(value, _Array) else value for key, value in record.items()}
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ValueError(f"it is not a pickled dict of plain data ({type(error).__name__}: {error})") from None
