"""Turns vLLM's sampling parameters, past and present, into ours. NVIDIA's OpenAI front end sends some."""

from collections.abc import Mapping
from typing import Any

from despina.engine.config.vllm_settings import from_json, is_neutral

# No value of these changes an answer: they choose how vLLM stores it, or how often a stream sends.
IGNORED_PARAMS = (
    "flat_logprobs",
    "guided_decoding_backend",
    "output_kind",
    "output_text_buffer_length",
    "skip_clone",
    "stream_interval",
)
_NO_BEAMS = "there is no beam search; sample `n` choices and compare their `cumulative_logprob`"
_LACKING = "Despina lacks this feature; remove it"
# Each key's neutral values, and what to do instead of another.
FIXED_PARAMS: dict[str, tuple[list[Any], str]] = {
    "best_of": ([1], "set `n`, and choose by `cumulative_logprob`"),
    "use_beam_search": ([False], _NO_BEAMS),
    "length_penalty": ([1], _NO_BEAMS),
    "early_stopping": ([False], _NO_BEAMS),
    "detokenize": ([True], "the output is always text; `logprobs` has the token ids"),
    "truncate_prompt_tokens": ([], "shorten the prompt, and send it as `prompt_token_ids`"),
    "logits_processors": ([], "use `logit_bias`, `bad_words` or `structured_outputs`"),
    "logprob_token_ids": ([], "use `logprobs`"),
    "prompt_logprob_token_ids": ([], "use `prompt_logprobs`"),
    "prompt_logprob_start": ([0], "use `prompt_logprobs`"),
    "extra_args": ([], _LACKING),
    "routed_experts_prompt_start": ([0], _LACKING),
    "trace_decode_token_ids": ([], _LACKING),
    "watermarking": ([False], _LACKING),
}
_GUIDED = ("json", "regex", "choice", "grammar", "whitespace_pattern")  # each once had the prefix `guided_`
_BACKEND_CHOICES = ("_backend", "_backend_was_auto", "backend", "backend_was_auto", "disable_fallback")


def translate_params(values: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return `values` under our names, and a complaint for each of vLLM's keys that cannot be honoured."""
    ours = {}
    problems = []
    for key, value in values.items():
        if key in FIXED_PARAMS:
            neutral_values, instead = FIXED_PARAMS[key]
            if key == "best_of":  # the best `n` of `n` choices are all of them
                neutral_values = [*neutral_values, from_json(values.get("n"))]
            if not is_neutral(value, neutral_values):
                problems.append(f"`{key}` cannot be {value!r:.100}: {instead}")
        elif key not in IGNORED_PARAMS:
            ours[key] = value
    _translate_logprobs(ours)
    _translate_structure(ours, problems)
    return ours, problems


def _translate_logprobs(ours: dict[str, Any]) -> None:
    """Read OpenAI's chat form, where `logprobs` is a flag and `top_logprobs` is the count."""
    shows_logprobs = ours.get("logprobs")
    if not isinstance(shows_logprobs, bool):
        return
    num_top = ours.pop("top_logprobs", None) or 0
    ours["logprobs"] = num_top if shows_logprobs else None


def _translate_structure(ours: dict[str, Any], problems: list[str]) -> None:
    """Turn any of the three forms that vLLM has had into `structured_outputs`."""
    guided = {}
    for name in _GUIDED:
        value = ours.pop(f"guided_{name}", None)
        if value is not None:
            guided[name] = value
    forms = [
        ours.pop("structured_outputs", None),
        ours.pop("guided_decoding", None),
        guided or None,
    ]
    given = [form for form in forms if form is not None]
    if not given:
        return
    if len(given) > 1:
        problems.append(
            "give only one of `structured_outputs`, `guided_decoding` and the other `guided_` keys"
        )

    entries = from_json(given[0])
    if not isinstance(entries, dict):
        ours["structured_outputs"] = given[0]  # the check of its type refuses it
        return
    kept = {}
    for name, value in entries.items():
        if value is not None and name not in _BACKEND_CHOICES:
            kept[name] = value
    if kept.pop("structural_tag", None):
        problems.append("`structural_tag` is not supported: use `tools`, or a `grammar`")
    ours["structured_outputs"] = kept
