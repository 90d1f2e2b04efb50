"""Datasets, samplers and collators of the shapes that users write. `side` is the module that a program imports."""

import collections
import itertools
import os
import random

import numpy as np
import torch

stock = torch.utils.data
Pair = collections.namedtuple("Pair", "index value")

SAMPLES = {
    "int": int,
    "tuple": lambda n: (torch.full((2,), n), n / 2, str(n)),
    "dict": lambda n: {"x": np.full(3, n, np.float32), "meta": {"n": n, "flags": [n % 2 == 0, True]}},
    "namedtuple": lambda n: Pair(n, np.int8(n % 100)),
    "large": lambda n: (np.full(9000, n, np.float32), n),
}
COLLATORS = {
    "default": None,
    "torch's": stock.default_collate,
    "list": list,
    "reversed": lambda samples: stock.default_collate(samples[::-1]),
}


def global_draws():
    return random.random(), float(np.random.rand()), torch.rand(()).item()


class Indexed:
    def __init__(self, size, make):
        self.size, self.make = size, make

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.make(int(index))


class Batched(Indexed):
    def __getitems__(self, indices):
        return [self.make(int(index) + len(indices)) for index in indices]


class OwnGenerator(Indexed):
    def __init__(self, size, make):
        super().__init__(size, make)
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        return super().__getitem__(index), int(self.rng.integers(1000))


class CountsCalls(Indexed):
    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return super().__getitem__(index), self.calls


class SavesCalls(CountsCalls):
    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class BrokenHooks(Indexed):
    def state_dict(self):
        raise NotImplementedError

    load_state_dict = state_dict


class Failing(Indexed):
    def __getitem__(self, index):
        if index % 5 == 3:
            raise KeyError(index)
        return super().__getitem__(index)


class ByEpoch(Indexed):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.make(int(index) + 100 * self.epoch)


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(vars(self)["inner"], name)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return -self.inner[index][0]


def tensors(side, size, make=None):
    return side.TensorDataset(torch.arange(size), torch.arange(2.0 * size).reshape(size, 2))


def doubled(side, size, make):
    class Doubled(side.TensorDataset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)[0]

    return Doubled(torch.arange(size))


def plain(kind):
    return lambda side, size, make: kind(size, make)


INDEXED = {
    "list": lambda side, size, make: list(map(make, range(size))),
    "array": lambda side, size, make: np.arange(size * 2).reshape(size, 2),
    "tensors": tensors,
    "subclass of tensors": doubled,
    "forwarding wrapper": lambda side, size, make: Forwarding(tensors(side, size)),
    "subset": lambda side, size, make: side.Subset(tensors(side, 2 * size), list(range(2 * size - 1, 0, -2))),
    "subset of a class": lambda side, size, make: side.Subset(Batched(size, make), np.arange(size)[::-1]),
    "split": lambda side, size, make: side.random_split(Indexed(size + 3, make), [size, 3])[0],
    "concatenation": lambda side, size, make: side.ConcatDataset([Batched(size - 1, make), Indexed(1, make)]),
    "stack": lambda side, size, make: side.StackDataset(a=tensors(side, size), b=Indexed(size, make)),
    **{
        kind.__name__: plain(kind)
        for kind in (Indexed, Batched, OwnGenerator, CountsCalls, SavesCalls, BrokenHooks, Failing, ByEpoch)
    },
}


class Generated(stock.IterableDataset):
    """`shards` is how its copies divide the samples: by "info", by an "attribute" or the "environment", or not."""

    offset, step = 0, 1

    def __init__(self, size, make, shards):
        self.size, self.make, self.shards = size, make, shards

    def numbers(self):
        if self.shards == "info" and (info := stock.get_worker_info()) is not None:
            return range(info.id, self.size, info.num_workers)
        if self.shards == "environment":
            return range(int(os.environ.get("TEST_OFFSET", 0)), self.size, int(os.environ.get("TEST_STEP", 1)))
        return range(self.offset, self.size, self.step)

    def __iter__(self):
        for number in self.numbers():
            yield self.make(number)


class Eager(Generated):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter([self.make(number + 100 * self.passes) for number in self.numbers()])


class OwnIterator(Generated):
    def __iter__(self):
        self.place = 0
        return self

    def __next__(self):
        if self.place >= len(self.numbers()):
            raise StopIteration
        self.place += 1
        return self.make(self.numbers()[self.place - 1])


class Restarting(OwnIterator):
    """It starts over by itself once it has ended."""

    place = 0

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return super().__next__()
        except StopIteration:
            self.place = 0
            raise


class Recovering(OwnIterator):
    def __next__(self):
        sample = super().__next__()
        if self.place == 3:
            raise KeyError(self.place)
        return sample


class OwnIteratorWithHooks(OwnIterator):
    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class _OnlyNext:
    def __init__(self, dataset):
        self.dataset, self.numbers, self.place = dataset, dataset.numbers(), 0

    def __next__(self):
        if self.place >= len(self.numbers):
            raise StopIteration
        self.place += 1
        return self.dataset.make(self.numbers[self.place - 1])


class _NextWithHooks(_OnlyNext):
    def state_dict(self):
        return (self.place,)

    def load_state_dict(self, state):
        (self.place,) = state


class BareIterator(Generated):
    def __iter__(self):
        return _OnlyNext(self)


class IteratorWithHooks(Generated):
    def __iter__(self):
        return _NextWithHooks(self)


class GeneratorWithHooks(Generated):
    place = resumes_at = 0

    def __iter__(self):
        self.place, self.resumes_at = self.resumes_at, 0
        for number in self.numbers()[self.place :]:
            self.place += 1
            yield self.make(number)
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = self.resumes_at = state["place"]


class GloballyShuffled(Generated):
    def __iter__(self):
        numbers = list(self.numbers())
        random.shuffle(numbers)
        return ((self.make(number), *global_draws()) for number in numbers)


class SelfShuffled(Generated):
    def __init__(self, *args):
        super().__init__(*args)
        self.rng = random.Random(0)

    def __iter__(self):
        yield from map(self.make, self.rng.sample(self.numbers(), len(self.numbers())))


class Refilling(Generated):
    def __iter__(self):
        buffer = np.zeros(2)
        for number in self.numbers():
            buffer[:] = number
            yield buffer


class Sized(Generated):
    def __len__(self):
        return self.size


def chained(size, make, shards):
    return stock.ChainDataset([OwnIterator(size, make, shards), Generated(3, make, shards)])


ITERABLES = {
    kind.__name__: kind
    for kind in (
        *(Generated, Eager, OwnIterator, Restarting, Recovering, OwnIteratorWithHooks, BareIterator),
        *(IteratorWithHooks, GeneratorWithHooks, GloballyShuffled, SelfShuffled, Refilling, Sized, chained),
    )
}


class Shuffling(stock.Sampler):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        yield from np.random.permutation(self.size).tolist()


class EagerShuffling(Shuffling):
    def __iter__(self):
        return iter(torch.randperm(self.size).tolist())

    def __len__(self):
        return self.size


class ShorterThanItIs(Shuffling):
    def __len__(self):
        return self.size // 2


class ShufflingByEpoch(Shuffling):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield from np.random.default_rng(self.epoch).permutation(self.size)


class SamplerWithHooks(Shuffling):
    shift = place = resumes_at = 0

    def __iter__(self):
        self.place, self.resumes_at = self.resumes_at, 0
        while self.place < self.size:
            self.place += 1
            yield (self.place + self.shift) % self.size
        self.shift, self.place = self.shift + 1, 0

    def state_dict(self):
        return {"shift": self.shift, "place": self.place}

    def load_state_dict(self, state):
        self.shift, self.place, self.resumes_at = state["shift"], state["place"], state["place"]


class UnevenBatches(Shuffling):
    def __iter__(self):
        edges = itertools.accumulate(itertools.cycle([1, 3, 2]), initial=0)
        for start, stop in itertools.takewhile(lambda span: span[0] < self.size, itertools.pairwise(edges)):
            yield list(range(start, min(stop, self.size)))


class OwnBatchIterator(Shuffling):
    def __iter__(self):
        self.place = 0
        return self

    def __next__(self):
        self.place += 2
        if self.place > self.size:
            raise StopIteration
        return [self.place - 1, self.place - 2]


def generator():
    return torch.Generator().manual_seed(3)


def backwards(side, size):
    class Backwards(side.RandomSampler):
        def __iter__(self):
            yield from reversed(list(super().__iter__()))

    return {"sampler": Backwards(range(size))}


ORDERS = {
    "sequential": lambda side, size: {},
    "shuffle": lambda side, size: {"shuffle": True},
    "shuffle by a generator": lambda side, size: {"shuffle": True, "generator": generator()},
    "replacement": lambda side, size: {"sampler": side.RandomSampler(range(size), True, 2 * size + 1)},
    "several rounds": lambda side, size: {"sampler": side.RandomSampler(range(size), num_samples=2 * size + 1)},
    "fewer": lambda side, size: {"sampler": side.RandomSampler(range(size), False, size - 1, generator())},
    "subset": lambda side, size: {"sampler": side.SubsetRandomSampler(range(0, size, 2))},
    "weighted": lambda side, size: {"sampler": side.WeightedRandomSampler(range(1, size + 1), size)},
    "distributed": lambda side, size: {"sampler": side.DistributedSampler(range(size), 3, 1)},
    "torch's distributed": lambda side, size: {"sampler": stock.DistributedSampler(range(size), 2, 0, drop_last=True)},
    "subclass": backwards,
    "list": lambda side, size: {"sampler": [size - 1, 0, 1, 0]},
    **{
        kind.__name__: lambda side, size, kind=kind: {"sampler": kind(size)}
        for kind in (Shuffling, EagerShuffling, ShorterThanItIs, ShufflingByEpoch, SamplerWithHooks)
    },
    **{
        kind.__name__: lambda side, size, kind=kind: {"batch_sampler": kind(size)}
        for kind in (UnevenBatches, OwnBatchIterator)
    },
}
