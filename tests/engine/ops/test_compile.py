import json
import os
import subprocess
import sys

import pytest

from tests.support.media import ROOT

CASES = {
    80: ["bfloat16-64", "bfloat16-128", "bfloat16-256", "float16-128"],
    90: ["bfloat16-64", "bfloat16-128", "bfloat16-256"],
}
# A GeForce card or an L4 has less than an A100, and runs the same code.
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}
KERNELS = {
    f"{op}_kernel" for op in ("attention", "merge", "rotate_and_store", "norm", "activation", "truncate")
}


@pytest.fixture(scope="module")
def compiled():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_kernels"]
    runs = {
        capability: subprocess.Popen(
            [*command, str(capability), *cases], cwd=ROOT, env=environment, stdout=subprocess.PIPE
        )
        for capability, cases in CASES.items()
    }
    outputs = {capability: run.communicate()[0] for capability, run in runs.items()}
    assert [run.returncode for run in runs.values()] == [0, 0]
    return {capability: json.loads(output) for capability, output in outputs.items()}


@pytest.mark.parametrize(
    ("capability", "case"), [(key, case) for key, cases in CASES.items() for case in cases]
)
def test_kernels_compile_use_tensor_cores_and_fit_shared_memory(compiled, capability, case):
    kernels = compiled[capability][case]
    assert {kernel["name"] for kernel in kernels} == KERNELS
    assert all(kernel["target"] and kernel["shared_bytes"] <= SHARED_BYTES[capability] for kernel in kernels)
    attention = [kernel["tensor_cores"] for kernel in kernels if kernel["name"] == "attention_kernel"]
    assert attention == [True] * 3  # prefill, decode, split decode
