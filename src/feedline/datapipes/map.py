"""Pipes that are read by index."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Concatenate, Generic, overload

import torch.utils.data as stock

from feedline.datapipes._checks import at_least, callables, pipe
from feedline.datapipes._items import DataChunk, copied
from feedline.datapipes._passes import iterate_alike
from feedline.datapipes._portable import Portable
from feedline.datapipes._setting import Setting
from feedline.datapipes._steps.basic import FromSequence, Shuffle, deep_copy
from feedline.datapipes._steps.ops import NO_HABITS, Habits, mapping
from feedline.datapipes._steps.stage import then
from feedline.datapipes._types import RandomAccess, T, T_co, U
from feedline.datapipes.iter.base import IterDataPipe
from feedline.datapipes.iter.mapping import bound
from feedline.streams.identity import StepIdentity
from feedline.streams.plan import Plan
from feedline.streams.steps import count_batches

__all__ = [
    "Batcher", "Concater", "IterToMapConverter", "MapDataPipe", "MapToIterConverter", "Mapper", "SequenceWrapper",
    "Shuffler", "Zipper",
]  # fmt: skip


class MapDataPipe(Portable, stock.MapDataPipe[T_co]):
    """The base of map pipes. Define `__getitem__` and `__len__`."""

    def __len__(self) -> int:
        raise TypeError(f"{type(self).__name__} has no length.")

    def _keys(self) -> Sequence[Hashable]:
        return range(len(self))

    def __iter__(self) -> Iterator[T_co]:
        try:
            keys = self._keys()
        except TypeError:  # It has no length, so it ends with an IndexError, as any sequence of Python's may.
            return _until_index_error(self)
        return (self[key] for key in keys)

    @overload
    def map(self, fn: Callable[[T_co], U]) -> MapDataPipe[U]: ...
    @overload
    def map(self, fn: Callable[Concatenate[T_co, ...], U], **kwargs: Any) -> MapDataPipe[U]: ...
    def map(
        self,
        fn: Callable[..., U],
        *,
        fn_args: Sequence[object] = (),
        fn_kwargs: Mapping[str, object] | None = None,
        **kwargs: object,
    ) -> MapDataPipe[U]:
        """Call `fn` on each item that is asked for, with any further arguments after the item."""
        return Mapper(self, fn, fn_args=fn_args, fn_kwargs=fn_kwargs, **kwargs)

    def shuffle(self, *, indices: Sequence[Hashable] | None = None) -> IterDataPipe[T_co]:
        """All the items, or those at `indices`, in a new order in each epoch. The result is an iterable pipe."""
        return Shuffler(self, indices=indices)

    @overload
    def batch(self, batch_size: int, drop_last: bool = False) -> MapDataPipe[DataChunk[T_co]]: ...
    @overload
    def batch(
        self, batch_size: int, drop_last: bool = False, wrapper_class: Callable[[list[T_co]], U] = ...
    ) -> MapDataPipe[U]: ...
    def batch(
        self, batch_size: int, drop_last: bool = False, wrapper_class: Callable[[list[T_co]], object] = DataChunk
    ) -> MapDataPipe[object]:
        """Item `n` is the `n`th batch."""
        return Batcher(self, batch_size, drop_last, wrapper_class)

    def concat(self, *datapipes: RandomAccess[U]) -> MapDataPipe[T_co | U]:
        """This pipe's items, and then those of the others."""
        return Concater(self, *datapipes)

    def zip(self, *datapipes: RandomAccess[object]) -> MapDataPipe[tuple[Any, ...]]:
        """Tuples of the items at one index."""
        return Zipper(self, *datapipes)

    def to_iter_datapipe(self, indices: Sequence[Hashable] | None = None) -> IterDataPipe[T_co]:
        """All the items in order, or those at `indices`."""
        return MapToIterConverter(self, indices)


def _until_index_error(source: RandomAccess[T]) -> Iterator[T]:
    for index in itertools.count():
        try:
            item = source[index]
        except IndexError:
            return
        yield item


def _keys_of(source: RandomAccess[object]) -> Sequence[Hashable]:
    if isinstance(source, MapDataPipe):
        return source._keys()
    return list(source) if isinstance(source, Mapping) else range(len(source))


class SequenceWrapper(MapDataPipe[T]):
    """A list, a dict or a dataset. With `deepcopy`, steps that change items in place leave the original alone."""

    def __init__(self, sequence: RandomAccess[T], deepcopy: bool = True) -> None:
        self.sequence = deep_copy(sequence) if deepcopy else sequence
        self._copies = deepcopy

    def __getitem__(self, index: Hashable) -> T:
        return copied(self.sequence[index]) if self._copies else self.sequence[index]

    def __len__(self) -> int:
        return len(self.sequence)

    def _keys(self) -> Sequence[Hashable]:
        return _keys_of(self.sequence)


class Mapper(MapDataPipe[U]):
    """Calls a function on each item that is asked for. See `MapDataPipe.map`."""

    def __init__(
        self,
        datapipe: RandomAccess[object],
        fn: Callable[..., U],
        *,
        fn_args: Sequence[object] = (),
        fn_kwargs: Mapping[str, object] | None = None,
        **kwargs: object,
    ) -> None:
        self.datapipe = datapipe
        self.fn = bound(fn, fn_args, {**(fn_kwargs or {}), **kwargs})

    def __getitem__(self, index: Hashable) -> U:
        return self.fn(self.datapipe[index])

    def __len__(self) -> int:
        return len(self.datapipe)

    def _keys(self) -> Sequence[Hashable]:
        return _keys_of(self.datapipe)


@pipe
class Batcher(MapDataPipe[Any], Generic[T]):
    """Holds the `n`th batch at index `n`. See `MapDataPipe.batch`."""

    datapipe: RandomAccess[T]
    batch_size: int
    drop_last: bool = False
    wrapper_class: Callable[[list[T]], object] = DataChunk

    def __post_init__(self) -> None:
        at_least(1, batch_size=self.batch_size)

    def __getitem__(self, index: int) -> Any:
        length, size = len(self.datapipe), self.batch_size
        # A range takes negative indices, and raises past its end.
        number = range(count_batches(length, size, self.drop_last))[index]
        return self.wrapper_class([self.datapipe[n] for n in range(length)[number * size : (number + 1) * size]])

    def __len__(self) -> int:
        return count_batches(len(self.datapipe), self.batch_size, self.drop_last)


class Concater(MapDataPipe[T]):
    """Holds the items of several pipes, one pipe after another. See `MapDataPipe.concat`."""

    def __init__(self, *datapipes: RandomAccess[T]) -> None:
        at_least(1, datapipes=len(datapipes))
        self.datapipes = datapipes

    def __getitem__(self, index: int) -> T:
        place = range(len(self))[index]
        for source in self.datapipes:
            if place < len(source):
                break
            place -= len(source)
        return source[place]

    def __len__(self) -> int:
        return sum(map(len, self.datapipes))


class Zipper(MapDataPipe[tuple[Any, ...]]):
    """Holds tuples of the items that several pipes have at one index. See `MapDataPipe.zip`."""

    def __init__(self, *datapipes: RandomAccess[object]) -> None:
        at_least(1, datapipes=len(datapipes))
        self.datapipes = datapipes

    def __getitem__(self, index: Hashable) -> tuple[Any, ...]:
        return tuple([source[index] for source in self.datapipes])

    def __len__(self) -> int:
        return min(map(len, self.datapipes))

    def _keys(self) -> Sequence[Hashable]:
        return _keys_of(min(self.datapipes, key=len))


@pipe
class IterToMapConverter(MapDataPipe[Any], Generic[T]):
    """The input is read when it is first needed, under a fixed seed, so that all workers and ranks hold the same."""

    datapipe: Iterable[T]
    key_value_fn: Callable[[T], tuple[Hashable, object]] | None = None

    def __post_init__(self) -> None:
        callables(key_value_fn=self.key_value_fn)

    @functools.cached_property
    def _items(self) -> dict[Hashable, object]:
        items: dict[Hashable, object] = {}
        for item in iterate_alike(self.datapipe):
            pair = item if self.key_value_fn is None else self.key_value_fn(item)
            if not hasattr(pair, "__len__") or len(pair) != 2:
                raise TypeError(f"to_map_datapipe takes (key, value) pairs, not {pair!r:.100}. Try .enumerate() first.")
            key, value = pair
            if key in items:
                raise ValueError(f"to_map_datapipe has met the key {key!r} twice, and would lose an item.")
            items[key] = value
        return items

    def __getitem__(self, index: Hashable) -> Any:
        if index not in self._items:
            raise IndexError(
                f"There is no key {index!r}. The first is {next(iter(self._items), None)!r}. For keys from 0 up, "
                "put .enumerate() before to_map_datapipe."
            )
        return copied(self._items[index])

    def __len__(self) -> int:
        return len(self._items)

    def _keys(self) -> Sequence[Hashable]:
        return list(self._items)


def _look_up(get: Callable[[Hashable], T], keys: Sequence[Hashable], place: int) -> T:
    return get(keys[place])


def _getter(source: Any, setting: Setting, habits: list[Habits]) -> Callable[[Hashable], object]:
    """`source[key]` for this pass. The habits of the user's code in it are added to the list."""
    if type(source) is Mapper:
        get = _getter(source.datapipe, setting, habits)
        function, found = setting.examine(source.fn)
        habits.append(found)
        return lambda key: function(get(key))
    if type(source) in (Batcher, Concater, Zipper):
        twin = copy.copy(source)
        if type(source) is Batcher:
            twin.datapipe = _Through(source.datapipe, _getter(source.datapipe, setting, habits))
        else:
            twin.datapipes = [_Through(each, _getter(each, setting, habits)) for each in source.datapipes]
        return twin.__getitem__
    if type(source) in (SequenceWrapper, IterToMapConverter):
        return source.__getitem__
    get, found = setting.examine(source.__getitem__)
    habits.append(found)
    return get


class _Through:
    """A sequence whose items come from another function."""

    def __init__(self, source: RandomAccess[object], get: Callable[[Hashable], object]) -> None:
        self._source, self._get = source, get

    def __getitem__(self, key: Hashable) -> object:
        return self._get(key)

    def __len__(self) -> int:
        return len(self._source)


class MapToIterConverter(IterDataPipe[T]):
    """Reads a map pipe in order. See `MapDataPipe.to_iter_datapipe`."""

    def __init__(self, datapipe: RandomAccess[T], indices: Sequence[Hashable] | None = None) -> None:
        self.datapipe = datapipe
        self.indices = _keys_of(datapipe) if indices is None else indices

    def _order(self, places: Plan, setting: Setting) -> Plan:
        return places

    def _plan(self, setting: Setting) -> Plan:
        places = self._order(FromSequence(range(len(self)), whole=True), setting)
        habits = [NO_HABITS]
        look_up = functools.partial(_look_up, _getter(self.datapipe, setting, habits), self.indices)
        joint = Habits(*map(any, zip(*habits, strict=True)))
        return then(places, mapping("look up", StepIdentity("look_up"), look_up, habits=joint))

    def __len__(self) -> int:
        return len(self.indices)


class Shuffler(MapToIterConverter[T]):
    """Reads a map pipe in a new order in each epoch. See `MapDataPipe.shuffle`."""

    def __init__(self, datapipe: RandomAccess[T], *, indices: Sequence[Hashable] | None = None) -> None:
        super().__init__(datapipe, indices)

    def _order(self, places: Plan, setting: Setting) -> Plan:
        return places if setting.shuffle is False else Shuffle.of(places, len(self), setting.number(self))
