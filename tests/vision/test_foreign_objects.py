"""torchvision's objects keep their meaning, and changes to an image dataset are seen when torch sees them."""

import copy
import functools
import pickle
import time
import tracemalloc

import numpy as np
import pytest
import torch
import torchvision
from helpers import assert_same, photo
from PIL import Image, ImageFile, ImageOps
from torchvision import transforms as tv
from torchvision.datasets import folder as their_folder
from torchvision.transforms import v2

from feedline.core.memory import arena
from feedline.data import DataLoader, Subset
from feedline.vision import transforms as t
from feedline.vision.datasets import MNIST, ImageFolder

StockFolder = torchvision.datasets.ImageFolder
DECODE = functools.partial(torchvision.io.decode_image, mode="RGB")


def assert_gives_its_own_samples(dataset, loader=None, **options):
    loader = loader or DataLoader(dataset, 3, collate_fn=list, **options)
    assert_same([sample for batch in loader for sample in batch], [dataset[index] for index in range(len(dataset))])


@pytest.fixture
def odd(tmp_path):
    """Turned photos, and 16 bits."""
    (root := tmp_path / "a").mkdir()
    exif = Image.Exif()
    exif[0x112] = 6
    for extension in ("jpg", "png", "webp"):
        photo(40, 60).save(root / f"turned.{extension}", exif=exif)
    Image.fromarray(np.arange(2400, dtype=np.uint16).reshape(40, 60)).save(root / "wide.png")
    time.sleep(0.03)  # A file is not cached in the moment after it changes.
    return tmp_path


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "loader", [their_folder.default_loader, DECODE, functools.partial(DECODE, apply_exif_orientation=True)]
)
def test_turned_and_16_bit_photos_are_those_of_the_loader(odd, loader, workers):
    dataset = StockFolder(odd, tv.CenterCrop((30, 38)), loader=loader)
    ours = DataLoader(dataset, 3, collate_fn=list, num_workers=workers)
    for _ in range(2):
        assert_gives_its_own_samples(dataset, ours)
    assert "fused: decode, CenterCrop" in ours.explain()


@pytest.mark.parametrize(
    "before", [[], [tv.Resize(20)], [tv.Pad(1)], [tv.Pad(1, 0, "edge")], [tv.RandomRotation((0, 0)), tv.Resize(20)]]
)
def test_user_code_finds_the_exif_that_torchvision_would_give_it(odd, before):
    assert_gives_its_own_samples(StockFolder(odd, tv.Compose([*before, ImageOps.exif_transpose, tv.ToTensor()])))


@pytest.mark.parametrize("library", [tv, v2])
def test_each_version_of_grayscale_keeps_its_way_with_a_grey_tensor(folder, library):
    assert_gives_its_own_samples(StockFolder(folder, tv.Compose([tv.Grayscale(), tv.ToTensor(), library.Grayscale(3)])))


def mirrored(function):
    return functools.wraps(function)(lambda *args: ImageOps.mirror(function(*args)))


PATCHES = {
    "instance forward": lambda d, patch: patch(d.transform.transforms[0], "forward", ImageOps.mirror),
    "class forward": lambda d, patch: patch(v2.Resize, "transform", mirrored(v2.Resize.transform)),
    "hook on Compose": lambda d, _: d.transform.register_forward_hook(lambda *args: ImageOps.mirror(args[2])),
    "Compose's class": lambda _, patch: patch(v2.Compose, "forward", mirrored(v2.Compose.forward)),
    "pil_loader": lambda _, patch: patch(their_folder, "pil_loader", mirrored(their_folder.pil_loader)),
    "Image.open": lambda _, patch: patch(Image, "open", mirrored(Image.open)),
    "__getitem__": lambda _, patch: patch(their_folder.DatasetFolder, "__getitem__", lambda self, index: index),
    "a fill that v2 ignores": lambda d, patch: patch(d.transform.transforms[1], "fill", 99),
}


@pytest.mark.parametrize("name", PATCHES)
def test_patches_are_honoured(folder, monkeypatch, name):
    dataset = StockFolder(folder, v2.Compose([v2.Resize((9, 9)), v2.Pad(1)]))
    loader = DataLoader(dataset, 3, collate_fn=list)
    list(loader)
    PATCHES[name](dataset, monkeypatch.setattr)
    assert_gives_its_own_samples(dataset, loader)


def test_a_patched_get_params_decides_the_crop(folder, monkeypatch):
    for library in (tv, t):
        monkeypatch.setattr(library.RandomResizedCrop, "get_params", staticmethod(lambda *_: (0, 0, 5, 5)))
        loader = DataLoader(StockFolder(folder, library.RandomResizedCrop(5)), 3, collate_fn=list)
        assert_gives_its_own_samples(StockFolder(folder, lambda image: image.crop((0, 0, 5, 5))), loader)


def test_getitems_on_the_instance_and_a_property_are_called(folder):
    class Alternating(StockFolder):
        turns = iter([tv.Resize((size, size)) for size in (3, 4) * 99 for _ in range(2)])
        transform = property(lambda self: next(self.turns), lambda self, _: None)

    assert [image.width for image, _ in next(iter(DataLoader(Alternating(folder), 4, collate_fn=list)))] == [3, 4, 3, 4]
    dataset = StockFolder(folder)
    dataset.__getitems__ = lambda indices: indices
    assert next(iter(DataLoader(dataset, 2))).tolist() == [0, 1]


@pytest.mark.parametrize("kind", [StockFolder, ImageFolder])
def test_a_loader_gets_the_paths_as_they_were_listed(folder, kind):
    dataset = kind(folder, loader=lambda path: path.stem)
    dataset.samples = [(folder / "one.jpg", 0)]
    for workers in (0, 1):
        assert next(iter(DataLoader(dataset, num_workers=workers)))[0] == ("one",)


@pytest.mark.parametrize("kind", [StockFolder, ImageFolder])
def test_a_target_transform_follows_the_transform_of_its_own_sample(folder, kind):
    widths = []
    dataset = kind(folder, lambda image: widths.append(image.width) or image.width, lambda _: widths[-1])
    seen, labels = next(iter(DataLoader(dataset, 24)))
    assert (seen.tolist(), len(set(widths))) == (labels.tolist(), 24)


@pytest.mark.parametrize("place", [0, 1])
def test_a_step_may_set_the_size_of_another(folder, place):
    def make():
        def grow(image):
            resize.size = [resize.size[0] + 1] * 2
            return image

        steps = [resize := tv.Resize([4, 4])]
        steps.insert(place, grow)
        return StockFolder(folder, tv.Compose(steps))

    assert_gives_its_own_samples(make(), DataLoader(make(), 5, collate_fn=list))


def test_a_truncated_file_follows_pillows_setting_also_in_the_cache(tmp_path, monkeypatch):
    (tmp_path / "a").mkdir()
    photo(40, 40).save(path := tmp_path / "a" / "cut.jpg")
    path.write_bytes(path.read_bytes()[:-300])
    time.sleep(0.03)
    loader = DataLoader(StockFolder(tmp_path), collate_fn=list)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert_gives_its_own_samples(loader.dataset, loader)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", False)
    with pytest.raises(OSError, match=r"truncated.*cut\.jpg"):
        list(loader)


def digits(kind, transform):
    dataset = object.__new__(kind)
    dataset.data = torch.randint(256, (24, 9, 9), dtype=torch.uint8)
    dataset.targets, dataset.transform, dataset.target_transform = torch.arange(24), transform, None
    return dataset


def make(kind, folder, library):
    chain = library.Compose([library.Resize([8, 8]), library.ToTensor(), library.Normalize(torch.zeros(1), [1.0])])
    return kind(folder, chain) if kind in (StockFolder, ImageFolder) else digits(kind, chain)


def relabel(dataset):
    if hasattr(dataset, "samples"):
        dataset.samples[3] = dataset.samples[20]
    else:
        dataset.targets[3] = 77


def reverse(dataset):
    if hasattr(dataset, "samples"):
        dataset.samples = dataset.samples[::-1]
    else:
        dataset.data, dataset.targets = dataset.data.flip(0), dataset.targets.flip(0)


CHANGES = {
    "size": lambda d: setattr(d.transform.transforms[0], "size", (5, 5)),
    "size in place": lambda d: d.transform.transforms[0].size.__setitem__(0, 5),
    "mean in place": lambda d: d.transform.transforms[2].mean.add_(1),
    "a step": lambda d: d.transform.transforms.insert(0, tv.RandomVerticalFlip(1)),
    "transform": lambda d: setattr(d, "transform", tv.Compose([tv.CenterCrop(3), tv.ToTensor()])),
    "target_transform": lambda d: setattr(d, "target_transform", lambda label: -1),
    "one sample": relabel,
    "all samples": reverse,
}
KINDS = [(StockFolder, tv), (ImageFolder, t), (torchvision.datasets.MNIST, tv), (MNIST, t)]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("kind", "library"), KINDS)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_change_shows_in_the_next_batch_or_with_workers_in_the_next_epoch(folder, kind, library, change, workers):
    def fourth():
        image, label = dataset[3]
        return [image[None], torch.tensor([label])]

    dataset = make(kind, folder, library)
    loader = DataLoader(dataset, num_workers=workers, prefetch_factor=1 if workers else None)
    list(loader)
    before, batches = fourth(), iter(loader)
    next(batches)
    CHANGES[change](dataset)
    after = fourth()
    assert repr(after) != repr(before)
    assert_same([list(batches)[2], list(loader)[3]], [before if workers else after, after])


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_collate_fn_may_change_its_workers_transform(folder, method):
    def grow(samples):
        side = samples[0][0].shape[-1]
        dataset.transform = tv.Compose([tv.Resize((side + 1, side + 1)), tv.ToTensor()])
        return side

    dataset = make(StockFolder, folder, tv)
    loader = DataLoader(dataset, 6, num_workers=1, collate_fn=grow, multiprocessing_context=method)
    assert list(loader) == [8, 9, 10, 11]


def test_a_new_loader_function_shows_in_the_next_batch(folder):
    batches = iter(DataLoader(dataset := StockFolder(folder), collate_fn=list))
    next(batches)
    dataset.loader = len
    assert next(batches) == [(len(dataset.samples[1][0]), 0)]


def test_what_indexing_remembers_is_neither_copied_nor_pickled(folder):
    dataset = ImageFolder(folder, t.Compose([t.Resize((4, 4)), t.ToTensor()]))
    before = pickle.dumps(dataset)
    dataset[0], dataset.transform(photo(5, 5))
    twin = copy.copy(dataset)
    twin.transform = None
    assert (pickle.dumps(dataset), twin[0][0].size, dataset[0][0].shape) == (before, (100, 40), (3, 4, 4))


@pytest.mark.parametrize("kind", [ImageFolder, MNIST])
def test_torchs_loader_calls_a_wrapper_that_forwards_attributes(folder, kind):
    class Wrapper:
        def __getattr__(self, name):
            return getattr(inner, name)

        def __len__(self):
            return len(inner)

        def __getitem__(self, index):
            return -index

    inner = make(kind, folder, t)
    assert next(iter(torch.utils.data.DataLoader(Wrapper(), 3))).tolist() == [0, -1, -2]


@pytest.mark.parametrize(("workers", "most"), [(0, 0.5), (1, 5)])
def test_loaders_over_small_subsets_of_a_large_folder_take_little_memory(folder, workers, most):
    def memory_of_ten_loaders():
        tracemalloc.start()
        try:
            loaders = [DataLoader(Subset(dataset, [start]), num_workers=workers) for start in range(10)]
            assert [len(list(loader)) for loader in loaders] == [1] * 10
            return tracemalloc.get_traced_memory()[0] / 2**20
        finally:
            tracemalloc.stop()

    dataset = StockFolder(folder, tv.Compose([tv.Resize((4, 4)), tv.ToTensor()]))
    list(DataLoader(dataset, 8, num_workers=workers))
    small = memory_of_ten_loaders()
    dataset.samples *= 1000
    assert memory_of_ten_loaders() - small < most  # In MB. One copy of the index takes 2.


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_zipped_loaders_with_worker_processes_share_one_budget(tmp_path, monkeypatch, method):
    (tmp_path / "a").mkdir()
    for number in range(20):
        photo(100, 100, number).save(tmp_path / "a" / f"{number}.png")
    time.sleep(0.03)
    budget, count = 600_000, 4 if method == "fork" else 2
    monkeypatch.setattr(arena, "_automatic", type(arena._automatic)())
    monkeypatch.setattr(arena, "available_memory", lambda: 4 * budget - sum(each.used for each in arena._automatic))
    options = {"num_workers": 1, "executor": "processes", "multiprocessing_context": method}
    loaders = [DataLoader(ImageFolder(tmp_path, t.ToTensor()), 2, **options) for _ in range(count)]
    assert len(list(zip(*loaders, strict=True))) == 10
    assert 0.8 * budget < sum(each.used for each in arena._automatic) < 1.1 * budget
