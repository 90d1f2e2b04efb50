"""Ray workers against one, on samples that each wait for 20 ms. It starts three nodes that can reach nothing else.

python benchmarks/cluster.py
"""

from __future__ import annotations

import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from ray_cluster import cluster, run_isolated

from feedline import DataLoader


class Waiting:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(0.02)
        return index


def rate(workers):
    loader = DataLoader(Waiting(200 * workers), 4, num_workers=workers, executor="ray", persistent_workers=True)
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        sum(1 for _ in loader)
        seconds.append(time.perf_counter() - began)
    samples = len(loader.dataset) / seconds[1]
    print(f"{workers} workers: {samples:.0f} samples/s, after {seconds[0] - seconds[1]:.1f} s to start")
    return samples


if __name__ == "__main__":
    if not os.environ.get("FEEDLINE_ISOLATED"):
        sys.exit(run_isolated([sys.executable, __file__]).returncode)
    with cluster([4, 4]):
        print(f"Eight give {rate(8) / rate(1):.1f} times one.")
