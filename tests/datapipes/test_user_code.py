"""Pipes assume nothing of the user's code that torch's pipes would not: it may keep state, refill, or shard itself."""

import collections
import dataclasses
import functools
import itertools
import json
import multiprocessing
import operator
import os
import queue
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.utils.data.datapipes.iter as theirs
import torchvision.transforms as tv
from helpers import flat, run_ranks, through_json
from stored import pipe_cases

from feedline.data import DataLoader, get_worker_info
from feedline.datapipes import IterDataPipe, MapDataPipe
from feedline.datapipes.iter import IterableWrapper, SampleMultiplexer
from feedline.datapipes.map import SequenceWrapper

StockLoader = torch.utils.data.DataLoader
both = pytest.mark.parametrize("loader", [DataLoader, StockLoader])
HOSTS = {
    "direct": lambda pipe: pipe,
    "torch": lambda pipe: StockLoader(pipe, None),
    "ours": lambda pipe: DataLoader(pipe, None),
    "our workers": lambda pipe: DataLoader(pipe, None, num_workers=2),
}
hosts = pytest.mark.parametrize("host", HOSTS.values(), ids=HOSTS)


def numbers(count=60):
    return IterableWrapper(range(count))


def repeats():
    return IterableWrapper([n // 3 % 20 for n in range(90)])


# Functions that keep state


def by_closure():
    seen = set()
    return lambda n: n not in seen and not seen.add(n)


class ByObject:
    def __init__(self):
        self.seen = {"a value that makes it look like a table"}

    def __call__(self, n):
        return self.is_new(n)

    def is_new(self, n):
        known = self.seen
        return n not in known and not known.add(n)


def is_new(n, seen):
    seen[n] += 1
    return seen[n] == 1


def by_variable():
    largest = -1

    def is_larger(n):
        nonlocal largest
        before, largest = largest, max(n, largest)
        return n > before

    return is_larger


class Unique(IterDataPipe):
    def __init__(self, source):
        self.source, self.seen = source, set()

    def __iter__(self):
        return (n for n in self.source if n not in self.seen and not self.seen.add(n))


DEDUPES = {
    "closure": lambda p: p.filter(by_closure()),
    "object": lambda p: p.filter(ByObject()),
    "partial": lambda p: p.filter(functools.partial(is_new, seen=[0] * 20)),
    "fn_args": lambda p: p.map(lambda n, seen: [n] * is_new(n, seen), fn_args=([0] * 20,)).unbatch(),
    "helper": lambda p: p.filter(lambda n, seen=[0] * 20: is_new(abs(n), seen)),
    "variable": lambda p: p.filter(by_variable()),
    "demux": lambda p: p.demux(2, by_closure(), buffer_size=-1)[1],
    "own pipe": Unique,
}


@both
@pytest.mark.parametrize("dedupe", DEDUPES.values(), ids=DEDUPES)
def test_a_dedupe_sees_every_item_and_workers_start_it_afresh(loader, dedupe):
    for pipe in (dedupe(repeats()), dedupe(repeats()).sharding_filter().map(abs)):
        loaded = loader(pipe, 4, num_workers=2)
        assert sorted(flat(loaded)) == sorted(flat(loaded)) == list(range(20))


COUNT = itertools.count()


def numbered(_):
    return next(COUNT)


@both
def test_a_counter_gives_each_number_once(loader):
    for pipe in (numbers().map(numbered), SequenceWrapper(range(60)).map(numbered).shuffle()):
        loaded = loader(pipe, 4, num_workers=2)
        assert sorted(flat(loaded)) == sorted(flat(loaded)) == list(range(60))


@both
def test_a_state_that_the_code_does_not_show_is_safe_before_a_sharding_filter(loader):
    seen = [0] * 20
    pipe = repeats().filter(lambda n: not seen[n] and not operator.setitem(seen, n, 1)).sharding_filter()
    assert sorted(flat(loader(pipe, num_workers=2))) == list(range(20))


def test_the_functions_around_one_that_keeps_state_stay_on_the_workers():
    steps = tv.Compose([tv.Lambda(lambda _: os.getpid())])
    pipe = numbers().map(lambda n: (n, os.getpid())).filter(by_closure()).map(lambda pair: [pair[1], steps(0)])
    before, after = zip(*DataLoader(pipe, None, num_workers=2), strict=True)
    assert len(set(before) - {os.getpid()}) == len(set(after) - {os.getpid()}) == 2


def test_after_a_sharding_filter_each_worker_has_its_own_state_and_explain_says_so():
    cache = {}
    loader = DataLoader(numbers().sharding_filter().map(lambda _: cache.setdefault(0, os.getpid())), num_workers=2)
    assert len(set(flat(loader)) - {os.getpid()}) == 2
    assert "no: each worker has its own state" in loader.explain()


def test_a_counter_that_processes_share_stays_shared():
    calls = multiprocessing.Value("i", 0)

    def counted(n):
        calls.value += 1
        return (each for each in [n])  # It could not be sent back from a worker.

    assert flat(DataLoader(numbers().map(counted).enumerate().map(lambda pair: next(pair[1])), num_workers=2))
    assert calls.value == 60


@pytest.mark.parametrize("workers", [(0, 0), (0, 2), (2, 0)])
@pytest.mark.parametrize("dedupe", ["closure", "own pipe"])
def test_a_resume_builds_the_state_up_again(dedupe, workers):
    def make(count):
        pipe = DEDUPES[dedupe](repeats().shuffle(buffer_size=30).cycle(2)).map(lambda n: n + 100 * random.randrange(9))
        return DataLoader(pipe, 2, num_workers=count, seed=0)

    first, second = make(workers[0]), make(workers[1])
    head = flat(itertools.islice(first, 7))
    second.load_state_dict(through_json(first.state_dict()))
    assert head + flat(second) == flat(make(0))


def test_a_collate_fn_that_keeps_state_is_replayed_too():
    def make():
        steps = itertools.count()
        return DataLoader(numbers(), 2, collate_fn=lambda _: next(steps))

    first, second = make(), make()
    head = list(itertools.islice(first, 20))
    second.load_state_dict(first.state_dict())
    assert head + list(second) == list(range(30))


@hosts
def test_two_steps_that_share_a_variable_go_item_by_item(host):
    class Files(IterDataPipe):
        def __iter__(self):
            for self.name in "abc":
                yield from range(30)

    files = Files()
    assert "".join(host(files.enumerate().map(lambda _: files.name))) == "a" * 30 + "b" * 30 + "c" * 30


def test_a_cache_that_was_left_half_full_loses_nothing():
    loader = DataLoader(repeats().filter(by_closure()).in_memory_cache(), None, num_workers=2)
    next(iter(loader))
    assert list(loader) == list(loader) == list(range(20))


@pytest.mark.parametrize("name", pipe_cases.PIPES)
def test_a_state_of_the_first_release_goes_on_exactly(name):
    saved = json.loads((Path(pipe_cases.__file__).parent / "0.1" / f"{name}.json").read_text())
    first, second = pipe_cases.loader(name), pipe_cases.loader(name)
    first.load_state_dict(saved["state"])
    head = [next(iter(first)).tolist()]
    second.load_state_dict(through_json(first.state_dict()))
    assert head + [batch.tolist() for batch in second] == saved["rest"]


# When functions are called


@pytest.mark.parametrize("host", ["direct", "torch"])
def test_a_function_is_called_only_for_items_that_are_asked_for(host, tmp_path):
    def logged(n):
        (tmp_path / str(n)).touch()
        return n

    left, _ = numbers(999).map(logged).filter(lambda n: n >= 0).enumerate().flatmap().fork(2)
    items = iter(HOSTS[host](SampleMultiplexer({left.zip(numbers(999)).concat(numbers()): 1})))
    assert len(list(itertools.islice(items, 200))) == 200
    assert len(list(tmp_path.iterdir())) == 100


@pytest.mark.parametrize("host", ["direct", "torch", "ours"])
def test_a_function_sees_what_the_loop_has_changed(host):
    scale, seen = 1, []
    pipe = numbers(900).map(lambda _: scale)
    for number, item in enumerate(HOSTS[host](pipe)):
        seen.append(item)
        scale = 2 if number >= 800 else 1
    assert seen.count(1) <= 801 + (host == "ours")  # Our loader makes one batch ahead.


def test_a_source_may_wait_for_its_consumer():
    tasks, pages = queue.Queue(), [0]
    tasks.put(0)
    for n in IterableWrapper(iter(tasks.get_nowait, 50), deepcopy=False).map(abs).batch(1).unbatch():
        tasks.put(n + 1)
    for n in IterableWrapper(pages, deepcopy=False).map(abs):
        pages += [n + 1] * (n < 50)
    assert (tasks.empty(), pages) == (True, list(range(51)))


def test_a_wrapped_list_is_read_as_it_was_when_the_pass_began():
    rows, seen = list(range(3000)), []
    for n in IterableWrapper(rows):
        seen.append(n)
        rows.clear()
    assert seen == list(range(3000))


def test_a_generator_that_workers_would_start_over_is_refused_a_second_pass():
    loader = DataLoader(IterableWrapper(n for n in range(9)).map(abs), num_workers=1)
    assert flat(loader) == list(range(9))
    with pytest.raises(RuntimeError, match="cannot start over"):
        flat(loader)


# Objects that change later


@dataclasses.dataclass
class Record:
    values: list


Pair = collections.namedtuple("Pair", ["values", "label"])


def refilling(wrap):
    values = [0]
    item = wrap(values)
    for values[0] in range(300):
        yield item


class RefillingEach(IterDataPipe):
    itemwise = True

    def __init__(self, source):
        self.source = source

    def __iter__(self):
        values = [0]
        for values[0] in self.source:
            yield values


class RefillingByIndex(MapDataPipe):
    values = np.zeros(1, int)

    def __len__(self):
        return 300

    def __getitem__(self, index):
        self.values[0] = index
        return self.values


def refilled_by_function():
    values = np.zeros(1, int)
    return numbers(300).map(lambda n: np.add(n, 0, out=values))


REFILLED = {
    "function": refilled_by_function,
    "itemwise": lambda: RefillingEach(numbers(300)),
    "map pipe": lambda: RefillingByIndex().to_iter_datapipe(),
    "map_batches": lambda: numbers(1).map_batches(lambda _: refilling(lambda values: values), 1),
    "dataclass": lambda: numbers(1).flatmap(lambda _: refilling(Record)).batch(9).unbatch().map(lambda r: r.values),
    "namedtuple": lambda: IterableWrapper(refilling(lambda v: Pair(v, 0))).batch(9).unbatch().map(lambda r: r.values),
}


@hosts
@pytest.mark.parametrize("make", REFILLED.values(), ids=REFILLED)
def test_a_refilled_buffer_gives_each_of_its_values(host, make):
    assert [int(values[0]) for values in host(make().batch(7).unbatch())] == list(range(300))


def test_an_object_that_cannot_be_copied_is_read_in_time_or_refused():
    class Cursor:
        pass

    class Rows:
        def __iter__(self):
            cursor = Cursor()
            for cursor.row in range(50):
                yield cursor

    pipe = IterableWrapper(Rows()).map(lambda cursor: cursor.row)
    assert list(pipe) == flat(StockLoader(pipe)) == list(range(50))
    with pytest.raises(RuntimeError, match="changes one Cursor and yields it again"):
        list(DataLoader(pipe, 4))


# Iterators that are no generators


class Countdown:
    def __init__(self):
        self.left = 6

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return self.left


class GivesCountdown:
    def __iter__(self):
        return Countdown()


class OnlyNext(Countdown, IterDataPipe):
    def reset(self):
        self.left = 6


@hosts
def test_an_iterator_needs_nothing_but_next(host):
    for pipe in (
        IterableWrapper(GivesCountdown()),
        OnlyNext(),
        numbers(1).flatmap(lambda _: GivesCountdown()),
        numbers(0).concat(GivesCountdown()),
    ):
        loaded = host(pipe.map(abs))
        assert list(loaded) == list(loaded) == [5, 4, 3, 2, 1, 0]


def test_iter_is_called_once_for_a_pass():
    class Epochs(Countdown):
        epoch = 0

        def __iter__(self):
            self.epoch, self.left = self.epoch + 1, 6
            return self

    pipe = IterableWrapper(source := Epochs(), deepcopy=False)
    assert (len(list(pipe)), len(list(DataLoader(pipe))), source.epoch) == (6, 6, 2)


def test_a_map_pipe_needs_no_length_and_no_copy():
    class Squares(MapDataPipe):
        def __getitem__(self, index):
            return range(4)[index] ** 2

    assert [square for square in Squares().map(abs)] == [0, 1, 4, 9]  # noqa: C416
    assert len(SequenceWrapper([(n for n in "ab")])) == 1


# Seeds and shares


class Share(IterDataPipe):
    """Ranks that are seeded alike agree on the order, and each takes its own part."""

    def __init__(self, rank, permutation):
        self.rank, self.permutation = rank, permutation

    def __iter__(self):
        yield from self.permutation()[self.rank :: 2]


PERMUTATIONS = [lambda: random.sample(range(100), 100), lambda: np.random.permutation(100).tolist()]


@pytest.mark.parametrize("permutation", PERMUTATIONS)
@pytest.mark.parametrize("seed", [None, 3])
def test_a_users_pipe_draws_from_the_generators_that_the_user_has_seeded(permutation, seed):
    def two_epochs(make):
        random.seed(0), np.random.seed(0)
        loader = make(Share(0, permutation).map(abs))
        return flat(loader), flat(loader), random.random(), np.random.rand()

    assert two_epochs(lambda pipe: DataLoader(pipe, seed=seed)) == two_epochs(StockLoader)


def test_such_draws_resume_although_the_loop_draws_too():
    class Noise(IterDataPipe):
        def __iter__(self):
            return (random.random() for _ in range(2000))

    def run(loader, count=None):
        return [(float(item), random.random()) for item in itertools.islice(loader, count)]

    random.seed(0)
    items, in_loop = zip(*run(DataLoader(Noise())), strict=True)
    random.seed(0)
    first, second = DataLoader(Noise()), DataLoader(Noise())
    head = run(first, 700)
    second.load_state_dict(through_json(first.state_dict()))
    assert tuple(item for item, _ in head + run(second)) == items
    assert len(set(items) & set(in_loop)) < 5


def test_a_pipe_that_shuffles_nothing_leaves_torchs_generator_alone():
    before = torch.get_rng_state()
    assert list(Unique(repeats()).map(abs)) == list(range(20))
    assert torch.get_rng_state().equal(before)


def test_a_pipe_that_shards_itself_may_shuffle_its_share_in_any_way():
    class Shards(IterDataPipe):
        def __iter__(self):
            worker = get_worker_info()
            share = list(range(60)) if worker is None else list(range(worker.id, 60, worker.num_workers))
            random.SystemRandom().shuffle(share)
            yield from share

    assert sorted(flat(StockLoader(Shards().map(abs), num_workers=2))) == list(range(60))


@pytest.mark.parametrize("step", [lambda p: p, lambda p: p.prefetch()])
def test_a_split_after_a_random_filter_is_the_same_wherever_it_is_read(step):
    kept = step(numbers(600).filter(lambda _: random.random() < 0.5))
    train, valid = kept.random_split({"train": 1, "valid": 1}, 0, total_length=600)
    assert flat(DataLoader(train)) == list(train) == flat(StockLoader(train))
    assert not set(train) & set(valid)


JOB = """
    import itertools, json, random, sys, torch
    import torch.distributed as dist
    import torch.utils.data.datapipes.iter as theirs
    from feedline import DataLoader
    from feedline.datapipes import IterDataPipe
    from feedline.datapipes.iter import IterableWrapper, Mapper, SampleMultiplexer
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    numbers = lambda *bounds: IterableWrapper(range(*bounds))
    Stock = torch.utils.data.DataLoader

    class Seeded(IterDataPipe):
        def __iter__(self):
            yield from random.sample(range(100), 100)[rank::2]

    class Told(IterDataPipe):
        def apply_sharding(self, total, number):
            self.share = range(number, 100, total)
        def __iter__(self):
            yield from self.share

    class Noise(IterDataPipe):
        def __iter__(self):
            return (random.getrandbits(60) for _ in range(50))

    def run(loader):
        random.seed(0), torch.manual_seed(rank)
        return [int(item) for item in loader]

    results = {"noise": run(Stock(Noise(), num_workers=2))}
    by_hand = numbers(100).shuffle().enumerate().filter(lambda pair: pair[0] % 2 == rank).map(lambda pair: pair[1])
    for name, kind in (("ours", DataLoader), ("torch", Stock)):
        results[f"seeded alike, {name}"] = run(kind(Seeded().map(abs)))
        results[f"divided by hand, {name}"] = run(kind(by_hand))
        results[f"own apply_sharding, {name}"] = run(kind(Told().map(abs), num_workers=2))
        inside = theirs.IterableWrapper(range(100)).shuffle().sharding_filter()
        results[f"torch's pipe inside, {name}"] = run(kind(Mapper(inside, abs), num_workers=2))

    cached = numbers(100).shuffle().in_memory_cache()
    random.seed(0), torch.manual_seed(rank), list(DataLoader(cached, seed=rank))
    results["cached before"] = run(DataLoader(cached.sharding_filter()))

    mixed = SampleMultiplexer({numbers(50): 1, numbers(50, 100): 1}, seed=0).filter(lambda _: True)
    loader = DataLoader(mixed.sharding_filter())
    for _ in range(2):
        list(itertools.islice(loader, None if rank else 3))
    results["drifted"] = run(loader)
    json.dump(results, open(f"{sys.argv[1]}/{rank}", "w"))
    dist.destroy_process_group()
"""


def test_two_ranks_share_no_item_however_the_pipe_is_divided(tmp_path):
    run_ranks(tmp_path, JOB, tmp_path)
    first, second = (json.loads((tmp_path / str(rank)).read_text()) for rank in range(2))
    assert len({*first.pop("noise"), *second["noise"]}) == 100
    assert [name for name in first if sorted(first[name] + second[name]) != list(range(100))] == []


@both
def test_a_pipe_of_torchs_inside_ours_obeys_the_shuffle_switch(loader):
    assert flat(loader(IterableWrapper(theirs.IterableWrapper(range(30)).shuffle()), shuffle=False)) == list(range(30))


@hosts
def test_a_pipe_with_next_to_no_weight_still_comes_to_its_end(host):
    mixed = SampleMultiplexer({numbers(50): 1, numbers(50).map(lambda n: n + 50): 1e-9})
    assert list(host(mixed)) == list(range(100))
