"""`Indexed` forms of tensors, of torch's combinators, and of user code."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch

from feedline.core.batch import ArrayBatch, Batch, Indices, Record, Rows, merge
from feedline.core.destination import Destination
from feedline.core.errors import locate
from feedline.core.indexed import Indexed, SlowPath, Traits, in_range
from feedline.core.keys import RandomKey
from feedline.core.memory import buffers
from feedline.core.stacking import has_large_arrays, stack

_PROBES = 64  # Rows of a tensor that go into its identity.


def _all_traits(sources: Sequence[Indexed]) -> Traits:
    return functools.reduce(operator.add, (source.traits() for source in sources))


def _batch_getter(dataset: object) -> Callable[[Sequence[object]], object] | None:
    """Its `__getitems__`, unless a wrapper's `__getattr__` has found one of ours, which would bypass the wrapper."""
    many = getattr(dataset, "__getitems__", None)
    owner = getattr(many, "__self__", dataset)
    return None if owner is not dataset and hasattr(type(owner), "__plan__") else many


class CalledSource:
    """A dataset that is indexed as written. `collated` says that its samples will go through `default_collate`."""

    def __init__(self, dataset: Any, collated: bool = False) -> None:
        self.dataset = dataset
        self.singly = False  # Whether to pass over its `__getitems__`.
        self._large = collated  # Until a sample shows otherwise.

    def __len__(self) -> int:
        return len(self.dataset)

    def take(self, indices: Indices, key: RandomKey) -> Batch:
        samples = self.call(indices.tolist())
        return samples if isinstance(samples, Batch) else Rows(samples)

    def call(self, indices: Sequence[object]) -> Any:
        """`indices` are whatever the sampler made. The result is a `Batch`, or what `__getitems__` returns."""
        dataset, index = self.dataset, None
        many = None if self.singly else _batch_getter(dataset)
        try:
            if many:
                return many(indices)
            if not self._large or len(indices) < 2:
                return [dataset[index := each] for each in indices]
            rest = (dataset[index := each] for each in indices)
            first = next(rest)
            self._large = has_large_arrays(first)
            return stack(first, rest, len(indices)) if self._large else [first, *rest]
        except Exception as error:
            if isinstance(error.__cause__, StopIteration) and error.args == ("generator raised StopIteration",):
                error = error.__cause__
            several = many and len(indices) != 1
            shown = f"one of the samples {list(indices)}" if several else f"sample {indices[0] if many else index}"
            raise locate(error, f"in {shown} of {type(dataset).__name__}")

    def traits(self) -> Traits:
        advice = "is called for each sample. TensorDataset, ImageFolder and tables make a batch at once."
        called = SlowPath(f"{type(self.dataset).__name__}.__getitem__", advice)
        return Traits((f"{called.name}, called as written",), (called,))

    def identity(self) -> list[object]:
        dataset = self.dataset
        identity: list[object] = [type(dataset).__name__, len(dataset) if hasattr(type(dataset), "__len__") else None]
        if isinstance(dataset, torch.utils.data.Subset):
            return [*identity, np.asarray(dataset.indices), *CalledSource(dataset.dataset).identity()]
        return identity


class ListSource(CalledSource):
    """A list of ready samples. Indexing it runs no user code, so it needs neither seeding nor processes."""

    def __init__(self, samples: Sequence[object], collated: bool, sample_bytes: int) -> None:
        super().__init__(samples, collated)
        self._sample_bytes = sample_bytes

    def traits(self) -> Traits:
        return Traits(("a list of ready samples",), sample_bytes=self._sample_bytes)


class ArraySource:
    """The rows of one dense tensor or NumPy array."""

    def __init__(self, data: torch.Tensor | np.ndarray, destination: Destination | None = None) -> None:
        self.data, self.destination = data, destination

    @functools.cached_property
    def _array(self) -> np.ndarray | None:
        try:
            return self.data if isinstance(self.data, np.ndarray) else self.data.numpy()
        except (TypeError, RuntimeError):  # On a GPU, tracking gradients, or of a type that NumPy lacks.
            return None

    @functools.cached_property
    def _row_bytes(self) -> int:
        return self.data.nbytes // max(len(self.data), 1)

    def __reduce__(self) -> tuple[type[ArraySource], tuple[torch.Tensor | np.ndarray]]:
        return ArraySource, (self.data,)

    def __len__(self) -> int:
        return len(self.data)

    def take(self, indices: Indices, key: RandomKey) -> Batch:
        data, array = self.data, self._array
        if self.destination is not None and array is not None and (copy := self.destination.copy_of(data)) is not None:
            return ArrayBatch(copy.index_select(0, torch.from_numpy(in_range(indices, len(data))).to(copy.device)))
        form: Literal["numpy", "tensor"] = "numpy" if data is array else "tensor"
        if array is not None and not array.flags.c_contiguous:  # `take` would copy all of it first.
            return ArrayBatch(np.ascontiguousarray(array[indices]), form)
        if array is not None and self._row_bytes * len(indices) < buffers.SMALL:
            return ArrayBatch(array.take(indices, 0), form)
        indices = in_range(indices, len(data))
        if array is None:
            assert isinstance(data, torch.Tensor)
            return ArrayBatch(data.index_select(0, torch.from_numpy(indices).to(data.device)))
        out = buffers.empty((len(indices), *array.shape[1:]), array.dtype)
        if isinstance(data, torch.Tensor) and out.nbytes > 1 << 20:  # torch copies on several threads.
            torch.index_select(data, 0, torch.from_numpy(indices), out=torch.from_numpy(out))
        else:
            array.take(indices, 0, out, "clip")  # The default mode would fill a copy of `out`.
        return ArrayBatch(out, form)

    def traits(self) -> Traits:
        on_cpu = self._array is not None or self.data.device == torch.device("cpu")
        return Traits(("tensor rows, gathered a batch at a time",), sample_bytes=self._row_bytes if on_cpu else 0)

    def identity(self) -> list[object]:
        step = max(len(self.data) // _PROBES, 1)
        return [len(self.data), self.data[::step]]


class _Wrapping:
    def __init__(self, source: Indexed) -> None:
        self.source = source

    def __len__(self) -> int:
        return len(self.source)

    def traits(self) -> Traits:
        return self.source.traits()

    def identity(self) -> list[object]:
        return self.source.identity()


class ByRows(_Wrapping):
    """A source whose samples must be collated one by one, since the user has changed torch's table of collators."""

    def take(self, indices: Indices, key: RandomKey) -> Batch:
        return Rows(self.source.take(indices, key).rows())

    def traits(self) -> Traits:
        return self.source.traits() + Traits(user_code=(SlowPath("a collator in default_collate_fn_map"),))


class Following(_Wrapping):
    """A source that a worker process plans again once user code has changed that worker's copy of the dataset.

    A `collate_fn` that picks the image size of the next batch does so.
    """

    def __init__(self, source: Indexed, is_current: Callable[[], bool], plan_again: Callable[[], Indexed]) -> None:
        super().__init__(source)
        self._is_current, self._plan_again = is_current, plan_again

    def take(self, indices: Indices, key: RandomKey) -> Batch:
        if torch.utils.data.get_worker_info() is not None and not self._is_current():
            self.source = self._plan_again()
        return self.source.take(indices, key)


class SubsetSource:
    """A subset. Saved states know some by the name that they have when they are `CalledSource`."""

    def __init__(self, source: Indexed, indices: Indices, known_as: CalledSource | None = None) -> None:
        self.source, self.indices, self.known_as = source, indices, known_as
        self.listed: list[int] | None = None  # The user's own list, where an edit must show in the next batch.

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, indices: Indices, key: RandomKey) -> Batch:
        if self.listed is None:
            return self.source.take(self.indices.take(indices), key)
        return self.source.take(np.array([self.listed[index] for index in indices.tolist()], np.int64), key)

    def traits(self) -> Traits:
        return self.source.traits()

    def identity(self) -> list[object]:
        return [self.indices, self.source.identity()] if self.known_as is None else self.known_as.identity()


def _ask_singly(source: Indexed) -> None:
    """torch's `ConcatDataset` never calls a part's `__getitems__`, which may thus return a finished batch."""
    if isinstance(source, CalledSource):
        source.singly = True
    elif isinstance(source, SubsetSource):
        _ask_singly(source.source)
    elif isinstance(source, StackSource):
        for field in source.sources:
            _ask_singly(field)


def _split_among(edges: np.ndarray, indices: np.ndarray) -> list[tuple[int, np.ndarray, np.ndarray]]:
    """For each part that `indices` touch: its number, their places among `indices`, and their indices inside it."""
    indices = in_range(indices, int(edges[-1]))
    parts = edges.searchsorted(indices, "right") - 1
    order = parts.argsort(kind="stable")
    parts = parts[order]
    inner = indices[order] - edges[parts]
    cuts = [0, *(np.flatnonzero(parts[1:] != parts[:-1]) + 1).tolist(), len(parts)]
    return [(int(parts[a]), order[a:b], inner[a:b]) for a, b in itertools.pairwise(cuts)]


class ConcatSource:
    """Sources end to end."""

    def __init__(self, sources: Sequence[Indexed], ends: Sequence[int]) -> None:
        self.sources, self._edges = sources, [0, *ends]
        self.edges = np.array(self._edges)
        for source in sources:
            _ask_singly(source)

    def __len__(self) -> int:
        return int(self.edges[-1])

    def take(self, indices: Indices, key: RandomKey) -> Batch:
        if len(indices) == 1 and 0 <= (index := indices.item()) < self._edges[-1]:
            part = bisect.bisect_right(self._edges, index) - 1
            return self.sources[part].take(indices - self._edges[part], key)
        shares = _split_among(self.edges, indices)
        parts = [self.sources[part].take(inner, key.select(places)) for part, places, inner in shares]
        return merge(parts, [places for _, places, _ in shares])

    def traits(self) -> Traits:
        each = [source.traits().sample_bytes for source in self.sources]
        return dataclasses.replace(_all_traits(self.sources), sample_bytes=max(each))

    def identity(self) -> list[object]:
        return ["joined", *(source.identity() for source in self.sources)]


class StackSource:
    """Sources side by side."""

    def __init__(self, sources: Sequence[Indexed], names: Sequence[str] | None = None) -> None:
        self.sources, self.names = sources, names
        self._draws = _all_traits(sources).draws

    def __len__(self) -> int:
        return len(self.sources[0])

    def take(self, indices: Indices, key: RandomKey) -> Batch:
        if self._draws:  # Two views of one image must not get the same crop.
            return Record([source.take(indices, key.branch(n)) for n, source in enumerate(self.sources)], self.names)
        return Record([source.take(indices, key) for source in self.sources], self.names)

    def traits(self) -> Traits:
        return _all_traits(self.sources)

    def identity(self) -> list[object]:
        return [self.names, *(source.identity() for source in self.sources)]
