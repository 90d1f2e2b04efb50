import functools
import io
import itertools
import json
import random

import numpy as np
import pytest
import torch
from helpers import Made, assert_resumes_at_every_step, assert_same, endless, flat, through_json
from hypothesis import given
from hypothesis import strategies as st
from torchdata.stateful_dataloader import sampler as torchdata

from feedline import data

stock = torch.utils.data


def noisy(index):
    return index, random.random(), np.random.rand(), torch.rand(())


def generator():
    return torch.Generator().manual_seed(4)


class Shuffling(stock.Sampler):
    """Shuffles with a global generator when it is opened, and has no length."""

    def __iter__(self):
        return iter(torch.randperm(11).tolist())


class EagerBatches(stock.Sampler):
    def __iter__(self):
        return iter([part.tolist() for part in torch.randperm(11).split(4)])

    def __len__(self):
        return 3


class ByEpoch(stock.Sampler):
    """Counts its own epochs."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.epoch += 1
        yield from np.random.default_rng(self.epoch).permutation(11)


class Hooked(stock.Sampler):
    """Can be resumed only through its hooks."""

    def __init__(self):
        self.shift, self.position = 0, 0

    def __iter__(self):
        while self.position < 11:
            self.position += 1
            yield (self.position + self.shift) % 11
        self.shift, self.position = self.shift + 3, 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


ORDERS = {
    "sequential": lambda: {},
    "shuffle": lambda: {"shuffle": True},
    "drop_last": lambda: {"shuffle": True, "drop_last": True},
    "unbatched": lambda: {"shuffle": True, "batch_size": None},
    "generator": lambda: {"shuffle": True, "generator": generator()},
    "generator, whole batches": lambda: {"shuffle": True, "generator": generator(), "batch_size": 11},
    "replacement": lambda: {"sampler": data.RandomSampler(range(11), True, 7)},
    "replacement, generator": lambda: {"sampler": stock.RandomSampler(range(11), True, 7, generator())},
    "subset": lambda: {"sampler": stock.SubsetRandomSampler([1, 3, 5, 7, 9])},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler(range(11), 8, generator=generator())},
    "grouped": lambda: {"sampler": data.LengthGroupedSampler(range(11), 4)},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(11), 2, 1)},
    "distributed, unpadded": lambda: {"sampler": data.DistributedSampler(range(9), 2, 1, pad=False)},
    "distributed, torch's": lambda: {"sampler": stock.DistributedSampler(range(11), 2, 0)},
    "distributed, weighted": lambda: {"sampler": data.DistributedWeightedSampler(range(11), num_replicas=2, rank=0)},
    "foreign": lambda: {"sampler": Shuffling()},
    "foreign batches": lambda: {"batch_sampler": EagerBatches(), "batch_size": 1},
    "foreign epochs": lambda: {"sampler": ByEpoch()},
    "foreign hooks": lambda: {"sampler": Hooked()},
    "torchdata's": lambda: {"sampler": torchdata.StatefulDistributedSampler(range(11), 1, 0)},
}


@pytest.mark.parametrize("workers", [(0, 0), (2, 0), (0, 1)])
@pytest.mark.parametrize("seed", [None, 5])
@pytest.mark.parametrize("order", ORDERS)
def test_any_order_resumes_at_every_step(order, seed, workers):
    def make(count):
        return data.DataLoader(Made(11, noisy), **{"batch_size": 4} | ORDERS[order](), seed=seed, num_workers=count)

    steps = 13 if order == "unbatched" else 8
    cuts = None if workers[1] == 0 else [1, 3, 4]
    assert_resumes_at_every_step(lambda: make(workers[0]), steps, lambda: make(workers[1]), cuts)


def test_persistent_workers_resume():
    assert_resumes_at_every_step(
        lambda: data.DataLoader(Made(7, noisy), 4, True, num_workers=2, persistent_workers=True), 6
    )


@pytest.mark.parametrize("cut", [0, 2, 3, 4, 9])
@pytest.mark.parametrize("kind", [functools.partial(data.DataLoader, seed=1), data.StatefulDataLoader])
def test_with_a_seed_the_state_alone_fixes_all_epochs(kind, cut):
    loader = kind(Made(12, noisy), 3, True)
    batches = endless(loader)
    before = list(itertools.islice(batches, cut))
    state, after = loader.state_dict(), list(itertools.islice(batches, 12 - cut))
    assert len({tuple(flat((before + after)[start : start + 4])) for start in (0, 4, 8)}) == 3

    resumed = kind(Made(12, noisy), 3, True)
    resumed.load_state_dict(state)
    untouched = torch.get_rng_state()
    assert_same([batch for _ in range(resumed.epoch, 3) for batch in resumed], after)
    assert torch.equal(torch.get_rng_state(), untouched)


def test_without_a_seed_the_state_alone_fixes_the_running_epoch():
    loader, resumed = (data.DataLoader(Made(12, noisy), 3, sampler=Shuffling()) for _ in range(2))
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    iter(resumed)  # A framework's probe does not use the state up.
    assert_same(list(resumed), list(batches))


@pytest.mark.parametrize("kind", [data.DistributedSampler, stock.DistributedSampler])
@pytest.mark.parametrize("tell", ["loader", "sampler"])
@pytest.mark.parametrize("cut", range(1, 7))
def test_a_loop_that_saves_its_own_epoch_resumes(kind, tell, cut):
    def train(state=None, start=0):
        loader = data.DataLoader(range(12), 2, sampler=kind(range(12), 2, 0), seed=0)
        loader.load_state_dict(state)
        for epoch in range(start, 3):
            (loader if tell == "loader" else loader.sampler).set_epoch(epoch)
            for batch in loader:
                yield batch.tolist(), loader.state_dict(), epoch

    steps = list(train())
    assert [step[0] for step in train(*steps[cut - 1][1:])] == [step[0] for step in steps[cut:]]


def test_a_state_saved_after_the_loop_starts_a_whole_epoch():
    loader, resumed = (data.DataLoader(range(9), 3, True, generator=generator()) for _ in range(2))
    list(loader)
    resumed.load_state_dict(loader.state_dict())
    assert flat(resumed) == flat(loader)


def test_an_abandoned_pass_is_followed_by_another_order():
    loader = data.DataLoader(range(1000), 10, True, seed=0)
    assert len({tuple(next(iter(loader)).tolist()) for _ in range(3)}) == 3
    assert loader.epoch == 0


def ranks(size, world, batch_size, state=None, **options):
    loaders = [
        data.DataLoader(range(size), batch_size, sampler=data.DistributedSampler(range(size), world, rank, **options))
        for rank in range(world)
    ]
    for loader in loaders:
        loader.load_state_dict(state)
    return loaders


def take(loaders, steps):
    return [value for loader in loaders for value in flat(itertools.islice(loader, steps))]


def test_four_ranks_resume_on_three():
    first = ranks(48, 4, 3)
    seen = take(first, 2)
    assert sorted(seen + take(ranks(48, 3, 4, first[2].state_dict()), None)) == list(range(48))


@given(
    st.integers(60, 99),
    st.lists(st.tuples(st.integers(1, 5), st.integers(1, 3)), min_size=2, max_size=4),
    st.booleans(),
)
def test_any_series_of_world_sizes_delivers_each_sample_once(size, stages, pad):
    seen, state = [], None
    for world, batch_size in stages[:-1]:
        loaders = ranks(size, world, batch_size, state, pad=pad)
        seen += take(loaders, 1)
        state = through_json(loaders[-1].state_dict())
    left = size - len(seen)
    seen += take(ranks(size, *stages[-1], state, pad=pad), None)
    assert set(seen) == set(range(size))
    assert len(seen) == size + pad * (-left % stages[-1][0])


def test_nothing_consumed_is_read_again():
    read = []
    loader, resumed = (
        data.DataLoader(Made(20), 4, True),
        data.DataLoader(Made(20, lambda i: read.append(i) or i), 4, True),
    )
    seen = take([loader], 3)
    resumed.load_state_dict(loader.state_dict())
    assert flat(resumed) == read
    assert sorted(seen + read) == list(range(20))


class Counting(Made):
    def __init__(self):
        super().__init__(8)
        self.calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return index, self.calls

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_a_dataset_with_hooks_resumes_through_them(options):
    assert_resumes_at_every_step(lambda: data.DataLoader(Counting(), 2, **options), 9)


def test_the_state_is_small_and_torch_loads_it_safely():
    loader = data.DataLoader(data.TensorDataset(torch.arange(1_000_000)), 10, True)
    next(iter(loader))
    state, file = loader.state_dict(), io.BytesIO()
    torch.save(state, file)
    assert torch.load(io.BytesIO(file.getvalue())) == state == through_json(state)
    assert len(json.dumps(state)) < 1000


def tensors(size=8, offset=0):
    return data.TensorDataset(torch.arange(size) + offset)


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (tensors(9), {"shuffle": True}, "other data"),
        (tensors(offset=1), {"shuffle": True}, "other data"),
        (data.Subset(tensors(), range(7, -1, -1)), {"shuffle": True}, "other data"),
        (tensors(), {}, "another sampler"),
    ],
)
def test_a_state_from_elsewhere_is_refused(dataset, options, message):
    with pytest.raises(ValueError, match=message):
        data.DataLoader(dataset, **options).load_state_dict(data.DataLoader(tensors(), shuffle=True).state_dict())


def test_a_state_of_another_rank_or_library_is_refused(monkeypatch):
    loader = data.DataLoader(tensors())
    state = loader.state_dict()
    with pytest.raises(ValueError, match="upgrade"):
        loader.load_state_dict(state | {"version": 99})
    with pytest.raises(ValueError, match="not saved by a feedline loader"):
        loader.load_state_dict({"_num_yielded": 3})
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="rank 0 of 1, not to rank 1 of 2"):
        loader.load_state_dict(state)


def test_a_sampler_that_cannot_be_replayed_raises():
    class Wild(stock.Sampler):
        def __iter__(self):
            return iter(np.random.default_rng().permutation(1000).tolist())

    loader = data.DataLoader(range(1000), 8, sampler=Wild())
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(RuntimeError, match="Wild does not repeat"):
        next(iter(loader))


class Counted(stock.IterableDataset):
    def __iter__(self):
        return iter(range(12))


@pytest.mark.parametrize(("dataset", "options"), [(range(12), {"shuffle": True}), (Counted(), {})])
def test_a_peek_inside_the_loop_does_not_take_over_the_state(dataset, options):
    loader, resumed = (data.DataLoader(dataset, 2, seed=0, **options) for _ in range(2))
    batches = iter(loader)
    next(batches), next(iter(loader)), next(batches)
    resumed.load_state_dict(through_json(loader.state_dict()))
    assert flat(resumed) == flat(batches)
    assert loader.epoch == resumed.epoch == 1


class LongerThanItSays(stock.Sampler):
    def __len__(self):
        return 4

    def __iter__(self):
        return iter(torch.randperm(12).tolist())


@pytest.mark.parametrize(("workers", "cuts"), [(0, [1, 3, 4, 5, 6, 7, 9]), (1, range(10))])
def test_a_sampler_that_goes_on_past_its_length_resumes(workers, cuts):
    def make():
        return data.DataLoader(torch.arange(12), 2, sampler=LongerThanItSays(), num_workers=workers, seed=0)

    assert_resumes_at_every_step(make, 14, cuts=cuts)
