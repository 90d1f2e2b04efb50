"""What a loader keeps between passes: its cache, its buffers and its persistent workers."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch

from feedline.core.destination import Destination
from feedline.core.indexed import Planning
from feedline.core.memory.arena import Arena
from feedline.core.memory.buffers import BufferPool
from feedline.core.rank_sync import RankSync
from feedline.data._loader.placement import Place
from feedline.data._loader.settings import Settings
from feedline.data._loader.stats import Skipped, Tally
from feedline.execution.cluster import Cluster
from feedline.execution.device import Mover, PinnedPool, pinning_index, usable_device
from feedline.execution.executor import Executor, Worker
from feedline.execution.inline import Inline
from feedline.execution.processes import Processes
from feedline.execution.threads import Threads


def _destination(settings: Settings) -> tuple[torch.device, int, float] | None:
    """The arguments of a `Destination`, if the plan may leave work to the device."""
    device = None if settings.device is None else usable_device(settings.device)
    works = settings.device_cache or settings.device_decode
    if device is None or not (settings.batched and settings.collates_by_default):
        return None
    return (device, settings.device_cache, settings.device_decode) if device.type != "cpu" or works else None


class Resources:
    def __init__(self) -> None:
        self._planned_for: tuple[str | int, tuple[torch.device, int, float] | None] = False, None
        self._moving: tuple[torch.device | None, int | None] = None, None  # Those of the mover.
        self._mover: Mover | None = None
        self._plain = BufferPool(spare=4)
        self._pinned: PinnedPool | None = None
        self._persistent: Executor | None = None
        self._reclaim: weakref.WeakMethod[Callable[[], None]] | None = None
        self.planning = Planning()
        self.rank_sync = RankSync()
        self.tally: Tally | None = None  # Of the latest pass.
        self.skipped: dict[str, Skipped] = {}
        self.left_over = 0

    def planning_for(self, settings: Settings) -> Planning:
        cache = settings.executor != "ray" and settings.cache  # A cache is local memory.
        there = _destination(settings)
        if self._planned_for != (cache, there) or self.planning.outdated:
            arena = Arena(None if cache == "auto" else cache) if cache else None
            self._planned_for = (cache, there)
            self.planning = Planning(arena, Destination(*there) if there else None)
        return self.planning

    def mover(self, settings: Settings) -> Mover | None:
        device = None if settings.device is None else usable_device(settings.device)
        if device is not None and device.type == "cpu" and not (settings.device_cache or settings.device_decode):
            device = None
        index = pinning_index(device, settings.pin_memory)
        if self._moving != (device, index):
            self._moving, self._pinned = (device, index), None if index is None else PinnedPool(index)
            self._mover = Mover(device, self._pinned) if device or self._pinned else None
        return self._mover

    @property
    def pool(self) -> BufferPool:
        """What batches are made in. That is pinned memory only if no user code can get hold of it on the way."""
        built_in = self.planning.collated and not self.planning.calls_user_code
        return self._pinned if self._pinned is not None and built_in else self._plain

    def new_executor(self, settings: Settings, worker: Worker, place: Place, count: int) -> Executor:
        ahead = settings.prefetch_factor or 2
        if place == "processes" and settings.executor == "ray":
            return Cluster(worker, count)
        if place == "processes":
            return Processes(worker, count, settings.multiprocessing_context, spare=ahead + 4)
        if place == "inline":
            return Inline(lambda jobs: list(worker.run(jobs)))
        self._plain.spare = count * (ahead + 1) + 2
        return Threads(worker, count)

    def lend_persistent(self, settings: Settings, worker: Worker, reclaim: Callable[[], None]) -> Executor:
        """The persistent workers. The method `reclaim` is called when a later pass takes them."""
        if self._reclaim is not None and (previous := self._reclaim()) is not None:
            previous()
        if self._persistent is None or self._persistent.num_workers != settings.num_workers:
            self._persistent = self.new_executor(settings, worker, "processes", settings.num_workers)
        self._reclaim = weakref.WeakMethod(reclaim)
        self._persistent.forget()
        return self._persistent

    def stop_workers(self) -> None:
        if self._persistent is not None:
            self._persistent.stop()
            self._persistent = None
