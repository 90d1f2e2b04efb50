"""The loader beside torch's, on tensors and on user code.

python benchmarks/loader.py [tensors opaque overheads start resume]
"""

from __future__ import annotations

import functools
import statistics
import sys
import time

import numpy as np
import torch
from harness import CORES, WORKER_SETTINGS, Contender, compare

import feedline.data

STOCK = torch.utils.data


def loader(name, data, dataset, batch_size, settings=WORKER_SETTINGS, **options):
    return Contender(name, lambda **more: data.DataLoader(dataset(), batch_size, **options, **more), settings)


def tensors():
    rows = 500_000

    def dataset(data):
        return data.TensorDataset(torch.randn(rows, 50), torch.arange(rows))

    def nested():
        halves = feedline.data.random_split(dataset(feedline.data), [0.5, 0.5])
        return feedline.data.StackDataset(x=feedline.data.ConcatDataset(halves), y=torch.arange(rows))

    ours, theirs = functools.partial(dataset, feedline.data), functools.partial(dataset, STOCK)
    entries = [
        loader("feedline", feedline.data, ours, 200, shuffle=True),
        loader("torch's TensorDataset", feedline.data, theirs, 200, shuffle=True),
        loader("Stack of Concat of Subsets", feedline.data, nested, 200, shuffle=True),
        loader("our TensorDataset in torch's loader", STOCK, ours, 200, shuffle=True),
    ]
    compare("tensors: 50 floats a row, batch 200", rows, [loader("torch", STOCK, theirs, 200, shuffle=True)], entries)


class Made(STOCK.Dataset):
    def __init__(self, length, make):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


class Counter(STOCK.IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        info = STOCK.get_worker_info()
        return iter(range(self.length) if info is None else range(info.id, self.length, info.num_workers))


def opaque():
    dataset = functools.partial(Made, 6400, lambda index: (np.full((3, 200, 200), index, np.float32), index))
    peer, ours = (
        loader(name, data, dataset, 32, shuffle=True) for name, data in (("torch", STOCK), ("feedline", feedline.data))
    )
    compare("opaque: a 480 KB array from a user's class, batch 32", 6400, [peer], [ours])


def overheads():
    row, text = torch.randn(16), "a sentence of ordinary length, " * 4
    samples = {
        "an int": lambda index: index,
        "a small tensor": lambda index: (row, index),
        "a string": lambda index: text + str(index),
        "a nested dict": lambda index: {"x": {"a": row, "b": np.ones(8)}, "y": [index, 0.5], "name": "n"},
    }
    cases = {name: functools.partial(Made, make=make) for name, make in samples.items()} | {
        "an iterable of ints": Counter
    }
    for name, dataset in cases.items():
        for batch_size, count in ((1, 4000), (32, 32_000), (4096, 409_600)):
            for settings in WORKER_SETTINGS[:2]:
                make = functools.partial(dataset, count)
                peer, ours = (
                    loader("torch", STOCK, make, batch_size, [settings]),
                    loader("feedline", feedline.data, make, batch_size, [settings]),
                )
                compare(f"{name}, batch {batch_size}", count, [peer], [ours], epochs=3)


def start():
    print(
        "\n### Milliseconds to the first batch of 1M shuffled samples\n\n| Workers | torch | feedline |\n|--:|--:|--:|"
    )
    for workers in (0, CORES):
        medians = []
        for data in (STOCK, feedline.data):
            seconds = []
            for _ in range(9):
                began = time.perf_counter()
                batches = iter(data.DataLoader(Made(1_000_000, int), 32, True, num_workers=workers))
                next(batches)
                seconds.append(time.perf_counter() - began)
                del batches
            medians.append(1000 * statistics.median(seconds))
        print(f"| {workers} | {medians[0]:.1f} | {medians[1]:.1f} |")


def resume():
    dataset = feedline.data.TensorDataset(torch.arange(10_000_000))
    first, second = (feedline.data.DataLoader(dataset, 1000, True, seed=0) for _ in range(2))
    batches = iter(first)
    for _ in range(9000):
        next(batches)
    state, began = first.state_dict(), time.perf_counter()
    second.load_state_dict(state)
    batch = next(iter(second))
    seconds = time.perf_counter() - began
    assert torch.equal(batch[0], next(batches)[0])
    print(f"\nResuming at 90% of 10 million shuffled samples: {seconds:.2f} s to the next batch")


if __name__ == "__main__":
    benchmarks = {function.__name__: function for function in (tensors, opaque, overheads, start, resume)}
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
