"""Pipelines from real training code, beside torch's loader and `datasets`.

python benchmarks/recipes.py --images FOLDER [NAME ...]

FOLDER holds JPEGs. With PEERS=0 in the environment only feedline runs, which is quicker for comparing two versions.
"""

from __future__ import annotations

import functools
import itertools
import os
import shutil

import numpy as np
import torch
import torchvision
from harness import WORKER_SETTINGS, Contender, compare, run_named
from offline import LIBRARIES, ROOT
from PIL import Image
from torchvision.transforms import v2

import feedline.data
import feedline.vision

STOCK, IMAGES, WORKERS = torch.utils.data, 1000, WORKER_SETTINGS[1:2]
MEAN_AND_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
TO_FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(*MEAN_AND_STD)]


def report(title, samples, peer, ours, settings=WORKERS):
    peers = [Contender("peer", peer, settings)] if os.environ.get("PEERS") != "0" else []
    compare(title, samples, peers, [Contender("feedline", ours, settings)])


def loader_only(title, dataset, samples=IMAGES, batch_size=50, **options):
    """Nothing but the import of the loader changes."""

    def make(data, **more):
        return data.DataLoader(dataset(), batch_size, True, **options, **more)

    report(title, samples, functools.partial(make, STOCK), functools.partial(make, feedline.data, cache=False))


@functools.cache
def class_folders(images):
    paths = sorted(path for path in images.iterdir() if path.suffix.lower() in (".jpg", ".jpeg"))
    for number, path in zip(range(IMAGES), itertools.cycle(paths)):
        (folder := ROOT / "classes" / str(number % 10)).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / f"{number}.jpg")
    return ROOT / "classes"


def folder_under(transform, arguments):
    return functools.partial(torchvision.datasets.ImageFolder, class_folders(arguments.images), transform)


def basic(t):
    return t.Compose([t.RandomResizedCrop(224), t.RandomHorizontalFlip(), t.ToTensor(), t.Normalize(*MEAN_AND_STD)])


def recipe(arguments):
    augment = [v2.RandomResizedCrop(176), v2.RandomHorizontalFlip(), v2.TrivialAugmentWide()]
    mix = v2.RandomChoice([v2.MixUp(num_classes=10), v2.CutMix(num_classes=10)])
    dataset = folder_under(v2.Compose([*augment, *TO_FLOATS, v2.RandomErasing(0.1)]), arguments)
    loader_only("recipe", dataset, collate_fn=lambda samples: mix(*STOCK.default_collate(samples)))


def deit(arguments):
    from timm.data import create_transform

    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic", "re_prob": 0.25, "re_mode": "pixel"}
    loader_only("deit", folder_under(create_transform(224, is_training=True, **options), arguments))


def views(arguments):
    colour = [v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8), v2.RandomGrayscale(0.2)]
    blur = [v2.RandomApply([v2.GaussianBlur(23)]), v2.RandomSolarize(128, 0.2)]
    view = v2.Compose([v2.RandomResizedCrop(224), *colour, *blur, *TO_FLOATS])
    whole = folder_under(lambda image: (view(image), view(image)), arguments)
    loader_only("views", lambda: STOCK.Subset(whole(), range(200)), 200, 25)


class Opening(STOCK.Dataset):
    def __init__(self, root, transform):
        self.paths, self.transform = sorted(root.glob("*/*")), transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB")), 0


def own(arguments):
    root = class_folders(arguments.images)
    loader_only("own", lambda: Opening(root, basic(torchvision.transforms)))
    loader_only("own, with our transforms on both sides", lambda: Opening(root, basic(feedline.vision.transforms)))


def wrapped(arguments):
    chain = basic(torchvision.transforms)
    loader_only("wrapped: a Compose inside a function", folder_under(lambda image: chain(image), arguments))


def masks(arguments):
    voc = ROOT / "VOCdevkit" / "VOC2012"
    shutil.copytree(class_folders(arguments.images) / "0", voc / "JPEGImages")
    (voc / "SegmentationClass").mkdir()
    (voc / "ImageSets" / "Segmentation").mkdir(parents=True)
    paths = sorted((voc / "JPEGImages").iterdir())
    for path in paths:
        mask = Image.open(path).convert("L").point(lambda level: level // 64).convert("P")
        mask.save(voc / "SegmentationClass" / f"{path.stem}.png")
    (voc / "ImageSets" / "Segmentation" / "train.txt").write_text("".join(f"{path.stem}\n" for path in paths) * 5)
    chain = v2.Compose([v2.Resize(360), v2.RandomCrop(320), v2.RandomHorizontalFlip(), *TO_FLOATS])
    dataset = torchvision.datasets.VOCSegmentation(ROOT, transforms=chain)
    loader_only("masks", lambda: torchvision.datasets.wrap_dataset_for_transforms_v2(dataset), len(dataset), 25)


class FirstEpoch:
    def __init__(self, make, **options):
        self.make = functools.partial(make, **options)

    def __iter__(self):
        return iter(self.make())


def jpegs(arguments):
    def ours(**options):
        dataset = feedline.vision.datasets.ImageFolder(root, basic(feedline.vision.transforms))
        return feedline.data.DataLoader(dataset, 50, True, **options)

    def peer(**options):
        return STOCK.DataLoader(folder_under(basic(torchvision.transforms), arguments)(), 50, True, **options)

    root = class_folders(arguments.images)
    report("jpegs, uncached", IMAGES, peer, functools.partial(ours, cache=False))
    report("jpegs, the first epoch at default settings", IMAGES, peer, functools.partial(FirstEpoch, ours))
    report("jpegs, cached", IMAGES, peer, ours)


def tensors(arguments):
    # NumPy makes them, since a process that is forked after torch has used its threads can hang.
    columns = np.random.rand(500_000, 48).astype(np.float32), np.arange(500_000)
    dataset = STOCK.TensorDataset(*map(torch.from_numpy, columns))
    sides = (functools.partial(data.DataLoader, dataset, 192, True) for data in (STOCK, feedline.data))
    report("tensors", len(dataset), *sides, WORKER_SETTINGS[:2])


def from_columns(columns, batch_size, formatted, **options):
    """The peer's loader and ours, each over its own library's table."""

    def make(library, data, **more):
        table = library.Dataset.from_dict(columns)
        return data.DataLoader(table.with_format(formatted), batch_size, True, **options, **more)

    sides = zip(LIBRARIES.values(), (STOCK, feedline.data), strict=True)
    return [functools.partial(make, library, data) for library, data in sides]


def table(arguments):
    columns = {"input_ids": np.random.randint(30_000, size=(40_000, 192)), "label": np.arange(40_000)}
    report("table", 40_000, *from_columns(columns, 96, "torch"), WORKER_SETTINGS[:2])


@functools.cache
def tokenizer():
    """One that is made here, so that nothing is downloaded."""
    import tokenizers
    import transformers

    words = {f"w{number}": number for number in range(30_000)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordPiece(words, unk_token="w1"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="w0")


def collator(arguments):
    import transformers

    rows = [np.random.randint(30_000, size=length).tolist() for length in np.random.randint(20, 380, 10_000)]
    pad = transformers.DataCollatorWithPadding(tokenizer())
    report("collator", len(rows), *from_columns({"input_ids": rows}, 32, None, collate_fn=pad))


def tokenise(arguments):
    texts = [" ".join(f"w{word}" for word in row) for row in np.random.randint(30_000, size=(10_000, 100))]
    encode = tokenizer()

    def mapped(library):
        dataset = library.Dataset.from_dict({"text": texts})
        return [dataset.map(lambda rows: encode(rows["text"]), batched=True, new_fingerprint=os.urandom(8).hex())]

    sides = (functools.partial(FirstEpoch, mapped, library=side) for side in LIBRARIES.values())
    report("tokenise", len(texts), *sides, [{}])


class Windows(STOCK.Dataset):
    def __init__(self, path):
        self.tokens = np.memmap(path, np.uint16, "r")

    def __len__(self):
        return (len(self.tokens) - 1) // 1024

    def __getitem__(self, index):
        window = torch.from_numpy(self.tokens[index * 1024 : index * 1024 + 1025].astype(np.int64))
        return window[:-1], window[1:]


def tokens(arguments):
    np.random.randint(50_000, size=30_000_000, dtype=np.uint16).tofile(path := ROOT / "tokens.bin")
    sides = (functools.partial(data.DataLoader, Windows(path), 24, True) for data in (STOCK, feedline.data))
    report("tokens", len(Windows(path)), *sides, WORKER_SETTINGS[:1])


if __name__ == "__main__":
    images = recipe, deit, views, own, wrapped, masks, jpegs
    run_named((*images, tensors, table, collator, tokenise, tokens), __doc__)
