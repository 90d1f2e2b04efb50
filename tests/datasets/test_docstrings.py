"""Every verb of `Dataset` and `DatasetDict` has an example in its docstring, and the example is true."""

import doctest

import pytest

from feedline import datasets
from feedline.datasets import Dataset, DatasetDict

VERBS = [
    (kind, name)
    for kind in (Dataset, DatasetDict)
    for name in dir(kind)
    if not name.startswith("_")
    and callable(getattr(kind, name))
    and not hasattr(dict, name)
    and name not in ("as_saved", "from_saved")  # These are for the package's own modules.
]


@pytest.mark.parametrize(("kind", "name"), [*VERBS, (datasets, "Dataset"), (datasets, "DatasetDict")])
def test_the_example_is_true(kind, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dataset = Dataset.from_dict({"text": ["a", "b", "c", "d"], "label": [0, 1, 0, 1]})
    scope = vars(datasets) | {"dataset": dataset, "splits": DatasetDict(train=dataset.take(3), test=dataset.skip(3))}
    example = doctest.DocTestParser().get_doctest(getattr(kind, name).__doc__ or "", scope, name, None, None)
    assert example.examples
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0
