"""`fork` and `demux`: several pipes that share one pass over their input, through a buffer."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from feedline.core.keys import derive
from feedline.core.stream import Chunks, Context, Cursor, Position, Reader, run_inline
from feedline.datapipes._items import CHUNK_BYTES, Items
from feedline.datapipes._steps.lazy import END, keeps_state, lazily
from feedline.execution.executor import size_of
from feedline.streams.identity import StepIdentity
from feedline.streams.plan import Plan, Step, Stride

_CHUNK_ITEMS = 128
# Later steps read ahead, which must not fill the user's buffer. Branches that run side by side get this much more.
_READ_AHEAD = 16_384

# An item, its chunk's cursor, its place in that, and whether it is fleeting. A NamedTuple is too slow to make per item.
_Entry = tuple[object, Cursor, int, bool]


def _ends_fleeting(entries: Sequence[_Entry]) -> bool:
    *_, fleeting = entries[-1]
    return fleeting


class Seeds(NamedTuple):
    """The fields of a context that decide the items of a pass. A state holds them as a list."""

    epoch: int
    shuffle_seed: int
    key: int
    common: int
    lap: list[int]

    @classmethod
    def of(cls, context: Context) -> Seeds:
        return cls(context.epoch, context.shuffle_seed, context.key, context.common, list(context.lap))

    def given_to(self, context: Context) -> Context:
        return dataclasses.replace(context, **self._asdict())


@dataclass(eq=False)
class Hub:
    """What the branches have in common. For `demux`, the input's items are pairs of a branch's number and an item."""

    name: Literal["fork", "demux"]
    count: int
    buffer_size: int
    copy: Callable[[object], object] | None = None
    running: _Pass | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"running": None}

    def join(self, branch: Branch, context: Context, kind: type[_Pass]) -> _Pass:
        """A new pass begins if this branch has been in the last, or one of its own plan has under other seeds."""
        last = self.running
        stale = last is not None and last.joined & branch.chain and last.seeds != Seeds.of(context)
        if last is None or stale or branch.number in last.joined:
            last = self.running = kind(self, branch.upstream, context, range(self.count))
        last.joined.add(branch.number)
        return last


class _Pass:
    """One reading of the input, with a queue for each of the branches that it serves."""

    def __init__(
        self, hub: Hub, upstream: Plan, context: Context, numbers: Iterable[int], position: Position | None = None
    ) -> None:
        self.hub = hub
        self.seeds = Seeds.of(context)
        self.queues: dict[int, deque[_Entry]] = {number: deque() for number in numbers}
        self.joined: set[int] = set()
        self._reader = self._open(upstream, context, position)

    def _open(self, upstream: Plan, context: Context, position: Position | None) -> Any:
        return Reader(upstream, context, position)

    def disband(self) -> None:
        """Branches that have not begun are to read the input by themselves."""
        self.queues = {number: queue for number, queue in self.queues.items() if number in self.joined}

    def leave(self, number: int) -> None:
        self.queues.pop(number, None)
        if not self.queues:
            self._reader = None  # The hub outlives the pass, and must not keep its files, threads and workers.

    def spare(self, number: int, abreast: bool) -> int:
        """How many more items may wait for the other branches. It is negative once the buffer has overflowed."""
        if self.hub.buffer_size < 0:
            return sys.maxsize
        lengths = [len(queue) for other, queue in self.queues.items() if other != number]
        waiting = max(lengths, default=0) if self.hub.name == "fork" else sum(lengths)  # A fork's queues share items.
        slack = _READ_AHEAD if abreast or self.queues.keys() <= self.joined else 0
        return self.hub.buffer_size + slack - waiting

    def advance(self, most: int) -> bool:
        """Hand out up to `most` more items, if there are any. Each goes with its position."""
        count = min(self._reader.available(), most)
        if not count:
            return False
        cursor, skip = self._reader.position
        chunk = self._reader.read(count)
        if self.hub.name == "fork":
            entries = [(item, cursor, place, chunk.fleeting) for place, item in enumerate(chunk, skip)]
            for queue in self.queues.values():
                queue.extend(entries)
        else:
            for place, (number, item) in enumerate(chunk, skip):
                if number in self.queues:
                    self.queues[number].append((item, cursor, place, chunk.fleeting))
        return True


class _LazyPass(_Pass):
    """It reads one item at a time. A position is then the number of items from the start."""

    def _open(self, upstream: Plan, context: Context, position: Position | None) -> Any:
        return enumerate(lazily(upstream, context))

    def advance(self, most: int) -> bool:
        place, item = next(self._reader, (0, END))
        if item is END:
            return False
        if self.hub.name == "fork":
            for queue in self.queues.values():
                queue.append((item, None, place, False))
        elif item[0] in self.queues:
            self.queues[item[0]].append((item[1], None, place, False))
        return True


@dataclass(frozen=True, eq=False)
class Branch(Step):
    """A cursor holds the pass's seeds and a position in the input. After a resume, each branch reads by itself."""

    hub: Hub
    number: int
    abreast: bool
    chain: set[int]  # The hub's branches that are in the same plan.
    rank: int
    divided: bool  # Whether other processes make the same branches, and so must sort the items alike.
    joined: dict[str, Seeds]  # For a replay, the seeds that the branches of this plan were read under, by `label`.
    label: str

    def identity(self) -> StepIdentity:
        return StepIdentity(self.hub.name, branch=self.number, count=self.hub.count)

    def describe(self) -> str:
        return f"{self.hub.name}, branch {self.number} of {self.hub.count}"

    def _entries(self, running: _Pass, room: int) -> list[_Entry]:
        """Up to `room` of them. It raises only if the buffer overflows before there is one."""
        queue = running.queues[self.number]
        while len(queue) < room:
            spare = running.spare(self.number, self.abreast)
            if queue and (spare <= 0 or _ends_fleeting(queue)):
                break
            if not running.advance(max(min(spare, room - len(queue)), 1)):
                break
            if spare <= 0 and running.spare(self.number, self.abreast) < 0:
                raise BufferError(
                    f"The buffer of {self.hub.name} has overflowed: more than {self.hub.buffer_size} items wait for "
                    "another branch. Read the branches side by side, or raise buffer_size (-1 has no limit)."
                )
        return [queue.popleft() for _ in range(min(room, len(queue)))]

    def _keyed(self, context: Context) -> Context:
        """The key must not depend on which branch comes first. Ranks that divide the items later must agree on them."""
        steps = list(self.walk())
        alike = any(step.decides_rows for step in steps) and not any(isinstance(step, Stride) for step in steps)
        return dataclasses.replace(context, key=derive(context.common, len(steps), 0 if alike else self.rank))

    def _begin(self, context: Context, cursor: Cursor, kind: type[_Pass] = _Pass) -> tuple[_Pass, Seeds]:
        """The pass to read from, and its seeds. It is the shared one if that still holds this branch's items."""
        if cursor is not None:
            seeds, position = Seeds(*cursor[0]), cursor[1]
        elif context.shares:
            if not context.lap and self.label in self.joined:
                context = self.joined[self.label].given_to(context)
            shared = self.hub.join(self, context, kind)
            if not context.lap:
                self.joined[self.label] = shared.seeds
            if self.number in shared.queues:
                return shared, shared.seeds
            seeds, position = shared.seeds, None
        else:
            seeds, position = Seeds.of(context), None
        alone = dataclasses.replace(seeds.given_to(context), shares=False)
        return kind(self.hub, self.upstream, alone, [self.number], position), seeds

    @contextlib.contextmanager
    def _reading(self, running: _Pass, context: Context) -> Iterator[None]:
        """However the reading ends, the pass stops keeping items for this branch."""
        try:
            yield
        except BaseException:
            if context.run is not run_inline:  # The workers that serve this pass may be ending.
                running.disband()
            raise
        finally:
            running.leave(self.number)

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        running, seeds = self._begin(self._keyed(context), cursor)
        copy = self.hub.copy
        room = 1
        with self._reading(running, context):
            while entries := self._entries(running, room):
                items = [item if copy is None else copy(item) for item, _, _, _ in entries]
                _, start, place, _ = entries[0]
                yield Items(items, _ends_fleeting(entries)), [list(seeds), [start, place]]
                room = min(4 * room, _CHUNK_ITEMS, CHUNK_BYTES // (size_of(items[0]) + 1) + 1)

    def items(self, context: Context) -> Iterator[object]:
        context = self._keyed(context)
        if self.divided and any(step.decides_rows for step in self.walk()):
            context = dataclasses.replace(context, seeds=True)
        by_chunks = context.seeds and not keeps_state(self)  # Seeding each item would be slow.
        running, _ = self._begin(context, None, _Pass if by_chunks else _LazyPass)
        queue, copy = running.queues[self.number], self.hub.copy
        with self._reading(running, context):
            while entries := [queue.popleft()] if queue else self._entries(running, 1):
                item = entries[0][0]
                yield item if copy is None else copy(item)
