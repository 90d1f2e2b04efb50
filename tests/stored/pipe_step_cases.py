"""One pipe for each kind of step. Run `python pipe_step_cases.py FOLDER` with a release, as for cases.py.

The pipes name their files relative to the current folder, since a state depends on the paths.
"""

import contextlib
import gzip
import json
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

from feedline.data import DataLoader
from feedline.datapipes import IterDataPipe
from feedline.datapipes.iter import FileLister, IterableWrapper, SampleMultiplexer
from feedline.datapipes.map import SequenceWrapper


class Twice(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return (item for item in self.source for _ in range(2))


class TwiceItemwise(Twice):
    itemwise = True


def write_files():
    """In the current folder."""
    names = [f"{number}.json" for number in range(6)]
    with tarfile.open("all.tar", "w") as tar, zipfile.ZipFile("all.zip", "w") as archive:
        for number, name in enumerate(names):
            Path(name).write_text(f"[{number},\n{number + 10}]\n")
            Path(f"{name}.gz").write_bytes(gzip.compress(Path(name).read_bytes()))
            tar.add(name)
            archive.write(name)


def numbers(start=0):
    return IterableWrapper(range(start, start + 24))


def files(mode="r"):
    return FileLister(".", "*.json").open_files(mode)


def odd(number):
    return number % 2


def even(number):
    return 1 - number % 2


def first(pair):
    return pair[0]


PIPES = {
    "numbers": numbers,
    "other numbers": lambda: numbers(1),
    "map": lambda: numbers().map(odd),
    "map of another function": lambda: numbers().map(even),
    "filter": lambda: numbers().filter(odd),
    "flatmap": lambda: numbers().flatmap(range),
    "flatmap of nothing": lambda: numbers().batch(2).flatmap(),
    "map_batches": lambda: numbers().map_batches(reversed, 5),
    "collate": lambda: numbers().batch(2).collate(),
    "enumerate": lambda: numbers().enumerate(),
    "shuffle": lambda: numbers().shuffle(buffer_size=5),
    "wider shuffle": lambda: numbers().shuffle(buffer_size=6),
    "header": lambda: numbers().header(9),
    "cycle": lambda: numbers().cycle(2),
    "random_split": lambda: numbers().random_split({"a": 0.5, "b": 0.5}, 1, target="a"),
    "other part": lambda: numbers().random_split({"a": 0.5, "b": 0.5}, 1, target="b"),
    "other split": lambda: numbers().random_split({"a": 0.5, "b": 0.5}, 2, target="b"),
    "batch": lambda: numbers().map(odd).batch(2),
    "larger batch": lambda: numbers().map(odd).batch(3),
    "unbatch": lambda: numbers().batch(5).unbatch(),
    "groupby": lambda: numbers().groupby(odd, group_size=2),
    "bucketbatch": lambda: numbers().bucketbatch(2, batch_num=3, sort_key=sorted),
    "max_token_bucketize": lambda: numbers().map(str).max_token_bucketize(4),
    "more tokens": lambda: numbers().map(str).max_token_bucketize(5),
    "concat": lambda: numbers().concat(numbers(50)),
    "zip": lambda: numbers().zip(numbers(50)),
    "mux": lambda: numbers().mux(numbers(50)),
    "mix": lambda: SampleMultiplexer({numbers(): 1, numbers(50): 3}, seed=1),
    "other weights": lambda: SampleMultiplexer({numbers(): 1, numbers(50): 1}, seed=1),
    "unseeded mix": lambda: SampleMultiplexer({numbers(): 1, numbers(50): 3}),
    "zip_with_iter": lambda: numbers().zip_with_iter(numbers(), abs, merge_fn=max),
    "fork": lambda: numbers().fork(2)[0],
    "other branch": lambda: numbers().fork(2)[1],
    "demux": lambda: numbers().demux(2, odd)[1],
    "sharding_filter": lambda: numbers().sharding_filter(),
    "fullsync": lambda: numbers().fullsync(),
    "prefetch": lambda: numbers().prefetch(3),
    "in_memory_cache": lambda: numbers().in_memory_cache(),
    "own pipe": lambda: Twice(numbers()),
    "itemwise pipe": lambda: TwiceItemwise(numbers()),
    "generator": lambda: IterableWrapper(number for number in range(9)),
    "map pipe": lambda: SequenceWrapper(range(24)).shuffle(),
    "list_files": lambda: IterableWrapper(["."]).list_files("*.json"),
    "read": lambda: files().read_from_stream(),
    "read in pieces": lambda: files().read_from_stream(3),
    "readlines": lambda: files().readlines(),
    "later lines": lambda: files().readlines(skip_lines=1),
    "parse_csv": lambda: files().parse_csv(skip_lines=1),
    "parse_json_files": lambda: files().parse_json_files(),
    "fsspec": lambda: FileLister(".", "*.json").open_files_by_fsspec().parse_json_files(),
    "http": lambda: FileLister(".", "*.json").read_from_http().map(first),  # The files are never opened.
    "decompress": lambda: FileLister(".", "*.gz").open_files("b").decompress().parse_json_files(),
    "tar": lambda: FileLister(".", "*.tar").open_files("b").load_from_tar().parse_json_files().webdataset(),
    "zip archive": lambda: FileLister(".", "*.zip").open_files("b").load_from_zip().parse_json_files(),
}


def loader(name):
    return DataLoader(PIPES[name](), 2, collate_fn=repr, seed=5)


def interrupted(name):
    """The state after two batches, and the batches that follow it."""
    batches = iter(source := loader(name))
    next(batches), next(batches)
    return {"state": json.loads(json.dumps(source.state_dict())), "rest": list(batches)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_files()
        lines = [f"{json.dumps(name)}: {json.dumps(interrupted(name))}" for name in PIPES]
    (Path(sys.argv[1]) / "pipe_steps.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
