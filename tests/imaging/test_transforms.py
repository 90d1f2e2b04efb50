"""Our transforms against torchvision's: alone, on any kind of image, and fused."""

import pickle

import numpy as np
import pytest
import torch
from helpers import assert_same, photo
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms as tv
from torchvision.transforms import v2

from feedline.imaging.program import fuse
from feedline.imaging.steps import flatten, read
from feedline.vision import transforms as ours

MODES = ["constant", "edge", "reflect", "symmetric"]
FIXED = [
    ("Resize", (20,), {}),
    ("Resize", ((50, 17),), {}),
    ("Resize", ([30],), {"max_size": 33}),
    ("Resize", (25, tv.InterpolationMode.NEAREST), {}),
    ("Resize", (25, Image.BICUBIC), {}),
    ("Resize", (25,), {"antialias": False}),
    ("CenterCrop", (21,), {}),
    ("CenterCrop", ((50, 20),), {}),
    ("RandomCrop", ((41, 53),), {"padding": (3, 2)}),
    ("RandomHorizontalFlip", (1,), {}),
    ("RandomVerticalFlip", (1,), {}),
    ("RandomHorizontalFlip", (0,), {}),
    ("Pad", (3, 1), {}),
    ("Pad", ((-2, 3, 1, -4),), {}),
    *[("Pad", ((1, 2, 3, 4),), {"padding_mode": mode}) for mode in MODES],
]
COLOUR = [
    ("Grayscale", (), {}),
    ("Grayscale", (3,), {}),
    ("ColorJitter", (), {"brightness": (1.3, 1.3)}),
    ("ColorJitter", (), {"contrast": (0.6, 0.6)}),
    ("ColorJitter", (), {"saturation": (1.7, 1.7)}),
    ("ColorJitter", (), {"hue": (-0.2, -0.2)}),
]


def both(name, args, kwargs):
    return getattr(ours, name)(*args, **kwargs), getattr(tv, name)(*args, **kwargs)


@pytest.mark.filterwarnings("ignore:Anti-alias")
@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA", "P", "I", "F", "1"])
@pytest.mark.parametrize("case", FIXED + COLOUR, ids=str)
def test_pil_images_equal_torchvisions(case, mode):
    if case[0] == "ColorJitter" and mode not in ("RGB", "L", "RGBA"):
        pytest.skip("Pillow cannot blend this mode")
    mine, theirs = both(*case)
    image = photo(37, 47).convert(mode)
    assert_same(mine(image), theirs(image))
    assert_same(ours.Compose([mine])(image), theirs(image))
    assert_same(ours.Compose([mine, ours.ToTensor()])(image), tv.ToTensor()(theirs(image)))


@pytest.mark.parametrize("shape", [(3, 37, 47), (1, 37, 47), (2, 3, 37, 47)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.float64])
@pytest.mark.parametrize("case", FIXED + COLOUR, ids=str)
def test_tensors_match_torchvisions(case, dtype, shape):
    if case[:2] == ("Grayscale", (3,)) and shape[0] == 1:
        pytest.skip("torchvision v1 returns one channel here")
    mine, theirs = both(*case)
    image = tv.ConvertImageDtype(dtype)(tv.PILToTensor()(photo(37, 47)))[: shape[-3]].expand(shape).clone()
    before = image.clone()
    assert_same(mine(image), theirs(image), atol=1 if dtype is torch.uint8 else 1e-5)
    assert torch.equal(image, before)


@given(st.tuples(*[st.integers(1, 150)] * 4), st.integers(0, 5), st.sampled_from(["L", "RGB"]))
def test_the_resize_kernel_gives_pillows_pixels(sizes, method, mode):
    image = Image.fromarray(np.random.randint(0, 2, (*sizes[:2], 3), np.uint8) * 255).convert(mode)
    assert_same(ours.Compose([ours.Resize(sizes[2:], int(method))])(image), image.resize(sizes[:1:-1], method))


@pytest.mark.parametrize("hue", [-0.5, 0.001, 0.13])
def test_the_hue_kernel_gives_pillows_pixels_for_every_colour(hue):
    colours = np.arange(2**24, dtype="<u4").view(np.uint8).reshape(4096, 4096, 4)[..., :3]
    image = Image.fromarray(colours)
    result = ours.Compose([ours.ColorJitter(hue=(hue, hue))])(image)
    assert result.tobytes() == tv.functional.adjust_hue(image, hue).tobytes()


def test_scaling_and_normalising_round_as_torch_does():
    image = Image.fromarray(np.arange(256, dtype=np.uint8).reshape(8, 32)).convert("RGB")
    for mean, std in [([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), ([0.5], [0.5]), ([0.1307], [0.3081])]:
        mine, theirs = (t.Compose([t.ToTensor(), t.Normalize(mean, std)]) for t in (ours, tv))
        assert_same(mine(image), theirs(image))


sizes = st.tuples(st.integers(1, 60), st.integers(1, 60))
fills = st.sampled_from([0, 77, (5, 6, 7)])
on_pil = st.one_of(
    st.builds(ours.Resize, st.integers(8, 50) | sizes, st.sampled_from(list(ours.InterpolationMode))),
    st.builds(ours.CenterCrop, sizes),
    st.builds(ours.RandomCrop, sizes, st.none() | st.integers(0, 70), st.just(True), fills, st.sampled_from(MODES)),
    st.builds(ours.RandomResizedCrop, sizes),
    st.builds(ours.RandomHorizontalFlip),
    st.builds(ours.RandomVerticalFlip),
    st.builds(ours.Pad, st.tuples(*[st.integers(0, 40)] * 4), fills, st.sampled_from(MODES)),
    st.builds(ours.Grayscale, st.just(3)),
    st.builds(ours.ColorJitter, *[st.sampled_from([0, 0.4])] * 4),
    st.just(ours.Lambda(lambda image: image.rotate(90))),
)
on_floats = st.one_of(
    st.builds(ours.Normalize, st.sampled_from([(0.5,), (0.1, 0.2, 0.3)]), st.just((0.7,))),
    st.builds(ours.RandomErasing, st.just(0.8), value=st.sampled_from([0, (1, 2, 3)])),
    st.builds(ours.RandomHorizontalFlip),
    st.builds(ours.CenterCrop, sizes),
    st.builds(ours.Pad, st.just(2), st.sampled_from([0, 0.3, 1])),
)


@given(st.lists(on_pil, max_size=5), st.lists(on_floats, max_size=3), sizes, st.integers(0, 99))
def test_a_fused_chain_equals_its_steps_one_by_one(before, after, size, seed):
    chain, image = [*before, ours.ToTensor(), *after], photo(*size, seed)
    torch.manual_seed(seed)
    fused = ours.Compose(chain)(image)
    torch.manual_seed(seed)
    assert_same(fused, tv.Compose(chain)(image), atol=1e-5)


@pytest.mark.parametrize("library", [ours, tv, v2])
@pytest.mark.filterwarnings("ignore:The transform `ToTensor")
def test_every_known_step_is_fused(library):
    t = library
    chain = [t.Resize(40), t.Pad(2), t.CenterCrop(38), t.RandomCrop(32, 4), t.RandomResizedCrop(16), t.Grayscale(3)]
    chain += [t.Compose([t.RandomHorizontalFlip(), t.RandomVerticalFlip()]), t.ColorJitter(0.1, 0.2, 0.3, 0.1)]
    chain += [t.ToTensor(), t.RandomErasing(value="random"), t.Normalize([0.5], [0.5])]
    steps = flatten(t.Compose(chain))
    assert fuse(tuple(map(read, steps)), "pil", 3).length == len(steps) == 12


def test_resizing_after_to_tensor_is_within_one_level():
    mine, theirs = (t.Compose([t.ToTensor(), t.Resize(20)]) for t in (ours, tv))
    assert_same(mine(photo(90, 70)), theirs(photo(90, 70)), atol=1 / 255)


def test_a_subclass_and_a_hook_are_honoured():
    class Inverting(ours.CenterCrop):
        def forward(self, img):
            return super().forward(img).point(lambda value: 255 - value)

    hooked = ours.Resize(4)
    hooked.register_forward_hook(lambda module, args, result: result.convert("L"))
    result = ours.Compose([Inverting(8), hooked, ours.ToTensor()])(Image.new("RGB", (9, 9)))
    assert_same(result, torch.ones(1, 4, 4))


def test_a_changed_setting_takes_effect():
    chain = ours.Compose([ours.Resize(8), ours.ToTensor()])
    chain(photo(20, 20))
    chain.transforms[0].size = 5
    assert pickle.loads(pickle.dumps(chain))(photo(20, 20)).shape == (3, 5, 5)


def test_an_image_and_its_mask_get_the_same_crop_under_one_seed():
    image = Image.fromarray(np.arange(240, dtype=np.uint8).reshape(12, 20))
    torch.manual_seed(3)
    first = ours.Compose([ours.RandomCrop(5), ours.RandomHorizontalFlip(), ours.ToTensor()])(image)
    torch.manual_seed(3)
    second = ours.Compose([ours.RandomCrop(5), ours.RandomHorizontalFlip(), ours.PILToTensor()])(image.convert("I"))
    assert torch.equal((first * 255).round().int(), second)


def assert_same_distribution(ours, theirs):
    """Two-sample Kolmogorov-Smirnov, column by column, at a level of 1e-4."""
    for one, other in zip(np.array(ours, float).T, np.array(theirs, float).T, strict=True):
        points = np.concatenate([one, other])
        shares = [np.searchsorted(np.sort(sample), points, "right") / len(sample) for sample in (one, other)]
        assert np.abs(shares[0] - shares[1]).max() < 2.23 * np.sqrt(2 / len(one))


@pytest.mark.parametrize("size", [(375, 500), (20, 300)])
def test_crops_have_torchvisions_distribution(size):
    image = torch.empty(1, *size)
    for name, args in [("RandomResizedCrop", ((0.08, 1), (0.75, 4 / 3))), ("RandomCrop", ((17, 100),))]:
        assert_same_distribution(
            *([getattr(t, name).get_params(image, *args) for _ in range(4000)] for t in (ours, tv))
        )


def test_erasing_flips_and_jitter_have_torchvisions_distribution():
    image = photo(20, 30)

    def measure(t):
        jitter = t.Compose(
            [t.ColorJitter(0.8, 0.8, 0.8, 0.3), t.RandomHorizontalFlip(0.3), t.RandomVerticalFlip(0.8), t.ToTensor()]
        )
        erase = t.Compose([t.ToTensor(), t.RandomErasing(0.7, value=-1)])
        noise = t.Compose([t.ToTensor(), t.RandomErasing(1, value="random"), t.Normalize([1], [2])])
        rows = []
        for _ in range(2500):
            erased, jittered = erase(image)[0] < 0, jitter(image)
            box = [erased.any(1).sum(), erased.any(0).sum(), erased.any(1).int().argmax(), erased.any(0).int().argmax()]
            rows.append([*box, *jittered[:, 0, 0], jittered.mean(), jittered.std(), noise(image).min()])
        return rows

    assert_same_distribution(measure(ours), measure(tv))


def test_to_tensor_takes_arrays_and_scales_16_bits():
    for array in (np.arange(24, dtype=np.uint8).reshape(2, 4, 3), np.random.rand(2, 3)):
        assert_same(ours.ToTensor()(array), tv.ToTensor()(array))
    assert ours.ToTensor()(Image.fromarray(np.array([[0, 65535]], np.uint16))).tolist() == [[[0, 1]]]
    for mode in ("1", "RGBA", "I"):
        assert (
            ours.PILToTensor()(photo(4, 5).convert(mode)).tolist()
            == tv.PILToTensor()(photo(4, 5).convert(mode)).tolist()
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ours.Resize((1, 2, 3)), "size must be"),
        (lambda: ours.Resize(30, max_size=20), "max_size"),
        (lambda: ours.Pad((1, 2, 3)), "padding must be"),
        (lambda: ours.Pad(1, padding_mode="wrap"), "padding_mode"),
        (lambda: ours.ColorJitter(hue=0.7), "hue"),
        (lambda: ours.ColorJitter(brightness=-1), "brightness"),
        (lambda: ours.Normalize([0], [0]), "zero"),
        (lambda: ours.Compose([ours.RandomCrop(9), ours.ToTensor()])(photo(5, 20)), "5x20 is too small"),
        (lambda: ours.Compose([ours.Pad(-9), ours.ToTensor()])(photo(5, 20)), "Nothing is left"),
        (lambda: ours.Compose([ours.Normalize([0], [1])])(photo(5, 5)), "after ToTensor"),
        (lambda: ours.Compose([ours.RandomErasing(1)])(photo(50, 50)), "after ToTensor"),
        (lambda: ours.Normalize([0] * 3, [1] * 3)(torch.zeros(1, 2, 2)), "shape"),
        (lambda: ours.Resize(3)("a.jpg"), "PIL image or a tensor"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_compose_can_be_subclassed():
    class Twice(ours.Compose):
        def __call__(self, img):
            return super().__call__(img), super().__call__(img)

    image = photo(9, 12)
    assert_same(Twice([ours.Compose([ours.ToTensor()])])(image), (tv.ToTensor()(image),) * 2)


@pytest.mark.parametrize("box", [(3, 5, 20, 11), (0, 0, 30, 40), (25, 30, 10, 20)])
def test_a_subclass_chooses_the_box_of_a_resized_crop(box):
    image = photo(30, 40)
    mine, theirs = (
        type("Chosen", (home.RandomResizedCrop,), {"get_params": staticmethod(lambda *_: box)})((8, 12))
        for home in (ours, tv)
    )
    assert_same(ours.Compose([mine])(image), theirs(image))


def test_parameters_that_would_not_be_used_are_refused():
    crop = type("Chosen", (ours.RandomCrop,), {"get_params": staticmethod(lambda *_: (0, 0, 4, 4))})(4)
    with pytest.raises(NotImplementedError, match="Chosen overrides get_params"):
        crop(photo(9, 9))


def test_jitter_takes_numpys_numbers():
    assert ours.ColorJitter(np.float32(0.5)).brightness == (0.5, 1.5)
