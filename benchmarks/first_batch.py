"""Seconds from the end of the imports to the first batch. Run it twice: the first run may compile.

python benchmarks/first_batch.py FOLDER
"""

import sys
import time

from feedline.data import DataLoader
from feedline.vision import datasets
from feedline.vision import transforms as t

start = time.perf_counter()
dataset = datasets.ImageFolder(sys.argv[1], t.Compose([t.RandomResizedCrop(224), t.ToTensor()]))
next(iter(DataLoader(dataset, 64, shuffle=True, num_workers=2)))
print(f"First batch of {len(dataset):,} files after {time.perf_counter() - start:.2f} s")
