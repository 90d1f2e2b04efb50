"""The draws, types and NumPy numbers of a table are those of `datasets`, and the order of a set is never reused."""

import random

import numpy as np
import pytest
import torch
from helpers import assert_same, run_script

import feedline.datasets as ours
from feedline import DataLoader

GENERATORS = [
    (random.seed, random.random),
    (np.random.seed, np.random.random),
    (torch.manual_seed, lambda: torch.rand(()).item()),
]


def drawn(library, draw, **options):
    return library.Dataset.from_dict({"n": range(70)}).map(lambda row: {"r": draw()}, **options)["r"][:]


@pytest.mark.parametrize(("seed", "draw"), GENERATORS)
def test_without_workers_a_function_draws_from_the_callers_generators(seed, draw):
    seed(0)
    expected = [draw() for _ in range(141)]
    seed(0)
    assert [*drawn(ours, draw), *drawn(ours, draw), draw()] == expected


def test_a_draw_that_only_takes_the_spare_normal_is_not_cached():
    one = ours.Dataset.from_dict({"n": [0]})
    np.random.seed(0)
    np.random.standard_normal()
    assert len({one.map(lambda row: {"r": np.random.standard_normal()})[0]["r"] for _ in range(2)}) == 2


@pytest.mark.parametrize(("seed", "draw"), GENERATORS)
def test_in_workers_each_generator_follows_its_own_kind_and_leaves_the_others_alone(seed, draw):
    def run(others):
        for other, _ in GENERATORS:
            other(0 if other is seed else others)

    results = []
    for others in (1, 2):
        run(others)
        expected = [other() for _, other in GENERATORS if other is not draw]
        run(others)
        results.append(drawn(ours, draw, num_proc=others))
        assert [other() for _, other in GENERATORS if other is not draw] == expected
    assert results[0] == results[1] != drawn(ours, draw, num_proc=1)


def typed(library):
    columns = {"x": [1.25, 2.75], "n": [1, 5], "flag": [True, False], "label": [0, 1], "xs": [[1.5], [2.5]]}
    dataset = library.Dataset.from_dict(columns | {"meta": [{"x": 0.5}] * 2, "text": ["a", "b"]})
    return dataset.cast_column("label", library.ClassLabel(names=["a", "b"]))


@pytest.mark.parametrize(
    "function",
    [
        lambda row: {"x": round(row["x"]), "n": row["n"] > 3, "label": "ba"[row["label"]]},
        lambda row: {"n": row["n"] * 2.0, "flag": row["label"], "label": row["flag"]},
        lambda row: {"xs": [row["n"]], "meta": {"x": row["n"]}},
        lambda row: {"n": row["n"] / 2, "x": 2**60 + 1, "text": row["n"]},
    ],
)
def test_a_column_that_is_overwritten_keeps_its_feature_as_in_datasets(hf, function):
    mine, theirs = (typed(library).map(function) for library in (ours, hf))
    assert mine.features.to_dict() == theirs.features.to_dict()
    assert repr(mine.to_dict()) == repr(theirs.to_dict())


def test_a_feature_is_kept_only_if_no_value_of_any_row_changes():
    dataset = ours.Dataset.from_dict({"n": range(99), "flag": [True] * 99, "label": [0] * 99})
    dataset = dataset.cast_column("label", ours.ClassLabel(names=["a", "b"]))
    last = dataset.map(lambda row: {"n": str(row["n"]), "flag": row["n"] // 40, "label": "abc"[row["n"] // 40]})[-1]
    assert_same(last, {"n": "98", "flag": 2, "label": "c"})


def test_the_numpy_format_narrows_only_the_floats_that_datasets_narrows(hf):
    def seen(library, loader):
        time = 1700000001.5
        table = library.Dataset.from_dict({"t": [time], "ts": [[time]], "meta": [{"t": time}]}).with_format("numpy")
        stream = table.to_iterable_dataset().with_format("numpy")
        found = [table[0], *table, *stream, *loader(stream), *loader(table)]
        found = [cell for row in found for cell in (row["t"], row["ts"], row["meta"]["t"])]
        found += [table[:]["t"], table["t"][0], *table["t"], table[:]["meta"][0]["t"]]
        return [(str(cell.dtype), cell.tolist()) for cell in found]

    assert seen(ours, DataLoader) == seen(hf, torch.utils.data.DataLoader)


def test_another_process_reuses_a_result_only_if_the_order_of_a_set_cannot_matter(tmp_path, cache_folder):
    code = """
        from feedline.datasets import Dataset

        WORDS, LETTERS = set("abcdefgh"), "abcdefgh"
        NESTED = {"words": WORDS}

        class Holder:
            def __init__(self):
                self.words = set(LETTERS)

            def __call__(self, row):
                return {"v": [word for word in row["t"] if word not in self.words]}

        holder, table = Holder(), Dataset.from_dict({"t": ["abcdefghz"]})
        for function in (
            lambda row: {"v": "".join(WORDS)},
            lambda row: {"v": "".join(NESTED["words"])},
            lambda row: {"v": "".join(holder.words)},
            lambda row: {"v": "".join(set(row["t"]))},
            lambda row: {"v": "".join({word for word in LETTERS})},
            lambda row: {"v": [word for word in {"a", "b", "c", "d", "e", "f"}]},
            lambda row: {"v": sorted(set(row["t"]), key=len)},
        ):
            assert table.map(function)[0]["v"] == function(table[0])["v"]
        for function in (
            lambda row: {"v": [word for word in row["t"] if word in WORDS]},
            lambda row: {"v": row["t"] in {"a", "b", "c", "d", "e", "f"}},
            lambda row: {"v": len(set(row["t"].lower())), "w": sorted(set(row["t"]))},
            holder,
        ):
            table.map(function)
    """
    entries = []
    for hash_seed in "12":
        run_script(tmp_path, code, PYTHONHASHSEED=hash_seed)
        entries.append(len(list(cache_folder.glob("*/*.arrow"))))
    assert entries == [11, 18]
