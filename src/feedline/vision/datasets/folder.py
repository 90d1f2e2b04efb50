"""Images in one folder for each class."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from feedline.storage.folders import files_under, subfolders
from feedline.storage.paths import PathList
from feedline.vision.datasets.base import FileDataset, Transform, number_classes
from feedline.vision.datasets.samples import Samples

IMG_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
_LAYOUT = "ImageFolder expects one folder of images for each class, such as root/cat/1.jpg."


class ImageFolder(FileDataset):
    """Images laid out as `root/class/image.jpg`, with torchvision's arguments and attributes.

    Hidden files and folders are left out, and photos are turned upright unless `exif=False`.
    `classes` fixes the numbering, for a split that lacks some of them:

    >>> train = ImageFolder("data/train")
    >>> val = ImageFolder("data/val", classes=train.classes)
    """

    def __init__(
        self,
        root: str | Path,
        transform: Transform = None,
        target_transform: Transform = None,
        loader: Callable[[str], object] | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
        *,
        exif: bool = True,
        classes: Sequence[str] | None = None,
    ) -> None:
        super().__init__(transform, target_transform, loader, exif)
        self.root = os.path.expanduser(root) if isinstance(root, str) else root
        self.extensions = IMG_EXTENSIONS if is_valid_file is None else None
        self.classes, self.class_to_idx = self.find_classes(self.root)
        if classes is None:
            self._warn_of_shifted_labels()
        else:
            numbers = number_classes(classes)
            if unknown := [name for name in self.classes if name not in numbers]:
                raise ValueError(f"{self.root} has the folders {unknown}, which are not among the given classes.")
            self.classes, self.class_to_idx = list(numbers), numbers
        self.samples = self.make_dataset(self.root, self.class_to_idx, self.extensions, is_valid_file, allow_empty)

    def find_classes(self, directory: str | Path) -> tuple[list[str], dict[str, int]]:
        """The class names and their numbers. Override it to use some of the folders, or to number them otherwise."""
        if not os.path.isdir(os.path.expanduser(directory)):
            raise FileNotFoundError(f"There is no folder {os.path.abspath(directory)}.")
        classes = subfolders(os.path.expanduser(directory))
        if not classes:
            raise FileNotFoundError(f"Found no class folder in {directory}. {_LAYOUT}")
        return classes, number_classes(classes)

    @staticmethod
    def make_dataset(
        directory: str | Path,
        class_to_idx: dict[str, int],
        extensions: tuple[str, ...] | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
    ) -> Samples:
        """The samples, in torchvision's order."""
        root = os.path.expanduser(directory)
        counts = {name: 0 for name in sorted(class_to_idx) if os.path.isdir(os.path.join(root, name))}
        valid = is_valid_file or (lambda path: path.lower().endswith(extensions or IMG_EXTENSIONS))

        def paths() -> Iterator[str]:
            for name in counts:
                found = list(filter(valid, files_under(os.path.join(root, name))))
                counts[name] = len(found)
                yield from found

        listed = PathList(paths(), root)
        if not allow_empty and (empty := [name for name, count in counts.items() if count == 0]):
            wanted = f"ends in {', '.join(extensions)}" if extensions else "passes is_valid_file"
            raise FileNotFoundError(
                f"No file {wanted} in these folders of {root}: {', '.join(empty)}. {_LAYOUT} "
                "Pass allow_empty=True to keep empty classes."
            )
        labels = np.array([class_to_idx[name] for name in counts], np.int64)
        return Samples.from_arrays(listed, np.repeat(labels, list(counts.values())))

    def _warn_of_shifted_labels(self) -> None:
        train = Path(self.root).absolute().with_name("train") if Path(self.root).name else None
        if train is None or not os.access(train, os.R_OK) or not train.is_dir():
            return
        theirs = subfolders(train)
        if set(self.classes) < set(theirs) and self.classes != theirs[: len(self.classes)]:
            warnings.warn(
                f"{self.root} lacks some classes of {train}, so the two number their classes differently. "
                "Pass classes=train_dataset.classes.",
                stacklevel=3,
            )
