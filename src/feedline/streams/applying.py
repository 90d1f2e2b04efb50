"""The step that runs a user's function on units of rows."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

from feedline.core import timing
from feedline.core.stream import C, Chunks, Context, Cursor, Position, Reader, run_inline
from feedline.core.user_code import generators
from feedline.core.user_code.effects import Effects
from feedline.execution.pickling import PackedError
from feedline.streams.draws import FollowingUser, UnitDraws
from feedline.streams.identity import StepIdentity
from feedline.streams.plan import Local, Plan, Shuffling
from feedline.streams.steps import key_of

log = logging.getLogger("feedline")
V = TypeVar("V")  # What a function makes of a chunk, before that is merged into it.


class Computed(NamedTuple, Generic[V]):
    """What a function has made of a chunk. If it failed, that covers only the `rows` before its `error`."""

    value: V
    rows: int
    error: Exception | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return Computed, (self.value, self.rows, None if self.error is None else PackedError(self.error))


class Function(Protocol[C, V]):
    """User code, as a step runs it."""

    effects: Effects

    @property
    def name(self) -> str: ...

    @property
    def rowwise(self) -> bool: ...

    @property
    def keeps_count(self) -> bool: ...

    @property
    def sees_indices(self) -> bool: ...

    @property
    def call_rows(self) -> int:
        """The rows of one call."""

    @property
    def least_rows(self) -> int:
        """The fewest rows that it is worth running on."""

    def identity(self) -> StepIdentity: ...

    def unit(self, index: int, sample: C) -> int:
        """How many rows to give it from row `index` on. `sample` is a chunk of them."""

    def compute(self, chunk: C, index: int) -> Computed[V]:
        """May run in another process, so it returns no more than it must."""

    def merge(self, chunk: C, value: V) -> C: ...

    def shape(self, value: V) -> int | None:
        """A checksum of which rows it has given, or None if those are always the ones that it got."""


class _Job(NamedTuple, Generic[C]):
    chunk: C
    first_row: int
    key: int


class Work(Generic[C, V]):
    """A function, as a worker runs it."""

    def __init__(self, function: Function[C, V]) -> None:
        self.function, self.stage = function, function.name

    def __call__(self, job: _Job[C]) -> Computed[V]:
        return generators.call_seeded(job.key, job.first_row, self.function.compute, job.chunk, job.first_row)


class _UnitCursor(NamedTuple):
    """A cursor. The chunk is made of the rows from `start` to `stop` of the unit that begins at `position`."""

    position: Position | None = None
    first_row: int = 0
    start: int = 0
    stop: int | None = None
    shape: int | None = None


def note_shift(step: Plan[C], context: Context) -> None:
    """A resumed step has given other rows than it did, so a count of those that were used cannot be trusted."""
    if context.shifted is not None:
        log.warning("The stream's %s gives other rows than it did. To lose none, some come again.", step.describe())
        context.shifted.append(step.describe())
    elif not any(each.keeps_state for each in step.walk()):
        raise RuntimeError(
            f"Cannot resume: the stream's {step.describe()} gives other rows than when the state was saved, and a "
            "later step picks rows by their place. Undo the change, or begin the next epoch with set_epoch."
        )


@dataclass(frozen=True, eq=False)
class Apply(Local[C], Generic[C, V]):
    """Units and seeds go by row number, so workers change only the speed."""

    runs: Work[C, V]
    ordered: bool  # Whether shuffles and splits are kept from changing what a function that minds it is given.

    @property
    def function(self) -> Function[C, V]:
        return self.runs.function

    @property
    def work(self) -> Work[C, V]:
        return self.runs

    @property
    def rowwise(self) -> bool:
        return self.function.rowwise

    @property
    def keeps_count(self) -> bool:
        return self.function.keeps_count

    @property
    def effects(self) -> Effects:
        return self.function.effects

    @property
    def remembers(self) -> bool:
        return self.keeps_state or self.function.sees_indices

    @property
    def needs_order(self) -> bool:
        return self.ordered and (self.remembers or not self.rowwise)

    @property
    def goes_by_place(self) -> bool:
        return self.function.sees_indices or (self.keeps_state and self.decides_rows)

    @property
    def _one_call(self) -> int | None:
        """The rows of a call, if it may give any number of rows. Only one such call is ever sure to be needed."""
        return None if self.rowwise or self.keeps_count else self.function.least_rows

    def identity(self) -> StepIdentity:
        return self.function.identity()

    def describe(self) -> str:
        return self.function.name

    def shuffled(self, shuffling: Shuffling) -> Plan[C]:
        """Once shards change places, an index is no row's number. It is then enough that no two rows share one."""
        by_row = self.function.call_rows == 1 and not self.keeps_state
        if self.needs_order and by_row and self.function.sees_indices and self.num_shards > 1:
            return self.over(self.upstream.shuffled(shuffling))
        return super().shuffled(shuffling)

    def strands(self, context: Context, shuffling: Shuffling) -> list[Plan[C]]:
        return [self] if self.function.sees_indices else super().strands(context, shuffling)

    def open(self, context: Context, cursor: Cursor) -> Chunks[C]:
        if self.decides_rows:
            context = dataclasses.replace(context, free_key=None)
        saved = _UnitCursor(*cursor or ())
        reader = Reader(self.upstream, context, saved.position)
        chunks = self._chunks(reader, context, saved)
        for chunk, place in chunks:
            if saved.shape not in (None, place.shape):
                note_shift(self, context)
            yield chunk, list(place)
            break
        else:
            if saved.shape is not None:
                note_shift(self, context)
        yield from ((chunk, list(place)) for chunk, place in chunks)

    def _chunks(self, reader: Reader[C], context: Context, saved: _UnitCursor) -> Iterator[tuple[C, _UnitCursor]]:
        key = key_of(self, context if context.free_key is None else dataclasses.replace(context, key=context.free_key))
        is_inline, index = context.run is run_inline, saved.first_row
        resumed = None if saved.position is None else saved
        while (is_inline or (resumed and resumed.stop is not None)) and reader.available(self._one_call):
            index += yield from self._unit_here(reader, context, key, index, resumed)
            resumed = None
        for computed, (chunk, place) in context.run(self.work, self._jobs(reader, key, index)):
            yield from self._merged(chunk, computed, place)

    def _jobs(self, reader: Reader[C], key: int, index: int) -> Iterator[tuple[_Job[C], tuple[C, _UnitCursor]]]:
        while reader.available():
            place = _UnitCursor(reader.position, index)
            chunk = self._read(reader, self.function.unit(index, reader.at_hand))
            yield _Job(chunk, index, key), (chunk, place)
            index += len(chunk)

    def _read(self, reader: Reader[C], count: int) -> C:
        """If the input fails, the calls that have all their rows come first."""
        chunk = reader.take(count, up_to_error=True)
        if reader.failure is None:
            return chunk
        if len(chunk) < self.function.call_rows:
            raise reader.failure
        return chunk.cut(0, len(chunk) - len(chunk) % self.function.call_rows)

    def _draws(self, context: Context, key: int, index: int) -> UnitDraws | FollowingUser:
        if context.user_seeds is None:
            return UnitDraws(self.function.compute, key, index)
        return FollowingUser.of(context.user_seeds.branch(*context.lap, sum(1 for _ in self.walk()), index))

    def _unit_here(
        self, reader: Reader[C], context: Context, key: int, index: int, resumed: _UnitCursor | None
    ) -> Generator[tuple[C, _UnitCursor], None, int]:
        """Runs one unit in this process, in as many parts as the demand asks for, and returns its number of rows.

        A resume runs the unit from its start, for the sake of its draws, and drops what came before its cursor.
        """
        position, size = reader.position, self.function.unit(index, reader.at_hand)
        draws, least, done = self._draws(context, key, index), self.function.least_rows, 0
        stops = [] if resumed is None else [stop for stop in (resumed.start, resumed.stop or size) if stop]
        while done < size and (at_hand := reader.available(self._one_call)):
            wanted = context.wanted and (self._one_call or context.wanted)
            if stops:
                stop = stops.pop(0)
            else:
                stop = size if wanted is None else min(done + -(-min(wanted, at_hand) // least) * least, size)
            chunk = self._read(reader, stop - done)
            with draws:
                computed = timing.stage(self.work.stage, self.function.compute, chunk, index + done)
            is_whole = done == 0 and stop == size
            merged = self._merged(chunk, computed, _UnitCursor(position, index, done, None if is_whole else stop))
            if stops and not context.shifted:
                list(merged)
            else:
                yield from merged
            done += len(chunk)
        return done

    def _merged(self, chunk: C, computed: Computed[V], place: _UnitCursor) -> Iterator[tuple[C, _UnitCursor]]:
        if computed.error is None:
            yield self.function.merge(chunk, computed.value), place._replace(shape=self.function.shape(computed.value))
            return
        if computed.rows:
            place = place._replace(stop=place.start + computed.rows, shape=self.function.shape(computed.value))
            yield self.function.merge(chunk.cut(0, computed.rows), computed.value), place
        raise computed.error
