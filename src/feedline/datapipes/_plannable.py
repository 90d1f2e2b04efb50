"""What planning needs to know about a pipe: its inputs, and the methods that a user has written for it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

from feedline.datapipes._portable import Portable
from feedline.streams.plan import Plan

if TYPE_CHECKING:
    from feedline.datapipes._setting import Setting


_MOST_INPUTS = 10_000  # A longer list is taken for data.


def inputs_of(pipe: Plannable) -> list[Plannable]:
    """The pipes among its attributes, or in their lists and dicts."""
    held: list[object] = []
    for value in vars(pipe).values():
        if type(value) not in (list, tuple, dict):
            held.append(value)
        elif len(value) <= _MOST_INPUTS:
            held.extend(value)
            if type(value) is dict:
                held.extend(value.values())
    return [each for each in held if isinstance(each, Plannable)]


def is_custom(pipe: Plannable) -> bool:
    """Whether a user has written its `__iter__`."""
    return hasattr(type(pipe).__iter__, "own")


def own_method(pipe: Plannable, name: str) -> Callable[..., object] | None:
    """The user's own method of this name, if the class has one."""
    own = getattr(getattr(type(pipe), name), "own", None)
    return own and functools.partial(own, pipe)


class Plannable(Portable):
    """What planning needs of an iterable pipe."""

    itemwise: ClassVar[bool] = False
    _told: Mapping[str, Any] = {}  # What torch's loader has passed to each of the methods that it calls.

    def _plan(self, setting: Setting) -> Plan:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__.")

    def _tell(self, name: str, value: object) -> Self:
        self._told = {**self._told, name: value}
        return self

    if TYPE_CHECKING:

        def __iter__(self) -> Iterator[object]: ...


def own_items(pipe: Plannable) -> Iterator[object]:
    """Call the user's own `__iter__`, past the wrapper that would plan the pipe."""
    return vars(type(pipe).__iter__)["own"](pipe)
