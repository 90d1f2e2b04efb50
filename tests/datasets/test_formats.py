"""How rows come out, against `datasets`."""

import datetime
import decimal
import io
import pickle

import numpy as np
import pyarrow as pa
import pytest
import soundfile
import torch
from helpers import assert_resumes_at_every_step, assert_same, photo, run_script
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image as Pillow
from torchvision import transforms as tv

import feedline.datasets
from feedline.data import DataLoader, PadCollate
from feedline.datasets import (
    Array2D,
    Array3D,
    Audio,
    ClassLabel,
    Dataset,
    Features,
    Image,
    List,
    Sequence,
    Value,
    load_from_disk,
)
from feedline.datasets._table.gathering import Gatherer
from feedline.vision import transforms as t

StockLoader = torch.utils.data.DataLoader
COLUMNS = {
    "int": [3, 1, 2, 5, 4],
    "float": [0.1, 0.2, 0.3, 1e9, -1.0],
    "bool": [True, False, True, True, False],
    "text": ["a", "", "ccc", "é", "e"],
    "fixed": [[1, 2], [3, 4], [5, 6], [7, 8], [9, 0]],
    "cube": np.arange(30.0).reshape(5, 2, 3).tolist(),
    "struct": [{"a": n, "b": [n, n + 0.5], "c": {"d": str(n)}} for n in range(5)],
}
RAGGED = {
    "ragged": [[1], [2, 3], [4, 5], [6, 7, 8], [9]],
    "deep": [[[1, 2], [3]], [[4, 5], [6, 7]], [[1, 2], [3, 4]], [[8]], [[9]]],
}


def plain(value):
    """`datasets` wraps NumPy's strings in a subclass of str, and treats lone bools unlike batches."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        return value[()]
    if isinstance(value, dict):
        return {key: plain(inner) for key, inner in value.items()}
    if isinstance(value, np.ndarray) and value.dtype == object:
        return np.fromiter(map(plain, value), object, len(value))
    return list(map(plain, value)) if isinstance(value, list) else str(value) if isinstance(value, np.str_) else value


def same_arrays(ours, theirs):
    assert_same(plain(ours), plain(theirs))


@pytest.mark.parametrize("format", [None, "torch", "numpy"])
@pytest.mark.parametrize(
    "key",
    [0, -1, np.int64(2), slice(1, 3), slice(None, None, -2), [4, 0, 0], range(2), np.array([1, 2]), torch.tensor([3])],
    ids=str,
)
def test_indexing_gives_what_datasets_gives(hf, format, key):
    ours, theirs = (kind.from_dict(COLUMNS | RAGGED).shuffle(1).with_format(format) for kind in (Dataset, hf.Dataset))
    same_arrays(ours[key], theirs[key])


@pytest.mark.parametrize("format", [None, "torch", "numpy"])
def test_iteration_and_columns_give_what_datasets_gives(hf, format):
    ours, theirs = (kind.from_dict(COLUMNS | RAGGED).with_format(format) for kind in (Dataset, hf.Dataset))
    same_arrays(list(ours), list(theirs))
    same_arrays(list(ours.iter(2, drop_last_batch=True)), list(theirs.iter(2, drop_last_batch=True)))
    same_arrays(
        [ours["fixed"][:], ours["ragged"][1], list(ours["int"])],
        [theirs["fixed"][:], theirs["ragged"][1], list(theirs["int"])],
    )


def test_a_column_acts_as_a_list():
    dataset = Dataset.from_dict(COLUMNS)
    assert (
        dataset["int"] == COLUMNS["int"] == np.array(dataset["int"]).tolist() == torch.tensor(dataset["int"]).tolist()
    )
    assert (dataset["struct"]["c"]["d"][1:3], max(dataset["int"]), repr(dataset["int"])) == (
        ["1", "2"],
        5,
        "Column([3, 1, 2, 5, 4])",
    )
    with pytest.raises(ValueError, match="no column 'nope'"):
        dataset["nope"]
    for key in (5, [0, -6]):
        with pytest.raises(IndexError):
            dataset[key]


def test_the_documented_tensor_forms():
    def rows(data, feature=None, **options):
        return Dataset.from_dict({"x": data}, feature and Features({"x": feature})).with_format("pytorch", **options)

    assert_same(
        [rows([[1, 2], [3, 4]])[0], rows([[1, 2], [3, 4]])[:2]],
        [{"x": torch.tensor([1, 2])}, {"x": torch.tensor([[1, 2], [3, 4]])}],
    )
    assert rows([[1, 2]], device=torch.device("meta"))[0]["x"].is_meta
    assert_same(rows([[[1, 2], [3]], [[4, 5, 6], [7, 8]]])[0]["x"], [torch.tensor([1, 2]), torch.tensor([3])])
    cube = [[[1, 2], [3, 4]], [[5, 6], [7, 8]]]
    for dataset in (rows(cube), rows(cube, Array2D((2, 2), "int32"))):
        assert_same([dataset[0]["x"], dataset[:2]["x"]], [torch.tensor(cube[0]), torch.tensor(cube)])
    assert rows(cube, Array2D((2, 2), "int32"), keep_dtypes=True)[0]["x"].dtype == torch.int32
    assert rows([0.5], dtype=torch.bfloat16)[0]["x"].dtype == torch.bfloat16
    assert_same(rows(["no", "yes", "1"], ClassLabel(names=["no", "yes"]))[:3]["x"], torch.tensor([0, 1, 1]))
    assert rows([b"ab", None])[:]["x"] == [b"ab", None]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("format", [None, "torch"])
def test_every_loader_gives_the_batches_of_datasets(hf, tmp_path, format, workers):
    theirs = hf.Dataset.from_dict({name: column * 200 for name, column in COLUMNS.items()})
    theirs.save_to_disk(tmp_path, num_shards=3)
    ours, theirs = (load(str(tmp_path)).shuffle(0).with_format(format) for load in (load_from_disk, hf.load_from_disk))

    def epoch(loader, dataset):
        torch.manual_seed(0)
        return list(loader(dataset, 7, True, num_workers=workers))

    expected = epoch(StockLoader, theirs)
    for loader, dataset in ((DataLoader, ours), (StockLoader, ours), (DataLoader, theirs)):
        assert_same(epoch(loader, dataset), expected)
    assert "table columns" in DataLoader(theirs).explain()


@pytest.mark.parametrize(
    "edit",
    [
        lambda rows: None,
        lambda rows: rows[0].update(int=torch.tensor(9)),
        lambda rows: rows[0]["fixed"].add_(1),
        lambda rows: rows[1]["fixed"].add_(1),
        lambda rows: rows.reverse(),
        lambda rows: rows.pop(0),
        lambda rows: [row.pop("text") for row in rows],
    ],
)
def test_a_collate_fn_in_torchs_loader_may_edit_the_rows(edit):
    def collate(rows):
        assert isinstance(rows, list) and isinstance(rows[0], dict)
        edit(rows)
        return torch.utils.data.default_collate(rows)

    dataset = Dataset.from_dict(COLUMNS).select_columns(["int", "fixed", "text"]).with_format("torch")
    assert_same(list(StockLoader(dataset, 5, collate_fn=collate)), [collate(list(dataset))])
    assert_same(
        list(map(dict, next(iter(StockLoader(dataset, 5, collate_fn=lambda rows: rows, num_workers=1))))), list(dataset)
    )


def test_a_table_resumes_and_is_recognised_elsewhere(tmp_path):
    dataset = Dataset.from_dict(COLUMNS).with_format("torch")
    dataset.save_to_disk(tmp_path)
    assert_resumes_at_every_step(
        lambda: DataLoader(dataset, 2, True), 7, lambda: DataLoader(load_from_disk(tmp_path), 2, True)
    )
    with pytest.raises(ValueError, match="other data"):
        DataLoader(dataset.shuffle(3)).load_state_dict(DataLoader(dataset).state_dict())


@pytest.mark.parametrize("format", [None, "torch"])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_padding_from_columns_equals_padding_from_rows(format, batch_size):
    dataset = Dataset.from_dict({"ids": RAGGED["ragged"] * 99, "y": list(range(495)), "s": ["a"] * 495}).with_format(
        format
    )
    collate = PadCollate(-1, multiple_of=2)
    assert_same(*(list(loader(dataset, batch_size, collate_fn=collate)) for loader in (DataLoader, StockLoader)))
    with pytest.raises(RuntimeError, match=r"sample\['ids'\]"):
        list(DataLoader(dataset, 3))


def test_the_loader_makes_tensors_of_numpy_arrays_as_torch_does_and_keeps_those_of_jax(tmp_path):
    batch = next(iter(DataLoader(Dataset.from_dict(COLUMNS).with_format("numpy"), 2)))
    assert_same([batch["fixed"], batch["struct"]["a"]], [torch.tensor([[1, 2], [3, 4]]), torch.tensor([0, 1])])
    code = """
        import jax, pytest
        from feedline import DataLoader
        from feedline.datasets import Dataset
        dataset = Dataset.from_dict({"x": [[1, 2], [3, 4]], "s": ["a", "b"]}).with_format("jax")
        for rows in (dataset[:], next(iter(DataLoader(dataset, 2)))):
            x = rows["x"]
            print(isinstance(x, jax.Array), x.dtype, x.tolist(), rows["s"], dataset[1]["x"].tolist())
        with pytest.raises(ValueError, match="jax_enable_x64"):
            Dataset.from_dict({"x": [2**40]}).with_format("jax")[0]
    """
    assert run_script(tmp_path, code) == "True int32 [[1, 2], [3, 4]] ['a', 'b'] [3, 4]\n" * 2


def test_pandas_and_arrow_formats():
    dataset = Dataset.from_dict({"n": [2**53 + 1, None], "s": ["a", "b"]})
    assert dataset.with_format("arrow")[1:].to_pydict() == {"n": [None], "s": ["b"]}
    assert dataset.with_format("pandas")[:]["n"][0] == dataset.to_pandas()["n"][0] == 2**53 + 1
    assert dataset.with_format("pandas")["s"].tolist() == ["a", "b"]


def test_only_the_chosen_columns_are_formatted():
    dataset = Dataset.from_dict({"a": [1], "b": [2]})
    assert_same(dataset.with_format("torch", ["a"])[0], {"a": torch.tensor(1)})
    chosen = (
        dataset.with_format("torch", "a", output_all_columns=True).rename_column("a", "c").map(lambda row: {"d": 4})
    )
    assert_same(chosen[0], {"c": torch.tensor(1), "d": torch.tensor(4), "b": 2})
    with dataset.formatted_as("numpy"):
        assert dataset.format["type"] == "numpy"
    assert dataset[0] == {"a": 1, "b": 2}
    with pytest.raises(TypeError, match="no option 'pinned'"):
        dataset.set_format("torch", pinned=True)


@pytest.mark.parametrize("format", ["torch", "numpy"])
def test_editing_a_result_or_the_input_never_changes_the_dataset(format):
    values = np.arange(6).reshape(3, 2)
    dataset = Dataset.from_dict({"x": values}).with_format(format)
    for result in (
        values,
        dataset[0]["x"],
        dataset[:]["x"],
        next(iter(dataset))["x"],
        next(iter(DataLoader(dataset, 3)))["x"],
    ):
        result += 9
    assert dataset.to_dict() == {"x": [[0, 1], [2, 3], [4, 5]]}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([16777217, None], "null.*filter"),
        ([[1, None]], "null"),
        ([2**63 + 1], "9223372036854775809.*keep_dtypes"),
        ([1e300], r"1e\+300.*keep_dtypes"),
    ],
)
def test_a_value_that_a_tensor_would_change_raises(values, message):
    dataset = Dataset.from_dict({"x": values})
    with pytest.raises(ValueError, match=f"column 'x' has.* {message}"):
        dataset.with_format("torch")[:]
    if "keep" in message:
        assert dataset.with_format("torch", keep_dtypes=True)[:]["x"].tolist() == values


def test_a_transform_is_applied_to_batches_as_they_are_read(hf):
    def transform(batch):
        return {"twice": torch.tensor(batch["int"]) * 2, "upper": [text.upper() for text in batch["text"]]}

    ours, theirs = (kind.from_dict(COLUMNS).with_transform(transform) for kind in (Dataset, hf.Dataset))
    assert_same(
        [ours[1], ours[:2], list(ours), ours["twice"][1]], [theirs[1], theirs[:2], list(theirs), torch.tensor(2)]
    )
    for dataset in (ours, theirs):
        assert_same(list(DataLoader(dataset, 2, num_workers=1)), list(StockLoader(theirs, 2)))


types = st.recursive(
    st.sampled_from(
        [
            (pa.int16(), st.integers(-9, 9)),
            (pa.float64(), st.floats(0, 1)),
            (pa.bool_(), st.booleans()),
            (pa.null(), st.none()),
            (pa.string(), st.text(max_size=3)),
            (pa.large_binary(), st.binary(max_size=3)),
            (pa.binary(2), st.binary(min_size=2, max_size=2)),
            (pa.date32(), st.dates(datetime.date(2000, 1, 1))),
            (pa.decimal128(5, 1), st.just(decimal.Decimal("1.5"))),
            (pa.map_(pa.string(), pa.int8()), st.just([("a", 1)])),
        ]
    ),
    lambda inner: st.one_of(
        inner.map(lambda t: (pa.list_(t[0]), st.lists(st.none() | t[1], max_size=3))),
        inner.map(lambda t: (pa.large_list(t[0]), st.lists(t[1], max_size=3))),
        inner.map(lambda t: (pa.list_(t[0], 2), st.lists(t[1], min_size=2, max_size=2))),
        st.tuples(inner, inner).map(
            lambda p: (
                pa.struct({"a": p[0][0], "b": p[1][0]}),
                st.fixed_dictionaries({"a": p[0][1], "b": st.none() | p[1][1]}),
            )
        ),
    ),
    max_leaves=4,
)


@pytest.mark.parametrize("round", range(3))
@given(types, st.data())
def test_any_arrow_type_is_gathered_across_sliced_chunks(round, typed, data):
    kind, values = typed
    chunks = data.draw(st.lists(st.lists(st.none() | values, min_size=2 + round, max_size=12), min_size=1, max_size=4))
    column = pa.chunked_array([pa.array(chunk, kind)[1 + round :] for chunk in chunks])
    picks = data.draw(st.lists(st.integers(0, len(column) - 1), min_size=1))
    (taken,) = Gatherer(column).take(np.array(picks))
    taken.validate(full=True)
    assert taken.to_pylist() == Dataset(pa.table({"x": column}))[picks]["x"] == [column[pick].as_py() for pick in picks]


def test_damaged_offsets_are_refused():
    offsets = pa.py_buffer(np.array([0, 999, 2], np.int32))
    column = pa.chunked_array([pa.Array.from_buffers(pa.binary(), 2, [None, offsets, pa.py_buffer(b"ab")])])
    with pytest.raises(ValueError, match="damaged"):
        Gatherer(column).take(np.array([0]))


def test_features_are_those_of_datasets(hf):
    def features(m):
        arrays = {
            "grid": m.Array2D((None, 2), "int32"),
            "label": m.ClassLabel(names=["a", "b"]),
            "image": m.Image(mode="L"),
        }
        nested = {
            "s": m.Sequence({"x": m.Value("float32")}),
            "l": m.List(m.Value("timestamp[s, tz=UTC]"), 2),
            "big": m.LargeList({"a": m.Value("decimal128(5, 2)")}),
        }
        return m.Features(arrays | nested | {"sound": m.Audio(sampling_rate=8000)})

    ours, theirs = features(feedline.datasets), features(hf)
    assert hf.Features.from_dict(ours.to_dict()) == theirs
    assert (
        Features.from_dict(theirs.to_dict())
        == Features(theirs)
        == Features.from_arrow_schema(theirs.arrow_schema)
        == ours
    )
    assert isinstance(ours["s"]["x"], Sequence)
    assert (ours["label"].str2int(["b"]), ours["label"].int2str(torch.tensor(0))) == ([1], "a")


@pytest.mark.parametrize(
    ("values", "feature", "message"),
    [
        ([1, 1.5], Value("int64"), "Row 2 in column 'x'.* 1.5"),
        ([1, 300], Value("int8"), "Row 2 .* 300"),
        ([1.0, 1e300], Value("float32"), "Row 2 .*too large"),
        ([0, 2], Value("bool"), "Row 2"),
        (["a", "z"], ClassLabel(names=["a"]), "Row 2 .*'z'"),
        ([0, 1], ClassLabel(names=["a"]), "Row 2 .*only 1"),
        ([[1, 2], [1]], List(Value("int8"), 2), "Row 2"),
        ([np.zeros((1, 2, 3))], Array3D((1, 2, 2), "float32"), "shape"),
        ([{"a": 1, "b": 2}], {"a": Value("int8")}, "no key 'b'"),
        ([1, 2, "a"], None, "Row 3 in column 'x'"),
        ([0.5, 2**53 + 1], None, "Row 2"),
        ([0.5, True], None, "Row 2"),
    ],
)
def test_a_value_that_does_not_fit_is_named(values, feature, message):
    with pytest.raises(ValueError, match=message):
        Dataset.from_dict({"x": values}, feature and Features({"x": feature}))


@pytest.fixture
def image_files(tmp_path):
    kinds = [
        ("RGB", "jpg"),
        ("L", "jpg"),
        ("RGB", "png"),
        ("L", "png"),
        ("RGBA", "png"),
        ("P", "png"),
        ("1", "png"),
        ("I;16", "png"),
        ("RGB", "webp"),
    ]
    for number, (mode, extension) in enumerate(kinds):
        photo(20, 30, number).convert("L" if mode == "I;16" else mode).convert(mode).save(
            tmp_path / f"{number}.{extension}"
        )
    return sorted(map(str, tmp_path.iterdir()))


@pytest.mark.parametrize("format", [None, "torch", "numpy"])
def test_images_come_as_in_datasets(hf, image_files, format):
    ours, theirs = (
        m.Dataset.from_dict({"image": image_files}).cast_column("image", m.Image()).with_format(format)
        for m in (feedline.datasets, hf)
    )
    for key in (*range(len(image_files)), [0, 2], [1, 3], [0, 1, 3], [4, 4]):
        assert_same(ours[key], theirs[key])


def test_images_may_have_their_channels_last(image_files):
    dataset = Dataset.from_dict({"image": image_files[4:5] * 3}, Features({"image": Image()})).with_format(
        "torch", layout="HWC"
    )
    assert_same(dataset[:2]["image"], torch.from_numpy(np.array([Pillow.open(image_files[4])] * 2)))
    assert dataset[0]["image"].shape == (20, 30, 4)


def test_images_are_stored_without_loss_wherever_they_stand():
    image = photo(9, 7)
    dataset = Dataset.from_dict(
        {"one": [image, None], "many": [[image, image], []], "inside": [{"image": image, "n": 1}, None]}
    )
    assert dataset.features == {
        "one": Image(),
        "many": List(Image()),
        "inside": {"image": Image(), "n": Value("int64")},
    }
    assert_same(
        [dataset[0], dataset[1]],
        [
            {"one": image, "many": [image] * 2, "inside": {"image": image, "n": 1}},
            {"one": None, "many": [], "inside": None},
        ],
    )
    assert_same(Dataset.from_dict({"x": [np.asarray(image)]}, Features({"x": Image()}))[0]["x"], image)


@pytest.mark.parametrize("embedded", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_transforms_of_an_image_column_are_fused(image_files, tmp_path, embedded, workers):
    files = image_files[:7]
    dataset = Dataset.from_dict({"image": files, "y": range(7)}).cast_column("image", Image())
    if embedded:
        dataset.save_to_disk(tmp_path / "saved")
        dataset = load_from_disk(tmp_path / "saved")
    ours, theirs = (m.Compose([m.Resize(16), m.CenterCrop(12), m.ToTensor()]) for m in (t, tv))
    dataset = pickle.loads(pickle.dumps(dataset.with_transform({"image": ours}).select(range(6, -1, -1))))
    expected = {
        "image": torch.stack([theirs(Pillow.open(file).convert("RGB")) for file in files[::-1]]),
        "y": torch.arange(7).flip(0),
    }
    loader = DataLoader(dataset, 7, num_workers=workers)
    assert_same([*loader, *loader, dataset[:], dataset[0]["image"]], [expected] * 3 + [expected["image"][0]])
    assert "fused: decode, Resize, CenterCrop, ToTensor" in loader.explain()
    assert not embedded or loader._resources.planning.arena.hits_and_misses == (7, 7)


@pytest.mark.parametrize("format", [None, "torch"])
@pytest.mark.parametrize("feature", [Image(), Audio()])
def test_a_bad_file_is_named(tmp_path, feature, format):
    (tmp_path / "bad.bin").write_bytes(b"\xff\xd8 nonsense")
    with pytest.raises((OSError, ValueError), match=r"bad\.bin of the column 'x'"):
        Dataset.from_dict({"x": [tmp_path / "bad.bin"]}, Features({"x": feature})).with_format(format)[0]


def tone(rate):
    return (0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)).astype(np.float32)


@pytest.mark.parametrize("format", ["WAV", "FLAC", "MP3", "OGG"])
def test_audio_is_decoded_mixed_and_resampled(format):
    file = io.BytesIO()
    soundfile.write(file, np.stack([tone(44100), tone(44100) / 2], 1), 44100, format=format)
    dataset = Dataset.from_dict({"audio": [file.getvalue()] * 2}, Features({"audio": Audio()}))
    sound = dataset.with_format("torch")[0]["audio"]
    assert_same(sound["sampling_rate"], torch.tensor(44100))
    np.testing.assert_allclose(sound["array"], soundfile.read(io.BytesIO(file.getvalue()))[0].mean(1), atol=1e-6)
    batch = next(iter(DataLoader(dataset.cast_column("audio", Audio(16000)).with_format("torch"), 2)))["audio"]
    assert batch["sampling_rate"].tolist() == [16000] * 2
    np.testing.assert_allclose(batch["array"][1, 999:15000], 0.75 * tone(16000)[999:15000], atol=0.05)
    assert dataset.cast_column("audio", Audio(num_channels=2))[0]["audio"].get_all_samples().data.shape == (2, 44100)


def test_audio_arrays_are_stored_without_loss():
    dataset = Dataset.from_dict({"audio": [{"array": tone(8000), "sampling_rate": 8000}]}, Features({"audio": Audio()}))
    quieter = dataset.map(lambda row: {"audio": {"array": row["audio"]["array"] / 3, "sampling_rate": 8000}})
    assert_same([dataset[0]["audio"]["array"], quieter[0]["audio"]["array"]], [tone(8000), tone(8000) / 3])


@pytest.mark.parametrize("format", [None, "torch", "arrow", "pandas"])
@pytest.mark.parametrize(("size", "drop"), [(7, True), (1000, False), (9000, True)])
def test_batches_in_a_row_are_the_slices(format, size, drop):
    dataset = Dataset.from_dict({"n": range(5000), "s": ["a", None] * 2500}).shuffle(0).with_format(format)
    starts = range(0, 5000 - (size - 1) * drop, size)
    for batch, start in zip(dataset.iter(size, drop), starts, strict=True):
        expected = dataset[start : start + size]
        if format in ("arrow", "pandas"):
            assert batch.equals(expected)
        else:
            assert_same(batch, expected)


@pytest.mark.parametrize("loader", ["torch.utils.data", "feedline"])
def test_workers_inherit_the_kernels(tmp_path, loader):
    code = f"""
        import sys, torch, feedline
        table = feedline.datasets.Dataset.from_dict({{"n": [1, 2]}})
        assert "numba" not in sys.modules
        list({loader}.DataLoader(table, 2, True, num_workers=1, collate_fn=len))
        print(bool(sys.modules["feedline.kernels.gather"].find_rows.signatures))
    """
    assert run_script(tmp_path, code) == "True\n"


def test_the_workers_of_map_do_not_wait_for_kernels(tmp_path):
    code = """
        import sys, feedline
        feedline.datasets.Dataset.from_dict({"n": [1, 2]}).map(dict, num_proc=2)
        print("feedline.kernels.gather" in sys.modules)
    """
    assert run_script(tmp_path, code) == "False\n"


def test_torchs_loader_gets_a_plain_list_of_plain_rows():
    rows = Dataset.from_dict({"n": [1, 2, 3]}).with_format("torch").__getitems__([2, 0])
    assert [type(rows), *map(type, rows)] == [list, dict, dict]
    assert_same(rows, [{"n": torch.tensor(3)}, {"n": torch.tensor(1)}])
