"""Pipes that call a function on each item or batch."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from feedline.core.collate import default_collate
from feedline.datapipes._checks import at_least, callables, pipe
from feedline.datapipes._items import copied
from feedline.datapipes._pipe import Setting
from feedline.datapipes._stage import Op, batched, mapping, name_of, then
from feedline.datapipes._steps import Expand, Numbered
from feedline.datapipes.iter.base import IterDataPipe
from feedline.execution.executor import size_of
from feedline.streams.plan import Plan

_UNROLLED_BYTES = 64 << 20  # What a worker takes from the generators of one unit.


def _with_more(function: Callable[..., Any], args: Sequence[Any], /, *given: Any, **kwargs: Any) -> Any:
    return function(*given, *args, **kwargs)


def bound(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[..., Any]:
    """With these arguments after those that it is called with."""
    callables(fn=function)
    if args:
        return functools.update_wrapper(functools.partial(_with_more, function, args, **kwargs), function, updated=())
    return functools.partial(function, **kwargs) if kwargs else function


def _on_fields(function: Callable[..., Any], columns: Any) -> Callable[[Any], Any]:
    if columns is None:
        return function
    if isinstance(columns, list | tuple):
        return lambda item: function(*[item[column] for column in columns])
    return lambda item: function(item[columns])


def _replaced(function: Callable[[Any], Any], inputs: Any, output: Any, item: Any) -> Any:
    """A copy of the item, with the result in the `output` field (-1: a new one), or else in place of the `inputs`."""
    result = function(item)
    fields = list(item) if isinstance(item, tuple) else copy.copy(item)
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


class Mapper(IterDataPipe[Any]):
    def __init__(
        self,
        datapipe: Any,
        fn: Callable[..., Any],
        input_col: Any = None,
        output_col: Any = None,
        *,
        fn_args: Sequence[Any] = (),
        fn_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        outputs = output_col if isinstance(output_col, list | tuple) else [output_col]
        if len(outputs) != 1 or (input_col is None and output_col is not None):
            raise ValueError("output_col names one field, and needs an input_col.")
        self.datapipe = datapipe
        self.fn = bound(fn, fn_args, {**(fn_kwargs or {}), **kwargs})
        self.input_col, self.output_col = input_col, outputs[0]

    def _plan(self, setting: Setting) -> Plan:
        function = _on_fields(self.fn, self.input_col)
        if self.input_col is not None:
            function = functools.partial(_replaced, function, self.input_col, self.output_col)
        return then(setting.plan(self.datapipe), mapping(f"map({name_of(self.fn)})", function))

    def __len__(self) -> int:
        return len(self.datapipe)


class Collator(Mapper):
    def __init__(
        self,
        datapipe: Any,
        conversion: Callable[..., Any] = default_collate,
        collate_fn: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(datapipe, collate_fn or conversion)


@pipe
class Filter(IterDataPipe[Any]):
    datapipe: Any
    filter_fn: Callable[..., Any]
    input_col: Any = None

    def __post_init__(self) -> None:
        callables(filter_fn=self.filter_fn)

    def _plan(self, setting: Setting) -> Plan:
        keeps = _on_fields(self.filter_fn, self.input_col)
        op = Op(f"filter({name_of(self.filter_fn)})", lambda items: (item for item in items if keeps(item)), group=None)
        return then(setting.plan(self.datapipe), op)


def _unrolled(results: Iterator[Iterable[Any]]) -> Iterator[Iterable[Any]]:
    """Each as a list. One that is too long, or endless, stays an iterator, and so runs in the training process."""
    room = _UNROLLED_BYTES
    for result in results:
        if isinstance(result, Sequence):
            yield list(result)
            continue
        head = []
        rest = map(copied, result)  # A generator may fill one buffer again and again.
        for item in rest:
            head.append(item)
            room -= size_of(item) + 256
            if room < 0:
                yield (item for part in (head, rest) for item in part)  # Unlike a chain, a generator never pickles.
                break
        else:
            yield head


@pipe
class FlatMapper(IterDataPipe[Any]):
    datapipe: Any
    fn: Callable[..., Iterable[Any]] | None = None
    input_col: Any = None

    def __post_init__(self) -> None:
        callables(fn=self.fn)

    def _plan(self, setting: Setting) -> Plan:
        function = self.fn or (lambda *fields: fields[0] if len(fields) == 1 else fields)
        expand = _on_fields(function, self.input_col)
        op = Op(f"flatmap({name_of(function)})", lambda items: _unrolled(expand(item) for item in items), group=None)
        return Expand(then(setting.plan(self.datapipe), op), "flatten", expand=None)


@pipe
class BatchMapper(IterDataPipe[Any]):
    datapipe: Any
    fn: Callable[[list[Any]], Iterable[Any]]
    batch_size: int
    input_col: Any = None

    def __post_init__(self) -> None:
        callables(fn=self.fn)
        at_least(1, batch_size=self.batch_size)

    def _plan(self, setting: Setting) -> Plan:
        function = self.fn
        if isinstance(self.input_col, list | tuple):
            fields = _on_fields(lambda *many: list(many), self.input_col)
        else:
            fields = _on_fields(lambda one: one, self.input_col)

        def apply(batches: Iterator[list[Any]]) -> Iterator[Any]:
            return itertools.chain.from_iterable(function([fields(item) for item in batch]) for batch in batches)

        upstream = batched(setting.plan(self.datapipe), self.batch_size, wrap=list)
        return then(upstream, Op(f"map_batches({name_of(function)})", apply, group=None))


@pipe
class Enumerator(IterDataPipe[tuple[int, Any]]):
    source_datapipe: Any
    starting_index: int = 0

    def _plan(self, setting: Setting) -> Plan:
        first = self.starting_index
        return Numbered(setting.plan(self.source_datapipe), "enumerate", lambda xs, n: list(enumerate(xs, first + n)))

    def __len__(self) -> int:
        return len(self.source_datapipe)
