"""An `IterableDataset` need not behave like a generator, and sees what torch would let it see."""

import itertools
import multiprocessing
import os
import random

import numpy as np
import pytest
import torch
from differential import loader_parts as parts
from helpers import assert_resumes_at_every_step, assert_same, flat, seed_all
from torchdata.stateful_dataloader import StatefulDataLoader as TorchdataLoader

from feedline.data import DataLoader, IterableDataset, StatefulDataLoader, get_worker_info

stock = torch.utils.data


def listed(loader):
    return [batch.tolist() for batch in itertools.islice(loader, 10)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [parts.OwnIterator, parts.BareIterator])
def test_an_iterator_is_opened_once_and_needs_only_next(kind, workers):
    loader = DataLoader(kind(6, int, None), 2, num_workers=workers)
    assert [listed(loader), listed(loader)] == [[[0, 1], [2, 3], [4, 5]]] * 2


def test_a_sampler_that_is_its_own_iterator_is_opened_once():
    assert listed(DataLoader(range(6), 2, sampler=parts.OwnIterator(6, int, None))) == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize("workers", [0, 2])
def test_its_own_iterator_resumes_through_its_hooks(workers):
    def make():
        return StatefulDataLoader(parts.OwnIteratorWithHooks(6, int, None), 2, num_workers=workers)

    loader, resumed = make(), make()
    list(itertools.islice(loader, 2))
    resumed.load_state_dict(loader.state_dict())
    assert listed(resumed) == [[4, 5]]
    assert_resumes_at_every_step(make, 7)


class StaysAtItsEnd(parts.OwnIteratorWithHooks):
    place = 0

    def __iter__(self):
        return self


@pytest.mark.parametrize("kind", [parts.OwnIteratorWithHooks, StaysAtItsEnd])
def test_a_state_from_before_the_first_batch_gives_the_whole_epoch_again(kind):
    loader = StatefulDataLoader(kind(6, int, None), 2)
    state, first = loader.state_dict(), flat(loader)
    loader.load_state_dict(state)
    assert flat(loader) == first == list(range(6))


@pytest.mark.parametrize("base", [parts.OwnIteratorWithHooks, parts.GeneratorWithHooks])
def test_a_state_is_loaded_in_torchdatas_order(base):
    class Logging(base):
        def __iter__(self):
            calls.append("iter")
            return super().__iter__()

        def load_state_dict(self, state):
            calls.append(("load", state))
            super().load_state_dict(state)

    logs = []
    for kind in (StatefulDataLoader, TorchdataLoader):
        calls = []
        loader, resumed = (kind(Logging(6, int, None), 2) for _ in range(2))
        next(iter(loader))
        resumed.load_state_dict(loader.state_dict())
        logs.append((flat(resumed), calls))
    assert logs[0] == logs[1]


class RankShare(IterableDataset):
    def __init__(self, rank, shuffle):
        self.rank, self.shuffle = rank, shuffle

    def __iter__(self):
        numbers = list(range(100))
        self.shuffle(numbers)
        yield from numbers[self.rank :: 2]


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("seeded", [False, True])
@pytest.mark.parametrize("module", [random, np.random])
def test_ranks_that_the_user_has_seeded_alike_draw_one_shuffle(module, seeded, kind):
    seen = []
    for rank in range(2):
        torch.manual_seed(rank)
        module.seed(7)
        seen += flat(kind(RankShare(rank, module.shuffle), 10, seed=rank if seeded else None))
    assert sorted(seen) == list(range(100))


@pytest.mark.parametrize("seed", [None, 3])
def test_without_workers_it_draws_what_torch_would_let_it(seed):
    def program(loader):
        seed_all(1)
        return [(batch, parts.global_draws()) for _ in range(2) for batch in loader]

    dataset = parts.GloballyShuffled(7, int, None)
    assert_same(program(DataLoader(dataset, 2, seed=seed)), program(stock.DataLoader(dataset, 2)))


def test_a_sampler_that_the_user_has_seeded_alike_agrees_across_ranks():
    orders = []
    for rank in range(2):
        torch.manual_seed(rank)
        np.random.seed(7)
        orders.append(flat(StatefulDataLoader(range(50), 10, sampler=parts.Shuffling(50))))
    assert orders[0] == orders[1]


def test_its_draws_resume_from_the_state_alone_and_leave_the_loops_generator_alone():
    class Noisy(IterableDataset):
        def __iter__(self):
            return (random.random() for _ in range(9))

    loader, resumed = DataLoader(Noisy(), 2), DataLoader(Noisy(), 2)
    batches = iter(loader)
    next(batches), next(batches)
    state, rest = loader.state_dict(), flat(batches) + flat(loader)
    seed_all(99)
    resumed.load_state_dict(state)
    assert flat(resumed) + flat(resumed) == rest
    assert np.random.rand() == np.random.RandomState(99).rand()


def test_explain_says_no_once_the_loop_shares_a_generator_with_it():
    loader = DataLoader(parts.GloballyShuffled(7, int, None), 2)
    list(loader)
    assert "exact resume: yes" in loader.explain()
    assert [random.random() for _ in loader]
    assert "exact resume: no" in loader.explain()


def set_affinity(worker):
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[get_worker_info().id % len(cores)]})


@pytest.mark.parametrize("persistent", [False, True])
def test_a_worker_init_fn_that_only_sets_the_affinity_leaves_each_sample_once(persistent):
    def make():
        options = {"num_workers": 3, "worker_init_fn": set_affinity, "persistent_workers": persistent}
        return DataLoader(parts.Generated(5, int, None), 2, **options)

    loader = make()
    assert [flat(loader), flat(loader)] == [list(range(5))] * 2
    assert_resumes_at_every_step(make, 5, cuts=[1, 3])


SHARE = {}


class Ones(IterableDataset):
    def __iter__(self):
        return itertools.repeat(1, SHARE["count"])


def test_equal_shards_that_a_worker_init_fn_has_made_all_come():
    loader = DataLoader(Ones(), 2, num_workers=2, worker_init_fn=lambda worker: SHARE.update(count=4))
    assert flat(loader) == [1] * 8


def test_samples_that_only_look_alike_are_not_taken_for_copies():
    class Opaque(IterableDataset):
        def __iter__(self):
            yield ValueError(os.getpid())

    assert len(list(DataLoader(Opaque(), None, num_workers=2))) == 2


def test_one_that_shards_by_its_process_loses_nothing():
    class ByProcess(IterableDataset):
        def __iter__(self):
            return iter(range(multiprocessing.current_process()._identity[0] % 2, 8, 2))

    assert sorted(flat(DataLoader(ByProcess(), 2, num_workers=2))) == list(range(8))


def test_one_that_asks_late_and_knows_the_worker_count_from_elsewhere_loses_nothing():
    class Late(IterableDataset):
        def __iter__(self):
            yield -1
            yield from range(get_worker_info().id, 8, 2)

    assert sorted(flat(DataLoader(Late(), 2, num_workers=2))) == [-1, -1, *range(8)]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_broken_hook_does_not_stop_a_program_that_saves_no_state(workers):
    class Broken(parts.GeneratorWithHooks):
        def state_dict(self):
            raise NotImplementedError

    assert flat(DataLoader(Broken(5, int, None), 2, num_workers=workers)) == list(range(5))
    loader = DataLoader(parts.BrokenHooks(5, int), 2, num_workers=workers)
    batches = iter(loader)
    assert next(batches).tolist() == [0, 1]
    with pytest.raises((NotImplementedError, RuntimeError)):
        loader.state_dict()
    assert flat(batches) == [2, 3, 4]


class WorkerShare(IterableDataset):
    def __iter__(self):
        return iter(np.random.permutation(12)[get_worker_info().id :: 2].tolist())


def test_persistent_workers_keep_what_the_worker_init_fn_has_seeded():
    def make(kind=DataLoader):
        options = {"num_workers": 2, "persistent_workers": True, "worker_init_fn": lambda _: np.random.seed(0)}
        return kind(WorkerShare(), 3, **options)

    ours, theirs = make(), make(stock.DataLoader)
    assert [flat(ours) for _ in range(3)] == [flat(theirs) for _ in range(3)]
    assert_resumes_at_every_step(make, 12, cuts=[4, 5, 9])
    flat(ours)
    resumed = make()
    resumed.load_state_dict(ours.state_dict())
    assert flat(resumed) == flat(ours)
