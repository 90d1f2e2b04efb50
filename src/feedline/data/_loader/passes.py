"""One pass over a dataset: what it began with, and how far its batches have been delivered."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from feedline.core.keys import derive, draw_seed
from feedline.data._loader.settings import Settings

State = dict[str, Any]  # As it is saved: JSON values, and whatever the user's hooks have given.
Cursor = TypeVar("Cursor")


@dataclass(slots=True, eq=False)
class Position(Generic[Cursor]):
    """Where a pass is after some batch. It is replaced and never edited, so a signal handler finds it whole."""

    batches: int
    samples: int
    cursor: Cursor  # What the `Batches` that made it needs in order to go on from here.
    last: bool = False  # Whether no batch is expected to follow.


class Delivered:
    """Holds the position after the last batch that the caller has received. It keeps nothing else alive."""

    position: Position[Any] = Position(0, 0, None)


class Batches(ABC, Generic[Cursor]):
    """The batches of one pass, as a `Feed` makes them. It may work ahead of what has been delivered."""

    start: Position[Cursor]
    knows_its_end = False  # Whether the position of the last batch always says so.
    opens_late = False  # Whether the user's objects are first read at the first batch, and not when the pass begins.

    @abstractmethod
    def next(self) -> tuple[object, Position[Cursor]] | None:
        """The next batch and the position after it, or None at the end."""

    @abstractmethod
    def save(self, position: Position[Cursor]) -> State:
        """The cursor as plain values. This may be called from a signal handler, in the middle of `next`."""

    @abstractmethod
    def change_next(self, change: Callable[[object], object]) -> None:
        """Put the coming batch through `change` now, if it is ready."""

    def goes_on(self, position: Position[Cursor]) -> bool:
        """Whether a batch follows one that was expected to be the last."""
        return False

    def carry(self) -> State:
        """The states of the user's objects that live on into the next pass."""
        return {}

    def generator_at_end(self, generator: torch.Generator) -> torch.Generator:
        """One of the user's generators as it will be once the loop over this pass has ended."""
        return generator

    def close(self) -> None:
        """Let go of what only making batches needs. `save` and `carry` may still be called."""


@dataclass(eq=False)
class Epoch:
    """A pass that is left early does not end its epoch. With a seed, each further attempt gets another order."""

    number: int
    free_attempt: int = 0  # The first that no pass has delivered a batch of.
    chosen: bool = False  # Whether the user has asked for it, with the loader's `set_epoch`.


class EpochNote(NamedTuple):
    """What a sampler or dataset that has a `set_epoch` was set to. See `Reshuffled` for the last two fields."""

    epoch: int | None
    reshuffles: int = 0
    epochs_set: int = 0


@dataclass(eq=False)
class Pass:
    """One run through the data, from `iter` until it ends or is abandoned."""

    epoch: Epoch
    attempt: int
    notes: list[EpochNote]
    ends_with_loop: bool  # Else its epoch ends with its last batch.
    carried: State = field(default_factory=dict)  # What a loaded state has from `Batches.carry`.
    previous: Batches[Any] | None = None  # While it opens, the pass before, if that one's workers live on.
    worker_seed: int | None = None  # That of persistent workers.
    saved: State | None = None  # The cursor, if the pass goes on from a loaded state.
    delivered: Delivered = field(default_factory=Delivered)
    base_seed: int = 0
    pipe_seed: int | None = None
    keyed_by_rank: bool = False  # Passes from version 1 states draw by the global rank, however the data is divided.
    uses_attempt: bool = False  # Whether its order or its draws depend on `attempt`.
    batches: Batches[Any] | None = None
    closed: bool = False  # Whether the loop over it has ended.

    @property
    def position(self) -> Position[Any]:
        return self.delivered.position

    @property
    def finished(self) -> bool:
        return self.closed or self.position.last

    @property
    def untouched(self) -> bool:
        """Whether nothing has come of it yet."""
        return not self.closed and (self.batches is None or self.position is self.batches.start)

    def seed_for(self, seed: int, purpose: str) -> int:
        self.uses_attempt = True
        return derive(seed, self.epoch.number, self.attempt, purpose) >> 1  # Room to add a worker's number.

    def draw_base_seed(self, settings: Settings, seed: int | None) -> int:
        """Without a `seed`, take from torch's generator what its loader takes. Returns the seed for the workers."""
        if self.saved is not None:
            pass
        elif seed is not None:
            self.base_seed = self.seed_for(seed, "pass")
        elif settings.persistent_workers and self.worker_seed is not None:
            self.base_seed = self.seed_for(self.worker_seed, "pass")
        else:
            self.base_seed = draw_seed(settings.generator)
        if not settings.persistent_workers:
            return self.base_seed
        if self.worker_seed is None:
            self.worker_seed = self.base_seed
        return self.worker_seed
