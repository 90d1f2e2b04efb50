"""Steps that hold items: the cache, and reading ahead."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from feedline.core.read_ahead import map_ahead
from feedline.core.stream import Chunks, Context, Cursor, run_inline
from feedline.datapipes._items import Items, chunks_of
from feedline.datapipes._steps.lazy import Chunked, by_chunks, keeps_state
from feedline.execution.executor import size_of
from feedline.streams.identity import StepIdentity
from feedline.streams.plan import Local, Part, Plan


@dataclass
class ChunkCache:
    """The first chunks of a pass, with their cursors. `seeds` are that pass's, and serve for all later ones."""

    budget: float
    seeds: list[int] | None = None
    owner: tuple[object, ...] | None = None  # What else the chunks depend on.
    chunks: list[tuple[Items, Cursor]] = field(default_factory=list)
    size: int = 0
    complete: bool = False

    def keep_for(self, seeds: list[int] | None, owner: tuple[object, ...] | None) -> None:
        """Empty it, unless it was filled under the same seeds and for the same owner."""
        if (seeds, owner) != (self.seeds, self.owner):
            self.seeds, self.owner = seeds, owner
            self.empty()

    def empty(self) -> None:
        self.chunks = []  # A new list, by which a pass that is under way can tell.
        self.size = 0
        self.complete = False


@dataclass(frozen=True, eq=False)
class Cached(Local):
    """What is not in the cache is made again under the same seeds, so the cache changes only the speed."""

    cache: ChunkCache
    owner: tuple[object, ...]

    def identity(self) -> StepIdentity:
        return StepIdentity("in_memory_cache")

    def describe(self) -> str:
        return "in_memory_cache"

    def split(self, part: Part) -> Plan:
        return dataclasses.replace(self, upstream=self.upstream.split(part), owner=(*self.owner, part))

    def _under_stored_seeds(self, context: Context) -> Context:
        """A cache that has none for this owner takes those of this pass."""
        owner = (*self.owner, context.seeds)
        kept = self.cache.seeds if self.cache.owner in (None, owner) else None
        shuffle_seed, key, common = kept or (context.shuffle_seed, context.key, context.common)
        self.cache.keep_for([shuffle_seed, key, common], owner)
        return dataclasses.replace(context, epoch=0, shuffle_seed=shuffle_seed, key=key, common=common, lap=())

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        context = self._under_stored_seeds(context)
        if cursor is not None:
            yield from self.upstream.open(context, cursor)
            return
        cache = self.cache
        chunks = cache.chunks
        if cache.complete:
            yield from ((chunk.copy(), start) for chunk, start in chunks[:])
            return
        if keeps_state(self.upstream):  # It cannot go on from the middle.
            cache.empty()
            chunks = cache.chunks
        # A cursor leads to the start of a chunk, so the input goes on from the last stored one, and makes that again.
        number = max(len(chunks) - 1, 0)
        _, resume_at = chunks[number] if chunks else (None, None)
        yield from ((chunk.copy(), start) for chunk, start in chunks[:number])
        for chunk, start in self.upstream.open(context, resume_at):
            weight = size_of(chunk.items)
            if number == len(chunks) and not chunk.fleeting and cache.size + weight <= cache.budget:
                chunks.append((chunk.copy(), start))
                cache.size += weight
            number += 1
            yield chunk, start
        cache.complete = number == len(chunks) and chunks is cache.chunks

    def items(self, context: Context) -> Iterator[object]:
        return by_chunks(self.over(Chunked(self.upstream)) if keeps_state(self) else self, context)


def _until_fleeting(chunks: Chunks) -> Chunks:
    """Reading on would close or move a file that is still to be read."""
    for chunk, start in chunks:
        yield chunk, start
        if chunk.fleeting:
            return


@dataclass(frozen=True, eq=False)
class Prefetch(Local):
    """Its input runs on a thread, unless workers run that ahead already."""

    ahead: int

    def identity(self) -> StepIdentity:
        return StepIdentity("prefetch", ahead=self.ahead)

    def describe(self) -> str:
        return f"prefetch({self.ahead})"

    def open(self, context: Context, cursor: Cursor) -> Chunks:
        if context.run is not run_inline and any(step.work for step in self.walk()):
            yield from self.upstream.open(context, cursor)
            return
        chunks = self.upstream.open(dataclasses.replace(context, seeds=False), cursor)
        head = _until_fleeting(chunks)
        share = 1 / 16  # Of the buffer, for one chunk. The last one stands for the next.
        coming = map_ahead(lambda _: next(head, None), itertools.count(), 1, lambda _: share, self.ahead - 1)
        for chunk, start in iter(coming.__next__, None):
            share = len(chunk) / self.ahead
            yield chunk, start
        yield from chunks  # What follows a fleeting chunk is read only when it is wanted.

    def items(self, context: Context) -> Iterator[object]:
        return by_chunks(self.over(Chunked(self.upstream, chunks_of)), context)
