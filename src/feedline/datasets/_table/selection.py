"""Which rows a verb picks. Seeded ones take the same draws as `datasets`, and so give the same rows."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any, SupportsIndex, TypeGuard

import numpy as np
import pyarrow as pa
from pyarrow import compute as pc

from feedline.core.batch import Indices
from feedline.core.indexed import as_indices, in_range
from feedline.core.names import Names
from feedline.datasets._table.table import Rows, Table

STRATEGIES = ("first_exhausted", "all_exhausted", "all_exhausted_without_replacement")
_DRAWS = 1000  # Sources are drawn this many at a time.


def is_one_row(key: object) -> TypeGuard[SupportsIndex]:
    """Arrays and tensors have `__index__` whatever their shape, so their dimensions are looked at too."""
    return hasattr(key, "__index__") and getattr(key, "ndim", 0) == 0


def rows_of(key: object, length: int) -> Rows:
    """A slice, or anything that holds row numbers, checked against the length."""
    if isinstance(key, slice):
        key = range(length)[key]
    if isinstance(key, range) and key.step == 1 and 0 <= key.start <= key.stop <= length:
        return key
    if not isinstance(key, Iterable) or isinstance(key, str):
        raise TypeError(f"Rows are picked by a number, a slice or a list of numbers, not by {key!r:.60}")
    values = key if isinstance(key, Sized) else list(key)
    if len(values) == 0:
        return range(0)
    indices = as_indices(values)
    if indices is None:
        raise TypeError(f"Row numbers must be integers, not {values!r:.60}")
    return in_range(indices.copy(), length)


def generator_for(seed: int | None, generator: np.random.Generator | None) -> np.random.Generator:
    if generator is not None:
        if seed is not None or not isinstance(generator, np.random.Generator):
            raise ValueError("Pass either a seed or a generator, which must be a numpy.random.Generator.")
        return generator
    if seed is None:  # So that `np.random.seed` fixes the order.
        state: Any = np.random.get_state()
        seed = state[1][state[2] % 624]
        np.random.random()
    return np.random.default_rng(seed)


def shard(length: int, count: int, index: int, contiguous: bool) -> Rows:
    if not 0 <= index < count:
        raise ValueError(f"The index of a shard must be from 0 to {count - 1}, not {index}.")
    if not contiguous:
        return np.arange(index, length, count)
    size, extra = divmod(length, count)
    return range(size * index + min(index, extra), size * (index + 1) + min(index + 1, extra))


def sort_order(table: Table, names: Names, reverse: bool | Sequence[bool], null_placement: str) -> Indices:
    names = table.check(names)
    flags = [reverse] * len(names) if isinstance(reverse, bool) else list(reverse)
    placement = {"first": "at_start", "last": "at_end"}.get(null_placement, null_placement)
    if len(flags) != len(names) or placement not in ("at_start", "at_end"):
        raise ValueError('reverse needs one flag for each column, and null_placement is "at_start" or "at_end".')
    keys = [(name, "descending" if flag else "ascending", placement) for name, flag in zip(names, flags, strict=True)]
    return pc.sort_indices(table.only(names).arrow(), keys).to_numpy().astype(np.int64)


def split_sizes(length: int, train: float | None, test: float | None) -> tuple[int, int]:
    """From counts or fractions. A test fraction is rounded up, and a training one down."""

    def count(name: str, size: float, rounding: Callable[[float], int]) -> int:
        if not 0 < size < (1 if isinstance(size, float) else length):
            raise ValueError(f"{name} must be a fraction between 0 and 1, or a count below {length}, not {size}.")
        return rounding(size * length) if isinstance(size, float) else operator.index(size)

    test = 0.25 if test is None and train is None else test
    n_train = None if train is None else count("train_size", train, math.floor)
    n_test = length - (n_train or 0) if test is None else count("test_size", test, math.ceil)
    n_train = length - n_test if n_train is None else n_train
    if n_train == 0 or n_train + n_test > length:
        raise ValueError(f"{length} rows cannot be split into {n_train} for training and {n_test} for testing.")
    return n_train, n_test


def _apportion(counts: Indices, total: int, rng: np.random.Generator) -> Indices:
    """Divide `total` in proportion to `counts`. The largest remainders round up, and ties are drawn by lot."""
    exact = total * counts / counts.sum()
    seats, remainders = np.floor(exact).astype(np.int64), exact - np.floor(exact)
    for remainder in np.unique(remainders)[::-1]:
        if (left := total - seats.sum()) == 0:
            break
        tied = np.flatnonzero(remainders == remainder)
        seats[rng.choice(tied, min(len(tied), left), replace=False)] += 1
    return seats


def stratified(labels: np.ndarray, n_train: int, n_test: int, rng: np.random.Generator) -> tuple[Indices, Indices]:
    counts = np.unique(labels, return_counts=True)[1]
    if counts.min() < 2 or min(n_train, n_test) < len(counts):
        raise ValueError(
            f"To stratify, each class needs two rows, and each split a row for each of the {len(counts)} classes."
        )
    for_train = _apportion(counts, n_train, rng)
    for_test = _apportion(counts - for_train, n_test, rng)
    classes = [
        rows[rng.permutation(len(rows))] for rows in np.split(labels.argsort(kind="stable"), counts.cumsum()[:-1])
    ]
    train = np.concatenate([rows[:a] for rows, a in zip(classes, for_train, strict=True)])
    test = np.concatenate([rows[a : a + b] for rows, a, b in zip(classes, for_train, for_test, strict=True)])
    return rng.permutation(train), rng.permutation(test)


def train_test(
    length: int,
    train: float | None,
    test: float | None,
    shuffle: bool,
    labels: pa.ChunkedArray | None,
    seed: int | None,
    generator: np.random.Generator | None,
) -> tuple[Rows, Rows]:
    n_train, n_test = split_sizes(length, train, test) if length else (0, 0)
    if labels is not None and (labels.null_count or not shuffle):
        raise ValueError("To stratify, shuffle must be True, and the column must have no nulls.")
    if not shuffle or length == 0:
        return range(n_train), range(n_train, n_train + n_test)
    rng = generator_for(seed, generator)
    if labels is not None:
        return stratified(labels.to_numpy(), n_train, n_test, rng)
    order = rng.permutation(length)
    return order[n_test : n_test + n_train], order[:n_test]


def check_mix(count: int, probabilities: Sequence[float] | None, strategy: str) -> None:
    if strategy not in STRATEGIES:
        raise ValueError(f"stopping_strategy must be one of {STRATEGIES}, not {strategy!r}.")
    if probabilities is not None and (
        len(probabilities) != count or min(probabilities) < 0 or not math.isclose(sum(probabilities), 1, abs_tol=1e-8)
    ):
        raise ValueError(f"There must be one probability for each of the {count} datasets, and they must add up to 1.")
    if probabilities is not None and strategy != "first_exhausted" and min(probabilities) == 0:
        raise ValueError("A dataset with a probability of 0 would never be exhausted.")


def interleaved(lengths: Indices, probabilities: Sequence[float] | None, seed: int | None, strategy: str) -> Indices:
    """Rows of the datasets end to end, in the order of the mix."""
    count = len(lengths)
    used = np.ones(len(lengths), bool) if probabilities is None else np.array(probabilities) > 0
    if (lengths[used] == 0).any() and (probabilities is not None or strategy == "all_exhausted"):
        raise ValueError("An empty dataset cannot be interleaved.")
    enough = np.any if strategy == "first_exhausted" else np.all
    if probabilities is None:
        sources = np.tile(np.arange(count), lengths.min() if strategy == "first_exhausted" else lengths.max())
    else:
        rng, draws, seen = np.random.default_rng(seed), [], np.zeros(count, np.int64)
        while not enough((seen >= lengths)[used]):
            draws.append(rng.choice(count, _DRAWS, p=probabilities))
            seen += np.bincount(draws[-1], minlength=count)
        sources = np.concatenate(draws)
    totals = np.bincount(sources, minlength=count)
    turn = np.empty(len(sources), np.int64)  # How often each row's source came before.
    turn[sources.argsort(kind="stable")] = np.arange(len(sources)) - np.repeat(totals.cumsum() - totals, totals)
    keep = turn < lengths[sources] if strategy == STRATEGIES[2] else np.ones(len(sources), bool)
    if probabilities is not None:
        endings = np.flatnonzero(turn == lengths[sources] - 1)
        keep[endings[0 if strategy == "first_exhausted" else -1] + 1 :] = False
    sources, turn = sources[keep], turn[keep]
    return (lengths.cumsum() - lengths)[sources] + turn % lengths[sources]
