"""A loader's plan, and the promises that hold for it, in words."""

from __future__ import annotations

import re

from feedline.core.memory.arena import Arena
from feedline.data._loader.feed import Feed
from feedline.data._loader.placement import Placement
from feedline.data._loader.settings import Settings

_LIFTS = (
    ("^the stream's map$", "is called for each row. With batched=True it is called once for many."),
    ("^the pipe's .*map\\(", "is called for each item. map_batches calls a function once for many."),
    (r"\.__getitem__$", "is called for each sample. TensorDataset, ImageFolder and tables make a batch at once."),
    (r"\.__iter__$", "runs as written. IterableDataset.from_generator with a map shares the work among the workers."),
    ("^the transform( of .*)?$", 'runs in Python. with_transform({"image": Compose(...)}) is fused.'),
    ("^the transform ", "is not fused, and runs image by image. Put it last, or use a step that is fused."),
    ("^the image loader", "runs file by file. Without loader=, files are decoded without the GIL, and cached."),
    ("^the target_transform", "is called for each label. Change the labels once, ahead of time."),
    ("^the collate_fn", "needs each sample by itself. The default and PadCollate take whole columns."),
    ("^the worker_init_fn", "needs processes. Each batch is seeded anyway, so one that only seeds can go."),
)


class Explanation(str):
    def __repr__(self) -> str:
        return ""  # It has been printed, and a prompt would show it again.


def _cache(arena: Arena | None) -> str:
    if arena is None or not arena.address:
        return "off" if arena is None else "nothing to keep"
    return f"decoded images, {arena.used / 2**20:,.0f} of {arena.limit() / 2**20:,.0f} MiB used"


def slow_paths(user_code: tuple[str, ...]) -> list[str]:
    """For each part that is called as written, what would make it quicker."""
    found = ((part, next((how for pattern, how in _LIFTS if re.search(pattern, part)), None)) for part in user_code)
    return [f"{part[0].upper() + part[1:] if part.startswith('the ') else part} {how}" for part, how in found if how]


def same_for_any_worker_count(placement: Placement, holds_generator: bool) -> str:
    """The verdict on that promise, for work that is seeded batch by batch."""
    if not placement.user_code:
        return "yes"
    if placement.place == "threads":
        return "no, if user code draws: threads share the global generators"
    if holds_generator:
        return "no, if user code draws from the generator that it holds: each worker has a copy"
    return "yes: random, NumPy's and torch's generators are seeded for each batch"


def explain(feed: Feed, settings: Settings) -> Explanation:
    steps, placement, promises = feed.describe(settings)
    workers = "" if placement.place == "inline" else f"{settings.num_workers} "
    lines = ["Plan", *(f"  {step}" for step in steps)]
    lines += [f"  runs: {workers}{placement.place}, because {placement.reason}"]
    lines += [f"  cache: {_cache(feed.resources.planning.arena)}"]
    lines += [f"  device: {settings.device}, copied in the background"] if settings.device is not None else []
    if lifts := slow_paths(placement.user_code):
        lines += ["Slow paths", *(f"  {lift}" for lift in lifts)]
    lines += ["Promises", *(f"  {promise}: {verdict}" for promise, verdict in promises.items())]
    return Explanation("\n".join(lines))
