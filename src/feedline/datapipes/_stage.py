"""Steps that treat each item or batch by itself, fused so that what lies between them never leaves a worker."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from feedline.core import generators
from feedline.core.errors import locate
from feedline.core.stream import Chunks, Context, Cursor, Position, Reader, Runner, run_inline
from feedline.datapipes._items import CHUNK_BYTES, DataChunk, Items, batches, chunks_of
from feedline.execution.executor import size_of
from feedline.streams.plan import Local, Part, Plan
from feedline.streams.replay import replayed
from feedline.streams.steps import Group, Seeded, key_of

_WARM_UP = 16  # Items that go one by one, to show how large they are before and after.
_UNIT_ITEMS = 128

# Set while a user's pipe makes items, so that the pipes which it iterates join the same pass.
enclosing: ContextVar[Any] = ContextVar("enclosing", default=None)


class Op(NamedTuple):
    """`apply` must be lazy, and must not take a StopIteration of user code for the end."""

    name: str
    apply: Callable[[Iterator[Any]], Iterator[Any]]
    group: int | None = 1  # The items that make one, or None if that varies.
    user_code: bool = True


def name_of(function: Any) -> str:
    named = function if hasattr(function, "__name__") else getattr(function, "func", function)
    return getattr(named, "__name__", type(named).__name__)


def _each(function: Callable[[Any], Any], items: Iterator[Any]) -> Iterator[Any]:
    """Not `map`, which a StopIteration from the function would end without a word."""
    return (function(item) for item in items)


def mapping(name: str, function: Callable[[Any], Any], user_code: bool = True) -> Op:
    return Op(name, functools.partial(_each, function), user_code=user_code)


def draws_for(context: Context, *key: int) -> Any:
    """The scope for user code that runs bit by bit."""
    return generators.Private.seeded(*key) if context.seeds else contextlib.nullcontext()


class _Ops(tuple[Op, ...]):
    @property
    def name(self) -> str:
        return " > ".join(op.name for op in self)

    def apply(self, items: Iterator[Any]) -> Iterator[Any]:
        return functools.reduce(lambda inner, op: op.apply(inner), self, items)

    def compute(self, chunk: Items, index: int) -> Items:
        """What the ops make of a chunk whose first item is number `index`. An error comes after the items before it."""
        made, inputs = Items([]), iter(chunk)
        token = enclosing.set(None)
        try:
            made.items.extend(self.apply(inputs))
        except Exception as error:
            if isinstance(error.__cause__, StopIteration):  # A generator has made it into a RuntimeError.
                error = error.__cause__
            number = index + len(chunk) - operator.length_hint(inputs) - 1
            made.error = locate(error, f"at item {number} of the pipe's {self.name}")
        finally:
            enclosing.reset(token)
        return made


def _before(error: Exception, parts: list[Items]) -> Iterator[Any]:
    yield from itertools.chain(*parts)
    raise error


def _gather(reader: Reader, count: int) -> Any:
    """`count` items as a chunk. If any is fleeting, as an iterator that reads each only when it is wanted."""
    parts: list[Items] = []
    try:
        while count and (size := min(reader.available(), count)):
            if reader.at_hand.fleeting:
                return itertools.chain(*parts, (item for _ in range(count) for item in reader.read(1) or ()))
            parts.append(reader.read(size))
            count -= size
    except Exception as error:
        return _before(error, parts)
    return parts[0] if len(parts) == 1 else Items.join(parts)


class _Start(NamedTuple):
    """Where a unit begins. As a list, it is a stage's cursor."""

    position: Position | None = None  # In the input.
    number: int = 0  # Of its first item.
    weight: int | None = None  # The bytes of an item, once the warm-up has shown them.
    inner: Cursor = None  # Within a unit of fleeting items.


class _Unit(NamedTuple):
    items: Any  # `Items`, or an iterator that must be read in this process.
    start: _Start

    def job(self, key: int | None) -> tuple[Any, tuple[_Start, int]]:
        """The job for a runner, and its note. The bytes are measured now, since the ops may change the items."""
        size = 0 if self.start.weight else size_of(list(self.items))
        return (self.items, self.start.number, key), (self.start, size)


@dataclass(frozen=True, eq=False)
class Stage(Local):
    """Items go to the workers in units, whose sizes and seeds depend on the data alone."""

    seeded_ops: Seeded

    @property
    def ops(self) -> _Ops:
        return self.seeded_ops.function

    @property
    def work(self) -> Callable[[Any], Any] | None:
        return self.seeded_ops if any(op.user_code for op in self.ops) else None

    @property
    def keeps_count(self) -> bool:
        return all(op.group == 1 for op in self.ops)

    rowwise = keeps_count

    @property
    def decides_rows(self) -> bool:
        return any(op.user_code and op.group is None for op in self.ops)

    @functools.cached_property
    def _multiple(self) -> int:
        """Units are multiples of this, so that no batch spans two."""
        return math.prod(op.group or 1 for op in self.ops)

    def describe(self) -> str:
        return self.ops.name

    def split(self, part: Part) -> Plan:
        return super().split(part._replace(run=part.run * self._multiple))

    def _units(self, reader: Reader, number: int, weight: int | None, pace: int) -> Iterator[_Unit]:
        """They grow slowly, so that a short pipe reaches every worker. Without a `weight`, just the warm-up's."""
        while (weight or number < pace) and reader.available():
            wanted = min(_UNIT_ITEMS, CHUNK_BYTES // weight, number // pace) if weight else 1
            count = max(wanted // self._multiple, 1) * self._multiple
            start = _Start(reader.position, number, weight)
            yield _Unit(_gather(reader, count), start)
            number += count

    def _made(self, context: Context, units: Iterator[_Unit], inner: Cursor) -> Iterator[tuple[Items, _Start, int]]:
        """Each chunk that is made, its start, and during the warm-up the bytes that it was made from."""
        key = key_of(self, context) if context.seeds and self.work else None
        away = self.work is not None and context.run is not run_inline

        def runner(unit: _Unit) -> Runner | None:
            if type(unit.items) is not Items:
                return None
            # Without a key the workers are threads, which need no pickle.
            return context.run if away and (key is None or unit.items.pack()) else run_inline

        for run, alike in itertools.groupby(units, runner):
            if run is not None:
                jobs = (unit.job(key) for unit in alike)
                yield from ((made, start, size) for made, (start, size) in run(self.seeded_ops, jobs))
                continue
            for items, start in alike:
                draws = draws_for(context, key or 0, start.number)
                for made, mark in replayed(chunks_of(self.ops.apply(items)), draws, inner, self.describe()):
                    yield made, start._replace(inner=mark), 0
                inner = None

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        position, number, weight, inner = cursor or _Start()
        reader = Reader(self.upstream, context, position)
        pace = 1 if context.alone else _WARM_UP
        # The warm-up is a round of its own, since a runner takes units ahead, and later ones depend on its results.
        rounds = (True, False) if weight is None else (False,)
        for warming in rounds:
            for made, start, size in self._made(context, self._units(reader, number, weight, pace), inner):
                if warming:
                    number = start.number + self._multiple
                    weight = max(size, size_of(made.items)) // self._multiple + 1
                if len(made):
                    yield made, list(start)
                if made.error is not None:
                    raise made.error
                inner = None
            weight = weight or 1


def then(upstream: Plan, op: Op) -> Plan:
    if isinstance(upstream, Stage):
        return dataclasses.replace(upstream, seeded_ops=Seeded(_Ops((*upstream.ops, op))))
    return Stage(upstream, Seeded(_Ops((op,))))


class _Batches(Group):
    def split(self, part: Part) -> Plan:
        """Parts take whole batches, so that there is one short batch in all, where the counts allow it."""
        return super().split(part._replace(run=part.run * self.size))


def batched(upstream: Plan, size: int, drop_last: bool = False, wrap: Callable[[Any], Any] = DataChunk) -> Plan:
    """Within the stage before it, if it is known how many items that needs for a batch."""
    cut = functools.partial(batches, size=size, drop_last=drop_last, wrap=wrap)
    if size == 1 or (isinstance(upstream, Stage) and all(op.group for op in upstream.ops)):
        return then(upstream, Op(f"batch({size})", cut, size, user_code=False))
    return _Batches(upstream, size, drop_last, lambda chunk, _: Items(list(cut(chunk))))
