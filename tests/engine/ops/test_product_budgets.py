"""Quantised products at real shapes can keep up with an H100's memory, as far as their compiled code shows.

At 3 TB/s, each of 132 SMs gets 13 bytes in a cycle, and each of its four schedulers issues one instruction.
So a warp has 320 instructions for 8,192 weights of 4 bits. FP8's budget is well within its 640 cycles.
GGUF's types have 80 cycles for each bit that a weight takes in the file.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

from despina.engine.ops.cuda.kernels import KERNEL_OPS
from despina.engine.ops.interface import ExpertWeights, Gate
from tests.support.launches import Launch, recorded_launches
from tests.support.machine_code import count_steps_in_flight, main_loop, resources
from tests.support.quantized_forms import FORMS, RARE_FORMS, unfilled_weight
from tests.support.shapes import H100

BUDGETS = {"w4a16": 320, "awq": 320, "nvfp4": 320, "mxfp4": 320, "fp8": 450, "fp8_block": 450}
GGUF_BITS = {"Q8_0": 8.5, "Q4_0": 4.5, "Q5_0": 5.5, "Q5_K": 5.5, "Q6_K": 6.5625}
BYTES_IN_FLIGHT = 3e12 * 700e-9  # the bandwidth, times the latency of a busy memory
SM_REGISTERS = 65536
SM_SHARED_BYTES = 228 << 10
RESERVED_SHARED_BYTES = 1 << 10  # for each program


def unfilled(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


class Linear(NamedTuple):
    height: int
    width: int
    has_bias: bool = False
    top_k: int = 1
    gate: Gate | None = None

    def pack(self, form) -> Callable[[int], object]:
        bias = unfilled(self.height) if self.has_bias else None
        product = KERNEL_OPS.pack_quantized(unfilled_weight(form, self.height, self.width), bias)
        if self.gate:
            product = KERNEL_OPS.fuse_gate(product, self.gate)
        return lambda num_tokens: product(unfilled(num_tokens, self.width))


class Experts(NamedTuple):
    num_experts: int
    top_k: int
    size: int
    mlp_size: int
    gate: Gate

    def pack(self, form) -> Callable[[int], object]:
        up = self._projection(form, 2 * self.mlp_size, self.size)
        down = self._projection(form, self.size, self.mlp_size)

        def run(num_tokens):
            ids = unfilled(num_tokens, self.top_k, dtype=torch.int32)
            scores = unfilled(num_tokens, self.top_k, dtype=torch.float32)
            return KERNEL_OPS.experts(unfilled(num_tokens, self.size), ids, scores, up, down, self.gate, 0)

        return run

    def _projection(self, form, height, width):
        weight = unfilled_weight(form, self.num_experts * height, width)
        bias = unfilled(self.num_experts * height) if self.gate.has_bias else None
        return KERNEL_OPS.pack_experts(ExpertWeights(weight, bias, self.num_experts))


GPT_OSS_GATE = Gate("quick_gelu", limit=7.0, up_offset=1.0, has_bias=True)
LAYERS = {
    "Llama 8B qkv": Linear(6144, 4096),
    "Llama 8B o": Linear(4096, 4096),
    "Llama 8B gate and up": Linear(28672, 4096),
    "Llama 8B gate and up, gated": Linear(28672, 4096, gate=Gate("silu")),
    "Llama 8B down": Linear(4096, 14336),
    "Llama 8B head": Linear(128256, 4096),
    "Qwen3-30B-A3B qkv": Linear(5120, 2048),
    "Qwen3-30B-A3B o": Linear(2048, 4096),
    "Qwen3-30B-A3B experts": Experts(128, top_k=8, size=2048, mlp_size=768, gate=Gate("silu")),
    "gpt-oss qkv": Linear(5120, 2880, has_bias=True),
    "gpt-oss o": Linear(2880, 4096, has_bias=True),
    "gpt-oss-20b experts": Experts(32, top_k=4, size=2880, mlp_size=2880, gate=GPT_OSS_GATE),
    "gpt-oss-120b experts": Experts(128, top_k=4, size=2880, mlp_size=2880, gate=GPT_OSS_GATE),
}


class Product(NamedTuple):
    layer: str
    num_tokens: int
    launch: Launch

    def __repr__(self):
        return f"{self.layer}, {self.launch.arguments['in_size']} wide, with {self.num_tokens} tokens"

    @property
    def weights_in_step(self):
        return self.launch.arguments["COLUMNS"] * self.launch.arguments["INPUTS"]

    @property
    def steps_in_split(self):
        """Count the steps of the loop in the shortest split."""
        num_steps = math.ceil(self.launch.arguments["in_size"] / self.launch.arguments["INPUTS"])
        return num_steps // self.launch.grid[1]

    def count_working_programs(self):
        """Count the programs that multiply, if all tokens choose the same experts, which leaves fewest."""
        arguments = self.launch.arguments
        num_tiles = LAYERS[self.layer].top_k * math.ceil(self.num_tokens / arguments["ROWS"])
        num_columns = math.ceil(arguments["height"] / arguments["num_experts"] / arguments["COLUMNS"])
        num_programs, num_splits = self.launch.grid
        assert num_tiles * num_columns <= num_programs
        assert self.steps_in_split >= 1
        return num_tiles * num_columns * num_splits


def products_of(form, layers, token_counts):
    products = []
    with recorded_launches() as launches:
        for name in layers:
            run = LAYERS[name].pack(form)
            for num_tokens in token_counts:
                launches.clear()
                run(num_tokens)
                own = [launch for launch in launches if launch.name == "matmul_kernel"]
                assert len(own) == (2 if isinstance(LAYERS[name], Experts) else 1)
                products += [Product(name, num_tokens, launch) for launch in own]
    return products


def count_resident_programs(kernel):
    """Count the programs that the registers and the shared memory of all SMs hold at once."""
    registers = 32 * kernel.metadata.num_warps * 8 * math.ceil(resources(kernel).registers / 8)
    shared_bytes = kernel.metadata.shared + RESERVED_SHARED_BYTES
    return H100.num_processors * min(SM_REGISTERS // registers, SM_SHARED_BYTES // shared_bytes)


@pytest.mark.parametrize("form", [*FORMS, "Q6_K"])
def test_each_large_product_of_a_decode_step_has_a_program_for_each_sm(form):
    for product in products_of(form, LAYERS, range(1, 257)):
        assert product.count_working_programs() >= H100.num_processors, product


def layers_to_compile(form):
    """Choose every linear layer, and one model's experts: gpt-oss's for MXFP4, else Qwen's.

    The other experts differ only in their gate and bias, which lie outside the loop. They would add four
    variants for each form, and each variant takes seconds to compile.
    """
    left_out = "Qwen3" if form == "mxfp4" else "gpt-oss"
    return [name for name, layer in LAYERS.items() if isinstance(layer, Linear) or left_out not in name]


def assert_lean_loop(product, budget):
    kernel = product.launch.compile()
    loop = main_loop(kernel)
    assert kernel.metadata.num_warps == 4
    assert len(loop) * 8192 / product.weights_in_step <= budget, product
    assert resources(kernel).spilled_bytes == 0, product
    # No slow conversion, no load that is not ahead of its use, and no weights sent back to shared memory.
    opcodes = {instruction.split()[0].partition(".")[0] for instruction in loop}
    assert opcodes.isdisjoint({"F2F", "I2F", "LDG", "STS", "STSM"}), product


@pytest.mark.parametrize("name", ["int4 in small groups", "int4 by row"])
def test_other_layouts_of_int4_are_within_the_budget(name):
    (product,) = products_of(RARE_FORMS[name], ["Llama 8B down"], [1])
    assert_lean_loop(product, BUDGETS["w4a16"])


def assert_enough_in_flight(product, bits):
    kernel = product.launch.compile()
    num_programs = min(product.count_working_programs(), count_resident_programs(kernel))
    num_steps = min(count_steps_in_flight(kernel), product.steps_in_split)
    bytes_in_step = product.weights_in_step * bits / 8
    assert num_programs * num_steps * bytes_in_step >= BYTES_IN_FLIGHT, product


@pytest.mark.parametrize("form", BUDGETS)
def test_with_few_rows_the_loop_keeps_up_with_the_memory(form):
    for product in products_of(form, layers_to_compile(form), range(1, 17)):
        assert_lean_loop(product, BUDGETS[form])
        assert_enough_in_flight(product, FORMS[form].scheme.bits)


@pytest.mark.parametrize("name", GGUF_BITS)
def test_so_does_that_of_ggufs_common_types(name):
    (product,) = products_of(name, ["Llama 8B down"], [1])
    assert_lean_loop(product, 80 * GGUF_BITS[name])
    assert_enough_in_flight(product, GGUF_BITS[name])


@pytest.mark.parametrize(
    ("name", "layer", "budget"),
    [
        ("Q2_K", "Llama 8B down", 480),
        ("IQ4_NL", "Llama 8B down", 480),
        ("Q4_K", "Llama 8B down", 400),  # which triton 3.8 brings just within the memory's 360
        ("Q4_K", "Qwen3-30B-A3B experts", 440),
    ],
)
def test_loops_that_may_be_slower_than_the_memory_are_lean_all_the_same(name, layer, budget):
    for product in products_of(name, [layer], [1]):
        assert_lean_loop(product, budget)


@pytest.mark.parametrize(
    ("form", "layer"),
    [
        ("w4a16", "Llama 8B down"),
        ("fp8_block", "Llama 8B down"),
        ("mxfp4", "gpt-oss-20b experts"),
        ("Q6_K", "Llama 8B down"),
    ],
)
def test_with_more_rows_nothing_spills_and_the_mmas_do_not_wait_for_each_other(form, layer):
    for product in products_of(form, [layer], [64, 256]):
        kernel = product.launch.compile()
        loop = main_loop(kernel)
        assert resources(kernel).spilled_bytes == 0, product
        assert count_steps_in_flight(kernel) >= 2, product
        full_waits = [instruction for instruction in loop if "DEPBAR.LE gsb0, 0x0" in instruction]
        assert len(full_waits) <= 1, product
