"""Where the time goes, stage by stage. Outside `timed` it costs next to nothing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from time import perf_counter
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class Stages:
    """The seconds that have been booked to each stage."""

    __slots__ = ("here", "seconds")

    def __init__(self) -> None:
        self.seconds: defaultdict[str | None, float] = defaultdict(float)
        self.here = 0.0  # How many of those seconds were spent on this thread.


_current: ContextVar[Stages | None] = ContextVar("stages", default=None)


def stage(name: str | None, function: Callable[[*Ts], T], *args: *Ts) -> T:
    """`function(*args)`. Its time counts towards `name`, less that of any stages within it."""
    if (stages := _current.get()) is None:
        return function(*args)
    before, began = stages.here, perf_counter()
    try:
        return function(*args)
    finally:
        after = before + perf_counter() - began
        stages.seconds[name] += after - stages.here
        stages.here = after


def spent_elsewhere(name: str, seconds: float) -> None:
    """Book time that another thread or process has spent."""
    if (stages := _current.get()) is not None:
        stages.seconds[name] += seconds


def timed(stages: Stages, rest: str, function: Callable[[*Ts], T], *args: *Ts) -> T:
    """`function(*args)`, with its stages booked to `stages`. The time that none of them claims goes to `rest`."""
    token = _current.set(stages)
    try:
        return stage(rest, function, *args)
    finally:
        _current.reset(token)


def name_of(work: object) -> str:
    """The stage to which the time of this piece of work is booked."""
    return getattr(work, "stage", "reading")
