"""The feed of a pipe of ours. The loader's own batching and collation become the pipe's last steps."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from feedline.core.host import joined_ranks
from feedline.core.indexed import SlowPath, Traits
from feedline.core.stream import Context, Runner, run_inline
from feedline.core.stream import Position as PlanPosition
from feedline.core.timing import Stages, timed
from feedline.core.torch_private import unwrap_pipe
from feedline.core.user_code.held_generators import HeldState
from feedline.data._feeds.iterable.inline import SharedDraws
from feedline.data._feeds.planned import BatchMark, PlannedBatches, start_runner
from feedline.data._loader.explain import same_for_any_worker_count
from feedline.data._loader.feed import Description, Feed, Identity
from feedline.data._loader.passes import Batches, Pass, Position, State
from feedline.data._loader.placement import COLLATE_FN, Placement, has_own_collate_fn, place_work
from feedline.data._loader.resources import Resources
from feedline.data._loader.settings import Settings
from feedline.data._loader.workers import Workers
from feedline.datapipes._passes import rank_sync_of
from feedline.datapipes._setting import Setting
from feedline.datapipes._steps.basic import Pinned, Regroup, has_shard_point
from feedline.datapipes._steps.branches import Seeds
from feedline.datapipes._steps.holding import Cached, ChunkCache, Prefetch
from feedline.datapipes._steps.lazy import END, by_chunks, keeps_state, lazily, within
from feedline.datapipes._steps.ops import NO_HABITS, Op
from feedline.datapipes._steps.stage import Stage, batched, piecewise, then
from feedline.datapipes._steps.user_iterator import UserIterator, shuffles
from feedline.datapipes._types import T
from feedline.datapipes._user_code import UserCode
from feedline.datapipes.iter.running import counting_for
from feedline.streams.dealing import Deal
from feedline.streams.identity import StepIdentity
from feedline.streams.plan import Plan

_WHOLE_PASS = "pass"  # Under this name all the iterators of a pass borrow the generators together.


def _positioned(plan: Plan, context: Context, position: PlanPosition | None) -> Iterator[tuple[object, PlanPosition]]:
    """Each batch, and the position after it. Chunks that follow one another may be the pieces of one."""
    cursor, skip = position or (None, 0)
    begun, place = END, 0
    for chunk, start in plan.open(context, cursor):
        if start is not begun:
            begun, place = start, 0
        passed = min(skip, len(chunk))
        batches, skip, place = chunk.cut(passed, len(chunk)).items, skip - passed, place + passed
        batches.reverse()  # Each is let go as it is delivered.
        while batches:
            place += 1
            yield batches.pop(), [start, place]


def _replayed(batches: Iterator[object], done: int) -> Iterator[tuple[object, PlanPosition]]:
    """As `_positioned`, for user code that keeps state. That is built up again by making the first `done` batches."""
    for place, batch in enumerate(itertools.islice(batches, done, None), done + 1):
        yield batch, [None, place]


def _on_demand(plan: Plan, context: Context, user: UserCode) -> Iterator[object]:
    """Changing the generators for each item is slow. Where no function needs seeds, it is done once for a batch."""
    if not user.lends or _functions_draw(plan):
        return lazily(plan, context)
    return within(user.borrow(_WHOLE_PASS, ()), lazily(plan, dataclasses.replace(context, seeds=False)))


def _functions_draw(plan: Plan) -> bool:
    return any(op.habits.may_draw for step in plan.walk() if isinstance(step, Stage) for op in step.ops)


class _ShortBatch(NamedTuple):
    """The last batch of a pass, if it is not full. Once it is collated, nothing else could tell its rows."""

    batch: object
    rows: int


def _collated(
    collate_fn: Callable[[list[T]], object], size: int | None, batches: Iterator[list[T]]
) -> Iterator[object]:
    """Full batches are not wrapped, since their bytes decide the sizes of later units, and with those the draws."""
    for batch in batches:
        if size is not None and (rows := len(batch)) < size:
            yield _ShortBatch(collate_fn(batch), rows)
        else:
            yield collate_fn(batch)


def _with_marks(
    batches: Iterator[tuple[object, PlanPosition]], rows: int, size: int, stages: Stages
) -> Iterator[tuple[object, BatchMark]]:
    while (found := timed(stages, "reading", next, batches, None)) is not None:
        batch, position = found
        if type(batch) is _ShortBatch:
            batch, size = batch
        rows += size
        yield batch, BatchMark(position, rows)


def _collates_by_user_code(settings: Settings) -> bool:
    return not settings.collates_by_default and settings.collate_fn is not torch.utils.data.default_convert


def _ranks_share_seed(settings: Settings, plan: Plan) -> bool:
    """Whether all ranks must use one seed for the pipe's shuffles.

    In torch they always do, so user code may count on that to divide a shuffle among them. Where it cannot matter,
    the ranks do not wait for one another, and one of them can make a pass alone.
    """
    may_differ = settings.order_seed is None or any(step.decides_rows for step in plan.walk())
    return joined_ranks()[1] > 1 and (has_shard_point(plan) or (shuffles(plan) and may_differ))


def _step_line(step: Plan) -> str:
    return step.describe() + ", on all items in order, in this process" * (isinstance(step, Stage) and step.in_order)


class _BatchesOnDemand(PlannedBatches):
    """It makes no batch ahead. If the loop were left, a dedupe or a queue would never give that one's items again."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.knows_its_end = False

    def next(self) -> tuple[object, Position] | None:
        if (coming := self._peek()) is None or isinstance(coming, Exception) or self.rank_sync is not None:
            return super().next()
        (batch, mark), self._coming = coming, None
        self._at = Position(self._at.batches + 1, mark.rows, mark)
        return batch, self._at


class PipeFeed(Feed):
    """Plans the pipe anew for each pass, since a plan depends on the ranks, the workers and the user's code."""

    options = frozenset({"stop_together"})

    def __init__(self, dataset: Any, resources: Resources) -> None:
        super().__init__(dataset, resources)
        self._planned: Plan | None = None  # That of the latest pass.
        self._identity: str | None = None
        self._user = UserCode()  # That of the latest pass.
        self._changes: set[Hashable] = set()  # What the user's code was found to change, in any pass.
        self._works: list[str] = []  # The steps that persistent workers have been given.
        self._draws = SharedDraws()

    def _build(self, settings: Settings, user: UserCode, plain: bool) -> Plan:
        """The pipe as a plan whose items are the loader's batches."""
        rank, world = joined_ranks()
        setting = Setting(
            rank=rank, world=world, workers=settings.num_workers, divided=world > 1, plain=plain, user=user
        )
        plan = setting.plan(unwrap_pipe(self.dataset))
        if settings.batch_size is not None:
            plan = batched(plan, settings.batch_size, settings.drop_last, list)
        own = _collates_by_user_code(settings)
        collate_fn, habits = setting.examine(settings.collate_fn, plan) if own else (settings.collate_fn, NO_HABITS)
        apply = functools.partial(_collated, collate_fn, settings.batch_size)
        return then(plan, Op("collate", StepIdentity("collate"), apply, user_code=own, habits=habits))

    def _plan(self, settings: Settings, plain: bool = False, fresh: bool = False) -> tuple[Plan, UserCode]:
        """A step may read what a later one changes, so it is planned again once that is known."""
        known = len(self._changes)
        plan = self._build(settings, user := UserCode(fresh, self._changes), plain)
        if len(self._changes) > known:
            plan = self._build(settings, user := UserCode(fresh, self._changes), plain)
        return plan, user

    def _placement(self, settings: Settings, plan: Plan) -> Placement:
        stages = [step for step in plan.walk() if isinstance(step, Stage) and not step.in_order]
        ops = [op for stage in stages for op in (stage.ops[:-1] if stage is plan else stage.ops)]  # The last collates.
        advice = "is called for each item. map_batches calls a function once for many."
        user_code = [SlowPath(f"the pipe's {op.name}", advice if op.group == 1 else "") for op in ops if op.user_code]
        if plan in stages and _collates_by_user_code(settings) and has_own_collate_fn(settings):
            user_code.append(COLLATE_FN)
        return place_work(settings, Traits(user_code=tuple(user_code)))

    def _latest_plan(self, settings: Settings) -> Plan:
        if self._planned is None:
            self._planned = self._plan(settings)[0]
        return self._planned

    def _caches(self, settings: Settings) -> list[ChunkCache]:
        return [step.cache for step in self._latest_plan(settings).walk() if isinstance(step, Cached)]

    def split(self, settings: Settings) -> tuple[int, int] | None:
        if joined_ranks()[1] == 1 or not has_shard_point(plan := self._latest_plan(settings)):
            return None
        dealt = ((step.dealing.rank, step.dealing.world) for step in plan.walk() if isinstance(step, Deal))
        return next(dealt, joined_ranks())

    def length(self, stock_length: Callable[[], int]) -> int:
        token = counting_for.set(joined_ranks())
        try:
            return stock_length()
        finally:
            counting_for.reset(token)

    def _epoch_of_first_rank(self, epoch: int) -> int:
        """Ranks that leave a pass at different batches count their epochs differently."""
        number = torch.tensor(epoch)
        dist.broadcast(number, src=0, group=self.resources.rank_sync.group)
        return int(number)

    def _runner(self, settings: Settings, plan: Plan, worker_seed: int, workers: Workers) -> tuple[Runner, bool]:
        """What runs the jobs, and whether it can seed them."""
        steps, placement = [step for step in plan.walk() if step.work], self._placement(settings, plan)
        if (names := [step.describe() for step in steps]) != self._works:
            self.resources.stop_workers()
            self._works = names
        works = [step.work for step in steps if step.work]
        runner = start_runner(self.dataset, settings, placement, worker_seed, works, workers)
        return runner, placement.place != "threads"

    def open(self, settings: Settings, run: Pass, workers: Workers) -> Batches:
        saved = run.saved["order"] if run.saved else {}
        plain = bool(saved) and "epoch" not in saved  # A pass of version 0.1 goes on with the plan that it had.
        fresh = settings.num_workers > 0 and not settings.persistent_workers and settings.executor != "threads"
        plan, user = self._plan(settings, plain, fresh)
        self._note_draws()
        self._planned, self._identity, self._user = plan, None, user
        user.firsts = dict(saved.get("firsts", {}))
        user.forks.update({label: Seeds(*seeds) for label, seeds in saved.get("forks", {}).items()})
        if (lent := saved.get("generators", None if saved or settings.num_workers else {})) is not None:
            user.lend_generators(lent)

        shared = _ranks_share_seed(settings, plan)
        pipe_seed, epoch = self.draw_pipe_seed(settings, run, shared), saved.get("epoch", run.epoch.number)
        if shared and not saved:
            epoch = self._epoch_of_first_rank(epoch)
        runner, seeds = self._runner(settings, plan, run.draw_base_seed(settings, settings.seed), workers)
        done, replays = run.position.batches, keeps_state(plan)
        key = self.random_key(settings, run)
        # Branches that each read by themselves would give the user's iterators their draws in another order.
        starts_over = replays or bool(lent and user.forks)
        context = Context(epoch, pipe_seed, key, pipe_seed, run=runner, seeds=seeds, shares=starts_over or not done)

        def save_mark(mark: BatchMark) -> State:
            if plain:
                return {"cursor": [mark.position, mark.rows]}
            forks = {label: list(seeds) for label, seeds in user.forks.items()}
            found = {"firsts": dict(user.firsts or {}), "forks": forks, "generators": user.lent()}
            return {"cursor": [mark.position, mark.rows], "epoch": epoch, **found}

        start = BatchMark(*saved.get("cursor", ()))
        # A pass whose draws were made batch by batch ends as it began, whatever the workers are now.
        on_demand = replays and (settings.num_workers == 0 or _WHOLE_PASS in (lent or ()))
        if on_demand:
            batches = _replayed(_on_demand(plan, dataclasses.replace(context, run=run_inline), user), done)
        elif replays:
            batches = _replayed(by_chunks(plan, context), done)
        else:
            batches = _positioned(piecewise(plan), context, [None, done] if starts_over else start.position)
        return (_BatchesOnDemand if on_demand else PlannedBatches)(
            self,
            settings,
            workers,
            start=Position(done, start.rows, start),
            marked=_with_marks(batches, start.rows, settings.batch_size or 1, workers.tally.stages),
            save_mark=save_mark,
            endless=plan.endless,
            rank_sync=rank_sync_of(plan) or (self.resources.rank_sync if settings.stop_together else None),
        )

    def identity(self, settings: Settings) -> Identity:
        """It is taken from the plan of version 0.1, which does not depend on what the functions were found to do."""
        if self._identity is None:
            plan = self._latest_plan(settings)
            if any(getattr(step, "in_order", False) or isinstance(step, Pinned) for step in plan.walk()):
                plan = self._build(settings, UserCode(), plain=True)
            self._identity = plan.digest()
        return Identity(self._identity, None, list(self.ranks(settings)))

    def _note_draws(self) -> None:
        for borrower in self._user.borrowers:
            self._draws.by_dataset |= borrower.drawn
            self._draws.by_both |= borrower.contested

    def save(self, settings: Settings) -> State:
        self._note_draws()
        return {"caches": [cache.seeds for cache in self._caches(settings)], "global_generators": self._draws.save()}

    def forget(self) -> None:
        self._planned = self._identity = None

    def load(self, settings: Settings, state: State) -> None:
        self._user, self._draws = UserCode(), SharedDraws()
        self._draws.load(state.get("global_generators"))
        for cache, seeds in zip(self._caches(settings), state["caches"], strict=True):
            cache.keep_for(seeds, cache.owner if seeds == cache.seeds else None)

    def describe(self, settings: Settings) -> Description:
        plan, _ = self._plan(settings)
        steps, placement = list(plan.walk()), self._placement(settings, plan)
        on_workers = [step for step in steps if isinstance(step, Stage) and not step.in_order]
        randomness = same_for_any_worker_count(placement, bool(HeldState(*(step.work for step in on_workers))))
        replayed = [step.name for step in steps if isinstance(step, UserIterator)]
        buffering = [step.name for step in steps if isinstance(step, Regroup) and not step.within_files]
        threaded = any(s.work or s.decides_rows for step in steps if isinstance(step, Prefetch) for s in step.walk())
        resume = "yes"
        if replayed:
            resume = f"only if {' and '.join(replayed)} can give the same items again: a replay checks the first"
            randomness += f"; not for what {' and '.join(replayed)} draws, from the generators that torch would give it"
        if stateful := [step.describe() for step in steps if step.keeps_state]:
            resume += f"; the epoch is made again from its start, for the state of {' and '.join(stateful)}"
        if buffering:
            resume += f"; {' and '.join(buffering)} reads again from where its buffer was last empty"
        if threaded:
            randomness = "not for what user code draws before prefetch, which runs it on a thread"
            resume += "; not for what user code draws before prefetch"
        if apart := [step.describe() for step in on_workers if step.keeps_state]:
            randomness = f"no: each worker has its own state for {' and '.join(apart)}, after the sharding_filter"
        once = "yes" + "; drop_last leaves out the remainder" * settings.drop_last
        if joined_ranks()[1] > 1 and not has_shard_point(plan):
            once += "; every rank gets every item, since there is no sharding_filter"
        promises = {"each sample once": once, "same for any worker count": randomness, "exact resume": resume}
        promises["resume on other ranks"] = "no"
        if self.ranks(settings)[1] > 1:
            together = settings.stop_together or rank_sync_of(plan) is not None
            promises["equal steps on all ranks"] = "yes: all stop with the first" if together else "no (see fullsync)"
        return Description(tuple(map(_step_line, steps)), placement, promises)
