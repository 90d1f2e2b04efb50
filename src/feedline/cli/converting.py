"""`convert`: any source as shards of Parquet or Arrow."""

from __future__ import annotations

import re
from pathlib import Path

from feedline.cli.report import Report
from feedline.cli.sources import open_splits
from feedline.datasets import DatasetDict
from feedline.datasets._io import disk, export
from feedline.datasets._table.table import Table
from feedline.storage.atomic import replacing

_SHARD = re.compile(r"[\w.]+-\d{5}-of-\d{5}\.parquet")


def _write_parquet(tables: dict[str, Table], shards: dict[str, int], output: Path) -> None:
    def old_shards(_: object) -> list[str]:
        return [file.name for file in output.iterdir() if _SHARD.fullmatch(file.name)]

    with replacing(output, old_shards, ()) as staging:
        for name, table in tables.items():
            list(export.write_shards(table, staging, name, shards[name]))


def convert(
    source: str, split: str | None, config: str | None, output: Path, to: str, shard_size: str, overwrite: bool
) -> Report:
    """The folder gets all the new shards at once, or none."""
    if not overwrite and output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise FileExistsError(f"{output} is not empty. Choose another folder, or pass --overwrite.")
    # A split such as "train[:10%]" or "train+test" is written as "train".
    splits = {re.split(r"[\[+]", name)[0]: rows for name, rows in open_splits(source, split, config).items()}
    tables = {name: dataset.as_saved().table for name, dataset in splits.items()}
    shards = {name: disk.count_shards(table, shard_size, None) for name, table in tables.items()}
    if to == "arrow":
        DatasetDict(splits).save_to_disk(output, shard_size)
    else:
        _write_parquet(tables, shards, output)
    facts = {name: {"rows": len(table), "shards": shards[name]} for name, table in tables.items()}
    lines = [f"{name}: {each['rows']:,} rows in {each['shards']} {to} files" for name, each in facts.items()]
    opener = "load_from_disk" if to == "arrow" else "load_dataset"
    return Report({"output": str(output), "splits": facts}, [*lines, f"Open it with {opener}({str(output)!r})."])
