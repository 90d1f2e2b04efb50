"""Memory that processes share. It has no name, so nothing is left behind however they end."""

from __future__ import annotations

import os
import tempfile
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from feedline.core.deferred import torch


class SentDescriptor(Protocol):
    """What `multiprocessing.reduction.DupFd` makes of a descriptor, to carry it into a process that is starting."""

    def detach(self) -> int: ...


def create(size: int) -> int:
    """The descriptor of `size` zero bytes, which take memory only once they are touched."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("feedline")  # Unlike files in /dev/shm, it is not bound by that mount's size.
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


def attach(descriptor: int, size: int, *, shared: bool = True) -> NDArray[np.uint8]:
    """Map the memory. Unless `shared`, writes stay in this process.

    torch maps it because `mmap.mmap` holds a descriptor for as long as the mapping lives.
    """
    return torch.from_file(f"/dev/fd/{descriptor}", shared, size, dtype=torch.uint8, device="cpu").numpy()
