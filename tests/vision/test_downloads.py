import io
import itertools
import multiprocessing
import os
import tarfile

import pytest
import torchvision
from helpers import assert_same
from PIL import Image
from servers import FileServer

from feedline.storage import download
from feedline.vision import datasets
from feedline.vision.datasets import CIFAR10, CIFAR100, MNIST

pytestmark = pytest.mark.usefixtures("mirror")
both_formats = pytest.mark.parametrize("kind", [MNIST, CIFAR10])
IMAGES = "train-images-idx3-ubyte"


def files(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file() and path.name != ".lock")


def test_the_guides_mnist_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    from feedline import vision

    train_data = vision.datasets.MNIST(root="./data", train=True, download=True)
    image, label = train_data[0]
    assert (type(image), image.size, type(label), len(train_data)) == (Image.Image, (28, 28), int, 30)
    assert (tmp_path / "data" / "MNIST" / "raw" / IMAGES).is_file()


@pytest.mark.parametrize("name", ["MNIST", "FashionMNIST", "CIFAR10", "CIFAR100"])
def test_a_root_is_filled_as_torchvision_fills_it_and_each_reads_the_others(mirror, tmp_path, name):
    ours, theirs = getattr(datasets, name), getattr(torchvision.datasets, name)
    ours(tmp_path / "a", download=True), theirs(tmp_path / "b", download=True)
    assert files(tmp_path / "a") == files(tmp_path / "b")
    mirror.sent.clear()
    before = sorted((tmp_path / "b").rglob("*"))
    for train in (True, False):
        assert_same(list(ours(tmp_path / "b", train, download=True)), list(theirs(tmp_path / "a", train)))
    assert not mirror.sent
    assert sorted((tmp_path / "b").rglob("*")) == before  # Not even a lock, so the root may be read-only.


def test_progress_is_shown_and_the_home_folder_is_found(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert MNIST("~/data", download=True).root == str(tmp_path / "data")
    assert f"{IMAGES}.gz: 100%" in capsys.readouterr().err


@both_formats
def test_without_download_a_missing_dataset_says_what_to_do(mirror, tmp_path, kind):
    with pytest.raises(RuntimeError, match=f"not found.*{tmp_path}.*download=True"):
        kind(tmp_path)
    assert not mirror.sent and not list(tmp_path.iterdir())


@pytest.mark.parametrize("ranges", [True, False])
def test_a_download_survives_a_flaky_server(mirror, tmp_path, ranges):
    mirror.ranges, mirror.faults = ranges, iter([503, None, "drop", 500, "drop"])
    assert len(CIFAR10(tmp_path, download=True)) == 30
    assert not list(mirror.faults)


def test_mirrors_are_tried_in_turn_and_a_dead_one_is_not_waited_for(mirror, tmp_path, monkeypatch):
    with FileServer(tmp_path) as dead:
        dead.faults = itertools.repeat(503)
        wrong, missing = f"{mirror.url}/FashionMNIST/", f"{mirror.url}/nothing/"
        monkeypatch.setattr(MNIST, "mirrors", [dead.url, missing, wrong, f"{mirror.url}/MNIST"])
        MNIST(tmp_path, download=True)
    assert len(dead.sent) == len(MNIST.resources)
    assert all(download.is_intact(tmp_path / "MNIST" / "raw" / name, md5) for name, md5 in MNIST.resources)


def test_a_mirror_that_was_slow_to_answer_gets_another_turn(mirror, tmp_path, monkeypatch):
    monkeypatch.setattr(MNIST, "mirrors", [f"{mirror.url}/MNIST/", f"{mirror.url}/FashionMNIST/"])
    mirror.faults = iter([503])
    assert len(MNIST(tmp_path, download=True)) == 30


def test_a_folder_can_be_a_mirror(mirror, tmp_path, monkeypatch):
    monkeypatch.setattr(MNIST, "mirrors", [(tmp_path / "nothing").as_uri(), (mirror.folder / "MNIST").as_uri()])
    assert len(MNIST(tmp_path, download=True)) == 30


def test_when_all_mirrors_fail_the_error_has_each_cause_and_no_file_is_left(mirror, tmp_path, monkeypatch):
    secret = mirror.url.replace("://", "://user:secret@")
    monkeypatch.setattr(MNIST, "mirrors", [f"{secret}/FashionMNIST/", f"{secret}/nothing/"])
    with pytest.raises(RuntimeError, match=rf"(?s){IMAGES}.*FashionMNIST.*checksum.*nothing.*404") as caught:
        MNIST(tmp_path, download=True)
    assert "secret" not in str(caught.value)
    assert not files(tmp_path)


def test_a_server_that_never_finishes_leaves_no_file(mirror, tmp_path):
    mirror.ranges, mirror.faults = False, itertools.repeat("drop")
    with pytest.raises(RuntimeError, match=r"(?s)Cannot download cifar-10.*attempts"):
        CIFAR10(tmp_path, download=True)
    assert not files(tmp_path)


def in_processes(count, work):
    processes = [multiprocessing.get_context("fork").Process(target=work) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


@both_formats
def test_a_killed_download_is_not_taken_for_a_file_and_is_cleared_away(tmp_path, kind):
    def killed_after_the_first_piece():
        download.tqdm.update = lambda *_: os._exit(9)
        kind(tmp_path / "a", download=True)

    assert in_processes(1, killed_after_the_first_piece) == [9]
    [left] = files(tmp_path / "a")
    assert os.path.basename(left).startswith(".")
    kind(tmp_path / "a", download=True), kind(tmp_path / "b", download=True)
    assert files(tmp_path / "a") == files(tmp_path / "b")


@both_formats
def test_ranks_that_download_into_one_root_fetch_each_file_once(mirror, tmp_path, kind):
    kind(tmp_path / "alone", download=True)
    once, mirror.sent, mirror.latency = mirror.sent, [], 0.02
    assert in_processes(3, lambda: kind(tmp_path / "shared", download=True)) == [0, 0, 0]
    assert mirror.sent == once
    assert files(tmp_path / "shared") == files(tmp_path / "alone")


@pytest.mark.parametrize(
    ("kind", "name", "archive"),
    [
        (MNIST, f"MNIST/raw/{IMAGES}", f"MNIST/raw/{IMAGES}.gz"),
        (CIFAR10, "cifar-10-batches-py/data_batch_2", "cifar-10-python.tar.gz"),
        (CIFAR100, "cifar-100-python/meta", "cifar-100-python.tar.gz"),
    ],
)
def test_a_file_that_is_cut_short_is_named_and_then_mended(mirror, tmp_path, kind, name, archive):
    expected = list(kind(tmp_path, download=True))
    for cut in ([name], [name, archive]):
        mirror.sent.clear()
        for each in cut:
            os.truncate(tmp_path / each, 100)
        with pytest.raises(RuntimeError, match=f"Cannot read .*{name}.*download=True"):
            kind(tmp_path)
        assert_same(list(kind(tmp_path, download=True)), expected)
        assert bool(mirror.sent) == (archive in cut)


def test_an_archive_writes_nothing_but_the_files_that_are_asked_for(mirror, tmp_path, monkeypatch):
    root, outside, archive = tmp_path / "a" / "root", tmp_path / "outside", tmp_path / CIFAR100.filename
    outside.mkdir()
    with tarfile.open(mirror.folder / archive.name) as source, tarfile.open(archive, "w:gz") as hostile:
        for name, kind, target in [
            ("../escaped", tarfile.REGTYPE, ""),
            ("cifar-100-python/../../escaped", tarfile.REGTYPE, ""),
            (str(outside / "absolute"), tarfile.REGTYPE, ""),
            ("link", tarfile.SYMTYPE, str(outside)),
            ("link/through", tarfile.REGTYPE, ""),
            ("cifar-100-python/train", tarfile.SYMTYPE, str(outside / "train")),
            ("cifar-100-python/test", tarfile.LNKTYPE, "../escaped"),
        ]:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, target
            hostile.addfile(member, io.BytesIO())
        for member in source:
            hostile.addfile(member, source.extractfile(member))
    mirror.folder = tmp_path
    monkeypatch.setattr(CIFAR100, "tgz_md5", None)
    assert len(CIFAR100(root, download=True)) == 30
    unpacked = [f"a/root/cifar-100-python/{name}" for name in ("meta", "test", "train")]
    assert files(tmp_path) == sorted([archive.name, f"a/root/{archive.name}", *unpacked])
    assert not any(path.is_symlink() for path in tmp_path.rglob("*"))


def test_an_archive_that_cannot_be_unpacked_is_named_and_leaves_no_half_file(mirror, tmp_path):
    whole = mirror.folder / CIFAR100.filename
    (cut := tmp_path / "cut.gz").write_bytes(whole.read_bytes()[:5000])
    with pytest.raises(RuntimeError, match=r"Cannot unpack .*cut\.gz"):
        download.gunzip(cut, tmp_path / "out")
    with pytest.raises(RuntimeError, match=r"Cannot unpack .*cut\.gz"):
        download.untar(cut, {"cifar-100-python/train": tmp_path / "out"})
    with pytest.raises(RuntimeError, match=r"cifar-100-python\.tar\.gz has no regular file named other"):
        download.untar(whole, {"other": tmp_path / "out"})
    assert files(tmp_path) == ["cut.gz"]
