"""Making batches, wherever that happens: inline, on a thread or in a worker process."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import torch.utils.data as stock

from feedline.core import buffers, generators, timing
from feedline.core.batch import Batch, merge
from feedline.core.collate import default_collate
from feedline.core.destination import Untoned
from feedline.core.errors import describe, locate
from feedline.core.indexed import Indexed, Planning, as_indices
from feedline.core.keys import RandomKey
from feedline.core.torch_private import WorkerInfo, set_worker_info
from feedline.data._hooks import has_hooks, load_into
from feedline.data._plan import plan
from feedline.data._sources import Called
from feedline.data.padding import PadCollate
from feedline.execution.device import SideStream
from feedline.execution.executor import Outcome

Place = Literal["inline", "threads", "processes"]
# Indices, the pass's key, the position of the first sample, and a state for the dataset to load first.
Job = tuple[Any, int, int, Any]
_NEIGHBOURS = 100  # Samples to try for the shape of a batch that has none left.
_TIMED_SECONDS, _MOST_UNTIMED = 0.002, 255  # Of quick batches, about one in this long is timed for `stats`.


@dataclass(frozen=True)
class Skipped:
    """A sample that `on_error="skip"` left out."""

    index: Any
    error: str


def seed_as_torch_does(base_seed: int, lane: int) -> None:
    random.seed(base_seed + lane)
    torch.default_generator.manual_seed(base_seed + lane)
    np.random.seed(np.random.SeedSequence([lane, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]).generate_state(4))


def is_default(collate_fn: Any) -> bool:
    return collate_fn is default_collate or collate_fn is stock.default_collate


def collate_batch(collate_fn: Any, batch: Batch) -> Any:
    if collate_fn is default_collate:
        return batch.collate()
    return collate_fn.from_columns(batch) if type(collate_fn) is PadCollate else collate_fn(batch.rows())


@dataclass
class Fetcher:
    """What both kinds of dataset need in a worker."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    place: Place
    pool: buffers.BufferPool | None  # A worker process has its own.
    worker_seed: int
    worker_init_fn: Callable[[int], None] | None

    def __post_init__(self) -> None:
        self.collate_fn = default_collate if is_default(self.collate_fn) else self.collate_fn

    def describe_worker(self, **fields: Any) -> WorkerInfo:
        return WorkerInfo(**fields)

    def start(self, lane: int, lanes: int) -> None:
        if self.place == "processes":
            seed_as_torch_does(self.worker_seed, lane)
            seed = self.worker_seed + lane
            set_worker_info(self.describe_worker(id=lane, num_workers=lanes, seed=seed, dataset=self.dataset))
        else:
            buffers.current_pool.set(self.pool)
        if self.worker_init_fn is not None:
            try:
                self.worker_init_fn(lane)
            except Exception as error:
                raise locate(error, f"in the worker_init_fn of worker {lane}")

    def finish(self) -> None:
        pass


def _emptied(batch: Any) -> Any:
    """A collated batch of one sample, without that sample."""
    if type(batch) is Untoned:
        return batch._replace(pixels=batch.pixels[:0])
    if isinstance(batch, Mapping):
        return {key: _emptied(value) for key, value in batch.items()}
    if isinstance(batch, torch.Tensor) or isinstance(batch[0], str | bytes):
        return batch[:0]
    return type(batch)(*map(_emptied, batch)) if hasattr(batch, "_fields") else [_emptied(field) for field in batch]


@dataclass
class MapFetcher(Fetcher):
    source: Indexed
    planning: Planning
    batched: bool
    drawn: bool  # Whether an array of indices is ours, and so stands for a list of ints.
    skips: bool
    user_code: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self._reports_state = self.place != "inline" and has_hooks(self.dataset)
        self._seeds = self.user_code and self.place != "threads"
        self._untimed = 0  # Batches to make before the next is timed.

    def start(self, lane: int, lanes: int) -> None:
        super().start(lane, lanes)
        if self.worker_init_fn is not None and self.place == "processes":  # It may have changed the dataset.
            self.source = plan(self.dataset, self.planning.restart())

    def fetch_inline(self, job: Job) -> Outcome:
        token = buffers.current_pool.set(self.pool)
        callers = generators.take() if self._seeds else None
        try:
            return self.fetch(job)
        finally:
            buffers.current_pool.reset(token)
            if callers is not None:
                generators.restore(callers)

    def run_inline(self, jobs: Sequence[Job]) -> list[Outcome]:
        if self.user_code:
            return list(map(self.fetch_inline, jobs))
        token = buffers.current_pool.set(self.pool)
        try:
            return list(self.run(jobs))
        finally:
            buffers.current_pool.reset(token)

    def run(self, jobs: Sequence[Job]) -> Iterator[Outcome]:
        if len(jobs) > 1 and not self.user_code:
            try:
                outcomes = timing.timed(stages := timing.Stages(), "gathering", self._fetch_together, jobs)
                return iter([outcomes[0]._replace(report=((), None, dict(stages.seconds))), *outcomes[1:]])
            except Exception:  # One by one, the error comes with its own batch.
                pass
        return map(self.fetch, jobs)

    def _fetch_together(self, jobs: Sequence[Job]) -> list[Outcome]:
        """Small batches in one `take`. Keys go by position, so the results are the same."""
        counts = np.array([len(job[0]) for job in jobs])
        stops = counts.cumsum()
        positions = np.arange(stops[-1]) + np.repeat(np.array([job[2] for job in jobs]) - (stops - counts), counts)
        whole = self.source.take(np.concatenate([job[0] for job in jobs]), RandomKey(jobs[0][1], positions))
        edges = zip((stops - counts).tolist(), stops.tolist(), strict=True)
        return [Outcome(self._collate(whole.cut(start, stop))) for start, stop in edges]

    def _fetch_timed(self, job: Job) -> Outcome:
        self._untimed = 1
        rest = "the dataset's code" if self.user_code else "gathering"
        outcome = timing.timed(stages := timing.Stages(), rest, self.fetch, job)
        self._untimed = min(int(_TIMED_SECONDS / (stages.here or 1)), _MOST_UNTIMED)
        report = *(outcome.report or ((), None))[:2], dict(stages.seconds)
        return outcome if outcome.error else outcome._replace(report=report)

    def fetch(self, job: Job) -> Outcome:
        if self._untimed <= 0:
            return self._fetch_timed(job)
        self._untimed -= 1
        indices, seed, position, state = job
        skipped: Sequence[Skipped] = ()
        try:
            if state is not None:
                load_into(self.dataset, state)
            if self._seeds:
                generators.seed(seed, position)
            try:
                samples = self._take(indices, seed, position)
            except Exception:
                if not self.skips:
                    raise
                samples, skipped = self._take_good(indices, seed, position)
            value = (
                timing.stage("collating", self._collate, samples)
                if len(skipped) < (len(indices) if self.batched else 1) or not skipped
                else samples
            )
            state = copy.deepcopy(self.dataset.state_dict()) if self._reports_state else None
        except Exception as error:
            return Outcome(error=locate(error, "in the collate_fn") if isinstance(error, StopIteration) else error)
        return Outcome(value, None, (skipped, state) if skipped or state is not None else None)

    def _take(self, indices: Any, seed: int, position: int) -> Any:
        """A `Batch`, or what user code has returned."""
        if not self.batched:
            try:
                return self.dataset[indices]
            except Exception as error:
                raise locate(error, f"in sample {indices} of {type(self.dataset).__name__}")
        if isinstance(self.source, Called):
            return self.source.call(indices.tolist() if self.drawn and type(indices) is np.ndarray else indices)
        ready = type(indices) is np.ndarray and indices.dtype == np.int64 and indices.ndim == 1 and len(indices)
        array = indices if ready else as_indices(indices)
        if array is None:
            return Called(self.dataset).call(indices)
        return self.source.take(array, RandomKey(seed, range(position, position + len(array))))

    def _collate(self, samples: Any) -> Any:
        return collate_batch(self.collate_fn, samples) if isinstance(samples, Batch) else self.collate_fn(samples)

    def _take_good(self, indices: Any, seed: int, position: int) -> tuple[Any, list[Skipped]]:
        """Sample by sample. If none is good, the first result is the finished, empty batch."""
        if self._seeds:
            generators.seed(seed, position)
        good, skipped, last = [], [], None
        for number in range(len(indices) if self.batched else 1):
            one = indices[number : number + 1] if self.batched else indices
            try:
                good.append(self._take(one, seed, position + number))
            except Exception as error:
                index = one[0] if self.batched else one
                index = index.item() if isinstance(index, np.generic | torch.Tensor) else index
                skipped.append(Skipped(index, describe(error)))
                last = error
        if not self.batched:
            return (good[0] if good else None), skipped
        if not good:
            assert last is not None
            return self._empty_batch(skipped[0].index, last), skipped
        if all(isinstance(part, Batch) for part in good):
            return merge(good, list(np.arange(len(good))[:, None])), skipped
        return [sample for part in good for sample in part], skipped

    def _empty_batch(self, index: Any, error: Exception) -> Any:
        if self.collate_fn is not default_collate:
            try:
                return self.collate_fn([])
            except Exception as refusal:
                raise locate(error, "and no sample of its batch is left, which the collate_fn cannot take") from refusal
        size = len(self.source) if isinstance(index, int) else 0
        for neighbour in np.linspace(0, size - 1, min(size, _NEIGHBOURS), dtype=np.int64).tolist():
            try:
                return _emptied(self._collate(self._take([neighbour], 0, 0)))
            except Exception:
                continue
        raise locate(error, "and every other sample that was tried fails too")


@dataclass
class DeviceFetcher(MapFetcher):
    """For a plan that makes its batches on the device."""

    stream: SideStream

    def _fetch_together(self, jobs: Sequence[Job]) -> list[Outcome]:
        with self.stream.used():
            return super()._fetch_together(jobs)

    def fetch(self, job: Job) -> Outcome:
        with self.stream.used():
            return super().fetch(job)
