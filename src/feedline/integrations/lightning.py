"""Lightning saves the loader state of rank 0 only. This callback saves every rank's."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING

import torch.distributed as dist

if TYPE_CHECKING:
    from lightning import Callback as _Callback
    from lightning import LightningModule, Trainer

    from feedline.data._loader.passes import State
else:
    # A trainer takes callbacks only from its own of the two packages, and a program may have imported both.
    _PACKAGES = [name for name in ("lightning", "pytorch_lightning") if name in sys.modules] or ["lightning"]
    _Callback = type("Callback", tuple(importlib.import_module(name).Callback for name in _PACKAGES), {})


def _loop_state(checkpoint: State) -> State:
    return checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})


class LoaderStates(_Callback):
    """Give each rank its own loader state back, as a stream that is split by node or an iterable dataset needs.

    >>> Trainer(callbacks=[LoaderStates()])
    """

    keeps_each_rank = True

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        """After a resume from an epoch's last step, Lightning fails to count the next epoch as started.

        It would then take each later checkpoint from within an epoch for one from its start.
        """
        epochs = trainer.fit_loop.epoch_progress
        if epochs.current.ready == epochs.current.started == epochs.current.processed == epochs.current.completed:
            epochs.increment_ready()
            epochs.increment_started()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: State) -> None:
        """Gather the loader states of all ranks into the checkpoint that rank 0 writes."""
        if trainer.world_size > 1 and (own := _loop_state(checkpoint).get("combined_loader")):
            checkpoint["feedline"] = [None] * trainer.world_size
            dist.all_gather_object(checkpoint["feedline"], own)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: State) -> None:
        """On another number of ranks, all get the state of rank 0, which serves if it is elastic."""
        if len(checkpoint.get("feedline", ())) == trainer.world_size:
            _loop_state(checkpoint)["combined_loader"] = checkpoint["feedline"][trainer.global_rank]
