"""What the folders beside this file hold. To add one, run `python cases.py FOLDER` with that release on the path.

A file that exists is never written again, since it stands for what users have on their disks.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from feedline import data, datasets
from feedline.data import DataLoader
from feedline.vision import transforms
from feedline.vision.datasets import ImageFolder

CUT = 3  # The batches that were taken before the state was saved.


def picture(number):
    return Image.fromarray((np.arange(27).reshape(3, 3, 3) + 10 * number).astype(np.uint8))


def rows():
    return [
        {
            "id": n,
            "text": None if n == 2 else f"é{n}",
            "score": n / 4,
            "flag": n % 2 == 0,
            "label": n % 3,
            "tokens": list(range(n)),
            "pair": [n, -n],
            "meta": {"name": f"n{n}", "tags": ["a"] * n},
            "boxes": [{"x": k} for k in range(n)],
            "grid": [[n, 1], [2, 3]],
            "image": picture(n),
        }
        for n in range(5)
    ]


def features():
    value, many = datasets.Value, datasets.List
    kinds = [value("int32"), value("string"), value("float32"), value("bool"), datasets.ClassLabel(names=list("xyz"))]
    kinds += [many(value("int64")), many(value("int8"), length=2)]
    kinds += [{"name": value("string"), "tags": many(value("string"))}, many({"x": value("int64")})]
    kinds += [datasets.Array2D((2, 2), "int16"), datasets.Image()]
    return datasets.Features(dict(zip(rows()[0], kinds, strict=True)))


class Counting(data.IterableDataset):
    def __iter__(self):
        return iter(range(20))


class Remembering(data.IterableDataset):
    place = 0

    def __iter__(self):
        while self.place < 20:
            self.place += 1
            yield self.place
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def numbers():
    return data.TensorDataset(torch.arange(24))


def table(start=0):
    return datasets.Dataset.from_dict({"id": list(range(start, start + 24))})


def stream(start=0):
    return table(start).to_iterable_dataset(num_shards=4)


def distributed(_):
    sampler = data.DistributedSampler(numbers(), num_replicas=2, rank=1, seed=3)
    sampler.set_epoch(2)
    return DataLoader(numbers(), 2, sampler=sampler)


def image_folder(folder):
    for number in range(12):
        (folder / "ab"[number % 2]).mkdir(exist_ok=True)
        picture(number).save(folder / "ab"[number % 2] / f"{number}.png")
    chain = transforms.Compose([transforms.RandomCrop(1), transforms.PILToTensor()])
    return DataLoader(ImageFolder(folder, chain), 2, shuffle=True)


def with_tokens(row):
    return {"tokens": [row["id"]] * (1 + row["id"] % 3)}


def is_kept(row):
    return row["id"] % 5 != 0


def packed(_):
    return DataLoader(stream().shuffle(seed=1, buffer_size=8).map(with_tokens).filter(is_kept).pack(3, "tokens"), 2)


def interleaved(_):
    return DataLoader(datasets.interleave_datasets([stream(), stream(100)], probabilities=[0.6, 0.4], seed=2), 4)


def pipe(_):
    from feedline.datapipes.iter import IterableWrapper  # Not in every release.

    return DataLoader(IterableWrapper(range(24)).shuffle(buffer_size=8), 3)


def long_lines(name, header, line):
    """A stream of 10 MB, whose state is saved past its first block."""

    def make(folder):
        (folder / name).write_text(header + "".join(line % (number, "x" * 100_000) for number in range(100)))
        return DataLoader(datasets.load_dataset(folder / name, split="train", streaming=True).select_columns("id"), 30)

    return make


STATES = {
    "csv_stream": long_lines("rows.csv", "id,text\n", "%d,%s\n"),
    "json_stream": long_lines("rows.jsonl", "", '{"id": %d, "text": "%s"}\n'),
    "list": lambda _: DataLoader(list(range(24)), 3, shuffle=True),
    "tensors": lambda _: DataLoader(numbers(), 3, shuffle=True),
    "distributed": distributed,
    "iterable": lambda _: DataLoader(Counting(), 3),
    "stateful_iterable": lambda _: DataLoader(Remembering(), 3),
    "table": lambda _: DataLoader(table(), 3, shuffle=True),
    "image_folder": image_folder,
    "subset": lambda _: DataLoader(data.Subset(numbers(), np.arange(23, 3, -1)), 3, shuffle=True),
    "packed": packed,
    "interleaved": interleaved,
    "stream": lambda _: stream().shuffle(seed=4, buffer_size=8),
    "pipe": pipe,
}


def plain(value):
    return json.loads(json.dumps(value, default=lambda array: array.tolist()))


def write(folder):
    if not (folder / "dataset").exists():
        dataset = datasets.Dataset.from_list(rows(), features=features())
        dataset.save_to_disk(folder / "dataset")
        splits = {"train": dataset.select([3, 0, 4]), "test": dataset.select([2, 1])}
        datasets.DatasetDict(splits).save_to_disk(folder / "splits")
    for name, make in STATES.items():
        if (path := folder / f"{name}.json").exists():
            continue
        with tempfile.TemporaryDirectory() as scratch:
            torch.manual_seed(7)
            source = make(Path(scratch))
            batches = iter(source)
            for _ in range(CUT):
                next(batches)
            state = json.loads(json.dumps(source.state_dict()))
            path.write_text(json.dumps({"state": state, "rest": plain(list(batches))}) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
