"""A state is accepted or refused by the data and the steps, and never by a name or a message."""

import dataclasses
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from stored import cases, digest_cases, stream_cases
from stored.digest_cases import files

from feedline import DataLoader
from feedline.datasets._io import reading
from feedline.datasets._stream.steps import Filter, Map
from feedline.storage.formats.csv import CsvReader
from feedline.streams.identity import StepIdentity
from feedline.streams.plan import Plan
from feedline.streams.shards import Shards

STORED = Path(__file__).parents[1] / "stored" / "0.1"
OLD = {name: make for name, make in (cases.STATES | stream_cases.STATES).items() if "stream" in name}
OLD |= {name: cases.STATES[name] for name in ("packed", "interleaved")}
del OLD["stream_in_torchdata"]


def descendants(kind):
    return [kind, *(each for child in kind.__subclasses__() for each in descendants(child))]


@pytest.fixture
def reword(monkeypatch):
    def change():
        for kind in descendants(Plan) + descendants(Shards):
            if "describe" in vars(kind):
                monkeypatch.setattr(kind, "describe", lambda self: "some other words")
        for kind in (Map, Filter):
            monkeypatch.setattr(kind, "name", "some other words")

    return change


def test_streams_have_the_digests_of_the_first_release_however_they_are_worded(reword, tmp_path):
    reword()
    found = digest_cases.digests(tmp_path)
    assert found == json.loads((STORED / "stream_digests.json").read_text())
    assert len(set(found.values())) == len(found)


@pytest.mark.parametrize("name", OLD)
def test_old_and_new_states_load_after_rewording(name, reword, tmp_path):
    old = json.loads((STORED / f"{name}.json").read_text())
    source = OLD[name](tmp_path)
    batches = iter(source)
    next(batches)
    new = {"state": json.loads(json.dumps(source.state_dict())), "rest": cases.plain(list(batches))}
    reword()
    for saved in (old, new):
        source = OLD[name](tmp_path)
        source.load_state_dict(saved["state"])
        assert cases.plain(list(source)) == saved["rest"] != []


@pytest.mark.parametrize("name", ["stream_windows", "stream_windows_own"])
def test_an_old_state_is_refused_for_other_data(name, tmp_path):
    stream = stream_cases.parquet(tmp_path)
    pq.write_table(pa.table({"id": [7, 8, 9]}), tmp_path / "00.parquet")
    with pytest.raises(ValueError, match="other data"):
        (stream if "own" in name else DataLoader(stream, 5)).load_state_dict(
            json.loads((STORED / f"{name}.json").read_text())["state"]
        )


def test_a_new_option_of_a_reader_counts_only_if_it_is_set(monkeypatch, tmp_path):
    state = files(tmp_path, "csv").state_dict()
    later = dataclasses.make_dataclass("Renamed", [("comment", str, "#")], bases=(CsvReader,))
    monkeypatch.setitem(reading.READERS, "csv", later)
    files(tmp_path, "csv").load_state_dict(state)
    files(tmp_path, "csv", comment="#").load_state_dict(state)
    with pytest.raises(ValueError, match="other data"):
        files(tmp_path, "csv", comment=";").load_state_dict(state)


@pytest.mark.parametrize("kind", ["batch", "a later kind"])
def test_a_new_field_counts_only_if_it_is_set_and_a_new_version_always(kind):
    before = StepIdentity(kind, size=2).encoded()
    assert StepIdentity(kind, size=2, pads=None).encoded() == before
    assert StepIdentity(kind, size=2, pads=True).encoded() != before
    assert StepIdentity(kind, version=2, size=2).encoded() != before
