"""Steps on tensors that claim to be on a GPU and hold no data: mixing devices raises, as does any wait."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode

from despina.engine.core.plan import Admission, StepPlan
from despina.engine.core.request import LogitBias, Prompt, Request, Sampling, TokenFilter, TokenRules
from despina.engine.ops.cuda import activation, attention, norm, rotary, truncation
from despina.engine.ops.cuda.kernels import KERNEL_OPS
from despina.engine.ops.reference import REFERENCE_OPS
from despina.engine.runner.runner import Runner
from despina.engine.runner.transfer import Transfer
from despina.engine.runner.weights import build_model
from tests.support.cases import CASES
from tests.support.harness import Harness
from tests.support.replays import run_again

KERNELS = {
    "attention_kernel": attention,
    "merge_kernel": attention,
    "rotate_and_store_kernel": rotary,
    "norm_kernel": norm,
    "activation_kernel": activation,
    "truncate_kernel": truncation,
}
EVERY_OPTION = Sampling(0.8, 5, 0.9, 0.1, 1, 0.5, 0.5, 1.2, 3)
EVERY_RULE = TokenRules(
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
        self.launched.add(self.name)


@pytest.fixture
def launched(monkeypatch):
    names = set()
    for name, module in KERNELS.items():
        monkeypatch.setattr(module, name, LaunchSpy(name, names))
    monkeypatch.setattr(attention, "_programs_to_fill", lambda _: 528)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    # The one wait of a step, for the tokens of the step before.
    monkeypatch.setattr(
        Transfer, "download", lambda _, tensors: lambda: [np.ones(tensor.shape, int) for tensor in tensors]
    )
    # Fake tensors keep the value of a single number, and would really send it to the GPU.
    from_numpy = torch.from_numpy
    monkeypatch.setattr(
        torch,
        "from_numpy",
        lambda array: torch.empty_like(from_numpy(array.repeat(2))[::2]).view(array.shape),
    )
    return names


def run_fake_steps(harness, prompt, ops):
    """Captures the graphs, then runs a step of a prompt and a decode, and a replayed step."""
    spec = harness.family.decoder_spec()
    harness.family.decoder_spec = lambda: spec  # it reads the values of tensors
    no_constants = patch.object(
        torch, "tensor", lambda values, **options: torch.empty(len(values), **options)
    )
    with FakeTensorMode(), torch.inference_mode(), no_constants:
        model = build_model(harness.family, ops, torch.device("cuda", 0), torch.bfloat16, stores_head=False)
        runner = Runner(model, num_blocks=64, block_size=16, num_seats=2, context_length=1024)
        runner.capture_graphs(run_again)
        # Towers are transformers' own and may wait, so the result of ours is made up.
        runner.encoder_cache._encode = lambda items: [
            runner.graphs._hidden.new_empty(len(item.positions), spec.hidden_size) for item in items
        ]
        requests = [
            Request(0, prompt, 4, EVERY_OPTION, rules=EVERY_RULE),
            Request(1, Prompt([5]), 4, embeds=True),
        ]
        admissions = [Admission(r.id, r, [], list(range(32)), range(32, 48)) for r in requests]
        length = len(prompt.token_ids)
        runner.launch(StepPlan(admissions=admissions, chunks=[(0, 0, length), (1, 0, 1)]))
        first = runner.launch(StepPlan(chunks=[(0, length, length + 1), (1, 1, 2)]))
        for result in (first, runner.collect()):
            assert not result.failures and result.token_ids.keys() == {0, 1}


@pytest.mark.parametrize("name", CASES)
def test_a_step_keeps_to_its_device_and_never_waits_for_it(name, tiny, launched):
    harness = Harness(tiny(name), load_format="dummy")
    run_fake_steps(harness, harness.prompt(CASES[name][0]), KERNEL_OPS)
    assert launched == KERNELS.keys()


def test_the_check_notices_a_wait(tiny, launched):
    harness = Harness(tiny("llama"), load_format="dummy")
    with pytest.raises((DataDependentOutputException, RuntimeError), match=r"_local_scalar_dense|tolist"):
        run_fake_steps(harness, Prompt([1, 2]), replace(KERNEL_OPS, attend=REFERENCE_OPS.attend))
