"""One pass over a stream of ours.

The parent reads the stream and keeps its order. Only pure jobs go to the workers: user code on some rows, and making
rows into a batch. So one file keeps them all busy, and their number changes nothing.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from feedline.core import buffers, generators
from feedline.core.batch import Batch
from feedline.core.collate import default_collate
from feedline.core.indexed import Traits
from feedline.core.keys import RandomKey, derive
from feedline.core.stream import Context, Reader, run_inline
from feedline.core.torch_private import pin_memory
from feedline.data._engine import Placement, place_work
from feedline.data._epoch import Epoch
from feedline.data._fetch import Fetcher, collate_batch, is_default
from feedline.data._progress import Pass
from feedline.data._steps import Cutter, Share
from feedline.execution.dispatch import Dispatcher
from feedline.execution.executor import Outcome

_COUNTED_ROWS = 10_000  # What a rank has left is counted up to this, or up to as many as it has delivered.

log = logging.getLogger("feedline")


def place_stream(loader: Any) -> Placement:
    steps = [step.describe() for step in loader.dataset.plan.walk() if step.work]
    steps += ["the transform"] * loader.dataset.reading.user_code
    return place_work(loader, Traits(user_code=tuple(f"the stream's {step}" for step in steps), sample_bytes=1 << 20))


@dataclass
class _Finisher:
    """From rows to the batches that are delivered."""

    reading: Any
    collate_fn: Callable[[Any], Any]
    batched: bool
    seeds: bool

    def _collate(self, batch: Batch) -> Any:
        return collate_batch(self.collate_fn, batch) if self.batched else self.collate_fn(batch.rows()[0])

    def __call__(self, job: tuple[Any, int, int, int]) -> list[Any]:
        piece, size, key, first = job
        callers = generators.take() if self.seeds else None
        try:
            if self.seeds:
                generators.seed(key, first)
            whole = self.reading.batch(piece, RandomKey(key, range(first, first + len(piece))))
            if len(piece) <= size:
                return [self._collate(whole)]
            return [self._collate(whole.cut(start, start + size)) for start in range(0, len(piece), size)]
        finally:
            if callers is not None:
                generators.restore(callers)


@dataclass
class _StreamFetcher(Fetcher):
    works: Sequence[Callable[[Any], Any]]

    def run(self, jobs: Sequence[tuple[int, Any]]) -> Iterator[Outcome]:
        for number, job in jobs:
            try:
                yield Outcome(self.works[number](job))
            except Exception as error:
                yield Outcome(error=error)


class _StreamOrder:
    """What the pass saves: where the stream is, and how it was cut among the ranks."""

    def __init__(self, saved: dict[str, Any] | None, world: int) -> None:
        self.world = world
        self.share: Share | None = None  # Set if this pass may hold rows back.
        self.held = False  # Whether each rank had exactly one row left at the start.
        self.cuts: list[list[int]] = []
        self.keys: list[int] | None = None  # Those of a state that was loaded into the stream itself.
        self.start: list[Any] = [None, 0, 0]  # The position, this rank's rows so far, and what full batches would be.
        if saved is not None:
            self.cuts, self.keys, self.start = saved["cuts"], saved["keys"], saved["cursor"]
            self.held = saved["held"] and saved["world"] == world
            if saved["world"] != world:
                self.cuts, self.start = [*self.cuts, [saved["world"], self.start[2], int(saved["held"])]], [None, 0, 0]

    def state(self, cursor: list[Any] | None) -> dict[str, Any]:
        return {
            "world": self.world,
            "cuts": self.cuts,
            "keys": self.keys,
            "held": self.held if cursor is None else self.share is not None and self.share.holds_back(cursor[2]),
            "cursor": cursor or self.start,
        }

    def after_exhaustion(self, generator: torch.Generator) -> torch.Generator:
        return generator


def _finished(
    jobs: Iterator[tuple[Any, Any]], finisher: _Finisher, run: Any, pool: Any, reading: Any
) -> Iterator[tuple[Any, Any]]:
    """Each batch with its cursor. Work that is light stays here, since sending it would cost more."""
    first = next(jobs, None)
    if first is None:
        return
    here = run is run_inline or not (finisher.seeds or reading.is_heavy(first[0][0]))

    def in_pool(job: Any) -> list[Any]:
        token = buffers.current_pool.set(pool)
        try:
            return finisher(job)
        finally:
            buffers.current_pool.reset(token)

    for batches, marks in (run_inline if here else run)(in_pool if here else finisher, itertools.chain([first], jobs)):
        yield from zip(batches, marks, strict=True)


class StreamEpoch(Epoch):
    def _begin(self, run: Pass) -> None:
        loader = self._loader
        stream: Any = loader.dataset
        self._stream = stream
        placement, (rank, world) = place_stream(loader), stream.ranks or (0, 1)
        order = _StreamOrder(run.saved_order, world)
        if (own := stream.take_loaded()) is not None and not run.resumed:
            order.cuts, order.keys = own["cuts"], [own["key"], own["common"]]
            order.start = [own["position"], own["rows"], own["rows"]]
        run.order = order  # type: ignore[assignment]
        reading, plan = stream.reading, stream.plan
        common = self._common(placement, self._draw_seeds(run))
        collate_fn = default_collate if is_default(loader.collate_fn) else loader.collate_fn
        user_code = reading.user_code or "the collate_fn" in placement.user_code
        finisher = _Finisher(
            reading, collate_fn, loader.batch_size is not None, user_code and placement.place != "threads"
        )
        runner: Any = run_inline
        if placement.place != "inline":
            works = [step.work for step in plan.walk() if step.work and placement.place == "processes"] + [finisher]
            self._fetcher = _StreamFetcher(*common, works)
            prefetcher = self._start_workers(self._fetcher, loader.num_workers, False, lambda _, job: job)
            runner = Dispatcher(prefetcher, works, max(self._ahead, 1)).run
        key, shared = order.keys or [derive(run.base_seed, loader.ranks[0])] * 2
        context: Context = stream.context(key, shared, cuts=tuple(order.cuts), run=runner)
        size, share = loader.batch_size or 1, Share.of(plan, context, rank) if world > 1 else None
        order.share = share if share and size > 1 and share.least and not loader.drop_last else None
        position, rows, nominal = order.start
        order.held = order.held and share is not None and share.holds_back(nominal)
        if share and plan.elastic and own is None and (due := min(nominal, share.own - order.held)) != rows:
            position, rows = [position[0], position[1] + due - rows], due  # It is another rank's state.
            if position[1] < 0:
                position = [None, rows]
        self._last = None if share is None or loader.drop_last else share.most
        cutter = Cutter(Reader(plan, context, position), reading, size, loader.drop_last, key, share, not user_code)
        self._batches = _finished(cutter.jobs(rows, nominal), finisher, runner, self._engine.pool, reading)
        self._coming: Any = None
        self._running = {"epoch": context.epoch, "key": key, "common": shared, "cuts": order.cuts}
        stream.follow(self._running | {"position": position, "rows": rows})
        self._rows, self._others_go_on = rows, self._last is not None and nominal < self._last

    def _peek(self) -> Any:
        """The next batch and its cursor, an error that waits for its turn, or None at the end."""
        if self._coming is None:
            try:
                self._coming = next(self._batches, ())
            except Exception as error:
                self._coming = error
            except BaseException:
                self.close()
                raise
        return self._coming or None

    def __next__(self) -> Any:
        if self._over:
            raise StopIteration
        coming, run = self._peek(), self._pass
        if isinstance(coming, Exception):
            if self._prefetcher is not None:
                self._prefetcher.stop()
            raise coming  # Again each time: a stream that has failed goes on only from a state.
        if not self._agree(coming is not None):
            self._leave_rest()
            return self._end(others_go_on=self._others_go_on and not self._loader.stop_together)
        (batch, run.cursor), self._coming = coming, None
        if not self._delivered:
            self._first_delivery()
        if self._progress.current is not run:
            self._progress.return_to(run)
        run.batches, self._rows = run.batches + 1, run.cursor[1]
        self._stream.follow(self._running | {"position": run.cursor[0], "rows": self._rows})
        alone = self._last is None or run.cursor[2] >= self._last
        if alone and not self._loader.stop_together and self._peek() is None:
            self._progress.finish(run, self._holders)
        return pin_memory(batch) if self._pins else batch

    def _agree(self, has_batch: bool) -> bool:
        """With `stop_together`, whether every rank has a batch."""
        if not self._loader.stop_together or self._loader.ranks[1] == 1:
            return has_batch
        if not dist.is_initialized():
            raise RuntimeError("stop_together needs torch.distributed to be initialised.")
        self._engine.group = self._engine.group or dist.new_group(backend="gloo")
        flag = torch.tensor(int(has_batch), device="cpu")
        dist.all_reduce(flag, dist.ReduceOp.MIN, self._engine.group)
        return bool(flag)

    def _leave_rest(self) -> None:
        """Count the rows that this rank had left when another ran out. They may have no end, so that has a bound."""
        left, bound = 0, max(self._rows, _COUNTED_ROWS)
        if self._loader.stop_together and self._peek() is not None and self._stream.plan.endless:
            log.warning("Another rank has run out, so rank %d ends its endless stream.", self._loader.ranks[0])
        elif self._loader.stop_together and self._peek() is not None:
            for _, mark in itertools.chain([self._coming], self._batches):
                if (left := mark[1] - self._rows) > bound:
                    break
            count = f"at least {left}" if left > bound else left
            log.warning("Another rank has run out, so rank %d leaves out %s rows.", self._loader.ranks[0], count)
        self._engine.left_over = left

    def close(self) -> None:
        self._batches, self._coming = iter(()), None
        super().close()
