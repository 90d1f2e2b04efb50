"""The random numbers of a stream's user code.

Each unit of rows gets global generators of its own, so that a resume can give it the same draws again.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Collection

import numpy as np

from feedline.core.digest import digest
from feedline.core.keys import UserSeeds, draw_seed
from feedline.core.user_code import generators
from feedline.core.user_code.held_generators import LibraryGenerators, set_state, state_of


def user_seeds() -> UserSeeds:
    """Seeds that follow from the state of the three global generators.

    This draws nothing, so a rank that looks at a stream keeps its generators in step with those of the other ranks.
    """
    now = generators.snapshot()
    return UserSeeds(*(int(digest(state)[:15], 16) for state in (now.python, now.numpy, now.torch)))


def move_on(names: Collection[str]) -> None:
    """Draw once from each of the named global generators, so that it gives another of the `user_seeds`."""
    draws: dict[str, Callable[[], float]] = {"python": random.random, "numpy": np.random.random, "torch": draw_seed}
    for name in draws.keys() & names:
        draws[name]()


class FollowingUser(generators.Private):
    """Each generator is seeded from the user's own of its kind, which moves on whenever this one is drawn from.

    So a program that seeds only `random` repeats, and ranks draw alike exactly if the user has seeded them alike.
    """

    def __exit__(self, *error: object) -> None:
        before = self.state
        super().__exit__(*error)
        move_on(self.state.differences(before))


class UnitDraws:
    """The draws that `call_seeded` gives a function, for a unit that is run in several parts."""

    def __init__(self, function: object, key: int, index: int) -> None:
        self._globals, libraries = generators.Private.seeded(key, index), LibraryGenerators(function)
        self._held = libraries.generators
        with libraries.seeded(key, index):
            self._states = list(map(state_of, self._held))

    def _swap_held(self) -> None:
        states, self._states = self._states, list(map(state_of, self._held))
        for generator, state in zip(self._held, states, strict=True):
            set_state(generator, state)

    def __enter__(self) -> None:
        self._globals.__enter__()
        self._swap_held()

    def __exit__(self, *error: object) -> None:
        self._swap_held()
        self._globals.__exit__(*error)
