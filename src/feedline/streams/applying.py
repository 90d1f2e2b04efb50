"""The step that runs a user's function on units of rows."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

from feedline.core import timing
from feedline.core.stream import C, Chunks, Context, Cursor, Position, Reader, run_inline
from feedline.core.user_code.effects import Effects
from feedline.execution.pickling import PackedError
from feedline.streams.draws import FollowingUser, UnitDraws
from feedline.streams.identity import StepIdentity
from feedline.streams.plan import Local, Plan, Shuffling
from feedline.streams.steps import Seeded, key_of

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
    def name(self) -> str:
        """What messages and statistics call it."""

    @property
    def rowwise(self) -> bool:
        """Whether it treats each row by itself."""

    @property
    def keeps_count(self) -> bool:
        """Whether it gives exactly one row for each row that it gets."""

    @property
    def sees_indices(self) -> bool:
        """Whether it is told the numbers of its rows."""

    @property
    def call_rows(self) -> int:
        """The number of rows that one call gets."""

    @property
    def least_rows(self) -> int:
        """The fewest rows that it is worth running on."""

    def identity(self) -> StepIdentity: ...

    def unit(self, index: int, sample: C) -> int:
        """How many rows to give it from row `index` on. `sample` is a chunk of them."""

    def compute(self, chunk: C, index: int) -> Computed[V]:
        """Run it on a chunk that begins at row `index`. This may be in another process, so it returns no more than it
        must.
        """

    def merge(self, chunk: C, value: V) -> C:
        """The chunk that results from `chunk` and what `compute` has made of it."""

    def shape(self, value: V) -> int | None:
        """A checksum of which rows it has given, or None if those are always the ones that it got."""


class _UnitCursor(NamedTuple):
    """The chunk is made of the rows from `start` to `stop` of the unit that begins at `position`."""

    position: Position | None = None
    first_row: int = 0
    start: int = 0
    stop: int | None = None
    shape: int | None = None


def note_shift(step: Plan[C], context: Context) -> None:
    """Deal with a resumed step that has given other rows than it did, so that the count of used rows cannot be trusted.

    Where it is safe, the whole chunk is given again. Otherwise this raises.
    """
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
    """Runs a function on *units* of consecutive rows.

    The bounds and the seed of a unit depend only on the number of its first row, so workers change nothing but the
    speed.
    """

    runs: Seeded[Function[C, V]]
    ordered: bool  # Whether shuffles and splits are kept from changing what a function that minds it is given.

    @property
    def function(self) -> Function[C, V]:
        return self.runs.function

    @property
    def work(self) -> Seeded[Function[C, V]]:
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
        """A shuffle may get ahead of a function that takes one row and its index, if there are several shards.

        Once shards change places, an index is not the number of a row in the data anyway. It is enough that no two rows
        share one.
        """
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

    def _jobs(
        self, reader: Reader[C], key: int, index: int
    ) -> Iterator[tuple[tuple[C, int, int | None], tuple[C, _UnitCursor]]]:
        while reader.available():
            place = _UnitCursor(reader.position, index)
            chunk = self._read(reader, self.function.unit(index, reader.at_hand))
            yield (chunk, index, key), (chunk, place)
            index += len(chunk)

    def _read(self, reader: Reader[C], count: int) -> C:
        """Read `count` rows. If the input fails, first return the rows of the calls that are complete."""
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
