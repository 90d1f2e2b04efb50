"""All that one pass over a stream depends on, and the plan and the context that follow from it."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from feedline.core.keys import UserSeeds
from feedline.core.stream import Context, Demand
from feedline.core.torch_private import WorkerInfo
from feedline.datasets._stream.chunk import TableChunk
from feedline.datasets._stream.layouts import FIRST, Layouts
from feedline.streams.lanes import Cuts
from feedline.streams.plan import Part, Plan, Stride
from feedline.streams.reshuffling import reshuffled
from feedline.streams.sides import is_one_side, picked_in
from feedline.streams.source import Source


@dataclass(frozen=True)
class PassStart:
    """What a pass begins with. A state holds it, so a resume gives the same pass whatever has changed around the
    stream.
    """

    layout: int
    epoch: int
    reshuffles: int = 0
    filters_divide: bool = False  # See `reshuffled`.
    key: int = 0  # For this field and the rest, see `Context`.
    common: int = 0
    user_seeds: Sequence[int] | None = None
    cuts: Cuts = ()
    picks_in: int = 0  # The epoch from whose order each `take` and `skip` picks.

    @classmethod
    def of_first_release(cls, epoch: int, key: int, common: int, cuts: Cuts, split: bool) -> PassStart:
        """From the fields of a state that release 0.1 saved."""
        return cls(FIRST, epoch, key=key, common=0 if split else common, cuts=cuts)

    def to_json(self) -> dict[str, object]:
        """Its fields as plain JSON, from which `PassStart(**saved)` makes it again."""
        seeds = self.user_seeds and list(self.user_seeds)
        return dataclasses.asdict(self) | {"user_seeds": seeds, "cuts": list(map(list, self.cuts))}

    def plan(self, layouts: Layouts) -> Plan[TableChunk]:
        plan = layouts.numbered(self.layout)
        if self.picks_in:
            if is_one_side(plan):
                raise ValueError(
                    f"This state was saved while the stream's take or skip picked from epoch {self.picks_in}. The "
                    "other side has been made since, and the two would overlap. Make it once this pass has begun, or "
                    "begin another epoch with set_epoch."
                )
            plan = picked_in(plan, self.picks_in)
        return reshuffled(plan, self.filters_divide) if self.reshuffles else plan

    def context(self, demand: Demand, worker: WorkerInfo | None = None) -> Context:
        return Context(
            self.epoch,
            key=self.key,
            common=self.common,
            cuts=tuple(self.cuts),
            reshuffles=self.reshuffles,
            user_seeds=None if self.user_seeds is None else UserSeeds(*self.user_seeds),
            demand=demand,
            shifted=[],
            worker=worker,
        )


def has_generator(plan: Plan[TableChunk]) -> bool:
    """Whether any of its rows come from a user's generator."""
    return any(isinstance(step, Source) and step.effects is not None for step in plan.walk())


def keeps_state(plan: Plan[TableChunk]) -> bool:
    """Whether any of its user code keeps state."""
    return any(step.keeps_state for step in plan.walk())


def shares_state(plan: Plan[TableChunk]) -> bool:
    """Whether the user code of one step changes something that the code of another uses."""
    effects = {id(step.effects): step.effects for step in plan.walk() if step.effects is not None}
    return any(one.changes & other.reaches for one, other in itertools.permutations(effects.values(), 2))


def shares_rows(plan: Plan[TableChunk]) -> bool:
    """Whether several processes each read the same rows and keep some, so that their user code must draw alike."""
    return any(step.goes_by_place and not step.work and len(step.inputs) < 2 for step in plan.walk())


def _repeats_user_code(plan: Plan[TableChunk], part: Part) -> bool:
    """Whether this split needs each worker to get the same rows from a generator, or from code with state."""
    for step in plan.walk():
        strides = step.strides if isinstance(step, Source) else [step.part] if isinstance(step, Stride) else []
        if any(stride is part for stride in strides) and (has_generator(step) or keeps_state(step)):
            return True
    return False


def workers_in_use(plan: Plan[TableChunk], workers: int) -> int:
    """How many of torch's workers can share it. As in `datasets`, a generator's shard goes to one worker."""
    parts = (Part(0, count, of_ranks=False) for count in range(workers, 1, -1))
    return next((part.total for part in parts if not _repeats_user_code(plan.split(part), part)), 1)
