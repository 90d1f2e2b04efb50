"""The two plans of a stream.

A state holds places in a plan, so it only means something in the plan that it was saved in. Since the first release,
shuffles mix more, and neither they nor splits get ahead of a step that minds the order of its rows. A run that was
begun with that release therefore goes on in the plan that it would have built.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from feedline.datasets._stream.chunk import TableChunk
from feedline.streams.plan import Plan

FIRST, CURRENT = 1, 2


class Layouts(NamedTuple):
    """A stream's plan as release 0.1 would have built it, and as it is built now."""

    first: Plan[TableChunk]
    current: Plan[TableChunk]

    def then(self, verb: Callable[[Plan[TableChunk]], Plan[TableChunk]]) -> Layouts:
        """Apply a verb to both plans."""
        return Layouts(verb(self.first), verb(self.current))

    def each_its_way(self, verb: Callable[[Plan[TableChunk], bool], Plan[TableChunk]]) -> Layouts:
        """Apply a verb to both plans, and tell it whether the plan is the current one."""
        return Layouts(verb(self.first, False), verb(self.current, True))

    def numbered(self, layout: int) -> Plan[TableChunk]:
        """The plan for `FIRST` or `CURRENT`."""
        return self.first if layout == FIRST else self.current
