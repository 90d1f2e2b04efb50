"""The feed of a stream of ours."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from feedline.core import timing
from feedline.core.batch import Batch
from feedline.core.collate import collates_as_stock
from feedline.core.destination import Destination
from feedline.core.host import rank_and_world_size
from feedline.core.indexed import SlowPath, Traits
from feedline.core.keys import RandomKey
from feedline.core.memory import buffers
from feedline.core.stream import Context, Demand, Offset, OpaqueWork, Reader, Runner, run_inline
from feedline.core.torch_private import WorkerInfo
from feedline.core.user_code import generators
from feedline.core.user_code.held_generators import HeldState
from feedline.data._feeds.cutting import BatchJob, Cutter, Share
from feedline.data._feeds.planned import BatchMark, PlannedBatches, start_runner
from feedline.data._feeds.stateful_steps import (
    EntangledReader,
    InOneProcess,
    StatefulRunner,
    entangled_part,
    read_elsewhere,
)
from feedline.data._loader.explain import same_for_any_worker_count
from feedline.data._loader.feed import Description, Feed, Identity
from feedline.data._loader.passes import Batches, Delivered, Pass, Position, State
from feedline.data._loader.placement import Placement, has_own_collate_fn, place_work
from feedline.data._loader.settings import Settings
from feedline.data._loader.workers import Workers, collate_batch
from feedline.datasets._formats.source import TRANSFORM
from feedline.datasets._iterable_base import Reached
from feedline.datasets._stream.chunk import TableChunk
from feedline.datasets._stream.layouts import FIRST
from feedline.datasets._stream.passes import PassStart, has_generator, shares_rows, shares_state
from feedline.datasets._stream.reading import Reading
from feedline.datasets.iterable import IterableDataset
from feedline.execution.dispatch import Dispatcher
from feedline.streams.dealing import Deal
from feedline.streams.draws import user_seeds
from feedline.streams.plan import Local, Plan
from feedline.streams.shards import CountedShards

_Groups = Iterator[tuple[list[object], list[BatchMark]]]  # Some batches at a time, and the mark of each.


@dataclass
class _Finisher:
    """The work that makes the rows of a job into the batches that are delivered."""

    reading: Reading
    collate_fn: Callable[..., object]
    batched: bool
    seeds: bool
    destination: Destination | None
    by_columns: bool  # False if the user has changed torch's table of collators, whose entries take rows.

    stage = "making batches"

    def _collate(self, batch: Batch) -> object:
        if not self.batched:
            return self.collate_fn(batch.rows()[0])
        return collate_batch(self.collate_fn, batch) if self.by_columns else self.collate_fn(batch.rows())

    def _batches(self, job: BatchJob) -> list[object]:
        chunk, size, key, first = job
        whole = self.reading.batch(chunk, RandomKey(key, range(first, first + len(chunk))), self.destination)
        if len(chunk) <= size:
            return [self._collate(whole)]
        return [self._collate(whole.cut(start, start + size)) for start in range(0, len(chunk), size)]

    def __call__(self, job: BatchJob) -> list[object]:
        return generators.call_seeded(job.key if self.seeds else None, job.first_row, self._batches, job)


class _StreamOrder:
    """What the pass saves: what it began with, where the stream is, and how it was cut among the ranks."""

    def __init__(self, start: PassStart, world: int, mark: BatchMark) -> None:
        self.start, self.world, self.first_mark = start, world, mark
        self.share: Share | None = None  # Set if this pass may hold rows back.
        self.held = False  # Whether each rank had exactly one row left at the start.
        self.has_own_keys = False  # Whether they come from a state that was loaded into the stream itself.

    @classmethod
    def resumed(cls, saved: State, stream: IterableDataset, key: int) -> _StreamOrder:
        """From a loaded state. `key` is this rank's own, since the state may have been saved by another rank."""
        if "start" in saved:
            start, has_own_keys = PassStart(**saved["start"]), saved["has_own_keys"]
        else:
            own_key, common = saved["keys"] or (key, key)
            start = PassStart.of_first_release(stream.epoch, own_key, common, saved["cuts"], bool(stream.ranks))
            has_own_keys = saved["keys"] is not None
        world, mark = stream.ranks[1] if stream.ranks else 1, BatchMark(*saved["cursor"])
        if not has_own_keys:
            start = dataclasses.replace(start, key=key)
        if saved["world"] != world:
            start = dataclasses.replace(start, cuts=[*start.cuts, [saved["world"], mark.nominal, int(saved["held"])]])
            mark = BatchMark()
        order = cls(start, world, mark)
        order.held, order.has_own_keys = saved["held"] and saved["world"] == world, has_own_keys
        return order

    def save(self, mark: BatchMark) -> State:
        held = self.held if mark is self.first_mark else self.share is not None and self.share.holds_back(mark.nominal)
        state = {"start": self.start.to_json(), "has_own_keys": self.has_own_keys}
        return state | {"world": self.world, "held": held, "cursor": [mark.position, mark.rows, mark.nominal]}


def _finished(
    jobs: Iterator[tuple[BatchJob, list[BatchMark]]], finisher: _Finisher, run: Runner, pool: buffers.BufferPool | None
) -> _Groups:
    """Make the jobs into batches. Light work stays in this process, since sending it would cost more than doing it."""
    first = next(jobs, None)
    if first is None:
        return
    jobs = itertools.chain([first], jobs)
    if run is not run_inline and (finisher.seeds or finisher.reading.is_heavy(first[0].chunk)):
        yield from run(finisher, jobs)
        return
    for job, marks in jobs:
        token = buffers.current_pool.set(pool)
        try:
            batches = timing.stage(finisher.stage, finisher, job)
        finally:
            buffers.current_pool.reset(token)
        yield batches, marks


def _one_by_one(groups: _Groups, stages: timing.Stages) -> Iterator[tuple[object, BatchMark]]:
    while (group := timing.timed(stages, "reading", next, groups, None)) is not None:
        yield from zip(*group, strict=True)


def _equal_steps(stream: IterableDataset, settings: Settings) -> str:
    """What `explain` says about whether all the ranks take the same number of steps."""
    if settings.stop_together:
        return "yes: all stop with the first, and left_over counts the rest"
    if stream.ranks is None:
        return "yes, but each reads all the rows: see split_dataset_by_node"
    if any(isinstance(step, Deal) and (step.dealing.pads or settings.drop_last) for step in stream.plan.walk()):
        return "yes: batches are dealt out in turn"
    context = Context(stream.epoch)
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


def _reached(delivered: Delivered, first: Reached) -> Reached:
    """What the stream's own `state_dict` gives: the place after the last batch that the caller has received."""
    mark = delivered.position.cursor
    return first if mark is None else first._replace(position=mark.position, rows=mark.rows)


class StreamFeed(Feed[IterableDataset]):
    """Feeds the loader from an `IterableDataset` of ours."""

    options = frozenset({"stop_together"})

    def split(self, settings: Settings) -> tuple[int, int] | None:
        return self.dataset.ranks

    def _placement(self, settings: Settings) -> Placement:
        advice = "is called for each row. With batched=True it is called once for many."
        user_code = [
            SlowPath(f"the stream's {step.describe()}", advice if isinstance(step, Local) and step.keeps_count else "")
            for step in self.dataset.plan.walk()
            if step.work
        ]
        if any(step.keeps_state and not step.work for step in self.dataset.plan.walk()):
            user_code.append(SlowPath("the stream's generator"))
        if self.dataset.reading.user_code:
            user_code.append(TRANSFORM)
        return place_work(settings, Traits(user_code=tuple(user_code), sample_bytes=1 << 20))

    def _new_start(self, settings: Settings, key: int) -> PassStart:
        """The start of a pass that does not go on from a state.

        User code may divide the rows among the ranks by its own random numbers. Without workers, torch's loader leaves
        those to the seeds that the user has set, and so do we.
        """
        stream, steps = self.dataset, list(self.dataset.plan.walk())
        may_divide = has_generator(stream.plan) or (settings.seed is None and any(s.decides_rows for s in steps))
        is_undivided = stream.ranks is None and rank_and_world_size()[1] > 1 and not shares_rows(stream.plan)
        follows_user = may_divide and is_undivided and settings.num_workers == 0 and stream.layout != FIRST
        seeds = user_seeds() if follows_user else None
        return stream.new_pass(key=key, common=0 if stream.ranks else key, user_seeds=seeds)

    def _order(self, settings: Settings, run: Pass) -> _StreamOrder:
        stream, key = self.dataset, self.random_key(settings, run)
        world, own = stream.ranks[1] if stream.ranks else 1, stream.loaded_pass()
        if run.saved is not None:
            return _StreamOrder.resumed(run.saved["order"], stream, key)
        if own is None:
            return _StreamOrder(self._new_start(settings, key), world, BatchMark())
        order = _StreamOrder(own.start, world, BatchMark(own.position, own.rows, own.rows))
        order.has_own_keys = True
        return order

    def _start_work(
        self, settings: Settings, start: PassStart, finisher: _Finisher, worker_seed: int, workers: Workers
    ) -> tuple[Plan[TableChunk], Runner]:
        """The plan of the pass, and what runs its jobs."""
        stream, placement = self.dataset, self._placement(settings)
        plan, in_processes = start.plan(stream.layouts), placement.place == "processes"
        steps = [step for step in stream.plan.walk() if placement.place != "threads"]
        works: list[OpaqueWork] = [step.work for step in steps if step.work and not step.keeps_state]
        stateful = [InOneProcess(step.work) for step in steps if step.work and step.keeps_state]
        if in_processes and (part := entangled_part(plan)) is not None:
            reader = EntangledReader(stream.layouts)
            plan, stateful = read_elsewhere(plan, part, reader, start), [InOneProcess(reader)]
        if settings.executor == "ray":
            shards = (getattr(step, "shards", None) for step in stream.plan.walk())
            works += [each.reading for each in shards if isinstance(each, CountedShards)]
        works += [finisher, *stateful]
        runner = start_runner(stream, settings, placement, worker_seed, works, workers)
        if in_processes and stateful:
            assert workers.prefetcher is not None
            on_first = Dispatcher(workers.prefetcher, works, max(settings.ahead, 1), num_workers=1)
            runner = StatefulRunner(stateful, on_first.run, runner)
        return plan, runner

    def _context(self, settings: Settings, start: PassStart, runner: Runner, worker_seed: int) -> Context:
        """The context of a pass. If the training loop may influence user code, through a setting or its state, that
        code runs only on the rows of the coming batch.
        """
        stream, is_here = self.dataset, self._placement(settings).place != "processes"
        effects = [step.effects for step in stream.plan.walk() if step.effects is not None]
        follows_loop = is_here and any(each.changes or each.reads_settings for each in effects)
        demand = Demand(
            bound=(settings.batch_size or 1) if follows_loop else None, singly=is_here and shares_state(stream.plan)
        )
        worker = WorkerInfo(id=0, num_workers=1, seed=worker_seed, dataset=stream) if settings.num_workers else None
        context = start.context(demand, worker)
        return dataclasses.replace(
            context, run=run_inline if is_here else runner, reads_away=settings.executor == "ray"
        )

    def open(self, settings: Settings, run: Pass, workers: Workers) -> Batches:
        stream, reading = self.dataset, self.dataset.reading
        worker_seed = run.draw_base_seed(settings, settings.seed)
        order, (rank, world) = self._order(settings, run), stream.ranks or (0, 1)
        user_code = reading.user_code or (settings.batched and has_own_collate_fn(settings))
        seeds = user_code and self._placement(settings).place != "threads"
        there, by_columns = self.resources.planning_for(settings).destination, collates_as_stock()
        destination = Destination(there.device) if there and by_columns else None
        finisher = _Finisher(reading, settings.collate_fn, settings.batched, seeds, destination, by_columns)
        plan, runner = self._start_work(settings, order.start, finisher, worker_seed, workers)
        context = self._context(settings, order.start, runner, worker_seed)
        size, share = settings.batch_size or 1, Share.of(plan, context, rank) if world > 1 else None
        order.share = share if share and size > 1 and share.least and not settings.drop_last else None
        position, rows, nominal = order.first_mark.position, order.first_mark.rows, order.first_mark.nominal
        order.held = order.held and share is not None and share.holds_back(nominal)
        is_from_stream = order.has_own_keys and run.saved is None
        if share and plan.elastic and not is_from_stream and (due := min(nominal, share.own - order.held)) != rows:
            cursor, skip = Offset(*position)  # The state is another rank's, which had delivered more or fewer rows.
            position, rows = [cursor, skip + due - rows] if skip + due >= rows else [None, due], due
        order.first_mark = BatchMark(position, rows, nominal)
        learn = functools.partial(Share.of_stride, context.totals, rank, world) if plan.strided and not share else None
        reader = Reader(plan, context, position)
        cutter = Cutter(reader, reading, size, settings.drop_last, order.start.key, share, not user_code, learn)
        groups = _finished(cutter.jobs(rows, nominal), finisher, runner, self.resources.pool)
        first = Reached(stream.epoch, stream.reshuffles, order.start, position, rows)
        stream.follow(functools.partial(_reached, run.delivered, first))
        return PlannedBatches(
            self,
            settings,
            workers,
            start=Position(run.position.batches, rows, order.first_mark),
            marked=_one_by_one(groups, workers.tally.stages),
            save_mark=order.save,
            endless=plan.endless,
            rank_sync=self.resources.rank_sync if settings.stop_together else None,
            most_rows=None if share is None or settings.drop_last else share.most,
        )

    def identity(self, settings: Settings) -> Identity:
        return self.identity_for(settings, {"layout": self.dataset.layout})

    def identity_for(self, settings: Settings, state: State) -> Identity:
        elastic = self.dataset.layouts.numbered(state.get("layout", FIRST)).elastic and self.dataset.ranks is not None
        return Identity(self.dataset.identity, None, None if elastic else list(self.ranks(settings)))

    def save(self, settings: Settings) -> State:
        return {"entropy": self.dataset.shuffle_seeds, "layout": self.dataset.layout}

    def load(self, settings: Settings, state: State) -> None:
        self.dataset.shuffle_seeds = state["entropy"]
        self.dataset.layout = state.get("layout", FIRST)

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
        if stateful := [step.describe() for step in stream.plan.walk() if step.keeps_state]:
            whose = " and ".join(stateful)
            promises["exact resume"] = f"no, unless you restore the state of the stream's {whose}"
            promises["same for any worker count"] = (
                f"in the first pass; with workers, one of them runs the stream's {whose} on a copy of its state"
            )
        if self.ranks(settings)[1] > 1:
            promises["equal steps on all ranks"] = _equal_steps(stream, settings)
        return Description(tuple(step.describe() for step in stream.plan.walk()), placement, promises)
