"""One pass over a pipe of ours. The loader's own batching and collation become its last steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from feedline.core.collate import default_collate
from feedline.core.digest import digest
from feedline.core.host import joined_ranks
from feedline.core.indexed import Traits
from feedline.core.keys import derive
from feedline.core.stream import Context, Reader
from feedline.core.timing import Stages, timed
from feedline.core.torch_private import unwrap_pipe
from feedline.data._engine import Placement, place_work
from feedline.data._fetch import is_default
from feedline.data._plan_epoch import PlanEpoch
from feedline.data._progress import Pass
from feedline.datapipes._holding import Cached, Prefetch, Store
from feedline.datapipes._pipe import Opaque, Setting, quorum_of
from feedline.datapipes._stage import batched, mapping, then
from feedline.datapipes._steps import Regroup, has_mark
from feedline.datapipes.iter.running import counting_for
from feedline.streams.plan import Plan


class Piping(NamedTuple):
    """A loader's pipe, as a plan whose items are the loader's batches."""

    plan: Plan
    placement: Placement

    @classmethod
    def of(cls, loader: Any) -> Piping:
        rank, world = joined_ranks()
        plan = Setting(rank=rank, world=world, divided=world > 1).plan(unwrap_pipe(loader.dataset))
        steps = tuple(f"the pipe's {step.describe()}" for step in plan.walk() if step.work)
        placement = place_work(loader, Traits(user_code=steps))
        collate_fn = default_collate if is_default(loader.collate_fn) else loader.collate_fn
        if loader.batch_size is not None:
            plan = batched(plan, loader.batch_size, loader.drop_last, list)
        own = collate_fn is not default_collate and collate_fn is not torch.utils.data.default_convert
        return cls(then(plan, mapping("collate", collate_fn, own)), placement)

    def identity(self) -> str:
        return digest([step.identity() for step in self.plan.walk()])

    @property
    def stores(self) -> list[Store]:
        return [step.store for step in self.plan.walk() if isinstance(step, Cached)]

    def promises(self, loader: Any, randomness: str) -> dict[str, str]:
        steps = list(self.plan.walk())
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
        once = "yes" + "; drop_last leaves out the remainder" * loader.drop_last
        if joined_ranks()[1] > 1 and not has_mark(self.plan):
            once += "; every rank gets every item, since there is no sharding_filter"
        promises = {"each sample once": once, "same for any worker count": randomness, "exact resume": resume}
        promises["resume on other ranks"] = "no"
        if loader.ranks[1] > 1:
            together = loader.stop_together or quorum_of(self.plan) is not None
            promises["equal steps on all ranks"] = "yes: all stop with the first" if together else "no (see fullsync)"
        return promises


def length_on_this_rank(stock_length: Callable[[], int]) -> int:
    token = counting_for.set(joined_ranks())
    try:
        return stock_length()
    finally:
        counting_for.reset(token)


class _PipeOrder(NamedTuple):
    start: list[Any]

    def state(self, cursor: list[Any] | None) -> dict[str, Any]:
        return {"cursor": cursor or self.start}

    def after_exhaustion(self, generator: torch.Generator) -> torch.Generator:
        return generator


def _marked(reader: Reader, rows: int, size: int, stages: Stages) -> Iterator[tuple[Any, list[Any]]]:
    while count := timed(stages, "reading", reader.available):
        (cursor, skip), batches = reader.position, reader.read(count).items
        batches.reverse()  # Each is let go as it is delivered.
        for place in range(skip + 1, skip + count + 1):
            rows += size
            yield batches.pop(), [[cursor, place], rows]


class PipeEpoch(PlanEpoch):
    def _draw_pipe_seed(self, shared: bool = True) -> int:
        """Ranks that do not divide the pipe need not all iterate it."""
        return super()._draw_pipe_seed(has_mark(self._plan))

    def _begin(self, run: Pass) -> None:
        loader = self._loader
        self._plan, placement = piping = Piping.of(loader)
        self._engine.piping = piping.identity(), piping.stores
        order = _PipeOrder(run.saved_order["cursor"] if run.saved_order else [None, 0])
        run.order = order  # type: ignore[assignment]
        works = [step.work for step in piping.plan.walk() if step.work]
        runner = self._runner(placement, self._draw_seeds(run), works)
        assert run.pipe_seed is not None
        key, seeds = derive(run.base_seed, loader.ranks[0]), placement.place != "threads"
        context = Context(run.epoch, run.pipe_seed, key, run.pipe_seed, run=runner, seeds=seeds, shares=not run.batches)
        position, self._rows = order.start
        reader = Reader(piping.plan, context, position)
        self._batches = _marked(reader, self._rows, loader.batch_size or 1, self._tally.stages)
        self._quorum = quorum_of(piping.plan) or (self._engine.quorum if loader.stop_together else None)
        self._endless = piping.plan.endless
