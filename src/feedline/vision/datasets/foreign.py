"""torchvision's own datasets, on our fast path."""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy as np
import torch

from feedline.core.indexed import Indexed, Planning, behaves_as
from feedline.imaging.arrays import holds_images
from feedline.imaging.files import ImageFiles, LoadedFiles
from feedline.imaging.program import Kind
from feedline.vision.datasets.base import Labelled
from feedline.vision.datasets.in_memory import LabelledArray
from feedline.vision.datasets.samples import Samples


def _decodes_as(loader: Any) -> Kind | None:
    """What one of torchvision's RGB loaders returns. None for any other loader."""
    torchvision = sys.modules["torchvision"]
    folder, io = torchvision.datasets.folder, torchvision.io
    if loader is folder.pil_loader or (loader is folder.default_loader and torchvision.get_image_backend() == "PIL"):
        return "pil"
    if isinstance(loader, functools.partial) and loader.func in (io.decode_image, io.read_image) and not loader.args:
        rgb = loader.keywords.get("mode") in ("RGB", "rgb", io.ImageReadMode.RGB)
        return "bytes" if rgb and loader.keywords.keys() <= {"mode", "apply_exif_orientation"} else None
    return None


class _TheirArray(LabelledArray):
    def __init__(self, dataset: Any, int_labels: bool, planning: Planning) -> None:
        super().__init__(dataset, int_labels, planning)
        self.known_as = type(dataset).__name__

    def identity(self) -> list[Any]:
        """That of a dataset which is called as written, since saved states know these datasets by it."""
        return [self.known_as, len(self)]


def _reads_as(dataset: Any, base: Any) -> bool:
    """A `__getitem__` that also returns the index is often patched into the class itself."""
    return behaves_as(dataset, base) and getattr(base.__getitem__, "__module__", None) == base.__module__


def plan_torchvision(dataset: Any, planning: Planning) -> Indexed | None:
    theirs = sys.modules["torchvision"].datasets
    if behaves_as(dataset, theirs.DatasetFolder):
        return _plan_folder(dataset, planning)
    if _reads_as(dataset, theirs.MNIST):
        known = isinstance(dataset.data, torch.Tensor) and holds_images(dataset.data) and dataset.data.ndim == 3
        return _TheirArray(dataset, int_labels=True, planning=planning) if known else None
    if _reads_as(dataset, theirs.CIFAR10):
        known = isinstance(dataset.data, np.ndarray) and holds_images(dataset.data)
        return _TheirArray(dataset, int_labels=False, planning=planning) if known else None
    return None


def _plan_folder(dataset: Any, planning: Planning) -> Indexed | None:
    try:
        samples = list(map(tuple, dataset.samples))  # A pair that is a list could be edited unnoticed.
        paths, labels = planning.keep(samples, lambda: Samples(samples, dataset.root).arrays())
    except (TypeError, ValueError):  # Someone has made the samples into something other than paths and labels.
        return None
    kind = _decodes_as(dataset.loader)
    if kind is None:
        return Labelled(LoadedFiles(paths, dataset.transform, dataset.loader), labels, dataset.target_transform)
    exif = getattr(dataset.loader, "keywords", {}).get("apply_exif_orientation", True)
    images = ImageFiles(paths, dataset.transform, planning, kind=kind, exif=exif)
    return Labelled(images, labels, dataset.target_transform)
