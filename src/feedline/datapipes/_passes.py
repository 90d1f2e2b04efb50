"""A pass over a pipe outside our loader: by itself, or in a loader of torch's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch.utils.data as stock

from feedline.core.host import joined_ranks, refuse_second_split
from feedline.core.keys import derive, draw_seed
from feedline.core.rank_sync import RankSync
from feedline.core.stream import Context
from feedline.datapipes._plannable import Plannable, inputs_of
from feedline.datapipes._setting import Setting
from feedline.datapipes._stateful_loader import stateful_pass
from feedline.datapipes._steps.basic import PassThrough, has_shard_point
from feedline.datapipes._steps.lazy import lazily, seeded
from feedline.datapipes._steps.user_iterator import shuffles
from feedline.datapipes._user_code import UserCode
from feedline.streams.identity import StepIdentity
from feedline.streams.plan import Local, Part, Plan


@dataclass(frozen=True, eq=False)
class Synced(PassThrough, Local):
    """Asks whoever delivers the items to stop with the first rank that runs out."""

    rank_sync: RankSync

    def identity(self) -> StepIdentity:
        return StepIdentity("fullsync")

    def describe(self) -> str:
        return "fullsync"


def rank_sync_of(plan: Plan) -> RankSync | None:
    return next((step.rank_sync for step in plan.walk() if isinstance(step, Synced)), None)


def _together(items: Iterator[object], rank_sync: RankSync) -> Iterator[object]:
    for item in items:
        if not rank_sync.all(True):
            return
        yield item
    rank_sync.all(False)


def _given_seed(pipe: Plannable) -> int | None:
    """One that `set_seed` has left anywhere in the chain. It serves for one pass."""
    own = pipe._told.get("set_seed")
    seeds = [own, *map(_given_seed, inputs_of(pipe))]
    if own is not None:
        pipe._tell("set_seed", None)
    return next((seed for seed in seeds if seed is not None), None)


def _plan_here(pipe: Plannable, natively: bool, user: UserCode) -> Plan:
    """The plan for this process, which torch's loader has told its place among the workers of all ranks."""
    info, place = stock.get_worker_info(), pipe._told.get("apply_sharding")
    total, number = place or (1, 0)
    workers = info.num_workers if info is not None and place else 1
    world = max(total // workers, 1)
    worker, rank = divmod(number, world)
    setting = Setting(rank=rank, world=world, workers=workers, divided=total > 1, user=user)
    plan = setting.plan(pipe, natively)
    if world > 1 and has_shard_point(plan):
        refuse_second_split("sharding_filter")
    return plan.split(Part(worker, workers, of_ranks=False)) if workers > 1 else plan


def _context_here(pipe: Plannable, plan: Plan, seed: int) -> Context:
    """User code has the process's own generators, except where several processes must agree on its items.

    Workers that agree only among themselves go by their loader's seed, which differs between ranks if torch's does.
    """
    info, common = stock.get_worker_info(), seed
    total, number = pipe._told.get("apply_sharding") or (1, 0)
    if info is not None and total > info.num_workers and not has_shard_point(plan):
        common = derive(seed, info.seed - info.id)
    return Context(shuffle_seed=seed, key=derive(common, number), common=common, seeds=False)


def iterate(pipe: Plannable, natively: bool = False) -> Iterator[Any]:
    """One pass, by itself or in a loader of torch's."""
    plan = _plan_here(pipe, natively, user := UserCode())
    rank_sync = rank_sync_of(plan) if joined_ranks()[1] > 1 else None
    if rank_sync is not None and stock.get_worker_info() is not None:
        raise RuntimeError("fullsync cannot run in a worker of torch's. Use feedline.DataLoader, or num_workers=0.")
    if (seed := _given_seed(pipe)) is None:
        user.unseeded = not shuffles(plan)  # Such a pipe leaves torch's generator alone.
        seed = 0 if user.unseeded else draw_seed()

    def run(seed: int) -> Iterator[object]:
        items = lazily(plan, _context_here(pipe, plan, seed))
        yield from items if rank_sync is None else _together(items, rank_sync)

    return stateful_pass(pipe, run, seed)


def iterate_alike(pipe: Iterable[object]) -> Iterator[Any]:
    """One pass that is the same in every process."""
    return seeded(Setting(frozen=True).plan(pipe), Context(key=derive(0, 0, 0), seeds=False))
