"""States of loaders over users' classes. To add a release, run `python loader_cases.py FILE` with it on the path."""

import itertools
import json
import os
import random
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from feedline import data
from feedline.data import DataLoader, StatefulDataLoader

AFTER = 7  # The batches that are kept from after the state, which reach into a later epoch.


class Noisy(data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index, random.random(), np.random.rand(), torch.rand(())


class Counting(Noisy):
    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return index, self.calls

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Drawing(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        for number in range(30) if info is None else range(info.id, 30, info.num_workers):
            yield number, random.random(), torch.rand(())


class Stepping:
    place = 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.place == 12:
            self.place = 0
            raise StopIteration
        self.place += 1
        return self.place - 1

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class OwnIterator(Stepping, data.IterableDataset):
    pass


class Shuffling(data.Sampler):
    def __iter__(self):
        yield from torch.randperm(12).tolist()


# Each has the batches that are taken before its state is saved.
STATES = {
    "draws": (2, lambda: DataLoader(Noisy(), 3, True, seed=1)),
    "draws on the second rank": (2, lambda: DataLoader(Noisy(), 1, True, seed=1)),
    "after the last batch": (4, lambda: StatefulDataLoader(Noisy(), 3, True)),
    "own generator": (4, lambda: DataLoader(range(12), 3, True, generator=torch.Generator().manual_seed(2))),
    "replacement": (3, lambda: DataLoader(range(12), 3, sampler=data.RandomSampler(range(12), True, 40), seed=1)),
    "moved sampler": (6, lambda: DataLoader(range(12), 3, sampler=data.DistributedSampler(range(12), 1, 0))),
    "torch's sampler at its end": (
        2,
        lambda: DataLoader(range(12), 3, sampler=torch.utils.data.DistributedSampler(range(12), 2, 0)),
    ),
    "replayed sampler": (2, lambda: DataLoader(range(12), 3, sampler=Shuffling(), seed=1)),
    "sampler with hooks": (2, lambda: DataLoader(range(12), 3, sampler=Stepping())),
    "dataset with hooks": (4, lambda: DataLoader(Counting(), 3)),
    "dataset with hooks in workers": (3, lambda: DataLoader(Counting(), 1, num_workers=2)),
    "iterable that draws": (2, lambda: DataLoader(Drawing(), 3)),
    "iterable in workers": (3, lambda: DataLoader(Drawing(), 3, num_workers=2)),
    "own iterator": (2, lambda: DataLoader(OwnIterator(), 3)),
}


def as_rank(name):
    return mock.patch.dict(os.environ, {"RANK": "1", "WORLD_SIZE": "2"} if "second rank" in name else {})


def endless(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


def following(batches):
    return json.loads(json.dumps(list(itertools.islice(batches, AFTER)), default=torch.Tensor.tolist))


def write(path):
    saved = {}
    for name, (cut, make) in STATES.items():
        with as_rank(name):
            torch.manual_seed(7)
            batches = endless(loader := make())
            list(itertools.islice(batches, cut))
            saved[name] = {"state": loader.state_dict(), "rest": following(batches)}
    with path.open("x") as file:
        file.write(json.dumps(saved) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
