"""What the GPU benchmarks count and compare, checked on the CPU."""

import copy
import importlib.machinery
import itertools
import json
import sys
import types
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel

from benchmarks.gpu import hybrid, limits, product_peers, products, quantized, quantized_experts, serve
from benchmarks.gpu.attention import Measured, measure_peer, our_attention
from benchmarks.gpu.attention_inputs import AttentionInputs, Heads
from benchmarks.gpu.attention_peers import torch_batched, torch_varlen
from benchmarks.gpu.product_inputs import SCHEMES, ExpertsCase, ExpertSizes, LinearCase
from benchmarks.gpu.report import Report
from benchmarks.gpu.shapes import photos, write_checkpoint
from benchmarks.gpu.stall import waits_during
from benchmarks.gpu.tower import image_operations, tower_operations
from ci.gpu_check.results import LOG_VARIABLE
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import Settings
from despina.engine.frontend.prompt_builders import prompt_builder
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.models.native.building import build_model
from despina.engine.models.registry import load_family
from despina.engine.ops import reference
from despina.engine.ops.interface import OutsideExperts, OutsideProduct
from despina.engine.ops.reference import REFERENCE_OPS
from despina.engine.quantization.schemes import Quantization
from despina.engine.startup.sizing import Sizing
from tests.support import pb_utils
from tests.support.checkpoints import QWEN2_5_TOWER
from tests.support.harness import Harness

UNEVEN = [(1, 20), (1, 20), (1, 75), (5, 37), (40, 40)]


def causal(queries, keys, values, scale, is_aligned=True):
    """For one sequence. Unless `is_aligned`, the mask starts at the top left."""
    visible = torch.ones(len(queries), len(keys), dtype=torch.bool, device=queries.device)
    mask = visible.tril(len(keys) - len(queries) if is_aligned else 0)
    by_head = [tensor.transpose(0, 1) for tensor in (queries, keys, values)]
    return F.scaled_dot_product_attention(*by_head, mask, scale=scale, enable_gqa=True).transpose(0, 1)


def logged(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def pieces(tokens, starts):
    return [tokens[start:end] for start, end in itertools.pairwise(starts.tolist())]


@pytest.fixture
def ours():
    inputs = AttentionInputs(UNEVEN, Heads(6, 2, 16), num_layers=2)
    return Measured(inputs, our_attention(REFERENCE_OPS, inputs)(0), seconds=1.0)


@pytest.fixture
def flash_on_the_cpu():
    """Gives torch's op a CPU kernel, so that a call goes through its real schema."""

    def forward(query, key, value, cum_q, cum_k, max_q, max_k, dropout, is_causal, debug, *, scale):
        if cum_q is not None:
            query, key, value = pieces(query, cum_q), pieces(key, cum_k), pieces(value, cum_k)
        assert (max_q, max_k) == (max(map(len, query)), max(map(len, key))) and is_causal and not dropout
        outputs = [causal(*sequence, scale) for sequence in zip(query, key, value, strict=True)]
        return (torch.stack if cum_q is None else torch.cat)(outputs), *torch.empty(4, 1)

    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", forward, "CPU")
    yield
    library._destroy()


def plain_peer(is_aligned):
    """Attends to each sequence's keys, gathered from the pool."""

    def prepare(inputs):
        queries = inputs.queries.split(inputs.query_counts)
        keys, values = (inputs.contiguous(paged).split(inputs.key_counts) for paged in inputs.layers[0])
        sequences = list(zip(queries, keys, values, strict=True))
        return lambda layer: [causal(*sequence, inputs.scale, is_aligned) for sequence in sequences]

    return prepare


@pytest.mark.parametrize("is_aligned", [True, False])
def test_a_peer_is_timed_only_if_it_agrees(is_aligned, ours, flash_on_the_cpu, monkeypatch, tmp_path):
    monkeypatch.setenv(LOG_VARIABLE, str(tmp_path / "log"))
    peers = {"batched": torch_batched, "varlen": torch_varlen, "plain": plain_peer(is_aligned)}
    for name, prepare in peers.items():
        measure_peer(Report("attention", is_tiny=True), name, prepare, ours)
    events = logged(tmp_path / "log")
    plain = ["figures"] * 2 if is_aligned else ["peer_failures"]
    assert [event["$report_type"] for event in events] == ["figures"] * 4 + plain, events
    assert is_aligned or "differs from ours" in events[-1]["error"]


@pytest.mark.parametrize("fault", [1.05, torch.nan])
def test_a_wrong_token_of_ours_is_noticed(fault, ours):
    ours.inputs.check(ours.output)
    ours.output[2] *= fault
    with pytest.raises(ValueError, match="differs from float32"):
        ours.inputs.check(ours.output)


def test_attentions_bytes_and_operations(ours):
    inputs = ours.inputs
    assert inputs.kv_bytes == sum(inputs.contiguous(paged).nbytes for paged in inputs.layers[0])
    assert inputs.num_operations == 4 * 6 * 16 * (20 + 20 + 75 + sum(range(33, 38)) + sum(range(1, 41)))


@pytest.mark.parametrize("grid", [(8, 8), (6, 14)])
def test_the_towers_operations_are_those_that_torch_counts(grid):
    config = hf.Qwen2_5_VLConfig(vision_config={"depth": 3, "num_heads": 2, "patch_size": 8, **QWEN2_5_TOWER})
    tower = Qwen2_5_VisionTransformerPretrainedModel._from_config(
        config.vision_config, attn_implementation="eager"
    )
    with FlopCounterMode(display=False) as counter:
        tower(torch.randn(grid[0] * grid[1], 3 * 2 * 8 * 8), torch.tensor([[1, *grid]]))
    assert tower_operations(config.vision_config, *grid) == pytest.approx(counter.get_total_flops(), rel=1e-3)


def test_the_real_qwen_has_its_size_and_takes_1080p_whole(tmp_path):
    settings = Settings(
        model=str(write_checkpoint("qwen2_5_vl", tmp_path, is_tiny=False)), max_model_len=8192
    )
    family, (file,) = load_family(Checkpoint.open(settings)), photos(1, is_tiny=False)
    assert Sizing.of(family, settings).weights / 2e9 == pytest.approx(8.3, abs=0.06)
    (part,) = prompt_builder(family, settings).build(RawInput("What?", [file]), SamplingParams(), 8192)
    (item,) = part.prompt.all_media
    assert len(item.positions) == 39 * 69
    assert image_operations(tmp_path, file, item) == pytest.approx(16.2e12, rel=0.01)


@pytest.mark.parametrize(
    ("part", "billions", "gigabytes"),
    [("qwen3_5", 35.1, 3.48), ("gpt_oss", 116.8, 5.00), ("gemma4", 25.8, 5.59)],
)
def test_the_quantised_experts_have_their_published_sizes(part, billions, gigabytes, tmp_path):
    """The sizes leave out Qwen's prediction layer. A step reads about 3 and 5.1 billion weights."""
    served = quantized_experts.MODELS[part]
    family = quantized_experts.in_transformers_code(quantized_experts.settings_of(served, tmp_path, False))
    with torch.device("meta"):
        model = family.model_class._from_config(copy.deepcopy(family.config))
    assert model.num_parameters() / 1e9 == pytest.approx(billions, abs=0.05)
    step_bytes = quantized_experts.step_bytes(family, served.bytes_per_code)
    assert step_bytes / 1e9 == pytest.approx(gigabytes, abs=0.01)


def test_a_step_of_the_hybrid_reads_3_billion_weights(tmp_path):
    """The benchmark counts our layers, and this counts the checkpoint's matrices in transformers' model."""
    settings = hybrid.settings_of(tmp_path, is_tiny=False)
    family = load_family(Checkpoint.open(settings))
    model = build_model(family, REFERENCE_OPS, torch.device("meta"), torch.bfloat16, stores_head=False)
    core = types.SimpleNamespace(runner=types.SimpleNamespace(model=model))
    in_transformers = quantized_experts.in_transformers_code(settings)
    in_transformers.quantization = Quantization(None, ())
    expected = quantized_experts.step_bytes(in_transformers, bytes_per_code=2)
    assert expected / 2e9 == pytest.approx(2.95, abs=0.01)
    assert limits.step_bytes(core) == pytest.approx(expected, rel=1e-3)


def test_a_tokens_bytes_are_those_of_its_experts():
    case = ExpertsCase.draw(SCHEMES["MXFP4"], ExpertSizes(count=4, top_k=2, hidden_size=64, mlp_size=32))
    assert case.bytes_per_token == 2 * 3 * 64 * 32 * 17 / 32


class FakeHummingLayer(torch.nn.Module):
    """Takes the arguments that we give Humming's layer, and reads its tensors as Humming's schema says."""

    FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

    def __init__(
        self, *, shape_n, shape_k, weight_config, input_config, pad_n_to_multiple, pad_k_to_multiple,
        num_experts, torch_dtype,
    ):  # fmt: skip
        super().__init__()
        self.shape = (num_experts, shape_n, shape_k) if num_experts else (shape_n, shape_k)
        self.config = weight_config
        self.is_transformed = False

    def load_from_tensors(self, tensors):
        words, scales = tensors["weight"], tensors["weight_scale"].float()
        assert words.dtype == torch.int32
        nibbles = (words[..., None] >> torch.arange(0, 32, 4) & 15).flatten(-2)
        codes = {
            "uint4": nibbles - 8,
            "float4e2m1": torch.cat([self.FP4, -self.FP4])[nibbles],
            "float8e4m3": words.view(torch.float8_e4m3fn).float(),
        }[self.config["dtype"]]
        scales = scales.repeat_interleave(self.config.get("group_size_n", 1), dim=-2)
        self.values = codes * scales.repeat_interleave(self.config["group_size"] or self.shape[-1], dim=-1)
        assert self.values.shape == self.shape

    def transform(self):
        self.is_transformed = True

    def forward(self, x, expert_layout=None, compute_config=None):
        assert self.is_transformed
        if expert_layout is None:
            return x @ self.values.T
        assert compute_config == {"gemm_type": "grouped_contiguous"} and expert_layout.dtype == torch.int64
        pairs = zip(pieces(x, expert_layout), self.values, strict=True)
        return torch.cat([rows @ matrix.T for rows, matrix in pairs])


@pytest.mark.parametrize("form", SCHEMES)
def test_a_products_peer_is_timed_only_if_it_applies_and_agrees(form, monkeypatch, tmp_path):
    humming = types.ModuleType("humming")
    humming.__spec__ = importlib.machinery.ModuleSpec("humming", None)
    monkeypatch.setitem(sys.modules, "humming", humming)
    monkeypatch.setitem(sys.modules, "humming.layer", types.SimpleNamespace(HummingLayer=FakeHummingLayer))

    def right_product(weight, bias, like):
        return reference.pack_quantized(weight, bias)

    def wrong_experts(up, down, gate, like):
        return lambda x, ids, scores, first_expert: reference.experts(x, ids, scores, up, down, gate, 1)

    ops = replace(
        REFERENCE_OPS,
        outside_products=(
            OutsideProduct("right", 9, right_product),
            OutsideProduct("no", 9, lambda *_: None),
        ),
        outside_experts=(OutsideExperts("wrong", 9, wrong_experts),),
    )
    report = Report("products", is_tiny=True)
    linear_case = LinearCase.draw(SCHEMES[form], (128, 256), total_bytes=1 << 16)
    linear = products.measure_linear(report, "linear", linear_case, ops, [3])
    experts_case = ExpertsCase.draw(SCHEMES[form], ExpertSizes(4, 2, 256, 256))
    experts = products.measure_experts(report, "experts", experts_case, ops, [3])
    monkeypatch.setenv(LOG_VARIABLE, str(tmp_path / "log"))
    for race, peers in ((linear, product_peers.linear_peers), (experts, product_peers.experts_peers)):
        for name, pack in peers(ops).items():
            products.measure_peer(report, name, pack, race)
    assert [(event["$report_type"], event["name"]) for event in logged(tmp_path / "log")] == [
        ("figures", "right, linear, batch of 3"),
        ("figures", "Humming, linear, batch of 3"),
        ("peer_failures", "wrong, experts, batch of 3"),
        ("figures", "Humming, experts, batch of 3"),
    ]


def test_the_tiny_forms_of_llama_are_quantised_throughout(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(limits, "freeze_gc", lambda: None)
    for form in quantized._quantized_forms(is_tiny=True):
        core = limits.load_core("llama", tmp_path, True, num_blocks=0, **form.settings)
        assert core.runner.model.is_quantized
        assert "held unquantised" not in caplog.text


def test_steps_are_timed_when_they_overlap_as_on_a_gpu(tiny, monkeypatch):
    core, steps = Harness(tiny("llama")).new_core(token_budget=32, overlaps=True), []
    step = core.step
    monkeypatch.setattr(core, "step", lambda: (steps.append(1), step())[1])
    monkeypatch.setattr(limits, "time", types.SimpleNamespace(perf_counter=lambda: len(steps)))
    assert limits.decode_seconds(core, [100, 20, 20], max_tokens=16) == 1
    assert limits.first_token_seconds(core, [], 96, repeats=2) == 3 + 1  # its token comes a call late
    assert limits.first_token_seconds(core, limits.random_tokens(core, 96), 5, repeats=2) == 1 + 1


def test_a_chat_turn_that_misses_the_cache_is_not_reported(tiny):
    core = Harness(tiny("llama")).new_core(prefix_caching=False)
    with pytest.raises(ValueError, match="0 tokens came from the prefix cache, not 32"):
        limits.first_token_seconds(core, limits.random_tokens(core, 32), 5, repeats=1)


def test_a_wait_that_crosses_either_end_of_the_period_counts():
    assert waits_during([0, 9, 12, 13, 25, 50], start=10, end=20) == [3, 1, 12]


def response(**outputs):
    return pb_utils.InferenceResponse(
        [pb_utils.Tensor(name, np.array([value], np.object_)) for name, value in outputs.items()]
    )


@pytest.mark.parametrize("flags", [[1], [0, 0], [0, 1, 1], [0, 1, 0]])
def test_serve_wants_several_responses_and_one_final_at_the_end(flags):
    serve.check_stream([(response(), 0), (response(), 1)])
    with pytest.raises(AssertionError):
        serve.check_stream([(response(), flag) for flag in flags])


def test_serve_notices_a_wrong_answer(oracle, monkeypatch):
    monkeypatch.setattr(serve, "NUM_TOKENS", 4)
    judge, case = oracle("qwen2_5_vl"), serve.CASES[0]

    def check(answer):
        rows = zip(answer.token_ids, answer.logprobs, strict=True)
        logprobs = json.dumps([{token: {"logprob": row[token].item()}} for token, row in rows])
        outputs = {"text_output": answer.text.encode(), "num_input_tokens": len(answer.prompt_ids)}
        serve.check_answer([response(logprobs=logprobs, **outputs)], case, judge)

    check(right := judge.answer(case, 4))
    shifted, garbled = copy.copy(right), copy.copy(right)
    shifted.logprobs, garbled.text = right.logprobs + 0.01, right.text + "!"
    unlikely = judge.score(case, [*right.token_ids[:3], right.logprobs[3].argmin().item()])
    for wrong, cause in [(shifted, "step 0"), (garbled, "the text is"), (unlikely, "token 3 is not")]:
        with pytest.raises(AssertionError, match=cause):
            check(wrong)
