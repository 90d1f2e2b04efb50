"""What a loader keeps between epochs, and where it runs its work."""

from __future__ import annotations

import warnings
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset, default_convert

from feedline.core.arena import Arena
from feedline.core.buffers import BufferPool
from feedline.core.destination import Destination
from feedline.core.indexed import Indexed, Planning, Traits
from feedline.core.quorum import Quorum
from feedline.core.torch_private import unwrap_pipe
from feedline.data._fetch import Fetcher, Place, Skipped, is_default
from feedline.data._hooks import has_hooks
from feedline.data._plan import plan
from feedline.data._stats import Tally
from feedline.data.padding import PadCollate
from feedline.execution.cluster import Cluster
from feedline.execution.device import Mover, PinnedPool, usable_device
from feedline.execution.executor import Executor
from feedline.execution.inline import Inline
from feedline.execution.processes import Processes
from feedline.execution.threads import Threads

_LIGHT_BYTES = 512 << 10  # A batch that is quicker to gather than to hand over from a thread.
_SEEDERS = (
    "feedline.data.backward_compatibility",
    "lightning.fabric.utilities.seed",
    "lightning_fabric.utilities.seed",
    "transformers.trainer_utils",
)


@dataclass(frozen=True)
class Placement:
    place: Place
    reason: str
    user_code: tuple[str, ...]


def is_stream(dataset: Any) -> bool:
    """Whether it is one of our streams, with our `__iter__`. This does not import Arrow."""
    return getattr(getattr(type(dataset), "__iter__", None), "__module__", "") == "feedline.datasets.iterable_base"


def is_pipe(dataset: Any) -> bool:
    """Whether it is one of our iterable pipes. This does not import them."""
    return hasattr(type(unwrap_pipe(dataset)), "itemwise")


def only_seeds(init_fn: Any) -> bool:
    """Whether it is none, or one that a framework adds to seed the global generators."""
    return init_fn is None or getattr(getattr(init_fn, "func", init_fn), "__module__", "") in _SEEDERS


def init_fn_of(loader: Any) -> Any:
    """We seed each batch ourselves, except those of a user's iterable."""
    dataset = loader.dataset
    opaque = isinstance(dataset, IterableDataset) and not (is_stream(dataset) or is_pipe(dataset))
    return None if only_seeds(loader.worker_init_fn) and not opaque else loader.worker_init_fn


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
    if init_fn_of(loader) is not None and loader.num_workers:
        user_code.append("the worker_init_fn")
    found = tuple(dict.fromkeys(user_code))
    if loader.num_workers == 0:
        return Placement("inline", "num_workers is 0", found)
    if loader.executor != "auto":
        return Placement(
            "processes" if loader.executor == "ray" else loader.executor, f'executor is "{loader.executor}"', found
        )
    if found:
        return Placement("processes", f"user code holds the GIL: {', '.join(found)}", found)
    batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None) or 64
    if traits.sample_bytes * batch_size < _LIGHT_BYTES:
        return Placement("inline", "a batch is quicker to make than to hand over", found)
    return Placement("threads", "all the work is built in, and releases the GIL", found)


class Engine:
    def __init__(self) -> None:
        self._settings: tuple[Any, Any] = False, None  # Those of `planning`.
        self._moving: tuple[Any, Any] = None, None  # Those of the mover.
        self._mover: Mover | None = None
        self.planning = Planning()
        self.pool = BufferPool(spare=4)
        self.source: Indexed | None = None
        self.identity: tuple[str, str] | None = None  # Of `source`, and of the sampler.
        self.skipped: dict[str, Skipped] = {}
        self.shards_itself = False  # What an earlier pass has found out about an iterable dataset.
        self.left_over = 0
        self.quorum = Quorum()
        self.user_code: tuple[str, ...] = ()
        self.tally: Tally | None = None  # Of the latest pass.
        self.held: dict[str, Any] | None = None  # The state before a batch that a framework has only read ahead.
        self.piping: tuple[str, list[Any]] | None = None  # The identity of a pipe, and the stores of its caches.
        self._persistent: Executor | None = None
        self._borrower: weakref.ref[Any] | None = None

    def _destination(self, loader: Any) -> tuple[Any, ...] | None:
        """The arguments of one, if the plan may leave work to the device."""
        device = None if loader.device is None else usable_device(loader.device)
        works = loader.device_cache or loader.device_decode
        batched = loader.batch_sampler is not None or loader.batch_size is not None
        if device is None or not (batched and is_default(loader.collate_fn)) or (device.type == "cpu" and not works):
            return None
        return device, loader.device_cache, loader.device_decode

    def planning_for(self, loader: Any) -> Planning:
        cache, there = loader.executor != "ray" and loader.cache, self._destination(loader)  # A cache is local memory.
        if self._settings != (cache, there) or self.planning.outdated:
            arena = Arena(None if cache == "auto" else cache) if cache else None
            self._settings = (cache, there)
            self.planning = Planning(arena, Destination(*there) if there else None)
        return self.planning

    def plan(self, loader: Any) -> Indexed:
        planning = self.planning_for(loader)
        planning.collated, there = is_default(loader.collate_fn), planning.destination
        self.source, self.identity = plan(loader.dataset, planning.restart()), None
        if there is not None:
            there.drop_copies()
            there.works_there = False
            placement = place_work(loader, self.source.traits())
            there.works_there = bool(there.budget or there.share) and not placement.user_code
            there.works_there &= placement.place != "processes"
        return self.plan(loader) if planning.outdated else self.source

    def mover(self, loader: Any) -> Mover | None:
        """It also chooses the pool that batches are made in."""
        device = None if loader.device is None else usable_device(loader.device)
        if device is not None and device.type == "cpu" and not (loader.device_cache or loader.device_decode):
            device = None
        can_pin = torch.accelerator.is_available() and not torch.backends.mps.is_available()
        if loader.pin_memory and not torch.accelerator.is_available():
            warnings.warn("pin_memory is set, but there is no accelerator, so memory is not pinned.", stacklevel=5)
        pins = can_pin and (loader.pin_memory if device is None else device.type == "cuda")
        index = None
        if pins:
            index = torch.accelerator.current_device_index() if device is None else device.index
        if self._moving != (device, index):
            self.pool = BufferPool(spare=4) if index is None else PinnedPool(4, index)
            self._moving = (device, index)
            self._mover = Mover(device, self.pool) if pins or device else None
        return self._mover

    def new_executor(self, loader: Any, fetcher: Any, lanes: int) -> Executor:
        ahead = loader.prefetch_factor or 2
        if fetcher.place == "processes" and loader.executor == "ray":
            return Cluster(fetcher, lanes)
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
