"""A loader's plan, and the promises that hold for it, in words."""

from __future__ import annotations

from feedline.core.memory.arena import Arena
from feedline.data._loader.feed import Feed
from feedline.data._loader.placement import Placement
from feedline.data._loader.settings import Settings
from feedline.data._loader.stats import advice_on


class Explanation(str):
    def __repr__(self) -> str:
        return ""  # It has been printed, and a prompt would show it again.


def _cache(arena: Arena | None) -> str:
    if arena is None or not arena.address:
        return "off" if arena is None else "nothing to keep"
    return f"decoded images, {arena.used / 2**20:,.0f} of {arena.limit() / 2**20:,.0f} MiB used"


def same_for_any_worker_count(placement: Placement, holds_generator: bool) -> str:
    """The verdict on that promise, for work that is seeded batch by batch."""
    if not placement.user_code:
        return "yes"
    if placement.place == "threads":
        return "no, if user code draws: threads share the global generators"
    if holds_generator:
        return "no, if user code draws from the generator that it holds: each worker has a copy"
    return "yes: random, NumPy's and torch's generators are seeded for each batch"


def explain(feed: Feed[object], settings: Settings) -> Explanation:
    steps, placement, promises = feed.describe(settings)
    workers = "" if placement.place == "inline" else f"{settings.num_workers} "
    lines = ["Plan", *(f"  {step}" for step in steps)]
    lines += [f"  runs: {workers}{placement.place}, because {placement.reason}"]
    lines += [f"  cache: {_cache(feed.resources.planning.arena)}"]
    lines += [f"  device: {settings.device}, copied in the background"] if settings.device is not None else []
    if lifts := advice_on(placement.user_code):
        lines += ["Slow paths", *(f"  {lift}" for lift in lifts)]
    lines += ["Promises", *(f"  {promise}: {verdict}" for promise, verdict in promises.items())]
    return Explanation("\n".join(lines))
