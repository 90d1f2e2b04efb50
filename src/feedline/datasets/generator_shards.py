"""A user's generator as the shards of a stream."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from feedline.core import generators
from feedline.core.digest import digest
from feedline.core.stream import Chunks, Context, Cursor
from feedline.datasets.encoding import columns_of
from feedline.datasets.features import Features
from feedline.datasets.piece import Piece
from feedline.streams.replay import replayed
from feedline.streams.shards import SequentialShards

_GENERATED_ROWS = 64


class GeneratorShards(SequentialShards):
    """Lists among the arguments are dealt out, one item to a shard. A shard resumes by replay, under the same draws."""

    threads = 0

    def __init__(
        self, generator: Callable[..., Iterable[Any]], arguments: dict[str, Any], features: Features | None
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

    def __len__(self) -> int:
        return self.count

    def describe(self) -> str:
        return f"the generator {getattr(self.generator, '__name__', '')} in {self.count} shards"

    def identity(self) -> Any:
        return digest([self.describe(), self.arguments])

    def blank(self) -> Piece | None:
        return Piece.empty(self.features) if self.features else None

    def read(self, shard: int, context: Context, cursor: Cursor) -> Chunks:
        arguments = {name: v[shard : shard + 1] if type(v) is list else v for name, v in self.arguments.items()}
        draws = generators.Private.seeded(context.common, int(context.epoch), *context.lap, shard)
        with draws:
            rows = (dict(row) if type(row) is dict else row for row in self.generator(**arguments))
        parts = iter(lambda: list(itertools.islice(rows, _GENERATED_ROWS)), [])
        for part, start in replayed(parts, draws, cursor, self.describe()):
            yield self._piece(part), start

    def _piece(self, rows: list[Any]) -> Piece:
        columns = columns_of(rows)
        if not self.features:
            return Piece.of_objects(columns, len(rows))
        declared = {name: columns.get(name, [None] * len(rows)) for name in self.features}
        return Piece.of_objects(declared, len(rows)).cast(self.features)
