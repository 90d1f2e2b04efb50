"""The protocol of everything that is read by index, and how a dataset becomes one."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from feedline.core.batch import Batch, Indices
from feedline.core.deferred import is_tensor
from feedline.core.destination import Destination
from feedline.core.keys import RandomKey, draw_seed
from feedline.core.memory.arena import Arena

T = TypeVar("T")
_READING = ("__getitem__", "__getitems__", "__len__")


class SlowPath(NamedTuple):
    """A part of the user's code that is called as written. It needs seeding, and holds the GIL."""

    name: str
    advice: str = ""  # The rest of a sentence that begins with the name, and says what would be quicker.


@dataclass(frozen=True)
class Traits:
    """What the loader needs to know to choose an executor, and to explain itself."""

    notes: tuple[str, ...] = ()  # What runs, a line each.
    user_code: tuple[SlowPath, ...] = ()
    sample_bytes: int = 0  # Roughly how much memory making one sample goes through.
    draws: bool = False  # Whether `take` uses its key.
    immutable: bool = False  # Whether no one could tell if it were read ahead.

    def __add__(self, other: Traits) -> Traits:
        return Traits(
            notes=tuple(dict.fromkeys(self.notes + other.notes)),
            user_code=tuple(dict.fromkeys(self.user_code + other.user_code)),
            sample_bytes=self.sample_bytes + other.sample_bytes,
            draws=self.draws or other.draws,
            immutable=self.immutable and other.immutable,
        )


class Indexed(Protocol):
    """A plan for reading a dataset. It is a snapshot: the loader makes one for each epoch."""

    def __len__(self) -> int: ...

    def take(self, indices: Indices, key: RandomKey) -> Batch:
        """The samples at `indices`, of which there is at least one. Negative ones count from the end."""

    def traits(self) -> Traits:
        """What runs when samples are taken, and what that costs."""

    def identity(self) -> list[object]:
        """Strings, numbers and arrays that tell this data from other data. A saved state holds their digest."""


class Planning:
    """What lasts from one epoch's plan to the next: converted indexes, and the cache."""

    def __init__(self, arena: Arena | None = None, destination: Destination | None = None) -> None:
        self.arena = arena
        self.destination = destination  # Set if batches go through `default_collate` and then to a device.
        self.collated = False  # Whether the samples will go through `default_collate`.
        self.live = False  # Whether the loader has no workers, so that a change must show in the next batch.
        self.calls_user_code = True  # Whether the last plan calls any of the user's code.
        self.outdated = False  # Whether the cache holds what the last plan no longer asks for.
        self.device_caches: dict[int, tuple[object, Any]] = {}  # The device's caches, by their places in the plan.
        self._kept: list[tuple[object, Any]] = []
        self._place = 0
        self._watched: list[Callable[[], bool]] = []

    def __getstate__(self) -> dict[str, object]:
        """What is on the device stays with this process."""
        return vars(self) | {"device_caches": {}}

    def restart(self) -> Planning:
        """Begin the next plan, whose calls of `keep` are matched in turn with those of the last."""
        self._place, self._watched = 0, []
        return self

    def watch(self, unchanged: Callable[[], bool]) -> None:
        """Note a quick test of whether a setting that the plan has copied, such as a transform, is still the same.

        Without workers, torch reads the dataset anew for each batch. So such a loader runs these tests before each
        batch, and plans again if one fails. So does a worker process in which user code runs.
        """
        self._watched.append(unchanged)

    def watch_attributes(self, owner: object, *names: str) -> None:
        """Watch that these attributes stay the same objects."""
        held = [getattr(owner, name, None) for name in names]
        self.watch(lambda: all(map(operator.is_, held, [getattr(owner, name, None) for name in names])))

    def is_current(self) -> bool:
        """Whether all that the plan has copied is still the same."""
        return all(map(operator.call, self._watched))

    def device_cache(self, source: object, make: Callable[[], T]) -> T:
        """As `keep`, for a cache on the device. One that no longer serves is dropped."""
        place = self._place
        token = self.keep(source, object)
        if self.device_caches.get(place, (None,))[0] is not token:
            self.device_caches.pop(place, None)
            self.device_caches[place] = token, make()
        return self.device_caches[place][1]

    def keep(self, source: object, make: Callable[[], T], *, cached: bool = False) -> T:
        """`make()`, or the last plan's result at this point if `source` equals what it was then.

        Comparing two lists of the same objects is many times faster than converting one.
        """
        place, self._place = self._place, self._place + 1
        if place < len(self._kept) and type(self._kept[place][0]) is type(source) and self._kept[place][0] == source:
            return self._kept[place][1]
        self.outdated |= cached and place < len(self._kept)
        value = make()
        self._kept[place : place + 1] = [(source.copy() if type(source) is list else source, value)]
        return value


def is_unpatched(kind: type, name: str) -> bool:
    """Whether this method, if `kind` has it, is the one that was written in the class that holds it."""
    for owner in kind.__mro__:
        if name in vars(owner):
            method = getattr(owner, name)
            return is_defined_as(method, owner.__module__, f"{owner.__qualname__}.{name}")
    return True


def is_defined_as(function: object, module: str, name: str) -> bool:
    """Whether it was written under this name in this module. A wrapper can copy names, but not code or globals."""
    code, home = getattr(function, "__code__", None), sys.modules.get(module)
    return code is not None and home is not None and code.co_qualname == name and function.__globals__ is vars(home)  # type: ignore[attr-defined]


def behaves_as(dataset: object, base: type) -> bool:
    """Whether `dataset` is a `base` in which nothing by which its samples are read is overridden or patched."""
    kind = type(dataset)
    return (
        isinstance(dataset, base)
        and kind.__getattribute__ is base.__getattribute__
        and all(getattr(kind, name, None) is getattr(base, name, None) for name in _READING)
        and all(is_unpatched(base, name) for name in _READING)
        and "__getitems__" not in getattr(dataset, "__dict__", ())
    )


def as_it_is_now(values: object) -> Any:
    """A copy of a list, an array or a tensor, as a forked worker has one. Threads would see later edits.

    Memory that belongs to something else may be shared on purpose, so that workers do see edits. It is not copied.
    """
    if is_tensor(values):
        private = values.is_cpu and values.untyped_storage().resizable() and not values.is_shared()
        return values.clone() if private and not values.requires_grad else values
    return values.copy() if type(values) is list or (type(values) is np.ndarray and values.flags.owndata) else values


def take_outside_loader(source: Indexed, indices: Sequence[int]) -> list[Any]:
    """The samples for a dataset's own `__getitem__`. Any randomness comes from torch's generator, as it would there."""
    if len(indices) == 0:
        return []
    key = RandomKey(draw_seed() if source.traits().draws else 0, range(len(indices)))
    return source.take(np.array(indices, np.int64), key).rows()


def in_range(indices: Indices, length: int) -> Indices:
    """`indices` with negative ones counted from the end. Raises IndexError for one that is out of range."""
    if indices.view(np.uint64).max() < length:
        return indices
    outside = (indices < -length) | (indices >= length)
    if outside.any():
        raise IndexError(f"Index {indices[outside][0]} is out of range for a dataset of {length} samples.")
    return indices % length


def as_indices(values: object) -> Indices | None:
    """`values` as an index array, or None unless they are one or more integers."""
    if isinstance(values, range):
        return np.arange(values.start, values.stop, values.step) if values else None
    try:
        array = np.asarray(values)
    except (TypeError, ValueError):
        return None
    if array.dtype.kind not in "iu" or array.ndim != 1 or len(array) == 0:
        return None
    return np.ascontiguousarray(array, np.int64)
