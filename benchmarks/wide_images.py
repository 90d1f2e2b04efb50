"""Every transform beside torchvision's, and the loader on file formats and sizes that it was not tuned to.

[ONLY=PATTERN] python benchmarks/wide_images.py    # The pattern picks cases by their "title: name".
"""

import functools
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
import torchvision
from harness import CORES, compare_calls, drain, summary
from PIL import Image

import feedline

LIBRARIES = {"torchvision": torchvision, "feedline": feedline.vision}
LOADERS = {
    torchvision: torch.utils.data.DataLoader,
    feedline.vision: functools.partial(feedline.DataLoader, cache=False),
}
SIZES = {"32 px": (32, 32), "500 px": (500, 375), "12 MP": (4000, 3000)}
STEPS = {
    "Resize": lambda t, side: t.Resize(side),
    "Resize, bicubic": lambda t, side: t.Resize(side, t.InterpolationMode.BICUBIC),
    "CenterCrop": lambda t, side: t.CenterCrop(side),
    "RandomCrop": lambda t, side: t.RandomCrop(side, padding=4),
    "RandomResizedCrop": lambda t, side: t.RandomResizedCrop(side, scale=(0.5, 0.5)),
    "RandomHorizontalFlip": lambda t, side: t.RandomHorizontalFlip(1),
    "RandomVerticalFlip": lambda t, side: t.RandomVerticalFlip(1),
    "Pad": lambda t, side: t.Pad(4),
    "Pad, reflect": lambda t, side: t.Pad(4, padding_mode="reflect"),
    "Grayscale": lambda t, side: t.Grayscale(),
    "ColorJitter": lambda t, side: t.ColorJitter(0.4, 0.4, 0.4, 0.1),
}
ON_IMAGES = {"ToTensor": lambda t, side: t.ToTensor(), "PILToTensor": lambda t, side: t.PILToTensor()}
ON_FLOATS = {
    "Normalize": lambda t, side: t.Normalize([0.5] * 3, [0.2] * 3),
    "RandomErasing": lambda t, side: t.RandomErasing(1),
}


def photo(size):
    """Smooth colour with a little noise, which compresses about as a photograph does."""
    rng = np.random.default_rng(0)
    smooth = np.asarray(Image.fromarray(rng.integers(8, 248, (24, 32, 3), np.uint8)).resize(size, Image.BILINEAR))
    return Image.fromarray(smooth + rng.integers(0, 8, smooth.shape, np.uint8))


def transforms(title, size):
    """Called by hand, one image at a time, as in a user's own dataset."""
    image, side, times = photo(size), min(224, size[1] - 4), max(1_000_000 // (size[0] * size[1] + 5000), 1)
    levels = torchvision.transforms.PILToTensor()(image).contiguous()
    inputs = {"PIL": (image, STEPS | ON_IMAGES), "uint8": (levels, STEPS), "float": (levels / 255, STEPS | ON_FLOATS)}

    def call(make, value, library):
        drain(map(make(library.transforms, side), [value] * times))

    for kind, (value, steps) in inputs.items():
        calls = {name: functools.partial(call, make, value) for name, make in steps.items()}
        compare_calls(f"transform, {kind}, {title}", LIBRARIES, calls)


def epoch(root, side, batch_size, workers, steps, library):
    t = library.transforms
    chain = t.Compose([*steps(t, side), t.ToTensor(), t.Normalize([0.5], [0.2])])
    drain(LOADERS[library](library.datasets.ImageFolder(root, chain), batch_size, True, num_workers=workers))


def training(t, side):
    return t.RandomResizedCrop(side), t.RandomHorizontalFlip()


CHAINS = {
    "validation": lambda t, side: (t.Resize(side + 2), t.CenterCrop(side)),
    "colour": lambda t, side: (*training(t, side), t.ColorJitter(0.4, 0.4, 0.4, 0.1)),
    "an unknown step": lambda t, side: (*training(t, side), torchvision.transforms.RandomRotation(9)),
}


def folders(title, size, count, scratch):
    """From listing the folder to the end of one epoch."""
    side, batch_size, calls = min(224, size[1] - 4), min(64, count // 4), {}
    formats = {"jpg": {}, "progressive.jpg": {"progressive": True}, "png": {}, "webp": {}, "bmp": {}, "tif": {}}
    for suffix, options in formats.items():
        (folder := scratch / title / suffix / "class").mkdir(parents=True)
        photo(size).save(folder / f"0.{suffix}", **options)
        for number in range(1, count):
            shutil.copy(folder / f"0.{suffix}", folder / f"{number}.{suffix}")
        calls[suffix] = functools.partial(epoch, folder.parent, side, batch_size, CORES, training)
    jpegs = functools.partial(epoch, scratch / title / "jpg", side)
    calls |= {name: functools.partial(jpegs, batch_size, CORES, steps) for name, steps in CHAINS.items()}
    calls |= {
        f"batch {n}, {w} workers": functools.partial(jpegs, n, w, training) for n in (1, 4096) for w in (0, CORES)
    }
    compare_calls(f"folder, {count:,} files of {title}", LIBRARIES, calls)
    shutil.rmtree(scratch / title)


if __name__ == "__main__":
    for name, size in SIZES.items():
        transforms(name, size)
    with tempfile.TemporaryDirectory() as temporary:
        for name, count in (("32 px", 40), ("32 px", 8192), ("500 px", 256), ("12 MP", 8)):
            folders(name, SIZES[name], count, Path(temporary))
    summary()
