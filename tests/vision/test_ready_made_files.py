import os
import pickle
import struct

import numpy as np
import pytest
import torchvision
from helpers import assert_same

from feedline.vision.datasets import CIFAR10, MNIST

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 3072), np.uint8)
GOOD = pickle.dumps({"data": PIXELS, "labels": [1, 0]})


def idx(*shape, held, kind=8):
    return struct.pack(f">HBB{len(shape)}I", 0, kind, len(shape), *shape) + bytes(held)


def open_mnist(root, images):
    (raw := root / "MNIST" / "raw").mkdir(parents=True)
    (raw / "t10k-images-idx3-ubyte").write_bytes(images)
    (raw / "t10k-labels-idx1-ubyte").write_bytes(idx(2, held=2))
    return MNIST(root, train=False)


def test_one_split_can_stand_alone_with_images_of_any_size(tmp_path):
    assert open_mnist(tmp_path, idx(2, 5, 7, held=70))[1][0].size == (7, 5)


BAD_IDX = {
    "empty": (b"", "ends inside its header"),
    "half a header": (idx(2, 28, 28, held=0)[:9], "ends inside its header"),
    "short": (idx(2, 28, 28, held=1000), "1,568 bytes, and it holds 1,000"),
    "long": (idx(2, 28, 28, held=1569), "1,568 bytes, and it holds 1,569"),
    "huge": (idx(*[2**32 - 1] * 3, held=10), "4294967295.*holds 10"),
    "huge, and 0 in 64 bits": (idx(2**31, 2**31, 4, held=0), "holds 0"),
    "huge but empty": (idx(0, 2**32 - 1, 2**32 - 1, held=0), "holds 0"),
    "floats": (idx(2, 1, 1, held=8, kind=13), "not an idx file of unsigned bytes"),
    "a web page": (b"<html>Not found</html>", "<htm.*not an idx file"),
    "labels": (idx(2, held=2), r"shape \(2,\)"),
    "another count": (idx(3, 1, 1, held=3), "3 images, but .*labels-idx1-ubyte has 2 labels"),
}


@pytest.mark.parametrize("case", BAD_IDX)
def test_a_bad_idx_file_is_named_with_the_cause(tmp_path, case):
    data, cause = BAD_IDX[case]
    with pytest.raises(RuntimeError, match=f"t10k-images-idx3-ubyte.*{cause}"):
        open_mnist(tmp_path, data)


def open_cifar(root, batch, base=CIFAR10, meta=None):
    """Without checksums, which would otherwise refuse these files before they are read."""
    (folder := root / base.base_folder).mkdir(exist_ok=True)
    (folder / "batch").write_bytes(batch)
    (folder / "batches.meta").write_bytes(meta or pickle.dumps({"label_names": ["a", "b"]}))
    unchecked = {"train_list": [["batch", None]], "test_list": [], "meta": base.meta | {"md5": None}}
    return type("Unchecked", (base,), unchecked)(root)


# As Python 2 wrote the published files: with byte strings, and NumPy's old module name.
PYTHON_2 = b"".join(
    [
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R",
        b"(K\x01K\x02M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R",
        b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T",
        struct.pack("<I", PIXELS.size) + PIXELS.tobytes(),
        b"tbU\x06labels](K\x01K\x00eu.",
    ]
)
PICKLES = {"Python 2": PYTHON_2} | {
    f"protocol {protocol}, {order}": pickle.dumps({"data": np.array(PIXELS, order=order), "labels": labels}, protocol)
    for protocol in (0, 2, 4, 5)
    for order, labels in (("C", np.array([1, 0], ">i4")), ("F", list(np.array([1, 0]))))
}


@pytest.mark.parametrize("case", PICKLES)
@pytest.mark.filterwarnings("ignore:.*(numpy.core|align should be)")
def test_every_form_of_pickle_is_read_as_torchvision_reads_it(tmp_path, case):
    dataset = open_cifar(tmp_path, PICKLES[case])
    reference = open_cifar(tmp_path, PICKLES[case], torchvision.datasets.CIFAR10)
    assert_same(dataset.data, reference.data)
    assert dataset.targets == reference.targets == [1, 0]
    assert dataset.data.flags.writeable


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("where", ["batch", "meta"])
def test_a_cifar_file_cannot_run_code(tmp_path, where):
    marker = tmp_path / "ran.npy"
    for call in (Call(os.mkdir, str(marker)), Call(np.save, str(marker), 1), Call(exec, f"open('{marker}', 'w')")):
        with pytest.raises(RuntimeError, match=f"{where}: .*asks to run"):
            open_cifar(tmp_path, **{"batch": GOOD, where: pickle.dumps({"data": call})})
        assert not marker.exists()


BAD_BATCHES = {
    "cut": (GOOD[:4000], "truncated"),
    "empty": (b"", "EOFError"),
    "a list": (pickle.dumps([1]), "not a pickled dict"),
    "objects": (pickle.dumps({"data": np.array([None])}), "'O8', not of integers"),
    "pointers": (pickle.dumps({"data": Call(np.ndarray, (1,), "O", b"\1" * 8)}), "not a pickled dict"),
    "huge": (PYTHON_2.replace(b"K\x02M\x00\x0c", b"J\xff\xff\xff\x7fM\x00\x0c"), "2147483647"),
    "narrow": (pickle.dumps({"data": PIXELS[:, :9], "labels": [1, 0]}), "3,072 bytes"),
    "few labels": (pickle.dumps({"data": PIXELS, "labels": [1]}), "each of its 2 images"),
    "no labels": (pickle.dumps({"data": PIXELS}), "integer label"),
}


@pytest.mark.parametrize("case", BAD_BATCHES)
def test_a_bad_cifar_file_is_named_with_the_cause(tmp_path, case):
    data, cause = BAD_BATCHES[case]
    with pytest.raises(RuntimeError, match=f"batches-py/batch: .*{cause}"):
        open_cifar(tmp_path, data)


def test_a_changed_pixel_fails_the_checksum(mirror, tmp_path):
    CIFAR10(tmp_path, download=True)
    path = tmp_path / CIFAR10.base_folder / "test_batch"
    data = bytearray(path.read_bytes())
    data[data.index(b"A", 1000)] = ord("B")
    path.write_bytes(data)
    with pytest.raises(RuntimeError, match=r"test_batch: .*checksum"):
        CIFAR10(tmp_path, train=False)
