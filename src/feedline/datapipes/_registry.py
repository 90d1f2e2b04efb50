"""Functional forms for users' own pipes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch.utils.data as stock

from feedline.datapipes.iter import IterDataPipe
from feedline.datapipes.map import MapDataPipe

T = TypeVar("T", bound=type)


def functional_datapipe(name: str) -> Callable[[T], T]:
    """Give all pipes of the class's kind a method `name`, which calls the class with the pipe as its first argument.

    >>> @functional_datapipe("twice")
    ... class Twice(IterDataPipe):
    ...     def __init__(self, source):
    ...         self.source = source
    ...     def __iter__(self):
    ...         return (item for item in self.source for _ in range(2))
    """

    def register(cls: T) -> T:
        if not issubclass(cls, stock.IterDataPipe | stock.MapDataPipe):
            raise TypeError(f"functional_datapipe takes a subclass of IterDataPipe or MapDataPipe, not {cls!r}.")
        base = IterDataPipe if issubclass(cls, stock.IterDataPipe) else MapDataPipe
        home = f"{cls.__module__}.{cls.__qualname__}"
        # A notebook cell that is run again may replace its own pipe.
        if any(name in vars(kind) for kind in base.__mro__) and getattr(getattr(base, name), "home", None) != home:
            raise ValueError(f"The functional name {name!r} is taken.")

        make: Callable[..., object] = cls

        def method(self: object, *args: object, **kwargs: object) -> object:
            return make(self, *args, **kwargs)

        method.__name__, method.__doc__ = name, cls.__doc__
        vars(method)["home"] = home
        setattr(base, name, method)
        return cls

    return register
