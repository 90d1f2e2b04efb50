"""The feed of a pipe of ours. The loader's own batching and collation become the pipe's last steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from feedline.core.digest import digest
from feedline.core.held_generators import HeldState
from feedline.core.host import joined_ranks
from feedline.core.indexed import Traits
from feedline.core.stream import Context, Reader
from feedline.core.timing import Stages, timed
from feedline.core.torch_private import unwrap_pipe
from feedline.data._feeds.planned import Mark, PlannedBatches, start_runner
from feedline.data._loader.explain import same_for_any_worker_count
from feedline.data._loader.feed import Description, Feed, Identity
from feedline.data._loader.passes import Batches, Pass, Position, State
from feedline.data._loader.placement import Placement, has_own_collate_fn, place_work
from feedline.data._loader.settings import Settings
from feedline.data._loader.workers import Workers
from feedline.datapipes._holding import Cached, Prefetch, Store
from feedline.datapipes._pipe import Opaque, Setting, quorum_of
from feedline.datapipes._stage import batched, mapping, then
from feedline.datapipes._steps import Regroup, has_mark
from feedline.datapipes.iter.running import counting_for
from feedline.streams.plan import Plan


def _marked(reader: Reader, rows: int, size: int, stages: Stages) -> Iterator[tuple[Any, Mark]]:
    while count := timed(stages, "reading", reader.available):
        (cursor, skip), batches = reader.position, reader.read(count).items
        batches.reverse()  # Each is let go as it is delivered.
        for place in range(skip + 1, skip + count + 1):
            rows += size
            yield batches.pop(), [[cursor, place], rows]


class PipeFeed(Feed):
    options = frozenset({"stop_together"})
    _planned: Plan | None = None  # That of the latest pass.

    def _plan(self, settings: Settings) -> tuple[Plan, Placement]:
        """The pipe as a plan whose items are the loader's batches."""
        rank, world = joined_ranks()
        plan = Setting(rank=rank, world=world, divided=world > 1).plan(unwrap_pipe(self.dataset))
        user_code = [f"the pipe's {step.describe()}" for step in plan.walk() if step.work]
        own = not settings.collates_by_default and settings.collate_fn is not torch.utils.data.default_convert
        if own and has_own_collate_fn(settings):
            user_code.append("the collate_fn")
        if settings.batch_size is not None:
            plan = batched(plan, settings.batch_size, settings.drop_last, list)
        plan = then(plan, mapping("collate", settings.collate_fn, own))
        return plan, place_work(settings, Traits(user_code=tuple(user_code)))

    def _latest_plan(self, settings: Settings) -> Plan:
        if self._planned is None:
            self._planned = self._plan(settings)[0]
        return self._planned

    def _stores(self, settings: Settings) -> list[Store]:
        return [step.store for step in self._latest_plan(settings).walk() if isinstance(step, Cached)]

    def split(self, settings: Settings) -> tuple[int, int] | None:
        return joined_ranks() if joined_ranks()[1] > 1 and has_mark(self._latest_plan(settings)) else None

    def length(self, stock_length: Callable[[], int]) -> int:
        token = counting_for.set(joined_ranks())
        try:
            return stock_length()
        finally:
            counting_for.reset(token)

    def open(self, settings: Settings, run: Pass, workers: Workers) -> Batches:
        plan, placement = self._plan(settings)
        self._planned = plan
        start: Mark = run.saved["order"]["cursor"] if run.saved else [None, 0]
        position, rows = start
        # Ranks that do not divide the pipe need not all iterate it.
        pipe_seed = self.draw_pipe_seed(settings, run, shared=has_mark(plan))
        works = [step.work for step in plan.walk() if step.work]
        worker_seed = run.draw_base_seed(settings, settings.seed)
        runner = start_runner(self.dataset, settings, placement, worker_seed, works, workers)
        key, seeds, done = self.random_key(settings, run), placement.place != "threads", run.position.batches
        context = Context(run.epoch.number, pipe_seed, key, pipe_seed, run=runner, seeds=seeds, shares=not done)
        return PlannedBatches(
            self,
            settings,
            workers,
            start=Position(done, rows, start),
            marked=_marked(Reader(plan, context, position), rows, settings.batch_size or 1, workers.tally.stages),
            save_mark=lambda mark: {"cursor": mark},
            endless=plan.endless,
            quorum=quorum_of(plan) or (self.resources.quorum if settings.stop_together else None),
        )

    def identity(self, settings: Settings) -> Identity:
        data = digest([step.identity() for step in self._latest_plan(settings).walk()])
        return Identity(data, None, list(self.ranks(settings)))

    def save(self, settings: Settings) -> State:
        return {"caches": [store.seeds for store in self._stores(settings)]}

    def forget(self) -> None:
        self._planned = None

    def load(self, settings: Settings, state: State) -> None:
        for store, seeds in zip(self._stores(settings), state["caches"], strict=True):
            store.keep_for(seeds, store.owner if seeds == store.seeds else None)

    def describe(self, settings: Settings) -> Description:
        plan, placement = self._plan(settings)
        randomness = same_for_any_worker_count(placement, bool(HeldState(*(step.work for step in plan.walk()))))
        steps = list(plan.walk())
        replayed = [step.name for step in steps if isinstance(step, Opaque)]
        buffering = [step.name for step in steps if isinstance(step, Regroup) and not step.within_files]
        threaded = any(s.work or s.decides_rows for step in steps if isinstance(step, Prefetch) for s in step.walk())
        resume = "yes"
        if replayed:
            resume = f"only if {' and '.join(replayed)} can give the same items again: a replay checks the first"
        if buffering:
            resume += f"; {' and '.join(buffering)} reads again from where its buffer was last empty"
        if threaded:
            randomness = "not for what user code draws before prefetch, which runs it on a thread"
            resume += "; not for what user code draws before prefetch"
        once = "yes" + "; drop_last leaves out the remainder" * settings.drop_last
        if joined_ranks()[1] > 1 and not has_mark(plan):
            once += "; every rank gets every item, since there is no sharding_filter"
        promises = {"each sample once": once, "same for any worker count": randomness, "exact resume": resume}
        promises["resume on other ranks"] = "no"
        if self.ranks(settings)[1] > 1:
            together = settings.stop_together or quorum_of(plan) is not None
            promises["equal steps on all ranks"] = "yes: all stop with the first" if together else "no (see fullsync)"
        return Description(tuple(step.describe() for step in steps), placement, promises)
