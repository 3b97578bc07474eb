"""What the compiler makes of the kernels for each architecture. It says nothing of time."""

import json
import os
import subprocess
import sys
from functools import cache

import pytest

from tests.support.media import ROOT

SHARED_KIB = {75: 64, 80: 163, 89: 99, 90: 227, 100: 227, 120: 99}  # the most that a program may have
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


MIXERS = {capability: cases[0].replace("all", "mixers") for capability, cases in CASES.items()}
FORMS = {
    75: ["awq", "fp8", "fp8_kv"],
    80: ["w8a8", "fp8_block", "fp8_kv"],
    89: ["fp8_block", "w8a16"],
    90: ["w4a16", "fp8", "mxfp4", "fp8_kv"],
    100: ["nvfp4"],
    120: ["fp8"],
}
QUANTIZED = {key: [CASES[key][0].replace("all", form) for form in FORMS[key]] for key in FORMS}


@cache
def compiled(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_kernels", str(capability)]
    command += [*CASES[capability], MIXERS[capability], *QUANTIZED[capability]]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))


@pytest.mark.parametrize(
    ("capability", "case"), [(key, case) for key, cases in CASES.items() for case in cases]
)
def test_kernels_fit_shared_memory_use_tensor_cores_and_load_ahead(capability, case):
    kernels = compiled(capability)[case]
    assert {kernel["name"] for kernel in kernels} == ATTENTION | (OTHERS if case.endswith("all") else set())
    assert all(
        kernel["target"] and kernel["shared_bytes"] <= SHARED_KIB[capability] << 10 for kernel in kernels
    )
    if "16-128-" in case:
        assert [kernel["name"] for kernel in kernels if kernel["spilled_bytes"]] == []
    attention = [kernel for kernel in kernels if kernel["name"] == "attention_kernel"]
    assert len(attention) == (
        1 if case == "float32-256-attend" else 2
    )  # there, both tilings are the smallest
    if capability >= 80:
        for kernel in attention:
            assert kernel["tensor_cores"] != case.startswith("float32")
            assert len(kernel["buffers"]) >= 2 and min(kernel["buffers"]) >= 2  # for keys and for values
            assert not kernel["waits_for_all_loads"]


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_the_kernels_of_experts_and_recurrent_layers(capability):
    kernels = compiled(capability)[MIXERS[capability]]
    names = ("route", "group", "matmul", "weighted_sum", "convolve", "scan")
    assert {kernel["name"] for kernel in kernels} == {f"{name}_kernel" for name in names}
    assert all(kernel["shared_bytes"] <= SHARED_KIB[capability] << 10 for kernel in kernels)
    if capability >= 80:
        for kernel in kernels:
            is_chunked_scan = kernel["name"] == "scan_kernel" and kernel["tensor_cores"]
            assert kernel["spilled_bytes"] <= (160 if is_chunked_scan else 0), kernel
            if kernel["name"] == "matmul_kernel":
                assert kernel["tensor_cores"] and min(kernel["buffers"]) >= 2


@pytest.mark.parametrize(
    ("capability", "case"), [(key, case) for key, cases in QUANTIZED.items() for case in cases]
)
def test_the_kernels_of_quantised_weights_and_kv(capability, case):
    kernels, form = compiled(capability)[case], case.rpartition("-")[2]
    assert all(kernel["shared_bytes"] <= SHARED_KIB[capability] << 10 for kernel in kernels)
    has_8_bit_cores = capability >= {"w8a8": 80, "fp8": 89, "fp8_block": 89}.get(form, 999)
    assert ("round_rows_kernel" in [kernel["name"] for kernel in kernels]) == has_8_bit_cores
    products = [kernel for kernel in kernels if kernel["name"] in ("matmul_kernel", "attention_kernel")]
    assert len(products) >= 2
    for kernel in products if capability >= 80 else ():
        assert kernel["tensor_cores"] and min(kernel["buffers"]) >= 2
        assert kernel["spilled_bytes"] <= (64 if form == "fp8_kv" else 0)
