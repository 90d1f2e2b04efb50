"""What the loader needs of a kind of dataset. Each kind has its `Feed` in `_feeds`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from feedline.core.host import joined_ranks, rank_and_world_size
from feedline.core.keys import derive
from feedline.core.torch_private import share_seed_between_ranks
from feedline.data._loader.passes import Batches, Pass, State
from feedline.data._loader.placement import Placement, only_seeds
from feedline.data._loader.protocols import Holder
from feedline.data._loader.resources import Resources
from feedline.data._loader.settings import Settings
from feedline.data._loader.workers import Workers

Data = TypeVar("Data", covariant=True)
SamplerIdentity = dict[str, str | int | None]


class Identity(NamedTuple):
    """What a state must agree on with the loader that loads it."""

    data: str
    sampler: SamplerIdentity | None
    ranks: list[int] | None  # None where any rank may load the state.


class Description(NamedTuple):
    """What `explain` prints."""

    steps: tuple[str, ...]
    placement: Placement
    promises: dict[str, str]


class Feed(ABC, Generic[Data]):
    """All that differs between kinds of dataset. A loader keeps one, so it can remember things between passes."""

    options: frozenset[str] = frozenset()  # Which of "on_error", "stop_together" and "device_cache" it supports.
    seeds_batches = True  # Else the dataset sees the generators that torch would give it.

    def __init__(self, dataset: Data, resources: Resources) -> None:
        self.dataset, self.resources = dataset, resources

    @abstractmethod
    def open(self, settings: Settings, run: Pass, workers: Workers) -> Batches[Any]: ...

    @abstractmethod
    def identity(self, settings: Settings) -> Identity: ...

    @abstractmethod
    def describe(self, settings: Settings) -> Description: ...

    def identity_for(self, settings: Settings, state: State) -> Identity:
        """Its identity once it has loaded this state."""
        return self.identity(settings)

    def split(self, settings: Settings) -> tuple[int, int] | None:
        """The number of this rank's share and the number of shares, if the data is known to be divided."""
        return None

    def ranks(self, settings: Settings) -> tuple[int, int]:
        return self.split(settings) or rank_and_world_size()

    def length(self, stock_length: Callable[[], int]) -> int:
        return stock_length()

    def holders(self, settings: Settings) -> list[Holder]:
        """The samplers and the dataset, where they have a `set_epoch`."""
        found = [*_samplers(settings), self.dataset]
        return list({id(holder): holder for holder in found if hasattr(holder, "set_epoch")}.values())

    def has_user_state(self, settings: Settings) -> bool:
        """Whether a state holds what the user's own `state_dict` hooks give."""
        return False

    def hooks_need_a_pass(self, settings: Settings) -> bool:
        """Whether a state before the first pass must begin it, since hooks may be asked only after `__iter__`."""
        return False

    def save(self, settings: Settings) -> State:
        """Its part of the state that does not belong to one pass."""
        return {}

    def forget(self) -> None:
        """Drop what it remembers of the dataset, which may have changed."""

    def load(self, settings: Settings, state: State) -> None:
        """Take back what `save` gave."""

    def random_key(self, settings: Settings, run: Pass) -> int:
        """What the augmentations of a pass draw from.

        Ranks that read the same samples, as in one tensor-parallel group, must get the same draws, as they would from
        torch. So the key follows the share of the data, or else the data itself, and never the rank of the process.
        """
        split, (rank, world) = self.split(settings), rank_and_world_size()
        framework_seeds_by_rank = settings.worker_init_fn is not None and only_seeds(settings.worker_init_fn)
        if split is None and world > 1 and not (run.keyed_by_rank or framework_seeds_by_rank):
            return derive(run.base_seed, self.identity(settings).data)
        return derive(run.base_seed, rank if split is None else split[0])

    def draw_pipe_seed(self, settings: Settings, run: Pass, shared: bool) -> int:
        """The seed of a pipe's shuffles, drawn as torch's loader draws it. If `shared`, it is that of rank 0."""
        if run.pipe_seed is None:
            generator = settings.generator
            if settings.order_seed is not None:
                generator = torch.Generator().manual_seed(run.seed_for(settings.order_seed, "pipe"))
            group = self.resources.rank_sync.group if shared and joined_ranks()[1] > 1 else None
            run.pipe_seed = share_seed_between_ranks(generator, group)
        return run.pipe_seed


def _samplers(settings: Settings) -> list[object]:
    """Those that the loader has, and those that they wrap."""
    found = [settings.sampler, settings.batch_sampler, getattr(settings.batch_sampler, "sampler", None)]
    return found + [inner for sampler in found for inner in getattr(sampler, "dealt_from", ())]


def own_generators(settings: Settings) -> list[torch.Generator]:
    """The generators that the user has given to the loader and its samplers."""
    found = [getattr(owner, "generator", None) for owner in (settings, *_samplers(settings))]
    return list({id(own): own for own in found if isinstance(own, torch.Generator)}.values())
