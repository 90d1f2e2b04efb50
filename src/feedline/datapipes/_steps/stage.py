"""Steps that treat each item or batch by itself, fused so that what lies between them never leaves a worker."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

from feedline.core import timing
from feedline.core.stream import Chunks, Context, Cursor, Position, Reader, Runner, run_inline
from feedline.datapipes._items import CHUNK_BYTES, DataChunk, Items, batches, chunks_of, copied
from feedline.datapipes._steps.lazy import END, by_chunks, lazily, within
from feedline.datapipes._steps.ops import Draws, Op, Ops, draws_for
from feedline.execution.executor import size_of
from feedline.streams.identity import StepIdentity
from feedline.streams.plan import Local, Part, Plan, Stride
from feedline.streams.replay import replayed
from feedline.streams.steps import Group, Seeded, key_of

_WARM_UP = 16  # Items that go one by one, to show how large they are before and after.
_UNIT_ITEMS = 128


def _before(error: Exception, parts: list[Items]) -> Iterator[object]:
    yield from itertools.chain(*parts)
    raise error


def _gather(reader: Reader, count: int) -> Items | Iterator[object]:
    """`count` items as a chunk. If any is fleeting, as an iterator that reads each only when it is wanted."""
    parts: list[Items] = []
    try:
        while count and (size := min(reader.available(), count)):
            if reader.at_hand.fleeting:
                return itertools.chain(*parts, (item for _ in range(count) for item in reader.read(1) or ()))
            parts.append(reader.take(size))
            count -= size
    except Exception as error:
        return _before(error, parts)
    return parts[0] if len(parts) == 1 else Items.join(parts)


def _noted(items: Iterator[object], copies: list[object]) -> Iterator[object]:
    """The same items. A copy of each is added to `copies`, since a later step may change it."""
    for item in items:
        copies.append(copied(item))
        yield item


class _Start(NamedTuple):
    """Where a unit begins. As a list, it is a stage's cursor."""

    position: Position | None = None  # In the input.
    number: int = 0  # Of its first item.
    weight: int | None = None  # The bytes of an item, once the warm-up has shown them.
    inner: Cursor = None  # Within a unit of fleeting items.


class _Unit(NamedTuple):
    items: Items | Iterator[object]  # An iterator must be read in this process.
    start: _Start

    def job(self, key: int | None) -> tuple[tuple[Iterable[object], int, int | None], tuple[_Start, int]]:
        """The job for a runner, and its note. The bytes are measured now, since the ops may change the items."""
        size = 0 if self.start.weight else size_of(list(self.items))
        return (self.items, self.start.number, key), (self.start, size)


@dataclass(frozen=True, eq=False)
class Stage(Local):
    """Several ops that follow one another, run as one step.

    Items go to the workers in runs that are called units. The size and the seed of a unit depend on the data alone, so
    the number of workers changes no result. The first units are small, and serve to measure the items: the warm-up.
    """

    seeded_ops: Seeded
    piecewise: bool = False  # If set, and without workers, each result is a chunk. A unit's chunks share one cursor.

    @property
    def ops(self) -> Ops:
        return self.seeded_ops.function

    @property
    def work(self) -> Seeded | None:
        return self.seeded_ops if any(op.user_code for op in self.ops) else None

    @property
    def keeps_count(self) -> bool:
        return all(op.group == 1 for op in self.ops)

    @property
    def rowwise(self) -> bool:
        return self.keeps_count and not self.in_order

    @property
    def keeps_state(self) -> bool:
        return any(op.habits.keeps_state for op in self.ops)

    @property
    def in_order(self) -> bool:
        """Whether one copy of its functions must get all the items. It then runs in the process that reads the pipe."""
        return any(op.habits.in_order for op in self.ops)

    @property
    def decides_rows(self) -> bool:
        return any(op.user_code and op.group is None for op in self.ops)

    @functools.cached_property
    def _multiple(self) -> int:
        """Units are multiples of this, so that no batch spans two."""
        return math.prod(op.group or 1 for op in self.ops)

    def identity(self) -> StepIdentity:
        return StepIdentity("stage", ops=[op.identity.encoded() for op in self.ops])

    def describe(self) -> str:
        return self.ops.name

    def split(self, part: Part) -> Plan:
        if self.in_order:
            return Stride(self, part)
        return super().split(part._replace(run=part.run * self._multiple))

    def _unit_size(self, number: int, weight: int | None) -> int:
        """Units grow slowly, so that a short pipe reaches every worker."""
        wanted = min(_UNIT_ITEMS, CHUNK_BYTES // weight, number // _WARM_UP) if weight else 1
        return max(wanted // self._multiple, 1) * self._multiple

    def _weight(self, taken: int, made: list[object]) -> int:
        """The bytes of an item, from those of a unit of the warm-up before and after the ops."""
        return max(taken, size_of(made)) // self._multiple + 1

    def _units(self, reader: Reader, number: int, weight: int | None) -> Iterator[_Unit]:
        """The units from item `number` on. While the `weight` of an item is unknown, only those of the warm-up."""
        while (weight or number < _WARM_UP) and reader.available():
            count = self._unit_size(number, weight)
            start = _Start(reader.position, number, weight)
            yield _Unit(_gather(reader, count), start)
            number += count

    def _goes_to_workers(self, context: Context) -> bool:
        return self.work is not None and context.run is not run_inline and not self.in_order

    def _draws(self, context: Context, key: int, *unit: int) -> AbstractContextManager[None]:
        return Draws(self.ops, key, *unit) if context.seeds else contextlib.nullcontext()

    def _pieces(self, unit: _Unit, context: Context, key: int | None) -> Iterator[tuple[Items, _Start, int]]:
        number, name = unit.start.number, timing.name_of(self.seeded_ops)
        results = within(self._draws(context, key or 0, number), self.ops.stream(iter(unit.items), number))
        while (item := timing.stage(name, next, results, END)) is not END:
            yield Items([item]), unit.start, 0

    def _made(
        self, context: Context, units: Iterator[_Unit], inner: Cursor, warming: bool
    ) -> Iterator[tuple[Items, _Start, int]]:
        """Each chunk that is made, its start, and during the warm-up the bytes that it was made from."""
        key = key_of(self, context) if context.seeds and self.work else None
        away = self._goes_to_workers(context)

        def runner(unit: _Unit) -> Runner | None:
            if type(unit.items) is not Items:
                return None
            # Without a key the workers are threads, which need no pickle.
            return context.run if away and (key is None or unit.items.pack()) else run_inline

        for run, alike in itertools.groupby(units, runner):
            if run is run_inline and self.piecewise and not warming:
                yield from (piece for unit in alike for piece in self._pieces(unit, context, key))
                continue
            if run is not None:
                jobs = (unit.job(key) for unit in alike)
                yield from ((made, start, size) for made, (start, size) in run(self.seeded_ops, jobs))
                continue
            for items, start in alike:
                draws = draws_for(context, key or 0, start.number)
                for made, mark in replayed(chunks_of(self.ops.apply(iter(items))), draws, inner, self.describe()):
                    yield made, start._replace(inner=mark), 0
                inner = None

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        if self.keeps_state and self.in_order:  # It has no cursors, since the loader resumes it from its start.
            yield from ((chunk, None) for chunk in chunks_of(self.items(context)))
            return
        position, number, weight, inner = cursor or _Start()
        reader = Reader(self.upstream, context, position)
        # The warm-up is a round of its own, since a runner takes units ahead, and later ones depend on its results.
        rounds = (True, False) if weight is None else (False,)
        begun = None
        for warming in rounds:
            for made, start, size in self._made(context, self._units(reader, number, weight), inner, warming):
                if warming:
                    number = start.number + self._multiple
                    weight = self._weight(size, made.items)
                if len(made):
                    if start is not begun:
                        begun, cursor = start, list(start)
                    yield made, cursor
                if made.error is not None:
                    raise made.error
                inner = None
            weight = weight or 1

    def items(self, context: Context) -> Iterator[object]:
        if self._goes_to_workers(context):
            return by_chunks(self, context)
        inputs = lazily(self.upstream, context)
        if not (context.seeds and self.work):
            return self.ops.stream(inputs, unseeded=not context.seeds)
        if self.keeps_state and self.in_order:
            return within(self._draws(context, key_of(self, context)), self.ops.stream(inputs))
        return self._in_seeded_units(inputs, context)

    def _in_seeded_units(self, inputs: Iterator[object], context: Context) -> Iterator[object]:
        """The units and seeds of `open`, so that user code draws the same."""
        key, number, weight = key_of(self, context), 0, None
        for first in inputs:
            warming = number < _WARM_UP
            count = self._unit_size(number, None if warming else weight)
            unit: Iterator[object] = itertools.chain([first], itertools.islice(inputs, count - 1))
            if warming:
                taken: list[object] = []
                results = self.ops.stream(_noted(unit, taken), number)
                made: list[object] = []
                yield from _noted(within(self._draws(context, key, number), results), made)
                weight = self._weight(size_of(taken), made)
            else:
                yield from within(self._draws(context, key, number), self.ops.stream(unit, number))
            number += count


def then(upstream: Plan, op: Op) -> Plan:
    """Add an op to a plan, within its last stage if that is possible.

    Code that must run in order is not fused with other user code, which can then still go to the workers.
    """
    if isinstance(upstream, Stage) and (
        upstream.in_order == op.habits.in_order or not (op.user_code and upstream.work)
    ):
        return dataclasses.replace(upstream, seeded_ops=Seeded(Ops((*upstream.ops, op))))
    return Stage(upstream, Seeded(Ops((op,))))


def piecewise(plan: Plan) -> Plan:
    """The last stage of a loader's plan waits for the training loop, if that might change what its functions do."""
    if isinstance(plan, Stage) and any(op.habits.reads_settings for op in plan.ops):
        return dataclasses.replace(plan, piecewise=True)
    return plan


class _Batches(Group):
    def split(self, part: Part) -> Plan:
        """Parts take whole batches, so that there is one short batch in all, where the counts allow it."""
        return super().split(part._replace(run=part.run * self.size))

    def items(self, context: Context) -> Iterator[object]:
        for batch in batches(lazily(self.upstream, context), self.size, self.drop_last, Items):
            yield from self.nest(batch, self.size)


def batched(
    upstream: Plan, size: int, drop_last: bool = False, wrap: Callable[[list[Any]], object] = DataChunk
) -> Plan:
    """Batching joins the stage before it if it is known how many items that stage needs for a batch."""
    cut = functools.partial(batches, size=size, drop_last=drop_last, wrap=wrap)
    if size == 1 or (isinstance(upstream, Stage) and all(op.group for op in upstream.ops)):
        return then(upstream, Op(f"batch({size})", StepIdentity("batch_op", size=size), cut, size, user_code=False))
    return _Batches(upstream, size, drop_last, lambda chunk, _: Items(list(cut(chunk))))
