"""A new order for each pass within an epoch, which leaves every part of the stream with the rows that it had.

A step that picks rows by their place, such as one row in so many, must get them in the same order in all those passes.
So its input is held to the epoch's order, and its output is shuffled anew.
"""

from __future__ import annotations

import dataclasses

from feedline.core.stream import C, Chunks, Context, Cursor
from feedline.streams.dealing import Deal
from feedline.streams.plan import Plan, SameRows, Window, row_shuffling
from feedline.streams.steps import Slice


class Held(SameRows[C]):
    """Reads its input in the order of the epoch's first pass. User code that decides no rows still draws anew."""

    def open(self, context: Context, cursor: Cursor) -> Chunks[C]:
        free_key = context.key if context.free_key is None else context.free_key
        return self.upstream.open(dataclasses.replace(context, reshuffles=0, free_key=free_key), cursor)


def reshuffled(plan: Plan[C], filters_divide: bool) -> Plan[C]:
    """The plan for a later pass of an epoch.

    With `filters_divide`, any user code that decides rows is taken to be what divides them among the ranks.
    """
    if isinstance(plan, Deal):
        return dataclasses.replace(plan, upstream=Held(plan.upstream), shuffling=row_shuffling(plan))
    if plan.goes_by_place or (isinstance(plan, Slice) and plan.pins) or (filters_divide and plan.decides_rows):
        shuffling = row_shuffling(plan)
        return Held(plan) if shuffling is None else Window(Held(plan), shuffling)
    return plan.with_inputs(lambda upstream: reshuffled(upstream, filters_divide))
