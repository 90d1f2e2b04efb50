"""Every decode path against Pillow."""

import io
import struct
import zlib

import numpy as np
import pytest
import torch
from helpers import assert_same, photo
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from feedline.core.keys import RandomKey
from feedline.data import DataLoader
from feedline.imaging import renderer
from feedline.imaging.program import fuse
from feedline.imaging.steps import read
from feedline.kernels import files, jpeg, png
from feedline.kernels.decode import open_image, to_pixels
from feedline.vision import transforms as t
from feedline.vision.datasets import ImageFolder


def encode(image, format, orientation=None, **options):
    file, exif = io.BytesIO(), Image.Exif()
    if orientation:
        exif[0x112] = orientation
        options["exif"] = exif
    image.save(file, format, **options)
    return file.getvalue()


def render(data, chain=(), seed=0, decoded=None):
    program = fuse(tuple(map(read, [*chain, t.PILToTensor()])), "pil", 3)
    sheet, memory = renderer.Renderer(program, RandomKey(seed, range(1))), np.frombuffer(data, np.uint8)
    if decoded is None:
        sheet.render_encoded(0, np.array([[memory.ctypes.data, len(memory)]]), True)
    else:
        sheet.render_pixels(0, decoded)
    return sheet.finish().rows()[0]


def public_files(folder, pattern, least):
    """A loop over these cannot pass merely because the folder is empty."""
    paths = sorted(folder.glob(pattern))
    assert len(paths) >= least, f"{folder} has only {len(paths)} files like {pattern}"
    return paths


@pytest.fixture
def no_pillow(monkeypatch):
    monkeypatch.setattr(renderer, "decode", None)


@pytest.fixture(params=["kernels", "portable"])
def every_path(request, monkeypatch):
    if request.param == "portable":
        for module, name in ((jpeg, "AVAILABLE"), (png, "AVAILABLE"), (files, "NATIVE")):
            monkeypatch.setattr(module, name, False)


def load(folder, name, data, **options):
    """The file as a batch gives it, checked against the cached batch and against indexing."""
    (folder / "a").mkdir(exist_ok=True)
    (folder / "a" / name).write_bytes(data)
    dataset = ImageFolder(folder, t.PILToTensor(), is_valid_file=lambda path: path.endswith(name), **options)
    loader = DataLoader(dataset)
    first, second = (next(iter(loader))[0][0] for _ in range(2))
    assert_same([second, dataset[0][0], t.PILToTensor()(dataset.loader(dataset.samples[0][0]))], [first] * 3)
    return first


def upright(data):
    return t.PILToTensor()(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))


chains = st.sampled_from(
    [
        [],
        [t.RandomResizedCrop(16, scale=(0.001, 1))],
        [t.RandomCrop(1)],
        [t.RandomHorizontalFlip(), t.RandomCrop((3, 1), pad_if_needed=True)],
        [t.RandomVerticalFlip(), t.RandomResizedCrop(9)],
        *[[t.Resize((30, 30), method), t.RandomCrop(7)] for method in range(6)],
    ]
)
jpeg_options = st.fixed_dictionaries(
    {
        "subsampling": st.sampled_from([0, 1, 2]),
        "progressive": st.booleans(),
        "restart_marker_blocks": st.sampled_from([0, 3]),
        "orientation": st.integers(0, 8),
    }
)


@pytest.mark.parametrize("round", range(8))
@given(
    st.integers(1, 200), st.integers(1, 200), st.sampled_from(["RGB", "L"]), jpeg_options, chains, st.integers(0, 99)
)
def test_decoding_only_the_crop_gives_pillows_pixels(no_pillow, round, height, width, mode, options, chain, seed):
    data = encode(photo(height + round, width + 3 * round, seed).convert(mode), "JPEG", **options)
    seed += 100 * round
    assert_same(render(data, chain, seed), render(b"", chain, seed, upright(data).numpy()))


def test_real_photos_decode_to_pillows_pixels(public_data, no_pillow):
    chain = [t.RandomResizedCrop(64)]
    for seed, path in enumerate(public_files(public_data / "imagenet-sample", "*.JPEG", 200)):
        data = path.read_bytes()
        assert_same(render(data, chain, seed), render(b"", chain, seed, upright(data).numpy()))


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png_file(height, width, colour, rows, *chunks, piece=1 << 20):
    stream = zlib.compress(rows)
    pieces = [chunk(b"IDAT", stream[start : start + piece]) for start in range(0, len(stream), piece)]
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, colour, 0, 0, 0))
    return b"".join([b"\x89PNG\r\n\x1a\n", header, *chunks, *pieces, chunk(b"IEND", b"")])


@given(
    st.integers(1, 40),
    st.integers(1, 40),
    st.sampled_from([(0, 1), (2, 3), (3, 1), (4, 2), (6, 4)]),
    st.integers(1, 99),
)
def test_every_png_filter_and_colour_type_gives_pillows_pixels(no_pillow, height, width, kind, piece):
    rows = np.random.randint(0, 256, (height, width * kind[1] + 1), np.uint8)
    rows[:, 0] %= 5
    palette = [chunk(b"PLTE", np.random.bytes(3 * piece))] if kind[0] == 3 else []
    data = png_file(height, width, kind[0], rows.tobytes(), *palette, piece=piece)
    assert_same(render(data), upright(data))


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_damaged_files_give_pillows_pixels_or_its_error(format):
    rng, chain = np.random.default_rng(0), [t.RandomCrop(1, pad_if_needed=True), t.Pad(1)]
    errors, exif = 0, encode(photo(1, 1), "JPEG", 6)[20:56]
    for trial in range(1500):
        options = {"progressive": trial % 3 == 0, "orientation": 6} if format == "JPEG" else {}
        data = bytearray(
            encode(photo(40, 30, trial % 5).convert("P" if format == "PNG" and trial % 2 else "RGB"), format, **options)
        )
        if trial % 10 == 0:
            data = data[: rng.integers(1, len(data))]
        for place in rng.integers(0, len(data), rng.integers(0, 3)):
            data[place] = rng.choice([0, 255, rng.integers(256)])
        try:
            expected = render(b"", chain, trial, to_pixels(open_image(bytes(data), True)))
        except Exception as error:
            errors += 1
            with pytest.raises(type(error)):
                render(data, chain, trial)
        else:
            result = render(data, chain, trial)
            if format == "PNG" or data[20:56] == exif:  # There is no right way to read damaged metadata.
                assert_same(result, expected)
    assert 100 < errors < 1400


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_exif_orientation_is_applied_unless_switched_off(tmp_path, every_path, format):
    stored = np.zeros((16, 32), np.uint8)
    stored[:, :16] = 255
    data = encode(Image.fromarray(stored), format, orientation=6, quality=100)
    assert_same(load(tmp_path, "x.jpg", data) > 127, torch.from_numpy(stored.T > 0).expand(3, 32, 16))
    assert_same(load(tmp_path, "x.jpg", data, exif=False) > 127, torch.from_numpy(stored > 0).expand(3, 16, 32))


def test_one_photo_in_all_eight_orientations(tmp_path, public_data, every_path):
    for path in public_files(public_data / "exif", "*.jpg", 8):
        image = load(tmp_path, path.name, path.read_bytes())
        assert image.shape == (3, 1200, 1800)
        assert torch.equal(image, upright(path.read_bytes()))


@pytest.mark.filterwarnings("ignore:Palette images")
def test_pngsuite(tmp_path, public_data, every_path):
    for path in public_files(public_data / "pngsuite", "*.png", 53):
        expected = upright(path.read_bytes())
        if Image.open(path).mode == "I;16":
            expected = torch.from_numpy(np.rint(np.asarray(Image.open(path)) / 257).astype(np.uint8)).expand(3, -1, -1)
        assert_same(load(tmp_path, path.name, path.read_bytes()), expected, atol=int(Image.open(path).mode == "I;16"))


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_16_bits_are_scaled(tmp_path, format):
    data = encode(Image.fromarray(np.array([[0, 257, 32896, 65535]], np.uint16)), format)
    assert load(tmp_path, "x.png", data).tolist() == [[[0, 1, 128, 255]]] * 3


def test_mixed_modes_and_wrong_extensions_make_one_rgb_batch(tmp_path, every_path):
    kinds = [
        ("CMYK", "JPEG"),
        ("L", "JPEG"),
        ("P", "PNG"),
        ("RGB", "PNG"),
        ("RGBA", "WEBP"),
        ("1", "BMP"),
        ("P", "GIF"),
        ("RGB", "JPEG"),
    ]
    encoded = [encode(photo(20, 30).convert(mode), format) for mode, format in kinds]
    (tmp_path / "a").mkdir()
    for number, data in enumerate(encoded):
        (tmp_path / "a" / f"{number}.JPEG").write_bytes(data)
    images, _ = next(iter(DataLoader(ImageFolder(tmp_path, t.PILToTensor()), len(kinds))))
    assert_same(images, torch.stack([upright(data) for data in encoded]))


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_files_larger_than_the_staging_buffer(tmp_path, format):
    data = encode(photo(1500, 1400), format, quality=100, compress_level=1)
    assert len(data) > renderer.STAGING_BYTES
    assert torch.equal(load(tmp_path, "x.png", data), upright(data))


def test_data_after_the_end_of_a_jpeg_is_ignored(no_pillow):
    data = encode(photo(30, 30), "JPEG")
    assert_same(render(data + b"a phone's trailer"), upright(data))


def huge_jpeg():
    data = bytearray(encode(photo(8, 8), "JPEG"))
    frame = data.index(b"\xff\xc0")
    data[frame + 5 : frame + 9] = struct.pack(">HH", 60000, 60000)
    return bytes(data)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (encode(photo(200, 200), "JPEG")[:-300], "truncated"),
        (encode(photo(200, 200), "PNG")[:-300], "truncated"),
        (b"", "empty"),
        (b"<html>404</html>", "not an image"),
        (huge_jpeg(), "exceeds limit"),
        (png_file(100_000, 100_000, 2, b"\0" * 100), "exceeds limit"),
        (encode(photo(8, 8), "EPS"), "PostScript"),
        (encode(Image.fromarray(np.full((2, 2), 0.5, np.float32)), "TIFF"), "32-bit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("cache", [False, "auto"])
def test_a_bad_file_is_named_even_if_the_crop_misses_the_damage(tmp_path, every_path, cache, data, message):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "bad.jpg").write_bytes(data)
    dataset = ImageFolder(tmp_path, t.Compose([t.Pad((0, 0, 0, -150)), t.ToTensor()]))
    with pytest.raises(Exception, match=rf"{message}.*a/bad\.jpg"):
        list(DataLoader(dataset, cache=cache))
