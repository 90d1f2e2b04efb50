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

Cuts = Sequence[Sequence[int]]
Spans = list[tuple[int, int]]
BlockSlice = tuple[int, int, int]  # A block's number in the permuted order, and the start and the stop of its rows.
_WINDOW_BYTES = 256 << 20  # Blocks beyond those that the user has asked for are mixed in up to this.
_MOST_BYTES = 1 << 30  # A window that has its rows takes no further block past this.
_FIRST_WINDOWS = 16  # The first layout kept a lane at this many windows.


def equal_edges(total: int, count: int) -> Indices:
    """The edges of `count` nearly equal parts of `total` rows. Earlier parts take the remainder."""
    numbers = np.arange(count + 1)
    return numbers * (total // count) + np.minimum(numbers, total % count)


class Sequenced:
    """Some spans of places, which are counted as if they lay end to end."""

    def __init__(self, spans: Spans) -> None:
        self.spans, self._edges = spans, np.cumsum([0, *(stop - start for start, stop in spans)])

    def __len__(self) -> int:
        return int(self._edges[-1])

    def between(self, start: int, stop: int) -> Spans:
        """The spans that hold its places from the `start`th up to the `stop`th."""
        numbers = range(self._edges.searchsorted(start, "right") - 1, self._edges.searchsorted(stop))
        shifts = [(self.spans[n], self.spans[n][0] - int(self._edges[n])) for n in numbers] if start < stop else []
        return [(max(first, int(start) + shift), min(last, int(stop) + shift)) for (first, last), shift in shifts]

    def share(self, number: int, count: int) -> Sequenced:
        """One of `count` nearly equal parts of it."""
        return Sequenced(self.between(*equal_edges(len(self), count)[number : number + 2]))


def unread(total: int, cuts: Cuts) -> Sequenced:
    """The places that were still to be read at the last of the `cuts`."""
    left = Sequenced([(0, total)])
    for world, read, held in cuts:
        edges = equal_edges(len(left), world).tolist()
        shares = itertools.pairwise(edges)
        left = Sequenced([span for a, b in shares for span in left.between(max(min(a + read, b - held), a), b)])
    return left


class BlockWindow(NamedTuple):
    """Rows of a few blocks, which are read together and shuffled among themselves."""

    start: int  # Its first place.
    slices: list[BlockSlice]

    @property
    def stop(self) -> int:
        return self.start + sum(high - low for _, low, high in self.slices)


class WindowSize(NamedTuple):
    """A window ends once it has `rows` rows and also `blocks` blocks, or `least` blocks of too many bytes."""

    rows: int
    blocks: int = 1
    least: int = 1

    @classmethod
    def thorough(cls, rows: int, inputs: int, slices: int) -> WindowSize:
        """Windows of nearly equal size, for a lane of so many `slices`.

        The sliding buffer of `datasets` mixes the rows of more than `inputs` blocks. To mix as well, a window has half
        as many again.
        """
        windows = max(slices // (inputs * 3 // 2), 1)
        return cls(rows, -(-slices // windows), inputs)

    @classmethod
    def first(cls, rows: int, inputs: int, slices: int) -> WindowSize:
        """The size that release 0.1 used, in which its saved states go on."""
        return cls(rows, min(inputs, slices // _FIRST_WINDOWS))

    def is_met(self, rows: int, blocks: int, nbytes: int) -> bool:
        most_bytes = _WINDOW_BYTES if blocks >= self.least else _MOST_BYTES
        return rows >= self.rows and (blocks >= self.blocks or nbytes >= most_bytes)


def slices_of(edges: Indices, start: int, stop: int) -> list[BlockSlice]:
    """The rows of each block that lie in the lane from `start` to `stop`. The blocks begin at the places `edges`."""
    first, last = int(edges.searchsorted(start, "right")) - 1, int(edges.searchsorted(stop))
    bounds = enumerate(itertools.pairwise(edges[first : last + 1].tolist()), first)
    return [(block, max(start, low) - low, min(high, stop) - low) for block, (low, high) in bounds]


def windows(slices: Sequence[BlockSlice], nbytes: Indices, start: int, size: WindowSize) -> Iterator[BlockWindow]:
    """Group the `slices` of a lane into windows. The lane begins at the place `start`."""
    window, rows, weight = BlockWindow(start, []), 0, 0
    for part, more in zip(slices, nbytes[[block for block, _, _ in slices]].tolist(), strict=True):
        window.slices.append(part)
        _, low, high = part
        rows, weight = rows + high - low, weight + more
        if part is slices[-1] or size.is_met(rows, len(window.slices), weight):
            yield window
            window, rows, weight = BlockWindow(window.start + rows, []), 0, 0
