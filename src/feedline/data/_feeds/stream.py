"""The feed of a stream of ours."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from feedline.core import buffers, generators, timing
from feedline.core.batch import Batch
from feedline.core.destination import Destination
from feedline.core.held_generators import HeldState
from feedline.core.indexed import Traits
from feedline.core.keys import RandomKey
from feedline.core.stream import Context, Reader, run_inline
from feedline.data._feeds.cutting import Cutter, Share
from feedline.data._feeds.planned import Mark, PlannedBatches, start_runner
from feedline.data._loader.explain import same_for_any_worker_count
from feedline.data._loader.feed import Description, Feed, Identity
from feedline.data._loader.passes import Batches, Delivered, Pass, Position, State
from feedline.data._loader.placement import Placement, has_own_collate_fn, place_work
from feedline.data._loader.settings import Settings
from feedline.data._loader.workers import Workers, collate_batch
from feedline.streams.dealing import Deal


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

    def save(self, mark: Mark) -> State:
        held = self.held if mark is self.start else self.share is not None and self.share.holds_back(mark[2])
        return {"world": self.world, "cuts": self.cuts, "keys": self.keys, "held": held, "cursor": mark}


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


def _equal_steps(stream: Any, settings: Settings) -> str:
    if settings.stop_together:
        return "yes: all stop with the first, and left_over counts the rest"
    if stream.ranks is None:
        return "yes, but each reads all the rows: see split_dataset_by_node"
    if any(isinstance(step, Deal) and (step.dealing.pads or settings.drop_last) for step in stream.plan.walk()):
        return "yes: batches are dealt out in turn"
    context = stream.context(0, 0)
    counts, share = stream.plan.counts(context), Share.of(stream.plan, context, 0)
    if counts is None and stream.plan.strided:
        return "yes" if settings.drop_last or (settings.batch_size or 1) > 1 else "no: there is no batch to split"
    if counts is None:
        return "no: the row counts are unknown (see stop_together)"
    if share is None:
        return f"no: the ranks have from {counts.min()} to {counts.max()} rows (see stop_together)"
    if not (settings.drop_last or share.evens_out(settings.batch_size or 1)):
        return "no: the row counts differ, and there is no batch to split (see drop_last)"
    return "yes"


def _progress(delivered: Delivered, running: State, start: Mark) -> State:
    """What the stream's own `state_dict` gives: the place after the last batch that the caller has received."""
    mark = delivered.position.cursor or start
    return running | {"position": mark[0], "rows": mark[1]}


class StreamFeed(Feed):
    options = frozenset({"stop_together"})

    def split(self, settings: Settings) -> tuple[int, int] | None:
        return self.dataset.ranks

    def _placement(self, settings: Settings) -> Placement:
        user_code = [f"the stream's {step.describe()}" for step in self.dataset.plan.walk() if step.work]
        if self.dataset.reading.user_code:
            user_code.append("the transform")
        return place_work(settings, Traits(user_code=tuple(user_code), sample_bytes=1 << 20))

    def open(self, settings: Settings, run: Pass, workers: Workers) -> Batches:
        stream = self.dataset
        placement, (rank, world) = self._placement(settings), stream.ranks or (0, 1)
        order = _StreamOrder(run.saved and run.saved["order"], world)
        if (own := stream.take_loaded()) is not None and run.saved is None:
            order.cuts, order.keys = own["cuts"], [own["key"], own["common"]]
            order.start = [own["position"], own["rows"], own["rows"]]
        reading, plan = stream.reading, stream.plan
        worker_seed = run.draw_base_seed(settings, settings.seed)
        user_code = reading.user_code or (settings.batched and has_own_collate_fn(settings))
        seeds = user_code and placement.place != "threads"
        there = self.resources.planning_for(settings).destination
        finisher = _Finisher(reading, settings.collate_fn, settings.batched, seeds, there and Destination(there.device))
        works = [step.work for step in plan.walk() if step.work and placement.place != "threads"]
        away = settings.executor == "ray"
        reads = [getattr(getattr(step, "shards", None), "reading", None) for step in plan.walk() if away]
        works += [*filter(None, reads), finisher]
        runner = start_runner(stream, settings, placement, worker_seed, works, workers)
        key, shared = order.keys or [self.random_key(settings, run)] * 2
        context: Context = stream.context(key, shared, cuts=tuple(order.cuts), run=runner, reads_away=away)
        size, share = settings.batch_size or 1, Share.of(plan, context, rank) if world > 1 else None
        order.share = share if share and size > 1 and share.least and not settings.drop_last else None
        position, rows, nominal = order.start
        order.held = order.held and share is not None and share.holds_back(nominal)
        if share and plan.elastic and own is None and (due := min(nominal, share.own - order.held)) != rows:
            position, rows = [position[0], position[1] + due - rows], due  # It is another rank's state.
            if position[1] < 0:
                position = [None, rows]
        order.start = [position, rows, nominal]
        learn = functools.partial(Share.of_stride, context.totals, rank, world) if plan.strided and not share else None
        reader = Reader(plan, context, position)
        cutter = Cutter(reader, reading, size, settings.drop_last, key, share, not user_code, learn)
        groups = _finished(cutter.jobs(rows, nominal), finisher, runner, self.resources.pool, reading)
        running = {"epoch": int(stream.epoch), "key": key, "common": shared, "cuts": order.cuts}
        stream.follow(functools.partial(_progress, run.delivered, running, order.start))
        return PlannedBatches(
            self,
            settings,
            workers,
            start=Position(run.position.batches, rows, order.start),
            marked=_one_by_one(groups, workers.tally.stages),
            save_mark=order.save,
            endless=plan.endless,
            quorum=self.resources.quorum if settings.stop_together else None,
            most_rows=None if share is None or settings.drop_last else share.most,
        )

    def identity(self, settings: Settings) -> Identity:
        elastic = self.dataset.plan.elastic and self.dataset.ranks is not None
        return Identity(self.dataset.identity(), None, None if elastic else list(self.ranks(settings)))

    def save(self, settings: Settings) -> State:
        return {"entropy": self.dataset.entropy}

    def load(self, settings: Settings, state: State) -> None:
        self.dataset.entropy = state["entropy"]

    def describe(self, settings: Settings) -> Description:
        stream, placement = self.dataset, self._placement(settings)
        holds = bool(HeldState(*(step.work for step in stream.plan.walk()), stream.reading, settings.collate_fn))
        elastic = "yes" if stream.plan.elastic else "no: that needs a shuffled stream with known row counts"
        promises = {
            "each sample once": "yes; drop_last leaves out the remainder" if settings.drop_last else "yes",
            "same for any worker count": same_for_any_worker_count(placement, holds),
            "exact resume": "no, if user code draws from the generator that it holds" if holds else "yes",
            "resume on other ranks": elastic,
        }
        if self.ranks(settings)[1] > 1:
            promises["equal steps on all ranks"] = _equal_steps(stream, settings)
        return Description(tuple(step.describe() for step in stream.plan.walk()), placement, promises)
