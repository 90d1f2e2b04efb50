"""How a pipe becomes a plan, and how it runs outside our loader.

torch's loader looks through a graph of pipes for methods that take its seed, its `shuffle=` and the worker's place.
A pipe of ours hides its inputs from that search, and takes all three for the whole chain.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, TypeVar

import torch
import torch.utils.data as stock
from torch.utils.data import graph_settings
from torch.utils.data.graph import traverse_dps

from feedline.core.host import joined_ranks, refuse_second_split
from feedline.core.keys import derive, draw_seed
from feedline.core.rank_sync import RankSync
from feedline.core.stream import Chunks, Context, Cursor
from feedline.core.torch_private import set_worker_info
from feedline.core.user_code.effects import effects_of, effects_of_iterable
from feedline.datapipes._items import chunks_of, copied
from feedline.datapipes._lazy import END, by_chunks, lazily, seeded, within
from feedline.datapipes._mixing import Sampled
from feedline.datapipes._portable import Portable
from feedline.datapipes._stage import NO_HABITS, Habits, Op, draws_for, enclosing, then
from feedline.datapipes._stateful_loader import offer_state, stateful_pass
from feedline.datapipes._steps import Shuffle, has_mark
from feedline.datapipes._user_code import UserCode
from feedline.streams.plan import Local, Part, Plan, Stride, agreed
from feedline.streams.replay import replayed
from feedline.streams.steps import in_lap, key_of

_MOST_INPUTS = 10_000  # A longer list is taken for data.
_WHOLE = Part(0, 1, of_ranks=False)
_running: set[int] = set()  # The ids of the users' pipes that are being iterated.


F = TypeVar("F")


@dataclass(frozen=True)
class Setting:
    """What a plan depends on, apart from its pipe."""

    shuffle: bool | None = None
    rank: int = 0
    world: int = 1  # The ranks that a `sharding_filter` is to divide the items among.
    workers: int = 0
    divided: bool = False  # Whether other processes make the same plan, to take other parts of it.
    filtered: bool = False  # Whether a `sharding_filter` follows.
    frozen: bool = False  # Whether a later step needs the same items in every pass.
    cached: bool = False  # Whether a later step keeps the items, and may have to make some of them again.
    abreast: bool = False  # Whether a later step reads several inputs side by side.
    running: bool = False  # Whether the pass has begun, and a user's pipe asks for the plan.
    plain: bool = False  # Asks for the plan of version 0.1, which took no function to keep state.
    given: Mapping[int, Plan] = field(default_factory=dict)  # Plans that are made already, by their pipes' ids.
    branches: dict[Any, set[int]] = field(default_factory=dict)  # Those that have been planned, by their hubs.
    user: UserCode = field(default_factory=UserCode)
    _numbers: dict[int, tuple[int, Any]] = field(default_factory=dict)

    def examine(self, function: F, *upstream: Plan) -> tuple[F, Habits]:
        """The function to call in this pass, and how its step must treat it.

        In torch, a function before a `sharding_filter` gets all the items, so there it takes only the chance of a
        state to keep it in order. After the filter each of torch's workers has its own state, and so has each of ours.
        """
        if self.plain or function is None:
            return function, NO_HABITS
        effects = effects_of(function)
        keeps_state = self.user.note(effects)
        per_worker = self.workers > 1 and not self.filtered and any(map(has_mark, upstream))
        in_order = (keeps_state and not per_worker) or (self.filtered and effects.holds_objects)
        habits = Habits(
            keeps_state, in_order, keeps_state or effects.holds_arrays, effects.reads_settings, effects.may_draw
        )
        return self.user.for_this_pass(function) if keeps_state and in_order else function, habits

    @property
    def must_agree(self) -> bool:
        """Whether other ranks or passes take other parts of the very same items."""
        return self.frozen or self.cached or (self.filtered and self.divided)

    def but(self, **changes: Any) -> Setting:
        return dataclasses.replace(self, **changes)

    def apart(self) -> Setting:
        """For an input whose plan must be the same, whatever chain it is part of."""
        return self.but(shuffle=None, abreast=False, filtered=False, given={}, branches={}, _numbers={})

    def number(self, pipe: Any) -> int:
        """Tells the pipes of a chain apart, alike in every process."""
        # The pipe is held, so that its id stays its own.
        number, _ = self._numbers.setdefault(id(pipe), (len(self._numbers), pipe))
        return number

    def plan(self, source: Iterable[Any], natively: bool = False) -> Plan:
        """`natively` passes over a user's `__iter__`, for when that has called `super().__iter__()`."""
        if not isinstance(source, Pipe):
            return plan_iterable(source, self)
        if id(source) in self.given and not natively:
            return self.given[id(source)]
        told = source._told.get("set_shuffle")
        setting = self.but(shuffle=told) if self.shuffle is None and told is not None else self
        return source._plan(setting) if natively or not _is_custom(source) else _plan_custom(source, setting)


def inputs_of(pipe: Any) -> list[Pipe]:
    """The pipes among its attributes, or in their lists and dicts."""
    held = []
    for value in vars(pipe).values():
        if type(value) not in (list, tuple, dict):
            held.append(value)
        elif len(value) <= _MOST_INPUTS:
            held.extend(value)
            if type(value) is dict:
                held.extend(value.values())
    return [each for each in held if isinstance(each, Pipe)]


class _Scope:
    """Around a user's iterator. The pipes that it iterates join this pass. If we divide it, it sees no worker."""

    def __init__(self, plan: Opaque, context: Context, read: Callable[[Plan, Context], Iterator[Any]]) -> None:
        self._plan, self._context, self._read = plan, context, read
        self._opened = Counter[Any]()  # How often each pipe has been iterated. Each time is a new lap.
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

    def items(self, pipe: Pipe, natively: bool) -> Iterator[Any]:
        plan = self._plan.setting.but(running=True).plan(pipe, natively and _is_custom(pipe))
        # A pipe that is made along the way has another id each time, so it is known by its steps.
        which = id(pipe) if id(pipe) in self._plan.held else tuple(step.describe() for step in plan.walk())
        lap = self._opened[which]
        self._opened[which] += 1
        context = in_lap(self._context, lap)
        if self._plan.setting.user.unseeded and shuffles(plan):
            context = dataclasses.replace(context, entropy=draw_seed())
        return _outside_scope(self._read(plan, context), self._worker)


def _outside_scope(items: Iterator[Any], worker: Any) -> Iterator[Any]:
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


def _unchanged(items: Iterator[Any], name: str) -> Iterator[Any]:
    """For items that wait in a chunk. An object that we cannot copy would show only its last values there."""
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


@dataclass(frozen=True, eq=False)
class Opaque(Plan):
    """A user's iterator. It runs in this process, and resumes by replay."""

    name: str
    start: Callable[[], Iterable[Any]]
    setting: Setting
    held: tuple[int, ...] = ()  # The ids of the pipes that it holds.
    seed_it: Callable[[int], Any] | None = None
    shard_it: Callable[[int, int], Any] | None = None  # Its `apply_sharding`, if it divides its items when told to.
    number: int | None = None  # Of the iterable, unless a user's pipe has made it along the way.
    keeps_state: bool = False
    shards_itself: bool = False  # Whether it asks which of how many workers it is in.
    part: Part = _WHOLE  # Of torch's workers, if it takes that by itself.

    decides_rows = True

    @property
    def inputs(self) -> tuple[Plan, ...]:
        return tuple(self.setting.given[number] for number in self.held)

    @property
    def divides(self) -> bool:
        return self.shard_it is not None and not self.setting.plain

    @property
    def hides_worker(self) -> bool:
        return self.setting.workers > 1 and self.part is _WHOLE

    def describe(self) -> str:
        return f"{self.name}, called as written"

    def split(self, part: Part) -> Plan:
        if self.divides or (self.shards_itself and not has_mark(self)):
            return dataclasses.replace(self, part=part)
        if not self.held or not all(map(has_mark, self.inputs)):
            return Stride(self, part)
        divided = {number: self.setting.given[number].split(part._replace(run=1)) for number in self.held}
        return dataclasses.replace(self, setting=self.setting.but(given={**self.setting.given, **divided}))

    def _key(self, context: Context) -> str:
        """Tells this use of the iterable from others in the same pass."""
        return f"{self.number} {key_of(self, dataclasses.replace(context, lap=()))}"

    def draws(self, context: Context) -> AbstractContextManager[Any]:
        """The scope that gives it its random generators."""
        if not (self.setting.user.lends and context.seeds) or self.setting.must_agree:
            return draws_for(context, key_of(self, context))
        if self.number is None:  # It runs inside the scope of the pipe that has made it.
            return contextlib.nullcontext()
        return self.setting.user.borrow(self._key(context), context.lap)

    def _made(self, context: Context) -> Iterator[Any]:
        rank, world = (self.setting.rank, self.setting.world) if self.setting.world > 1 else (0, 1)
        if self.divides and self.shard_it is not None:
            self.shard_it(self.part.total * world, self.part.number * world + rank)
        if self.seed_it is not None:
            self.seed_it(derive(context.entropy, *context.lap, self.name))
        # This calls `__iter__` once, and asks nothing but `__next__` of its result, which may refill one buffer.
        items = (copied(item) for item in self.start())
        first = list(itertools.islice(items, 1))
        if self.number is not None and not context.lap:
            self.setting.user.check_first(self._key(context), first, self.name)
        yield from first
        yield from items

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        chunks = chunks_of(_unchanged(self._made(context), self.name))
        return replayed(chunks, _Scope(self, context, by_chunks), cursor, self.name)

    def items(self, context: Context) -> Iterator[Any]:
        if self.shards_itself and self.part is not _WHOLE:  # It counts on every worker having the same items.
            context = dataclasses.replace(agreed(self, context), seeds=True)
        return within(_Scope(self, context, lazily), self._made(context))


def _examined(source: Any, setting: Setting) -> tuple[Any, dict[str, Any]]:
    """An iterable or a pipe as this pass is to use it, and the fields of `Opaque` that say what its code does."""
    if setting.plain:
        return source, {}
    effects = effects_of_iterable(source)
    keeps_state = setting.user.note(effects)
    shards_itself = {"get_worker_info", "num_workers"} <= effects.names
    twin = setting.user.for_this_pass(source) if keeps_state else source
    if isinstance(source, Pipe):  # Its inputs are planned already, and are known by their ids.
        vars(twin).update({name: value for name, value in vars(source).items() if isinstance(value, Pipe)})
    number = None if setting.running else setting.user.number(source)
    return twin, {"number": number, "keeps_state": keeps_state, "shards_itself": shards_itself}


def plan_iterable(source: Iterable[Any], setting: Setting, copy: Callable[[Any], Any] = lambda same: same) -> Opaque:
    """Anything but a pipe of ours. The pipes of torch's are told all that its loader would tell them."""
    name, (twin, fields) = type(source).__name__, _examined(source, setting)
    if isinstance(source, stock.IterDataPipe) and not setting.plain:
        graph_settings.apply_shuffle_settings(twin, setting.shuffle)
        fields["seed_it"] = lambda seed: graph_settings.apply_random_seed(twin, torch.Generator().manual_seed(seed))
        if any(hasattr(each, "apply_sharding") for each in graph_settings.get_all_graph_pipes(traverse_dps(twin))):
            fields["shard_it"] = functools.partial(graph_settings.apply_sharding, twin)
    return Opaque(name, lambda: copy(twin), setting, **fields)


def _is_custom(pipe: Pipe) -> bool:
    return hasattr(type(pipe).__iter__, "own")


def _own(pipe: Any, name: str) -> Any:
    """The user's own method of this name, if the class has one."""
    own = getattr(getattr(type(pipe), name), "own", None)
    return own and functools.partial(own, pipe)


def _run_on(pipe: Pipe, attribute: str, items: Iterator[Any]) -> Iterator[Any]:
    twin = pipe.__copy__()
    setattr(twin, attribute, items)
    return map(copied, _own(twin, "__iter__")())  # It may fill one buffer again and again.


def _start(pipe: Pipe) -> Iterator[Any]:
    """A pipe may keep its running state on itself, so a second iteration at one time runs on a copy."""
    pipe = pipe.__copy__() if id(pipe) in _running else pipe
    _running.add(id(pipe))
    try:
        yield from _own(pipe, "__iter__")()
    finally:
        _running.remove(id(pipe))


def _plan_itemwise(pipe: Pipe, setting: Setting) -> Plan:
    name = type(pipe).__name__
    attributes = [attribute for attribute, value in vars(pipe).items() if isinstance(value, Pipe)]
    if len(attributes) != 1:
        raise TypeError(f"{name} is itemwise, so exactly one of its attributes must be a pipe.")
    bare = pipe.__copy__()  # It goes to the workers, and its input does not.
    source = vars(bare).pop(attributes[0])
    return then(setting.plan(source), Op(name, functools.partial(_run_on, bare, attributes[0]), group=None))


def _plan_custom(pipe: Pipe, setting: Setting) -> Plan:
    if pipe.itemwise:
        return _plan_itemwise(pipe, setting)
    held = inputs_of(pipe)
    if setting.shuffle is not None and (switch := _own(pipe, "set_shuffle")):
        switch(setting.shuffle)
    setting = setting.but(abreast=setting.abreast or len(held) > 1)
    divides = _own(pipe, "apply_sharding") is not None and not setting.plain
    for_inputs = setting.but(world=1, filtered=True) if divides else setting
    given = {id(each): for_inputs.plan(each) for each in held}
    setting = setting.but(given={**setting.given, **given})
    twin, fields = _examined(pipe, setting)
    fields |= {"seed_it": _own(twin, "set_seed"), "shard_it": _own(twin, "apply_sharding")}
    return Opaque(type(pipe).__name__, functools.partial(_start, twin), setting, tuple(given), **fields)


@dataclass(frozen=True, eq=False)
class Synced(Local):
    """Asks whoever delivers the items to stop with the first rank that runs out."""

    rank_sync: RankSync

    def describe(self) -> str:
        return "fullsync"

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        return self.upstream.open(context, cursor)

    def items(self, context: Context) -> Iterator[Any]:
        return lazily(self.upstream, context)


def rank_sync_of(plan: Plan) -> RankSync | None:
    return next((step.rank_sync for step in plan.walk() if isinstance(step, Synced)), None)


def _together(items: Iterator[Any], rank_sync: RankSync) -> Iterator[Any]:
    for item in items:
        if not rank_sync.all(True):
            return
        yield item
    rank_sync.all(False)


def _given_seed(pipe: Pipe) -> int | None:
    """One that `set_seed` has left anywhere in the chain. It serves for one pass."""
    own = pipe._told.get("set_seed")
    seeds = [own, *map(_given_seed, inputs_of(pipe))]
    if own is not None:
        pipe._tell("set_seed", None)
    return next((seed for seed in seeds if seed is not None), None)


def shuffles(plan: Plan) -> bool:
    """Whether a step takes the seed of the pass. A user's pipe may also make such steps as it goes."""
    return any(isinstance(step, Shuffle | Sampled) or getattr(step, "seed_it", None) for step in plan.walk())


def _plan_here(pipe: Pipe, natively: bool, user: UserCode) -> Plan:
    """The plan for this process, which torch's loader has told its place among the workers of all ranks."""
    info, place = stock.get_worker_info(), pipe._told.get("apply_sharding")
    total, number = place or (1, 0)
    workers = info.num_workers if info is not None and place else 1
    world = max(total // workers, 1)
    worker, rank = divmod(number, world)
    setting = Setting(rank=rank, world=world, workers=workers, divided=total > 1, user=user)
    plan = setting.plan(pipe, natively)
    if world > 1 and has_mark(plan):
        refuse_second_split("sharding_filter")
    return plan.split(Part(worker, workers, of_ranks=False)) if workers > 1 else plan


def _context_here(pipe: Pipe, plan: Plan, seed: int) -> Context:
    """User code has the process's own generators, except where several processes must agree on its items.

    Workers that agree only among themselves go by their loader's seed, which differs between ranks if torch's does.
    """
    info, common = stock.get_worker_info(), seed
    total, number = pipe._told.get("apply_sharding") or (1, 0)
    if info is not None and total > info.num_workers and not has_mark(plan):
        common = derive(seed, info.seed - info.id)
    return Context(entropy=seed, key=derive(common, number), common=common, seeds=False)


def iterate(pipe: Pipe, natively: bool = False) -> Iterator[Any]:
    """One pass, by itself or in a loader of torch's."""
    plan = _plan_here(pipe, natively, user := UserCode())
    rank_sync = rank_sync_of(plan) if joined_ranks()[1] > 1 else None
    if rank_sync is not None and stock.get_worker_info() is not None:
        raise RuntimeError("fullsync cannot run in a worker of torch's. Use feedline.DataLoader, or num_workers=0.")
    if (seed := _given_seed(pipe)) is None:
        user.unseeded = not shuffles(plan)  # Such a pipe leaves torch's generator alone.
        seed = 0 if user.unseeded else draw_seed()

    def run(seed: int) -> Iterator[Any]:
        items = lazily(plan, _context_here(pipe, plan, seed))
        yield from items if rank_sync is None else _together(items, rank_sync)

    return stateful_pass(pipe, run, seed)


def iterate_alike(pipe: Pipe) -> Iterator[Any]:
    """One pass that is the same in every process."""
    return seeded(Setting(frozen=True).plan(pipe), Context(key=derive(0, 0, 0), seeds=False))


def _iterate_own(pipe: Pipe, own: Any) -> Any:
    if (scope := enclosing.get()) is not None:
        return scope.items(pipe, natively=False)
    return iterate(pipe) if pipe._told else own(pipe)


def _guarded_iter(own: Any) -> Any:
    """A user's `__iter__`, which runs as a plan inside another pass or under torch's loader, and else as written."""

    @functools.wraps(own)
    def guarded(self: Pipe) -> Any:
        return _iterate_own(self, own) if type(self).__iter__ is guarded else own(self)  # Else a subclass calls it.

    return guarded


def _noting(name: str, own: Any) -> Any:
    """A user's `set_seed` or `set_shuffle`, whose value the rest of the chain needs too."""

    @functools.wraps(own)
    def noting(self: Pipe, value: Any = True, *args: Any, **kwargs: Any) -> Any:
        self._tell(name, value)
        return own(self, value, *args, **kwargs)

    return noting


def _deferred(own: Any) -> Any:
    """A user's `apply_sharding`. The plan calls it, since only that knows whether a later step divides the items."""

    def deferred(self: Pipe, num_of_instances: int, instance_id: int) -> None:
        if type(self).apply_sharding is not deferred:  # A subclass has called it.
            own(self, num_of_instances, instance_id)
        else:
            Pipe.apply_sharding(self, num_of_instances, instance_id)

    return deferred


def _itself(self: Any) -> Iterator[Any]:
    self.reset()
    while (item := next(self, END)) is not END:
        yield item


_WRAPPERS = {"__iter__": _guarded_iter, "apply_sharding": _deferred}


class Pipe(Portable):
    """The part of `IterDataPipe` that runs it. It stands apart from torch's class, which would wrap `__iter__`."""

    itemwise: ClassVar[bool] = False
    _told: Mapping[str, Any] = {}  # By the methods that torch's loader calls.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if hasattr(cls, "__next__") and cls.__iter__ is Pipe.__iter__:  # As in torch, such a pipe is its own iterator.
            cls.__iter__ = _itself  # type: ignore[method-assign]
        for name in vars(cls).keys() & {"__iter__", "set_seed", "set_shuffle", "apply_sharding"}:
            own = vars(cls)[name]
            wrapper = _WRAPPERS.get(name, functools.partial(_noting, name))(own)
            wrapper.own = own
            setattr(cls, name, wrapper)

    def _plan(self, setting: Setting) -> Plan:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__.")

    def __iter__(self) -> Iterator[Any]:
        scope = enclosing.get()
        return iterate(self, natively=True) if scope is None else scope.items(self, natively=True)

    def __repr__(self) -> str:
        inputs = list(map(repr, inputs_of(self)))
        if len(inputs) > 1:
            inputs = [f"({', '.join(inputs)})"]
        return " > ".join([*inputs, type(self).__name__.lstrip("_")])

    __str__ = __repr__

    def _tell(self, name: str, value: Any) -> Self:
        self._told = {**self._told, name: value}
        return self

    def set_seed(self, seed: int) -> Self:
        """Seed the next pass's shuffles. A loader does this in every epoch."""
        return self._tell("set_seed", seed)

    def set_shuffle(self, shuffle: bool = True) -> Self:
        """Switch the shuffles up to here on or off, as a loader's `shuffle=` does."""
        if shuffle and not any(isinstance(step, Shuffle | Opaque) for step in Setting(shuffle=True).plan(self).walk()):
            warnings.warn("shuffle=True only switches a pipe's .shuffle() on, and this one has none.", stacklevel=2)
        return self._tell("set_shuffle", shuffle)

    def apply_sharding(self, num_of_instances: int, instance_id: int) -> None:
        """For torch's loader, which counts the workers of all ranks."""
        self._tell("apply_sharding", (num_of_instances, instance_id))
        offer_state(self)
