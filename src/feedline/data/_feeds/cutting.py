"""How a rank cuts its rows of a stream into batches, so that all ranks take the same number of steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from feedline.core.stream import Context, Reader
from feedline.data._feeds.planned import BatchMark
from feedline.datasets._stream.chunk import TableChunk
from feedline.datasets._stream.reading import Reading
from feedline.streams.plan import Plan

_GROUP_ROWS = 2048  # Light batches are formatted together, up to this.


class Share(NamedTuple):
    """The number of rows of this rank, of the rank that has the fewest, and of the rank that has the most."""

    own: int
    least: int
    most: int

    @classmethod
    def of(cls, plan: Plan[TableChunk], context: Context, rank: int) -> Share | None:
        """This rank's share. None unless the counts are known, and differ only by the remainders of even splits."""
        counts = plan.counts(context)
        if counts is None or len(counts) == 1:
            return None
        sources = (step.counts(context) for step in plan.walk() if not step.inputs)
        if np.ptp(counts) > 1 and any(each is not None and np.ptp(each) > 1 for each in sources):
            return None
        return cls(int(counts[rank]), int(counts.min()), int(counts.max()))

    @classmethod
    def of_stride(cls, totals: list[int], rank: int, world: int) -> Share:
        """The share of a rank that keeps one row in `world`, once it has seen how many rows there are."""
        return cls(len(range(rank, totals[-1], world)), totals[-1] // world, -(-totals[-1] // world))

    def evens_out(self, size: int) -> bool:
        """Whether the smallest rank has a row for every step."""
        return self.least * size >= self.most

    def holds_back(self, nominal: int) -> bool:
        """Whether every rank has exactly one row left, after full batches that would have made `nominal` rows."""
        return nominal == self.least == self.most - 1


class BatchJob(NamedTuple):
    """Rows to make into batches of `size`. The key and the number of the first row seed the user's code."""

    chunk: TableChunk
    size: int
    key: int
    first_row: int


@dataclass(frozen=True)
class Cutter:
    """Cuts a stream into jobs. It holds no reference to the loader's iterator, so that dropping the iterator ends the
    pass.

    A rank that would run out early makes its last batches smaller, and keeps one row for each step to come.
    """

    reader: Reader[TableChunk]
    reading: Reading
    size: int
    drop_last: bool
    key: int
    share: Share | None
    light: bool
    learn: Callable[[], Share] | None = None  # For a share that is known only once the rows have run out.

    def _allowed(self, share: Share | None, rows: int, nominal: int) -> int:
        """The most rows to take now: whole batches, or one that is short."""
        size = self.size
        if share is None:
            return 1 << 62
        if self.drop_last:
            return max(share.least - nominal, 0) // size * size
        left, steps = share.own - rows, -((nominal - share.most) // size)
        if left < steps or size == 1:  # Steps cannot be made equal, so nothing is held back.
            return left if left < size else left // size * size
        return min((left - steps) // (size - 1), steps) * size or min(left - steps + 1, left)

    def jobs(self, rows: int, nominal: int) -> Iterator[tuple[BatchJob, list[BatchMark]]]:
        """Each job with the marks of its batches. The pass starts from a mark with these `rows` and `nominal`."""
        reader, size, share = self.reader, self.size, self.share
        while (allowed := self._allowed(share, rows, nominal)) and (at_hand := reader.available()):
            count = size
            if self.light and not self.reading.is_heavy(reader.at_hand):
                count = max(min(at_hand, _GROUP_ROWS) // size, 1) * size
            cursor, skip = reader.position
            whole = reader.take(min(count, allowed))
            after = reader.position
            if self.learn is not None and not reader.available():
                share = self.learn()
            done, least = 0, size if self.drop_last else 1
            while (count := min(self._allowed(share, rows, nominal), len(whole) - done)) >= least:
                marks = [
                    BatchMark([cursor, skip + done + end], rows + end, nominal + n * size)
                    for n, end in enumerate([*range(size, count, size), count], 1)
                ]
                if done + count == len(whole):
                    marks[-1].position = after
                yield BatchJob(whole.cut(done, done + count), size, self.key, rows), marks
                done, rows, nominal = done + count, rows + count, marks[-1].nominal
