"""The device that a loader's batches are bound for, as its plan sees it."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import NamedTuple

from feedline.core.batch import Array
from feedline.core.deferred import torch


class Unnormalized(NamedTuple):
    """Images that are still bytes, which are a quarter of their size as floats and so quicker to send to a device."""

    pixels: torch.Tensor
    normalization: tuple[tuple[float, ...], ...]  # The scale, mean and std of each channel.

    def finished(self) -> torch.Tensor:
        """The images as floats, `(pixels / scale - mean) / std`, computed on the device where they are."""
        table = torch.tensor(self.normalization, dtype=torch.float32, device=self.pixels.device)
        scale, mean, std = table.T[..., None, None]
        return (self.pixels / scale).sub_(mean).div_(std)


@dataclass(eq=False)
class Destination:
    """With `works_there`, the plan may keep `budget` bytes on the device, and decode that `share` of JPEGs on it."""

    device: torch.device
    budget: int = 0
    share: float = 0
    works_there: bool = False
    used: int = 0
    _lock: threading.RLock = field(default_factory=threading.RLock)
    _copies: dict[int, tuple[Array, torch.Tensor | None]] = field(default_factory=dict)

    def __reduce__(self) -> tuple[type[Destination], tuple[torch.device]]:
        return Destination, (self.device,)

    def reserve(self, size: int) -> bool:
        """Take `size` bytes of the budget if they are left, and say whether they were."""
        with self._lock:
            fits = self.used + size <= self.budget
            self.used += size * fits
            return fits

    def release(self, size: int) -> None:
        with self._lock:
            self.used -= size

    def copy_of(self, data: Array) -> torch.Tensor | None:
        """A copy of `data` on the device, which is made only once. None if it does not fit in the budget."""
        with self._lock:
            if id(data) not in self._copies:
                copy = None
                if self.works_there and self.reserve(data.nbytes):
                    whole = data if isinstance(data, torch.Tensor) else torch.from_numpy(data.copy())
                    copy = whole.to(self.device, copy=True)
                self._copies[id(data)] = data, copy
            return self._copies[id(data)][1]

    def drop_copies(self) -> None:
        """This is called before each epoch, since the data may have been edited."""
        copies, self._copies = self._copies, {}
        self.release(sum(data.nbytes for data, copy in copies.values() if copy is not None))
