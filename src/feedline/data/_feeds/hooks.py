"""A user's samplers, datasets and iterators: taking their items, and asking those that can for their own state."""

from __future__ import annotations

import copy
import itertools
import logging
from collections.abc import Callable, Iterator
from time import monotonic
from typing import TypeGuard, TypeVar

import torch

from feedline.data._loader.protocols import Stateful

T = TypeVar("T")
_REST = 20  # After a hook that nobody asked for, this many times as long passes before the next.

log = logging.getLogger("feedline")


def items_of(iterator: Iterator[T], most: int | None = None) -> Iterator[T]:
    """Its items, through `__next__` alone. `for` and `islice` would call its `__iter__`, which may start it over."""
    return map(next, itertools.repeat(iterator) if most is None else itertools.repeat(iterator, most))


def has_hooks(value: object) -> TypeGuard[Stateful]:
    """Whether it saves its own position. A module's `state_dict` is about something else."""
    stateful = hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")
    return stateful and not isinstance(value, torch.nn.Module)


def state_from(owner: Stateful) -> object:
    return copy.deepcopy(owner.state_dict())


def load_into(owner: Stateful, state: object) -> None:
    """Load a state through its hooks, but keep an epoch that the user has set since."""
    epoch = getattr(owner, "epoch", None)
    owner.load_state_dict(copy.deepcopy(state))
    if isinstance(epoch, int) and hasattr(owner, "set_epoch") and getattr(owner, "epoch", epoch) < epoch:
        owner.set_epoch(epoch)


class Precaution:
    """Paces calls to the user's `state_dict` that are made only in case a state is wanted later.

    A signal handler may want one while the user's code is in the middle of a batch, when its hook would be wrong. So an
    earlier answer is kept. torch never calls the hook, so it may be slow or broken, and that must harm nobody.
    """

    def __init__(self, least_seconds: float = 0) -> None:
        self._least_seconds, self._due = least_seconds, 0.0

    def take(self, ask: Callable[[], object], regardless_of_time: bool = False) -> None:
        if (began := monotonic()) < self._due and not (regardless_of_time and self._due < float("inf")):
            return
        try:
            ask()
        except Exception as error:
            log.warning("A state_dict hook has failed, so a resume will replay the pass instead: %r", error)
            self._due = float("inf")
        else:
            self._due = began + max(self._least_seconds, _REST * (monotonic() - began))
