"""Cutting, typing and writing CSV."""

import csv
import datetime
import decimal
import gzip
import io
import json
import random

import pyarrow as pa
import pytest
from helpers import run_script
from hypothesis import given
from hypothesis import strategies as st

from feedline import load_dataset
from feedline.datasets import Dataset
from feedline.storage.files import DataFile
from feedline.storage.formats import csv_cells
from feedline.storage.formats.csv import CsvReader
from feedline.storage.formats.csv_types import Kind, least_kind, parse, parse_columns


@pytest.mark.parametrize("options", [{}, {"escapechar": "\\"}, {"quoting": 3}], ids=str)
def test_rows_are_the_same_wherever_the_blocks_are_cut(tmp_path, monkeypatch, options):
    cells = ["a", '5" nail', 'x""y', "", '""', '"a"b"']
    if "quoting" not in options:
        cells += ['"a\nb"', '"\n,""\r\n"', '"a,"', '""""', '"""\n"""', '",\n"']
    if "escapechar" in options:
        cells += ['\\"', '"\\"\n"', "a\\\nb", "\\\\", 'a\\,"b']
    rng = random.Random(0)
    rows = "".join(
        f"\ufeffk,{rng.choice(cells)},{rng.choice(cells)}{rng.choice([chr(10), chr(13)])}" for _ in range(600)
    )
    (path := tmp_path / "a.csv").write_bytes(f"k,v,w\n{rows}".encode())

    def read(size):
        monkeypatch.setattr(csv_cells, "BLOCK_BYTES", size)
        monkeypatch.setattr(csv_cells, "_TAIL_BYTES", size // 4)
        blocks = CsvReader(sep=",", header=0, **options).blocks(DataFile(str(path)))
        return [row for block in blocks for row in block.to_pylist()]

    whole = read(1 << 20)
    assert len(whole) == 600
    for size in (16, 50, 333):
        assert read(size) == whole


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("a,b\n1,\n2.5,x", {"a": [1.0, 2.5], "b": [None, "x"]}),
        ('a,b\n"1",\n2.5,x', {"a": [1.0, 2.5], "b": [None, "x"]}),
        ("a,b\r1,\r2.5,x\r", {"a": [1.0, 2.5], "b": [None, "x"]}),
        ('a,b\r1,"x\ny"\r2.5,z\r', {"a": [1.0, 2.5], "b": ["x\ny", "z"]}),
        ('"a\nz",b\r1,x\r2,y\r', {"a\nz": [1, 2], "b": ["x", "y"]}),
        ('"a\nz",b', {"a\nz": [], "b": []}),
        ("Title\n\na,b", {"a": [], "b": []}),
    ],
)
def test_a_small_file_is_one_block_however_its_lines_end(tmp_path, text, columns):
    (path := tmp_path / "a.csv").write_bytes(text.encode())
    dataset = load_dataset(path, split="train")
    assert dataset.to_dict() == columns
    assert list(load_dataset(path, split="train", streaming=True)) == list(dataset)


def test_a_quote_that_is_never_closed_is_refused_by_its_line(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_cells, "BLOCK_BYTES", 100)
    monkeypatch.setattr(csv_cells, "_LONGEST_QUOTE", 1000)
    (tmp_path / "a.csv").write_text("a,b\n" + "1,x\n" * 99 + '2,"y\n' + "1,x\n" * 999)
    with pytest.raises(ValueError, match=r"Line 101 of .*a\.csv opens a quote"):
        load_dataset(tmp_path / "a.csv")


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_bad_row_in_a_late_block_is_named(tmp_path, monkeypatch, end):
    monkeypatch.setattr(csv_cells, "BLOCK_BYTES", 100)
    (tmp_path / "a.csv").write_text("a,b\n" + "1,x\n" * 99 + "2,y,z\n" + "1,x\n" * 99, newline=end)
    with pytest.raises(ValueError, match=r"Row #101: .*2,y,z"):
        load_dataset(tmp_path / "a.csv")


def test_blank_lines_may_fill_a_whole_block(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_cells, "BLOCK_BYTES", 20)
    (tmp_path / "a.csv").write_text("a,b\n1,x\n" + "\n" * 99 + "2,y\n")
    assert load_dataset(tmp_path / "a.csv", split="train").to_dict() == {"a": [1, 2], "b": ["x", "y"]}


def test_a_program_that_leaves_a_stream_unfinished_exits_cleanly(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"a,b\n") + gzip.compress(b"1,some words\n" * 10**6, 1) * 30)
    code = """
        import sys
        from feedline.storage.formats.csv import CsvReader
        from feedline.storage.files import DataFile
        print(len(next(blocks := CsvReader().blocks(DataFile(sys.argv[1])))) > 0)
    """
    for _ in range(4):
        assert run_script(tmp_path, code, tmp_path / "a.csv.gz").strip() == "True"


CELLS = [None, "1", "-2", " 3", "1.5", "+1.5", "+49", "007", "1e3", "NA", "nan", "inf", "true", "False", "x", "1x"]
CELLS += ["9007199254740993", "1,5", "1.234", "0x1F", "e"]


@given(
    st.lists(st.lists(st.sampled_from(CELLS), min_size=2, max_size=2), min_size=2, max_size=6),
    st.sampled_from([(".", None), (",", "."), (".", ","), (".", ".")]),
)
def test_a_column_is_typed_as_it_would_be_alone(cells, marks):
    columns = {str(number): pa.array(column, pa.string()) for number, column in enumerate(cells)}
    found = parse_columns(columns, {name: least_kind(column, *marks) for name, column in columns.items()}, *marks)
    for name, column in columns.items():
        kind = next(kind for kind in Kind if parse(column, kind, *marks) is not None)
        assert found[name] == (kind, parse(column, kind, *marks))


@given(
    st.lists(
        st.tuples(
            st.none() | st.text(st.sampled_from('a",;.\r\n é')),
            st.none() | st.integers(-99, 99),
            st.none() | st.sampled_from([0.5, -4.0, float("inf"), float("nan")]),
            st.none() | st.booleans(),
            st.none() | st.just(datetime.datetime(2031, 5, 6, 7, 8)),
            st.none() | st.just(decimal.Decimal("1.50")),
        ),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from(",;\t.]"),
    st.integers(1, 6),
)
def test_it_is_written_as_python_writes_it(rows, separator, width):
    names, rows = ["a,", 'b"', "c", "d", "e", "f"][:width], [row[:width] for row in rows]
    Dataset.from_list([dict(zip(names, row, strict=True)) for row in rows]).to_csv(ours := io.StringIO(), sep=separator)
    csv.writer(theirs := io.StringIO(), delimiter=separator).writerows([names, *rows])
    assert ours.getvalue() == theirs.getvalue()


@given(st.lists(st.floats(allow_nan=False), min_size=1, max_size=5))
def test_written_floats_keep_their_value(values):
    Dataset.from_dict({"x": values, "in": [[value] for value in values]}).to_csv(file := io.StringIO())
    rows = list(csv.reader(file.getvalue().splitlines()))[1:]
    assert [(float(x), *json.loads(inner)) for x, inner in rows] == [(value, value) for value in values]
