"""Where the time goes, stage by stage. Outside `timed` it costs next to nothing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from time import perf_counter
from typing import Any, TypeVar

T = TypeVar("T")


class Stages:
    __slots__ = ("here", "seconds")

    def __init__(self) -> None:
        self.seconds: defaultdict[str | None, float] = defaultdict(float)
        self.here = 0.0  # Those of them that were spent on this thread.


_current: ContextVar[Stages | None] = ContextVar("stages", default=None)


def stage(name: str | None, function: Callable[..., T], *args: Any) -> T:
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
    if (stages := _current.get()) is not None:
        stages.seconds[name] += seconds


def timed(stages: Stages, rest: str, function: Callable[..., T], *args: Any) -> T:
    """What no stage within `function` claims goes to `rest`."""
    token = _current.set(stages)
    try:
        return stage(rest, function, *args)
    finally:
        _current.reset(token)


def name_of(work: Any) -> str:
    return getattr(work, "stage", "reading")
