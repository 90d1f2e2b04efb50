"""The loader. It takes torch's arguments, and keeps them as a valid stock loader would: frameworks copy them."""

from __future__ import annotations

import functools
import inspect
import operator
import os
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.context import BaseContext
from typing import Any, Generic, Literal, TypeVar

import torch
import torch.utils.data as stock
from torch.utils.data import default_convert, get_worker_info

from feedline.core.collate import default_collate
from feedline.core.keys import draw_seed
from feedline.core.torch_private import unwrap_pipe
from feedline.data._feeds import feed_for, is_pipe
from feedline.data._loader import state
from feedline.data._loader.epochs import Epochs, note_of
from feedline.data._loader.explain import explain
from feedline.data._loader.feed import Feed
from feedline.data._loader.hosts import RECORD, Host, hosted
from feedline.data._loader.iterator import LoaderIterator
from feedline.data._loader.passes import State
from feedline.data._loader.protocols import CollateFn, Holder, Indexable
from feedline.data._loader.resources import Resources
from feedline.data._loader.settings import Settings
from feedline.data._loader.stats import Skipped, Stats
from feedline.execution.device import usable_device

__all__ = ["DataLoader", "StatefulDataLoader", "default_collate", "default_convert", "get_worker_info"]

T = TypeVar("T", covariant=True)
Value = TypeVar("Value")
Choice = TypeVar("Choice", bound=str)


def _one_of(name: str, value: Choice, *allowed: str) -> Choice:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")
    return value


def _check_device(device: torch.device | str | int | None, cache: int, decode: float) -> None:
    kind = None if device is None else usable_device(device).type
    if cache < 0 or cache is True or not 0 <= decode <= 1:
        raise ValueError(f"device_cache is a number of bytes and device_decode a share, not {cache!r} and {decode!r}.")
    interpreted = kind == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if (cache or decode) and kind != "cuda" and not interpreted:
        raise ValueError('device_cache and device_decode need device="cuda".')


class _replaceable(Generic[Value]):
    """A property that gives way to an attribute of its name, which programs written for torch are free to set."""

    def __init__(self, getter: Callable[[Any], Value]) -> None:
        self._getter, self.__doc__ = getter, getter.__doc__

    def __get__(self, loader: DataLoader[object] | None, owner: type | None = None) -> Value:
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

    _like_torchdata = False
    _borrowed_seed: int | None = None  # A `seed` that the user did not give: it was drawn, or came with a state.
    _seed_fixes_order = True  # Whether such a seed decides the order too.
    _early: LoaderIterator | None = None  # The first pass, if a state was asked for before it.
    _host: Host[DataLoader[T]] | None = (
        None  # The framework that runs it, which knows how many batches it has trained on.
    )
    _host_record: State | None = None  # What such a framework had noted in the state that was loaded.

    def __init__(
        self,
        dataset: stock.Dataset[T] | Indexable[T],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[object] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: CollateFn | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: BaseContext | str | None = None,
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
            dataset,  # type: ignore[arg-type]  # torch needs no base class either.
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
        supported = self._feed.options
        if on_error == "skip" and "on_error" not in supported:
            raise ValueError('on_error="skip" needs a map-style dataset: an iterator that has raised cannot go on.')
        if stop_together and "stop_together" not in supported:
            raise ValueError("stop_together is for a feedline.datasets.IterableDataset, or an iterable pipe.")
        _check_device(device, device_cache, device_decode)
        if (device_cache or device_decode) and "device_cache" not in supported:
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
        self._epochs = Epochs()

    @functools.cached_property
    def _resources(self) -> Resources:
        return Resources()

    @property
    def _feed(self) -> Feed[object]:
        feed = vars(self).get("_kept_feed")
        if feed is None or feed.dataset is not self.dataset:
            feed = vars(self)["_kept_feed"] = feed_for(self.dataset, self._resources)
        return feed

    def _settings(self) -> Settings:
        given = None if self.seed == self._borrowed_seed else self.seed
        order_seed = self.seed if self._seed_fixes_order else given
        return Settings.of(self, like_torchdata=self._like_torchdata, given_seed=given, order_seed=order_seed)

    def _holders(self) -> list[Holder]:
        return self._feed.holders(self._settings())

    def __getstate__(self) -> State:
        """A copy starts afresh, with no cache and no workers."""
        running = ("_resources", "_kept_feed", "_early", "_host")
        kept = {name: value for name, value in vars(self).items() if name not in running}
        return kept | {"_epochs": self._epochs.at_rest(self._holders())}

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return hosted(self) or self._get_iterator()

    def _get_iterator(self) -> LoaderIterator:  # type: ignore[override]
        early, self._early = self._early, None
        if early is not None and early.opened_with == list(map(note_of, self._holders())):
            return early
        # torch checks these only here, since the attributes may be set after construction.
        if self.num_workers == 0 and self.timeout:
            raise AssertionError("timeout needs num_workers > 0.")
        if self.num_workers and self.prefetch_factor == 0:
            raise AssertionError("prefetch_factor must be at least 1.")
        return LoaderIterator(self._feed, self._settings(), self._epochs, self)

    def __len__(self) -> int:
        return self._feed.length(super().__len__)

    @_replaceable
    def epoch(self) -> int:
        """The epoch that is running or comes next. A resumed loop over epochs starts from it."""
        return self._epochs.number

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, for the loader and for any sampler or dataset that has a `set_epoch`."""
        self._choose_epoch(epoch)

    def _choose_epoch(self, epoch: int) -> None:
        self._early = None
        self._epochs.choose(operator.index(epoch), self._holders())

    @_replaceable
    def skipped(self) -> list[Skipped]:
        """The samples that `on_error="skip"` has left out so far, each once."""
        return list(self._resources.skipped.values())

    @_replaceable
    def left_over(self) -> int:
        """With `stop_together`, the rows that this rank did not deliver in the last epoch."""
        return self._resources.left_over

    @_replaceable
    def ranks(self) -> tuple[int, int]:
        """The number of this loader's share of the data and the number of shares, or else the rank and world size."""
        return self._feed.ranks(self._settings())

    def explain(self) -> str:
        """Print how the data will be loaded and which promises hold, and return that text."""
        text = explain(self._feed, self._settings())
        print(text)
        return text

    def stats(self) -> Stats:
        """The speed of the running or last epoch, where its time went, and what the bottleneck is."""
        if (tally := self._resources.tally) is None:
            raise RuntimeError("There are no figures yet. Iterate over the loader first.")
        return tally.stats(self._settings(), self._resources.planning)

    def state_dict(self) -> State:
        """The position after the last batch delivered, as plain JSON values. Prefetching does not affect it."""
        return self._state() if self._host is None else self._host.state(self)

    def _state(self) -> State:
        feed, settings, epochs = self._feed, self._settings(), self._epochs
        if epochs.current is None and epochs.loaded is None and feed.hooks_need_a_pass(settings):
            self._early = self._get_iterator()
        return state.save(feed, settings, epochs)

    def load_state_dict(self, state_dict: State) -> None:
        """Make the next `iter` go on from a state, which may come from any number of workers."""
        if not state_dict:
            return
        self._early, self._host, self._host_record = None, None, state_dict.get(RECORD)
        settings = self._settings()
        self._epochs, seed, fixes_order = state.load(state_dict, self._feed, settings)
        if seed is not None:
            self.seed, self._borrowed_seed = seed, seed if settings.given_seed is None else None
            self._seed_fixes_order = fixes_order


class StatefulDataLoader(DataLoader[T]):
    """In place of torchdata's. It draws its `seed` once if it is given none, so that a state fixes later epochs too.

    As there, an epoch ends when the loop over it does. A state saved right after its last batch resumes with no batch.
    """

    _like_torchdata = True

    @functools.wraps(DataLoader.__init__)  # type: ignore[misc]  # Frameworks read the signature.
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.seed is None and self._feed.seeds_batches:
            self.seed = self._borrowed_seed = draw_seed(self.generator)
            # torchdata seeds its own shuffle here too. Any other order follows the global generators there.
            given = inspect.signature(DataLoader.__init__).bind(self, *args, **kwargs).arguments
            self._seed_fixes_order = bool(given.get("shuffle")) and not is_pipe(self.dataset)
