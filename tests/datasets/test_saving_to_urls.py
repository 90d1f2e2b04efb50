"""Saves and exports to a URL land there, whole or not at all."""

import gzip
import os

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from feedline.datasets import Dataset, DatasetDict, load_from_disk


class Guarded(MemoryFileSystem):
    """It needs a key. Once its `changes_left` are used up it refuses any more, as if the process had been killed."""

    protocol, changes_left = "guarded", float("inf")

    def __init__(self, key):
        super().__init__()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("guarded://"))

    def __getattribute__(self, name):
        if name in ("pipe_file", "cp_file", "rm_file", "rm"):
            Guarded.changes_left -= 1
            if Guarded.changes_left < 0:
                raise InterruptedError
        return super().__getattribute__(name)


fsspec.register_implementation("guarded", Guarded)
KEY = {"storage_options": {"key": "k"}}


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield f"guarded://bucket/{os.urandom(4).hex()}"
    Guarded.changes_left = float("inf")
    assert not list(tmp_path.iterdir())


def splits(number):
    return DatasetDict({name: Dataset.from_dict({"n": [number] * 3}) for name in ("train", f"other{number}")})


def rows(splits):
    return {name: split[:] for name, split in splits.items()}


def test_each_library_opens_what_the_other_has_saved_at_a_url(hf, url):
    splits(1).save_to_disk(url, num_shards={"train": 2}, **KEY)
    assert rows(hf.load_from_disk(url, **KEY)) == rows(load_from_disk(url, **KEY)) == rows(splits(1))
    hf.Dataset.from_dict({"n": [5]}).save_to_disk(f"{url}-theirs", **KEY)
    assert Dataset.load_from_disk(f"{url}-theirs", **KEY)["n"] == [5]


def test_a_save_to_a_url_that_is_cut_short_leaves_the_old_dataset_or_the_new(url):
    found = []
    for changes in range(99):
        splits(1).save_to_disk(url, **KEY)
        Guarded.changes_left = changes
        try:
            splits(2).save_to_disk(url, **KEY)
            break
        except InterruptedError:
            Guarded.changes_left = float("inf")
            found.append([rows(splits(1)), rows(splits(2))].index(rows(load_from_disk(url, **KEY))))
    assert found == sorted(found) and set(found) == {0, 1}
    assert len(Guarded("k").find(url)) == 7


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.parquet", "a.csv.gz", "a.json.xz"])
def test_exports_are_written_at_the_url(url, name):
    kind, dataset = name.split(".")[1], Dataset.from_dict({"n": [1, 2]})
    getattr(dataset, f"to_{kind}")(f"{url}/{name}", **KEY)
    assert getattr(Dataset, f"from_{kind}")(f"{url}/{name}", **KEY)[:] == dataset[:]
    assert [os.path.basename(file) for file in Guarded("k").find(url)] == [name]


def test_a_file_url_is_a_local_path_and_what_cannot_be_written_raises(tmp_path):
    dataset = Dataset.from_dict({"n": [1]})
    dataset.to_csv(f"file://{tmp_path}/a.csv.gz")
    assert gzip.decompress((tmp_path / "a.csv.gz").read_bytes()).split() == [b"n", b"1"]
    with pytest.raises(ValueError, match="Cannot write to http"):
        dataset.save_to_disk("http://127.0.0.1:9/a")
    with pytest.raises(ValueError, match="cannot be a URL"):
        Dataset.from_csv(tmp_path / "a.csv.gz", cache_dir="memory://cache")
