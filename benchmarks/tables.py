"""Tables beside Hugging Face `datasets`.

python benchmarks/tables.py [batches verbs files media memory] [--rows N] [--images FOLDER]
"""

from __future__ import annotations

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import soundfile
import torch
import torchvision
from harness import CORES, WORKER_SETTINGS, Contender, compare, compare_calls, run_named
from offline import LIBRARIES, ROOT, datasets, empty_folder, saved
from samples import records, tokens

import feedline

STOCK = torch.utils.data


def batches(args):
    fixed, ragged = saved("fixed", tokens(args.rows)), saved("ragged", tokens(args.rows, ragged=True))

    def loader(name, kind, library, opened=fixed, **options):
        return Contender(
            name,
            lambda **more: kind(opened(library).with_format("torch"), 256, True, **options, **more),
            WORKER_SETTINGS[::2],
        )

    def by_batch(**more):
        dataset = fixed(datasets).with_format("torch")
        return STOCK.DataLoader(
            dataset, None, sampler=STOCK.BatchSampler(STOCK.RandomSampler(dataset), 256, False), **more
        )

    peers = [
        loader("datasets", STOCK.DataLoader, datasets),
        Contender("with a batch sampler", by_batch, WORKER_SETTINGS[::2]),
    ]
    ours = [
        loader("feedline", feedline.DataLoader, feedline.datasets),
        loader("a `datasets.Dataset` in our loader", feedline.DataLoader, datasets),
        loader("our Dataset in torch's loader", STOCK.DataLoader, feedline.datasets),
    ]
    compare("table: shuffled rows of 200 tokens, batch 256", args.rows, peers, ours, epochs=3)

    def pad(rows):
        ids = [row["input_ids"] for row in rows]
        return (
            torch.nn.utils.rnn.pad_sequence(ids, True),
            torch.tensor([len(row) for row in ids]),
            torch.stack([row["label"] for row in rows]),
        )

    peer = loader("datasets", STOCK.DataLoader, datasets, ragged, collate_fn=pad)
    entry = loader("feedline", feedline.DataLoader, feedline.datasets, ragged, collate_fn=feedline.data.PadCollate())
    compare("ragged: 20 to 380 tokens, padded, batch 256", args.rows, [peer], [entry], epochs=3)


def verbs(args):
    fresh, picks = {"load_from_cache_file": False}, np.random.default_rng(0).integers(0, args.rows, 5000).tolist()
    for name, opened in (
        ("text", saved("records", records(args.rows))),
        ("tokens", saved("tokens", tokens(args.rows))),
    ):
        column = "text" if name == "text" else "input_ids"
        cases = {
            "map by row": lambda d: d.map(lambda row: {"n": len(row[column])}, **fresh),  # noqa: B023
            "map by batch": lambda d: d.map(lambda rows: {"n": list(map(len, rows[column]))}, batched=True, **fresh),  # noqa: B023
            "filter": lambda d: d.filter(lambda row: row["label"] > 3, **fresh),
            "iterate rows": lambda d: sum(1 for _ in d),
            "5,000 x ds[i]": lambda d: [d[index] for index in picks],
            "5,000 x ds[i], torch": lambda d: list(map(d.with_format("torch").__getitem__, picks)),
            "shuffled save_to_disk": lambda d: d.shuffle(0, **fresh).save_to_disk(empty_folder()),
        }
        calls = {case: lambda library, verb=verb, opened=opened: verb(opened(library)) for case, verb in cases.items()}
        compare_calls(f"verbs on {args.rows:,} rows of {name}", LIBRARIES, calls)


def files(args):
    dataset, calls = feedline.datasets.Dataset(records(10 * args.rows)), {}
    for builder in ("csv", "json", "parquet"):
        getattr(dataset, f"to_{builder}")(path := str(ROOT / f"data.{builder}"))
        calls[builder] = lambda m, builder=builder, path=path: m.load_dataset(
            builder, data_files=path, cache_dir=empty_folder()
        )
    compare_calls(f"load_dataset on {len(dataset):,} rows", LIBRARIES, calls)


def media(args):
    paths = [str(path) for path in sorted(args.images.rglob("*.*"))[:1000]] if args.images else []
    paths = (paths * 1000)[:1000]
    if paths:
        feedline.datasets.Dataset.from_dict({"image": paths}).cast_column(
            "image", feedline.datasets.Image()
        ).save_to_disk(ROOT / "images")

        def chain(t):
            return t.Compose(
                [t.RandomResizedCrop(224), t.RandomHorizontalFlip(), t.ToTensor(), t.Normalize([0.5], [0.2])]
            )

        def theirs(transform=chain(torchvision.transforms), **more):  # noqa: B008
            dataset = datasets.load_from_disk(str(ROOT / "images"))
            dataset.set_transform(lambda rows: {"image": [transform(image.convert("RGB")) for image in rows["image"]]})
            return STOCK.DataLoader(dataset, 50, True, **more)

        def ours(**more):
            dataset = feedline.datasets.load_from_disk(ROOT / "images").with_transform(
                {"image": chain(feedline.vision.transforms)}
            )
            return feedline.DataLoader(dataset, 50, True, num_workers=CORES, **more)

        entries = [Contender("feedline, cache=False", ours, [{"cache": False}]), Contender("feedline", ours)]
        compare(
            "an image column: the jpegs workload",
            1000,
            [Contender("datasets", theirs, WORKER_SETTINGS[2:])],
            entries,
            epochs=3,
        )

    soundfile.write(file := io.BytesIO(), np.random.default_rng(0).normal(0, 0.1, 5 * 16000), 16000, format="FLAC")
    sounds = [file.getvalue()] * 960

    class Loop:
        def __iter__(self):
            for start in range(0, len(sounds), 32):
                yield torch.from_numpy(
                    np.stack([soundfile.read(io.BytesIO(s), dtype="float32")[0] for s in sounds[start : start + 32]])
                )

    column = (
        feedline.datasets.Dataset.from_dict({"audio": sounds})
        .cast_column("audio", feedline.datasets.Audio())
        .with_format("torch")
    )
    entry = Contender("feedline", lambda **more: feedline.DataLoader(column, 32, True, **more), WORKER_SETTINGS[:2])
    compare(
        "an audio column: 5 s of FLAC, batch 32", len(sounds), [Contender("a soundfile loop", Loop)], [entry], epochs=3
    )


def memory(args):
    feedline.datasets.Dataset(pa.concat_tables([tokens(1000)] * 6200)).save_to_disk(ROOT / "large")
    subprocess.run([sys.executable, Path(__file__).with_name("table_memory.py"), ROOT / "large"], check=True)


if __name__ == "__main__":
    run_named((batches, verbs, files, media, memory), __doc__)
