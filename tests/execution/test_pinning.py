"""Pinned memory, against a model of torch's host allocator and of copies that run one step late."""

import contextlib
import ctypes
import threading
import weakref
from collections import UserList, defaultdict, deque
from types import MappingProxyType

import numpy as np
import pytest
import torch
from helpers import Made, run_script

from feedline import DataLoader
from feedline.data import TensorDataset
from feedline.execution.device import Mover, PinnedPool
from feedline.vision import transforms as t
from feedline.vision.datasets import ImageFolder


class HostAllocator:
    """It reuses a block as soon as its storage has died, unless a copy from that very storage is under way."""

    def __init__(self):
        self.blocks = []
        self.free = defaultdict(list)
        self.known = {}  # The address of each live block, by its storage.
        self.busy = set()
        self.copied = 0  # The bytes that `pin_memory` has copied.
        self.lock = threading.RLock()

    def allocate(self, size):
        with self.lock:
            block = next((block for block in self.free[size] if block.ctypes.data not in self.busy), None)
            if block is None:
                self.blocks.append(block := np.empty(size, np.uint8))
            self.free[size] = [other for other in self.free[size] if other is not block]
            tensor = torch.from_numpy(owner := np.frombuffer(block.data, np.uint8))
            storage = tensor.untyped_storage()._cdata
            self.known[storage] = block.ctypes.data
            weakref.finalize(owner, self._release, storage, block)
            return tensor

    def _release(self, storage, block):
        with self.lock:
            del self.known[storage]
            self.free[len(block)].append(block)

    def is_pinned(self, tensor):
        return any(0 <= tensor.data_ptr() - block.ctypes.data < len(block) for block in self.blocks)

    def pin(self, tensor):
        if self.is_pinned(tensor):
            return tensor
        self.copied += tensor.nbytes
        return self.allocate(tensor.nbytes).view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def copy_later(self, tensor):
        """As `tensor.to("cuda", non_blocking=True)`. Call the result to end the copy, and get its bytes."""
        assert self.is_pinned(tensor)
        address, size = tensor.data_ptr(), tensor.nbytes
        block = self.known.get(tensor.untyped_storage()._cdata)
        self.busy.add(block)

        def finish():
            data = ctypes.string_at(address, size)
            self.busy.discard(block)
            return data

        return finish


@pytest.fixture
def allocator(monkeypatch):
    model, empty = HostAllocator(), torch.empty

    def allocate(*shape, pin_memory=False, **options):
        return model.allocate(*shape) if pin_memory else empty(*shape, **options)

    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: model.pin(tensor))
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: model.is_pinned(tensor))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "device_index", lambda _: contextlib.nullcontext())
    return model


def copied_late(allocator, loader, pick):
    """The bytes that reach the device, if each copy ends only after the loop has dropped its batch for the next."""
    arrived, copies = [], deque()
    for batch in loader:
        copies.append(allocator.copy_later(pick(batch)))
        del batch
        if len(copies) > 1:
            arrived.append(copies.popleft()())
    return [*arrived, copies.pop()()]


ROWS = torch.arange(64.0)[:, None].expand(64, 40_000).contiguous()
PLACES = [{}, {"num_workers": 2, "executor": "threads"}, {"num_workers": 2, "executor": "processes"}]


@pytest.mark.parametrize("options", PLACES, ids=str)
@pytest.mark.parametrize("dataset", [TensorDataset(ROWS), Made(64, lambda index: (ROWS[index],))], ids=["ours", "own"])
def test_a_late_copy_reads_its_own_batch(allocator, dataset, options):
    arrived = copied_late(allocator, DataLoader(dataset, 2, pin_memory=True, **options), lambda batch: batch[0][1:])
    assert [data == ROWS[1 + 2 * step].numpy().tobytes() for step, data in enumerate(arrived)] == [True] * 32
    assert len(allocator.blocks) < 32


class Holder:
    def __init__(self, samples):
        self.images = torch.utils.data.default_collate(samples)[0] if len(samples) < 2 else samples[1][0]

    def pin_memory(self):
        self.images = self.images.pin_memory()
        return self


def test_so_does_one_from_an_object_that_pins_itself(allocator):
    loader = DataLoader(TensorDataset(ROWS), 2, pin_memory=True, collate_fn=Holder)
    arrived = copied_late(allocator, loader, lambda batch: batch.images)
    assert [data == ROWS[1 + 2 * step].numpy().tobytes() for step, data in enumerate(arrived)] == [True] * 32


def test_built_in_work_writes_straight_into_pinned_memory(allocator, folder):
    dataset = ImageFolder(folder, t.Compose([t.Resize((64, 64)), t.ToTensor()]))
    arrived = copied_late(allocator, DataLoader(dataset, 4, pin_memory=True), lambda batch: batch[0])
    assert [a == b[0].numpy().tobytes() for a, b in zip(arrived, DataLoader(dataset, 4), strict=True)] == [True] * 6
    assert allocator.copied == 24 * 8  # Only the labels.


def test_a_copy_to_the_device_is_made_from_memory_that_the_allocator_knows(allocator, monkeypatch):
    copies, mover = [], Mover(torch.device("meta"), PinnedPool(0))
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *_, **__: copies.append(allocator.copy_later(tensor)))
    for row in ROWS[:3]:
        mover.deliver({"x": row})
    assert [finish() == row.numpy().tobytes() for finish, row in zip(copies, ROWS[:3], strict=True)] == [True] * 3


class SelfPinning(dict):
    def pin_memory(self):
        return "pinned its own way"


class Tagged(list):
    def __init__(self, items, tag):
        super().__init__(items)
        self.tag = tag


@pytest.mark.parametrize("workers", [0, 1])
def test_containers_are_pinned_as_torch_pins_them(allocator, workers):
    def collate(_):
        one = torch.ones(2)
        return [SelfPinning(a=one), deque([one]), UserList([one]), Tagged([one], "tag")]

    own, *sequences = next(iter(DataLoader([0], collate_fn=collate, pin_memory=True, num_workers=workers)))
    assert (own, sequences[2].tag) == ("pinned its own way", "tag")
    assert [(type(each), each[0].is_pinned()) for each in sequences] == [
        (deque, True),
        (UserList, True),
        (Tagged, True),
    ]


def test_a_read_only_mapping_keeps_its_type(allocator):
    batch = next(iter(DataLoader([0], collate_fn=lambda _: MappingProxyType({"a": torch.ones(2)}), pin_memory=True)))
    assert (type(batch), batch["a"].is_pinned()) == (MappingProxyType, True)


@pytest.mark.parametrize(("device", "beside"), [("mps", False), ("meta", True)])
def test_only_a_thread_safe_device_is_driven_from_a_second_thread(monkeypatch, device, beside):
    monkeypatch.setattr(Mover, "_move", lambda self, batch: threading.current_thread() is not threading.main_thread())
    mover = Mover(torch.device(device), None)
    assert mover.deliver(mover.start(ROWS)) is beside
    mover.close()


def test_a_loader_without_a_device_or_pinning_asks_nothing_of_the_accelerator(tmp_path, folder):
    """Any of these calls starts CUDA's driver, after which a forked process cannot use it."""
    code = """
        import sys, torch
        def refuse(*args, **options):
            raise AssertionError("the accelerator was touched")
        for name in ("is_available", "current_device_index", "device_count", "set_device_index"):
            setattr(torch.accelerator, name, refuse)
        for name in ("is_available", "current_device", "device_count", "_lazy_init", "get_rng_state"):
            setattr(torch.cuda, name, refuse)
        import feedline, feedline.datapipes.iter as pipes
        from feedline.vision import datasets, transforms as t

        class Counting(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(range(4))

        table = feedline.datasets.Dataset.from_dict({"a": [1, 2, 3]}).with_format("torch")
        images = datasets.ImageFolder(sys.argv[1], t.Compose([t.RandomCrop(9), t.ToTensor()]))
        for dataset in (images, Counting(), table, table.to_iterable_dataset(), pipes.IterableWrapper(range(4))):
            for workers in (0, 1):
                loader = feedline.DataLoader(dataset, 2, num_workers=workers, seed=0)
                loader.explain(), list(loader), loader.explain(), loader.stats()
                loader.load_state_dict(loader.state_dict())
        print("untouched")
    """
    assert run_script(tmp_path, code, folder).endswith("untouched\n")
