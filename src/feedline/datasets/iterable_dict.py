"""Streams by split."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from feedline.datasets._by_split import BySplit, Splits, each
from feedline.datasets.dataset import DatasetDict
from feedline.datasets.iterable import IterableDataset

if TYPE_CHECKING:
    from huggingface_hub import CommitInfo


class IterableDatasetDict(Splits[IterableDataset]):
    """A dict of streams by the names of their splits. Each verb is applied to every split.

    >>> splits = load_dataset("json", data_files={"train": "a.jsonl", "test": "b.jsonl"}, streaming=True)
    >>> train = splits.map(tokenize)["train"]
    """

    map, filter = each(IterableDataset.map), each(IterableDataset.filter)
    shuffle, with_format = each(IterableDataset.shuffle), each(IterableDataset.with_format)
    cast, cast_column = each(IterableDataset.cast), each(IterableDataset.cast_column)
    select_columns, remove_columns = each(IterableDataset.select_columns), each(IterableDataset.remove_columns)
    rename_column, rename_columns = each(IterableDataset.rename_column), each(IterableDataset.rename_columns)
    column_names, num_columns = BySplit[list[str] | None](), BySplit[int | None]()

    def push_to_hub(self, repo_id: str, *args: Any, **options: Any) -> CommitInfo:
        """As `DatasetDict.push_to_hub`, by way of temporary files."""
        splits = DatasetDict({split: stream.to_dataset() for split, stream in self.items()})
        return splits.push_to_hub(repo_id, *args, **options)
