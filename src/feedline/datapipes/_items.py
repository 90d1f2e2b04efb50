"""The chunk of a pipe: some items, of any kind."""

from __future__ import annotations

import copy
import io
import itertools
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data.datapipes.utils.common import StreamWrapper

from feedline.core.batch import Indices
from feedline.execution.executor import size_of
from feedline.execution.pickling import PackedError, dumps

T = TypeVar("T")
CHUNK_BYTES = 4 << 20
_CHUNK_ITEMS = 256
_STREAMS = io.IOBase, StreamWrapper
_LIGHT_BYTES = 1024  # After an item that is smaller, the rest of its chunk is taken unseen.


class DataChunk(list[T]):
    """A batch or a group of items."""

    __slots__ = ()

    def raw_iterator(self) -> Iterator[T]:
        return iter(self)

    def as_str(self, indent: str = "") -> str:
        return f"{indent}[{', '.join(map(str, self))}]"


class Items:
    """It is `fleeting` if its last item may stop being valid once the next is made, as an open file may.

    An `error` is to be raised after the items.
    """

    __slots__ = ("_packed", "error", "fleeting", "items")

    def __init__(self, items: Any, fleeting: bool = False, error: Any = None) -> None:
        self.items, self.fleeting, self.error = items, fleeting, error  # A list, or numbers as a range or an array.
        self._packed: bytes | None = None

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)

    def pack(self) -> bool:
        """Pickle the items for a worker, and say whether that is possible."""
        try:
            self._packed = dumps(self.items, sys.maxsize)[0]
        except Exception:
            return False
        return True

    def __reduce__(self) -> tuple[Any, ...]:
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
        return cls(list(itertools.chain.from_iterable(chunk.items for chunk in chunks)), chunks[-1].fleeting)


def _unpack(packed: bytes) -> Items:
    return Items(pickle.loads(packed))


def batches(items: Iterable[Any], size: int, drop_last: bool, wrap: Callable[[Any], Any]) -> Iterator[Any]:
    remaining = iter(items)
    while len(batch := list(itertools.islice(remaining, size))) >= (size if drop_last else 1):
        yield wrap(batch)


def _holds_open_file(item: Any) -> bool:
    fields = item if type(item) in (tuple, list) else item.values() if type(item) is dict else (item,)
    return any(isinstance(field, _STREAMS) and type(field) is not Member for field in itertools.islice(fields, 16))


class Member(io.BytesIO):
    """The content of a file in an archive. It stays valid, and can go to a worker."""

    name: str


def _fill(chunk: Items, items: Iterator[Any], room: int) -> None:
    if (weight := size_of(chunk.items[0])) < _LIGHT_BYTES:
        chunk.items.extend(itertools.islice(items, room))
        return
    for item in itertools.islice(items, room if weight < CHUNK_BYTES else 0):
        chunk.items.append(item)
        chunk.fleeting, weight = _holds_open_file(item), weight + size_of(item)
        if chunk.fleeting or weight >= CHUNK_BYTES:
            return


def chunks_of(items: Iterator[Any], room: int = 1) -> Iterator[Items]:
    """Chunks start with `room` items and grow. Their sizes depend on the items alone, so a replay gives the same."""
    previous = start = object()
    for first in items:
        mutable = isinstance(first, dict | list | np.ndarray | torch.Tensor)
        chunk = Items([first], (mutable and first is previous) or _holds_open_file(first))
        if mutable and previous is start and room == 1:  # Only the next will show whether the iterator reuses it.
            chunk.items[0] = first.clone() if isinstance(first, torch.Tensor) else copy.copy(first)
        try:
            _fill(chunk, items, 0 if chunk.fleeting else room - 1)
        except Exception:
            yield chunk
            raise
        yield chunk
        previous, room = first, min(2 * room, _CHUNK_ITEMS)
