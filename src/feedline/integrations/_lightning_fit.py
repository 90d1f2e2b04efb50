"""All that we read of Lightning's training loop. It tells a loader none of this, and none of it is public."""

from __future__ import annotations

import enum
import importlib
import sys
from typing import TYPE_CHECKING, NamedTuple

import torch.utils.data as stock

from feedline.data._loader.passes import State
from feedline.data._loader.protocols import Holder
from feedline.integrations._callers import callers_in

if TYPE_CHECKING:
    from lightning import Trainer


class Restart(enum.Enum):
    """What Lightning does with the first iterator that it makes after loading a checkpoint."""

    NEW_EPOCH = enum.auto()  # It has counted the saved epoch as ended, or as never begun.
    NEXT_EPOCH = enum.auto()  # The checkpoint is from an epoch's last step, and it goes straight on to the next.
    GOES_ON = enum.auto()
    ONLY_ENDS = enum.auto()  # It enters an epoch that has no step left, and would train on any batch that it got.


class Saved(NamedTuple):
    """The part of a checkpoint that is about the training loop."""

    restart: Restart
    steps: int  # The steps of the saved epoch that Lightning counts as done.
    epochs: int
    unloaded: list[State]  # The loaders' states, unless Lightning has loaded them.


class Fit:
    """A call of `Trainer.fit`, at a moment when its training loop asks for an iterator."""

    def __init__(self, trainer: Trainer, combining: object) -> None:
        self._trainer, self._loop, self._fetcher = trainer, trainer.fit_loop, trainer.fit_loop._data_fetcher
        # Lightning's iterator over all loaders. It is new in each epoch, and restarts a loader that is too short.
        self.combining = combining
        self.loaders: list[object] = self._fetcher.combined_loader.flattened
        self.steps = self._loop.epoch_loop.batch_progress
        self.reloads = bool(trainer.reload_dataloaders_every_n_epochs)
        self.is_alone = trainer.world_size == 1
        self.keeps_each_rank = any(getattr(each, "keeps_each_rank", False) for each in trainer.callbacks)
        self.cycles = self._fetcher.combined_loader._mode == "max_size_cycle" and len(self.loaders) > 1
        # This is false if the training step is given the iterator, and takes as many batches from it as it likes.
        self.fetches_for_steps = hasattr(self._fetcher, "prefetch_batches")
        _ = self.epoch, self.fetched, self.reads_ahead, self.saved()  # An unknown version must fail here.

    @classmethod
    def asking(cls, package: str) -> Fit | None:
        """None unless the caller is a training loop. Raises AttributeError or LookupError if that cannot be read."""
        kind = importlib.import_module(package).Trainer
        callers = callers_in(sys.modules[kind.__module__])
        trainer: Trainer | None = next((caller for caller in callers if isinstance(caller, kind)), None)
        fetcher = None if trainer is None else trainer.fit_loop._data_fetcher
        if fetcher is None or not any(each is fetcher for each in callers_in(sys.modules[f"{package}.loops.fetchers"])):
            return None
        return cls(trainer, list(callers_in(sys.modules[f"{package}.utilities.combined_loader"]))[0])  # noqa: RUF015

    @property
    def epoch(self) -> int:
        """The number that Lightning gives to samplers. Some resumes leave it one too high for the rest of the run."""
        return self._loop.epoch_progress.current.processed

    @property
    def has_checkpoint(self) -> bool:
        """Some strategies read it only after `estimated_stepping_batches` has made the iterator."""
        return self._trainer.ckpt_path is not None

    @property
    def fetched(self) -> int:
        """How many batches Lightning has taken in this epoch."""
        return self._fetcher.fetched

    @property
    def reads_ahead(self) -> bool:
        """Without a length, Lightning takes one batch ahead to learn which is the last."""
        return self._fetcher.length is None and self.fetches_for_steps

    def saved(self) -> Saved:
        """What the checkpoint says of the loop.

        Asking for `estimated_stepping_batches` makes the iterator before the loop has been restored. Then this reads
        the checkpoint itself.
        """
        loop = self._loop
        if early := (self._trainer._checkpoint_connector._loaded_checkpoint or {}).get("loops"):
            epochs, steps = early["fit_loop"]["epoch_progress"], early["fit_loop"]["epoch_loop.batch_progress"]
            unloaded = early["fit_loop"]["state_dict"].get("combined_loader", [])
            count = epochs["current"]
            restarts = self._trainer.max_steps != -1 or not count["ready"] == count["started"] == count["processed"]
        else:
            epochs, steps = loop.epoch_progress.state_dict(), self.steps.state_dict()
            unloaded, restarts = loop._combined_loader_states_to_load, loop.epoch_loop.restarting
        now, total = steps["current"], steps["total"]
        in_last_hook = total["completed"] < total["processed"] or loop.epoch_loop.restarted_on_train_batch_end
        if not restarts:
            restart = Restart.NEW_EPOCH
        elif (steps["is_last_batch"] and now["ready"] == now["processed"]) or (in_last_hook and not now["processed"]):
            restart = Restart.NEXT_EPOCH if in_last_hook else Restart.ONLY_ENDS
        else:
            restart = Restart.GOES_ON
        return Saved(restart, now["processed"], epochs["current"]["processed"], unloaded)

    def place_of(self, loader: object) -> int | None:
        """Where a checkpoint has this loader's state. None for one that is inside an iterable of the user's."""
        stateful = [each for each in self.loaders if hasattr(each, "state_dict") and hasattr(each, "load_state_dict")]
        return next((place for place, each in enumerate(stateful) if each is loader), None)


def samplers_given_the_epoch(loader: stock.DataLoader[object]) -> list[Holder]:
    """Those on which Lightning calls `set_epoch`."""
    found = (getattr(owner, "sampler", None) for owner in (loader, loader.batch_sampler))
    return [sampler for sampler in found if sampler is not None and hasattr(sampler, "set_epoch")]
