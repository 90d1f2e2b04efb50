"""Streams that all differ, with every kind of step. The digests that a release gives them are saved."""

import json
import sys
import tempfile
from pathlib import Path

from feedline import datasets
from feedline.datasets.distributed import split_dataset_by_node


def files(folder, builder, **options):
    (folder / "a").write_text("".join(f'{{"id": {number}}}\n' for number in range(12)))
    return datasets.load_dataset(builder, data_files=str(folder / "a"), split="train", streaming=True, **options)


def numbers(count):
    for number in range(count):
        yield {"id": number}


def generated(count):
    return datasets.IterableDataset.from_generator(numbers, gen_kwargs={"count": count})


def tokens(row):
    return {"id": [1, 2]}


def table(start=0):
    return datasets.Dataset.from_dict({"id": range(start, start + 45)}).to_iterable_dataset(3)


STREAMS = {
    "csv": lambda folder: files(folder, "csv"),
    "csv with options": lambda folder: files(folder, "csv", skiprows=1, sep=":", na_values=["-"]),
    "csv with features": lambda folder: files(folder, "csv", features=datasets.Features(id=datasets.Value("string"))),
    "json": lambda folder: files(folder, "json"),
    "json with options": lambda folder: files(folder, "json", encoding="utf-8"),
    "text": lambda folder: files(folder, "text"),
    "text with options": lambda folder: files(folder, "text", keep_linebreaks=True, sample_by="document"),
    "arrow": lambda folder: files(folder, "arrow"),
    "webdataset": lambda folder: files(folder, "webdataset"),
    "generator": lambda _: generated(5),
    "other generator": lambda _: generated(6),
    "window": lambda _: generated(5).shuffle(0, buffer_size=3),
    "other window": lambda _: generated(5).shuffle(0, buffer_size=4),
    "table": lambda _: table(),
    "other table": lambda _: table(1),
    "shuffled": lambda _: table().shuffle(0),
    "other seed": lambda _: table().shuffle(1),
    "shard": lambda _: table().shard(2, 0),
    "every other shard": lambda _: table().shard(2, 0, contiguous=False),
    "resharded": lambda _: table().reshard(),
    "take": lambda _: table().take(3),
    "skip": lambda _: table().skip(3),
    "skip none": lambda _: table().skip(0),
    "stride": lambda _: split_dataset_by_node(table().skip(3), 0, 2),
    "repeat": lambda _: table().repeat(2),
    "endless": lambda _: table().repeat(None),
    "batch": lambda _: table().batch(2),
    "map": lambda _: table().map(tokens),
    "batched map": lambda _: table().map(tokens, batched=True, batch_size=2),
    "filter": lambda _: table().filter(bool),
    "pack": lambda _: table().map(tokens).pack(3),
    "select": lambda _: table().select_columns("id"),
    "remove": lambda _: table().remove_columns("id"),
    "rename": lambda _: table().rename_column("id", "x"),
    "cast": lambda _: table().cast_column("id", datasets.Value("int32")),
    "decode": lambda _: table().decode(False),
    "concatenated": lambda _: datasets.concatenate_datasets([table(), table()]),
    "aligned": lambda _: datasets.concatenate_datasets([table(), table().rename_column("id", "x")]),
    "beside": lambda _: datasets.concatenate_datasets([table(), table().rename_column("id", "x")], axis=1),
    "in turn": lambda _: datasets.interleave_datasets([table(), table()]),
    "by lot": lambda _: datasets.interleave_datasets(
        [table(), table()], [0.5, 0.5], 1, stopping_strategy="all_exhausted"
    ),
}


def digests(folder):
    return {name: make(folder).state_dict()["data"] for name, make in STREAMS.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (Path(sys.argv[1]) / "stream_digests.json").write_text(json.dumps(digests(Path(scratch)), indent=0) + "\n")
