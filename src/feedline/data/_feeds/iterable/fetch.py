"""One copy of a user's `IterableDataset`, as a worker or the loader's own process runs it.

Unlike a map-style dataset it is not seeded for each batch. Its workers and ranks may count on drawing the same
shuffle, or on drawing different ones, so it sees the generators that torch would give it.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, ChainDataset, IterDataPipe, graph, graph_settings

from feedline.core.deferred import is_instance
from feedline.core.digest import digest
from feedline.core.errors import locate
from feedline.core.torch_private import unwrap_pipe
from feedline.core.user_code import generators
from feedline.core.user_code.held_generators import LibraryGenerators
from feedline.data._feeds.hooks import Precaution, has_hooks, items_of, load_into, state_from
from feedline.data._feeds.iterable.cursor import CopyCursor, HookStates
from feedline.data._feeds.iterable.watching import WatchedInfo, changes, set_worker_count
from feedline.data._loader.protocols import CollateFn
from feedline.data._loader.workers import WorkerSetup, seed_as_torch_does
from feedline.execution.executor import Outcome
from feedline.execution.pickling import dumps


class Opening(NamedTuple):
    """What a copy needs to start a pass."""

    base_seed: int
    key: int  # For the generators of augmentation libraries.
    pipe_seed: int | None  # For one of torch's DataPipes.
    cursor: CopyCursor
    probing: bool  # The other workers wait to hear whether the dataset shards itself.
    reseeds: bool  # Passes from version 1 states seeded a persistent worker anew.
    persistent: bool  # Then its generators go on from the pass before, and a cursor must say where they were.
    compared: bool  # The workers' batches are compared, to see whether they are all the same.


class Report(NamedTuple):
    cursor: CopyCursor
    content: bytes | None = None  # A hash of the batch, if the workers' batches are compared.


def _restarts_from_state(dataset: object) -> bool:
    """Hugging Face's streams start every later pass from a loaded state too, which would lose their first rows."""
    return is_instance(dataset, "datasets", "IterableDataset")


@dataclass
class CopyFetcher:
    """A job is the number of the batch that is wanted, and an `Opening` if the pass must first be opened."""

    setup: WorkerSetup
    collate_fn: CollateFn
    batcher: BatchSampler | None
    drop_last: bool
    snapshot_every: int
    ranks: tuple[int, int]

    def __post_init__(self) -> None:
        self.dataset = unwrap_pipe(self.setup.dataset)
        self.at = CopyCursor()
        self._worker, self._workers, self._alone, self._fresh = 0, 1, False, True
        self._iterator: Any = None
        self._sharded_links = set[int]()
        self._precaution = Precaution()

    def start(self, worker: int, workers: int) -> None:
        self._worker, self._workers = worker, workers
        self.setup.start(worker, workers, WatchedInfo)
        self._changed_by_init_fn = False
        if self.setup.init_fn is not None:
            self._changed_by_init_fn = changes(self.dataset, functools.partial(self.setup.call_init_fn, worker))
        WatchedInfo.asked = set()

    def finish(self) -> None:
        if self._iterator is not self.dataset and hasattr(self._iterator, "close"):
            self._iterator.close()

    def release(self) -> None:
        self._iterator = None

    @property
    def has_hooks(self) -> bool:
        return self._iterator is not None and (has_hooks(self.dataset) or has_hooks(self._iterator))

    def run(self, jobs: Sequence[tuple[int, Opening | None]]) -> Iterator[Outcome]:
        for number, opening in jobs:
            try:
                if opening is not None:
                    self.open(opening)
                elif self._iterator is None:
                    raise RuntimeError(f"{type(self.dataset).__name__} could not be opened; see the error before this.")
                self.replay_to(number)
                batch = self.next_batch()
                content = hashlib.blake2b(dumps(batch).body).digest() if self._opening.compared else None
            except Exception as error:
                yield Outcome(None, error, Report(self.at))
                continue
            is_due = self.has_hooks and (self.at.done or self.at.batches % self.snapshot_every == 0)
            if is_due or (self.at.done and self._opening.persistent):
                self._precaution.take(self._ask_hooks_in_worker, regardless_of_time=True)
            yield Outcome(batch, None, Report(self.at, content))

    def _ask_hooks_in_worker(self) -> None:
        self.ask_hooks(generators.snapshot() if self.setup.place == "processes" else None)

    def ask_hooks(self, drawn: generators.Snapshot | None) -> None:
        """As in torchdata, a dataset that is its own iterator counts as an iterator."""
        of_iterator = state_from(self._iterator) if has_hooks(self._iterator) else None
        apart = self._iterator is not self.dataset and has_hooks(self.dataset)
        of_dataset = state_from(self.dataset) if apart else None
        self.at = self.at._replace(
            snapshot=HookStates(self.at.batches, of_dataset, of_iterator, drawn, self._ran_out, self.at.samples)
        )

    def open(self, opening: Opening) -> None:
        self._iterator, self._opening, self._loaded, self._size = None, opening, False, 0
        if opening.reseeds and self.setup.place == "processes":
            seed_as_torch_does(opening.base_seed, self._worker)
        snapshot = opening.cursor.snapshot or HookStates()
        # A worker that has lived through the pass before is in that state already.
        loads, self._fresh = self._fresh or snapshot.batches > 0, False
        self.at = opening.cursor._replace(batches=snapshot.batches, samples=snapshot.samples, done=False)
        self._library, self._ran_out = LibraryGenerators(self.dataset, self.collate_fn), snapshot.ran_out
        if not loads:
            self.at = self.at._replace(snapshot=snapshot._replace(generators=generators.snapshot()))
        if isinstance(self.dataset, IterDataPipe):
            self._prepare_pipe(opening.pipe_seed or 0)
        try:
            self._iterator = self._restored(snapshot) if loads else self._iterate(self.dataset)
        except Exception as error:
            raise locate(error, f"in opening {type(self.dataset).__name__}")

    def _restored(self, snapshot: HookStates) -> Iterator[object]:
        """The hooks are called in torchdata's order: the dataset's before `__iter__`, and the iterator's after it."""
        self._loaded = snapshot.dataset is not None or snapshot.iterator is not None
        drawn = None if self.setup.place == "threads" else snapshot.generators
        if drawn is not None:
            generators.restore(drawn)
        if snapshot.dataset is not None:
            load_into(self.dataset, snapshot.dataset)
        iterator = self._iterate(self.dataset)
        # Version 1 states have the position of a dataset that is its own iterator under the other name.
        inner = (
            snapshot.dataset if iterator is self.dataset and snapshot.batches and snapshot.iterator is None else None
        )
        if (inner := snapshot.iterator if inner is None else inner) is not None and has_hooks(iterator):
            iterator.load_state_dict(copy.deepcopy(inner))
        if snapshot.ran_out and not snapshot.batches:  # That was the end of the pass before.
            iterator, self._ran_out = self._iterate(self.dataset), False
        if drawn is not None and snapshot.batches:  # Opening it again has drawn what was drawn long before.
            generators.restore(drawn)
        return iterator

    def _prepare_pipe(self, seed: int) -> None:
        pipes = graph_settings.get_all_graph_pipes(graph.traverse_dps(self.dataset))
        if any(hasattr(pipe, "apply_sharding") for pipe in pipes):
            WatchedInfo.asked.add("num_workers")
        rank, world_size = self.ranks
        graph_settings.apply_random_seed(self.dataset, torch.Generator().manual_seed(seed))
        graph_settings.apply_sharding(self.dataset, self._workers * world_size, self._worker * world_size + rank)

    def _first_sample(self) -> list[object]:
        samples = list(items_of(self._iterator, 1))
        if not samples and self._loaded:
            self._unload()  # The state was saved at its end, and that pass has now been closed.
            self._iterator = self._iterate(self.dataset)
            samples = list(items_of(self._iterator, 1))
        if self._opening.probing and not WatchedInfo.asked:
            self._alone = True
            set_worker_count(1)
        return samples

    def _unload(self) -> None:
        if self._loaded and _restarts_from_state(self.dataset):
            self.dataset.load_state_dict(None)

    def _iterate(self, dataset: Any) -> Iterator[object]:
        chained = type(dataset).__iter__ is ChainDataset.__iter__ and not has_hooks(dataset)
        if chained and self._workers > 1 and not self._opening.compared and not self._changed_by_init_fn:
            return itertools.chain.from_iterable(map(self._link, dataset.datasets))
        return iter(dataset)

    def _link(self, dataset: Any) -> Iterator[object]:
        """One dataset of a chain. If it does not shard itself as the first did, it is worker 0's alone."""
        if self._alone or not WatchedInfo.asked or type(dataset).__iter__ is ChainDataset.__iter__:
            yield from items_of(self._iterate(dataset))
            if WatchedInfo.asked:
                self._sharded_links.add(id(dataset))
            return
        asked_before, WatchedInfo.asked = WatchedInfo.asked, set()
        samples = items_of(iter(dataset))
        first = list(itertools.islice(samples, 1))
        if sharded := bool(WatchedInfo.asked) or id(dataset) in self._sharded_links:
            self._sharded_links.add(id(dataset))
        WatchedInfo.asked |= asked_before
        if first and (sharded or self._worker == 0):
            set_worker_count(self._workers if sharded else 1)
            yield from itertools.chain(first, samples)
            set_worker_count(self._workers)

    def _may_know_its_worker(self) -> bool:
        if self.setup.place != "processes":
            return False
        # One that asks late is told that it is alone. If it does not ask that, it has the count from elsewhere.
        if self._alone and "id" in WatchedInfo.asked and "num_workers" not in WatchedInfo.asked:
            self._alone = False
            set_worker_count(self._workers)
        return not self._alone and (bool(WatchedInfo.asked) or (self._opening.compared and self._changed_by_init_fn))

    def next_batch(self) -> object:
        """None, with `at.done`, at the end."""
        if not self._library.generators:
            return self._next_batch()
        with self._library.seeded(self._opening.key, self._worker, self.at.batches):
            return self._next_batch()

    def _next_size(self) -> int:
        """Unless it drops the last batch, torch's `BatchSampler` reads its size anew for each."""
        if self.batcher is not None and not (self.drop_last and self._size):
            self._size = self.batcher.batch_size
        return self._size or 1

    def _next_batch(self) -> object:
        at, size = self.at, self._next_size()
        if at.done:
            return None
        samples: list[object] = []
        try:
            if at.batches == 0:
                samples = self._first_sample()
                self._ran_out = not samples
            if not self._ran_out:  # Some iterators start over if they are asked again.
                samples.extend(items_of(self._iterator, size - len(samples)))
        except Exception as error:
            where = f"in sample {at.samples + len(samples)} of {type(self.dataset).__name__}"
            raise locate(error, where if self._workers == 1 or self._alone else f"{where} in worker {self._worker}")
        finally:  # A batch that fails keeps its number.
            sharded = at.sharded or self._may_know_its_worker()
            self.at = CopyCursor(at.batches + 1, False, at.first, at.snapshot, sharded, at.samples + len(samples))
        self._ran_out = len(samples) < size
        if not samples or (self._ran_out and self.drop_last):
            self.at = self.at._replace(batches=at.batches, done=True)
            self._unload()
            return None
        try:
            batch = self.collate_fn(samples[0] if self.batcher is None else samples)
        except StopIteration as error:
            raise locate(error, "in the collate_fn")
        if at.batches == 0:
            self.at = self.at._replace(first=digest(batch))
        return batch

    def replay_to(self, number: int) -> None:
        wanted = self._opening.cursor
        while self.at.batches < number and not self.at.done:
            first, expected = self.at.batches == 0, self.at.first
            with contextlib.suppress(Exception):  # It was raised when the batch was first made.
                self.next_batch()
            other_start = first and expected is not None and self.at.first != expected
            other_count = self.at.batches == wanted.batches and wanted.samples not in (0, self.at.samples)
            if self.at.done or other_start or other_count:
                self._iterator = None
                raise RuntimeError(
                    f"Cannot go on where {type(self.dataset).__name__} stopped: it does not give the same samples "
                    "again, so skipping as many as were consumed would lose new ones. Give it `state_dict` and "
                    "`load_state_dict`."
                )
