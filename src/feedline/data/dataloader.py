"""The loader. It takes torch's arguments, and keeps them as a valid stock loader would: frameworks copy them."""

from __future__ import annotations

import copy
import functools
import operator
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, Literal, TypeVar

import torch
import torch.utils.data as stock
from torch.utils.data import default_convert, get_worker_info

from feedline.core.collate import default_collate
from feedline.core.deferred import Deferred
from feedline.core.digest import digest
from feedline.core.host import rank_and_world_size
from feedline.core.indexed import Planning
from feedline.core.keys import draw_seed
from feedline.core.torch_private import unwrap_pipe
from feedline.data._engine import Engine, is_pipe, is_stream
from feedline.data._epoch import Epoch
from feedline.data._explain import explain, slow_paths
from feedline.data._fetch import Skipped
from feedline.data._hosts import under_lightning
from feedline.data._iterable_epoch import IterableEpoch
from feedline.data._map_epoch import MapEpoch
from feedline.data._plan import plan
from feedline.data._progress import Progress, epoch_holders
from feedline.data._sampling import Sampling
from feedline.data._states import STATE_VERSION, check_agreement, check_version
from feedline.data._stats import Stats
from feedline.data._stream_epoch import StreamEpoch
from feedline.execution.device import usable_device

__all__ = ["DataLoader", "StatefulDataLoader", "default_collate", "default_convert", "get_worker_info"]

T = TypeVar("T")


def _one_of(name: str, value: Any, *allowed: str) -> Any:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")
    return value


def _check_device(device: Any, cache: int, decode: float) -> None:
    kind = None if device is None else usable_device(device).type
    if cache < 0 or cache is True or not 0 <= decode <= 1:
        raise ValueError(f"device_cache is a number of bytes and device_decode a share, not {cache!r} and {decode!r}.")
    interpreted = kind == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if (cache or decode) and kind != "cuda" and not interpreted:
        raise ValueError('device_cache and device_decode need device="cuda".')


_pipes = Deferred("feedline.data._pipe_epoch")  # A loader without a pipe does not pay for importing them.


class _replaceable(Generic[T]):
    """A property that gives way to an attribute of its name, which programs written for torch are free to set."""

    def __init__(self, getter: Callable[[Any], T]) -> None:
        self._getter, self.__doc__ = getter, getter.__doc__

    def __get__(self, loader: Any, owner: type | None = None) -> T:
        return self if loader is None else self._getter(loader)  # type: ignore[return-value]


class DataLoader(stock.DataLoader[T]):
    """`torch.utils.data.DataLoader`, with the same arguments and the same order under one seed.

    Args:
        seed: Owns the randomness of all epochs, and leaves torch's generator alone.
        device: Delivers batches on this device, copied in the background.
        device_cache: The bytes of a GPU's memory in which to keep decoded images and tensors across epochs.
        device_decode: The share of JPEG files to decode on the GPU, or True for all. It needs the `cuda` extra.
        cache: Keeps decoded images across epochs: "auto" (a share of the free memory), False, or a number of bytes.
        on_error: "skip" leaves a sample that fails out of its batch, and lists it in `skipped`.
        max_skipped: The share of an epoch's samples that may be skipped before the loader raises.
        executor: Where `num_workers` workers run. "auto" uses processes for user code, and threads otherwise.
            "ray" uses the cluster that this process is connected to.
        snapshot_every_n_steps: How often a worker asks an iterable dataset for its `state_dict`.
        stop_together: Ends a stream's epoch on all ranks when the first runs out. See `left_over`.

    >>> loader = DataLoader(dataset, batch_size=64, shuffle=True, num_workers=8, seed=0)
    >>> state = loader.state_dict()  # At any step. `load_state_dict(state)` goes on from the next batch.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: stock.Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: stock.Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        device: torch.device | str | int | None = None,
        device_cache: int = 0,
        device_decode: float = 0,
        cache: Literal["auto"] | bool | int = "auto",
        on_error: Literal["raise", "skip"] = "raise",
        max_skipped: float = 0.1,
        executor: Literal["auto", "threads", "processes", "ray"] = "auto",
        snapshot_every_n_steps: int | None = 1,
        stop_together: bool = False,
    ) -> None:
        if collate_fn is None and (batch_size is not None or batch_sampler is not None):
            collate_fn = default_collate
        if shuffle is not None and is_pipe(dataset):  # torch sets the switch on the pipe, which others may use too.
            dataset = unwrap_pipe(dataset).header(None)
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        if cache != "auto" and not (isinstance(cache, int | float) and 0 <= cache < 2**48):
            raise ValueError(f'cache must be "auto", False or a number of bytes, not {cache!r}.')
        if not 0 <= max_skipped <= 1:
            raise ValueError(f"max_skipped is a share between 0 and 1, not {max_skipped!r}.")
        if executor != "auto" and num_workers == 0:
            raise ValueError(f"executor={executor!r} needs num_workers > 0.")
        if on_error == "skip" and isinstance(dataset, stock.IterableDataset):
            raise ValueError('on_error="skip" needs a map-style dataset: an iterator that has raised cannot go on.')
        if stop_together and not (is_stream(dataset) or is_pipe(dataset)):
            raise ValueError("stop_together is for a feedline.datasets.IterableDataset, or an iterable pipe.")
        _check_device(device, device_cache, device_decode)
        if (device_cache or device_decode) and isinstance(dataset, stock.IterableDataset):
            raise ValueError("device_cache and device_decode need a map-style dataset.")
        self.device = device
        self.device_cache = int(device_cache)
        self.device_decode = float(device_decode)
        self.stop_together = stop_together
        self.seed = None if seed is None else operator.index(seed)
        self.cache = "auto" if cache is True or cache == "auto" else int(cache) or False
        self.on_error = _one_of("on_error", on_error, "raise", "skip")
        self.max_skipped = max_skipped
        self.executor = _one_of("executor", executor, "auto", "threads", "processes", "ray")
        self.snapshot_every_n_steps = snapshot_every_n_steps or 2**62
        self._progress = Progress()

    @functools.cached_property
    def _engine(self) -> Engine:
        return Engine()

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts afresh, with no cache and no workers."""
        return {name: value for name, value in vars(self).items() if name != "_engine"} | {
            "_progress": self._progress.at_rest()
        }

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return under_lightning(self, self._begin) or self._begin()

    def _begin(self) -> Epoch:
        self._engine.held = None
        # torch checks these only here, since the attributes may be set after construction.
        if self.num_workers == 0 and self.timeout:
            raise AssertionError("timeout needs num_workers > 0.")
        if self.num_workers and self.prefetch_factor == 0:
            raise AssertionError("prefetch_factor must be at least 1.")
        if is_stream(self.dataset):
            return StreamEpoch(self, self._engine, self._progress)
        if is_pipe(self.dataset):
            return _pipes.PipeEpoch(self, self._engine, self._progress)
        kind = IterableEpoch if isinstance(self.dataset, stock.IterableDataset) else MapEpoch
        return kind(self, self._engine, self._progress)

    def __len__(self) -> int:
        return _pipes.length_on_this_rank(super().__len__) if is_pipe(self.dataset) else super().__len__()

    @_replaceable
    def epoch(self) -> int:
        """The epoch that is running or comes next. It moves on when an epoch's last batch is delivered."""
        return self._progress.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, for the loader and for any sampler or dataset that has a `set_epoch`."""
        self._choose_epoch(epoch)

    def _choose_epoch(self, epoch: int) -> None:
        self._progress.set_epoch(operator.index(epoch))
        for holder in epoch_holders(self):
            holder.set_epoch(epoch)
        self._progress.note(epoch_holders(self))

    @_replaceable
    def skipped(self) -> list[Skipped]:
        """The samples that `on_error="skip"` has left out so far, each once."""
        return list(self._engine.skipped.values())

    @_replaceable
    def left_over(self) -> int:
        """With `stop_together`, the rows that this rank did not deliver in the last epoch."""
        return self._engine.left_over

    @property
    def ranks(self) -> tuple[int, int]:
        """This loader's rank, and the world size."""
        if is_stream(self.dataset):
            return self.dataset.ranks or rank_and_world_size()  # type: ignore[attr-defined]
        sampler = Sampling.of(self).distributed
        return rank_and_world_size() if sampler is None else (int(sampler.rank), int(sampler.num_replicas))

    def explain(self) -> str:
        """Print how the data will be loaded and which promises hold, and return that text."""
        text = explain(self, self._engine)
        print(text)
        return text

    def stats(self) -> Stats:
        """The speed of the running or last epoch, where its time went, and what the bottleneck is."""
        if (tally := self._engine.tally) is None:
            raise RuntimeError("There are no figures yet. Iterate over the loader first.")
        return tally.stats(self, self._engine.planning, slow_paths(self._engine.user_code))

    def _piping(self) -> tuple[str, list[Any]]:
        if self._engine.piping is None:
            piping = _pipes.Piping.of(self)
            self._engine.piping = piping.identity(), piping.stores
        return self._engine.piping

    def _describe(self) -> dict[str, Any]:
        """What a state must agree on with the loader that loads it."""
        if is_stream(self.dataset):
            stream: Any = self.dataset
            elastic = stream.plan.elastic and stream.ranks is not None
            return {"data": stream.identity(), "sampler": None, "ranks": None if elastic else list(self.ranks)}
        if is_pipe(self.dataset):
            return {"data": self._piping()[0], "sampler": None, "ranks": list(self.ranks)}
        if isinstance(self.dataset, stock.IterableDataset):
            data = digest(type(unwrap_pipe(self.dataset)).__name__)
            return {"data": data, "sampler": f"batches of {self.batch_size}", "ranks": list(self.ranks)}
        engine, sampling = self._engine, Sampling.of(self)
        if engine.identity is None or engine.source is None:
            source = plan(self.dataset, Planning()) if engine.source is None else engine.source
            engine.identity = digest(source.identity()), sampling.identity()
        return {
            "data": engine.identity[0],
            "sampler": engine.identity[1],
            "ranks": None if sampling.elastic else list(self.ranks),
        }

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered, as plain JSON values. Prefetching does not affect it."""
        return copy.deepcopy(self._engine.held) or self._state()

    def _state(self) -> dict[str, Any]:
        state = self._progress.state(self, keeps_datasets=self.num_workers == 0 or self.persistent_workers)
        sampler_seed = getattr(Sampling.of(self).seeded, "seed", None)
        return state | {
            "version": STATE_VERSION,
            "seed": self.seed,
            "sampler_seed": sampler_seed,
            **({"entropy": self.dataset.entropy} if is_stream(self.dataset) else {}),  # type: ignore[attr-defined]
            **({"caches": [store.seeds for store in self._piping()[1]]} if is_pipe(self.dataset) else {}),
            **self._describe(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next `iter` go on from a state, which may come from any number of workers."""
        if not state_dict:
            return
        check_version(state_dict)
        self._engine.source = self._engine.piping = self._engine.held = None
        check_agreement(state_dict, self._describe())
        self._engine.stop_workers()
        self._progress = Progress.load(state_dict, self)
        self.seed = self.seed if state_dict["seed"] is None else state_dict["seed"]
        if is_stream(self.dataset):
            self.dataset.entropy = state_dict["entropy"]  # type: ignore[attr-defined]
        if is_pipe(self.dataset):
            for store, seeds in zip(self._piping()[1], state_dict["caches"], strict=True):
                store.keep_for(seeds, store.owner if seeds == store.seeds else None)
        if state_dict["sampler_seed"] is not None:
            Sampling.of(self).seeded.seed = state_dict["sampler_seed"]


class StatefulDataLoader(DataLoader[T]):
    """A `DataLoader` that draws its `seed` once if it is given none, so that a state fixes all later epochs too."""

    @functools.wraps(DataLoader.__init__)  # type: ignore[misc]  # Frameworks read the signature.
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.seed is None:
            self.seed = draw_seed(self.generator)
