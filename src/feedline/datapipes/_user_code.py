"""What one pass knows about the user's code in its pipe."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from contextlib import AbstractContextManager

from feedline.core.digest import digest
from feedline.core.user_code import generators
from feedline.core.user_code.effects import Effects
from feedline.core.user_code.generators import Snapshot
from feedline.datapipes._borrowing import Borrowed
from feedline.datapipes._detaching import Detacher
from feedline.datapipes._steps.branches import Seeds
from feedline.datapipes._types import T

_passes = itertools.count()


class UserCode:
    """What one pass has found out about the user's functions and iterables, and the generators that it lends them.

    With `fresh`, code that keeps state starts from where the user left it, and the pass changes only a copy.
    """

    def __init__(self, fresh: bool = False, changes: set[Hashable] | None = None) -> None:
        self.fresh = fresh
        self.token = next(_passes)  # Tells this pass from others.
        self.firsts: dict[str, str] | None = None  # A digest of each iterator's first item, if a loader wants them.
        self.forks: dict[str, Seeds] = {}  # The seeds of the pass that each branch of a fork has joined.
        self.unseeded = False  # Whether the pass has drawn no seed, since it showed no shuffle.
        self._borrowed: dict[str, Borrowed] | None = None
        self._numbers: dict[int, tuple[int, object]] = {}
        self._changes = set() if changes is None else changes  # All that the code is known to change.
        self._detach = Detacher(self._changes)

    def note(self, effects: Effects) -> bool:
        """Whether this code keeps state, or reads the state of an earlier step."""
        self._changes |= effects.changes
        return bool(effects.changes or effects.reaches & self._changes)

    def for_this_pass(self, code: T) -> T:
        return self._detach(code) if self.fresh else code

    def number(self, source: object) -> int:
        """Tells the user's iterables and the forks apart, alike in every process."""
        number, _ = self._numbers.setdefault(id(source), (len(self._numbers), source))
        return number

    def lend_generators(self, saved: dict[str, list[str | float | None]]) -> None:
        """From now on iterators draw from the user's generators, or from where `lent` has said that they began."""
        self._borrowed = {key: Borrowed(Snapshot.from_json(start), resumed=True) for key, start in saved.items()}

    def lent(self) -> dict[str, list[str | float | None]] | None:
        if self._borrowed is None:
            return None
        return {key: each.start.to_json() for key, each in self._borrowed.items() if each.has_drawn}

    @property
    def borrowers(self) -> list[Borrowed]:
        return list((self._borrowed or {}).values())

    @property
    def lends(self) -> bool:
        return self._borrowed is not None

    def borrow(self, key: str, lap: tuple[int, ...]) -> AbstractContextManager[None]:
        """The scope for one reading of an iterator. After a resume, each branch of a fork makes the same one."""
        assert self._borrowed is not None
        first = self._borrowed.setdefault(key, new := Borrowed(generators.snapshot()))
        if lap:
            return first.for_lap(lap)
        return first if first is new else first.again()

    def check_first(self, key: str, first: list[object], name: str) -> None:
        """Keeps a replay from passing over items that were never seen, as it would with a live queue."""
        if self.firsts is not None and self.firsts.setdefault(key, found := digest(first)) != found:
            raise RuntimeError(f"Cannot resume: {name} does not give the same items again.")
