"""The methods through which Python and torch's loader run a pipe.

torch's loader looks through a graph of pipes for methods that take its seed, its `shuffle=` and the worker's place.
A pipe of ours hides its inputs from that search, and takes all three for the whole chain.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Generic, Self

from feedline.datapipes._passes import iterate
from feedline.datapipes._plannable import Plannable, inputs_of
from feedline.datapipes._setting import Setting
from feedline.datapipes._stateful_loader import offer_state
from feedline.datapipes._steps.basic import Shuffle
from feedline.datapipes._steps.lazy import END
from feedline.datapipes._steps.ops import enclosing
from feedline.datapipes._steps.user_iterator import UserIterator
from feedline.datapipes._types import T_co

Method = Callable[..., Any]  # One that a user has written for a pipe, or our wrapper of that.


def _guarded_iter(own: Method) -> Method:
    """A user's `__iter__`, which runs as a plan inside another pass or under torch's loader, and else as written."""

    @functools.wraps(own)
    def guarded(self: Pipe[T_co]) -> Iterator[T_co]:
        if type(self).__iter__ is not guarded:  # A subclass has called it.
            return own(self)
        if (scope := enclosing.get()) is not None:
            return scope.items(self, natively=False)
        return iterate(self) if self._told else own(self)

    return guarded


def _noting(name: str, own: Method) -> Method:
    """A user's `set_seed` or `set_shuffle`, whose value the rest of the chain needs too."""

    @functools.wraps(own)
    def noting(self: Pipe[object], value: object = True, *args: object, **kwargs: object) -> object:
        self._tell(name, value)
        return own(self, value, *args, **kwargs)

    return noting


def _deferred(own: Method) -> Method:
    """A user's `apply_sharding`. The plan calls it, since only that knows whether a later step divides the items."""

    def deferred(self: Pipe[object], num_of_instances: int, instance_id: int) -> None:
        if type(self).apply_sharding is not deferred:  # A subclass has called it.
            own(self, num_of_instances, instance_id)
        else:
            Pipe.apply_sharding(self, num_of_instances, instance_id)

    return deferred


def _itself(self: Any) -> Iterator[Any]:
    self.reset()
    while (item := next(self, END)) is not END:
        yield item


_WRAPPERS = {"__iter__": _guarded_iter, "apply_sharding": _deferred}


class Pipe(Plannable, Generic[T_co]):
    """The part of `IterDataPipe` that runs it. It stands apart from torch's class, which would wrap `__iter__`."""

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if hasattr(cls, "__next__") and cls.__iter__ is Pipe.__iter__:  # As in torch, such a pipe is its own iterator.
            cls.__iter__ = _itself  # type: ignore[method-assign]
        for name in vars(cls).keys() & {"__iter__", "set_seed", "set_shuffle", "apply_sharding"}:
            own = vars(cls)[name]
            wrapper = _WRAPPERS.get(name, functools.partial(_noting, name))(own)
            vars(wrapper)["own"] = own
            setattr(cls, name, wrapper)

    def __iter__(self) -> Iterator[T_co]:
        scope = enclosing.get()
        return iterate(self, natively=True) if scope is None else scope.items(self, natively=True)

    def __repr__(self) -> str:
        inputs = list(map(repr, inputs_of(self)))
        if len(inputs) > 1:
            inputs = [f"({', '.join(inputs)})"]
        return " > ".join([*inputs, type(self).__name__.lstrip("_")])

    __str__ = __repr__

    def set_seed(self, seed: int) -> Self:
        """Seed the next pass's shuffles. A loader does this in every epoch."""
        return self._tell("set_seed", seed)

    def set_shuffle(self, shuffle: bool = True) -> Self:
        """Switch the shuffles up to here on or off, as a loader's `shuffle=` does."""
        if shuffle and not any(
            isinstance(step, Shuffle | UserIterator) for step in Setting(shuffle=True).plan(self).walk()
        ):
            warnings.warn("shuffle=True only switches a pipe's .shuffle() on, and this one has none.", stacklevel=2)
        return self._tell("set_shuffle", shuffle)

    def apply_sharding(self, num_of_instances: int, instance_id: int) -> None:
        """For torch's loader, which counts the workers of all ranks."""
        self._tell("apply_sharding", (num_of_instances, instance_id))
        offer_state(self)
