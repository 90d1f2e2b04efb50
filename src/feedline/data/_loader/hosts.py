"""What a training framework, called a host here, needs of a loader that it runs.

A host reads batches before it trains on them, and may end an epoch before the loader does. What is particular to each
is in `feedline.integrations`.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

from feedline.core.deferred import Deferred
from feedline.data._loader import state
from feedline.data._loader.passes import Pass, State

if TYPE_CHECKING:
    from feedline.data.dataloader import DataLoader

Bookmark = Callable[[], State]
RECORD = "host"  # The entry of a state in which a host keeps its own notes.

# Lightning takes a loader as it is, with no helper in between. So the loader asks, once Lightning has been imported.
_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
_lightning = Deferred("feedline.integrations._lightning_loop")


class Host(Protocol):
    def state(self, loader: DataLoader[Any]) -> State:
        """The loader's state after the last batch that has been trained on."""


def hosted(loader: DataLoader[Any]) -> Iterator[Any] | None:
    """The batches for a framework's training loop, if one is asking for them."""
    for package in _LIGHTNING:
        if package in sys.modules and (batches := _lightning.batches_for(package, loader)) is not None:
            return batches
    return None


def bookmark(loader: DataLoader[Any], run: Pass | None, at_once: bool = False) -> Bookmark:
    """What gives the state at this point of a pass, after more has been read.

    That costs next to nothing until it is called, but then the user's hooks can no longer be asked about this point,
    and a resume replays from where they were asked last. With `at_once` they are asked now.
    """
    if run is None:
        return loader._state().copy
    save = functools.partial(state.save, loader._feed, loader._settings(), loader._epochs.frozen_at(run))
    return save().copy if at_once or run.finished else save
