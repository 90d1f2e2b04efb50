"""Training frameworks read a batch ahead, and a checkpoint must hold the last batch that was trained on.

Lightning tells a loader neither that it does so nor which epoch it is in, so both are read off the call stack.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

from feedline.core.host import callers

_LIGHTNING = ("lightning.pytorch.loops", "pytorch_lightning.loops")


def hosted(loader: Any, batches: Iterator[Any], reads_ahead: bool) -> Iterator[Any]:
    """If the host `reads_ahead`, the loader's state stays one batch behind until the host has seen the end."""
    while True:
        before = loader._state() if reads_ahead else None
        batch = next(batches, batches)
        loader._state_behind = None if batch is batches else before
        if batch is batches:
            return
        yield batch


def under_lightning(loader: Any, begin: Callable[[], Iterator[Any]]) -> Iterator[Any] | None:
    """None unless Lightning's training loop is the caller. It sets the epoch after `iter`, so the pass begins later."""
    hosts = callers(*_LIGHTNING) if any(name in sys.modules for name in _LIGHTNING) else []
    trainer = next((host.trainer for host in hosts if hasattr(host, "trainer")), None)
    fetcher = next((host for host in hosts if hasattr(host, "fetched")), None)
    if trainer is None or fetcher is None or not trainer.training:
        return None
    epochs = trainer.fit_loop.epoch_progress

    def batches() -> Iterator[Any]:
        # Lightning loads no state from a checkpoint at an epoch's end, and may cut an epoch short.
        if loader._epochs.loaded is None and loader._epochs.coming < epochs.current.processed:
            loader._choose_epoch(epochs.current.processed)
        yield from hosted(loader, begin(), fetcher.length is None and hasattr(fetcher, "prefetch_batches"))

    return batches()
