"""Habits from `datasets`: a second shuffle, a `take` for each epoch, a look before resuming, and edits to a row."""

import itertools

import datasets
import numpy as np
import pytest
from helpers import through_json
from torchdata.stateful_dataloader import StatefulDataLoader as TorchdataLoader

from feedline import DataLoader
from feedline.datasets import Dataset, concatenate_datasets, interleave_datasets
from feedline.datasets.distributed import split_dataset_by_node

ALL = list(range(60))


def numbers():
    return Dataset.from_dict({"id": ALL}).to_iterable_dataset(3)


def ids(batches):
    return [value for batch in batches for value in np.reshape(np.asarray(batch["id"]), -1).tolist()]


def in_epoch(stream, epoch):
    stream.set_epoch(epoch)
    return stream


@pytest.mark.parametrize("seeds", [(None, "n"), ("n", None), (None, "n", 5), (None, 5, "n")])
def test_each_seed_counts_beside_an_unseeded_shuffle(seeds):
    def order(number):
        np.random.seed(0)
        stream = numbers()
        for seed in seeds:
            stream = stream.shuffle(number if seed == "n" else seed)
        return tuple(ids(stream))

    assert len({order(number) for number in (0, 1, 2, 0)}) == 3


@pytest.mark.parametrize(
    "make",
    [
        lambda: numbers().shuffle(0),
        lambda: numbers().shuffle().map(dict, batched=True),
        lambda: interleave_datasets([numbers(), numbers().skip(30)], [0.5, 0.5], seed=0),
    ],
)
@pytest.mark.parametrize(("verb", "part"), [("take", slice(20)), ("skip", slice(20, None))])
def test_a_lone_take_or_skip_follows_set_epoch(make, verb, part):
    stream = make()
    side = getattr(stream, verb)(20)
    for epoch in range(3):
        assert ids(in_epoch(side, epoch)) == ids(in_epoch(stream, epoch))[part]


def test_later_passes_and_laps_only_reorder_a_lone_take():
    stream = in_epoch(numbers().shuffle(0), 2)
    rows, loader = ids(stream)[:20], DataLoader(stream.take(20), 5)
    orders = [ids(loader) for _ in range(3)]
    assert (len(set(map(tuple, orders))), [sorted(order) for order in orders]) == (3, [sorted(rows)] * 3)
    assert sorted(ids(stream.take(20).repeat(2))) == sorted(rows * 2)


def test_both_sides_of_one_stream_stay_apart_under_set_epoch():
    stream = numbers()
    held_out, training = stream.shuffle(0).take(20), concatenate_datasets([stream.shuffle(0).skip(20)])
    assert sorted(ids(in_epoch(held_out, 1)) + ids(in_epoch(training, 2))) == ALL


def test_ranks_agree_though_only_one_makes_the_other_side():
    streams = [numbers().shuffle(0) for _ in range(2)]
    rows = ids(streams[0].take(20))
    for rank, stream in enumerate(streams):
        rows += ids(in_epoch(split_dataset_by_node(stream.skip(20), rank, 2), 1))
    assert sorted(rows) == ALL


@pytest.mark.parametrize("wrap", [lambda stream: stream, lambda stream: DataLoader(stream, None)])
@pytest.mark.parametrize(("saved_both", "loaded_both"), list(itertools.product([False, True], repeat=2)))
def test_a_resumed_skip_keeps_its_rows_or_raises(wrap, saved_both, loaded_both):
    def start(both):
        stream = numbers().shuffle(0)
        if both:
            stream.take(20)
        training = in_epoch(stream.skip(20), 3)
        return training, wrap(training)

    (first, source), (second, resumed) = start(saved_both), start(loaded_both)
    rows = iter(source)
    next(rows)
    resumed.load_state_dict(through_json(source.state_dict()))
    if loaded_both and not saved_both:
        with pytest.raises(ValueError, match="would overlap"):
            ids(resumed)
    else:
        assert ids(resumed) == ids(rows)
        assert ids(in_epoch(second, 4)) == ids(in_epoch(first, 4))


def resumed_at(row):
    stream, resumed = numbers(), numbers()
    list(itertools.islice(stream, row))
    resumed.load_state_dict(stream.state_dict())
    return resumed


@pytest.mark.parametrize("look", [iter, lambda stream: next(iter(stream)), lambda stream: next(stream.iter(4))])
@pytest.mark.parametrize("wrap", [lambda stream: stream, lambda stream: DataLoader(stream, 4)])
def test_a_look_leaves_a_loaded_state_for_the_real_pass(look, wrap):
    stream = resumed_at(7)
    look(stream)
    source = wrap(in_epoch(stream, 0))
    assert (ids(source), ids(source)) == (ALL[7:], ALL)


def test_a_resumed_pass_saves_its_own_place_and_allows_new_steps():
    stream, again = resumed_at(7), numbers()
    next(iter(stream))
    again.load_state_dict(stream.state_dict())
    assert (ids(again), ids(stream.take(2)), ids(in_epoch(stream, 1))) == (ALL[8:], [0, 1], ALL)


@pytest.mark.parametrize("workers", [0, 2])
def test_torchdatas_state_at_the_end_of_a_pass_leaves_the_next_whole(workers):
    loader, resumed = (
        TorchdataLoader(numbers(), 7, num_workers=workers, persistent_workers=workers > 0) for _ in range(2)
    )
    list(loader)
    resumed.load_state_dict(loader.state_dict())
    assert sorted(ids(resumed)) == ALL


EDITS = {
    "pop": lambda row: row.pop("a"),
    "assign": lambda row: row.update(a=row["b"]),
    "add": lambda row: row.update(c=row["b"]),
    "reverse": lambda row: row["a"].reverse(),
    "pop and reverse": lambda row: row.pop("a").reverse(),
}
RESULTS = {"row": lambda row: row, "copy": lambda row: row.copy(), "other": lambda row: {"d": row["b"]}}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("result", RESULTS)
def test_edits_to_the_input_of_map_count_as_in_datasets(edit, result):
    def function(row):
        EDITS[edit](row)
        return RESULTS[result](row)

    columns = {"a": [[1, 2], [3, 4]], "b": [[5], [6]]}
    theirs, ours = (kind.from_dict(columns).to_iterable_dataset() for kind in (datasets.Dataset, Dataset))
    for batched, removed in itertools.product([False, True], [None, "a", "b"]):
        how = {"batched": batched, "remove_columns": removed}
        assert list(ours.map(function, **how)) == list(theirs.map(function, **how)), how
