"""How a pipe is copied and pickled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self, SupportsIndex

import cloudpickle
import torch.utils.data as stock


class _ByValue:
    def __init__(self, function: object) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Callable[[bytes], object], tuple[bytes]]:
        return cloudpickle.loads, (cloudpickle.dumps(self._function),)


class Portable:
    """A pipe that can be pickled with its lambdas, and that hides its inputs from torch's search for pipes."""

    def __getstate__(self) -> dict[str, object]:
        if stock.IterDataPipe.getstate_hook is not None:
            return {}
        return {name: _ByValue(value) if callable(value) else value for name, value in vars(self).items()}

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        reduced = super().__reduce_ex__(protocol)
        # torch's search pickles a pipe only to see what it holds. A class that was made in a function would fail that.
        return reduced if stock.IterDataPipe.getstate_hook is None else (tuple, ())

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin
