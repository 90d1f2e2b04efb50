"""What datasets of labelled images have in common."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch.utils.data import Dataset

from feedline.core import html
from feedline.core.batch import Batch, Column, Indices, Record, Rows
from feedline.core.errors import locate
from feedline.core.indexed import Indexed, Planning, Traits, behaves_as, take_outside_loader
from feedline.core.keys import RandomKey
from feedline.imaging.files import ImageFiles, LoadedFiles, load_image
from feedline.vision.datasets.samples import Samples

Transform = Callable[[Any], Any] | None


class Labelled:
    """Images with their labels."""

    def __init__(self, images: Indexed, labels: Any, target_transform: Transform) -> None:
        self.images, self.labels, self.target_transform = images, labels, target_transform

    def __len__(self) -> int:
        return len(self.images)

    def _take_labels(self, indices: Indices) -> Batch:
        labels = self.labels[indices]
        return Rows(labels.tolist()) if labels.dtype == object else Column(labels, "python")

    def take(self, indices: Indices, key: RandomKey) -> Batch:
        images, labels = self.images.take(indices, key), self._take_labels(indices)
        if self.target_transform is None:
            return Record([images, labels])
        targets = []
        for index, label in zip(indices.tolist(), labels.rows(), strict=True):
            try:
                targets.append(self.target_transform(label))
            except Exception as error:
                raise locate(error, f"in the label of sample {index}")
        return Record([images, Rows(targets)])

    def traits(self) -> Traits:
        return self.images.traits() + Traits(user_code=("the target_transform",) if self.target_transform else ())

    def identity(self) -> list[Any]:
        return [*self.images.identity(), len(self.labels) if self.labels.dtype == object else self.labels]


class VisionDataset(Dataset[tuple[Any, Any]]):
    root: Any
    transform: Transform
    target_transform: Transform
    __len__: Callable[[], int]

    def transforms(self, image: Any, target: Any) -> tuple[Any, Any]:
        """Apply `transform` and `target_transform`."""
        return self._transformed(image, target)

    def _transformed(self, image: Any, target: Any) -> tuple[Any, Any]:
        """Apart from `transforms`, since subclasses often keep something of their own under that name."""
        image = image if self.transform is None else self.transform(image)
        return image, target if self.target_transform is None else self.target_transform(target)

    def extra_repr(self) -> str:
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

        def row(number: int) -> dict[str, Any]:
            image, label = plain[number * step][:2]
            if classes and isinstance(label, int) and label in range(len(classes)):
                label = f"{label} ({classes[label]})"
            return {"index": number * step, "image": image, "label": label}

        title = f"{type(self).__name__} of {len(self):,} images in {self.root}"
        return html.table(title, dict.fromkeys(("index", "image", "label"), ""), len(self), row)


class FileDataset(VisionDataset):
    mode = "RGB"

    def __init__(self, transform: Transform, target_transform: Transform, loader: Transform, exif: bool) -> None:
        self.transform, self.target_transform, self.exif = transform, target_transform, exif
        self._loader = loader

    @property
    def samples(self) -> Samples:
        """`(path, label)` for each image. Editing it changes the dataset, as in torchvision."""
        return self._samples

    @samples.setter
    def samples(self, samples: Iterable[Any]) -> None:
        self._samples = samples if isinstance(samples, Samples) else Samples(samples, self.root)

    imgs = samples

    @functools.cached_property
    def targets(self) -> list[Any]:
        """The labels, as a list that is made on first use."""
        return self.samples.arrays()[1].tolist()

    @property
    def loader(self) -> Callable[[str], Any]:
        """From a path to a PIL image."""
        return self._loader or functools.partial(load_image, mode=self.mode, exif=self.exif)

    @loader.setter
    def loader(self, loader: Transform) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self._take([operator.index(index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Any, Any]]:
        """A whole batch in one step, which is how a stock torch loader gets the fused path."""
        if type(self).__getitem__ is not FileDataset.__getitem__:
            return [self[index] for index in indices]
        return self._take(indices)

    def _take(self, indices: Sequence[int]) -> list[tuple[Any, Any]]:
        return take_outside_loader(self._indexed(Planning()), indices)

    def _indexed(self, planning: Planning) -> Labelled:
        paths, labels = self._samples.arrays()
        if self._loader is not None:
            return Labelled(LoadedFiles(paths, self.transform, self._loader), labels, self.target_transform)
        images = ImageFiles(paths, self.transform, planning, channels=1 if self.mode == "L" else 3, exif=self.exif)
        return Labelled(images, labels, self.target_transform)

    def __plan__(self, planning: Planning) -> Indexed | None:
        return self._indexed(planning) if behaves_as(self, FileDataset) else None


def number_classes(classes: Iterable[str]) -> dict[str, int]:
    names = list(classes)
    if isinstance(classes, str) or len(set(names)) < len(names):
        raise ValueError(f"classes must be a list of different names, not {classes!r}")
    return {name: number for number, name in enumerate(names)}
