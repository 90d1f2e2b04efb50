import multiprocessing
import os
import random
import signal

import numpy as np
import pytest
import torch
from helpers import assert_resumes_at_every_step, assert_same, flat
from torch.utils.data.datapipes.iter import IterableWrapper

from feedline import data

stock = torch.utils.data


class From(data.IterableDataset):
    def __init__(self, generate):
        self.generate = generate

    def __iter__(self):
        return iter(self.generate())


def share(size):
    info = stock.get_worker_info()
    return range(size) if info is None else range(info.id, size, info.num_workers)


def noisy(values):
    return ((value, random.random(), np.random.rand(), torch.rand(())) for value in values)


class Hooked(data.IterableDataset):
    """Each sample tells how many this copy has made, so a replay cannot pass for a resume."""

    def __init__(self, sharded):
        self.sharded, self.position, self.made = sharded, 0, 0

    def __iter__(self):
        for value in (share(11) if self.sharded else range(11))[self.position :]:
            self.position, self.made = self.position + 1, self.made + 1
            yield value, self.made, random.random(), np.random.randn()
        self.position = 0

    def state_dict(self):
        return {"position": self.position, "made": self.made}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize(
    "options",
    [{"num_workers": 2}, {"num_workers": 3, "persistent_workers": True}, {"num_workers": 2, "executor": "threads"}],
    ids=str,
)
def test_one_that_does_not_shard_itself_comes_once(options):
    loader = data.DataLoader(From(lambda: range(10)), 3, **options)
    assert [flat(loader), flat(loader)] == [list(range(10))] * 2
    assert list(data.DataLoader(From(list), **options)) == []


def test_one_that_asks_late_sees_a_single_worker():
    chain = data.ChainDataset([From(lambda: [100]), From(lambda: share(6))])
    loader = data.DataLoader(chain, 2, num_workers=3, persistent_workers=True)
    assert [flat(loader), flat(loader)] == [[100, *range(6)]] * 2


def test_a_later_link_of_a_chain_that_does_not_shard_comes_once():
    chain = From(lambda: share(6)) + From(lambda: [100, 101]) + From(lambda: (value + 10 for value in share(3)))
    assert sorted(flat(data.DataLoader(chain, 2, num_workers=3))) == [*range(6), 10, 11, 12, 100, 101]


@pytest.mark.parametrize("batch_size", [None, 1, 3])
@pytest.mark.parametrize("workers", [1, 2, 3])
def test_one_that_shards_itself_runs_as_in_torch_with_the_same_draws(workers, batch_size):
    def uneven():
        return noisy(range(7 * stock.get_worker_info().id + 2))

    def epochs(kind):
        torch.manual_seed(1)
        loader = kind(From(uneven), batch_size, num_workers=workers, drop_last=batch_size == 3)
        return [list(loader), list(loader), torch.rand(1)]

    assert_same(epochs(data.DataLoader), epochs(stock.DataLoader))


def test_draws_do_not_depend_on_the_number_of_workers():
    runs = [list(data.DataLoader(From(lambda: noisy(range(9))), 2, num_workers=count, seed=0)) for count in (1, 2, 4)]
    assert_same(runs[1:], [runs[0]] * 2)


def test_a_worker_init_fn_may_shard_by_its_argument_and_copies_come_once():
    def init(worker):
        stock.get_worker_info().dataset.generate = lambda: range(worker, 6, 2)

    assert flat(data.DataLoader(From(list), num_workers=2, worker_init_fn=init)) == list(range(6))
    assert flat(data.DataLoader(From(lambda: range(6)), num_workers=2, worker_init_fn=int)) == list(range(6))


@pytest.mark.parametrize("workers", [0, 2])
def test_torchs_own_pipes_shuffle_and_shard(workers):
    def epochs(kind):
        torch.manual_seed(1)
        loader = kind(IterableWrapper(range(20)).shuffle().sharding_filter(), 3, num_workers=workers)
        return flat(loader), flat(loader)

    assert epochs(data.DataLoader) == epochs(stock.DataLoader)
    assert flat(data.DataLoader(IterableWrapper(range(5)), num_workers=workers)) == list(range(5))


@pytest.mark.parametrize("workers", [(0, 0), (2, 2), (2, 0), (0, 2)])
def test_an_opaque_one_resumes_by_replay(workers):
    make, rebuild = (
        lambda count=count: data.DataLoader(From(lambda: noisy(range(8))), 3, num_workers=count) for count in workers
    )
    if workers[0] == workers[1]:
        assert_resumes_at_every_step(make, 7, rebuild)
    else:  # The running epoch ends as it began. In later ones it sees the generators of its new place.
        assert_resumes_at_every_step(make, 3, rebuild, cuts=[1, 2])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 2, "snapshot_every_n_steps": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("sharded", [False, True])
def test_one_with_hooks_resumes_through_them(sharded, options):
    assert_resumes_at_every_step(lambda: data.StatefulDataLoader(Hooked(sharded), 3, **options), 9)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sharded_one_finishes_its_epoch_on_any_worker_count(workers):
    make, rebuild = (
        lambda count=count: data.DataLoader(From(lambda: noisy(share(14))), 2, num_workers=count)
        for count in (3, workers)
    )
    assert_resumes_at_every_step(make, 8, rebuild, cuts=range(1, 8))


def test_hooks_on_the_iterator_are_used_instead_of_replay():
    class Counter:
        made = 0

        def __init__(self):
            self.position = 0

        def __iter__(self):
            return self

        def __next__(self):
            self.position, Counter.made = self.position + 1, Counter.made + 1
            return self.position

        def state_dict(self):
            return self.position

        def load_state_dict(self, state):
            self.position = state

    loader = data.DataLoader(From(Counter), 5)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert (next(iter(loader)).tolist(), Counter.made) == ([6, 7, 8, 9, 10], 10)


def test_a_live_queue_is_never_skipped_over():
    queue = iter(range(100))
    loader = data.DataLoader(From(lambda: queue), 2)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(RuntimeError, match="does not give the same samples again"):
        next(iter(loader))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_names_the_sample(workers):
    with pytest.raises(ZeroDivisionError, match="sample 5 of From"):
        list(data.DataLoader(From(lambda: (1 // (5 - value) for value in range(9))), 2, num_workers=workers))


@pytest.mark.parametrize(
    "make", [lambda: From(lambda: noisy(share(11))), lambda: From(lambda: noisy(range(11))), lambda: Hooked(True)]
)
def test_a_killed_worker_is_replaced(make):
    expected, batches = list(data.DataLoader(make(), num_workers=2, seed=0)), []
    for step, batch in enumerate(data.DataLoader(make(), num_workers=2, seed=0)):
        batches.append(batch)
        for child in multiprocessing.active_children() if step in (0, 3) else ():
            os.kill(child.pid, signal.SIGKILL)
    assert_same(batches, expected)
