"""What functions, transforms and other people's datasets may do, and still get what they get from `datasets`."""

import asyncio
import io

import numpy as np
import pytest
import torch
from helpers import assert_same, photo
from PIL import Image as Pillow
from torchvision import transforms as tv

from feedline.core.indexed import Planning
from feedline.data import DataLoader
from feedline.datasets import Audio, ClassLabel, Dataset, Features, Image, concatenate_datasets
from feedline.datasets._io import hf as from_hf
from feedline.datasets._table.table import ColumnData
from feedline.vision import transforms as t

StockLoader = torch.utils.data.DataLoader


def cut_sound(row):
    row["audio"]["array"] = row["audio"]["array"][:100]
    return row


def silence_sound(row):
    row["audio"]["array"][100:] = 0
    return {"done": True}


@pytest.mark.parametrize("format", [None, "torch", "numpy"])
def test_an_edited_sound_is_kept(format):
    sound = {"array": np.full(400, 0.5, np.float32), "sampling_rate": 8000}
    dataset = Dataset.from_dict({"audio": [sound] * 3}, Features({"audio": Audio()}))
    edited = [dataset.with_format(format).map(cut_sound).with_format(), dataset.map(silence_sound)]
    assert [[row["audio"]["array"].sum() for row in result] for result in edited] == [[50] * 3] * 2


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("returns_row", [False, True])
def test_images_and_lists_that_are_edited_in_place_are_kept(batched, returns_row):
    def edit(row):
        cells = {name: row[name] if batched else [row[name]] for name in row}
        for image, inside, ids, other in zip(*cells.values(), strict=True):
            image.thumbnail((4, 4))
            inside[0]["image"].putpixel((0, 0), (1, 2, 3))
            ids.append(other.width)
        return row if returns_row else {}

    image = photo(8, 8)
    dataset = Dataset.from_dict(
        {"image": [image] * 2, "inside": [[{"image": image}]] * 2, "ids": [[1], []], "other": [image] * 2}
    )
    edited = dataset.map(edit, batched=batched)
    row = edited[1]
    assert (row["image"].size, row["inside"][0]["image"].getpixel((0, 0)), row["ids"]) == ((4, 4), (1, 2, 3), [8])
    assert edited.data["other"].chunk(0).buffers()[3].address == dataset.data["other"].chunk(0).buffers()[3].address


def test_a_function_or_a_generator_may_refill_what_it_has_returned():
    result = {"n": 0, "list": [0], "array": np.zeros(1), "inner": {"tensor": torch.zeros(1)}}

    def refill(row):
        result["n"] = result["list"][0] = result["array"][0] = result["inner"]["tensor"][0] = row["n"]
        return result

    async def refill_later(row):
        await asyncio.sleep(0)
        return refill(row)

    source = Dataset.from_dict({"n": range(3)})
    expected = [{"n": n, "list": [n], "array": [n], "inner": {"tensor": [n]}} for n in range(3)]
    for made in (source.map(refill), source.map(refill_later), Dataset.from_generator(lambda: map(refill, source))):
        assert made.to_list() == expected


def test_a_transform_may_refill_what_it_has_returned():
    buffer = torch.zeros(2)
    dataset = Dataset.from_dict({"n": range(4)}).with_transform(lambda b: {"n": buffer.copy_(torch.tensor(b["n"]))})
    assert [batch["n"].tolist() for batch in list(DataLoader(dataset, 2))] == [[0, 1], [2, 3]]


def test_a_function_sees_the_columns_that_the_format_leaves_out_and_rank_0_of_one_process():
    dataset = Dataset.from_dict({"a": [1], "b": [2]}).with_format("torch", ["a"])
    mapped = dataset.map(lambda row, rank: {"c": row["b"] + rank}, with_rank=True, num_proc=1)
    assert mapped.to_list() == [{"a": 1, "b": 2, "c": 2}]


@pytest.mark.parametrize("format", ["torch", "numpy"])
def test_a_null_among_floats_is_nan(hf, format):
    data = {"x": [0.5, None], "list": [[None, 1.0], [2.0, 3.0]]}
    ours, theirs = (kind.from_dict(data).with_format(format) for kind in (Dataset, hf.Dataset))
    assert_same([ours[:], list(DataLoader(ours, 2))], [theirs[:], list(StockLoader(theirs, 2))])


def encoded(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def as_tensor(image):
    return torch.from_numpy(np.array(image).astype(np.int64))


@pytest.mark.parametrize(
    "transform",
    [as_tensor, tv.Lambda(as_tensor), t.Compose([t.CenterCrop(2), as_tensor]), tv.RandomApply([as_tensor], 1)],
)
def test_a_function_of_the_users_gets_the_image_as_stored(transform):
    ids, depths = np.array([[0, 1], [2, 3]], np.uint8), np.array([[630, 0], [65535, 1]], np.uint16)
    mask = Pillow.fromarray(ids)
    mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0])
    images = [mask, Pillow.fromarray(depths), Pillow.fromarray(ids)]
    dataset = Dataset.from_dict({"mask": list(map(encoded, images))}, Features({"mask": Image()}))
    dataset = dataset.with_transform({"mask": transform})
    expected = [ids.tolist(), depths.tolist(), ids.tolist()]
    assert next(iter(DataLoader(dataset, 3)))["mask"].tolist() == [row["mask"].tolist() for row in dataset] == expected


@pytest.mark.parametrize(
    "chain",
    [[tv.RandomAutocontrast(), t.ToTensor()], [lambda image: image, t.ToTensor(), t.Normalize([0] * 3, [1] * 3)]],
)
def test_a_chain_for_photos_starts_from_rgb(chain):
    dataset = Dataset.from_dict({"image": [photo(4, 4), photo(4, 4).convert("L")]})
    assert dataset.with_transform({"image": t.Compose(chain)})[:]["image"].shape == (2, 3, 4, 4)


def test_a_plan_knows_when_the_format_or_a_transform_has_changed(hf):
    data, functions = {"image": [photo(4, 4)]}, {"image": t.CenterCrop(2)}
    ours, theirs = Dataset.from_dict(data).with_transform(functions), hf.Dataset.from_dict(data)
    assert ours[0]["image"].size == (2, 2)
    changes = [
        (ours.__plan__, lambda: functions.update(image=t.CenterCrop(3))),
        (ours.__plan__, lambda: ours[0]["image"].size == (3, 3) and ours.set_format("torch")),
        (lambda planning: from_hf.plan_theirs(theirs, planning), lambda: theirs.set_format("torch")),
        (lambda planning: from_hf.plan_theirs(theirs, planning), lambda: theirs.set_transform(dict)),
    ]
    for plan, change in changes:
        plan(planning := Planning())
        assert planning.is_current()
        change()
        assert not planning.is_current()


def test_their_dataset_gives_in_our_loader_what_it_gives_in_torchs(hf, tmp_path):
    class Doubling(hf.Dataset):
        def _getitem(self, key, **options):
            return {"x": [2 * x for x in super()._getitem(key, **options)["x"]]}

    Pillow.fromarray(np.full((2, 2), 630, np.uint16)).save(path := str(tmp_path / "depth.png"))
    images = hf.Dataset.from_dict({"x": [path] * 2}).cast_column("x", hf.Image())
    for theirs in (
        hf.Dataset.from_dict({"x": [1, None]}).with_format("torch"),
        hf.Dataset.from_dict({"x": [1e300, 1.0]}).with_format("torch"),
        hf.Dataset.from_dict({"x": [0.5, 1.5]}).with_format("torch", dtype=torch.int32),
        images.cast_column("x", hf.Image(mode="L")).with_format("torch"),
        images.with_transform(lambda batch: {"x": [image.filename for image in batch["x"]]}),
        Doubling(hf.Dataset.from_dict({"x": [1, 2]}).data),
    ):
        assert_same(list(DataLoader(theirs, 2)), list(StockLoader(theirs, 2)))


def test_joining_again_and_again_never_looks_at_the_chunks_that_are_there(monkeypatch):
    dataset = one = Dataset.from_dict({"n": [0]})
    with monkeypatch.context() as patch:
        patch.delattr(ColumnData, "data")
        for number in range(1, 20):
            dataset = concatenate_datasets([dataset.add_item({"n": number}), one])
    assert dataset["n"] == [0, *(n for number in range(1, 20) for n in (number, 0))]


def test_cutting_and_joining_does_not_double_the_chunks():
    dataset = Dataset.from_dict({"n": range(5)})
    for _ in range(11):
        dataset = concatenate_datasets([dataset.skip(1), dataset.take(1)])
    assert (dataset["n"][:], len(dataset._table.views["n"].store.parts)) == ([1, 2, 3, 4, 0], 1)


def test_editing_the_features_leaves_the_dataset_alone():
    dataset = Dataset.from_dict({"image": [photo(2, 2)], "y": [0]}).shuffle(0)
    features = dataset.features
    features["image"].decode, features["y"] = False, ClassLabel(names=["a"])
    assert dataset.features["y"] != dataset.cast(features).features["y"] == features["y"]
    assert dataset[0]["image"].size == (2, 2)
