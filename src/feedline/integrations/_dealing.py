"""Dividing a loader's data among accelerate's processes, as accelerate's own `prepare` divides it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.utils.data as stock
from accelerate import Accelerator
from accelerate.data_loader import BatchSamplerShard
from accelerate.utils import broadcast_object_list

from feedline.core.torch_private import unwrap_pipe
from feedline.data import DistributedSampler, default_collate
from feedline.data._feeds import is_pipe, is_stream
from feedline.data._feeds.hooks import has_hooks
from feedline.data._feeds.indexed.sampling import Sampling, iterates_as
from feedline.data._loader.placement import only_seeds
from feedline.data.distributed import DealtSampler
from feedline.integrations._dealt_iterable import DealtIterable, SeededCollate
from feedline.streams.dealing import Dealing

T = TypeVar("T")
Options = dict[str, Any]


def agreed(value: T) -> T:
    """The value that process 0 has given. Every process must call this."""
    return broadcast_object_list([value])[0]


def _batches_of(loader: stock.DataLoader[T]) -> Any:
    """A `BatchSampler` may stand in the sampler's place, for a dataset that is indexed by lists."""
    stands_in = loader.batch_sampler is None and isinstance(loader.sampler, stock.BatchSampler)
    return loader.sampler if stands_in else loader.batch_sampler


def dealing_for(accelerator: Accelerator, loader: stock.DataLoader[T]) -> Dealing:
    """accelerate works out the data-parallel rank, from any device mesh, for a loader that is then dropped."""
    probe = accelerator.prepare_data_loader(stock.DataLoader(range(1), accelerator.num_processes))  # type: ignore[arg-type]
    accelerator._dataloaders.remove(probe)
    rank = getattr(probe.batch_sampler, "process_index", 0)
    world = getattr(probe.batch_sampler, "num_processes", 1)
    size = loader.batch_size or getattr(_batches_of(loader), "batch_size", None) or 1
    if accelerator.split_batches and size % world:
        raise ValueError(f"With split_batches, the batch size {size} must be a multiple of the {world} processes.")
    drop_last = getattr(_batches_of(loader), "drop_last", loader.drop_last)
    return Dealing(
        rank, world, size // world if accelerator.split_batches else size, accelerator.even_batches, drop_last
    )


def is_divided(loader: Any) -> bool:
    """Whether a stream or a sampler gives each rank its share already. One with a `dp_size` is that of transformers."""
    if is_stream(loader.dataset):
        return loader.dataset.ranks is not None
    sampling = Sampling.of(loader)
    return sampling.distributed is not None or hasattr(sampling.sampler, "dp_size")


def synchronizes(accelerator: Accelerator, loader: stock.DataLoader[T], dealing: Dealing) -> bool:
    """Whether the processes are to agree on each pass. They wait for each other only where accelerate's loaders do."""
    if accelerator.num_processes == 1 or is_divided(loader):
        return False
    if isinstance(loader.dataset, stock.IterableDataset):
        return accelerator.dispatch_batches is None
    sampler = getattr(_batches_of(loader), "sampler", loader.sampler)
    return dealing.world > 1 and hasattr(sampler, "generator") and not accelerator.use_seedable_sampler


def deal_samples(accelerator: Accelerator, loader: Any, dealing: Dealing) -> Options:
    """The loader arguments that give this rank its share of a map-style dataset."""
    sampling, batches = Sampling.of(loader), _batches_of(loader)
    sampler = sampling.sampler
    plain = iterates_as(loader.batch_sampler, stock.BatchSampler)
    if is_divided(loader) or (dealing.world == 1 and not plain):
        return {"batch_sampler": loader.batch_sampler} if sampling.batched else {"sampler": sampler, "batch_size": None}
    shuffles_all = isinstance(sampler, stock.RandomSampler) and not sampler.replacement
    if accelerator.use_seedable_sampler and shuffles_all and len(sampler) == len(loader.dataset):
        seed = accelerator.dataloader_config.data_seed
        sampler = DistributedSampler(loader.dataset, 1, 0, seed=agreed(torch.initial_seed() if seed is None else seed))
    elif isinstance(own := getattr(getattr(batches, "sampler", sampler), "generator", None), torch.Generator):
        own.set_state(agreed(own.get_state()))
    if plain and sampling.draw is not None:
        return {"sampler": DealtSampler(sampler, dealing), "batch_size": dealing.size, "drop_last": dealing.drop_last}
    if batches is None:
        return {"sampler": _Singles(stock.BatchSampler(sampler, 1, False), dealing, False), "batch_size": None}
    if getattr(batches, "batch_size", None):
        counts = iterates_as(batches, stock.BatchSampler) and hasattr(batches.sampler, "__len__")
        dealing.note(len(batches.sampler if counts else loader.dataset))
    if not sampling.batched:
        return {"sampler": _Singles(batches, dealing, accelerator.split_batches, are_lists=True), "batch_size": None}
    return {"batch_sampler": _Batches(batches, dealing, accelerator.split_batches)}


class _Batches(BatchSamplerShard):
    """This rank's batches of a sampler whose order we cannot draw at once."""

    def __init__(self, batches: Iterable[list[int]], dealing: Dealing, splits: bool) -> None:
        super().__init__(batches, dealing.world, dealing.rank, splits, dealing.pads)
        self.dealt_from = batches, getattr(batches, "sampler", None)


class _Singles(_Batches):
    """For a loader without batches. Its indices come in batches of one, unless they `are_lists` themselves."""

    def __init__(self, batches: Iterable[list[int]], dealing: Dealing, splits: bool, are_lists: bool = False) -> None:
        super().__init__(batches, dealing, splits)
        self._are_lists = are_lists

    def __iter__(self) -> Iterator[int | list[int]]:
        return super().__iter__() if self._are_lists else itertools.chain.from_iterable(super().__iter__())


def deal_items(accelerator: Accelerator, loader: Any, dealing: Dealing) -> Options:
    """The loader arguments that give this rank its share of an iterable dataset, a stream or a pipe."""
    dataset = loader.dataset
    options = {"batch_size": loader.batch_size and dealing.size, "drop_last": loader.drop_last}
    if accelerator.num_processes == 1:
        return options
    if is_stream(dataset):
        dataset.shuffle_seeds = agreed(dataset.shuffle_seeds)
        return options | {"dataset": dataset.dealt(dealing) if dealing.world > 1 else dataset}
    if is_pipe(dataset):
        from feedline.datapipes.iter.running import dealt

        return options | {"dataset": dealt(unwrap_pipe(dataset), dealing) if dealing.world > 1 else dataset}
    # torch's pipes are divided by the loader itself, which must see them for that. So must it see state hooks.
    if dealing.world == 1 and (has_hooks(dataset) or isinstance(dataset, stock.IterDataPipe)):
        return options
    dealing.pads = True  # As in accelerate, whatever `even_batches` says.
    dataset = DealtIterable(dataset, dealing, draws_alike=accelerator.dispatch_batches is None)
    if loader.collate_fn not in (default_collate, stock.default_collate, stock.default_convert):
        options["collate_fn"] = SeededCollate(loader.collate_fn, dataset)
    if not only_seeds(loader.worker_init_fn):
        options["worker_init_fn"] = functools.partial(dataset.init_worker, loader.worker_init_fn)
    return options | {"dataset": dataset}
