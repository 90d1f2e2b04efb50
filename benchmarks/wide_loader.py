"""The loader's datasets, samplers and batch sizes beside torch's, the time to import, and the commands.

[ONLY=PATTERN] python benchmarks/wide_loader.py    # The pattern picks cases by their "title: name".
"""

import functools
import subprocess
import sys

import numpy as np
import torch
from harness import CORES, compare_calls, drain, summary
from loader import Counter, Made
from offline import ROOT, empty_folder
from PIL import Image
from samples import records

import feedline

LIBRARIES = {"torch": torch.utils.data, "feedline": feedline.data}


def batches(length, batch_size, workers):
    rows = torch.rand(length, 50)
    datasets = {
        "TensorDataset": lambda m: m.TensorDataset(rows, rows[:, 0]),
        "random_split of a ConcatDataset": lambda m: m.random_split(m.ConcatDataset([rows, rows]), [0.5, 0.5])[0],
        "StackDataset": lambda m: m.StackDataset(x=rows, y=rows),
        "a NumPy array": lambda m: rows.numpy(),
        "a list of integers": lambda m: list(range(length)),
        "a class, tensor and label": lambda m: Made(length, lambda i: (rows[i], i)),
        "a class, nested dict": lambda m: Made(length, lambda i: {"a": {"x": np.zeros(9), "n": i}, "s": "text"}),
        "a class, strings": lambda m: Made(length, str),
        "an iterable of integers": lambda m: Counter(length),
    }

    def epoch(make, library):
        dataset = make(library)
        drain(library.DataLoader(dataset, batch_size, not isinstance(dataset, Counter), num_workers=workers))

    calls = {name: functools.partial(epoch, make) for name, make in datasets.items()}
    compare_calls(f"loader, {length:,} samples, batch {batch_size}, {workers} workers", LIBRARIES, calls)


def samplers(length):
    data, weights, rows = range(length), torch.rand(length), [(torch.zeros(9), 1, "a")] * min(length, 4096)
    calls = {
        "SequentialSampler": lambda m: drain(m.SequentialSampler(data)),
        "RandomSampler": lambda m: drain(m.RandomSampler(data)),
        "SubsetRandomSampler": lambda m: drain(m.SubsetRandomSampler(data)),
        "WeightedRandomSampler": lambda m: drain(m.WeightedRandomSampler(weights, length)),
        "DistributedSampler": lambda m: drain(m.DistributedSampler(data, 8, 0)),
        "BatchSampler": lambda m: drain(m.BatchSampler(m.RandomSampler(data), 64, False)),
        "random_split": lambda m: m.random_split(data, [0.9, 0.1]),
        "default_collate": lambda m: m.default_collate(rows),
        "first batch": lambda m: next(iter(m.DataLoader(Made(length, int), 64, True))),
        "first batch, workers": lambda m: next(iter(m.DataLoader(Made(length, int), 64, True, num_workers=CORES))),
    }
    compare_calls(f"by itself, {length:,} samples", LIBRARIES, calls)


def programs():
    """A new process each time. A command's peer is the script that one would write in its place."""
    feedline.datasets.Dataset(records(400_000)).to_csv(table := ROOT / "rows.csv")
    (folder := ROOT / "images" / "class").mkdir(parents=True)
    for number in range(2000):
        Image.effect_noise((250, 200), 9).save(folder / f"{number}.jpg")
    load = f"import datasets; d = datasets.load_dataset('csv', data_files='{table}', split='train')"
    images = f"import torchvision as v; d = v.datasets.ImageFolder('{folder.parent}'"
    sheet = "v.transforms.ToTensor()); v.utils.save_image([d[i][0] for i in range(32)], 'sheet.png')"
    command = ["-m", "feedline"]
    cases = {
        "import the loader": ("import torch.utils.data", ["-c", "import feedline.data"]),
        "import tables": ("import datasets", ["-c", "import feedline.datasets"]),
        "import images": ("import torchvision", ["-c", "import feedline.vision"]),
        "import pipes": ("import torch.utils.data.datapipes.iter", ["-c", "import feedline.datapipes.iter"]),
        "info": (f"{load}; print(d, d[:3])", [*command, "info", table]),
        "convert": (f"{load}; d.to_parquet('a')", [*command, "convert", table, "a"]),
        "check": (f"{images}); print(len({{hash(i.tobytes()) for i, _ in d}}))", [*command, "check", folder.parent]),
        "show": (f"{images}, {sheet}", [*command, "show", folder.parent]),
    }

    def run(peer, ours, side):
        arguments = ours if side else ["-c", peer]
        subprocess.run([sys.executable, *arguments], cwd=empty_folder(), check=True, capture_output=True)

    calls = {name: functools.partial(run, *case) for name, case in cases.items()}
    compare_calls("a whole program", {"peer": 0, "feedline": 1}, calls, patience=9)


if __name__ == "__main__":
    for length, batch_size in ((100, 32), (2000, 1), (50_000, 32), (50_000, 4096)):
        for workers in (0, CORES):
            batches(length, batch_size, workers)
    samplers(100)
    samplers(2_000_000)
    programs()
    summary()
