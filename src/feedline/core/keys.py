"""Random keys: what a task draws from, so that its result does not depend on where or when it runs."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.core.deferred import torch


def derive(*parts: int | str) -> int:
    """A 63-bit seed. Parts are hashed, never added, so seed 1 in epoch 0 has nothing to do with seed 0 in epoch 1."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def draw_seed(generator: torch.Generator | None = None) -> int:
    """A 63-bit seed, drawn exactly as torch's loader and samplers draw theirs."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator).item())


class UserSeeds(NamedTuple):
    """A seed for each global generator that depends only on the state in which the user has left that generator."""

    python: int
    numpy: int
    torch: int

    def branch(self, *parts: int) -> UserSeeds:
        """Independent seeds, which differ for each value of `parts`."""
        return UserSeeds(*(derive(seed, *parts) for seed in self))


class RandomKey(NamedTuple):
    """The randomness of some samples: a seed, and the position at which each was drawn in its epoch."""

    seed: int
    positions: range | NDArray[np.int64]

    def array(self) -> NDArray[np.int64]:
        """The positions as an array."""
        positions = self.positions
        return np.arange(positions.start, positions.stop) if isinstance(positions, range) else positions

    def select(self, picks: slice | NDArray[np.integer] | NDArray[np.bool_]) -> RandomKey:
        """The key of some of the samples."""
        return RandomKey(self.seed, self.array()[picks])

    def branch(self, name: int | str) -> RandomKey:
        """An independent key for the same samples."""
        return RandomKey(derive(self.seed, name), self.positions)
