"""Where a loader's work runs: inline, on threads or in processes."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from feedline.core.indexed import SlowPath, Traits
from feedline.data._loader.settings import Settings
from feedline.data.padding import PadCollate

Place = Literal["inline", "threads", "processes"]
InitFn = Callable[[int], None]

COLLATE_FN = SlowPath("the collate_fn", "needs each sample by itself. The default and PadCollate take whole columns.")
_INIT_FN = SlowPath("the worker_init_fn", "needs processes. Each batch is seeded, so one that only seeds can go.")
_LIGHT_BYTES = 512 << 10  # A batch that is quicker to gather than to hand over from a thread.
_SEEDERS = {
    "feedline.data.backward_compatibility": "worker_init_fn",
    "lightning.fabric.utilities.seed": "pl_worker_init_function",
    "lightning_fabric.utilities.seed": "pl_worker_init_function",
    "transformers.trainer_utils": "seed_worker",
}


@dataclass(frozen=True)
class Placement:
    place: Place
    reason: str
    user_code: tuple[SlowPath, ...]


def only_seeds(init_fn: InitFn | None) -> bool:
    """Whether it is none, or one that a framework adds to seed the global generators."""
    known = (getattr(sys.modules.get(module), name, None) for module, name in _SEEDERS.items())
    return init_fn is None or any(getattr(init_fn, "func", init_fn) is seeder for seeder in known)


def needed_init_fn(settings: Settings) -> InitFn | None:
    """The `worker_init_fn`, for work whose batches we seed ourselves."""
    return None if only_seeds(settings.worker_init_fn) else settings.worker_init_fn


def has_own_collate_fn(settings: Settings) -> bool:
    return not settings.collates_by_default and type(settings.collate_fn) is not PadCollate


def place_work(settings: Settings, traits: Traits) -> Placement:
    """`traits` are those of the dataset. The loader's own user code is added to them."""
    user_code = list(traits.user_code)
    if has_own_collate_fn(settings) and settings.batched:
        user_code.append(COLLATE_FN)
    if needed_init_fn(settings) is not None and settings.num_workers:
        user_code.append(_INIT_FN)
    found = tuple(dict.fromkeys(user_code))
    if settings.num_workers == 0:
        return Placement("inline", "num_workers is 0", found)
    if settings.executor != "auto":
        place: Place = "threads" if settings.executor == "threads" else "processes"
        return Placement(place, f'executor is "{settings.executor}"', found)
    if found:
        return Placement("processes", f"user code holds the GIL: {', '.join(part.name for part in found)}", found)
    batch_size = settings.batch_size or getattr(settings.batch_sampler, "batch_size", None) or 64
    if traits.sample_bytes * batch_size < _LIGHT_BYTES:
        return Placement("inline", "a batch is quicker to make than to hand over", found)
    return Placement("threads", "all the work is built in, and releases the GIL", found)
