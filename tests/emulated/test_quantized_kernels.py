"""FP8 models on the emulated GPU: with torch's kernels for many rows, and after one of ours has failed."""

import logging
from dataclasses import replace

import pytest

from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.models.registry import load_family
from despina.engine.ops import quantized_check, selection
from despina.engine.ops.cuda import kernels
from despina.engine.request import Prompt
from despina.engine.runner import graphs
from despina.engine.startup import loading
from despina.engine.startup.engine_core import load_engine_core
from tests.support.checkpoints import save_checkpoint
from tests.support.harness import run_prompts
from tests.support.mixer_models import MIXER_MODELS

PROMPTS = [Prompt([5, 6, 7, 8, 5]), Prompt([9, 10])]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A Qwen3-MoE whose first layer has experts, wide enough to be quantised. The second is dense."""
    sizes = {"num_hidden_layers": 2, "num_experts": 4, "moe_intermediate_size": 32}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(MIXER_MODELS, "qwen3_moe", lambda make=MIXER_MODELS["qwen3_moe"]: make(**sizes))
        return save_checkpoint("qwen3_moe", tmp_path_factory.mktemp("experts"))


@pytest.fixture
def load(folder, gpu, monkeypatch):
    """Load the model with these changes to the ops. Only its quantised kernels are checked."""
    monkeypatch.setattr(selection, "compare_with_reference", lambda *_: None)
    monkeypatch.setattr(loading, "warm_up", lambda *_: None)
    monkeypatch.setattr(quantized_check, "_ROW_COUNTS", (1,))
    monkeypatch.setattr(quantized_check, "_passed", set())
    monkeypatch.setitem(graphs._SIZES, "cuda", (2,))
    monkeypatch.setattr(graphs, "MIXED_SIZES", (16,))
    ops = kernels.KERNEL_OPS

    def load(**changes):
        monkeypatch.setattr(kernels, "KERNEL_OPS", replace(ops, **changes))
        options = {"dtype": "bfloat16", "quantization": "fp8", "enable_prefix_caching": False}
        sizes = {"num_gpu_blocks_override": 32, "max_num_seqs": 2, "max_model_len": 320}
        settings = parse_settings({"model": str(folder), **options, **sizes})
        return load_engine_core(load_family(Checkpoint.open(settings)), settings, "cuda")

    return load


def broken(*arguments):
    raise RuntimeError("it does not compile")


def errors_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.ERROR]


def test_a_long_prompt_takes_torchs_kernels_and_a_shorter_one_ours(load, gpu, monkeypatch):
    prompt = Prompt([3 + 7 * place % 200 for place in range(260)])
    core = load()
    gpu.launches.clear()
    run_prompts(core, [Prompt(prompt.token_ids[:255])], 1)
    assert gpu.launches["matmul_kernel"] == 9 and not gpu.launches["sum_sorted_kernel"]
    gpu.launches.clear()
    (outside,) = run_prompts(core, [prompt], 1)
    # The last MLP and the head get only the sampled row, so they are left to our kernel.
    assert gpu.launches["matmul_kernel"] == 3 and gpu.launches["sum_sorted_kernel"] == 1

    monkeypatch.setenv("DESPINA_OUTSIDE_KERNELS", "none")
    core = load()
    gpu.launches.clear()
    (own,) = run_prompts(core, [prompt], 1)
    assert gpu.launches["matmul_kernel"] == 9
    likeliest = list(own.logprobs[0])[:5]
    expected = [own.logprobs[0][token] for token in likeliest]
    assert [outside.logprobs[0][token] for token in likeliest] == pytest.approx(expected, abs=0.1)


def test_products_that_fall_back_to_the_reference_are_right_in_graphs(load, gpu, monkeypatch, caplog):
    monkeypatch.setenv("DESPINA_OPS", "auto")
    core = load(pack_quantized=broken)
    (message,) = errors_in(caplog)
    assert "it does not compile" in message
    num_replays = gpu.stream.num_replays
    replayed = run_prompts(core, PROMPTS, 3)
    assert gpu.stream.num_replays >= num_replays + 3
    core.runner.graphs = None
    assert replayed == run_prompts(core, PROMPTS, 3)


def test_experts_that_fall_back_to_the_reference_get_no_graphs(load, monkeypatch, caplog):
    monkeypatch.setenv("DESPINA_OPS", "auto")
    core = load(experts=broken)
    (message,) = errors_in(caplog)
    assert "without graphs" in message and core.runner.graphs is None
    answers = run_prompts(core, PROMPTS, 3)
    assert [(len(answer.token_ids), answer.failure) for answer in answers] == [(3, None)] * 2
