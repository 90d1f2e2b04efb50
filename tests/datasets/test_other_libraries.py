"""Objects of other libraries are known by their classes."""

import pandas as pd
import pytest

from feedline.datasets import ClassLabel, Dataset, Features, List, Value


@pytest.mark.parametrize("kind", [pd.Series, pd.Index, pd.array])
def test_a_pandas_column_keeps_its_type_and_its_nulls(kind):
    dataset = Dataset.from_dict({"n": kind([1, None], dtype="Int16")})
    assert (dataset.features["n"], dataset["n"]) == (Value("int16"), [1, None])


def test_the_features_of_datasets_become_ours(hf):
    theirs = {"y": hf.ClassLabel(names=["a"]), "x": hf.Sequence(hf.Value("int8"))}
    assert Features(theirs) == {"y": ClassLabel(names=["a"]), "x": List(Value("int8"))}


def test_a_jax_array_keeps_its_type():
    jnp = pytest.importorskip("jax.numpy")
    assert Dataset.from_dict({"x": jnp.ones((2, 3), "int16")}).features["x"] == List(Value("int16"))
