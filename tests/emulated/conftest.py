import pytest

from tests.support.emulated_gpu import emulated_gpu


@pytest.fixture
def gpu(monkeypatch):
    """An emulated H100, on which a slow path fails the load."""
    monkeypatch.setenv("DESPINA_OPS", "kernels")
    with emulated_gpu() as emulated:
        yield emulated
