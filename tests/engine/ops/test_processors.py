"""The CPU's kernels as they compile for other processors. Each build that can run here is also checked."""

import ctypes
import itertools
import os
import platform
import subprocess
import sys
from operator import itemgetter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from despina.engine.ops.cpu import compiler
from despina.engine.ops.cpu.bindings import Kernels
from despina.engine.ops.cpu.packing import PackedMatrix
from despina.engine.ops.cpu.rounding import round_weights
from despina.engine.quantization.rounding import quantize
from tests.support.cpu_forms import CPU_FORMS, SCHEMES_AT_LOAD, exact_rows
from tests.support.media import ROOT

FLAGS = set(Path("/proc/cpuinfo").read_text().split())
# On such a processor, the kernels that all other tests use are those for AVX2.
IS_PLAIN_AVX2 = "avx2" in FLAGS and FLAGS.isdisjoint({"avx512f", "avx_vnni"})
# gcc's options, and what a processor needs to run the result. Two builds take AMD's numbers of panels.
BUILDS = {
    "sse2": (["-march=x86-64", "-DROW_PANELS=1"], {"sse2"}),
    "avx2": ([] if IS_PLAIN_AVX2 else ["-march=haswell"], {"avx2"}),
    "avx-vnni": (["-march=haswell", "-mavxvnni", "-DROW_PANELS=2"], {"avx_vnni"}),
    "avx512": (["-march=skylake-avx512"], {"avx512bw"}),
    "amx": (["-march=sapphirerapids"], {"amx_bf16"}),
    "emulated amx": (
        ["-march=cooperlake", "-include", str(ROOT / "tests/support/amx_emulation.h")],
        {"avx512_bf16"},
    ),
}
# These have each size of block, and each kind of numbers for a group.
MAIN_FORMS = ["int8 at load", "int4 at load", "w8a8", "fp8_block", "Q4_K", "Q6_K"]


def call(kernel, *arguments):
    kinds = {
        int: ctypes.c_long,
        float: ctypes.c_float,
        torch.Tensor: lambda tensor: ctypes.c_void_p(tensor.data_ptr()),
        PackedMatrix: ctypes.byref,
        type(None): ctypes.c_void_p,
    }
    kernel(*(kinds[type(one)](one) for one in arguments))


def multiply(library, x, matrix):
    output = torch.empty(len(x), matrix.out_size)
    call(library.linear, len(x), output, x, matrix)
    return output


def product(library, x, weight, in_bfloat16=False, bias=None):
    return multiply(library, x, PackedMatrix(library, weight, bias, 1, in_bfloat16))


def values_of(weight):
    return weight.float() if torch.is_tensor(weight) else weight.dequantize(torch.float32)


def every_weight(height, width):
    """Return a matrix of each form by its name, with whether it is multiplied in bfloat16."""
    dense = torch.randn(height, width).bfloat16()
    weights = {
        "bfloat16": (dense, True),
        "widened bfloat16": (dense, False),
        "float16": (torch.randn(height, width).half(), False),
        "float32": (dense.float() / 3, False),
    }
    return weights | {name: (make(height, width), False) for name, make in CPU_FORMS.items()}


def check_products(library, width, num_rows, counts, names=None):
    """The results are right, and a row has the same bits among `num_rows` as among each of `counts`."""
    bias = torch.randn(70) * 1000
    for name, (weight, in_bfloat16) in every_weight(70, width).items():
        if names and name not in names:
            continue
        x = exact_rows(num_rows, weight)
        expected = x @ values_of(weight).T
        error = product(library, x, weight, in_bfloat16) - expected
        assert error.abs().max() < 1e-5 * expected.abs().max(), name

        matrix = PackedMatrix(library, weight, bias, 1, in_bfloat16)
        error = multiply(library, x, matrix) - (expected + bias)
        assert error.abs().max() < 1e-5 * (expected + bias).abs().max(), name

        x = torch.randn(num_rows, width) * 1000
        together = multiply(library, x, matrix)
        for count in counts:
            assert torch.equal(multiply(library, x[-count:], matrix), together[-count:]), (name, count)


def check_any_number_of_threads(library):
    """No task is lost, though some threads have none, and the bits are those of one thread."""
    up = PackedMatrix(library, CPU_FORMS["int8 at load"](2 * 192, 64), None)
    down = PackedMatrix(library, torch.randn(300, 192), None)

    def results(x, num_threads):
        torch.set_num_threads(num_threads)
        output = torch.full((len(x), 300), torch.nan)
        call(library.mlp, len(x), output, x, up, None, down, 0, 1, 1.0, 0.0)
        return torch.cat([output, multiply(library, x, up)], dim=1)

    usual_threads = torch.get_num_threads()
    try:
        for num_rows, num_threads in itertools.product((1, 5, 300), (3, 7)):
            x = torch.randn(num_rows, 64)
            assert torch.equal(results(x, num_threads), results(x, 1)), (num_rows, num_threads)
    finally:
        torch.set_num_threads(usual_threads)


def check_rounding_at_load(library, monkeypatch):
    """The kernels make PyTorch's codes, also of rows that are zeros, lopsided or views."""
    monkeypatch.setenv("DESPINA_OPS", "reference")
    kernels = SimpleNamespace()
    for name, signature in {"round_to_int8": "lppplli", "round_to_nested": "lpppppllli"}.items():
        setattr(kernels, name, Kernels._function(SimpleNamespace(library=library), name, signature))
    matrix = torch.randn(40, 1152) * torch.logspace(-6, 2, 40)[:, None]
    matrix[0] = 0
    matrix[1] = matrix[1].abs()
    matrix[2] = -1
    matrix[3, ::50] *= 100
    for scheme, rows in itertools.product(SCHEMES_AT_LOAD.values(), (matrix, matrix.bfloat16()[:, 32:608])):
        assert torch.equal(values_of(round_weights(kernels, rows, scheme)), values_of(quantize(rows, scheme)))


def check_the_fused_mlp(library):
    """It rounds as its three kernels do, also with a gate that is a matrix of its own."""
    forms = [
        (torch.randn, False),
        (torch.randn, True),
        *((CPU_FORMS[name], False) for name in MAIN_FORMS),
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
        for x in (torch.randn(count, 256) for count in (1, 7, 59, 811 if gated else 0)):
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
    if not needs <= FLAGS:
        # This build cannot run here, and optimising it would take many times as long.
        monkeypatch.setattr(compiler, "_COMMAND", (*compiler._COMMAND, "-O0"))
        monkeypatch.setattr(ctypes, "CDLL", Path)  # its constructor would run
        assert compiler.load_kernels().stat().st_size > 10_000
        return
    if build != "avx2":  # the whole of that library is needed anyway
        others = ("attention.c", "latent.c", "recurrent.c", "experts.c")
        sources = [source for source in compiler._SOURCES if not source.name.endswith(others)]
        # As a source, the emulator's text is part of the cached library's name.
        emulation = [Path(option) for option in options if option.endswith(".h")]
        monkeypatch.setattr(compiler, "_SOURCES", sources + emulation)
    library = compiler.load_kernels()
    torch.manual_seed(0)
    check_products(library, width=256, num_rows=59, counts=[*range(1, 18), 33])
    check_products(library, width=48, num_rows=40, counts=[1, 7])
    # Many long rows are multiplied in parts, each of which goes on from the sums of the one before.
    check_products(library, width=4416, num_rows=130, counts=[1, 7], names=["bfloat16", "widened bfloat16"])
    check_products(library, width=4416, num_rows=26, counts=[1], names=MAIN_FORMS)
    check_any_number_of_threads(library)
    check_rounding_at_load(library, monkeypatch)
    check_the_fused_mlp(library)
    assert build != "emulated amx" or ctypes.c_long.in_dll(library, "num_amx_products").value > 0


WITHOUT_AVX512 = """
import sys, pytest
from despina.engine.ops.cpu import compiler
compiler._COMMAND += ("-march=haswell",)
files = [f"tests/engine/ops/test_{name}.py" for name in ("ops", "mixers", "quantized")]
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *files, "-k", "test_cpu_ or test_pack"]))
"""

if "avx2" in FLAGS and not IS_PLAIN_AVX2:

    def test_every_op_without_avx512():
        # With a list, OpenMP reports another number of threads inside a parallel region than outside it.
        environment = os.environ | {"OMP_NUM_THREADS": "1,5"}
        subprocess.run([sys.executable, "-c", WITHOUT_AVX512], cwd=ROOT, env=environment, check=True)
