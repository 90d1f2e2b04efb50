"""`map` and `filter` over a whole table: tasks, workers, progress and the cache."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from feedline.core.keys import UserSeeds
from feedline.core.user_code import generators
from feedline.datasets._build.columns import cast_table, keep_features
from feedline.datasets._build.writer import Build, Notes, is_caching_enabled, materialise
from feedline.datasets._formats.encoding import Block, no_columns
from feedline.datasets._formats.formatting import Format
from feedline.datasets._formats.media import data_key
from feedline.datasets._formats.source import TableSource
from feedline.datasets._map.calls import Call, Mapped
from feedline.datasets._map.reuse import Reuse
from feedline.datasets._progress import progress_bar
from feedline.datasets._table.gathering import forking_without_kernels
from feedline.datasets._table.table import BLOCK_BYTES, Table
from feedline.datasets.features import Features
from feedline.execution.cluster import Cluster, connected_ray
from feedline.execution.executor import Executor, Outcome, Worker
from feedline.execution.prefetch import Prefetcher
from feedline.execution.processes import Processes
from feedline.streams.draws import move_on, user_seeds

_TASK_ROWS = 1000
_MEDIA_ROWS = 100  # Each may be a photo that the function returns decoded.


@dataclass(frozen=True)
class Settings:
    """How a verb runs, as against what it computes."""

    keep_in_memory: bool = False
    load_from_cache_file: bool | None = None
    writer_batch_size: int | None = None
    num_proc: int | None = None
    new_fingerprint: str | None = None
    desc: str | None = None
    executor: str = "auto"

    def __post_init__(self) -> None:
        if self.executor not in ("auto", "ray"):
            raise ValueError(f'executor must be "auto" or "ray", not {self.executor!r}.')

    def workers(self, worker: Worker) -> Executor | None:
        if self.executor == "ray":
            return Cluster(worker, self.num_proc or max(int(connected_ray().cluster_resources().get("CPU", 1)), 1))
        return Processes(worker, self.num_proc, None, spare=4) if self.num_proc and self.num_proc > 1 else None


def _cuda_generators() -> list[list[int]]:
    return [state.tolist() for state in torch.cuda.get_rng_state_all()] if torch.cuda.is_initialized() else []


@dataclass
class _Worker:
    """With `seeds`, each task has generators of its own, so draws are the same on any number of workers.

    Without, the function draws from the caller's.
    """

    source: TableSource
    call: Call
    filters: bool
    seeds: UserSeeds | None
    rank: int | None = None

    def start(self, lane: int, lanes: int) -> None:
        self.rank = lane

    def finish(self) -> None:
        pass

    def run(self, jobs: Sequence[range]) -> Iterator[Outcome]:
        for rows in jobs:
            try:
                yield self.compute(rows)
            except Exception as error:
                yield Outcome(error=error)

    def compute(self, rows: range) -> Outcome:
        """The report names the generators that the function drew from."""
        with generators.Private.of(self.seeds.branch(rows.start)) if self.seeds else contextlib.nullcontext():
            before, on_devices = generators.snapshot(), _cuda_generators()
            value = (self.call.keep if self.filters else self.call.apply)(self.source, rows, 0, self.rank)
            after = generators.snapshot()
        others = {
            "python": after.python_spare != before.python_spare,  # To take a spare normal draw moves nothing else.
            "numpy": after.numpy_spare != before.numpy_spare,
            "cuda": _cuda_generators() != on_devices,
        }
        return Outcome(value, None, after.differences(before) | {name for name, drew in others.items() if drew})


def _outcomes(worker: _Worker, tasks: Iterator[range], settings: Settings) -> Iterator[tuple[range, Any, set[str]]]:
    if (executor := settings.workers(worker)) is None:
        for rows in tasks:
            value, _, drew = worker.compute(rows)
            yield rows, value, drew if isinstance(drew, set) else set()
        return
    lanes = itertools.cycle(range(executor.num_workers))
    prefetcher: Prefetcher[range, object, set[str], None]
    prefetcher = Prefetcher(executor, 2 * executor.num_workers, 0, flexible=False, revive=lambda _, job: job)
    try:
        while True:
            for rows in itertools.islice(tasks, max(prefetcher.room, 0)):
                with forking_without_kernels():
                    prefetcher.put(next(lanes), rows, None)
            if not prefetcher.waiting:
                return
            _, rows, _, outcome = prefetcher.get()
            if outcome.error is not None:
                raise outcome.error
            yield rows, outcome.value, outcome.report if isinstance(outcome.report, set) else set()
    finally:
        executor.stop()


def _task_rows(source: TableSource, call: Call, settings: Settings) -> int:
    """How many rows a task has. That must not depend on the number of workers, since each task has its own seed."""
    rows = min(_MEDIA_ROWS if source.has_media else _TASK_ROWS, max(BLOCK_BYTES // max(source.table.row_bytes, 1), 1))
    rows = settings.writer_batch_size or min(rows, max(len(source) // 64, 32))
    return max(rows // call.batch_size, 1) * call.batch_size if call.batched else rows


def _key(table: Table, reuse: Reuse, settings: Settings, filters: bool) -> list[object] | None:
    if settings.keep_in_memory or not is_caching_enabled():
        reuse.refuse("keep_in_memory is set" if settings.keep_in_memory else "caching is disabled")
        return None
    if (key := reuse.key()) is None:
        return None
    # A worker changes only its own copy of the function, unseen. What it then gives depends on the rows that it gets.
    sharing = repr((settings.num_proc, settings.executor, settings.writer_batch_size))
    return [filters, data_key(table), key, sharing if settings.new_fingerprint is None else ""]


def _run(table: Table, format: Format, call: Call, settings: Settings, filters: bool) -> tuple[Table, Notes]:
    # As in `datasets`, the function sees all the columns, whichever the format has chosen for reading.
    chosen = None if call.input_columns is None or format.type == "custom" else tuple(call.input_columns)
    format = dataclasses.replace(format, columns=chosen, output_all_columns=False)
    source = TableSource(table, format)
    reuse = Reuse("filter" if filters else "map", call, format, settings.new_fingerprint)
    key = _key(table, reuse, settings, filters)

    def blocks(build: Build) -> Iterator[Block]:
        if key is not None:
            reuse.missed(looked=settings.load_from_cache_file is not False)
        seeds, drew = user_seeds() if settings.num_proc or settings.executor == "ray" else None, set[str]()
        tasks = table.spans(_task_rows(source, call, settings))
        worker = _Worker(source, call, filters, seeds, rank=0 if settings.num_proc else None)
        with progress_bar(settings.desc or ("Filter" if filters else "Map"), len(table)) as bar:
            for rows, value, draws in _outcomes(worker, tasks, settings):
                drew |= draws
                yield from [Block.of(pa.table({"keep": value}))] if filters else _noted(value, build.notes)
                bar.update(len(rows))
        if seeds:
            move_on(drew)  # The next call draws anew.
        wrote = filters or build.notes.get("wrote", False)
        build.repeatable = key is not None and reuse.may_keep(bool(drew), wrote)

    def complete(block: Block, features: Features) -> Block:
        """Where the function has left a column alone, it has the values that it had."""
        untouched = [
            n for n in features if n in table.views and n not in block.features and n not in call.remove_columns
        ]
        old = table.only(untouched)
        old_rows = old.arrow(range(block.first_row, block.first_row + len(block.table)))
        columns = {name: part[name] for part in (block.table, old_rows) for name in part.column_names}
        return block._replace(table=pa.table(columns), features=Features(block.features | old.features))

    def make() -> Build:
        build = Build(
            (),
            complete=complete,
            originals=Features({n: f for n, f in table.features.items() if n not in call.remove_columns}),
        )
        build.blocks = blocks(build)
        return build

    return materialise(make, key, reuse=settings.load_from_cache_file is not False, in_memory=settings.keep_in_memory)


def _noted(results: list[Mapped], notes: Notes) -> Iterator[Block]:
    """A task's blocks, joined where they can be. `notes` learns which columns every one has dropped."""
    for result in results:
        notes["dropped"] = sorted(result.dropped & set(notes.get("dropped", result.dropped)))
        notes["wrote"] = notes.get("wrote", False) or bool(result.block.features)
    for _, group in itertools.groupby(results, lambda result: (result.aligned, list(result.block.features.items()))):
        alike = list(group)
        tables = [result.block.table for result in alike]
        joined = pa.concat_tables(tables).combine_chunks() if len(tables) > 1 else tables[0]
        yield alike[0].block._replace(table=joined if joined.num_columns else no_columns(sum(r.count for r in alike)))


def map_table(table: Table, format: Format, call: Call, settings: Settings, drop_last_batch: bool = False) -> Table:
    if drop_last_batch and call.batched:
        table = table.select(range(len(table) // call.batch_size * call.batch_size))
    call = dataclasses.replace(call, merges_input=format.type is None and call.input_columns is None)
    written, notes = _run(table, format, call, settings, filters=False)
    if call.features is None and not format.gives_frames:
        written = keep_features(written, table.features)
    result = table.only([name for name in table.views if name not in call.remove_columns]).updated(written)
    order = table.views | result.views  # A column that is removed and returned keeps its place.
    result = result.only([name for name in order if name in result.views and name not in notes.get("dropped", ())])
    if call.features is not None and len(table) == 0:
        return Table.in_memory(pa.schema(call.features.type).empty_table(), call.features)
    return result if call.features is None else cast_table(result, call.features)


def filter_table(table: Table, format: Format, call: Call, settings: Settings) -> Table:
    if len(table) == 0:
        return table
    verdicts = _run(table, format, call, settings, filters=True)[0].views["keep"].column()
    return table.select(np.flatnonzero(verdicts.to_numpy()))
