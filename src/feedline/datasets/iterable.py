"""The streaming dataset. Each verb adds a step to an immutable plan."""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from feedline.core.errors import checked_count
from feedline.core.names import Names, listed
from feedline.datasets._formats.formatting import Format
from feedline.datasets._iterable_base import StreamBase
from feedline.datasets._map.calls import Call, nothing
from feedline.datasets._stream.chunk import ABSENT, TableChunk
from feedline.datasets._stream.features import Cast
from feedline.datasets._stream.file_shards import narrowed
from feedline.datasets._stream.generator_shards import GeneratorShards
from feedline.datasets._stream.layouts import Layouts
from feedline.datasets._stream.packing import Pack
from feedline.datasets._stream.steps import Filter, Map, StreamCall
from feedline.datasets._types import Transform
from feedline.datasets.features import Feature, Features
from feedline.datasets.info import DatasetInfo
from feedline.streams.applying import Apply, Function, V
from feedline.streams.plan import Plan, Shuffling
from feedline.streams.sides import note_side
from feedline.streams.source import Source
from feedline.streams.steps import Change, Group, Repeat, Seeded, Slice


def _add_cell(name: str, column: Sequence[object], row: Container[str], index: int) -> dict[str, object]:
    if name in row:
        raise ValueError(f"There is a column {name!r} already.")
    if index >= len(column):
        raise ValueError(f"The new column {name!r} has {len(column)} values, and the stream has more rows.")
    return {name: column[index]}


def _call(
    function: Callable[..., object],
    with_indices: bool,
    input_columns: Names | None,
    batched: bool,
    batch_size: int | None,
    fn_kwargs: dict[str, object] | None,
) -> Call:
    columns, size = None if input_columns is None else listed(input_columns), max(batch_size or 0, 0) or 2**62
    return Call(
        function, with_indices, input_columns=columns, batched=batched, batch_size=size, fn_kwargs=fn_kwargs or {}
    )


class IterableDataset(StreamBase):
    """Rows that are read as they are used. They come in the same order for any number of workers in our loader.

    >>> stream = load_dataset("json", data_files="s3://bucket/*.jsonl", split="train", streaming=True)
    >>> stream = stream.shuffle(seed=0).map(tokenize).pack(1024).with_format("torch")
    """

    @classmethod
    def from_generator(
        cls,
        generator: Callable[..., Iterable[Mapping[str, object]]],
        features: Features | None = None,
        gen_kwargs: Mapping[str, object] | None = None,
        split: str = "train",
    ) -> Self:
        """A stream of the dicts that a generator function yields. The function is called again in each epoch.

        Lists among the `gen_kwargs` are the stream's shards: each call gets a list with one of their items.

        >>> def lines(paths):
        ...     for path in paths:
        ...         yield from ({"text": line} for line in open(path))
        >>> stream = IterableDataset.from_generator(lines, gen_kwargs={"paths": ["a.txt", "b.txt"]})
        """
        shards = GeneratorShards(generator, gen_kwargs or {}, features and Features(features))
        return cls(Source.of(shards), split=split)

    @classmethod
    def joined(
        cls, streams: Sequence[IterableDataset], layouts: Layouts, info: DatasetInfo | None, split: str | None
    ) -> Self:
        """The stream for `layouts` that join the plans of these streams. It keeps their format if they all have the
        same.
        """
        if len({stream.ranks for stream in streams}) > 1:
            raise ValueError("Streams that are joined must all be split by node alike, or none of them.")
        alike = all(stream._format == streams[0]._format for stream in streams)
        dataset = cls(layouts, info, split, streams[0]._format if alike else None)
        dataset.ranks = streams[0].ranks
        dataset.shares = streams[0].shares if all(stream.shares == streams[0].shares for stream in streams) else ()
        return dataset.with_layouts(layouts)

    # Picking rows

    def shuffle(
        self,
        seed: int | None = None,
        generator: np.random.Generator | None = None,
        buffer_size: int = 1000,
        max_buffer_input_shards: int = 10,
    ) -> Self:
        """Permute the blocks or shards, and then the rows in windows of at least `buffer_size`, anew in each epoch.

        A window mixes the rows of about `max_buffer_input_shards` blocks or shards.

        >>> stream = stream.shuffle(seed=0, buffer_size=10_000)
        """
        if seed is None and generator is not None:
            seed = int(copy.deepcopy(generator).integers(2**62))
        seed = None if seed is None else operator.index(seed)
        size = checked_count("buffer_size", buffer_size)
        inputs = checked_count("max_buffer_input_shards", max_buffer_input_shards)
        shuffling = Shuffling(seed, size, inputs, lot=self.new_lot() if seed is None else None)
        return self._each_its_way(lambda plan, is_current: plan.shuffled(shuffling._replace(thorough=is_current)))

    def _each_its_way(self, verb: Callable[[Plan[TableChunk], bool], Plan[TableChunk]]) -> Self:
        return self.with_layouts(self.layouts.each_its_way(verb))

    def _slice(self, start: int, stop: int | None) -> Self:
        if (step := Slice(self.plan, start, stop)).pins:
            for lot in self.lots:
                lot.add_side(step.side)
        note_side(Slice(self.layouts.current, start, stop))
        return self.then(lambda plan: Slice(plan, start, stop))

    def take(self, n: int) -> Self:
        """The first `n` rows. After a shuffle, `set_epoch` picks new ones.

        If a `skip` is made of the same stream, or there are several ranks, they are the same rows in every epoch. So
        they never overlap with those of `skip(n)`.

        >>> validation, train = stream.take(1000), stream.skip(1000)
        """
        return self._slice(0, checked_count("n", n, 0))

    def skip(self, n: int) -> Self:
        """All but the first `n` rows. See `take`."""
        return self._slice(checked_count("n", n, 0), None)

    def shard(self, num_shards: int, index: int, contiguous: bool = True) -> Self:
        """Divide the stream's whole shards into `num_shards` parts, and keep the part `index`.

        A part has consecutive shards if `contiguous`, and otherwise every `num_shards`th one.
        """
        if not 0 <= index < num_shards:
            raise ValueError(f"The index of a shard must be from 0 to {num_shards - 1}, not {index}.")
        dataset = self.then(lambda plan: plan.sharded(num_shards, index, contiguous))
        dataset.shares = (*self.shares, (index, num_shards))
        if dataset.num_shards == 0:
            raise ValueError(
                f"This stream has {self.num_shards} shards, so part {index} of {num_shards} would be empty. "
                "split_dataset_by_node also divides a shard."
            )
        return dataset

    def reshard(self) -> Self:
        """Make each row group of Parquet, or block of a table, a shard. That matters only to `shard` and the ranks."""
        return self.then(lambda plan: plan.resharded())

    def repeat(self, num_times: int | None) -> Self:
        """The stream `num_times` over, or without end for None. A shuffle before it gives each lap a new order."""
        return self.then(lambda plan: Repeat(plan, None if num_times is None else max(num_times, 0)))

    # Computing

    def _apply(self, function: Function[TableChunk, V], first: Function[TableChunk, V] | None = None) -> Self:
        """`first` stands for the function in the first layout."""
        for earlier in filter(None, (step.effects for step in self.plan.walk())):
            function.effects.changes |= function.effects.reaches & earlier.changes  # It reads what that one writes.
        work = Seeded(function)
        works = {True: work, False: work if first is None else Seeded(first)}
        return self._each_its_way(lambda plan, is_current: Apply(plan, works[is_current], ordered=is_current))

    def map(
        self,
        function: Callable[..., object] | None = None,
        with_indices: bool = False,
        input_columns: Names | None = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        drop_last_batch: bool = False,
        remove_columns: Names | None = None,
        features: Features | None = None,
        fn_kwargs: dict[str, object] | None = None,
    ) -> Self:
        """Update each row with the dict that `function` returns, as the rows are read.

        The arguments are those of `Dataset.map`. In our loader the function runs on all the workers.

        >>> stream = stream.map(lambda rows: tokenizer(rows["text"]), batched=True, remove_columns="text")
        """
        call = _call(function or nothing, with_indices, input_columns, batched, batch_size, fn_kwargs)
        removed, declared = listed(remove_columns or ()), features and Features(features)
        call = dataclasses.replace(call, remove_columns=removed, features=declared, missing=ABSENT)
        current = copy.copy(first := Map(call, self._format, drop_last_batch))  # The two share their effects.
        current.call = StreamCall(**vars(call))
        return self._apply(current, first)

    def filter(
        self,
        function: Callable[..., object] | None = None,
        with_indices: bool = False,
        input_columns: Names | None = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        fn_kwargs: dict[str, object] | None = None,
    ) -> Self:
        """Keep the rows for which `function` is true, as they are read. The arguments are those of `Dataset.filter`.

        >>> stream = stream.filter(lambda row: len(row["text"]) > 100)
        """
        if function is None:
            return self.with_layouts(self.layouts)
        call = _call(function, with_indices, input_columns, batched, batch_size, fn_kwargs)
        return self._apply(Filter(call, self._format))

    def batch(self, batch_size: int, *, drop_last_batch: bool = False) -> Self:
        """Make each `batch_size` rows into one row of lists."""
        size = checked_count("batch_size", batch_size)
        return self._each_its_way(
            lambda plan, is_current: Group(plan, size, drop_last_batch, TableChunk.nested, is_current)
        )

    def pack(self, length: int, columns: Names | None = None, drop_last: bool = True) -> Self:
        """Join token sequences end to end, and cut them into rows of `length`. Add any separator with `map` first.

        `columns` are by default all that hold sequences of numbers, and the others are dropped.
        """
        length, names = checked_count("length", length), listed(columns or ())
        return self._each_its_way(lambda plan, is_current: Pack(plan, length, names, drop_last, agrees=is_current))

    # Changing columns

    def _change(self, name: str, change: Callable[[TableChunk], TableChunk]) -> Self:
        """Saved states depend on the `name`."""
        return self.then(lambda plan: Change(plan, change, name))

    def select_columns(self, column_names: Names) -> Self:
        """Keep only these columns, in this order. Directly on Parquet files, the others are not even read."""
        names = listed(column_names)
        narrow = self.then(lambda plan: narrowed(plan, lambda present: [n for n in present if n in names]))
        return narrow._change("only", functools.partial(TableChunk.only, names=names))

    def remove_columns(self, column_names: Names) -> Self:
        """Drop these columns. Directly on Parquet files, they are not even read."""
        names = listed(column_names)

        def others(present: list[str]) -> list[str]:
            return [name for name in present if name not in names] if set(names) <= set(present) else []

        narrow = self.then(lambda plan: narrowed(plan, others))
        without = functools.partial(TableChunk.without, names=names)
        return self._change("without", without) if narrow.plan is self.plan else narrow

    def rename_column(self, original_column_name: str, new_column_name: str) -> Self:
        """Give one column another name."""
        return self.rename_columns({original_column_name: new_column_name})

    def rename_columns(self, column_mapping: Mapping[str, str]) -> Self:
        """Rename columns, by a mapping from their old names to their new ones."""
        mapping, shown = dict(column_mapping), self._format.columns
        dataset = self._change("renamed", functools.partial(TableChunk.renamed, mapping=mapping))
        if mapping and shown is not None:
            dataset._format = self._format.following(mapping, (), [mapping.get(name, name) for name in shown])
        return dataset

    def add_column(self, name: str, column: Sequence[object]) -> Self:
        """Add a column, which must have a value for each row of the stream."""
        added = self.map(functools.partial(_add_cell, name, column), with_indices=True)
        return added.skip(0)  # A later shuffle or split must not get ahead of it, since cells go by row number.

    def cast(self, features: Features) -> Self:
        """Convert the columns to these features, as the rows are read."""
        return self._change("cast", Cast(Features(features)))

    def cast_column(self, column: str, feature: Feature) -> Self:
        """Convert one column to this feature, as the rows are read.

        >>> stream = stream.cast_column("audio", Audio(sampling_rate=16_000))
        """
        return self._change("cast", functools.partial(TableChunk.cast, features=Features({column: feature})))

    def decode(self, enable: bool = True, num_threads: int | None = None) -> Self:
        """Give images and sounds decoded, or as bytes and paths. Workers decode them, whatever `num_threads` says."""
        return self._change("decoding", functools.partial(TableChunk.decoding, enable=enable))

    def with_format(
        self,
        type: str | None = None,
        columns: Names | None = None,
        output_all_columns: bool = False,
        **format_kwargs: Any,
    ) -> Self:
        """The stream with its values given in another format, such as "torch" or "numpy". See `Dataset.with_format`."""
        dataset = self.with_layouts(self.layouts)
        dataset._format = Format.checked(type, columns, output_all_columns, format_kwargs)
        return dataset

    def with_transform(
        self, transform: Transform | None, columns: Names | None = None, output_all_columns: bool = False
    ) -> Self:
        """The stream with `transform` applied to its rows as they are given out. See `Dataset.with_transform`."""
        return self.with_format("custom", columns, output_all_columns, transform=transform)
