"""The three global generators are saved and restored exactly, as raw memory or by their public calls."""

import json
import logging
import random

import numpy as np
import pytest
import torch

from feedline.core.user_code import generators


def draws():
    """Each normal draw of Python's or NumPy's either leaves a spare one or uses it."""
    return random.gauss(), random.random(), np.random.normal(), np.random.random(), torch.rand(()).item()


def forget_layouts():
    generators._python_memory.cache_clear()
    generators._numpy_memory.cache_clear()


@pytest.fixture(autouse=True)
def generators_as_they_were():
    bit_generator, before = np.random.get_bit_generator(), generators.snapshot()
    yield
    forget_layouts()
    np.random.set_bit_generator(bit_generator)
    generators.restore(before)


@pytest.mark.parametrize("with_spares", [False, True])
def test_an_unknown_layout_is_left_alone_and_gives_the_same_states(with_spares, monkeypatch, caplog):
    generators.seed(1)
    for _ in range(2 - with_spares):
        draws()
    saved = json.dumps(generators.snapshot().to_json())
    expected = [draws(), draws()]
    generators.restore(generators.Snapshot.from_json(json.loads(saved)))

    other_layout, check = np.zeros(625, np.uint32), generators._checked_memory
    monkeypatch.setattr(
        generators, "_checked_memory", lambda name, _, state: check(name, other_layout.ctypes.data, state)
    )
    forget_layouts()
    with caplog.at_level(logging.INFO, "feedline"):
        assert json.dumps(generators.snapshot().to_json()) == saved
        generators.seed(2)
        draws()
        generators.restore(generators.Snapshot.from_json(json.loads(saved)))
    assert [draws(), draws()] == expected
    assert not other_layout.any()
    assert [message.split("'")[0] for message in caplog.messages] == ["Python", "NumPy"]


def test_the_installed_layouts_are_known():
    forget_layouts()
    assert generators._python_memory() is not None
    assert generators._numpy_memory(np.random.get_bit_generator()) is not None


@pytest.mark.parametrize("with_spares", [False, True])
@pytest.mark.parametrize("algorithm", [np.random.MT19937, np.random.PCG64])
def test_a_restored_snapshot_repeats_the_draws(algorithm, with_spares):
    np.random.set_bit_generator(algorithm(0))
    generators.seed(1)
    for _ in range(2 - with_spares):
        draws()
    state = generators.snapshot()
    expected = draws()
    generators.restore(state)
    assert draws() == expected
