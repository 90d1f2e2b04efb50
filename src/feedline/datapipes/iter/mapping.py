"""Pipes that call a function on each item or batch."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from feedline.core.collate import default_collate
from feedline.core.user_code.effects import Trailing
from feedline.datapipes._checks import SameLength, at_least, callables, len_of, pipe
from feedline.datapipes._items import copied
from feedline.datapipes._setting import Setting
from feedline.datapipes._steps.basic import Expand, Numbered
from feedline.datapipes._steps.ops import Op, calling, mapping
from feedline.datapipes._steps.stage import batched, then
from feedline.datapipes._types import Fields, T, U
from feedline.datapipes.iter.base import IterDataPipe
from feedline.execution.executor import size_of
from feedline.streams.identity import StepIdentity
from feedline.streams.plan import Plan

_UNROLLED_BYTES = 64 << 20  # What a worker takes from the generators of one unit.


def bound(function: Callable[..., U], args: Sequence[object], kwargs: Mapping[str, object]) -> Callable[..., U]:
    """A function that passes these arguments on, after those that it is called with."""
    callables(fn=function)
    if args:
        return Trailing(function, *args, **kwargs)
    return functools.partial(function, **kwargs) if kwargs else function


def _on_fields(function: Callable[..., U], columns: Fields) -> Callable[[Any], U]:
    if columns is None:
        return function
    if isinstance(columns, list | tuple):
        return lambda item: function(*[item[column] for column in columns])
    return lambda item: function(item[columns])


def _replaced(function: Callable[[T], object], inputs: Any, output: Fields, item: T) -> object:
    """A copy of the item, with the result in the `output` field (-1: a new one), or else in place of the `inputs`."""
    result = function(item)
    fields: Any = list(item) if isinstance(item, tuple) else copy.copy(item)
    if output is None:
        first, *others = inputs if isinstance(inputs, list | tuple) else [inputs]
        fields[first] = result
        for column in sorted(others, reverse=True):
            del fields[column]
    elif output == -1:
        fields.append(result)
    else:
        fields[output] = result
    return tuple(fields) if isinstance(item, tuple) else fields


class Mapper(IterDataPipe[U]):
    """Calls a function on each item. See `IterDataPipe.map`."""

    def __init__(
        self,
        datapipe: Iterable[object],
        fn: Callable[..., U],
        input_col: Fields = None,
        output_col: Fields = None,
        *,
        fn_args: Sequence[object] = (),
        fn_kwargs: Mapping[str, object] | None = None,
        **kwargs: object,
    ) -> None:
        outputs = output_col if isinstance(output_col, list | tuple) else [output_col]
        if len(outputs) != 1 or (input_col is None and output_col is not None):
            raise ValueError("output_col names one field, and needs an input_col.")
        self.datapipe = datapipe
        self.fn = bound(fn, fn_args, {**(fn_kwargs or {}), **kwargs})
        self.input_col, self.output_col = input_col, outputs[0]

    def _plan(self, setting: Setting) -> Plan:
        upstream = setting.plan(self.datapipe)
        function, habits = setting.examine(self.fn, upstream)
        apply: Callable[..., object] = _on_fields(function, self.input_col)
        if self.input_col is not None:
            apply = functools.partial(_replaced, apply, self.input_col, self.output_col)
        return then(upstream, mapping(*calling("map", self.fn), apply, habits=habits))

    def __len__(self) -> int:
        return len_of(self.datapipe)


class Collator(Mapper[U]):
    """Makes each batch into tensors. See `IterDataPipe.collate`."""

    def __init__(
        self,
        datapipe: Iterable[object],
        conversion: Callable[..., U] = default_collate,
        collate_fn: Callable[..., U] | None = None,
    ) -> None:
        super().__init__(datapipe, collate_fn or conversion)


def _kept(keeps: Callable[[T], object], items: Iterator[T]) -> Iterator[T]:
    return (item for item in items if keeps(item))


@pipe
class Filter(IterDataPipe[T]):
    """Keeps the items for which a function is true. See `IterDataPipe.filter`."""

    datapipe: Iterable[T]
    filter_fn: Callable[..., object]
    input_col: Fields = None

    def __post_init__(self) -> None:
        callables(filter_fn=self.filter_fn)

    def _plan(self, setting: Setting) -> Plan:
        upstream = setting.plan(self.datapipe)
        function, habits = setting.examine(self.filter_fn, upstream)
        apply = functools.partial(_kept, _on_fields(function, self.input_col))
        op = Op(*calling("filter", self.filter_fn), apply, group=None, habits=habits._replace(refills=False))
        return then(upstream, op)


def _apart(result: Iterable[T]) -> Iterable[T]:
    """A generator may fill one buffer again and again."""
    return result if isinstance(result, Sequence) else (copied(item) for item in result)


def _unrolled(results: Iterator[Iterable[T]]) -> Iterator[Iterable[T]]:
    """Each as a list. One that is too long, or endless, stays an iterator, and so runs in the training process."""
    room = _UNROLLED_BYTES
    for result in results:
        if isinstance(result, Sequence):
            yield list(result)
            continue
        head = []
        rest = _apart(result)
        for item in rest:
            head.append(item)
            room -= size_of(item) + 256
            if room < 0:
                yield (item for part in (head, rest) for item in part)  # Unlike a chain, a generator never pickles.
                break
        else:
            yield head


@pipe
class FlatMapper(IterDataPipe[U]):
    """Gives all the items that a function makes of each item. See `IterDataPipe.flatmap`."""

    datapipe: Iterable[object]
    fn: Callable[..., Iterable[U]] | None = None
    input_col: Fields = None

    def __post_init__(self) -> None:
        callables(fn=self.fn)

    def _plan(self, setting: Setting) -> Plan:
        upstream = setting.plan(self.datapipe)
        function, habits = setting.examine(self.fn, upstream)
        function = function or (lambda *fields: fields[0] if len(fields) == 1 else fields)
        expand = _on_fields(function, self.input_col)
        op = Op(
            *calling("flatmap", self.fn or function),
            lambda items: _unrolled(expand(item) for item in items),
            group=None,
            habits=habits,
            unseeded=lambda items: (_apart(expand(item)) for item in items),
        )
        return Expand(then(upstream, op), "flatten", StepIdentity("flatten"), expand=None)


@pipe
class BatchMapper(IterDataPipe[U]):
    """Calls a function on lists of items, and gives its results one by one. See `IterDataPipe.map_batches`."""

    datapipe: Iterable[object]
    fn: Callable[[list[Any]], Iterable[U]]
    batch_size: int
    input_col: Fields = None

    def __post_init__(self) -> None:
        callables(fn=self.fn)
        at_least(1, batch_size=self.batch_size)

    def _plan(self, setting: Setting) -> Plan:
        upstream = setting.plan(self.datapipe)
        function, habits = setting.examine(self.fn, upstream)
        if isinstance(self.input_col, list | tuple):
            fields = _on_fields(lambda *many: list(many), self.input_col)
        else:
            fields = _on_fields(lambda one: one, self.input_col)

        def apply(batches: Iterator[list[object]]) -> Iterator[U]:
            results = (function([fields(item) for item in batch]) for batch in batches)
            return itertools.chain.from_iterable(map(_apart, results))

        op = Op(*calling("map_batches", self.fn), apply, group=None, habits=habits)
        return then(batched(upstream, self.batch_size, wrap=list), op)


@pipe
class Enumerator(SameLength, IterDataPipe[tuple[int, T]]):
    """Pairs each item with its number. See `IterDataPipe.enumerate`."""

    source_datapipe: Iterable[T]
    starting_index: int = 0

    def _plan(self, setting: Setting) -> Plan:
        upstream, first = setting.plan(self.source_datapipe), self.starting_index
        return Numbered(upstream, "enumerate", StepIdentity("enumerate"), lambda xs, n: enumerate(xs, first + n))
