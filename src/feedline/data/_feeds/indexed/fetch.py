"""Making a batch from its indices, wherever that happens: inline, on a thread or in a worker process."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.core import timing
from feedline.core.batch import Batch, merge
from feedline.core.collate import default_collate
from feedline.core.destination import Unnormalized
from feedline.core.errors import describe, locate
from feedline.core.indexed import Indexed, Planning, as_indices
from feedline.core.keys import RandomKey
from feedline.core.memory import buffers
from feedline.core.user_code import generators
from feedline.core.user_code.held_generators import HeldState, LibraryGenerators
from feedline.data._feeds.hooks import has_hooks, load_into, state_from
from feedline.data._feeds.indexed.planner import plan
from feedline.data._feeds.indexed.seeding import RankSeeds, seed_batch
from feedline.data._feeds.indexed.sources import CalledSource
from feedline.data._loader.protocols import CollateFn, Indexable, Stateful
from feedline.data._loader.stats import Skipped
from feedline.data._loader.workers import WorkerSetup, collate_batch
from feedline.execution.device import SideStream
from feedline.execution.executor import Outcome, WorkerDiedError

_NEIGHBOURS = 100  # Samples to try for the shape of a batch that has none left.
_TIMED_SECONDS, _MOST_UNTIMED = 0.002, 255  # Of quick batches, about one in this long is timed for `stats`.
_NOT_THE_SAMPLES_FAULT = (MemoryError, torch.OutOfMemoryError)


class CopyState(NamedTuple):
    """What one worker's copy of the dataset has become, so that another copy can go on from there."""

    hooks: object = None  # What its `state_dict` gave.
    failure: str | None = None  # Or how that failed, which matters only once somebody needs the state.
    holds: bool = False  # Whether it holds generators or iterators.
    held: list[object] | None = None  # Their states, if those can be saved.

    @classmethod
    def of(cls, dataset: Stateful) -> CopyState:
        try:
            return cls(state_from(dataset))
        except Exception as error:
            return cls(failure=describe(error))


class Report(NamedTuple):
    """What comes back beside a batch."""

    skipped: Sequence[Skipped] = ()
    copy: CopyState | None = None
    stages: dict[str | None, float] | None = None


# Indices, the pass's key, the position of the first sample, and a state for the dataset to take first.
Job = tuple[Any, int, int, CopyState | None]


def _emptied(batch: Any) -> Any:
    """A collated batch of one sample, without that sample."""
    if type(batch) is Unnormalized:
        return batch._replace(pixels=batch.pixels[:0])
    if isinstance(batch, Mapping):
        return {key: _emptied(value) for key, value in batch.items()}
    if isinstance(batch, torch.Tensor) or isinstance(batch[0], str | bytes):
        return batch[:0]
    return type(batch)(*map(_emptied, batch)) if hasattr(batch, "_fields") else [_emptied(field) for field in batch]


@dataclass
class Fetcher:
    setup: WorkerSetup
    dataset: Indexable[object]
    collate_fn: CollateFn
    source: Indexed
    planning: Planning
    batched: bool
    drawn: bool  # Whether an array of indices is ours, and so stands for a list of ints.
    skips: bool
    user_code: bool
    rank_seeds: RankSeeds | None

    def __post_init__(self) -> None:
        self._stateful = self.dataset if has_hooks(self.dataset) and self.setup.place != "inline" else None
        self._seeds = self.user_code and self.setup.place != "threads"
        self._untimed = 0  # Batches to make before the next is timed.
        self._library: LibraryGenerators | None = None
        self._held: HeldState | None = None

    def start(self, worker: int, workers: int) -> None:
        self.setup.start(worker, workers)
        before = generators.snapshot() if self.setup.place == "processes" else None
        self.setup.call_init_fn(worker)
        if self.rank_seeds is not None and before is not None:
            after = generators.snapshot()
            self.rank_seeds.note(after, after.differences(before))
        if self.setup.init_fn is not None and self.setup.place == "processes":  # It may have changed the dataset.
            self.source = plan(self.dataset, self.planning.restart())

    def finish(self) -> None:
        pass

    def fetch_inline(self, job: Job) -> Outcome:
        token = buffers.current_pool.set(self.setup.pool)
        callers = generators.take() if self._seeds else None
        try:
            return self.fetch(job)
        finally:
            buffers.current_pool.reset(token)
            if callers is not None:
                generators.restore(callers)

    def run(self, jobs: Sequence[Job]) -> Iterator[Outcome]:
        inline = self.setup.place == "inline"
        if len(jobs) > 1 and not self.user_code:
            token = buffers.current_pool.set(self.setup.pool) if inline else None
            try:
                outcomes = timing.timed(stages := timing.Stages(), "gathering", self._fetch_together, jobs)
                return iter([outcomes[0]._replace(report=Report(stages=dict(stages.seconds))), *outcomes[1:]])
            except Exception:  # One by one, the error comes with its own batch.
                pass
            finally:
                if token is not None:
                    buffers.current_pool.reset(token)
        return map(self.fetch_inline if inline else self.fetch, jobs)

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
        report = outcome.report if type(outcome.report) is Report else Report()
        return outcome._replace(report=report._replace(stages=dict(stages.seconds)))

    def fetch(self, job: Job) -> Outcome:
        if self._untimed <= 0:
            return self._fetch_timed(job)
        self._untimed -= 1
        indices, seed, position, copy = job
        try:
            if copy is not None:
                self._become(copy)
            if self._seeds and self._library is None:
                self._library = LibraryGenerators(self.dataset, self.collate_fn)
            if self._library is not None and self._library.generators:
                with self._library.seeded(seed, position, self.rank_seeds.rank if self.rank_seeds else 0):
                    value, skipped = self._make(indices, seed, position)
            else:
                value, skipped = self._make(indices, seed, position)
        except Exception as error:
            located = locate(error, "in the collate_fn") if isinstance(error, StopIteration) else error
            return Outcome(None, located, Report(copy=self._copy_state()))
        copy = None if self.setup.place == "inline" else self._copy_state()
        return Outcome(value, None, Report(skipped, copy) if skipped or copy is not None else None)

    def _make(self, indices: Any, seed: int, position: int) -> tuple[object, Sequence[Skipped]]:
        skipped: Sequence[Skipped] = ()
        if self._seeds:
            seed_batch(seed, position, self.rank_seeds)
        try:
            samples = self._take(indices, seed, position)
        except Exception as error:
            if not self.skips or isinstance(error, _NOT_THE_SAMPLES_FAULT):
                raise
            samples, skipped = self._take_good(indices, seed, position)
            if len(skipped) == (len(indices) if self.batched else 1):
                return samples, skipped
        return timing.stage("collating", self._collate, samples), skipped

    def _copy_state(self) -> CopyState | None:
        if self._held is None and self.user_code and self.setup.place == "processes":
            self._held = HeldState(self.dataset, self.collate_fn)  # Some are made only for the first batch.
        copy = None if self._stateful is None else CopyState.of(self._stateful)
        return (copy or CopyState())._replace(holds=True, held=self._held.save()) if self._held else copy

    def _become(self, copy: CopyState) -> None:
        dataset = self.dataset
        if copy.hooks is not None and has_hooks(dataset):
            load_into(dataset, copy.hooks)
        restored = copy.holds and HeldState(dataset, self.collate_fn).restore(copy.held)
        if copy.failure is not None or (copy.holds and not restored and copy.hooks is None):
            raise WorkerDiedError(
                f"A worker was lost, and its copy of {type(dataset).__name__} had a generator, an iterator or a state "
                "that a new worker would start over. Give the dataset `state_dict` and `load_state_dict`."
            )

    def _take(self, indices: Any, seed: int, position: int) -> object:
        """A `Batch`, or what user code has returned."""
        if not self.batched:
            try:
                return self.dataset[indices]
            except Exception as error:
                raise locate(error, f"in sample {indices} of {type(self.dataset).__name__}")
        if isinstance(self.source, CalledSource):
            return self.source.call(indices.tolist() if self.drawn and type(indices) is np.ndarray else indices)
        ready = type(indices) is np.ndarray and indices.dtype == np.int64 and indices.ndim == 1 and len(indices)
        array = indices if ready else as_indices(indices)
        if array is None:
            return CalledSource(self.dataset).call(indices)
        return self.source.take(array, RandomKey(seed, range(position, position + len(array))))

    def _collate(self, samples: object) -> object:
        return collate_batch(self.collate_fn, samples) if isinstance(samples, Batch) else self.collate_fn(samples)

    def _take_good(self, indices: Any, seed: int, position: int) -> tuple[object, list[Skipped]]:
        """Sample by sample. If none is good, the first result is the finished, empty batch."""
        if self._seeds:
            seed_batch(seed, position, self.rank_seeds)
        good: list[Any] = []
        skipped, last = [], None
        for number in range(len(indices) if self.batched else 1):
            one = indices[number : number + 1] if self.batched else indices
            try:
                good.append(self._take(one, seed, position + number))
            except _NOT_THE_SAMPLES_FAULT:
                raise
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

    def _empty_batch(self, index: object, error: Exception) -> object:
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
class DeviceFetcher(Fetcher):
    """For a plan that makes its batches on the device."""

    stream: SideStream

    def _fetch_together(self, jobs: Sequence[Job]) -> list[Outcome]:
        with self.stream.used():
            return super()._fetch_together(jobs)

    def fetch(self, job: Job) -> Outcome:
        with self.stream.used():
            return super().fetch(job)
