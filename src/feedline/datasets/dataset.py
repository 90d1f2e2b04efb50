"""The map-style dataset. Each verb is a few lines here, and the work is in the module for its job."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa

from feedline.core import html
from feedline.core.indexed import Indexed, Planning, behaves_as
from feedline.core.names import Names
from feedline.datasets import columns as column_verbs
from feedline.datasets import disk, export, hf, making, mapping, ray_data, selection
from feedline.datasets.applying import Call, nothing
from feedline.datasets.column import Column
from feedline.datasets.encoding import Block, columns_of
from feedline.datasets.features import ClassLabel, Features, Value
from feedline.datasets.formatting import Format, to_list, to_pandas
from feedline.datasets.info import DatasetInfo
from feedline.datasets.iterable import IterableDataset
from feedline.datasets.lazy_rows import LazyRows
from feedline.datasets.pushing import Push
from feedline.datasets.reading import read_files
from feedline.datasets.shards import TableShards
from feedline.datasets.source import TableSource
from feedline.datasets.table import OnDisk, Table, concatenate
from feedline.storage.finding import Finder
from feedline.streams.source import Source

Path = str | os.PathLike[str]
_ITERATED_BYTES = 1 << 20


def _reads(builder: str) -> Any:
    def read(
        cls: type[Dataset],
        path_or_paths: Path | Sequence[Path],
        split: str | None = None,
        features: Features | None = None,
        cache_dir: Path | None = None,
        keep_in_memory: bool = False,
        num_proc: int | None = None,
        **options: Any,
    ) -> Dataset:
        paths = [path_or_paths] if isinstance(path_or_paths, str | os.PathLike) else path_or_paths
        files, features = [file for path in paths for file in Finder().find(path)], features and Features(features)
        table = read_files(builder, files, options, features, cache_dir=cache_dir, in_memory=keep_in_memory)
        return cls(table, DatasetInfo(builder_name=builder), split or "train")

    read.__doc__ = f"Read {builder} files, through the cache. `options` are the reader's."
    return classmethod(read)


class Dataset:
    """An immutable table of rows, memory-mapped if it is on disk.

    Verbs return a new one, and copy only what they change.

    >>> dataset = Dataset.from_dict({"data": [[1, 2], [3, 4]]}).with_format("torch")
    >>> dataset[0]
    {'data': tensor([1, 2])}
    """

    def __init__(
        self, arrow_table: pa.Table | Table, info: DatasetInfo | None = None, split: str | None = None
    ) -> None:
        if isinstance(arrow_table, pa.Table):
            block = Block.of(arrow_table)
            features = block.features if info is None or info.features is None else Features(info.features)
            arrow_table = Table.in_memory(block.conform(features), features)
        self._table, self._format, self.split = arrow_table, Format(), split and str(split)
        self.info = dataclasses.replace(info or DatasetInfo(), features=arrow_table.features.copy())

    # Making one

    @classmethod
    def from_dict(
        cls,
        mapping: Mapping[str, Any],
        features: Features | None = None,
        info: DatasetInfo | None = None,
        split: str | None = None,
    ) -> Self:
        """From columns: lists, arrays or tensors."""
        return cls(making.from_columns(mapping, features or (info or DatasetInfo()).features), info, split)

    @classmethod
    def from_list(
        cls,
        mapping: Sequence[Mapping[str, Any]],
        features: Features | None = None,
        info: DatasetInfo | None = None,
        split: str | None = None,
    ) -> Self:
        """From rows. A key that some lack is None there."""
        return cls.from_dict(columns_of(mapping), features, info, split)

    @classmethod
    def from_pandas(
        cls,
        df: Any,
        features: Features | None = None,
        info: DatasetInfo | None = None,
        split: str | None = None,
        preserve_index: bool | None = None,
    ) -> Self:
        return cls(making.from_frame(df, features or (info or DatasetInfo()).features, preserve_index), info, split)

    @classmethod
    def from_generator(
        cls,
        generator: Callable[..., Iterable[Mapping[str, Any]]],
        features: Features | None = None,
        cache_dir: Path | None = None,
        keep_in_memory: bool = False,
        gen_kwargs: dict[str, Any] | None = None,
        *,
        split: str = "train",
        fingerprint: str | None = None,
    ) -> Self:
        """From rows that are written to disk as they come. With a `fingerprint`, they are kept for later runs."""
        caching = {"cache_dir": cache_dir, "in_memory": keep_in_memory}
        return cls(making.from_generator(generator, gen_kwargs or {}, features, fingerprint, **caching), split=split)

    from_csv = _reads("csv")
    from_json = _reads("json")
    from_parquet = _reads("parquet")
    from_text = _reads("text")

    @classmethod
    def from_file(cls, filename: Path, info: DatasetInfo | None = None, split: str | None = None) -> Self:
        """Map one Arrow file."""
        file = OnDisk(filename)
        return cls(Table.held_by([file], Features.from_arrow_schema(file.table.schema)), info, split)

    @classmethod
    def load_from_disk(cls, dataset_path: Path, keep_in_memory: bool | None = None) -> Self:
        saved = disk.load(dataset_path, bool(keep_in_memory))
        if not isinstance(saved, disk.Saved):
            raise FileNotFoundError(f"{dataset_path} holds the splits {list(saved)}. Use DatasetDict.load_from_disk.")
        return cls.from_saved(saved)

    @classmethod
    def from_hf(cls, dataset: Any) -> Self:
        """From a `datasets.Dataset`, sharing its memory."""
        return cls.from_saved(hf.from_theirs(dataset))

    def to_hf(self) -> Any:
        """As a `datasets.Dataset`, for code that checks the type.

        Memory is shared unless columns are in different orders.
        """
        return hf.to_theirs(self.as_saved())

    @classmethod
    def from_ray(cls, dataset: Any, features: Features | None = None) -> Self:
        """From a `ray.data.Dataset`, which it runs."""
        return cls(ray_data.from_ray(dataset, features))

    def to_ray(self) -> Any:
        """As a `ray.data.Dataset`, in the memory of the connected cluster."""
        return ray_data.to_ray(self._table)

    @classmethod
    def from_saved(cls, saved: disk.Saved) -> Self:
        dataset = cls(saved.table, saved.info, saved.split)
        dataset._format = saved.format
        return dataset

    def as_saved(self) -> disk.Saved:
        return disk.Saved(self._table, self._format, self.info, self.split)

    def _with(self, table: Table, renamed: Mapping[str, str] | None = None) -> Self:
        dataset = copy.copy(self)
        dataset._table, dataset._format = table, self._format.following(renamed or {}, self._table.views, table.views)
        dataset.info = dataclasses.replace(self.info, features=Features(table.features))
        return dataset

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_source"}

    def __fingerprint__(self) -> Any:
        return mapping.data_key(self._table), self._format

    # Looking at it

    @property
    def features(self) -> Features:
        return self.info.features or Features()

    @property
    def column_names(self) -> list[str]:
        return list(self._table.views)

    @property
    def num_rows(self) -> int:
        return len(self._table)

    @property
    def num_columns(self) -> int:
        return len(self._table.views)

    @property
    def shape(self) -> tuple[int, int]:
        return self.num_rows, self.num_columns

    @property
    def data(self) -> pa.Table:
        """The rows as an Arrow table. That copies them, unless they are in their stored order."""
        return self._table.arrow()

    @property
    def cache_files(self) -> list[dict[str, str]]:
        holders = (holder for view in self._table.views.values() for holder, _ in view.store.parts)
        return [{"filename": path} for path in dict.fromkeys(h.path for h in holders if isinstance(h, OnDisk))]

    def __len__(self) -> int:
        return len(self._table)

    def __repr__(self) -> str:
        return f"Dataset({{\n    features: {self.column_names},\n    num_rows: {self.num_rows}\n}})"

    def _repr_html_(self) -> str:
        plain = TableSource(self._table, Format())
        labels = {name: feature.names for name, feature in self.features.items() if isinstance(feature, ClassLabel)}

        def row(index: int) -> dict[str, Any]:
            cells = plain.row(index)
            return cells | {
                n: f"{cells[n]} ({names[cells[n]]})" for n, names in labels.items() if cells[n] in range(len(names))
            }

        headers = {
            name: kind.dtype if type(kind) is Value else type(kind).__name__ for name, kind in self.features.items()
        }
        return html.table(f"Dataset of {len(self):,} rows", headers, len(self), row)

    @functools.cached_property
    def _source(self) -> TableSource:
        return TableSource(self._table, self._format)

    def __getitem__(self, key: Any) -> Any:
        """A number gives a row, a slice or list a batch of columns, and a name a column."""
        if type(key) is int or (hasattr(key, "__index__") and getattr(key, "ndim", 0) == 0):
            index, length = operator.index(key), self._table.length
            if not -length <= index < length:
                raise IndexError(f"Index {index} is out of range for a dataset of {length} rows.")
            return self._source.row(index % length)
        if not isinstance(key, str):
            return self._source.batch(selection.rows_of(key, len(self)))
        if self._source.transform is not None:  # It may need every column, and may make this one.
            return Column(self._source, (key,))
        source = TableSource(self._table.only([key]), dataclasses.replace(self._format, output_all_columns=True))
        return (
            source.batch(range(len(self)))[key] if self._format.type in ("arrow", "pandas") else Column(source, (key,))
        )

    def __getitems__(self, keys: Sequence[int]) -> list[Any]:
        if type(self).__getitem__ is not Dataset.__getitem__ or self._format.type in ("arrow", "pandas"):
            return [self[key] for key in keys]
        batch = self._source.read(selection.rows_of(keys, len(self)))
        return LazyRows(batch, len(keys)) if self._format.type == "torch" and len(keys) > 1 else batch.rows()

    def __iter__(self) -> Iterator[Any]:
        source = self._source
        if source.has_media or self._format.type in ("arrow", "pandas", "custom"):
            return map(source.row, range(len(self)))
        spans = self._table.spans(min(max(_ITERATED_BYTES // max(self._table.row_bytes, 1), 1), 1000))
        return (row for rows in spans for row in source.read(rows).rows())

    def iter(self, batch_size: int, drop_last_batch: bool = False) -> Iterator[Any]:
        """Batches of consecutive rows."""
        spans = (rows for rows in self._table.spans(batch_size) if len(rows) == batch_size or not drop_last_batch)
        return map(self._source.batch, spans)

    def __plan__(self, planning: Planning) -> Indexed | None:
        plannable = behaves_as(self, Dataset) and self._format.type not in ("arrow", "pandas")
        return TableSource(self._table, self._format, planning) if plannable else None

    def unique(self, column: str) -> list[Any]:
        return column_verbs.unique(self._table, column).to_pylist()

    # Formats

    @property
    def format(self) -> dict[str, Any]:
        format = self._format
        columns = self.column_names if format.columns is None else list(format.columns)
        return {
            "type": format.type,
            "format_kwargs": format.options,
            "columns": columns,
            "output_all_columns": format.output_all_columns,
        }

    def set_format(
        self,
        type: str | None = None,
        columns: Names | None = None,
        output_all_columns: bool = False,
        **format_kwargs: Any,
    ) -> None:
        """Choose how rows come out: "torch", "numpy", "jax", "pandas", "arrow", or None for Python objects.

        Integers become int64 and floats float32, unless `keep_dtypes=True` or a `dtype=` says otherwise. Images are
        channels first in torch, unless `layout="HWC"`. `device=` is for torch and JAX.
        """
        format = Format.checked(type, columns, output_all_columns, format_kwargs)
        transform = format_kwargs.get("transform")
        self._table.check([*(format.columns or ()), *(transform if isinstance(transform, Mapping) else ())])
        self._format = format
        vars(self).pop("_source", None)

    def with_format(
        self,
        type: str | None = None,
        columns: Names | None = None,
        output_all_columns: bool = False,
        **format_kwargs: Any,
    ) -> Self:
        dataset = self._with(self._table)
        dataset.set_format(type, columns, output_all_columns, **format_kwargs)
        return dataset

    def reset_format(self) -> None:
        self.set_format()

    @contextlib.contextmanager
    def formatted_as(
        self,
        type: str | None = None,
        columns: Names | None = None,
        output_all_columns: bool = False,
        **format_kwargs: Any,
    ) -> Iterator[None]:
        before = self._format
        self.set_format(type, columns, output_all_columns, **format_kwargs)
        try:
            yield
        finally:
            self.set_format(before.type, before.columns, before.output_all_columns, **before.options)

    def set_transform(self, transform: Any, columns: Names | None = None, output_all_columns: bool = False) -> None:
        """Apply a function to each batch of columns as it is read, in place of a format.

        A dict gives a function for the cells of each column that it names, and the others come as tensors. Transforms
        of an image column are then fused: `dataset.with_transform({"image": Compose([...])})`.
        """
        self.set_format(
            None if transform is None else "custom",
            columns,
            output_all_columns,
            **{} if transform is None else {"transform": transform},
        )

    def with_transform(self, transform: Any, columns: Names | None = None, output_all_columns: bool = False) -> Self:
        dataset = self._with(self._table)
        dataset.set_transform(transform, columns, output_all_columns)
        return dataset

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
    ) -> Any:
        """A `DatasetDict` of "train" and "test". Sizes are counts or fractions, and a quarter is for testing by
        default.
        """
        from feedline.datasets.dataset_dict import DatasetDict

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

        The result is cached under the data, the function and all the user code that it reaches. With
        `executor="ray"` it runs on the connected cluster, on `num_proc` workers or one for each CPU.

        >>> dataset.map(lambda batch: tokenizer(batch["text"]), batched=True, num_proc=4)
        """
        how = {"with_indices": with_indices, "with_rank": with_rank, "batched": batched, "fn_kwargs": fn_kwargs or {}}
        removed, features = self._table.check(remove_columns or ()), None if features is None else Features(features)
        call = self._call(
            function or nothing, input_columns, batch_size, remove_columns=removed, features=features, **how
        )
        settings = mapping.Settings(
            keep_in_memory, load_from_cache_file, writer_batch_size, num_proc, new_fingerprint, desc, executor
        )
        return self._with(mapping.map_table(self._table, self._format, call, settings, drop_last_batch))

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
        settings = mapping.Settings(
            keep_in_memory, load_from_cache_file, writer_batch_size, num_proc, new_fingerprint, desc, executor
        )
        return self._with(
            mapping.filter_table(
                self._table, self._format, self._call(function, input_columns, batch_size, **how), settings
            )
        )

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
        added = making.from_columns({name: column}, None if feature is None else Features({name: feature}))
        return self._with(column_verbs.side_by_side([self._table, added]))

    def add_item(self, item: Mapping[str, Any]) -> Self:
        row = making.from_columns(columns_of([item]), None, before=self._table.features)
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

    # Taking it elsewhere

    def to_dict(self) -> dict[str, list[Any]]:
        """The stored values, whatever the format."""
        views = self._table.views.items()
        return {name: [cell for part in view.store.take(view.index) for cell in to_list(part)] for name, view in views}

    def to_list(self) -> list[dict[str, Any]]:
        columns = self.to_dict()
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def to_pandas(self, batch_size: int | None = None, batched: bool = False) -> Any:
        frames = (
            to_pandas(self._table.arrow(rows), self._table.features) for rows in self._table.spans(batch_size or 1000)
        )
        return frames if batched else to_pandas(self.data, self._table.features)

    def to_parquet(self, path_or_buf: Any, batch_size: int | None = None, **parquet_writer_kwargs: Any) -> int:
        """`batch_size` is the rows in a row group. Images and sounds go into the file."""
        return export.write_parquet(self._table, path_or_buf, batch_size, **parquet_writer_kwargs)

    def to_csv(
        self,
        path_or_buf: Any,
        batch_size: int | None = None,
        *,
        sep: str = ",",
        header: bool = True,
        index: bool = False,
        for_spreadsheet: bool = False,
    ) -> int:
        """Lists and structs are written as JSON. `for_spreadsheet` puts `'` before text that looks like a formula."""
        table = (
            self.add_column("", np.arange(len(self)))._table.only(["", *self.column_names]) if index else self._table
        )
        return export.write_csv(table, path_or_buf, batch_size, sep, header, for_spreadsheet)

    def to_json(
        self,
        path_or_buf: Any,
        batch_size: int | None = None,
        *,
        orient: str = "records",
        lines: bool = True,
        force_ascii: bool = True,
        indent: int | None = None,
    ) -> int:
        """JSON Lines, or with `lines=False` one list. Bytes are written in base64, and times in ISO 8601."""
        if orient != "records":
            raise ValueError('Only orient="records" is written. For the others, use to_pandas().to_json().')
        return export.write_json(self._table, path_or_buf, batch_size, lines, force_ascii, indent)

    def save_to_disk(
        self,
        dataset_path: Path,
        max_shard_size: str | int | None = None,
        num_shards: int | None = None,
        num_proc: int | None = None,
    ) -> None:
        """Write a folder that `load_from_disk` opens, ours or that of `datasets`.

        If killed, it leaves the old or the new.
        """
        disk.save(self.as_saved(), dataset_path, max_shard_size, num_shards, num_proc)

    def to_iterable_dataset(self, num_shards: int = 1) -> IterableDataset:
        """A stream of these rows under this format, in `num_shards` consecutive shards."""
        if not 1 <= num_shards <= max(len(self), 1):
            raise ValueError(f"num_shards must be from 1 to the {len(self)} rows, not {num_shards}.")
        return IterableDataset(Source.of(TableShards(self._table, num_shards)), self.info, self.split, self._format)

    def push_to_hub(
        self,
        repo_id: str,
        config_name: str = "default",
        set_default: bool | None = None,
        split: str | None = None,
        **options: Any,
    ) -> Any:
        """Replace this split on the Hub, in one commit. `options` are the fields of `pushing.Push`."""
        return Push(repo_id, config_name, set_default, **options).run(
            {str(split or self.split or "train"): self._table}
        )
