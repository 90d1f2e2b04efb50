"""States that an earlier release saved over users' own classes go on with the same batches and the same draws."""

import json
from pathlib import Path

import pytest
import torch
from helpers import through_json
from stored import loader_cases as cases

SAVED = json.loads((Path(__file__).parents[1] / "stored" / "0.1" / "loaders.json").read_text())


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("name", cases.STATES)
def test_a_saved_state_goes_on_exactly(name, saved_again):
    with cases.as_rank(name):
        torch.manual_seed(99)  # Not the seed that it was saved under.
        loader, rest = cases.STATES[name][1](), SAVED[name]["rest"]
        loader.load_state_dict(SAVED[name]["state"])
        if saved_again:
            assert cases.following([next(cases.endless(loader))]) == rest[:1]
            state, loader, rest = through_json(loader.state_dict()), cases.STATES[name][1](), rest[1:]
            loader.load_state_dict(state)
        assert cases.following(cases.endless(loader))[: len(rest)] == rest
