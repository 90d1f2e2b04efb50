"""What is known about a dataset, apart from its rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from feedline.datasets.features import Features


@dataclass
class DatasetInfo:
    """The description and the origin of a dataset, which are saved with it."""

    description: str = ""
    citation: str = ""
    homepage: str = ""
    license: str = ""
    features: Features | None = None
    builder_name: str | None = None
    dataset_name: str | None = None
    config_name: str | None = None
    version: str | Mapping[str, object] | None = None


class Split:
    """The usual names of splits, as plain strings."""

    TRAIN = "train"
    VALIDATION = "validation"
    TEST = "test"
    ALL = "all"
