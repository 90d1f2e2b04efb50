"""Start and abandon iterators of every kind for minutes. It fails if memory, threads, files or processes pile up.

python benchmarks/soak.py [MINUTES]
"""

import gc
import itertools
import random
import sys
import time

import numpy as np
import psutil
import torch
from offline import ROOT
from PIL import Image
from samples import tokens

import feedline
from feedline.datapipes.iter import FileLister
from feedline.vision import transforms as t

SAMPLES, SLACK_MB = 10, 30


class Own(torch.utils.data.Dataset):
    def __len__(self):
        return 500

    def __getitem__(self, index):
        if index == 7:
            raise KeyError(index)
        return np.zeros(20_000), index


class Flowing(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (np.zeros(5000) for _ in range(500))


def sources():
    (folder := ROOT / "images" / "class").mkdir(parents=True)
    for number in range(200):
        Image.effect_noise((120, 90), 9).save(folder / f"{number}.{('jpg', 'png', 'webp')[number % 3]}")
    table = feedline.datasets.Dataset(tokens(5000))
    table.to_parquet(ROOT / "a.parquet", batch_size=200)
    table.to_json(ROOT / "a.jsonl")
    streams = [feedline.load_dataset(str(file), split="train", streaming=True) for file in ROOT.glob("a.*")]
    return [
        Own(),
        Flowing(),
        table.with_format("torch"),
        feedline.vision.datasets.ImageFolder(folder.parent, t.Compose([t.RandomResizedCrop(64), t.ToTensor()])),
        FileLister(str(folder)).shuffle().open_files("b").read_from_stream().prefetch(8).map(lambda pair: len(pair[1])),
        *(stream.shuffle(0).map(lambda row: {"n": row["label"]}).with_format("torch") for stream in streams),
    ]


def abandon(dataset, rng):
    workers, executor = rng.choice([(0, "auto"), (2, "auto"), (2, "processes")])
    options = {"executor": executor, "persistent_workers": workers and rng.random() < 0.5}
    loader = feedline.DataLoader(dataset, 4, num_workers=workers, **options)
    for _ in range(2):
        try:
            list(itertools.islice(loader, rng.choice([0, 1, 5, 30])))
        except KeyError:
            loader.load_state_dict(loader.state_dict())


def held():
    gc.collect()
    time.sleep(1)  # For threads that are ending.
    me = psutil.Process()
    return me.memory_full_info().uss >> 20, me.num_threads(), me.num_fds(), len(me.children())


if __name__ == "__main__":
    seconds, datasets, rng, readings, count = 60 * float([*sys.argv, 10][1]), sources(), random.Random(0), [], 0
    print("| Iterators | MB | Threads | Descriptors | Processes |\n|--:|--:|--:|--:|--:|")
    for _ in range(SAMPLES):
        end = time.monotonic() + seconds / SAMPLES
        while time.monotonic() < end:
            abandon(rng.choice(datasets), rng)
            count += 2
        readings.append(held())
        print(f"| {count:,} | {' | '.join(map(str, readings[-1]))} |", flush=True)
    growth = np.min(readings[-3:], 0) - np.median(readings[:3], 0)
    sys.exit(f"They grew by {growth}." if (growth > [SLACK_MB, 0, 0, 0]).any() else 0)
