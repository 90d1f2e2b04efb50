"""Pipes in our loader and in torch's: each item once, shuffles, workers, resume and ranks."""

import gc
import itertools
import json
import multiprocessing
import os
import random
import threading

import pytest
import torch
from helpers import assert_resumes_at_every_step, flat, run_ranks, through_json
from hypothesis import example, given, settings
from hypothesis import strategies as st

from feedline.data import DataLoader, get_worker_info
from feedline.data.backward_compatibility import worker_init_fn
from feedline.datapipes import IterDataPipe
from feedline.datapipes.iter import IterableWrapper, SampleMultiplexer
from feedline.datapipes.map import SequenceWrapper

StockLoader = torch.utils.data.DataLoader
both = pytest.mark.parametrize("loader", [DataLoader, StockLoader])


def numbers(count=60):
    return IterableWrapper(range(count))


class Echo(IterDataPipe):
    """Keeps state, draws, and shards itself as pipes written for torch may."""

    def __init__(self, source, chance=0.2):
        self.source, self.chance = source, chance

    def __iter__(self):
        info = get_worker_info()
        for number, item in enumerate(self.source):
            if info is None or number % info.num_workers == info.id:
                yield from [item] * (1 + (random.random() < self.chance))


class Pid(IterDataPipe):
    itemwise = True

    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return (os.getpid() for _ in self.source)


def rejoined(branches, k):
    return branches[0].concat(branches[1]) if k % 2 else branches[0].shuffle(buffer_size=3).mux(branches[1])


STEPS = {
    "noise": lambda p, k: p.map(lambda n: n + 100 * random.randrange(3)),
    "filter": lambda p, k: p.filter(lambda n: torch.rand(()) < 0.8),
    "flatmap": lambda p, k: p.flatmap(lambda n: (n + j for j in range(random.randrange(3)))),
    "map_batches": lambda p, k: p.map_batches(sorted, k + 1),
    "shuffle": lambda p, k: p.shuffle(buffer_size=3 * k + 2),
    "batch": lambda p, k: p.batch(k % 3 + 1).map(sum),
    "enumerate": lambda p, k: p.enumerate().map(sum),
    "header": lambda p, k: p.header(20 + k).cycle(2),
    "groupby": lambda p, k: p.groupby(lambda n: n % 3, buffer_size=k + 2).unbatch(),
    "bucketbatch": lambda p, k: p.bucketbatch(2, batch_num=3, bucket_num=2, sort_key=sorted).unbatch(),
    "tokens": lambda p, k: p.max_token_bucketize(9, lambda n: n % 5, buffer_size=k + 2).unbatch(),
    "fork": lambda p, k: rejoined(p.fork(2), k),
    "demux": lambda p, k: rejoined(p.demux(2, lambda n: random.randrange(2)), k),
    "keys": lambda p, k: (
        p.enumerate().zip_with_iter(numbers(999).shuffle(buffer_size=4), lambda x: x[0], int).map(lambda x: x[0][1])
    ),
    "mix": lambda p, k: SampleMultiplexer({p: 2, numbers(k): 1}),
    "split": lambda p, k: p.random_split({"a": 3, "b": 1}, k, 999, "a"),
    "cache": lambda p, k: p.in_memory_cache(None if k % 2 else 0.0005),
    "custom": lambda p, k: Echo(p),
    "sharding_filter": lambda p, k: p.sharding_filter(),
}
chains = st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 9)), max_size=4)


def build(chain, steps=STEPS):
    pipe = numbers()
    for name, k in chain:
        pipe = steps[name](pipe, k)
    return pipe


@settings(max_examples=80)
@given(chains, st.sampled_from([None, 4]))
@example([("demux", 1), ("fork", 0)], 4)
@example([("custom", 0), ("demux", 0), ("custom", 0)], 4)
def test_any_pipe_resumes_at_every_cut(chain, batch_size):
    def make():
        return DataLoader(build(chain), batch_size, collate_fn=lambda items: items, seed=1)

    loader = make()
    points = [(batch, through_json(loader.state_dict())) for _ in range(3) for batch in loader]
    for cut in range(0, len(points) // 2, 1 + len(points) // 200):
        resumed = make()
        resumed.load_state_dict(points[cut][1])
        expected = [batch for batch, _ in points[cut + 1 : cut + 9]]
        assert list(itertools.islice(itertools.chain(*[resumed] * 3), len(expected))) == expected


@settings(max_examples=40)
@given(chains, st.integers(1, 3))
def test_workers_change_nothing(chain, workers):
    # A user's own pipe has the generators that torch would give it, so here its draws decide nothing.
    steps = STEPS | {"custom": lambda p, k: Echo(p, chance=1)}

    def run(count):
        torch.manual_seed(0)
        loader = DataLoader(build(chain, steps), 4, num_workers=count)
        return [flat(loader) for _ in range(2)]

    assert run(workers) == run(0)


ONCE = {name: STEPS[name] for name in ("shuffle", "map_batches", "groupby", "bucketbatch", "cache", "sharding_filter")}
ONCE |= {"demux": lambda p, k: STEPS["demux"](p, 1), "flatmap": lambda p, k: p.batch(k + 1).flatmap()}
ONCE |= {"custom": lambda p, k: Echo(p).groupby(int).map(min), "header": lambda p, k: p.header(99)}


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(list(ONCE)), st.integers(0, 9)), max_size=4), st.integers(0, 3))
@example([("shuffle", 9), ("sharding_filter", 0), ("custom", 0), ("sharding_filter", 0)], 2)
def test_torchs_workers_give_each_item_once(chain, workers):
    pipe = numbers()
    for name, k in chain:
        pipe = ONCE[name](pipe, k)
    assert sorted(flat(StockLoader(pipe, 4, num_workers=workers))) == list(range(60))


@both
@pytest.mark.parametrize("workers", [1, 2])
def test_workers_do_not_repeat_items_with_or_without_a_filter(loader, workers):
    for pipe in (numbers(5), numbers(5).sharding_filter()):
        assert flat(loader(pipe, num_workers=workers, worker_init_fn=worker_init_fn)) == [0, 1, 2, 3, 4]


@both
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
@pytest.mark.parametrize("shuffle", [None, True])
def test_a_shuffle_is_on_and_new_in_each_epoch_wherever_the_filter_stands(loader, options, shuffle):
    for pipe in (numbers().shuffle().sharding_filter(), numbers().sharding_filter().shuffle()):
        shuffled = loader(pipe, shuffle=shuffle, **options)
        first, second = flat(shuffled), flat(shuffled)
        assert sorted(first) == sorted(second) == list(range(60))
        assert len({tuple(first), tuple(second), tuple(range(60))}) == 3


@both
def test_the_loaders_shuffle_is_a_switch(loader):
    assert flat(loader(numbers().shuffle().map(int), shuffle=False, num_workers=2)) == list(range(60))
    with pytest.warns(UserWarning, match="has none"):
        assert flat(loader(numbers(5).sharding_filter(), shuffle=True, num_workers=2)) == [0, 1, 2, 3, 4]


def test_one_loaders_switch_leaves_another_alone():
    pipe = numbers().shuffle()
    train, evaluation = DataLoader(pipe), DataLoader(pipe, shuffle=False)
    assert flat(train) != flat(evaluation) == list(range(60))


def test_torchs_workers_make_the_batches_of_one_process():
    def run(workers):
        torch.manual_seed(0)
        return list(StockLoader(numbers(62).shuffle().map(int).batch(4, True), None, num_workers=workers))

    assert run(3) == run(0)


@both
def test_a_map_pipe_shuffles_globally(loader):
    order = flat(loader(SequenceWrapper(range(30_000)).map(int).shuffle(), 1000, num_workers=2))
    assert (sorted(order) == list(range(30_000)), max(order[:100]) > 25_000) == (True, True)
    assert flat(loader(SequenceWrapper(range(9)).map(abs), 2, num_workers=2)) == list(range(9))


@both
@pytest.mark.parametrize(
    "step",
    [lambda p: p.map(lambda _: os.getpid()), Pid, lambda p: Echo(p.sharding_filter().map(lambda _: os.getpid()))],
)
def test_costly_steps_spread_over_the_workers(loader, step):
    pids = set(flat(loader(step(numbers()).sharding_filter(), num_workers=3)))
    assert (len(pids), os.getpid() in pids) == (3, False)


@both
def test_lambdas_run_under_spawn(loader):
    left, right = numbers(9).map(lambda n: n + 1).fork(2)
    pipe = left.zip(right).map(lambda pair: sum(pair))
    assert flat(loader(pipe, num_workers=1, multiprocessing_context="spawn")) == list(range(2, 20, 2))


def test_items_that_cannot_be_sent_stay_in_the_training_process():
    locks = numbers().map(lambda n: (n, threading.Lock())).shuffle().map(lambda pair: pair[0])
    assert sorted(flat(DataLoader(locks, 4, num_workers=2))) == list(range(60))


@pytest.mark.parametrize("workers", [1, 2])
def test_an_item_that_keeps_killing_its_worker_is_an_error_in_its_turn_before_another_stage(workers):
    pipe = numbers(200).map(lambda n: os._exit(3) if n == 20 else n).enumerate().map(sum)
    seen = []
    with pytest.raises(RuntimeError, match="exited with code 3"):
        for item in DataLoader(pipe, None, num_workers=workers):
            seen.append(item)
    assert seen == list(range(0, 40, 2))
    assert not multiprocessing.active_children()


def test_a_pipe_inside_a_function_is_not_divided():
    pipe = numbers(4).map(lambda n: sum(numbers(5).sharding_filter()))
    assert flat(DataLoader(pipe, num_workers=2)) == flat(StockLoader(pipe, num_workers=2)) == [10] * 4


def test_threads_can_run_a_pipe():
    pipe = numbers().map(lambda n: (n, threading.get_ident()))
    batches = list(DataLoader(pipe, 4, num_workers=2, executor="threads"))
    assert (flat(batches), threading.get_ident() in batches[0][1].tolist()) == (list(range(60)), False)


def test_prefetch_works_ahead_on_a_thread():
    reached = threading.Event()
    items = iter(numbers().map(lambda n: n != 5 or reached.set()).prefetch(6))
    next(items)
    assert reached.wait(20)


def test_the_cache_lasts_across_epochs_with_workers(tmp_path):
    def logged(n):
        with open(tmp_path / "calls", "a") as file:
            file.write(".")
        return n

    loader = DataLoader(numbers().map(logged).in_memory_cache().shuffle(), 4, num_workers=2)
    assert flat(loader) != flat(loader)
    assert (tmp_path / "calls").stat().st_size == 60


def test_a_fork_does_not_keep_the_workers_of_a_loader_that_is_gone():
    before, (left, right) = set(multiprocessing.active_children()), numbers(9999).map(abs).fork(2)
    loader = DataLoader(left.zip(right), num_workers=1, persistent_workers=True)
    next(iter(loader))
    del loader
    gc.collect()
    assert set(multiprocessing.active_children()) <= before


def test_a_split_after_a_shuffle_never_leaks():
    train, valid = numbers().shuffle().random_split({"train": 0.8, "valid": 0.2}, seed=0)
    training, held_out = DataLoader(train), flat(DataLoader(valid, shuffle=False))
    orders = [flat(training), flat(training), flat(StockLoader(train, num_workers=2))]
    assert [sorted(order + held_out) for order in orders] == [list(range(60))] * 3
    assert orders[0] != orders[1]


@pytest.mark.parametrize("workers", [(0, 2), (2, 0)])
def test_a_shuffle_buffer_resumes_on_any_worker_count(workers):
    def make(count):
        pipe = numbers().shuffle(buffer_size=16).map(lambda n: (n, torch.rand(()))).batch(4).collate()
        return DataLoader(pipe, None, num_workers=count)

    assert_resumes_at_every_step(lambda: make(workers[0]), 32, lambda: make(workers[1]), cuts=[0, 1, 6, 15, 22])


def test_a_state_of_another_pipe_or_a_live_source_is_refused():
    state = DataLoader(numbers(), 2).state_dict()
    for other in (DataLoader(numbers(61), 2), DataLoader(numbers().shuffle(), 2), DataLoader(numbers(), 3)):
        with pytest.raises(ValueError, match="other data"):
            other.load_state_dict(state)
    live = DataLoader(IterableWrapper(n for n in range(999)))
    assert "only if generator can give the same items again" in live.explain()
    next(iter(live))
    live.load_state_dict(live.state_dict())
    with pytest.raises(RuntimeError, match="Cannot resume"):
        next(iter(live))


JOB = """
    import json, random, sys, torch
    import torch.distributed as dist
    from feedline import DataLoader
    from feedline.datapipes.iter import IterableWrapper
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    shared = IterableWrapper(range(41)).shuffle().sharding_filter()
    drawn = IterableWrapper(range(99)).filter(lambda _: random.random() < 0.5).enumerate().sharding_filter()
    uneven = IterableWrapper(range(5 + 4 * rank)).fullsync()
    results = {"len": len(DataLoader(shared)), "direct": list(uneven)}
    for name, kind in (("ours", DataLoader), ("torch", torch.utils.data.DataLoader)):
        results[name] = [[int(item) for item in kind(shared, num_workers=count)] for count in (0, 2)]
        results[name + " drawn"] = [[int(n), int(item)] for n, item in kind(drawn, num_workers=2)]
    synced = DataLoader(uneven.map(int), num_workers=1)
    results["synced"] = [len(list(synced)), synced.left_over]
    json.dump(results, open(f"{sys.argv[1]}/{rank}", "w"))
    dist.destroy_process_group()
"""


def test_two_ranks_divide_a_pipe_and_stop_together(tmp_path):
    run_ranks(tmp_path, JOB, tmp_path)
    first, second = (json.loads((tmp_path / str(rank)).read_text()) for rank in range(2))
    for name in ("ours", "torch"):
        assert [sorted(a + b) for a, b in zip(first[name], second[name], strict=True)] == [list(range(41))] * 2
        places, items = zip(*sorted(first[f"{name} drawn"] + second[f"{name} drawn"]), strict=True)
        assert (list(places), list(items)) == (list(range(len(places))), sorted(set(items)))
    assert [[each[key] for key in ("len", "direct", "synced")] for each in (first, second)] == [
        [21, [0, 1, 2, 3, 4], [5, 0]],
        [20, [0, 1, 2, 3, 4], [5, 4]],
    ]
