"""A state is accepted by the pipe that saved it and by no other, however the steps are worded."""

import json
import random
from pathlib import Path

import pytest
from stored import pipe_step_cases as cases

from feedline.data import DataLoader
from feedline.datapipes._steps.ops import Op
from feedline.datapipes.iter import IterableWrapper, SampleMultiplexer, mapping
from feedline.streams.plan import Plan

RELEASED = json.loads((Path(cases.__file__).parent / "0.1" / "pipe_steps.json").read_text())


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cases.write_files()


def descendants(kind):
    return [kind, *(each for child in kind.__subclasses__() for each in descendants(child))]


@pytest.mark.parametrize("name", cases.PIPES)
def test_old_and_new_states_go_on_after_every_step_is_reworded(name, monkeypatch):
    states = [RELEASED[name], cases.interrupted(name)]
    for kind in descendants(Plan):
        monkeypatch.setattr(kind, "describe", lambda _: "a reworded step")
    monkeypatch.setattr(Op, "name", "a reworded op")
    assert "a reworded step" in cases.loader(name).explain()
    for saved in states:
        (loader := cases.loader(name)).load_state_dict(saved["state"])
        assert list(loader) == saved["rest"] != []


@pytest.mark.parametrize("name", cases.PIPES)
def test_the_states_of_all_other_pipes_are_refused(name):
    loader = cases.loader(name)
    for other in RELEASED.keys() - {name}:
        with pytest.raises(ValueError, match="saved on other data"):
            loader.load_state_dict(RELEASED[other]["state"])


def draws(number):
    return ((number, random.random()) for _ in range(3))


LONG = {
    "flatmap": lambda: IterableWrapper(range(600)).flatmap(draws),
    "enumerate": lambda: IterableWrapper(range(1800)).enumerate(),
    "mix": lambda: SampleMultiplexer({IterableWrapper(range(900)): 1, IterableWrapper(range(900, 1800)): 1}),
}


@pytest.mark.parametrize("name", LONG)
def test_a_state_from_past_the_first_chunk_holds_the_step_s_own_count(name, monkeypatch):
    monkeypatch.setattr(mapping, "_UNROLLED_BYTES", 0)  # The generators then draw while they are being flattened.
    source, resumed = (DataLoader(LONG[name](), 100, collate_fn=list, seed=1) for _ in range(2))
    batches = iter(source)
    for _ in range(12):
        next(batches)
    resumed.load_state_dict(source.state_dict())
    assert list(resumed) == list(batches) != []
