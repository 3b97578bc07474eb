import pytest
import torch

from despina import Engine
from despina.engine.runner.graphs import graph_sizes
from despina.engine.runner.recorder import cuda_recorder
from despina.engine.step_loop import load_step_loop
from tests.support.cases import CASES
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
    harness, replays = Harness(tiny(name)), []
    record = cuda_recorder() if DEVICE.type == "cuda" else run_again
    loop = harness.new_loop(block_size=4, num_seats=4, num_blocks=512, prefix_caching=False)
    loop.runner.capture_graphs(counting(record, replays))
    for cases in (CASES[name][-3:], CASES[name][-1:]):  # three rows in a graph of four, then one
        harness.check(loop, cases, oracle(name), 4)
    assert len(replays) == 6


@pytest.mark.parametrize("name", CASES)
def test_every_family_replays_its_decode_steps(name, tiny, oracle):
    harness, calls = Harness(tiny(name)), []
    loop = harness.new_loop(num_seats=4, num_blocks=512)
    loop.runner.capture_graphs(cuda_recorder() if DEVICE.type == "cuda" else harness.model.ops.record)
    harness.model.decoder.register_forward_hook(lambda *_: calls.append(1))
    harness.check(loop, CASES[name][:3], oracle(name), 12)
    assert len(calls) <= 3  # the prompts


@pytest.mark.gpu
def test_a_gpu_gets_a_profiled_pool_and_graphs(tiny):
    harness = Harness(
        tiny("idefics3"), num_gpu_blocks_override=None, enforce_eager=False, gpu_memory_utilization=0.2
    )
    loop = load_step_loop(harness.family, harness.settings, "cuda")
    assert loop.runner.graphs is not None
    pool_bytes = 2 * loop.runner.pool.keys.nbytes
    assert 0.05 < pool_bytes / torch.cuda.mem_get_info()[1] < 0.2


@pytest.mark.gpu
def test_the_child_process_serves_from_the_gpu(tiny, oracle):
    case = CASES["idefics3"][0]
    with Engine(
        tiny("idefics3"), device="cuda", own_process=True, dtype="float32", kv_cache_memory_bytes=1 << 26
    ) as engine:
        output = engine.generate(case.text, images=case.images, max_tokens=12, ignore_eos=True)
    assert output.token_ids == oracle("idefics3").answer(case, 12).token_ids
