"""The `speculative_config` setting, under vLLM's key names."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from despina.engine.config.parsing import PositiveCount, field_types, parse_fields
from despina.errors import LoadError

_SOURCE = "settings: `speculative_config`"
_ALIASES = {"[ngram]": "ngram", "ngram_gpu": "ngram"}
_ALIASES |= {f"{name}_mtp": "mtp" for name in ("deepseek", "glm4_moe", "qwen3_5", "qwen3_next")}
# vLLM's keys that cannot change a result. Our own rules stand in their place.
_IGNORED_KEYS = (
    "attention_backend",
    "disable_by_batch_size",
    "disable_logprobs",
    "disable_padded_drafter_batch",
    "draft_sample_method",
    "draft_tensor_parallel_size",
    "moe_backend",
    "use_local_argmax_reduction",
)
_NgramSize = Annotated[int, Meta(ge=1, le=64)]


class SpeculativeConfig(msgspec.Struct, frozen=True, kw_only=True):
    method: Literal["ngram", "draft_model", "mtp"] = "ngram"
    num_speculative_tokens: Annotated[int, Meta(ge=0, le=63)] = 4
    prompt_lookup_min: _NgramSize = 2
    prompt_lookup_max: _NgramSize = 5
    # These are the draft model's.
    model: Annotated[str, Meta(min_length=1)] | None = None
    revision: str | None = None
    quantization: str | None = None
    max_model_len: PositiveCount | None = None
    enforce_eager: bool = False


def parse_speculative_config(values: Mapping[str, Any]) -> SpeculativeConfig | None:
    """Check `values`, and fill in what they imply. Return None if they turn speculation off."""
    types = field_types(SpeculativeConfig) | {"method": str}
    ours = {key: value for key, value in values.items() if key not in _IGNORED_KEYS}
    named = _ALIASES.get(str(ours.get("method")), ours.get("method"))
    is_off = str(ours.get("num_speculative_tokens")) == "0"
    if named not in (None, "ngram", "draft_model", "mtp") and not is_off:  # before that method's own keys
        raise LoadError(
            f"{_SOURCE}: the method `{named!s:.100}` is not supported; use ngram, draft_model or mtp"
        )
    parsed = parse_fields(ours, types, _SOURCE, LoadError)
    if is_off or parsed.keys() <= {"enforce_eager"}:
        return None
    if parsed.get("model") in ("ngram", "[ngram]"):
        parsed.setdefault("method", parsed.pop("model"))
    method = parsed.get("method", "draft_model" if "model" in parsed else "ngram")
    method = _ALIASES.get(method, method)
    if method == "draft_model" and "model" not in parsed:
        raise LoadError(f"{_SOURCE}: the method draft_model needs a `model`")
    if method != "draft_model" and "model" in parsed:
        raise LoadError(f"{_SOURCE}: the method {method} takes no `model`")
    default = SpeculativeConfig()
    low = parsed.setdefault(
        "prompt_lookup_min", min(default.prompt_lookup_min, parsed.get("prompt_lookup_max", 64))
    )
    if low > (high := parsed.setdefault("prompt_lookup_max", max(default.prompt_lookup_max, low))):
        raise LoadError(f"{_SOURCE}: `prompt_lookup_min` is {low}, over `prompt_lookup_max` of {high}")
    parsed["method"] = method
    return SpeculativeConfig(**parsed)
