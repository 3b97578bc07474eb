"""Undoes what llama.cpp's converter does to a checkpoint's weights."""

from collections.abc import Callable
from functools import partial

import numpy as np

from despina.engine.gguf.configs import Config
from despina.engine.gguf.weight import Weight
from despina.errors import LoadError


def _transposed(outer: int, first: int, second: int, inner: int) -> np.ndarray:
    """Return where each item of [outer, first, second, inner] lies once `first` and `second` are swapped."""
    stored = np.arange(outer * first * second * inner).reshape(outer, second, first, inner)
    return stored.swapaxes(1, 2).flatten()


def _check_length(weight: Weight, axis: int, length: int) -> None:
    (tensor,) = weight.tensors
    if tensor.shape[axis:][:1] != (length,):
        raise LoadError(
            f"the tensor {tensor.name} of {tensor.file} has the shape {list(tensor.shape)}, which does not "
            "fit the file's metadata"
        )


def _with_rows(weight: Weight, rows: np.ndarray) -> Weight:
    """Reorder a matrix's rows, or a vector's items."""
    _check_length(weight, 0, len(rows))
    if len(weight.tensors[0].shape) == 2:
        return weight._replace(rows=rows)
    return weight._replace(restore=partial(np.take, indices=rows, axis=0))


def _then(weight: Weight, change: Callable[[np.ndarray], np.ndarray]) -> Weight:
    """Apply `change` to the weight's values, after what it has already."""
    restore = weight.restore or np.asarray
    return weight._replace(restore=lambda values: change(restore(values)))


def _less_one(weight: Weight) -> Weight:
    """Restore a norm that multiplies by its weight plus one. The file has that sum."""
    return _then(weight, lambda values: values - 1)


def _llama(weight: Weight, config: Config) -> Weight:
    """In the file, the two dimensions that RoPE turns together are neighbours, and not half a head apart."""
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    *_, module, _ = weight.name.split(".")
    if module not in heads:
        return weight
    return _with_rows(weight, _transposed(heads[module], 2, config["head_dim"] // 2, 1))


def _gemma(weight: Weight, config: Config) -> Weight:
    return _less_one(weight) if weight.name.endswith("norm.weight") else weight


def _log_of_negative(values: np.ndarray) -> np.ndarray:
    return np.log(-values.astype(np.float64)).astype(np.float32)


def _qwen3_next(weight: Weight, config: Config) -> Weight:
    name = weight.name
    if name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight"):
        return _less_one(weight)
    if name.endswith(".A_log"):
        return _then(weight, _log_of_negative)
    if name.endswith("shared_expert_gate.weight"):  # a matrix of one row, which may be stored as a vector
        return _then(weight, np.atleast_2d)
    return weight


def _ungroup_value_heads(weight: Weight, config: Config) -> Weight:
    """The file has the first value head of each key head, then the second of each, and so on."""
    num_key_heads = config["linear_num_key_heads"]
    num_in_group = config["linear_num_value_heads"] // num_key_heads
    _, _, name = weight.name.partition(".linear_attn.")
    if not name or num_in_group == 1:
        return weight
    heads = _transposed(1, num_key_heads, num_in_group, 1)
    values = _transposed(1, num_key_heads, num_in_group, config["linear_value_head_dim"])
    if name in ("in_proj_v.weight", "in_proj_z.weight"):
        return _with_rows(weight, values)
    if name in ("in_proj_a.weight", "in_proj_b.weight", "A_log", "dt_bias"):
        return _with_rows(weight, heads)
    if name == "conv1d.weight":
        num_before = 2 * num_key_heads * config["linear_key_head_dim"]
        return _with_rows(weight, np.concatenate([np.arange(num_before), num_before + values]))
    if name == "out_proj.weight":
        _check_length(weight, 1, len(values))
        return weight._replace(columns=values)
    return weight


def _qwen35(weight: Weight, config: Config) -> Weight:
    return _qwen3_next(_ungroup_value_heads(weight, config), config)


_BY_ARCHITECTURE = {
    "gemma": _gemma,
    "gemma2": _gemma,
    "gemma3": _gemma,
    "llama": _llama,
    "qwen3next": _qwen3_next,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
}


def undo_conversion(weight: Weight, architecture: str, config: Config) -> Weight:
    """Say how `weight` gets the order and the values that it had in the checkpoint."""
    undo = _BY_ARCHITECTURE.get(architecture)
    return undo(weight, config) if undo else weight
