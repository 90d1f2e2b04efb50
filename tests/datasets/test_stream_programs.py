"""Streams in whole programs: splits, evaluation passes, shared objects, and the states of both kinds."""

import itertools
import random

import pytest
import torch
from helpers import through_json
from torchdata.stateful_dataloader import StatefulDataLoader as TorchdataLoader

from feedline import DataLoader
from feedline.datasets import Dataset, Features, IterableDataset, Value, concatenate_datasets, interleave_datasets
from feedline.datasets.distributed import split_dataset_by_node

StockLoader = torch.utils.data.DataLoader


def numbers(stop=60, start=0, shards=3):
    return Dataset.from_dict({"id": range(start, stop)}).to_iterable_dataset(shards)


def generated():
    return IterableDataset.from_generator(
        lambda starts: ({"id": starts[0] + n} for n in range(20)), gen_kwargs={"starts": [0, 20, 40]}
    )


def ids(batches):
    return [value for batch in batches for value in torch.as_tensor(batch["id"]).reshape(-1).tolist()]


def in_epoch(stream, epoch):
    stream = stream.skip(0)
    stream.set_epoch(epoch)
    return ids(stream)


@pytest.mark.parametrize("make", [numbers, generated])
def test_take_and_skip_stay_apart_in_every_epoch_and_lap(make):
    stream = make().shuffle(0, buffer_size=8).map(dict)
    train, held_out = DataLoader(stream.skip(10), 4), DataLoader(stream.take(10), 4)
    orders, kept = [ids(train) for _ in range(3)], sorted(ids(held_out))
    assert [sorted(order + kept) for order in orders] == [list(range(60))] * 3
    assert (len(set(map(tuple, orders))), sorted(ids(held_out))) == (3, kept)
    assert sorted(ids(stream.take(10).repeat(2))) == sorted(kept * 2)


def test_take_and_skip_of_a_mix_stay_apart():
    mixed = interleave_datasets([numbers(), numbers(160, 100)], [0.5, 0.5], seed=0)
    assert all(in_epoch(mixed.take(20), epoch) + in_epoch(mixed.skip(20), 5) == ids(mixed) for epoch in range(3))


def test_take_of_an_endless_stream_draws_anew():
    loader = DataLoader(numbers().shuffle(0).repeat(None).take(10), 5)
    assert set(ids(loader)) != set(ids(loader))


def test_a_look_at_a_batch_inside_the_loop_keeps_the_state_and_the_epoch():
    loader, resumed = (DataLoader(numbers().shuffle(0), 10) for _ in range(2))
    seen = []
    for step, batch in enumerate(loader):
        seen += ids([batch])
        if step == 1:
            next(iter(loader))
        if step == 3:
            resumed.load_state_dict(loader.state_dict())
    assert (ids(resumed), loader.epoch, loader.dataset.epoch) == (seen[40:], 1, 0)


def test_an_evaluation_on_the_same_stream_leaves_the_training_order_alone():
    stream = numbers().shuffle(0)
    expected, (train, evaluation) = [in_epoch(stream, n) for n in range(8)], (DataLoader(stream, 20) for _ in range(2))
    for epoch in range(3):
        seen = []
        for batch in train:
            seen += ids([batch])
            list(evaluation)
        next(iter(evaluation))
        assert seen == expected[epoch]
    between = train.state_dict()
    next(iter(train))
    for state, rest in ((train.state_dict(), expected[3][20:]), (between, expected[3])):
        train.load_state_dict(state)
        list(evaluation)
        assert ids(train) == rest
    stream.set_epoch(6)
    list(evaluation)
    assert (ids(train), ids(DataLoader(stream, 20))) == (expected[6], expected[6])


def test_an_unseeded_shuffle_resumes_between_epochs():
    loader, resumed = (DataLoader(numbers().shuffle(), 10, seed=0) for _ in range(2))
    list(loader)
    resumed.load_state_dict(through_json(loader.state_dict()))
    assert ids(resumed) == ids(loader)


@pytest.mark.parametrize("world", [1, 7])
def test_the_streams_own_state_works_under_our_loader(world):
    def make():
        stream = numbers().shuffle(0).map(lambda row: {"id": row["id"] + 100 * random.randrange(99)})
        return split_dataset_by_node(stream, 0, world)

    stream = make()
    points = [(batch, through_json(stream.state_dict())) for batch in DataLoader(stream, 4)]
    for cut, (_, state) in enumerate(points, 1):
        alone, loaded, rest = make(), make(), [batch for batch, _ in points[cut:]]
        alone.load_state_dict(state)
        loaded.load_state_dict(state)
        assert ids(alone) == ids(rest)
        assert [ids([batch]) for batch in DataLoader(loaded, 4)] == [ids([batch]) for batch in rest]


def test_a_state_of_the_whole_stream_is_refused_by_torchs_workers():
    stream = numbers()
    next(iter(stream))
    stream.load_state_dict(stream.state_dict())
    with pytest.raises(ValueError, match="This state belongs to"):
        list(StockLoader(stream, num_workers=2))


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_first_set_epoch_reaches_workers_that_are_running(context):
    stream = numbers().shuffle(0)
    loader = StockLoader(stream, 20, num_workers=1, persistent_workers=True, multiprocessing_context=context)
    assert ids(loader) == in_epoch(stream, 0)
    stream.set_epoch(1)
    assert ids(loader) == in_epoch(stream, 1)


class Laps(torch.utils.data.IterableDataset):
    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        for _ in range(3):
            yield from ({"id": 100 * self.stream.epoch + row["id"]} for row in self.stream)
            self.stream.set_epoch(self.stream.epoch + 1)


def test_a_workers_set_epoch_is_its_own():
    stream = numbers().shuffle(0)
    stream.set_epoch(0)
    expected = [100 * epoch + n for epoch, n in itertools.product(range(3), range(60))]
    assert sorted(ids(StockLoader(Laps(stream), 5, num_workers=2))) == expected


def test_an_endless_rank_stops_when_another_has_run_out(monkeypatch):
    monkeypatch.setattr("feedline.data._feeds.planned.PlannedBatches._all_ranks_have", lambda *_: False)
    assert list(DataLoader(split_dataset_by_node(numbers().repeat(None), 0, 2), 4, stop_together=True)) == []


def test_an_added_column_stays_with_its_rows():
    stream = numbers().add_column("n", list(range(60)))
    for rows in (stream.shuffle(1), split_dataset_by_node(stream, 1, 3), stream.shard(3, 2)):
        assert {row["n"] - row["id"] for row in rows} == {0}
    for name, message in (("id", "already"), ("n", "has 1 values")):
        with pytest.raises(ValueError, match=message):
            list(numbers().add_column(name, [1]))


def test_no_part_of_shard_is_empty():
    joined = concatenate_datasets([numbers(n + 1, n, 1) for n in range(4)])
    assert [ids(joined.shard(2, n)) for n in range(2)] == [[0, 2], [1, 3]]
    with pytest.raises(ValueError, match="has 3 shards"):
        numbers().shard(5, 4)


def test_a_column_is_read_by_its_name():
    stream = numbers(3).map(lambda row: {"meta": {"twice": 2 * row["id"]}})
    assert (list(stream["id"]), list(stream["meta"]["twice"])) == ([0, 1, 2], [0, 2, 4])
    with pytest.raises(TypeError, match="skip and take"):
        stream[0]


def test_features_need_no_filter_to_run_and_may_be_partial():
    assert numbers().repeat(None).filter(lambda row: 1 / 0).column_names == ["id"]
    small = Features({"x": Value("int8")})
    assert list(numbers(1, shards=1).map(lambda row: {"x": 1}, features=small)) == [{"id": 0, "x": 1}]
    sparse = IterableDataset.from_generator(lambda: [{}] * 70 + [{"x": 1}], small)
    assert list(sparse["x"]) == [None] * 70 + [1]
    with pytest.raises(TypeError, match="generator's function"):
        IterableDataset.from_generator(iter([]))


def test_loading_a_state_goes_back_to_its_epoch():
    stream = numbers().shuffle(0)
    rows = iter(stream)
    next(rows)
    state, rest = stream.state_dict(), ids(rows)
    list(DataLoader(stream, 20))
    stream.load_state_dict(state)
    assert ids(stream) == rest
    stream.load_state_dict(state)
    stream.set_epoch(2)
    assert ids(stream) == in_epoch(stream, 2)


def test_torchdatas_late_loading_does_not_undo_set_epoch():
    loader, resumed = (TorchdataLoader(numbers().shuffle(0), 20) for _ in range(2))
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    resumed.dataset.set_epoch(1)
    assert ids(resumed) == in_epoch(loader.dataset, 1)


def test_counting_what_an_endless_generator_has_left_ends(monkeypatch, caplog):
    monkeypatch.setattr("feedline.data._feeds.planned.PlannedBatches._all_ranks_have", lambda *_: False)
    stream = IterableDataset.from_generator(lambda: ({"id": n} for n in itertools.count()))
    loader = DataLoader(split_dataset_by_node(stream, 0, 2), 100, stop_together=True)
    assert (list(loader), loader.left_over, "at least 10100 rows" in caplog.text) == ([], 10_100, True)
