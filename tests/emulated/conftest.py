from functools import cache

import pytest

from despina.engine.ops import quantized_check, selection
from despina.engine.runner import encoder_runner, graphs
from tests.support.emulated_gpu import emulated_gpu

self_test_once = cache(selection.compare_with_reference)


@pytest.fixture
def gpu(monkeypatch):
    """An emulated H100, on which a slow path fails the load."""
    monkeypatch.setenv("DESPINA_OPS", "kernels")
    with emulated_gpu() as emulated:
        yield emulated


@pytest.fixture
def short_loads(monkeypatch):
    """Loads prepare only for steps of up to 64 tokens, so they compile and capture less."""
    monkeypatch.setattr(selection, "compare_with_reference", self_test_once)
    monkeypatch.setattr(quantized_check, "_ROW_COUNTS", (1, 9, 40))
    monkeypatch.setattr(quantized_check, "_passed", set())
    monkeypatch.setattr(graphs, "MIXED_SIZES", (16, 48, 64))
    monkeypatch.setattr(encoder_runner, "_MAX_GRAPHS", 2)
    monkeypatch.setitem(encoder_runner._MAX_BATCH_ROWS, "cuda", 256)
