"""After the self-test and the warm-up, no request needs a kernel that has yet to be compiled."""

import pytest
import torch

from despina.engine.layers.tower import BLOCK_SIZE
from despina.engine.models.native.random_weights import random_model
from despina.engine.ops.cuda import hopper_attention
from despina.engine.ops.cuda.kernels import KERNEL_OPS
from despina.engine.ops.self_test import SELF_TESTS, run_self_test
from despina.engine.request import Sampling
from despina.engine.startup.warm_up import warm_up
from tests.support.cases import CASES
from tests.support.harness import Harness
from tests.support.kernels import KERNELS

SAMPLINGS = [Sampling(), Sampling(0.5, top_k=3), Sampling(1.0, presence_penalty=1.0, num_logprobs=2)]
# Each of these launches only what others do: a sibling, or its tower and its language model apart.
REPEATS = ("llama3", "gemma", "gemma3_text", "smolvlm", "paligemma2", "pixtral_mistral")


def variant_of(argument):
    """What Triton compiles a kernel anew for."""
    if torch.is_tensor(argument):
        return argument.dtype, argument.data_ptr() % 16 == 0
    return (argument == 1, argument % 16 == 0) if type(argument) is int else type(argument)


class VariantSpy:
    def __init__(self, name, variants):
        self.name, self.variants = name, variants

    def __getitem__(self, grid):
        return self.launch

    def launch(self, *arguments, **constants):
        arguments[0].zero_()
        self.variants.add((self.name, *map(variant_of, arguments), *constants.items()))


@pytest.mark.parametrize("name", [name for name in CASES if name not in REPEATS])
def test_serving_needs_no_kernel_variant_that_the_load_did_not_run(name, tiny, monkeypatch):
    harness, variants = Harness(tiny(name), load_format="dummy"), set()
    for kernel, module in KERNELS.items():
        monkeypatch.setattr(module, kernel, VariantSpy(kernel, variants))
    monkeypatch.setattr(hopper_attention, "attention_kernel", VariantSpy("hopper_attention", variants))
    family, where = harness.family, (torch.device("cpu"), torch.bfloat16)
    for spec in filter(None, [family.decoder_spec(), getattr(family, "tower_spec", lambda: None)()]):
        for op in SELF_TESTS:
            run_self_test(op, KERNEL_OPS, spec.op_shapes(*where, BLOCK_SIZE))
    harness.model = random_model(family, KERNEL_OPS, *where, seed=0)
    warm_up(harness.model, family, harness.settings, 448)
    at_load = set(variants)
    for sampling in SAMPLINGS:
        for cases in (CASES[name], CASES[name][-1:]):
            harness.run(harness.new_core(512), cases, 2, sampling)
    assert variants == at_load
