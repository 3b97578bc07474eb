"""The checkpoint's defaults for the sampling parameters, from its generation config and the settings."""

from pathlib import Path
from typing import Any

from despina.engine.config.checkpoint import read_json
from despina.engine.config.parsing import Count, PositiveCount, parse_fields
from despina.engine.config.settings import Settings
from despina.engine.inputs.sampling_params import PARAM_TYPES, SamplingParams
from despina.engine.models.family_summary import PromptFamily
from despina.engine.request import Sampling, TokenFilter
from despina.errors import LoadError

_MIN_TEMPERATURE = 1e-5  # a lower temperature is greedy
# Setting any of these turns sampling on, even if the checkpoint's `do_sample` is false.
_TURN_SAMPLING_ON = ("temperature", "top_p", "top_k", "min_p", "seed")
_WITH_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# These describe the model's vocabulary, so they hold with `generation_config` vllm too.
_TOKEN_LISTS = {
    "eos_token_id": Count | list[Count],
    "suppress_tokens": list[int],
    "begin_suppress_tokens": list[int],
}
_CONFIG_TYPES = {name: PARAM_TYPES[name] for name in _WITH_DEFAULTS} | {"do_sample": bool} | _TOKEN_LISTS
_OVERRIDE_TYPES = _CONFIG_TYPES | {"max_new_tokens": PositiveCount}


class GenerationDefaults:
    """Fills in what a request leaves open: how it samples, which tokens end it, and which are banned."""

    def __init__(self, family: PromptFamily, settings: Settings, tokenizer_eos_id: int | None) -> None:
        values = _checkpoint_values(family, settings)
        overrides = parse_fields(
            settings.override_generation_config, _OVERRIDE_TYPES, "override_generation_config", LoadError
        )
        if overrides.keys() & _TURN_SAMPLING_ON:
            values["do_sample"] = True
        values |= overrides
        self._values = values

        self.max_tokens: int | None = overrides.get("max_new_tokens")
        self.end_token_ids = _token_ids(values.get("eos_token_id")) | _token_ids(tokenizer_eos_id)
        always = values.get("suppress_tokens", [])
        at_first = values.get("begin_suppress_tokens", [])
        self.filters = _banning(always + at_first), _banning(always)  # for the first token, and the rest

    def sampling(self, params: SamplingParams, spare_seed: int, choice: int = 0) -> Sampling:
        """Return how the request's `choice` samples. `spare_seed` serves if the request names no seed."""
        temperature = 0.0
        if self._values.get("do_sample") or _asks_for_sampling(params):
            temperature = self._value(params, "temperature", neutral=1.0)
        top_p = self._value(params, "top_p", neutral=1.0)
        # A `top_p` of 0 leaves only the likeliest token, as greedy sampling does.
        if temperature < _MIN_TEMPERATURE or top_p == 0:
            temperature = 0.0
        top_k = self._value(params, "top_k", neutral=0)
        seed = spare_seed
        if params.seed is not None:
            seed = _wrap_to_int64(params.seed + choice)
        return Sampling(
            temperature=temperature,
            top_k=max(top_k, 0),
            top_p=top_p or 1.0,
            min_p=self._value(params, "min_p", neutral=0.0),
            seed=seed,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=self._value(params, "repetition_penalty", neutral=1.0),
            num_logprobs=params.logprobs,
        )

    def _value(self, params: SamplingParams, name: str, neutral: float) -> Any:
        """Return the request's value of a parameter, or else the default, or else `neutral`."""
        own = getattr(params, name)
        if own is None:
            return self._values.get(name, neutral)
        return own


def _checkpoint_values(family: PromptFamily, settings: Settings) -> dict[str, Any]:
    config = _read_config(family, settings)
    known = {key: config[key] for key in _CONFIG_TYPES if key in config}
    values = parse_fields(known, _CONFIG_TYPES, "generation_config.json", LoadError)
    if settings.generation_config == "vllm":
        values = {key: values[key] for key in _TOKEN_LISTS if key in values}
        values["do_sample"] = True
    return values


def _read_config(family: PromptFamily, settings: Settings) -> dict[str, Any]:
    config = family.checkpoint.read_json("generation_config.json")
    if settings.generation_config not in ("auto", "vllm"):
        path = Path(settings.generation_config) / "generation_config.json"
        config = read_json(path)
        if config is None:
            raise LoadError(
                f"settings: `generation_config` must be auto, vllm or a folder; there is no {path}"
            )
    if config is not None:
        return config
    return {"eos_token_id": family.config_eos_ids}


def _asks_for_sampling(params: SamplingParams) -> bool:
    if params.n > 1:
        return True
    return any(getattr(params, name) is not None for name in _TURN_SAMPLING_ON)


def _wrap_to_int64(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _token_ids(value: int | list[int] | None) -> frozenset[int]:
    if isinstance(value, int):
        return frozenset([value])
    return frozenset(value or [])


def _banning(token_ids: list[int]) -> TokenFilter | None:
    """Return a filter that bans `token_ids`. As in transformers, a negative id bans nothing."""
    banned = tuple(token_id for token_id in token_ids if token_id >= 0)
    return TokenFilter(banned) if banned else None
