"""Seeding the user's code for a batch."""

from __future__ import annotations

import random
from dataclasses import dataclass

import numpy as np
import torch

from feedline.core.digest import digest
from feedline.core.keys import derive
from feedline.core.user_code import generators


@dataclass
class RankSeeds:
    """What sets this rank's draws apart, in a job where nothing says whether the ranks read the same samples.

    They may be one tensor-parallel group, or each may draw its own samples. In torch the user decides that, by seeding
    a generator alike or apart. So the state that the user has left a generator in goes into its seeds.
    """

    rank: int
    states: dict[str, str]  # A digest, by the name of the generator.

    def note(self, snapshot: generators.Snapshot, names: set[str]) -> None:
        self.states |= {name: digest(getattr(snapshot, name)) for name in names}


def seed_batch(key: int, position: int, of_rank: RankSeeds | None) -> None:
    generators.seed(key, position)
    for name, state in of_rank.states.items() if of_rank else ():
        seed = derive(key, position, state)
        if name == "numpy":
            np.random.seed(seed % 2**32)
        else:
            (random.seed if name == "python" else torch.default_generator.manual_seed)(seed)
