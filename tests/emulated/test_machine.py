"""The machine notices faults that are planted in compiled kernels, and its number formats are torch's."""

import re

import pytest
import torch
import triton
import triton.language as tl

from tests.support.emulated_gpu import GpuFault, emulated_kernels
from tests.support.emulated_gpu.kernel import Kernel

ROWS, COLUMNS, DEPTH = 100, 64, 256


@triton.jit
def product_kernel(output, left, right, num_rows, DEPTH: tl.constexpr):
    """Multiply in tiles of 64, with loads ahead. The last program has rows to mask."""
    tile = tl.arange(0, 64)
    rows = tl.program_id(0) * 64 + tile[:, None]
    total = tl.zeros([64, 64], tl.float32)
    for start in range(0, DEPTH, 64):
        left_tile = tl.load(left + rows * DEPTH + start + tile[None, :], rows < num_rows, 0.0)
        right_tile = tl.load(right + (start + tile[:, None]) * 64 + tile[None, :])
        total = tl.dot(left_tile, right_tile, total)
    tl.store(output + rows * 64 + tile[None, :], total, rows < num_rows)


def run_product(pattern=None, replacement=""):
    """Return the product's error, with `pattern` replaced in its PTX."""
    torch.manual_seed(0)
    left, right = torch.randn(ROWS, DEPTH).bfloat16(), torch.randn(DEPTH, COLUMNS).bfloat16()
    output = torch.zeros(ROWS, COLUMNS)
    compiled = product_kernel.warmup(output, left, right, ROWS, DEPTH, grid=(2,), num_stages=3)
    ptx = compiled.asm["ptx"]
    if pattern:
        ptx, num_changes = re.subn(pattern, replacement, ptx)
        assert num_changes
    kernel = Kernel("product", ptx, compiled.metadata.num_warps, compiled.metadata.shared)
    kernel.run((2, 1, 1), [output, left, right, ROWS, 0, 0])
    return (output - left.float() @ right.float()).abs().max()


def test_a_sound_kernel_gives_the_right_numbers(gpu):
    assert run_product() < 1e-4


@pytest.mark.parametrize(
    ("pattern", "replacement", "fault"),
    [
        (r"bar\.sync\s+0;", "", "race: shared memory"),
        (r"cp\.async\.wait_group\s+\d+", "cp.async.wait_group 9", "read before the wait for its copy"),
        (r"wgmma\.wait_group\.sync\.aligned\s+\d+", "wgmma.wait_group 99", "before the wait for the wgmma"),
        (r"@%p\d+ st\.global", "st.global", "out of bounds"),
        (r"(st\.global\S* \[ %rd\d+) \+ 0 \]", r"\1 + 4 ]", "misaligned"),
        (r"(ld\.shared\S*\s[^\[]*\[%r\d+)\]", r"\1+262144]", "out of bounds of shared memory"),
    ],
    ids=["missing barrier", "late wait", "late wgmma wait", "unmasked store", "misaligned", "past shared"],
)
def test_a_planted_fault_is_noticed(pattern, replacement, fault, gpu):
    with pytest.raises(GpuFault, match=fault):
        run_product(pattern, replacement)


def test_an_unknown_instruction_is_named(gpu):
    with pytest.raises(NotImplementedError, match=r"trap\.b32"):
        run_product(r"ret;", "trap.b32;")


@triton.jit
def shift_kernel(values, READ: tl.constexpr, WRITE: tl.constexpr):
    program = tl.program_id(0)
    tl.store(values + WRITE * program, tl.load(values + 1 + READ * program) + program + 1)


@pytest.mark.parametrize(
    ("read", "write"), [(0, 0), (0, 1), (-1, 2)], ids=["two writes", "read, write", "write, read"]
)
def test_a_race_between_programs_is_noticed(read, write, gpu):
    with pytest.raises(GpuFault, match="two programs"):
        shift_kernel[(2,)](torch.zeros(4, device="cuda"), read, write)


@triton.jit
def row_kernel(output, wide, narrow):
    """Give each thread a row of eight, so that the compiler works on several of its values at once."""
    rows = tl.arange(0, 128)
    places = rows[:, None] * 8 + tl.arange(0, 8)[None, :]
    values = tl.load(wide + places) + tl.load(narrow + places)
    sources = [tl.min(values, axis=1), tl.load(wide + rows), tl.sum(values, axis=1)]
    largest = tl.inline_asm_elementwise("max.f32 $0, $1, $2, $3;", "=f,f,f,f", sources, tl.float32, True, 1)
    tl.store(output + rows, largest)


def test_the_float_instructions_of_sm_120():
    wide = torch.randn(128, 8, generator=torch.Generator().manual_seed(0))
    narrow = wide.flip(0).bfloat16()
    output = torch.empty(128)
    with emulated_kernels(120):
        ptx = row_kernel[(1,)](output, wide, narrow).asm["ptx"]
    assert "f32x2" in ptx and "f32.bf16" in ptx
    values = wide + narrow
    sources = torch.stack([values.amin(dim=1), wide.flatten()[:128], values.sum(dim=1)])
    torch.testing.assert_close(output, sources.amax(dim=0))


@triton.jit
def convert_kernel(output, values):
    places = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(output + places, tl.load(values + places).to(output.dtype.element_ty))


def converted(values, dtype):
    output = torch.empty(len(values), dtype=dtype, device="cuda")
    convert_kernel[(len(values) // 1024,)](output, values.to("cuda"))
    return output.cpu()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_conversions_are_torchs(dtype, gpu):
    """Every value of the narrow type, and each midpoint with both of its neighbours."""
    bits = torch.arange(1 << 16).to(torch.int16 if dtype.itemsize == 2 else torch.uint8)
    narrow = bits.view(dtype)
    torch.testing.assert_close(
        converted(narrow, torch.float32), narrow.float(), rtol=0, atol=0, equal_nan=True
    )

    ordered = narrow.float().nan_to_num(0, 0, 0).sort().values
    midpoints = ordered / 2 + ordered.roll(1) / 2
    wide = torch.cat([midpoints, midpoints.nextafter(ordered), midpoints.nextafter(ordered.roll(1))])
    assert torch.equal(converted(wide, dtype).float(), wide.to(dtype).float())
