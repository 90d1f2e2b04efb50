"""A stream's epoch, across processes."""

from __future__ import annotations

import multiprocessing
import os
from ctypes import c_longlong

import torch


class SharedEpoch:
    """Carries the `set_epoch` calls of a training process to the workers of torch's loader that are already running."""

    def __init__(
        self, cells: tuple[c_longlong, c_longlong] | None = None, seen: int = 0, owner: int | None = None
    ) -> None:
        self.cells = cells or (multiprocessing.RawValue("q"), multiprocessing.RawValue("q"))  # The epoch, the calls.
        self.seen, self.owner = seen, owner or os.getpid()

    def __reduce__(self) -> tuple[object, ...]:
        spawning = multiprocessing.context.get_spawning_popen() is not None
        return SharedEpoch, (self.cells, self.seen, self.owner) if spawning else ()

    def latest(self, own: int) -> int:
        """The epoch that the training process has set since this worker last looked, or else its `own`."""
        epoch, calls = self.cells
        return own if calls.value == self.seen or torch.utils.data.get_worker_info() is None else epoch.value

    def told(self, value: int) -> SharedEpoch:
        """Note a call of `set_epoch`, and return the object to keep.

        A worker's call is for that worker alone, and so is the call of another rank that has inherited the stream.
        """
        in_worker = torch.utils.data.get_worker_info() is not None
        shared = self if in_worker or self.owner == os.getpid() else SharedEpoch()
        epoch, calls = shared.cells
        if not in_worker:
            epoch.value, calls.value = value, calls.value + 1
        shared.seen = calls.value
        return shared
