"""How a rank cuts its rows of a stream into batches, so that all ranks take the same number of steps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline.core.stream import Context, Reader

_GROUP_ROWS = 2048  # Light batches are formatted together, up to this.


class Share(NamedTuple):
    """The rows of this rank, of the smallest and of the largest."""

    own: int
    least: int
    most: int

    @classmethod
    def of(cls, plan: Any, context: Context, rank: int) -> Share | None:
        """None unless the counts are known, and differ only by the remainders of even splits."""
        counts = plan.counts(context)
        if counts is None or len(counts) == 1:
            return None
        sources = (step.counts(context) for step in plan.walk() if not step.inputs)
        if np.ptp(counts) > 1 and any(np.ptp(each) > 1 for each in sources):
            return None
        return cls(int(counts[rank]), int(counts.min()), int(counts.max()))

    def evens_out(self, size: int) -> bool:
        """Whether the smallest rank has a row for every step."""
        return self.least * size >= self.most

    def holds_back(self, nominal: int) -> bool:
        """Whether every rank has exactly one row left, after full batches that would have made `nominal` rows."""
        return nominal == self.least == self.most - 1


@dataclass(frozen=True)
class Cutter:
    """Cuts a stream into jobs. It is apart from the iterator, so that dropping that ends it.

    A rank that would run out early makes its last batches smaller, and keeps one row for each step to come.
    """

    reader: Reader
    reading: Any
    size: int
    drop_last: bool
    key: int
    share: Share | None
    light: bool

    def _allowed(self, rows: int, nominal: int) -> int:
        """The most rows to take now: whole batches, or one that is short."""
        size, share = self.size, self.share
        if share is None:
            return 1 << 62
        if self.drop_last:
            return max(share.least - nominal, 0) // size * size
        left, steps = share.own - rows, -((nominal - share.most) // size)
        if left < steps or size == 1:  # Steps cannot be made equal, so nothing is held back.
            return left if left < size else left // size * size
        return min((left - steps) // (size - 1), steps) * size or min(left - steps + 1, left)

    def jobs(self, rows: int, nominal: int) -> Iterator[tuple[Any, Any]]:
        """With each batch's mark: the position after it, the rows so far, and what full batches would have made."""
        reader, size = self.reader, self.size
        while (allowed := self._allowed(rows, nominal)) and (at_hand := reader.available()):
            count = size
            if self.light and not self.reading.is_heavy(reader.at_hand):
                count = max(min(at_hand, _GROUP_ROWS) // size, 1) * size
            (cursor, skip), piece = reader.position, reader.read(min(count, allowed))
            if len(piece) < size and self.drop_last:
                return
            ends = range(size, len(piece), size)
            marks = [[[cursor, skip + end], rows + end, nominal + end] for end in ends]
            nominal += size * (len(ends) + 1)
            yield (piece, size, self.key, rows), [*marks, [reader.position, rows + len(piece), nominal]]
            rows += len(piece)
