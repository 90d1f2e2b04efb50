"""Uncompressed files and WebP, read without Pillow's copies."""

import io
import random
import warnings

import numpy as np
import pytest
from helpers import photo
from PIL import Image

from feedline.kernels.decode import decode, open_image, to_pixels
from feedline.kernels.direct import direct_pixels
from feedline.vision import datasets, transforms

TURNED = Image.Exif()
TURNED[0x0112] = 6
DIRECT = [
    *[(mode, format, {}) for mode in ("L", "RGB") for format in ("BMP", "PPM", "TIFF")],
    ("RGBA", "BMP", {}),
    ("RGBA", "TIFF", {}),
    ("RGB", "TIFF", {"tiffinfo": {278: 5}}),  # Five rows to a strip.
    *[(mode, "WEBP", {"lossless": lossless}) for mode in ("RGB", "RGBA") for lossless in (False, True)],
]
OTHERS = [
    ("P", "BMP", {}),
    ("CMYK", "TIFF", {}),
    ("I;16", "TIFF", {}),
    ("RGB", "TIFF", {"compression": "tiff_lzw"}),
    ("RGB", "TIFF", {"exif": TURNED}),
    ("RGB", "WEBP", {"exif": TURNED}),
    ("RGB", "WEBP", {"save_all": True, "append_images": [photo(23, 37, 1)]}),
]


def saved(mode, format, options):
    image = photo(23, 37).convert(mode)
    if mode == "RGBA":
        image.putalpha(photo(23, 37, 2).convert("L"))
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


@pytest.mark.parametrize("case", DIRECT + OTHERS, ids=lambda case: f"{case[0]}-{case[1]}-{'-'.join(case[2])}")
def test_the_pixels_are_pillows(case, tmp_path):
    data = saved(*case)
    assert (direct_pixels(Image.open(io.BytesIO(data)), data) is not None) == (case in DIRECT)
    expected = to_pixels(open_image(data, exif=True))
    np.testing.assert_array_equal(decode(data, exif=True), expected)

    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "0.bmp").write_bytes(data)
    Image.fromarray(expected.transpose(1, 2, 0).squeeze()).save(tmp_path / "a" / "1.png")
    for step in (
        transforms.Resize((16, 20)),
        transforms.RandomHorizontalFlip(1),
        transforms.Pad(2),
        transforms.ColorJitter(saturation=(2, 2)),
        transforms.Grayscale(),
        None,
    ):
        chain = transforms.Compose([step, transforms.ToTensor()])
        folder = datasets.ImageFolder(tmp_path, chain)
        assert folder[0][0].equal(folder[1][0])


def outcome(read):
    try:
        with warnings.catch_warnings(action="ignore"):
            return read().tolist()
    except Exception as error:
        return type(error)


@pytest.mark.parametrize("case", DIRECT, ids=lambda case: f"{case[0]}-{case[1]}-{'-'.join(case[2])}")
def test_a_damaged_file_gives_what_pillow_gives(case, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10_000)
    whole, rng = saved(*case), random.Random(0)
    for _ in range(150):
        data = bytearray(whole[: rng.choice([len(whole), rng.randrange(len(whole))]) or 1])
        data[rng.randrange(min(len(data), 160))] = rng.choice([0, 1, 2, 8, 255, rng.randrange(256)])
        data = bytes(data)
        expected = outcome(lambda: to_pixels(open_image(data, exif=True)))  # noqa: B023
        assert outcome(lambda: decode(data, exif=True)) == expected  # noqa: B023
