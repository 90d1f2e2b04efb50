"""One pass over a table stream."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from feedline.core import buffers, generators, timing
from feedline.core.batch import Batch
from feedline.core.collate import default_collate
from feedline.core.destination import Destination
from feedline.core.indexed import Traits
from feedline.core.keys import RandomKey, derive
from feedline.core.stream import Context, Reader, run_inline
from feedline.data._engine import Placement, place_work
from feedline.data._fetch import collate_batch, is_default
from feedline.data._plan_epoch import PlanEpoch
from feedline.data._progress import Pass
from feedline.data._steps import Cutter, Share


def place_stream(loader: Any) -> Placement:
    steps = [step.describe() for step in loader.dataset.plan.walk() if step.work]
    user_code = [f"the stream's {step}" for step in steps]
    if loader.dataset.reading.user_code:
        user_code.append("the transform")
    return place_work(loader, Traits(user_code=tuple(user_code), sample_bytes=1 << 20))


@dataclass
class _Finisher:
    """From rows to the batches that are delivered."""

    reading: Any
    collate_fn: Callable[[Any], Any]
    batched: bool
    seeds: bool
    destination: Destination | None

    stage = "making batches"

    def _collate(self, batch: Batch) -> Any:
        return collate_batch(self.collate_fn, batch) if self.batched else self.collate_fn(batch.rows()[0])

    def _batches(self, piece: Any, size: int, key: int, first: int) -> list[Any]:
        whole = self.reading.batch(piece, RandomKey(key, range(first, first + len(piece))), self.destination)
        if len(piece) <= size:
            return [self._collate(whole)]
        return [self._collate(whole.cut(start, start + size)) for start in range(0, len(piece), size)]

    def __call__(self, job: tuple[Any, int, int, int]) -> list[Any]:
        *_, key, first = job
        return generators.call_seeded(key if self.seeds else None, first, self._batches, *job)


class _StreamOrder:
    """What the pass saves: where the stream is, and how it was cut among the ranks."""

    def __init__(self, saved: dict[str, Any] | None, world: int) -> None:
        self.world = world
        self.share: Share | None = None  # Set if this pass may hold rows back.
        self.held = False  # Whether each rank had exactly one row left at the start.
        self.cuts: list[list[int]] = []
        self.keys: list[int] | None = None  # Those of a state that was loaded into the stream itself.
        self.start: list[Any] = [None, 0, 0]  # The position, this rank's rows so far, and what full batches would be.
        if saved is not None:
            self.cuts, self.keys, self.start = saved["cuts"], saved["keys"], saved["cursor"]
            self.held = saved["held"] and saved["world"] == world
            if saved["world"] != world:
                self.cuts = [*self.cuts, [saved["world"], self.start[2], int(saved["held"])]]
                self.start = [None, 0, 0]

    def state(self, cursor: list[Any] | None) -> dict[str, Any]:
        return {
            "world": self.world,
            "cuts": self.cuts,
            "keys": self.keys,
            "held": self.held if cursor is None else self.share is not None and self.share.holds_back(cursor[2]),
            "cursor": cursor or self.start,
        }

    def after_exhaustion(self, generator: torch.Generator) -> torch.Generator:
        return generator


def _finished(
    jobs: Iterator[tuple[Any, Any]], finisher: _Finisher, run: Any, pool: Any, reading: Any
) -> Iterator[tuple[Any, Any]]:
    """Some batches with their marks. Work that is light stays here, since sending it would cost more."""
    first = next(jobs, None)
    if first is None:
        return
    jobs = itertools.chain([first], jobs)
    if run is not run_inline and (finisher.seeds or reading.is_heavy(first[0][0])):
        yield from run(finisher, jobs)
        return
    for job, marks in jobs:
        token = buffers.current_pool.set(pool)
        try:
            batches = timing.stage(finisher.stage, finisher, job)
        finally:
            buffers.current_pool.reset(token)
        yield batches, marks


def _one_by_one(groups: Iterator[tuple[Any, Any]], stages: timing.Stages) -> Iterator[tuple[Any, Any]]:
    while (group := timing.timed(stages, "reading", next, groups, None)) is not None:
        yield from zip(*group, strict=True)


class StreamEpoch(PlanEpoch):
    def _begin(self, run: Pass) -> None:
        loader = self._loader
        stream: Any = loader.dataset
        self._stream = stream
        placement, (rank, world) = place_stream(loader), stream.ranks or (0, 1)
        order = _StreamOrder(run.saved_order, world)
        if (own := stream.take_loaded()) is not None and not run.resumed:
            order.cuts, order.keys = own["cuts"], [own["key"], own["common"]]
            order.start = [own["position"], own["rows"], own["rows"]]
        run.order = order  # type: ignore[assignment]
        reading, plan = stream.reading, stream.plan
        worker_seed = self._draw_seeds(run)
        collate_fn = default_collate if is_default(loader.collate_fn) else loader.collate_fn
        user_code = reading.user_code or "the collate_fn" in placement.user_code
        seeds = user_code and placement.place != "threads"
        there = self._engine.planning_for(loader).destination
        finisher = _Finisher(
            reading, collate_fn, loader.batch_size is not None, seeds, there and Destination(there.device)
        )
        works = [step.work for step in plan.walk() if step.work and placement.place != "threads"]
        away = loader.executor == "ray"
        reads = [getattr(getattr(step, "shards", None), "reading", None) for step in plan.walk() if away]
        runner = self._runner(placement, worker_seed, [*works, *filter(None, reads), finisher])
        key, shared = order.keys or [derive(run.base_seed, loader.ranks[0])] * 2
        context: Context = stream.context(key, shared, cuts=tuple(order.cuts), run=runner, reads_away=away)
        size, share = loader.batch_size or 1, Share.of(plan, context, rank) if world > 1 else None
        order.share = share if share and size > 1 and share.least and not loader.drop_last else None
        position, rows, nominal = order.start
        order.held = order.held and share is not None and share.holds_back(nominal)
        if share and plan.elastic and own is None and (due := min(nominal, share.own - order.held)) != rows:
            position, rows = [position[0], position[1] + due - rows], due  # It is another rank's state.
            if position[1] < 0:
                position = [None, rows]
        self._last = None if share is None or loader.drop_last else share.most
        learn = functools.partial(Share.of_stride, context.totals, rank, world) if plan.strided and not share else None
        reader = Reader(plan, context, position)
        cutter = Cutter(reader, reading, size, loader.drop_last, key, share, not user_code, learn)
        groups = _finished(cutter.jobs(rows, nominal), finisher, runner, self._engine.pool, reading)
        self._batches = _one_by_one(groups, self._tally.stages)
        self._quorum = self._engine.quorum if loader.stop_together else None
        self._endless = plan.endless
        self._running = {"epoch": context.epoch, "key": key, "common": shared, "cuts": order.cuts}
        stream.follow(self._running | {"position": position, "rows": rows})
        self._rows, self._others_go_on = rows, self._last is not None and nominal < self._last

    def _reached(self, mark: list[Any]) -> None:
        self._stream.follow(self._running | {"position": mark[0], "rows": mark[1]})
