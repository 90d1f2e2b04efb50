"""The protocol of everything that is read in order.

A stream gives chunks of rows, each with a cursor. Opened at that cursor, it gives the same chunk again and all that
follow. A step that buffers puts the upstream position at the start of its group into its cursor, and makes that one
group again on resume. Cursors are plain JSON.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Never, Protocol, Self, TypeVar

from feedline.core import timing
from feedline.core.batch import Indices
from feedline.core.keys import UserSeeds

if TYPE_CHECKING:
    from feedline.core.torch_private import WorkerInfo

Cursor = Any  # Each step has its own form, which only that step looks into. None is the start.
Position = list[Cursor]  # An `Offset` in its saved form, in which it can be part of a cursor.


class Offset(NamedTuple):
    """A place between two rows: a cursor, and the number of rows to pass over from there."""

    cursor: Cursor = None
    skip: int = 0


class Chunk(Protocol):
    """Some consecutive rows, which travel through a stream together. These methods are all that the steps need."""

    def __len__(self) -> int: ...

    def cut(self, start: int, stop: int) -> Self:
        """The rows from `start` up to `stop`."""

    def pick(self, indices: Indices) -> Self:
        """The rows at these indices, in their order."""

    @classmethod
    def join(cls, chunks: Sequence[Self]) -> Self:
        """The rows of all the chunks, end to end."""


C = TypeVar("C", bound=Chunk)
Rows_co = TypeVar("Rows_co", bound=Chunk, covariant=True)
Job = TypeVar("Job")
Result = TypeVar("Result")
Note = TypeVar("Note")
Chunks = Iterator[tuple[Result, Cursor]]
OpaqueWork = Callable[[Never], object]  # A function of one job, for code that only hands it on.


class Runner(Protocol):
    """Gives `work(job)` and the note for each job and note, in order. It may run them ahead, and elsewhere."""

    def __call__(
        self, work: Callable[[Job], Result], jobs: Iterator[tuple[Job, Note]], /
    ) -> Iterator[tuple[Result, Note]]: ...


def run_inline(work: Callable[[Job], Result], jobs: Iterator[tuple[Job, Note]]) -> Iterator[tuple[Result, Note]]:
    """The `Runner` that runs each job in this thread, when its result is asked for."""
    name = timing.name_of(work)
    return ((timing.stage(name, work, job), note) for job, note in jobs)


class Demand:
    """How many rows are sure to be used. User code runs on no more, so it sees no row that the program never takes.

    Each `Reader` has one, which also looks at that of the `later` step that reads from it. If no step has set a
    `bound`, user code runs on whole units.
    """

    def __init__(self, later: Demand | None = None, bound: int | None = None, singly: bool = False) -> None:
        self.later, self.bound = later, bound
        self.singly: bool = singly if later is None else later.singly  # Each row passes all steps before the next.
        self.reading: int | None = None  # The rows that the reader itself is sure to need, if it knows.
        self.skipping = 0

    @property
    def rows(self) -> int | None:
        """The number of rows, or None if there is no bound."""
        if self.singly:
            return 1
        later = None if self.later is None else self.later.rows
        if later is None and self.bound is None:
            return None
        return self.skipping + (self.reading or min(rows for rows in (later, self.bound) if rows is not None))


@dataclass(frozen=True)
class Context:
    """All that a pass depends on, apart from the stream."""

    epoch: int = 0
    shuffle_seed: int = 0  # The seed of the shuffles and mixes that were given none.
    key: int = 0  # The key that the random numbers of user code are derived from.
    common: int = 0  # As `key`, but the same in all the processes that each keep some of a generator's rows.
    lap: tuple[int, ...] = ()  # Which repetition this is, for each step that repeats.
    cuts: tuple[Sequence[int], ...] = ()  # Each change in the number of ranks in this epoch. See `streams.lanes`.
    run: Runner = run_inline
    seeds: bool = True  # Whether the global generators are seeded around user code. Threads cannot have that.
    reads_away: bool = False  # Whether `run` is to read the blocks too, as on a cluster.
    shares: bool = True  # Whether the branches of a fork read their input together. After a resume they cannot.
    totals: list[int] = field(default_factory=list)  # The rows of all ranks, once a stride has met its end.
    pinned: int | None = None  # Shuffles and mixes are to ignore the epoch, and this many of the outer laps.
    reshuffles: int = 0  # The earlier passes in this epoch. Each has another order, but the same rows on each rank.
    free_key: int | None = None  # If set, it takes the place of `key` for user code that no choice of rows depends on.
    user_seeds: UserSeeds | None = None  # If set, they take the place of all the keys.
    worker: WorkerInfo | None = None  # If set, what `get_worker_info` is to give in a generator.
    demand: Demand | None = None
    # Steps that gave other rows on resume than they had. None where rows must not be given twice to make up for it.
    shifted: list[str] | None = None

    @property
    def wanted(self) -> int | None:
        """How many rows are sure to be used, or None if there is no bound. See `Demand`."""
        return None if self.demand is None else self.demand.rows

    @property
    def turn(self) -> tuple[int, ...]:
        """The epoch and the laps that count. They make a shuffle or a mix differ from one time to the next."""
        return (int(self.epoch), *self.lap) if self.pinned is None else (0, *self.lap[self.pinned :])


class Stream(Protocol[Rows_co]):
    """Anything that gives chunks with their cursors."""

    def open(self, context: Context, cursor: Cursor) -> Chunks[Rows_co]:
        """The chunk that had this cursor, and all that follow it."""


class Reader(Generic[C]):
    """Takes any number of rows at a time from a stream, and knows its position."""

    def __init__(self, stream: Stream[C], context: Context, position: Position | None = None) -> None:
        self._cursor, self._skip = Offset(*position or ())
        self._shifted = context.shifted
        self._demand = Demand(context.demand)
        if context.demand is not None:
            context = dataclasses.replace(context, demand=self._demand)
        self._chunks = stream.open(context, self._cursor)
        self.failure: Exception | None = None
        self._chunk: C | None = None
        self._used = 0

    @property
    def position(self) -> Position:
        """The place after the last row that was read. A new reader can start from it."""
        return [self._cursor, self._used + self._skip]

    @property
    def at_hand(self) -> C:
        """The chunk that `available` counts in."""
        assert self._chunk is not None
        return self._chunk

    def available(self, needed: int | None = None) -> int:
        """The rows at hand, which takes the next chunk if there are none. 0 only at the end.

        `needed` says how many are sure to be used, if that is not the demand of the later steps.
        """
        while self._chunk is None or self._used == len(self._chunk):
            if self.failure is not None:
                raise self.failure
            self._demand.reading, self._demand.skipping = needed, self._skip
            following = next(self._chunks, None)
            if self._shifted:  # The count of rows to pass over no longer tells which were given.
                self._skip = 0
            if following is None:
                return 0
            self._chunk, self._cursor = following
            self._used = min(self._skip, len(self._chunk))
            self._skip -= self._used
        return len(self._chunk) - self._used

    def read(self, count: int, up_to_error: bool = False) -> C | None:
        """`count` rows, or fewer at the end. None if there are none.

        With `up_to_error`, the rows before an error come first, and the next call raises it.
        """
        parts: list[C] = []
        try:
            while count and (size := min(self.available(count), count)):
                parts.append(self.at_hand.cut(self._used, self._used + size))
                self._used, count = self._used + size, count - size
        except Exception as error:
            if not (up_to_error and parts):
                raise
            self.failure = error
        if len(parts) > 1:
            return parts[0].join(parts)
        return parts[0] if parts else None

    def take(self, count: int, up_to_error: bool = False) -> C:
        """As `read`, where `available` has said that there are rows."""
        chunk = self.read(count, up_to_error)
        assert chunk is not None
        return chunk
