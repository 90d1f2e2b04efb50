import gc
import logging
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from helpers import Made, assert_same, flat, is_running, run_script, script, wait_until
from torchvision import tv_tensors

from feedline.data import DataLoader, TensorDataset, get_worker_info
from feedline.execution import prefetch


def noisy(index):
    return index, random.random(), np.random.rand(), torch.rand(()), random.gauss(0, 1), np.random.randn()


def large(index):
    return np.full(20_000, index, np.float32)


def test_user_randomness_is_the_same_for_any_worker_count_and_new_in_each_epoch():
    def epochs(workers):
        torch.manual_seed(0)
        loader = DataLoader(Made(40, noisy), 3, True, num_workers=workers)
        return list(loader) + list(loader)

    expected = epochs(0)
    assert_same([epochs(1), epochs(4)], [expected] * 2)
    assert len({value for batch in expected for column in batch[1:] for value in column.tolist()}) == 2 * 40 * 5


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_lambdas_shared_values_and_worker_info_under_every_start_method(method):
    context = multiprocessing.get_context(method)
    counter, shared, table = context.Value("i", 0), torch.zeros(1).share_memory_(), torch.arange(100_000)

    def init(worker):
        with counter.get_lock():
            counter.value += 1
        get_worker_info().dataset.offset = torch.initial_seed() - get_worker_info().seed + 10 * worker

    dataset = Made(
        4, lambda i: (table[i] + shared[0], torch.utils.data.get_worker_info().dataset.offset, np.full(20_000, i))
    )
    loader = DataLoader(
        dataset, num_workers=2, worker_init_fn=init, multiprocessing_context=context, persistent_workers=True
    )
    assert [(int(a), int(b), int(c[0, -1])) for a, b, c in loader] == [(0, 0, 0), (1, 10, 1), (2, 0, 2), (3, 10, 3)]
    shared += 5
    assert (flat(loader), counter.value) == ([5, 6, 7, 8], 2)


def test_a_scripts_own_classes_reach_spawned_workers(tmp_path):
    code = """
        import collections, threading
        from feedline.data import DataLoader
        lock, Pair = threading.Lock(), collections.namedtuple("Pair", "a b")
        def importable(batch):
            with lock:
                return batch[0]
        if __name__ == "__main__":
            class Guarded(list):
                def __getitem__(self, index):
                    return Pair(index, self)
            loader = DataLoader(Guarded([1]), num_workers=1, collate_fn=importable, multiprocessing_context="spawn")
            print([(type(pair) is Pair, type(pair.b) is Guarded) for pair in loader])
    """
    assert run_script(tmp_path, code) == "[(True, True)]\n"


def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    code = """
        from feedline.data import DataLoader
        list(DataLoader(range(4), num_workers=1, executor="processes", multiprocessing_context="spawn"))
    """
    done = subprocess.run(script(tmp_path, code), capture_output=True, text=True)
    assert "before it could start" in done.stderr.splitlines()[-1]


def test_any_batch_crosses_over_unchanged():
    class Local:
        def __eq__(self, other):
            return type(other).__name__ == "Local"

    def make(_):
        torch.manual_seed(0)
        image = torch.randn(2, 3, 90, 90)
        tensors = [image.contiguous(memory_format=torch.channels_last), image[:, 1], image.bfloat16(), image > 0]
        tensors += [
            torch.tensor(1, dtype=torch.bfloat16),
            torch.empty(0, 2),
            torch.eye(3).to_sparse(),
            image.cfloat().conj(),
        ]
        boxes = tv_tensors.BoundingBoxes(torch.ones(1, 4), format="XYWH", canvas_size=(9, 9))
        many = [torch.full((5000 + n,), n) for n in range(300)]
        return [*tensors, tv_tensors.Image(image), boxes, many, np.asfortranarray(image), "text" * 99_999], Local()

    for (batch, local), expected in zip(
        DataLoader(Made(3, make), None, num_workers=1, collate_fn=tuple), [make(0)[0]] * 3, strict=True
    ):
        assert_same(batch, expected)
        assert batch[0].is_contiguous(memory_format=torch.channels_last)
        assert (batch[9].canvas_size, local) == ((9, 9), Local())


def test_a_batch_that_cannot_be_sent_is_an_error_in_its_turn():
    batches = iter(DataLoader(Made(3, lambda i: threading.Lock() if i == 1 else i), None, num_workers=1))
    assert next(batches) == 0
    with pytest.raises(TypeError, match=r"pickle.*sending a batch"):
        next(batches)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "executor": "threads"}], ids=str)
def test_buffers_are_reused_but_a_kept_batch_never_changes(options):
    kept, places = [], set()
    for step, batch in enumerate(DataLoader(Made(3000, lambda i: np.full(150_000, i, np.float32)), 8, **options)):
        places.add(batch.data_ptr())
        if step % 50 == 0:
            kept.append((8 * step + 1, batch[1, :3] if step % 100 else batch.numpy()[1, :3]))
    assert all(view.tolist() == [value] * 3 for value, view in kept)
    assert len(places) < 30


class OddError(Exception):
    def __init__(self, code, *, detail):
        super().__init__(f"{code}: {detail}")
        self.code = code


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "executor": "threads"}], ids=str)
@pytest.mark.parametrize("make", [int, large])
def test_errors_keep_their_type_and_traceback_and_name_the_sample(options, make):
    class LocalError(KeyError):
        pass

    cases = [
        (lambda: ValueError("bad"), ValueError),
        (lambda: OddError(1, detail="x"), OddError),
        (StopIteration, RuntimeError),
    ]
    cases += [
        (lambda: LocalError(threading.Lock()), LocalError),
        (lambda: OSError(2, "gone", "x.bin"), FileNotFoundError),
    ]
    for error, kind in cases:

        def sabotage(index, error=error):
            if index == 6:
                raise error()
            return make(index)

        batches = iter(DataLoader(Made(12, sabotage), 4, **options))
        next(batches)
        with pytest.raises(kind, match="sample 6 of Made") as caught:
            next(batches)
        assert "sabotage" in str(caught.getrepr(style="native"))
        assert [int(batch.max()) for batch in batches] == [11]  # As in torch, one can go on.
        with pytest.raises(kind) as caught:  # A traceback that is kept does not keep the workers.
            list(DataLoader(Made(12, sabotage), 4, **options))
        assert not multiprocessing.active_children()


def test_errors_in_the_sampler_the_collate_fn_and_the_init_are_raised():
    batches = iter(DataLoader(Made(9), sampler=(4 // (2 - n) for n in range(9)), num_workers=2))
    assert [int(next(batches)), int(next(batches))] == [2, 4]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    with pytest.raises(RuntimeError, match="StopIteration was raised in the collate_fn"):
        list(DataLoader(Made(9), collate_fn=lambda batch: next(iter(()))))
    with pytest.raises(ZeroDivisionError, match="worker_init_fn of worker 0"):
        list(DataLoader(Made(9), num_workers=1, worker_init_fn=lambda worker: 1 / worker))


def failing(bad):
    return lambda index: {"x": torch.ones(2) * index / (index not in bad or None), "name": str(index)}


@pytest.mark.parametrize("workers", [0, 2])
def test_skipping_lists_bad_samples_and_keeps_the_steps(workers):
    loader = DataLoader(Made(8, failing({1, 4, 5})), 2, on_error="skip", num_workers=workers)
    batches = list(loader)
    assert [batch["name"] for batch in batches] == [["0"], ["2", "3"], [], ["6", "7"]]
    assert batches[2]["x"].shape == (0, 2)
    assert [(sample.index, sample.error[:9]) for sample in loader.skipped] == [
        (index, "TypeError") for index in (1, 4, 5)
    ]
    assert len(list(DataLoader(Made(8, failing({1, 4, 5})), None, on_error="skip", num_workers=workers))) == 5


def test_skipping_too_much_raises():
    dataset = Made(200, failing(range(0, 200, 5)))
    with pytest.raises(RuntimeError, match=r"2\d of this epoch's 200 samples.*max_skipped=0.1"):
        list(DataLoader(dataset, 10, on_error="skip"))
    assert len(list(DataLoader(dataset, 10, on_error="skip", max_skipped=0.2))) == 20
    with pytest.raises(TypeError, match="every other sample"):
        list(DataLoader(Made(4, failing(range(4))), 2, on_error="skip"))


def test_100_runs_with_workers_killed_at_random_moments(caplog):
    def make(index):
        time.sleep(0.0003)
        return noisy(index), large(index)

    def kill():
        for child in rng.sample(children := psutil.Process().children(), len(children)):
            if child.pid not in others:
                child.kill()
                return

    rng, others = random.Random(0), {child.pid for child in psutil.Process().children()}
    expected = list(DataLoader(Made(96, make), 4, True, seed=0))
    for _ in range(100):
        batches = iter(DataLoader(Made(96, make), 4, True, seed=0, num_workers=2))
        killer = threading.Timer(rng.uniform(0, 0.02), kill)
        killer.start()
        assert_same(list(batches), expected)
        killer.join()
    assert (
        sum("killed by signal 9" in record.message and record.levelno == logging.WARNING for record in caplog.records)
        > 30
    )


def test_a_sample_that_keeps_killing_its_worker_is_named():
    seen = []
    with pytest.raises(RuntimeError, match=r"exited with code 3.*4 times in loading sample 1234\."):
        for batch in DataLoader(Made(2000, lambda index: os._exit(3) if index == 1234 else index), 10, num_workers=2):
            seen += batch.tolist()
    assert seen == list(range(1230))
    assert not multiprocessing.active_children()


def test_a_timeout_raises_and_ends_a_stuck_worker():
    with pytest.raises(RuntimeError, match="timed out"):
        list(DataLoader(Made(2, lambda _: time.sleep(999)), num_workers=1, timeout=0.1))
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_nothing_outlives_a_break(executor):
    gc.collect()
    gc.disable()
    try:
        loader = DataLoader(Made(999, large), 4, num_workers=2, executor=executor)
        descriptors = psutil.Process().num_fds()
        for _ in loader:
            break
        assert not multiprocessing.active_children()
        wait_until(lambda: not any(thread.name.startswith("feedline") for thread in threading.enumerate()))
        assert psutil.Process().num_fds() <= descriptors
    finally:
        gc.enable()


def test_persistent_workers_last_as_long_as_the_loader():
    loader = DataLoader(Made(6, lambda index: (index, os.getpid())), num_workers=2, persistent_workers=True)
    abandoned = iter(loader)
    next(abandoned)
    epochs = [[(int(index), int(pid)) for index, pid in loader] for _ in range(2)]
    assert epochs[0] == epochs[1]
    assert ([index for index, _ in epochs[0]], flat(abandoned)) == (list(range(6)), list(range(1, 6)))
    del loader, abandoned
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("method", ["fork", "forkserver"])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_nothing_outlives_the_parent(tmp_path, how, method):
    code = f"""
        import signal, time, numpy as np
        from feedline.data import DataLoader
        class Stuck:
            def __len__(self):
                return 99
            def __getitem__(self, index):
                time.sleep(999 * (index > 1))
                return np.zeros(99_999)
        if __name__ == "__main__":
            signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
            for step, _ in enumerate(DataLoader(Stuck(), num_workers=2, multiprocessing_context="{method}")):
                print(step, flush=True)
    """
    before = set(os.listdir("/dev/shm"))
    with subprocess.Popen(
        script(tmp_path, code), stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True
    ) as parent:
        assert [parent.stdout.readline() for _ in range(2)] == [b"0\n", b"1\n"]
        children = psutil.Process(parent.pid).children(recursive=True)
        (os.killpg if how == signal.SIGINT else os.kill)(parent.pid, how)
        wait_until(lambda: not any(is_running(child.pid) for child in children))
        assert parent.stderr.read().count(b"KeyboardInterrupt") == (how == signal.SIGINT)
    assert len(children) >= 2
    assert set(os.listdir("/dev/shm")) <= before


def test_a_small_dev_shm_and_few_descriptors_are_enough(tmp_path):
    small = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "-"]
    possible = shutil.which("unshare") and subprocess.run([*small, "true"], capture_output=True).returncode == 0
    code = """
        import resource, shutil, torch
        from feedline.data import DataLoader
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        used = shutil.disk_usage("/dev/shm").used
        def collate(batch):
            return torch.utils.data.default_collate([torch.full((17_000,), float(index)) for index in batch])
        kept = list(DataLoader(range(5000), num_workers=2, collate_fn=collate))
        assert all((batch == index).all() for index, batch in enumerate(kept))
        print(len(kept), shutil.disk_usage("/dev/shm").used - used < 2**20)
    """
    assert run_script(tmp_path, code, prefix=small if possible else ()) == "5000 True\n"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_share_an_index_of_two_million_paths(tmp_path, folder, method):
    code = """
        import sys, numpy as np, psutil
        from feedline.data import DataLoader
        from feedline.storage.paths import PathList
        from feedline.vision.datasets import ImageFolder
        from feedline.vision.datasets.samples import Samples

        def memory(batch):
            if sys.argv[2] == "fork":
                return psutil.Process().memory_full_info().uss
            return 1024 * int(open("/proc/self/smaps_rollup").read().split("Anonymous:")[1].split()[0])

        if __name__ == "__main__":
            dataset = ImageFolder(sys.argv[1], loader=len)
            paths = PathList(f"/data/imagenet/train/n{n % 1000:08}/n{n % 1000:08}_{n}.JPEG" for n in range(2_000_000))
            dataset.samples = Samples.from_arrays(paths, np.zeros(len(paths), np.int64))
            few = ImageFolder(sys.argv[1], loader=len)
            few.samples = dataset.samples[:2000]
            used = []
            for data, count in ((few, 2000), (dataset, 2_000_000)):
                batches = np.random.randint(count, size=(200, 1000))
                options = {"num_workers": 1, "collate_fn": memory, "multiprocessing_context": sys.argv[2]}
                used.append(list(DataLoader(data, batch_sampler=batches, **options))[-1])
            print((used[1] - used[0]) / (paths.names.nbytes + paths.starts.nbytes))
    """
    assert float(run_script(tmp_path, code, folder, method)) < 0.1


def test_prefetching_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(prefetch, "available_memory", lambda: 4 * (32 << 20))
    batches = iter(DataLoader(TensorDataset(torch.zeros(1, 4 << 20).expand(50, -1)), num_workers=2, prefetch_factor=20))
    next(batches), next(batches)
    assert len(batches._pass_workers.prefetcher.waiting) == 2
