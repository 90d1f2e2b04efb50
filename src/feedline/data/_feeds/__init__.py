"""One `Feed` for each kind of dataset. This is the only place that asks which kind a dataset is."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, TypeGuard

from torch.utils.data import IterableDataset

from feedline.core.torch_private import unwrap_pipe
from feedline.data._feeds.indexed.feed import IndexedFeed
from feedline.data._feeds.iterable.feed import IterableFeed
from feedline.data._loader.feed import Feed
from feedline.data._loader.protocols import Indexable
from feedline.data._loader.resources import Resources

if TYPE_CHECKING:
    from feedline import datasets


def is_stream(dataset: object) -> TypeGuard[datasets.IterableDataset]:
    """Whether it is one of our streams, and its class has not replaced `__iter__`."""
    tables = sys.modules.get("feedline.datasets")  # Until that is imported, there can be no stream.
    return tables is not None and getattr(type(dataset), "__iter__", None) is tables.IterableDataset.__iter__


def is_pipe(dataset: object) -> bool:
    """Whether it is one of our iterable pipes. This does not import them."""
    return hasattr(type(unwrap_pipe(dataset)), "itemwise")


def feed_for(dataset: Indexable[object], resources: Resources) -> Feed[object]:
    if is_stream(dataset):
        from feedline.data._feeds.stream import StreamFeed  # It imports Arrow.

        return StreamFeed(dataset, resources)
    if is_pipe(dataset):
        from feedline.data._feeds.pipe import PipeFeed  # A loader without a pipe does not pay for importing them.

        return PipeFeed(dataset, resources)
    return IterableFeed(dataset, resources) if isinstance(dataset, IterableDataset) else IndexedFeed(dataset, resources)
