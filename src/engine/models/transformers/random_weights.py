"""Builds a quantised checkpoint's model in transformers' code with random weights (`load_format` dummy).

The quantised matrices never exist in 16 bits, which for a large model would not fit the host. Their codes
are drawn on the device, and an expert's only when its layer asks for them.
"""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from despina.engine.models.transformers.fusers.experts import expert_matrices, fusable_experts
from despina.engine.models.transformers.quantized_loading import HOST, ROUTER_AND_HEAD_NAMES, attach
from despina.engine.ops.quantized_weight import MIN_GROUP, QuantizedWeight, Scheme
from despina.engine.quantization.random_codes import random_weight
from despina.engine.quantization.schemes import Quantization

Shapes = dict[str, tuple[int, int]]  # of a module's matrices, by name
_ONLY_MATRIX = ""  # the name of a linear layer's


class _RandomMatrices(Mapping[str, QuantizedWeight]):
    """A module's matrices. Each is drawn when it is asked for, and is always the same, on every rank."""

    def __init__(self, scheme: Scheme, shapes: Shapes, device: torch.device, seed: str) -> None:
        self._scheme = scheme
        self._shapes = shapes
        self._generator = torch.Generator(device)
        self._seed = seed

    def __getitem__(self, name: str) -> QuantizedWeight:
        seed = zlib.crc32(f"{self._seed}.{name}".encode())
        self._generator.manual_seed(seed)
        return random_weight(self._scheme, self._shapes[name], self._generator)

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)


def _decoder_matrices(model: Any) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Yield the path and the matrices of each linear layer and set of experts, but for routers and heads."""
    experts = fusable_experts(model)
    in_decoder = set(model.get_decoder().modules())
    for path, module in model.named_modules():
        is_linear = type(module) is nn.Linear and module in in_decoder
        if path in experts:
            yield path, expert_matrices(module, experts[path])
        elif is_linear and not path.endswith(ROUTER_AND_HEAD_NAMES):
            yield path, {_ONLY_MATRIX: module.weight}


def quantized_shapes(model: Any, quantization: Quantization) -> dict[str, Shapes]:
    """Find the modules that a checkpoint would have as codes, by path."""
    found = {}
    for path, matrices in _decoder_matrices(model):
        scheme = quantization.expected_scheme(path)
        if not matrices or scheme is None:
            continue
        shapes = {}
        for name, matrix in matrices.items():
            height, width = matrix.shape
            shapes[name] = (height, width)
        group_size = scheme.group_size or MIN_GROUP
        if all(width % group_size == 0 for _, width in shapes.values()):
            found[path] = shapes
    return found


def _initialize_the_rest(model: Any, quantized: Mapping[str, Shapes], device: torch.device) -> None:
    """Give memory to all but the `quantized` matrices, and have transformers fill it on `device`."""

    def zeros_like(tensor: Tensor) -> Tensor:
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=device)

    for path, module in model.named_modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if path not in quantized or "bias" in name:
                memory = zeros_like(parameter)
                module._parameters[name] = nn.Parameter(memory, requires_grad=False)
        for name, buffer in list(module.named_buffers(recurse=False)):
            module._buffers[name] = zeros_like(buffer)
    model.init_weights()


def fill_at_random(
    model: Any,
    quantization: Quantization,
    device: torch.device,
    dtype: torch.dtype,
    seed: int,
) -> None:
    """Fill `model`, which is on the meta device. It ends on the host, like one that was read from files."""
    quantized = quantized_shapes(model, quantization)
    torch.manual_seed(seed)
    _initialize_the_rest(model, quantized, device)
    for path, shapes in quantized.items():
        scheme = quantization.expected_scheme(path)
        assert scheme is not None
        matrices = _RandomMatrices(scheme, shapes, device, seed=f"{seed}.{path}")
        if _ONLY_MATRIX in shapes:
            codes = matrices[_ONLY_MATRIX].to(HOST)
            attach(model, path, codes, dtype)
        else:
            attach(model, path, matrices, dtype)
    model.to(HOST)
