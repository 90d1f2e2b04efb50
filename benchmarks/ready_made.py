"""MNIST and CIFAR-10 beside torchvision, on files of random pixels in the real formats and sizes.

python benchmarks/ready_made.py            # both
python benchmarks/ready_made.py mnist      # normalise, batch 64
python benchmarks/ready_made.py cifar      # padded random crop, flip, normalise, batch 128
"""

from __future__ import annotations

import argparse
import pickle
import struct
import tempfile
from pathlib import Path

import numpy as np
import torch
import torchvision
from harness import WORKER_SETTINGS, Contender, compare
from torchvision.transforms import v2

import feedline

SAMPLES, BATCH = {"mnist": 60_000, "cifar": 50_000}, {"mnist": 64, "cifar": 128}
TONES = {"mnist": ([0.1307], [0.3081]), "cifar": ([0.4914, 0.4822, 0.4465], [0.2470, 0.2435, 0.2616])}


def write_mnist(root, count, rng):
    (raw := root / "MNIST" / "raw").mkdir(parents=True)
    for split, size in (("train", count), ("t10k", 1)):
        for name, shape, most in (("images-idx3", (size, 28, 28), 256), ("labels-idx1", (size,), 10)):
            header = struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape)
            (raw / f"{split}-{name}-ubyte").write_bytes(header + rng.integers(0, most, shape, np.uint8).tobytes())


def write_cifar(root, count, rng):
    (folder := root / "cifar-10-batches-py").mkdir()
    batch = {"data": rng.integers(0, 256, (count, 3072), np.uint8), "labels": rng.integers(0, 10, count).tolist()}
    (folder / "train").write_bytes(pickle.dumps(batch))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))


def dataset(workload, root, vision, t):
    moves = [t.RandomCrop(32, padding=4), t.RandomHorizontalFlip()] if workload == "cifar" else []
    steps = [t.ToImage(), *moves, t.ToDtype(torch.float32, scale=True)] if t is v2 else [*moves, t.ToTensor()]
    transform = t.Compose([*steps, t.Normalize(*TONES[workload])])
    if workload == "mnist":
        return vision.datasets.MNIST(root, transform=transform)
    base = vision.datasets.CIFAR10
    unchecked = {"train_list": [["train", None]], "test_list": [], "meta": base.meta | {"md5": None}}
    return type("CIFAR10", (base,), unchecked)(root, transform=transform)


def run(workload, root, count, batch_size):
    def loader(name, kind, vision, t, settings=WORKER_SETTINGS):
        return Contender(
            name, lambda **more: kind(dataset(workload, root, vision, t), batch_size, True, **more), settings
        )

    (write_mnist if workload == "mnist" else write_cifar)(root, count, np.random.default_rng(0))
    stock, ours, vision = torch.utils.data.DataLoader, feedline.DataLoader, feedline.vision
    peers = [
        loader("torchvision", stock, torchvision, torchvision.transforms),
        loader("torchvision v2", stock, torchvision, v2),
    ]
    entries = [
        loader("feedline", ours, vision, vision.transforms, WORKER_SETTINGS[:2]),
        loader("feedline, no workers", ours, vision, vision.transforms, WORKER_SETTINGS[:1]),
        loader("torchvision's classes", ours, torchvision, torchvision.transforms, WORKER_SETTINGS[:2]),
        loader("our classes in torch's loader", stock, vision, vision.transforms),
    ]
    compare(f"{workload}: {count:,} images, batch {batch_size}", count, peers, entries, epochs=3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", nargs="?", choices=list(SAMPLES))
    parser.add_argument("--samples", type=int)
    parser.add_argument("--batch-size", type=int)
    args = parser.parse_args()
    for workload in [args.workload] if args.workload else SAMPLES:
        with tempfile.TemporaryDirectory() as temporary:
            run(workload, Path(temporary), args.samples or SAMPLES[workload], args.batch_size or BATCH[workload])
