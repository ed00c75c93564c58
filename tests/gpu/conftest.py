import pytest

from gpu.machines import using


@pytest.fixture(autouse=True)
def device_is_not_overridden(monkeypatch):
    monkeypatch.delenv("GRADCLINIC_DEVICE", raising=False)


@pytest.fixture
def gpu(request):
    """Puts the test's own process on the machine that it is parametrised with."""
    with using(request.param):
        yield
