import os
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import photo
from hypothesis import HealthCheck, settings

os.environ.update(HF_HUB_OFFLINE="1", HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_DISABLE_TELEMETRY="1", JAX_PLATFORMS="cpu")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Importing it would ask PyPI for a newer release.
os.environ["HF_ENDPOINT"] = "http://127.0.0.1:9"  # Tests of the Hub start their own.

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    np.random.seed(0)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


@pytest.fixture(scope="session")
def hf(tmp_path_factory):
    """Hugging Face `datasets`, offline and with a cache of its own."""
    os.environ["HF_HOME"] = str(tmp_path_factory.mktemp("hf"))
    import datasets

    datasets.disable_progress_bars()
    return datasets


@pytest.fixture(scope="session")
def public_data():
    """Third-party test files, which are kept beside the checkout."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public test files are not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """24 JPEGs and PNGs of many sizes, in three classes. Do not change them."""
    root = tmp_path_factory.mktemp("folder")
    for number in range(24):
        path = root / ("ant", "bee", "cow")[number % 3] / f"{number}.{('jpg', 'png')[number % 2]}"
        path.parent.mkdir(exist_ok=True)
        photo(40 + 3 * number, 100 - 2 * number, number).convert("L" if number % 5 == 0 else "RGB").save(path)
    return root
