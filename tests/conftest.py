import os
from functools import cache

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if HAS_GPU:
    os.environ["DESPINA_OPS"] = "kernels"  # a fallback fails the test
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # float32 is compared with the CPU's
else:
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is first imported
pytest.register_assert_rewrite("tests.support")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # Long files first, so that both workers end together.
    items.sort(
        key=lambda item: (
            item.path.stem != "test_parity",
            item.nodeid.startswith(("tests/engine", "tests/multi")),
        )
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny checkpoint, by its name in tests.support.checkpoints."""
    from tests.support.checkpoints import save_checkpoint

    return cache(lambda name: save_checkpoint(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def oracle(tiny):
    from tests.support.oracle import Oracle

    return cache(lambda name: Oracle(name if "/" in name else tiny(name.removesuffix("_mistral"))))


@pytest.fixture
def kernels(monkeypatch):
    """Engines use the GPU kernels: compiled if there is a GPU, else interpreted."""
    monkeypatch.setenv("DESPINA_OPS", "kernels")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A real Triton, started by `despina serve`. Tests add their models to it."""
    from tests.support.server import Server

    with Server(tmp_path_factory.mktemp("repository"), "--model-control-mode=explicit") as server:
        yield server
