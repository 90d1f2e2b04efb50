"""Which rows a rank or a split gets, pass after pass, and how well a shuffle mixes."""

import itertools
import json
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import through_json
from stored import stream_cases

from feedline import DataLoader, load_dataset
from feedline.datasets import Dataset, IterableDataset, concatenate_datasets, interleave_datasets
from feedline.datasets.distributed import split_dataset_by_node
from feedline.streams.dealing import Dealing


def numbers(stop=120, start=0, shards=4):
    return Dataset.from_dict({"id": range(start, stop)}).to_iterable_dataset(shards)


def generated(shards):
    def rows(starts):
        return ({"id": n} for n in random.sample(range(starts[0], starts[0] + 30), 30))

    return IterableDataset.from_generator(rows, gen_kwargs={"starts": list(range(0, 30 * shards, 30))})


def ids(batches):
    return [value for batch in batches for value in torch.as_tensor(batch["id"]).reshape(-1).tolist()]


def test_ranks_that_stop_with_the_first_never_share_a_row(tmp_path):
    edges = [0, 100, 350, 500, 850]
    for number, (start, stop) in enumerate(itertools.pairwise(edges)):
        (tmp_path / f"{number}.jsonl").write_text("".join(f'{{"id": {n}}}\n' for n in range(start, stop)))
    stream = load_dataset(tmp_path, split="train", streaming=True).shuffle(0, buffer_size=20)
    loaders = [DataLoader(split_dataset_by_node(stream, rank, 2), 10) for rank in range(2)]
    orders = set()
    for _ in range(6):
        first, second = (ids(batches) for batches in zip(*zip(*loaders, strict=False), strict=True))
        assert not set(first) & set(second)
        orders.add(tuple(first + second))
    assert len(orders) == 6


def split(stream, strategy="auto"):
    return lambda rank: split_dataset_by_node(stream().shuffle(0, buffer_size=25), rank, 2, strategy)


SHARES = {
    "lanes": split(numbers),
    "shards": split(lambda: generated(4)),
    "strides": split(lambda: generated(3)),
    "a mix": split(lambda: interleave_datasets([numbers(), numbers(300, 200)], [0.5, 0.5], 1), "examples"),
    "a concatenation": split(
        lambda: concatenate_datasets([numbers(), generated(2).map(lambda r: {"id": r["id"] + 500})])
    ),
    "a random filter": split(lambda: numbers().filter(lambda _: random.random() < 0.7), "examples"),
    "batches": split(lambda: numbers(shards=3).map(dict, batched=True, batch_size=4)),
    "a skip": lambda rank: split_dataset_by_node(numbers().shuffle(0).skip(10), rank, 2),
    "dealt": lambda rank: generated(3).shuffle(0, buffer_size=25).dealt(Dealing(rank, 2, 4, False, False)),
    "the user's filter": lambda rank: numbers().shuffle(0).filter(lambda _, n: n % 2 == rank, with_indices=True),
    "the user's batches": lambda rank: numbers().shuffle(0).map(lambda b: {"id": b["id"][rank::2]}, batched=True),
}


@pytest.mark.parametrize("name", SHARES)
def test_only_the_epoch_decides_a_ranks_rows(name, monkeypatch):
    def make(rank):
        return DataLoader(SHARES[name](rank).map(lambda row: {"noise": random.random()}), 4, seed=0)

    monkeypatch.setenv("WORLD_SIZE", "2")
    shares = []
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        loader = make(rank)
        passes = [list(loader) for _ in range(3)]
        orders = list(map(ids, passes))
        assert sorted(orders[0]) == sorted(orders[1]) == sorted(orders[2])
        assert len({tuple(order[:12]) for order in orders}) == len({each[0]["noise"][0].item() for each in passes}) == 3
        shares.append(set(orders[0]))

        batches = iter(loader)
        next(batches), next(batches)
        resumed, alone = make(rank), make(rank).dataset
        resumed.load_state_dict(through_json(loader.state_dict()))
        alone.load_state_dict(through_json(loader.dataset.state_dict()))
        assert ids(resumed) == ids(alone) == ids(batches)
        loader.dataset.set_epoch(1)
        assert (set(ids(loader)) != shares[-1]) or name in ("shards", "batches")  # These may be dealt as before.
    assert not shares[0] & shares[1]


def test_a_reshuffle_moves_rows_through_the_whole_lane():
    loader = DataLoader(split_dataset_by_node(numbers(4000).shuffle(0, buffer_size=10), 0, 2), 100)
    first, second = (set(ids(loader)[:250]) for _ in range(2))
    assert len(first & second) < 100


@pytest.mark.parametrize("worlds", [(2, 3, 1), (1, 2, 4)])
def test_a_reshuffled_pass_resumes_on_other_ranks(worlds):
    stream, seen, state = numbers().shuffle(0, buffer_size=7), [], None
    for world, steps in zip(worlds, (3, 2, None), strict=True):
        loaders = [DataLoader(split_dataset_by_node(stream, rank, world), 4) for rank in range(world)]
        for loader in loaders:
            list(loader) if state is None else loader.load_state_dict(state)
            seen += ids(itertools.islice(loader, steps))
        state = through_json(loaders[-1].state_dict())
    assert sorted(seen) == list(range(120))


def test_a_filter_by_index_keeps_its_rows_in_a_lone_process_too():
    loader = DataLoader(numbers().shuffle(0).filter(lambda _, n: n % 10 > 0, with_indices=True), 8)
    assert sorted(ids(loader)) == sorted(ids(loader))


def held_out_and_training():
    stream = numbers(500).shuffle()
    return stream.take(100), stream.skip(100)


@pytest.mark.parametrize("validates_first", [False, True])
@pytest.mark.parametrize("wrap", [lambda stream: stream, lambda stream: DataLoader(stream, None)])
def test_an_unseeded_split_stays_apart_after_a_restart(wrap, validates_first):
    held_out, training = held_out_and_training()
    before, source = ids(held_out), wrap(training)
    seen = ids(itertools.islice(source, 50))
    np.random.seed(1)
    held_out, training = held_out_and_training()
    resumed = wrap(training)
    assert not validates_first or ids(held_out) == before
    resumed.load_state_dict(through_json(source.state_dict()))
    assert (ids(held_out), sorted(before + seen + ids(resumed))) == (before, list(range(500)))


def test_a_part_that_was_read_before_the_other_was_made_follows_the_state_or_refuses_it():
    def start():
        stream = numbers(500).shuffle()
        held_out = ids(stream.take(100))
        return held_out, stream.skip(100)

    before, training = start()
    state = training.state_dict()
    held_out, training = held_out_and_training()
    training.load_state_dict(state)
    assert ids(held_out) == before
    with pytest.raises(ValueError, match="give the shuffle a seed"):
        start()[1].load_state_dict(state)


def test_each_unseeded_shuffle_has_its_own_seed():
    stream = numbers(500)
    assert ids(stream.shuffle().take(9)) != ids(stream.shuffle().take(9))
    shuffled = stream.shuffle()
    assert ids(shuffled.shuffle()) != ids(shuffled)
    held_out, training = shuffled.take(100), shuffled.skip(100)
    joined = concatenate_datasets([numbers(600, 500).shuffle(), training])
    assert sorted(ids(joined) + ids(held_out)) == list(range(600))


@pytest.fixture(scope="module")
def classes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classes")
    for number in range(40):
        pq.write_table(pa.table({"id": [number] * 1000}), folder / f"{number:02}.parquet")
    return load_dataset(folder, split="train", streaming=True)


@pytest.mark.parametrize(
    ("make", "least"),
    [
        (lambda stream: stream, 11.7),
        (lambda stream: stream.repeat(2), 11.7),
        (lambda stream: stream.map(dict, batched=True), 9.9),
        (lambda stream: concatenate_datasets([stream.shard(40, n) for n in range(40)]), 9.9),
        (lambda stream: interleave_datasets([stream.shard(2, n) for n in range(2)]), 20),
    ],
)
def test_a_shuffle_mixes_files_of_one_class_each(classes, make, least):
    assert np.mean([len(set(batch["id"])) for batch in make(classes).shuffle(0).iter(256)]) >= least


@pytest.mark.parametrize("name", stream_cases.STATES)
def test_a_state_of_the_first_release_goes_on_in_its_order(name, tmp_path):
    saved = json.loads((Path(stream_cases.__file__).parent / "0.1" / f"{name}.json").read_text())
    source = stream_cases.STATES[name](tmp_path)
    source.load_state_dict(saved["state"])
    rest = stream_cases.plain(list(itertools.islice(source, 1)))
    state = through_json(source.state_dict())
    again = stream_cases.STATES[name](tmp_path)
    again.load_state_dict(state)
    assert rest + stream_cases.plain(list(again)) == saved["rest"]
