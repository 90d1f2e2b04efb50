"""What user code may do in a worker process, and with a batch that has come from one."""

import copy
import io
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from helpers import Made, flat, run_script

from feedline.core.memory import buffers
from feedline.data import DataLoader, TensorDataset, default_collate
from feedline.execution import transport

linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can open a descriptor's file anew")


@linux
@pytest.mark.parametrize("buffering", [0, -1])
@pytest.mark.parametrize("deleted", [False, True])
def test_each_worker_has_its_own_offset_in_an_open_file(tmp_path, buffering, deleted):
    def read(index):
        file.seek(10_000 * index)
        time.sleep(0.0005)
        return int.from_bytes(file.read(4), "little")

    np.arange(100, dtype="<i4").repeat(2500).tofile(path := tmp_path / "records")
    with open(path, "rb", buffering) as file:
        if deleted:
            path.unlink()
        file.seek(30_000)
        assert flat(DataLoader(Made(100, read), 5, num_workers=2)) == list(range(100))
        assert int.from_bytes(file.read(4), "little") == 3  # The parent's place has not moved.


@linux
def test_a_worker_reads_on_from_where_the_parent_was_and_logs_stay_shared(tmp_path):
    def read(index):
        log.write(b"x")
        return len(file.read())

    (tmp_path / "data").write_bytes(bytes(50_000))
    with open(tmp_path / "data", "rb") as file, open(tmp_path / "log", "wb", 0) as log:
        file.read(10)
        assert flat(DataLoader(Made(2, read), num_workers=2)) == [49_990] * 2
    assert (tmp_path / "log").read_bytes() == b"xx"


@pytest.mark.parametrize("width", [1, 5000, 20_000])
def test_a_collate_fn_may_refill_one_object(width):
    batch = {"array": np.zeros(width, np.int64), "list": []}

    def collate(indices):
        batch["array"][:], batch["list"][:] = indices[0], indices
        return batch

    got = [(each["array"][-1], each["list"]) for each in DataLoader(range(600), collate_fn=collate, num_workers=1)]
    assert got == [(index, [index]) for index in range(600)]


def wide(index):
    return np.full(20_000, index, np.float32)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}], ids=str)
def test_a_forked_child_keeps_its_batch_after_the_parent_has_dropped_it(options):
    def look(images):
        go.wait()
        seen.value = int(images.numpy().max())  # torch's thread pool does not survive a fork.

    context = multiprocessing.get_context("fork")
    go, seen = context.Event(), context.Value("i", -1)
    batches = iter(DataLoader(Made(100, wide), 2, **options))
    child = context.Process(target=look, args=(next(batches),))
    child.start()  # It lets go of the arguments.
    assert [int(batch.max()) for batch in batches] == list(range(3, 100, 2))
    go.set()
    child.join()
    assert seen.value == 1


def test_a_child_of_a_worker_does_not_write_into_its_batches():
    def collate(samples):
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            os.read(reader, 1)
            default_collate([wide(-1)] * 2)
            os._exit(0)
        batch = default_collate(samples)
        os.write(writer, b"x")
        os.waitpid(child, 0)
        return batch

    loader = DataLoader(Made(24, wide), 2, num_workers=1, collate_fn=collate)
    assert [int(batch.min()) for batch in loader] == list(range(0, 24, 2))


KEEPERS = {
    "share_memory_": lambda batch: batch.share_memory_(),
    "set_": lambda batch: torch.empty(0).set_(batch.untyped_storage()),
    "resize_": lambda batch: batch.resize_(3),
    "data": lambda batch: batch.data,
    "dlpack": lambda batch: torch.from_dlpack(batch),
    "dlpack to NumPy": np.from_dlpack,
    "memoryview": lambda batch: np.asarray(memoryview(batch.numpy())),
    "deepcopy": copy.deepcopy,
    "autograd": lambda batch: (batch * torch.ones(1, requires_grad=True)).grad_fn,
}


@pytest.mark.parametrize("executor", ["threads", "processes"])
@pytest.mark.parametrize("how", KEEPERS)
def test_every_way_of_keeping_a_batch_keeps_its_memory(how, executor):
    rows = TensorDataset(torch.arange(40.0)[:, None].expand(40, 20_000).contiguous())
    kept = [KEEPERS[how](batch) for (batch,) in DataLoader(rows, num_workers=1, executor=executor)]
    values = [each._saved_self if how == "autograd" else each for each in kept]
    assert [set(each.flatten()[:3].tolist()) for each in values] == [{index} for index in range(40)]


@pytest.mark.parametrize("workers", [0, 1])
def test_saving_a_batch_saves_nothing_else_of_its_slot(workers):
    for batch in DataLoader(Made(20, lambda index: [wide(index)[:17_000], index]), num_workers=workers):
        torch.save(batch, file := io.BytesIO())
        assert file.tell() < 68_000 + 3000


def test_a_dataset_may_keep_more_arrays_than_a_worker_has_slots(monkeypatch):
    def make(index):
        kept.append(buffers.empty((buffers.SMALL,), np.uint8))
        with open("/proc/self/maps") as maps:
            return maps.read().count("memfd:feedline")

    monkeypatch.setattr(transport, "_MOST_SLOTS", 10, raising=False)
    kept = []
    mappings = flat(DataLoader(Made(60, make), num_workers=1))
    assert mappings[-1] - mappings[0] < 20


class Slotted(torch.Tensor):
    __slots__ = ("unit",)


class Reduced(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return str, ("its own way",)


def test_a_tensor_subclass_is_pickled_its_own_way():
    def collate(_):
        slotted = torch.ones(2).as_subclass(Slotted)
        slotted.unit = "m"
        return slotted, torch.ones(2).as_subclass(Reduced), torch.ones(2, requires_grad=True)

    slotted, reduced, leaf = next(iter(DataLoader([0], collate_fn=collate, num_workers=1)))
    assert (slotted.unit, reduced, leaf.requires_grad) == ("m", "its own way", True)


def test_a_program_that_a_worker_starts_still_ends_on_ctrl_c():
    def run(_):
        return subprocess.run(["sh", "-c", "kill -INT $$; exit 0"]).returncode

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    try:
        assert flat(DataLoader(Made(1, run), num_workers=1)) == [-signal.SIGINT]
    finally:
        signal.signal(signal.SIGINT, before)


def test_finalisers_run_in_a_worker_as_they_do_in_torchs(tmp_path):
    code = """
        import atexit, multiprocessing.util, os, time, torch, feedline

        class Noting:
            def __len__(self):
                return 1
            def __getitem__(self, index):
                self.used = True
                atexit.register(os.write, 1, b"atexit ")
                multiprocessing.util.Finalize(None, lambda: (time.sleep(2.5), os.write(1, b"slow ")), exitpriority=1)
                return 0
            def __del__(self, write=os.write):
                if hasattr(self, "used"):
                    write(1, b"del ")

        if __name__ == "__main__":
            list(feedline.DataLoader(Noting(), num_workers=1, multiprocessing_context="spawn"))
    """
    assert sorted(run_script(tmp_path, code).split()) == ["atexit", "del", "slow"]
