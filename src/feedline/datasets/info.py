"""What is known about a dataset, apart from its rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from feedline.datasets.features import Features


@dataclass
class DatasetInfo:
    description: str = ""
    citation: str = ""
    homepage: str = ""
    license: str = ""
    features: Features | None = None
    builder_name: str | None = None
    dataset_name: str | None = None
    config_name: str | None = None
    version: Any = None


class Split:
    TRAIN = "train"
    VALIDATION = "validation"
    TEST = "test"
    ALL = "all"
