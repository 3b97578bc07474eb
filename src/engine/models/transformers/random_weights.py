"""Gives random weights (`load_format` dummy) to a model in transformers' code that may not fit whole.

The decoder's matrices are stored ones: each is drawn on the device when it is read, a quantised one as codes.
"""

import zlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from despina.engine.models.transformers.fusers.experts import expert_matrices, fusable_experts
from despina.engine.models.transformers.quantizing import ROUTER_AND_HEAD_NAMES
from despina.engine.models.transformers.stored_weights import attach
from despina.engine.ops.quantized_weight import MIN_GROUP, Scheme
from despina.engine.quantization.random_codes import STANDARD_DEVIATION, random_weight
from despina.engine.quantization.schemes import Quantization
from despina.engine.quantization.stored_matrix import Matrix, StoredMatrix, cut

Shapes = dict[str, tuple[int, int]]  # of a module's matrices, by name
_ONLY_MATRIX = ""  # the name of a linear layer's


def _random_matrix(
    like: Tensor, scheme: Scheme | None, generator: torch.Generator, seed: str
) -> StoredMatrix:
    """Return a matrix that is always the same, on every rank. `like` has its shape and dtype."""
    height, width = like.shape
    dtype = like.dtype

    def read_part(rows: slice, columns: slice) -> Matrix:
        generator.manual_seed(zlib.crc32(seed.encode()))
        if scheme:
            return cut(random_weight(scheme, (height, width), generator), rows, columns)
        whole = torch.empty(height, width, dtype=dtype, device=generator.device)
        return whole.normal_(0, STANDARD_DEVIATION, generator=generator)[rows, columns]

    return StoredMatrix(like.shape, read_part, is_quantized=scheme is not None)


def _decoder_matrices(model: Any) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Yield the path and the matrices of each linear layer and set of experts, but for routers and heads."""
    experts = fusable_experts(model)
    in_decoder = set(model.get_decoder().modules())
    for path, module in model.named_modules():
        is_linear = type(module) is nn.Linear and module in in_decoder
        if path in experts:
            yield path, expert_matrices(module, experts[path])
        elif (
            is_linear
            and module is not model.get_output_embeddings()
            and not path.endswith(ROUTER_AND_HEAD_NAMES)
        ):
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


def _initialize_the_rest(model: Any, stored: Collection[str], device: torch.device) -> None:
    """Give memory to all but the `stored` modules' matrices, and have transformers fill it on `device`."""

    def zeros_like(tensor: Tensor) -> Tensor:
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=device)

    for path, module in model.named_modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if path not in stored or "bias" in name:
                memory = zeros_like(parameter)
                module._parameters[name] = nn.Parameter(memory, requires_grad=False)
        for name, buffer in list(module.named_buffers(recurse=False)):
            module._buffers[name] = zeros_like(buffer)
    model.init_weights()


def fill_at_random(model: Any, quantization: Quantization | None, device: torch.device, seed: int) -> None:
    """Fill `model`, which is on the meta device. It ends on the host, like one that was read from files."""
    schemes = {}
    if quantization and quantization.method:
        schemes = {path: quantization.expected_scheme(path) for path in quantized_shapes(model, quantization)}
    by_module = dict(_decoder_matrices(model))
    torch.manual_seed(seed)
    _initialize_the_rest(model, by_module, device)
    generator = torch.Generator(device)
    for path, matrices in by_module.items():
        stored = {}
        for name, like in matrices.items():
            stored[name] = _random_matrix(like, schemes.get(path), generator, f"{seed}.{path}.{name}")
        dtype = next(iter(matrices.values())).dtype
        attach(model.get_submodule(path), stored.get(_ONLY_MATRIX, stored), dtype)
    model.cpu()
