"""Pipes that make items into lists, and back."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import KW_ONLY
from typing import Any, Generic

from feedline.datapipes._checks import at_least, callables, len_of, pipe
from feedline.datapipes._items import DataChunk
from feedline.datapipes._setting import Setting
from feedline.datapipes._steps.basic import Fresh, Regroup, Shuffle
from feedline.datapipes._steps.ops import Op, calling
from feedline.datapipes._steps.stage import batched, then
from feedline.datapipes._types import T
from feedline.datapipes.iter.base import IterDataPipe
from feedline.streams.identity import StepIdentity
from feedline.streams.plan import Plan
from feedline.streams.steps import count_batches


@pipe
class Batcher(IterDataPipe[DataChunk[T]]):
    """Gives lists of `batch_size` items. See `IterDataPipe.batch`."""

    datapipe: Iterable[T]
    batch_size: int
    drop_last: bool = False
    wrapper_class: Callable[[list[T]], object] = DataChunk

    def __post_init__(self) -> None:
        at_least(1, batch_size=self.batch_size)

    def _plan(self, setting: Setting) -> Plan:
        return batched(setting.plan(self.datapipe), self.batch_size, self.drop_last, self.wrapper_class)

    def __len__(self) -> int:
        return count_batches(len_of(self.datapipe), self.batch_size, self.drop_last)


def _unnested(level: int, items: Iterable[object]) -> Iterator[object]:
    for item in items:
        if level and isinstance(item, list):
            yield from item if level == 1 else _unnested(level - 1, item)
        elif level > 0:
            raise IndexError(f"unbatch_level is more than the items are deep: {item!r:.100} is not a list.")
        else:
            yield item


@pipe
class UnBatcher(IterDataPipe[Any]):
    """Gives the items of lists one by one. See `IterDataPipe.unbatch`."""

    datapipe: Iterable[object]
    unbatch_level: int = 1

    def __post_init__(self) -> None:
        at_least(-1, unbatch_level=self.unbatch_level)

    def _plan(self, setting: Setting) -> Plan:
        apply = functools.partial(_unnested, self.unbatch_level)
        op = Op("unbatch", StepIdentity("unbatch"), apply, group=None, user_code=False)
        return then(setting.plan(self.datapipe), op)


@pipe
class Grouper(IterDataPipe[Any], Generic[T]):
    """Gives lists of the items that have the same key. See `IterDataPipe.groupby`."""

    datapipe: Iterable[T]
    group_key_fn: Callable[[T], Hashable]
    _: KW_ONLY
    keep_key: bool = False
    buffer_size: int | None = 10000
    group_size: int | None = None
    guaranteed_group_size: int | None = None
    drop_remaining: bool = False

    def __post_init__(self) -> None:
        callables(group_key_fn=self.group_key_fn)
        sizes = [n for n in (1, self.guaranteed_group_size, self.group_size, self.buffer_size) if n is not None]
        if sizes != sorted(sizes) or (self.guaranteed_group_size and not self.group_size):
            raise ValueError("groupby needs 0 < guaranteed_group_size <= group_size <= buffer_size.")

    def _give(self, key: Hashable, group: DataChunk[T]) -> DataChunk[T] | tuple[Hashable, DataChunk[T]]:
        return (key, group) if self.keep_key else group

    def _groups(self, key_of: Callable[[T], Hashable], items: Iterator[T]) -> Iterator[object]:
        groups: dict[Hashable, DataChunk[T]] = {}
        least = self.guaranteed_group_size or self.group_size or 1
        held = 0
        for item in items:
            key = key_of(item)
            held += 1
            groups.setdefault(key, DataChunk()).append(item)
            if len(groups[key]) != self.group_size:
                if held != self.buffer_size:
                    continue
                # The buffer is full, so the largest group goes. If each has one item, there is no need to search.
                key = next(iter(groups)) if held == len(groups) else max(groups, key=lambda each: len(groups[each]))
            group = groups.pop(key)
            held -= len(group)
            if len(group) >= least:
                yield self._give(key, group)
            elif not self.drop_remaining:
                raise RuntimeError(
                    f"The buffer of groupby is full, and its largest group, {key!r}, has {len(group)} of {least} "
                    "items. Raise buffer_size, or pass drop_remaining=True."
                )
            if not held:
                yield Fresh()
        yield from itertools.starmap(self._give, groups.items())

    def _plan(self, setting: Setting) -> Plan:
        upstream = setting.plan(self.datapipe)
        key_of, habits = setting.examine(self.group_key_fn)
        groups = functools.partial(self._groups, key_of)
        return Regroup(*calling("groupby", self.group_key_fn), (upstream,), groups, habits.keeps_state)


@pipe
class BucketBatcher(IterDataPipe[DataChunk[T]]):
    """Gives batches that are cut from sorted buckets. See `IterDataPipe.bucketbatch`."""

    datapipe: Iterable[T]
    batch_size: int
    drop_last: bool = False
    batch_num: int = 100
    bucket_num: int = 1
    sort_key: Callable[[DataChunk[T]], Iterable[T]] | None = None
    use_in_batch_shuffle: bool = True

    def __post_init__(self) -> None:
        at_least(1, batch_size=self.batch_size, batch_num=self.batch_num, bucket_num=self.bucket_num)
        callables(sort_key=self.sort_key)

    def _plan(self, setting: Setting) -> Plan:
        plan = setting.plan(self.datapipe)
        number = setting.number(self)
        shuffles = setting.shuffle is not False
        bucket = self.batch_size * self.batch_num
        sort, habits = setting.examine(self.sort_key, plan)
        if shuffles and (sort is None or self.bucket_num > 1):
            plan = Shuffle.of(plan, bucket * self.bucket_num, number)
        if sort is None:
            return batched(plan, self.batch_size, self.drop_last)
        op = Op(
            *calling("sort", sort), lambda buckets: (x for each in buckets for x in sort(each)), None, habits=habits
        )
        plan = batched(then(batched(plan, bucket), op), self.batch_size, self.drop_last)
        window = self.bucket_num if self.use_in_batch_shuffle else bucket
        if shuffles and window > 1:
            return Shuffle.of(plan, window, -1 - number)  # A number that no other shuffle has.
        return plan

    __len__ = Batcher.__len__


@pipe
class MaxTokenBucketizer(IterDataPipe[DataChunk[T]]):
    """Batches items of like length, up to a total. See `IterDataPipe.max_token_bucketize`."""

    datapipe: Iterable[T]
    max_token_count: int
    len_fn: Callable[[Any], int] = len
    min_len: int = 0
    max_len: int | None = None
    buffer_size: int = 1000
    include_padding: bool = False

    def __post_init__(self) -> None:
        at_least(1, buffer_size=self.buffer_size)
        self._longest = self.max_token_count if self.max_len is None else self.max_len
        if not 0 <= self.min_len <= self._longest <= self.max_token_count:
            raise ValueError("max_token_bucketize needs 0 <= min_len <= max_len <= max_token_count.")

    def _plan(self, setting: Setting) -> Plan:
        upstream = setting.plan(self.datapipe)
        # The fields are copied out, so that `cut` goes to a worker without the pipe.
        measure, habits = setting.examine(self.len_fn, upstream)
        least, most = self.min_len, self._longest
        limit, pads = self.max_token_count, self.include_padding

        def cut(windows: Iterator[list[T]]) -> Iterator[DataChunk[T]]:
            for window in windows:
                batch: DataChunk[T] = DataChunk()
                total = 0
                for length, place in sorted([(measure(item), place) for place, item in enumerate(window)]):
                    if not least <= length <= most:
                        continue
                    total = (len(batch) + 1) * length if pads else total + length
                    if total > limit:
                        yield batch
                        batch, total = DataChunk(), length
                    batch.append(window[place])
                if batch:
                    yield batch

        name, identity = f"max_token_bucketize({limit})", StepIdentity("max_token_bucketize", limit=limit)
        op = Op(name, identity, cut, group=None, user_code=measure is not len, habits=habits)
        return then(batched(upstream, self.buffer_size), op)
