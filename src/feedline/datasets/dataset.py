"""`Dataset` and `DatasetDict`, which share a module because each makes the other.

Each verb is a few lines here, and its work is in the module for that job. Indexing and formats are in
`_dataset_base.py`, and constructors and exports in `_dataset_transfer.py`.
"""

from __future__ import annotations

import html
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
from feedline.datasets._types import Cells, Path
from feedline.datasets.features import ClassLabel, Feature, Features
from feedline.storage.remote import StorageOptions

if TYPE_CHECKING:
    import datasets as hugging_face
    from huggingface_hub import CommitInfo

    from feedline.datasets._map import tasks
else:
    tasks = Deferred("feedline.datasets._map.tasks")  # It seeds torch's generator.


class Dataset(DatasetTransfers):
    """An immutable table of rows, memory-mapped if it is on disk.

    Verbs return a new one, and copy only what they change. Their examples use this dataset:

    >>> dataset = Dataset.from_dict({"text": ["a", "b", "c", "d"], "label": [0, 1, 0, 1]})
    >>> dataset.with_format("torch")[1]
    {'text': 'b', 'label': tensor(1)}
    """

    # Picking rows. These make only an index, which is always in memory and never cached.

    def select(self, indices: Iterable[int], keep_in_memory: bool = False) -> Self:
        """The rows with these numbers, in this order.

        >>> dataset.select([3, 0])["text"]
        Column(['d', 'a'])
        """
        return self._with(self._table.select(selection.rows_of(indices, len(self))))

    def take(self, n: int) -> Self:
        """The first `n` rows.

        >>> dataset.take(2)["text"]
        Column(['a', 'b'])
        """
        return self.select(range(n))

    def skip(self, n: int) -> Self:
        """All but the first `n` rows.

        >>> dataset.skip(3)["text"]
        Column(['d'])
        """
        return self.select(range(n, len(self)))

    def shard(self, num_shards: int, index: int, contiguous: bool = True, keep_in_memory: bool = False) -> Self:
        """One of `num_shards` parts: a run of rows if `contiguous`, and otherwise every `num_shards`-th row.

        >>> dataset.shard(2, 1)["text"]
        Column(['c', 'd'])
        """
        return self.select(selection.shard(len(self), num_shards, index, contiguous))

    def shuffle(
        self,
        seed: int | None = None,
        generator: np.random.Generator | None = None,
        keep_in_memory: bool = False,
        load_from_cache_file: bool | None = None,
    ) -> Self:
        """The rows in a random order. A seed gives the order that it gives in `datasets`.

        >>> dataset.shuffle(seed=0)["text"]
        Column(['c', 'a', 'b', 'd'])
        """
        return self._with(self._table.select(selection.generator_for(seed, generator).permutation(len(self))))

    def sort(
        self,
        column_names: Names,
        reverse: bool | Sequence[bool] = False,
        null_placement: str = "at_end",
        keep_in_memory: bool = False,
        load_from_cache_file: bool | None = None,
    ) -> Self:
        """The rows ordered by one column or several. Equal rows keep their order.

        >>> dataset.sort("label", reverse=True)["text"]
        Column(['b', 'd', 'a', 'c'])
        """
        return self.select(selection.sort_order(self._table, column_names, reverse, null_placement))

    def repeat(self, num_times: int) -> Self:
        """All the rows, `num_times` over.

        >>> len(dataset.repeat(3))
        12
        """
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
        """Divide the rows into the splits "train" and "test".

        Sizes are counts or fractions, and by default a quarter is for testing.

        >>> dataset.train_test_split(test_size=0.25, seed=0).num_rows
        {'train': 3, 'test': 1}
        """
        labels = None if stratify_by_column is None else self._table.only([stratify_by_column]).arrow()[0]
        train, test = selection.train_test(len(self), train_size, test_size, shuffle, labels, seed, generator)
        return DatasetDict(train=self.select(train), test=self.select(test))

    # Computing

    def _call(
        self, function: Callable[..., object], input_columns: Names | None, batch_size: int | None, **how: Any
    ) -> Call:
        columns = None if input_columns is None else self._table.check(input_columns)
        size = batch_size if batch_size and batch_size > 0 else max(len(self), 1)
        return Call(function, input_columns=columns, batch_size=size, **how)

    def map(
        self,
        function: Callable[..., object] | None = None,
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

        >>> dataset.map(lambda row: {"text": row["text"].upper()})[0]
        {'text': 'A', 'label': 0}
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
        function: Callable[..., object] | None = None,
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
        """Keep the rows for which `function` is true. It is called and cached as in `map`.

        >>> dataset.filter(lambda row: row["label"] == 1)["text"]
        Column(['b', 'd'])
        """
        if function is None:
            return self._with(self._table)
        how = {"with_indices": with_indices, "with_rank": with_rank, "batched": batched, "fn_kwargs": fn_kwargs or {}}
        settings = tasks.Settings(
            keep_in_memory, load_from_cache_file, writer_batch_size, num_proc, new_fingerprint, desc, executor
        )
        call = self._call(function, input_columns, batch_size, **how)
        return self._with(tasks.filter_table(self._table, self._format, call, settings))

    def flatten_indices(self, keep_in_memory: bool = False) -> Self:
        """Copy the rows into their present order, so that reading them in turn is sequential.

        >>> dataset = dataset.shuffle(seed=0).flatten_indices()
        """
        return self._with(column_verbs.rewrite(self._table, self._table.features, "Flattening", keep_in_memory))

    # Changing columns

    def select_columns(self, column_names: Names) -> Self:
        """Keep only these columns, in this order.

        >>> dataset.select_columns("text").column_names
        ['text']
        """
        return self._with(self._table.only(self._table.check(column_names)))

    def remove_columns(self, column_names: Names) -> Self:
        """Keep all the columns but these.

        >>> dataset.remove_columns("text").column_names
        ['label']
        """
        return self._with(column_verbs.without(self._table, column_names))

    def rename_column(self, original_column_name: str, new_column_name: str) -> Self:
        """Give one column another name.

        >>> dataset.rename_column("label", "y").column_names
        ['text', 'y']
        """
        return self.rename_columns({original_column_name: new_column_name})

    def rename_columns(self, column_mapping: Mapping[str, str]) -> Self:
        """Give several columns other names.

        >>> dataset.rename_columns({"text": "x", "label": "y"}).column_names
        ['x', 'y']
        """
        return self._with(column_verbs.rename(self._table, column_mapping), column_mapping)

    def add_column(self, name: str, column: Cells, *, feature: Feature | None = None) -> Self:
        """Add a column, which needs a value for each row.

        >>> dataset.add_column("id", range(4)).column_names
        ['text', 'label', 'id']
        """
        added = constructors.from_columns({name: column}, None if feature is None else Features({name: feature}))
        return self._with(column_verbs.side_by_side([self._table, added]))

    def add_item(self, item: Mapping[str, object]) -> Self:
        """Add a row at the end. A column that it lacks is None there.

        >>> dataset.add_item({"text": "e"})[-1]
        {'text': 'e', 'label': None}
        """
        row = constructors.from_columns(columns_of([item]), None, before=self._table.features)
        return self._with(column_verbs.end_to_end([self._table, row]))

    def flatten(self, *, max_depth: int = 16) -> Self:
        """Make each field of a struct a column of its own, named `struct.field`.

        >>> Dataset.from_list([{"box": {"x": 1, "y": 2}}]).flatten()[0]
        {'box.x': 1, 'box.y': 2}
        """
        return self._with(column_verbs.flatten(self._table, max_depth))

    def cast(
        self, features: Features, *, keep_in_memory: bool = False, load_from_cache_file: bool | None = None
    ) -> Self:
        """Change the columns to these features. It raises if a value does not fit.

        >>> dataset.cast(Features(text=Value("string"), label=Value("bool")))[1]
        {'text': 'b', 'label': True}
        """
        return self._with(
            column_verbs.cast_table(self._table, Features(features), keep_in_memory, load_from_cache_file)
        )

    def cast_column(self, column: str, feature: Feature) -> Self:
        """As `cast`, for one column.

        >>> dataset.cast_column("label", ClassLabel(names=["no", "yes"])).features["label"]
        ClassLabel(names=['no', 'yes'])
        """
        return self.cast(Features({**self._table.features, self._table.check(column)[0]: feature}))

    def class_encode_column(
        self, column: str, include_nulls: bool = False, *, names: Sequence[str] | None = None
    ) -> Self:
        """Make a column into a `ClassLabel` of its values, sorted as text, or of these `names`.

        >>> dataset.class_encode_column("text")[2]
        {'text': 2, 'label': 0}
        """
        return self._with(column_verbs.encode_classes(self._table, column, include_nulls, names))


class DatasetDict(Splits[Dataset]):
    """Datasets by split. A verb takes the arguments that it takes on a `Dataset`, and is done to every split.

    >>> splits = DatasetDict(train=dataset.take(3), test=dataset.skip(3))
    >>> splits.filter(lambda row: row["label"] == 1).num_rows
    {'train': 1, 'test': 1}
    """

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

    @classmethod
    def from_csv(cls, path_or_paths: Mapping[str, Path | Sequence[Path]], **options: object) -> Self:
        """Read the files of each split, as `Dataset.from_csv` does.

        >>> DatasetDict.from_csv({"train": "train.csv", "test": "test.csv"})  # doctest: +SKIP
        """
        return cls({split: Dataset.from_csv(paths, split, **options) for split, paths in path_or_paths.items()})

    @classmethod
    def from_json(cls, path_or_paths: Mapping[str, Path | Sequence[Path]], **options: object) -> Self:
        """Read the files of each split, as `Dataset.from_json` does.

        >>> DatasetDict.from_json({"train": "train.jsonl", "test": "test.jsonl"})  # doctest: +SKIP
        """
        return cls({split: Dataset.from_json(paths, split, **options) for split, paths in path_or_paths.items()})

    @classmethod
    def from_parquet(cls, path_or_paths: Mapping[str, Path | Sequence[Path]], **options: object) -> Self:
        """Read the files of each split, as `Dataset.from_parquet` does.

        >>> DatasetDict.from_parquet({"train": "train.parquet", "test": "test.parquet"})  # doctest: +SKIP
        """
        return cls({split: Dataset.from_parquet(paths, split, **options) for split, paths in path_or_paths.items()})

    @classmethod
    def from_text(cls, path_or_paths: Mapping[str, Path | Sequence[Path]], **options: object) -> Self:
        """Read the files of each split, as `Dataset.from_text` does.

        >>> DatasetDict.from_text({"train": "train.txt", "test": "test.txt"})  # doctest: +SKIP
        """
        return cls({split: Dataset.from_text(paths, split, **options) for split, paths in path_or_paths.items()})

    def _repr_html_(self) -> str:
        return "".join(f"<h4>{html.escape(str(split))}</h4>{dataset._repr_html_()}" for split, dataset in self.items())

    def shuffle(self, seeds: int | Mapping[str, int] | None = None, seed: int | None = None, **options: Any) -> Self:
        """Shuffle each split, with one seed for all or with one for each.

        >>> splits = splits.shuffle({"train": 0, "test": 1})
        """
        chosen = seed if seeds is None else seeds
        return type(self)(
            {s: d.shuffle(chosen[s] if isinstance(chosen, Mapping) else chosen, **options) for s, d in self.items()}
        )

    def unique(self, column: str) -> dict[str, list[Any]]:
        """The different values of a column in each split.

        >>> splits.unique("label")
        {'train': [0, 1], 'test': [1]}
        """
        return {split: dataset.unique(column) for split, dataset in self.items()}

    def class_encode_column(self, column: str, include_nulls: bool = False) -> Self:
        """Make a column into a `ClassLabel` of the values in all the splits, so that each class has one number.

        >>> splits.class_encode_column("text")["test"][0]
        {'text': 3, 'label': 1}
        """
        labels = [dataset.class_encode_column(column, include_nulls).features[column] for dataset in self.values()]
        names = sorted({name for label in labels if isinstance(label, ClassLabel) for name in label.names})
        return type(self)(
            {split: dataset.class_encode_column(column, include_nulls, names=names) for split, dataset in self.items()}
        )

    def save_to_disk(
        self,
        dataset_dict_path: Path,
        max_shard_size: str | int | None = None,
        num_shards: Mapping[str, int] | None = None,
        num_proc: int | None = None,
        storage_options: StorageOptions | None = None,
    ) -> None:
        """As `Dataset.save_to_disk`. All the splits are replaced at once.

        >>> splits.save_to_disk("saved")
        """
        saved = {str(split): dataset.as_saved() for split, dataset in self.items()}
        disk.save(saved, dataset_dict_path, max_shard_size, num_shards, num_proc, storage_options)

    def push_to_hub(
        self, repo_id: str, config_name: str = "default", set_default: bool | None = None, **options: Any
    ) -> CommitInfo:
        """Replace these splits on the Hub, in one commit. The `options` are those of `Dataset.push_to_hub`.

        >>> splits.push_to_hub("owner/name")  # doctest: +SKIP
        """
        tables = {str(split): dataset.as_saved().table for split, dataset in self.items()}
        return Push(repo_id, config_name, set_default, **options).run(tables)

    @classmethod
    def load_from_disk(
        cls,
        dataset_dict_path: Path,
        keep_in_memory: bool | None = None,
        storage_options: StorageOptions | None = None,
    ) -> Self:
        """Open a folder of splits that `save_to_disk` has written, ours or that of `datasets`.

        >>> splits.save_to_disk("saved")
        >>> list(DatasetDict.load_from_disk("saved"))
        ['train', 'test']
        """
        saved = disk.load(dataset_dict_path, bool(keep_in_memory), storage_options)
        if isinstance(saved, disk.Saved):
            raise FileNotFoundError(f"{dataset_dict_path} holds a single dataset. Use Dataset.load_from_disk.")
        return cls({name: Dataset.from_saved(split) for name, split in saved.items()})

    @classmethod
    def from_hf(cls, splits: Mapping[str, hugging_face.Dataset]) -> Self:
        """Make splits from a `datasets.DatasetDict`, whose memory they share.

        >>> DatasetDict.from_hf(datasets.load_dataset("owner/name"))  # doctest: +SKIP
        """
        return cls({str(split): Dataset.from_hf(dataset) for split, dataset in splits.items()})

    def to_hf(self) -> hugging_face.DatasetDict:
        """As a `datasets.DatasetDict`, for code that checks the type.

        >>> theirs = splits.to_hf()  # doctest: +SKIP
        """
        import datasets

        return datasets.DatasetDict({split: dataset.to_hf() for split, dataset in self.items()})
