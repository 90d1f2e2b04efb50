"""torchvision's own datasets, on our fast path. Their samples are those that their own `__getitem__` gives."""

from __future__ import annotations

import os
import sys
from typing import Any

import numpy as np
import torch

from feedline.core.indexed import Indexed, Planning, behaves_as
from feedline.imaging.arrays import holds_images
from feedline.vision.datasets.base import holds_plainly
from feedline.vision.datasets.foreign_files import plan_files
from feedline.vision.datasets.in_memory import ATTRIBUTES, LabelledArray
from feedline.vision.datasets.labelled import Labelled
from feedline.vision.datasets.samples import columns_of

_FOLDER_ATTRIBUTES = ("samples", "loader", "transform", "target_transform")  # What a sample is made from.


class _TheirArray(LabelledArray):
    def __init__(self, dataset: Any, int_labels: bool, planning: Planning) -> None:
        super().__init__(dataset, int_labels, planning)
        self.known_as = type(dataset).__name__

    def identity(self) -> list[object]:
        """That of a dataset which is called as written, since saved states know these datasets by it."""
        return [self.known_as, len(self)]


def plan_torchvision(dataset: Any, planning: Planning) -> Indexed | None:
    """The plan of one of torchvision's datasets, or None if it has to be called as written."""
    theirs = sys.modules["torchvision"].datasets
    planning.watch_attributes(type(dataset), "__getitem__", "__getitems__")
    if behaves_as(dataset, theirs.folder.DatasetFolder):
        return _plan_folder(dataset, planning) if holds_plainly(dataset, *_FOLDER_ATTRIBUTES) else None
    if not (holds_plainly(dataset, *ATTRIBUTES) and holds_images(dataset.data)):
        return None
    if behaves_as(dataset, theirs.mnist.MNIST) and isinstance(dataset.data, torch.Tensor) and dataset.data.ndim == 3:
        return _TheirArray(dataset, int_labels=True, planning=planning)
    if behaves_as(dataset, theirs.cifar.CIFAR10) and isinstance(dataset.data, np.ndarray):
        return _TheirArray(dataset, int_labels=False, planning=planning)
    return None


def _plan_folder(dataset: Any, planning: Planning) -> Indexed | None:
    try:
        path, _ = dataset.samples[0]
        os.fspath(path), os.fspath(dataset.root)
        paths, labels = columns_of(dataset.samples, dataset.root, planning)
        images = plan_files(paths, dataset.transform, dataset.loader, planning)
    except (AttributeError, LookupError, TypeError, ValueError):  # The samples are something else than labelled paths.
        return None
    planning.watch_attributes(dataset, *_FOLDER_ATTRIBUTES)
    return Labelled(images, labels, dataset.target_transform)
