from concurrent.futures import ThreadPoolExecutor

import pytest

from gradclinic_grader.grading.examination import examine
from gradclinic_grader.grading.workers import Workers
from gradclinic_grader.kernels.launcher import Launcher
from grading.tiny import Classroom


@pytest.fixture(scope="session")
def launcher():
    """One warm parent for all these tests, as for a whole class."""
    launcher = Launcher()
    yield launcher
    launcher.close()


@pytest.fixture(scope="session")
def workers(launcher):
    with ThreadPoolExecutor(2) as pool:
        yield Workers(lambda job: pool.submit(examine, job, launcher), lambda: 4)


@pytest.fixture
def room(tmp_path, workers):
    return Classroom(tmp_path, workers)
