"""Each form of quantised model is captured on the emulated GPU, in our families and in transformers' code."""

import pytest

from despina.engine.ops import quantized_check
from despina.engine.runner import graphs
from despina.engine.startup import warm_up
from tests.support.cases import TEXT_CASES
from tests.support.emulated_loads import Loaded
from tests.support.oracle import Oracle
from tests.support.quantized_checkpoints import FORMATS

pytestmark = pytest.mark.usefixtures("short_loads")
both_ways = pytest.mark.parametrize("way", ["auto", "transformers"])
SMALL_POOL = {"num_gpu_blocks_override": 128}


def short_steps(monkeypatch):
    """Prepare only for steps of up to 16 tokens, which need one tiling. Return the setting for that."""
    monkeypatch.setattr(quantized_check, "_ROW_COUNTS", (1, 9))
    monkeypatch.setattr(graphs, "MIXED_SIZES", (16,))
    monkeypatch.setattr(warm_up, "_PROMPT_LENGTH", 15)  # a prompt of one token shares its step
    return {"max_num_batched_tokens": 16}


# Both ways read a format with the same code, and launch the same kernels. transformers' code differs in the
# modules that are replaced: layers with a bias, with a reordered input, and each way of storing experts.
IN_TRANSFORMERS_CODE = ["ct_fp8_channel", "gptq_act_order", "awq_moe", "mxfp4", "modelopt_nvfp4_stacks"]
# Steps of over 16 tokens take other tiles, in which these formats' inputs are quantised too. For the others,
# test_quantized.py has those tiles.
WITH_LONG_STEPS = ["ct_w8a8", "ct_fp8_channel"]
WITH_SHARED_EXPERT = "fp8_hybrid"  # on a GPU, that expert's codes join the others'


@pytest.mark.parametrize(
    ("name", "way"),
    [(name, "auto") for name in [*FORMATS, WITH_SHARED_EXPERT]]
    + [(name, "transformers") for name in IN_TRANSFORMERS_CODE],
)
def test_a_published_format_is_captured(name, way, gpu, quantized, monkeypatch):
    steps = {} if name in WITH_LONG_STEPS else short_steps(monkeypatch)
    loaded = Loaded(gpu, quantized / name, model_impl=way, **SMALL_POOL, **steps)
    loaded.check_against(Oracle(quantized / f"{name}_read"), TEXT_CASES[2:], 0.25)
    loaded.check_graphs_equal_eager_steps()


@pytest.mark.parametrize(
    ("name", "kind", "way"),
    [
        ("llama", "int8", "auto"),
        ("llama", "int4", "auto"),
        ("llama", "int4", "transformers"),
        ("qwen3_moe", "fp8", "auto"),
        ("qwen3_moe", "fp8", "transformers"),
    ],
)
def test_a_model_that_is_quantised_at_load_is_captured(name, kind, way, gpu, tiny, monkeypatch):
    """Llama also has an FP8 cache."""
    options = SMALL_POOL | short_steps(monkeypatch)
    if name == "llama":
        options["kv_cache_dtype"] = "fp8"
    loaded = Loaded(gpu, tiny(name), model_impl=way, quantization=kind, **options)
    loaded.check_graphs_equal_eager_steps()


@both_ways
def test_random_weights_are_drawn_on_the_gpu(way, gpu, quantized, monkeypatch):
    """The timed parts of ci/gpu.sh load their models so."""
    steps = short_steps(monkeypatch)
    loaded = Loaded(gpu, quantized / "fp8_moe", model_impl=way, load_format="dummy", **SMALL_POOL, **steps)
    assert loaded.core.runner.model.is_quantized
    loaded.check_graphs_equal_eager_steps()
