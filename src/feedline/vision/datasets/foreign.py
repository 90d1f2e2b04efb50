"""torchvision's own datasets, on our fast path."""

from __future__ import annotations

import functools
import sys
from typing import Any

from feedline.core.indexed import Indexed, Planning, behaves_as
from feedline.imaging.files import ImageFiles, LoadedFiles
from feedline.imaging.program import Kind
from feedline.vision.datasets.base import Labelled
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


def plan_torchvision(dataset: Any, planning: Planning) -> Indexed | None:
    if not behaves_as(dataset, sys.modules["torchvision"].datasets.DatasetFolder):
        return None
    try:
        samples = list(map(tuple, dataset.samples))  # A pair that is a list could be edited unnoticed.
        paths, labels = planning.keep(samples, lambda: Samples(samples, dataset.root).arrays())
    except (
        TypeError,
        ValueError,
    ):  # Someone has made the samples into something other than paths and labels.
        return None
    kind = _decodes_as(dataset.loader)
    if kind is None:
        return Labelled(LoadedFiles(paths, dataset.transform, dataset.loader), labels, dataset.target_transform)
    exif = getattr(dataset.loader, "keywords", {}).get("apply_exif_orientation", True)
    images = ImageFiles(paths, dataset.transform, planning, kind=kind, exif=exif)
    return Labelled(images, labels, dataset.target_transform)
