"""Whether a `take` or a `skip` of shuffled rows follows the epoch.

Alone it does, as in `datasets`. Once both are made of one source, they keep to the order of epoch 0, so that they never
overlap, whichever epoch each is in.
"""

from __future__ import annotations

import dataclasses

from feedline.core.stream import C
from feedline.streams.plan import Plan
from feedline.streams.source import Source
from feedline.streams.steps import Slice


def _records(plan: Plan[C]) -> list[set[str]]:
    return [step.sides for step in plan.walk() if isinstance(step, Source)]


def _picks_at_random(step: Plan[C]) -> bool:
    is_random = (getattr(each, "shuffling", None) or getattr(each, "probabilities", None) for each in step.walk())
    return isinstance(step, Slice) and step.pins and any(is_random)


def note_side(step: Slice[C]) -> None:
    """Tell the sources of a new `take` or `skip` that it has been made."""
    if _picks_at_random(step):
        for sides in _records(step):
            sides.add(step.side)


def is_one_side(plan: Plan[C]) -> bool:
    """Whether it has a `take` or a `skip` whose other side has been made too."""
    return any(len(sides) > 1 for step in filter(_picks_at_random, plan.walk()) for sides in _records(step))


def keep_apart(plan: Plan[C]) -> None:
    """Act as if the other sides had been made, which a restarted program may do only later."""
    for step in filter(_picks_at_random, plan.walk()):
        for sides in _records(step):
            sides.update(("take", "skip"))


def picked_in(plan: Plan[C], epoch: int) -> Plan[C]:
    """The plan in which each `take` and `skip` picks from the order of this epoch."""
    plan = plan.with_inputs(lambda upstream: picked_in(upstream, epoch))
    return dataclasses.replace(plan, epoch=epoch) if isinstance(plan, Slice) else plan
