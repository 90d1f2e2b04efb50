import pytest
import torch
from helpers import assert_same, photo
from PIL import Image
from torchvision import transforms as tv

from feedline.data import DataLoader
from feedline.vision import transforms as t
from feedline.vision.datasets import ImageCSV

CLEAN = "filepath,label\nimg/a.png,3\nimg/é b.png,0\n"


@pytest.fixture
def read(tmp_path):
    (tmp_path / "img").mkdir()
    for seed, name in enumerate(("a.png", "é b.png", "c.jpg")):
        photo(28, 28, seed).convert("L").save(tmp_path / "img" / name)
    photo(28, 28).save(tmp_path / "img/colour.png")

    def read(text, encoding="utf-8", **options):
        (tmp_path / "list.csv").write_bytes(text.encode(encoding))
        return ImageCSV(tmp_path / "list.csv", tmp_path, **options)

    return read


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *[(CLEAN, encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")],
        *[(CLEAN.replace(",", separator), "utf-8") for separator in (";", "\t", "|", ", ")],
        *[(CLEAN.replace("\n", end), "utf-8") for end in ("\r\n", "\r", "\n\n", "\n,\n", ",\n")],
        (CLEAN.replace("/", "\\"), "utf-8"),
        (CLEAN.replace("filepath,label", "File Path,LABEL"), "utf-8"),
        (CLEAN.replace("filepath,label", "photo,digit"), "utf-8"),
        (CLEAN.removeprefix("filepath,label\n"), "utf-8"),
        ("Training images\n\n" + CLEAN, "utf-8"),
        ("Training images,\n" + CLEAN, "utf-8"),
        ("sep=;\n" + CLEAN.replace(",", ";"), "utf-8"),
        (',label,filepath\n0,3,img/a.png\n1,0,"img/é b.png"', "utf-8"),
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(read, tmp_path, text, encoding):
    assert read(text, encoding).samples == [(f"{tmp_path}/img/a.png", 3), (f"{tmp_path}/img/é b.png", 0)]


def test_grey_images_keep_one_channel(read):
    dataset = read(CLEAN + "img/c.jpg,1", transform=t.Compose([t.Resize(32), t.ToTensor()]))
    expected = [tv.ToTensor()(tv.Resize(32)(Image.open(path))) for path, _ in dataset.samples]
    assert_same(next(iter(DataLoader(dataset, 3))), [torch.stack(expected), torch.tensor([3, 0, 1])])


def test_one_colour_image_makes_them_all_rgb(read):
    text = CLEAN + "img/colour.png,1"
    assert [image.mode for image, _ in read(text)] == ["RGB"] * 3
    assert_same(read(text, mode="L")[2][0], photo(28, 28).convert("L"))


def test_names_are_numbered_and_decimals_kept(read):
    text = "id,image,class\n1,img/a.png,dog\n2,img/c.jpg,NA\n"
    assert (read(text).classes, read(text).targets) == (["NA", "dog"], [1, 0])
    assert read(text, classes=["cat", "dog", "NA"]).targets == [1, 2]
    assert read(text, label_column="id").targets == [1, 2]
    assert read("path;age\nimg/a.png;1,5\nimg/c.jpg;2\n").targets == [1.5, 2.0]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "is empty"),
        ("filepath,label\n", {}, "lists no images"),
        ("a,b,c\nx,y,z\n", {}, "no obvious path column"),
        (CLEAN, {"label_column": "kind"}, "no column 'kind'"),
        (CLEAN + "img/c.jpg,\n", {}, "Row 3 .* has no label"),
        (CLEAN + "img/c.jpg,1,2\n", {}, r"list\.csv.*img/c\.jpg,1,2"),
        (CLEAN + "img/c.jpg,NA\n", {}, "row 3 has 'NA'"),
        (CLEAN, {"classes": ["3"]}, r"labels \['0'\]"),
    ],
)
def test_a_bad_list_is_explained(read, text, options, message):
    with pytest.raises(ValueError, match=message):
        read(text, **options)


@pytest.mark.parametrize("classes", [None, ["cafe\u0301"]])
def test_a_label_is_one_class_however_its_accent_is_typed(read, classes):
    dataset = read("filepath,label\nimg/a.png,caf\u00e9\nimg/c.jpg,cafe\u0301\n", classes=classes)
    assert [label for _, label in dataset] == [0, 0]


@pytest.mark.parametrize("odd", ["1-2", "n/a"])
def test_a_label_that_is_no_number_among_numbers_is_named(read, odd):
    with pytest.raises(ValueError, match=f"row 3 has '{odd}'"):
        read(f"{CLEAN}img/c.jpg,{odd}\n")
