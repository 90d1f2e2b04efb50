"""What the pipes' constructors have in common."""

from __future__ import annotations

from collections.abc import Iterable, Sized
from dataclasses import dataclass
from typing import dataclass_transform

from feedline.core.errors import checked_count
from feedline.datapipes._types import T


@dataclass_transform(eq_default=False)
def pipe(cls: type[T]) -> type[T]:
    """Give a pipe a constructor whose arguments are the fields of its class."""
    return dataclass(eq=False, repr=False)(cls)


def at_least(least: int, **values: int | None) -> None:
    for name, value in values.items():
        if value is not None:
            checked_count(name, value, least)


def callables(**values: object) -> None:
    for name, value in values.items():
        if value is not None and not callable(value):
            raise TypeError(f"{name} must be a function, not {value!r:.100}")


def len_of(source: Iterable[object]) -> int:
    """The length of a pipe's input, which may be any iterable."""
    if not isinstance(source, Sized):
        raise TypeError(f"object of type {type(source).__name__!r} has no len()")
    return len(source)


class SameLength:
    """For a pipe that gives one item for each of its input's."""

    source_datapipe: Iterable[object]

    def __len__(self) -> int:
        return len_of(self.source_datapipe)


class StatedLength:
    """For a pipe that has a length only if the user passes one as `length=`."""

    length: int

    def __len__(self) -> int:
        if self.length < 0:
            raise TypeError(f"{type(self).__name__} has no length, unless it is given one.")
        return self.length
