"""Reads what the compiler has made of a kernel, from its machine code (SASS) and from Triton's IR."""

import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import triton

from tests.support.emulated_gpu.compiler import cached_with, cubin_of

_LABEL_OR_INSTRUCTION = re.compile(
    r"^(?P<label>\.L_x_\d+):|/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w\s+)?(?P<instruction>[^;]+);", re.MULTILINE
)


class Resources(NamedTuple):
    registers: int  # for each thread
    spilled_bytes: int


def _run_on_cubin(kernel: Any, tool: Any, *options: str) -> str:
    def run() -> bytes:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(cubin_of(kernel))
            file.flush()
            return subprocess.run([tool.path, *options, file.name], capture_output=True, check=True).stdout

    suffix = "".join([Path(tool.path).name, *options])
    return cached_with(kernel.metadata, suffix, run).decode()


def disassembly(kernel: Any) -> str:
    return _run_on_cubin(kernel, triton.knobs.nvidia.nvdisasm, "--print-code", "--no-dataflow")


@cache
def resources(kernel: Any) -> Resources:
    usage = _run_on_cubin(kernel, triton.knobs.nvidia.cuobjdump, "-res-usage")
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return Resources(int(registers), int(stack))


@cache
def main_loop(kernel: Any) -> list[str]:
    """Return the instructions of the only loop that uses the tensor cores, from its label to its branch."""
    instructions = []
    places = {}
    loops = []
    for match in _LABEL_OR_INSTRUCTION.finditer(disassembly(kernel)):
        if match["label"]:
            places[match["label"]] = len(instructions)
            continue
        instructions.append(match["instruction"])
        branch = re.match(r"BRA.*(\.L_x_\d+)", match["instruction"])
        if branch and branch[1] in places:
            loops.append(instructions[places[branch[1]] :])
    (loop,) = (loop for loop in loops if any("MMA" in instruction for instruction in loop))
    return loop


def uses_tensor_cores(kernel: Any) -> bool:
    return any(name in kernel.asm["ptx"] for name in ("mma.sync", "wgmma", "tcgen05.mma"))


def buffer_counts(kernel: Any) -> list[int]:
    """Count the buffers of each pipelined load, whose shared memory is [buffers, rows, columns]."""
    counts = re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+x", kernel.asm["ttgir"])
    return [int(count) for count in counts]


def waits_for_all_loads(kernel: Any) -> bool:
    return bool(re.search(r"async_wait %.*num = 0", kernel.asm["ttgir"]))


def count_steps_in_flight(kernel: Any) -> int:
    """Count the steps of the main loop whose loads are on their way when it waits for the oldest of them."""
    loop = main_loop(kernel)
    groups_in_step = sum(instruction.startswith("LDGDEPBAR") for instruction in loop)
    (later_groups,) = re.findall(r"^DEPBAR\.LE SB0, (\w+)", "\n".join(loop), re.MULTILINE)
    return 1 + int(later_groups, 0) // groups_in_step
