"""The device that a loader's batches are bound for, as its plan sees it."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from feedline.core.deferred import torch


class Unnormalized(NamedTuple):
    """Images as bytes, a quarter of their size as floats. `tone` is the scale, mean and std of each channel."""

    pixels: torch.Tensor
    tone: tuple[tuple[float, float, float], ...]

    def finished(self) -> torch.Tensor:
        scale, mean, std = torch.tensor(self.tone, dtype=torch.float32, device=self.pixels.device).T[..., None, None]
        return (self.pixels / scale).sub_(mean).div_(std)


@dataclass(eq=False)
class Destination:
    """With `works_there`, the plan may keep `budget` bytes on the device, and decode that `share` of JPEGs on it."""

    device: torch.device
    budget: int = 0
    share: float = 0
    works_there: bool = False
    used: int = 0
    _lock: Any = field(default_factory=threading.RLock)
    _copies: dict[int, tuple[Any, torch.Tensor | None]] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Destination, (self.device,)

    def reserve(self, size: int) -> bool:
        with self._lock:
            fits = self.used + size <= self.budget
            self.used += size * fits
            return fits

    def release(self, size: int) -> None:
        with self._lock:
            self.used -= size

    def copy_of(self, data: Any) -> torch.Tensor | None:
        """An array or a tensor on the device, if it fits."""
        with self._lock:
            if id(data) not in self._copies:
                copy = None
                if self.works_there and self.reserve(data.nbytes):
                    whole = data if isinstance(data, torch.Tensor) else torch.from_numpy(data.copy())
                    copy = whole.to(self.device, copy=True)
                self._copies[id(data)] = data, copy
            return self._copies[id(data)][1]

    def drop_copies(self) -> None:
        """Before each epoch, since the data may have been edited."""
        copies, self._copies = self._copies, {}
        self.release(sum(data.nbytes for data, copy in copies.values() if copy is not None))
