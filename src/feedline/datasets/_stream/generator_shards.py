"""A user's generator as the shards of a stream."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from torch.utils.data import get_worker_info

from feedline.core.digest import digest
from feedline.core.stream import Chunks, Context, Cursor
from feedline.core.torch_private import WorkerInfo, set_worker_info
from feedline.core.user_code import generators
from feedline.core.user_code.effects import effects_of
from feedline.datasets._formats.copies import copy_of
from feedline.datasets._stream.chunk import TableChunk
from feedline.datasets.features import Features
from feedline.streams.draws import FollowingUser
from feedline.streams.identity import StepIdentity
from feedline.streams.shards import SequentialShards

_GROUP_ROWS = 64


class _GroupCursor(NamedTuple):
    """The chunk holds the rows from `start` to `stop` in a group of `_GROUP_ROWS`."""

    group: int = 0
    # A digest of the shard's first row. It keeps a resume from passing over rows that were never seen, as in a queue.
    first: str | None = None
    start: int = 0
    stop: int = _GROUP_ROWS


@contextlib.contextmanager
def _as_worker(worker: WorkerInfo | None) -> Iterator[None]:
    outer = get_worker_info()
    set_worker_info(worker or outer)
    try:
        yield
    finally:
        set_worker_info(outer)


class GeneratorShards(SequentialShards[TableChunk]):
    """A generator function, which is called once for each shard with one item of each list among its arguments.

    A resume runs a shard's generator again from its start, with the same random numbers.
    """

    threads = 0

    def __init__(
        self, generator: Callable[..., Iterable[object]], arguments: Mapping[str, object], features: Features | None
    ) -> None:
        if not callable(generator):
            raise TypeError(f"Pass the generator's function, so that each epoch can call it, not {generator!r}.")
        self.generator, self.arguments, self.features = generator, arguments, features
        lengths = {len(value) for value in arguments.values() if type(value) is list}
        if len(lengths) > 1:
            raise ValueError(
                "The lists in gen_kwargs are shards, so they must be equally long. Make the others tuples."
            )
        self.count = max(*lengths, 1) if lengths else 1
        self.effects = effects_of(functools.partial(generator, **self._arguments_of(0)))

    def __len__(self) -> int:
        return self.count

    def describe(self) -> str:
        return f"the generator {getattr(self.generator, '__name__', '')} in {self.count} shards"

    def identity(self) -> StepIdentity:
        name = getattr(self.generator, "__name__", "")
        return StepIdentity("generator", name=name, shards=self.count, arguments=self.arguments)

    def blank(self) -> TableChunk | None:
        return TableChunk.empty(self.features) if self.features else None

    def _arguments_of(self, shard: int) -> dict[str, object]:
        return {name: v[shard : shard + 1] if type(v) is list else v for name, v in self.arguments.items()}

    def _rows(self, shard: int) -> Iterator[Mapping[str, object]]:
        """The rows of a shard. Each is copied as it comes, since the generator may fill the same list or array for the
        next.
        """
        for row in self.generator(**self._arguments_of(shard)):
            if type(row) is not dict and not isinstance(row, Mapping):
                raise ValueError(f"The rows of {self.describe()} must be dicts, not {row!r:.80}")
            yield copy_of(row if type(row) is dict else dict(row))

    def _draws(self, shard: int, context: Context) -> generators.Private:
        if context.user_seeds is not None:
            return FollowingUser.of(context.user_seeds.branch(*context.lap, -1 - shard))
        again = (-1, context.reshuffles) if context.reshuffles else ()
        return generators.Private.seeded(context.common, int(context.epoch), *context.lap, shard, *again)

    def read(self, shard: int, context: Context, cursor: Cursor) -> Chunks[TableChunk]:
        saved, rows, draws = _GroupCursor(*cursor or ()), self._rows(shard), self._draws(shard, context)
        done, first = saved.group * _GROUP_ROWS + saved.start, None
        if done:
            with draws, _as_worker(context.worker):
                first = digest(list(itertools.islice(rows, 1)))
                for _ in itertools.islice(rows, done - 1):
                    pass
        while True:
            group, start = divmod(done, _GROUP_ROWS)
            stop = saved.stop if cursor else min(start + (context.wanted or _GROUP_ROWS), _GROUP_ROWS)
            part: list[Mapping[str, object]] = []
            error = None
            with draws, _as_worker(context.worker):
                try:
                    part.extend(itertools.islice(rows, stop - start))
                except Exception as raised:  # The rows before it come first.
                    error = raised
            first = first or digest(part[:1])
            if cursor and (part or error is None) and (not part or first != saved.first):
                raise RuntimeError(f"Cannot resume: {self.describe()} does not give the same rows again.")
            if part:
                yield self._chunk(part), list(_GroupCursor(group, first, start, stop))
            if error is not None:
                raise error
            if len(part) < stop - start:
                return
            done, cursor = done + len(part), None

    def _chunk(self, rows: list[Mapping[str, object]]) -> TableChunk:
        if not self.features:
            return TableChunk.of_rows(rows)
        declared = {name: [row.get(name) for row in rows] for name in self.features}
        return TableChunk.of_objects(declared, len(rows)).cast(self.features)
