"""What programs written for torchdata expect of `decompress` and of the parsers."""

import bz2
import csv
import io
import json
import tarfile

import pytest

from feedline import DataLoader
from feedline.datapipes.iter import FileOpener, IterableWrapper


def test_a_decompressed_tar_can_be_iterated(tmp_path):
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        for name in "ab":
            (tmp_path / name).write_text(name * 2)
            archive.add(tmp_path / name, name)
    for kind in ("tar", None):
        [(_, archive)] = FileOpener([tmp_path / "a.tar.gz"], "b").decompress(kind)
        assert [(member.name, archive.extractfile(member).read()) for member in archive] == [("a", b"aa"), ("b", b"bb")]


def test_bzip2_has_torchdatas_name_too(tmp_path):
    (tmp_path / "a").write_bytes(bz2.compress(b"one\ntwo"))
    [(_, file)] = FileOpener([tmp_path / "a"], "b").decompress("bz2")
    assert list(file) == [b"one\n", b"two"]


@pytest.mark.parametrize("workers", [0, 1])
def test_bad_json_raises_the_error_of_json(tmp_path, workers):
    (tmp_path / "bad.json").write_text('{\n"a" 1}')
    with pytest.raises(json.JSONDecodeError, match=r"line 2 of .*bad\.json") as caught:
        list(DataLoader(FileOpener([tmp_path / "bad.json"]).parse_json_files(), None, num_workers=workers))
    assert (caught.value.lineno, caught.value.colno) == (2, 5)


@pytest.mark.parametrize(
    "text",
    [
        "code\nint a = 1; int b;\nint c; int d;\n",
        "hello; world\nfoo\nbar\n",
        "x|y,1\nz|w\nq|r,2\n",
        "a,b\n1,2\n,\n3,4\n",
        'a\n1\n""\n2\n',
        "sep=1,b\n1,2\n",
    ],
)
def test_plain_csv_is_read_as_the_csv_module_reads_it(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    files = FileOpener([tmp_path / "a.csv"])
    assert list(files.parse_csv()) == list(csv.reader(text.splitlines()))
    assert list(files.parse_csv_as_dict()) == list(csv.DictReader(text.splitlines()))


def test_the_csv_modules_limit_is_not_changed_even_while_a_row_is_read():
    seen = set()

    class Watched(io.StringIO):
        def readline(self, size=-1):
            seen.add(csv.field_size_limit())
            return super().readline(size)

    rows = list(IterableWrapper([("a.csv", Watched("a,b\n" * 200))], deepcopy=False).parse_csv())
    assert (len(rows), seen) == (200, {csv.field_size_limit()})


def test_a_dialect_that_the_user_has_registered_is_found():
    csv.register_dialect("bars", delimiter="|")
    try:
        assert list(IterableWrapper([("a.csv", io.StringIO("a|b,c\n"))]).parse_csv(dialect="bars")) == [["a", "b,c"]]
    finally:
        csv.unregister_dialect("bars")


def test_the_csv_modules_limit_is_left_as_it_was(tmp_path):
    (tmp_path / "a.csv").write_text("a," + "b" * 300_000)
    before = csv.field_size_limit(200_000)
    try:
        assert len(list(FileOpener([tmp_path / "a.csv"]).parse_csv())) == 1
        assert csv.field_size_limit() == 200_000
    finally:
        csv.field_size_limit(before)
