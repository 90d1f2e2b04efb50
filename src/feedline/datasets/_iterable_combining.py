"""Streams made of streams."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from feedline.core.stream import Demand, Reader
from feedline.datasets._build.columns import common_features
from feedline.datasets._stream.chunk import TableChunk, beside
from feedline.datasets._stream.layouts import CURRENT, Layouts
from feedline.datasets._stream.passes import PassStart, keeps_state
from feedline.datasets.features import Features
from feedline.datasets.info import DatasetInfo
from feedline.datasets.iterable import IterableDataset
from feedline.streams.joins import Concatenate, Mix, Zip
from feedline.streams.plan import Plan
from feedline.streams.steps import Change

_PEEKED_ROWS = 64


@dataclass(eq=False)
class _AllColumns:
    """Gives rows the columns of all the streams that are joined, where only user code can tell what those are.

    They are learnt from the first rows of each. That would disturb code that keeps state, so the columns of such a
    stream, like any that come late, are added once they have been seen.
    """

    plans: Sequence[Plan[TableChunk]]
    declared: Sequence[Features | None]

    @functools.cached_property
    def _names(self) -> dict[str, None]:
        names: dict[str, None] = {}
        for plan, features in zip(self.plans, self.declared, strict=True):
            if features is None and not keeps_state(plan):
                context = PassStart(CURRENT, 0).context(Demand(bound=_PEEKED_ROWS))
                first = Reader(plan, context).read(_PEEKED_ROWS, up_to_error=True)
                names |= dict.fromkeys(first.features if first else ())
            names |= dict.fromkeys(features or ())
        return names

    def __call__(self, chunk: TableChunk) -> TableChunk:
        self._names.update(dict.fromkeys(chunk.columns))
        return chunk.with_columns(self._names)


@dataclass(frozen=True)
class _Conformed:
    features: Features

    def __call__(self, chunk: TableChunk) -> TableChunk:
        """A `map` may give columns beyond the features that it declares."""
        declared = [name for name in chunk.columns if name in self.features]
        return chunk.only(declared).conformed(self.features).updated(chunk.without(declared))


def _joined(
    streams: Sequence[IterableDataset], join: Callable[[tuple[Plan[TableChunk], ...]], Plan[TableChunk]]
) -> Layouts:
    """Join the streams, and give all the rows the same columns."""
    firsts, currents = zip(*(stream.layouts for stream in streams), strict=True)
    declared = [stream.features for stream in streams]
    known = [features for features in declared if features is not None]
    if len(known) < len(streams):
        return Layouts(join(firsts), Change(join(currents), _AllColumns(currents, declared), "aligned"))
    if any(features != known[0] for features in known):
        change = _Conformed(common_features(known))
        firsts, currents = (tuple(Change(plan, change, "aligned") for plan in plans) for plans in (firsts, currents))
    return Layouts(join(firsts), join(currents))


def concatenated(
    streams: Sequence[IterableDataset], axis: int, info: DatasetInfo | None, split: str | None
) -> IterableDataset:
    """`concatenate_datasets` for streams."""
    if not axis:
        return IterableDataset.joined(streams, _joined(streams, Concatenate), info, split)
    layouts = Layouts(*(Zip(plans, beside) for plans in zip(*(stream.layouts for stream in streams), strict=True)))
    return IterableDataset.joined(streams, layouts, info, split)


def interleaved(
    streams: Sequence[IterableDataset],
    probabilities: Sequence[float] | None,
    seed: int | None,
    strategy: str,
    info: DatasetInfo | None,
    split: str | None,
) -> IterableDataset:
    """`interleave_datasets` for streams."""
    mix = functools.partial(
        Mix,
        probabilities=None if probabilities is None else tuple(probabilities),
        seed=seed,
        until_all=strategy != "first_exhausted",
        restarts=strategy == "all_exhausted",
        own_lot=streams[0].new_lot() if seed is None and probabilities is not None else None,
    )
    return IterableDataset.joined(streams, _joined(streams, mix), info, split)
