"""The state of a loader at a point that a framework has read beyond."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

from feedline.data import DataLoader
from feedline.data._loader import state
from feedline.data._loader.passes import Pass, State

Bookmark = Callable[[], State]
T = TypeVar("T")


def bookmark(loader: DataLoader[T], run: Pass | None, at_once: bool = False) -> Bookmark:
    """A function that gives the state at this point of a pass, even after more has been read.

    It costs next to nothing until it is called. By then, though, the user's hooks can no longer be asked about this
    point, and a resume replays from where they were asked last. With `at_once` they are asked now.
    """
    if run is None:
        return loader._state().copy
    save = functools.partial(state.save, loader._feed, loader._settings(), loader._epochs.frozen_at(run))
    return save().copy if at_once or run.finished else save
