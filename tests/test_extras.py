from helpers import run_script

WITHOUT_EXTRAS = """
    import sys
    sys.modules.update(dict.fromkeys("PIL deflate soundfile soxr s3fs ray triton torchvision datasets".split()))
    from feedline import DataLoader, load_dataset
    from feedline.datapipes.iter import IterableWrapper
    from feedline.datasets import Audio, Dataset, Image

    table = Dataset.from_dict({"n": [1, 2], "file": [b"a", b"b"]})
    for source in (table, table.to_iterable_dataset(), IterableWrapper(table)):
        assert next(iter(DataLoader(source, 2)))["n"].tolist() == [1, 2]
    for needs in (
        lambda: __import__("feedline.vision"),
        lambda: table.cast_column("file", Image())[0],
        lambda: table.cast_column("file", Audio())[0],
        lambda: load_dataset("csv", data_files="s3://bucket/rows.csv"),
    ):
        try:
            needs()
        except ImportError as error:
            print(str(error).split("feedline[")[1].split("]")[0])
"""


def test_the_base_install_works_and_names_each_missing_extra(tmp_path):
    assert run_script(tmp_path, WITHOUT_EXTRAS).split() == ["vision", "vision", "audio", "s3"]


WITHOUT_TORCH = """
    import sys
    from pathlib import Path
    import feedline.datasets as datasets
    from feedline.cli import app

    folder = Path(__file__).parent
    datasets.Dataset.from_list([{"n": n, "tags": [{"a": 0.5}]} for n in range(9)]).to_json(folder / "rows.jsonl")
    table = datasets.load_dataset(str(folder / "rows.jsonl"), split="train[:4]")
    table.save_to_disk(folder / "saved")
    assert datasets.load_from_disk(folder / "saved").with_format("numpy")[:]["n"].sum() == 6
    app(["convert", str(folder / "saved"), str(folder / "shards")], standalone_mode=False)
    for source in ("saved", "shards", "rows.jsonl"):
        app(["info", str(folder / source)], standalone_mode=False)
    print("imported:", *sorted({"torch", "numba"} & sys.modules.keys()))

    assert table.with_format("torch")[[1, 0]]["n"].tolist() == [1, 0]
    assert issubclass(datasets.IterableDataset, sys.modules["torch"].utils.data.IterableDataset)
"""


def test_tables_and_their_commands_do_not_import_torch_until_it_is_needed(tmp_path):
    assert run_script(tmp_path, WITHOUT_TORCH).splitlines()[-1] == "imported:"
