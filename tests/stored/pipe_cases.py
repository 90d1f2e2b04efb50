"""Pipes whose plans have changed since their states were saved. Run `python pipe_cases.py FOLDER` as for cases.py."""

import json
import random
import sys
from pathlib import Path

from feedline.data import DataLoader
from feedline.datapipes import IterDataPipe
from feedline.datapipes.iter import IterableWrapper, SampleMultiplexer

CUT = 7  # The batches that were taken before the state was saved.


class Stutter(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        for item in self.source:
            yield from [item] * random.randint(1, 2)


def numbers(start=0):
    return IterableWrapper(range(start, start + 60))


def memo():
    squares = {}
    return numbers().shuffle().map(lambda n: squares.setdefault(n, n * n)).map(lambda n: n + random.randrange(9))


def look_up():
    table = list(range(100, 160))
    return numbers().map(lambda n: table[n]).sharding_filter().map(lambda n: n + random.randrange(9))


PIPES = {
    "pipe_memo": memo,
    "pipe_look_up": look_up,
    "pipe_drawing": lambda: Stutter(numbers()),
    "pipe_mix": lambda: SampleMultiplexer({IterableWrapper(range(9)): 1, numbers(100): 3e-4, numbers(200): 1e-4}),
}


def loader(name):
    return DataLoader(PIPES[name](), 3, seed=5)


def write(folder):
    for name in PIPES:
        if not (path := folder / f"{name}.json").exists():
            batches = iter(source := loader(name))
            for _ in range(CUT):
                next(batches)
            state = json.loads(json.dumps(source.state_dict()))
            path.write_text(json.dumps({"state": state, "rest": [batch.tolist() for batch in batches]}) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
