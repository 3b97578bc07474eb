"""Prompt attention on sm_90: its machine code overlaps the softmax, and its numbers are right."""

import logging
import random
import re
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import pytest
import torch

from despina import LoadError
from despina.engine.ops import selection, slow_paths
from despina.engine.ops.cuda import attention, attention_plan, hopper_attention
from despina.engine.ops.cuda.kernels import KERNEL_OPS
from despina.engine.ops.cuda.tiling import Gpu
from despina.engine.ops.quantized_weight import FP8
from despina.engine.ops.self_test import SELF_TESTS, compare_with_reference, run_self_test
from tests.support.attention import attend_both_ways, causal, random_sequences
from tests.support.emulated_gpu import emulated_kernels
from tests.support.emulated_gpu.driver import SHARED_KIB
from tests.support.launches import recorded_launches
from tests.support.machine_code import disassembly, resources
from tests.support.shapes import ATTENTION_SHAPES, DEVICE, real_shapes

LLAMA = real_shapes(128, torch.bfloat16, torch.device("cpu"))
PLAIN = ATTENTION_SHAPES["heads of 128"]
VARIANTS = ATTENTION_SHAPES


class Instruction(NamedTuple):
    name: str
    operands: str


def attention_launches(shapes, capability=90, may_overlap=True):
    """Return a launch of the self-test for decodes, and one for prompts."""
    attend = partial(attention.attend, may_overlap=may_overlap)
    with recorded_launches(capability) as launches:
        run_self_test("attend", replace(KERNEL_OPS, attend=attend), shapes)
    by_section = {launch.arguments.get("section"): launch for launch in launches}
    return by_section[attention_plan.DECODES], by_section[attention_plan.PROMPTS]


def prompt_kernel(shapes):
    _, prompts = attention_launches(shapes)
    return prompts.compile()


def main_loop(kernel):
    """Return the machine instructions of the innermost loop that multiplies."""
    listing = disassembly(kernel)
    instructions, labels, loops = [], {}, []
    pattern = r"^(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w\s+)?([^\s;]+)([^;]*);"
    for label, name, operands in re.findall(pattern, listing, re.MULTILINE):
        if label:
            labels[label] = len(instructions)
            continue
        instructions.append(Instruction(name, operands))
        target = re.search(r"\.L_x_\d+", operands)
        if name.startswith("BRA") and target and target[0] in labels:
            loops.append(instructions[labels[target[0]] :])
    return min((loop for loop in loops if any(name.startswith("HGMMA") for name, _ in loop)), key=len)


def registers_of_product(product):
    """Return the registers that an HGMMA holds while it runs: its results, and any left operand."""
    width = int(re.match(r"HGMMA\.64x(\d+)x", product.name)[1])
    result, left = re.match(r"\s*R(\d+), (?:R(\d+),)?", product.operands).groups()
    registers = set(range(int(result), int(result) + width // 2))
    return registers | set(range(int(left), int(left) + 4)) if left else registers


class Overlap(NamedTuple):
    hidden: int  # exponentials that run between a product's issue and the wait for it
    exposed: int
    num_waits: int
    clobbered: set  # registers that are written while a product holds them


def overlap_in(loop):
    """Follow the products in flight through two rounds of `loop`, and describe the second."""
    groups, open_group = [], set()
    for _ in range(2):
        hidden = exposed = num_waits = 0
        clobbered = set()
        for instruction in loop:
            name, operands = instruction
            if name.startswith("HGMMA"):
                open_group |= registers_of_product(instruction)
                if "gsb0" in operands:  # it ends a group
                    groups.append(open_group)
                    open_group = set()
            elif name.startswith("WARPGROUP.DEPBAR"):
                num_waits += 1
                num_left = int(operands.split(",")[1], 16)
                groups = groups[-num_left:] if num_left else []
            elif written := re.match(r"\s*R(\d+),", operands):
                clobbered |= {int(written[1])} & open_group.union(*groups)
            if name == "MUFU.EX2":
                hidden += bool(groups)
                exposed += not groups
    return Overlap(hidden, exposed, num_waits, clobbered)


@pytest.mark.parametrize("shapes", (VARIANTS | {"Llama 8B": LLAMA}).values(), ids=[*VARIANTS, "Llama 8B"])
def test_every_exponential_runs_while_a_product_is_in_flight(shapes):
    kernel = prompt_kernel(shapes)
    overlap = overlap_in(main_loop(kernel))
    # A thread has 2 rows of a quarter of the keys. Serialised products would each have a wait of their own.
    assert overlap.hidden >= (64 if shapes.head_size <= 128 else 32)
    assert (overlap.exposed, overlap.num_waits, overlap.clobbered) == (0, 2, set())
    assert kernel.metadata.shared <= SHARED_KIB[90] << 10
    assert resources(kernel).spilled_bytes <= (64 if shapes.kv_dtype else 0)


@pytest.mark.parametrize("name", ["heads of 128", "FP8 KV"])
def test_a_proxy_fence_lies_between_each_write_to_shared_memory_and_its_product(name):
    """Without it, the tensor cores may read what was there before. The emulator would not notice."""
    kernel = prompt_kernel(VARIANTS[name])
    events = re.findall(r"cp\.async\.wait_group|st\.shared|fence\.proxy|wgmma\.mma_async", kernel.asm["ptx"])
    before_products = {event for event, following in pairwise(events) if following == "wgmma.mma_async"}
    assert before_products == {"fence.proxy", "wgmma.mma_async"}


def test_the_plain_kernel_fails_that_check_and_still_takes_the_decodes():
    plain_decodes, plain_prompts = attention_launches(LLAMA, may_overlap=False)
    overlap = overlap_in(main_loop(plain_prompts.compile()))
    assert overlap.hidden == 0 and overlap.exposed >= 64
    decodes, prompts = attention_launches(LLAMA)
    assert decodes.compile() == plain_decodes.compile()
    assert prompts.function is hopper_attention.attention_kernel


@pytest.mark.parametrize(
    ("capability", "dtype"), [(80, torch.bfloat16), (100, torch.bfloat16), (90, torch.float32)]
)
def test_other_architectures_and_float32_keep_the_plain_kernel(capability, dtype):
    _, prompts = attention_launches(replace(LLAMA, dtype=dtype), capability)
    assert prompts.function is attention.attention_kernel


def with_one_program(planner, plan):
    """Cut the grid to one work item, so that each program goes through many with the same buffers."""
    return plan._replace(launch=plan.launch._replace(num_items=(1, 1)))


@pytest.mark.device
@pytest.mark.parametrize("shapes", VARIANTS.values(), ids=VARIANTS)
@pytest.mark.parametrize("num_processors", [1, 132], ids=["long loops", "split keys"])
def test_the_numbers_are_the_references(shapes, num_processors, monkeypatch):
    capability = attention_plan.gpu_of(DEVICE).capability
    monkeypatch.setattr(attention_plan, "gpu_of", lambda _: Gpu(capability, num_processors))
    sequences = [
        *causal([(40, 40), (9, 128), (9, 129), (9, 256), (33, 1200), (1, 70)]),
        *causal([(20, 900)], sliding_window=650),
        [(0, 0)] * 9,  # sees no key at all
        *random_sequences(random.Random(num_processors), 64, 40, 700),
    ]
    shapes = replace(shapes, device=DEVICE)
    actual, expected, plan = attend_both_ways(shapes, sequences, shapes.kv_dtype, with_one_program)
    assert (plan.launch.num_merges > 0) == (num_processors > 1)
    tolerance = 4 * torch.finfo(shapes.dtype).eps
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.device
@pytest.mark.parametrize(("head_size", "kv_dtype"), [(12, None), (80, FP8), (192, None)])
def test_unusual_heads_pass_the_self_test(head_size, kv_dtype):
    shapes = replace(
        PLAIN, device=DEVICE, num_heads=2, num_kv_heads=1, head_size=head_size, kv_dtype=kv_dtype
    )
    compare_with_reference("attend", KERNEL_OPS, shapes)


def test_if_it_fails_its_self_test_the_plain_kernel_serves_with_graphs(monkeypatch, caplog):
    monkeypatch.setattr(selection, "SELF_TESTS", {"attend": SELF_TESTS["attend"]})
    monkeypatch.delattr(hopper_attention, "attention_kernel")
    monkeypatch.setenv("DESPINA_OPS", "auto")
    record = slow_paths.PathRecord()
    with emulated_kernels(), slow_paths.recording_paths(record):
        ops = selection.checked_kernels(PLAIN)
        assert ops.capturable and ops.attend.func is attention.attend
        assert [entry.levelno for entry in caplog.records] == [logging.ERROR]
        assert record.summary() == "Fast paths: GPU kernels. Slow paths: 1"
        monkeypatch.setenv("DESPINA_OPS", "kernels")
        with pytest.raises(LoadError, match="overlaps its softmax"):
            selection.checked_kernels(PLAIN)


def test_heads_that_it_cannot_take_are_a_slow_path(caplog):
    record = slow_paths.PathRecord()
    with emulated_kernels(), slow_paths.recording_paths(record):
        selection._report_softmax_overlap([PLAIN, replace(PLAIN, head_size=512)])
    assert record.summary() == "Fast paths: overlapped softmax. Slow paths: 1"
    assert "heads of 512" in caplog.text
