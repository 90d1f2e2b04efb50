"""Pipes beside torch's.

python benchmarks/pipes.py cheap            # map, filter, shuffle and batch on integers
python benchmarks/pipes.py pngs FOLDER      # a CSV that lists MNIST's files: open, augment, batch 32, collate
"""

from __future__ import annotations

import csv
import functools
import operator
import os
import sys

import torch
import torch.utils.data.datapipes.iter as stock
import torchvision
from harness import WORKER_SETTINGS, Contender, compare
from PIL import Image

import feedline
import feedline.datapipes.iter as ours

StockLoader = torch.utils.data.DataLoader


def not_a_third(number):
    return number % 3 != 0


def cheap():
    for count in (1_000, 300_000):

        def chain(pipes, count=count):
            numbers = pipes.IterableWrapper(range(count)).sharding_filter()
            return numbers.map(operator.neg).filter(not_a_third).shuffle().batch(32)

        def loaded(name, kind, pipes):
            return Contender(name, lambda **more: kind(chain(pipes).collate(), None, **more), WORKER_SETTINGS)

        bare = [Contender(name, functools.partial(chain, pipes)) for name, pipes in (("torch", stock), ("ours", ours))]
        compare(f"{count:,} integers, iterated", count, bare[:1], bare[1:])
        entries = [loaded("feedline", feedline.DataLoader, ours), loaded("ours in torch's loader", StockLoader, ours)]
        compare(f"{count:,} integers, collated in a loader", count, [loaded("torch", StockLoader, stock)], entries)


def csv_rows(file):
    """torchdata's parser went with its pipes, so torch's side reads the rows like this."""
    return list(csv.reader(file[1]))[1:]


def labelled(folder, row):
    return os.path.join(folder, row[0]), int(row[1])


def opened(pair):
    return Image.open(pair[0]), pair[1]


def transformed(transform, pair):
    return transform(pair[0]), pair[1]


def pngs(folder):
    def chain(pipes, t, collate):
        steps = t.Compose([t.Resize(32), t.RandomCrop((28, 28)), t.ToTensor(), t.Normalize((0.5,), (0.5,))])
        files = pipes.FileOpener([os.path.join(folder, "train.csv")])
        rows = files.parse_csv(skip_lines=1) if pipes is ours else files.map(csv_rows).unbatch()
        pairs = rows.map(functools.partial(labelled, folder)).shuffle(buffer_size=45_000).sharding_filter()
        return pairs.map(opened).map(functools.partial(transformed, steps)).batch(32, drop_last=True).map(collate)

    def loaded(name, kind, *parts):
        return Contender(name, lambda **more: kind(chain(*parts), shuffle=True, **more), WORKER_SETTINGS[:2])

    mine = ours, feedline.vision.transforms, feedline.data.default_collate
    peer = loaded("torch", StockLoader, stock, torchvision.transforms, torch.utils.data.default_collate)
    entries = [loaded("feedline", feedline.DataLoader, *mine), loaded("ours in torch's loader", StockLoader, *mine)]
    compare("MNIST's files through a pipe", 60_000, [peer], entries, epochs=3)


if __name__ == "__main__":
    {"cheap": cheap, "pngs": pngs}[sys.argv[1]](*sys.argv[2:])
