"""The shapes of the user's objects. None of them needs a base class."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

Sample = TypeVar("Sample", covariant=True)

# It takes a list of samples, or one sample if there are no batches. What it returns is the user's own affair.
CollateFn = Callable[[Any], object]


class Indexable(Protocol[Sample]):
    """A map-style dataset. An index is whatever its sampler gives."""

    def __getitem__(self, index: Any, /) -> Sample: ...


class Stateful(Protocol):
    """An object that saves its own position."""

    def state_dict(self) -> object: ...

    def load_state_dict(self, state: Any, /) -> object: ...


class Holder(Protocol):
    """A sampler or a dataset that holds an epoch number of its own."""

    def set_epoch(self, epoch: int, /) -> None: ...
