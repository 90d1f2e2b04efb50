"""What a training framework, called a host here, needs of a loader that it runs.

A host reads batches before it trains on them, and may end an epoch before the loader does. What is particular to each
is in `feedline.integrations`.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Protocol, TypeVar

import torch.utils.data as stock

from feedline.core.deferred import Deferred
from feedline.data._loader.passes import State

Loader = TypeVar("Loader", contravariant=True)
T = TypeVar("T")
RECORD = "host"  # The entry of a state in which a host keeps its own notes.

# Lightning takes a loader as it is, with no helper in between. So the loader asks, once Lightning has been imported.
_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
_lightning = Deferred("feedline.integrations._lightning_loop")


class Host(Protocol[Loader]):
    def state(self, loader: Loader) -> State:
        """The loader's state after the last batch that has been trained on."""


def hosted(loader: stock.DataLoader[T]) -> Iterator[T] | None:
    """The batches for a framework's training loop, if one is asking for them."""
    for package in _LIGHTNING:
        if package in sys.modules and (batches := _lightning.batches_for(package, loader)) is not None:
            return batches
    return None
