"""The order of one pass over a map-style dataset, and how to pick it up again.

A known sampler's whole order is drawn at once, as an array, and its state is what that draw started from. Any other
sampler is iterated. It resumes through its own `state_dict`, or else by replay.
"""

from __future__ import annotations

import array
import contextlib
import copy
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.utils.data as stock

from feedline.core.digest import digest
from feedline.core.keys import draw_seed
from feedline.core.user_code import generators
from feedline.data import distributed
from feedline.data import sampler as ours
from feedline.data._feeds.hooks import Precaution, has_hooks, items_of, load_into, state_from
from feedline.data._feeds.indexed.sampling import Sampling, WholeOrder
from feedline.data._loader.passes import State
from feedline.data._loader.protocols import Stateful

# The indices of a batch, their count, the order's cursor after them, and whether no batch is expected to follow.
NextIndices = tuple[object, int, "int | _Cursor", bool]


class DrawnOrder:
    """`seed` stands in for torch's global generator. A cursor is a place in the order of all ranks."""

    fixed = True

    def __init__(self, sampling: Sampling, seed: int | None, saved: State | None) -> None:
        self._sampling, self._seed = sampling, seed
        self._origin, self._start, self._owes_draw = None, 0, False
        self._world = sampling.sampler.num_replicas if sampling.distributed else 1  # When the pass began.
        if saved is not None:
            self._origin, self._start, self._owes_draw = saved["origin"], saved["start"], saved["owes_draw"]
            self._world = saved.get("world", self._world)
        self._size = 0
        self.steps: int | None = None  # From here on, for the rank that has the most.
        self.exhausted_at = 0  # The batch, counted from here, for which torch would ask its sampler in vain.

    def _generator(self) -> torch.Generator | None:
        sampler = self._sampling.drawing
        if isinstance(sampler, stock.SequentialSampler | stock.DistributedSampler):
            return None
        if self._origin is None:
            random = isinstance(sampler, stock.RandomSampler)
            if sampler.generator is not None or (self._seed is None and not random):
                generator = sampler.generator or torch.default_generator
                self._origin, self._owes_draw = generators.pack_state(generator.get_state()), random
                return generator
            self._origin = draw_seed() if self._seed is None else self._seed
        if isinstance(self._origin, int):
            return torch.Generator().manual_seed(self._origin)
        return torch.Generator().set_state(generators.unpack_state(self._origin))

    def open(self, as_lists: bool) -> Iterator[NextIndices]:
        sampling, draw = self._sampling, self._sampling.draw
        assert draw is not None
        order, size = draw(self._generator(), self._world), sampling.batch_size or 1
        self._size, first, world = len(order), self._start, 1
        longest = max(len(order) - first, 0)
        if sampling.distributed:
            longest = len(distributed.places(sampling.sampler, len(order), first, 0))
            order = distributed.share(sampling.sampler, np.asarray(order), first)
            first, world = 0, sampling.sampler.num_replicas
        self.steps = longest // size if sampling.drop_last else -(-longest // size)
        self.exhausted_at = max(len(order) - first, 0) // size + 1
        return self._steps(order, first, longest, world, as_lists)

    def _steps(self, order: WholeOrder, first: int, longest: int, world: int, as_lists: bool) -> Iterator[NextIndices]:
        sampling, done = self._sampling, 0
        batched, size = sampling.batched, sampling.next_size()
        least, left = size if sampling.drop_last else 1, len(order) - first
        while left - done >= least:
            size = sampling.next_size()
            indices = order[first + done : first + done + size]
            done += size
            if not batched:
                job: object = int(indices[0])
            elif isinstance(indices, range):
                job = list(indices) if as_lists else np.arange(indices.start, indices.stop)
            else:
                job = indices.tolist() if as_lists else indices
            yield job, len(indices), self._start + done * world, longest - done < least

    def exhaust(self) -> None:
        """As it runs out, torch's RandomSampler draws one more order from the user's generator, and drops it."""
        if self._owes_draw:
            self._owes_draw = False
            ours.permutation(len(self._sampling.drawing), self._sampling.drawing.generator)

    def generator_at_end(self, generator: torch.Generator) -> torch.Generator:
        if self._owes_draw and generator is self._sampling.sampler.generator:
            generator = generator.clone_state()
            ours.permutation(len(self._sampling.drawing), generator)
        return generator

    def save(self, cursor: int | None, idle: bool) -> State:
        start = self._start if cursor is None else int(min(cursor, self._size))
        return {"origin": self._origin, "start": start, "owes_draw": self._owes_draw, "world": self._world}

    def carry(self) -> object:
        return None


def _checksum(job: Any, running: int) -> int:
    try:
        return zlib.crc32(array.array("q", job if isinstance(job, list) else [job]), running)
    except (TypeError, OverflowError):
        return zlib.crc32(digest(job).encode(), running)


class _Hooks(NamedTuple):
    """What the hooks of a sampler and of its iterator gave after so many jobs."""

    states: list[object]
    jobs: int = 0
    checksum: int = 0


class _Cursor(NamedTuple):
    jobs: int
    checksum: int  # Of the indices so far.
    hooks: _Hooks  # The latest. The jobs since are replayed.
    ran_out: bool  # A sampler that has may have reset itself, and then its state is that of a new pass.


class IteratedOrder:
    """A sampler that we do not know. With a `seed`, what it draws from the global generators follows that.

    To replay it, we note what it could draw from before it is opened, and again before its first index. `carried` is
    a state that it had at the end of the pass before.
    """

    fixed = False
    exhausted_at = 0

    def __init__(self, sampling: Sampling, seed: int | None, saved: State | None, ahead: bool, carried: object) -> None:
        self._sampling, self._saved, self._ahead, self._carried = sampling, saved, ahead, carried
        inner = getattr(sampling.sampler, "sampler", None)
        found = (getattr(owner, "generator", None) for owner in (sampling.sampler, inner))
        self._generators = [generator for generator in found if isinstance(generator, torch.Generator)]
        self._seed = seed if saved is None else saved["seed"]
        self._private = None if self._seed is None else generators.Private.seeded(self._seed)
        self._marks: list[Any] = [None, None] if saved is None else list(saved["marks"])
        self._at = _Cursor(0, 0, _Hooks([carried, None]), False)
        if saved is not None:
            # Without a note of when the hooks were asked, they were asked last of all, if there are any.
            hooked = any(state is not None for state in saved["hooks"])
            asked = saved.get("asked", (saved["jobs"], saved["checksum"]) if hooked else (0, 0))
            self._at = _Cursor(saved["jobs"], saved["checksum"], _Hooks(saved["hooks"], *asked), saved["ran_out"])
            self._carried = None if saved["jobs"] else saved["hooks"][0]
        self._start = self._at
        self._hooked: list[Stateful | None] = []
        self._precaution = Precaution(least_seconds=1)
        self.steps: int | None = None
        if sampling.batch_size is None:  # torch opens such a sampler before it draws the workers' seed.
            self._open_sampler()

    def _mark(self, number: int) -> None:
        if self._saved is None or self._marks[1] is None:
            world = generators.snapshot().to_json() if self._private is None else None
            self._marks[number] = [world, [generators.pack_state(own.get_state()) for own in self._generators]]
        elif self._marks[number] is not None:
            world, states = self._marks[number]
            if world is not None:
                self._private = generators.Private(generators.Snapshot.from_json(world))
            if number == 0 or self._at.hooks.states[1] is None:  # An iterator's hook has seen to its generator.
                for own, state in zip(self._generators, states, strict=True):
                    own.set_state(generators.unpack_state(state))

    def _open_sampler(self) -> None:
        """The hooks are called in torchdata's order: the sampler's before `__iter__`, and the iterator's after it."""
        sampler, (of_sampler, of_iterator) = self._sampling.sampler, self._at.hooks.states
        self._mark(0)
        with self._private or contextlib.nullcontext():
            if of_sampler is not None:
                load_into(sampler, of_sampler)
            self._iterator = iter(sampler)
            if of_iterator is not None:
                self._iterator.load_state_dict(copy.deepcopy(of_iterator))
        owners = [owner if has_hooks(owner) else None for owner in (sampler, self._iterator)]
        self._hooked = owners if any(owner is not None for owner in owners) else []

    def _ask_hooks(self) -> None:
        states = [None if owner is None else state_from(owner) for owner in self._hooked]
        self._at = self._at._replace(hooks=_Hooks(states, self._at.jobs, self._at.checksum))

    def _next_job(self) -> tuple[Any, bool] | None:
        """The indices of a batch, and whether the sampler has run out in giving them."""
        sampling = self._sampling
        with self._private or contextlib.nullcontext():
            items = list(items_of(self._iterator, size := sampling.next_size()))
        if not items or (sampling.drop_last and len(items) < size):
            return None
        if sampling.batch_size is not None:
            return items, len(items) < size
        # A sampler may refill one list for each batch.
        copied = type(items[0]) is list or (sampling.batched and not hasattr(items[0], "__len__"))
        return list(items[0]) if copied else items[0], False

    def open(self, as_lists: bool) -> Iterator[NextIndices]:
        if self._sampling.batch_size is not None:
            self._open_sampler()
        self._mark(1)
        if self._marks[0] == self._marks[1]:
            self._marks[1] = [None, self._marks[1][1]]
        with contextlib.suppress(TypeError, NotImplementedError):
            size, items = self._sampling.batch_size or 1, len(self._sampling.sampler)
            self.steps = (items // size if self._sampling.drop_last else -(-items // size)) - self._at.jobs
        self._replay()
        if self._hooked and self._saved is None and self._carried is None:
            Precaution().take(self._ask_hooks)
            self._start = self._at
        return self._steps()

    def _replay(self) -> None:
        _, jobs, checksum = self._at.hooks
        while jobs < self._at.jobs and (job := self._next_job()) is not None:
            jobs, checksum = jobs + 1, _checksum(job[0], checksum)
        if checksum != self._at.checksum:
            raise RuntimeError(
                f"Cannot resume: {type(self._sampling.sampler).__name__} does not repeat the indices that it gave "
                "before the state was saved. Give it `state_dict` and `load_state_dict`, or, if it draws from the "
                "global generators all through the epoch, give the loader a seed=."
            )

    def _steps(self) -> Iterator[NextIndices]:
        last = None if self.steps is None else self._at.jobs + self.steps
        while not self._at.ran_out:
            at, found = self._at, self._next_job()
            if found is None and (at.jobs or self._carried is None):
                return
            if found is None:  # The sampler's state was saved at its end, and that pass has now been closed.
                self._carried, self._at = None, _Cursor(0, 0, _Hooks([None, None]), False)
                self._open_sampler()
                continue
            job, ran_out = found
            self._at = _Cursor(at.jobs + 1, _checksum(job, at.checksum), at.hooks, ran_out)
            if self._hooked:
                self._precaution.take(self._ask_hooks, regardless_of_time=self._ahead)
            yield job, max(len(job), 1) if self._sampling.batched else 1, self._at, self._at.jobs == last

    def exhaust(self) -> None:
        pass

    def generator_at_end(self, generator: torch.Generator) -> torch.Generator:
        return generator

    def save(self, cursor: _Cursor | None, idle: bool) -> State:
        """`idle` says that the sampler has not moved since it gave that cursor, so its hooks can be asked now."""
        at = cursor or self._start
        if idle and self._hooked and not self._ahead and at.jobs == self._at.jobs > 0:
            self._ask_hooks()
            at = self._at
        position = {"jobs": at.jobs, "checksum": at.checksum, "ran_out": at.ran_out}
        hooks = {"hooks": at.hooks.states, "asked": [at.hooks.jobs, at.hooks.checksum]}
        return {"seed": self._seed, "marks": list(self._marks), **position, **hooks}

    def carry(self) -> object:
        if self._hooked and self._hooked[0] is not None:
            self._precaution.take(self._ask_hooks, regardless_of_time=True)
        return self._at.hooks.states[0]


Order = DrawnOrder | IteratedOrder
