"""Datasets that hold their images in `data` and their labels in `targets`."""

from __future__ import annotations

import operator
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from feedline.core.batch import ArrayBatch, Batch, Indices, Rows
from feedline.core.indexed import Indexed, Planning, as_it_is_now, behaves_as
from feedline.imaging.arrays import ImageArray, holds_images
from feedline.vision.datasets.base import Item, Transform, VisionDataset, holds_plainly
from feedline.vision.datasets.labelled import Labelled

ATTRIBUTES = ("data", "targets", "transform", "target_transform")  # What a sample is made from.


class LabelledArray(Labelled):
    """The images are neither copied nor converted ahead, so making one is cheap and it sees edits to `data`."""

    def __init__(self, dataset: Any, int_labels: bool, planning: Planning) -> None:
        planning.watch_attributes(dataset, *ATTRIBUTES)
        labels = dataset.targets if planning.live else as_it_is_now(dataset.targets)
        super().__init__(ImageArray(dataset.data, dataset.transform, planning), labels, dataset.target_transform)
        self.int_labels = int_labels

    def _take_labels(self, indices: Indices) -> Batch:
        labels = self.labels
        is_tensor = type(labels) is torch.Tensor and labels.dtype is torch.int64 and labels.is_cpu
        array = labels.numpy() if is_tensor else labels
        if type(array) is np.ndarray and array.dtype == np.int64 and array.ndim == 1:
            if self.int_labels:
                return ArrayBatch(array[indices], "python")
            return ArrayBatch(array[indices], "tensor" if is_tensor else "numpy")
        picked = map(labels.__getitem__, indices.tolist())
        return Rows(list(map(int, picked) if self.int_labels else picked))

    def identity(self) -> list[object]:
        labels = self.labels
        ints = type(labels) is list and set(map(type, labels)) == {int}  # Many times as quick to digest as an array.
        return [*self.images.identity(), np.array(labels) if ints else labels]


class InMemoryDataset(VisionDataset):
    """The base of MNIST and CIFAR. Programs often replace `data` and `targets`, with lists, arrays or tensors."""

    data: Any
    targets: Any
    _int_labels = False  # Whether a sample's label is `int(targets[i])`, not `targets[i]` as it is.

    def __init__(self, root: str | Path, train: bool, transform: Transform, target_transform: Transform) -> None:
        self.root = os.path.expanduser(root) if isinstance(root, str) else root
        self.train, self.transform, self.target_transform = train, transform, target_transform

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> Item:
        index = operator.index(index)
        image, target = Image.fromarray(np.asarray(self.data[index])), self.targets[index]
        return self._transformed(image, int(target) if self._int_labels else target)

    def __plan__(self, planning: Planning) -> Indexed | None:
        known = behaves_as(self, InMemoryDataset) and holds_plainly(self, *ATTRIBUTES) and holds_images(self.data)
        return LabelledArray(self, self._int_labels, planning) if known else None

    def extra_repr(self) -> str:
        return f"Split: {'Train' if self.train else 'Test'}"


def unreadable(path: Path, cause: object) -> RuntimeError:
    """The error for a damaged file. It has the type of torchvision's, which programs catch in order to download."""
    return RuntimeError(f"Cannot read {path}: {cause}. Pass download=True to fetch it.")


def require(path: Path) -> Path:
    """The path, if there is such a file."""
    if not path.is_file():
        raise RuntimeError(f"Dataset not found: there is no {path.absolute()}. Pass download=True to fetch it.")
    return path
