"""What the compiler makes of the kernels for each architecture. It says nothing of time.

Every kernel is compiled for sm_90. Each other architecture gets the kernels that take another path there:
those with its own tilings, its tensor cores or its number formats.
"""

from dataclasses import replace

import pytest
import torch

from despina.engine.ops.cuda.kernels import KERNEL_OPS
from despina.engine.ops.cuda.matmul import Groups, matmul
from despina.engine.ops.cuda.packing import pack_weight
from despina.engine.ops.interface import Gate, Router
from despina.engine.ops.self_test import SELF_TESTS, run_self_test
from tests.support.attention_shapes import INDEXED_SHAPES, LATENT_SHAPES
from tests.support.emulated_gpu.compiler import cubin_of
from tests.support.emulated_gpu.driver import SHARED_KIB
from tests.support.launches import recorded_launches
from tests.support.machine_code import buffer_counts, resources, uses_tensor_cores, waits_for_all_loads
from tests.support.quantized_forms import unfilled_weight
from tests.support.shapes import ATTENTION_SHAPES, ENCODER_SHAPES, MIXER_OPS, real_mixer_shapes, real_shapes

CPU = torch.device("cpu")
# The dtypes and head sizes of attention. Before sm_80 there is no bfloat16, and Gemma's heads of 256 get
# float32. A head of two parts (80) has further products, with other instructions on sm_80 and on sm_100.
ATTENTION_CASES = {
    75: ["float16-128", "float32-256"],
    80: ["bfloat16-128", "bfloat16-80", "bfloat16-256"],
    89: ["bfloat16-128", "bfloat16-256", "float32-128", "float32-256"],
    90: ["bfloat16-128"],
    100: ["bfloat16-128", "bfloat16-80", "bfloat16-256"],
    120: ["bfloat16-128", "bfloat16-256"],
}
FORMS = {
    75: ["awq", "fp8", "Q5_K"],
    80: ["w8a8", "fp8_block", "Q4_K"],
    89: ["fp8_block", "w8a16", "Q6_K"],
    90: ["w4a16", "fp8"],
    100: ["nvfp4", "Q5_K"],
    120: ["fp8", "IQ4_NL"],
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
        assert cubin_of(kernel)
    return kernels


def self_test_launches(capability, names, shapes):
    with recorded_launches(capability) as launches:
        for name in names:
            run_self_test(name, KERNEL_OPS, shapes)
    return launches


def compile_self_tests(capability, names, shapes):
    return compile_launches(self_test_launches(capability, names, shapes))


def named(name, kernels):
    return [kernel for kernel in kernels if kernel.name == name]


def assert_pipelined_product(kernel, max_spilled_bytes=0):
    assert uses_tensor_cores(kernel)
    assert min(buffer_counts(kernel)) >= 2
    assert resources(kernel).spilled_bytes <= max_spilled_bytes


def compile_attention(capability, shapes):
    launches = self_test_launches(capability, ["attend"], shapes)
    return compile_launches([launch for launch in launches if launch.name == "attention_kernel"])


def assert_loads_ahead(kernel, shapes):
    assert uses_tensor_cores(kernel) != (shapes.dtype == torch.float32)
    buffers = buffer_counts(kernel)
    assert len(buffers) >= 2 and min(buffers) >= 2  # for keys and for values
    assert not waits_for_all_loads(kernel)


@pytest.mark.parametrize(("capability", "head_size"), [(75, 128), (90, 64), (90, 128), (90, 256)])
def test_the_kernels_around_attention(capability, head_size):
    shapes = real_shapes(head_size, dtype_for(capability), CPU)
    launches = self_test_launches(capability, SELF_TESTS, shapes)
    kernels = compile_launches([launch for launch in launches if launch.name != "attention_kernel"])
    names = ("merge", "rotate_and_store", "norm", "activation", "cutoff", "draw")
    assert {kernel.name for kernel in kernels} == {f"{name}_kernel" for name in names}
    if head_size == 128:
        assert [kernel.name for kernel in kernels if resources(kernel).spilled_bytes] == []


@pytest.mark.parametrize(("capability", "case"), pairs_of(ATTENTION_CASES))
def test_attention_fits_shared_memory_uses_tensor_cores_and_loads_ahead(capability, case):
    dtype, head_size = case.split("-")
    shapes = real_shapes(int(head_size), getattr(torch, dtype), CPU)
    kernels = compile_attention(capability, shapes)
    if case.endswith("16-128"):
        assert [kernel.name for kernel in kernels if resources(kernel).spilled_bytes] == []
    has_one_tiling = case == "float32-256"  # there, both are the smallest
    assert len(kernels) == (1 if has_one_tiling else 2)
    if capability >= 80:
        for kernel in kernels:
            assert_loads_ahead(kernel, shapes)


@pytest.mark.parametrize("name", ["sinks", "two parts", "wide and capped"])
def test_so_do_its_other_kinds_on_sm_90(name):
    shapes = ATTENTION_SHAPES[name]
    kernels = compile_attention(90, shapes)
    assert len(kernels) == 2
    for kernel in kernels:
        assert_loads_ahead(kernel, shapes)


def test_a_relative_bias_takes_no_shared_memory_and_spills_nothing():
    shapes = replace(ENCODER_SHAPES["heads of 64"], has_relative_bias=True)
    for kernel in compile_attention(90, shapes):
        assert_loads_ahead(kernel, shapes)
        assert kernel.metadata.shared <= 112 << 10  # the queries, and three tiles of keys and of values
        assert resources(kernel).spilled_bytes == 0


def assert_lean_mixers(kernels):
    for kernel in kernels:
        is_chunked_scan = kernel.name == "scan_kernel" and uses_tensor_cores(kernel)
        assert resources(kernel).spilled_bytes <= (160 if is_chunked_scan else 0), kernel.name
    for kernel in named("matmul_kernel", kernels):
        assert_pipelined_product(kernel)


def test_the_kernels_of_experts_and_recurrent_layers():
    kernels = compile_self_tests(90, MIXER_OPS, real_mixer_shapes(torch.bfloat16, CPU))
    names = ("route", "group", "matmul", "weighted_sum", "convolve", "scan", "gated_norm", "sigmoid_gate")
    assert {kernel.name for kernel in kernels} == {f"{name}_kernel" for name in names}
    assert_lean_mixers(kernels)


@pytest.mark.parametrize("capability", [80, 120])
def test_the_gates_of_qwen3_next_on_other_architectures(capability):
    router = Router(512, 10, has_shared=True)
    shapes = replace(real_mixer_shapes(torch.bfloat16, CPU), router=router)
    kernels = compile_self_tests(capability, ["route", "delta_rule", "gated_norm", "sigmoid_gate"], shapes)
    assert len(named("scan_kernel", kernels)) == 2
    assert_lean_mixers(kernels)


def has_a_loop_of_its_own(launch):
    """The experts' second product, and the first for unsorted pairs, repeat the loops of the others."""
    if launch.name == "matmul_kernel":
        return launch.arguments["GATED"] and launch.arguments["order"] is not None
    return launch.name == "scan_kernel" and launch.arguments["CHUNK"] > 1


@pytest.mark.parametrize("capability", [75, 80, 100, 120])
def test_their_products_on_other_architectures(capability):
    """sm_86 and sm_89 get the same tilings and instructions as sm_80, but have less shared memory."""
    shapes = real_mixer_shapes(dtype_for(capability), CPU)
    launches = self_test_launches(capability, ["experts", "scan"], shapes)
    kernels = compile_launches(list(filter(has_a_loop_of_its_own, launches)))
    assert len(named("matmul_kernel", kernels)) == (3 if capability >= 80 else 2)
    assert len(named("scan_kernel", kernels)) == 2
    if capability >= 80:
        assert_lean_mixers(kernels)
    if capability == 80:
        assert max(kernel.metadata.shared for kernel in kernels) <= SHARED_KIB[89] << 10


@pytest.mark.parametrize("capability", [80, 89, 90, 100])
def test_latent_and_indexed_attention_fit_and_use_tensor_cores(capability):
    """sm_120 gets the tilings of sm_89, and has as much shared memory."""
    latent_ops = ["attend_latents", "attend_expanded"]
    kernels = compile_self_tests(capability, latent_ops, LATENT_SHAPES["DeepSeek-V3 on 8 ranks"])
    kernels |= compile_self_tests(
        capability, ["choose_keys", "attend_chosen"], INDEXED_SHAPES["GLM-5 on 8 ranks"]
    )
    for name in ("latent_attention", "expanded_attention", "index_scores", "chosen_attention"):
        variants = named(f"{name}_kernel", kernels)
        assert variants and all(map(uses_tensor_cores, variants))
        if capability == 90:
            for kernel in variants:
                assert_pipelined_product(kernel)


@pytest.mark.parametrize("capability", [75, 80, 90])
def test_the_kernels_of_an_fp8_cache(capability):
    shapes = replace(ATTENTION_SHAPES["FP8 KV"], dtype=dtype_for(capability))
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
    if capability != 90:  # the sum of the splits is the same everywhere
        launches = [launch for launch in launches if launch.name != "sum_splits_kernel"]
    kernels = compile_launches(launches)
    has_8_bit_cores = capability >= {"w8a8": 80, "fp8": 89, "fp8_block": 89}.get(form, 999)
    assert bool(named("round_rows_kernel", kernels)) == has_8_bit_cores
    products = named("matmul_kernel", kernels)
    assert len(products) >= 2
    if capability >= 80:
        for kernel in products:
            assert_pipelined_product(kernel)
