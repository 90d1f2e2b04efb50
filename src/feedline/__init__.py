"""feedline gets training data from storage to the model."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feedline import data, datapipes, datasets, integrations, vision
    from feedline.data import DataLoader
    from feedline.datasets import load_dataset

__all__ = ["DataLoader", "data", "datapipes", "datasets", "integrations", "load_dataset", "vision"]

_HOMES = {"DataLoader": "data", "load_dataset": "datasets"}


def __getattr__(name: str) -> Any:
    """Load public names on first use, so that `import feedline` costs nothing."""
    if name in _HOMES:
        return getattr(importlib.import_module(f"feedline.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"feedline.{name}")
    raise AttributeError(f"module 'feedline' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
