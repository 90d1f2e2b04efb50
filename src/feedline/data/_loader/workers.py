"""The workers of one pass, and what each of them runs."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from feedline.core.batch import Batch
from feedline.core.collate import default_collate
from feedline.core.errors import locate
from feedline.core.memory import buffers
from feedline.core.torch_private import WorkerInfo, set_worker_info
from feedline.data._loader.placement import InitFn, Place, Placement
from feedline.data._loader.protocols import CollateFn
from feedline.data._loader.resources import Resources
from feedline.data._loader.settings import Settings
from feedline.data._loader.stats import Tally
from feedline.data.padding import PadCollate
from feedline.execution.executor import Outcome, Worker
from feedline.execution.prefetch import Prefetcher


def seed_as_torch_does(base_seed: int, worker: int) -> None:
    random.seed(base_seed + worker)
    torch.default_generator.manual_seed(base_seed + worker)
    np.random.seed(np.random.SeedSequence([worker, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]).generate_state(4))


def collate_batch(collate_fn: CollateFn, batch: Batch) -> object:
    if collate_fn is default_collate:
        return batch.collate()
    return collate_fn.from_columns(batch) if type(collate_fn) is PadCollate else collate_fn(batch.rows())


@dataclass
class WorkerSetup:
    """What every kind of worker needs before its first job."""

    dataset: Any  # As `get_worker_info()` is to give it.
    place: Place
    pool: buffers.BufferPool | None  # A worker process has its own.
    seed: int
    init_fn: InitFn | None

    def start(self, worker: int, workers: int, info_type: type[WorkerInfo] = WorkerInfo) -> None:
        if self.place == "processes":
            seed_as_torch_does(self.seed, worker)
            set_worker_info(info_type(id=worker, num_workers=workers, seed=self.seed + worker, dataset=self.dataset))
        else:
            buffers.current_pool.set(self.pool)

    def call_init_fn(self, worker: int) -> None:
        if self.init_fn is not None:
            try:
                self.init_fn(worker)
            except Exception as error:
                raise locate(error, f"in the worker_init_fn of worker {worker}")


class Workers:
    """The iterator closes this, so workers end with it even while a state still refers to their pass."""

    def __init__(self, settings: Settings, resources: Resources, tally: Tally) -> None:
        self._settings, self._resources, self.tally = settings, resources, tally
        self.mover = resources.mover(settings)
        self.prefetcher: Prefetcher | None = None  # None when the work is inline, and once the pass is over.
        self.persistent = False

    def setup(self, dataset: object, placement: Placement, seed: int, init_fn: InitFn | None) -> WorkerSetup:
        self.tally.user_code = placement.user_code
        pool = None if placement.place == "processes" else self._resources.pool
        return WorkerSetup(dataset, placement.place, pool, seed, init_fn)

    def start(
        self,
        worker: Worker,
        place: Place,
        count: int,
        *,
        flexible: bool = False,
        revive: Callable[[int, Any], Any] = lambda _, job: job,
        memory: int | None = None,
    ) -> Prefetcher:
        """See `Prefetcher` for the options."""
        settings, self._worker = self._settings, worker
        self.persistent = settings.persistent_workers and place == "processes" and count == settings.num_workers
        if self.persistent:
            executor = self._resources.lend_persistent(settings, worker, self._give_up)
        else:
            executor = self._resources.new_executor(settings, worker, place, count)
        ahead = max(settings.ahead, count)
        self.prefetcher = Prefetcher(executor, ahead, settings.timeout, flexible=flexible, revive=revive, memory=memory)
        self.tally.workers = self.prefetcher.times
        return self.prefetcher

    def _give_up(self) -> None:
        """A newer pass takes the persistent workers. If this one goes on, it starts its own."""
        if self.prefetcher is not None:
            count = self.prefetcher.executor.num_workers
            self.prefetcher.executor = self._resources.new_executor(self._settings, self._worker, "processes", count)
            self.prefetcher.stop()
            self.persistent = False

    def get(self, prefetcher: Prefetcher) -> tuple[int, Any, Any, Outcome]:
        try:
            return prefetcher.get()
        except BaseException:  # A timeout, or Ctrl-C.
            prefetcher.stop()
            raise

    def change_next(self, change: Callable[[object], object]) -> None:
        if self.prefetcher is not None:
            self.prefetcher.change_next(change)

    def close(self) -> None:
        prefetcher, self.prefetcher = self.prefetcher, None
        if prefetcher is not None and not self.persistent:
            prefetcher.executor.stop()
        if self.mover is not None:
            self.mover.close()
