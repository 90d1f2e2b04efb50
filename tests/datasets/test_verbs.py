"""Verbs against `datasets`, and what `map` adds to them."""

import os
import random
import subprocess

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from helpers import assert_same, photo, run_script, script
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline.datasets as ours
from feedline.datasets import ClassLabel, Dataset, DatasetDict, Features, Image, List, Value, concatenate_datasets
from feedline.datasets._table.selection import STRATEGIES


def table(size):
    return {
        "n": list(range(size)),
        "x": [n % 7 / 2 for n in range(size)],
        "kind": ["abc"[n % 3] for n in range(size)],
        "ids": [list(range(n % 4 + 1)) for n in range(size)],
        "meta": [{"a": n, "b": {"c": None if n % 2 else "z"}} for n in range(size)],
    }


def edit_in_place(row):
    row["ids"].append(9)
    row["n"] += 1
    return row


VERBS = {
    "shuffle": lambda m, d, k: d.shuffle(k),
    "select": lambda m, d, k: d.select([(k * i) % len(d) for i in range(k + 3)]),
    "take": lambda m, d, k: d.take(max(len(d) - k, 1)),
    "skip": lambda m, d, k: d.skip(min(k, len(d) - 1)),
    "shard": lambda m, d, k: d.shard(2, k % 2, contiguous=k > 4) if len(d) > 1 else d,
    "sort": lambda m, d, k: d.sort(["x", "n"], reverse=[k % 2 == 0, k > 4]),
    "split": lambda m, d, k: (
        d.train_test_split(0.3, seed=k, shuffle=k > 1)["test" if k % 2 else "train"] if len(d) > 3 else d
    ),
    "filter": lambda m, d, k: d.filter(lambda row, i: i == 0 or row["n"] % (k + 2), with_indices=True),
    "filter batched": lambda m, d, k: d.filter(
        lambda n: [v % 3 > 0 or v == n[0] for v in n], input_columns="n", batched=True, batch_size=k + 1
    ),
    "map": lambda m, d, k: d.map(lambda row, k: {"x": row["x"] * k, f"new{k}": [row["n"]] * 2}, fn_kwargs={"k": k}),
    "map in place": lambda m, d, k: d.map(edit_in_place),
    "map batched": lambda m, d, k: d.map(
        lambda b, i: {"n": [n + j for n, j in zip(b["n"], i, strict=True)]}, True, batched=True, batch_size=k + 1
    ),
    "map to more rows": lambda m, d, k: d.map(
        lambda b: {name: b[name] + b[name][:1] for name in b}, batched=True, batch_size=k + 2
    ),
    "flatten": lambda m, d, k: d.flatten(),
    "flatten_indices": lambda m, d, k: d.flatten_indices(),
    "cast": lambda m, d, k: d.cast_column("n", m.Value("int32")),
    "classes": lambda m, d, k: d.class_encode_column("kind") if d.features["kind"].dtype == "string" else d,
    "add": lambda m, d, k: d.add_column(f"extra{len(d.column_names)}", list(range(len(d)))),
    "rename": lambda m, d, k: d.rename_column("x", "y").rename_columns({"y": "x"}).select_columns(d.column_names[::-1]),
    "remove": lambda m, d, k: d.remove_columns([name for name in d.column_names if name.startswith("meta")][:1]),
    "concatenate": lambda m, d, k: m.concatenate_datasets([d.shuffle(k), d]),
    "interleave": lambda m, d, k: m.interleave_datasets(
        [d, d.take(len(d) // 2 + 1 if len(d) > 1 else 1)],
        [0.3, 0.7] if k % 2 else None,
        k,
        stopping_strategy=STRATEGIES[k % 3],
    ),
}


@settings(max_examples=150)
@given(st.integers(1, 30), st.lists(st.tuples(st.sampled_from(list(VERBS)), st.integers(0, 9)), min_size=1, max_size=5))
def test_any_chain_of_verbs_agrees_with_datasets(hf, size, chain):
    mine, theirs = ours.Dataset.from_dict(table(size)), hf.Dataset.from_dict(table(size))
    for name, k in chain:
        mine, theirs = VERBS[name](ours, mine, k), VERBS[name](hf, theirs, k)
    assert mine[:] == theirs[:]
    assert (mine.column_names, mine.features, sorted(mine.unique("n"))) == (
        theirs.column_names,
        Features(theirs.features),
        sorted(theirs.unique("n")),
    )


@given(st.lists(st.integers(2, 20), min_size=2, max_size=4), st.integers(0, 99))
def test_stratified_splits_are_those_of_datasets(hf, counts, seed):
    data = {"y": np.repeat(range(len(counts)), counts).tolist(), "n": list(range(sum(counts)))}
    splits = [
        m.Dataset.from_dict(data).class_encode_column("y").train_test_split(0.5, stratify_by_column="y", seed=seed)
        for m in (ours, hf)
    ]
    assert [splits[0][name][:] for name in ("train", "test")] == [splits[1][name][:] for name in ("train", "test")]


def test_an_unseeded_shuffle_follows_numpys_seed_as_in_datasets(hf):
    def orders(module):
        np.random.seed(3)
        return [module.Dataset.from_dict(table(20)).shuffle()["n"][:] for _ in range(2)]

    assert orders(ours) == orders(hf)


def test_making_one_from_rows_pandas_and_a_generator(hf):
    rows = [{"a": 1}, {"a": 2.5, "b": "late"}]
    assert Dataset.from_list(rows).to_list() == [{"a": 1, "b": None}, {"a": 2.5, "b": "late"}]
    frame = pd.DataFrame({"a": [1, 2, 3], "s": ["x", None, "z"], "v": [np.ones(2)] * 3, "f": [0.5, np.nan, 1]}).iloc[
        [2, 1, 1]
    ]
    assert Dataset.from_pandas(frame)[:] == hf.Dataset.from_pandas(frame)[:]

    def generate(count):
        yield from ({"n": n, "t": torch.ones(n % 3, 2)} for n in range(count))
        yield {"n": 0.5, "late": True}

    dataset = Dataset.from_generator(generate, gen_kwargs={"count": 3000})
    assert dataset[2999:] == {"n": [2999.0, 0.5], "t": [[[1.0, 1.0]] * 2, None], "late": [None, True]}


def test_splits_share_their_classes_and_their_verbs():
    splits = DatasetDict(
        train=Dataset.from_dict({"y": ["ant", "bee", "cow"]}), val=Dataset.from_dict({"y": ["ant", "cow"]})
    )
    splits = splits.class_encode_column("y").map(lambda row: {"z": row["y"] + 1}).shuffle(seed=1).sort("y")
    splits.set_format("torch", ["z"])
    assert (splits["val"][:]["z"].tolist(), splits.num_rows) == ([1, 3], {"train": 3, "val": 2})
    with pytest.raises(KeyError, match="no split 0"):
        splits[0]


def test_joining_fills_missing_columns_and_refuses_other_classes():
    joined = concatenate_datasets(
        [Dataset.from_dict({"a": [1]}), Dataset.from_dict({"a": [0.5], "b": ["x"]})]
    ).add_item({"a": 7})
    assert joined[:] == {"a": [1, 0.5, 7], "b": [None, "x", None]}
    assert concatenate_datasets([joined.select_columns("a").shuffle(0), joined.select_columns("b")], axis=1).shape == (
        3,
        2,
    )
    with pytest.raises(ValueError, match="column 'y' is ClassLabel"):
        concatenate_datasets([Dataset.from_dict({"y": [name]}).class_encode_column("y") for name in "ab"])


def numbers(size=3000):
    return Dataset.from_dict({"n": range(size)})


@pytest.mark.parametrize("num_proc", [None, 2])
def test_map_widens_types_and_keeps_what_it_leaves_alone(num_proc):
    def late(row):
        return {"n": 0.5, "note": {"why": "late"}} if row["n"] == 2500 else {}

    mapped = numbers().shuffle(0).sort("n").map(late, num_proc=num_proc)
    assert mapped["n"] == [0.5 if n == 2500 else n for n in range(3000)]
    assert mapped["note"][2499:2501] == [None, {"why": "late"}]


def test_map_keeps_a_columns_feature_only_where_the_values_fit():
    features = Features({"y": ClassLabel(names=["a", "b"]), "small": Value("int8"), "ids": List(Value("int32"))})
    dataset = Dataset.from_dict({"y": [0, 1], "small": [1, 100], "ids": [[1], []]}, features)
    assert dataset.map(lambda row: {"y": 1 - row["y"], "small": 0, "ids": [5]}).features == features
    assert dataset.map(lambda row: {"y": row["y"] / 2, "small": row["small"] * 9})[1] == {
        "y": 0.5,
        "small": 900,
        "ids": [],
    }
    assert dataset.map(lambda row: {"y": "b"}, features=features)["y"] == [1, 1]


def test_map_under_each_format_and_with_deleted_keys():
    dataset = Dataset.from_dict({"a": [[1, 2], [3, 4]], "b": [5, 6]})
    assert_same(
        dataset.with_format("torch").map(lambda batch: {"c": batch["a"].sum(1)}, batched=True)[1]["c"], torch.tensor(7)
    )
    assert dataset.with_format("arrow").map(lambda table: table.drop_columns("a"), batched=True).to_dict() == {
        "b": [5, 6]
    }
    assert dataset.with_format("pandas").filter(lambda frame: frame["b"] > 5, batched=True).to_dict()["b"] == [6]
    assert dataset.map(lambda row: {"c": row.pop("b")}).to_list()[0] == {"a": [1, 2], "c": 5}
    assert dataset.map(lambda batch: {"flat": np.ravel(batch["a"])}, batched=True, remove_columns=["a", "b"])[:] == {
        "flat": [1, 2, 3, 4]
    }
    assert len(numbers(10).map(lambda batch: batch, batched=True, batch_size=4, drop_last_batch=True)) == 8
    assert numbers(0).map(lambda row: row).filter(bool).column_names == ["n"]
    assert set(numbers().map(lambda row, rank: {"rank": rank}, with_rank=True, num_proc=2)["rank"]) == {0, 1}


def test_map_decodes_and_copies_only_what_it_touches():
    dataset = Dataset.from_dict(
        {"image": [photo(5, 6), b"not an image"], "n": [0, 1]}, Features({"image": Image(), "n": Value("int8")})
    )
    mapped = dataset.map(lambda row: {"width": -1 if row["n"] else row["image"].width})
    assert mapped["width"] == [6, -1]
    assert mapped.data["image"].chunk(0).buffers()[3].address == dataset.data["image"].chunk(0).buffers()[3].address
    assert dataset.take(1).map(lambda row: {"image": row["image"].resize((2, 2))})[0]["image"].size == (2, 2)


@pytest.mark.parametrize("num_proc", [None, 2])
@pytest.mark.parametrize(
    ("function", "options", "kind", "message"),
    [
        (lambda row: {"x": 1 // (row["n"] - 1234)}, {}, ZeroDivisionError, "row 1234"),
        (lambda row: row["m"], {}, KeyError, "not one of the columns"),
        (lambda row: 5, {}, TypeError, "must return a dict"),
        (lambda row: {"x": "a" if row["n"] == 2000 else 1}, {}, ValueError, "Row 2001 in column 'x'"),
        (lambda batch: {"x": [1]}, {"batched": True}, ValueError, r"\['n'\] no longer line up"),
        (lambda batch: {"x": "text"}, {"batched": True}, TypeError, "must be a list"),
    ],
)
def test_mistakes_in_map_are_named_and_leave_nothing(cache_folder, num_proc, function, options, kind, message):
    with pytest.raises(kind, match=message):
        numbers().map(function, num_proc=num_proc, **options)
    assert not list(cache_folder.glob("*/*.arrow"))


def test_what_a_function_draws_is_new_each_time_and_the_same_for_any_num_proc():
    def run(num_proc):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        return [
            numbers().map(lambda row: {"r": random.random() + np.random.rand()}, num_proc=num_proc)["r"][:]
            for _ in range(2)
        ]

    first, second = run(1)
    assert len(set(first + second)) == 6000
    assert run(2) == [first, second]


def test_a_function_with_effects_or_without_a_fingerprint_is_called_again(cache_folder):
    seen, rng = [], np.random.default_rng(0)
    for _ in range(2):
        seen.clear()
        numbers(5).map(lambda row: seen.append(1) or row | {"m": 1})
        assert len(seen) == 5
    results = [numbers(5).map(lambda row: {"r": rng.random()}) for _ in range(2)]
    assert results[0]["r"] != results[1]["r"]
    del results
    assert not list(cache_folder.rglob("*.arrow"))


PROGRAM = """
    import os, sys
    import helper
    from feedline.datasets import load_dataset
    WORDS, FACTOR = {"a", "b", "c", "d"}, int(sys.argv[1])
    class Scaler:
        def scale(self, value):
            import late
            return helper.shift(value) * FACTOR + late.OFFSET + len(WORDS) - 4
    def function(row, scaler=Scaler()):
        print("call", end=" ")
        return {"y": scaler.scale(row["x"])}
    data = load_dataset("csv", data_files=os.path.dirname(__file__) + "/data.csv", split="train")
    print(data.map(function)["y"][:])
"""


def test_the_cache_follows_the_data_and_all_the_code_that_is_reached(tmp_path):
    files = {
        "data.csv": "x\n1\n",
        "helper.py": "from deeper import ONE\ndef shift(v): return v + ONE\n",
        "deeper.py": "ONE = 1\n",
        "late.py": "OFFSET = 0\n",
    }

    def run(factor=1, **edits):
        for name, text in edits.items():
            (tmp_path / name).write_text(text)
        return run_script(tmp_path, PROGRAM, factor, PYTHONDONTWRITEBYTECODE="1").strip()

    assert [run(**files), run(), run(2)] == ["call [2]", "[2]", "call [4]"]
    assert run(**{"deeper.py": "ONE = 5\n"}) == "call [6]"
    assert run(**{"late.py": "OFFSET = 9\n"}) == "call [15]"
    assert run(**{"data.csv": "x\n2\n"}) == "call [16]"


def test_an_edited_image_file_is_mapped_again(tmp_path):
    dataset = Dataset.from_dict({"image": [tmp_path / "a.png"]}, Features({"image": Image()}))
    for width in (3, 4):
        photo(2, width).save(tmp_path / "a.png")
        assert dataset.map(lambda row: {"width": row["image"].width})["width"] == [width]


def test_ranks_that_fill_the_cache_at_once_compute_it_once(tmp_path):
    code = """
        import os
        from time import sleep
        from feedline.datasets import Dataset
        slow = lambda row: {"m": os.write(1, b"call ") + (sleep(1) or 0)}
        print(Dataset.from_dict({"n": [1]}).map(slow, new_fingerprint="slow")[0])
    """
    ranks = [subprocess.Popen(script(tmp_path, code), stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert sorted(rank.communicate()[0] for rank in ranks) == ["call {'n': 1, 'm': 5}\n"] + ["{'n': 1, 'm': 5}\n"] * 2


def test_a_column_of_more_than_2_gib_loads_maps_and_shuffles():
    size, count = 1 << 20, 2200
    chunk = pa.array([bytes([n]) * size for n in range(100)])
    dataset = Dataset(pa.table({"blob": pa.chunked_array([chunk] * (count // 100)), "n": range(count)})).shuffle(0)
    assert dataset.with_format("arrow")[:]["blob"].nbytes > 2**31
    mapped = dataset.map(lambda row: {"first": row["blob"][0]}, new_fingerprint=os.urandom(4).hex())
    assert mapped["first"] == [n % 100 for n in mapped["n"]]


def test_converting_to_and_from_datasets_shares_memory(hf):
    features = hf.Features({"grid": hf.Array2D((1, 2), "int32"), "y": hf.ClassLabel(names=["a", "b"])})
    theirs = (
        hf.Dataset.from_dict({"grid": [[[1, 2]], [[3, 4]]], "y": [0, 1]}, features).select([1, 0]).with_format("torch")
    )
    mine = Dataset.from_hf(theirs)
    back = mine.to_hf()
    assert_same([mine[:], back[:]], [theirs[:]] * 2)
    assert (back.features, isinstance(back, hf.Dataset)) == (features, True)
    for name in features:
        assert back.data[name].chunk(0).buffers()[-1].address == theirs.data[name].chunk(0).buffers()[-1].address
