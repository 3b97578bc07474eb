"""Quantised checkpoints on two ranks, through the real server."""

import pytest

from tests.backend.test_ranks import TWO_RANKS, check
from tests.support.cases import TEXT_CASES
from tests.support.oracle import Oracle
from tests.support.quantized_checkpoints import HYBRID
from tests.support.server import Server


@pytest.fixture(scope="module")
def exact_server(tmp_path_factory):
    """With the reference ops, which round no activation."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DESPINA_OPS", "reference")
        with Server(tmp_path_factory.mktemp("quantized"), "--model-control-mode=explicit") as server:
            yield server


@pytest.mark.parametrize(
    ("name", "way"),
    [("gptq_act_order", "despina"), ("awq_moe", "despina"), ("mxfp4", "transformers"), (HYBRID, "auto")],
)
def test_scales_are_cut_with_their_weights(exact_server, name, way, quantized):
    with exact_server.serving(name, quantized / name, TWO_RANKS | {"model_impl": way}):
        check(exact_server, name, TEXT_CASES[:2], Oracle(quantized / f"{name}_read"))
