import functools
import os
import pickle
import shutil

import pytest
import torch
import torchvision
from helpers import assert_resumes_at_every_step, assert_same, photo, run_script
from torchvision import transforms as tv
from torchvision.transforms import v2

from feedline.data import ConcatDataset, DataLoader, StackDataset, Subset, random_split
from feedline.vision import transforms as t
from feedline.vision.datasets import ImageFolder

StockLoader = torch.utils.data.DataLoader
StockFolder = torchvision.datasets.ImageFolder


def plain(library=t):
    return library.Compose(
        [library.Resize(36), library.CenterCrop(32), library.ToTensor(), library.Normalize([0.4], [0.3])]
    )


def augment():
    return t.Compose(
        [t.RandomResizedCrop(24), t.RandomHorizontalFlip(), t.ColorJitter(0.3), t.ToTensor(), t.RandomErasing()]
    )


def save(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        photo(8, 8).save(root / name, "PNG")
    return root


def test_attributes_and_samples_are_torchvisions(folder):
    ours, theirs = ImageFolder(folder), StockFolder(folder)
    for name in ("root", "classes", "class_to_idx", "samples", "imgs", "targets", "extensions", "transform"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert_same(list(ours), list(theirs))
    assert_same(pickle.loads(pickle.dumps(ours))[-1], theirs[-1])
    assert "24" in repr(ours)


def test_nested_folders_and_odd_names_come_in_torchvisions_order(tmp_path):
    names = ["a/z.png", "a/b/1.PNG", "a/b c/2.png", "a/b/c/3.png", "B/é.png", "B/10.png", "B/9.png", "B/notes.txt"]
    save(tmp_path, *names, os.fsdecode(b"B/\xff.png"))
    assert ImageFolder(tmp_path).samples == StockFolder(tmp_path).samples
    assert len(next(iter(DataLoader(ImageFolder(tmp_path, t.ToTensor()), 99)))[0]) == 8


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [ImageFolder, StockFolder])
@pytest.mark.parametrize("library", [t, tv, v2])
@pytest.mark.filterwarnings("ignore:The transform `ToTensor")
def test_batches_equal_torchvisions_on_the_fused_path(folder, library, kind, workers):
    def epochs(loader):
        torch.manual_seed(1)
        return [list(loader) for _ in range(2)]

    ours = DataLoader(kind(folder, plain(library)), 5, True, num_workers=workers)
    assert_same(epochs(ours), epochs(StockLoader(StockFolder(folder, plain(tv)), 5, True)))
    assert "fused: decode, Resize, CenterCrop, ToTensor, Normalize" in ours.explain()


@pytest.mark.parametrize("decodes", [False, True])
@pytest.mark.parametrize("collate", [None, list])
def test_the_v2_tensor_path_is_fused(folder, decodes, collate):
    steps = [
        v2.ToImage(),
        v2.Resize((30, 30)),
        v2.RandomCrop((33, 34), [1, 0, 3, 3]),
        v2.ToDtype(torch.float32, scale=True),
    ]
    options = {"loader": functools.partial(torchvision.io.decode_image, mode="RGB")} if decodes else {}
    dataset = StockFolder(folder, v2.Compose(steps), **options)
    ours = DataLoader(dataset, 5, collate_fn=collate)
    assert_same(list(ours), list(StockLoader(dataset, 5, collate_fn=collate)), atol=1.01 / 255)
    assert "fused: decode, ToImage, Resize, RandomCrop, ToDtype" in ours.explain()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("place", range(5))
def test_an_unknown_step_runs_in_its_place(folder, place, workers):
    steps = plain(tv).transforms
    steps.insert(place, tv.Lambda(lambda image: tv.functional.rotate(image, 30)))
    dataset = StockFolder(folder, tv.Compose(steps), target_transform=lambda label: label * 2.0)
    assert_same(list(DataLoader(dataset, 20, num_workers=workers)), list(StockLoader(dataset, 20)))


def test_our_dataset_is_fused_in_a_stock_loader(folder):
    assert_same(
        list(StockLoader(ImageFolder(folder, plain()), 7)), list(StockLoader(StockFolder(folder, plain(tv)), 7))
    )
    first, second = (next(iter(StockLoader(ImageFolder(folder, augment()), 7)))[0] for _ in range(2))
    assert not torch.equal(first, second)


@pytest.mark.parametrize("kind", [ImageFolder, StockFolder])
@pytest.mark.parametrize("loader", [DataLoader, StockLoader])
def test_overrides_are_honoured(folder, kind, loader):
    class WithPaths(kind):
        def find_classes(self, directory):
            return ["cow"], {"cow": 7}

        def __getitem__(self, index):
            return *super().__getitem__(index), self.imgs[index][0]

    _, labels, paths = next(iter(loader(WithPaths(folder, plain()), 99)))
    assert labels.tolist() == [7] * 8
    assert list(paths) == sorted(map(str, (folder / "cow").iterdir()))
    assert next(iter(loader(kind(folder, len, loader=os.path.basename))))[0].tolist() == [len("0.jpg")]


@pytest.mark.parametrize("kind", [ImageFolder, StockFolder])
def test_edits_between_epochs_are_seen(folder, kind):
    dataset = kind(folder, plain())
    loader = DataLoader(dataset, 99)
    list(loader)
    dataset.samples = dataset.samples[::-6]
    list(loader)
    dataset.samples[1] = dataset.samples[0][0], 9
    dataset.transform = t.Compose([t.Resize((5, 5)), t.ToTensor()])
    images, labels = next(iter(loader))
    assert labels.tolist() == [2, 9, 1, 0]
    assert_same(images, torch.stack([dataset[index][0] for index in range(4)]))


def test_images_of_different_sizes_reach_a_collate_fn_or_are_named(folder):
    dataset = StockFolder(folder, tv.ToTensor())
    assert_same(list(DataLoader(dataset, 9, collate_fn=list)), list(StockLoader(dataset, 9, collate_fn=list)))
    assert_same(list(DataLoader(dataset, 1, num_workers=2)), list(StockLoader(dataset, 1)))
    with pytest.raises(RuntimeError, match=r"sample\[0\] has shape \(3, 40, 100\).*\(3, 76, 76\)"):
        list(DataLoader(dataset, 9))
    with pytest.raises(ValueError, match=r"40x100 is too small.*ant/0\.jpg"):
        list(DataLoader(ImageFolder(folder, t.Compose([t.RandomCrop(50), t.ToTensor()])), 9))


@pytest.mark.parametrize("unknown", [[], [tv.RandomRotation(20), t.RandomVerticalFlip()]])
def test_workers_and_the_cache_change_only_speed(folder, unknown):
    dataset = ImageFolder(folder, t.Compose([t.Resize(40), *unknown, augment()]))

    def epochs(**options):
        loader = DataLoader(ConcatDataset([dataset] * 4), 2, True, seed=0, **options)
        return [list(loader) for _ in range(2)]

    expected = epochs(cache=False)
    for options in ({}, {"num_workers": 3}, {"num_workers": 2, "executor": "processes"}, {"cache": 60_000}):
        assert_same(epochs(**options), expected)


def test_augmentations_differ_between_epochs_ranks_draws_and_views(folder, monkeypatch):
    dataset = ImageFolder(folder, augment())
    loader = DataLoader(Subset(StackDataset(dataset, dataset), [1] * 4), 2, seed=0)
    batches = list(loader) + list(loader)
    monkeypatch.setenv("RANK", "1")
    loader.set_epoch(0)
    batches += list(loader)
    assert len({image.numpy().tobytes() for batch in batches for view in batch for image in view[0]}) == 24


def test_resumes_with_its_augmentations(folder):
    def make(workers):
        return lambda: DataLoader(ImageFolder(folder, augment()), 7, True, num_workers=workers)

    assert_resumes_at_every_step(make(2), 10, make(0))


@pytest.mark.parametrize("kind", [ImageFolder, StockFolder])
def test_a_validation_split_drops_the_augmentation(folder, kind):
    dataset = kind(folder, augment())
    train, val = random_split(Subset(ConcatDataset([dataset]), range(24)), [18, 6])
    expected = StockLoader(Subset(StockFolder(folder, plain(tv)), val.indices), 4)
    assert_same(list(DataLoader(val.with_transform(plain()), 4)), list(expected))
    assert train[0][0].shape == val[0][0].shape == (3, 24, 24)
    with pytest.raises(TypeError, match="no `transform`"):
        Subset([1, 2], [0]).with_transform(plain())


def test_litter_is_ignored(tmp_path):
    litter = [".ipynb_checkpoints/a.png", "__MACOSX/cat/._a.png", "cat/._a.png", "cat/Thumbs.db", "cat/.cache/a.png"]
    save(tmp_path, "cat/a.png", "dog/a.png", *litter)
    (tmp_path / "dog" / "loop").symlink_to(tmp_path / "dog")
    for options in ({}, {"is_valid_file": bool}):
        dataset = ImageFolder(tmp_path, **options)
        assert (dataset.classes, dataset.targets) == (["cat", "dog"], [0, 1])


def test_classes_keep_labels_from_shifting(tmp_path):
    save(tmp_path, *(f"{name}/a.png" for name in ("train/ant", "train/bee", "train/cow", "val/ant", "val/cow")))
    val = ImageFolder(tmp_path / "val", classes=ImageFolder(tmp_path / "train").classes)
    assert (val.targets, val.class_to_idx["cow"]) == ([0, 2], 2)
    with pytest.warns(UserWarning, match="classes="):
        ImageFolder(tmp_path / "val")
    with pytest.raises(ValueError, match=r"\['bee'\]"):
        ImageFolder(tmp_path / "train", classes=["ant", "cow"])


def test_missing_and_empty_folders_are_explained(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no folder .*nowhere"):
        ImageFolder(tmp_path / "nowhere")
    with pytest.raises(FileNotFoundError, match="no class folder"):
        ImageFolder(save(tmp_path, "loose.png"))
    (save(tmp_path, "cat/a.png") / "dog").mkdir()
    with pytest.raises(FileNotFoundError, match=r": dog\."):
        ImageFolder(tmp_path)
    dataset = ImageFolder(tmp_path, allow_empty=True)
    (tmp_path / "cat/a.png").unlink()
    with pytest.raises(FileNotFoundError, match=r"cat/a\.png"):
        list(DataLoader(dataset))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_truncated_file_can_be_skipped(folder, tmp_path, workers):
    root = shutil.copytree(folder, tmp_path / "copy")
    expected = list(DataLoader(ImageFolder(root, augment()), 4, seed=0))
    (root / "ant/12.jpg").write_bytes((root / "ant/12.jpg").read_bytes()[:900])
    expected[0] = [part[[0, 2, 3]] for part in expected[0]]
    loader = DataLoader(ImageFolder(root, augment()), 4, seed=0, on_error="skip", num_workers=workers)
    assert_same(list(loader), expected)
    assert [(sample.index, "ant/12.jpg" in sample.error) for sample in loader.skipped] == [(1, True)]


def test_without_the_cache_memory_does_not_grow_with_the_folder(tmp_path):
    photo(300, 300).save(tmp_path / "one.jpg")
    code = """
        import resource, sys
        from feedline.data import DataLoader
        from feedline.vision import datasets, transforms as t
        for root in sys.argv[1:]:
            dataset = datasets.ImageFolder(root, t.Compose([t.RandomResizedCrop(128), t.ToTensor()]))
            assert sum(len(y) for _, y in DataLoader(dataset, 16, True, num_workers=2, cache=False)) == len(dataset)
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
    """
    for count in (400, 4000):
        (tmp_path / f"{count}/a").mkdir(parents=True)
        for number in range(count):
            os.link(tmp_path / "one.jpg", tmp_path / f"{count}/a/{number}.jpg")
    small, large = map(int, run_script(tmp_path, code, tmp_path / "400", tmp_path / "4000").split())
    assert large - small < 20  # MB, where the added images decode to 970.


def test_a_label_edited_in_place_is_seen_in_the_next_epoch(tmp_path):
    (tmp_path / "a").mkdir()
    photo(4, 4).save(tmp_path / "a" / "1.png")
    dataset = torchvision.datasets.ImageFolder(tmp_path, torchvision.transforms.ToTensor())
    dataset.samples = [list(sample) for sample in dataset.samples]
    loader = DataLoader(dataset)
    for label in (3, 7):
        dataset.samples[0][1] = label
        assert next(iter(loader))[1].tolist() == [label]
