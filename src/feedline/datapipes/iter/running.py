"""Pipes that change where and when items are made."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextvars import ContextVar

from feedline.core.rank_sync import RankSync
from feedline.datapipes._checks import SameLength, at_least, len_of, pipe
from feedline.datapipes._passes import Synced
from feedline.datapipes._setting import Setting
from feedline.datapipes._steps.basic import ShardPoint, has_shard_point, with_shard_point
from feedline.datapipes._steps.holding import Cached, ChunkCache, Prefetch
from feedline.datapipes._types import T
from feedline.datapipes.iter.base import IterDataPipe
from feedline.streams.dealing import Dealing, deal
from feedline.streams.plan import Part, Plan, Stride

counting_for = ContextVar("counting_for", default=(0, 1))  # The rank and the world size of a loader that asks `len`.


@pipe
class ShardingFilter(IterDataPipe[T]):
    """Keeps this rank's share of the items. See `IterDataPipe.sharding_filter`."""

    source_datapipe: Iterable[T]

    def _plan(self, setting: Setting) -> Plan:
        """Only the last filter on a path counts, since a second would lose items."""
        plan = setting.but(world=1, filtered=True).plan(self.source_datapipe)
        if setting.world > 1:
            plan = Stride(plan, Part(setting.rank, setting.world, of_ranks=True))
        return with_shard_point(plan)

    def __len__(self) -> int:
        rank, world = counting_for.get()
        token = counting_for.set((0, 1))
        try:
            return len(range(rank, len_of(self.source_datapipe), world))
        finally:
            counting_for.reset(token)


@pipe
class _Dealt(IterDataPipe[T]):
    source: Iterable[T]
    dealing: Dealing

    def _plan(self, setting: Setting) -> Plan:
        return ShardPoint(deal(setting.plan(self.source), self.dealing))

    def __len__(self) -> int:
        return self.dealing.count(len_of(self.source))


def dealt(source: Iterable[T], dealing: Dealing) -> Iterable[T]:
    """This rank's share, for a framework. A pipe with a `sharding_filter` has taken it already."""
    return source if has_shard_point(Setting().plan(source)) else _Dealt(source, dealing)


@pipe
class FullSync(IterDataPipe[T]):
    """Ends on all ranks when the first runs out. See `IterDataPipe.fullsync`."""

    datapipe: Iterable[T]
    timeout: float = 1800

    def __post_init__(self) -> None:
        self._rank_sync = RankSync(self.timeout)

    def _plan(self, setting: Setting) -> Plan:
        return Synced(setting.plan(self.datapipe), self._rank_sync)


@pipe
class Prefetcher(SameLength, IterDataPipe[T]):
    """Makes items ahead, on a thread. See `IterDataPipe.prefetch`."""

    source_datapipe: Iterable[T]
    buffer_size: int = 10

    def __post_init__(self) -> None:
        at_least(1, buffer_size=self.buffer_size)

    def _plan(self, setting: Setting) -> Plan:
        upstream = setting.plan(self.source_datapipe)
        # User code on a thread is not seeded, so processes that must agree on their items cannot have one.
        agrees = (setting.divided or (setting.frozen and not setting.plain)) and any(
            step.decides_rows for step in upstream.walk()
        )
        return upstream if agrees else Prefetch(upstream, self.buffer_size)


@pipe
class InMemoryCacheHolder(IterDataPipe[T]):
    """Keeps the first epoch's items for the later ones. See `IterDataPipe.in_memory_cache`."""

    source_dp: Iterable[T]
    size: float | None = None

    def __post_init__(self) -> None:
        self._cache = ChunkCache(math.inf if self.size is None else self.size * 2**20)

    def _plan(self, setting: Setting) -> Plan:
        # Ranks that divide the items must not each start from what they have cached in passes of their own.
        owner = (setting.shuffle is False, setting.rank, setting.world, setting.divided and setting.filtered)
        return Cached(setting.but(cached=True).plan(self.source_dp), self._cache, owner)

    def __len__(self) -> int:
        return sum(len(chunk) for chunk, _ in self._cache.chunks) if self._cache.complete else len_of(self.source_dp)
