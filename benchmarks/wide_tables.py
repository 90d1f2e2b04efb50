"""Every verb and reader of tables and streams beside `datasets`, on small and large inputs of four shapes.

[ONLY=PATTERN] python benchmarks/wide_tables.py    # The pattern picks cases by their "title: name".
"""

import functools
import io
import tarfile

import numpy as np
import pyarrow as pa
from harness import compare_calls, drain, summary
from offline import LIBRARIES, ROOT, empty_folder, saved
from samples import long_strings, many_columns, nested, records

import feedline

FRESH = {"load_from_cache_file": False}
SHAPES = {  # What makes the table, and its small and large row counts.
    "short text": (records, 200, 100_000),
    "500 columns": (many_columns, 50, 500),
    "100 KB strings": (long_strings, 20, 1_000),
    "nested": (nested, 200, 10_000),
}


def first(dataset):
    """One read, so that neither library can leave all its work for later."""
    return dataset[len(dataset) // 2]


def picks(dataset):
    return np.random.default_rng(0).integers(0, len(dataset), min(len(dataset), 500)).tolist()


VERBS = {
    "select": lambda m, d: first(d.select(picks(d))),
    "shuffle": lambda m, d: first(d.shuffle(0, **FRESH)),
    "sort": lambda m, d: first(d.sort("label", **FRESH)),
    "shard, take, skip": lambda m, d: first(d.shard(2, 1).skip(2).take(5)),
    "repeat": lambda m, d: first(d.repeat(3)),
    "train_test_split": lambda m, d: first(d.train_test_split(0.2, seed=0, **FRESH)["train"]),
    "filter": lambda m, d: first(d.filter(lambda row: row["label"] > 3, **FRESH)),
    "filter by batch": lambda m, d: first(d.filter(lambda b: [n > 3 for n in b["label"]], batched=True, **FRESH)),
    "map": lambda m, d: first(d.map(lambda row: {"n": row["label"] + 1}, **FRESH)),
    "map by batch": lambda m, d: first(d.map(lambda b: {"n": [n + 1 for n in b["label"]]}, batched=True, **FRESH)),
    "map that rewrites rows": lambda m, d: first(d.map(lambda row: dict(row), **FRESH)),
    "add_item": lambda m, d: first(d.add_item(d[0])),
    "add_column": lambda m, d: first(d.add_column("n", list(range(len(d))))),
    "rename, remove, select columns": lambda m, d: first(
        d.rename_column("label", "y").remove_columns("id").select_columns("y")
    ),
    "cast_column": lambda m, d: first(d.cast_column("label", m.Value("int32"))),
    "class_encode_column": lambda m, d: first(d.class_encode_column("label")),
    "flatten": lambda m, d: first(d.flatten()),
    "flatten_indices": lambda m, d: first(d.select(range(len(d) - 1, -1, -1)).flatten_indices()),
    "unique": lambda m, d: d.unique("label"),
    "concatenate_datasets": lambda m, d: first(m.concatenate_datasets([d, d])),
    "interleave_datasets": lambda m, d: first(m.interleave_datasets([d, d], [0.3, 0.7], seed=0)),
    "rows": lambda m, d: drain(d),
    "iter": lambda m, d: drain(d.iter(64)),
    "iter, numpy": lambda m, d: drain(d.with_format("numpy").iter(64)),
    "iter, torch": lambda m, d: drain(d.with_format("torch").iter(64)),
    "iter, pandas": lambda m, d: drain(d.with_format("pandas").iter(512)),
    "iter, arrow": lambda m, d: drain(d.with_format("arrow").iter(512)),
    "ds[i]": lambda m, d: [d[index] for index in picks(d)],
    "ds[list]": lambda m, d: d[picks(d)],
    "a column": lambda m, d: list(d["label"]),
    "to_pandas": lambda m, d: d.to_pandas(),
    "to_dict": lambda m, d: d.to_dict(),
    "to_list": lambda m, d: d.to_list(),
    "to_parquet": lambda m, d: d.to_parquet(f"{empty_folder()}/a"),
    "to_csv": lambda m, d: d.to_csv(f"{empty_folder()}/a"),
    "to_json": lambda m, d: d.to_json(f"{empty_folder()}/a"),
    "save_to_disk": lambda m, d: d.save_to_disk(empty_folder()),
}
STREAM_VERBS = {
    "rows": lambda m, s: s,
    "iter": lambda m, s: s.iter(64),
    "shuffle": lambda m, s: s.shuffle(0, max_buffer_input_shards=1),
    "map": lambda m, s: s.map(lambda row: {"n": row["label"] + 1}),
    "map by batch": lambda m, s: s.map(lambda b: {"n": [n + 1 for n in b["label"]]}, batched=True),
    "filter": lambda m, s: s.filter(lambda row: row["label"] > 3),
    "skip, take": lambda m, s: s.skip(10).take(5),
    "shard, repeat": lambda m, s: s.shard(2, 0).repeat(2),
    "batch": lambda m, s: s.batch(64),
    "column verbs": lambda m, s: s.rename_column("label", "y").remove_columns("id").cast_column("y", m.Value("int32")),
    "torch format": lambda m, s: s.with_format("torch").iter(64),
    "interleave_datasets": lambda m, s: m.interleave_datasets([s.shard(2, 0), s.shard(2, 1)], [0.3, 0.7], seed=0),
    "concatenate_datasets": lambda m, s: m.concatenate_datasets([s.shard(2, 0), s.shard(2, 1)]),
}


def verbs(title, table):
    opened = saved("table", table)
    tables = {library: opened(library) for library in LIBRARIES.values()}
    calls = {name: lambda m, verb=verb: verb(m, tables[m]) for name, verb in VERBS.items()}
    columns, rows, frame = map(functools.cache, (table.to_pydict, table.to_pylist, table.to_pandas))
    calls |= {
        "load_from_disk": lambda m: first(opened(m)),
        "from_dict": lambda m: m.Dataset.from_dict(columns()),
        "from_list": lambda m: m.Dataset.from_list(rows()),
        "from_pandas": lambda m: m.Dataset.from_pandas(frame()),
        "from_generator": lambda m: m.Dataset.from_generator(
            rows().__iter__, cache_dir=empty_folder(), fingerprint="a"
        ),
    }
    compare_calls(f"table, {title}", LIBRARIES, calls)
    calls = {
        name: lambda m, verb=verb: drain(verb(m, tables[m].to_iterable_dataset(4)))
        for name, verb in STREAM_VERBS.items()
    }
    compare_calls(f"stream, {title}", LIBRARIES, calls)


def read(title, sources):
    def load(builder, options, library):
        return library.load_dataset(builder, split="train", cache_dir=empty_folder(), **options)

    def stream(builder, options, library):
        return drain(library.load_dataset(builder, split="train", streaming=True, **options).iter(256))

    for name, how in (("load", load), ("streaming", stream)):
        calls = {kind: functools.partial(how, kind.split()[0], options) for kind, options in sources.items()}
        compare_calls(f"{name}, {title}", LIBRARIES, calls)


def files(title, table, parts=1):
    (folder := ROOT / title).mkdir()
    dataset, kinds = feedline.datasets.Dataset(table), ["parquet", "json", "csv", "json gz"]
    kinds += ["text"] * ("text" in table.column_names)
    for part in range(parts):
        rows = dataset.shard(parts, part)
        for kind in kinds[:3]:
            getattr(rows, f"to_{kind}")(folder / f"{part}.{kind}")
        with pa.output_stream(folder / f"{part}.gz") as packed:
            packed.write((folder / f"{part}.json").read_bytes())
        if "text" in kinds:
            (folder / f"{part}.text").write_text("\n".join(rows["text"]))
    read(title, {kind: {"data_files": f"{folder}/*.{kind.split()[-1]}"} for kind in kinds})


def media(count):
    from PIL import Image

    Image.new("RGB", (32, 32), "teal").save(picture := io.BytesIO(), "PNG")
    with tarfile.open(ROOT / f"{count}.tar", "w") as archive:
        for number in range(count):
            (path := ROOT / f"{count} images" / str(number % 10) / f"{number}.png").parent.mkdir(
                parents=True, exist_ok=True
            )
            path.write_bytes(picture.getvalue())
            archive.add(path, path.name)
    sources = {"imagefolder": {"data_dir": str(path.parents[1])}, "webdataset": {"data_files": archive.name}}
    read(f"{count:,} thumbnails", sources)


if __name__ == "__main__":
    for shape, (make, *sizes) in SHAPES.items():
        for size in sizes:
            verbs(f"{size:,} rows, {shape}", made := make(size))
            files(f"{size:,} rows, {shape}", made)
    files("500 files of 20 rows", records(10_000), 500)
    media(50)
    media(10_000)
    summary()
