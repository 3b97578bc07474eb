"""Reads a quantised checkpoint: groups its tensors by module, and cuts stacked experts into matrices.

A matrix is quantised if its tensors are, whatever the config's lists say. Their shapes must fit the config.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from despina.engine.ops.quantized_weight import MIN_GROUP
from despina.engine.quantization.matrix_reader import MatrixReader
from despina.engine.quantization.schemes import Quantization
from despina.engine.quantization.stored_matrix import Matrix, StoredMatrix
from despina.errors import LoadError

_PART = re.compile(
    r"(?P<path>.*)\."
    r"(?P<part>weight(?:_packed|_shape|_zero_point|_g_idx|_global_scale|_scale|_scale_2|_scale_inv)?"
    r"|qweight|qzeros|scales|g_idx)"
)
_STACKED = re.compile(
    r"(?P<path>.*\.experts\.(?:gate_up|down)_proj)(?P<part>|_blocks|_scales|_scale_inv|_weight_scale(?:_2)?)"
)
# We scale each token's activations as they come, and attend in 16 bits.
_UNUSED = re.compile(
    r".*(\.|_proj_)((input|output|activation|q|prob)(_global)?_scale|(input|output|[qkv])_zero_point)"
)
# The suffixes of a stack's codes and of its scales, by format.
_STACK_SUFFIXES: dict[str | None, tuple[str, str]] = {
    "mxfp4": ("_blocks", "_scales"),
    "modelopt": ("", "_weight_scale"),
}
_FP8_STACK_SUFFIXES = ("", "_scale_inv")
# What a stack's other tensors are called in a single matrix, by their suffixes.
_SCALE_NAMES = {
    "_scale_inv": "weight_scale_inv",
    "_weight_scale_2": "weight_scale_2",
}

Weights = Iterator[tuple[str, Tensor | StoredMatrix]]
_MapTensors = Callable[[], dict[str, Tensor]]  # maps a module's tensors anew, by the ends of their names


def _is_transposed(path: str, codes: Tensor, method: str | None, hidden_size: int) -> bool:
    """Return whether a stack is [experts, inputs, outputs], as `bmm` takes it."""
    if method == "modelopt":
        return True
    if method == "mxfp4":
        return False
    hidden_axis = 1 if path.endswith("down_proj") else -1
    return codes.shape[hidden_axis] != hidden_size


def _stacks_by_name(
    path: str,
    tensors: dict[str, Tensor],
    method: str | None,
    hidden_size: int,
) -> dict[str, Tensor]:
    """View the tensors of the stack at `path` as [experts, ...], under the names that one matrix has."""
    codes_suffix, scales_suffix = _STACK_SUFFIXES.get(method, _FP8_STACK_SUFFIXES)
    for suffix in (codes_suffix, scales_suffix):
        if suffix not in tensors:
            raise LoadError(f"the quantised weight's tensor {path}{suffix} is missing")
    codes = tensors[codes_suffix]
    num_experts = len(codes)
    is_transposed = _is_transposed(path, codes, method, hidden_size)

    def by_expert(suffix: str) -> Tensor:
        tensor = tensors[suffix]
        if tensor.numel() == 1:  # all experts share it
            tensor = tensor.flatten().expand(num_experts)
        has_too_many_axes = is_transposed and tensor.dim() > 3
        is_by_expert = len(tensor) == num_experts and codes.dim() >= 3
        if not is_by_expert or has_too_many_axes:
            shape = list(tensor.shape)
            raise LoadError(
                f"the quantised weight's tensor {path}{suffix} has the shape {shape}, not one by expert"
            )
        if is_transposed and tensor.dim() == 3:
            return tensor.mT
        return tensor

    stacks = {"weight": by_expert(codes_suffix).flatten(2)}
    for suffix in tensors:
        if suffix != codes_suffix:
            stacks[_SCALE_NAMES.get(suffix, "weight_scale")] = by_expert(suffix)
    return stacks


def _stored(path: str, map_tensors: _MapTensors, config: Quantization, device: torch.device) -> Any:
    """Return the matrix at `path` unread. Tensors that hold no codes are refused, or are a plain tensor."""
    reader = MatrixReader(path, map_tensors(), config, device)
    if not reader.shape:
        return reader.read()

    def read_part(rows: slice, columns: slice) -> Matrix:
        return MatrixReader(path, map_tensors(), config, device).read(rows, columns)

    has_a_kernel = reader.shape[1] % MIN_GROUP == 0
    return StoredMatrix(reader.shape, read_part, is_quantized=has_a_kernel)


def _split_stack(
    path: str, map_tensors: _MapTensors, config: Quantization, text_config: Any, device: torch.device
) -> Weights:
    """Yield each expert's matrices from the stack at `path`, with the gate's apart from the up projection."""

    def map_stacks() -> dict[str, Tensor]:
        return _stacks_by_name(path, map_tensors(), config.method, text_config.hidden_size)

    def map_expert(expert: int) -> dict[str, Tensor]:
        return {name: stack[expert] for name, stack in map_stacks().items()}

    parent, _, projection = path.rpartition(".")
    num_experts, height, _ = map_stacks()["weight"].shape
    rows = torch.arange(height)
    if text_config.model_type == "gpt_oss":  # it alternates the two matrices' rows
        gate_rows, up_rows = rows[0::2], rows[1::2]
    else:
        gate_rows, up_rows = rows.tensor_split(2)
    for expert in range(num_experts):
        expert_path = f"{parent}.{expert}.{projection}"
        weight = _stored(expert_path, partial(map_expert, expert), config, device)
        if projection == "down_proj":
            yield f"{expert_path}.weight", weight
            continue
        yield f"{parent}.{expert}.gate_proj.weight", weight.select_rows(gate_rows)
        yield f"{parent}.{expert}.up_proj.weight", weight.select_rows(up_rows)


def _group_by_module(names: list[str]) -> dict[str, dict[str, str]]:
    """Return the tensors' `names` by the path of their matrix, and then by the part of it that they are.

    Any other tensor, such as a bias, stands alone: its path is its whole name, and its part is empty.
    """
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        if _UNUSED.fullmatch(name):
            continue
        match = _STACKED.fullmatch(name) or _PART.fullmatch(name)
        if match:
            modules[match["path"]][match["part"]] = name
        else:
            modules[name][""] = name
    return modules


def _refuse_additions(modules: dict[str, dict[str, str]]) -> None:
    """Raise if a quantised layer has more than a matrix and a bias, such as scales for its inputs."""
    for path, parts in modules.items():
        parent, _, name = path.rpartition(".")
        is_in_quantized_layer = len(modules.get(parent, ())) > 1
        if is_in_quantized_layer and name != "bias":
            tensor = next(iter(parts.values()))
            raise LoadError(f"the quantised layer {parent} also has {tensor}, which is not supported")


def _is_plain(tensors: dict[str, Tensor]) -> bool:
    """Return whether a module's `tensors` are only one, which holds values and not codes."""
    if tensors.keys() == {"weight"}:
        return tensors["weight"].element_size() > 1
    return tensors.keys() == {""}


def read_quantized(
    names: list[str],
    read: Callable[[str], Tensor],
    config: Quantization,
    text_config: Any,
    device: torch.device,
) -> Weights:
    """Yield the weights under the names that they have in 16 bits. `read` maps a tensor of the checkpoint.

    A quantised matrix is not read until a part of it is asked for, which is then unpacked on `device`.
    """

    def map_tensors(parts: dict[str, str]) -> dict[str, Tensor]:
        return {part: read(name) for part, name in parts.items()}

    modules = _group_by_module(names)
    _refuse_additions(modules)
    for path, parts in modules.items():
        if len(parts) == 1 and _is_plain(map_tensors(parts)):
            (name,) = parts.values()
            yield name, read(name)
        elif _STACKED.fullmatch(path):
            yield from _split_stack(path, partial(map_tensors, parts), config, text_config, device)
        else:
            yield f"{path}.weight", _stored(path, partial(map_tensors, parts), config, device)
