"""The order of one pass over a map-style dataset, and how to pick it up again.

A known sampler's whole order is drawn at once, as an array, and its state is what that draw started from. Any other
sampler is iterated. It resumes through its own `state_dict`, or else by replay.
"""

from __future__ import annotations

import array
import contextlib
import copy
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.utils.data as stock

from feedline.core import generators
from feedline.core.digest import digest
from feedline.core.indexed import as_indices
from feedline.core.keys import draw_seed
from feedline.data import distributed
from feedline.data import sampler as ours
from feedline.data._hooks import has_hooks, load_into
from feedline.data._sampling import Sampling

State = dict[str, Any]


class DrawnOrder:
    """`seed` stands in for torch's global generator."""

    fixed = True

    def __init__(self, sampling: Sampling, seed: int | None, saved: State | None) -> None:
        self._sampling, self._seed = sampling, seed
        self._origin, self._start, self._owes_draw = None, 0, False
        if saved is not None:
            self._origin = saved["origin"]
            self._start = saved["start"]
            self._owes_draw = saved["owes_draw"]
        self._size = 0
        self.steps: int | None = None  # From here on, for the rank that has the most.
        self.exhausted_at = 0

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

    def jobs(self, as_lists: bool) -> Iterator[tuple[Any, int, Any]]:
        """Indices, their count, and the cursor after them."""
        sampling, draw = self._sampling, self._sampling.draw
        assert draw is not None
        whole, size = draw(sampling.sampler, self._generator()), sampling.batch_size or 1
        self._size, stride = len(whole), size
        if sampling.distributed:
            order = distributed.share(sampling.sampler, np.asarray(whole), self._start)
            longest = len(distributed.places(sampling.sampler, len(whole), self._start, 0))
            stride *= sampling.sampler.num_replicas
        else:
            order = whole[self._start :]  # type: ignore[assignment]
            longest = len(order)
        self.steps = longest // size if sampling.drop_last else -(-longest // size)
        self.exhausted_at = len(order) // size + 1
        stop = len(order) // size * size if sampling.drop_last else len(order)
        cursors = itertools.count(self._start + stride, stride)
        if not sampling.batched:
            return zip(order if isinstance(order, range) else ours.each(order), itertools.repeat(1), cursors)
        pieces: Iterator[Any] = (order[start : start + size] for start in range(0, stop, size))
        if isinstance(order, range):
            pieces = map(list if as_lists else as_indices, pieces)
        elif as_lists:
            pieces = map(np.ndarray.tolist, pieces)
        counts = itertools.chain(itertools.repeat(size, stop // size), [stop % size])
        return zip(pieces, counts, cursors, strict=False)

    def exhaust(self) -> None:
        """As it runs out, torch's RandomSampler draws one more order from the user's generator, and drops it."""
        if self._owes_draw:
            ours.permutation(len(self._sampling.drawing), self._sampling.drawing.generator)
            self._owes_draw = False

    def after_exhaustion(self, generator: torch.Generator) -> torch.Generator:
        if self._owes_draw and generator is self._sampling.sampler.generator:
            generator = generator.clone_state()
            ours.permutation(len(self._sampling.drawing), generator)
        return generator

    def state(self, cursor: int | None) -> State:
        start = self._start if cursor is None else int(min(cursor, self._size))
        return {"origin": self._origin, "start": start, "owes_draw": self._owes_draw}


def _checksum(job: Any, running: int) -> int:
    try:
        return zlib.crc32(array.array("q", job if isinstance(job, list) else [job]), running)
    except (TypeError, OverflowError):
        return zlib.crc32(digest(job).encode(), running)


class IteratedOrder:
    """A sampler that we do not know. With a `seed`, what it draws from the global generators follows that.

    To replay it, we note what it could draw from before it is opened, and again before its first index.
    """

    fixed = False
    exhausted_at = 0

    def __init__(self, sampling: Sampling, seed: int | None, saved: State | None, ahead: bool, carried: Any) -> None:
        self._sampling, self._saved, self._ahead, self._carried = sampling, saved, ahead, carried
        inner = getattr(sampling.sampler, "sampler", None)
        found = (getattr(owner, "generator", None) for owner in (sampling.sampler, inner))
        self._generators = [generator for generator in found if isinstance(generator, torch.Generator)]
        self._seed = seed if saved is None else saved["seed"]
        self._private = None if self._seed is None else generators.Private.seeded(self._seed)
        self._marks: list[Any] = [None, None] if saved is None else list(saved["marks"])
        self._hooked: list[Any] = []
        self._ran_out = False  # A sampler that has may have reset itself, and then its state is that of a new pass.
        self.steps: int | None = None
        if sampling.batch_size is None:  # torch opens such a sampler before it draws the workers' seed.
            self._open()

    def _mark(self, number: int) -> None:
        if self._saved is None or self._marks[1] is None:
            world = generators.snapshot().to_json() if self._private is None else None
            self._marks[number] = [world, [generators.pack_state(own.get_state()) for own in self._generators]]
        elif self._marks[number] is not None:
            world, states = self._marks[number]
            if world is not None:
                self._private = generators.Private(generators.Snapshot.from_json(world))
            for own, state in zip(self._generators, states, strict=True):
                own.set_state(generators.unpack_state(state))

    def _open(self) -> None:
        sampler = self._sampling.sampler
        hooks = self._saved["hooks"] if self._saved else [self._carried, None]
        self._mark(0)
        with self._private or contextlib.nullcontext():
            if hooks[0] is not None:
                load_into(sampler, hooks[0])
            self._iterator = iter(sampler)
            if hooks[1] is not None:
                self._iterator.load_state_dict(copy.deepcopy(hooks[1]))
        owners = [sampler, None if self._iterator is sampler else self._iterator]
        self._hooked = [owner if has_hooks(owner) else None for owner in owners]
        self._has_hooks = any(owner is not None for owner in self._hooked)

    def _hook_states(self) -> list[Any]:
        return [None if owner is None else copy.deepcopy(owner.state_dict()) for owner in self._hooked or [None] * 2]

    def _batches(self) -> Iterator[Any]:
        size, iterator = self._sampling.batch_size, self._iterator
        if size is None:
            # A sampler may refill one list for each batch.
            yield from (list(job) if type(job) is list else job for job in iterator)
            return
        while (job := list(itertools.islice(iterator, size))) and (len(job) == size or not self._sampling.drop_last):
            self._ran_out = len(job) < size
            yield job
            if self._ran_out:
                return

    def jobs(self, as_lists: bool) -> Iterator[tuple[Any, int, Any]]:
        if self._sampling.batch_size is not None:
            self._open()
        self._mark(1)
        if self._marks[0] == self._marks[1]:
            self._marks[1] = [None, self._marks[1][1]]
        count, checksum = (self._saved["jobs"], self._saved["checksum"]) if self._saved else (0, 0)
        with contextlib.suppress(TypeError, NotImplementedError):
            size, items = self._sampling.batch_size or 1, len(self._sampling.sampler)
            self.steps = (items // size if self._sampling.drop_last else -(-items // size)) - count
        batches = self._batches()
        if count and not self._has_hooks:
            self._replay(batches, count, checksum)
        elif self._saved and self._saved["ran_out"]:
            batches = iter(())
        return self._jobs(batches, count, checksum)

    def _replay(self, batches: Iterator[Any], count: int, expected: int) -> None:
        checksum = 0
        with self._private or contextlib.nullcontext():
            for job in itertools.islice(batches, count):
                checksum = _checksum(job, checksum)
        if checksum != expected:
            raise RuntimeError(
                f"Cannot resume: {type(self._sampling.sampler).__name__} does not repeat the indices that it gave "
                "before the state was saved. Give it `state_dict` and `load_state_dict`, or, if it draws from the "
                "global generators all through the epoch, give the loader a seed=."
            )

    def _jobs(self, batches: Iterator[Any], count: int, checksum: int) -> Iterator[tuple[Any, int, Any]]:
        end, batched = object(), self._sampling.batched
        while True:
            if self._private is None:
                job: Any = next(batches, end)
            else:
                with self._private:
                    job = next(batches, end)
            if job is end:
                if count or self._carried is None:
                    return
                # The sampler's state was saved at its end, and that pass has now been closed.
                self._carried = None
                self._open()
                batches = self._batches()
                continue
            job = list(job) if batched and not hasattr(job, "__len__") else job
            count, checksum = count + 1, checksum if self._has_hooks else _checksum(job, checksum)
            hooks = self._hook_states() if self._has_hooks and self._ahead else None
            yield job, max(len(job), 1) if batched else 1, (count, checksum, hooks, self._ran_out)

    def exhaust(self) -> None:
        pass

    def after_exhaustion(self, generator: torch.Generator) -> torch.Generator:
        return generator

    def state(self, cursor: tuple[int, int, Any, bool] | None) -> State:
        if cursor is None and self._saved is not None:
            return self._saved
        count, checksum, hooks, ran_out = cursor or (0, 0, [self._carried, None], False)
        position = {"jobs": count, "checksum": checksum, "hooks": hooks or self._hook_states(), "ran_out": ran_out}
        return {"seed": self._seed, "marks": list(self._marks), **position}


Order = DrawnOrder | IteratedOrder
