import gzip
import hashlib
import io
import pickle
import struct
import tarfile

import numpy as np
import pytest
import torchvision
from servers import FileServer

from feedline.storage import remote
from feedline.vision import datasets


def _md5(data):
    return hashlib.md5(data).hexdigest()


def _publish_idx(folder, rng):
    folder.mkdir()
    resources = []
    for split, count in (("train", 30), ("t10k", 12)):
        for name, shape, most in (("images-idx3", (count, 28, 28), 256), ("labels-idx1", (count,), 10)):
            header = struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape)
            data = gzip.compress(header + rng.integers(0, most, shape, np.uint8).tobytes())
            (folder / f"{split}-{name}-ubyte.gz").write_bytes(data)
            resources.append((f"{split}-{name}-ubyte.gz", _md5(data)))
    return {"resources": resources}


def _publish_cifar(folder, rng, kind, key, classes):
    def batch(count):
        pixels = rng.integers(0, 256, (count, 3072), np.uint8)
        return {"data": pixels, key: rng.integers(0, classes, count).tolist(), "batch_label": "made up"}

    records = {name: batch(30 // len(kind.train_list)) for name, _ in kind.train_list}
    records[kind.test_list[0][0]] = batch(12)
    records[kind.meta["filename"]] = {kind.meta["key"]: [f"thing {number}" for number in range(classes)]}
    files = {name: pickle.dumps(record, 2) for name, record in records.items()}
    with tarfile.open(folder / kind.filename, "w:gz") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(f"{kind.base_folder}/{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return {
        "tgz_md5": _md5((folder / kind.filename).read_bytes()),
        "train_list": [[name, _md5(files[name])] for name, _ in kind.train_list],
        "test_list": [[name, _md5(files[name])] for name, _ in kind.test_list],
        "meta": kind.meta | {"md5": _md5(files[kind.meta["filename"]])},
    }


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """A folder of small ready-made datasets, with 30 training and 12 test images each, and their checksums."""
    folder, rng = tmp_path_factory.mktemp("published"), np.random.default_rng(0)
    return folder, {
        "MNIST": _publish_idx(folder / "MNIST", rng),
        "FashionMNIST": _publish_idx(folder / "FashionMNIST", rng),
        "CIFAR10": _publish_cifar(folder, rng, torchvision.datasets.CIFAR10, "labels", 10),
        "CIFAR100": _publish_cifar(folder, rng, torchvision.datasets.CIFAR100, "fine_labels", 100),
    }


@pytest.fixture
def mirror(published, monkeypatch):
    """The server that our classes and torchvision's download from. Any test that downloads needs it."""
    folder, checksums = published
    monkeypatch.setattr(remote, "FIRST_PAUSE", 0.0001)
    with FileServer(folder) as server:
        for library in (datasets, torchvision.datasets):
            for name, attributes in checksums.items():
                kind = getattr(library, name)
                if "MNIST" in name:
                    monkeypatch.setattr(kind, "mirrors", [f"{server.url}/{name}/"])
                else:
                    monkeypatch.setattr(kind, "url", f"{server.url}/{kind.filename}")
                for attribute, value in attributes.items():
                    monkeypatch.setattr(kind, attribute, value)
        yield server
