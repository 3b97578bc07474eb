"""The setting `pooler_config`, under the names that vLLM has or has had for its entries."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from despina.engine.config.parsing import PositiveCount, field_types, parse_fields
from despina.errors import LoadError

_SOURCE = "settings: `pooler_config`"
_TYPE_KEYS = ("pooling_type", "seq_pooling_type", "tok_pooling_type")
_PICK_ROWS = "the pooling type ALL gives each token's row, from which a client can pick"
# Entries that are accepted only when they are off, each with what to do instead.
_LACKING = {
    "enable_chunked_processing": "split a long text in the client, or ask for `truncate_prompt_tokens`",
    "step_tag_id": _PICK_ROWS,
    "returned_token_ids": "for some tokens' logits, give `classifier_from_token` in `hf_overrides`",
}


class PoolerConfig(msgspec.Struct, frozen=True, kw_only=True):
    """Overrides of how the checkpoint pools. None leaves the choice to the checkpoint."""

    task: Literal["embed", "classify", "score", "token_embed", "token_classify"] | None = None
    pooling_type: Literal["CLS", "LAST", "MEAN", "ALL", "STEP"] | None = None
    seq_pooling_type: Literal["CLS", "LAST", "MEAN"] | None = None
    tok_pooling_type: Literal["ALL", "STEP"] | None = None
    use_activation: bool | None = None
    normalize: bool | None = None  # the same, for vectors only
    activation: bool | None = None  # the same, for scores only
    softmax: bool | None = None  # likewise
    dimensions: PositiveCount | None = None
    max_embed_len: PositiveCount | None = None
    logit_mean: float | None = None
    logit_bias: float | None = None  # the former name of `logit_mean`
    logit_sigma: float | None = None
    enable_flash_late_interaction: bool = True  # which only chooses one of vLLM's kernels
    enable_chunked_processing: bool = False
    step_tag_id: int | None = None
    returned_token_ids: list[int] = []


_TYPES = field_types(PoolerConfig)
# Pairs of entries that say the same thing.
_ALTERNATIVES = (
    ("pooling_type", "seq_pooling_type"),
    ("pooling_type", "tok_pooling_type"),
    ("use_activation", "normalize"),
    ("use_activation", "activation"),
    ("use_activation", "softmax"),
    ("activation", "softmax"),
    ("logit_mean", "logit_bias"),
)


def _problems(entries: Mapping[str, Any]) -> list[str]:
    problems = []
    defaults = PoolerConfig()
    for key, instead in _LACKING.items():
        if key in entries and entries[key] != getattr(defaults, key):
            problems.append(f"`{key}` is not supported: {instead}")
    for key in _TYPE_KEYS:
        if entries.get(key) == "STEP":
            problems.append(f"`{key}` cannot be STEP: {_PICK_ROWS}")
    for first, second in _ALTERNATIVES:
        if first in entries and second in entries and entries[first] != entries[second]:
            problems.append(f"give only one of `{first}` and `{second}`")
    for key in ("logit_mean", "logit_bias", "logit_sigma"):
        if not math.isfinite(entries.get(key, 1)):
            problems.append(f"`{key}` must be finite")
    if entries.get("logit_sigma") == 0:
        problems.append("`logit_sigma` cannot be 0, since the logits are divided by it")
    return problems


def parse_pooler_config(values: Mapping[str, Any]) -> PoolerConfig:
    """Check the setting's `values`. One LoadError names all the entries that cannot be honoured."""
    values = dict(values)
    for key in _TYPE_KEYS:
        if isinstance(values.get(key), str):
            values[key] = values[key].upper()
    entries = parse_fields(values, _TYPES, _SOURCE, LoadError)
    problems = _problems(entries)
    if problems:
        raise LoadError(f"{_SOURCE}: " + "\n".join(problems))
    return PoolerConfig(**entries)
