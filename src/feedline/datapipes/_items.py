"""The chunk of a pipe: some items, of any kind."""

from __future__ import annotations

import copy
import io
import itertools
import pickle
from array import array
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data.datapipes.utils.common import StreamWrapper

from feedline.core.batch import Indices
from feedline.datapipes._files import File
from feedline.datapipes._types import T, U
from feedline.execution.executor import size_of
from feedline.execution.pickling import PackedError, dumps

CHUNK_BYTES = 4 << 20
_CHUNK_ITEMS = 256
_STREAMS = io.IOBase, StreamWrapper
_ATOMS = frozenset({int, float, bool, str, bytes, type(None)})
_COLLECTIONS = list, dict, set, deque, bytearray, array, np.ndarray
_LIGHT_BYTES = 1024  # If a chunk's first item is smaller than this, the others are not measured.


class DataChunk(list[T]):
    """A batch or a group of items."""

    __slots__ = ()

    @property
    def items(self) -> list[T]:
        """The items as a plain list."""
        return list(self)

    def raw_iterator(self) -> Iterator[T]:
        """The same as `iter(self)`."""
        return iter(self)

    def as_str(self, indent: str = "") -> str:
        """The items in brackets, each as `str` shows it."""
        return f"{indent}[{', '.join(map(str, self))}]"


class Items:
    """Some items that follow one another in a pipe.

    The chunk is `fleeting` if an item may stop being valid once the next is made, as an open file may. If it has an
    `error`, that is raised after the items have been delivered.
    """

    __slots__ = ("_packed", "error", "fleeting", "items")

    def __init__(self, items: Any, fleeting: bool = False, error: Exception | None = None) -> None:
        self.items = items  # A list, or numbers as a range or an array.
        self.fleeting, self.error = fleeting, error
        self._packed: bytes | None = None

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)

    def copy(self) -> Items:
        return Items([*map(copied, self.items)] if type(self.items) is list else self.items, self.fleeting)

    def pack(self) -> bool:
        """Pickle the items for a worker, and say whether that is possible."""
        try:
            self._packed = dumps(self.items).body
        except Exception:
            return False
        return True

    def __reduce__(self) -> tuple[Callable[..., Items], tuple[object, ...]]:
        if self._packed is not None:
            return _unpack, (self._packed,)
        return Items, (self.items, self.fleeting, self.error and PackedError(self.error))

    def cut(self, start: int, stop: int) -> Items:
        part = self.items[start:stop]
        return Items(part.tolist() if type(part) is np.ndarray else part, self.fleeting)

    def pick(self, indices: Indices) -> Items:
        items = self.items
        if type(items) is list:
            return Items([items[index] for index in indices.tolist()], self.fleeting)
        return Items(indices * items.step + items.start if type(items) is range else items[indices])

    @classmethod
    def join(cls, chunks: Sequence[Items]) -> Items:
        items = list(itertools.chain.from_iterable(chunk.items for chunk in chunks))
        return cls(items, any(chunk.fleeting for chunk in chunks))


def _unpack(packed: bytes) -> Items:
    return Items(pickle.loads(packed))


def batches(items: Iterable[T], size: int, drop_last: bool, wrap: Callable[[list[T]], U]) -> Iterator[U]:
    remaining = iter(items)
    while len(batch := list(itertools.islice(remaining, size))) >= (size if drop_last else 1):
        yield wrap(batch)


def _holds_open_file(item: object) -> bool:
    fields = item.values() if type(item) is dict else item if type(item) is tuple or type(item) is list else (item,)
    return any(isinstance(field, _STREAMS) and type(field) is not Member for field in itertools.islice(fields, 16))


class Member(io.BytesIO):
    """The content of a file in an archive. It stays valid, and can go to a worker."""

    name: str


def copied(item: Any, other: Callable[[object], object] | None = None, depth: int = 4) -> Any:
    """An item that a step may change or read to its end, and leave the original as it is.

    Containers, records, arrays and unread files are copied, and the rest by `other`. The `depth` ends any cycle.
    """
    if (kind := type(item)) in _ATOMS:
        return item
    if depth and kind in (tuple, list, DataChunk):
        return kind(item if _ATOMS.issuperset(map(type, item)) else [copied(each, other, depth - 1) for each in item])
    if depth and kind in (dict, OrderedDict, defaultdict):
        twin = item.copy()
        for key, value in item.items():
            twin[key] = copied(value, other, depth - 1)
        return twin
    if isinstance(item, torch.Tensor):
        return item.clone()  # deepcopy would take the whole storage of a view.
    if kind is np.ndarray and not item.dtype.hasobject:
        return item.copy()
    if kind is File:
        return item if item.in_use else copy.copy(item)
    if isinstance(item, io.BytesIO):
        return item if item.closed else copy.copy(item)
    if other is not None:
        return other(item)
    if depth and isinstance(item, tuple) and hasattr(kind, "_make"):
        return kind._make(copied(each, None, depth - 1) for each in item)
    if depth and _is_record(item):
        twin = copy.copy(item)
        vars(twin).update({name: copied(value, None, depth - 1) for name, value in vars(item).items()})
        return twin
    return copy.copy(item) if isinstance(item, _COLLECTIONS) else item


def _is_record(item: object) -> bool:
    """Whether it is compared by its fields, so that a copy can stand for it."""
    by_value = type(item).__eq__ is not object.__eq__
    return by_value and hasattr(item, "__dict__") and (is_dataclass(item) or type(item) is SimpleNamespace)


def _fill(chunk: Items, items: Iterator[object], room: int) -> None:
    """Add up to `room` items to a chunk that has its first. It ends at an open file, or when it is heavy."""
    weight = size_of(chunk.items[0])
    if chunk.fleeting or weight >= CHUNK_BYTES:
        return
    if weight < _LIGHT_BYTES:
        chunk.items.extend(itertools.islice(items, room))
        return
    for item in itertools.islice(items, room):
        chunk.items.append(item)
        chunk.fleeting = _holds_open_file(item)
        weight += size_of(item)
        if chunk.fleeting or weight >= CHUNK_BYTES:
            return


def chunks_of(items: Iterator[object], room: int = 1, most: int = _CHUNK_ITEMS) -> Iterator[Items]:
    """Chunks start with `room` items and grow. Their sizes depend on the items alone, so a replay gives the same."""
    for first in items:
        chunk = Items([first], _holds_open_file(first))
        try:
            if room > 1:
                _fill(chunk, items, room - 1)
        except Exception:  # It is raised after the items before it.
            yield chunk
            raise
        yield chunk
        room = min(2 * room, most)
