import os
import shutil
import time

import pytest
import torch
from helpers import assert_same, photo, run_script
from PIL import Image

from feedline.core import host
from feedline.core.memory import arena
from feedline.data import DataLoader
from feedline.kernels import files
from feedline.vision import transforms as t
from feedline.vision.datasets import ImageFolder


@pytest.fixture
def root(tmp_path):
    (tmp_path / "a").mkdir()
    for number in range(20):
        photo(100, 100, number).save(tmp_path / "a" / f"{number:02}.bmp")
    time.sleep(0.05)  # A file is not cached in the moment after it changes.
    return tmp_path


def hits(loader):
    """In one more epoch."""
    before = loader._resources.planning.arena.hits_and_misses[0]
    list(loader)
    return loader._resources.planning.arena.hits_and_misses[0] - before


def warm(dataset, **options):
    loader = DataLoader(dataset, 6, **options)
    list(loader)
    return loader


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "executor": "processes"}])
def test_later_epochs_come_from_the_cache(root, options):
    assert hits(warm(ImageFolder(root, t.ToTensor()), **options)) == 20


def test_spawned_workers_share_the_cache(root):
    dataset = ImageFolder(root, t.Compose([t.ToTensor(), t.Lambda(lambda image: image + 1)]))
    assert hits(warm(dataset, num_workers=1, multiprocessing_context="spawn")) == 20


def test_data_larger_than_the_budget_gains_in_proportion(root):
    loader = warm(ImageFolder(root, t.ToTensor()), cache=8 * 30_000 + 2000, shuffle=True)
    assert [hits(loader), hits(loader)] == [8, 8]


def test_a_leading_resize_is_cached_in_place_of_the_whole_image(root):
    loader = warm(ImageFolder(root, t.Compose([t.Resize(20), t.RandomCrop(8), t.ToTensor()])), cache=30_000)
    assert hits(loader) == 20
    loader.dataset.transform = t.Compose([t.Resize(19), t.ToTensor()])
    assert_same(list(loader), list(DataLoader(loader.dataset, 6, cache=False)))
    assert hits(loader) == 20


@pytest.mark.parametrize("native", [files.NATIVE, False])
@pytest.mark.parametrize("pause", [0, 0.05])
def test_a_changed_file_is_read_again(root, native, pause, monkeypatch):
    monkeypatch.setattr(files, "NATIVE", native)
    loader, path = warm(ImageFolder(root, t.PILToTensor())), root / "a/00.bmp"
    status = path.stat()
    for value in range(5):  # The same size, and even the same modification time.
        Image.new("RGB", (100, 100), (value,) * 3).save(path)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        time.sleep(pause)
        assert next(iter(loader))[0][0].unique().tolist() == [value]
    path.unlink()
    with pytest.raises(FileNotFoundError):
        list(loader)


def test_editing_a_batch_does_not_change_the_cache(root):
    dataset = ImageFolder(root, t.Compose([t.RandomCrop(50), t.ColorJitter(0.5), t.PILToTensor()]))
    loader = DataLoader(dataset, 6, seed=0)
    expected = [images.clone() for images, _ in loader]
    for _ in range(2):
        loader.set_epoch(0)
        batches = [images for images, _ in loader]
        assert_same(batches, expected)
        torch._foreach_zero_(batches)


def test_the_loaders_of_a_process_share_one_automatic_budget(root, monkeypatch):
    monkeypatch.setattr(arena, "_automatic", type(arena._automatic)())
    room = int(30.5 * 30_100 / arena.AUTO_SHARE)
    monkeypatch.setattr(arena, "available_memory", lambda: room - sum(each.used for each in arena._automatic))
    loaders = [warm(ImageFolder(root, t.ToTensor())) for _ in range(2)]
    assert [hits(loader) for loader in loaders] == [20, 10]


@pytest.mark.parametrize(
    ("line", "top", "names"),
    [
        ("0::/job/step", "", ("memory.max", "memory.current", "inactive_file")),
        ("4:memory:/job/step", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_container_limits_and_local_ranks_bound_the_memory(tmp_path, monkeypatch, line, top, names):
    (tmp_path / "cgroup").write_text(f"1:cpu:/\n{line}\n")
    for group, limit in (("job", 1000), ("job/step", "max")):
        (tmp_path / top / group).mkdir(parents=True)
        (tmp_path / top / group / names[0]).write_text(f"{limit}\n")
        (tmp_path / top / group / names[1]).write_text("500\n")
        (tmp_path / top / group / "memory.stat").write_text(f"anon 200\n{names[2]} 300\n")
    assert host.available_memory(tmp_path / "cgroup", tmp_path) == 800
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert host.available_memory(tmp_path / "cgroup", tmp_path) == 100


def test_a_second_run_compiles_nothing(folder, tmp_path):
    code = """
        import sys
        from numba.core import event
        from feedline.data import DataLoader
        from feedline.vision import datasets, transforms as t
        with event.install_recorder("numba:compile") as compiled:
            list(DataLoader(datasets.ImageFolder(sys.argv[1], t.Compose([t.RandomCrop(9), t.ToTensor()])), 4))
        print(len(compiled.buffer))
    """
    root = shutil.copytree(folder, tmp_path / "copy")
    run_script(tmp_path, code, root)
    assert run_script(tmp_path, code, root) == "0\n"
