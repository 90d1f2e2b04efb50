"""A stream's user code that keeps state, in a loader with worker processes.

Such code is only right if one copy of it gets all the rows in order. That copy lives in the first worker, so that each
pass starts from the state that the training process has, as it does in torch's loader.
"""

from __future__ import annotations

import dataclasses
import itertools
import os
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

from torch.utils.data import get_worker_info

from feedline.core.stream import Chunks, Context, Cursor, Demand, Job, Note, Result, Runner, run_inline
from feedline.core.torch_private import WorkerInfo
from feedline.datasets._stream.chunk import TableChunk
from feedline.datasets._stream.layouts import Layouts
from feedline.datasets._stream.passes import PassStart, keeps_state, shares_state
from feedline.streams.dealing import Deal
from feedline.streams.plan import Abreast, Plan, SameRows

_SENT_ROWS = 64


class InOneProcess(Generic[Job, Result]):
    """Wraps a work so that it also returns the id of its process. A new id shows that the worker, and its state, were
    lost.
    """

    def __init__(self, work: Callable[[Job], Result]) -> None:
        self.work, self.stage = work, getattr(work, "stage", "reading")

    def __call__(self, job: Job) -> tuple[int, Result]:
        return os.getpid(), self.work(job)


@dataclass
class StatefulRunner:
    """Sends the jobs of `works` to the first worker, and any others to all."""

    works: list[InOneProcess[Any, Any]]
    on_first: Runner
    on_all: Runner
    _process: int | None = None

    def __call__(
        self, work: Callable[[Job], Result], jobs: Iterator[tuple[Job, Note]]
    ) -> Iterator[tuple[Result, Note]]:
        watched = next((each for each in self.works if each.work is work), None)
        if watched is None:
            yield from self.on_all(work, jobs)
            return
        for (process, value), note in self.on_first(watched, jobs):
            if self._process not in (None, process):
                raise RuntimeError(
                    f"The stream's {watched.stage} keeps state, which was lost: its worker died, or a result could not "
                    "be pickled. Start a new pass, or use num_workers=0."
                )
            self._process = process
            yield value, note


def _entangled(plan: Plan[TableChunk]) -> bool:
    """Whether it has state that cannot be dealt with step by step: that of a generator, or one that steps share."""
    return shares_state(plan) or any(step.keeps_state and not step.work for step in plan.walk())


def entangled_part(plan: Plan[TableChunk]) -> Plan[TableChunk] | None:
    """The start of the plan up to its last step with state, if all of that has to run in one process."""
    if not _entangled(plan):
        return None
    while not (plan.keeps_state or isinstance(plan, Abreast)):
        first, *others = filter(keeps_state, plan.inputs)
        if others:
            break
        plan = first
    return plan


class _Request(NamedTuple):
    opening: str  # The same for all the requests that read on from one cursor.
    start: PassStart
    context: Context
    cursor: Cursor


class _Reply(NamedTuple):
    chunks: list[tuple[TableChunk, Cursor]]  # Empty at the end.
    totals: list[int]
    shifted: list[str]
    remainders: list[int]


class EntangledReader:
    """The work that reads the entangled part of a plan."""

    stage = "reading"

    def __init__(self, layouts: Layouts) -> None:
        self._layouts = layouts
        self._opening: str | None = None
        self._failure: Exception | None = None

    def __call__(self, request: _Request) -> _Reply:
        if request.opening != self._opening:
            self._open(request)
        if self._failure is not None:
            raise self._failure
        chunks, rows = list[tuple[TableChunk, Cursor]](), 0
        try:
            while rows < _SENT_ROWS and (following := next(self._chunks, None)) is not None:
                chunks.append(following)
                rows += len(following[0])
        except Exception as error:
            if not chunks:
                raise
            self._failure = error  # The rows before it come first.
        remainders = [step.dealing.remainder for step in self._part.walk() if isinstance(step, Deal)]
        return _Reply(chunks, self._context.totals, self._context.shifted or [], remainders)

    def _open(self, request: _Request) -> None:
        part = entangled_part(request.start.plan(self._layouts))
        assert part is not None
        self._opening, self._part = request.opening, part
        info = get_worker_info()
        alone = info and WorkerInfo(id=0, num_workers=1, seed=info.seed, dataset=info.dataset)
        self._context = dataclasses.replace(request.context, demand=Demand(singly=shares_state(part)), worker=alone)
        self._chunks = part.open(self._context, request.cursor)
        self._failure = None


@dataclass(frozen=True, eq=False)
class _Elsewhere(SameRows[TableChunk]):
    """Has a worker read its input. `walk` leaves it out, since later draws depend on the number of steps."""

    reader: EntangledReader
    start: PassStart

    def walk(self) -> Iterator[Plan[TableChunk]]:
        return self.upstream.walk()

    def open(self, context: Context, cursor: Cursor) -> Chunks[TableChunk]:
        portable = dataclasses.replace(context, run=run_inline, reads_away=False, demand=None, totals=[], worker=None)
        request = _Request(uuid.uuid4().hex, self.start, portable, cursor)
        deals = [step for step in self.walk() if isinstance(step, Deal)]
        for reply, _ in context.run(self.reader, itertools.repeat((request, None))):
            if context.shifted is not None:
                context.shifted.extend(set(reply.shifted) - set(context.shifted))
            for deal, remainder in zip(deals, reply.remainders, strict=True):
                deal.dealing.remainder = remainder
            if not reply.chunks:
                context.totals.extend(reply.totals)
                return
            yield from reply.chunks


def read_elsewhere(
    plan: Plan[TableChunk], part: Plan[TableChunk], reader: EntangledReader, start: PassStart
) -> Plan[TableChunk]:
    """The plan, with its entangled `part` read by a worker."""
    if plan is part:
        return _Elsewhere(part, reader, start)
    return plan.with_inputs(lambda upstream: read_elsewhere(upstream, part, reader, start))
