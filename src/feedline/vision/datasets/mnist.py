"""MNIST and Fashion-MNIST, in the folders where torchvision keeps them."""

from __future__ import annotations

import os
import pickle
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from feedline.storage import download as downloads
from feedline.vision.datasets import idx
from feedline.vision.datasets.base import Transform
from feedline.vision.datasets.in_memory import InMemoryDataset, require, unreadable

_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def _old_name(name: str) -> property:
    def get(dataset: MNIST) -> torch.Tensor:
        warnings.warn(f"This is an old name for `{name}`.", stacklevel=2)
        return getattr(dataset, name)

    return property(get)


class MNIST(InMemoryDataset):
    """Handwritten digits: 60,000 grey images of 28x28 for training, and 10,000 with `train=False`.

    `data` is a uint8 tensor and `targets` an int64 tensor. The files are in `root/MNIST/raw`.

    >>> MNIST("data", transform=ToTensor(), download=True)[0][0].shape
    torch.Size([1, 28, 28])
    """

    mirrors: Sequence[str] = ["https://ossci-datasets.s3.amazonaws.com/mnist/", "http://yann.lecun.com/exdb/mnist/"]
    resources: Sequence[tuple[str, str | None]] = [
        ("train-images-idx3-ubyte.gz", "f68b3c2dcbeaaa9fbdd348bbdeb94873"),
        ("train-labels-idx1-ubyte.gz", "d53e105ee54ea40749a09fcbcd1e9432"),
        ("t10k-images-idx3-ubyte.gz", "9fb629c4189551a2d022fa330f9573f3"),
        ("t10k-labels-idx1-ubyte.gz", "ec29112dd5afa0611ce80d1b7f02629c"),
    ]
    classes: Sequence[str] = [f"{digit} - {name}" for digit, name in enumerate(_DIGITS)]
    training_file, test_file = "training.pt", "test.pt"
    train_data = test_data = _old_name("data")
    train_labels = test_labels = _old_name("targets")
    _int_labels = True

    def __init__(
        self,
        root: str | Path,
        train: bool = True,
        transform: Transform = None,
        target_transform: Transform = None,
        download: bool = False,
    ) -> None:
        super().__init__(root, train, transform, target_transform)
        processed = [Path(self.processed_folder, name) for name in (self.training_file, self.test_file)]
        if all(path.is_file() for path in processed):
            self.data, self.targets = _read_processed(processed[0 if train else 1])
            return
        if download:
            self.download()
        self.data, self.targets = _read_raw(Path(self.raw_folder), "train" if train else "t10k")

    @property
    def raw_folder(self) -> str:
        """Where the downloaded files are."""
        return os.path.join(self.root, type(self).__name__, "raw")

    @property
    def processed_folder(self) -> str:
        """Where old versions of torchvision saved tensors. It is read, but never written."""
        return os.path.join(self.root, type(self).__name__, "processed")

    @property
    def class_to_idx(self) -> dict[str, int]:
        """The number of each class, by its name."""
        return {name: number for number, name in enumerate(self.classes)}

    def download(self) -> None:
        """Fetch the files of both splits that are missing or cut short."""
        for name, checksum in self.resources:
            archive = Path(self.raw_folder, name)
            unpacked = archive.with_suffix("")
            if idx.is_whole(unpacked):  # Without the lock, since a full root may be read-only.
                continue
            with downloads.filling(archive.parent):
                if not idx.is_whole(unpacked):
                    downloads.download([f"{mirror.rstrip('/')}/{name}" for mirror in self.mirrors], archive, checksum)
                    downloads.gunzip(archive, unpacked)


class FashionMNIST(MNIST):
    """Zalando's pictures of clothes, in MNIST's sizes and format. The files are in `root/FashionMNIST/raw`."""

    mirrors: Sequence[str] = ["http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"]
    resources: Sequence[tuple[str, str | None]] = [
        ("train-images-idx3-ubyte.gz", "8d4fb7e6c68d591d4c3dfef9ec88bf0d"),
        ("train-labels-idx1-ubyte.gz", "25c81989df183df01b3e8a0aad5dffbe"),
        ("t10k-images-idx3-ubyte.gz", "bef4ecab320f06d8554ea6380940ec79"),
        ("t10k-labels-idx1-ubyte.gz", "bb300cfdad3c16e7a12a480ee83cd310"),
    ]
    classes: Sequence[str] = [
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ]


def _read_tensor(path: Path, axes: int) -> torch.Tensor:
    try:
        return torch.from_numpy(idx.read_idx(require(path), axes))
    except ValueError as error:
        raise unreadable(path, error) from None


def _read_raw(folder: Path, split: str) -> tuple[torch.Tensor, torch.Tensor]:
    image_file = folder / f"{split}-images-idx3-ubyte"
    label_file = folder / f"{split}-labels-idx1-ubyte"
    images, labels = _read_tensor(image_file, 3), _read_tensor(label_file, 1)
    if len(images) != len(labels):
        raise RuntimeError(
            f"{image_file} has {len(images):,} images, but {label_file} has {len(labels):,} labels. "
            "Delete them, and pass download=True."
        )
    return images, labels.long()


def _read_processed(path: Path) -> tuple[torch.Tensor, torch.Tensor]:
    try:
        images, labels = torch.load(path, weights_only=True)
    except (EOFError, LookupError, OSError, RuntimeError, ValueError, pickle.UnpicklingError) as error:
        raise RuntimeError(f"Cannot read {path} as two tensors. Delete it, and pass download=True.") from error
    return images, labels
