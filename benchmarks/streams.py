"""Streams beside Hugging Face `datasets` and webdataset.

python benchmarks/streams.py [parquet jsonl verbs latency tar planning] [--rows N] [--images FOLDER]
"""

from __future__ import annotations

import contextlib
import io
import itertools
import multiprocessing
import sys
import tarfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
import torchvision
from harness import CORES, WORKER_SETTINGS, Contender, compare, compare_calls, run_named
from offline import ROOT, datasets
from samples import records, tokens

import feedline
from feedline.core.stream import Context
from feedline.streams.plan import Part, Shuffling
from feedline.streams.shards import CountedShards
from feedline.streams.source import Source

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from servers import FileServer

STOCK, SHARDS = torch.utils.data.DataLoader, 4


class Epochs:
    def __init__(self, begin):
        self.begin = begin

    def __iter__(self):
        return iter(self.begin())


def write(table, builder):
    names, size = [f"{table.column_names[0]}-{n}.{builder}" for n in range(SHARDS)], -(-len(table) // SHARDS)
    for number, name in enumerate(names):
        part = table.slice(number * size, size)
        if builder == "parquet":
            pq.write_table(part, ROOT / name, 1000)
        else:
            feedline.datasets.Dataset(part).to_json(ROOT / name)
    return names


def opened(library, builder, names, place=ROOT):
    files = [f"{place}/{name}" for name in names]
    return library.load_dataset(builder, data_files=files, split="train", streaming=True)


def shuffled(title, table, builder, place=ROOT):
    names = write(table, builder)

    def stream(library):
        options = {"max_buffer_input_shards": 1} if library is datasets else {}  # Or it sleeps for 5 s.
        return opened(library, builder, names, place).shuffle(seed=0, **options).with_format("torch")

    def by_iter(library):
        dataset = stream(library)
        return Epochs(lambda: dataset.iter(256))

    peers = [
        Contender("datasets", lambda **more: STOCK(stream(datasets), 256, **more), WORKER_SETTINGS[2:]),
        Contender("its .iter()", lambda: by_iter(datasets)),
    ]
    ours = [
        Contender("feedline", lambda **more: feedline.DataLoader(stream(feedline), 256, **more), WORKER_SETTINGS[:2]),
        Contender("our .iter()", lambda: by_iter(feedline)),
        Contender("in torch's loader", lambda **more: STOCK(stream(feedline), 256, **more), WORKER_SETTINGS[::2]),
    ]
    compare(f"{title}, shuffled, batch 256", len(table), peers, ours, epochs=2)


def parquet(args):
    shuffled("Parquet, 200 tokens a row", tokens(args.rows), "parquet")


def jsonl(args):
    shuffled("JSON Lines, 200 tokens a row", tokens(args.rows), "json")
    shuffled("JSON Lines, 20 words a row", records(args.rows), "json")


def verbs(args):
    names = write(records(args.rows), "parquet")
    cases = {
        "iterate rows": lambda d: d,
        "map by row": lambda d: d.map(lambda row: {"n": len(row["text"])}),
        "map by batch": lambda d: d.map(lambda rows: {"n": list(map(len, rows["text"]))}, batched=True),
        "filter": lambda d: d.filter(lambda row: row["label"] > 3),
    }
    calls = {
        case: lambda m, verb=verb: sum(1 for _ in verb(opened(m, "parquet", names))) for case, verb in cases.items()
    }
    compare_calls(f"verbs on {args.rows:,} rows of text", {"datasets": datasets, "feedline": feedline}, calls)


@contextlib.contextmanager
def served(latency):
    """In a process of its own."""
    server = FileServer(ROOT, latency)
    process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
    process.start()
    try:
        yield server.url
    finally:
        process.kill()
        server.server_close()


def latency(args):
    with served(0.05) as url:
        shuffled("Parquet over HTTP with 50 ms of latency", tokens(args.rows), "parquet", url)


def tar(args):
    if args.images is None:
        return
    import webdataset

    count, paths = 1000, itertools.cycle(sorted(args.images.rglob("*.*"))[:1000])
    names = [f"{number}.tar" for number in range(SHARDS)]
    for name in names:
        with tarfile.open(ROOT / name, "w", format=tarfile.USTAR_FORMAT) as archive:
            for number in range(count // SHARDS):
                for extension, data in (("jpg", next(paths).read_bytes()), ("cls", b"7")):
                    member = tarfile.TarInfo(f"{name[0]}-{number}.{extension}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))

    def chain(t):
        return t.Compose([t.RandomResizedCrop(224), t.RandomHorizontalFlip(), t.ToTensor(), t.Normalize([0.5], [0.2])])

    def theirs(**more):
        stream = webdataset.WebDataset([str(ROOT / name) for name in names], shardshuffle=SHARDS).shuffle(100)
        return STOCK(stream.decode("pil").to_tuple("jpg", "cls").map_tuple(chain(torchvision.transforms)), 50, **more)

    def ours(**more):
        stream = opened(feedline, "webdataset", names).shuffle(0, buffer_size=100).select_columns(["jpg", "cls"])
        return feedline.DataLoader(stream.with_transform({"jpg": chain(feedline.vision.transforms)}), 50, **more)

    peer, entry = (
        Contender("webdataset", theirs, WORKER_SETTINGS[2:]),
        Contender("feedline", ours, [{"num_workers": CORES}]),
    )
    compare("tar shards of JPEGs, random crop to 224, batch 50", count, [peer], [entry])


class Metadata(CountedShards):
    """10,000 shards of 100,000 rows, with no data behind them."""

    def __init__(self, groups):
        self.blocks = np.tile([100_000 // groups, 100_000_000 // groups], (groups, 1))

    def __len__(self):
        return 10_000

    def sizes(self, shard):
        return self.blocks

    describe = identity = read = None


def planning(args):
    print("\n### planning a billion rows for one of 1,024 ranks\n\n| Row groups | Seconds | Peak MB |\n|--:|--:|--:|")
    for groups in (10, 100):

        def plan(groups=groups):
            source = Source.of(Metadata(groups)).shuffled(Shuffling(0, 1000, 10)).split(Part(500, 1024, True))
            return source.counts(Context()), source.plan_lane(Context(), 0)

        start = time.perf_counter()
        plan()
        seconds = time.perf_counter() - start
        tracemalloc.start()
        plan()
        print(f"| {10_000 * groups:,} | {seconds:.2f} | {tracemalloc.get_traced_memory()[1] / 1e6:.0f} |")
        tracemalloc.stop()


if __name__ == "__main__":
    run_named((parquet, jsonl, verbs, latency, tar, planning), __doc__)
