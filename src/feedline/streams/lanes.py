"""Who reads which rows of a shuffled stream whose blocks have known sizes.

The permuted blocks, end to end, are cut into one equal *lane* for each rank, and each lane is shuffled in *windows* of
a few blocks. That fixes one order of all the rows, in which a place is just a number.

When the number of ranks changes, what is unread is cut into new equal shares of that same order. A *cut* records the
ranks that there were, the rows that each had read, and how many at the end of its share none had read.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from feedline.core.batch import Indices

Spans = list[tuple[int, int]]
_WINDOW_BYTES = 256 << 20  # Blocks beyond the buffer size are mixed in up to this.
_WINDOWS = 16  # Nor more than keep a lane at this many windows, since a resume reads one again.


def equal_edges(total: int, count: int) -> Indices:
    """Earlier parts take the remainder."""
    numbers = np.arange(count + 1)
    return numbers * (total // count) + np.minimum(numbers, total % count)


class Sequenced:
    """Spans of places, end to end."""

    def __init__(self, spans: Spans) -> None:
        self.spans, self._edges = spans, np.cumsum([0, *(stop - start for start, stop in spans)])

    def __len__(self) -> int:
        return int(self._edges[-1])

    def between(self, start: int, stop: int) -> Spans:
        numbers = range(self._edges.searchsorted(start, "right") - 1, self._edges.searchsorted(stop))
        shifts = [(self.spans[n], self.spans[n][0] - int(self._edges[n])) for n in numbers] if start < stop else []
        return [(max(first, int(start) + shift), min(last, int(stop) + shift)) for (first, last), shift in shifts]

    def share(self, number: int, count: int) -> Sequenced:
        return Sequenced(self.between(*equal_edges(len(self), count)[number : number + 2]))


def unread(total: int, cuts: Sequence[Sequence[int]]) -> Sequenced:
    left = Sequenced([(0, total)])
    for world, read, held in cuts:
        edges = equal_edges(len(left), world).tolist()
        shares = itertools.pairwise(edges)
        left = Sequenced([span for a, b in shares for span in left.between(max(min(a + read, b - held), a), b)])
    return left


class Window(NamedTuple):
    start: int  # Its first place.
    pieces: list[tuple[int, int, int]]  # A block's number in the permuted order, and its rows.

    @property
    def stop(self) -> int:
        return self.start + sum(high - low for _, low, high in self.pieces)


def windows(edges: Indices, nbytes: Indices, start: int, stop: int, rows: int, blocks: int) -> Iterator[Window]:
    """Those of the lane from `start` to `stop`. Each has `rows` rows and `blocks` blocks, if it can."""
    first, last = int(edges.searchsorted(start, "right")) - 1, int(edges.searchsorted(stop))
    blocks, window, weight = min(blocks, (last - first) // _WINDOWS), Window(start, []), 0
    bounds = edges[first : last + 1].tolist()
    for block, low, high, size in zip(
        range(first, last), bounds, bounds[1:], nbytes[first:last].tolist(), strict=False
    ):
        end, weight = min(high, stop), weight + size
        window.pieces.append((block, max(start, low) - low, end - low))
        if end == stop or (end - window.start >= rows and (len(window.pieces) >= blocks or weight >= _WINDOW_BYTES)):
            yield window
            window, weight = Window(end, []), 0
