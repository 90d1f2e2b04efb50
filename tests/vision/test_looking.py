import base64
import io
import re

import numpy as np
import pytest
import torch
from helpers import photo
from PIL import Image

from feedline import datasets
from feedline.data import DataLoader
from feedline.vision import show, transforms
from feedline.vision.datasets import ImageFolder

PICTURES = [photo(128, 128, seed) for seed in range(3)]
PLAIN = torch.stack([transforms.ToTensor()(picture) for picture in PICTURES])
EVIL = "<script>alert(1)</script>"


def tiles(sheet, count=3):
    return np.stack([np.asarray(sheet)[6:134, 6 + 134 * number : 134 * (number + 1)] for number in range(count)])


@pytest.mark.parametrize(
    "batch",
    [
        PLAIN,
        PLAIN * 255,
        PLAIN * 2 - 1,
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(PLAIN),
        (PLAIN * 255).round().byte(),
        np.stack(PICTURES),
        PICTURES,
        [PLAIN, torch.arange(3)],
        {"id": ["a", "b", "c"], "pixel_values": PLAIN.requires_grad_(False), "label": torch.arange(3)},
    ],
    ids=lambda batch: type(batch).__name__,
)
def test_a_sheet_shows_the_original_pixels(batch):
    np.testing.assert_array_equal(tiles(show(batch)), np.stack(PICTURES))


def test_a_loader_gives_its_normalisation_and_class_names(folder):
    def sheet(*more):
        chain = transforms.Compose([transforms.Resize((128, 128)), transforms.ToTensor(), *more])
        images, labels = next(iter(loader := DataLoader(ImageFolder(folder, chain), 3)))
        return show([images, labels], loader), show([images, ["ant"] * 3]), show([images, labels])

    plain, named, numbered = sheet()
    assert sheet(transforms.Normalize((0.9, 0.1, 0.3), (0.2, 3, 0.7)))[0] == plain == named != numbered


def test_a_sheet_has_rows_and_a_limit():
    grey = torch.rand(50, 1, 5, 9)
    assert show(grey, columns=4, limit=10).size == (4 * 134 + 6, 3 * 134 + 6)


def test_a_batch_without_images_is_refused():
    with pytest.raises(TypeError, match="batch of images"):
        show([torch.zeros(4), torch.zeros(4)])


def thumbnails(page):
    return [Image.open(io.BytesIO(base64.b64decode(data))) for data in re.findall('base64,([^"]*)"', page)]


def test_a_notebook_table_has_thumbnails_and_escapes_all_text():
    label = datasets.ClassLabel(names=[EVIL])
    table = datasets.Dataset.from_dict({"image": PICTURES, EVIL: [EVIL] * 3, "list": [[EVIL]] * 3, "label": [0] * 3})
    table = table.cast_column("label", label).with_format("torch")
    page = datasets.DatasetDict({EVIL: table})._repr_html_()
    assert "<script" not in page and page.count("&lt;script&gt;") == 11
    assert [image.size for image in thumbnails(page)] == [(96, 96)] * 3


def test_a_notebook_table_shows_a_bad_file_in_its_row(tmp_path):
    (tmp_path / "<b>").mkdir()
    (tmp_path / "<b>" / "0.png").write_text("no image")
    photo(20, 30).save(tmp_path / "<b>" / "1.png")
    page = ImageFolder(tmp_path, transforms.ToTensor())._repr_html_()
    assert "<b>" not in page and "0.png" in page and "0 (&lt;b&gt;)" in page
    assert [image.size for image in thumbnails(page)] == [(30, 20)]


def test_masks_that_are_called_labels_are_not_taken_for_the_images():
    batch = {"pixel_values": PLAIN, "labels": torch.zeros(3, 128, 128, dtype=torch.int64)}
    assert show(batch) == show(PLAIN)


@pytest.mark.parametrize("extra", [{"size": torch.ones(3)}, None, 7, []], ids=repr)
def test_a_field_that_holds_no_labels_is_passed_over(extra):
    assert show([PLAIN, extra, torch.arange(3)]) == show([PLAIN, torch.arange(3)])


def test_whole_float_labels_get_their_class_names(folder):
    dataset, labels = ImageFolder(folder), torch.tensor([0, 1, 0])
    assert show([PLAIN, labels.float()], dataset) == show([PLAIN, labels], dataset)


def test_grey_and_colour_floats_share_a_sheet():
    sheet = show([torch.full((1, 8, 8), 0.2), torch.ones(3, 8, 8) * torch.tensor([1.0, 0, 0])[:, None, None]])
    assert {(51, 51, 51), (255, 0, 0)} <= {colour for _, colour in sheet.getcolors()}
