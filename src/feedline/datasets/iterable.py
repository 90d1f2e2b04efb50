"""The streaming dataset. Each verb adds a step to an immutable plan."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from feedline.core.errors import checked_count
from feedline.core.names import Names, listed
from feedline.datasets.applying import Call, nothing
from feedline.datasets.features import Features
from feedline.datasets.file_shards import narrowed
from feedline.datasets.formatting import Format
from feedline.datasets.generator_shards import GeneratorShards
from feedline.datasets.info import DatasetInfo
from feedline.datasets.iterable_base import StreamBase
from feedline.datasets.piece import Piece
from feedline.datasets.stream_steps import Filter, Map, Pack
from feedline.streams.plan import Plan, Shuffling
from feedline.streams.source import Source
from feedline.streams.steps import Apply, Change, Group, Repeat, Slice


def _add_cell(name: str, column: Sequence[Any], row: Any, index: int) -> dict[str, Any]:
    if name in row:
        raise ValueError(f"There is a column {name!r} already.")
    if index >= len(column):
        raise ValueError(f"The new column {name!r} has {len(column)} values, and the stream has more rows.")
    return {name: column[index]}


class IterableDataset(StreamBase):
    """Rows that are read as they are used. They come in the same order for any number of workers in our loader.

    >>> stream = load_dataset("json", data_files="s3://bucket/*.jsonl", split="train", streaming=True)
    >>> stream = stream.shuffle(seed=0).map(tokenize).pack(1024).with_format("torch")
    """

    @classmethod
    def from_generator(
        cls,
        generator: Callable[..., Iterable[Any]],
        features: Features | None = None,
        gen_kwargs: dict[str, Any] | None = None,
        split: str = "train",
    ) -> Self:
        """The lists in `gen_kwargs` are its shards."""
        return cls(
            Source.of(GeneratorShards(generator, gen_kwargs or {}, features and Features(features))), split=split
        )

    @classmethod
    def joined(
        cls, streams: Sequence[IterableDataset], plan: Plan, info: DatasetInfo | None, split: str | None
    ) -> Self:
        """For a `plan` that is made of these streams'. The format is kept if they all have the same."""
        if len({stream.ranks for stream in streams}) > 1:
            raise ValueError("Streams that are joined must all be split by node alike, or none of them.")
        alike = all(stream._format == streams[0]._format for stream in streams)
        dataset = cls(plan, info, split, streams[0]._format if alike else None)
        dataset.ranks = streams[0].ranks
        dataset.entropy = next((s.entropy for s in streams if s.entropy), 0)
        return dataset.with_plan(plan)

    # Picking rows

    def shuffle(
        self,
        seed: int | None = None,
        generator: np.random.Generator | None = None,
        buffer_size: int = 1000,
        max_buffer_input_shards: int = 10,
    ) -> Self:
        """Permute the blocks or shards, then the rows in windows of at least `buffer_size`, anew in each epoch."""
        if seed is None and generator is not None:
            seed = int(copy.deepcopy(generator).integers(2**62))
        seed = None if seed is None else operator.index(seed)
        shuffling = Shuffling(
            seed,
            checked_count("buffer_size", buffer_size),
            checked_count("max_buffer_input_shards", max_buffer_input_shards),
        )
        return self.with_plan(self.plan.shuffled(shuffling))

    def take(self, n: int) -> Self:
        return self.with_plan(Slice(self.plan, 0, checked_count("n", n, 0)))

    def skip(self, n: int) -> Self:
        return self.with_plan(Slice(self.plan, checked_count("n", n, 0), None))

    def shard(self, num_shards: int, index: int, contiguous: bool = True) -> Self:
        """A share of the whole shards."""
        if not 0 <= index < num_shards:
            raise ValueError(f"The index of a shard must be from 0 to {num_shards - 1}, not {index}.")
        plan = self.plan.sharded(num_shards, index, contiguous)
        if plan.num_shards == 0:
            raise ValueError(
                f"This stream has {self.num_shards} shards, so part {index} of {num_shards} would be empty. "
                "split_dataset_by_node also divides a shard."
            )
        return self.with_plan(plan)

    def reshard(self) -> Self:
        """Make each row group of Parquet, or block of a table, a shard. That matters only to `shard` and the ranks."""
        return self.with_plan(self.plan.resharded())

    def repeat(self, num_times: int | None) -> Self:
        """Without end for None. Each lap is shuffled anew."""
        return self.with_plan(Repeat(self.plan, None if num_times is None else max(num_times, 0)))

    # Computing

    def _call(self, function: Any, input_columns: Names | None, batch_size: int | None, **how: Any) -> Call:
        columns = None if input_columns is None else listed(input_columns)
        return Call(
            function, input_columns=columns, batch_size=batch_size if batch_size and batch_size > 0 else 2**62, **how
        )

    def map(
        self,
        function: Callable[..., Any] | None = None,
        with_indices: bool = False,
        input_columns: Names | None = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        drop_last_batch: bool = False,
        remove_columns: Names | None = None,
        features: Features | None = None,
        fn_kwargs: dict[str, Any] | None = None,
    ) -> Self:
        """As `Dataset.map`, as the rows are read. In our loader it runs on all the workers."""
        removed = listed(remove_columns or ())
        how = {
            "with_indices": with_indices,
            "batched": batched,
            "fn_kwargs": fn_kwargs or {},
            "features": features and Features(features),
        }
        call = self._call(function or nothing, input_columns, batch_size, remove_columns=removed, **how)
        return self.with_plan(Apply.of(self.plan, Map(call, self._format, drop_last_batch)))

    def filter(
        self,
        function: Callable[..., Any] | None = None,
        with_indices: bool = False,
        input_columns: Names | None = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        fn_kwargs: dict[str, Any] | None = None,
    ) -> Self:
        call = self._call(
            function, input_columns, batch_size, with_indices=with_indices, batched=batched, fn_kwargs=fn_kwargs or {}
        )
        return self.with_plan(self.plan if function is None else Apply.of(self.plan, Filter(call, self._format)))

    def batch(self, batch_size: int, *, drop_last_batch: bool = False) -> Self:
        """Make each `batch_size` rows into one row of lists."""
        return self.with_plan(Group(self.plan, checked_count("batch_size", batch_size), drop_last_batch, Piece.nested))

    def pack(self, length: int, columns: Names | None = None, drop_last: bool = True) -> Self:
        """Join token sequences end to end, and cut them into rows of `length`. Add any separator with `map` first.

        `columns` are by default all that hold sequences of numbers, and the others are dropped.
        """
        return self.with_plan(Pack(self.plan, checked_count("length", length), listed(columns or ()), drop_last))

    # Changing columns

    def _change(self, method: str, argument: Any, renamed: Mapping[str, str] | None = None) -> Self:
        dataset = self.with_plan(Change(self.plan, operator.methodcaller(method, argument), f"columns: {method}"))
        if renamed and self._format.columns is not None:
            dataset._format = self._format.following(renamed, (), [renamed.get(n, n) for n in self._format.columns])
        return dataset

    def select_columns(self, column_names: Names) -> Self:
        names = listed(column_names)
        return self.with_plan(narrowed(self.plan, lambda present: [n for n in present if n in names]))._change(
            "only", names
        )

    def remove_columns(self, column_names: Names) -> Self:
        names = listed(column_names)
        plan = narrowed(
            self.plan, lambda present: [n for n in present if n not in names] if set(names) <= set(present) else []
        )
        return self._change("without", names) if plan is self.plan else self.with_plan(plan)

    def rename_column(self, original_column_name: str, new_column_name: str) -> Self:
        return self.rename_columns({original_column_name: new_column_name})

    def rename_columns(self, column_mapping: Mapping[str, str]) -> Self:
        return self._change("renamed", dict(column_mapping), column_mapping)

    def add_column(self, name: str, column: Sequence[Any]) -> Self:
        added = self.map(functools.partial(_add_cell, name, column), with_indices=True)
        return added.skip(0)  # A later shuffle or split must not get ahead of it, since cells go by row number.

    def cast(self, features: Features) -> Self:
        return self._change("cast", Features(features))

    def cast_column(self, column: str, feature: Any) -> Self:
        return self.cast(Features({column: feature}))

    def decode(self, enable: bool = True, num_threads: int | None = None) -> Self:
        """Give images and sounds decoded, or as bytes and paths. Workers decode them, whatever `num_threads` says."""
        return self._change("decoding", enable)

    def with_format(
        self,
        type: str | None = None,
        columns: Names | None = None,
        output_all_columns: bool = False,
        **format_kwargs: Any,
    ) -> Self:
        """As `Dataset.with_format`."""
        dataset = self.with_plan(self.plan)
        dataset._format = Format.checked(type, columns, output_all_columns, format_kwargs)
        return dataset

    def with_transform(self, transform: Any, columns: Names | None = None, output_all_columns: bool = False) -> Self:
        """As `Dataset.with_transform`."""
        return self.with_format("custom", columns, output_all_columns, transform=transform)
