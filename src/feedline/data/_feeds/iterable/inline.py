"""A user's iterable in the loader's own process, where it shares the global generators with the training loop."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter

from feedline.core.memory import buffers
from feedline.core.user_code import generators
from feedline.core.user_code.generators import Snapshot
from feedline.data._feeds.hooks import Precaution
from feedline.data._feeds.iterable.cursor import CopyCursor, carried_over
from feedline.data._feeds.iterable.fetch import CopyFetcher, Opening
from feedline.data._loader.passes import Batches, Delivered, Pass, Position, State
from feedline.data._loader.stats import Tally
from feedline.data._loader.workers import seed_as_torch_does

log = logging.getLogger("feedline")


@dataclass
class SharedDraws:
    """Which global generators the dataset draws from, and which the loop does. A loader keeps this across passes."""

    by_dataset: set[str] = field(default_factory=set)
    by_both: set[str] = field(default_factory=set)  # The dataset's draws from these cannot be made again by replay.
    # The generators as they were before the latest batch. They count for as long as that has not been delivered.
    before_batch: tuple[Delivered, Position[CopyCursor], Snapshot] | None = None

    def save(self) -> State | None:
        """The generators that only the dataset draws from. The others are the training script's to save."""
        now, names = generators.snapshot(), sorted(self.by_dataset - self.by_both)
        if self.before_batch is not None and self.before_batch[0].position is self.before_batch[1]:
            now = self.before_batch[2]
        return {"names": names, "states": now.to_json()} if names else None

    def load(self, saved: State | None) -> None:
        """It is done as the state is loaded, so that whatever the user seeds or restores afterwards prevails."""
        if saved is not None:
            self.by_dataset.update(saved["names"])
            generators.restore(generators.snapshot().taking(saved["names"], Snapshot.from_json(saved["states"])))


class InlineBatches(Batches[CopyCursor]):
    """A pass that a worker began goes on under that worker's generators, which are then kept apart from the loop's."""

    opens_late = True

    def __init__(self, fetcher: CopyFetcher, opening: Opening, run: Pass, draws: SharedDraws, tally: Tally) -> None:
        self._fetcher, self._draws, self._tally = fetcher, draws, tally
        self._delivered, saved, draws.before_batch = run.delivered, run.saved, None
        self._precaution = Precaution(least_seconds=1)
        self._private: generators.Private | None = None
        self._by_loop: set[str] = set()
        # The generators as they were for `__iter__` and for the first batch, which a replay starts from.
        self._origins: list[Snapshot] = []
        self._replays_to, at = opening.cursor.batches, opening.cursor
        if saved is None or not (at.batches or at.done):
            self._origins.append(generators.snapshot())
            fetcher.open(opening)
            self._note_draws(self._origins[0])
            if fetcher.has_hooks and fetcher.at.snapshot is None:
                Precaution().take(lambda: fetcher.ask_hooks(None))
            at = fetcher.at
        else:
            self._reopen(opening, saved)
        self.start = self._position(at)
        self._idle_at: Position[CopyCursor] | None = self.start  # Where the dataset stands, unless it is at work.

    def _reopen(self, opening: Opening, saved: State) -> None:
        shared = saved.get("origins") is not None
        self._origins = list(map(Snapshot.from_json, saved["origins"])) if shared else []
        replay = generators.Private(self._origins[0] if self._origins else generators.snapshot())
        with replay:
            if not shared:
                seed_as_torch_does(opening.base_seed, 0)
            self._fetcher.open(opening)
            if self._fetcher.at.batches == 0 and self._origins:
                generators.restore(self._origins[-1])
        self._replay, self._private = replay, None if shared else replay
        self._after = generators.snapshot()
        if saved.get("drawn_by_both") and self._fetcher.at.batches < self._replays_to:
            log.warning(
                "%s and the training loop both drew from the global generator of %s, so the replay cannot repeat the "
                "dataset's draws. If those decide the order of its samples, give it a generator of its own.",
                type(self._fetcher.dataset).__name__,
                " and ".join(saved["drawn_by_both"]),
            )

    def _position(self, at: CopyCursor) -> Position[CopyCursor]:
        return Position(at.batches, at.samples, at)

    def _note_draws(self, before: Snapshot) -> None:
        self._after = generators.snapshot()
        drawn = self._after.differences(before)
        self._draws.by_dataset |= drawn
        self._draws.by_both |= drawn & self._by_loop

    def _make(self) -> object:
        fetcher = self._fetcher
        if fetcher.at.batches < self._replays_to:
            with self._replay:
                fetcher.replay_to(self._replays_to)
        if self._private is not None:
            with self._private:
                return fetcher.next_batch()
        # Reading NumPy's state disturbs it for a moment, so the last reading stands in meanwhile.
        self._draws.before_batch = self._delivered, self._delivered.position, self._after
        before = generators.snapshot()
        self._draws.before_batch = self._delivered, self._delivered.position, before
        if fetcher.at.batches == 0:
            self._origins.append(before)
        else:
            self._by_loop |= before.differences(self._after)
        try:
            return fetcher.next_batch()
        finally:
            self._note_draws(before)

    def next(self) -> tuple[object, Position[CopyCursor]] | None:
        self._idle_at, fetcher, began = None, self._fetcher, perf_counter()
        token = buffers.current_pool.set(fetcher.setup.pool)
        try:
            batch = self._make()
        except Exception:
            self._draws.before_batch = None
            raise
        finally:
            buffers.current_pool.reset(token)
            self._tally.waited += perf_counter() - began
        if fetcher.has_hooks:
            self._precaution.take(self._ask_hooks)
        self._idle_at = self._position(fetcher.at)
        if fetcher.at.done:
            self._draws.before_batch = None
            return None
        return batch, self._idle_at

    def _ask_hooks(self) -> None:
        drawn = self._after if self._private is None else self._private.state
        self._fetcher.ask_hooks(drawn if self._private is not None or self._draws.by_dataset else None)

    def change_next(self, change: Callable[[object], object]) -> None:
        pass

    def _is_idle_at(self, position: Position[CopyCursor] | None) -> bool:
        return position is not None and position is self._idle_at and self._fetcher.at.batches == position.batches

    def save(self, position: Position[CopyCursor]) -> State:
        at = position.cursor
        if self._is_idle_at(position) and position is not self.start:
            if self._fetcher.has_hooks:
                self._ask_hooks()
            at = self._fetcher.at
        saved: State = {"lanes": [at.to_json()], "turn": 0}
        if self._private is None:
            needed = self._draws.by_dataset and not (at.snapshot and at.snapshot.batches)
            saved["origins"] = [origin.to_json() for origin in self._origins] if needed else []
            saved["drawn_by_both"] = sorted(self._draws.by_both)
        return saved

    def carry(self) -> State:
        return carried_over(self._fetcher.dataset, [self._fetcher.at], in_workers=False)

    def close(self) -> None:
        """The user's iterator is let go, so that its files close when the loop is left."""
        if self._fetcher.has_hooks and self._is_idle_at(self._idle_at):
            self._precaution.take(self._ask_hooks, regardless_of_time=True)
        self._fetcher.release()
