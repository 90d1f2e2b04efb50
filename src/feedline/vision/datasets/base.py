"""What datasets of labelled images have in common."""

from __future__ import annotations

import copy
import functools
import inspect
import operator
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from feedline.core import html
from feedline.core.indexed import Indexed, Planning, behaves_as, take_outside_loader
from feedline.imaging.files import ImageFiles, LoadedFiles, load_image
from feedline.vision.datasets.labelled import Labelled
from feedline.vision.datasets.samples import Sample, Samples

Transform = Callable[[Any], Any] | None
Item = tuple[Any, Any]  # An image and its label, of whatever types the transforms give.
_SETTINGS = ("transform", "target_transform", "_samples", "_loader", "mode", "exif")  # What a plan of files copies.


def holds_plainly(dataset: object, *names: str) -> bool:
    """Whether these are plain attributes. A property may give something else for each sample."""
    return all(
        name in vars(dataset) and not inspect.isdatadescriptor(getattr(type(dataset), name, None)) for name in names
    )


class VisionDataset(Dataset[Item]):
    """The base of our image datasets. It applies their transforms, and shows them as text and in a notebook."""

    root: str | Path
    transform: Transform
    target_transform: Transform
    __len__: Callable[[], int]

    def transforms(self, image: object, target: object) -> Item:
        """Apply `transform` and `target_transform`."""
        return self._transformed(image, target)

    def _transformed(self, image: object, target: object) -> Item:
        """This is separate from `transforms`, since subclasses often keep something of their own under that name."""
        image = image if self.transform is None else self.transform(image)
        return image, target if self.target_transform is None else self.target_transform(target)

    def extra_repr(self) -> str:
        """More lines for `repr`. Override it to add some."""
        return ""

    def __repr__(self) -> str:
        lines = [
            f"Dataset {type(self).__name__}",
            f"Number of datapoints: {len(self)}",
            f"Root location: {self.root}",
            *self.extra_repr().splitlines(),
        ]
        for title, transform in (("Transform", self.transform), ("Target transform", self.target_transform)):
            if transform is not None:
                lines += f"{title}: {transform}".splitlines()
        return "\n    ".join(lines)

    def _repr_html_(self) -> str:
        """The images as they are stored, from all through the dataset."""
        plain = copy.copy(self)
        plain.transform = plain.target_transform = None
        classes = getattr(self, "classes", None)
        step = max(len(self) // html.ROWS, 1)

        def row(number: int) -> dict[str, object]:
            image, label = plain[number * step][:2]
            if classes and isinstance(label, int) and label in range(len(classes)):
                label = f"{label} ({classes[label]})"
            return {"index": number * step, "image": image, "label": label}

        title = f"{type(self).__name__} of {len(self):,} images in {self.root}"
        return html.table(title, dict.fromkeys(("index", "image", "label"), ""), len(self), row)


class FileDataset(VisionDataset):
    """The base of the datasets whose images are files, each with a label."""

    __slots__ = ("_latest",)  # The plan that indexing used last. It is no setting, and is never copied or pickled.
    _latest: tuple[Planning, Labelled]
    mode = "RGB"

    def __init__(self, transform: Transform, target_transform: Transform, loader: Transform, exif: bool) -> None:
        self.transform, self.target_transform, self.exif = transform, target_transform, exif
        self._loader = loader

    @property
    def samples(self) -> Samples:
        """`(path, label)` for each image. Editing it changes the dataset, as in torchvision."""
        return self._samples

    @samples.setter
    def samples(self, samples: Iterable[Sample]) -> None:
        self._samples = samples if isinstance(samples, Samples) else Samples(samples, self.root)

    imgs = samples

    @functools.cached_property
    def targets(self) -> list[Any]:
        """The labels, as a list that is made on first use."""
        return self.samples.labels()

    @property
    def loader(self) -> Callable[[str], Any]:
        """From a path to a PIL image."""
        return self._loader or functools.partial(load_image, mode=self.mode, exif=self.exif)

    @loader.setter
    def loader(self, loader: Transform) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Item:
        latest = getattr(self, "_latest", None)
        if latest is None or not latest[0].is_current():
            planning = Planning()
            planning.live = True
            planning.watch_attributes(weakref.proxy(self), *_SETTINGS)  # A cycle would keep the dataset alive.
            latest = self._latest = planning, self._indexed(planning)
        return take_outside_loader(latest[1], [operator.index(index)])[0]

    def __getstate__(self) -> dict[str, object]:
        return vars(self)

    def _indexed(self, planning: Planning) -> Labelled:
        paths, labels = self._samples.columns(planning)
        if self._loader is not None:
            return Labelled(LoadedFiles(paths, self.transform, self._loader, planning), labels, self.target_transform)
        images = ImageFiles(paths, self.transform, planning, channels=1 if self.mode == "L" else 3, exif=self.exif)
        return Labelled(images, labels, self.target_transform)

    def __plan__(self, planning: Planning) -> Indexed | None:
        planning.watch_attributes(self, *_SETTINGS)
        known = behaves_as(self, FileDataset) and holds_plainly(self, "transform", "target_transform")
        return self._indexed(planning) if known else None


def number_classes(classes: Iterable[str]) -> dict[str, int]:
    """The number of each class, by its name."""
    names = list(classes)
    if isinstance(classes, str) or len(set(names)) < len(names):
        raise ValueError(f"classes must be a list of different names, not {classes!r}")
    return {name: number for number, name in enumerate(names)}
