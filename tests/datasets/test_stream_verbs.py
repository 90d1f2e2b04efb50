"""A stream's less common verbs, its conversions, and coroutine functions."""

import asyncio

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import assert_same

from feedline import DataLoader, load_dataset
from feedline.datasets import Dataset, Features, Image, IterableDataset, Value

COLUMNS = {"id": list(range(10)), "text": list("abcdefghij")}


def test_info_has_the_features_and_keeps_edits():
    stream = IterableDataset.from_dict(COLUMNS)
    stream.info.description = "letters"
    narrow = stream.remove_columns("text")
    assert (narrow.info.features, narrow.info.description) == ({"id": Value("int64")}, "letters")
    assert (stream.num_columns, stream.map(dict).info.features, stream.map(dict).num_columns) == (2, None, None)


def test_rows_without_columns_are_still_rows():
    stream = IterableDataset.from_dict(COLUMNS).remove_columns(list(COLUMNS))
    assert list(stream) == [{}] * 10
    assert list(stream.map(lambda _, n: {"id": n}, with_indices=True)["id"]) == COLUMNS["id"]


def test_an_empty_source_has_its_features(tmp_path):
    features = Features({"id": Value("int8")})
    pq.write_table(features.arrow_schema.empty_table(), tmp_path / "none.parquet")
    for stream in (
        IterableDataset.from_parquet(tmp_path / "none.parquet"),
        IterableDataset.from_dict({"id": []}, features),
        IterableDataset.from_generator(list, features),
    ):
        assert (list(stream), stream.shuffle(0).features, stream.to_dataset().features) == ([], features, features)


def test_reshard_makes_a_shard_of_each_row_group(hf, tmp_path):
    pq.write_table(pa.table(COLUMNS), tmp_path / "a.parquet", 3)
    ours, theirs = (
        kind.from_parquet(str(tmp_path / "a.parquet")).map(dict).reshard()
        for kind in (IterableDataset, hf.IterableDataset)
    )
    assert ours.num_shards == theirs.num_shards == 4
    assert [list(ours.shard(2, n)) for n in range(2)] == [list(theirs.shard(2, n)) for n in range(2)]


def test_decoding_can_be_switched_off_and_on(folder):
    stream = load_dataset(folder, split="train", streaming=True)
    plain = stream.decode(False)
    assert (plain.features["image"], set(next(iter(plain))["image"])) == (Image(decode=False), {"bytes", "path"})
    assert_same(list(plain.decode()), list(stream))


@pytest.mark.parametrize("kind", ["csv", "json", "parquet"])
def test_a_stream_is_written_and_read_again(tmp_path, kind):
    stream = IterableDataset.from_dict(COLUMNS, num_shards=3).map(lambda row: {"id": row["id"] + 1})
    getattr(stream, f"to_{kind}")(tmp_path / f"out.{kind}")
    assert list(getattr(IterableDataset, f"from_{kind}")(tmp_path / f"out.{kind}")) == list(stream)


def test_conversions_agree_with_datasets(hf):
    ours, theirs = (kind.from_pandas(pd.DataFrame(COLUMNS)) for kind in (IterableDataset, hf.IterableDataset))
    assert (ours.to_dict(), ours.to_list()) == (theirs.to_dict(), theirs.to_list())
    assert [part["id"] for part in ours.to_dict(4, batched=True)] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert ours.to_pandas().to_dict("list") == pd.concat(ours.to_pandas(4, True)).to_dict("list") == COLUMNS
    assert IterableDataset.from_list(ours.to_list(), num_shards=2).to_dict() == COLUMNS


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("make", [Dataset.from_dict, IterableDataset.from_dict])
def test_coroutines_run_together_and_keep_their_order(make, batched):
    everyone = asyncio.Barrier(5 if batched else 10)

    async def double(row):
        await asyncio.wait_for(everyone.wait(), 20)
        return {"id": [2 * n for n in row["id"]] if batched else 2 * row["id"]}

    async def small(row):
        return row["id"] < 7

    assert list(make(COLUMNS).map(double, batched=batched, batch_size=2).filter(small)["id"]) == [0, 2, 4, 6]


def test_a_coroutine_runs_on_workers_and_its_error_names_the_row():
    async def invert(row):
        return {"id": 1 // (row["id"] - 4)}

    with pytest.raises(ZeroDivisionError, match="row 4"):
        list(DataLoader(IterableDataset.from_dict(COLUMNS).map(invert), num_workers=2))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_last_line_without_its_break_counts_towards_the_types(tmp_path, encoding):
    (tmp_path / "a.jsonl").write_text('{"n": 1}\n{"n": 2.5}', encoding)
    assert list(load_dataset(tmp_path / "a.jsonl", split="train", streaming=True)) == [{"n": 1.0}, {"n": 2.5}]
