import os

# Test workers share the cores; torch's own threads would only fight over them.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the slow tests, and only those")


def pytest_collection_modifyitems(config, items):
    wanted, others = [], []
    for item in items:
        is_slow = item.get_closest_marker("slow") is not None
        (wanted if is_slow == config.getoption("--slow") else others).append(item)
    config.hook.pytest_deselected(items=others)
    items[:] = wanted


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def progress_file(tmp_path_factory, monkeypatch):
    """No test may touch the progress of whoever runs it."""
    path = tmp_path_factory.mktemp("progress") / "progress.jsonl"
    monkeypatch.setenv("GRADCLINIC_PROGRESS", str(path))
    return path
