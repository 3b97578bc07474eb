"""The numbers: the reference against first principles, and the other ops against the reference."""

import logging
import random
import sys
from dataclasses import replace
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from despina import LoadError
from despina.engine.ops import reference
from despina.engine.ops.cpu import compiler
from despina.engine.ops.cpu.native import BFLOAT16_OPS, NATIVE_OPS
from despina.engine.ops.cpu.portable import PORTABLE_OPS
from despina.engine.ops.cuda import kernels as kernel_module
from despina.engine.ops.cuda.kernels import KERNEL_OPS
from despina.engine.ops.interface import AttentionBatch, NormStyle, PagedKV, RelativeBias
from despina.engine.ops.selection import checked_cpu_kernels, checked_kernels
from despina.engine.ops.self_test import CPU_SELF_TESTS, SELF_TESTS, compare_with_reference
from tests.support.shapes import DEVICE, SMALL_SHAPES, real_shapes

pytestmark = pytest.mark.device


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("soft_cap", [None, 2.0])
def test_reference_attention_is_dense_attention_over_each_range(soft_cap):
    torch.manual_seed(0)
    keys, values, queries = torch.randn(12, 2, 8), torch.randn(12, 2, 8), torch.randn(4, 6, 8)
    table, ranges = [4, 0, 2], [(0, 3), (2, 9), (5, 5), (0, 12)]
    cache = PagedKV(*torch.full((2, 5, 4, 2, 8), torch.nan))
    cache.keys[table], cache.values[table] = keys.view(3, 4, 2, 8), values.view(3, 4, 2, 8)
    starts, ends = map(integers, zip(*ranges, strict=True))
    batch = AttentionBatch(integers([0, 4]), starts, ends, integers([3, *table]), integers([1]), 0, 4, 12)
    output = reference.attend(queries, cache, batch, 0.7, soft_cap)
    for row, (start, end) in enumerate(ranges):
        for head in range(6):
            scores = keys[start:end, head // 3] @ queries[row, head] * 0.7
            weights = F.softmax(soft_cap * torch.tanh(scores / soft_cap) if soft_cap else scores, dim=0)
            torch.testing.assert_close(output[row, head], weights @ values[start:end, head // 3])


@pytest.mark.parametrize("name", SELF_TESTS)
@pytest.mark.parametrize("shapes", SMALL_SHAPES.values(), ids=SMALL_SHAPES)
def test_kernels_agree_with_the_reference(name, shapes):
    compare_with_reference(name, KERNEL_OPS, shapes)


def test_attention_sinks():
    shapes = replace(SMALL_SHAPES["plain"], has_sinks=True)
    compare_with_reference("attend", KERNEL_OPS, shapes)
    for ops in (NATIVE_OPS, PORTABLE_OPS):
        compare_with_reference("attend", ops, replace(shapes, device=torch.device("cpu")))


def test_the_reference_adds_a_relative_bias_by_head_and_clamped_distance():
    torch.manual_seed(0)
    keys, values = torch.randn(2, 9, 2, 8)
    queries = torch.randn(9, 6, 8)
    table = 3 * torch.randn(6, 7)
    cache = PagedKV(keys[None], values[None])
    zero = integers([0])
    batch = AttentionBatch(integers([0, 9]), integers([0] * 9), integers([9] * 9), zero, zero, 0, 9, 9)
    output = reference.attend(queries, cache, batch, 0.7, None, bias=RelativeBias(table, integers(range(9))))
    for row in range(9):
        columns = [min(max(key - row, -3), 3) + 3 for key in range(9)]
        for head in range(6):
            scores = keys[:, head // 3] @ queries[row, head] * 0.7 + table[head, columns]
            torch.testing.assert_close(output[row, head], scores.softmax(dim=0) @ values[:, head // 3])


@pytest.mark.parametrize(
    "shapes",
    [SMALL_SHAPES["odd sizes"], replace(SMALL_SHAPES["float16"], num_heads=2, soft_cap=9.0, has_sinks=True)],
    ids=["in groups", "with a cap and sinks"],
)
def test_attention_with_a_relative_bias(shapes):
    shapes = replace(shapes, has_relative_bias=True)
    compare_with_reference("attend", KERNEL_OPS, shapes)
    shapes = replace(shapes, device=torch.device("cpu"), dtype=torch.float32)
    compare_with_reference("attend", PORTABLE_OPS, shapes)
    compare_with_reference("attend", NATIVE_OPS, shapes)
    compare_with_reference("attend", BFLOAT16_OPS, replace(shapes, precision=torch.bfloat16))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2"])
@pytest.mark.parametrize("gated", [False, True])
def test_every_activation(activation, gated):
    shapes = replace(SMALL_SHAPES["plain"], activation=activation, gated=gated, mlp_size=1100)
    compare_with_reference("activate", KERNEL_OPS, shapes)
    compare_with_reference("activate", NATIVE_OPS, replace(shapes, device=torch.device("cpu")))


@pytest.mark.gpu
@pytest.mark.parametrize("name", SELF_TESTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("head_size", [64, 80, 128, 256])
def test_kernels_agree_at_real_sizes(name, dtype, head_size):
    compare_with_reference(name, KERNEL_OPS, real_shapes(head_size, dtype, DEVICE))


@pytest.mark.parametrize("name", [*SELF_TESTS, *CPU_SELF_TESTS])
@pytest.mark.parametrize(
    "shapes", [*SMALL_SHAPES.values(), real_shapes(128, None, None)], ids=[*SMALL_SHAPES, "real"]
)
def test_cpu_ops_agree_with_the_reference(name, shapes):
    shapes = replace(shapes, device=torch.device("cpu"))
    compare_with_reference(name, NATIVE_OPS, replace(shapes, dtype=torch.float32))
    compare_with_reference(name, BFLOAT16_OPS, replace(shapes, dtype=torch.float32, precision=torch.bfloat16))
    compare_with_reference(name, PORTABLE_OPS, replace(shapes, dtype=shapes.dtype or torch.bfloat16))


def random_attention(rng):
    """Any ranges, in a pool that holds NaN wherever no key was written."""
    kv_heads, group, head_size = rng.choice([1, 3]), rng.choice([1, 3, 20]), rng.choice([6, 24, 64, 128])
    block_size, counts = rng.choice([1, 5, 16]), sorted(rng.choices([1, 1, 2, 17, 70], k=rng.randint(1, 4)))
    width = 100 // block_size + 1
    tables = torch.randperm(len(counts) * width).view(-1, width)
    pool, ranges = torch.full((2, tables.numel(), block_size, kv_heads, head_size), torch.nan), []
    for table, count in zip(tables, counts, strict=True):
        places = torch.arange(length := rng.randint(1, 100))
        pool[:, table[places // block_size], places % block_size] = torch.randn(
            2, length, kv_heads, head_size
        )
        ranges += sorted(sorted(rng.choices(range(length + 1), k=2)) for _ in range(count))
    starts, ends = map(integers, zip(*ranges, strict=True))
    batch = AttentionBatch(
        *(integers([0, *accumulate(counts)]), starts, ends, tables.flatten().int()),
        *(integers(range(0, tables.numel(), width)), counts.count(1), counts[-1], 100),
    )
    queries = 3 * torch.randn(len(ranges), kv_heads * group, head_size)
    return queries, PagedKV(*pool), batch, head_size**-0.5, rng.choice([None, 3.0])


def test_cpu_attention_takes_any_ranges_and_reads_no_unwritten_slot():
    torch.manual_seed(0)
    for seed in range(150):
        arguments = random_attention(random.Random(seed))
        torch.testing.assert_close(
            NATIVE_OPS.attend(*arguments), reference.attend(*arguments), atol=2e-5, rtol=1e-4
        )
        queries, cache, *rest = arguments
        arguments = queries.bfloat16().float(), PagedKV(*(part.bfloat16() for part in cache)), *rest
        torch.testing.assert_close(
            NATIVE_OPS.attend(*arguments), reference.attend(*arguments), atol=0.015, rtol=0
        )


@pytest.mark.parametrize("storage", [torch.float32, torch.bfloat16, torch.float16])
def test_packing_changes_no_weight(storage):
    weight = (torch.randn(37, 300) * torch.logspace(-9, 3, 300)).to(storage).float()
    assert torch.equal(NATIVE_OPS.pack_linear(weight, None)(torch.eye(300)), weight.T)
    ids = torch.tensor([36, 0, 17, 17, 32, 5])
    assert torch.equal(NATIVE_OPS.pack_linear(weight, None).look_up(ids), weight[ids])


def test_packed_products_take_any_rows_and_refuse_other_widths():
    weight, bias = torch.randn(70, 2048) / 45, torch.randn(70)
    product = NATIVE_OPS.pack_linear(weight, bias)
    for x in (torch.randn(0, 2048), torch.randn(2048, 131).T, torch.randn(2, 3, 2048)):
        torch.testing.assert_close(product(x), F.linear(x, weight, bias), atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="rows of 2048"):
        product(torch.randn(3, 2047))


def test_without_a_compiler_or_onednn_the_cpu_still_serves(monkeypatch, caplog):
    shapes = replace(SMALL_SHAPES["plain"], device=torch.device("cpu"))
    monkeypatch.setenv("DESPINA_OPS", "auto")
    assert checked_cpu_kernels(shapes) is NATIVE_OPS
    monkeypatch.delitem(sys.modules, "despina.engine.ops.cpu.native")
    monkeypatch.setattr(compiler, "_COMMAND", ("no-such-gcc",))
    assert checked_cpu_kernels(shapes) is PORTABLE_OPS and "no-such-gcc" in caplog.text
    assert "apt-get install gcc" in caplog.text
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    assert PORTABLE_OPS.pack_linear(torch.randn(4, 4), None) is None


def ignores_the_window(queries, cache, batch, *arguments, **options):
    whole = replace(batch, key_starts=0 * batch.key_starts)
    return reference.attend(queries, cache, whole, *arguments, **options)


def does_not_compile(*_):
    raise RuntimeError("out of resource: shared memory")


def wrong_norm(x, residual, weight, bias, style):
    return reference.norm(x, residual, weight, bias, NormStyle(style.eps, centred=True))


@pytest.mark.parametrize(
    ("name", "broken"), [("attend", ignores_the_window), ("activate", does_not_compile), ("norm", wrong_norm)]
)
def test_a_faulty_kernel_is_logged_and_replaced_or_fails_the_load(name, broken, monkeypatch, caplog):
    sound = replace(PORTABLE_OPS if DEVICE.type == "cpu" else KERNEL_OPS, capturable=True)
    monkeypatch.setattr(kernel_module, "KERNEL_OPS", replace(sound, **{name: broken}))
    monkeypatch.setenv("DESPINA_OPS", "auto")
    ops = checked_kernels(SMALL_SHAPES["plain"])
    assert ops == replace(sound, capturable=False, **{name: getattr(reference, name)})
    assert [(record.levelno, f"`{name}`" in record.message) for record in caplog.records] == [
        (logging.ERROR, True)
    ]

    monkeypatch.setenv("DESPINA_OPS", "kernels")
    with pytest.raises(LoadError, match=f"`{name}`.*no fallback"):
        checked_kernels(SMALL_SHAPES["plain"])
