"""Prepared loaders on two processes that do not act alike.

torchrun prepared_jobs.py FOLDER STORED. Each rank writes what it saw to FOLDER/RANK.json. STORED is the folder with
the states that the first release saved. A file that is missing there is written, so run this with that release.
"""

import itertools
import json
import os
import random
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.distributed.device_mesh import init_device_mesh

from feedline.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, get_worker_info
from feedline.datapipes.iter import IterableWrapper
from feedline.datasets import Dataset
from feedline.datasets import IterableDataset as Stream
from feedline.integrations.accelerate import prepare

RANK, ROWS = int(os.environ["RANK"]), 24


class Counting(IterableDataset):
    def __init__(self, rows=ROWS, shuffle=None):
        self.rows, self.shuffle, self.first, self.step = rows, shuffle, 0, 1

    def __iter__(self):
        numbers = list(range(self.first, self.rows, self.step))
        if self.shuffle is not None:
            self.shuffle(numbers)
        return ({"id": n} for n in numbers)


class Shuffling(torch.utils.data.Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.random.default_rng(self.epoch).permutation(ROWS).tolist())


def divide(worker):
    dataset = get_worker_info().dataset
    dataset.first, dataset.step = worker, 2


def masked(rows):
    return {"id": torch.tensor([row["id"] * 1000 + random.randrange(1000) for row in rows])}


def table(rows=ROWS):
    return Dataset.from_dict({"id": range(rows)})


def stream():
    return table().to_iterable_dataset(2)


def generated():
    return Stream.from_generator(Counting(shuffle=random.shuffle).__iter__)


def pipe():
    return IterableWrapper(list(Counting())).shuffle()


def accelerator(tensor_parallel=False, **config):
    made = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**config))
    made.state.device_mesh = MESH if tensor_parallel else None
    return made


def ids(batches):
    return [n for batch in batches for n in torch.as_tensor(batch["id"]).tolist()]


def tensor_parallel():
    cases = {
        "map": lambda: DataLoader(table(), 4, shuffle=True, collate_fn=masked),
        "sampler": lambda: DataLoader(table(), 4, sampler=Shuffling(), collate_fn=masked),
        "stream": lambda: DataLoader(stream().shuffle(), 4, collate_fn=masked),
        "pipe": lambda: DataLoader(pipe(), 4, collate_fn=masked),
        "iterable": lambda: DataLoader(Counting(shuffle=random.shuffle), 4, collate_fn=masked),
    }
    for name, make in cases.items():
        loader = prepare(accelerator(True), make())
        first = ids(itertools.islice(batches := iter(loader), 2))
        loader.save(FOLDER, name)
        rest = ids(batches) + ids(loader)
        (resumed := prepare(accelerator(True), make())).load(FOLDER, name)
        yield name, {"whole": first + rest, "resumed": first + ids(resumed) + ids(resumed)}


def drifting():
    """Two passes over all ranks, after something that one rank did differently."""

    def leaves_early(loader, original):
        ids(itertools.islice(loader, 1 if RANK else None))

    def peeks(loader, original):
        if RANK == 0:
            next(iter(loader))

    def reads_the_original(loader, original):
        if RANK == 0:
            ids(original)

    def shuffled():
        return DataLoader(table(), 4, shuffle=True, generator=torch.Generator().manual_seed(RANK))

    alone = {"dispatch_batches": False}
    cases = {
        "shuffled": (lambda: DataLoader(table(), 4, shuffle=True), {}, [leaves_early]),
        "generator": (shuffled, {}, [leaves_early, reads_the_original]),
        "seedable": (lambda: DataLoader(table(), 4, shuffle=True), {"use_seedable_sampler": True}, [peeks]),
        "sampler": (lambda: DataLoader(table(), 4, sampler=Shuffling()), {}, [peeks]),
        "divided": (lambda: DataLoader(table(), 4, sampler=DistributedSampler(table())), {}, [peeks, leaves_early]),
        "lanes": (lambda: DataLoader(stream().shuffle(), 4), {}, [leaves_early, reads_the_original]),
        "stream": (lambda: DataLoader(stream().filter(bool).shuffle(), 4), {}, [leaves_early]),
        "stream alone": (lambda: DataLoader(stream().shuffle(), 4), alone, [peeks]),
        "generated": (lambda: DataLoader(generated(), 4), alone, [peeks]),
        "pipe": (lambda: DataLoader(pipe(), 4), {}, [leaves_early]),
        "iterable": (lambda: DataLoader(Counting(shuffle=random.shuffle), 4), {}, [leaves_early, reads_the_original]),
    }
    for name, (make, config, acts) in cases.items():
        for act in acts:
            act(loader := prepare(accelerator(**config), original := make()), original)
            yield f"{name} {act.__name__}", [ids(loader), ids(loader)]
    lasting = {"num_workers": 1, "persistent_workers": True}
    loader = prepare(accelerator(), DataLoader(Counting(shuffle=random.shuffle), 4, **lasting))
    yield "persistent workers", [ids(loader), ids(loader)]
    loader = prepare(accelerator(), DataLoader(Counting(32), 4, num_workers=2, worker_init_fn=divide))
    yield "worker_init_fn", [[n for n in ids(loader) if n < ROWS]]


def gathered():
    cases = {
        "iterable": DataLoader(Counting(21), 4),
        "divided among workers": DataLoader(Counting(21), 4, num_workers=2, worker_init_fn=divide),
        "iterable in a worker": DataLoader(Counting(21), 4, num_workers=2),
        "lists": DataLoader(table(21).with_format("torch"), None, sampler=BatchSampler(range(21), 4, False)),
    }
    for name, loader in cases.items():
        ours = accelerator()
        yield name, ids({"id": ours.gather_for_metrics(batch["id"])} for batch in prepare(ours, loader))


def refused():
    try:
        ids(prepare(accelerator(), DataLoader(Counting(shuffle=np.random.default_rng(RANK).shuffle), 4)))
    except RuntimeError as error:
        yield "other samples", str(error)


def stored():
    """The rest of three epochs of three steps, from the middle of the first and from its end."""
    cases = {
        "map": lambda: DataLoader(table(), 4, shuffle=True, collate_fn=masked, seed=0),
        "sampler": lambda: DataLoader(table(), 4, sampler=Shuffling(), collate_fn=masked, seed=0),
        "divided": lambda: DataLoader(table(), 4, sampler=DistributedSampler(table()), seed=0),
        "lanes": lambda: DataLoader(stream().shuffle(0), 4, seed=0),
        "stream": lambda: DataLoader(stream().filter(bool).shuffle(0), 4, seed=0),
        "pipe": lambda: DataLoader(pipe(), 4, seed=0),
        "iterable": lambda: DataLoader(Counting(), 4, seed=0),
        "parallel map": lambda: DataLoader(table(), 8, shuffle=True, seed=0),
        "parallel iterable": lambda: DataLoader(Counting(), 8, seed=0),
    }
    if not (path := STORED / f"accelerate_{RANK}.json").exists():
        found = {}
        for name, make in cases.items():
            loader = prepare(accelerator("parallel" in name), make())
            steps = [(batch, loader.state_dict()) for _ in range(3) for batch in loader]
            found[name] = [{"state": steps[n][1], "rest": ids(b for b, _ in steps[n + 1 :])} for n in (1, 2)]
        path.write_text(json.dumps(found))
        return
    for name, cuts in json.loads(path.read_text()).items():
        for number, cut in enumerate(cuts):
            torch.save({"world": 2, "state": cut["state"]}, FOLDER / f"old_{RANK}.bin")
            (loader := prepare(accelerator("parallel" in name), cases[name]())).load(FOLDER, "old")
            yield f"{name} {number}", [ids(batch for _ in range(loader.epoch, 3) for batch in loader), cut["rest"]]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    FOLDER, STORED = map(Path, sys.argv[1:3])
    Accelerator(cpu=True)
    MESH = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    random.seed(RANK)
    torch.manual_seed(RANK)
    jobs = (tensor_parallel, drifting, gathered, refused, stored)
    (FOLDER / f"{RANK}.json").write_text(json.dumps({job.__name__: dict(job()) for job in jobs}))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
