"""Runs one kernel's PTX on the machine in `machine/`, with CPU tensors as its global memory."""

import ctypes
import struct
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from despina.engine.ops.cpu.compiler import load_library
from tests.support.emulated_gpu.assembler import Assembly, Instruction
from tests.support.emulated_gpu.ptx import parse

LANES = 32
Region = tuple[int, int]  # the first address, and the one after the last

_INSTRUCTION = np.dtype(
    [("run", "u8"), ("flow", "i4"), ("first_operand", "i4"), ("guard", "i4"), ("is_guard_negated", "i4")]
)


class GpuFault(RuntimeError):
    """The code did something that fails on a GPU, or that gives undefined results there."""


class _Launch(ctypes.Structure):
    _fields_ = (
        ("code", ctypes.c_void_p),
        ("operands", ctypes.c_void_p),
        ("first_rows", ctypes.c_void_p),
        ("regions", ctypes.c_void_p),
        ("scratch", ctypes.c_void_p),
        ("num_instructions", ctypes.c_int32),
        ("num_first_rows", ctypes.c_int32),
        ("num_rows", ctypes.c_int32),
        ("num_regions", ctypes.c_int32),
        ("num_scratch", ctypes.c_int32),
        ("num_warps", ctypes.c_int32),
        ("shared_bytes", ctypes.c_int32),
        ("grid", ctypes.c_int32 * 3),
        ("failed_instruction", ctypes.c_int32),
        ("fault", ctypes.c_char * 200),
    )


@cache
def machine() -> ctypes.CDLL:
    return load_library(sorted(Path(__file__).with_name("machine").glob("*.[ch]")))


@cache
def _address_of(operation: str) -> int | None:
    return ctypes.cast(getattr(machine(), f"ptx_{operation}", None), ctypes.c_void_p).value


def _encode(instructions: list[Instruction]) -> np.ndarray:
    records, first_operand = [], 0
    for instruction in instructions:
        address = _address_of(instruction.name)
        if address is None:
            raise NotImplementedError(f"the emulated GPU lacks `ptx_{instruction.name}`: {instruction.text}")
        records.append(
            (address, instruction.flow, first_operand, instruction.guard, instruction.is_guard_negated)
        )
        first_operand += len(instruction.operands)
    return np.array(records, _INSTRUCTION)


def region_of(tensor: Tensor) -> Region:
    """Return the addresses from the first element of `tensor` to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    num_bytes = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return tensor.data_ptr(), tensor.data_ptr() + num_bytes


def _joined(regions: Iterable[Region]) -> np.ndarray:
    """Join the regions that overlap."""
    joined = []
    for start, end in sorted(regions):
        if joined and start < joined[-1][1]:
            joined[-1][1] = max(joined[-1][1], end)
        else:
            joined.append([start, end])
    return np.array(joined, np.uint64)


def _bits_of(argument: Tensor | float, type_name: str) -> int:
    if torch.is_tensor(argument):
        return argument.data_ptr()
    if type_name == "f32":
        return int.from_bytes(struct.pack("<f", np.float32(argument)), "little")
    return int(argument) % (1 << 64)


def _fill(rows: np.ndarray, row: int, bits: int) -> None:
    rows[row + 1], rows[row] = divmod(bits, 1 << 32)


class Kernel:
    def __init__(self, name: str, ptx: str, num_warps: int, shared_bytes: int) -> None:
        self.name = name
        self._num_warps = num_warps
        self._shared_bytes = shared_bytes
        listing = parse(ptx)
        assembly = Assembly(listing)
        self._parameter_types = list(listing.parameters.values())
        self._launch_rows = assembly.launch_rows
        self._num_rows = assembly.num_rows
        self._texts = [instruction.text for instruction in assembly.instructions]
        self._code = _encode(assembly.instructions)
        operands = [operand for instruction in assembly.instructions for operand in instruction.operands]
        self._operands = np.array(operands, np.int32)
        self._first_rows = np.zeros((assembly.num_first_rows, LANES), np.uint32)
        for row, bits in assembly.constants.items():
            _fill(self._first_rows, row, bits)

    def run(
        self, grid: Sequence[int], arguments: Sequence[Tensor | float], scratch: Iterable[Region] = ()
    ) -> None:
        """Run the programs of a three-dimensional `grid`. They may race only in the `scratch` regions."""
        first_rows = self._first_rows.copy()
        values = [_bits_of(*pair) for pair in zip(arguments, self._parameter_types, strict=True)]
        for row, bits in zip(self._launch_rows, [*grid, *values], strict=True):
            _fill(first_rows, row, bits)
        regions = _joined(region_of(argument) for argument in arguments if torch.is_tensor(argument))
        scratch_regions = _joined(scratch)
        launch = _Launch(
            code=self._code.ctypes.data,
            operands=self._operands.ctypes.data,
            first_rows=first_rows.ctypes.data,
            regions=regions.ctypes.data,
            scratch=scratch_regions.ctypes.data,
            num_instructions=len(self._code),
            num_first_rows=len(first_rows),
            num_rows=self._num_rows,
            num_regions=len(regions),
            num_scratch=len(scratch_regions),
            num_warps=self._num_warps,
            shared_bytes=self._shared_bytes,
            grid=tuple(grid),
        )
        machine().run_launch(ctypes.byref(launch))
        if launch.fault:
            statement = " ".join(self._texts[launch.failed_instruction].split())
            raise GpuFault(f"in {self.name}, {launch.fault.decode()}, at `{statement[:200]}`")
