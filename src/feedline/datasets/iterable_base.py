"""What an `IterableDataset` holds, how it is iterated, and its own state."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch

from feedline.core.digest import digest
from feedline.core.errors import checked_count
from feedline.core.host import callers, refuse_second_split
from feedline.core.keys import RandomKey, derive, draw_seed
from feedline.core.reshuffled import Reshuffled
from feedline.core.stream import Context, Reader
from feedline.datasets.features import Features
from feedline.datasets.formatting import Format
from feedline.datasets.generator_shards import GeneratorShards
from feedline.datasets.info import DatasetInfo
from feedline.datasets.piece import Piece
from feedline.datasets.shared_epoch import SharedEpoch
from feedline.datasets.stream_reading import Reading
from feedline.datasets.stream_steps import Map
from feedline.datasets.stream_transfer import Transfers
from feedline.streams.dealing import Dealing, deal
from feedline.streams.plan import Part, Plan
from feedline.streams.source import Source
from feedline.streams.steps import Apply

STATE_VERSION = 1
_ITERATED_ROWS = 256


class IterableColumn:
    """The values of one column of a stream, or of a field within it."""

    def __init__(self, source: Iterable[Any], name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"A stream is indexed by a column's name, not by {name!r}. For rows, use skip and take.")
        self.source, self.name = source, name

    def __iter__(self) -> Iterator[Any]:
        return (row[self.name] for row in self.source)

    def __getitem__(self, name: str) -> IterableColumn:
        return IterableColumn(self, name)


class StreamBase(Transfers, Reshuffled, torch.utils.data.IterableDataset[Any]):
    def __init__(
        self, plan: Plan, info: DatasetInfo | None = None, split: str | None = None, format: Format | None = None
    ) -> None:
        self.plan = plan
        self._info = info or DatasetInfo()
        self.split = split
        self._format = format or Format()
        self.ranks: tuple[int, int] | None = None  # Set by `split_dataset_by_node`.
        self.entropy = 0
        self._epoch = 0
        self._shared_epoch = SharedEpoch()
        self._loaded: dict[str, Any] | None = None
        self._running: Callable[[], dict[str, Any]] | None = None

    def with_plan(self, plan: Plan) -> Self:
        if self._loaded is not None and plan is not self.plan:
            raise ValueError("This step would lose the state that was loaded. Load it after the stream's last step.")
        dataset = copy.copy(self)
        dataset.plan, dataset._running = plan, None
        dataset._epoch, dataset._shared_epoch = self.epoch, SharedEpoch()
        dataset._info = vars(self).get("info", self._info)
        for cached in ("_sample", "_identity", "info"):
            vars(dataset).pop(cached, None)
        if not plan.seeded:
            dataset.entropy = self.entropy or _fresh_entropy()
            if dataset.ranks is not None:
                raise ValueError(
                    "A stream that is split by node needs a seed= for its shuffles and mixes, so that the ranks agree."
                )
        return dataset

    def dealt(self, dealing: Dealing) -> Self:
        """This rank's share, for a framework: its lane if the stream has lanes, and else every so many batches."""
        if self.ranks is not None:
            return self
        lanes = self.plan.elastic and self.plan.seeded
        part = Part(dealing.rank, dealing.world, of_ranks=True)
        dataset = self.with_plan(self.plan.split(part) if lanes else deal(self.plan, dealing))
        dataset.ranks = dealing.rank, dealing.world
        return dataset

    # Looking at it

    @functools.cached_property
    def _sample(self) -> Piece | None:
        """No rows, but the columns. None if only user code can tell what they are."""
        for step in self.plan.walk():
            mapped = isinstance(step, Apply) and isinstance(step.function, Map) and step.function.call.features is None
            if mapped or (
                isinstance(step, Source) and isinstance(step.shards, GeneratorShards) and not step.shards.features
            ):
                return None
        piece = next(self.plan.open(Context(peeking=True), None), [None])[0]
        return None if piece is None or piece.has_objects else Piece({}, piece.features, 0)

    @property
    def features(self) -> Features | None:
        """None after a `map` or a generator without `features=`."""
        return None if self._sample is None else Features(self._sample.features).copy()

    @property
    def column_names(self) -> list[str] | None:
        return None if self._sample is None else list(self._sample.features)

    @property
    def num_columns(self) -> int | None:
        return None if self._sample is None else len(self._sample.features)

    @functools.cached_property
    def info(self) -> DatasetInfo:  # type: ignore[override]
        return dataclasses.replace(self._info, features=self.features)

    @property
    def num_shards(self) -> int:
        return self.plan.num_shards

    n_shards = num_shards

    def __repr__(self) -> str:
        features = self.column_names or "Unknown"
        return f"IterableDataset({{\n    features: {features},\n    num_shards: {self.num_shards}\n}})"

    # Reading it

    @property
    def epoch(self) -> int:
        return self._shared_epoch.latest(self._epoch)

    def set_epoch(self, epoch: int) -> None:
        """Shuffles differ from epoch to epoch. Our loader moves it on by itself."""
        self._epoch, self._shared_epoch = epoch, self._shared_epoch.told(int(epoch))
        self.note_epoch_set()

    def context(self, key: int, common: int, **more: Any) -> Context:
        epoch = int(self.epoch) + self.reshuffles
        return Context(epoch, self.entropy, key, common if self.ranks is None else 0, **more)

    @property
    def reading(self) -> Reading:
        return Reading(self._format)

    @functools.cached_property
    def _identity(self) -> str:
        return digest([step.identity() for step in self.plan.walk()])

    def identity(self) -> str:
        """Of the files and the steps."""
        return self._identity

    def _place(self) -> list[Any]:
        info = torch.utils.data.get_worker_info()
        return [list(self.ranks or (0, 1)), [0, 1] if info is None else [info.id, info.num_workers]]

    def take_loaded(self) -> dict[str, Any] | None:
        """The state that the iteration which now begins goes on from, if any."""
        state, self._loaded = self._loaded, None
        if state is None or state["epoch"] != self.epoch or state["key"] is None:
            return None
        self._check_place(state)  # It may have been loaded before the workers started.
        return state

    def follow(self, running: Callable[[], dict[str, Any]]) -> None:
        """Let `state_dict` ask for this iteration's epoch, key, common, cuts, position and rows."""
        self._running = running

    def _check_place(self, state: Mapping[str, Any]) -> None:
        if state["place"] != self._place():
            raise ValueError(
                f"This state belongs to [rank, ranks] and [worker, workers] {state['place']}, not "
                f"{self._place()}. feedline.DataLoader resumes on any number of workers, and a shuffled Parquet "
                "stream on any number of ranks."
            )

    def _open(self) -> tuple[Reader, dict[str, Any]]:
        (rank, world), (worker, workers) = self._place()
        if world > 1:
            refuse_second_split("split_dataset_by_node")
        plan = self.plan if workers == 1 else self.plan.split(Part(worker, workers, of_ranks=False))
        if (state := self.take_loaded()) is None:
            generated = any(isinstance(getattr(step, "shards", None), GeneratorShards) for step in plan.walk())
            draws = generated or self._format.type == "custom" or any(step.work for step in plan.walk())
            key = derive(draw_seed(), rank) if draws else 0
            info = torch.utils.data.get_worker_info()
            common = key if info is None else info.seed - info.id
            state = {"epoch": int(self.epoch), "key": key, "common": common, "cuts": [], "position": None, "rows": 0}
        running = {name: state[name] for name in ("epoch", "key", "common", "cuts", "position", "rows")}
        self.follow(running.copy)
        context = self.context(running["key"], running["common"], cuts=tuple(running["cuts"]))
        return Reader(plan, context, running["position"]), running

    def _rows(self, reader: Reader, running: dict[str, Any]) -> Iterator[Any]:
        reading = self.reading
        while count := reader.available():
            (cursor, skip), first = reader.position, running["rows"]
            piece = reader.read(1 if reading.is_heavy(reader.at_hand) else min(count, _ITERATED_ROWS))
            for done, row in enumerate(
                reading.rows(piece, RandomKey(running["key"], range(first, first + len(piece)))), 1
            ):
                running["position"], running["rows"] = [cursor, skip + done], first + done
                yield row

    def __iter__(self) -> Iterator[Any]:
        return self._rows(*self._open())

    def __getitem__(self, column_name: str) -> IterableColumn:
        return IterableColumn(self, column_name)

    def pieces(self, size: int) -> Iterator[Piece]:
        """An iteration, before any format."""
        reader, running = self._open()

        def read() -> Piece | None:
            piece = reader.read(size)
            running["position"] = reader.position
            running["rows"] = running["rows"] + len(piece or ())
            return piece

        return iter(read, None)

    def iter(self, batch_size: int, drop_last_batch: bool = False) -> Iterator[Any]:
        """Batches of columns."""
        pieces = self.pieces(checked_count("batch_size", batch_size))
        kept = (piece for piece in pieces if len(piece) == batch_size or not drop_last_batch)
        return (self.reading.source(piece).batch(range(len(piece))) for piece in kept)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last row of the latest iteration, as plain JSON. For our loader, save the loader's."""
        running = self._loaded or (self._running and self._running()) or {"epoch": int(self.epoch), "key": None}
        return copy.deepcopy(running) | {
            "version": STATE_VERSION,
            "data": self.identity(),
            "place": self._place(),
            "entropy": self.entropy,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The next iteration goes on from there, unless a later `set_epoch` chooses another epoch."""
        if state_dict.get("version") != STATE_VERSION:
            raise ValueError("This state was not saved by a feedline stream of this version.")
        if state_dict["data"] != self.identity():
            raise ValueError("This state was saved on other data: a file has changed, or the stream has other steps.")
        self._check_place(state_dict)
        self._loaded, self.entropy = copy.deepcopy(dict(state_dict)), state_dict["entropy"]
        # torchdata hands a state over only as iteration begins, which is after the user's `set_epoch`.
        if state_dict["epoch"] > self.epoch or not callers("torchdata."):
            self.set_epoch(state_dict["epoch"])


def _fresh_entropy() -> int:
    """From NumPy's generator, as a `Dataset`'s unseeded shuffle is."""
    return int(np.random.randint(1, 2**31)) << 31 | int(np.random.randint(2**31))
