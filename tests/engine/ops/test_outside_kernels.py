"""torch's FP8 products: where they are taken, what they give, and the order in which kernels are tried."""

import logging
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from despina import LoadError
from despina.engine.ops import outside, quantized_check, reference
from despina.engine.ops.cuda.kernels import KERNEL_OPS
from despina.engine.ops.cuda.scaled_grouped_mm import SCALED_GROUPED_MM
from despina.engine.ops.cuda.scaled_mm import SCALED_MM
from despina.engine.ops.interface import ExpertWeights, Gate, OutsideExperts, OutsideProduct
from despina.engine.ops.quantized_weight import FP8, Scheme
from despina.engine.ops.selection import select_ops
from despina.engine.ops.slow_paths import PathRecord, recording_paths
from despina.engine.quantization.random_codes import random_weight
from tests.support.emulated_gpu import emulated_gpu
from tests.support.gguf_forms import GGUF_FORMS, random_gguf_weight
from tests.support.shapes import SMALL_SHAPES

CUDA = torch.device("cuda", 0)
BY_ROW = Scheme("fp8", rounds_inputs=True)
BY_BLOCK = Scheme("fp8", 128, block_rows=128, rounds_inputs=True)
SILU = Gate("silu")


@pytest.fixture(autouse=True)
def no_earlier_checks(monkeypatch):
    monkeypatch.setattr(quantized_check, "_passed", set())
    monkeypatch.delenv(outside.VARIABLE, raising=False)
    torch.manual_seed(0)


@pytest.fixture
def h100():
    with emulated_gpu() as gpu:
        yield gpu


def draw(scheme, height, width, device=CUDA):
    return random_weight(scheme, (height, width), torch.Generator().manual_seed(height)).to(device)


def on_gpu(tensor, dtype=torch.bfloat16):
    return tensor.to(CUDA, dtype)


def like(dtype=torch.bfloat16):
    return on_gpu(torch.empty(0), dtype)


def draw_experts(count, size=64, mlp_size=48, scheme=BY_ROW, gated=True, device=CUDA):
    up = draw(scheme, count * mlp_size * (2 if gated else 1), size, device)
    return ExpertWeights(up, None, count), ExpertWeights(
        draw(scheme, count * size, mlp_size, device), None, count
    )


def worst_error(actual, expected):
    """The largest error of a row, as a share of its length. A row of zeros must be just that."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual, expected = actual.cpu().float(), expected.cpu().float()
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).max()


def captured(work):
    """Capture `work`, and return a function that replays it and gives its result."""
    graph = torch.cuda.CUDAGraph()
    work()
    with torch.cuda.graph(graph):
        result = work()
    return lambda: (graph.replay(), result)[1]


@pytest.mark.parametrize("scheme", [BY_ROW, BY_BLOCK])
@pytest.mark.parametrize(("rows", "width", "has_bias"), [((257,), 640, True), ((2, 160), 512, False)])
def test_scaled_mm_gives_the_product_eagerly_and_in_a_graph(scheme, rows, width, has_bias, h100):
    weight = draw(scheme, 256, width)
    bias = on_gpu(torch.randn(256)) if has_bias else None
    product = SCALED_MM.pack(weight, bias, like())
    x = on_gpu(torch.zeros(*rows, width))
    replay = captured(partial(product, x))
    x.copy_(on_gpu(torch.randn(x.shape) * torch.rand(*rows, 1) * torch.linspace(0.1, 9, width)))
    assert worst_error(product(x), reference.pack_quantized(weight, bias)(x)) < 0.04
    assert torch.equal(replay(), product(x))


@pytest.mark.parametrize("name", GGUF_FORMS)
def test_no_outside_kernel_takes_a_gguf_type(name, h100):
    weight = random_gguf_weight(name, 512, 256).to(CUDA)
    assert [kernel for kernel in KERNEL_OPS.outside_products if kernel.pack(weight, None, like())] == []
    up = ExpertWeights(weight, None, 1)
    down = ExpertWeights(random_gguf_weight(name, 256, 256).to(CUDA), None, 1)
    assert [kernel for kernel in KERNEL_OPS.outside_experts if kernel.pack(up, down, SILU, like())] == []


def test_the_stand_in_gives_the_numbers_of_torchs_cpu_kernel():
    """With one scale for each matrix, which is all that torch 2.11 has on a CPU."""
    a, b = torch.randn(32, 64).to(FP8), torch.randn(48, 64).to(FP8)
    bias = torch.randn(48).bfloat16()
    expected = torch._scaled_mm(a, b.T, torch.tensor(0.5), torch.tensor(3.0), bias, out_dtype=torch.bfloat16)
    with emulated_gpu():
        scales_a = torch.full((32, 1), 0.5, device=CUDA)
        scales_b = torch.full((1, 48), 3.0, device=CUDA)
        by_row = F.ScalingType.RowWise
        actual = F.scaled_mm(a.cuda(), b.cuda().T, scales_a, by_row, scales_b, by_row, bias=bias.cuda())
        assert worst_error(actual, expected) < 0.005
        with pytest.raises(RuntimeError, match="col_major"):
            F.scaled_mm(a.cuda(), b.T.contiguous().cuda(), scales_a, by_row, scales_b, by_row)


@pytest.mark.parametrize(("count", "top_k", "gate"), [(5, 3, SILU), (1, 2, Gate("relu2", gated=False))])
def test_scaled_grouped_mm_gives_the_experts_eagerly_and_in_a_graph(count, top_k, gate, h100):
    up, down = draw_experts(count, gated=gate.gated)
    run = SCALED_GROUPED_MM.pack(up, down, gate, like())
    x = on_gpu(5 * torch.randn(61, 64))
    scores = on_gpu(torch.rand(61, top_k), torch.float32)
    ids = on_gpu(torch.zeros(61, top_k), torch.int32)
    replay = captured(partial(run, x, ids, scores, 2))
    # This rank's experts start at 2. The last two routings leave some of them, and then all, without rows.
    for num_choices in (count + 4, 4, 2):
        ids.copy_(on_gpu(torch.randint(num_choices, ids.shape), torch.int32))
        expected = reference.experts(x, ids, scores, up, down, gate, 2)
        assert worst_error(run(x, ids, scores, 2), expected) < 0.15
        assert torch.equal(replay(), run(x, ids, scores, 2))


@pytest.mark.parametrize("scheme", [BY_ROW, BY_BLOCK])
def test_both_kernels_of_a_product_read_the_same_codes(scheme, h100, monkeypatch):
    monkeypatch.setattr(quantized_check, "_ROW_COUNTS", (1,))
    weight = draw(scheme, 128, 256)
    product = quantized_check.checked_product(KERNEL_OPS, weight, None, like())
    many = on_gpu(torch.randn(SCALED_MM.min_rows, 256))
    few = many[:1]
    h100.launches.clear()
    assert product(many).any() and not h100.launches["matmul_kernel"]
    assert product(few).any() and h100.launches["matmul_kernel"] == 1
    weight.codes.view(torch.uint8).zero_()
    assert not product(many).any() and not product(few).any()


def test_both_kernels_of_experts_read_the_same_codes(h100):
    up, down = draw_experts(3)
    views = SCALED_GROUPED_MM.pack(up, down, SILU, like())
    for view, weights in ((views.up, up), (views.down, down)):
        assert view.codes.data_ptr() == KERNEL_OPS.pack_experts(weights).weight.codes.data_ptr()


@pytest.mark.parametrize(
    ("capability", "versions", "expected"),
    [
        (80, ("2.14.1", "13.0"), []),
        (89, ("2.11.0+cu130", "13.0"), []),
        (89, ("2.12.0a0+git1", "13.0"), ["row"]),
        (90, ("2.11.0+cu128", "12.8"), ["row", "experts"]),
        (90, ("2.11.0+cu130", "13.0"), ["row", "block", "experts"]),
        (100, ("2.14.1", "13.0"), ["row"]),
        (120, ("2.14.1", "13.0"), []),
    ],
)
def test_they_are_taken_only_on_gpus_and_versions_where_they_work(
    capability, versions, expected, monkeypatch
):
    monkeypatch.setattr(torch, "__version__", versions[0])
    monkeypatch.setattr(torch.version, "cuda", versions[1])
    with emulated_gpu(capability):
        packed = {
            "row": SCALED_MM.pack(draw(BY_ROW, 128, 128), None, like()),
            "block": SCALED_MM.pack(draw(BY_BLOCK, 128, 256), None, like()),
            "experts": SCALED_GROUPED_MM.pack(*draw_experts(2), SILU, like()),
        }
    assert [name for name, product in packed.items() if product] == expected


def test_they_are_taken_only_for_weights_that_torch_accepts(h100):
    weight = draw(BY_ROW, 128, 128)
    products = {
        "on the CPU": (weight.to(torch.device("cpu")), None, torch.empty(0, dtype=torch.bfloat16)),
        "float16": (weight, None, like(torch.float16)),
        "a bias at an odd address": (weight, on_gpu(torch.zeros(132))[4:], like()),
        "inputs that stay in 16 bits": (draw(Scheme("fp8"), 128, 128), None, like()),
        "int8": (draw(Scheme("int8", rounds_inputs=True), 128, 128), None, like()),
        "an odd height": (draw(BY_ROW, 72, 128), None, like()),
        "part of a block": (draw(BY_BLOCK, 192, 256), None, like()),
        "narrower blocks": (draw(BY_BLOCK._replace(group_size=64), 128, 256), None, like()),
        "shorter blocks": (draw(BY_BLOCK._replace(block_rows=64), 128, 256), None, like()),
    }
    assert [name for name, arguments in products.items() if SCALED_MM.pack(*arguments)] == []
    up, down = draw_experts(2)
    experts = {
        "a clamp": (up, down, Gate("silu", limit=7.0)),
        "a bias": (up._replace(bias=on_gpu(torch.zeros(192))), down, SILU),
        "blocks": (*draw_experts(2, 256, 256, BY_BLOCK), SILU),
        "too many": (*draw_experts(1024, 16, 16), SILU),
        "an odd height": (up._replace(weight=draw(BY_ROW, 48, 64)), down, SILU),
    }
    assert [name for name, arguments in experts.items() if SCALED_GROUPED_MM.pack(*arguments, like())] == []


@pytest.mark.parametrize("fault", ["the inputs' scales", "the weights' scales"])
@pytest.mark.parametrize("scheme", [BY_ROW, BY_BLOCK])
def test_the_check_notices_scales_in_the_wrong_order(fault, scheme, h100, monkeypatch):
    def faulty(*arguments, **options):
        name = "scale_a" if fault == "the inputs' scales" else "scale_b"
        # Reverse the blocks of each row of inputs, or else the rows themselves.
        dim = 0 if (name, scheme) == ("scale_a", BY_ROW) else 1
        options[name] = torch.empty_like(options[name]).copy_(options[name].flip(dim))
        return right(*arguments, **options)

    right = F.scaled_mm
    monkeypatch.setattr(F, "scaled_mm", faulty)
    monkeypatch.setenv("DESPINA_OPS", "kernels")
    ops = replace(reference.REFERENCE_OPS, outside_products=(SCALED_MM,))
    with pytest.raises(LoadError, match=r"outside kernel `scaled_mm`.*is off by"):
        quantized_check.checked_product(ops, draw(scheme, 256, 256), None, like())


class Fakes:
    """Ops with two outside kernels of each kind, which note their calls. The `faulty` ones double results."""

    def __init__(self, faulty=()):
        self.calls = []
        self._faulty = faulty
        names = reversed(outside.DEFAULT_ORDER)  # which must not matter
        kernels = [(name, 20, partial(self._pack, name)) for name in names]
        self.ops = replace(
            reference.REFERENCE_OPS,
            outside_products=tuple(map(OutsideProduct._make, kernels)),
            outside_experts=tuple(map(OutsideExperts._make, kernels)),
        )

    def _pack(self, name, *arguments):
        def run(x, *routing):
            self.calls.append(name)
            if routing:
                ids, scores, first_expert = routing
                result = reference.experts(x, ids, scores, *arguments[:3], first_expert)
            else:
                result = reference.pack_quantized(*arguments[:2])(x)
            return result * (2 if name in self._faulty else 1)

        return run

    def chosen(self):
        """Load a product and some experts. Return the outside kernel that serves the two, or None."""
        cpu = torch.empty(0)
        product = quantized_check.checked_product(self.ops, draw(BY_ROW, 16, 64, cpu.device), None, cpu)
        weights = draw_experts(5, device=cpu.device)
        experts = quantized_check.checked_outside_experts(self.ops, *weights, SILU, cpu)
        self.calls.clear()
        product(torch.ones(19, 64))
        assert not self.calls
        product(torch.ones(2, 10, 64))
        if experts:
            experts.run(torch.ones(1, 64), torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, 1), 0)
        for_product, for_experts = self.calls or (None, None)
        assert for_product == for_experts
        return for_product


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("auto", "scaled_mm"),
        ("none", None),
        ("scaled_grouped_mm", "scaled_grouped_mm"),
        ("scaled_grouped_mm, scaled_mm", "scaled_grouped_mm"),
    ],
)
def test_the_variable_chooses_the_kernels_and_their_order(value, expected, monkeypatch):
    monkeypatch.setenv(outside.VARIABLE, value)
    assert Fakes().chosen() == expected


@pytest.mark.parametrize("value", ["", "humming", "scaled_mm,", "none,scaled_mm", "scaled_mm,scaled_mm"])
def test_a_bad_value_is_refused_by_any_load(value, monkeypatch):
    monkeypatch.setenv(outside.VARIABLE, value)
    with pytest.raises(LoadError, match=f"{outside.VARIABLE} is .* scaled_mm, scaled_grouped_mm"):
        select_ops(SMALL_SHAPES["plain"])


def test_the_order_names_every_outside_kernel():
    kernels = KERNEL_OPS.outside_products + KERNEL_OPS.outside_experts
    assert tuple(kernel.name for kernel in kernels) == outside.DEFAULT_ORDER


@pytest.mark.parametrize(("num_faulty", "expected"), [(1, "scaled_grouped_mm"), (2, None)])
def test_a_kernel_that_fails_gives_way_and_every_load_reports_it(num_faulty, expected, monkeypatch):
    fakes = Fakes(faulty=outside.DEFAULT_ORDER[:num_faulty])
    monkeypatch.setenv("DESPINA_OPS", "auto")
    for _ in range(2):
        with recording_paths(record := PathRecord()):
            assert fakes.chosen() == expected
        # One for the product and one for the experts, whose causes differ.
        assert list(record.slow_paths.values()) == [logging.ERROR] * 2 * num_faulty
        assert any("rows" in path for path in record.fast_paths) == (expected is not None)
    monkeypatch.setenv("DESPINA_OPS", "kernels")
    with pytest.raises(LoadError, match=f"`scaled_mm` failed.*{outside.VARIABLE}"):
        fakes.chosen()


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [BY_ROW, BY_BLOCK])
def test_real_products_with_many_rows_are_right_in_a_graph(scheme):
    weight = draw(scheme, 4096, 14336)
    product = quantized_check.checked_product(KERNEL_OPS, weight, None, like())
    for count in (257, 512, 4099):
        x = on_gpu(torch.zeros(count, 14336))
        replay = captured(partial(product, x))
        x.normal_()
        assert worst_error(replay(), reference.pack_quantized(weight, None)(x)) < 0.04


@pytest.mark.gpu
def test_real_experts_with_many_rows_are_right_in_a_graph():
    up, down = draw_experts(32, size=2048, mlp_size=768)
    chosen = quantized_check.checked_outside_experts(KERNEL_OPS, up, down, SILU, like())
    assert (chosen is not None) == (torch.cuda.get_device_capability() == (9, 0))
    if chosen:
        x = on_gpu(torch.randn(511, 2048))
        scores = torch.rand(511, 8, device=CUDA)
        ids = torch.zeros(511, 8, dtype=torch.int32, device=CUDA)
        replay = captured(partial(chosen.run, x, ids, scores, 0))
        ids.copy_(torch.rand(511, 30, device=CUDA).topk(8).indices)
        assert worst_error(replay(), reference.experts(x, ids, scores, up, down, SILU, 0)) < 0.1
