"""The step that runs a user's own iterator, and the scope in which that runs."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch.utils.data as stock

from feedline.core.keys import derive, draw_seed
from feedline.core.stream import Chunks, Context, Cursor
from feedline.core.torch_private import WorkerInfo, set_worker_info
from feedline.datapipes._items import chunks_of, copied
from feedline.datapipes._plannable import Plannable, is_custom
from feedline.datapipes._steps.basic import Shuffle, has_shard_point
from feedline.datapipes._steps.lazy import END, by_chunks, lazily, within
from feedline.datapipes._steps.mixing import Sampled
from feedline.datapipes._steps.ops import draws_for, enclosing
from feedline.datapipes._types import T
from feedline.streams.identity import StepIdentity
from feedline.streams.plan import Part, Plan, Stride, agreed
from feedline.streams.replay import replayed
from feedline.streams.steps import in_lap, key_of

if TYPE_CHECKING:
    from feedline.datapipes._setting import Setting

_WHOLE = Part(0, 1, of_ranks=False)


class _Scope:
    """Entered whenever a user's iterator makes an item, so that the pipes which it iterates join this pass.

    If we divide its items among the workers, it must not divide them again, and so it is not shown the worker.
    """

    def __init__(self, plan: UserIterator, context: Context, read: Callable[[Plan, Context], Iterator[object]]) -> None:
        self._plan, self._context, self._read = plan, context, read
        self._opened = Counter[Hashable]()  # How often each pipe has been iterated. Each time is a new lap.
        self._draws = plan.draws(context)

    def __enter__(self) -> None:
        self._worker = stock.get_worker_info()
        self._token = enclosing.set(self)
        if self._plan.hides_worker:
            set_worker_info(None)
        self._draws.__enter__()

    def __exit__(self, *_: object) -> None:
        self._draws.__exit__(None, None, None)
        set_worker_info(self._worker)
        enclosing.reset(self._token)

    def items(self, pipe: Plannable, natively: bool) -> Iterator[object]:
        plan = self._plan.setting.but(running=True).plan(pipe, natively and is_custom(pipe))
        # A pipe that is made along the way has another id each time, so it is known by its steps.
        which = id(pipe) if id(pipe) in self._plan.held else tuple(step.describe() for step in plan.walk())
        lap = self._opened[which]
        self._opened[which] += 1
        context = in_lap(self._context, lap)
        if self._plan.setting.user.unseeded and shuffles(plan):
            context = dataclasses.replace(context, shuffle_seed=draw_seed())
        return _outside_scope(self._read(plan, context), self._worker)


def _outside_scope(items: Iterator[T], worker: WorkerInfo | None) -> Iterator[T]:
    """The input of a user's pipe. Its functions see the worker, and any pipe that they iterate is a pass by itself."""
    while True:
        token, hidden = enclosing.set(None), stock.get_worker_info()
        set_worker_info(worker)
        try:
            item = next(items, END)
        finally:
            set_worker_info(hidden)
            enclosing.reset(token)
        if item is END:
            return
        yield item


def _unchanged(items: Iterator[T], name: str) -> Iterator[T]:
    """Refuse an object that is changed and yielded again, if we cannot copy it.

    Items wait in a chunk, where all of them would then show that object's last values.
    """
    previous, fields = None, None
    for item in items:
        now = dict(vars(item)) if hasattr(item, "__dict__") else None
        if item is previous and now and fields and any(fields.get(key) is not value for key, value in now.items()):
            raise RuntimeError(
                f"{name} changes one {type(item).__name__} and yields it again, but the loader reads ahead. "
                "Yield a new object each time, or a dict or a dataclass."
            )
        previous, fields = item, now
        yield item


class Conduct(NamedTuple):
    """What the code of a user's iterable was found to do."""

    number: int | None = None  # Tells it from the others in the chain. None if a user's pipe has made it along the way.
    keeps_state: bool = False
    shards_itself: bool = False  # Whether it asks which of how many workers it is in.


@dataclass(frozen=True, eq=False)
class UserIterator(Plan):
    """A user's iterator. It runs in this process, and resumes by replay."""

    name: str  # That of the user's class.
    start: Callable[[], Iterable[object]]
    setting: Setting
    conduct: Conduct
    held: tuple[int, ...] = ()  # The ids of the pipes that it holds.
    seed_it: Callable[[int], object] | None = None
    shard_it: Callable[[int, int], object] | None = None  # Its `apply_sharding`, if it divides its items when told to.
    part: Part = _WHOLE  # The share of one of torch's workers, if the iterator picks that share by itself.

    decides_rows = True

    @property
    def inputs(self) -> tuple[Plan, ...]:
        return tuple(self.setting.given[number] for number in self.held)

    @property
    def keeps_state(self) -> bool:
        return self.conduct.keeps_state

    @property
    def divides(self) -> bool:
        return self.shard_it is not None and not self.setting.plain

    @property
    def hides_worker(self) -> bool:
        return self.setting.workers > 1 and self.part is _WHOLE

    def identity(self) -> StepIdentity:
        return StepIdentity("user_iterator", name=self.name)

    def describe(self) -> str:
        return f"{self.name}, called as written"

    def split(self, part: Part) -> Plan:
        if self.divides or (self.conduct.shards_itself and not has_shard_point(self)):
            return dataclasses.replace(self, part=part)
        if not self.held or not all(map(has_shard_point, self.inputs)):
            return Stride(self, part)
        divided = {number: self.setting.given[number].split(part._replace(run=1)) for number in self.held}
        return dataclasses.replace(self, setting=self.setting.but(given={**self.setting.given, **divided}))

    def _key(self, context: Context) -> str:
        """Tells this use of the iterable from others in the same pass."""
        return f"{self.conduct.number} {key_of(self, dataclasses.replace(context, lap=()))}"

    def draws(self, context: Context) -> AbstractContextManager[None]:
        """The scope that gives it its random generators."""
        if not (self.setting.user.lends and context.seeds) or self.setting.must_agree:
            return draws_for(context, key_of(self, context))
        if self.conduct.number is None:  # It runs inside the scope of the pipe that has made it.
            return contextlib.nullcontext()
        return self.setting.user.borrow(self._key(context), context.lap)

    def _made(self, context: Context) -> Iterator[object]:
        rank, world = (self.setting.rank, self.setting.world) if self.setting.world > 1 else (0, 1)
        if self.divides and self.shard_it is not None:
            self.shard_it(self.part.total * world, self.part.number * world + rank)
        if self.seed_it is not None:
            self.seed_it(derive(context.shuffle_seed, *context.lap, self.name))
        # This calls `__iter__` once, and asks nothing but `__next__` of its result, which may refill one buffer.
        items = (copied(item) for item in self.start())
        first = list(itertools.islice(items, 1))
        if self.conduct.number is not None and not context.lap:
            self.setting.user.check_first(self._key(context), first, self.name)
        yield from first
        yield from items

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        chunks = chunks_of(_unchanged(self._made(context), self.name))
        return replayed(chunks, _Scope(self, context, by_chunks), cursor, self.name)

    def items(self, context: Context) -> Iterator[object]:
        if self.conduct.shards_itself and self.part is not _WHOLE:  # It counts on every worker having the same items.
            context = dataclasses.replace(agreed(self, context), seeds=True)
        return within(_Scope(self, context, lazily), self._made(context))


def shuffles(plan: Plan) -> bool:
    """Whether a step takes the seed of the pass. A user's pipe may also make such steps as it goes."""
    return any(isinstance(step, Shuffle | Sampled) or getattr(step, "seed_it", None) for step in plan.walk())
