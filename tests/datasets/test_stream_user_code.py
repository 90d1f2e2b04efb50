"""What a stream may not assume of the user's generators and functions."""

import functools
import itertools
import os
import queue
import random
import signal
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import script, through_json
from torch.utils.data import get_worker_info

from feedline import DataLoader
from feedline.datasets import Dataset, Features, IterableDataset, List, Value, concatenate_datasets, interleave_datasets
from feedline.datasets.distributed import split_dataset_by_node

StockLoader = torch.utils.data.DataLoader


def numbers(stop=60, shards=1):
    return Dataset.from_dict({"id": range(stop)}).to_iterable_dataset(shards)


def of_rows(*rows):
    return IterableDataset.from_generator(lambda: iter(rows))


def cells(batches, name="id"):
    return [value for batch in batches for value in torch.as_tensor(batch[name]).reshape(-1).tolist()]


@pytest.mark.parametrize("make", [list, np.array, torch.tensor])
def test_a_buffer_that_is_filled_again_gives_each_value(make):
    def rows():
        buffer = make([0, 0])
        for number in range(90):
            buffer[0], buffer[1] = number, number + 1
            yield {"pair": buffer, "nested": {"pair": buffer}}

    shared = make([0, 0])

    def fill(row):
        shared[0], shared[1] = row["id"], row["id"] + 1
        return {"pair": shared}

    expected = [[number, number + 1] for number in range(90)]
    generated = IterableDataset.from_generator(rows)
    batched = numbers(90).map(
        lambda batch: {"pair": [fill({"id": batch["id"][0]})["pair"]]}, batched=True, batch_size=1
    )
    for stream in (generated, generated.map(lambda row: row["nested"]), numbers(90).map(fill), batched):
        rows_of_one_batch = next(iter(DataLoader(stream, 90, collate_fn=list)))
        assert [list(map(int, row["pair"])) for row in rows_of_one_batch] == expected


class Sharing(torch.utils.data.IterableDataset):
    def __init__(self, share):
        self.share = share

    def __iter__(self):
        return iter(self.share(numbers(8, 2), get_worker_info()))


@pytest.mark.parametrize("loader", [StockLoader, DataLoader])
@pytest.mark.parametrize(
    ("share", "expected"),
    [
        (lambda stream, info: stream.shard(info.num_workers, info.id).map(dict), range(8)),
        (lambda stream, info: split_dataset_by_node(stream, info.id, info.num_workers), range(8)),
        (lambda stream, info: stream.shard(2, 1), range(4, 8)),
        (lambda stream, info: stream, range(8)),
    ],
)
def test_a_share_that_the_user_has_made_for_a_worker_is_not_divided_again(loader, share, expected):
    assert sorted(cells(loader(Sharing(share), num_workers=2))) == list(expected)


def test_a_second_split_divides_the_share_as_datasets_does(hf):
    from datasets.distributed import split_dataset_by_node as theirs

    for shards, outer, inner in itertools.product((1, 6), range(2), range(3)):
        their_stream = hf.Dataset.from_dict({"id": list(range(60))}).to_iterable_dataset(shards)
        ours = split_dataset_by_node(split_dataset_by_node(numbers(60, shards), outer, 2), inner, 3)
        assert cells(ours) == cells(theirs(theirs(their_stream, outer, 2), inner, 3))
    halves = [split_dataset_by_node(numbers(61).shuffle(0), rank, 2).map(dict) for rank in range(2)]
    loaders = [DataLoader(split_dataset_by_node(half, rank, 3), 4) for half in halves for rank in range(3)]
    assert sorted(cells(itertools.chain(*loaders))) == list(range(61))


@pytest.mark.parametrize("loader", [StockLoader, DataLoader])
@pytest.mark.parametrize(
    "rows",
    [
        lambda: ({"id": n} for n in range(get_worker_info().id, 9, get_worker_info().num_workers)),
        lambda: ({"id": n + 100 * get_worker_info().id} for n in range(9)),
        lambda: ({"id": n} for n in random.Random(os.getpid()).sample(range(9), 9)),
        lambda: iter(numbers(9)),
    ],
)
def test_a_generator_with_one_shard_runs_once_and_may_ask_for_its_worker(loader, rows):
    assert sorted(cells(loader(IterableDataset.from_generator(rows), num_workers=2))) == list(range(9))


def test_declared_features_hold_after_an_untyped_step_and_need_no_call():
    features = Features({"id": Value("int8"), "more": List(Value("int8"))})
    for untyped in (of_rows({"id": 1}), numbers(2).skip(1).map(dict)):
        assert untyped.map(lambda row: 1 / 0, features=features).shuffle(0).features == features
        for typed in (untyped.map(dict, features=features), untyped.cast(features)):
            assert (typed.features, list(typed)) == (features, [{"id": 1, "more": None}])
            assert typed.remove_columns("more").batch(2).features == {"id": List(Value("int8"))}


@pytest.mark.parametrize(
    "join", [concatenate_datasets, functools.partial(interleave_datasets, stopping_strategy="all_exhausted")]
)
def test_joined_streams_get_each_others_columns(join):
    wide, narrow = of_rows({"a": 1, "b": 2}), of_rows({"a": 3})
    assert list(join([wide, narrow])) == [{"a": 1, "b": 2}, {"a": 3, "b": None}]
    assert list(join([narrow, wide])) == [{"a": 3, "b": None}, {"a": 1, "b": 2}]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_row_has_only_its_own_keys(workers):
    rows = [{"id": n, "odd": True} if n % 2 else {"id": n} for n in range(40)]
    for stream in (of_rows(*rows), numbers(40).map(lambda row: {"odd": True} if row["id"] % 2 else {})):
        marked = stream.shuffle(0).map(lambda row: {"has": "odd" in row})
        found = itertools.chain(*DataLoader(marked, 8, num_workers=workers, collate_fn=list))
        assert sorted(found, key=lambda row: row["id"]) == [row | {"has": "odd" in row} for row in rows]


def deduplicated(stream):
    seen = set()
    return stream.filter(lambda row: not (row["id"] % 50 in seen or seen.add(row["id"] % 50)))


def deduplicated_in_two_steps(stream):
    seen = {-1}
    return stream.filter(lambda row: row["id"] % 50 not in seen).map(lambda row: seen.add(row["id"] % 50) or {})


def draining(_):
    left = list(range(50))
    return IterableDataset.from_generator(lambda: ({"id": left.pop(0)} for _ in range(len(left))))


@pytest.mark.parametrize("make", [deduplicated, deduplicated_in_two_steps, draining])
def test_state_is_kept_in_one_place_and_starts_over_with_the_workers(make):
    for loader in (DataLoader, StockLoader):
        batches = loader(make(numbers(400)).map(dict).shuffle(0), 7, num_workers=2)
        assert [sorted(cells(batches)) for _ in range(2)] == [list(range(50))] * 2
    parts = [split_dataset_by_node(make(numbers(400)), rank, 3) for rank in range(3)]
    assert sorted(cells(itertools.chain(*parts))) == list(range(50))


def test_state_that_dies_with_its_worker_is_an_error():
    count = itertools.count()
    batches = iter(DataLoader(numbers(2000).map(lambda row: {"id": next(count), "pid": os.getpid()}), num_workers=2))
    os.kill(next(batches)["pid"].item(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match="keeps state, which was lost"):
        list(batches)


def test_explain_says_that_state_is_not_resumed():
    assert "exact resume: no" in DataLoader(deduplicated(numbers())).explain()


@pytest.mark.parametrize(
    "step",
    [
        lambda stream: stream.filter(lambda _, index: index % 10 != 0, with_indices=True),
        lambda stream: stream.map(
            lambda rows: {"id": [1000 * a + b for a, b in itertools.pairwise(rows["id"])]}, batched=True, batch_size=7
        ),
        lambda stream: stream.batch(7).map(lambda row: {"id": sum(row["id"])}),
    ],
)
def test_a_later_shuffle_or_split_leaves_a_step_its_neighbours(step):
    stream = step(numbers(600))
    expected = sorted(cells(stream))
    assert sorted(cells(stream.shuffle(1))) == sorted(cells(StockLoader(stream, num_workers=2))) == expected
    for divided in (stream, stream.shuffle(1)):
        assert sorted(cells(row for rank in range(2) for row in split_dataset_by_node(divided, rank, 2))) == expected


def test_user_code_runs_on_no_row_beyond_a_take_or_a_first_look(tmp_path):
    def visit(row):
        (tmp_path / str(row["id"])).touch()
        return row["id"] % 2 == 1

    stream = numbers(500).filter(visit).map(dict)
    assert (next(iter(stream)), len(os.listdir(tmp_path))) == ({"id": 1}, 2)
    assert (len(list(stream.take(37))), len(os.listdir(tmp_path))) == (37, 74)


def test_a_generator_may_wait_for_the_loop():
    answers = queue.Queue()

    def rows():
        yield {"id": 0}
        for _ in range(99):
            yield {"id": answers.get_nowait()}

    for row in IterableDataset.from_generator(rows).map(dict):
        answers.put(row["id"] + 2)
    assert answers.get_nowait() == 200


def test_a_setting_that_the_loop_changes_reaches_the_batch_after_the_next():
    settings, seen = {"scale": 1}, []
    for step, batch in enumerate(DataLoader(numbers(1300).map(lambda row: {"id": settings["scale"]}), 4)):
        seen.append(batch["id"][0].item())
        settings["scale"] = 2 if step >= 260 else 1
    assert seen.index(2) == 262


def test_steps_that_share_state_see_each_row_in_turn_on_threads():
    loader = DataLoader(
        deduplicated_in_two_steps(numbers(200).map(lambda row: {"id": row["id"] // 4})),
        8,
        num_workers=2,
        executor="threads",
    )
    assert cells(loader) == list(range(50))


def test_a_lap_without_rows_does_not_end_a_repeat():
    count = itertools.count()
    assert cells(numbers(3).filter(lambda _: next(count) >= 3).repeat(2)) == [0, 1, 2]


def test_an_error_comes_after_all_the_rows_before_it():
    def rows():
        yield from ({"id": n} for n in range(41))
        raise ZeroDivisionError

    failing = numbers().map(lambda row: {"x": 1 // (row["id"] - 41)})
    for stream in (failing, IterableDataset.from_generator(rows)):
        seen = []
        with pytest.raises(ZeroDivisionError):
            seen.extend(row["id"] for row in stream.map(dict))
        assert seen == cells(DataLoader(stream.take(41), 4, num_workers=2)) == list(range(41))


@pytest.mark.parametrize(("seed", "draw"), [(random.seed, random.random), (np.random.seed, np.random.random)])
def test_draws_follow_the_generator_that_the_user_has_seeded(seed, draw):
    generated = IterableDataset.from_generator(lambda: ({"x": draw()} for _ in range(70)))
    for stream in (generated, numbers().map(lambda row: {"x": draw()})):
        passes = []
        for number, torch_seed in ((1, 0), (1, 1), (2, 0)):
            seed(number)
            torch.manual_seed(torch_seed)
            passes.append([list(stream["x"]), list(stream["x"])])
        assert passes[0] == passes[1] != passes[2]
        assert passes[0][0] != passes[0][1]
        assert all(one["x"] != other["x"] for one, other in zip(stream, stream, strict=True))


def test_a_look_at_a_stream_leaves_the_users_generators_alone():
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    next(iter(of_rows({"id": 1}).map(dict)))
    assert (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()) == before


def test_ranks_that_are_seeded_alike_may_divide_by_their_own_draws(monkeypatch):
    def rows(rank):
        return ({"id": n} for n in random.sample(range(100), 100)[rank::2])

    monkeypatch.setenv("WORLD_SIZE", "2")
    seen = []
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        random.seed(0)
        torch.manual_seed(rank)
        seen += cells(DataLoader(IterableDataset.from_generator(rows, gen_kwargs={"rank": rank}), 5))
    assert sorted(seen) == list(range(100))


def test_ranks_agree_on_what_is_packed():
    stream = numbers(200).map(lambda row: {"ids": [row["id"]] * random.randint(1, 5)}).pack(1, "ids")
    parts = [cells(split_dataset_by_node(stream, rank, 2, "examples"), "ids") for rank in range(2)]
    merged = list(itertools.chain(*zip(*parts, strict=False)))
    assert merged == sorted(merged)


CHANGED = {
    "pack": lambda stream, size: stream.map(lambda row: {"id": [row["id"]] * size}).pack(8),
    "filter": lambda stream, size: stream.filter(lambda row: size > 2 or row["id"] % 2).map(dict),
    "batches": lambda stream, size: stream.map(lambda rows: {"id": sorted(rows["id"] * size)}, batched=True),
}


@pytest.mark.parametrize("in_loader", [False, True])
@pytest.mark.parametrize("name", CHANGED)
def test_a_resume_with_a_changed_function_loses_nothing(name, in_loader, caplog):
    def make(size):
        stream = CHANGED[name](numbers(2000), size)
        return DataLoader(stream, None) if in_loader else stream

    before, after = make(5), make(2)
    seen = cells(itertools.islice(before, 1100 if name == "filter" else 701))
    after.load_state_dict(through_json(before.state_dict()))
    assert set(seen + cells(after)) >= set(cells(make(2))[:-8])
    assert "To lose none" in caplog.text


def test_a_changed_filter_before_a_skip_is_refused():
    before, after = (numbers(200).filter(lambda row, k=k: row["id"] % k).skip(3) for k in (2, 3))
    list(itertools.islice(before, 30))
    after.load_state_dict(before.state_dict())
    with pytest.raises(RuntimeError, match="filter gives other rows"):
        next(iter(after))


def test_a_state_taken_while_a_batch_is_made_loses_no_row():
    states = []
    stream = numbers().with_transform(lambda rows: states.append(stream.state_dict()) or rows)
    for rows, size in ((iter(stream), 1), (stream.iter(4), 4)):
        list(itertools.islice(rows, 3))
        resumed = numbers()
        resumed.load_state_dict(states[-1])
        assert cells(resumed) == list(range(2 * size, 60))


def test_a_program_ends_in_silence_with_streams_half_read(tmp_path):
    pq.write_table(pa.table({"blob": [np.random.bytes(1000) for _ in range(5000)]}), tmp_path / "a.parquet", 100)
    code = """
        import concurrent.futures.thread, os, sys, threading
        from feedline import load_dataset
        stream = load_dataset(sys.argv[1], split="train", streaming=True)
        rows, later = iter(stream), iter(stream)
        next(rows), next(later)
        os.kept = rows, concurrent.futures.thread
        threading.Thread(target=lambda: (threading.main_thread().join(), print(len(list(later))))).start()
    """
    done = subprocess.run([*script(tmp_path, code), tmp_path / "a.parquet"], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("4999\n", "")
