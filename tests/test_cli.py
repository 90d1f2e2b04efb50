import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import assert_same, photo
from PIL import Image
from servers import FileServer
from typer.testing import CliRunner

from feedline.cli import app
from feedline.datasets import Array2D, Dataset, Features, load_dataset, load_from_disk


def run(*args, code=0):
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "--json" in args else result.stderr if code in (1, 2) else result.stdout


@pytest.fixture
def table(tmp_path):
    (path := tmp_path / "rows.csv").write_text("text,label,score\na,1,nan\n\x1b[2Jb,0,inf\nc,1,2.5\nd,1,1\n")
    return path


@pytest.fixture
def splits(tmp_path):
    for number, name in enumerate(["train/cat/0", "train/cat/1", "train/dog/2", "test/cat/3", "test/dog/4"]):
        (path := tmp_path / "pets" / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
        photo(20, 30, number).save(path)
    return tmp_path / "pets"


def test_the_command_is_installed_and_its_help_needs_no_torch():
    command = Path(sys.executable).with_name("feedline")
    done = subprocess.run([command, "--help"], capture_output=True, text=True, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert all(name in done.stdout for name in ("info", "show", "check", "bench", "convert", "cache"))
    assert "typer" in done.stderr and "torch" not in done.stderr


def test_info(table, splits):
    train = run("info", table, "--json", "--rows", 2)["splits"]["train"]
    assert (train["rows"], list(train["features"])) == (4, ["text", "label", "score"])
    assert train["first_rows"][1] == {"text": "\x1b[2Jb", "label": 0, "score": "inf"}
    assert "\x1b" not in run("info", table)
    assert {name: split["rows"] for name, split in run("info", splits, "--json")["splits"].items()} == {
        "train": 3,
        "test": 2,
    }
    assert list(run("info", splits, "--split", "test", "--json")["splits"]) == ["test"]


def test_info_on_a_url_reads_little(tmp_path):
    Dataset.from_dict({"n": range(2_000_000)}).to_parquet(tmp_path / "n.parquet", batch_size=20_000)
    with FileServer(tmp_path) as server:
        assert run("info", f"{server.url}/n.parquet", "--json")["splits"]["train"]["rows"] == 2_000_000
        assert sum(server.sent) < (tmp_path / "n.parquet").stat().st_size / 3


def test_show(splits, table, tmp_path):
    assert run("show", splits, "-o", tmp_path / "sheet.png", "--json")["images"] == 3
    assert Image.open(tmp_path / "sheet.png").size == (3 * 134 + 6, 158)
    assert "no column of images" in run("show", table, "-o", tmp_path / "sheet.png", code=1)


def test_check_finds_bad_files_and_copies(splits):
    assert run("check", splits, "--json")["classes"]["train"] == {"label": {"cat": 2, "dog": 1}}
    Image.open(splits / "train/cat/1.png").save(splits / "test/cat/copy.bmp")
    shutil.copy(splits / "train/cat/0.png", splits / "train/cat/twin.png")
    (splits / "train/dog/cut.png").write_bytes((splits / "train/dog/2.png").read_bytes()[:200])
    found = run("check", splits, "--json", code=3)
    assert [Path(bad["path"]).name for bad in found["bad"]] == ["cut.png"]
    assert [[Path(each["path"]).name for each in pair] for pair in found["duplicates"]] == [["1.png", "copy.bmp"]]
    assert "cut.png" in run("check", splits, code=3)


def test_check_compares_whole_rows_of_tables(tmp_path):
    (tmp_path / "train.csv").write_text("text,label\na,1\nb,0\n")
    (tmp_path / "test.csv").write_text("text,label\nb,1\na,1\n")
    found = run("check", tmp_path, "--json", code=3)
    assert [[each["row"] for each in pair] for pair in found["duplicates"]] == [[0, 1]]
    assert found["classes"]["test"] == {"label": {"1": 2}}


def test_bench_tries_both_loaders(splits, table, tmp_path):
    table.write_text("a,b\n1,2\n")
    (ragged := tmp_path / "ragged.jsonl").write_text('{"ids": [1]}\n{"ids": [1, 2]}\n')
    for source, work in ((splits, "random crop"), (table, "as tensors"), (ragged, "do not stack")):
        found = run("bench", source, "--seconds", 0, "--size", 8, "--json")
        assert work in found["work"] and found["suggested_workers"] in [rate["workers"] for rate in found["rates"]]
        assert all(rate["torch"] and rate["feedline"] for rate in found["rates"])


@pytest.mark.parametrize(("to", "opener"), [("parquet", load_dataset), ("arrow", load_from_disk)])
def test_convert_holds_the_images_themselves(splits, tmp_path, to, opener):
    before = {name: list(rows) for name, rows in load_dataset(str(splits)).items()}
    assert run("convert", splits, tmp_path / "out", "--to", to, "--shard-size", "3KB", "--json")["splits"]["train"] == {
        "rows": 3,
        "shards": 2,
    }
    assert "not empty" in run("convert", splits, tmp_path / "out", "--to", to, code=1)
    (tmp_path / "out" / "notes.md").write_text("mine")
    run("convert", splits, tmp_path / "out", "--to", to, "--overwrite")
    shutil.rmtree(splits)
    assert_same({name: list(rows) for name, rows in opener(str(tmp_path / "out")).items()}, before)
    assert (tmp_path / "out" / "notes.md").read_text() == "mine"
    assert run("info", tmp_path / "out", "--json")["splits"]["test"]["rows"] == 2


def test_pruning_spares_what_is_in_use_and_what_is_not_ours(table, cache_folder):
    loaded = load_dataset(str(table))["train"]
    (old,) = run("cache", "list", "--json")["entries"]
    for file in Path(old["path"]).iterdir():
        os.utime(file, (0, 0))
    (cache_folder / "mine").mkdir()
    (other := table.with_name("other.csv")).write_text("a\n1\n")
    load_dataset(str(other))
    assert [entry["path"] for entry in run("cache", "prune", "--json")["deleted"]] == [old["path"]]
    assert [entry["columns"] for entry in run("cache", "list", "--json")["entries"]] == [["a"]]
    assert (cache_folder / "mine").is_dir()
    assert loaded["label"][:] == load_dataset(str(table))["train"]["label"][:] == [1, 0, 1, 1]


def test_errors_are_one_line(tmp_path, table):
    assert run("info", tmp_path / "none.csv", code=1).count("\n") == 1
    assert "train" in run("check", table, "--split", "dev", code=1)
    assert "--count" in run("show", table, "--count", 0, code=2)


def test_check_tells_images_apart_by_their_palettes(tmp_path):
    for split, colour in (("train", "red"), ("test", "blue")):
        (tmp_path / split / "plain").mkdir(parents=True)
        Image.new("P", (8, 8), colour).save(tmp_path / split / "plain" / "0.png")
    assert run("check", tmp_path, "--json")["duplicates"] == []


def test_check_does_not_count_masks_as_classes(tmp_path):
    masks = Dataset.from_dict({"labels": [[[0, 1], [1, 0]]]}, Features(labels=Array2D((2, 2), "int64")))
    masks.save_to_disk(tmp_path / "masks")
    assert run("check", tmp_path / "masks", "--json")["classes"] == {"train": {}}
