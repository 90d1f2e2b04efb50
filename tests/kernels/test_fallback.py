"""A native decoder is checked before it is used, and falling back to Pillow can be seen."""

import pytest
import torch
from helpers import photo
from PIL import Image

from feedline.data import DataLoader
from feedline.kernels import foreign, jpeg, png
from feedline.vision.datasets import ImageFolder
from feedline.vision.transforms import PILToTensor

pytestmark = pytest.mark.skipif(not (jpeg.AVAILABLE and png.AVAILABLE), reason="a wheel hides its library")


@pytest.fixture(autouse=True)
def first_use():
    """Each test makes the check anew, and leaves no verdict behind."""
    jpeg._has_known_layout.cache_clear()
    foreign.fall_back.cache_clear()
    yield
    jpeg._has_known_layout.cache_clear()
    foreign.fall_back.cache_clear()


def explained(folder, name):
    """What a loader says of itself, once it has given Pillow's pixels for one file in two epochs."""
    (folder / "a").mkdir()
    photo(20, 30).save(folder / "a" / name)
    loader = DataLoader(ImageFolder(folder, PILToTensor()), cache=False)
    for _ in range(2):
        ((images, _),) = loader
        assert torch.equal(images[0], PILToTensor()(Image.open(folder / "a" / name)))
    return str(loader.explain())


def test_the_installed_libraries_pass_without_a_word(tmp_path, caplog):
    assert "Pillow" not in explained(tmp_path, "x.jpg")
    assert not caplog.records


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("_WIDTH", 52),
        ("_HEIGHT", 48),
        ("_COMPONENTS", 64),
        ("_CLIENT_DATA", 16),
        ("_ON_WARNING", 1),
        ("INTERFACE", (jpeg.INTERFACE[0], jpeg.INTERFACE[1] - 8)),
        ("AVAILABLE", False),
    ],
)
def test_jpegs_go_to_pillow_visibly_if_libjpeg_is_not_as_expected(tmp_path, monkeypatch, caplog, name, wrong):
    monkeypatch.setattr(jpeg, name, wrong)
    monkeypatch.setattr(jpeg, "decode_jpegs", None)
    assert "JPEG files are decoded by Pillow" in explained(tmp_path, "x.jpg")
    (record,) = caplog.records
    assert record.name == "feedline" and "JPEG files are decoded by Pillow" in record.message


def test_pngs_go_to_pillow_visibly_without_libdeflate(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(png, "AVAILABLE", False)
    monkeypatch.setattr(png, "decode_pngs", None)
    assert "PNG files are decoded by Pillow" in explained(tmp_path, "x.png")
    assert len(caplog.records) == 1
