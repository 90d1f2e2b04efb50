"""Streams: their verbs, every loader, resume, and ranks."""

import itertools
import json
import multiprocessing
import os
import random
import signal
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import assert_resumes_at_every_step, assert_same, photo, run_ranks, through_json
from hypothesis import given, settings
from hypothesis import strategies as st
from torchdata.stateful_dataloader import StatefulDataLoader as TorchdataLoader

import feedline.datasets as ours
from feedline import DataLoader, load_dataset
from feedline.datasets import Dataset, Features, IterableDataset, Value, concatenate_datasets, interleave_datasets
from feedline.datasets._table.selection import STRATEGIES
from feedline.datasets.distributed import split_dataset_by_node
from feedline.vision import transforms as t

StockLoader = torch.utils.data.DataLoader


def rows(start, stop):
    return {"id": list(range(start, stop)), "ids": [[n] * (n % 3 + 1) for n in range(start, stop)]}


def write(folder, sizes, kind="parquet", group=4):
    folder.mkdir(exist_ok=True)
    edges = list(itertools.accumulate(sizes, initial=0))
    for number, (start, stop) in enumerate(itertools.pairwise(edges)):
        if kind == "parquet":
            pq.write_table(pa.table(rows(start, stop)), folder / f"{number:03}.parquet", group)
        else:
            Dataset.from_dict(rows(start, stop)).to_json(folder / f"{number:03}.jsonl")
    return lambda: load_dataset(folder, split="train", streaming=True)


def generate(spans):
    for start, stop in spans:
        yield from Dataset.from_dict(rows(start, stop))


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The ids from 0 to 59, in three shards."""
    root = tmp_path_factory.mktemp("sources")
    return {
        "parquet": write(root / "parquet", [31, 9, 20]),
        "json": write(root / "json", [31, 9, 20], "json"),
        "table": lambda: Dataset.from_dict(rows(0, 60)).to_iterable_dataset(3),
        "generator": lambda: IterableDataset.from_generator(
            generate, gen_kwargs={"spans": [(0, 31), (31, 40), (40, 60)]}
        ),
    }


KINDS = ["parquet", "json", "table", "generator"]


def ids(batches):
    return [value for batch in batches for value in np.ravel(batch["id"]).tolist()]


PLAIN = {
    "map": lambda m, d, k: d.map(lambda row, i: {"id": row["id"] + i, "ids": [k, *row["ids"]]}, with_indices=True),
    "grow": lambda m, d, k: d.map(
        lambda b: {name: b[name] + b[name][:1] for name in b}, batched=True, batch_size=k + 2
    ),
    "filter": lambda m, d, k: d.filter(lambda row: row["id"] % (k + 2) != 1),
    "take": lambda m, d, k: d.take(25 + k),
    "skip": lambda m, d, k: d.skip(k),
    "repeat": lambda m, d, k: d.take(20).repeat(2),
    "columns": lambda m, d, k: d.rename_column("id", "x").select_columns(["x", "ids"]).rename_columns({"x": "id"}),
    "concatenate": lambda m, d, k: m.concatenate_datasets([d.take(k + 1), d]),
}
RANDOM = {
    "shuffle": lambda m, d, k: d.shuffle(k, buffer_size=2 * k + 1),
    "noise": lambda m, d, k: d.map(lambda row: {"ids": [random.randrange(99), np.random.randint(99), *row["ids"]]}),
    "mix": lambda m, d, k: m.interleave_datasets(
        [d, d.take(9)], [0.6, 0.4] if k % 2 else None, k, stopping_strategy=STRATEGIES[k % 3]
    ),
    "pack": lambda m, d, k: d.pack(k % 3 + 2, "ids", drop_last=k > 4).map(lambda row: {"id": row["ids"][0]}),
    "batch": lambda m, d, k: d.batch(2).map(lambda row: {"id": row["id"][0], "ids": row["ids"][-1]}),
}


def chains(verbs):
    return st.lists(st.tuples(st.sampled_from(list(verbs)), st.integers(0, 9)), max_size=4)


def build(module, dataset, chain):
    for name, k in chain:
        dataset = (PLAIN | RANDOM)[name](module, dataset, k)
    return dataset


@settings(max_examples=60)
@given(st.sampled_from(KINDS), chains(PLAIN))
def test_any_chain_of_verbs_agrees_with_datasets(hf, sources, kind, chain):
    theirs = hf.IterableDataset.from_generator(lambda: iter(Dataset.from_dict(rows(0, 60)).to_list()))
    assert list(build(ours, sources[kind](), chain)) == list(build(hf, theirs, chain))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("probabilities", [None, [0.2, 0.5, 0.3]])
def test_mixing_agrees_with_datasets(hf, probabilities, strategy):
    def mixed(m):
        streams = [
            m.Dataset.from_dict(rows(*span)).to_iterable_dataset() for span in ((0, 150), (200, 290), (300, 500))
        ]
        return ids(m.interleave_datasets(streams, probabilities, 3, stopping_strategy=strategy))

    assert mixed(ours) == mixed(hf)


@settings(max_examples=60)
@given(
    st.sampled_from(KINDS), chains(PLAIN | RANDOM | {"shuffle": None}), st.sampled_from([None, 1, 5]), st.integers(1, 3)
)
def test_any_pipeline_resumes_at_every_cut(sources, kind, chain, batch_size, world):
    def make():
        stream = split_dataset_by_node(build(ours, sources[kind](), chain), world - 1, world)
        return DataLoader(stream, batch_size, collate_fn=lambda rows: rows, seed=1)

    loader = make()
    points = [(batch, through_json(loader.state_dict())) for _ in range(2) for batch in loader]
    for cut in range(len(points) // 2):
        resumed = make()
        resumed.load_state_dict(points[cut][1])
        expected = [batch for batch, _ in points[cut + 1 : cut + 4]]
        assert list(itertools.islice(itertools.chain(resumed, resumed), len(expected))) == expected


@pytest.mark.parametrize("workers", [(0, 2), (3, 0)])
@pytest.mark.parametrize("kind", ["parquet", "json"])
def test_a_shuffled_stream_resumes_on_any_worker_count(sources, kind, workers):
    def make(count):
        stream = (
            sources[kind]().shuffle(0, buffer_size=16).map(lambda row: {"noise": torch.rand(())}).remove_columns("ids")
        )
        return DataLoader(stream.with_format("torch"), 4, num_workers=count)

    batches = assert_resumes_at_every_step(
        lambda: make(workers[0]), 30, lambda: make(workers[1]), cuts=[0, 3, 14, 15, 22]
    )
    assert sorted(ids(batches[:15])) == sorted(ids(batches[15:])) == list(range(60))
    assert ids(batches[:15]) != ids(batches[15:])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", [None, 3])
def test_the_datasets_own_state_resumes_in_a_new_object(sources, kind, seed):
    def make():
        return sources[kind]().shuffle(seed, buffer_size=8).map(lambda row: {"noise": random.random()})

    stream = make()
    stream.set_epoch(2)
    points = [(row, through_json(stream.state_dict())) for row in stream]
    for cut in (0, 7, 8, 30, 59):
        resumed = make()
        resumed.load_state_dict(points[cut][1])
        assert list(resumed) == [row for row, _ in points[cut + 1 :]]
        assert len(list(resumed)) == 60


@pytest.mark.parametrize("workers", [0, 2, 4])
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_torchs_and_torchdatas_loaders_give_each_row_once_and_resume(sources, kind, shuffled, workers):
    def stream():
        return (sources[kind]().shuffle(1, buffer_size=9) if shuffled else sources[kind]()).select_columns("id")

    assert sorted(ids(StockLoader(stream(), 4, num_workers=workers))) == list(range(60))
    loader, resumed = (TorchdataLoader(stream(), 4, num_workers=workers) for _ in range(2))
    batches = iter(loader)
    for _ in range(5):
        next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert ids(resumed) == ids(batches)


def test_set_epoch_reaches_torchs_persistent_workers(sources):
    stream = sources["parquet"]().select_columns("id").shuffle(0)
    loader, orders = StockLoader(stream, num_workers=1, persistent_workers=True), []
    for epoch in (0, 1, 0):
        stream.set_epoch(epoch)
        orders.append(ids(loader))
    assert orders[0] == orders[2] != orders[1]


def test_one_file_keeps_all_workers_busy_and_survives_their_deaths(tmp_path):
    def slow(row):
        time.sleep(0.001)
        return {"pid": os.getpid(), "noise": random.random()}

    stream = write(tmp_path, [400], group=400)().select_columns("id").map(slow)
    batches, expected = [], list(DataLoader(stream, 8, seed=0))
    stream.set_epoch(0)
    for step, batch in enumerate(DataLoader(stream, 8, num_workers=4, seed=0)):
        batches.append(batch)
        if step == 25:
            assert len({pid for batch in batches for pid in batch["pid"].tolist()}) == 4
            os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)
    assert_same(*([(batch["id"], batch["noise"]) for batch in run] for run in (batches, expected)))
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_names_its_row_and_comes_after_the_rows_before_it(sources, workers):
    seen = []
    with pytest.raises(ZeroDivisionError, match="row 40"):
        for batch in DataLoader(
            sources["parquet"]().map(lambda row: {"ids": 1 // (row["id"] - 40)}), 4, num_workers=workers
        ):
            seen += batch["id"].tolist()
    assert (seen, multiprocessing.active_children()) == (list(range(40)), [])


def test_a_lambda_runs_under_spawn(sources):
    stream = sources["parquet"]().map(lambda row: {"id": -row["id"]}, remove_columns="ids")
    assert ids(DataLoader(stream, 7, num_workers=1, multiprocessing_context="spawn")) == list(range(0, -60, -1))


def test_formats_features_and_batches(sources):
    stream = sources["parquet"]()
    assert (stream.num_shards, stream.column_names, stream.features["id"]) == (3, ["id", "ids"], Value("int64"))
    assert (stream.map(dict).features, stream.cast_column("id", Value("int8")).skip(99).features["id"]) == (
        None,
        Value("int8"),
    )
    assert ids(stream.shard(2, 1)) == list(range(40, 60))
    assert list(stream.add_column("n", range(100, 160)).remove_columns("ids").batch(50))[1] == {
        "id": [*range(50, 60)],
        "n": [*range(150, 160)],
    }
    made = stream.map(lambda row: {"ids": [1, 2], "t": torch.ones(2, dtype=torch.half), "image": photo(3, 4)})
    assert isinstance(next(iter(made))["t"], torch.Tensor)
    batch = next(made.with_format("torch").iter(5))
    assert [(v.shape, v.dtype) for v in batch.values()] == [
        ((5,), torch.long),
        ((5, 2), torch.long),
        ((5, 2), torch.half),
        ((5, 3, 3, 4), torch.uint8),
    ]
    assert_same(
        next(iter(DataLoader(stream.select_columns("id").with_format("numpy"), 2))), {"id": torch.tensor([0, 1])}
    )
    assert stream.with_format("arrow").map(lambda table: table.select(["id"]), batched=True).with_format("pandas").take(
        1
    ).iter(9).__next__().shape == (1, 1)
    joined = concatenate_datasets([stream.select_columns("id").take(1), stream.select_columns("ids").take(1)])
    assert list(joined) == [{"id": 0, "ids": None}, {"id": None, "ids": [0]}]
    assert list(concatenate_datasets([stream.select_columns("id"), stream.select_columns("ids")], axis=1)) == list(
        stream
    )
    assert ids(interleave_datasets([stream.take(2).repeat(None), stream.skip(57)])) == [0, 57, 1, 58, 0, 59]


@given(st.lists(st.integers(0, 30), min_size=1, max_size=40), st.integers(1, 20), st.booleans())
def test_packing_keeps_every_token_in_order(lengths, length, drop_last):
    tokens = iter(range(9999))
    sequences = [list(itertools.islice(tokens, size)) for size in lengths]
    stream = Dataset.from_dict(
        {"ids": sequences, "mask": [[1] * size for size in lengths], "text": ["x"] * len(lengths)}
    ).to_iterable_dataset()
    total = sum(lengths) - drop_last * (sum(lengths) % length)
    expected = [list(range(start, min(start + length, total))) for start in range(0, total, length)]
    assert list(stream.pack(length, drop_last=drop_last)) == [{"ids": row, "mask": [1] * len(row)} for row in expected]


def test_a_shuffle_mixes_blocks(tmp_path):
    order = np.array(ids(write(tmp_path, [8000] * 4, group=200)().select_columns("id").shuffle(0, buffer_size=100)))
    assert sorted(order) == list(range(32_000))
    assert np.mean([len(set(batch // 200)) for batch in order.reshape(-1, 64)]) > 9


def test_images_in_a_stream_are_fused_and_the_same_on_threads(folder):
    chain = t.Compose([t.RandomResizedCrop(8), t.ToTensor()])
    stream = load_dataset(folder, split="train", streaming=True).shuffle(0).with_transform({"image": chain})
    loaders = [DataLoader(stream.skip(0), 5, seed=0, num_workers=count) for count in (0, 2)]
    assert "2 threads" in loaders[1].explain()
    assert_same(list(loaders[1]), batches := list(loaders[0]))
    assert (batches[0]["image"].shape, sorted(torch.cat([batch["label"] for batch in batches]).tolist())) == (
        (5, 3, 8, 8),
        sorted([0, 1, 2] * 8),
    )


def ranks(stream, world, batch_size, state=None, **options):
    loaders = [DataLoader(split_dataset_by_node(stream, rank, world), batch_size, **options) for rank in range(world)]
    for loader in loaders:
        loader.load_state_dict(state)
    return loaders


def test_splitting_by_node_follows_the_documented_rule(sources):
    assert [split_dataset_by_node(Dataset.from_dict(rows(0, 10)), rank, 3)["id"][:] for rank in range(3)] == [
        [0, 1, 2, 3],
        [4, 5, 6],
        [7, 8, 9],
    ]
    for kind in ("parquet", "json", "generator"):
        assert ids(split_dataset_by_node(sources[kind](), 1, 3)) == list(range(31, 40))
        assert ids(split_dataset_by_node(sources[kind](), 1, 2)) == list(range(1, 60, 2))
    for make in (
        lambda d: split_dataset_by_node(d.shuffle(), 0, 2),
        lambda d: split_dataset_by_node(d, 0, 2).shuffle(),
    ):
        with pytest.raises(ValueError, match="needs a seed"):
            make(sources["parquet"]())


@settings(max_examples=40)
@given(
    st.sampled_from(KINDS),
    st.lists(st.sampled_from(["shuffle", "filter", "take", "skip", "columns"]), max_size=3),
    st.integers(2, 5),
)
def test_ranks_together_give_each_row_once(sources, kind, names, world):
    stream = build(ours, sources[kind](), [(name, 3) for name in names])
    assert sorted(ids(row for rank in range(world) for row in split_dataset_by_node(stream, rank, world))) == sorted(
        ids(stream)
    )


@pytest.mark.parametrize(("drop_last", "steps", "total"), [(False, 4, 14), (True, 3, 12)])
def test_uneven_shards_give_equal_steps(tmp_path, drop_last, steps, total):
    epochs = [
        list(loader)
        for loader in ranks(write(tmp_path, [9, 4, 1])().select_columns("id").shuffle(0), 2, 2, drop_last=drop_last)
    ]
    assert (list(map(len, epochs)), len(set(ids(epochs[0] + epochs[1])))) == ([steps] * 2, total)


@given(st.integers(5, 60), st.integers(2, 5), st.integers(2, 4), st.booleans())
def test_counts_that_differ_by_one_give_equal_steps_and_every_row(size, world, batch_size, shuffled):
    stream = Dataset.from_dict({"id": range(size)}).to_iterable_dataset()
    epochs = [list(loader) for loader in ranks(stream.shuffle(0) if shuffled else stream, world, batch_size)]
    assert (len(set(map(len, epochs))), sorted(ids(itertools.chain(*epochs)))) == (1, list(range(size)))


@given(st.integers(8, 60), st.integers(2, 4), st.integers(3, 5), st.integers(1, 7), st.booleans())
def test_repeats_and_concatenations_give_equal_steps(size, world, batch_size, times, drop_last):
    stream = Dataset.from_dict({"id": range(size)}).to_iterable_dataset().shuffle(0)
    joined = concatenate_datasets([stream.repeat(times), stream.skip(1)])
    epochs = [list(loader) for loader in ranks(joined, world, batch_size, drop_last=drop_last)]
    assert len(set(map(len, epochs))) == 1
    assert drop_last or sorted(ids(itertools.chain(*epochs))) == sorted(ids(joined))


@settings(max_examples=300)
@given(st.integers(9, 40), st.integers(2, 4), st.lists(st.integers(2, 5), min_size=3, max_size=3), st.data())
def test_steps_stay_equal_when_a_resume_changes_the_batch_size(size, world, batch_sizes, data):
    stream, seen, state = Dataset.from_dict({"id": range(size)}).to_iterable_dataset().shuffle(0), [], None
    for number, batch_size in enumerate(batch_sizes):
        loaders = ranks(stream, world, batch_size, state)
        steps = None if number == 2 else data.draw(st.integers(0, 5))
        taken = [list(itertools.islice(loader, steps)) for loader in loaders]
        assert len(set(map(len, taken))) == 1
        seen += ids(itertools.chain(*taken))
        state = through_json(loaders[data.draw(st.integers(0, world - 1))].state_dict())
        if len(seen) >= size:
            break
    assert sorted(seen) == list(range(size))


@settings(max_examples=60)
@given(st.sampled_from(KINDS), st.integers(9, 60), st.sampled_from([2, 4]), st.integers(2, 4), st.booleans())
def test_one_row_in_so_many_gives_equal_steps_without_counts(sources, kind, kept, world, batch_size, drop_last):
    filtered = sources[kind]().filter(lambda row: row["id"] < kept).shuffle(0).select_columns("id")
    for stream, strategy in ((filtered, "examples"), (sources["json"]().select_columns("id"), "auto")):
        parts = [split_dataset_by_node(stream, rank, world, strategy) for rank in range(world)]
        epochs = [list(DataLoader(part, batch_size, drop_last=drop_last)) for part in parts]
        assert len(set(map(len, epochs))) == 1
        assert drop_last or sorted(ids(itertools.chain(*epochs))) == sorted(ids(stream))


def test_explain_says_when_steps_cannot_be_equal(sources):
    stream = sources["parquet"]().shuffle(0)
    assert "no batch to split" in ranks(stream, 7, 1)[0].explain()
    assert "counts are unknown" in ranks(stream.filter(bool), 2, 4)[0].explain()


@settings(max_examples=200)
@given(
    st.lists(
        st.tuples(st.integers(1, 5), st.integers(2, 4), st.integers(0, 9), st.integers(0, 4)), min_size=2, max_size=4
    )
)
def test_any_ranks_state_resumes_on_any_world_size(sources, stages):
    stream, seen, state = sources["parquet"]().shuffle(0, buffer_size=7).map(lambda row: {"ids": 0}), [], None
    for number, (world, batch_size, steps, saver) in enumerate(stages, 1):
        loaders = ranks(stream, world, batch_size, state)
        taken = [list(itertools.islice(loader, None if number == len(stages) else steps)) for loader in loaders]
        seen += ids(itertools.chain(*taken))
        state = through_json(loaders[saver % world].state_dict())
        if len(seen) >= 60 or len(set(map(len, taken))) > 1:
            break
    assert sorted(seen) == list(range(60))


def test_other_states_belong_to_their_rank_and_their_files(tmp_path):
    stream = write(tmp_path, [9, 4], "json")
    loader = ranks(stream().shuffle(0), 2, 2)[0]
    with pytest.raises(ValueError, match="rank 0 of 2, not to rank 1"):
        ranks(stream().shuffle(0), 2, 2, loader.state_dict())
    states = DataLoader(stream()).state_dict(), stream().state_dict()
    (tmp_path / "001.jsonl").write_text((tmp_path / "001.jsonl").read_text().replace("10", "77"))
    for target, state in zip((DataLoader(stream()), stream()), states, strict=True):
        with pytest.raises(ValueError, match="other data"):
            target.load_state_dict(state)


def test_a_generator_that_does_not_repeat_is_not_skipped_over():
    queue = iter(range(9999))
    stream = IterableDataset.from_generator(lambda: ({"id": n} for n in queue), Features({"id": Value("int64")}))
    next(iter(stream))
    stream.load_state_dict(stream.state_dict())
    with pytest.raises(RuntimeError, match="does not give the same rows"):
        next(iter(stream))


JOB = """
    import json, os, signal, sys
    import torch.distributed as dist
    from feedline import DataLoader, load_dataset
    from feedline.datasets.distributed import split_dataset_by_node
    root, mode = sys.argv[1:]
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    stream = load_dataset(root + "/data", split="train", streaming=True).shuffle(0, buffer_size=16).select_columns("id")
    stream = split_dataset_by_node(stream.filter(lambda row: row["id"] % 7 or row["id"] > 99), rank, 2)
    loader = DataLoader(stream, 4, num_workers=1, stop_together=True)
    if mode == "resume":
        loader.load_state_dict(json.load(open(f"{root}/state{rank}")))
    with open(f"{root}/{'whole' if mode == 'whole' else 'cut'}{rank}", "a", 1) as log:
        for epoch in range(loader.epoch, 2):
            for step, batch in enumerate(loader):
                print(batch["id"].tolist(), file=log)
                if mode == "kill" and step == 9:
                    with open(f"{root}/state{rank}", "w") as file:
                        json.dump(loader.state_dict(), file)
                    dist.barrier()
                    os.kill(os.getpid(), signal.SIGKILL)
            print(json.dumps({"left": loader.left_over}), file=log)
    dist.destroy_process_group()
"""


def test_a_torchrun_job_stops_together_and_resumes_after_a_kill(tmp_path):
    write(tmp_path / "data", [90, 70, 41])
    for mode in ("whole", "kill", "resume"):
        run_ranks(tmp_path, JOB, tmp_path, mode, succeeds=mode != "kill")
    whole, cut = (
        [(tmp_path / f"{name}{rank}").read_text().splitlines() for rank in range(2)] for name in ("whole", "cut")
    )
    assert cut == whole
    assert len(whole[0]) == len(whole[1])
    lines = list(map(json.loads, whole[0] + whole[1]))
    assert sum(line["left"] if isinstance(line, dict) else len(line) for line in lines) == 2 * (201 - 15)


def test_parts_agree_on_a_random_filter_before_take():
    stream = (
        Dataset.from_dict({"id": range(400)}).to_iterable_dataset().filter(lambda _: random.random() < 0.5).take(100)
    )
    by_rank = [row for rank in range(2) for row in split_dataset_by_node(stream, rank, 2)]
    for seen in (ids(StockLoader(stream, 4, num_workers=2)), ids(by_rank)):
        assert len(seen) == len(set(seen)) == 100


def test_a_loaded_state_survives_a_format_and_is_not_lost_to_a_step(sources):
    stream, resumed = sources["parquet"](), sources["parquet"]()
    next(iter(stream))
    resumed.load_state_dict(stream.state_dict())
    assert ids(resumed.with_format("torch")) == list(range(1, 60))
    with pytest.raises(ValueError, match="after the stream's last step"):
        resumed.take(5)
