"""Pipes that are made of several, and those that make several."""

from __future__ import annotations

import copy as copying
import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic

from feedline.datapipes._checks import SameLength, at_least, callables, len_of, pipe
from feedline.datapipes._items import Items, copied
from feedline.datapipes._setting import Setting
from feedline.datapipes._steps.basic import Fresh, Regroup
from feedline.datapipes._steps.branches import Branch, Hub
from feedline.datapipes._steps.mixing import Sampled
from feedline.datapipes._steps.ops import Op, calling, mapping
from feedline.datapipes._steps.stage import then
from feedline.datapipes._types import K, T, U
from feedline.datapipes.iter.base import IterDataPipe
from feedline.streams.identity import StepIdentity
from feedline.streams.joins import Concatenate, Zip
from feedline.streams.plan import Plan


def _shallow(item: T) -> T:
    return copied(copying.copy(item))


_COPIES: dict[str | None, Callable[[object], object]] = {None: copied, "shallow": _shallow, "deep": copying.deepcopy}


def _abreast(sources: Iterable[Iterable[object]], setting: Setting) -> tuple[Plan, ...]:
    return tuple(map(setting.but(abreast=True).plan, sources))


class _OfSeveral(IterDataPipe[U], Generic[T, U]):
    """A pipe that makes items of type `U` from inputs whose items are of type `T`."""

    def __init__(self, *datapipes: Iterable[T]) -> None:
        at_least(1, datapipes=len(datapipes))
        self.datapipes = datapipes


class Concater(_OfSeveral[T, T]):
    """Gives the items of several pipes, one pipe after another. See `IterDataPipe.concat`."""

    def _plan(self, setting: Setting) -> Plan:
        return Concatenate(tuple(map(setting.plan, self.datapipes)))

    def __len__(self) -> int:
        return sum(map(len_of, self.datapipes))


def _tuples(parts: Sequence[Items | None]) -> Items:
    chunks = [part for part in parts if part is not None]  # All are there, since it ends with the shortest.
    return Items(list(zip(*chunks, strict=True)), any(chunk.fleeting for chunk in chunks))


class _SideBySide(_OfSeveral[T, U]):
    def _plan(self, setting: Setting) -> Plan:
        return Zip(_abreast(self.datapipes, setting), _tuples, shortest=True)

    def __len__(self) -> int:
        return min(map(len_of, self.datapipes))


class Zipper(_SideBySide[object, tuple[Any, ...]]):
    """Gives tuples with an item of each pipe. See `IterDataPipe.zip`."""


class Multiplexer(_SideBySide[T, T]):
    """Gives an item of each pipe in turn. See `IterDataPipe.mux`."""

    def _plan(self, setting: Setting) -> Plan:
        op = Op("in turn", StepIdentity("mux"), itertools.chain.from_iterable, group=None, user_code=False)
        return then(super()._plan(setting), op)

    def __len__(self) -> int:
        return super().__len__() * len(self.datapipes)


@pipe
class SampleMultiplexer(IterDataPipe[T]):
    """Each item comes from a pipe that is drawn by its weight, until all have ended.

    >>> SampleMultiplexer({web: 0.7, books: 0.3}, seed=0)
    """

    pipes_to_weights_dict: Mapping[IterDataPipe[T], float]
    seed: int | None = None

    def __post_init__(self) -> None:
        if min(self.pipes_to_weights_dict.values(), default=0) <= 0:
            raise ValueError("SampleMultiplexer needs at least one pipe, and a positive weight for each.")

    def _plan(self, setting: Setting) -> Plan:
        weights = self.pipes_to_weights_dict
        shares = tuple(weight / sum(weights.values()) for weight in weights.values())
        # Version 0.1 drew every lot among all the pipes. That is kept wherever it came to an end.
        return Sampled(_abreast(weights, setting), shares, self.seed, least_share=1e-5 if setting.plain else 0.01)

    def __len__(self) -> int:
        return sum(map(len_of, self.pipes_to_weights_dict))


def _merged(merge: Callable[[T, U], object], pair: tuple[T, U]) -> object:
    return merge(*pair)


def _merged_with_key(merge: Callable[[T, U], object], keyed: tuple[K, tuple[T, U]]) -> tuple[K, object]:
    key, pair = keyed
    return key, merge(*pair)


@pipe
class IterKeyZipper(SameLength, IterDataPipe[Any], Generic[T, U]):
    """Pairs the items of two pipes by their keys. See `IterDataPipe.zip_with_iter`."""

    source_datapipe: Iterable[T]
    ref_datapipe: Iterable[U]
    key_fn: Callable[[T], Hashable]
    ref_key_fn: Callable[[U], Hashable] | None = None
    keep_key: bool = False
    buffer_size: int | None = 10000
    merge_fn: Callable[[T, U], object] | None = None

    def __post_init__(self) -> None:
        callables(key_fn=self.key_fn, ref_key_fn=self.ref_key_fn, merge_fn=self.merge_fn)
        at_least(1, buffer_size=self.buffer_size)

    def _pairs(
        self,
        key_fn: Callable[[T], Hashable],
        key_of: Callable[..., Hashable],
        items: Iterator[T],
        references: Iterator[U],
    ) -> Iterator[object]:
        waiting = OrderedDict[Hashable, U]()  # References that have come before their items.
        fresh = Fresh()
        for item in items:
            key = key_fn(item)
            if key not in waiting:
                for reference in references:
                    if (found := key_of(reference)) in waiting:
                        raise ValueError(f"The ref_datapipe of zip_with_iter has the key {found!r} twice.")
                    if self.buffer_size is not None and len(waiting) > self.buffer_size:
                        waiting.popitem(last=False)  # If an item does want it, that raises below.
                    waiting[found] = reference
                    if found == key:
                        break
            if key not in waiting:
                raise BufferError(
                    f"The ref_datapipe of zip_with_iter has no key {key!r}, or had it more than buffer_size items ago."
                )
            pair = item, waiting.pop(key)
            yield (key, pair) if self.keep_key else pair
            if not waiting:
                yield fresh

    def _plan(self, setting: Setting) -> Plan:
        inputs = _abreast([self.source_datapipe, self.ref_datapipe], setting)
        key_fn, habits = setting.examine(self.key_fn)
        ref_key_fn, ref_habits = setting.examine(self.ref_key_fn)
        pairs = functools.partial(self._pairs, key_fn, ref_key_fn or key_fn)
        keeps_state = habits.keeps_state or ref_habits.keeps_state
        plan = Regroup(*calling("zip_with_iter", self.key_fn), inputs, pairs, keeps_state)
        if self.merge_fn is None:
            return plan
        merge_fn, habits = setting.examine(self.merge_fn, plan)
        merged = functools.partial(_merged_with_key if self.keep_key else _merged, merge_fn)
        return then(plan, mapping(*calling("merge", self.merge_fn), merged, habits=habits))


@pipe
class _Child(IterDataPipe[Any]):
    source: Iterable[object]
    hub: Hub
    number: int

    def _plan(self, setting: Setting) -> Plan:
        chain = setting.branches.setdefault(self.hub, set())
        chain.add(self.number)
        upstream = setting.plan(self.source)
        # A fork that a user's pipe makes as it goes is part of that pipe, and is replayed with it.
        joined, label = (
            ({}, "") if setting.running else (setting.user.forks, f"{setting.user.number(self.hub)} {self.number}")
        )
        return Branch(
            upstream, self.hub, self.number, setting.abreast, chain, setting.rank, setting.divided, joined, label
        )

    def __len__(self) -> int:
        return len_of(self.source)


class Forker(IterDataPipe[T]):
    """Makes a list of pipes that each give all the items. See `IterDataPipe.fork`."""

    def __new__(
        cls, datapipe: Iterable[T], num_instances: int, buffer_size: int = 1000, copy: str | None = None
    ) -> Any:
        at_least(1, num_instances=num_instances)
        if copy not in _COPIES:
            raise ValueError(f'copy must be None, "shallow" or "deep", not {copy!r}.')
        hub = Hub("fork", num_instances, buffer_size, _COPIES[copy])
        return datapipe if num_instances == 1 else [_Child(datapipe, hub, n) for n in range(num_instances)]


@pipe
class _Classified(IterDataPipe[tuple[int, T]]):
    datapipe: Iterable[T]
    count: int
    classifier_fn: Callable[[T], int | None]
    drop_none: bool

    def _plan(self, setting: Setting) -> Plan:
        upstream = setting.plan(self.datapipe)
        classify, habits = setting.examine(self.classifier_fn, upstream)
        numbers, drop_none = range(self.count), self.drop_none

        def apply(items: Iterator[T]) -> Iterator[tuple[int, T]]:
            for item in items:
                if (number := classify(item)) is not None and number in numbers:
                    yield int(number), item
                elif number is not None or not drop_none:
                    raise ValueError(f"The classifier_fn of demux must give 0 to {numbers[-1]}, not {number!r}.")

        op = Op(*calling("classify", self.classifier_fn), apply, group=None, habits=habits._replace(refills=False))
        return then(upstream, op)


class Demultiplexer(IterDataPipe[T]):
    """Makes a list of pipes, and sends each item to one of them. See `IterDataPipe.demux`."""

    def __new__(
        cls,
        datapipe: Iterable[T],
        num_instances: int,
        classifier_fn: Callable[[T], int | None],
        drop_none: bool = False,
        buffer_size: int = 1000,
    ) -> Any:
        at_least(1, num_instances=num_instances)
        callables(classifier_fn=classifier_fn)
        source = _Classified(datapipe, num_instances, classifier_fn, drop_none)
        hub = Hub("demux", num_instances, buffer_size)
        return [_Child(source, hub, number) for number in range(num_instances)]
