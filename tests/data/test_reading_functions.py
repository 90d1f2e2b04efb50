"""What is learnt from a user's function without running it."""

import json
import random
import site

import pytest

from feedline.core.user_code.functions import is_library
from feedline.core.user_code.held_generators import HeldState
from feedline.data import default_collate

GENERATOR = random.Random(0)


def written_in(file):
    return eval(compile("lambda: None", file, "eval"))


@pytest.mark.parametrize("folder", [site.getsitepackages()[0], site.getusersitepackages()])
def test_installed_code_is_a_librarys_and_code_in_a_folder_beside_it_is_not(folder):
    assert is_library(written_in(f"{folder}/package/module.py"))
    assert not is_library(written_in(f"{folder}-mine/module.py"))


def test_python_feedline_and_compiled_code_are_libraries():
    assert all(map(is_library, (json.dumps, default_collate, len)))


def test_a_generator_that_only_an_inner_function_names_is_found():
    def shuffled(items):
        return sorted(items, key=lambda _: GENERATOR.random())

    assert HeldState(shuffled).generators == [GENERATOR]
