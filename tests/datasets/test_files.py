"""Reading, exporting and saving."""

import bz2
import gzip
import io
import json
import lzma
import multiprocessing
import os
import pickle
import types
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch
from helpers import assert_same, photo, run_script
from hypothesis import given
from hypothesis import strategies as st

import feedline.datasets as ours
from feedline import DataLoader, load_dataset
from feedline.datasets import ClassLabel, Dataset, DatasetDict, Features, Value, load_from_disk
from feedline.storage.formats import csv_cells, text


@pytest.fixture
def read(tmp_path):
    def read(name, content, encoding_used="utf-8", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode(encoding_used))
        return load_dataset(tmp_path / name, split="train", **options).to_dict()

    return read


@pytest.fixture(params=[None, 1 << 10], ids=["one block", "many blocks"])
def blocks(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(csv_cells, "BLOCK_BYTES", request.param)
        monkeypatch.setattr(text, "BLOCK_BYTES", request.param)
        monkeypatch.setattr(text, "SAMPLE_BYTES", request.param)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["007", "NA", "null"], ["007", "NA", "null"]),
        (["NA", "NA", "Namibia"], ["NA", "NA", "Namibia"]),
        (["NA", "None"], ["NA", "None"]),
        (["9007199254740993", ""], [9007199254740993, None]),
        (["9007199254740993", "0.5"], ["9007199254740993", "0.5"]),
        (["1", "123456789012345678901234567890"], ["1", "123456789012345678901234567890"]),
        (["1", "NA", " 3 ", "-0"], [1, None, 3, 0]),
        (["1", "2.5", "1e3", "NaN"], [1.0, 2.5, 1000.0, None]),
        (["1", "0x1F"], ["1", "0x1F"]),
        (["+4930123", "+441"], ["+4930123", "+441"]),
        (["1.50", "x"], ["1.50", "x"]),
        (["true", "FALSE", ""], [True, False, None]),
        (["true", "1"], ["true", "1"]),
        (["2031-05-06", '"a ""b"",\nc"'], ["2031-05-06", 'a "b",\nc']),
    ],
)
def test_csv_cells_are_read_as_written_wherever_the_odd_one_stands(read, blocks, cells, values):
    rows = [cells[0]] * 500 + cells
    assert_same(read("a.csv", "k,v\n" + "".join(f"k,{cell}\n" for cell in rows))["v"], [values[0]] * 500 + values)


CLEAN = "name,size\ncafé,1.5\nbox,2\n"


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        *[(CLEAN, encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")],
        (CLEAN.replace(",", ";").replace(".", ","), "utf-8"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        (CLEAN.replace(",", ", "), "utf-8"),
        (CLEAN.replace("\n", ",,\r\n"), "utf-8"),
        ("\n" + CLEAN.replace("\n", "\n\n,\n"), "utf-8"),
        ("Things,\n" + CLEAN, "utf-8"),
        ("Sizes of things\n" + CLEAN, "utf-8"),
        ("Sizes of things,\n,\n" + CLEAN, "utf-8"),
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved(read, content, encoding):
    assert read("a.CSV", content, encoding) == {"name": ["café", "box"], "size": [1.5, 2]}


def test_csv_options_and_features(read):
    assert read("a.csv", "name;size\nbox;1,5") == {"name": ["box"], "size": [1.5]}
    assert read("a.csv", "1,x\n2,y\n", header=None, names=["n", "s"], usecols=["n"]) == {"n": [1, 2]}
    assert read("a.csv", "skip\na,a,\n1,2,3\n", skiprows=1, na_values="2") == {
        "a": [1],
        "a.1": [None],
        "Unnamed: 2": [3],
    }
    assert read("a.tsv", 'a\tb\n"1\t2\n', quoting=3) == {"a": ['"1'], "b": [2]}
    assert read("a.csv", "Who,,What\na,b,c\nx,y,1\n") == {"a": ["x"], "b": ["y"], "c": [1]}
    assert read("a.csv", "a;b\n1\u00a0250;0,5\n") == {"a": [1250], "b": [0.5]}
    assert read("a.csv", "a,b") == {"a": [], "b": []}
    features = Features({"zip": Value("string"), "y": ClassLabel(names=["no", "yes"])})
    assert read("a.csv", "y,zip\nyes,123\n", features=features) == {"zip": ["123"], "y": [1]}
    ambiguous = 'k,n\na,"1,234"\n'
    assert [
        read("a.csv", ambiguous, **options)["n"] for options in ({"thousands": ","}, {"decimal": ","}, {"decimal": "."})
    ] == [[1234], [1.234], ["1,234"]]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", 'k,n\na,"1,234"\n', {}, r"'n' of .*a\.csv has '1,234'.*decimal="),
        ("a.csv", "a,b\n1,2\n1,2,3\n1,2\n", {}, r"a\.csv.*#3.*1,2,3"),
        ("a.csv", "", {}, "is empty"),
        ("a.csv", "a\n1\nx\n", {"features": Features({"a": Value("int8")})}, r"Row 2 in column 'a' of .*a\.csv"),
        ("a.csv", "a\n1\n", {"features": Features({"b": Value("int8")})}, "no column 'b'"),
        ("a.csv", "a\n1\n", {"engine": "c"}, "no option 'engine'"),
        ("a.csv.gz", gzip.compress(b"a\n1\n" * 999)[:-20], {}, r"a\.csv\.gz"),
        ("a.jsonl", '{"a": 1}\n' * 500 + '{"a": "x"}\n', {}, r"Row 501 in column 'a' of .*a\.jsonl"),
        ("a.jsonl", '{"a": 0.5}\n' * 500 + '{"a": 9007199254740993}\n', {}, r"Row 501 in column 'a' of .*a\.jsonl"),
        ("a.jsonl", '{"a": 1}\n' * 500 + '{"a": \n', {}, r"Line 50[12] of .*a\.jsonl"),
        ("a.jsonl", '{"a": ' + "[" * 200_000 + "]" * 200_000 + "}", {}, "nested"),
        ("a.json", '{"rows": []}', {"field": "data"}, r"\['rows'\]"),
        ("a.parquet", b"PAR1 nonsense", {}, r"a\.parquet"),
        ("a.py", "print(1)", {}, "never run"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_a_bad_file_is_explained(read, blocks, name, content, options, message):
    with pytest.raises((FileNotFoundError, TypeError, ValueError), match=message):
        read(name, content, **options)


def test_json_keeps_strings_floats_and_large_integers_and_widens_late(read, blocks):
    first = {"day": "2031-05-06", "f": 4.0, "n": 1, "in": {"days": ["2031-05-06"]}, "big": 1}
    last = first | {"n": 1.5, "late": [1], "in": {"days": [], "k": 1}, "big": 2**63 + 1}
    columns = read("a.jsonl", "\n".join(map(json.dumps, [first] * 500 + [last])))
    assert_same(
        {name: cells[0] for name, cells in columns.items()},
        first | {"n": 1.0, "in": first["in"] | {"k": None}, "late": None},
    )
    assert {name: cells[-1] for name, cells in columns.items()} == last


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_in_each_shape(read, encoding):
    rows, expected = [{"a": "é"}, {"a": "b"}], {"a": ["é", "b"]}
    for content in (
        json.dumps(rows, ensure_ascii=False, indent=2),
        "\r\n\r\n".join(map(json.dumps, rows)),
        "\n".join(json.dumps(row, indent=1) for row in rows),
    ):
        assert read("a.json", content, encoding) == expected
    assert read("a.json", json.dumps({"version": 1, "data": rows}), encoding, field="data") == expected


@pytest.mark.parametrize(
    "options", [{}, {"keep_linebreaks": True}, {"sample_by": "paragraph"}, {"sample_by": "document"}], ids=str
)
def test_text_is_read_as_datasets_reads_it(hf, read, tmp_path, blocks, options):
    result = read("a.txt", "one\r\ntwo é\x0c\n\nthree\n" * 200 + "last", **options)
    assert result == hf.load_dataset("text", data_files=str(tmp_path / "a.txt"), split="train", **options)[:]


def zipped(data):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in (("in/a.csv", data), ("__MACOSX/._a.csv", b"\0"), ("README.md", b"hello")):
            archive.writestr(name, content)
    return file.getvalue()


@pytest.mark.parametrize(
    ("extension", "pack"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", lambda data: pa.compress(data, "zstd", asbytes=True)),
        ("zip", zipped),
    ],
)
def test_compressed_files(read, extension, pack):
    assert read(f"a.csv.{extension}", pack(b"a\n1\n")) == {"a": [1]}


def test_parquet_files_of_other_writers(public_data, tmp_path):
    paths = sorted((public_data / "parquet").glob("*.parquet"))
    assert paths
    for path in paths:
        expected, dataset = pq.read_table(path), Dataset.from_parquet(path)
        order = list(range(len(dataset)))[::-1]
        dataset.select(order).save_to_disk(tmp_path / path.stem)
        for ours_, theirs in zip(
            load_from_disk(tmp_path / path.stem).data.columns, expected.take(order).columns, strict=True
        ):
            assert ours_.equals(theirs) or str(ours_) == str(theirs), path.name  # NaN equals nothing.


def test_parquet_columns_filters_and_dictionaries(tmp_path):
    pq.write_table(
        pa.table({"n": range(10), "s": pa.array(["a", "b"] * 5).dictionary_encode()}), tmp_path / "a.parquet", 3
    )
    assert Dataset.from_parquet(tmp_path / "a.parquet", columns=["s"], filters=[("n", ">", 6)])[:] == {
        "s": ["b", "a", "b"]
    }


@pytest.mark.parametrize(
    "names",
    [
        ["a.csv", "b.csv"],
        ["train.csv", "my-dev_1.csv", "test.csv", "latest.csv"],
        ["data/train-00000-of-00001.csv", "data/extra-00000-of-00002.csv", "data/extra-00001-of-00002.csv"],
        ["training/a.csv", "training/test.csv", "eval/b.csv"],
    ],
)
def test_splits_are_detected_as_in_datasets(hf, tmp_path, names):
    for number, name in enumerate([*names, ".hidden.csv", "README.md"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"n\n{number}\n")
    mine, theirs = load_dataset(tmp_path), hf.load_dataset(str(tmp_path))
    assert {name: split[:] for name, split in mine.items()} == {name: split[:] for name, split in theirs.items()}


@pytest.mark.parametrize("split", ["train[:10%]", "train[-25%:]", "train[3:-2]+test[50%:]", "all", "train[:999]"])
def test_split_slices_are_those_of_datasets(hf, tmp_path, split):
    (tmp_path / "a.csv").write_text("n\n" + "\n".join(map(str, range(45))))
    files = dict.fromkeys(("train", "test"), str(tmp_path / "*.csv"))
    assert (
        load_dataset("csv", data_files=files, split=[split])[0][:]
        == hf.load_dataset("csv", data_files=files, split=split)[:]
    )


def test_a_missing_file_or_split_says_what_exists(tmp_path):
    (tmp_path / "train.csv").write_text("a\n1\n")
    with pytest.raises(FileNotFoundError, match=r"trian\.csv.*train\.csv"):
        load_dataset("csv", data_files=tmp_path / "trian.csv")
    with pytest.raises(ValueError, match=r"no split 'test'.*\['train'\]"):
        load_dataset(tmp_path, split="test")


@pytest.mark.parametrize("archived", [False, True])
def test_an_image_folder_numbers_its_classes_over_all_splits(tmp_path, archived):
    names = [
        f"{name}/1.png"
        for name in ("train/ant", "train/bee", "train/cow", "val/ant", "val/cow", "train/.ipynb_checkpoints")
    ]
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for name in names:
            (tmp_path / "data" / name).parent.mkdir(parents=True)
            photo(4, 4).save(tmp_path / "data" / name)
            archive.write(tmp_path / "data" / name, name)
    splits = load_dataset(tmp_path / "all.zip") if archived else load_dataset("imagefolder", data_dir=tmp_path / "data")
    assert (splits["train"].features["label"].names, splits["validation"]["label"][:]) == (
        ["ant", "bee", "cow"],
        [0, 2],
    )
    assert_same(splits["validation"][1]["image"], photo(4, 4))


def test_a_photo_named_like_a_split_does_not_hide_the_others(tmp_path):
    for name in ("test_1.png", "b.png", "c.png"):
        photo(4, 4).save(tmp_path / name)
    assert load_dataset(tmp_path).num_rows == {"train": 3}


def test_metadata_files_describe_a_folder(tmp_path):
    (tmp_path / "train/clips").mkdir(parents=True)
    soundfile.write(tmp_path / "train/clips/a.flac", np.zeros(80), 8000)
    (tmp_path / "train/metadata.csv").write_text("text;file_name\nhello;clips\\a.flac\n")
    row = load_dataset("audiofolder", data_dir=tmp_path, split="train")[0]
    assert (row["text"], row["audio"]["sampling_rate"], len(row["audio"]["array"])) == ("hello", 8000, 80)
    (tmp_path / "train/metadata.csv").write_text("file_name\nb.flac\n")
    with pytest.raises(FileNotFoundError, match=r"metadata\.csv names 'b\.flac'"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet", "a.jsonl.gz"])
def test_an_export_reads_back_the_same_here_and_in_datasets(hf, tmp_path, name):
    dataset = Dataset.from_dict({"n": [2**53 + 1, 2], "f": [0.25, 1.0], "s": ['a,"b"\n', "=é"]}).select([1, 0])
    kind = {"csv": "csv", "jsonl": "json", "parquet": "parquet"}[name.split(".")[1]]
    assert getattr(dataset, f"to_{kind}")(tmp_path / name) > 0
    for load in (load_dataset, hf.load_dataset):
        assert_same(load(kind, data_files=str(tmp_path / name), split="train")[:], dataset[:])


def test_exports_to_open_files_and_for_spreadsheets():
    dataset, file = Dataset.from_dict({"s": ["=1+1"], "n": [-1], "l": [[1, 2]]}), io.StringIO()
    dataset.to_csv(file, for_spreadsheet=True)
    dataset.to_json(file, lines=False)
    assert file.getvalue() == 's,n,l\r\n\'=1+1,-1,"[1, 2]"\r\n[{"s":"=1+1","n":-1,"l":[1,2]}]'


@pytest.mark.parametrize("in_memory", [False, True])
def test_nested_keys_may_change_their_order(tmp_path, in_memory):
    cells = [{"a": 1, "b": "x"}, {"b": "y", "a": 2}]
    for number, cell in enumerate(cells):  # The column between them starts a new segment.
        (tmp_path / f"{2 * number}.jsonl").write_text(json.dumps({"s": cell, "n": 1}))
    (tmp_path / "1.jsonl").write_text('{"n": 1}')
    dataset = load_dataset("json", data_files=str(tmp_path / "*.jsonl"), split="train", keep_in_memory=in_memory)
    assert dataset[[2, 0]]["s"] == cells[::-1]


@pytest.mark.parametrize("verb", ["to_csv", "to_json"])
def test_any_writer_is_given_bytes(verb):
    parts = []
    getattr(Dataset.from_dict({"n": [1]}), verb)(types.SimpleNamespace(write=parts.append))
    assert set(map(type, parts)) == {bytes}


def rich(module, folder):
    photo(4, 5).save(folder / "a.png")
    features = {
        "grid": module.Array2D((1, 2), "int32"),
        "y": module.ClassLabel(names=["a", "b"]),
        "image": module.Image(),
    }
    features |= {"in": {"grids": module.List(module.Array2D((None, 1), "float32"))}}
    data = {
        "grid": [[[1, 2]], [[3, 4]], [[5, 6]]],
        "y": [0, 1, 1],
        "image": [str(folder / "a.png")] * 3,
        "in": [{"grids": [[[0.5]]]}] * 3,
    }
    return module.Dataset.from_dict(data, module.Features(features)).shuffle(1).with_format("torch")


@pytest.mark.parametrize("writer", ["ours", "theirs"])
def test_saved_datasets_open_in_both_libraries(hf, tmp_path, writer):
    module = ours if writer == "ours" else hf
    dataset = rich(module, tmp_path)
    expected = dataset[:]
    module.DatasetDict({"train": dataset, "test": dataset.take(1)}).save_to_disk(
        str(tmp_path / "saved"), num_shards={"train": 2, "test": 1}
    )
    dataset.to_parquet(str(tmp_path / "a.parquet"))
    if writer == "ours":  # Their Parquet files only point to the images.
        (tmp_path / "a.png").unlink()
    for reader in (ours, hf):
        splits = reader.load_from_disk(str(tmp_path / "saved"))
        parquet = reader.Dataset.from_parquet(str(tmp_path / "a.parquet")).with_format("torch")
        assert_same([splits["train"][:], parquet[:]], [expected] * 2)
        assert Features(splits["test"].features) == Features(parquet.features) == Features(dataset.features)
    arrow = load_dataset("arrow", data_files=tmp_path / "saved/train/*.arrow", split="train")
    assert_same(arrow.with_format("torch")[:], expected)


def test_a_dataset_on_disk_pickles_by_reference_and_may_be_saved_over_itself(tmp_path):
    Dataset.from_dict({"x": np.arange(1_000_000)}).save_to_disk(tmp_path, max_shard_size="3MB")
    (tmp_path / "notes.txt").write_text("mine")
    dataset = load_from_disk(tmp_path).with_format("torch")
    pickled = pickle.dumps(dataset)
    assert (len(dataset.cache_files), len(pickled) < 3000) == (3, True)
    batches = DataLoader(
        pickle.loads(pickled), 250_000, num_workers=1, executor="processes", multiprocessing_context="spawn"
    )
    assert torch.equal(torch.cat([batch["x"] for batch in batches]), torch.arange(1_000_000))
    dataset.take(5).save_to_disk(tmp_path)
    assert (len(load_from_disk(tmp_path)), dataset[-1]["x"], (tmp_path / "notes.txt").read_text()) == (
        5,
        999_999,
        "mine",
    )
    assert len(list(tmp_path.glob("*.arrow"))) == 1


def test_a_save_killed_at_any_step_leaves_the_old_dataset_or_the_new(tmp_path):
    old = DatasetDict(a=Dataset.from_dict({"x": [1, 2]}), b=Dataset.from_dict({"x": [3, 4]}))
    new = DatasetDict(a=Dataset.from_dict({"y": ["n", "e"]}), c=Dataset.from_dict({"y": ["w", "!"]}))

    def save_until(step):
        left = [step]
        for name in ("rename", "replace", "unlink", "rmdir", "mkdir"):

            def counted(*args, real=getattr(os, name), **kwargs):  # noqa: B008
                left[0] -= 1
                return real(*args, **kwargs) if left[0] >= 0 else os._exit(9)

            setattr(os, name, counted)
        new.save_to_disk(tmp_path, num_shards={"a": 2, "c": 1})

    outcomes = []
    for step in range(999):
        old.save_to_disk(tmp_path, num_shards={"a": 2, "b": 1})
        process = multiprocessing.get_context("fork").Process(target=save_until, args=(step,))
        process.start(), process.join()
        contents = [
            {name: split[:] for name, split in splits.items()} for splits in (load_from_disk(tmp_path), old, new)
        ]
        outcomes.append(contents[1:].index(contents[0]))
        if process.exitcode == 0:
            break
    assert outcomes == sorted(outcomes)
    assert (outcomes[0], outcomes[-10]) == (0, 1)


def test_an_arrow_file_cut_between_two_batches_is_refused(tmp_path):
    Dataset.from_dict({"x": range(10)}).save_to_disk(tmp_path)
    (path,) = tmp_path.glob("*.arrow")
    path.write_bytes(path.read_bytes()[:-8])
    for load in (lambda: load_from_disk(tmp_path), lambda: load_dataset(path)):
        with pytest.raises(ValueError, match=r"00001\.arrow is cut short"):
            load()


def test_generating_mapping_and_saving_take_bounded_memory(tmp_path):
    code = """
        import sys, numpy as np
        from feedline import DataLoader
        from feedline.datasets import Dataset
        def private():
            return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) >> 10
        def rows(count):
            for n in range(count):
                peaks.append(private()) if n % 100 == 0 else None
                yield {"x": np.full(10_000, n)}
        for count in (1000, 10_000):
            peaks = []
            dataset = Dataset.from_generator(rows, gen_kwargs={"count": count}).shuffle(0).with_format("numpy")
            dataset = dataset.map(lambda b: peaks.append(private()) or {"x": b["x"] + 1}, batched=True, batch_size=50)
            dataset.save_to_disk(sys.argv[1])
            peaks += [private() for _ in DataLoader(dataset, 64, True)]
            print(max(peaks))
    """
    small, large = map(int, run_script(tmp_path, code, tmp_path / "saved").split())
    assert large - small < 150  # MB, where the data grows by 720.


@pytest.mark.parametrize("separator", ",;")
def test_a_tsv_with_another_separator_is_not_taken_for_one_column(read, separator):
    content = f"a{separator}b\n1{separator}x\n"
    with pytest.raises(ValueError, match=f'has no tab. Pass sep="{separator}"'):
        read("a.tsv", content)
    assert read("a.tsv", content, sep=separator) == {"a": [1], "b": ["x"]}
    assert read("a.tsv", content, sep="\t") == {f"a{separator}b": [f"1{separator}x"]}
    assert read("b.tsv", f"text\nwell{separator} yes\n") == {"text": [f"well{separator} yes"]}


@pytest.mark.parametrize("cell", ["abc", [1, 2, 3], {"inner": ["abc"]}])
def test_an_arrow_file_with_damaged_offsets_is_refused(tmp_path, cell):
    Dataset.from_dict({"cells": [cell] * 50}).save_to_disk(tmp_path)
    (file,) = tmp_path.glob("*.arrow")
    good, bad = (np.array([6, 9, 12], np.int32) + shift for shift in (0, 2**30))
    file.write_bytes(file.read_bytes().replace(good.tobytes(), bad.tobytes()))
    with pytest.raises(ValueError, match=file.name):
        load_from_disk(tmp_path)
    for streaming in (False, True):
        with pytest.raises(ValueError, match=file.name):
            list(load_dataset("arrow", data_files=str(file), split="train", streaming=streaming))


@given(
    st.lists(
        st.fixed_dictionaries(
            {
                'a "float"': st.none() | st.floats() | st.integers(-(2**60), 2**60).map(float),
                "int": st.none() | st.integers(-(2**63), 2**63 - 1),
                "é": st.none() | st.booleans(),
                "text": st.none() | st.text(),
                "list": st.none() | st.lists(st.floats(width=32)),
                "turns": st.none()
                | st.lists(st.none() | st.fixed_dictionaries({"a": st.none() | st.text("a\x7fb\\")})),
            }
        ),
        min_size=1,
        max_size=5,
    ),
    st.booleans(),
    st.sampled_from([None, 2]),
)
def test_json_export_keeps_every_value_and_type(rows, force_ascii, indent):
    Dataset.from_list(rows).to_json(file := io.BytesIO(), lines=False, force_ascii=force_ascii, indent=indent)
    assert json.dumps(json.loads(file.getvalue()), sort_keys=True) == json.dumps(rows, sort_keys=True)
    assert file.getvalue().isascii() == force_ascii
