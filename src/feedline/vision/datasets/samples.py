"""The index of a dataset of files."""

from __future__ import annotations

import contextlib
import copy
import operator
import os
import weakref
from collections.abc import Iterable, MutableSequence, Sequence
from typing import Any, ClassVar, overload

import numpy as np
from numpy.typing import NDArray

from feedline.core.batch import Indices
from feedline.core.indexed import Planning
from feedline.imaging.files import Paths
from feedline.storage.paths import PathList

Root = str | os.PathLike[str]
Sample = tuple[str, Any]  # A path and a label, which is a number unless the user has put in something else.
LabelArray = NDArray[np.int64 | np.float64 | np.object_]


def label_array(labels: list[object]) -> LabelArray:
    """Python's ints or floats as numbers. Anything else is held as the objects that they are."""
    kinds = set(map(type, labels))
    if kinds in ({int}, {float}):
        with contextlib.suppress(OverflowError):
            return np.array(labels, np.int64 if kinds == {int} else np.float64)
    return np.fromiter(labels, object, len(labels))


def _pack_paths(samples: Iterable[Sample], root: Root) -> PathList:
    return PathList((os.fsdecode(path) for path, _ in samples), root)


class PairPaths:
    """The paths of a list of pairs, read from it when they are needed. So nothing is copied, and edits are seen."""

    def __init__(self, samples: Sequence[Sample], root: Root) -> None:
        self._samples, self._root, self._length = samples, root, len(samples)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> str:
        path, _ = self._samples[index]
        return path

    def identity(self) -> list[bytes]:
        return _pack_paths(self._samples, self._root).identity()


class PairLabels:
    """The labels of a list of pairs, as `PairPaths` has its paths."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self._samples = samples

    def __getitem__(self, indices: Indices | slice) -> LabelArray:
        picked = self._samples if isinstance(indices, slice) else map(self._samples.__getitem__, indices.tolist())
        return label_array([label for _, label in picked])


class _Snapshot:
    """A list of pairs in arrays, which a forked worker can read without copying them. All loaders share one."""

    latest: ClassVar[weakref.WeakValueDictionary[int, _Snapshot]] = weakref.WeakValueDictionary()  # By the list's id.

    def __init__(self, samples: list[Sample], root: Root) -> None:
        self._pairs = samples.copy()
        self.paths, self.labels = _pack_paths(samples, root), PairLabels(samples)[:]

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_pairs": []}  # A worker process needs only the arrays.

    def _is_of(self, samples: list[Sample], root: Root) -> bool:
        same = len(samples) == len(self._pairs) and all(map(operator.is_, samples, self._pairs))
        return same and os.fspath(root) == self.paths.root

    @classmethod
    def of(cls, samples: list[Sample], root: Root) -> _Snapshot | None:
        """None unless they are tuples of a string and a label. Other pairs can be edited, and paths keep their type."""
        snapshot = cls.latest.get(id(samples))
        if snapshot is None or not snapshot._is_of(samples, root):
            if not all(type(pair) is tuple and len(pair) == 2 and type(pair[0]) is str for pair in samples):
                return None
            snapshot = cls.latest[id(samples)] = cls(samples, root)
        return snapshot


Labels = LabelArray | PairLabels


def columns_of(samples: Sequence[Sample], root: Root, planning: Planning) -> tuple[Paths, Labels]:
    """The paths and labels of a list of pairs. Workers get them as they are now, as they do in torch."""
    length = len(samples)
    planning.watch(lambda: len(samples) == length)
    copied = samples if not planning.live and type(samples) is list else None
    snapshot = None if copied is None else _Snapshot.of(copied, root)
    planning.keep(snapshot, lambda: None)  # So that it lasts until the next epoch's plan.
    if snapshot is not None:
        return snapshot.paths, snapshot.labels
    pairs = samples if copied is None else list(map(copy.copy, copied))
    return PairPaths(pairs, root), PairLabels(pairs)


class Samples(MutableSequence[Sample]):
    """Acts as torchvision's list of `(path, label)`, but is held in arrays until someone edits it."""

    def __init__(self, samples: Iterable[Sample], root: Root) -> None:
        self._root = root
        self._edited: list[Sample] | None = samples if type(samples) is list else list(samples)
        self._arrays: tuple[PathList, LabelArray] | None = None

    @classmethod
    def from_arrays(cls, paths: PathList, labels: LabelArray) -> Samples:
        samples = cls((), paths.root)
        samples._edited, samples._arrays = None, (paths, labels)
        return samples

    def arrays(self) -> tuple[PathList, LabelArray]:
        """The paths and the labels, as they are now."""
        return self._arrays or (_pack_paths(self, self._root), PairLabels(self)[:])

    def labels(self) -> list[Any]:
        return self.arrays()[1].tolist() if self._edited is None else [label for _, label in self._edited]

    def columns(self, planning: Planning) -> tuple[Paths, Labels]:
        """The paths and the labels, for a plan that is to notice when they are edited."""
        planning.watch_attributes(self, "_edited")
        return self.arrays() if self._edited is None else columns_of(self._edited, self._root, planning)

    def _edit(self) -> list[Sample]:
        if self._edited is None:
            self._edited = list(self)
        self._arrays = None
        return self._edited

    def __len__(self) -> int:
        return len(self.arrays()[0] if self._edited is None else self._edited)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> list[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | list[Sample]:
        if self._edited is not None:
            return self._edited[index]
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        paths, labels = self.arrays()
        return paths[index], labels.item(int(index))

    def __setitem__(self, index: Any, value: Any) -> None:
        self._edit()[index] = value

    def __delitem__(self, index: int | slice) -> None:
        del self._edit()[index]

    def insert(self, index: int, value: Sample) -> None:
        self._edit().insert(index, value)

    def sort(self, **options: Any) -> None:
        self._edit().sort(**options)

    def copy(self) -> list[Sample]:
        return list(self)

    def __add__(self, other: Iterable[Sample]) -> list[Sample]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Sample]) -> list[Sample]:
        return [*other, *self]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | Samples) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(self[:5])[:-1] + (f", ... {len(self)} in all]" if len(self) > 5 else "]")
