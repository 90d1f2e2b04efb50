"""The device path against the CPU's. Without a GPU it runs on "cpu", with the kernel in Triton's interpreter."""

import gc
import io
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
import torchvision
from helpers import assert_same, photo, run_script
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from feedline import DataLoader, load_dataset
from feedline.core.destination import Unnormalized
from feedline.data import ConcatDataset, Subset, TensorDataset
from feedline.execution.device import map_leaves
from feedline.kernels import gpu, gpu_decode
from feedline.vision import transforms as t
from feedline.vision.datasets import CIFAR10, MNIST, ImageFolder

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOATS = [t.ToTensor(), t.Normalize([0.5, 0.4, 0.3], [0.5, 1, 2])]
ONE_LEVEL = 2.01 / 255


def on_host(batches):
    return [map_leaves(lambda leaf: leaf.cpu(), batch) for batch in batches]


def compare(dataset, atol=ONE_LEVEL, epochs=1, size=8, **options):
    """Returns the loader on the device."""
    ours = DataLoader(dataset, size, True, seed=0, device=DEVICE, **options)
    plain = DataLoader(dataset, size, True, seed=0, on_error=ours.on_error)
    for _ in range(epochs):
        assert_same(on_host(ours), list(plain), atol)
    return ours


@pytest.fixture
def launches(monkeypatch):
    """The sizes of the batches that the kernel has rendered."""
    sizes, render = [], gpu.render
    monkeypatch.setattr(gpu, "render", lambda *args: sizes.append(len(args[-1])) or render(*args))
    return sizes


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """The interpreter takes time for each tap of the filter."""
    (root := tmp_path_factory.mktemp("small") / "a").mkdir()
    for number in range(6):
        photo(12 + 2 * number, 22 - number, number).convert("RGB" if number else "L").save(root / f"{number}.png")
    return root.parent


sides = st.integers(5, 24)
filters = st.sampled_from([t.InterpolationMode.BILINEAR, t.InterpolationMode.BICUBIC])
moves = st.sampled_from([t.RandomHorizontalFlip(), t.RandomVerticalFlip()])
resizes = st.builds(t.RandomResizedCrop, st.tuples(sides, sides), interpolation=filters)
resizes |= st.builds(t.Resize, sides, filters)
crops = st.builds(t.CenterCrop, sides) | st.builds(t.RandomCrop, sides, st.integers(0, 3), st.just(True), st.just(7))


@settings(max_examples=25)
@given(st.lists(moves, min_size=1, max_size=2), st.booleans(), resizes, st.lists(moves | crops, max_size=2), crops)
def test_any_chain_gives_the_cpus_crops_and_pixels(small, before, cuts, resize, after, last):
    chain = t.Compose([*before, *[t.RandomCrop(11)] * cuts, resize, *after, last, t.PILToTensor()])
    compare(Subset(ImageFolder(small, chain), [0, 5]), atol=1, device_cache=1 << 20)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_cache_fills_once_and_notices_a_changed_file(folder, tmp_path, monkeypatch, launches, workers):
    root = shutil.copytree(folder / "ant", tmp_path / "ant").parent
    monkeypatch.setattr("time.time_ns", lambda: 2**62)  # A file that has only just been written is not cached.
    dataset = ImageFolder(root, t.Compose([t.Resize(20), t.RandomResizedCrop(9), *FLOATS]))
    loader = compare(dataset, epochs=2, size=4, device_cache=1 << 20, num_workers=workers)
    used = loader._resources.planning.destination.used
    assert (sum(launches), 8 * 1200 < used < 8 * 3000, "rendered on" in loader.explain()) == (16, True, True)
    photo(20, 20).point(lambda _: 0).save(root / "ant" / "0.jpg")
    assert any(image[1].max() < 0 for batch in loader for image in batch[0])
    assert loader._resources.planning.destination.used == used + 1200


def test_a_full_cache_changes_no_pixel(small):
    dataset = ImageFolder(small, t.Compose([t.RandomResizedCrop(14), *FLOATS]))
    full, roomy = (DataLoader(dataset, 2, seed=0, device=DEVICE, device_cache=size) for size in (2500, 1 << 20))
    assert_same([*full, *full], [*roomy, *roomy])
    assert 0 < full._resources.planning.destination.used <= 2500


def test_the_kernel_compiles_for_an_h100(tmp_path):
    """The interpreter takes code that the compiler refuses."""
    code = """
        import triton
        from triton.backends.compiler import GPUTarget
        from feedline.kernels.gpu import _render
        for cubic, out in ((False, "*fp32"), (True, "*u8")):
            constants = {"CHANNELS": 3, "CUBIC": cubic, "FLOATS": out == "*fp32", "BLOCK": 256}
            kinds = dict(zip(_render.arg_names, ["*i64", "*fp32", "*fp32", out, "i32", "i32", *["constexpr"] * 4]))
            source = triton.compiler.ASTSource(_render, kinds, constants)
            print(len(triton.compile(source, GPUTarget("cuda", 90, 32)).kernel))
    """
    sizes = run_script(tmp_path, code, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    assert [int(size) > 1000 for size in sizes.split()] == [True, True]


def test_a_large_image_stays_within_cudas_grid(monkeypatch):
    """The interpreter takes any grid. CUDA's has a long first axis and two short ones."""
    kernel = mock.MagicMock()
    monkeypatch.setattr(gpu, "_render", kernel)
    gpu.render(None, None, None, False, torch.empty(2, 3, 4096, 4096, device="meta"))
    (grid,) = kernel.__getitem__.call_args.args
    assert all(blocks <= most for blocks, most in zip(grid, (2**31 - 1, 65535, 65535), strict=False))


def jpeg(image, orientation=1, **options):
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[0x112] = orientation
    image.save(buffer, "JPEG", exif=exif, quality=95, subsampling=0, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("options", [{}, {"device_cache": 1 << 20}])
def test_the_decoder_turns_photos_and_leaves_the_rest_to_the_cpu(tmp_path, monkeypatch, options):
    (tmp_path / "a").mkdir()
    files = [jpeg(photo(24, 40, n), n) for n in range(1, 9)] + [jpeg(photo(24, 40).convert("L"))]
    files += [jpeg(photo(24, 40).convert("CMYK")), jpeg(photo(24, 40), progressive=True), files[0][:-300], b""]
    for number, data in enumerate(files):
        (tmp_path / "a" / f"{number:02}.jpg").write_bytes(data)
    photo(24, 40).save(tmp_path / "a" / "last.png")
    decoded, decode = [], gpu_decode.decode
    monkeypatch.setattr(gpu_decode, "decode", lambda *args: decoded.append(decode(*args)) or decoded[-1])
    dataset = ImageFolder(tmp_path, t.Compose([t.RandomResizedCrop(10), t.RandomHorizontalFlip(), t.PILToTensor()]))
    good = Subset(dataset, [*range(11), 13])
    compare(good, atol=1 if DEVICE == "cpu" else 6, device_decode=True, **options)
    assert sum(result is not None for results in decoded for result in results) == 9
    with pytest.raises(OSError, match=r"truncated.*11\.jpg"):
        list(DataLoader(Subset(dataset, [0, 11]), 2, device=DEVICE, device_decode=True, **options))
    assert len(compare(dataset, 6, device_decode=0.5, on_error="skip", **options).skipped) == 2


def test_an_image_that_is_too_small_is_named(folder):
    dataset = ImageFolder(folder, t.Compose([t.RandomCrop(41), *FLOATS]))
    with pytest.raises(ValueError, match=r"40x100 is too small.*0\.jpg"):
        list(DataLoader(dataset, device=DEVICE, batch_size=2, device_cache=1 << 20))


@pytest.mark.parametrize("kind", [MNIST, CIFAR10])
def test_images_in_an_array_and_tensors_live_on_the_device(kind, launches):
    dataset = object.__new__(kind)
    dataset.data = np.random.randint(0, 256, (6, 9, 8) if kind is MNIST else (6, 9, 8, 3), np.uint8)
    dataset.targets, dataset.target_transform = list(range(6)), None
    dataset.transform = t.Compose([t.RandomCrop(8, padding=2), t.RandomHorizontalFlip(), t.ToTensor()])
    tensors = TensorDataset(torch.randn(50, 3), torch.arange(50))
    for source, data in ((dataset, dataset.data), (tensors, tensors.tensors[1])):
        loader = compare(source, 1e-6, device_cache=2000)
        assert loader._resources.planning.destination.used >= data.nbytes
        data[:] = 0
        assert not any(batch[source is tensors].any() for batch in loader)
    assert launches == [6, 6]
    compare(tensors, 0, device_cache=100)


@pytest.mark.parametrize(
    "steps",
    [
        [t.RandomResizedCrop(8), t.ColorJitter(0.4, 0.4), *FLOATS],
        [t.RandomResizedCrop(8), torchvision.transforms.RandAugment(), t.RandomHorizontalFlip(), *FLOATS],
    ],
)
@pytest.mark.parametrize("workers", [0, 2])
def test_steps_that_the_kernel_lacks_run_on_the_cpu_and_bytes_cross(folder, monkeypatch, launches, steps, workers):
    sent, finished = [], Unnormalized.finished
    monkeypatch.setattr(Unnormalized, "finished", lambda self: sent.append(self.pixels.dtype) or finished(self))
    compare(ConcatDataset([ImageFolder(folder, t.Compose(steps))] * 2), 1e-6, device_cache=1, num_workers=workers)
    assert (sent, launches) == ([torch.uint8] * 6, [])


def test_other_chains_and_sources_still_arrive(folder):
    erasing = t.Compose([t.Resize((8, 8)), *FLOATS, t.RandomErasing(1)])
    compare(ImageFolder(folder, erasing), 0, device_cache=1)
    chain = {"image": t.Compose([t.Resize(8), t.RandomCrop(5), *FLOATS])}
    compare(load_dataset(folder, split="train").take(4).with_transform(chain), device_cache=1 << 20)
    stream = load_dataset(folder, split="train", streaming=True).with_transform(chain)
    batch = next(iter(DataLoader(stream, 5, device="meta", num_workers=2)))
    assert [(v.device.type, v.shape, v.dtype) for v in batch.values()] == [
        ("meta", (5, 3, 5, 5), torch.float32),
        ("meta", (5,), torch.int64),
    ]


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
@pytest.mark.parametrize("options", [{}, {"executor": "processes"}, {"device_cache": 1 << 26}])
def test_batches_that_are_kept_under_a_busy_gpu_match_the_cpus(folder, options):
    dataset = ConcatDataset([ImageFolder(folder, t.Compose([t.RandomResizedCrop(128), *FLOATS]))] * 100)
    kept, load = [], torch.randn(4096, 4096, device=DEVICE)
    with torch.cuda.stream(torch.cuda.Stream()):
        for images, labels in DataLoader(dataset, 16, True, num_workers=4, seed=0, device=DEVICE, **options):
            load @ load  # The copy below waits behind this, after the loop has let go of the batch.
            kept.append([images.clone(), labels.clone()])
    torch.cuda.synchronize()
    gc.collect()
    assert_same(on_host(kept), list(DataLoader(dataset, 16, True, seed=0)), ONE_LEVEL)
