"""Models with no KV cache on the emulated GPU: their dtype, their memory, their graphs and their results."""

import numpy as np
import pytest
import torch
import triton

from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.models.registry import load_family
from despina.engine.quantization.rounding import quantize
from despina.engine.quantization.schemes import AT_LOAD
from despina.engine.request import Pooling, Prompt, Request
from despina.engine.startup.engine_core import load_engine_core
from despina.errors import LoadError
from tests.support.text_encoders import CONTEXT, TinyEncoder, cosines, random_inputs

pytestmark = pytest.mark.usefixtures("short_loads")

TOKEN_BUDGET = 96
EACH_TOKEN = Pooling("token_embed", is_activated=False, reads_all_tokens=True)


def load(folder, **values):
    settings = parse_settings({"model": str(folder), "max_num_batched_tokens": TOKEN_BUDGET, **values})
    return load_engine_core(load_family(Checkpoint.open(settings)), settings, "auto")


def token_states(core, inputs):
    for request_id, token_ids in enumerate(inputs):
        core.scheduler.add(Request(request_id, Prompt(token_ids), max_tokens=1, pooling=EACH_TOKEN))
    states = {}
    while core.scheduler.has_work:
        outputs = core.step()
        assert not outputs.failures
        states |= {row[0]: row[-1] for row in outputs.rows}
    return np.concatenate([states[request_id] for request_id in range(len(inputs))])


def round_weights(model, kind):
    """Give transformers' model the values of our codes. Both of its layers are outer ones."""
    for path, layer in model.base_model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            keeps_8_bits = kind == "int4" and path.endswith("mlp.Wo")
            codes = quantize(layer.weight, AT_LOAD["int8" if keeps_8_bits else kind])
            layer.weight.copy_(codes.dequantize(torch.float32))


@pytest.mark.parametrize(
    ("name", "quantization", "dtype", "least"),
    [
        ("xlm-roberta", None, torch.float16, 0.9999),
        ("modernbert", None, torch.float16, 0.9999),
        ("embeddinggemma", None, torch.bfloat16, 0.995),
        ("bert", "int8", torch.float16, 0.999),
        ("modernbert", "int4", torch.float16, 0.999),
        ("embeddinggemma", "fp8", torch.bfloat16, 0.95),
    ],
)
def test_an_encoder_gives_transformers_states_in_graphs_and_beyond(
    name, quantization, dtype, least, gpu, tmp_path
):
    tiny = TinyEncoder(name, tmp_path)
    core = load(tmp_path, quantization=quantization)
    if quantization:
        round_weights(tiny.model, quantization)
    assert core.runner.model.dtype == dtype
    assert core.runner.pool.num_blocks * core.runner.pool.block_size == TOKEN_BUDGET
    assert core.stats().num_fallbacks == 0

    new_kernels = []
    num_waits = gpu.stream.num_waits
    for lengths, num_graphs in [([1], 1), ([13, 1, 22, 5], 1), ([CONTEXT, 1, 27, 9], 0)]:
        inputs = random_inputs(lengths)
        num_replays = gpu.stream.num_replays
        with triton.knobs.runtime.scope():
            triton.knobs.runtime.jit_cache_hook = lambda repr, **_: new_kernels.append(repr)
            actual = token_states(core, inputs)
        assert gpu.stream.num_replays - num_replays == num_graphs
        expected = np.concatenate([tiny.states(token_ids) for token_ids in inputs])
        assert cosines(actual, expected).min() > least
    assert gpu.stream.num_waits == num_waits
    assert new_kernels == []


def test_an_encoder_keeps_within_its_share_of_the_gpu(gpu, tmp_path):
    TinyEncoder("xlm-roberta", tmp_path)
    with pytest.raises(LoadError, match="`gpu_memory_utilization`"):
        load(tmp_path, gpu_memory_utilization=1e-5)  # under the emulator's peak of 1 MiB
