"""Image loading beside torchvision, DALI and turboloader.

    python benchmarks/images.py jpegs FOLDER    # photos: random resized crop to 224, flip, normalise
    python benchmarks/images.py pngs FOLDER     # thumbnails: resize to 32, random crop to 28, normalise

FOLDER holds one folder for each class, or just images. It is copied until there are --at-least files.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import shutil
import tarfile
import tempfile
import warnings
from pathlib import Path

import torch
import torchvision
from harness import CORES, WORKER_SETTINGS, Contender, compare
from PIL import Image
from torchvision.transforms import v2

import feedline

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
BATCH = {"jpegs": 64, "pngs": 32}


def pipeline(workload, t):
    if workload == "jpegs":
        return t.Compose([t.RandomResizedCrop(224), t.RandomHorizontalFlip(), t.ToTensor(), t.Normalize(MEAN, STD)])
    return t.Compose([t.Resize(32), t.RandomCrop((28, 28)), t.ToTensor(), t.Normalize((0.5,), (0.5,))])


def classic(workload, root, vision=torchvision):
    return vision.datasets.ImageFolder(root, pipeline(workload, vision.transforms))


def tensor_path(workload, root):
    with warnings.catch_warnings(action="ignore"):  # v2 warns of the ToTensor that is dropped here.
        *geometry, _, normalize = pipeline(workload, v2).transforms
    steps = v2.Compose([*geometry, v2.ToDtype(torch.float32, scale=True), normalize])
    return torchvision.datasets.ImageFolder(
        root, steps, loader=functools.partial(torchvision.io.decode_image, mode="RGB")
    )


class HandWritten(torch.utils.data.Dataset):
    """A dataset as users write their own: Pillow, then the transforms."""

    def __init__(self, workload, root, vision):
        self.samples = torchvision.datasets.ImageFolder(root).samples
        self.transform, self.rgb = pipeline(workload, vision.transforms), workload == "jpegs"

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        return self.transform(Image.open(path).convert("RGB") if self.rgb else Image.open(path)), label


class Dali:
    def __init__(self, workload, root, count, threads):
        from nvidia.dali import fn, pipeline_def, types

        @pipeline_def(batch_size=BATCH[workload], num_threads=threads, device_id=None, seed=0)
        def graph():
            files, labels = fn.readers.file(file_root=str(root), shuffle_after_epoch=True)
            if workload == "jpegs":
                images = fn.decoders.image_random_crop(files, output_type=types.RGB, random_area=[0.08, 1])
                images = fn.resize(images, size=[224, 224], antialias=True)
                options = {
                    "mean": [255 * m for m in MEAN],
                    "std": [255 * s for s in STD],
                    "mirror": fn.random.coin_flip(),
                }
            else:
                images = fn.resize(fn.decoders.image(files, output_type=types.RGB), resize_shorter=32, antialias=True)
                options = {"mean": [127.5], "std": [127.5], "crop": (28, 28)}
                options |= {f"crop_pos_{axis}": fn.random.uniform(range=(0, 1)) for axis in "xy"}
            return fn.crop_mirror_normalize(images, dtype=types.FLOAT, output_layout="CHW", **options), labels

        self.graph, self.steps = graph(), -(-count // BATCH[workload])

    def __iter__(self):
        for _ in range(self.steps):
            yield [torch.from_numpy(part.as_array()) for part in self.graph.run()]


class Turbo:
    def __init__(self, archive, num_workers):
        import turboloader

        options = {"image_size": 224, "output_format": "pytorch", "train_aug": True, "antialias": True, "shuffle": True}
        self.loader = turboloader.DataLoader(
            str(archive), BATCH["jpegs"], num_workers, transform=turboloader.ImageNetNormalize(), **options
        )
        self.epochs = itertools.count()

    def __iter__(self):
        self.loader.set_epoch(next(self.epochs))
        return iter(self.loader)


def lay_out(source, scratch, at_least):
    """Real copies, so that no cache can serve one file for another."""
    files = sorted(p for p in source.rglob("*") if p.suffix.lower() in feedline.vision.datasets.IMG_EXTENSIONS)
    if not files:
        raise SystemExit(f"There are no images in {source}.")
    if len(files) >= at_least and all(file.parent != source for file in files):
        return source, files
    copies = []
    for number, file in enumerate(itertools.islice(itertools.cycle(files), max(at_least, len(files)))):
        (scratch / "images" / str(number % 10)).mkdir(parents=True, exist_ok=True)
        copies.append(shutil.copyfile(file, scratch / "images" / str(number % 10) / f"{number}{file.suffix.lower()}"))
    return scratch / "images", copies


def run(workload, root, files, scratch, only):
    def loader(name, kind, dataset, settings=WORKER_SETTINGS, **options):
        return Contender(name, lambda **more: kind(dataset(), BATCH[workload], True, **options, **more), settings)

    stock, ours = torch.utils.data.DataLoader, feedline.DataLoader
    theirs, tensors = functools.partial(classic, workload, root), functools.partial(tensor_path, workload, root)
    own, workers = functools.partial(theirs, feedline.vision), WORKER_SETTINGS[1:2]
    peers = [loader("torchvision", stock, theirs), loader("torchvision v2", stock, tensors)]
    threads = [{"threads": CORES}, {"threads": 2 * CORES}]
    peers.append(Contender("DALI", functools.partial(Dali, workload, root, len(files)), threads))
    if workload == "jpegs":
        with tarfile.open(scratch / "images.tar", "w") as archive:
            for number, file in enumerate(files):
                archive.add(file, f"{number}.jpg")
        peers.append(Contender("turboloader", functools.partial(Turbo, scratch / "images.tar"), workers))
    entries = [
        loader("feedline, cache=False", ours, own, workers, cache=False),
        loader("feedline", ours, own, workers),
        loader("torchvision's classes, cache=False", ours, theirs, workers, cache=False),
        loader("torchvision's classes", ours, theirs, workers),
        loader("v2 classes, cache=False", ours, tensors, workers, cache=False),
        loader("v2 classes", ours, tensors, workers),
        loader("our classes in torch's loader", stock, own),
    ]
    if only != "hand-written":
        compare(f"{workload}: {len(files):,} files", len(files), [] if only == "ours" else peers, entries)
    if only != "ours":
        peer = loader("torch and torchvision", stock, functools.partial(HandWritten, workload, root, torchvision))
        entry = loader("feedline", ours, functools.partial(HandWritten, workload, root, feedline.vision))
        compare(f"{workload}, through a hand-written Dataset", len(files), [peer], [entry])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=list(BATCH))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--at-least", type=int, default=3000)
    parser.add_argument("--only", choices=["ours", "hand-written"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        run(args.workload, *lay_out(args.folder, Path(temporary), args.at_least), Path(temporary), args.only)
