"""Where a loader is in its epochs. This is all that a state holds, and only delivering a batch moves it.

A sampler or dataset with a `set_epoch` is a holder: it has an epoch number of its own. A loader must know who set that
number: a state (`_Restored`), a loader at the end of a pass (`_Moved`), or else the user.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from feedline.core import generators
from feedline.core.keys import derive
from feedline.data._lanes import Checkpoint
from feedline.data._orders import IteratedOrder, Order, State


class _Restored(int):
    """An epoch number that a state has put back. If it is gone from its sampler, the user has called `set_epoch`."""


class _Moved(int):
    """An epoch number that a loader has set by itself. Another loader that shares its holder goes by its own count.

    The holder gets a plain number, which the user may pass on or save. This is kept beside it as `_moved`, and a holder
    that `moves_on` drops it whenever its epoch is set.
    """

    chosen: Any  # The last that the user or a state has set.


def _chosen(epoch: Any) -> Any:
    return epoch.chosen if type(epoch) is _Moved else epoch


def _move(holder: Any, epoch: int, since: Any) -> _Moved:
    moved = _Moved(epoch)
    moved.chosen = _chosen(since)
    holder.set_epoch(int(epoch))
    holder._moved = moved
    return moved


def _epoch_of(holder: Any) -> Any:
    epoch, moved = getattr(holder, "epoch", None), getattr(holder, "_moved", None)
    return moved if type(moved) is _Moved and moved == epoch else epoch


def _own_count(now: Any, noted: Any) -> Any:
    """The epoch of a holder that is at `now`, for a loader that last found or left it at `noted`."""
    if type(now) is not _Moved:
        return now
    chosen_since = now.chosen != _chosen(noted)
    return now.chosen if chosen_since else noted


def _samplers(loader: Any) -> list[Any]:
    """Those that it has, and those that they wrap."""
    found = [loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)]
    return found + [inner for sampler in found for inner in getattr(sampler, "dealt_from", ())]


def epoch_holders(loader: Any) -> list[Any]:
    """The loader's samplers and dataset, where they have a `set_epoch`."""
    found = (*_samplers(loader), loader.dataset)
    return list({id(holder): holder for holder in found if hasattr(holder, "set_epoch")}.values())


def nothing_carried() -> State:
    return {"sampler": None, "datasets": []}


def _numbers(epochs: list[Any]) -> list[int | None]:
    return [int(epoch) if isinstance(epoch, int) else None for epoch in epochs]


def _own_generators(loader: Any) -> list[torch.Generator]:
    owners = (loader, *_samplers(loader))
    found = [getattr(owner, "generator", None) for owner in owners]
    return list({id(own): own for own in found if isinstance(own, torch.Generator)}.values())


@dataclass
class Pass:
    """One run through the data, from `iter` until it ends or is abandoned."""

    epoch: int
    epochs: list[int | None]  # Those of the epoch holders, as it began.
    attempt: int = 0
    base_seed: int = 0
    pipe_seed: int | None = None
    batches: int = 0
    samples: int = 0
    skipped: int = 0
    turn: int = 0  # The lane that gives the next batch.
    lanes: list[Checkpoint] = field(default_factory=list)  # Empty unless the dataset has state of its own.
    order: Order | None = None
    cursor: Any = None
    refresh: Callable[[], None] | None = None  # Brings `lanes` up to date, where that is put off.
    saved_order: State | None = None
    resumed: bool = False
    pinned: bool = False  # The user has asked for this very epoch, even if nothing is left of it.
    finished: bool = False  # Its last batch has been delivered.
    closed: bool = False  # And the loop over it has ended.

    def dataset_states(self) -> list[Any]:
        return [(lane.snapshot or {}).get("dataset") for lane in self.lanes]

    def to_json(self) -> State:
        names = ("epoch", "epochs", "base_seed", "pipe_seed", "batches", "samples", "skipped", "turn")
        order = self.saved_order if self.order is None else self.order.state(self.cursor)
        return {name: getattr(self, name) for name in names} | {
            "order": order,
            "lanes": [c.to_json() for c in self.lanes],
        }

    @classmethod
    def from_json(cls, saved: State) -> Pass:
        fields = {name: value for name, value in saved.items() if name not in ("order", "lanes")}
        return cls(
            **fields,
            lanes=list(map(Checkpoint.from_json, saved["lanes"])),
            saved_order=saved["order"],
            resumed=True,
        )


class Progress:
    def __init__(self) -> None:
        self.epoch = 0
        self.attempt = 0  # Passes that were abandoned in this epoch. Each new one gets another order.
        self.worker_seed: int | None = None  # That of persistent workers.
        self.current: Pass | None = None
        self.loaded: State | None = None  # Until the pass that it holds delivers a batch.
        self._markers: list[bool] = []  # Which epoch holders kept their `_Restored`.
        self._noted: list[Any] = []  # The holders' epochs, as this loader last found or left them.
        self._told = False  # Whether `set_epoch` was called since the last pass began or a state was loaded.
        self.carried = nothing_carried()  # What user objects take from one pass to the next.

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self.attempt, self._told = epoch, 0, True

    def note(self, holders: list[Any]) -> None:
        self._noted = list(map(_epoch_of, holders))

    def _epochs(self, holders: list[Any]) -> list[Any]:
        """The holders' epochs, as they would be without the passes of other loaders."""
        epochs = list(map(_epoch_of, holders))
        return [*map(_own_count, epochs, self._noted), *epochs[len(self._noted) :]]

    def _reclaim(self, holders: list[Any]) -> list[Any]:
        """Put back the holders that another loader has moved on. Returns their epochs."""
        self._noted = epochs = self._epochs(holders)
        for holder, epoch in zip(holders, epochs, strict=True):
            if type(_epoch_of(holder)) is _Moved and holder.epoch != epoch:
                _move(holder, epoch, since=epoch)
        return epochs

    def seed_for(self, seed: int, purpose: str) -> int:
        return derive(seed, self.epoch, self.attempt, purpose) >> 1  # Room to add a worker's number.

    def begin(self, holders: list[Any]) -> Pass:
        """The pass that a loaded state holds, unless the user has since asked for another epoch. Else a new one."""
        loaded = self.loaded
        told = self._told
        previous = self.current
        epochs = self._reclaim(holders)
        if loaded is None:
            abandoned = previous is not None and previous.batches and not previous.finished
        elif (run := self._resume(loaded, epochs)) is not None:
            self.current = run
            return run
        else:
            abandoned = loaded["pass"] is not None
        if abandoned and not told:
            self.attempt += 1
        self.loaded, self._told = None, False
        self.current = Pass(self.epoch, _numbers(epochs), self.attempt)
        return self.current

    def _resume(self, loaded: State, epochs: list[Any]) -> Pass | None:
        """The state's pass, if its epochs are still in force. One that had ended comes only if the user asks for it."""
        held = loaded["pass"] or loaded["ending"]
        marked = [epoch for epoch, marker in zip(epochs, self._markers, strict=True) if marker]
        pinned = self._told or any(type(epoch) is not _Restored for epoch in marked)
        if not held or _numbers(epochs) != held["epochs"] or (self._told and self.epoch != held["epoch"]):
            return None
        if not (loaded["pass"] or pinned):
            return None
        self.epoch, self.attempt = held["epoch"], loaded["attempt"]
        run = Pass.from_json(held) if loaded["pass"] else Pass(held["epoch"], held["epochs"], finished=True)
        run.pinned, run.attempt = pinned, self.attempt
        return run

    def return_to(self, run: Pass) -> None:
        """An older pass delivers again, as after `next(iter(loader))` inside the loop over it."""
        if run.epoch == self.epoch:
            self.current = run

    def reopen(self, run: Pass) -> None:
        """A pass goes on after what its sampler's `len` made out to be the last batch."""
        if run.finished and run is self.current and not self._told:
            self.epoch, self.attempt = run.epoch, run.attempt
        run.finished = False

    def finish(self, run: Pass, holders: list[Any]) -> None:
        """Move on to the next epoch, wherever the user has not set one since this pass began."""
        already, run.finished = run.finished and not run.pinned, True
        if already or run is not self.current:
            return
        if self.epoch == run.epoch:
            self.epoch, self.attempt, self._told = run.epoch + 1, 0, False
        self._noted = self._epochs(holders)
        for number, (holder, now, epoch) in enumerate(zip(holders, self._noted, run.epochs, strict=True)):
            if getattr(type(holder), "moves_on", False) and now == epoch:
                self._noted[number] = _move(holder, now + 1, since=now)

    def state(self, loader: Any, keeps_datasets: bool) -> State:
        """`keeps_datasets`: whether the objects that were iterated live on into the next pass."""
        run, holders = self.current, epoch_holders(loader)
        if self.loaded is not None and (run is None or run.resumed or run.pinned):
            return copy.deepcopy(self.loaded)
        own = _own_generators(loader)
        state: State = {"epoch": self.epoch, "attempt": self.attempt, "worker_seed": self.worker_seed}
        state |= {"epochs": _numbers(self._epochs(holders)), "pass": None, "ending": None, "carried": self.carried}
        if run is not None and run.refresh is not None:
            run.refresh()
        if run is not None and not run.finished:
            state |= {"pass": run.to_json(), "epochs": run.epochs}
        elif run is not None:
            state["ending"] = None if run.closed else {"epoch": run.epoch, "epochs": run.epochs}
            hooks = run.order.state(run.cursor)["hooks"] if isinstance(run.order, IteratedOrder) else [None]
            datasets = run.dataset_states() if keeps_datasets else []
            state["carried"] = {"sampler": hooks[0], "datasets": datasets}
            if run.order is not None:  # Leave the generators as the end of the loop will.
                own = [run.order.after_exhaustion(generator) for generator in own]
        return copy.deepcopy(state) | {"generators": [generators.pack_state(g.get_state()) for g in own]}

    @classmethod
    def load(cls, state: State, loader: Any) -> Progress:
        progress = cls()
        progress.loaded = state = copy.deepcopy(state)
        progress.epoch, progress.attempt = state["epoch"], state["attempt"]
        progress.worker_seed, progress.carried = state["worker_seed"], state["carried"]
        for generator, saved in zip(_own_generators(loader), state["generators"], strict=False):
            generator.set_state(generators.unpack_state(saved))
        holders = epoch_holders(loader)
        for holder, epoch in zip(holders, state["epochs"], strict=False):
            if epoch is not None:
                holder.set_epoch(_Restored(epoch))
        progress._markers = [type(_epoch_of(holder)) is _Restored for holder in holders]
        progress.note(holders)
        return progress

    def at_rest(self) -> Progress:
        """A copy without the running pass."""
        progress = copy.copy(self)
        progress.current = None
        return progress
