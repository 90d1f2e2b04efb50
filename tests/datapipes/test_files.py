"""Pipes that list, open, unpack and parse files."""

import bz2
import gzip
import io
import itertools
import lzma
import os
import tarfile
import zipfile

import psutil
import pytest
import torch
import torch.utils.data.datapipes.iter as theirs
from helpers import assert_resumes_at_every_step
from servers import FileServer

from feedline import DataLoader
from feedline.datapipes import IterDataPipe
from feedline.datapipes.iter import FileLister, FileOpener, FSSpecFileLister, HttpReader, IterableWrapper, archives

ROWS = [["name", "size"], ["café", "1"], ["two\nlines", "007"]]
CLEAN = 'name,size\ncafé,1\n"two\nlines",007\n'


def opened(folder, data, name="a.csv", mode="r"):
    (folder / name).write_bytes(data)
    return FileOpener([folder / name], mode)


def tar(members, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return buffer.getvalue()


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def contents(pipe):
    return {os.path.basename(name): data for name, data in pipe.read_from_stream()}


@pytest.mark.parametrize("options", [{}, {"recursive": True}, {"masks": ["1*", "*.png"], "recursive": True}])
def test_listing_and_reading_agree_with_torch(folder, options):
    for root in (str(folder), [str(folder / "bee"), str(folder / "ant" / "12.jpg")]):
        expected = list(theirs.FileLister(root, **options).open_files("b").read_from_stream(999))
        assert list(FileLister(root, **options).open_files("b").read_from_stream(999)) == expected
    assert list(IterableWrapper([folder]).list_files(**options)) == list(FileLister(folder, **options))


def test_a_missing_folder_raises(tmp_path):
    with pytest.raises(FileNotFoundError, match="nothing"):
        list(FileLister(tmp_path / "nothing"))


@pytest.mark.parametrize("mode", ["r", "b"])
@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").encode("cp1252"),
        ("sep=;\n" + CLEAN.replace(",", ";")).encode(),
        (CLEAN.replace("1\n", "1\r\n\r\n") + "\n \n").encode(),
    ],
)
def test_a_csv_file_as_people_save_it(tmp_path, data, mode):
    files = opened(tmp_path, data, mode=mode)
    assert list(files.parse_csv()) == ROWS
    assert list(files.parse_csv(skip_lines=1, as_tuple=True)) == list(map(tuple, ROWS[1:]))
    assert list(files.parse_csv_as_dict()) == [dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]]


def test_csv_options(tmp_path):
    assert next(iter(opened(tmp_path, f"Sizes\n\n{CLEAN}".encode()).parse_csv_as_dict())) == {
        "name": "café",
        "size": "1",
    }
    files = opened(tmp_path, b"a|b|c,1\nd|e|f,2\n")
    assert next(iter(files.parse_csv(return_path=True))) == (str(tmp_path / "a.csv"), ["a|b|c", "1"])
    assert next(iter(files.parse_csv_as_dict(delimiter="|", fieldnames="x", restkey="y"))) == {
        "x": "a",
        "y": ["b", "c,1"],
    }
    assert len(next(iter(opened(tmp_path, b"a," + b"b" * 300_000).parse_csv()))[1]) == 300_000


def test_lines(tmp_path):
    data = "one\r\n\ntwó".encode()
    assert list(opened(tmp_path, data).readlines(return_path=False)) == ["one", "", "twó"]
    binary = opened(tmp_path, data, mode="b")
    assert list(binary.readlines(strip_newline=False, return_path=False)) == data.splitlines(True)
    assert list(binary.readlines(skip_lines=2, decode=True)) == [(str(tmp_path / "a.csv"), "twó")]


@pytest.mark.parametrize(
    ("data", "parse", "line"),
    [
        (b"a,b\n" * 99 + b'"c"d,e\n', "parse_csv", 100),
        (b'a,b\n"c,d\n', "parse_csv", 2),
        (b"a,b\n" + b"1,2\n" * 70 + b"1,2,3\n", "parse_csv_as_dict", 72),
        (b"a,b\n" * 300_000 + b"\xff\n", "parse_csv", 300_001),
        (b"a,b\n" * 300_000 + b"\xff\n", "readlines", 300_001),
        (b'{\n"a": 1,\n"b" 2}', "parse_json_files", 3),
    ],
    ids=range(6),
)
def test_a_parse_error_names_the_file_and_the_line(tmp_path, data, parse, line):
    with pytest.raises(ValueError, match=rf"ine {line} of .*bad\.txt"):
        list(getattr(opened(tmp_path, data, "bad.txt"), parse)())


MEMBERS = {"in/a.txt": b"first", "in/b.json": b"[1, 2]"}


@pytest.mark.parametrize("held", [0, 99])
def test_archives_and_compression(tmp_path, monkeypatch, held):
    monkeypatch.setattr(archives, "_HELD_BYTES", held)
    tarred, zips = (
        opened(tmp_path, tar(MEMBERS, "w:gz"), "a.tar.gz", "b"),
        opened(tmp_path, zipped(MEMBERS), "a.zip", "b"),
    )
    nested = opened(tmp_path, zipped({"a.tar": tar(MEMBERS)}), "b.zip", "b").load_from_zip().load_from_tar("r|")
    for members in (tarred.load_from_tar(), tarred.decompress().load_from_tar(), zips.load_from_zip(), nested):
        assert contents(members) == {"a.txt": b"first", "b.json": b"[1, 2]"}
        parsed = members.filter(lambda pair: pair[0].endswith("json")).parse_json_files().map(lambda pair: pair[1])
        assert list(DataLoader(parsed, None, num_workers=2)) == [[1, 2]]
    assert next(iter(zips.decompress().load_from_zip()))[0] == str(tmp_path / "a.zip" / "in" / "a.txt")
    for ending, module in {"gz": gzip, "xz": lzma, "bz2": bz2}.items():
        assert (
            list(opened(tmp_path, module.compress(CLEAN.encode()), f"a.{ending}", "b").decompress().parse_csv()) == ROWS
        )


@pytest.mark.parametrize("name", ["../up", "in/../../up", "/etc/up", "..\\up", "C:\\up"])
def test_a_member_cannot_lead_out_of_its_archive(tmp_path, name):
    for pack, load in ((tar, "load_from_tar"), (zipped, "load_from_zip")):
        with pytest.raises(ValueError, match="outside its own folder"):
            list(getattr(opened(tmp_path, pack({name: b"x"}), mode="b"), load)())


def test_a_damaged_archive_is_named(tmp_path):
    whole = tar(MEMBERS)
    for data in (whole[:1024], whole[:1538], whole[:1024] + b"x" * 512 + whole[1536:], b"text"):
        with pytest.raises(ValueError, match=r"Cannot read .*bad"):
            list(opened(tmp_path, data, "bad", "b").load_from_tar())
    with pytest.raises(ValueError, match=r"Cannot read .*bad\.gz"):
        list(opened(tmp_path, gzip.compress(whole)[:60], "bad.gz", "b").decompress().read_from_stream())


def test_webdataset_shards_are_shuffled_divided_and_resumed(tmp_path):
    for shard in range(3):
        files = {f"{n}.{kind}": b"%d" % n for n in range(8 * shard, 8 * shard + 8) for kind in ("cls", "seg.txt")}
        (tmp_path / f"{shard}.tar").write_bytes(tar(files))

    def make():
        samples = FileLister(tmp_path).shuffle().sharding_filter().open_files("b").load_from_tar().webdataset()
        return samples.shuffle(buffer_size=5).map(lambda s: int(s[".cls"].read()) + int(s[".seg.txt"].read()))

    batches = assert_resumes_at_every_step(
        lambda: DataLoader(make(), 4), 9, lambda: DataLoader(make(), 4, num_workers=2)
    )
    stock = torch.utils.data.DataLoader(make(), num_workers=2)
    assert sorted(torch.cat(batches[:6]).tolist()) == sorted(map(int, stock)) == list(range(0, 48, 2))


def test_files_resume_within_a_file(tmp_path):
    for number in range(2):
        (tmp_path / f"{number}.csv").write_text("".join(f"{number},{n}\n" for n in range(700)))
    assert_resumes_at_every_step(lambda: DataLoader(FileLister(tmp_path).open_files().parse_csv(), 90), 20)


def test_thousands_of_files_can_wait_and_be_left_open(tmp_path):
    (tmp_path / "a").write_text("one\ntwo\n")
    before, files = psutil.Process().num_fds(), list(FileOpener([tmp_path / "a"] * 2000).shuffle())
    assert {file.readline() for _, file in files} == {"one\n"}
    assert psutil.Process().num_fds() < before + 200
    assert {line for _, file in files for line in file} == {"two\n"}


def test_a_users_file_may_close_when_the_next_is_asked_for(tmp_path):
    class Opener(IterDataPipe):
        def __iter__(self):
            for _ in range(40):
                with open(tmp_path / "a") as file:
                    yield "a", file

    (tmp_path / "a").write_text("x\n")
    kept = Opener().filter(bool)
    for pipe in (kept.readlines(return_path=False), kept.map(lambda pair: pair[1].read(1)).batch(3).unbatch()):
        assert list(DataLoader(pipe, None, num_workers=2)) == ["x"] * 40


def test_http_is_retried_and_may_skip(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("feedline.storage.remote.FIRST_PAUSE", 0)
    (tmp_path / "a.csv").write_text(CLEAN)
    with FileServer(tmp_path) as server:
        server.faults = itertools.chain([503, None, "drop"], itertools.repeat(None))
        urls = [f"{server.url}/{name}?token=secret" for name in ("a.csv", "none.csv")]
        assert list(HttpReader(urls, skip_on_error=True).parse_csv()) == ROWS
        with pytest.raises(FileNotFoundError, match=r"none\.csv") as caught:
            list(
                DataLoader(
                    IterableWrapper(urls).read_from_http(timeout=20).map(lambda pair: pair[1].read()), num_workers=1
                )
            )
    assert ("none.csv" in caplog.text, "secret" in caplog.text + str(caught.value)) == (True, False)


def test_fsspec(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN)
    (tmp_path / "b.txt").write_text("")
    for root in (str(tmp_path), f"file://{tmp_path}"):
        assert list(FSSpecFileLister(root, "*.csv")) == [f"{root}/a.csv"]
        assert list(IterableWrapper([root]).list_files_by_fsspec("*.csv").open_files_by_fsspec().parse_csv()) == ROWS


def test_a_file_that_is_handed_out_twice_is_whole_each_time(tmp_path):
    def read(pair):
        return pair[1].read()

    for files in (opened(tmp_path, b"x", mode="b"), opened(tmp_path, tar({"a": b"x"}), "a.tar", "b").load_from_tar()):
        cached, (left, right) = files.in_memory_cache().map(read), files.fork(2)
        assert [*cached, *cached, *left.map(read), *right.map(read)] == [b"x"] * 4


@pytest.mark.parametrize(("pack", "load"), [(tar, "load_from_tar"), (zipped, "load_from_zip")])
def test_a_large_member_outlives_the_reading_of_its_archive(tmp_path, monkeypatch, pack, load):
    monkeypatch.setattr(archives, "_HELD_BYTES", 0)
    members = getattr(opened(tmp_path, pack({"a.mp4": b"1", "b.mp4": b"2"}), mode="b"), load)()
    videos = members.webdataset().shuffle().map(lambda sample: sample[".mp4"].read())
    assert sorted(DataLoader(videos, None, num_workers=1)) == [b"1", b"2"]
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))]


def test_prefetch_does_not_pass_a_file_that_is_still_to_be_read():
    def files():
        for _ in range(9):
            with open(__file__, "rb") as file:
                yield file

    assert list(IterableWrapper(files()).prefetch().map(lambda file: file.read(3))) == [b'"""'] * 9


def test_open_files_before_a_prefetch_resume_on_another_worker_count(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "_HELD_BYTES", 0)
    files = opened(tmp_path, tar({f"{n}.txt": b"%d" % n for n in range(40)}), mode="b")

    def make(workers):
        return DataLoader(files.load_from_tar().map(lambda pair: int(pair[1].read())).prefetch(), num_workers=workers)

    assert_resumes_at_every_step(lambda: make(0), 40, lambda: make(1), cuts=[7, 22])
