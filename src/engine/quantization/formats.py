"""Reads a quantised checkpoint: groups its tensors by module, and cuts stacked experts into matrices.

A matrix is quantised if its tensors are, whatever the config's lists say. Their shapes must fit the config.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from despina.engine.ops.quantized_weight import QuantizedWeight
from despina.engine.quantization.matrix_reader import MatrixReader
from despina.engine.quantization.schemes import Quantization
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

Weights = Iterator[tuple[str, Tensor | QuantizedWeight]]


def _is_transposed(path: str, codes: Tensor, method: str | None, hidden_size: int) -> bool:
    """Return whether a stack is [experts, inputs, outputs], as `bmm` takes it."""
    if method == "modelopt":
        return True
    if method == "mxfp4":
        return False
    hidden_axis = 1 if path.endswith("down_proj") else -1
    return codes.shape[hidden_axis] != hidden_size


def _split_stack(
    path: str,
    tensors: dict[str, Tensor],
    method: str | None,
    hidden_size: int,
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Cut the quantised stack of all experts at `path` into each expert's path and tensors."""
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
    parent, _, projection = path.rpartition(".")
    for expert in range(num_experts):
        expert_tensors = {name: stack[expert] for name, stack in stacks.items()}
        yield f"{parent}.{expert}.{projection}", expert_tensors


def _read_stack(path: str, tensors: dict[str, Tensor], config: Quantization, text_config: Any) -> Weights:
    """Yield each expert's matrices from the stack at `path`, with the gate's apart from the up projection."""
    experts = _split_stack(path, tensors, config.method, text_config.hidden_size)
    for expert_path, expert_tensors in experts:
        weight: Any = MatrixReader(expert_path, expert_tensors, config).read()
        if expert_path.endswith("down_proj"):
            yield f"{expert_path}.weight", weight
            continue
        if text_config.model_type == "gpt_oss":  # it alternates the two matrices' rows
            gate_rows = slice(0, None, 2)
            up_rows = slice(1, None, 2)
        else:
            half = weight.shape[0] // 2
            gate_rows = slice(half)
            up_rows = slice(half, None)
        expert = expert_path.removesuffix(".gate_up_proj")
        yield f"{expert}.gate_proj.weight", weight.map_rows(itemgetter(gate_rows))
        yield f"{expert}.up_proj.weight", weight.map_rows(itemgetter(up_rows))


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
    """Yield the weights under the names that they have in 16 bits. Codes are unpacked on `device`."""
    modules = _group_by_module(names)
    _refuse_additions(modules)
    for path, parts in modules.items():
        tensors = {part: read(name) for part, name in parts.items()}
        if _is_plain(tensors):
            (part,) = parts
            yield parts[part], tensors[part]
            continue
        tensors = {part: tensor.to(device) for part, tensor in tensors.items()}
        if _STACKED.fullmatch(path):
            yield from _read_stack(path, tensors, config, text_config)
        else:
            yield f"{path}.weight", MatrixReader(path, tensors, config).read()
