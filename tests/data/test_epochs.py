"""Epochs stay right when ranks do not act alike, when passes overlap, and wherever a checkpoint falls."""

import io
import random

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from differential import loader_parts as parts
from helpers import Made, assert_resumes_at_every_step, assert_same, flat, run_ranks

from feedline import data
from feedline.data import DataLoader, DistributedSampler, StatefulDataLoader
from feedline.datapipes.iter import IterableWrapper
from feedline.datasets import Dataset

stock = torch.utils.data
SAMPLERS = {
    "plain": lambda world, rank: DistributedSampler(range(100), world, rank),
    "grouped": lambda world, rank: data.DistributedLengthGroupedSampler(range(100), 5, world, rank),
    "weighted": lambda world, rank: data.DistributedWeightedSampler([1] * 100, None, False, world, rank),
}


@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_pass_on_one_rank_alone_leaves_every_later_epoch_whole(kind):
    loaders = [DataLoader(range(100), 5, sampler=SAMPLERS[kind](2, rank)) for rank in range(2)]
    flat(loaders[0])
    epochs = [flat(loaders[0]) + flat(loaders[1]) for _ in range(3)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(100))] * 3
    assert len(set(map(tuple, epochs))) == 3


def test_a_reshuffled_epoch_resumes_on_other_ranks():
    def ranks(world):
        return [DataLoader(range(48), 2, sampler=DistributedSampler(range(48), world, rank)) for rank in range(world)]

    before, after, seen = ranks(4), ranks(3), []
    for loader in before:
        flat(loader)
        batches = iter(loader)
        seen += flat([next(batches) for _ in range(3)])
    for loader in after:
        loader.load_state_dict(before[1].state_dict())
        seen += flat(loader)
    assert sorted(seen) == list(range(48))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("kind", "seed"), [(DataLoader, 0), (StatefulDataLoader, None)])
def test_a_loader_zipped_with_itself_gives_two_orders(kind, seed, workers):
    loader = kind(Made(40), 4, True, seed=seed, num_workers=workers)
    orders = [flat(batches) for _ in range(2) for batches in zip(*zip(loader, loader, strict=True), strict=True)]
    assert [sorted(order) for order in orders] == [list(range(40))] * 4
    assert len(set(map(tuple, orders))) == 4


@pytest.mark.parametrize("kind", [DistributedSampler, stock.DistributedSampler])
def test_a_resumed_sampler_holds_a_plain_epoch(kind):
    loader, resumed = (DataLoader(range(8), 2, sampler=kind(range(8), 2, 0)) for _ in range(2))
    loader.set_epoch(3)
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    torch.save({"epoch": resumed.sampler.epoch}, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())) == {"epoch": 3}


LOOPS = {
    "class": lambda kind: kind(Made(6), 2, True, seed=0),
    "iterable": lambda kind: kind(parts.Generated(6, int, None), 2),
    "sampler without a length": lambda kind: kind(Made(6), 2, sampler=parts.Shuffling(6), seed=0),
    "sampler with a wrong length": lambda kind: kind(Made(6), 1, sampler=parts.ShorterThanItIs(6), seed=0),
    "torch's distributed": lambda kind: kind(Made(12), 2, sampler=stock.DistributedSampler(range(12), 2, 0)),
}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize(
    ("kind", "own_count"), [(DataLoader, False), (StatefulDataLoader, False), (StatefulDataLoader, True)]
)
def test_a_loop_over_three_epochs_makes_three_wherever_it_is_resumed(name, kind, own_count):
    def train(state=None, first=0):
        loader = LOOPS[name](kind)
        loader.load_state_dict(state)
        for epoch in range(first if own_count else loader.epoch, 3):
            for batch in loader:
                yield batch.tolist(), loader.state_dict(), epoch

    steps = list(train())
    for cut, (_, state, epoch) in enumerate(steps, 1):
        assert [step[0] for step in train(state, epoch)] == [step[0] for step in steps[cut:]]


def test_an_epoch_that_is_set_between_iter_and_next_is_in_the_state():
    loader, resumed = (DataLoader(range(20), 2, sampler=stock.DistributedSampler(range(20), 1, 0)) for _ in range(2))
    batches = iter(loader)
    loader.sampler.set_epoch(4)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert flat(resumed) == flat(batches)


def test_ranks_with_the_same_samples_get_the_same_draws_and_others_do_not(monkeypatch):
    def draws(rank, dataset):
        monkeypatch.setenv("RANK", str(rank)), monkeypatch.setenv("WORLD_SIZE", "2")
        return flat(DataLoader(dataset, 4, seed=0))

    noise = Made(8, lambda _: random.random())
    assert draws(0, noise) == draws(1, noise)
    assert draws(0, data.Subset(noise, range(0, 8, 2))) != draws(1, data.Subset(noise, range(1, 8, 2)))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", ["class", "iterable", "hooks"])
def test_a_distributed_checkpoint_loads_into_a_new_loader(name, tmp_path):
    class WithTensor(parts.GeneratorWithHooks):
        def state_dict(self):
            return {"place": self.place, "seen": [torch.ones(1)] * self.place}

    make = LOOPS.get(name, lambda kind: kind(WithTensor(6, int, None), 2))
    loader, resumed = make(StatefulDataLoader), make(StatefulDataLoader)
    batches = iter(loader)
    next(batches)
    dcp.save({"loader": loader}, checkpoint_id=tmp_path)
    dcp.load({"loader": resumed}, checkpoint_id=tmp_path)
    assert flat(resumed) == flat(batches) != []


def test_a_distributed_checkpoint_gives_each_rank_its_own_state(tmp_path):
    code = """
        import random, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
        from feedline.data import DistributedSampler, IterableDataset, StatefulDataLoader

        class Mine(IterableDataset):
            def __iter__(self):
                return iter(range(100 * rank, 100 * rank + 12))

        def loaders():
            noise = lambda samples: torch.tensor(samples) + random.random()
            indexed = StatefulDataLoader(range(24), 2, sampler=DistributedSampler(range(24)), collate_fn=noise)
            return {"iterable": StatefulDataLoader(Mine(), 2), "indexed": indexed}

        dist.init_process_group("gloo")
        torch.manual_seed(rank := dist.get_rank())
        before, after = loaders(), loaders()
        running = {name: iter(loader) for name, loader in before.items()}
        for _ in range(1 + rank):
            [next(batches) for batches in running.values()]
        dcp.save(before, checkpoint_id=sys.argv[1])
        dcp.load(after, checkpoint_id=sys.argv[1])
        for name, batches in running.items():
            assert torch.cat(list(after[name])).equal(torch.cat(list(batches))), name
        sys.stdout.write("same ")
        dist.barrier()
        dist.destroy_process_group()
    """
    assert run_ranks(tmp_path, code, tmp_path / "checkpoint") == "same same "


@pytest.mark.parametrize("replacement", [True, False])
def test_a_long_random_order_is_drawn_as_it_goes(replacement):
    def make(kind, count):
        torch.manual_seed(0)
        return kind(range(50_000), 30_000, sampler=stock.RandomSampler(range(50_000), replacement, count))

    assert_same(list(make(DataLoader, 170_001)), list(make(stock.DataLoader, 170_001)))
    assert_resumes_at_every_step(lambda: make(DataLoader, 170_001), 7, cuts=[3, 5])
    with torch.profiler.profile(profile_memory=True) as profile:
        next(iter(make(DataLoader, 10**8)))
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 1 << 20


def test_a_subclass_may_replace_the_iterator_or_the_index_sampler():
    class Twice(DataLoader):
        @property
        def _index_sampler(self):
            return [*self.batch_sampler] * 2

        def _get_iterator(self):
            return (-batch for batch in super()._get_iterator())

    assert flat(Twice(range(3), 2)) == [0, -1, -2] * 2


@pytest.mark.parametrize("source", ["sampler", "pipe", "workers"])
def test_seeding_torch_repeats_a_pass_where_it_does_in_torchdata(source):
    loader = {
        "sampler": lambda: StatefulDataLoader(range(40), 4, sampler=data.RandomSampler(range(40))),
        "pipe": lambda: StatefulDataLoader(IterableWrapper(range(40)).shuffle(), 4),
        "workers": lambda: StatefulDataLoader(parts.GloballyShuffled(40, int, None), 4, num_workers=1),
    }[source]()
    orders = [torch.manual_seed(seed) and flat(loader) for seed in (1, 1, 2)]
    assert orders[0] == orders[1] != orders[2]


@pytest.mark.parametrize("workers", [0, 1])
def test_ranks_that_the_user_has_seeded_apart_draw_apart_from_that_generator_alone(workers, monkeypatch):
    def make(rank):
        monkeypatch.setenv("RANK", str(rank)), monkeypatch.setenv("WORLD_SIZE", "2")
        torch.manual_seed(0)
        np.random.seed(rank)
        dataset = Made(8, lambda _: (np.random.rand(), torch.rand(())))
        return DataLoader(dataset, 4, num_workers=workers, worker_init_fn=lambda _: np.random.seed(rank))

    first, second = (next(iter(make(rank))) for rank in range(2))
    assert (first[0].equal(second[0]), first[1].equal(second[1])) == (False, True)
    assert_resumes_at_every_step(lambda: make(1), 2, cuts=[1])


@pytest.mark.parametrize("look", ["before", "after"])
@pytest.mark.parametrize("kind", ["sampler", "stream"])
def test_a_sampler_or_stream_that_is_read_beside_a_pass_has_the_order_of_that_pass(kind, look):
    rows, sampler = Dataset.from_dict({"n": range(30)}), DistributedSampler(range(30), 1, 0)
    stream = rows.to_iterable_dataset().shuffle(0)
    loader = DataLoader(stream, 30) if kind == "stream" else DataLoader(rows, 30, sampler=sampler)

    def read():
        return list(stream["n"] if kind == "stream" else sampler)

    for _ in range(3):
        order = read() if look == "before" else None
        (batch,) = loader
        assert batch["n"].tolist() == (order or read())
