"""Each form of quantised model is captured on the emulated GPU, in our families and in transformers' code."""

import pytest

from tests.support.cases import TEXT_CASES
from tests.support.emulated_loads import Loaded
from tests.support.oracle import Oracle
from tests.support.quantized_checkpoints import FORMATS

pytestmark = pytest.mark.usefixtures("short_loads")
both_ways = pytest.mark.parametrize("way", ["auto", "transformers"])
SMALL_POOL = {"num_gpu_blocks_override": 128}


@both_ways
@pytest.mark.parametrize("name", FORMATS)
def test_a_published_format_is_captured(name, way, gpu, quantized):
    loaded = Loaded(gpu, quantized / name, model_impl=way, **SMALL_POOL)
    loaded.check_against(Oracle(quantized / f"{name}_read"), TEXT_CASES[2:], 0.25)
    loaded.check_graphs_equal_eager_steps()


@both_ways
@pytest.mark.parametrize(("name", "kind"), [("llama", "int8"), ("llama", "int4"), ("qwen3_moe", "fp8")])
def test_a_model_that_is_quantised_at_load_is_captured(name, kind, way, gpu, tiny):
    loaded = Loaded(gpu, tiny(name), model_impl=way, quantization=kind, kv_cache_dtype="fp8", **SMALL_POOL)
    loaded.check_graphs_equal_eager_steps()


@both_ways
def test_random_weights_are_drawn_on_the_gpu(way, gpu, quantized):
    """The timed parts of ci/gpu.sh load their models so."""
    loaded = Loaded(gpu, quantized / "fp8_moe", model_impl=way, load_format="dummy", **SMALL_POOL)
    assert loaded.core.runner.model.is_quantized
    loaded.check_graphs_equal_eager_steps()
