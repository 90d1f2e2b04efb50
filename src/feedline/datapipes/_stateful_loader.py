"""Resuming a pipe in torchdata's `StatefulDataLoader`, which accelerate uses too.

That loader puts a wrapper of torch's around a pipe, and asks only the wrapper for a state. Finding none, it resumes
by skipping batches of a pass with a new seed, which repeats some items and loses others. So a pipe gives its own
wrapper the two state methods. A state is the seed of the pass and the number of items that were taken from it.
"""

from __future__ import annotations

import gc
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic

import torch.utils.data as stock

from feedline.core.host import joined_ranks
from feedline.core.torch_private import unwrap_pipe
from feedline.datapipes._types import T

Run = Callable[[int], Iterator[T]]  # Makes a pass from its seed.
NEXT_PASS = "_begin_pass"  # The attribute of a pipe in such a loader that holds what begins its next pass.


class _CountedPass(Generic[T]):
    def __init__(self, items: Iterator[T], seed: int, taken: int = 0) -> None:
        self.seed, self.taken = seed, taken
        self._items = itertools.islice(items, taken, None)

    def __iter__(self) -> _CountedPass[T]:
        return self

    def __next__(self) -> T:
        item = next(self._items)
        self.taken += 1
        return item


def _new_pass(run: Run[T], seed: int) -> _CountedPass[T]:
    return _CountedPass(run(seed), seed)


class _StateMethods:
    """The `state_dict` and `load_state_dict` of one wrapper. They hold it weakly, so that it ends with its loader."""

    def __init__(self, wrapper: object) -> None:
        self._wrapper: Callable[[], Any] = weakref.ref(wrapper)
        self._loaded = False

    def attach(self) -> None:
        vars(self._wrapper()).update(state_dict=self.state_dict, load_state_dict=self.load_state_dict)

    def state_dict(self) -> dict[str, int] | None:
        running = _running_pass(self._wrapper())
        return None if running is None else {"seed": running.seed, "taken": running.taken}

    def load_state_dict(self, state: dict[str, int]) -> None:
        if self._loaded:  # The wrapper is also its own iterator, so the loader gives it the same state again.
            return
        self._loaded = True
        wrapper, seed = self._wrapper(), state["seed"]
        pipe = unwrap_pipe(wrapper)
        if stock.get_worker_info() is None and joined_ranks()[1] > 1 and _inner(wrapper) is not pipe:
            # accelerate deals out the batches. It takes the state too late, and corrects only the loader's count of
            # batches. The loader skips by that count if it finds no state methods, so they leave until it has begun.
            del wrapper.state_dict, wrapper.load_state_dict
            vars(pipe)[NEXT_PASS] = lambda run, _: _CountedPass(self._attached(run(seed)), seed)
        else:
            vars(pipe)[NEXT_PASS] = lambda run, _: _CountedPass(run(seed), seed, state["taken"])

    def _attached(self, items: Iterator[T]) -> Iterator[T]:
        self.attach()
        yield from items


def _inner(wrapper: object) -> object:
    return vars(wrapper)["_datapipe"]


def _running_pass(wrapper: object) -> _CountedPass[object] | None:
    """accelerate wraps the wrapper of another loader again. The innermost one holds the pipe's iterator."""
    while _inner(wrapper) is not unwrap_pipe(wrapper):
        wrapper = _inner(wrapper)
    running = vars(wrapper).get("_datapipe_iter")
    return running if isinstance(running, _CountedPass) else None


def _wrappers_of(pipe: Any) -> list[stock.Dataset[object]]:
    """A wrapper never shows itself to its pipe, so outside a worker it is looked for among those of its class."""
    if (worker := stock.get_worker_info()) is not None:
        found = [worker.dataset]
    else:
        kind = type(stock.DataLoader(pipe).dataset)
        found = [each for each in gc.get_referrers(kind) if type(each) is kind]
    return [each for each in found if each is not pipe and unwrap_pipe(each) is pipe]


def offer_state(pipe: object) -> None:
    """Called as a loader of torch's begins a pass, which is before it loads a state."""
    if "torchdata.stateful_dataloader" in sys.modules:
        vars(pipe)[NEXT_PASS] = _new_pass
        for wrapper in _wrappers_of(pipe):
            _StateMethods(wrapper).attach()


def stateful_pass(pipe: object, run: Run[T], seed: int) -> Iterator[T]:
    """A new pass, or else the rest of one whose state was loaded."""
    if (begin := vars(pipe).get(NEXT_PASS)) is None:
        return run(seed)
    vars(pipe)[NEXT_PASS] = _new_pass
    return begin(run, seed)
