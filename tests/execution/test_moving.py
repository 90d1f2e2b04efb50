"""Delivering batches on a device. "meta" stands in where there is no GPU, and a mock for its streams."""

import threading
from collections import UserDict, namedtuple

import pytest
import torch
from helpers import Made, assert_resumes_at_every_step, flat, wait_until
from torch.nn.utils.rnn import pack_sequence

from feedline import DataLoader
from feedline.data import TensorDataset
from feedline.datapipes.iter import IterableWrapper
from feedline.execution.device import Mover

DEVICE = "cuda" if torch.cuda.is_available() else "meta"
Pair = namedtuple("Pair", "x y")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs no GPU")
def test_a_device_that_is_not_there_is_refused():
    with pytest.raises(RuntimeError, match="torch sees 0 cuda devices"):
        DataLoader([1], device="cuda")
    with pytest.raises(ValueError, match='need device="cuda"'):
        DataLoader([1], device_cache=100)


class Counting(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(5))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [Made(5), Counting(), IterableWrapper(range(5))])
def test_a_nested_batch_keeps_its_structure(dataset, workers):
    def collate(samples):
        big = torch.zeros(len(samples), 1 << 16)
        return UserDict(a=Pair(big, [big, "text"]), b=(big, None), c=pack_sequence([torch.ones(2)]))

    for batch in (batches := list(DataLoader(dataset, 2, collate_fn=collate, num_workers=workers, device=DEVICE))):
        assert [type(batch), type(batch["a"]), batch["a"].y[1], type(batch["b"])] == [UserDict, Pair, "text", tuple]
        assert {leaf.device.type for leaf in (batch["a"].x, batch["a"].y[0], batch["b"][0], batch["c"].data)} == {
            DEVICE
        }
        assert batch["c"].batch_sizes.is_cpu
    assert [len(batch["a"].x) for batch in batches] == [2, 2, 1]
    wait_until(lambda: not any(thread.name.startswith("feedline_") for thread in threading.enumerate()))


@pytest.fixture
def copies(monkeypatch):
    """A mover that copies on the CPU, and notes the first value of each batch and the thread that copied it."""
    noted = []

    def move(self, batch):
        noted.append((int(batch[0][0, 0]), threading.current_thread() is threading.main_thread()))
        return [leaf.clone() for leaf in batch]

    monkeypatch.setattr(Mover, "_move", move)
    monkeypatch.setattr("feedline.data._loader.resources.Resources.mover", lambda *_: Mover(torch.device("cpu"), None))
    return noted


def wide(count):
    return TensorDataset(torch.arange(count)[:, None].expand(count, 1 << 16).contiguous())


def test_the_next_batch_is_copied_in_the_background_before_it_is_asked_for(copies):
    batches = iter(DataLoader(wide(9), 1, num_workers=2, executor="threads"))
    wait_until(
        lambda: all(
            task.done() for tasks in batches._pass_workers.prefetcher.executor._futures.values() for task in tasks
        )
    )
    next(batches)
    wait_until(lambda: copies == [(0, True), (1, False)])
    assert [int(batch[0][0, 0]) for batch in batches] == list(range(1, 9))
    assert len(copies) == 9


def test_copying_ahead_leaves_the_state_alone(copies):
    assert_resumes_at_every_step(lambda: DataLoader(wide(4), 1, True, num_workers=2, executor="threads", seed=0), 6)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_pinning_and_each_gpu(executor):
    pinned = list(DataLoader(wide(9), 2, num_workers=2, executor=executor, pin_memory=True))
    assert ({batch[0].is_pinned() for batch in pinned}, flat(b[0][:, 0] for b in pinned)) == ({True}, list(range(9)))
    for index in range(torch.cuda.device_count()):
        batches = list(DataLoader(wide(9), 2, num_workers=2, executor=executor, device=index))
        assert ({b[0].device.index for b in batches}, flat(b[0][:, 0] for b in batches)) == ({index}, list(range(9)))
