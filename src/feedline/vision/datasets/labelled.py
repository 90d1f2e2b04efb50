"""Images with their labels, as an indexed source."""

from __future__ import annotations

from typing import Any

from feedline.core.batch import ArrayBatch, Batch, Indices, Record, Rows
from feedline.core.errors import locate
from feedline.core.indexed import SlowPath, Traits
from feedline.core.keys import RandomKey
from feedline.imaging.files import LoadedFiles
from feedline.imaging.images import Transformed
from feedline.imaging.steps import Transform


class Labelled:
    """The samples `(image, label)`. Indexing `labels` with an array or a slice must give an array."""

    def __init__(self, images: Transformed | LoadedFiles, labels: Any, target_transform: Transform | None) -> None:
        self.images, self.labels, self.target_transform = images, labels, target_transform
        self._calls_user_code = bool(images.traits().user_code)

    def __len__(self) -> int:
        return len(self.images)

    def _take_labels(self, indices: Indices) -> Batch:
        labels = self.labels[indices]
        return Rows(labels.tolist()) if labels.dtype == object else ArrayBatch(labels, "python")

    def _target(self, index: int, label: object) -> object:
        assert self.target_transform is not None
        try:
            return self.target_transform(label)
        except Exception as error:
            raise locate(error, f"in the label of sample {index}")

    def take(self, indices: Indices, key: RandomKey) -> Batch:
        if self.target_transform is None:
            return Record([self.images.take(indices, key), self._take_labels(indices)])
        if not self._calls_user_code:
            images = self.images.take(indices, key)
            return Record([images, Rows(list(map(self._target, indices.tolist(), self._take_labels(indices).rows())))])
        # The target transform may ask the transform what it has just done, such as by how much it has turned the image.
        samples = self.images.one_by_one(indices, key)
        labelled = zip(samples, indices.tolist(), self._take_labels(indices).rows(), strict=True)
        return Rows([(image, self._target(index, label)) for image, index, label in labelled])

    def traits(self) -> Traits:
        advice = "is called for each label. Change the labels once, ahead of time."
        own = () if self.target_transform is None else (SlowPath("the target_transform", advice),)
        return self.images.traits() + Traits(user_code=own)

    def identity(self) -> list[object]:
        labels = self.labels[:]
        return [*self.images.identity(), len(labels) if labels.dtype == object else labels]
