"""The three global generators that user code draws from: `random`, NumPy's and torch's.

They are saved, seeded and restored around every batch of user code. The public calls for that take 60 µs, which
is more than a small batch does. So the two Mersenne Twisters are copied as bytes where their layout checks out.
"""

from __future__ import annotations

import base64
import ctypes
import hashlib
import random
import struct
import zlib
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.core.user_code.held_generators import LibraryGenerators

_TWISTER = struct.Struct("=625I")  # 624 words and a position.
_python: Any = random.random.__self__  # type: ignore[attr-defined]
_numpy: Any = np.random
_torch = torch.default_generator


def _bytes_at(address: int) -> memoryview:
    return memoryview((ctypes.c_char * _TWISTER.size).from_address(address)).cast("B")


def _python_bytes() -> bytes:
    *words, position = _python.getstate()[1]
    return _TWISTER.pack(position, *words)


_python_memory: memoryview | None = _bytes_at(id(_python) + object.__basicsize__)
if _python_memory != _python_bytes():
    _python_memory = None
_numpy_memory: tuple[Any, memoryview | None] = None, None


def _numpy_twister() -> memoryview | None:
    """The state of NumPy's global generator, unless the user has put in another algorithm."""
    global _numpy_memory
    current = _numpy.get_bit_generator()
    if current is not _numpy_memory[0]:
        twister = type(current) is np.random.MT19937
        _numpy_memory = current, _bytes_at(current.ctypes.state_address) if twister else None
    return _numpy_memory[1]


class Snapshot(NamedTuple):
    """Both Python and NumPy make normal draws in pairs, and may hold a spare one."""

    python: bytes
    python_spare: float | None
    numpy: Any
    numpy_spare: float | None
    torch: torch.Tensor

    def equals(self, other: Snapshot) -> bool:
        return not self.differences(other)

    def differences(self, other: Snapshot) -> set[str]:
        """The names of the generators whose states differ."""
        same_numpy = (
            self.numpy == other.numpy if isinstance(self.numpy, bytes) else repr(self.numpy) == repr(other.numpy)
        )
        same = {"python": self.python == other.python, "numpy": same_numpy, "torch": self.torch.equal(other.torch)}
        return {name for name, is_same in same.items() if not is_same}

    def taking(self, names: Collection[str], other: Snapshot) -> Snapshot:
        """This one, with the named generators as they are in `other`."""
        fields = (field for field in self._fields if field.removesuffix("_spare") in names)
        return self._replace(**{field: getattr(other, field) for field in fields})

    def to_json(self) -> list[Any]:
        numpy = pack(self.numpy) if isinstance(self.numpy, bytes) else None
        return [pack(self.python), self.python_spare, numpy, self.numpy_spare, pack_state(self.torch)]

    @classmethod
    def from_json(cls, saved: list[Any]) -> Snapshot:
        numpy = unpack(saved[2]) if saved[2] and _numpy_twister() else np.random.get_state(legacy=False)
        return cls(unpack(saved[0]), saved[1], numpy, saved[3], unpack_state(saved[4]))


def pack(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data)).decode()


def unpack(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))


def pack_state(state: torch.Tensor) -> str:
    """A torch generator's state as text."""
    return pack(state.numpy().tobytes())


def unpack_state(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(unpack(text)), dtype=torch.uint8)


def take() -> Snapshot:
    """The generators' state. It leaves NumPy's disturbed, so seed or restore them next."""
    python = _python_bytes() if _python_memory is None else _python_memory.tobytes()
    memory = _numpy_twister()
    if memory is None:
        return Snapshot(python, _python.gauss_next, np.random.get_state(legacy=False), None, _torch.get_state())
    numpy = memory.tobytes()
    normal = np.random.standard_normal()  # It was a spare if the Twister has not moved.
    return Snapshot(
        python, _python.gauss_next, numpy, normal if memory.tobytes() == numpy else None, _torch.get_state()
    )


def restore(snapshot: Snapshot) -> None:
    python, _python.gauss_next, numpy, numpy_spare, torch_state = snapshot
    if _python_memory is None:
        position, *words = _TWISTER.unpack(python)
        _python.setstate((3, (*words, position), snapshot.python_spare))
    else:
        _python_memory[:] = python
    memory = _numpy_twister()
    if not isinstance(numpy, bytes):
        np.random.set_state(numpy)
    elif numpy_spare is None and memory is not None:
        _numpy.set_bit_generator(_numpy_memory[0])  # Drops any spare.
        memory[:] = numpy
    else:
        *words, position = _TWISTER.unpack(numpy)
        np.random.set_state(("MT19937", words, position, numpy_spare is not None, numpy_spare or 0.0))  # type: ignore[arg-type]
    _torch.set_state(torch_state)


def snapshot() -> Snapshot:
    """The generators' state, which stays as it is."""
    state = take()
    restore(state)
    return state


def seed(*parts: int) -> None:
    """Seed all three, each differently: NumPy and torch would give the same stream for the same number."""
    digest = hashlib.blake2b(b"%d," * len(parts) % parts, digest_size=20).digest()
    for_python, for_torch, for_numpy = struct.unpack("<QQI", digest)
    _python.seed(for_python)
    np.random.seed(for_numpy)
    _torch.manual_seed(for_torch >> 1)


class Private:
    """A stream of its own for some user code. Inside `with`, the global generators are that stream."""

    def __init__(self, state: Snapshot) -> None:
        self.state = state

    @classmethod
    def seeded(cls, *parts: int) -> Private:
        outer = take()
        seed(*parts)
        private = cls(take())
        restore(outer)
        return private

    def __enter__(self) -> None:
        self._outer = take()
        restore(self.state)

    def __exit__(self, *_: object) -> None:
        self.state = take()
        restore(self._outer)


def call_seeded(key: int | None, position: int, function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, seeded unless there is no key. The caller's generators are put back."""
    if key is None:
        return function(*args)
    callers = take()
    try:
        seed(key, position)
        with LibraryGenerators(function).seeded(key, position):
            return function(*args)
    finally:
        restore(callers)
