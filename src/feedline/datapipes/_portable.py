"""How a pipe is copied and pickled."""

from __future__ import annotations

from typing import Any, Self, SupportsIndex

import cloudpickle
import torch.utils.data as stock


class _ByValue:
    def __init__(self, function: Any) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return cloudpickle.loads, (cloudpickle.dumps(self._function),)


class Portable:
    """Pickles with its lambdas, and is a leaf to torch's search."""

    def __getstate__(self) -> dict[str, Any]:
        if stock.IterDataPipe.getstate_hook is not None:
            return {}
        return {name: _ByValue(value) if callable(value) else value for name, value in vars(self).items()}

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        reduced = super().__reduce_ex__(protocol)
        # torch's search pickles a pipe only to see what it holds. A class that was made in a function would fail that.
        return reduced if stock.IterDataPipe.getstate_hook is None else (tuple, ())

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin
