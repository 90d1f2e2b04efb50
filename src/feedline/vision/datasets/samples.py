"""The index of a dataset of files."""

from __future__ import annotations

import os
from collections.abc import Iterable, MutableSequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.storage.paths import PathList


def label_array(labels: list[Any]) -> NDArray[Any]:
    """Python's ints or floats as numbers. Anything else is held as the objects that they are."""
    kinds = set(map(type, labels))
    return np.array(labels) if kinds in ({int}, {float}) else np.fromiter(labels, object, len(labels))


class Samples(MutableSequence[Any]):
    """Acts as torchvision's list of `(path, label)`, but is held in arrays until someone edits it."""

    def __init__(self, samples: Iterable[Any], root: str | os.PathLike[str]) -> None:
        self._root = root
        self._edited: list[Any] | None = list(samples)
        self._arrays: tuple[PathList, NDArray[Any]] | None = None

    @classmethod
    def from_arrays(cls, paths: PathList, labels: NDArray[Any]) -> Samples:
        samples = cls((), paths.root)
        samples._edited, samples._arrays = None, (paths, labels)
        return samples

    def arrays(self) -> tuple[PathList, NDArray[Any]]:
        if self._arrays is None:
            paths = PathList((os.fspath(path) for path, _ in self), self._root)
            self._arrays = paths, label_array([label for _, label in self])
        return self._arrays

    def _edit(self) -> list[Any]:
        if self._edited is None:
            self._edited = list(self)
        self._arrays = None
        return self._edited

    def __len__(self) -> int:
        return len(self.arrays()[0] if self._edited is None else self._edited)

    def __getitem__(self, index: Any) -> Any:
        if self._edited is not None:
            return self._edited[index]
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        paths, labels = self.arrays()
        return paths[index], labels.item(int(index))

    def __setitem__(self, index: Any, value: Any) -> None:
        self._edit()[index] = value

    def __delitem__(self, index: Any) -> None:
        del self._edit()[index]

    def insert(self, index: int, value: Any) -> None:
        self._edit().insert(index, value)

    def sort(self, **options: Any) -> None:
        self._edit().sort(**options)

    def copy(self) -> list[Any]:
        return list(self)

    def __add__(self, other: Iterable[Any]) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Any]) -> list[Any]:
        return [*other, *self]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | Samples) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(self[:5])[:-1] + (f", ... {len(self)} in all]" if len(self) > 5 else "]")
