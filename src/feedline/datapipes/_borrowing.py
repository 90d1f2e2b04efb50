"""The global generators, lent to a user's iterator in a way that a resume can repeat.

Without workers torch lets an iterator draw from the generators as the user has seeded them, and ranks may count on
that. A replay needs its draws to depend on nothing but where they began. So the iterator draws from a copy, and the
global generators follow that copy for as long as nobody else draws from them.
"""

from __future__ import annotations

from contextvars import ContextVar

from feedline.core.digest import digest
from feedline.core.user_code import generators
from feedline.core.user_code.generators import Private, Snapshot

_NAMES = ("python", "numpy", "torch")
_lent = ContextVar("lent", default=False)  # Whether the generators are now those of an iterator.


def branched(start: Snapshot, *parts: int) -> Snapshot:
    """New states for the generators, each of which depends only on the old state of the same one."""
    state = start
    for name in _NAMES:
        seed = int(digest(getattr(start, name)), 16)
        state = state.taking([name], Private.seeded(seed, *parts).state)
    return state


class Borrowed:
    """Inside `with`, the global generators go on from `start`."""

    def __init__(self, start: Snapshot, resumed: bool = False) -> None:
        self.start = self._state = start
        self.has_drawn = resumed  # A replay may not have come to its first draw yet.
        self.drawn: set[str] = set()  # The generators that it has drawn from,
        self.contested: set[str] = set()  # and those of them that someone else has drawn from meanwhile.
        self._following = set(_NAMES) - start.differences(generators.snapshot())

    def __enter__(self) -> None:
        self._nested, self._token = _lent.get(), _lent.set(True)
        self._outer = generators.take()
        generators.restore(self._state)

    def __exit__(self, *_: object) -> None:
        _lent.reset(self._token)
        before, self._state, outer = self._state, generators.take(), self._outer
        if drawn := self._state.differences(before):
            self.has_drawn = True
            self.drawn |= drawn
            level = drawn - outer.differences(before)
            outer = outer.taking(level, self._state)
            if parted := (drawn & self._following) - level:  # Both draw now, and must not get the same numbers.
                outer = outer.taking(parted, branched(outer))
                self.contested |= set() if self._nested else parted
            self._following = (self._following | level) - parted
        generators.restore(outer)

    def again(self) -> Borrowed:
        """For a reading that is to draw the same as this one."""
        return Borrowed(self.start)

    def for_lap(self, lap: tuple[int, ...]) -> Private:
        """For a later reading of the same iterator in one pass, which a resume may begin with."""
        self.has_drawn = True
        return Private(branched(self.start, *lap))
