"""The plans of what users have written: their iterables, and pipes with an `__iter__` of their own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import torch
import torch.utils.data as stock
from torch.utils.data import graph_settings
from torch.utils.data.graph import traverse_dps

from feedline.core.user_code.effects import effects_of_iterable
from feedline.datapipes._items import copied
from feedline.datapipes._plannable import Plannable, inputs_of, own_items, own_method
from feedline.datapipes._steps.ops import Op
from feedline.datapipes._steps.stage import then
from feedline.datapipes._steps.user_iterator import Conduct, UserIterator
from feedline.datapipes._types import T
from feedline.streams.identity import StepIdentity
from feedline.streams.plan import Plan

if TYPE_CHECKING:
    from feedline.datapipes._setting import Setting

_running: set[int] = set()  # The ids of the users' pipes that are being iterated.


def _examined(source: T, setting: Setting) -> tuple[T, Conduct]:
    """An iterable or a pipe as this pass is to use it, and what its code was found to do."""
    if setting.plain:
        return source, Conduct()
    effects = effects_of_iterable(source)
    keeps_state = setting.user.note(effects)
    twin = setting.user.for_this_pass(source) if keeps_state else source
    if isinstance(source, Plannable):  # Its inputs are planned already, and are known by their ids.
        vars(twin).update({name: value for name, value in vars(source).items() if isinstance(value, Plannable)})
    number = None if setting.running else setting.user.number(source)
    return twin, Conduct(number, keeps_state, {"get_worker_info", "num_workers"} <= effects.names)


def plan_iterable(
    source: Iterable[T], setting: Setting, copy: Callable[[Iterable[T]], Iterable[T]] = lambda same: same
) -> UserIterator:
    """Anything but a pipe of ours. The pipes of torch's are told all that its loader would tell them."""
    twin, conduct = _examined(source, setting)
    seed_it = shard_it = None
    if isinstance(twin, stock.IterDataPipe) and not setting.plain:
        graph_settings.apply_shuffle_settings(twin, setting.shuffle)
        seed_it = functools.partial(_seed_stock_pipe, twin)
        if any(hasattr(each, "apply_sharding") for each in graph_settings.get_all_graph_pipes(traverse_dps(twin))):
            shard_it = functools.partial(graph_settings.apply_sharding, twin)
    return UserIterator(type(source).__name__, lambda: copy(twin), setting, conduct, (), seed_it, shard_it)


def _seed_stock_pipe(pipe: stock.IterDataPipe[object], seed: int) -> None:
    graph_settings.apply_random_seed(pipe, torch.Generator().manual_seed(seed))


def _run_on(pipe: Plannable, attribute: str, items: Iterator[object]) -> Iterator[object]:
    twin = pipe.__copy__()
    setattr(twin, attribute, items)
    return map(copied, own_items(twin))  # It may fill one buffer again and again.


def _start(pipe: Plannable) -> Iterator[object]:
    """A pipe may keep its running state on itself, so a second iteration at one time runs on a copy."""
    pipe = pipe.__copy__() if id(pipe) in _running else pipe
    _running.add(id(pipe))
    try:
        yield from own_items(pipe)
    finally:
        _running.remove(id(pipe))


def _plan_itemwise(pipe: Plannable, setting: Setting) -> Plan:
    name = type(pipe).__name__
    attributes = [attribute for attribute, value in vars(pipe).items() if isinstance(value, Plannable)]
    if len(attributes) != 1:
        raise TypeError(f"{name} is itemwise, so exactly one of its attributes must be a pipe.")
    bare = pipe.__copy__()  # It goes to the workers, and its input does not.
    source = vars(bare).pop(attributes[0])
    apply = functools.partial(_run_on, bare, attributes[0])
    return then(setting.plan(source), Op(name, StepIdentity("itemwise", name=name), apply, group=None))


def plan_custom(pipe: Plannable, setting: Setting) -> Plan:
    if pipe.itemwise:
        return _plan_itemwise(pipe, setting)
    held = inputs_of(pipe)
    if setting.shuffle is not None and (switch := own_method(pipe, "set_shuffle")):
        switch(setting.shuffle)
    setting = setting.but(abreast=setting.abreast or len(held) > 1)
    divides = own_method(pipe, "apply_sharding") is not None and not setting.plain
    for_inputs = setting.but(world=1, filtered=True) if divides else setting
    given = {id(each): for_inputs.plan(each) for each in held}
    setting = setting.but(given={**setting.given, **given})
    twin, conduct = _examined(pipe, setting)
    seed_it, shard_it = own_method(twin, "set_seed"), own_method(twin, "apply_sharding")
    return UserIterator(
        type(pipe).__name__, functools.partial(_start, twin), setting, conduct, tuple(given), seed_it, shard_it
    )
