"""What a loader keeps between epochs, and where it runs its work."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset, default_convert

from feedline.core.arena import Arena
from feedline.core.buffers import BufferPool
from feedline.core.indexed import Indexed, Planning, Traits
from feedline.core.quorum import Quorum
from feedline.core.torch_private import unwrap_pipe
from feedline.data import backward_compatibility
from feedline.data._fetch import Fetcher, Place, Skipped, is_default
from feedline.data._orders import has_hooks
from feedline.data._plan import plan
from feedline.data.padding import PadCollate
from feedline.execution.executor import Executor
from feedline.execution.inline import Inline
from feedline.execution.processes import Processes
from feedline.execution.threads import Threads

_LIGHT_BYTES = 512 << 10  # A batch that is quicker to gather than to hand over from a thread.


@dataclass(frozen=True)
class Placement:
    place: Place
    reason: str
    user_code: tuple[str, ...]


def is_stream(dataset: Any) -> bool:
    """Whether it is one of our streams, with our `__iter__`. This does not import Arrow."""
    return getattr(getattr(type(dataset), "__iter__", None), "__module__", "") == "feedline.datasets.iterable"


def is_pipe(dataset: Any) -> bool:
    """Whether it is one of our iterable pipes. This does not import them."""
    return hasattr(type(unwrap_pipe(dataset)), "itemwise")


def place_work(loader: Any, traits: Traits) -> Placement:
    dataset, user_code = loader.dataset, list(traits.user_code)
    if isinstance(dataset, IterableDataset):
        user_code += [] if is_stream(dataset) or is_pipe(dataset) else [f"{type(dataset).__name__}.__iter__"]
    elif loader.batch_sampler is None or has_hooks(dataset):
        user_code.append(f"{type(dataset).__name__}.__getitem__")
    built_in = is_default(loader.collate_fn) or type(loader.collate_fn) is PadCollate
    batched = loader.batch_sampler is not None or loader.batch_size is not None
    if not built_in and (batched or (is_pipe(dataset) and loader.collate_fn is not default_convert)):
        user_code.append("the collate_fn")
    if loader.worker_init_fn not in (None, backward_compatibility.worker_init_fn) and loader.num_workers:
        user_code.append("the worker_init_fn")
    found = tuple(dict.fromkeys(user_code))
    if loader.num_workers == 0:
        return Placement("inline", "num_workers is 0", found)
    if loader.executor != "auto":
        return Placement(loader.executor, f'executor is "{loader.executor}"', found)
    if found:
        return Placement("processes", f"user code holds the GIL: {', '.join(found)}", found)
    batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None) or 64
    if traits.sample_bytes * batch_size < _LIGHT_BYTES:
        return Placement("inline", "a batch is quicker to make than to hand over", found)
    return Placement("threads", "all the work is built in, and releases the GIL", found)


class Engine:
    def __init__(self) -> None:
        self.cache: Any = False
        self.planning = Planning()
        self.pool = BufferPool(spare=4)
        self.source: Indexed | None = None
        self.identity: tuple[str, str] | None = None  # Of `source`, and of the sampler.
        self.skipped: dict[str, Skipped] = {}
        self.shards_itself = False  # What an earlier pass has found out about an iterable dataset.
        self.left_over = 0
        self.quorum = Quorum()
        self.piping: tuple[str, list[Any]] | None = None  # The identity of a pipe, and the stores of its caches.
        self._persistent: Executor | None = None
        self._borrower: weakref.ref[Any] | None = None

    def plan(self, loader: Any) -> Indexed:
        if self.cache != loader.cache or self.planning.outdated:
            self.cache = loader.cache
            self.planning = Planning(Arena(None if self.cache == "auto" else self.cache) if self.cache else None)
        self.planning.collated = is_default(loader.collate_fn)
        self.source, self.identity = plan(loader.dataset, self.planning.restart()), None
        return self.plan(loader) if self.planning.outdated else self.source

    def new_executor(self, loader: Any, fetcher: Any, lanes: int) -> Executor:
        ahead = loader.prefetch_factor or 2
        if fetcher.place == "processes":
            return Processes(fetcher, lanes, loader.multiprocessing_context, spare=ahead + 4)
        if fetcher.place == "inline":
            return Inline(fetcher.run_inline)
        self.pool.spare = lanes * (ahead + 1) + 2
        return Threads(fetcher, lanes)

    def executor(self, loader: Any, fetcher: Fetcher, lanes: int, borrower: Any) -> tuple[Executor, bool]:
        """An executor, and whether it is the persistent one. That is taken from any iterator that still has it."""
        if not (loader.persistent_workers and fetcher.place == "processes" and lanes == loader.num_workers):
            return self.new_executor(loader, fetcher, lanes), False
        if self._borrower is not None and (previous := self._borrower()) is not None:
            previous.give_up_workers()
        if self._persistent is None or self._persistent.lanes != lanes:
            self._persistent = self.new_executor(loader, fetcher, lanes)
        self._borrower = weakref.ref(borrower)
        self._persistent.forget()
        return self._persistent, True

    def stop_workers(self) -> None:
        if self._persistent is not None:
            self._persistent.stop()
            self._persistent = None
