"""Compiles the kernels for one GPU generation, with no GPU, and prints what came out.

The real launchers run, so the arguments and tilings are those of a real step. It is a program of its own
because a process that interprets kernels cannot also compile them.
"""

import json
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from despina.engine.ops.cuda import attention
from despina.engine.ops.cuda.kernels import KERNEL_OPS
from despina.engine.ops.probes import PROBES, run_probe
from tests.support.shapes import real_shapes


def compile_all(capability, shapes):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )
    compiled, launch = {}, triton.JITFunction.run

    def compile_only(self, *arguments, **options):
        kernel = launch(self, *arguments, **options | {"warmup": True})
        ptx = kernel.asm["ptx"]
        compiled[kernel.hash] = {
            "name": kernel.name,
            "shared_bytes": kernel.metadata.shared,
            "tensor_cores": "mma.sync" in ptx or "wgmma" in ptx,
            "target": f"sm_{capability}" in ptx,
        }

    # As many programs as an H100 wants, so that long contexts are split.
    with (
        patch.object(triton.JITFunction, "run", compile_only),
        patch.object(attention, "_programs_to_fill", lambda _: 528),
    ):
        for name in PROBES:
            run_probe(name, KERNEL_OPS, shapes)
    return list(compiled.values())


if __name__ == "__main__":
    capability, *cases = sys.argv[1:]
    results = {}
    for case in cases:
        dtype, head_size = case.split("-")
        shapes = real_shapes(int(head_size), getattr(torch, dtype), torch.device("cpu"))
        results[case] = compile_all(int(capability), shapes)
    print(json.dumps(results))
