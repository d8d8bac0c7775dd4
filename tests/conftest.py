import os
from pathlib import Path

import matplotlib
import pytest
import torch

matplotlib.use("Agg")
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    """The long tests go first, so that no worker is left with one at the end."""
    order = {"test_reproduce.py": 0, "test_whole_runs.py": 1, "test_notebooks.py": 2}
    items.sort(key=lambda item: order.get(item.path.name, len(order)))


@pytest.fixture(autouse=True)
def seeded_and_tidy():
    torch.manual_seed(0)
    yield
    import matplotlib.pyplot as plt

    plt.close("all")


@pytest.fixture(scope="session")
def real_data():
    """A function that returns the data root if it holds a data set, and otherwise skips the test."""

    def root_with(name):
        root = os.environ.get("WINORDX_DATA")
        if not root or not Path(root, name).is_dir():
            pytest.skip(f"needs the real data: set WINORDX_DATA to a folder that holds {name}/")
        return Path(root)

    return root_with
