"""How a pipe becomes a plan, and how it runs outside our loader.

torch's loader looks through a graph of pipes for methods that take its seed, its `shuffle=` and the worker's place.
A pipe of ours hides its inputs from that search, and takes all three for the whole chain.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import cloudpickle
import torch.utils.data as stock

from feedline.core.host import joined_ranks, refuse_second_split
from feedline.core.keys import derive, draw_seed
from feedline.core.quorum import Quorum
from feedline.core.stream import Chunks, Context, Cursor
from feedline.core.torch_private import set_worker_info
from feedline.datapipes._items import chunks_of, copied
from feedline.datapipes._stage import Op, draws_for, enclosing, then
from feedline.datapipes._steps import Shuffle, has_mark
from feedline.streams.joins import Mix
from feedline.streams.plan import Local, Part, Plan, Stride
from feedline.streams.replay import replayed
from feedline.streams.steps import in_lap, key_of

_MOST_INPUTS = 10_000  # A longer list is taken for data.
_running: set[int] = set()  # The ids of the users' pipes that are being iterated.


class _ByValue:
    def __init__(self, function: Any) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return cloudpickle.loads, (cloudpickle.dumps(self._function),)


class Portable:
    """Pickles with its lambdas, and is a leaf to torch's search."""

    def __getstate__(self) -> dict[str, Any]:
        if stock.IterDataPipe.getstate_hook is not None:
            return {}
        return {name: _ByValue(value) if callable(value) else value for name, value in vars(self).items()}

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


@dataclass(frozen=True)
class Setting:
    """What a plan depends on, apart from its pipe."""

    shuffle: bool | None = None
    rank: int = 0
    world: int = 1  # The ranks that a `sharding_filter` is to divide the items among.
    divided: bool = False  # Whether other processes make the same plan, to take other parts of it.
    abreast: bool = False  # Whether a later step reads several inputs side by side.
    given: Mapping[int, Plan] = field(default_factory=dict)  # Plans that are made already, by their pipes' ids.
    branches: dict[Any, set[int]] = field(default_factory=dict)  # Those that have been planned, by their hubs.
    _numbers: dict[int, tuple[int, Any]] = field(default_factory=dict)

    def but(self, **changes: Any) -> Setting:
        return dataclasses.replace(self, **changes)

    def number(self, pipe: Any) -> int:
        """Tells the pipes of a chain apart, alike in every process."""
        # The pipe is held, so that its id stays its own.
        number, _ = self._numbers.setdefault(id(pipe), (len(self._numbers), pipe))
        return number

    def plan(self, source: Iterable[Any], natively: bool = False) -> Plan:
        """`natively` passes over a user's `__iter__`, for when that has called `super().__iter__()`."""
        if not isinstance(source, Pipe):
            return Opaque(type(source).__name__, functools.partial(iter, source), self)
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
    """Around a user's iterator. It sees no worker, since we divide its items, and its inputs run in this pass."""

    def __init__(self, plan: Opaque, context: Context) -> None:
        self._plan, self._context = plan, context
        self._opened = Counter[Any]()  # How often each pipe has been iterated. Each time is a new lap.
        self._draws = draws_for(context, key_of(plan, context))

    def __enter__(self) -> None:
        self._worker = stock.get_worker_info()
        self._token = enclosing.set(self)
        set_worker_info(None)
        self._draws.__enter__()

    def __exit__(self, *_: object) -> None:
        self._draws.__exit__(None, None, None)
        set_worker_info(self._worker)
        enclosing.reset(self._token)

    def items(self, pipe: Pipe, natively: bool) -> Iterator[Any]:
        plan = self._plan.setting.plan(pipe, natively and _is_custom(pipe))
        # A pipe that is made along the way has another id each time, so it is known by its steps.
        which = id(pipe) if id(pipe) in self._plan.held else tuple(step.describe() for step in plan.walk())
        lap = self._opened[which]
        self._opened[which] += 1
        return _items(plan, in_lap(self._context, lap))


@dataclass(frozen=True, eq=False)
class Opaque(Plan):
    """A user's iterator. It runs in this process, and resumes by replay."""

    name: str
    start: Callable[[], Iterator[Any]]
    setting: Setting
    of_pipe: bool = False  # Whether it is a user's pipe, which may make shuffling pipes as it goes.
    held: tuple[int, ...] = ()  # The ids of the pipes that it holds.
    seed_it: Callable[[int], Any] | None = None

    decides_rows = True

    @property
    def inputs(self) -> tuple[Plan, ...]:
        return tuple(self.setting.given[number] for number in self.held)

    def describe(self) -> str:
        return f"{self.name}, called as written"

    def split(self, part: Part) -> Plan:
        if not self.held or not all(map(has_mark, self.inputs)):
            return Stride(self, part)
        divided = {number: self.setting.given[number].split(part._replace(run=1)) for number in self.held}
        return dataclasses.replace(self, setting=self.setting.but(given={**self.setting.given, **divided}))

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        def chunks() -> Iterator[Any]:
            if self.seed_it is not None:
                self.seed_it(derive(context.entropy, *context.lap, self.name))
            yield from chunks_of(map(copied, self.start()))  # It may fill one buffer again and again.

        return replayed(chunks(), _Scope(self, context), cursor, self.name)


def _is_custom(pipe: Pipe) -> bool:
    return hasattr(type(pipe).__iter__, "own")


def _own(pipe: Any, name: str) -> Any:
    """The user's own method of this name, if the class has one."""
    own = getattr(getattr(type(pipe), name), "own", None)
    return own and functools.partial(own, pipe)


def _run_on(pipe: Pipe, attribute: str, items: Iterator[Any]) -> Iterator[Any]:
    twin = pipe.__copy__()
    setattr(twin, attribute, items)
    return _own(twin, "__iter__")()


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
    given = {id(each): setting.plan(each) for each in held}
    setting = setting.but(given={**setting.given, **given})
    start = functools.partial(_start, pipe)
    return Opaque(type(pipe).__name__, start, setting, of_pipe=True, held=tuple(given), seed_it=_own(pipe, "set_seed"))


@dataclass(frozen=True, eq=False)
class Synced(Local):
    """Asks whoever delivers the items to stop with the first rank that runs out."""

    quorum: Quorum

    def describe(self) -> str:
        return "fullsync"

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        return self.upstream.open(context, cursor)


def quorum_of(plan: Plan) -> Quorum | None:
    return next((step.quorum for step in plan.walk() if isinstance(step, Synced)), None)


def _items(plan: Plan, context: Context) -> Iterator[Any]:
    return itertools.chain.from_iterable(chunk.items for chunk, _ in plan.open(context, None))


def _together(items: Iterator[Any], quorum: Quorum) -> Iterator[Any]:
    for item in items:
        if not quorum.all(True):
            return
        yield item
    quorum.all(False)


def _given_seed(pipe: Pipe) -> int | None:
    """One that `set_seed` has left anywhere in the chain. It serves for one pass."""
    own = pipe._told.get("set_seed")
    seeds = [own, *map(_given_seed, inputs_of(pipe))]
    if own is not None:
        pipe._tell("set_seed", None)
    return next((seed for seed in seeds if seed is not None), None)


def _may_shuffle(step: Plan) -> bool:
    return isinstance(step, Shuffle | Mix) or (isinstance(step, Opaque) and step.of_pipe)


def _seed_for(pipe: Pipe, plan: Plan) -> int:
    """A pipe that shuffles nothing leaves torch's generator alone."""
    if (seed := _given_seed(pipe)) is not None:
        return seed
    return draw_seed() if any(map(_may_shuffle, plan.walk())) else 0


def iterate(pipe: Pipe, natively: bool = False, seed: int | None = None) -> Iterator[Any]:
    """One pass. User code is seeded if a `seed` is given, or if other processes must agree with this one."""
    info = stock.get_worker_info()
    place = pipe._told.get("apply_sharding")  # Among the workers of all ranks.
    total, number = place or (1, 0)
    workers = info.num_workers if info is not None and place else 1
    world = max(total // workers, 1)
    worker, rank = divmod(number, world)
    plan = Setting(rank=rank, world=world, divided=total > 1).plan(pipe, natively)
    if world > 1 and has_mark(plan):
        refuse_second_split("sharding_filter")
    quorum = quorum_of(plan) if joined_ranks()[1] > 1 else None
    if quorum is not None and info is not None:
        raise RuntimeError("fullsync cannot run in a worker of torch's. Use feedline.DataLoader, or num_workers=0.")
    seeds = seed is not None or total > 1
    if seed is None:
        seed = _seed_for(pipe, plan)
    if workers > 1:
        plan = plan.split(Part(worker, workers, of_ranks=False))
    context = Context(entropy=seed, key=derive(seed, rank, worker), common=seed, seeds=seeds, alone=not seeds)
    items = _items(plan, context)
    return items if quorum is None else _together(items, quorum)


def _guarded_iter(own: Any) -> Any:
    """A user's `__iter__`, which runs as a plan inside another pass or under torch's loader, and else as written."""

    @functools.wraps(own)
    def guarded(self: Pipe) -> Any:
        if type(self).__iter__ is not guarded:  # A subclass has called it.
            return own(self)
        if (scope := enclosing.get()) is not None:
            return scope.items(self, natively=False)
        return iterate(self) if self._told else own(self)

    return guarded


def _noting(name: str, own: Any) -> Any:
    """A user's `set_seed` or `set_shuffle`, whose value the rest of the chain needs too."""

    @functools.wraps(own)
    def noting(self: Pipe, value: Any = True, *args: Any, **kwargs: Any) -> Any:
        self._tell(name, value)
        return own(self, value, *args, **kwargs)

    return noting


class Pipe(Portable):
    """The part of `IterDataPipe` that runs it. It stands apart from torch's class, which would wrap `__iter__`."""

    itemwise: ClassVar[bool] = False
    _told: Mapping[str, Any] = {}  # By the methods that torch's loader calls.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in vars(cls).keys() & {"__iter__", "set_seed", "set_shuffle"}:
            own = vars(cls)[name]
            wrapper = _guarded_iter(own) if name == "__iter__" else _noting(name, own)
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
