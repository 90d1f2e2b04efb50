"""What an `IterableDataset` holds, how it is iterated, and its own state."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch

from feedline.core.errors import checked_count
from feedline.core.host import rank_and_world_size, refuse_second_split
from feedline.core.keys import RandomKey, UserSeeds, derive, draw_seed
from feedline.core.reshuffled import Reshuffled
from feedline.core.stream import Demand, Position, Reader
from feedline.core.torch_private import WorkerInfo
from feedline.datasets._formats.formatting import Format
from feedline.datasets._iterable_transfer import Transfers
from feedline.datasets._stream.chunk import TableChunk
from feedline.datasets._stream.features import blank_of
from feedline.datasets._stream.layouts import CURRENT, FIRST, Layouts
from feedline.datasets._stream.passes import (
    PassStart,
    has_generator,
    keeps_state,
    shares_rows,
    shares_state,
    workers_in_use,
)
from feedline.datasets._stream.reading import Reading
from feedline.datasets._stream.shared_epoch import SharedEpoch
from feedline.datasets.features import Features
from feedline.datasets.info import DatasetInfo
from feedline.streams.dealing import Dealing, deal
from feedline.streams.draws import user_seeds
from feedline.streams.plan import Lot, Part, Plan
from feedline.streams.sides import is_one_side, keep_apart
from feedline.streams.steps import Slice

T = TypeVar("T")
STATE_VERSION = 1
_APART = -1  # No seed is negative. See `shuffle_seeds`.
_ITERATED_ROWS = 256
_SINGLE_ROWS = 16  # A pass begins with this many rows that are made one at a time, so that a short look costs little.


class Reached(NamedTuple):
    """How far a pass has come."""

    epoch: int
    reshuffles: int
    start: PassStart
    position: Position | None = None
    rows: int = 0
    ended: bool = False


class _Progress:
    """How far a running pass has come. Its `place` is replaced as a whole, so a signal handler cannot find it half
    written.
    """

    def __init__(self, first: Reached) -> None:
        self.first, self.place = first, (first.position, first.rows)

    def __call__(self) -> Reached:
        position, rows = self.place
        return self.first._replace(position=position, rows=rows)


class IterableColumn:
    """The values of one column of a stream, or of a field within it."""

    def __init__(self, source: StreamBase | IterableColumn, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"A stream is indexed by a column's name, not by {name!r}. For rows, use skip and take.")
        self.source, self.name = source, name

    def __iter__(self) -> Iterator[Any]:
        return (row[self.name] for row in self.source)

    def __getitem__(self, name: str) -> IterableColumn:
        return IterableColumn(self, name)


class StreamBase(Transfers, Reshuffled, torch.utils.data.IterableDataset[Any]):
    """The half of `IterableDataset` that reads it, and saves and loads its position."""

    def __init__(
        self,
        plan: Plan[TableChunk] | Layouts,
        info: DatasetInfo | None = None,
        split: str | None = None,
        format: Format | None = None,
    ) -> None:
        self.layouts = plan if isinstance(plan, Layouts) else Layouts(plan, plan)
        self.layout = CURRENT  # Which of the two is in use.
        self._info = info or DatasetInfo()
        self.split = split
        self._format = format or Format()
        self.ranks: tuple[int, int] | None = None  # Set by `split_dataset_by_node`.
        self.unsplit: tuple[Layouts, str] | None = None  # If that was its last step: what it split, and the strategy.
        self.shares: tuple[tuple[int, int], ...] = ()  # The number and the total of each `shard` and split.
        self._epoch = 0
        self._epoch_is_waiting = False  # Whether the user has set an epoch that no pass has begun yet.
        self._shared_epoch = SharedEpoch()
        self._lots_made = [0]  # All the streams that are made from this one count together.
        self._loaded: Reached | None = None
        self._loaded_place: list[list[int]] | None = None
        self._reached: Callable[[], Reached] | None = None

    @property
    def plan(self) -> Plan[TableChunk]:
        """The plan that is in use."""
        return self.layouts.numbered(self.layout)

    def with_layouts(self, layouts: Layouts) -> Self:
        """A copy of this stream with other plans."""
        if self._loaded is not None and self._reached is None and layouts is not self.layouts:
            raise ValueError("This step would lose the state that was loaded. Load it after the stream's last step.")
        dataset = copy.copy(self)
        dataset.layouts, dataset._reached = layouts, None
        dataset._epoch, dataset._shared_epoch = self.epoch, SharedEpoch()
        dataset._info = vars(self).get("info", self._info)
        if layouts is not self.layouts:
            dataset.layout, dataset.unsplit, dataset._loaded = CURRENT, None, None
        for cached in ("_sample", "identity", "info"):
            vars(dataset).pop(cached, None)
        if dataset.ranks is not None and not layouts.current.seeded:
            raise ValueError(
                "A stream that is split by node needs a seed= for its shuffles and mixes, so that the ranks agree."
            )
        return dataset

    def then(self, verb: Callable[[Plan[TableChunk]], Plan[TableChunk]]) -> Self:
        """A copy of this stream, with `verb` applied to both its plans."""
        return self.with_layouts(self.layouts.then(verb))

    def dealt(self, dealing: Dealing) -> Self:
        """This rank's share, for a framework: its lane if the stream has lanes, and else every so many batches."""
        if self.ranks is not None:
            return self
        part = Part(dealing.rank, dealing.world, of_ranks=True)
        dataset = self.then(lambda plan: plan.split(part) if plan.elastic and plan.seeded else deal(plan, dealing))
        dataset.ranks = dealing.rank, dealing.world
        return dataset

    # The seeds of shuffles and mixes that were given none

    def new_lot(self) -> Lot:
        """A seed for a shuffle or a mix that was given none. It comes from NumPy's generator, as that of a `Dataset`
        does.
        """
        seed = int(np.random.randint(1, 2**31)) << 31 | int(np.random.randint(2**31))
        self._lots_made[0] += 1
        return Lot(seed, derive("split", self._lots_made[0]))

    @property
    def lots(self) -> list[Lot]:
        """Those of all its shuffles and mixes that were given no seed."""
        return list(dict.fromkeys(step.lot for plan in self.layouts for step in plan.walk() if step.lot is not None))

    @property
    def shuffle_seeds(self) -> list[int]:
        """The seeds of its `lots`, which a state holds. Setting them also moves the streams that share them, such as a
        `take`. `_APART` follows them if the other side of its `take` or `skip` has been made.
        """
        return [lot.seed for lot in self.lots] + [_APART] * is_one_side(self.layouts.current)

    @shuffle_seeds.setter
    def shuffle_seeds(self, seeds: list[int] | int) -> None:
        lots = self.lots
        each = [seeds] * len(lots) if isinstance(seeds, int) else seeds  # The first release had one for all.
        if _APART in each:
            keep_apart(self.layouts.current)
            each = each[:-1]
        own_sides = {step.side for step in self.plan.walk() if isinstance(step, Slice) and step.pins}
        for lot, seed in zip(lots, each, strict=True):
            if seed != lot.seed and own_sides and lot.sides_read - own_sides:
                raise ValueError(
                    "This stream is one side of a take and a skip after an unseeded shuffle. The other side has been "
                    "read under another seed than the state's, so the two would overlap. Load the state before reading "
                    "either, or give the shuffle a seed=."
                )
        for lot, seed in zip(lots, each, strict=True):
            lot.seed = lot.split_seed = seed

    # Looking at it

    @functools.cached_property
    def _sample(self) -> TableChunk | None:
        return blank_of(self.plan)

    @property
    def features(self) -> Features | None:
        """The type of each column. It is None after a `map` or a generator without `features=`."""
        return None if self._sample is None else Features(self._sample.features).copy()

    @property
    def column_names(self) -> list[str] | None:
        """The names of the columns, or None if the `features` are unknown."""
        return None if self._sample is None else list(self._sample.features)

    @property
    def num_columns(self) -> int | None:
        """The number of columns, or None if the `features` are unknown."""
        return None if self._sample is None else len(self._sample.features)

    @functools.cached_property
    def info(self) -> DatasetInfo:  # type: ignore[override]
        """The description of the dataset, with its present `features`."""
        return dataclasses.replace(self._info, features=self.features)

    @property
    def num_shards(self) -> int:
        """The number of parts that can be read independently, such as files."""
        return self.plan.num_shards

    n_shards = num_shards

    def __repr__(self) -> str:
        features = self.column_names or "Unknown"
        return f"IterableDataset({{\n    features: {features},\n    num_shards: {self.num_shards}\n}})"

    # Reading it

    @property
    def epoch(self) -> int:
        """The epoch that `set_epoch` or a loaded state has set, or 0."""
        return self._shared_epoch.latest(self._epoch)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, on which the order of each shuffle depends. Without this, our loader still gives each pass
        a new order.
        """
        self._epoch, self._shared_epoch = int(epoch), self._shared_epoch.told(int(epoch))
        self._epoch_is_waiting = True
        self.note_epoch_set()

    def new_pass(self, key: int, common: int = 0, user_seeds: UserSeeds | None = None) -> PassStart:
        """What a pass that begins now starts with.

        A further pass in one epoch is read as a later epoch would be, unless something may divide the rows by their
        order.
        """
        self._epoch_is_waiting = False
        has_ranks = rank_and_world_size()[1] > 1 or (self.ranks is not None and self.ranks[1] > 1)
        start = PassStart(self.layout, self.epoch, key=key, common=common, user_seeds=user_seeds)
        # Ranks could not agree on the rows if only one of them made the other side of a `take` or a `skip`.
        if not (has_ranks or self.layout == FIRST or is_one_side(self.plan)):
            start = dataclasses.replace(start, picks_in=self.epoch)
        if has_ranks or any(step.goes_by_place for step in self.plan.walk()):
            return dataclasses.replace(start, reshuffles=self.reshuffles, filters_divide=has_ranks and not self.ranks)
        return dataclasses.replace(start, epoch=self.epoch + self.reshuffles)

    @property
    def reading(self) -> Reading:
        return Reading(self._format)

    @functools.cached_property
    def identity(self) -> str:
        """A digest of the files and the steps, which a state must agree on. It is the same for both layouts."""
        return self.layouts.first.digest()

    def _place(self) -> list[list[int]]:
        info = torch.utils.data.get_worker_info()
        return [list(self.ranks or (0, 1)), [0, 1] if info is None else [info.id, info.num_workers]]

    def loaded_pass(self) -> Reached | None:
        """The state that a pass which begins now goes on from, if any.

        It stays loaded until such a pass ends, a pass begins in another epoch, or a loader calls `follow`.
        """
        if self._loaded is None or self._loaded.epoch != self.epoch:
            return None
        self._check_place(self._loaded_place)  # It may have been loaded before the workers started.
        self._epoch_is_waiting, self.reshuffles = False, self._loaded.reshuffles
        return self._loaded

    def follow(self, reached: Callable[[], Reached]) -> None:
        """Let `state_dict` ask a loader how far its pass has come."""
        self._reached = reached
        self._loaded = None

    def _check_place(self, place: list[list[int]] | None) -> None:
        if place != self._place():
            raise ValueError(
                f"This state belongs to [rank, ranks] and [worker, workers] {place}, not "
                f"{self._place()}. feedline.DataLoader resumes on any number of workers, and a shuffled Parquet "
                "stream on any number of ranks."
            )

    def _own_start(self) -> PassStart:
        """The start of a pass outside our loader. User code follows the user's generators there, unless several
        processes must draw alike.
        """
        info, rank = torch.utils.data.get_worker_info(), self.ranks[0] if self.ranks else 0
        plan, has_transform = self.plan, self._format.type == "custom"
        if not (has_generator(plan) or any(step.work for step in plan.walk())):
            return self.new_pass(key=derive(draw_seed(), rank) if has_transform else 0)
        if info is not None and (workers := workers_in_use(plan, info.num_workers)) > 1:
            plan = plan.split(Part(0, workers, of_ranks=False))
        # Only rows that user code has decided on need such agreement.
        if shares_rows(plan) and (has_generator(plan) or any(step.decides_rows for step in plan.walk())):
            common = 0 if info is None or self.ranks else info.seed - info.id
            return self.new_pass(key=derive(draw_seed(), rank), common=common)
        key = derive(draw_seed(), rank) if has_transform else 0
        return self.new_pass(key=key, user_seeds=user_seeds().branch(rank))

    def _reader_of_share(self, info: WorkerInfo) -> int | None:
        """The one worker that is to read this stream, if a user's dataset may have sharded it for a worker already.

        If the dataset has, each worker gets its whole share. If all the workers hold the same share, it still comes
        only once.
        """
        (rank, world), workers = rank_and_world_size(), info.num_workers
        for number, total in reversed(() if info.dataset is self else self.shares):
            if total == workers:
                return number
            if total == workers * world and number in (rank * workers + info.id, info.id * world + rank):
                return info.id
        return None

    def _part_of_worker(self, start: PassStart) -> tuple[Plan[TableChunk], WorkerInfo | None]:
        """What this process reads, and what a generator in it is told of the workers that share the stream."""
        plan, info = start.plan(self.layouts), torch.utils.data.get_worker_info()
        if info is None or info.num_workers == 1:
            return plan, None
        number, workers = info.id, info.num_workers
        if start.layout != FIRST:
            reader = self._reader_of_share(info)
            workers = workers_in_use(plan, workers) if reader is None else 1
            if not 0 <= (number := info.id - (reader or 0)) < workers:
                return Slice(plan, 0, 0, anew=True), None
            if reader is not None:
                return plan, None
        told = WorkerInfo(id=number, num_workers=workers, seed=info.seed, dataset=info.dataset)
        return plan.split(Part(number, workers, of_ranks=False)) if workers > 1 else plan, told

    def _prepare(self) -> Reached | None:
        """What must happen when an iterator is made. The rest waits for its first row, as in a generator."""
        if self.ranks is not None and self.ranks[1] > 1:
            refuse_second_split("split_dataset_by_node")
        loaded = self.loaded_pass()
        self._reached = loaded and _Progress(loaded)
        # torchdata makes an iterator for a pass that had ended, and never reads it.
        self._loaded = None if loaded is None or loaded.ended else loaded
        return loaded

    def _open(self, loaded: Reached | None, demand: Demand) -> tuple[Reader[TableChunk], _Progress]:
        self.was_read = True
        self._loaded = self._loaded or loaded
        reached = loaded._replace(ended=False) if loaded else Reached(self.epoch, self.reshuffles, self._own_start())
        plan, worker = self._part_of_worker(reached.start)
        return Reader(plan, reached.start.context(demand, worker=worker), reached.position), _Progress(reached)

    def _end(self, loaded: Reached | None, progress: _Progress) -> None:
        progress.first = progress.first._replace(ended=True)
        if loaded is not None and loaded is self._loaded:
            self._loaded, self._reached = None, progress

    def _rows(self, loaded: Reached | None) -> Iterator[object]:
        reading, demand = self.reading, Demand(bound=1, singly=shares_state(self.plan))
        reader, progress = self._open(loaded, demand)
        start, rows = progress.first.start, progress.first.rows
        single_until = None if keeps_state(self.plan) else rows + _SINGLE_ROWS
        while count := reader.available():
            cursor, skip = reader.position
            chunk = reader.take(1 if reading.is_heavy(reader.at_hand) else min(count, _ITERATED_ROWS))
            for row in reading.rows(chunk, RandomKey(start.key, range(rows, rows + len(chunk)))):
                skip, rows = skip + 1, rows + 1
                progress.place, self._reached = ([cursor, skip], rows), progress
                yield row
            if single_until is not None and rows >= single_until:
                demand.bound = None
        self._end(loaded, progress)

    def __iter__(self) -> Iterator[Any]:
        return self._rows(self._prepare())

    def __getitem__(self, column_name: str) -> IterableColumn:
        return IterableColumn(self, column_name)

    def _batches(self, loaded: Reached | None, size: int, least: int, finish: Callable[[TableChunk], T]) -> Iterator[T]:
        demand = Demand(bound=size, singly=shares_state(self.plan))
        reader, progress = self._open(loaded, demand)
        is_stepwise = keeps_state(self.plan)
        while (chunk := reader.read(size)) is not None and len(chunk) >= least:
            batch = finish(chunk)
            demand.bound = size if is_stepwise else None
            progress.place, self._reached = (reader.position, progress.place[1] + len(chunk)), progress
            yield batch
        self._end(loaded, progress)

    def chunks(self, size: int) -> Iterator[TableChunk]:
        """Iterate over chunks of `size` rows, to which no format has been applied."""
        return self._batches(self._prepare(), size, 1, lambda chunk: chunk)

    def iter(self, batch_size: int, drop_last_batch: bool = False) -> Iterator[Any]:
        """Iterate over batches, each a dict of columns.

        >>> for batch in stream.iter(batch_size=100):
        ...     print(len(batch["text"]))
        """
        size, reading = checked_count("batch_size", batch_size), self.reading
        least = size if drop_last_batch else 1
        return self._batches(self._prepare(), size, least, lambda chunk: reading.source(chunk).batch(range(len(chunk))))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last row of the latest iteration, as plain JSON. With our loader, save the loader's
        state instead.

        >>> state = stream.state_dict()
        >>> stream.load_state_dict(state)
        """
        state: dict[str, object] = {"version": STATE_VERSION, "data": self.identity, "place": self._place()}
        state |= {"entropy": self.shuffle_seeds, "epoch": self.epoch, "reshuffles": self.reshuffles}
        state |= {"layout": self.layout, "start": None}
        reached = self._reached() if self._reached else self._loaded
        if reached is not None:
            state |= reached._asdict() | {"start": reached.start.to_json()}
        return copy.deepcopy(state)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make iterations go on from this state until one has ended, unless `set_epoch` has asked for a later epoch or
        is called next.
        """
        state = copy.deepcopy(dict(state_dict))
        if state.get("version") != STATE_VERSION:
            raise ValueError("This state was not saved by a feedline stream of this version.")
        if state["data"] != self.identity:
            raise ValueError("This state was saved on other data: a file has changed, or the stream has other steps.")
        self._check_place(state["place"])
        self.shuffle_seeds, epoch, reshuffles = state["entropy"], state["epoch"], state.get("reshuffles", 0)
        self.layout = state.get("layout", FIRST)
        start = state.get("start") and PassStart(**state["start"])
        if state.get("key") is not None:
            start = PassStart.of_first_release(epoch, state["key"], state["common"], state["cuts"], bool(self.ranks))
        self._loaded_place, self._reached, self._loaded = state["place"], None, None
        if start is not None:
            ended = state.get("ended", True)  # The first release did not say.
            self._loaded = Reached(epoch, reshuffles, start, state["position"], state["rows"], ended)
        # torchdata hands a state over only as iteration begins, which is after the user's `set_epoch`.
        if not (self._epoch_is_waiting and self.epoch > epoch):
            self.set_epoch(epoch)
            self._epoch_is_waiting, self.reshuffles = False, reshuffles
