"""The `speculative_config` setting, under vLLM's key names."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from despina.engine.config.parsing import PositiveCount, field_types, parse_fields
from despina.errors import LoadError

_SOURCE = "settings: `speculative_config`"
_METHODS = ("ngram", "draft_model", "mtp")
_ALIASES = {
    "[ngram]": "ngram",
    "ngram_gpu": "ngram",
    "deepseek_mtp": "mtp",
    "glm4_moe_mtp": "mtp",
    "qwen3_5_mtp": "mtp",
    "qwen3_next_mtp": "mtp",
}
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
    """Which proposer is used, and how many tokens it may propose for a request in one step."""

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


def _refuse_unknown_method(method: Any) -> None:
    if method is None or str(method) in (*_METHODS, *_ALIASES):
        return
    raise LoadError(
        f"{_SOURCE}: the method `{method!s:.100}` is not supported; use ngram, draft_model or mtp"
    )


def _settle_method(parsed: dict[str, Any]) -> None:
    """Give `parsed` the method that it names or implies, and check that it has a model if that needs one."""
    if parsed.get("model") in ("ngram", "[ngram]"):  # vLLM's old way to name this method
        parsed.setdefault("method", parsed.pop("model"))
    has_model = "model" in parsed
    implied_method = "draft_model" if has_model else "ngram"
    method = parsed.get("method", implied_method)
    method = _ALIASES.get(method, method)
    if method == "draft_model" and not has_model:
        raise LoadError(f"{_SOURCE}: the method draft_model needs a `model`")
    if method != "draft_model" and has_model:
        raise LoadError(f"{_SOURCE}: the method {method} takes no `model`")
    parsed["method"] = method


def _settle_ngram_sizes(parsed: dict[str, Any]) -> None:
    """Give `parsed` both n-gram sizes. A default gives way to the size that the user set."""
    default = SpeculativeConfig()
    given_max = parsed.get("prompt_lookup_max", default.prompt_lookup_max)
    low = parsed.setdefault("prompt_lookup_min", min(default.prompt_lookup_min, given_max))
    high = parsed.setdefault("prompt_lookup_max", max(default.prompt_lookup_max, low))
    if low > high:
        raise LoadError(f"{_SOURCE}: `prompt_lookup_min` is {low}, over `prompt_lookup_max` of {high}")


def turns_speculation_off(values: Mapping[str, Any]) -> bool:
    """Return whether `values` ask for no speculation, not even where it is the default."""
    return str(values.get("num_speculative_tokens")) == "0"


def parse_speculative_config(values: Mapping[str, Any]) -> SpeculativeConfig | None:
    """Check `values`, and fill in what they imply. Return None if they ask for no proposer."""
    ours = {key: values[key] for key in values if key not in _IGNORED_KEYS}
    is_off = turns_speculation_off(ours)
    if not is_off:  # first, or the error would be about that method's own keys
        _refuse_unknown_method(ours.get("method"))
    types = field_types(SpeculativeConfig) | {"method": str}
    parsed = parse_fields(ours, types, _SOURCE, LoadError)
    if is_off or parsed.keys() <= {"enforce_eager"}:
        return None
    _settle_method(parsed)
    _settle_ngram_sizes(parsed)
    return SpeculativeConfig(**parsed)
