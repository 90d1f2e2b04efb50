"""A loader's plan, and the promises that hold for it, in words."""

from __future__ import annotations

from typing import Any

import torch.utils.data as stock

from feedline.core.indexed import Traits
from feedline.data._engine import Engine, Placement, place_work
from feedline.data._orders import Sampling, has_hooks


class Explanation(str):
    def __repr__(self) -> str:
        return ""  # It has been printed, and a prompt would show it again.


def _cache(engine: Engine) -> str:
    arena = engine.planning.arena
    if arena is None or not arena.address:
        return "off" if arena is None else "nothing to keep"
    return f"decoded images, {arena.used / 2**20:,.0f} of {arena.limit() / 2**20:,.0f} MiB used"


def _randomness(placement: Placement) -> str:
    if not placement.user_code:
        return "yes"
    if placement.place == "threads":
        return "not for what user code draws, since threads share the global generators"
    return "yes, unless user code holds a generator of its own; random, NumPy's and torch's are seeded"


def _map_promises(loader: Any, placement: Placement) -> dict[str, str]:
    sampling = Sampling.of(loader)
    sampler, name = sampling.sampler, type(sampling.sampler).__name__
    once = "yes"
    if sampling.draw is None or getattr(sampler, "replacement", False) or hasattr(sampler, "weights"):
        once = f"as {name} decides"
    elif sampling.distributed and not sampler.drop_last and getattr(sampler, "pad", True):
        once = "yes, but for the padding that evens out the ranks (see pad=False)"
    if sampling.drop_last or getattr(sampler, "drop_last", False):
        once += "; drop_last leaves out the remainder"
    resume = "yes"
    if sampling.draw is None:
        resume += (
            f", through {name}.state_dict"
            if has_hooks(sampler)
            else f", by replaying {name}'s indices, which is checked"
        )
    if loader.seed is None:
        resume += "; later epochs follow torch's generator, unless there is a seed="
    return {
        "each sample once": once,
        "torch's order": "yes" if loader.seed is None else f"no: seed={loader.seed} fixes the order",
        "same for any worker count": _randomness(placement),
        "exact resume": resume,
        "resume on other ranks": "yes" if sampling.elastic else "no: that needs a DistributedSampler",
    }


def _iterable_promises(loader: Any, placement: Placement) -> dict[str, str]:
    name = type(loader.dataset).__name__
    once = "yes: unless it asks which worker it is in before its first sample, one worker runs it"
    if loader.worker_init_fn is not None and loader.num_workers > 1:
        once = "if it or the worker_init_fn shards it; equal first batches raise"
    how = (
        f"through {name}.state_dict"
        if has_hooks(loader.dataset)
        else "by replay, which raises if the first batch differs"
    )
    return {
        "each sample once": once,
        "same for any worker count": f"not if it shards itself; else {_randomness(placement)}",
        "exact resume": f"yes, {how}",
        "resume on other ranks": "no",
    }


def explain(loader: Any, engine: Engine) -> Explanation:
    iterable = isinstance(loader.dataset, stock.IterableDataset)
    traits = (
        Traits((f"{type(loader.dataset).__name__}.__iter__, called as written",))
        if iterable
        else engine.plan(loader).traits()
    )
    placement = place_work(loader, traits)
    workers = "" if placement.place == "inline" else f"{loader.num_workers} "
    promises = (_iterable_promises if iterable else _map_promises)(loader, placement)
    lines = ["Plan", *(f"  {note}" for note in traits.notes)]
    lines += [f"  runs: {workers}{placement.place}, because {placement.reason}", f"  cache: {_cache(engine)}"]
    lines += ["Promises", *(f"  {promise}: {verdict}" for promise, verdict in promises.items())]
    return Explanation("\n".join(lines))
