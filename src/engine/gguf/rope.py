"""Reads a GGUF file's RoPE as transformers' `rope_parameters`."""

from typing import Any

import numpy as np

from despina.engine.gguf.keys import Keys
from despina.errors import LoadError

DIVISORS = "rope_freqs.weight"  # the tensor with a divisor for each frequency
USUAL_THETA = 10_000.0
_UNROTATED = 1e20  # a larger divisor stands for a frequency of zero


def _yarn(keys: Keys, factor: float, original_length: int, truncates: bool) -> dict[str, Any]:
    keys.expect("rope.scaling.yarn_ext_factor", 1.0, -1.0)
    # The converter writes either YaRN's whole scale here, or a factor for it. llama.cpp reads neither.
    keys.get("rope.scaling.yarn_attn_factor", None)
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original_length,
        "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1.0),
        "truncate": bool(keys.get("rope.scaling.yarn_truncate", truncates)),
    }


def read_rope(keys: Keys, truncates: bool = True) -> dict[str, Any]:
    """Read the base and the scaling. `truncates` says how YaRN rounds its range, if the file does not."""
    keys.get("rope.scaling.finetuned", None)  # which only describes the model
    keys.expect("rope.scaling.attn_factor", 1.0)
    theta = {"rope_theta": keys.number("rope.freq_base", USUAL_THETA)}
    old_factor = keys.number("rope.scale_linear", 0.0)
    factor = keys.number("rope.scaling.factor", 0.0) or old_factor or 1.0
    original_length = keys.count("rope.scaling.original_context_length", 0) or keys.count("context_length")
    kind = keys.get("rope.scaling.type", "linear")
    if kind == "yarn":
        return theta | _yarn(keys, factor, original_length, truncates)
    if kind not in ("none", "linear"):
        raise keys.refusal("rope.scaling.type")
    if kind == "linear" and factor != 1:
        return theta | {"rope_type": "linear", "factor": factor}
    return theta | {"rope_type": "default"}


def _divisors(keys: Keys, rope: dict[str, Any], rotary_size: int) -> np.ndarray:
    divisors = keys.file.tensors[DIVISORS].float32_values()
    if rope["rope_type"] != "default":
        raise LoadError(f"{keys.file.path} has both {DIVISORS} and a scaled RoPE, which is not supported")
    if len(divisors) != rotary_size // 2 or not (divisors > 0).all():
        raise LoadError(
            f"the tensor {DIVISORS} of {keys.file.path} is not {rotary_size // 2} numbers above 0"
        )
    return divisors


def with_divisors(keys: Keys, rope: dict[str, Any], rotary_size: int) -> dict[str, Any]:
    """Add Llama 3's scaling, of which a file has only the result. LongRoPE takes it in that form."""
    if not keys.has_tensor(DIVISORS):
        return rope
    divisors = _divisors(keys, rope, rotary_size).tolist()
    return rope | {
        "rope_type": "longrope",
        "short_factor": divisors,
        "long_factor": divisors,
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": keys.count("context_length"),
    }


def as_proportional(keys: Keys, rope: dict[str, Any], head_size: int) -> dict[str, Any]:
    """Add Gemma 4's partial RoPE, in which the first frequencies stay and the others become zero."""
    if not keys.has_tensor(DIVISORS):
        return rope
    divisors = _divisors(keys, rope, head_size)
    num_rotated = int((divisors == 1).sum())
    if not (divisors[num_rotated:] > _UNROTATED).all():
        raise LoadError(
            f"the tensor {DIVISORS} of {keys.file.path} scales frequencies, which is not supported"
        )
    return rope | {"rope_type": "proportional", "partial_rotary_factor": num_rotated / len(divisors)}
