"""A plan, read one item at a time.

Chunks are quick and can be resumed, but they call the user's functions ahead of time. Where nothing needs chunks, or
where a function keeps state, each item is made only when it is asked for, as torch's pipes do it. Both ways give the
same items in the same order.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from feedline.core.stream import Chunks, Context, Cursor
from feedline.datapipes._items import Items, chunks_of
from feedline.datapipes._types import T
from feedline.streams.joins import Concatenate, Zip
from feedline.streams.plan import Plan, Step, Stride, agreed, for_input
from feedline.streams.steps import Repeat, Slice, in_lap

END: Any = object()


def keeps_state(plan: Plan) -> bool:
    """Whether user code in it remembers something from one item to the next, beyond what a cursor restores."""
    return any(step.keeps_state for step in plan.walk())


def by_chunks(plan: Plan, context: Context) -> Iterator[object]:
    return itertools.chain.from_iterable(chunk.items for chunk, _ in plan.open(context, None))


def within(scope: AbstractContextManager[None], items: Iterator[T]) -> Iterator[T]:
    """Each item is made inside the scope, and used outside it."""
    while True:
        with scope:
            item = next(items, END)
        if item is END:
            return
        yield item


def _singly(items: Iterator[object]) -> Iterator[Items]:
    return chunks_of(items, most=1)


@dataclass(frozen=True, eq=False)
class Chunked(Step):
    """Serves a step that reads chunks from an input that is read item by item. It has no cursors."""

    cut: Callable[[Iterator[object]], Iterator[Items]] = _singly

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        return ((chunk, None) for chunk in self.cut(lazily(self.upstream, context)))


@functools.singledispatch
def lazily(plan: Plan, context: Context) -> Iterator[object]:
    """The items of one pass. The pipes' own steps have a method for this, and those of streams are handled here."""
    if (items := getattr(plan, "items", None)) is not None:
        return items(context)
    return by_chunks(plan.over(Chunked(plan.upstream)) if isinstance(plan, Step) else plan, context)


def seeded(plan: Plan, context: Context) -> Iterator[object]:
    """Seeding costs more than many a function does, so it is done for whole chunks where that is safe."""
    if not context.seeds and not keeps_state(plan):
        return by_chunks(plan, dataclasses.replace(context, seeds=True))
    return lazily(plan, dataclasses.replace(context, seeds=True))


@lazily.register
def _(plan: Stride, context: Context) -> Iterator[object]:
    """The parts must agree on the items, so user code that decides them is seeded alike in all."""
    part, decides = plan.part, any(step.decides_rows for step in plan.upstream.walk())
    items = seeded(plan.upstream, agreed(plan.upstream, context)) if decides else lazily(plan.upstream, context)
    turns = (itertools.repeat(turn == part.number, part.run) for turn in itertools.cycle(range(part.total)))
    return itertools.compress(items, itertools.chain.from_iterable(turns))


@lazily.register
def _(plan: Slice, context: Context) -> Iterator[object]:
    return itertools.islice(lazily(plan.upstream, context), plan.start, plan.stop)


@lazily.register
def _(plan: Repeat, context: Context) -> Iterator[object]:
    for lap in itertools.count() if plan.times is None else range(plan.times):
        items = lazily(plan.upstream, in_lap(context, lap))
        if (first := next(items, END)) is not END:
            yield first
            yield from items
        elif plan.times is None:
            return


@lazily.register
def _(plan: Concatenate, context: Context) -> Iterator[object]:
    for number, stream in enumerate(plan.streams):
        yield from lazily(stream, for_input(context, number))


@lazily.register
def _(plan: Zip, context: Context) -> Iterator[object]:
    yield from zip(*(lazily(stream, for_input(context, n)) for n, stream in enumerate(plan.streams)), strict=False)
