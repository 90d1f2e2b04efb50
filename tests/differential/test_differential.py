"""The first programs of each kind. run.py is the long mode."""

import pytest
from differential.run import KINDS, checker


@pytest.mark.parametrize("first", range(0, 150, 50))
@pytest.mark.parametrize("kind", KINDS)
def test_generated_programs_give_what_the_replaced_tool_gives(kind, first, hf):
    for seed in range(first, first + 50):
        checker(kind)(seed)
