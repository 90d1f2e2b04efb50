"""A dict of datasets by split, and the means to give it the verbs of its datasets."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Concatenate, Generic, Never, ParamSpec, TypeVar

D = TypeVar("D")
R = TypeVar("R")
S = TypeVar("S", bound=Mapping[str, object])
P = ParamSpec("P")


class Splits(dict[str, D]):
    def __missing__(self, key: object) -> D:
        raise KeyError(f"There is no split {key!r}. Pick one of {list(self)} first.")

    def __repr__(self) -> str:
        lines = "\n".join(f"{split}: {dataset!r}" for split, dataset in self.items()).replace("\n", "\n    ")
        return f"{type(self).__name__}({{\n    {lines}\n}})"


def each(verb: Callable[Concatenate[Never, P], object]) -> Callable[Concatenate[S, P], S]:
    """A method that does `verb` to each split, and returns the new splits. It has the verb's docstring."""

    @functools.wraps(verb)
    def method(self: S, /, *args: P.args, **kwargs: P.kwargs) -> S:
        kind: Callable[..., S] = type(self)
        return kind({split: getattr(dataset, verb.__name__)(*args, **kwargs) for split, dataset in self.items()})

    return method


def each_in_place(verb: Callable[Concatenate[D, P], None]) -> Callable[Concatenate[Mapping[str, D], P], None]:
    """As `each`, for a verb that changes its dataset."""

    @functools.wraps(verb)
    def method(self: Mapping[str, D], /, *args: P.args, **kwargs: P.kwargs) -> None:
        for dataset in self.values():
            getattr(dataset, verb.__name__)(*args, **kwargs)

    return method


class BySplit(Generic[R]):
    """A property that gives the property of the same name for each split."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, splits: Mapping[str, object] | None, owner: type | None = None) -> dict[str, R]:
        return {split: getattr(dataset, self._name) for split, dataset in (splits or {}).items()}
