"""All the rules for epochs: which pass comes next, when an epoch ends, and what a state says of them.

A sampler or dataset that has a `set_epoch` is called a holder here, since it holds an epoch number of its own. That
number belongs to the user. A loader sets it only when it is told to, or when it loads a state.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence

from feedline.core.reshuffled import Reshuffled
from feedline.data._loader.passes import Epoch, EpochNote, Pass, Position, State
from feedline.data._loader.protocols import Holder
from feedline.data._loader.settings import Settings


def note_of(holder: Holder) -> EpochNote:
    epoch = getattr(holder, "epoch", None)
    number = int(epoch) if hasattr(type(epoch), "__index__") else None  # type: ignore[arg-type]
    return (
        EpochNote(number, holder.reshuffles, holder.epochs_set) if isinstance(holder, Reshuffled) else EpochNote(number)
    )


def _numbers(notes: Sequence[EpochNote]) -> list[int | None]:
    return [note.epoch for note in notes]


def _saved_notes(notes: Sequence[EpochNote]) -> State:
    return {"epochs": _numbers(notes), "reshuffles": [note.reshuffles for note in notes]}


class Epochs:
    """Delivering a batch only replaces the current pass's position. Everything else here is worked out from that."""

    def __init__(self) -> None:
        self.current: Pass | None = None  # The pass that began or delivered last.
        self._epoch = Epoch(0)
        self._loaded: State | None = None
        self._notes: list[EpochNote] = []  # Those of the holders while there is no current pass.

    @property
    def loaded(self) -> State | None:
        """The state that was loaded, until a pass has gone beyond it."""
        run = self.current
        return self._loaded if run is None or (run.saved is not None and run.untouched) else None

    @property
    def _has_ended(self) -> bool:
        return self.current is not None and self.current.epoch is self._epoch and self.current.finished

    @property
    def coming(self) -> int:
        """The epoch of the next pass that has batches."""
        return self._epoch.number + self._has_ended

    @property
    def number(self) -> int:
        """The epoch of the next pass, counting one that has only its end left."""
        run, ending = self.current, self.loaded and self.loaded["ending"]
        if ending and ending["ends_with_loop"] and not self._epoch.chosen:
            return ending["epoch"]
        return self._epoch.number if run is not None and run.ends_with_loop and not run.closed else self.coming

    def choose(self, number: int, holders: Sequence[Holder]) -> None:
        self._epoch = Epoch(number, chosen=True)
        for holder in holders:
            holder.set_epoch(number)

    def go_to(self, number: int, attempt: int, carried: State | None = None) -> None:
        """For a framework that decides where epochs end. The next pass is a new one, even after a state was loaded."""
        if (loaded := self.loaded) is not None:
            place = {"epoch": number, "attempt": attempt, "pass": None, "ending": None}
            self._loaded = loaded | place | {"carried": carried or loaded["carried"]}
        self._epoch = Epoch(number, attempt)

    @property
    def next_attempt(self) -> int:
        """The attempt of the next pass, if that is a new one."""
        if self.loaded is not None and self.loaded["pass"] and not self._epoch.chosen:
            return self.loaded["attempt"] + 1
        return 0 if self._has_ended else self._epoch.free_attempt

    @property
    def is_chosen(self) -> bool:
        """Whether the user has asked for an epoch that no pass has begun yet."""
        return self._epoch.chosen and (self.current is None or self.current.epoch is not self._epoch)

    def frozen_at(self, run: Pass) -> Epochs:
        """A copy that stays where this pass is now, whatever is delivered later."""
        epochs, delivered = copy.copy(self), copy.copy(run.delivered)
        epochs._epoch = dataclasses.replace(run.epoch, free_attempt=run.attempt + 1)
        epochs.current = dataclasses.replace(run, epoch=epochs._epoch, delivered=delivered)
        return epochs

    def notes(self, holders: Sequence[Holder]) -> list[EpochNote]:
        """The holders as the next pass is to find them. Loaders that share one each count their own reshuffles."""
        run, notes = self.current, list(map(note_of, holders))
        earlier = self._notes if run is None else run.notes
        for place, (holder, now, before) in enumerate(zip(holders, notes, earlier, strict=False)):
            if isinstance(holder, Reshuffled):
                count = before.reshuffles + (run is not None and run.finished and not holder.was_read)
                notes[place] = now._replace(reshuffles=count if now.epochs_set == before.epochs_set else 0)
        return notes

    def next_pass(self, holders: Sequence[Holder], settings: Settings) -> Pass | None:
        """The pass that a loaded state holds, unless the user has since asked for another epoch. Else a new one.

        None stands for a pass whose batches were all delivered before the state was saved.
        """
        loaded, previous, notes = self.loaded, self.current, self.notes(holders)
        if loaded is not None and loaded["ending"] and self._asks_for_ending(loaded["ending"], notes):
            return None
        # A holder that is not ours cannot say whether the user has set the same epoch again, and so wants its rest.
        ends_with_loop = settings.like_torchdata or not all(isinstance(holder, Reshuffled) for holder in holders)
        epoch = Epoch(self.coming) if self._has_ended else self._epoch
        run = Pass(epoch, epoch.free_attempt, notes, ends_with_loop)
        if loaded is not None:
            run.carried, run.worker_seed = loaded["carried"], loaded["worker_seed"]
            if (saved := loaded["pass"]) and self._asks_for(saved, notes):
                self._resume(run, saved, loaded)
            elif saved and not epoch.chosen:
                run.attempt = epoch.free_attempt = loaded["attempt"] + 1
        elif previous is not None:
            run.worker_seed = previous.worker_seed
            if previous.untouched:  # Frameworks call `iter` just to see whether they can.
                run.carried = previous.carried
            run.previous = previous.batches if settings.persistent_workers else None
        return run

    def _asks_for(self, saved: State, notes: Sequence[EpochNote]) -> bool:
        return _numbers(notes) == saved["epochs"] and (not self._epoch.chosen or self._epoch.number == saved["epoch"])

    def _asks_for_ending(self, ending: State, notes: Sequence[EpochNote]) -> bool:
        told = self._epoch.chosen or list(notes) != self._notes
        return self._asks_for(ending, notes) if told else ending["ends_with_loop"]

    def _resume(self, run: Pass, saved: State, loaded: State) -> None:
        run.epoch.number = saved["epoch"]
        run.attempt = run.epoch.free_attempt = loaded["attempt"]
        run.notes = [note._replace(reshuffles=n) for note, n in zip(run.notes, loaded["reshuffles"], strict=True)]
        run.base_seed, run.pipe_seed, run.keyed_by_rank = saved["base_seed"], saved["pipe_seed"], saved["keyed_by_rank"]
        run.saved, run.delivered.position = saved["cursor"], Position(saved["batches"], saved["samples"], None)

    def adopt(self, run: Pass) -> None:
        """A pass has begun."""
        self._epoch, self.current, run.previous = run.epoch, run, None

    def return_to(self, run: Pass) -> None:
        """An older pass delivers again, as after `next(iter(loader))` inside the loop over it."""
        if run.epoch is self._epoch and not self._has_ended:
            self.current = run

    def pass_ending(self, holders: Sequence[Holder]) -> None:
        """The loop over the pass that `next_pass` gave None for has ended."""
        if (loaded := self.loaded) is not None:
            counts = zip(map(note_of, holders), loaded["reshuffles"], strict=False)
            self._notes = [note._replace(reshuffles=count) for note, count in counts]
            self._epoch, self._loaded = Epoch(loaded["epoch"], loaded["attempt"]), loaded | {"ending": None}

    def state(self, holders: Sequence[Holder]) -> State:
        if self.loaded is not None:
            return self.loaded
        run = self.current
        state: State = {"epoch": self.coming, "attempt": 0, "worker_seed": None, "pass": None, "ending": None}
        state |= _saved_notes(self.notes(holders)) | {"carried": {}}
        if run is None or run.batches is None:
            return state
        position, state["worker_seed"] = run.position, run.worker_seed
        if run.closed or (position.last and not run.batches.goes_on(position)):
            state["carried"] = run.batches.carry()
            if not run.closed:
                waits = run.ends_with_loop and run.epoch is self._epoch
                state["ending"] = {"epoch": run.epoch.number, "epochs": _numbers(run.notes), "ends_with_loop": waits}
            return state
        names = ("base_seed", "pipe_seed", "keyed_by_rank")
        saved = {name: getattr(run, name) for name in names} | {"epoch": run.epoch.number}
        saved |= {"epochs": _numbers(run.notes), "batches": position.batches, "samples": position.samples}
        saved["cursor"] = run.batches.save(position)
        state["carried"] = run.carried if run.untouched else {}
        attempt = max(run.attempt, run.epoch.free_attempt - 1)
        return state | _saved_notes(run.notes) | {"epoch": run.epoch.number, "attempt": attempt, "pass": saved}

    @classmethod
    def load(cls, state: State, holders: Sequence[Holder]) -> Epochs:
        epochs = cls()
        epochs._loaded, epochs._epoch = state, Epoch(state["epoch"], state["attempt"])
        for holder, number, reshuffles in zip(holders, state["epochs"], state["reshuffles"], strict=False):
            if number is not None:
                holder.set_epoch(number)
            if isinstance(holder, Reshuffled):
                holder.reshuffles = reshuffles
        epochs._notes = list(map(note_of, holders))
        return epochs

    def at_rest(self, holders: Sequence[Holder]) -> Epochs:
        """A copy without the running pass."""
        epochs = Epochs()
        epochs._loaded, epochs._notes = self.loaded, self.notes(holders)
        epochs._epoch = Epoch(self.coming) if self._has_ended else copy.copy(self._epoch)
        return epochs


def show_reshuffles(holders: Sequence[Holder], notes: Sequence[EpochNote]) -> None:
    """Make our samplers and streams give the order that the notes stand for."""
    for holder, note in zip(holders, notes, strict=True):
        if isinstance(holder, Reshuffled):
            holder.reshuffles = note.reshuffles
