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
