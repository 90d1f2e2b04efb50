"""Our pipes resume in torchdata's `StatefulDataLoader`, and so under accelerate's own `prepare`."""

import gc
import itertools
import json
import weakref

import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from helpers import flat, run_ranks
from torchdata.stateful_dataloader import StatefulDataLoader

from feedline.data import DataLoader
from feedline.datapipes.iter import IterableWrapper

OPTIONS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


def shuffled():
    return IterableWrapper(range(100)).shuffle()


def resumed_in_new_runs(make, *stops):
    """One epoch, stopped after each of these numbers of batches. No run has the seed of another."""
    items, state = [], None
    for seed, stop in enumerate([*stops, None]):
        torch.manual_seed(seed)
        loader = make()
        if state is not None:
            loader.load_state_dict(state)
        items += flat(itertools.islice(loader, stop))
        state = loader.state_dict()
    return items, loader


@pytest.mark.parametrize("options", OPTIONS)
def test_a_shuffle_goes_on_as_it_was_and_the_next_epoch_is_new(options):
    torch.manual_seed(0)
    uninterrupted = flat(StatefulDataLoader(shuffled(), 5, **options))
    items, loader = resumed_in_new_runs(lambda: StatefulDataLoader(shuffled(), 5, **options), 7, 4)
    assert items == uninterrupted
    following = flat(loader)
    assert following != items
    assert sorted(following) == list(range(100))


@pytest.mark.parametrize("options", OPTIONS)
def test_a_state_from_the_end_of_an_epoch_leads_to_a_whole_one(options):
    first, second = (StatefulDataLoader(shuffled(), 5, **options) for _ in range(2))
    flat(first)
    second.load_state_dict(first.state_dict())
    assert sorted(flat(second)) == list(range(100))


@pytest.mark.parametrize("kind", [DataLoader, torch.utils.data.DataLoader])
@pytest.mark.parametrize("workers", [0, 2])
def test_plain_prepare_resumes_a_shuffled_pipe(kind, workers):
    def make():
        loader = kind(shuffled(), 5, num_workers=workers)
        return prepare_data_loader(loader, torch.device("cpu"), put_on_device=True, use_stateful_dataloader=True)

    items, _ = resumed_in_new_runs(make, 7, 4)
    assert sorted(items) == list(range(100))


def test_two_loaders_of_one_pipe_each_keep_their_own_place():
    pipe = shuffled()
    training, evaluation = StatefulDataLoader(pipe, 5), StatefulDataLoader(pipe, 5)
    head = flat(itertools.islice(training, 3))
    flat(evaluation), next(iter(pipe))
    resumed = StatefulDataLoader(shuffled(), 5)
    resumed.load_state_dict(training.state_dict())
    assert sorted(head + flat(resumed)) == list(range(100))


def test_a_pipe_does_not_keep_its_loader_alive():
    loader = StatefulDataLoader(pipe := shuffled(), 5)
    next(iter(loader))
    wrapper = weakref.ref(loader.dataset)
    del loader
    gc.collect()
    assert (wrapper(), len(pipe)) == (None, 100)


JOB = """
    import itertools, json, sys, torch
    from accelerate import Accelerator, DataLoaderConfiguration
    from torchdata.stateful_dataloader import StatefulDataLoader
    from feedline.datapipes.iter import IterableWrapper
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True))
    rank = accelerator.process_index
    shuffled = lambda: IterableWrapper(range(100)).shuffle()
    makers = {
        "filter": lambda: StatefulDataLoader(shuffled().sharding_filter(), 5),
        "workers": lambda: StatefulDataLoader(shuffled().sharding_filter(), 5, num_workers=2),
        "prepare": lambda: accelerator.prepare(torch.utils.data.DataLoader(shuffled(), 5)),
    }
    results = {}
    for name, make in makers.items():
        torch.manual_seed(rank)
        first = make()
        batches = list(itertools.islice(first, 3))
        state = first.state_dict()
        torch.manual_seed(10 + rank)
        second = make()
        second.load_state_dict(state)
        results[name] = torch.cat([*batches, *second]).tolist()
    json.dump(results, open(f"{sys.argv[1]}/{rank}", "w"))
    torch.distributed.destroy_process_group()
"""


def test_two_ranks_resume_with_each_item_once(tmp_path):
    run_ranks(tmp_path, JOB, tmp_path)
    first, second = (json.loads((tmp_path / str(rank)).read_text()) for rank in range(2))
    assert [name for name in first if sorted(first[name] + second[name]) != list(range(100))] == []
