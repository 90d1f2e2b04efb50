"""The import path that `datasets` has for `DatasetDict`, and that earlier pickles name."""

from feedline.datasets.dataset import DatasetDict

__all__ = ["DatasetDict"]
