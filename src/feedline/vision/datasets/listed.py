"""Images that a CSV file lists with their labels."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.imaging.files import all_grey
from feedline.storage.files import DataFile
from feedline.storage.formats.csv_cells import CsvCells
from feedline.storage.formats.csv_layout import sniff
from feedline.storage.formats.encodings import SAMPLE_BYTES
from feedline.storage.paths import PathList
from feedline.vision.datasets.base import FileDataset, Transform, number_classes
from feedline.vision.datasets.folder import IMG_EXTENSIONS
from feedline.vision.datasets.samples import Samples

_PATH_NAMES = ("filepath", "path", "filename", "file", "imagepath", "imgpath", "image", "img", "imagename")
_LABEL_NAMES = ("label", "labels", "class", "target", "category", "classname", "y")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")
_composed = functools.partial(unicodedata.normalize, "NFC")  # An accent is one letter, however it was typed.


def _column(header: list[str], wanted: str | None, usual: Sequence[str]) -> int | None:
    def plain(name: str) -> str:
        return re.sub(r"[\s_-]", "", name).lower()

    names = [plain(name) for name in header]
    return next((names.index(plain(name)) for name in ([wanted] if wanted else usual) if plain(name) in names), None)


def _find_columns(
    file: DataFile, first_row: list[str], path_column: str | None, label_column: str | None
) -> tuple[int, int, bool]:
    """The numbers of the path and label columns, and whether the first row is a header rather than a sample."""
    images = [number for number, cell in enumerate(first_row) if cell.lower().endswith(IMG_EXTENSIONS)]
    path = images[0] if images else _column(first_row, path_column, _PATH_NAMES)
    label = None if images else _column(first_row, label_column, _LABEL_NAMES)
    filled = [number for number, cell in enumerate(first_row) if cell]
    if len(filled) == 2:
        first, second = filled
        if path is None and not path_column:
            path = second if label == first else first
        if label is None and not label_column:
            label = first if path == second else second
    if path is None or label is None:
        missing, wanted = ("path", path_column) if path is None else ("label", label_column)
        problem = f"has no column {wanted!r}" if wanted else f"has no obvious {missing} column"
        raise ValueError(f"{file} {problem}. Its first row is {first_row}; name one as {missing}_column=.")
    return path, label, not images


class ImageCSV(FileDataset):
    """The images that `csv_path` lists, by paths relative to `img_dir`.

    The columns are found by their usual names, such as `filepath` and `label`, or by being the only two. Labels
    that are numbers stay as they are. Names are numbered in the order of `classes`, or else in sorted order.

    `mode` is "RGB", "L" (grey), or "auto": grey if every image is, which takes a look at each header until one is not.

    >>> ImageCSV("mnist-pngs/test.csv", "mnist-pngs", ToTensor())[0][0].shape
    torch.Size([1, 28, 28])
    """

    def __init__(
        self,
        csv_path: str | Path,
        img_dir: str | Path,
        transform: Transform = None,
        target_transform: Transform = None,
        *,
        path_column: str | None = None,
        label_column: str | None = None,
        classes: Sequence[str] | None = None,
        mode: str = "auto",
        exif: bool = True,
    ) -> None:
        super().__init__(transform, target_transform, None, exif)
        if mode not in ("auto", "L", "RGB"):
            raise ValueError(f'mode must be "auto", "L" or "RGB", not {mode!r}')
        self.csv_path, self.img_dir = csv_path, img_dir
        self.root = os.path.expanduser(img_dir)
        if not os.path.isdir(self.root or "."):
            raise FileNotFoundError(f"There is no folder {os.path.abspath(self.root)}.")
        names, labels = self._read(path_column, label_column)
        prefix = os.path.join(self.root, "")
        names = [name.replace("\\", "/") for name in names]  # As a list made on Windows has them.
        paths = PathList((name if name.startswith("/") else prefix + name for name in names), self.root)
        self.samples = Samples.from_arrays(paths, self._number(labels, classes))
        self.mode = mode
        if mode == "auto":
            self.mode = "L" if all_grey(paths) else "RGB"

    def _read(self, path_column: str | None, label_column: str | None) -> tuple[list[str], list[str]]:
        file = DataFile(os.path.expanduser(self.csv_path))
        layout = sniff(file.read(SAMPLE_BYTES), file)
        path, label, has_header = _find_columns(file, layout.header, path_column, label_column)
        table = pa.concat_tables(CsvCells(file, layout, has_header).tables())
        if len(table) == 0:
            raise ValueError(f"{file} lists no images.")
        names, labels = ([(cell or "").strip() for cell in table[column].to_pylist()] for column in (path, label))
        for what, cells in (("path", names), ("label", labels)):
            if "" in cells:
                row = cells.index("")
                raise ValueError(
                    f"Row {row + 1} of the table in {file} has no {what}: {names[row]!r}, {labels[row]!r}."
                )
        return names, list(map(_composed, labels))

    def _number(self, labels: list[str], classes: Sequence[str] | None) -> NDArray[np.int64 | np.float64]:
        self.classes: list[str] = []
        self.class_to_idx: dict[str, int] = {}
        if classes is None:
            numeric = [bool(_NUMBER.fullmatch(label)) for label in set(labels)]
            if all(numeric):
                with contextlib.suppress(ValueError, OverflowError):
                    return np.array(labels).astype(np.int64)
                return np.array([float(label.replace(",", ".")) for label in labels])
            if sum(numeric) > len(numeric) / 2:  # Numbering them all as names would change every label.
                odd = next(label for label in labels if not _NUMBER.fullmatch(label))
                raise ValueError(
                    f"The labels in {self.csv_path} are numbers, but row {labels.index(odd) + 1} has {odd!r}. "
                    "Mend it, or pass classes= if they are all names."
                )
        self.class_to_idx = number_classes(sorted(set(labels)) if classes is None else classes)
        self.classes = list(self.class_to_idx)
        numbers = {_composed(str(name)): number for name, number in self.class_to_idx.items()}
        if unknown := sorted(set(labels) - set(numbers)):
            raise ValueError(f"{self.csv_path} has the labels {unknown}, which are not among the given classes.")
        return np.array([numbers[label] for label in labels], np.int64)
