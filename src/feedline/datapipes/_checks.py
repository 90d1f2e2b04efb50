"""What the pipes' constructors have in common."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar, dataclass_transform

from feedline.core.errors import checked_count

T = TypeVar("T")


@dataclass_transform(eq_default=False)
def pipe(cls: type[T]) -> type[T]:
    """Its fields are its constructor's arguments."""
    return dataclass(eq=False, repr=False)(cls)


def at_least(least: int, **values: int | None) -> None:
    for name, value in values.items():
        if value is not None:
            checked_count(name, value, least)


def callables(**values: Any) -> None:
    for name, value in values.items():
        if value is not None and not callable(value):
            raise TypeError(f"{name} must be a function, not {value!r:.100}")


def stated(pipe: Any, length: int) -> int:
    """The `length=` that a pipe was given, where -1 stands for none."""
    if length < 0:
        raise TypeError(f"{type(pipe).__name__} has no length, unless it is given one.")
    return length
