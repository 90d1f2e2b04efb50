import inspect
import pickle
import shutil

import numpy as np
import pytest
import torch
import torchvision
from helpers import assert_resumes_at_every_step, assert_same, through_json
from torchvision import transforms as tv
from torchvision.transforms import v2

from feedline.data import ConcatDataset, DataLoader, Subset, random_split
from feedline.vision import datasets as ours
from feedline.vision import transforms as t

theirs = torchvision.datasets
StockLoader = torch.utils.data.DataLoader
NAMES = ["MNIST", "FashionMNIST", "CIFAR10", "CIFAR100"]
both_formats = pytest.mark.parametrize("name", ["MNIST", "CIFAR10"])
both_libraries = pytest.mark.parametrize("library", [ours, theirs], ids=["ours", "theirs"])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("filled-by-torchvision")


@pytest.fixture
def make(mirror, root):
    def make(library, name, transform=None, **options):
        getattr(theirs, name)(root, download=True)
        return getattr(library, name)(root, transform=transform, **options)

    return make


def plain(library=tv):
    return library.Compose([library.ToTensor(), library.Normalize([0.13], [0.31])])


def augment(library=t):
    return library.Compose([library.RandomCrop(32, padding=4), library.RandomHorizontalFlip(), library.ToTensor()])


def epochs(loader, count=2):
    torch.manual_seed(1)
    return [list(loader) for _ in range(count)]


@pytest.mark.parametrize("name", NAMES)
def test_arguments_addresses_and_checksums_are_torchvisions(name):
    def arguments(kind):
        return [(each.name, each.default) for each in inspect.signature(kind).parameters.values()]

    assert arguments(getattr(ours, name)) == arguments(getattr(theirs, name))
    cifar = ("url", "filename", "tgz_md5", "base_folder", "train_list", "test_list", "meta")
    for attribute in ("mirrors", "resources", "classes") if "MNIST" in name else cifar:
        assert getattr(getattr(ours, name), attribute) == getattr(getattr(theirs, name), attribute)


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_attributes_and_samples_are_torchvisions(make, name, train):
    dataset, reference = make(ours, name, train=train), make(theirs, name, train=train)
    for attribute in ("root", "train", "data", "targets", "classes", "class_to_idx", "transform", "target_transform"):
        assert_same(getattr(dataset, attribute), getattr(reference, attribute))
    assert repr(dataset) == repr(reference)
    assert_same(list(dataset), list(reference))
    assert_same(dataset[-1], reference[-1])
    assert_same(pickle.loads(pickle.dumps(dataset))[torch.tensor(2)], reference[2])
    with pytest.raises(IndexError, match="out of bounds"):
        dataset[len(dataset)]


def test_old_names_warn_and_repr_shows_the_transforms(make):
    dataset = make(ours, "MNIST", t.ToTensor(), target_transform=float)
    with pytest.warns(UserWarning, match="old name"):
        assert dataset.train_data is dataset.test_data is dataset.data
        assert dataset.train_labels is dataset.test_labels is dataset.targets
    assert repr(dataset).endswith("Transform: ToTensor()\n    Target transform: <class 'float'>")


@pytest.mark.parametrize(("transforms", "workers"), [(t, 0), (tv, 2), (v2, 0)])
@pytest.mark.parametrize("name", NAMES)
@both_libraries
@pytest.mark.filterwarnings("ignore:The transform `ToTensor")
def test_batches_equal_torchvisions_on_the_fused_path(make, library, name, transforms, workers):
    loader = DataLoader(make(library, name, plain(transforms)), 7, True, num_workers=workers)
    assert_same(epochs(loader), epochs(StockLoader(make(theirs, name, plain()), 7, True)))
    assert "fused: gather, ToTensor, Normalize" in loader.explain()
    assert "processes" not in loader.explain()


CHAINS = {
    "none": None,
    "resized": tv.Compose([tv.Resize(45), tv.Pad((1, 2), 9), tv.ToTensor()]),
    "three greys": tv.Compose([tv.Grayscale(3), tv.ToTensor(), tv.Normalize([0.1, 0.2, 0.3], [0.4, 0.5, 0.6])]),
    "flipped": tv.Compose([tv.RandomHorizontalFlip(1), tv.RandomVerticalFlip(1), tv.PILToTensor()]),
    "v2": v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]),
    "unknown last": tv.Compose([tv.ToTensor(), torch.flatten]),
    "unknown first": tv.Compose([tv.RandomRotation((30, 30)), tv.ToTensor()]),
}


@pytest.mark.parametrize("chain", CHAINS)
@both_formats
def test_samples_under_any_chain_equal_torchvisions(make, name, chain):
    options = {"transform": CHAINS[chain], "target_transform": lambda label: (type(label).__name__, label + 1)}
    expected = list(StockLoader(make(theirs, name, **options), 20, collate_fn=list))
    tolerance = 1e-7 if chain == "v2" else 0  # ToDtype multiplies by the reciprocal of 255.
    for loader, library in ((DataLoader, ours), (DataLoader, theirs), (StockLoader, ours)):
        assert_same(list(loader(make(library, name, **options), 20, collate_fn=list)), expected, tolerance)


def test_a_padded_crop_and_flip_shows_windows_of_the_right_image(make):
    dataset = make(ours, "CIFAR10", augment())
    padded = np.pad(dataset.data, ((0, 0), (4, 4), (4, 4), (0, 0))).transpose(0, 3, 1, 2)
    runs, seen = epochs(DataLoader(dataset, 30), 4), []
    for ((images, _),) in runs:
        for image, source in zip((images * 255).round().numpy(), padded, strict=True):
            windows = np.lib.stride_tricks.sliding_window_view(source, (3, 32, 32))[0]
            [found] = np.argwhere([(windows == each).all((2, 3, 4)) for each in (image, image[..., ::-1])])
            seen.append(found)
    assert [len(set(column)) for column in np.transpose(seen)] == [2, 9, 9]
    assert_same(epochs(DataLoader(make(theirs, "CIFAR10", augment(tv)), 30, num_workers=2), 4), runs)


def test_an_image_that_a_step_cannot_take_is_named(make):
    with pytest.raises(ValueError, match=r"28x28 is too small.*in image 5"):
        list(DataLoader(make(ours, "MNIST", t.RandomCrop(32)), 2, sampler=[5, 6]))


def keep_even_labels(dataset):
    kept = np.asarray(dataset.targets) % 2 == 0
    dataset.data, dataset.targets = dataset.data[kept], np.asarray(dataset.targets)[kept]


def edit_in_place(dataset):
    dataset.data[3, :5] = 255
    dataset.targets[4] = 77


EDITS = {
    "in place": edit_in_place,
    "masked": keep_even_labels,
    "strided": lambda d: vars(d).update(data=d.data[::2, 3:20, ::2], targets=d.targets[::2]),
    "listed": lambda d: vars(d).update(data=list(d.data[:9]), targets=list(d.targets[:9])),
    "tensor labels": lambda d: vars(d).update(targets=torch.arange(30)),
    "small labels": lambda d: vars(d).update(targets=np.arange(30, dtype=np.uint8)),
    "float labels": lambda d: vars(d).update(targets=torch.arange(30) / 4),
    "transform": lambda d: vars(d).update(transform=tv.PILToTensor(), target_transform=str),
}


def assert_follows(edit, dataset, reference):
    loader, stock = DataLoader(dataset, 8, num_workers=2), StockLoader(reference, 8)
    assert_same(list(loader), list(stock))
    edit(dataset), edit(reference)
    assert_same(list(loader), list(stock))
    assert_same(list(StockLoader(dataset, 8)), list(stock))


@pytest.mark.parametrize("edit", EDITS)
@both_formats
@both_libraries
def test_edits_between_epochs_act_as_in_torchvision(make, library, name, edit):
    assert_follows(EDITS[edit], make(library, name, plain()), make(theirs, name, plain()))


CIFAR_EDITS = {
    "interleaved": lambda d: vars(d).update(data=np.ascontiguousarray(d.data)),
    "reversed": lambda d: vars(d).update(data=d.data[::-1, ::-1, ::-1, ::-1]),
    "grey": lambda d: vars(d).update(data=d.data[..., 1]),
    "float": lambda d: vars(d).update(data=d.data[..., 1] / np.float32(3)),
    "alpha": lambda d: vars(d).update(data=d.data[..., [0, 1, 2, 0]]),
    "soft labels": lambda d: vars(d).update(targets=np.eye(10, dtype=np.float32)[d.targets]),
}


@pytest.mark.parametrize("edit", CIFAR_EDITS)
@both_libraries
def test_other_arrays_can_take_the_place_of_cifars(make, library, edit):
    assert_follows(CIFAR_EDITS[edit], make(library, "CIFAR10", plain()), make(theirs, "CIFAR10", plain()))


def test_without_workers_an_edit_shows_in_the_next_batch(make):
    dataset = make(ours, "CIFAR10", t.ToTensor())
    for number, (images, labels) in enumerate(DataLoader(dataset, 2)):
        assert number == 0 or (images.eq(1).all() and labels.tolist() == [number, number])
        dataset.data[:], dataset.targets[:] = 255, [number + 1] * 30


@pytest.mark.parametrize("loader", [DataLoader, StockLoader])
@both_libraries
def test_a_subclass_that_overrides_getitem_is_honoured(make, root, library, loader):
    class Numbered(library.CIFAR10):
        def __getitem__(self, index):
            return *super().__getitem__(index), index

    expected = [(*sample, index) for index, sample in enumerate(make(theirs, "CIFAR10", plain()))]
    assert_same(list(loader(Numbered(root, transform=plain()), 8)), list(StockLoader(expected, 8)))


@pytest.mark.parametrize("loader", [DataLoader, StockLoader])
@both_libraries
def test_a_getitem_that_is_patched_into_the_class_is_honoured(make, monkeypatch, library, loader):
    monkeypatch.setattr(library.MNIST, "__getitem__", lambda self, index: index)
    assert next(iter(loader(make(library, "MNIST"), 3))).tolist() == [0, 1, 2]


@both_libraries
def test_splits_and_joins_stay_fused(make, library):
    def build(library):
        torch.manual_seed(0)
        train, val = random_split(make(library, "MNIST", plain()), [0.8, 0.2])
        fashion = Subset(make(library, "FashionMNIST", plain()), np.array([7, 2, 9]))
        return ConcatDataset([train, val.with_transform(tv.ToTensor()), fashion])

    loader = DataLoader(build(library), 8, True)
    assert_same(epochs(loader), epochs(StockLoader(build(theirs), 8, True)))
    assert "as written" not in loader.explain()


@pytest.mark.parametrize(("loader", "context"), [(StockLoader, "fork"), (StockLoader, "spawn"), (DataLoader, "spawn")])
def test_worker_processes_give_the_same_batches(make, loader, context):
    def build(library, transforms):
        steps = transforms.Compose([transforms.Grayscale(), transforms.CenterCrop(28), transforms.ToTensor()])
        return ConcatDataset([make(library, name, steps, target_transform=float) for name in ("MNIST", "CIFAR10")])

    batches = list(loader(build(ours, t), 16, num_workers=1, multiprocessing_context=context))
    assert_same(batches, list(StockLoader(build(theirs, tv), 16)))


@both_libraries
def test_resume_is_exact(make, library):
    dataset = make(library, "CIFAR10", augment())
    assert_resumes_at_every_step(lambda: DataLoader(dataset, 12, True, num_workers=2), 5)


@both_formats
def test_a_state_from_other_images_or_labels_is_refused(make, name):
    state = through_json(DataLoader(make(ours, name), 4).state_dict())
    DataLoader(make(ours, name), 4).load_state_dict(state)
    for attribute in ("data", "targets"):
        changed = make(ours, name)
        getattr(changed, attribute)[0] += 1
        with pytest.raises(ValueError, match="data"):
            DataLoader(changed, 4).load_state_dict(state)


@both_formats
def test_a_state_saved_while_torchvisions_dataset_was_called_as_written_still_loads(make, root, name):
    dataset, base = make(theirs, name, plain()), getattr(theirs, name)
    called = type(name, (base,), {"__getitem__": lambda self, index: base.__getitem__(self, index)})
    before = DataLoader(Subset(called(root, transform=plain()), range(20)), 4, True, seed=0)
    batches = iter(before)
    next(batches)
    after = DataLoader(Subset(dataset, range(20)), 4, True, seed=0)
    after.load_state_dict(through_json(before.state_dict()))
    assert_same(list(after), list(batches))


def test_tensors_saved_by_an_old_torchvision_are_read(tmp_path):
    (processed := tmp_path / "MNIST" / "processed").mkdir(parents=True)
    for name, count in (("training.pt", 5), ("test.pt", 3)):
        torch.save((torch.randint(256, (count, 28, 28), dtype=torch.uint8), torch.arange(count)), processed / name)
    for train in (True, False):
        assert_same(list(ours.MNIST(tmp_path, train)), list(theirs.MNIST(tmp_path, train)))
    (processed / "test.pt").write_bytes((processed / "test.pt").read_bytes()[:200])
    with pytest.raises(RuntimeError, match=r"Cannot read .*test\.pt"):
        ours.MNIST(tmp_path, train=False)


def test_the_real_test_split_passes_its_checksums_and_equals_torchvisions(public_data, tmp_path, request, monkeypatch):
    real = ours.MNIST.resources[2:]
    mirror = request.getfixturevalue("mirror")
    mirror.folder = shutil.copytree(public_data / "mnist-idx", tmp_path / "served" / "MNIST").parent
    for library in (ours, theirs):
        monkeypatch.setattr(library.MNIST, "resources", real)
    dataset = ours.MNIST(tmp_path, train=False, transform=plain(t), download=True)
    assert dataset.targets[:5].tolist() == [7, 2, 1, 0, 4]
    reference = theirs.MNIST(tmp_path, train=False, transform=plain())
    assert_same([dataset.data, dataset.targets], [reference.data, reference.targets])
    picks = range(0, 10_000, 37)
    assert_same(list(DataLoader(dataset, 64, sampler=picks)), list(StockLoader(reference, 64, sampler=picks)))
