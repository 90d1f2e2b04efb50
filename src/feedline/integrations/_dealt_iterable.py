"""A user's iterable under `prepare`. Every process reads all of it, so all must get the same samples from it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
import torch.utils.data as stock

from feedline.core.digest import digest
from feedline.core.keys import derive
from feedline.core.user_code import generators
from feedline.data._feeds.hooks import items_of
from feedline.streams.dealing import Dealing

T = TypeVar("T")
B = TypeVar("B")
_UNSEEDED = -1
_SEED, _FIRST_SAMPLE, _REMAINDER, _SEVERAL_WORKERS = range(4)


class DealtIterable(stock.IterableDataset[T]):
    """This rank's batch of each round. The last round is filled with the first samples, as accelerate fills it.

    If it `draws_alike`, the dataset has global generators of its own, which start the same in every process.
    """

    def __init__(self, dataset: Any, dealing: Dealing, draws_alike: bool) -> None:
        self.dataset, self.dealing, self.draws_alike = dataset, dealing, draws_alike
        self.epoch = 0
        self.key: int | None = None  # For the collator's draws in the round that is being given out.
        self._notes = torch.zeros(4, dtype=torch.int64).share_memory_()  # The workers read and write them too.
        self.begin_pass(None)

    def begin_pass(self, seed: int | None) -> None:
        """Give the workers the seed of the coming pass, and forget what they have noted of the last."""
        self._notes.copy_(torch.tensor([_UNSEEDED if seed is None else seed >> 1, 0, -1, 0]))

    def init_worker(self, init_fn: Callable[[int], None], worker: int) -> None:
        """The user's function expects to find the user's dataset in `get_worker_info()`."""
        if (info := stock.get_worker_info()) is not None:
            object.__setattr__(info, "dataset", self.dataset)
        init_fn(worker)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    @property
    def first_sample(self) -> int:
        """A hash of the first sample, by which the processes check that they read alike."""
        return int(self._notes[_FIRST_SAMPLE])

    @property
    def remainder(self) -> int:
        """The real samples in a last round that was filled, or -1. With several workers that is not known."""
        return -1 if self._notes[_SEVERAL_WORKERS] else int(self._notes[_REMAINDER])

    def __len__(self) -> int:
        return self.dealing.count(len(self.dataset))

    def _rounds(self, seed: int | None, turn: int) -> Iterator[list[T]]:
        own = getattr(self.dataset, "generator", None)
        if isinstance(own, torch.Generator) and not hasattr(self.dataset, "set_epoch") and self.dealing.world > 1:
            own.manual_seed(self.epoch)  # accelerate does so, and datasets count on it.
        apart = seed is not None and self.draws_alike
        private = generators.Private.seeded(seed or 0) if apart else contextlib.nullcontext()
        with private:
            samples = iter(self.dataset)
        while True:
            with private:
                taken = list(items_of(samples, turn))
            if taken:
                yield taken
            if len(taken) < turn:
                return

    def __iter__(self) -> Iterator[T]:
        # Reading `info.id` would count as the dataset dividing itself among the workers.
        info = stock.get_worker_info()
        worker = 0 if info is None else object.__getattribute__(info, "id")
        seed = None if self._notes[_SEED] == _UNSEEDED else derive(int(self._notes[_SEED]), worker)
        size, rank, turn = self.dealing.size, self.dealing.rank, self.dealing.size * self.dealing.world
        for number, samples in enumerate(self._rounds(seed, turn)):
            if number == 0:
                first = samples
                if worker == 0:
                    self._notes[_FIRST_SAMPLE] = int(digest(samples[0])[:15], 16)
                else:
                    self._notes[_SEVERAL_WORKERS] = 1
            if len(samples) < turn and self.dealing.world > 1:
                if self.dealing.drop_last:
                    return
                self._notes[_REMAINDER] = len(samples)
                samples = [*samples, *itertools.islice(itertools.cycle(first), turn - len(samples))]
            self.key = None if seed is None else derive(seed, number, rank)
            yield from samples[rank * size : (rank + 1) * size]


@dataclass
class SeededCollate(Generic[T, B]):
    """Processes that have the same samples get the same draws from the collator, and other processes get others."""

    collate_fn: Callable[[list[T]], B]
    dataset: DealtIterable[T]

    def __call__(self, samples: list[T]) -> B:
        return generators.call_seeded(self.dataset.key, 0, self.collate_fn, samples)
