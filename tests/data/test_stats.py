"""No test here judges speed. Where time matters, a clock that the test moves stands in for the real one."""

import numpy as np
import pytest
import torch
from helpers import Made

from feedline.core import timing
from feedline.data import DataLoader, IterableDataset, TensorDataset
from feedline.data._feeds import planned
from feedline.data._feeds.indexed import batches
from feedline.data._feeds.iterable import inline
from feedline.data._loader import stats
from feedline.datapipes.iter import IterableWrapper
from feedline.datasets import Dataset
from feedline.vision import transforms
from feedline.vision.datasets import ImageFolder


class Numbers(IterableDataset):
    def __init__(self, make=int):
        self.make = make

    def __iter__(self):
        return map(self.make, range(21))


def sources(make):
    return {
        "class": Made(21, make),
        "iterable": Numbers(make),
        "stream": Dataset.from_dict({"n": range(21)}).to_iterable_dataset().map(lambda row: {"n": make(row["n"])}),
        "pipe": IterableWrapper(range(21)).map(make),
    }


@pytest.fixture
def clock(monkeypatch):
    """`clock(seconds)` lets that much time pass."""
    now = [1.0]
    for module in (timing, stats, inline, batches, planned):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["tensors", *sources(int)])
def test_it_counts_the_epoch_so_far(kind, workers):
    loader = DataLoader(sources(int).get(kind, TensorDataset(torch.arange(21))), 4, num_workers=workers)
    for _ in range(2):
        counts = [(loader.stats().batches, loader.stats().samples) for _ in loader]
        assert counts == [(1, 4), (2, 8), (3, 12), (4, 16), (5, 20), (6, 21)]
    assert loader.stats() == loader.stats()


@pytest.mark.parametrize("kind", sources(int))
@pytest.mark.parametrize(("step", "bottleneck"), [(1, "The loader is"), (1000, "The training step is")])
def test_it_tells_waiting_from_training(clock, kind, step, bottleneck):
    loader = DataLoader(sources(lambda n: clock(1) or n)[kind], 4)
    for _ in loader:
        clock(step)
    stats = loader.stats()
    assert (stats.seconds, stats.samples_per_second) == (21 + 6 * step, 21 / (21 + 6 * step))
    assert stats.waiting_share == pytest.approx(21 / stats.seconds)
    assert next(iter(stats.stages.values())) == pytest.approx(21)
    assert stats.verdict.startswith(bottleneck)
    assert stats.verdict in repr(stats)


def test_it_names_the_slow_stage_and_the_way_out(clock):
    loader = DataLoader(Made(40, lambda n: clock(1) or n), 4, collate_fn=lambda rows: clock(10))
    list(loader)
    stats = loader.stats()
    assert (stats.stages["collating"], stats.stages["the dataset's code"], stats.first_batch_seconds) == (100, 40, 14)
    assert "most of all collating" in stats.verdict and "Made.__getitem__" in stats.verdict


def test_a_resumed_epoch_counts_its_own_samples():
    loader = DataLoader(Made(21), 4)
    next(iter(loader))
    (resumed := DataLoader(Made(21), 4)).load_state_dict(loader.state_dict())
    list(resumed)
    assert (resumed.stats().batches, resumed.stats().samples) == (5, 17)


@pytest.mark.parametrize(("workers", "extra"), [(0, []), (2, []), (2, [np.negative])])
def test_it_counts_cache_hits_by_epoch(folder, workers, extra):
    chain = transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor(), *extra])
    loader = DataLoader(ImageFolder(folder, chain), 4, num_workers=workers)
    for expected in ((0, 24), (24, 0), (24, 0)):
        list(loader)
        assert (loader.stats().cache_hits, loader.stats().cache_misses) == expected
        assert ("decoding" in loader.stats().stages) == (expected[1] > 0)


def test_there_is_nothing_to_tell_before_the_first_epoch():
    with pytest.raises(RuntimeError, match="Iterate over the loader first"):
        DataLoader(Made(3)).stats()


def test_explain_names_each_slow_path_and_how_to_lift_it(folder):
    chain = transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()])
    assert "Slow paths" not in DataLoader(ImageFolder(folder, chain), 4).explain()
    slow = ImageFolder(folder, transforms.Compose([chain, np.negative]), target_transform=str)
    lifts = DataLoader(slow, 4, collate_fn=list).explain().split("Slow paths")[1].split("Promises")[0]
    assert "negative" in lifts and "Change the labels once" in lifts and "PadCollate" in lifts
    for kind, lift in {"stream": "batched=True", "pipe": "map_batches", "iterable": "from_generator"}.items():
        assert lift in DataLoader(sources(lambda n: n)[kind], 4).explain()


def test_a_pass_that_could_not_begin_counts_nothing():
    class Broken:
        def __iter__(self):
            raise OSError("no index")

    loader = DataLoader(Made(3), batch_sampler=Broken())
    with pytest.raises(OSError, match="no index"):
        iter(loader)
    assert (loader.stats().batches, loader.stats().samples) == (0, 0)
