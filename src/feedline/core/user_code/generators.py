"""The three global generators that user code draws from: `random`, NumPy's and torch's.

They are saved, seeded and restored around every batch of user code. The public calls for that take 60 µs, which
is more than a small batch does. So the two Mersenne Twisters are copied as raw memory. Each one's layout is checked
when it is first used. If that fails, the public calls take over, and give the very same snapshots.
"""

from __future__ import annotations

import base64
import ctypes
import functools
import hashlib
import logging
import random
import struct
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar, TypeVarTuple

import numpy as np
import torch

from feedline.core.user_code.held_generators import LibraryGenerators

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

log = logging.getLogger("feedline")
_TWISTER = struct.Struct("=625I")  # 624 words and a position. Python has the position first, and NumPy has it last.
_python: Any = random.random.__self__  # type: ignore[attr-defined]
_numpy: Any = np.random  # Its type stubs lack some of the calls that are used here.
_torch = torch.default_generator


def _checked_memory(library: str, address: int, state: bytes) -> memoryview | None:
    """The memory at this address, provided that it holds the `state` that the public calls have given."""
    memory = memoryview((ctypes.c_char * _TWISTER.size).from_address(address)).cast("B")
    if memory == state:
        return memory
    log.info("%s's random generator has an unknown layout, so it is saved and restored by slower calls.", library)
    return None


def _python_bytes() -> bytes:
    *words, position = _python.getstate()[1]
    return _TWISTER.pack(position, *words)


@functools.cache
def _python_memory() -> memoryview | None:
    return _checked_memory("Python", id(_python) + object.__basicsize__, _python_bytes())


def _numpy_bytes(twister: np.random.MT19937) -> bytes:
    state = twister.state["state"]
    return _TWISTER.pack(*state["key"].tolist(), state["pos"])


@functools.lru_cache(1)  # The cache also keeps the generator alive, and so its memory valid.
def _numpy_memory(twister: np.random.MT19937) -> memoryview | None:
    return _checked_memory("NumPy", twister.ctypes.state_address, _numpy_bytes(twister))


def _numpy_twister() -> np.random.MT19937 | None:
    """NumPy's global bit generator, unless the user has put in another algorithm."""
    current = _numpy.get_bit_generator()
    return current if type(current) is np.random.MT19937 else None


class Snapshot(NamedTuple):
    """The state of all three. Python and NumPy make normal draws in pairs, so each may hold a spare one."""

    python: bytes
    python_spare: float | None
    numpy: bytes | Mapping[str, object]  # For any algorithm but the Mersenne Twister, it is NumPy's own dict.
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

    def to_json(self) -> list[str | float | None]:
        numpy = pack(self.numpy) if isinstance(self.numpy, bytes) else None
        return [pack(self.python), self.python_spare, numpy, self.numpy_spare, pack_state(self.torch)]

    @classmethod
    def from_json(cls, saved: Sequence[Any]) -> Snapshot:
        numpy = unpack(saved[2]) if saved[2] and _numpy_twister() else np.random.get_state(legacy=False)
        return cls(unpack(saved[0]), saved[1], numpy, saved[3], unpack_state(saved[4]))


def pack(data: bytes) -> str:
    """Bytes as text that a JSON state can hold."""
    return base64.b64encode(zlib.compress(data)).decode()


def unpack(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))


def pack_state(state: torch.Tensor) -> str:
    """A torch generator's state as text."""
    return pack(state.numpy().tobytes())


def unpack_state(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(unpack(text)), dtype=torch.uint8)


def _take_numpy() -> tuple[bytes | Mapping[str, object], float | None]:
    if (twister := _numpy_twister()) is None:
        return np.random.get_state(legacy=False), None
    if (memory := _numpy_memory(twister)) is None:
        public = _numpy.get_state(legacy=False)
        return _numpy_bytes(twister), public["gauss"] if public["has_gauss"] else None
    state = memory.tobytes()
    normal = np.random.standard_normal()  # It was a spare if the Twister has not moved.
    return state, normal if memory.tobytes() == state else None


def take() -> Snapshot:
    """The generators' state. Reading it may draw from NumPy's, so seed or restore them next."""
    python = _python_bytes() if (memory := _python_memory()) is None else memory.tobytes()
    return Snapshot(python, _python.gauss_next, *_take_numpy(), _torch.get_state())


def restore(snapshot: Snapshot) -> None:
    """Put all three generators into this state."""
    python, _python.gauss_next, numpy, numpy_spare, torch_state = snapshot
    if (memory := _python_memory()) is None:
        position, *words = _TWISTER.unpack(python)
        _python.setstate((3, (*words, position), snapshot.python_spare))
    else:
        memory[:] = python
    if not isinstance(numpy, bytes):
        _numpy.set_state(numpy)
    elif numpy_spare is None and (twister := _numpy_twister()) and (memory := _numpy_memory(twister)):
        _numpy.set_bit_generator(twister)  # This drops any spare draw, which is kept outside the Twister.
        memory[:] = numpy
    else:
        *words, position = _TWISTER.unpack(numpy)
        _numpy.set_state(("MT19937", words, position, numpy_spare is not None, numpy_spare or 0.0))
    _torch.set_state(torch_state)


def snapshot() -> Snapshot:
    """The generators' state, which stays as it is."""
    state = take()
    restore(state)
    return state


def _seeds_from(parts: tuple[int, ...]) -> tuple[int, int, int]:
    """Each generator gets another, since NumPy and torch would give the same stream for the same number."""
    digest = hashlib.blake2b(b"%d," * len(parts) % parts, digest_size=20).digest()
    for_python, for_torch, for_numpy = struct.unpack("<QQI", digest)
    return for_python, for_numpy, for_torch >> 1


def _seed_each(for_python: int, for_numpy: int, for_torch: int) -> None:
    _python.seed(for_python)
    np.random.seed(for_numpy % 2**32)
    _torch.manual_seed(for_torch)


def seed(*parts: int) -> None:
    """Seed all three from these numbers."""
    _seed_each(*_seeds_from(parts))


class Private:
    """Random state for some user code alone. Inside `with`, the global generators go on from this state."""

    def __init__(self, state: Snapshot) -> None:
        self.state = state

    @classmethod
    def of(cls, seeds: tuple[int, int, int]) -> Self:
        """The state that these seeds for Python, NumPy and torch give. The global generators stay as they are."""
        outer = take()
        _seed_each(*seeds)
        private = cls(take())
        restore(outer)
        return private

    @classmethod
    def seeded(cls, *parts: int) -> Self:
        """The state that `seed` gives for these numbers."""
        return cls.of(_seeds_from(parts))

    def __enter__(self) -> None:
        self._outer = take()
        restore(self.state)

    def __exit__(self, *_: object) -> None:
        self.state = take()
        restore(self._outer)


def call_seeded(key: int | None, position: int, function: Callable[[*Ts], T], *args: *Ts) -> T:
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
