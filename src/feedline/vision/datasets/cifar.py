"""CIFAR-10 and CIFAR-100, in the folders where torchvision keeps them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from feedline.storage import download as downloads
from feedline.vision.datasets.base import Transform
from feedline.vision.datasets.in_memory import InMemoryDataset, require, unreadable
from feedline.vision.datasets.pickles import load_record

_SHAPE = (3, 32, 32)
Checksums = list[Sequence[str]]  # The name and the MD5 of each file.


class CIFAR10(InMemoryDataset):
    """Photos of ten kinds of thing: 50,000 colour images of 32x32 for training, and 10,000 with `train=False`.

    `data` is a uint8 array of shape (images, 32, 32, 3), and `targets` a list.

    >>> augment = Compose([RandomCrop(32, padding=4), RandomHorizontalFlip(), ToTensor()])
    >>> loader = DataLoader(CIFAR10("data", transform=augment, download=True), batch_size=128, shuffle=True)
    """

    url = "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz"
    filename, base_folder = "cifar-10-python.tar.gz", "cifar-10-batches-py"
    tgz_md5: str | None = "c58f30108f718f92721af3b95e74349a"
    train_list: ClassVar[Checksums] = [
        ["data_batch_1", "c99cafc152244af753f735de768cd75f"],
        ["data_batch_2", "d4bba439e000b95fd0a9bffe97cbabec"],
        ["data_batch_3", "54ebc095f3ab1f0389bbae665268c751"],
        ["data_batch_4", "634d18415352ddfa80567beed471001a"],
        ["data_batch_5", "482c414d41f54cd18b22e5b47cb7c3cb"],
    ]
    test_list: ClassVar[Checksums] = [["test_batch", "40351d587109b95175f43aff81a1287e"]]
    meta: ClassVar[dict[str, str]] = {
        "filename": "batches.meta",
        "key": "label_names",
        "md5": "5ff9c542aee3614f3951f8cda6e48888",
    }

    def __init__(
        self,
        root: str | Path,
        train: bool = True,
        transform: Transform = None,
        target_transform: Transform = None,
        download: bool = False,
    ) -> None:
        super().__init__(root, train, transform, target_transform)
        if download:
            self.download()
        folder = Path(self.root, self.base_folder)
        listed = self.train_list if train else self.test_list
        images, labels = zip(*[_read_batch(folder / name, checksum) for name, checksum in listed], strict=True)
        # A view, so that each colour stays one plane in memory, which is what the kernel reads fastest.
        self.data = np.concatenate(images).transpose(0, 2, 3, 1)
        self.targets = np.concatenate(labels).tolist()
        self.classes = _read_classes(folder / self.meta["filename"], self.meta["md5"], self.meta["key"])
        self.class_to_idx = {name: number for number, name in enumerate(self.classes)}

    def download(self) -> None:
        """Fetch the files of both splits that are missing or fail their checksums."""
        folder, archive = Path(self.root, self.base_folder), Path(self.root, self.filename)
        listed = [*self.train_list, *self.test_list, (self.meta["filename"], self.meta["md5"])]

        def lacking(files: Checksums) -> Checksums:
            return [(name, checksum) for name, checksum in files if not downloads.is_intact(folder / name, checksum)]

        if suspects := lacking(listed):  # Without the lock, since a full root may be read-only.
            with downloads.filling(folder):
                if paths := {f"{self.base_folder}/{name}": folder / name for name, _ in lacking(suspects)}:
                    downloads.download([self.url], archive, self.tgz_md5)
                    downloads.untar(archive, paths)


class CIFAR100(CIFAR10):
    """As `CIFAR10`, with a hundred classes."""

    url = "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz"
    filename, base_folder = "cifar-100-python.tar.gz", "cifar-100-python"
    tgz_md5: str | None = "eb9058c3a382ffc7106e4002c42a8d85"
    train_list: ClassVar[Checksums] = [["train", "16019d7e3df5f24257cddd939b257f8d"]]
    test_list: ClassVar[Checksums] = [["test", "f0ef6b0ae62326f3e7ffdfab6717acfc"]]
    meta: ClassVar[dict[str, str]] = {
        "filename": "meta",
        "key": "fine_label_names",
        "md5": "7973b15100ade9c7d40fb424638fde48",
    }


def _read_record(path: Path, checksum: str | None) -> dict[str, object]:
    data = require(path).read_bytes()
    if checksum is not None and (found := downloads.md5(data).hexdigest()) != checksum:
        raise unreadable(path, f"it is damaged or cut short, since its MD5 checksum is {found}, not {checksum}")
    try:
        return load_record(data)
    except ValueError as error:
        raise unreadable(path, error) from None


def _read_batch(path: Path, checksum: str | None) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    record = _read_record(path, checksum)
    images, labels = record.get("data"), record.get("labels", record.get("fine_labels"))
    if not isinstance(images, np.ndarray) or images.dtype != np.uint8 or images.shape[1:] != (np.prod(_SHAPE),):
        raise unreadable(path, "its `data` is not an array of 3,072 bytes for each image")
    labels = labels.tolist() if isinstance(labels, np.ndarray) else labels
    if not isinstance(labels, list) or len(labels) != len(images) or set(map(type, labels)) != {int}:
        raise unreadable(path, f"it does not have one integer label for each of its {len(images):,} images")
    return images.reshape(-1, *_SHAPE), np.array(labels)


def _read_classes(path: Path, checksum: str | None, key: str) -> list[str]:
    names = _read_record(path, checksum).get(key)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise unreadable(path, f"it has no list of names under {key!r}")
    return names
