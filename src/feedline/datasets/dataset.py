"""`Dataset` and `DatasetDict`, which share a module because each makes the other.

Each verb is a few lines here, and its work is in the module for that job. Indexing and formats are in
`_dataset_base.py`, and constructors and exports in `_dataset_transfer.py`.
"""

from __future__ import annotations

import html
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from feedline.core.deferred import Deferred
from feedline.core.names import Names
from feedline.datasets._build import columns as column_verbs
from feedline.datasets._build import constructors
from feedline.datasets._by_split import BySplit, Splits, each, each_in_place
from feedline.datasets._dataset_transfer import DatasetTransfers
from feedline.datasets._formats.encoding import columns_of
from feedline.datasets._io import disk
from feedline.datasets._io.pushing import Push
from feedline.datasets._map.calls import Call, nothing
from feedline.datasets._table import selection
from feedline.datasets._table.table import concatenate
from feedline.datasets.features import Features

if TYPE_CHECKING:
    from feedline.datasets._map import tasks
else:
    tasks = Deferred("feedline.datasets._map.tasks")  # It seeds torch's generator.


class Dataset(DatasetTransfers):
    """An immutable table of rows, memory-mapped if it is on disk.

    Verbs return a new one, and copy only what they change.

    >>> dataset = Dataset.from_dict({"data": [[1, 2], [3, 4]]}).with_format("torch")
    >>> dataset[0]
    {'data': tensor([1, 2])}
    """

    # Picking rows. These make only an index, which is always in memory and never cached.

    def select(self, indices: Iterable[int], keep_in_memory: bool = False) -> Self:
        return self._with(self._table.select(selection.rows_of(indices, len(self))))

    def take(self, n: int) -> Self:
        return self.select(range(n))

    def skip(self, n: int) -> Self:
        return self.select(range(n, len(self)))

    def shard(self, num_shards: int, index: int, contiguous: bool = True, keep_in_memory: bool = False) -> Self:
        return self.select(selection.shard(len(self), num_shards, index, contiguous))

    def shuffle(
        self,
        seed: int | None = None,
        generator: np.random.Generator | None = None,
        keep_in_memory: bool = False,
        load_from_cache_file: bool | None = None,
    ) -> Self:
        return self._with(self._table.select(selection.generator_for(seed, generator).permutation(len(self))))

    def sort(
        self,
        column_names: Names,
        reverse: bool | Sequence[bool] = False,
        null_placement: str = "at_end",
        keep_in_memory: bool = False,
        load_from_cache_file: bool | None = None,
    ) -> Self:
        return self.select(selection.sort_order(self._table, column_names, reverse, null_placement))

    def repeat(self, num_times: int) -> Self:
        return self._with(concatenate([self._table] * num_times)) if num_times > 0 else self.take(0)

    def train_test_split(
        self,
        test_size: float | None = None,
        train_size: float | None = None,
        shuffle: bool = True,
        stratify_by_column: str | None = None,
        seed: int | None = None,
        generator: np.random.Generator | None = None,
        keep_in_memory: bool = False,
        load_from_cache_file: bool | None = None,
    ) -> DatasetDict:
        """A `DatasetDict` of "train" and "test". Sizes are counts or fractions, and a quarter is for testing by
        default.
        """
        labels = None if stratify_by_column is None else self._table.only([stratify_by_column]).arrow()[0]
        train, test = selection.train_test(len(self), train_size, test_size, shuffle, labels, seed, generator)
        return DatasetDict(train=self.select(train), test=self.select(test))

    # Computing

    def _call(self, function: Any, input_columns: Names | None, batch_size: int | None, **how: Any) -> Call:
        columns = None if input_columns is None else self._table.check(input_columns)
        return Call(
            function,
            input_columns=columns,
            batch_size=batch_size if batch_size and batch_size > 0 else max(len(self), 1),
            **how,
        )

    def map(
        self,
        function: Callable[..., Any] | None = None,
        with_indices: bool = False,
        with_rank: bool = False,
        input_columns: Names | None = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        drop_last_batch: bool = False,
        remove_columns: Names | None = None,
        keep_in_memory: bool = False,
        load_from_cache_file: bool | None = None,
        *,
        writer_batch_size: int | None = None,
        features: Features | None = None,
        fn_kwargs: dict[str, Any] | None = None,
        num_proc: int | None = None,
        new_fingerprint: str | None = None,
        desc: str | None = None,
        executor: str = "auto",
    ) -> Self:
        """Add or replace the columns that `function` returns, for each row or, if `batched`, for each batch.

        The result is reused by a later call if the data, the code and all that the code can read are the same, or if
        `new_fingerprint` is. Otherwise the `feedline` log says why not. With `executor="ray"` it runs on the connected
        cluster, on `num_proc` workers or one for each CPU.

        >>> dataset.map(lambda batch: tokenizer(batch["text"]), batched=True, num_proc=4)
        """
        how = {"with_indices": with_indices, "with_rank": with_rank, "batched": batched, "fn_kwargs": fn_kwargs or {}}
        removed = self._table.check(remove_columns or ())
        features = None if features is None else Features(features)
        call = self._call(
            function or nothing, input_columns, batch_size, remove_columns=removed, features=features, **how
        )
        settings = tasks.Settings(
            keep_in_memory, load_from_cache_file, writer_batch_size, num_proc, new_fingerprint, desc, executor
        )
        return self._with(tasks.map_table(self._table, self._format, call, settings, drop_last_batch))

    def filter(
        self,
        function: Callable[..., Any] | None = None,
        with_indices: bool = False,
        with_rank: bool = False,
        input_columns: Names | None = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        keep_in_memory: bool = False,
        load_from_cache_file: bool | None = None,
        *,
        writer_batch_size: int | None = None,
        fn_kwargs: dict[str, Any] | None = None,
        num_proc: int | None = None,
        new_fingerprint: str | None = None,
        desc: str | None = None,
        executor: str = "auto",
    ) -> Self:
        """Keep the rows for which `function` is true. It is called and cached as in `map`."""
        if function is None:
            return self._with(self._table)
        how = {"with_indices": with_indices, "with_rank": with_rank, "batched": batched, "fn_kwargs": fn_kwargs or {}}
        settings = tasks.Settings(
            keep_in_memory, load_from_cache_file, writer_batch_size, num_proc, new_fingerprint, desc, executor
        )
        call = self._call(function, input_columns, batch_size, **how)
        return self._with(tasks.filter_table(self._table, self._format, call, settings))

    def flatten_indices(self, keep_in_memory: bool = False) -> Self:
        """Copy the rows into their present order, so that reading them in turn is sequential."""
        return self._with(column_verbs.rewrite(self._table, self._table.features, "Flattening", keep_in_memory))

    # Changing columns

    def select_columns(self, column_names: Names) -> Self:
        return self._with(self._table.only(self._table.check(column_names)))

    def remove_columns(self, column_names: Names) -> Self:
        return self._with(column_verbs.without(self._table, column_names))

    def rename_column(self, original_column_name: str, new_column_name: str) -> Self:
        return self.rename_columns({original_column_name: new_column_name})

    def rename_columns(self, column_mapping: Mapping[str, str]) -> Self:
        return self._with(column_verbs.rename(self._table, column_mapping), column_mapping)

    def add_column(self, name: str, column: Any, *, feature: Any = None) -> Self:
        added = constructors.from_columns({name: column}, None if feature is None else Features({name: feature}))
        return self._with(column_verbs.side_by_side([self._table, added]))

    def add_item(self, item: Mapping[str, Any]) -> Self:
        row = constructors.from_columns(columns_of([item]), None, before=self._table.features)
        return self._with(column_verbs.end_to_end([self._table, row]))

    def flatten(self, *, max_depth: int = 16) -> Self:
        """Make each field of a struct a column of its own, named `struct.field`."""
        return self._with(column_verbs.flatten(self._table, max_depth))

    def cast(
        self, features: Features, *, keep_in_memory: bool = False, load_from_cache_file: bool | None = None
    ) -> Self:
        """Change the columns to these features. A value that would change raises."""
        return self._with(
            column_verbs.cast_table(self._table, Features(features), keep_in_memory, load_from_cache_file)
        )

    def cast_column(self, column: str, feature: Any) -> Self:
        return self.cast(Features({**self._table.features, self._table.check(column)[0]: feature}))

    def class_encode_column(
        self, column: str, include_nulls: bool = False, *, names: Sequence[str] | None = None
    ) -> Self:
        """Make a column into a `ClassLabel` of its values, sorted as text, or of these `names`."""
        return self._with(column_verbs.encode_classes(self._table, column, include_nulls, names))


def _reads(name: str) -> Any:
    def read(cls: Any, path_or_paths: Mapping[str, Any], **options: Any) -> Any:
        return cls({split: getattr(Dataset, name)(paths, split, **options) for split, paths in path_or_paths.items()})

    return classmethod(read)


class DatasetDict(Splits[Dataset]):
    """A verb is done to every split."""

    map, filter, sort = each(Dataset.map), each(Dataset.filter), each(Dataset.sort)
    flatten, flatten_indices = each(Dataset.flatten), each(Dataset.flatten_indices)
    cast, cast_column = each(Dataset.cast), each(Dataset.cast_column)
    select_columns, remove_columns = each(Dataset.select_columns), each(Dataset.remove_columns)
    rename_column, rename_columns = each(Dataset.rename_column), each(Dataset.rename_columns)
    with_format, with_transform = each(Dataset.with_format), each(Dataset.with_transform)
    set_format, reset_format = each_in_place(Dataset.set_format), each_in_place(Dataset.reset_format)
    set_transform = each_in_place(Dataset.set_transform)

    column_names, num_rows, num_columns = BySplit[list[str]](), BySplit[int](), BySplit[int]()
    shape, data, cache_files = BySplit[tuple[int, int]](), BySplit[pa.Table](), BySplit[list[dict[str, str]]]()

    from_csv, from_json = _reads("from_csv"), _reads("from_json")
    from_parquet, from_text = _reads("from_parquet"), _reads("from_text")

    def _repr_html_(self) -> str:
        return "".join(f"<h4>{html.escape(str(split))}</h4>{dataset._repr_html_()}" for split, dataset in self.items())

    def shuffle(self, seeds: int | Mapping[str, int] | None = None, seed: int | None = None, **options: Any) -> Self:
        """With one seed for all, or one for each split."""
        chosen = seed if seeds is None else seeds
        return type(self)(
            {s: d.shuffle(chosen[s] if isinstance(chosen, Mapping) else chosen, **options) for s, d in self.items()}
        )

    def unique(self, column: str) -> dict[str, list[Any]]:
        return {split: dataset.unique(column) for split, dataset in self.items()}

    def class_encode_column(self, column: str, include_nulls: bool = False) -> Self:
        """The classes are those of all the splits, so each has one number even if a split lacks it."""
        encoded = {split: dataset.class_encode_column(column, include_nulls) for split, dataset in self.items()}
        names = sorted({name for dataset in encoded.values() for name in dataset.features[column].names})
        return type(self)(
            {split: dataset.class_encode_column(column, include_nulls, names=names) for split, dataset in self.items()}
        )

    def save_to_disk(
        self,
        dataset_dict_path: str | os.PathLike[str],
        max_shard_size: Any = None,
        num_shards: Mapping[str, int] | None = None,
        num_proc: int | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        """All the splits are replaced at once."""
        disk.save(
            {str(split): dataset.as_saved() for split, dataset in self.items()},
            dataset_dict_path,
            max_shard_size,
            num_shards,
            num_proc,
            storage_options,
        )

    def push_to_hub(
        self, repo_id: str, config_name: str = "default", set_default: bool | None = None, **options: Any
    ) -> Any:
        """Replace these splits on the Hub, in one commit. `options` are the fields of `pushing.Push`."""
        tables = {str(split): dataset.as_saved().table for split, dataset in self.items()}
        return Push(repo_id, config_name, set_default, **options).run(tables)

    @classmethod
    def load_from_disk(
        cls,
        dataset_dict_path: str | os.PathLike[str],
        keep_in_memory: bool | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> Self:
        saved = disk.load(dataset_dict_path, bool(keep_in_memory), storage_options)
        if isinstance(saved, disk.Saved):
            raise FileNotFoundError(f"{dataset_dict_path} holds a single dataset. Use Dataset.load_from_disk.")
        return cls({name: Dataset.from_saved(split) for name, split in saved.items()})

    @classmethod
    def from_hf(cls, splits: Mapping[str, Any]) -> Self:
        return cls({str(split): Dataset.from_hf(dataset) for split, dataset in splits.items()})

    def to_hf(self) -> Any:
        import datasets

        return datasets.DatasetDict({split: dataset.to_hf() for split, dataset in self.items()})
