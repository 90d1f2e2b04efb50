"""Streams and downloads from real servers on loopback."""

import gzip
import io
import itertools
import json
import logging
import os
import pickle
import tarfile
import traceback
import zipfile

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import assert_same, photo, run_script
from servers import FileServer, HubServer

from feedline import DataLoader, load_dataset
from feedline.datasets import Dataset, Features, Value
from feedline.datasets.distributed import split_dataset_by_node
from feedline.storage import remote
from feedline.storage.formats import csv_cells, text, webdataset

ROWS = {"id": list(range(3000)), "text": [f"row é {n}" for n in range(3000)]}


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Blocks and ranges are small, so that small files have many."""
    for module, name in (
        (remote, "_RANGE_BYTES"),
        (text, "BLOCK_BYTES"),
        (csv_cells, "BLOCK_BYTES"),
        (webdataset, "_BLOCK_BYTES"),
    ):
        monkeypatch.setattr(module, name, 8 << 10)
    monkeypatch.setattr(remote, "FIRST_PAUSE", 0.001)
    with FileServer(tmp_path) as server:
        yield server


def tar(path, members):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))


def write(path):
    dataset, kind = Dataset.from_dict(ROWS), path.name.split(".")[1]
    if kind == "arrow":
        with pa.ipc.new_stream(path, dataset.data.schema) as writer:
            writer.write_table(dataset.data, 100)
    elif kind == "tar":
        tar(path, [(f"{row['id']}.{name}", str(cell).encode()) for row in dataset for name, cell in row.items()])
    elif kind == "txt":
        path.write_text("\n".join(ROWS["text"]), "utf-16")
    else:
        getattr(dataset, f"to_{kind.removesuffix('l')}")(path, 100)


NAMES = ["a.parquet", "a.jsonl", "a.jsonl.gz", "a.csv", "a.csv.xz", "a.txt", "a.arrow", "a.tar", "a.tar.gz"]


@pytest.mark.parametrize("name", NAMES)
def test_every_format_streams_through_faults_and_resumes(server, tmp_path, cache_folder, monkeypatch, name):
    monkeypatch.setattr(remote, "ATTEMPTS", 20)  # Requests share the faults, so one may draw many in a row.
    write(tmp_path / name)
    server.faults = itertools.cycle([None, 503, "drop", None, "drop", 429, None])
    stream, resumed = (load_dataset(f"{server.url}/{name}", split="train", streaming=True) for _ in range(2))
    rows = iter(stream)
    assert [row["text"] for row in itertools.islice(rows, 2700)] == ROWS["text"][:2700]
    resumed.load_state_dict(stream.state_dict())
    assert [row["text"] for row in resumed] == [row["text"] for row in rows] == ROWS["text"][2700:]
    assert not list(cache_folder.iterdir())
    assert load_dataset(f"{server.url}/{name}", split="train")["text"] == ROWS["text"]


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_a_server_that_ignores_ranges_gives_the_right_bytes(server, tmp_path, name):
    write(tmp_path / name)
    server.ranges = False
    assert [row["text"] for row in load_dataset(f"{server.url}/{name}", split="train", streaming=True)] == ROWS["text"]


def test_failures_are_explained_without_their_secrets(server, tmp_path, caplog):
    write(tmp_path / "a.jsonl")
    url = f"{server.url.replace('//', '//me:SECRET@')}/a.jsonl?signature=SECRET"
    options = {"split": "train", "streaming": True, "storage_options": {"headers": {"X-Key": "SECRET"}}}
    stream, shown = load_dataset("json", data_files=url, **options), []
    for fault, kind in ((503, ConnectionError), (403, PermissionError), (404, FileNotFoundError)):
        server.faults = itertools.repeat(fault)
        with caplog.at_level(logging.INFO), pytest.raises(kind, match=rf"a\.jsonl.*{fault}") as caught:
            list(stream)
        shown += traceback.format_exception(caught.value)
    server.faults = iter(())
    assert "SECRET" not in repr(
        [shown, caplog.text, stream, stream.info, stream.state_dict(), DataLoader(stream).explain()]
    )
    assert "Trying again" in caplog.text
    os.utime(tmp_path / "a.jsonl", (1, 1))
    with pytest.raises(ValueError, match="has changed"):
        list(stream)
    with pytest.raises(ValueError, match="other data"):
        load_dataset("json", data_files=url, **options).load_state_dict(stream.state_dict())


@pytest.mark.parametrize(
    ("name", "first", "late", "message"),
    [
        ("a.csv", "a\n1\n", "2.5\n", "Row 9001 in column 'a' of .*a.csv is '2.5'"),
        ("a.jsonl", '{"a": 1}\n', '{"a": 2.5}\n', "Row 9001 in column 'a' of .*a.jsonl"),
        ("a.jsonl", '{"a": 1}\n', '{"a": 1, "b": 2.5}\n', "column 'b' of .*a.jsonl"),
    ],
)
def test_a_type_that_changes_midway_raises_and_points_to_features(server, tmp_path, name, first, late, message):
    (tmp_path / name).write_text(first + first.splitlines(True)[-1] * 8999 + late)
    with pytest.raises(ValueError, match=f"{message}.*features="):
        list(load_dataset(tmp_path / name, split="train", streaming=True))
    features = Features({column: Value("float64") for column in ("ab" if '"b"' in late else "a")})
    assert 2.5 in list(load_dataset(tmp_path / name, split="train", streaming=True, features=features))[-1].values()


@pytest.fixture
def large(server, tmp_path):
    """Four files of 50 row groups. Most of their bytes are in one column."""
    for number in range(4):
        columns = {"id": np.arange(5000) + 5000 * number, "blob": [os.urandom(500) for _ in range(5000)]}
        pq.write_table(pa.table(columns), tmp_path / f"{number}.parquet", 100, write_statistics=["id"])
    size = sum(file.stat().st_size for file in tmp_path.iterdir())

    def share_read(run, **options):
        server.sent.clear()
        result = run(
            load_dataset(
                "parquet",
                data_files=[f"{server.url}/{n}.parquet" for n in range(4)],
                split="train",
                streaming=True,
                **options,
            )
        )
        return sum(server.sent) / size, result

    return share_read


def test_only_the_columns_and_row_groups_that_are_needed_are_fetched(large):
    for run, options in (
        (lambda d: list(d.remove_columns("blob")), {}),
        (list, {"columns": ["id"]}),
        (list, {"filters": [("id", ">=", 19_900)]}),
    ):
        share, rows = large(run, **options)
        assert (share < 0.05, rows[-1]["id"]) == (True, 19_999)


def test_ranks_read_only_their_part_and_a_resume_only_one_window_again(large):
    share, counts = large(lambda d: [len(list(split_dataset_by_node(d.shuffle(0), rank, 8))) for rank in range(8)])
    assert (share < 1.2, counts) == (True, [2500] * 8)

    def stop(stream):
        loader = DataLoader(stream.shuffle(0), 50)
        return [loader.state_dict() for _ in loader][364]

    def resume(stream):
        loader = DataLoader(stream.shuffle(0), 50)
        loader.load_state_dict(state)
        return len(list(loader))

    state = large(stop)[1]
    share, steps = large(resume)
    assert (share < 0.0875 + 0.05 + 0.02, steps) == (True, 35)  # What is left, a window of ten blocks, and the footers.


def test_a_stream_that_one_rank_has_planned_reads_only_its_own_footers(server, tmp_path):
    for number in range(40):
        pq.write_table(pa.table({"id": range(10 * number, 10 * number + 10)}), tmp_path / f"{number}.parquet", 5)
    urls = [f"{server.url}/{number}.parquet" for number in range(40)]
    planned = pickle.dumps(load_dataset("parquet", data_files=urls, split="train", streaming=True).reshard())
    server.sent.clear()
    assert len(list(DataLoader(split_dataset_by_node(pickle.loads(planned).shuffle(0), 3, 20)))) == 20
    assert len(server.sent) <= 4 + 4 + 4  # Row groups, their footers, and the first file's for the features.


def test_memory_does_not_grow_with_the_shards(tmp_path):
    pq.write_table(pa.table({"x": list(np.random.rand(2000, 200))}), tmp_path / "a.parquet", 500)
    code = """
        import sys, psutil
        from feedline import DataLoader, load_dataset
        stream = load_dataset("parquet", data_files=[sys.argv[1]] * 100, split="train", streaming=True)
        used = [psutil.Process().memory_info().rss for _ in DataLoader(stream.shuffle(0).with_format("torch"), 200)]
        print(max(used) / max(used[:100]))
    """
    assert float(run_script(tmp_path, code, tmp_path / "a.parquet")) < 1.1


def test_webdataset_shards_are_read_as_datasets_reads_them(hf, tmp_path):
    photo(5, 6).save(image := io.BytesIO(), "PNG")
    fields = {"png": image.getvalue(), "cls": b"3", "meta.json": b'{"a": [1]}', "txt": "é".encode()}
    tar(tmp_path / "a.tar", [(f"in/{key}.{name}", data) for key in "abc" for name, data in fields.items()])
    mine, theirs = (
        list(load("webdataset", data_files=str(tmp_path / "a.tar"), split="train", streaming=True))
        for load in (load_dataset, hf.load_dataset)
    )
    assert_same(mine, [{name: row[name] for name in mine[0]} for row in theirs])
    assert mine[0].keys() == theirs[0].keys()
    (tmp_path / "a.tar").write_bytes((tmp_path / "a.tar").read_bytes()[:4096])
    with pytest.raises(ValueError, match=r"a\.tar is cut short"):
        load_dataset(tmp_path / "a.tar")


def test_a_caching_url_serves_later_epochs_from_disk(server, tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"a": 1}\n' * 999))
    options = {"simplecache": {"cache_storage": str(tmp_path / "cache")}}
    stream = load_dataset(
        "json",
        data_files=f"simplecache::{server.url}/a.jsonl.gz",
        split="train",
        streaming=True,
        storage_options=options,
    )
    assert len(list(stream)) == 999
    server.faults = itertools.repeat(404)
    assert len(list(stream)) == 999


@pytest.mark.parametrize("streaming", [False, True])
def test_other_file_systems_and_chains(tmp_path, streaming):
    fsspec.filesystem("memory").pipe("/folder/a.csv", b"a\n1\n")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("in/a.csv", "a\n1\n")
        archive.writestr("b.csv", "a\n2\n")
    for url in ("memory://folder/*", f"zip://in/*.csv::{tmp_path}/a.zip", f"file://{tmp_path}/a.zip"):
        rows = load_dataset("csv", data_files=url, split="train", streaming=streaming)
        assert [row["a"] for row in rows] == ([2, 1] if url.startswith("file") else [1])


CARD = """---
dataset_info:
  features:
  - {name: label, dtype: {class_label: {names: {"0": low, "1": high}}}}
  - {name: ids, sequence: int16}
  - {name: answers, sequence: [{name: start, dtype: int32}]}
  - {name: turns, list: [{name: text, dtype: string}, {name: grid, list: {list: float32, length: 1}}]}
  - {name: pixels, dtype: {array2_d: {shape: [1, 2], dtype: uint8}}}
  - {name: photo, dtype: image}
---
"""


@pytest.mark.parametrize("streaming", [False, True])
def test_the_features_of_the_readme_hold_as_in_datasets(hf, tmp_path, streaming):
    (tmp_path / "README.md").write_text(CARD)
    row = {"label": 1, "ids": [3], "answers": {"start": [4]}, "turns": [{"text": "a", "grid": [[0.5]]}]}
    row |= {"pixels": [[1, 2]], "photo": None}
    (tmp_path / "train.jsonl").write_text(json.dumps(row))
    mine, theirs = (load(str(tmp_path), split="train", streaming=streaming) for load in (load_dataset, hf.load_dataset))
    assert (mine.features, list(mine)) == (Features(theirs.features), [row])


def test_s3(folder, monkeypatch):
    import s3fs
    from moto.server import ThreadedMotoServer

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        options = {
            "key": "dummy",
            "secret": "dummy",
            "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        }
        bucket = s3fs.S3FileSystem(**options)
        bucket.mkdir("bucket")
        bucket.put(str(folder), "bucket/images", recursive=True)
        for name in ("train-0", "train-1", "test-0"):
            with bucket.open(f"bucket/tables/{name}.parquet", "wb") as file:
                Dataset.from_dict(ROWS).to_parquet(file, 500)

        stream = load_dataset(
            "parquet", data_files="s3://bucket/tables/train-*", split="train", streaming=True, storage_options=options
        )
        assert sorted(row["id"] for row in stream.shuffle(0)) == sorted(ROWS["id"] * 2)
        assert load_dataset("s3://bucket/tables", storage_options=options).num_rows == {"train": 6000, "test": 3000}
        for streaming in (True, False):
            images = load_dataset("s3://bucket/images", split="train", streaming=streaming, storage_options=options)
            assert_same(list(images), list(load_dataset(folder, split="train")))
        with pytest.raises(FileNotFoundError, match=r"test-0\.parquet"):
            load_dataset("parquet", data_files="s3://bucket/tables/valid-*", storage_options=options)

        other = s3fs.S3FileSystem(**options, skip_instance_cache=True)
        other.pipe("bucket/lines/0.txt", b"old")
        lines = load_dataset("s3://bucket/lines", split="train", streaming=True, storage_options=options)
        other.pipe({"bucket/lines/0.txt": b"new", "bucket/lines/1.txt": b"more"})
        with pytest.raises(ValueError, match=r"0\.txt has changed"):
            list(lines)
        assert load_dataset("s3://bucket/lines", split="train", storage_options=options)["text"] == ["new", "more"]
    finally:
        server.stop()


HUB = """
    import os, sys, numpy as np, pytest, torch
    import datasets as theirs, feedline.datasets as ours, huggingface_hub
    from PIL import Image
    from feedline.data import DataLoader, StatefulDataLoader
    theirs.config.USE_PARQUET_EXPORT = False
    token = os.environ["HF_TOKEN"]

    def make(m, size):
        features = {"n": m.Value("int32"), "y": m.ClassLabel(names=["a", "b"]), "image": m.Image()}
        features |= {"grid": m.Array2D((1, 2), "int8"), "in": {"ids": m.List(m.Value("int64"))}}
        row = {"y": 1, "image": Image.new("L", (2, 3), 7), "grid": [[1, 2]], "in": {"ids": [1]}}
        return m.Dataset.from_list([row | {"n": n} for n in range(size)], m.Features(features))

    def plain(rows):
        return [row | {"image": np.asarray(row["image"]).tolist()} for row in rows]

    for name, first, second in (("user/a", ours, theirs), ("user/b", theirs, ours)):
        splits = first.DatasetDict(train=make(first, 9), test=make(first, 2))
        splits.push_to_hub(name, num_shards={"train": 3, "test": 1})
        pinned = ours.load_dataset(name, split="train", streaming=True)
        make(second, 5).push_to_hub(name)
        make(second, 4).push_to_hub(name, "small", split="extra")
        assert (pinned.num_shards, len(list(pinned))) == (3, 9)
        for m in (ours, theirs):
            for streaming in (False, True):
                loaded = m.load_dataset(name, streaming=streaming)
                assert [plain(loaded[s]) for s in ("train", "test")] == [plain(make(ours, n)) for n in (5, 2)]
                assert ours.Features(loaded["test"].features) == make(ours, 1).features
                assert len(list(m.load_dataset(name, "small", split="extra", streaming=streaming))) == 4
        files = huggingface_hub.list_repo_files(name, repo_type="dataset")
        assert [file for file in files if "train" in file] == ["data/train-00000-of-00001.parquet"]

    ours.load_dataset("user/b", streaming=True).filter(lambda row: row["n"] < 3).push_to_hub("user/c")
    assert theirs.load_dataset("user/c").num_rows == {"train": 3, "test": 2}
    make(ours, 7).to_iterable_dataset().push_to_hub("user/a", revision="next")
    assert len(ours.load_dataset("user/a", split="train", revision="next")) == 7
    assert len(ours.load_dataset("parquet", data_files="hf://datasets/user/a@next/data/train-*", split="train")) == 7
    assert len(ours.load_dataset("user/a", split="train")) == 5

    ours.Dataset.from_dict({"data": np.random.rand(999)}).push_to_hub("user/secret", private=True, num_shards=4)
    stream = ours.load_dataset("user/secret", streaming=True, split="train")
    assert len(list(torch.utils.data.DataLoader(stream, batch_size=32, num_workers=4))) == 32
    loader = StatefulDataLoader(stream, batch_size=32, num_workers=4)
    batches = iter(loader)
    next(batches)
    state, rest = loader.state_dict(), list(batches)
    loader.load_state_dict(state)
    assert [batch["data"].tolist() for batch in loader] == [batch["data"].tolist() for batch in rest]
    assert token not in repr(state)

    huggingface_hub.create_repo("user/script", repo_type="dataset")
    where = {"path_in_repo": "script.py", "repo_id": "user/script", "repo_type": "dataset"}
    huggingface_hub.upload_file(path_or_fileobj=b"1/0", **where)
    for call, message in [
        (lambda: ours.load_dataset("user/secret", token=False), "private"),
        (lambda: ours.load_dataset("user/nothing"), "neither a local path nor"),
        (lambda: ours.load_dataset("user/a", revision="old"), "'main', 'next'"),
        (lambda: ours.load_dataset("user/a", "big"), "'default', 'small'"),
        (lambda: ours.load_dataset("user/a", split="dev"), "'train', 'test'"),
        (lambda: ours.load_dataset("user/a", data_files="x.csv"), "README.md"),
        (lambda: ours.load_dataset("user/script"), "never run"),
        (lambda: ours.Dataset.from_dict({"z": [1]}).push_to_hub("user/a", split="dev"), "features"),
        (lambda: make(ours, 1).push_to_hub("user/a", private=True), "is public"),
    ]:
        with pytest.raises((FileNotFoundError, ValueError), match=message):
            call()
    print("done")
"""


def test_the_hub_in_both_directions(tmp_path):
    with HubServer() as hub:
        settings = {"HF_ENDPOINT": hub.url, "HF_TOKEN": hub.TOKEN, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        assert run_script(tmp_path, HUB, HF_HUB_DISABLE_XET="1", **settings).endswith("done\n")
        card = hub.repos["user/a"]["commits"][hub.repos["user/a"]["refs"]["main"]]["README.md"].decode()
    assert json.dumps(card).count("num_examples") == 3
