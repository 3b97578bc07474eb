"""Steps on tensors that claim to be on a GPU and hold no data: mixing devices raises, as does any wait."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.gpu.shapes import write_checkpoint
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import Settings
from despina.engine.models.native.building import build_model
from despina.engine.models.registry import load_family
from despina.engine.ops.cuda import attention_plan, hopper_attention, quantized, tiling
from despina.engine.ops.cuda.kernels import KERNEL_OPS
from despina.engine.ops.reference import REFERENCE_OPS
from despina.engine.request import (
    LogitBias,
    LogitsProcessors,
    MediaItem,
    Pooling,
    Prompt,
    Request,
    Sampling,
    TokenFilter,
)
from despina.engine.runner import encoder_runner, graphs
from despina.engine.runner.model_runner import DecodedRows, ModelRunner
from despina.engine.runner.step import Step
from despina.engine.runner.transfer import Transfer
from despina.engine.scheduler.output import Admission, SchedulerOutput
from despina.engine.startup import loading
from despina.engine.startup.pool_size import OtherClaims
from tests.support.cases import CASES, MIXER_CASES
from tests.support.harness import Harness, without_twins
from tests.support.kernels import EXPERT_KERNELS, KERNELS
from tests.support.quantized_forms import random_weight
from tests.support.replays import run_again
from tests.support.shapes import H100

EVERY_OPTION = Sampling(0.8, 5, 0.9, 0.1, 1, 0.5, 0.5, 1.2, 3)
EVERY_RULE = LogitsProcessors(
    (TokenFilter((1, 2)), None),
    LogitBias(np.array([3]), np.ones(1, np.float32)),
    ((4, 5),),
    3,
    frozenset([6]),
)


class LaunchSpy:
    def __init__(self, name, launched):
        self.name, self.launched = name, launched

    def __getitem__(self, grid):
        assert all(type(size) is int and size > 0 for size in grid)
        return self.launch

    def launch(self, *arguments, **_):
        assert {argument.device.type for argument in arguments if torch.is_tensor(argument)} == {"cuda"}
        self.launched[self.name] += 1


@pytest.fixture
def launched(monkeypatch):
    names = Counter()
    for name, module in (KERNELS | EXPERT_KERNELS).items():
        monkeypatch.setattr(module, name, LaunchSpy(name, names))
    monkeypatch.setattr(hopper_attention, "attention_kernel", LaunchSpy("attention_kernel", names))
    monkeypatch.setattr(attention_plan, "gpu_of", lambda _: H100)
    monkeypatch.setattr(tiling, "gpu_of", lambda _: H100)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    # The one wait of a step, for the tokens of the step before.
    monkeypatch.setattr(
        Transfer, "download", lambda _, tensors: lambda: [np.ones(tensor.shape, int) for tensor in tensors]
    )
    return names


class OpCounter(TorchDispatchMode):
    """Counts PyTorch's ops that make the GPU work, and raises on one that copies a result to the host."""

    def __init__(self, launched):
        super().__init__()
        self.launched = launched

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "prim":
            return op(*args, **kwargs or {})
        with self:  # a composite op, such as `reshape` or `linear`, counts as its parts
            if (result := op.decompose(*args, **kwargs or {})) is not NotImplemented:
                return result
        result = op(*args, **kwargs or {})
        reads, writes = (
            {x.device.type for x in tree_leaves(side) if torch.is_tensor(x)} for side in (args, result)
        )
        assert not ("cuda" in reads and "cpu" in writes), f"{op} waits for the device"
        assert "cudnn" not in op.name() and "convolution" not in op.name() and "scaled_dot" not in op.name()
        if "cuda" in writes and not (op.is_view or "empty" in op.name() or "_unsafe_view" in op.name()):
            self.launched[op.name()] += 1
        return result


@contextmanager
def fake_runner(family, ops=KERNEL_OPS, max_num_reqs=2):
    spec = family.decoder_spec()
    family.decoder_spec = lambda: spec  # it reads the values of tensors
    no_constants = patch.object(
        torch, "tensor", lambda values, **options: torch.empty(len(values), **options)
    )
    # Fake tensors keep the value of a single number, and would really send it to the GPU.
    from_numpy = torch.from_numpy
    no_values = patch.object(
        torch, "from_numpy", lambda array: torch.empty(array.shape, dtype=from_numpy(array.ravel()[:0]).dtype)
    )
    with FakeTensorMode(), torch.inference_mode(), no_constants, no_values:
        model = build_model(family, ops, torch.device("cuda", 0), torch.bfloat16, stores_head=False)
        yield ModelRunner(model, num_blocks=64, block_size=16, max_num_reqs=max_num_reqs, context_length=1024)


def launch(runner, **fields):
    return runner.launch(Step(SchedulerOutput(**fields)))


@pytest.fixture
def few_graphs(monkeypatch):
    """The graphs of other sizes are captured by the same code."""
    monkeypatch.setattr(encoder_runner, "_MAX_GRAPHS", 2)
    monkeypatch.setattr(graphs, "MIXED_SIZES", (512,))


def run_fake_steps(harness, prompt, ops, sampling=EVERY_OPTION, processors=EVERY_RULE):
    """Replays a step of a prompt and a decode, then one of two decodes, and then runs a step eagerly."""
    with fake_runner(harness.family, ops) as runner, OpCounter(Counter()):
        runner.capture_graphs(run_again)
        requests = [
            Request(0, prompt, 4, sampling, logits_processors=processors),
            Request(1, Prompt([5]), 4, pooling=Pooling(size=8)),
        ]
        admissions = [
            Admission(r.id, r, [], [list(range(32))] * len(runner.pool.layout.groups)) for r in requests
        ]
        length = len(prompt.token_ids)
        first = launch(runner, admissions=admissions, chunks=[(0, 0, length), (1, 0, 1)])
        second = launch(runner, chunks=[(0, length, length + 1), (1, 1, 2)])
        runner.drop_graphs()
        third = launch(runner, chunks=[(0, 0, length + 2), (1, 2, 3)])
        for result in (first.collect(), second.collect(), third.collect()):
            assert not result.failures and result.token_ids.keys() == {0, 1}


@pytest.mark.parametrize("name", without_twins(CASES))
def test_a_step_keeps_to_its_device_and_never_waits_for_it(name, tiny, launched, few_graphs):
    """The sampler is the same for every family, so only Llama runs its penalties, rules and logprobs."""
    harness = Harness(tiny(name), load_format="dummy")
    options = {} if name == "llama" else {"sampling": Sampling(0.8, 5, 0.9, 0.1), "processors": None}
    run_fake_steps(harness, harness.prompt(CASES[name][0]), KERNEL_OPS, **options)
    assert launched.keys() == KERNELS.keys()


@pytest.mark.parametrize("name", ["glm4_moe", "qwen3_vl_moe"])
def test_nor_does_a_step_with_experts(name, tiny, launched, few_graphs):
    harness = Harness(tiny(name), load_format="dummy")
    run_fake_steps(harness, harness.prompt(MIXER_CASES[name][0]), KERNEL_OPS)
    assert launched.keys() == (KERNELS | EXPERT_KERNELS).keys()


@pytest.mark.parametrize("form", ["awq", "fp8_block"])
@pytest.mark.parametrize("num_rows", [1, 300])
def test_nor_does_a_quantised_product(form, num_rows, launched, monkeypatch):
    for name in ("round_rows_kernel", "dequantize_kernel"):
        monkeypatch.setattr(quantized, name, LaunchSpy(name, launched))
    weight = random_weight(form, 64, 256)
    with FakeTensorMode():
        on_gpu = weight.map_rows(lambda one: torch.empty(one.shape, dtype=one.dtype, device="cuda:0"))
        x = torch.empty(num_rows, 256, dtype=torch.bfloat16, device="cuda:0")
        product = KERNEL_OPS.pack_quantized(on_gpu, None)
        with OpCounter(launched):
            assert product(x).shape == (num_rows, 64)
    assert launched.total() == (1 if num_rows == 1 else 2)


def test_the_check_notices_a_wait(tiny, launched):
    harness = Harness(tiny("llama"), load_format="dummy")
    with pytest.raises((DataDependentOutputException, RuntimeError), match=r"_local_scalar_dense|tolist"):
        run_fake_steps(harness, Prompt([1, 2]), replace(KERNEL_OPS, attend=REFERENCE_OPS.attend))


def test_qwens_tower_makes_under_700_launches_at_1080p_and_never_waits(tmp_path, launched):
    family = load_family(
        Checkpoint.open(Settings(model=str(write_checkpoint("qwen2_5_vl", tmp_path, False))))
    )
    media, failures = family.process(Image.new("RGB", (1920, 1080)), {}), {}
    assert len(media.token_ids) == 39 * 69 and media.num_bytes < 1920 * 1080 * 3.2
    with fake_runner(family) as runner, OpCounter(launched):
        assert len(runner.model.encoder.tower.layers) == 32
        encoded = runner.encoder_cache.fetch(
            [(0, MediaItem(b"", media.inputs, media.embedding_offsets))], failures
        )
    assert not failures and encoded[b""].shape == (39 * 69, 3584)
    assert 32 * 9 < launched.total() < 700, launched
    assert launched["rotate_and_store_kernel"] == 32 <= launched["attention_kernel"] <= 2 * 32


@pytest.mark.parametrize(
    "usual",
    [Sampling(), Sampling(0.7), Sampling(0.7, top_k=40), Sampling(0.6, top_p=0.9), Sampling(1, 9, 0.9, 0.1)],
)
def test_the_usual_sampling_takes_at_most_five_launches(usual, tiny, launched):
    with fake_runner(Harness(tiny("llama"), load_format="dummy").family) as runner:
        requests = [Request(0, Prompt([5]), 4, usual), Request(1, Prompt([5]), 4)]
        runner.request_table.apply(
            SchedulerOutput(admissions=[Admission(one.id, one, [], [[0]]) for one in requests])
        )
        hidden = runner.model.decoder.norm.weight.new_empty(2, runner.model.decoder.spec.hidden_size)
        logits = runner.model.decoder.logits(hidden)
        with OpCounter(launched):
            runner._sample(DecodedRows(np.arange(2), np.zeros(2, int), hidden), logits, {})
    assert 2 <= launched.total() + 1 <= 5, launched  # with the download, which the fixture leaves out


@pytest.mark.parametrize(("num_tokens", "is_replayed"), [(2, True), (31, True), (511, True), (512, False)])
def test_a_mixed_step_of_up_to_512_tokens_is_one_graph(num_tokens, is_replayed, tiny, launched):
    replays = []
    with fake_runner(Harness(tiny("llama"), load_format="dummy").family) as runner:
        runner.capture_graphs(lambda step, max_rows: replays.append)
        requests = [Request(0, Prompt([5]), 4), Request(1, Prompt([5] * num_tokens), 4)]
        first, second = (Admission(one.id, one, [], [list(range(32))]) for one in requests)
        launch(runner, admissions=[first], chunks=[(0, 0, 1)]).collect()
        replays.clear(), launched.clear()
        launch(runner, admissions=[second], chunks=[(0, 1, 2), (1, 0, num_tokens)])
    assert (replays, bool(launched)) == (([1 + num_tokens], False) if is_replayed else ([], True))


def test_a_fixed_pool_gets_the_warm_up_too(tiny, launched):
    """As does a restart, which fixes the pool at its former size."""
    harness = Harness(tiny("llama"), load_format="dummy", num_gpu_blocks_override=8)
    with fake_runner(harness.family) as runner:
        loading._build_runner(runner.model, harness.family, harness.settings, {}, 64, OtherClaims())
    assert launched.keys() == KERNELS.keys() - {"merge_kernel"}
