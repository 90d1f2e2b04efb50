"""A stream's features, worked out from its plan without running any user code."""

from __future__ import annotations

from dataclasses import dataclass

from feedline.datasets._stream.chunk import TableChunk, beside
from feedline.datasets._stream.packing import Pack
from feedline.datasets._stream.steps import Map
from feedline.datasets.features import Features
from feedline.streams.applying import Apply
from feedline.streams.joins import Zip
from feedline.streams.plan import Plan
from feedline.streams.source import Source
from feedline.streams.steps import Change, Group


@dataclass(frozen=True)
class Cast:
    """The change that `cast` makes. Unlike `cast_column`, it tells the features of a stream that had none."""

    features: Features

    def __call__(self, chunk: TableChunk) -> TableChunk:
        return (chunk.with_columns(self.features) if chunk.has_objects else chunk).cast(self.features)


def _after_map(call_features: Features, removed: set[str], before: TableChunk | None) -> TableChunk:
    kept = {} if before is None else {name: kind for name, kind in before.features.items() if name not in removed}
    return TableChunk.empty(Features({**call_features, **kept, **call_features}))


def blank_of(plan: Plan[TableChunk]) -> TableChunk | None:
    """No rows, but the columns. None if only user code can tell what they are."""
    if isinstance(plan, Source):
        return plan.shards.blank()
    blanks = list(map(blank_of, plan.inputs))
    if isinstance(plan, Apply) and isinstance(plan.function, Map):
        call = plan.function.call
        return None if call.features is None else _after_map(call.features, set(call.remove_columns), blanks[0])
    if isinstance(plan, Change) and isinstance(plan.change, Cast) and blanks[0] is None:
        return TableChunk.empty(plan.change.features)
    known = [blank for blank in blanks if blank is not None]
    if len(known) < len(blanks):
        return None
    try:
        return _after(plan, known)
    except ValueError:
        if any(step.work for step in plan.walk()):  # The step may name a column that a `map` gives undeclared.
            return None
        raise


def _after(plan: Plan[TableChunk], blanks: list[TableChunk]) -> TableChunk:
    if isinstance(plan, Zip):
        return beside(blanks)
    if isinstance(plan, Change):
        return plan.change(blanks[0])
    if isinstance(plan, Group):
        return blanks[0].nested(plan.size)
    return plan.blank(blanks[0]) if isinstance(plan, Pack) else blanks[0]
