"""The quantised matrices and the inputs on which products are timed, ours and other libraries' alike."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.gpu.timing import DEVICE, DTYPE
from despina.engine.ops.interface import ExpertWeights, Gate
from despina.engine.ops.quantized_weight import QuantizedWeight, Scheme, stack
from despina.engine.quantization.random_codes import random_weight

SCHEMES = {
    "FP8 by row": Scheme("fp8", rounds_inputs=True),
    "FP8 by block": Scheme("fp8", 128, block_rows=128, rounds_inputs=True),
    "W4A16": Scheme("int4", 128),
    "MXFP4": Scheme("fp4", 32),
}
GATE = Gate("silu")
NUM_ROUTINGS = 32  # successive calls choose other experts, so that the L2 cache does not hold their weights


def _generator() -> torch.Generator:
    return torch.Generator(DEVICE).manual_seed(0)


def random_rows(count: int, size: int) -> Tensor:
    return torch.randn(count, size, generator=_generator(), device=DEVICE, dtype=DTYPE)


def stored_bytes(weight: QuantizedWeight, scheme: Scheme) -> float:
    """Count the bytes of `weight`'s codes and of its scales as a checkpoint has them."""
    height, width = weight.shape
    num_scales = height * width / (scheme.block_rows * (scheme.group_size or width))
    scale_bytes = {"fp8": 4, "int4": 2, "fp4": 1}[scheme.kind]
    return height * width * scheme.bits / 8 + num_scales * scale_bytes


@dataclass(frozen=True)
class LinearCase:
    """Matrices of one shape. Successive calls take them in turn, so that the L2 cache holds none."""

    scheme: Scheme
    weights: list[QuantizedWeight]

    @classmethod
    def draw(cls, scheme: Scheme, shape: tuple[int, int], total_bytes: int) -> "LinearCase":
        generator = _generator()
        count = -(-total_bytes * 8 // (shape[0] * shape[1] * scheme.bits))
        return cls(scheme, [random_weight(scheme, shape, generator) for _ in range(count)])


class ExpertSizes(NamedTuple):
    count: int
    top_k: int
    hidden_size: int
    mlp_size: int


class Routing(NamedTuple):
    ids: Tensor
    scores: Tensor


@dataclass(frozen=True)
class ExpertsCase:
    scheme: Scheme
    sizes: ExpertSizes
    up: ExpertWeights
    down: ExpertWeights

    @classmethod
    def draw(cls, scheme: Scheme, sizes: ExpertSizes) -> "ExpertsCase":
        generator = _generator()

        def projection(shape: tuple[int, int]) -> ExpertWeights:
            matrices = [random_weight(scheme, shape, generator) for _ in range(sizes.count)]
            return ExpertWeights(stack(matrices), None, sizes.count)

        up = projection((2 * sizes.mlp_size, sizes.hidden_size))
        down = projection((sizes.hidden_size, sizes.mlp_size))
        return cls(scheme, sizes, up, down)

    @property
    def bytes_per_token(self) -> float:
        """Count the bytes of the experts that one token chooses."""
        total = stored_bytes(self.up.weight, self.scheme) + stored_bytes(self.down.weight, self.scheme)
        return total * self.sizes.top_k / self.sizes.count

    def routings(self, num_tokens: int) -> list[Routing]:
        shape = (NUM_ROUTINGS, num_tokens, self.sizes.count)
        best = torch.rand(shape, generator=_generator(), device=DEVICE).topk(self.sizes.top_k)
        pairs = zip(best.indices, best.values, strict=True)
        return [Routing(ids.int(), values.softmax(dim=-1)) for ids, values in pairs]
