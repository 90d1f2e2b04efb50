"""Training loops over users' datasets, beside torch's `DataLoader` and torchdata's `StatefulDataLoader`.

The deliberate differences, from docs/migrating.md, and how a program allows for each:

- A map-style dataset's draws from the global generators are seeded for each batch. None here makes any.
- An iterable that does not shard itself comes once. torch runs it with one worker.
- Our `DistributedSampler` reshuffles without `set_epoch`. Programs that use it call `set_epoch`.
- `StatefulDataLoader` draws a seed of its own. Its programs use samplers that bring their own randomness.
- With workers, torch opens a sampler that it does not batch twice. No such sampler here draws as it is opened.
- An older iterator goes on when a newer one takes the persistent workers. Such programs keep one at a time.
"""

import dataclasses
import functools
import itertools
import logging
import os
import pickle
import random
import warnings

import torch
from differential import loader_parts as parts
from helpers import assert_same, seed_all
from torchdata.stateful_dataloader import StatefulDataLoader

from feedline import data

stock = torch.utils.data
_MOST_STEPS = 60  # A pass that does not end is cut off here.
_RESUMABLE_ORDERS = ("sequential", "list", "torch's distributed", "ShufflingByEpoch", "SamplerWithHooks")
_RESUMABLE_ORDERS += ("UnevenBatches", "OwnBatchIterator")
# Those that torchdata itself resumes rightly.
_RESUMABLE = {"Generated", "OwnIterator", "OwnIteratorWithHooks", "BareIterator", "IteratorWithHooks", "Sized"}
_RESUMABLE |= {"GeneratorWithHooks", "chained", *parts.INDEXED} - {
    "OwnGenerator",
    "CountsCalls",
    "BrokenHooks",
    "Failing",
}
# What is left of these after a pass that was cut short depends on how far the workers had read.
_REMEMBERING = {"OwnGenerator", "CountsCalls", "SavesCalls", "Restarting", "GloballyShuffled", "SamplerWithHooks"}


@dataclasses.dataclass
class Program:
    dataset: str
    size: int
    sample: str
    order: str | None  # None for an iterable.
    shards: str | None
    collator: str
    batch_size: int | None
    drop_last: bool
    workers: int
    persistent: bool
    init_fn: str | None
    actions: list[tuple[str, int]]
    resume_after: int | None  # If set, it is a program of torchdata's, which stops there and goes on.


def generate(rng):
    workers = rng.choice([0] * 27 + [1, 2, 3])
    resumes, iterable = rng.random() < 0.25, rng.random() < 0.45
    names = [name for name in (parts.ITERABLES if iterable else parts.INDEXED) if not resumes or name in _RESUMABLE]
    dataset, order = (
        rng.choice(names),
        None if iterable else rng.choice(_RESUMABLE_ORDERS if resumes else [*parts.ORDERS]),
    )
    shards = rng.choice(["info", "info", "attribute", "environment", None]) if iterable else None
    init_fn = shards if shards in ("attribute", "environment") else rng.choice([None, None, "harmless"])
    batch_size = rng.choice([None, 1, 2, 3, 4, 16])
    if workers and batch_size is None and order == "EagerShuffling":
        order = "Shuffling"
    persistent = workers > 0 and rng.random() < 0.3 and not (resumes and dataset == "ByEpoch")
    kinds = ["pass", "pass", "length", "reseed", "set_epoch"]
    if not (workers and {dataset, order} & _REMEMBERING):
        kinds += ["break", "probe"]
    if not persistent and not (workers and order and order[0].isupper()):
        kinds += ["peek inside", "zip", "pass inside"]
    if not workers:
        kinds += ["edit", "late set_epoch", "grow batches"]
    if dataset == "Refilling":
        batch_size, collator = rng.choice([1, 2]), "default"
    else:
        collator = "default" if batch_size is None else rng.choice([*parts.COLLATORS])
    if dataset == "GloballyShuffled":  # Its copies differ, so they cannot be told from shards.
        init_fn = None if init_fn == "harmless" else init_fn
    return Program(
        dataset=dataset,
        size=rng.randint(2, 13),
        sample=rng.choice([*parts.SAMPLES]),
        order=order,
        shards=shards,
        collator=collator,
        batch_size=batch_size,
        drop_last=batch_size is not None and rng.random() < 0.3,
        workers=workers,
        persistent=persistent,
        init_fn=init_fn,
        actions=[(rng.choice(kinds), rng.randint(0, 4)) for _ in range(rng.randint(1, 2 if workers else 5))],
        resume_after=rng.randint(0, 12) if resumes else None,
    )


def init_worker(how, workers, worker):
    if how == "attribute":
        dataset = stock.get_worker_info().dataset
        for each in getattr(dataset, "datasets", [dataset]):
            each.offset, each.step = worker, workers
    elif how == "environment":
        os.environ.update(TEST_OFFSET=str(worker), TEST_STEP=str(workers))


def build(program, side, kind):
    make, workers = parts.SAMPLES[program.sample], program.workers
    options = {"batch_size": program.batch_size, "drop_last": program.drop_last}
    if program.order is None:
        dataset = parts.ITERABLES[program.dataset](program.size, make, program.shards)
        workers = min(workers, 1) if side is stock and program.shards is None else workers
    else:
        dataset = parts.INDEXED[program.dataset](side, program.size, make)
        order = parts.ORDERS[program.order](side, program.size)
        options = order if "batch_sampler" in order else options | order
    if program.init_fn is not None:
        options["worker_init_fn"] = functools.partial(init_worker, program.init_fn, workers)
    collate_fn = parts.COLLATORS[program.collator]
    return kind(dataset, num_workers=workers, persistent_workers=program.persistent, collate_fn=collate_fn, **options)


def step(batches):
    """A copy of the next batch, or the type of the error in its place."""
    try:
        return pickle.loads(pickle.dumps(next(batches)))
    except Exception as error:
        return type(error)


def steps(batches, most=_MOST_STEPS):
    for _ in range(most):
        if (batch := step(batches)) is StopIteration:
            return
        yield batch


def set_epoch(loader, epoch):
    for holder in (loader.sampler, loader.dataset):
        if hasattr(type(holder), "set_epoch"):
            holder.set_epoch(epoch)


def edit(dataset):
    if isinstance(dataset, stock.Subset) and isinstance(dataset.indices, list):
        dataset.indices.reverse()
    elif isinstance(dataset, stock.TensorDataset):
        dataset.tensors = tuple(tensor + 1 for tensor in dataset.tensors)
    elif isinstance(dataset, stock.StackDataset):
        edit(dataset.datasets["a"])
    elif isinstance(dataset, list):
        dataset.reverse()
    elif "make" in getattr(dataset, "__dict__", ()):
        dataset.make = functools.partial(lambda make, number: make(number + 1), dataset.make)


def act(loader, action, number, begin):
    """What one part of the program sees."""
    if action == "length":
        yield step(map(len, [loader]))
    elif action == "reseed":
        seed_all(number)
    elif action == "set_epoch":
        set_epoch(loader, number)
    elif action == "probe":
        begin()
    elif action == "break":
        yield from steps(begin(), number)
    elif action == "zip":
        yield from zip(steps(begin()), steps(begin()), strict=False)
    else:
        batches = begin()
        if action == "late set_epoch":
            set_epoch(loader, number)
        for place, batch in enumerate(steps(batches)):
            yield batch, parts.global_draws()
            if place != number:
                continue
            if action in ("peek inside", "pass inside"):
                yield from steps(begin(), 1 if action == "peek inside" else _MOST_STEPS)
            elif action == "edit":
                edit(loader.dataset)
            elif action == "grow batches" and type(loader.batch_sampler) is stock.BatchSampler:
                loader.batch_sampler.batch_size += 1


def run_plain(program, side):
    loader, seen = build(program, side, side.DataLoader), []

    def begin():
        if program.order == "distributed":
            loader.sampler.set_epoch(loader.sampler.epoch)
        return iter(loader)

    for action, number in program.actions:
        seen += [action, *act(loader, action, number, begin)]
    return [*seen, parts.global_draws()]


def run_resumed(program, side):
    """Three epochs, stopped once and taken up by new objects, with the epoch saved as scripts save it."""
    kind = StatefulDataLoader if side is stock else data.StatefulDataLoader
    seed_all(0)
    loader, seen = build(program, side, kind), []
    checkpoint = (0, pickle.dumps(loader.state_dict())) if program.resume_after == 0 else None
    for epoch in range(3 if checkpoint is None else 0):
        set_epoch(loader, epoch)
        for batch in steps(iter(loader)):
            seen.append((epoch, batch))
            if len(seen) == program.resume_after:
                checkpoint = epoch, pickle.dumps(loader.state_dict())
                break
        if checkpoint is not None:
            break
    if checkpoint is not None:
        seed_all(0)
        loader = build(program, side, kind)
        loader.load_state_dict(pickle.loads(checkpoint[1]))
        for epoch in range(checkpoint[0], 3):
            set_epoch(loader, epoch)
            seen += zip(itertools.repeat(epoch), steps(iter(loader)))
    return seen


def check(seed):
    program = generate(random.Random(seed))
    results = []
    logging.getLogger("torchdata").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        for side in (stock, data):
            seed_all(seed)
            if program.resume_after is None:
                results.append(run_plain(program, side))
            else:  # What torchdata gives without a stop is what both must give with one.
                stop = _MOST_STEPS * 3 + 1 if side is stock else program.resume_after
                results.append(run_resumed(dataclasses.replace(program, resume_after=stop), side))
    try:
        assert_same(results[1], results[0])
    except AssertionError as error:
        raise AssertionError(f"{program}\ntorch:    {results[0]}\nfeedline: {results[1]}"[:4000]) from error
