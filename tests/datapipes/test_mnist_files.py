"""MNIST as PNG files, loaded in three ways, beside the same programs on torch and torchvision."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torchvision
from helpers import assert_same
from PIL import Image

import feedline
import feedline.datapipes as dp
from feedline.data import DataLoader, default_collate
from feedline.data.backward_compatibility import worker_init_fn
from feedline.data.dataset import random_split
from feedline.vision import transforms


@pytest.fixture(scope="module")
def root(public_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pngs")
    with tarfile.open(public_data / "mnist-pngs.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    listed = pd.read_csv(folder / "mnist-pngs" / "train.csv").sample(frac=1, random_state=0)
    listed[:45_000].to_csv(folder / "mnist-pngs" / "new_train.csv", index=False)
    listed[45_000:50_000].to_csv(folder / "mnist-pngs" / "new_val.csv", index=False)
    return folder / "mnist-pngs"


def steps(t, crop):
    return t.Compose([t.Resize(32), getattr(t, crop)((28, 28)), t.ToTensor(), t.Normalize((0.5,), (0.5,))])


class FromCsv(feedline.data.Dataset):
    def __init__(self, path, transform):
        self.table, self.folder, self.transform = pd.read_csv(path), path.parent, transform

    def __getitem__(self, index):
        return self.transform(Image.open(self.folder / self.table["filepath"][index])), self.table["label"][index]

    def __len__(self):
        return len(self.table)


def first(loader, count=3):
    return [batch for batch, _ in zip(loader, range(count), strict=False)]


def test_a_class_of_ones_own(root):
    train = DataLoader(
        FromCsv(root / "new_train.csv", steps(transforms, "RandomCrop")), 32, True, None, None, 2, drop_last=True
    )
    assert (len(train), {(x.shape, y.shape) for x, y in first(train)}) == (1406, {((32, 1, 28, 28), (32,))})
    ours = DataLoader(FromCsv(root / "new_val.csv", steps(transforms, "CenterCrop")), 32, num_workers=2)
    theirs = torch.utils.data.DataLoader(FromCsv(root / "new_val.csv", steps(torchvision.transforms, "CenterCrop")), 32)
    assert_same(first(ours), first(theirs), atol=1e-6)


def test_a_folder_that_is_split_at_random(root):
    def run(vision, split, loader):
        torch.manual_seed(0)
        folder = vision.datasets.ImageFolder(root=root / "train", transform=steps(vision.transforms, "CenterCrop"))
        return [first(loader(part, 32, shuffle=True, num_workers=2)) for part in split(folder, lengths=[55000, 5000])]

    theirs = run(torchvision, torch.utils.data.random_split, torch.utils.data.DataLoader)
    assert_same(run(feedline.vision, random_split, DataLoader), theirs, atol=1e-6)


def pipe_of(path, training):
    transform = steps(transforms, "RandomCrop" if training else "CenterCrop")
    pipe = dp.iter.FileOpener([str(path)]).parse_csv(skip_lines=1)
    pipe = pipe.map(lambda row: (os.path.join(path.parent, row[0]), int(row[1])))
    pipe = (pipe.shuffle(buffer_size=45_000) if training else pipe).sharding_filter()
    pipe = pipe.map(lambda pair: (Image.open(pair[0]), pair[1])).map(lambda pair: (transform(pair[0]), pair[1]))
    return pipe.batch(batch_size=32, drop_last=training).map(default_collate)


@pytest.mark.parametrize("loader", [DataLoader, torch.utils.data.DataLoader])
def test_a_pipe(root, loader):
    options = {"num_workers": 2, "worker_init_fn": worker_init_fn}
    train = first(loader(dataset=pipe_of(root / "new_train.csv", True), shuffle=True, **options))
    assert {(x.shape, y.shape) for x, y in train} == {((1, 32, 1, 28, 28), (1, 32))}
    ours = [[x[0], y[0]] for x, y in loader(dataset=pipe_of(root / "new_val.csv", False), shuffle=False, **options)]
    theirs = torch.utils.data.DataLoader(FromCsv(root / "new_val.csv", steps(torchvision.transforms, "CenterCrop")), 32)
    assert_same(ours, list(theirs), atol=1e-6)


def test_the_class_form_and_the_global_shuffle(root):
    files = dp.iter.FileOpener([root / "new_val.csv"])
    rows = list(dp.iter.CSVParser(files, skip_lines=1))
    assert rows == list(files.parse_csv(skip_lines=1)) == pd.read_csv(root / "new_val.csv", dtype=str).values.tolist()
    windowed = files.parse_csv(skip_lines=1).shuffle(buffer_size=10_000)
    whole = files.parse_csv(skip_lines=1).enumerate().to_map_datapipe().shuffle(indices=np.arange(5000))
    for shuffled in (list(windowed.map(list)), list(whole.map(list))):
        assert sorted(shuffled) == sorted(rows) != shuffled != rows


def test_the_example_shows_all_three(root, tmp_path):
    listed = pd.read_csv(root / "train.csv")[::600]
    listed.to_csv(tmp_path / "train.csv", index=False)
    for path in listed["filepath"]:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_bytes((root / path).read_bytes())
    example = Path(__file__).parents[2] / "examples" / "three_ways.py"
    output = subprocess.run([sys.executable, example, tmp_path], capture_output=True, text=True, check=True).stdout
    assert output.count("100 images of shape (1, 28, 28)") == 3
