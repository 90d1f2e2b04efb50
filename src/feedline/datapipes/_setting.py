"""How a pipe becomes a plan. Each pipe makes its own steps, and asks a `Setting` for the plans of its inputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from feedline.core.user_code.effects import effects_of
from feedline.datapipes._custom import plan_custom, plan_iterable
from feedline.datapipes._plannable import Plannable, is_custom
from feedline.datapipes._steps.basic import has_shard_point
from feedline.datapipes._steps.branches import Hub
from feedline.datapipes._steps.ops import NO_HABITS, Habits
from feedline.datapipes._types import T
from feedline.datapipes._user_code import UserCode
from feedline.streams.plan import Plan


@dataclass(frozen=True)
class Setting:
    """What a plan depends on, apart from its pipe.

    It is handed from the end of a chain towards its sources, so a pipe can tell its inputs what follows them.
    """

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
    branches: dict[Hub, set[int]] = field(default_factory=dict)  # The planned branches of each fork or demux.
    user: UserCode = field(default_factory=UserCode)
    _numbers: dict[int, tuple[int, Plannable]] = field(default_factory=dict)

    def examine(self, function: T, *upstream: Plan) -> tuple[T, Habits]:
        """The function to call in this pass, and how its step must treat it.

        In torch, a function before a `sharding_filter` gets all the items, so there it takes only the chance of a
        state to keep it in order. After the filter each of torch's workers has its own state, and so has each of ours.
        """
        if self.plain or function is None:
            return function, NO_HABITS
        effects = effects_of(function)
        keeps_state = self.user.note(effects)
        per_worker = self.workers > 1 and not self.filtered and any(map(has_shard_point, upstream))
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

    def number(self, pipe: Plannable) -> int:
        """Tells the pipes of a chain apart, alike in every process."""
        # The pipe is held, so that its id stays its own.
        number, _ = self._numbers.setdefault(id(pipe), (len(self._numbers), pipe))
        return number

    def plan(self, source: Iterable[object], natively: bool = False) -> Plan:
        """The plan of any input.

        `natively` passes over a user's `__iter__`, for when that has called `super().__iter__()`.
        """
        if not isinstance(source, Plannable):
            return plan_iterable(source, self)
        if id(source) in self.given and not natively:
            return self.given[id(source)]
        told = source._told.get("set_shuffle")
        setting = self.but(shuffle=told) if self.shuffle is None and told is not None else self
        return source._plan(setting) if natively or not is_custom(source) else plan_custom(source, setting)
