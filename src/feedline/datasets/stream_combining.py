"""Streams made of streams."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from feedline.datasets.columns import common_features
from feedline.datasets.info import DatasetInfo
from feedline.datasets.iterable import IterableDataset
from feedline.datasets.piece import beside
from feedline.streams.joins import Concatenate, Mix, Zip
from feedline.streams.plan import Plan
from feedline.streams.steps import Change


def _aligned(streams: Sequence[IterableDataset]) -> tuple[Plan, ...]:
    """With the same columns, as far as those are known."""
    known = [features for stream in streams if (features := stream.features) is not None]
    if len(known) < len(streams) or all(features == known[0] for features in known):
        return tuple(stream.plan for stream in streams)
    change = operator.methodcaller("conformed", common_features(known))
    return tuple(Change(stream.plan, change, "columns: aligned") for stream in streams)


def concatenated(
    streams: Sequence[IterableDataset], axis: int, info: DatasetInfo | None, split: str | None
) -> IterableDataset:
    plan = Zip(tuple(stream.plan for stream in streams), beside) if axis else Concatenate(_aligned(streams))
    return IterableDataset.joined(streams, plan, info, split)


def interleaved(
    streams: Sequence[IterableDataset],
    probabilities: Sequence[float] | None,
    seed: int | None,
    strategy: str,
    info: DatasetInfo | None,
    split: str | None,
) -> IterableDataset:
    mix = Mix(
        _aligned(streams),
        None if probabilities is None else tuple(probabilities),
        seed,
        until_all=strategy != "first_exhausted",
        restarts=strategy == "all_exhausted",
    )
    return IterableDataset.joined(streams, mix, info, split)
