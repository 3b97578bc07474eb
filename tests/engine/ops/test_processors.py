"""The CPU's kernels as they compile for other processors. Each build that can run here is also checked."""

import ctypes
import itertools
import platform
import subprocess
import sys
from functools import partial
from operator import itemgetter
from pathlib import Path

import pytest
import torch

from despina.engine.ops.cpu import compiler
from despina.engine.ops.cpu.packing import PackedMatrix
from tests.support.media import ROOT
from tests.support.quantized_forms import FORMS, random_weight

FLAGS = set(Path("/proc/cpuinfo").read_text().split())
# On such a processor, the kernels that all other tests use are those for AVX2.
IS_PLAIN_AVX2 = "avx2" in FLAGS and FLAGS.isdisjoint({"avx512f", "avx_vnni"})
# gcc's options, and what a processor needs to run the result.
BUILDS = {
    "sse2": (["-march=x86-64"], {"sse2"}),
    "avx2": ([] if IS_PLAIN_AVX2 else ["-march=haswell"], {"avx2"}),
    "avx-vnni": (["-march=haswell", "-mavxvnni"], {"avx_vnni"}),
    "avx512": (["-march=skylake-avx512"], {"avx512bw"}),
    "amx": (["-march=sapphirerapids"], {"amx_bf16"}),
    "emulated amx": (
        ["-march=cooperlake", "-include", str(ROOT / "tests/support/amx_emulation.h")],
        {"avx512_bf16"},
    ),
}


def call(kernel, *arguments):
    kinds = {
        int: ctypes.c_long,
        float: ctypes.c_float,
        torch.Tensor: lambda tensor: ctypes.c_void_p(tensor.data_ptr()),
        PackedMatrix: ctypes.byref,
        type(None): ctypes.c_void_p,
    }
    kernel(*(kinds[type(one)](one) for one in arguments))


def product(library, x, weight, in_bfloat16=False, bias=None):
    matrix, output = PackedMatrix(library, weight, bias, 1, in_bfloat16), torch.empty(len(x), weight.shape[0])
    call(library.linear, len(x), output, x, matrix)
    return output


def values_of(weight):
    return weight.float() if torch.is_tensor(weight) else weight.dequantize(torch.float32)


def check_long_rows(library):
    """Many long rows are multiplied in slices, each of which adds to the results of the one before."""
    x = torch.randint(-127, 128, (211, 4416)).float().index_fill(1, torch.arange(0, 4416, 16), 127)
    dense, bias = torch.randn(70, 4416).bfloat16(), torch.randn(70) * 1000
    for weight, in_bfloat16 in [(dense, True), (dense, False), (random_weight("w8a8", 70, 4416), False)]:
        expected = x @ values_of(weight).T + bias
        error = product(library, x, weight, in_bfloat16, bias) - expected
        assert error.abs().max() < 1e-5 * expected.abs().max()


def check_the_fused_mlp(library):
    """It rounds as its three kernels do, also with a gate that is a matrix of its own."""
    forms = [
        (torch.randn, False),
        (torch.randn, True),
        *((partial(random_weight, one), False) for one in FORMS),
    ]
    for (make, in_bfloat16), gated in itertools.product(forms, (0, 1)):
        up, down, bias = make(256 << gated, 256), make(70, 256), torch.randn(256 << gated)
        matrices = [PackedMatrix(library, *pair, 1, in_bfloat16) for pair in ((up, bias), (down, None))]
        halves = [
            PackedMatrix(
                library,
                up[rows] if torch.is_tensor(up) else up.map_rows(itemgetter(rows)),
                bias[rows],
                1,
                in_bfloat16,
            )
            for rows in (slice(256), slice(256, None))[: 2 * gated]
        ]
        for x in (torch.randn(count, 256) for count in (1, 7, 59, 811)):
            inner, output = torch.empty(len(x), 256), torch.empty(len(x), 70)
            wide = product(library, x, up, in_bfloat16, bias)
            rest = wide[:, 256:] if gated else None
            strides = [wide.stride(0)] * 2
            call(library.activate, len(x), inner, wide, rest, 256, *strides, 1.0, 0.0, 0)
            call(library.mlp, len(x), output, x, matrices[0], None, matrices[1], 0, gated, 1.0, 0.0)
            assert torch.equal(output, expected := product(library, inner, down, in_bfloat16))
            if gated:
                call(library.mlp, len(x), output.zero_(), x, *halves, matrices[1], 0, gated, 1.0, 0.0)
                assert torch.equal(output, expected)


@pytest.mark.parametrize("build", BUILDS if platform.machine() == "x86_64" else [])
def test_products(build, monkeypatch):
    options, needs = BUILDS[build]
    monkeypatch.setattr(compiler, "_COMMAND", (*compiler._COMMAND, *options))
    if build != "avx2":  # the whole of that library is needed anyway
        others = ("attention.c", "latent.c", "recurrent.c", "experts.c")
        sources = [source for source in compiler._SOURCES if not source.name.endswith(others)]
        monkeypatch.setattr(compiler, "_SOURCES", sources)
    if not needs <= FLAGS:
        # This build cannot run here, and optimising it would take many times as long.
        monkeypatch.setattr(compiler, "_COMMAND", (*compiler._COMMAND, "-O0"))
        monkeypatch.setattr(ctypes, "CDLL", Path)  # its constructor would run
        assert compiler.load_kernels().stat().st_size > 10_000
        return
    library = compiler.load_kernels()
    torch.manual_seed(0)
    # No form rounds these inputs.
    x = torch.randint(-127, 128, (211, 256)).float().index_fill(1, torch.arange(0, 256, 16), 127)
    dense = torch.randn(70, 256).bfloat16()
    weights = [
        (dense, True),
        (dense, False),
        (torch.randn(70, 256).half(), False),
        (dense.float() / 3, False),
    ]
    for weight, in_bfloat16 in weights + [(random_weight(form, 70, 256), False) for form in FORMS]:
        for rows in (x[:1], x[:7], x[:59], x):
            expected = rows @ values_of(weight).T
            assert (
                product(library, rows, weight, in_bfloat16) - expected
            ).abs().max() < 1e-5 * expected.abs().max()
    check_long_rows(library)
    check_the_fused_mlp(library)
    assert build != "emulated amx" or ctypes.c_long.in_dll(library, "num_amx_products").value > 0


WITHOUT_AVX512 = """
import sys, pytest
from despina.engine.ops.cpu import compiler
compiler._COMMAND += ("-march=haswell",)
files = [f"tests/engine/ops/test_{name}.py" for name in ("ops", "mixers", "quantized")]
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *files, "-k", "test_cpu_ or test_pack or int8_head"]))
"""

if "avx2" in FLAGS and not IS_PLAIN_AVX2:

    def test_every_op_without_avx512():
        subprocess.run([sys.executable, "-c", WITHOUT_AVX512], cwd=ROOT, check=True)
