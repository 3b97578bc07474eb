"""What the compiler makes of the kernels for each architecture. It says nothing of time."""

from dataclasses import replace

import pytest
import torch

from despina.engine.ops.cuda.kernels import KERNEL_OPS
from despina.engine.ops.cuda.matmul import Groups, matmul
from despina.engine.ops.cuda.packing import pack_weight
from despina.engine.ops.interface import Gate
from despina.engine.ops.quantized_weight import FP8
from despina.engine.ops.self_test import SELF_TESTS, run_self_test
from tests.support.emulated_gpu.driver import SHARED_KIB
from tests.support.launches import recorded_launches
from tests.support.machine_code import buffer_counts, resources, uses_tensor_cores, waits_for_all_loads
from tests.support.quantized_forms import unfilled_weight
from tests.support.shapes import MIXER_OPS, real_mixer_shapes, real_shapes

CPU = torch.device("cpu")
# A dtype, a head size and the ops. Before sm_80 there is no bfloat16, and Gemma's heads of 256 get float32.
CASES = {
    capability: ["bfloat16-128-all", *(f"bfloat16-{size}-attend" for size in (64, 80, 256))]
    for capability in SHARED_KIB
} | {75: ["float16-128-all", "float16-64-attend", "float16-80-attend", "float32-256-attend"]}
CASES[80] += ["float16-128-all", "bfloat16-64-all", "bfloat16-256-all"]
CASES[89] += ["float32-128-attend", "float32-256-attend"]
CASES[90] += ["bfloat16-64-all", "bfloat16-256-all", "bfloat16-72-attend", "float32-128-attend"]
CASES[90] += ["bfloat16-64-sinks"]
ATTENTION = {"attention_kernel", "merge_kernel"}
OTHERS = {f"{op}_kernel" for op in ("rotate_and_store", "norm", "activation", "cutoff", "draw")}
FORMS = {
    75: ["awq", "fp8"],
    80: ["w8a8", "fp8_block"],
    89: ["fp8_block", "w8a16"],
    90: ["w4a16", "fp8", "mxfp4"],
    100: ["nvfp4"],
    120: ["fp8"],
}


def pairs_of(table):
    return [(key, value) for key, values in table.items() for value in values]


def dtype_for(capability):
    return torch.bfloat16 if capability >= 80 else torch.float16


def compile_launches(launches):
    """Compile the variants that `launches` need, and check that each is for its GPU and fits it."""
    kernels = {launch.compile() for launch in launches}
    capability = launches[0].capability
    for kernel in kernels:
        assert f"sm_{capability}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= SHARED_KIB[capability] << 10, kernel.name
    return kernels


def compile_self_tests(capability, names, shapes):
    with recorded_launches(capability) as launches:
        for name in names:
            run_self_test(name, KERNEL_OPS, shapes)
    return compile_launches(launches)


def named(name, kernels):
    return [kernel for kernel in kernels if kernel.name == name]


def assert_pipelined_product(kernel, max_spilled_bytes=0):
    assert uses_tensor_cores(kernel)
    assert min(buffer_counts(kernel)) >= 2
    assert resources(kernel).spilled_bytes <= max_spilled_bytes


@pytest.mark.parametrize(("capability", "case"), pairs_of(CASES))
def test_kernels_fit_shared_memory_use_tensor_cores_and_load_ahead(capability, case):
    dtype, head_size, ops = case.split("-")
    shapes = replace(real_shapes(int(head_size), getattr(torch, dtype), CPU), has_sinks=ops == "sinks")
    kernels = compile_self_tests(capability, SELF_TESTS if ops == "all" else ["attend"], shapes)
    assert {kernel.name for kernel in kernels} == ATTENTION | (OTHERS if ops == "all" else set())
    if "16-128-" in case:
        assert [kernel.name for kernel in kernels if resources(kernel).spilled_bytes] == []
    attention = named("attention_kernel", kernels)
    has_one_tiling = case == "float32-256-attend"  # there, both are the smallest
    assert len(attention) == (1 if has_one_tiling else 2)
    if capability >= 80:
        for kernel in attention:
            assert uses_tensor_cores(kernel) != (dtype == "float32")
            buffers = buffer_counts(kernel)
            assert len(buffers) >= 2 and min(buffers) >= 2  # for keys and for values
            assert not waits_for_all_loads(kernel)


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_the_kernels_of_experts_and_recurrent_layers(capability):
    kernels = compile_self_tests(capability, MIXER_OPS, real_mixer_shapes(dtype_for(capability), CPU))
    names = ("route", "group", "matmul", "weighted_sum", "convolve", "scan")
    assert {kernel.name for kernel in kernels} == {f"{name}_kernel" for name in names}
    if capability >= 80:
        for kernel in kernels:
            is_chunked_scan = kernel.name == "scan_kernel" and uses_tensor_cores(kernel)
            assert resources(kernel).spilled_bytes <= (160 if is_chunked_scan else 0), kernel.name
        for kernel in named("matmul_kernel", kernels):
            assert_pipelined_product(kernel)


@pytest.mark.parametrize("capability", [75, 80, 90])
def test_the_kernels_of_an_fp8_cache(capability):
    shapes = replace(real_shapes(128, dtype_for(capability), CPU), kv_dtype=FP8)
    kernels = compile_self_tests(capability, ["rotate_and_store", "attend"], shapes)
    attention = named("attention_kernel", kernels)
    assert len(attention) >= 2
    if capability >= 80:
        for kernel in attention:
            assert_pipelined_product(kernel, max_spilled_bytes=64)


@pytest.mark.parametrize(("capability", "form"), pairs_of(FORMS))
def test_the_kernels_of_quantised_weights(capability, form):
    """These are a linear layer's for one row, some rows and many, and one of gated experts."""
    weight = unfilled_weight(form, 256, 4096)
    x = torch.empty(300, 4096, dtype=dtype_for(capability), device="meta")
    groups = Groups(x.new_empty((1, 2), dtype=torch.int32), count_held=2)
    with recorded_launches(capability) as launches:
        product = KERNEL_OPS.pack_quantized(weight, None)
        for count in (1, 40, 300):
            product(x[:count])
        matmul(x[:1], pack_weight(weight), None, groups, Gate("silu"))
    kernels = compile_launches(launches)
    has_8_bit_cores = capability >= {"w8a8": 80, "fp8": 89, "fp8_block": 89}.get(form, 999)
    assert bool(named("round_rows_kernel", kernels)) == has_8_bit_cores
    products = named("matmul_kernel", kernels)
    assert len(products) >= 2
    if capability >= 80:
        for kernel in products:
            assert_pipelined_product(kernel)
