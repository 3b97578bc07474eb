"""Other libraries' kernels for quantised products, on the same weights as ours.

Each function packs a case's weights, and returns what `products.py` calls a contender. It returns None if
the kernel does not apply to them.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.product_inputs import GATE, ExpertsCase, LinearCase, Routing
from benchmarks.gpu.timing import DEVICE, DTYPE
from despina.engine.ops.interface import Ops, OutsideExperts, OutsideProduct, Product
from despina.engine.ops.quantized_weight import QuantizedWeight, Scheme

Call = Callable[[int], Tensor]  # takes the number of the call, which chooses its weights or its experts
LinearContender = Callable[[Tensor], Call]  # takes the inputs
ExpertsContender = Callable[[Tensor, list[Routing]], Call]


def in_turn(products: list[Product]) -> LinearContender:
    return lambda x: lambda number: products[number % len(products)](x)


def routed_in_turn(run: Callable[[Tensor, Tensor, Tensor], Tensor]) -> ExpertsContender:
    return lambda x, routings: lambda number: run(x, *routings[number % len(routings)])


def _like() -> Tensor:
    return torch.empty(0, dtype=DTYPE, device=DEVICE)


def _outside_linear(kernel: OutsideProduct, case: LinearCase) -> LinearContender | None:
    products = [kernel.pack(weight, None, _like()) for weight in case.weights]
    return in_turn(products) if all(products) else None


def _outside_experts(kernel: OutsideExperts, case: ExpertsCase) -> ExpertsContender | None:
    run = kernel.pack(case.up, case.down, GATE, _like())
    return None if run is None else routed_in_turn(partial(run, first_expert=0))


def humming_form(weight: QuantizedWeight, scheme: Scheme) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return Humming's `weight_config` for `weight`, and its tensors. The first code is a word's lowest."""
    codes = weight.unpacked().view(torch.uint8)
    if scheme.bits == 4:
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    config = {
        "dtype": {"int4": "uint4", "fp4": "float4e2m1", "fp8": "float8e4m3"}[scheme.kind],
        "group_size": scheme.group_size,
    }
    if weight.scales is None:
        scales = weight.row_scales[:, None].to(DTYPE)
    elif scheme.block_rows > 1:
        config["group_size_n"] = scheme.block_rows
        scales = weight.scales[:: scheme.block_rows].float()
    elif scheme.kind == "fp4":
        config["scale_dtype"] = "float8e8m0"
        scales = weight.scales.float().to(torch.float8_e8m0fnu)
    else:
        scales = weight.scales.to(DTYPE)
    return config, {"weight": codes.view(torch.int32), "weight_scale": scales}


def _humming_layer(weight: QuantizedWeight, scheme: Scheme, num_experts: int | None = None) -> Any:
    """Give Humming a copy of `weight`, which it lays out in its own way."""
    from humming.layer import HummingLayer

    config, tensors = humming_form(weight, scheme)
    if num_experts:
        tensors = {name: tensor.unflatten(0, (num_experts, -1)) for name, tensor in tensors.items()}
    rounded_inputs = {"dtype": "float8e4m3", "group_size": scheme.group_size}
    layer = HummingLayer(
        shape_n=weight.shape[0] // (num_experts or 1),
        shape_k=weight.shape[1],
        weight_config=config,
        input_config=rounded_inputs if scheme.rounds_inputs else None,
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        num_experts=num_experts,
        torch_dtype=DTYPE,
    ).to(DEVICE)
    layer.load_from_tensors(tensors)
    layer.transform()
    return layer


def _humming_linear(case: LinearCase) -> LinearContender:
    return in_turn([_humming_layer(weight, case.scheme) for weight in case.weights])


def _humming_experts(ops: Ops, case: ExpertsCase) -> ExpertsContender:
    """Run Humming's grouped products, with our activation. Sorting the pairs by expert is not timed."""
    count, top_k = case.sizes.count, case.sizes.top_k
    up = _humming_layer(case.up.weight, case.scheme, count)
    down = _humming_layer(case.down.weight, case.scheme, count)

    def prepare(x: Tensor, routing: Routing) -> Callable[[], Tensor]:
        sorted_ids, order = routing.ids.flatten().long().sort()
        starts = torch.searchsorted(sorted_ids, torch.arange(count + 1, device=DEVICE))
        options = {"expert_layout": starts, "compute_config": {"gemm_type": "grouped_contiguous"}}
        tokens = order // top_k
        places = order.argsort()
        scores = routing.scores[:, None].to(x.dtype)

        def run() -> Tensor:
            wide = up(x.index_select(0, tokens), **options)
            parts = down(ops.activate(wide, GATE.activation, GATE.gated), **options)
            return torch.bmm(scores, parts.index_select(0, places).unflatten(0, (-1, top_k)))[:, 0]

        return run

    def contender(x: Tensor, routings: list[Routing]) -> Call:
        runs = [prepare(x, routing) for routing in routings]
        return lambda number: runs[number % len(runs)]()

    return contender


def linear_peers(ops: Ops) -> dict[str, Callable[[LinearCase], LinearContender | None]]:
    peers = {kernel.name: partial(_outside_linear, kernel) for kernel in ops.outside_products}
    return peers | ({"Humming": _humming_linear} if find_spec("humming") else {})


def experts_peers(ops: Ops) -> dict[str, Callable[[ExpertsCase], ExpertsContender | None]]:
    peers = {kernel.name: partial(_outside_experts, kernel) for kernel in ops.outside_experts}
    return peers | ({"Humming": partial(_humming_experts, ops)} if find_spec("humming") else {})
