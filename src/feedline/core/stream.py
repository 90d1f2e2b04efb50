"""The protocol of everything that is read in order.

A stream gives chunks of rows, each with a cursor. Opened at that cursor, it gives the same chunk again and all that
follow. A step that buffers puts the upstream position at the start of its group into its cursor, and makes that one
group again on resume. Cursors are plain JSON.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from feedline.core import timing
from feedline.core.batch import Indices

Cursor = Any
Position = list[Any]  # A cursor (None: the start), and the rows to pass over from there.


class Chunk(Protocol):
    """What the steps of a stream need of its rows."""

    def __len__(self) -> int: ...

    def cut(self, start: int, stop: int) -> Self: ...

    def pick(self, indices: Indices) -> Self: ...

    @classmethod
    def join(cls, chunks: Sequence[Self]) -> Self: ...


Chunks = Iterator[tuple[Any, Cursor]]
# Gives `work(job)` and the note for each (job, note), in order. It may run them ahead, and elsewhere.
Runner = Callable[[Callable[[Any], Any], Iterator[tuple[Any, Any]]], Iterator[tuple[Any, Any]]]


def run_inline(work: Callable[[Any], Any], jobs: Iterator[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
    name = timing.name_of(work)
    return ((timing.stage(name, work, job), note) for job, note in jobs)


@dataclass(frozen=True)
class Context:
    """All that a pass depends on, apart from the stream."""

    epoch: int = 0
    entropy: int = 0  # The seed of whatever was given none.
    key: int = 0  # What user code draws from.
    common: int = 0  # What a generator draws from. Parts that each keep some of its rows must agree on it.
    lap: tuple[int, ...] = ()  # Which repetition this is, for each step that repeats.
    cuts: tuple[Sequence[int], ...] = ()  # See `streams.lanes`.
    run: Runner = run_inline
    seeds: bool = True  # Whether the global generators are seeded around user code. Threads cannot have that.
    reads_away: bool = False  # Whether `run` is to read the blocks too, as on a cluster.
    alone: bool = False  # Whether no worker will share this pass, and none will resume it.
    shares: bool = True  # Whether the branches of a fork read their input together. After a resume they cannot.
    totals: list[int] = field(default_factory=list)  # The rows of all ranks, once a stride has met its end.
    peeking: bool = False  # Any rows will do: only their columns are wanted.
    pinned: int | None = None  # Shuffles and mixes are to ignore the epoch, and this many of the outer laps.

    @property
    def turn(self) -> tuple[int, ...]:
        """What makes a shuffle or a mix differ from one time to the next."""
        return (int(self.epoch), *self.lap) if self.pinned is None else (0, *self.lap[self.pinned :])


class Stream(Protocol):
    def open(self, context: Context, cursor: Cursor) -> Chunks: ...


class Reader:
    """Takes any number of rows at a time from a stream, and knows its position."""

    def __init__(self, stream: Stream, context: Context, position: Position | None = None) -> None:
        self._cursor: Cursor = position and position[0]
        self._skip: int = position[1] if position else 0
        self._chunks = stream.open(context, self._cursor)
        self._chunk: Any = None
        self._used = 0

    @property
    def position(self) -> Position:
        return [self._cursor, self._used + self._skip]

    @property
    def at_hand(self) -> Any:
        """The chunk that `available` counts in."""
        return self._chunk

    def available(self) -> int:
        """The rows at hand, which takes the next chunk if there are none. 0 only at the end."""
        while self._chunk is None or self._used == len(self._chunk):
            following = next(self._chunks, None)
            if following is None:
                return 0
            self._chunk, self._cursor = following
            self._used = min(self._skip, len(self._chunk))
            self._skip -= self._used
        return len(self._chunk) - self._used

    def read(self, count: int) -> Any:
        """`count` rows, or fewer at the end. None if there are none."""
        parts = []
        while count and (size := min(self.available(), count)):
            parts.append(self._chunk.cut(self._used, self._used + size))
            self._used, count = self._used + size, count - size
        if len(parts) > 1:
            return parts[0].join(parts)
        return parts[0] if parts else None
