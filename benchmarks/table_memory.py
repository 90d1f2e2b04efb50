"""The private memory that opening, shuffling and loading a saved dataset adds, in the loader and its workers.

python benchmarks/table_memory.py FOLDER
"""

import sys
from pathlib import Path

import psutil

from feedline.data import DataLoader
from feedline.datasets import Dataset, load_from_disk


def anonymous(process):
    """Pages that a fork shares count once."""
    return int(Path(f"/proc/{process.pid}/smaps_rollup").read_text().split("Pss_Anon:")[1].split()[0]) / 1024


def total():
    return sum(map(anonymous, [psutil.Process(), *psutil.Process().children()]))


Dataset.from_dict({"x": [[1], [2]]})[[1, 0]]  # Load the kernels, which any dataset needs.
before, size = total(), sum(file.stat().st_size for file in Path(sys.argv[1]).glob("*.arrow"))
dataset = load_from_disk(sys.argv[1]).shuffle(0).with_format("torch")
for options in ({}, {"num_workers": 2, "executor": "processes"}):
    steps = zip(range(2000), DataLoader(dataset, 256, **options), strict=False)
    peak = max(total() for step, _ in steps if step % 500 == 499)
    print(f"{size / 1e9:.1f} GB, {len(dataset):,} rows, {options or 'no workers'}: {peak - before:.0f} MB added")
