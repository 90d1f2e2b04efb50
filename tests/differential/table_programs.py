"""Chains of verbs on a table, beside Hugging Face `datasets`.

Each chain runs once on `datasets` and twice on feedline, the second time against the cache that the first has filled.
The rows, the features, what the functions did to their surroundings, and the batches of a loader must all be equal. A
chain ends at a step that `datasets` refuses, since to accept more is no fault.

The deliberate differences, each a row of docs/migrating.md:

- With `num_proc` a function's random draws are others, so only their being distinct and new for each call is compared.
- A null among integers raises in the torch and NumPy formats, and in pandas it leaves them integers.
- An empty column keeps its type, so it is not compared.
- `flatten_indices` and other verbs that take no function never store what a format or a transform gives.
- A column that `map` leaves alone is not rounded by the format. So all floats here are exact in 32 bits, a stored NaN
  counts as a null, and features are not compared once a formatted row has been written back.
"""

import contextlib
import copy
import functools
import os
import pickle
import random
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from pyarrow import parquet as pq

import feedline.data
import feedline.datasets

COLUMNS = {
    "x": lambda n, r: r.randrange(-8, 9) / 4,
    "kind": lambda n, r: r.choice("abc"),
    "text": lambda n, r: r.choice([None, "", "é", "two words"]),
    "gap": lambda n, r: r.choice([None, 0.5, 2.0]) if n else 1.0,
    "unsure": lambda n, r: r.choice([None, True, False]) if n else True,
    "flag": lambda n, r: r.random() < 0.5,
    "ids": lambda n, r: [r.randrange(9) for _ in range(r.randint(1, 3))],
    "pair": lambda n, r: [n, r.randrange(5)],
    "grid": lambda n, r: [[n / 2, 1.0], [0.25, r.randrange(3) / 1]],
    "meta": lambda n, r: {"a": n, "b": {"c": r.choice("yz")}},
    "spans": lambda n, r: [{"start": k, "tag": "t"} for k in range(r.randint(1, 2))],
    "blob": lambda n, r: bytes([65 + n % 9]),
}
FORMATS = [None, "torch", "torch", "numpy", "numpy", "pandas", "arrow"]


class Scaler:
    offset = 0

    def __init__(self, factor):
        self.factor, self.seen = factor, set()

    def __call__(self, row):
        return {"scaled": int(row["n"]) * self.factor + self.offset}

    def is_new(self, row):
        is_new = int(row["n"]) % 7 not in self.seen
        self.seen.add(int(row["n"]) % 7)
        return is_new


def add_attribute(row):
    return {"attribute": int(row["n"]) + add_attribute.amount}


def count_into(row, counts):
    counts[int(row["n"]) % 3] = counts.get(int(row["n"]) % 3, 0) + 1
    return {"count": len(counts)}


def assign(returns):
    def function(row):
        row["n"] = row["n"] + 1
        row["made"] = "here"
        return {"row": row, "copy": row.copy(), "union": row | {"more": 1}, "other": {"other": 2}, "none": None}[
            returns
        ]

    return function


def edit(name, returns_row):
    def function(row):
        if name == "meta":
            row[name]["a"] += 5
        elif name == "spans":
            row[name][0]["tag"] = "edited"
        else:
            row[name][0] = row[name][-1]
        return row if returns_row else {"edited": True}

    return function


def pop(name, returns_row):
    def function(row):
        row.pop(name)
        return row if returns_row else {"popped": 1}

    return function


def refill_dict():
    result = {}

    def function(row):
        result["refilled"] = int(row["n"]) * 2
        return result

    return function


def refill_array():
    buffer = np.zeros(64, np.int64)

    def function(batch):
        buffer[: len(batch["n"])] = [int(n) for n in batch["n"]]
        return {"buffer": buffer[: len(batch["n"])].tolist()}

    return function


def counter(world):
    def function(row):
        world.calls += 1
        return {"call": world.calls}

    return function


def read_file(path):
    return lambda row: {"from_file": int(row["n"]) + int(Path(path).read_text())}


def map_rows(m, d, r, world):
    k = r.randint(1, 3)
    function, options = r.choice(
        [
            (lambda row: {"twice": row["n"] * 2}, {}),
            (lambda row: {"n": int(row["n"]) + k}, {}),
            (lambda row: {"n": int(row["n"]) * k}, {"num_proc": 2} if r.random() < 0.15 else {}),
            (lambda row: {"nested": {"list": [int(row["n"])] * k, "text": "t"}}, {}),
            (lambda row: {"maybe": None if row["n"] % 2 else 0.5}, {}),
            (lambda row: {"array": np.full((k, 2), int(row["n"]), np.int32)}, {}),
            (lambda row: {"tensor": torch.ones(k) * int(row["n"])}, {}),
            (lambda row: {"tuple": (int(row["n"]), k)}, {}),
            (lambda row: {"names": ",".join(row)}, {}),
            (lambda row: {}, {}),
            (lambda row: {"typed": k}, {"features": m.Features(d.features | {"typed": m.Value("float32")})}),
            (lambda row, i: {"index": i}, {"with_indices": True}),
            (lambda row, rank: {"rank": str(rank)}, {"with_rank": True}),
            (lambda n, k: {"plus": int(n) + k}, {"input_columns": "n", "fn_kwargs": {"k": k}}),
            (
                lambda row: {"n": int(row["n"])},
                {"remove_columns": r.sample(d.column_names, r.randint(1, d.num_columns))},
            ),
            (lambda row: {"kept": 1}, r.choice([{"keep_in_memory": True}, {"load_from_cache_file": False}])),
        ]
    )
    return d.map(function, **options)


def map_batches(m, d, r, world):
    k = r.randint(1, 3)
    function, options = r.choice(
        [
            (lambda batch: {"size": [len(batch["n"])] * len(batch["n"])}, {}),
            (lambda batch: {"half": np.asarray([int(n) for n in batch["n"]]) / 2}, {}),
            (lambda batch, at: {"index": at}, {"with_indices": True}),
            (lambda batch: {"n": [int(n) for n in batch["n"]] * k}, {"remove_columns": d.column_names}),
            (lambda batch: {"n": [int(n) for n in batch["n"]][:k]}, {"remove_columns": d.column_names}),
            (lambda batch: {"whole": [1] * len(batch["n"])}, {"drop_last_batch": len(d) > 9}),
            (refill_array(), {}),
        ]
    )
    return d.map(function, batched=True, batch_size=r.choice([1, 3, 8] + [None] * (len(d) < 64)), **options)


def map_editing(m, d, r, world):
    world.widths_count &= d.format["type"] is None
    if d.format["type"] == "numpy":  # `datasets` writes a lone NumPy boolean back as a list.
        d = d.remove_columns([name for name in d.column_names if getattr(d.features[name], "dtype", "") == "bool"])
    editable = [name for name in ("ids", "pair", "grid", "meta", "spans") if name in d.column_names]
    others = [name for name in d.column_names if name != "n"]
    functions = [
        assign(r.choice(["row", "copy", "union", "other", "none"])),
        lambda row: row,
        lambda row: {**row, "z": 1},
    ]
    functions += [edit(r.choice(editable), r.random() < 0.5)] * 3 if editable else []
    functions += [pop(r.choice(others), r.random() < 0.5)] if others else []
    return d.map(r.choice(functions))


def map_impurely(m, d, r, world):
    """The same code comes again and again, while what it reads changes with the run and with the step."""
    value = r.randrange(3) + world.run
    add_attribute.amount = Scaler.offset = value
    os.environ["TABLE_PROGRAMS"] = str(value)
    (world.folder / "value").write_text(str(value))
    world.values.append(value)
    values = world.values
    function, options = r.choice(
        [
            (add_attribute, {}),
            (Scaler(2), {}),
            (lambda row: {"closure": values[-1]}, {}),
            (lambda row: {"variable": os.environ["TABLE_PROGRAMS"]}, {}),
            (read_file(str(world.folder / "value")), {}),
            (count_into, {"fn_kwargs": {"counts": world.counts}}),
            (functools.partial(count_into, counts=world.counts), {}),
            (lambda row: values.append(int(row["n"])), {}),
            (counter(world.tally), {}),
            (refill_dict(), {}),
        ]
    )
    return d.map(function, load_from_cache_file=None if m is feedline.datasets else False, **options)


def map_randomly(m, d, r, world):
    draw = r.choice(
        [random.random, np.random.rand, np.random.default_rng().random, lambda: torch.rand(2).double().sum().item()]
    )
    fresh = {} if m is feedline.datasets else {"load_from_cache_file": False}
    drawn = [d.map(lambda row: {"drawn": repr(draw())}, **fresh).with_format()["drawn"][:] for _ in range(2)]
    world.values.append(len({*drawn[0], *drawn[1]}))
    return d


def filter_rows(m, d, r, world):
    k = r.randint(2, 4)
    function, options = r.choice(
        [
            (lambda row: row["n"] % k != 0, {}),
            (lambda row: row["n"] % k == 0, {}),
            (lambda row: int(row["n"]) % k, {}),
            (lambda row, i: i % k > 0, {"with_indices": True}),
            (lambda n: n > k, {"input_columns": ["n"]}),
            (lambda batch: [n != batch["n"][0] for n in batch["n"]], {"batched": True, "batch_size": k + 1}),
            (world.scaler.is_new, {} if m is feedline.datasets else {"load_from_cache_file": False}),
        ]
    )
    return d.filter(function, **options)


def map_frames(m, d, r, world):
    if r.random() < 0.5:
        framed = d.with_format("arrow").map(lambda t: t.append_column(f"c{t.num_columns}", t["n"]), batched=True)
    else:
        framed = d.select_columns("n").with_format("pandas").map(lambda f: f.assign(m=f["n"] * 2), batched=True)
        framed = framed.filter(lambda f: f["m"] % 3 > 0, batched=True)
    return framed.with_format()


def some_columns(d, r):
    return ["n", *r.sample([name for name in d.column_names if name != "n"], r.randrange(d.num_columns))]


def set_format(m, d, r, world):
    columns = some_columns(d, r) if r.random() < 0.4 else None
    return d.with_format(r.choice(FORMATS[:5]), columns, output_all_columns=r.random() < 0.3)


def set_transform(m, d, r, world):
    transform = r.choice(
        [
            lambda batch: {"n": [n + 100 for n in batch["n"]]},
            lambda batch: batch | {"length": [len(str(n)) for n in batch["n"]]},
            lambda batch: {"n": batch["n"], "square": torch.tensor(batch["n"]) ** 2},
        ]
    )
    return d.with_transform(transform, some_columns(d, r) if r.random() < 0.3 else None, r.random() < 0.3)


def cast(m, d, r, world):
    casts = {
        "n": m.Value(r.choice(["int32", "int64", "uint16"])),
        "x": m.Value(r.choice(["float32", "float16"])),
        "kind": r.choice([m.Value("large_string"), m.ClassLabel(names=["c", "b", "a"])]),
        "flag": m.Value("int8"),
        "ids": r.choice([m.List(m.Value("int16")), m.LargeList(m.Value("float32"))]),
        "pair": m.List(m.Value("int32"), 2),
        "grid": m.Array2D((2, 2), "float32"),
    }
    name = r.choice([name for name in casts if name in d.column_names])
    return (
        d.cast_column(name, casts[name]) if r.random() < 0.5 else d.cast(m.Features(d.features | {name: casts[name]}))
    )


def split(m, d, r, world):
    size = r.choice([{"test_size": 0.3}, {"train_size": 0.5}, {"test_size": 1, "train_size": 2}, {}])
    return d.train_test_split(**size, seed=r.randrange(9), shuffle=r.random() < 0.8)[r.choice(["train", "test"])]


def by_splits(m, d, r, world):
    splits = m.DatasetDict(train=d, test=d.shard(2, 1))
    fresh = {} if m is feedline.datasets else {"load_from_cache_file": False}
    splits = r.choice(
        [
            lambda: splits.filter(world.scaler.is_new, **fresh),
            lambda: splits.map(counter(world.tally), **fresh),
            lambda: splits.map(lambda row: {"both": int(row["n"]) % 2}).shuffle(seed=3),
            lambda: splits.sort("n", reverse=True).select_columns("n").with_format("torch"),
            lambda: saved(m, splits.with_format(), r, world),
        ]
    )()
    return splits[r.choice(["train", "test"])]


def saved(m, d, r, world):
    world.saves += 1
    path = f"{r.choice([world.folder, world.folder, f'memory:/{world.folder}'])}/{m.__name__}{world.saves}"
    d.save_to_disk(path)
    return m.load_from_disk(path)


def exported(m, d, r, world):
    way = r.choice(["dict", "list", "parquet", "pickle", "deepcopy"])
    if way == "parquet":
        world.saves += 1
        d.to_parquet(path := str(world.folder / f"{m.__name__}{world.saves}.parquet"))
        return m.Dataset(pq.read_table(path))
    if way in ("dict", "list"):
        return getattr(m.Dataset, f"from_{way}")(getattr(d, f"to_{way}")())
    return copy.deepcopy(d) if way == "deepcopy" or d.format["type"] == "custom" else pickle.loads(pickle.dumps(d))


def interleave(m, d, r, world):
    strategy = r.choice(feedline.datasets._table.selection.STRATEGIES)
    parts = [d.skip(0), d.shuffle(1).take(len(d) // 2 + 1)]
    return m.interleave_datasets(parts, r.choice([None, [0.3, 0.7]]), r.randrange(9), stopping_strategy=strategy)


def edit_features(m, d, r, world):
    d = d.with_format().select_columns("n").add_column("label", [0] * len(d))
    d.features["label"] = m.ClassLabel(names=["no", "yes"])
    return d


def other_column(d, r):
    return r.choice([name for name in d.column_names if name != "n"])


def sort(m, d, r, world):
    names = [r.choice([name for name in ("n", "x", "kind", "text", "gap") if name in d.column_names])]
    return d.sort(names, reverse=r.random() < 0.5, null_placement=r.choice(["at_start", "at_end"]))


STEPS = {
    "map rows": map_rows,
    "map batches": map_batches,
    "map editing": map_editing,
    "map impurely": map_impurely,
    "map randomly": map_randomly,
    "map frames": map_frames,
    "filter": filter_rows,
    "format": set_format,
    "transform": set_transform,
    "cast": cast,
    "split": split,
    "by splits": by_splits,
    "save": saved,
    "export": exported,
    "interleave": interleave,
    "sort": sort,
    "shuffle": lambda m, d, r, _: d.shuffle(r.randrange(9)),
    "select": lambda m, d, r, _: d.select([r.randrange(len(d)) for _ in range(r.randint(1, 12))]),
    "slice": lambda m, d, r, _: r.choice([d.take, d.skip])(r.randrange(len(d))),
    "shard": lambda m, d, r, _: d.shard(3, r.randrange(3), contiguous=r.random() < 0.5),
    "repeat": lambda m, d, r, _: d.repeat(2),
    "concatenate": lambda m, d, r, _: m.concatenate_datasets(
        [r.choice([d.skip(0), d.shuffle(2), d.take(1)]) for _ in range(2)]
    ),
    "beside": lambda m, d, r, _: m.concatenate_datasets(
        [d, d.select_columns("n").rename_column("n", f"n{d.num_columns}").shuffle(1)], axis=1
    ),
    "rename": lambda m, d, r, _: d.rename_column(name := other_column(d, r), f"{name}_"),
    "remove": lambda m, d, r, _: d.remove_columns(other_column(d, r)),
    "select columns": lambda m, d, r, _: d.select_columns(some_columns(d, r)[::-1]),
    "add column": lambda m, d, r, _: d.with_format().add_column(
        f"added{d.num_columns}", r.choice([list, np.array])(range(len(d)))
    ),
    "add item": lambda m, d, r, _: d.add_item(d.with_format()[r.randrange(len(d))]),
    "flatten": lambda m, d, r, _: d.with_format().flatten(),
    "flatten indices": lambda m, d, r, _: d.with_format().flatten_indices(),
    "edit features": edit_features,
    "stratify": lambda m, d, r, _: (
        d.with_format().class_encode_column("kind").train_test_split(0.5, stratify_by_column="kind", seed=1)["test"]
    ),
    "classes": lambda m, d, r, _: d.with_format().class_encode_column(r.choice(["kind", "flag"])),
}
WEIGHTS = [{"map impurely": 4, "map editing": 3, "map rows": 3, "format": 3, "filter": 2}.get(n, 1) for n in STEPS]


def plain(value):
    """Something that `==` can compare, with the types of the values in it."""
    if isinstance(value, pa.Table):
        return "arrow", plain(value.to_pydict())
    if isinstance(value, pd.DataFrame):
        return "pandas", list(value), len(value), value["n"].tolist() if "n" in value else None
    if isinstance(value, Mapping):
        return [(name, plain(inner)) for name, inner in value.items()]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "OSU":
        return plain(value.tolist())
    if isinstance(
        value, np.ndarray | np.generic
    ):  # A lone float is 64 bits wide in `datasets`, and a batch of them 32.
        return "numpy", value.dtype.kind.replace("u", "i"), value.ndim and value.dtype.itemsize, repr(value.tolist())
    if isinstance(value, torch.Tensor):
        return str(value.dtype), repr(value.tolist())
    return [plain(inner) for inner in value] if isinstance(value, list | tuple) else repr(value).replace("nan", "None")


def observed(m, d, r, world):
    seen = {"columns": d.column_names, "rows": repr(d.to_dict()).replace("nan", "None"), "format": d.format["type"]}
    seen["effects"] = repr((world.values, world.counts, world.tally, sorted(world.scaler.seen)))
    if world.widths_count:
        seen["features"] = feedline.datasets.Features(d.features)
    if len(d) and r.random() < 0.3 and d.format["type"] is None:
        d = d.with_format(r.choice(FORMATS))
    keys = (
        [r.randrange(-len(d), len(d)), slice(r.randrange(len(d)), None, r.choice([1, 2])), [0, len(d) - 1]]
        if len(d)
        else []
    )
    reads = {f"[{key}]": functools.partial(d.__getitem__, key) for key in keys}
    reads |= {"iteration": lambda: list(d.take(min(len(d), 3))), "iter": lambda: list(d.iter(7))}
    if len(d) and d.format["type"] not in ("pandas", "arrow"):
        loader = feedline.data.DataLoader if m is feedline.datasets else torch.utils.data.DataLoader
        collate = r.choice([None, list])
        reads |= {"column": lambda: d["n"][:], "loader": lambda: list(loader(d, 5, collate_fn=collate))}
        # Their dataset keeps its meaning in our loader.
        if m is not feedline.datasets and (expected := attempt(reads["loader"])) is not None:
            got = plain(list(feedline.data.DataLoader(d, 5, collate_fn=collate)))
            assert got == expected, f"their dataset, {d.format}:\n    ours {got!r:.700}\n  theirs {expected!r:.700}"
    return seen, reads


def attempt(read):
    try:
        return plain(read())
    except Exception:
        return None


def run(m, seed, folder, number, steps):
    """The dataset and its surroundings after `steps`, and those of the steps that were taken."""
    r = random.Random(seed)
    names = r.sample(list(COLUMNS), r.randint(0, 5))
    rows = [{"n": n} | {name: COLUMNS[name](n, r) for name in names} for n in range(r.choice([1, 4, 9, 14, 14, 40]))]
    world = SimpleNamespace(folder=folder, run=number, saves=100 * number, values=[], counts={}, widths_count=True)
    world.tally, world.scaler = SimpleNamespace(calls=0), Scaler(1)
    d = m.Dataset.from_list(rows)
    for place, name in enumerate(steps):
        try:
            d = STEPS[name](m, d, random.Random(f"{seed} {place}"), world)
        except Exception:
            if m is feedline.datasets:
                raise
            return run(m, seed, folder, number, steps[:place])
        if len(d) == 0:
            return run(m, seed, folder, number, steps[: place + 1]) if place + 1 < len(steps) else (d, world, steps)
    return d, world, steps


def compare(seed, folder, number, steps, expected):
    d, world, _ = run(feedline.datasets, seed, folder, number, steps)
    seen, reads = observed(feedline.datasets, d, random.Random(seed), world)
    seen |= {name: plain(read()) for name, read in reads.items() if expected.get(name) is not None}
    for name, value in seen.items():
        assert value == expected[name], f"{name}:\n    ours {value!r:.700}\n  theirs {expected[name]!r:.700}"


@contextlib.contextmanager
def surroundings():
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        try:
            yield Path(folder)
        finally:
            os.environ.pop("TABLE_PROGRAMS", None)


def check(seed):
    import datasets

    datasets.disable_progress_bars()
    r = random.Random(seed)
    steps = r.choices(list(STEPS), WEIGHTS, k=r.randint(1, 4))
    with surroundings() as folder:
        for number in range(2):
            if number == 0 or "map impurely" in steps:
                d, world, steps = run(datasets, seed, folder, number, steps)
                expected, reads = observed(datasets, d, random.Random(seed), world)
                expected |= {name: attempt(read) for name, read in reads.items()}
            try:
                compare(seed, folder, number, steps, expected)
            except Exception as error:
                raise AssertionError(
                    f"Run {number + 1} of {steps} differs in {type(error).__name__} {error}"
                ) from error
