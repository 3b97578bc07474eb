"""Compiles the kernels for one GPU generation, with no GPU, and prints what came out.

The real launchers run, so the arguments and tilings are those of a real step. It is a program of its own
because a process that interprets kernels cannot also compile them.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from despina.engine.ops.cuda import attention_plan, tiling
from despina.engine.ops.cuda.kernels import KERNEL_OPS
from despina.engine.ops.cuda.matmul import Groups, matmul
from despina.engine.ops.cuda.packing import pack_weight
from despina.engine.ops.cuda.tiling import Gpu
from despina.engine.ops.interface import Gate
from despina.engine.ops.quantized import FP8
from despina.engine.ops.self_test import SELF_TESTS, run_self_test
from tests.support.quantized_forms import FORMS, random_weight
from tests.support.shapes import MIXER_OPS, real_mixer_shapes, real_shapes


def resources(kernel):
    """Registers for each thread, and the bytes of them that are spilled."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"]), file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())


def multiply(form, shapes):
    """Launch each tiling of a linear layer, and one of gated experts."""
    weight, x = random_weight(form, 256, 4096), torch.empty(300, 4096, dtype=shapes.dtype)
    for count in (1, 40, 300):
        KERNEL_OPS.pack_quantized(weight, None)(x[:count])
    matmul(
        x[:1],
        pack_weight(weight),
        None,
        Groups(torch.zeros(1, 2, dtype=torch.int32), count_held=2),
        Gate("silu"),
    )


def compile_all(capability, shapes, names):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )
    compiled, launch = {}, triton.JITFunction.run

    def compile_only(self, *arguments, **options):
        kernel = launch(self, *arguments, **options | {"warmup": True})
        ptx, (registers, spilled_bytes) = kernel.asm["ptx"], resources(kernel)
        compiled[kernel.hash] = {
            "name": kernel.name,
            "shared_bytes": kernel.metadata.shared,
            "tensor_cores": any(name in ptx for name in ("mma.sync", "wgmma", "tcgen05.mma")),
            "registers": registers,
            "spilled_bytes": spilled_bytes,
            # A pipelined load has shared memory of [buffers, keys, dimensions].
            "buffers": list(
                map(
                    int, re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+x", kernel.asm["ttgir"])
                )
            ),
            "waits_for_all_loads": bool(re.search(r"async_wait %.*num = 0", kernel.asm["ttgir"])),
            "target": f"sm_{capability}" in ptx,
        }

    with (
        patch.object(triton.JITFunction, "run", compile_only),
        patch.object(attention_plan, "gpu_of", lambda _: Gpu(capability, 132)),
        patch.object(tiling, "gpu_of", lambda _: Gpu(capability, 132)),
    ):
        for name in names:
            multiply(name, shapes) if name in FORMS else run_self_test(name, KERNEL_OPS, shapes)
    return list(compiled.values())


if __name__ == "__main__":
    capability, *cases = sys.argv[1:]
    results = {}
    for case in cases:
        dtype, head_size, ops = case.split("-")
        shapes = real_shapes(int(head_size), getattr(torch, dtype), torch.device("cpu"))
        shapes = replace(shapes, has_sinks=ops == "sinks", kv_dtype=FP8 if ops == "fp8_kv" else None)
        shapes = real_mixer_shapes(shapes.dtype, shapes.device) if ops == "mixers" else shapes
        names = {"all": SELF_TESTS, "mixers": MIXER_OPS, "fp8_kv": ["rotate_and_store", "attend"]}
        names = names.get(ops, [ops if ops in FORMS else "attend"])
        results[case] = compile_all(int(capability), shapes, names)
    print(json.dumps(results))
