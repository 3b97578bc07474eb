import pytest
import torch

from despina import Engine
from despina.engine.layers.cross_attention import CrossAttention
from despina.engine.runner.graphs import MIXED_SIZES, graph_sizes
from despina.engine.runner.recorder import cuda_recorder
from despina.engine.startup.engine_core import load_engine_core
from tests.support.cases import CASES, MIXER_CASES, NO_IMAGE
from tests.support.harness import Harness
from tests.support.replays import counting, run_again
from tests.support.shapes import DEVICE

pytestmark = pytest.mark.device


def test_graph_sizes_cover_every_batch():
    assert graph_sizes(1) == [1]
    assert graph_sizes(20) == [1, 2, 4, 8, 16, 20]
    assert graph_sizes(5000)[-2:] == [480, 512]


@pytest.mark.parametrize("name", ["qwen2", "mllama", "whisper"])
def test_padded_replays_give_the_same_tokens(name, tiny, oracle, kernels):
    harness, replays, padded = Harness(tiny(name)), [], []
    record = cuda_recorder() if DEVICE.type == "cuda" else run_again
    core = harness.new_core(block_size=4, max_num_reqs=4, num_blocks=512, prefix_caching=False)
    core.runner.capture_graphs(counting(record, replays))
    harness.model.decoder.register_forward_pre_hook(lambda _, inputs: padded.append(len(inputs[0])))
    for cases in (CASES[name][-3:], CASES[name][-1:]):  # three rows in a graph of four, then one
        harness.check(core, cases, oracle(name), 4)
        num_tokens = sum(len(harness.prompt(case).token_ids) for case in cases)
        assert replays[-4:] == [num_tokens, *[len(cases)] * 3]
    assert DEVICE.type == "cuda" or (padded[0] in MIXED_SIZES and padded[1:4] == [4] * 3)


def test_prompts_and_decodes_share_a_graph(tiny, oracle, kernels):
    """Gemma 2 has layers with a window and layers without, so each step has two plans."""
    harness, replays, cases = Harness(tiny("gemma2")), [], CASES["gemma2"][1:]
    core = harness.new_core(max_num_reqs=2, token_budget=len(harness.prompt(cases[0]).token_ids) + 2)
    core.runner.capture_graphs(counting(cuda_recorder() if DEVICE.type == "cuda" else run_again, replays))
    harness.check(core, cases, oracle("gemma2"), 3)
    lengths = [len(harness.prompt(case).token_ids) for case in cases]
    assert replays == [lengths[0] + 2, 1 + lengths[1] - 2, 2, 1]


def test_a_batch_with_no_image_skips_the_cross_attention_layers(tiny, oracle, monkeypatch):
    if DEVICE.type == "cpu":  # the CPU's own ops keep what they derive from a step, so cannot replay it
        monkeypatch.setenv("DESPINA_OPS", "reference")
    harness, calls, replays = Harness(tiny("mllama")), [], []
    (layer, *_) = (module for module in harness.model.decoder.modules() if isinstance(module, CrossAttention))
    layer.register_forward_hook(lambda *_: calls.append(1))
    core = harness.new_core(max_num_reqs=1)
    core.runner.capture_graphs(counting(run_again, replays))
    harness.check(core, [NO_IMAGE], oracle("mllama"), 3)
    assert replays[-2:] == [1, 1] and not calls
    harness.check(core, CASES["mllama"][:1], oracle("mllama"), 3)
    assert len(calls) == 3


@pytest.mark.parametrize("name", [*CASES, "mixtral", "glm4_moe", "qwen3_vl_moe"])
def test_every_family_replays_its_decode_steps(name, tiny, oracle):
    harness, calls = Harness(tiny(name)), []
    core = harness.new_core(max_num_reqs=4, num_blocks=512)
    core.runner.capture_graphs(cuda_recorder() if DEVICE.type == "cuda" else harness.model.ops.record)
    harness.model.decoder.register_forward_hook(lambda *_: calls.append(1))
    harness.check(core, (CASES | MIXER_CASES)[name][:3], oracle(name), 12)
    assert len(calls) <= 3  # the prompts


@pytest.mark.gpu
def test_a_gpu_gets_a_profiled_pool_and_graphs(tiny):
    harness = Harness(
        tiny("idefics3"), num_gpu_blocks_override=None, enforce_eager=False, gpu_memory_utilization=0.2
    )
    core = load_engine_core(harness.family, harness.settings, "cuda")
    assert core.runner.graphs is not None
    pool_bytes = core.runner.pool.cells.nbytes
    assert 0.05 < pool_bytes / torch.cuda.mem_get_info()[1] < 0.2


@pytest.mark.gpu
def test_the_child_process_serves_from_the_gpu(tiny, oracle):
    case = CASES["idefics3"][0]
    with Engine(
        tiny("idefics3"), device="cuda", own_process=True, dtype="float32", kv_cache_memory_bytes=1 << 26
    ) as engine:
        output = engine.generate(case.text, images=case.images, max_tokens=12, ignore_eos=True)
    assert output.token_ids == oracle("idefics3").answer(case, 12).token_ids
