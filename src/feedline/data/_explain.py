"""A loader's plan, and the promises that hold for it, in words."""

from __future__ import annotations

import re
from typing import Any

import torch.utils.data as stock

from feedline.core.indexed import Traits
from feedline.data._engine import Engine, Placement, is_pipe, is_stream, only_seeds, place_work
from feedline.data._hooks import has_hooks
from feedline.data._sampling import Sampling
from feedline.data._steps import Share
from feedline.data._stream_epoch import place_stream
from feedline.streams.dealing import Deal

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


def _cache(engine: Engine) -> str:
    arena = engine.planning.arena
    if arena is None or not arena.address:
        return "off" if arena is None else "nothing to keep"
    return f"decoded images, {arena.used / 2**20:,.0f} of {arena.limit() / 2**20:,.0f} MiB used"


def slow_paths(user_code: tuple[str, ...]) -> list[str]:
    """For each part that is called as written, what would make it quicker."""
    found = ((part, next((how for pattern, how in _LIFTS if re.search(pattern, part)), None)) for part in user_code)
    return [f"{part[0].upper() + part[1:] if part.startswith('the ') else part} {how}" for part, how in found if how]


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
    if not only_seeds(loader.worker_init_fn) and loader.num_workers > 1:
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


def _equal_steps(loader: Any) -> str:
    stream = loader.dataset
    if loader.stop_together:
        return "yes: all stop with the first, and left_over counts the rest"
    if stream.ranks is None:
        return "yes, but each reads all the rows: see split_dataset_by_node"
    if any(isinstance(step, Deal) and (step.dealing.pads or loader.drop_last) for step in stream.plan.walk()):
        return "yes: batches are dealt out in turn"
    context = stream.context(0, 0)
    counts, share = stream.plan.counts(context), Share.of(stream.plan, context, 0)
    if counts is None and stream.plan.strided:
        return "yes" if loader.drop_last or (loader.batch_size or 1) > 1 else "no: there is no batch to split"
    if counts is None:
        return "no: the row counts are unknown (see stop_together)"
    if share is None:
        return f"no: the ranks have from {counts.min()} to {counts.max()} rows (see stop_together)"
    if not (loader.drop_last or share.evens_out(loader.batch_size or 1)):
        return "no: the row counts differ, and there is no batch to split (see drop_last)"
    return "yes"


def _stream_promises(loader: Any, placement: Placement) -> dict[str, str]:
    elastic = loader.dataset.plan.elastic
    return {
        "each sample once": "yes" + "; drop_last leaves out the remainder" * loader.drop_last,
        "same for any worker count": _randomness(placement),
        "exact resume": "yes",
        "resume on other ranks": "yes" if elastic else "no: that needs a shuffled stream with known row counts",
    } | ({"equal steps on all ranks": _equal_steps(loader)} if loader.ranks[1] > 1 else {})


def explain(loader: Any, engine: Engine) -> Explanation:
    dataset = loader.dataset
    if is_stream(dataset):
        traits = Traits(tuple(step.describe() for step in dataset.plan.walk()))
        placement = place_stream(loader)
        promises = _stream_promises(loader, placement)
    elif is_pipe(dataset):
        from feedline.data._pipe_epoch import Piping

        piping = Piping.of(loader)
        traits = Traits(tuple(step.describe() for step in piping.plan.walk()))
        placement = piping.placement
        promises = piping.promises(loader, _randomness(placement))
    elif isinstance(dataset, stock.IterableDataset):
        traits = Traits((f"{type(dataset).__name__}.__iter__, called as written",))
        promises = _iterable_promises(loader, placement := place_work(loader, traits))
    else:
        traits = engine.plan(loader).traits()
        promises = _map_promises(loader, placement := place_work(loader, traits))
    workers = "" if placement.place == "inline" else f"{loader.num_workers} "
    lines = ["Plan", *(f"  {note}" for note in traits.notes)]
    lines += [f"  runs: {workers}{placement.place}, because {placement.reason}", f"  cache: {_cache(engine)}"]
    lines += [f"  device: {loader.device}, copied in the background"] if loader.device is not None else []
    if lifts := slow_paths(placement.user_code):
        lines += ["Slow paths", *(f"  {lift}" for lift in lifts)]
    lines += ["Promises", *(f"  {promise}: {verdict}" for promise, verdict in promises.items())]
    return Explanation("\n".join(lines))
