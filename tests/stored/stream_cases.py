"""Streams whose order or draws a later release has changed. They are saved as those of cases.py are."""

import json
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from feedline import DataLoader, datasets
from feedline.datasets.distributed import split_dataset_by_node

CUT = 3  # The batches that were taken before the state was saved.


def table(start=0, shards=3):
    return datasets.Dataset.from_dict({"id": range(start, start + 45)}).to_iterable_dataset(shards)


def parquet(folder):
    for number in range(40):
        pq.write_table(pa.table({"id": range(3 * number, 3 * number + 3)}), folder / f"{number:02}.parquet")
    return datasets.load_dataset(folder, split="train", streaming=True).shuffle(0, buffer_size=4)


def noise(starts):
    for number in range(70):
        yield {"id": starts[0] + number + 1000 * random.randrange(99)}


def generated():
    return datasets.IterableDataset.from_generator(noise, gen_kwargs={"starts": [0, 100]})


def with_noise(row):
    return {"id": row["id"] + 1000 * int(np.random.randint(99))}


def with_index(row, index):
    return {"id": row["id"] + 1000 * index}


def summed(rows):
    return {"id": [sum(rows["id"])]}


def second_epoch(_):
    loader = DataLoader(split_dataset_by_node(table().shuffle(1, buffer_size=4), 1, 2), 4)
    list(loader)
    return loader


STATES = {
    "stream_windows": lambda folder: DataLoader(parquet(folder), 5),
    "stream_windows_own": parquet,
    "stream_windows_ranks": lambda folder: DataLoader(split_dataset_by_node(parquet(folder), 1, 2), 5),
    "stream_second_epoch": second_epoch,
    "stream_unseeded": lambda _: DataLoader(table().shuffle().skip(10), 4),
    "stream_indexed": lambda _: DataLoader(table(shards=1).map(with_index, with_indices=True).shuffle(2), 4),
    "stream_batched": lambda _: DataLoader(
        split_dataset_by_node(table().map(summed, batched=True, batch_size=2), 1, 2), 2
    ),
    "stream_concatenated": lambda _: DataLoader(datasets.concatenate_datasets([table(), table(100)]).shuffle(3), 4),
    "stream_generated": lambda _: DataLoader(generated().map(with_noise), 30),
    "stream_generated_own": lambda _: generated().map(with_noise),
    "stream_in_torchdata": lambda _: StatefulDataLoader(generated(), 10, num_workers=3),
}


def plain(value):
    return json.loads(json.dumps(value, default=lambda array: array.tolist()))


def write(folder):
    for name, make in STATES.items():
        if (path := folder / f"{name}.json").exists():
            continue
        with tempfile.TemporaryDirectory() as scratch:
            torch.manual_seed(7)
            source = make(Path(scratch))
            batches = iter(source)
            for _ in range(CUT):
                next(batches)
            state = plain(source.state_dict())
            path.write_text(json.dumps({"state": state, "rest": plain(list(batches))}) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
