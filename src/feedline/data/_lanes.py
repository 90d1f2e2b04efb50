"""A user's `IterableDataset`, as one worker runs it.

Unlike a map-style dataset, it is seeded once for the whole pass, as torch seeds it, and not by rank. Its workers and
ranks may count on drawing the same shuffle, and then each take their share.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import ChainDataset, IterDataPipe, get_worker_info, graph, graph_settings

from feedline.core import buffers, generators
from feedline.core.digest import digest
from feedline.core.errors import locate
from feedline.core.torch_private import WorkerInfo, unwrap_pipe
from feedline.data._fetch import Fetcher, seed_as_torch_does
from feedline.data._hooks import has_hooks, load_into
from feedline.execution.executor import Outcome


class Checkpoint(NamedTuple):
    """Where a lane is: load the snapshot if there is one, and replay from there up to `batches`."""

    batches: int = 0
    done: bool = False
    first: str | None = None  # The digest of its first batch.
    snapshot: dict[str, Any] | None = None
    sharded: bool = False  # Whether the dataset has asked which worker it is in.
    short: int = 0  # The samples that its last batch lacked.

    def to_json(self) -> dict[str, Any]:
        return self._replace(snapshot=_convert(self.snapshot, generators.Snapshot.to_json))._asdict()

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Checkpoint:
        return cls(**saved)._replace(snapshot=_convert(saved["snapshot"], generators.Snapshot.from_json))


def _convert(snapshot: dict[str, Any] | None, how: Callable[[Any], Any]) -> dict[str, Any] | None:
    drawn = snapshot and snapshot.get("generators")
    return {**snapshot, "generators": how(drawn)} if snapshot and drawn else snapshot


def _keeps_state(dataset: Any) -> bool:
    """Hugging Face's streams start every later pass from a loaded state too, which would lose their first rows."""
    return any(kind.__module__.startswith("datasets.") for kind in type(dataset).__mro__)


class Opening(NamedTuple):
    """What a lane needs to start a pass."""

    base_seed: int
    pipe_seed: int | None  # For one of torch's DataPipes.
    checkpoint: Checkpoint
    probing: bool  # The other workers wait to hear whether the dataset shards itself.


class _WatchedInfo(WorkerInfo):
    asked = False  # A process is one worker.

    def __getattribute__(self, name: str) -> Any:
        if name in ("id", "num_workers", "seed"):
            _WatchedInfo.asked = True
        return super().__getattribute__(name)


@dataclass
class IterableFetcher(Fetcher):
    """A job is the number of the batch that is wanted, and an `Opening` if the lane must first be opened."""

    batch_size: int | None
    drop_last: bool
    snapshot_every: int
    ranks: tuple[int, int]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.dataset = unwrap_pipe(self.dataset)
        self._lane, self._lanes, self._alone, self._fresh = 0, 1, False, True
        self._iterator: Any = None
        self._at, self._sharded_links = Checkpoint(), set[int]()
        self._stream: Any = contextlib.nullcontext()

    def describe_worker(self, **fields: Any) -> WorkerInfo:
        _WatchedInfo.asked = False
        return _WatchedInfo(**fields)

    def start(self, lane: int, lanes: int) -> None:
        self._lane, self._lanes = lane, lanes
        super().start(lane, lanes)

    def finish(self) -> None:
        if hasattr(self._iterator, "close"):
            self._iterator.close()

    def run(self, jobs: Sequence[tuple[int, Opening | None]]) -> Iterator[Outcome]:
        for job in jobs:
            value, error, _ = self.fetch(job)
            try:
                due = self._at.done or self._at.batches % self.snapshot_every == 0
                yield Outcome(value, error, self.checkpoint() if due and error is None else self._at)
            except Exception as failure:
                yield Outcome(None, locate(failure, "in the dataset's state_dict"), self._at)

    def fetch_inline(self, job: tuple[int, Opening | None]) -> Outcome:
        if job[1] is not None:
            self._stream = generators.Private(generators.snapshot())
        token = buffers.current_pool.set(self.pool)
        try:
            with self._stream:
                return self.fetch(job)
        finally:
            buffers.current_pool.reset(token)

    def fetch(self, job: tuple[int, Opening | None]) -> Outcome:
        number, opening = job
        try:
            if opening is not None:
                self._open(opening)
            elif self._iterator is None:
                raise RuntimeError(f"{type(self.dataset).__name__} could not be opened; see the error before this.")
            while self._at.batches < number and not self._at.done:
                self._replay()
            value = self._next()
        except Exception as error:
            return Outcome(error=error, report=self._at)
        return Outcome(value, None, self._at)

    def _open(self, opening: Opening) -> None:
        self._iterator, self._opening, self._ran_out, self._loaded = None, opening, False, False
        # A new worker has been seeded already, and its worker_init_fn may have seeded it again.
        if self.place == "inline" or (
            self.place == "processes" and not (self._fresh and opening.base_seed == self.worker_seed)
        ):
            seed_as_torch_does(opening.base_seed, self._lane)
        fresh, self._fresh = self._fresh, False
        if isinstance(self.dataset, IterDataPipe):
            self._prepare_pipe(opening.pipe_seed or 0)
        snapshot = opening.checkpoint.snapshot or {}
        self._at = opening.checkpoint._replace(batches=snapshot.get("batches", 0), done=False)
        try:
            # A worker that has lived through the pass before is in that state already.
            if snapshot.get("dataset") is not None and (fresh or snapshot["batches"]):
                load_into(self.dataset, snapshot["dataset"])
                self._loaded = True
            iterator: Any = self._iterate(self.dataset)
            if snapshot.get("iterator") is not None:
                iterator.load_state_dict(copy.deepcopy(snapshot["iterator"]))
            if snapshot.get("generators") is not None and self.place != "threads":
                generators.restore(snapshot["generators"])
        except Exception as error:
            raise locate(error, f"in opening {type(self.dataset).__name__}")
        self._iterator, self._ran_out = iterator, snapshot.get("ran_out", False)

    def _prepare_pipe(self, seed: int) -> None:
        pipes = graph_settings.get_all_graph_pipes(graph.traverse_dps(self.dataset))
        _WatchedInfo.asked |= any(hasattr(pipe, "apply_sharding") for pipe in pipes)
        rank, world_size = self.ranks
        graph_settings.apply_random_seed(self.dataset, torch.Generator().manual_seed(seed))
        graph_settings.apply_sharding(self.dataset, self._lanes * world_size, self._lane * world_size + rank)

    def _first_sample(self) -> list[Any]:
        samples = list(itertools.islice(self._iterator, 1))
        if not samples and self._at.snapshot is not None and self._at.snapshot["batches"] == 0:
            self._unload()  # The state was saved at its end, and that pass has now been closed.
            self._iterator = iter(self.dataset)
            samples = list(itertools.islice(self._iterator, 1))
        if self._opening.probing and not _WatchedInfo.asked:
            self._alone = True
            object.__setattr__(get_worker_info(), "num_workers", 1)
        return samples

    def _unload(self) -> None:
        if self._loaded and _keeps_state(self.dataset):
            self.dataset.load_state_dict(None)

    def _iterate(self, dataset: Any) -> Iterator[Any]:
        chained = type(dataset).__iter__ is ChainDataset.__iter__ and not has_hooks(dataset)
        if chained and self._lanes > 1 and self.worker_init_fn is None:
            return itertools.chain.from_iterable(map(self._link, dataset.datasets))
        return iter(dataset)

    def _link(self, dataset: Any) -> Iterator[Any]:
        """One dataset of a chain. If it does not shard itself as the first did, it is worker 0's alone."""
        if self._alone or not _WatchedInfo.asked or type(dataset).__iter__ is ChainDataset.__iter__:
            yield from self._iterate(dataset)
            if _WatchedInfo.asked:
                self._sharded_links.add(id(dataset))
            return
        _WatchedInfo.asked = id(dataset) in self._sharded_links
        samples = iter(dataset)
        first = list(itertools.islice(samples, 1))
        sharded, _WatchedInfo.asked = _WatchedInfo.asked, True
        if sharded:
            self._sharded_links.add(id(dataset))
        if sharded or self._lane == 0:
            object.__setattr__(get_worker_info(), "num_workers", self._lanes if sharded else 1)
            yield from itertools.chain(first, samples)
            object.__setattr__(get_worker_info(), "num_workers", self._lanes)

    def _next(self) -> Any:
        at, size = self._at, self.batch_size or 1
        if at.done:
            return None
        self._at = at._replace(batches=at.batches + 1)  # A batch that fails keeps its number.
        samples: list[Any] = []
        try:
            if at.batches == 0:
                samples = self._first_sample()
                self._ran_out = not samples
            if not self._ran_out:  # Some iterators start over if they are asked again.
                samples.extend(itertools.islice(self._iterator, size - len(samples)))
        except Exception as error:
            where = f"in sample {at.batches * size + len(samples)} of {type(self.dataset).__name__}"
            raise locate(error, where if self._lanes == 1 or self._alone else f"{where} in worker {self._lane}")
        finally:
            if at.batches == 0:
                self._at = self._at._replace(sharded=_WatchedInfo.asked and not self._alone)
        self._ran_out = len(samples) < size
        if not samples or (self._ran_out and self.drop_last):
            self._at = self._at._replace(batches=at.batches, done=True)
            self._unload()
            return None
        if self._ran_out:
            self._at = self._at._replace(short=size - len(samples))
        try:
            value = self.collate_fn(samples if self.batch_size else samples[0])
        except StopIteration as error:
            raise locate(error, "in the collate_fn")
        if at.batches == 0:
            self._at = self._at._replace(first=digest(value))
        return value

    def _replay(self) -> None:
        first, expected = self._at.batches == 0, self._at.first
        with contextlib.suppress(Exception):  # It was raised when the batch was first made.
            self._next()
        if self._at.done or (first and expected is not None and self._at.first != expected):
            self._iterator = None
            raise RuntimeError(
                f"Cannot go on where {type(self.dataset).__name__} stopped: it does not give the same samples again, "
                "so skipping as many as were consumed would lose new ones. Give it `state_dict` and `load_state_dict`."
            )

    def checkpoint(self) -> Checkpoint:
        """Where the lane is, with a fresh snapshot if the dataset can make one."""
        if self._iterator is None:
            return self._at
        owners = {
            "dataset": self.dataset,
            "iterator": None if self._iterator is self.dataset else self._iterator,
        }
        states = {name: copy.deepcopy(owner.state_dict()) for name, owner in owners.items() if has_hooks(owner)}
        if states:
            drawn = generators.snapshot() if self.place == "processes" else getattr(self._stream, "state", None)
            snapshot = {"batches": self._at.batches, **states, "generators": drawn, "ran_out": self._ran_out}
            self._at = self._at._replace(snapshot=snapshot)
        return self._at
