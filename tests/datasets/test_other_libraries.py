"""Objects of other libraries are known by their classes."""

import pandas as pd
import pytest
from helpers import run_script

from feedline.datasets import ClassLabel, Dataset, Features, List, Value


@pytest.mark.parametrize("kind", [pd.Series, pd.Index, pd.array])
def test_a_pandas_column_keeps_its_type_and_its_nulls(kind):
    dataset = Dataset.from_dict({"n": kind([1, None], dtype="Int16")})
    assert (dataset.features["n"], dataset["n"]) == (Value("int16"), [1, None])


def test_the_features_of_datasets_become_ours(hf):
    theirs = {"y": hf.ClassLabel(names=["a"]), "x": hf.Sequence(hf.Value("int8"))}
    assert Features(theirs) == {"y": ClassLabel(names=["a"]), "x": List(Value("int8"))}


def test_a_jax_array_keeps_its_type(tmp_path):
    code = """
        import jax.numpy as jnp, feedline
        print(feedline.datasets.Dataset.from_dict({"x": jnp.ones((2, 3), "int16")}).features["x"])
    """  # JAX starts threads, and so stays out of this process, which later tests fork.
    assert run_script(tmp_path, code) == "List(Value('int16'))\n"
