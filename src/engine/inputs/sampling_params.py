"""A request's sampling parameters, and the checkpoint's defaults for them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from despina.engine.chat.options import ChatOptions
from despina.engine.config.checkpoint import read_json
from despina.engine.config.parsing import Count, PositiveCount, Seed, field_types, parse_fields
from despina.engine.config.settings import Settings
from despina.engine.inputs.vllm_params import translate_params
from despina.engine.models.family import Family
from despina.engine.request import RepetitionLimit, Sampling, TokenFilter
from despina.engine.structured_output.params import StructuredOutputs
from despina.errors import InvalidRequest, LoadError

_MIN_TEMPERATURE = 1e-5  # a lower temperature is greedy
_TURN_SAMPLING_ON = ("temperature", "top_p", "top_k", "min_p", "seed")
_WITH_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# These describe the model's vocabulary, so they hold with `generation_config` vllm too.
_TOKEN_LISTS = {
    "eos_token_id": Count | list[Count],
    "suppress_tokens": list[int],
    "begin_suppress_tokens": list[int],
}

_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_BadWord = Annotated[str, Meta(pattern=r"\S", max_length=1024)]


class RepetitionDetection(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    max_pattern_size: Annotated[int, Meta(ge=0, le=1024)] = 0  # 0 turns it off
    min_pattern_size: Count = 0
    min_count: Count = 0

    def __post_init__(self) -> None:
        if self.min_pattern_size > self.max_pattern_size:
            raise ValueError("`min_pattern_size` is over `max_pattern_size`")
        if self.max_pattern_size and self.min_count < 2:
            raise ValueError("`min_count` must be at least 2")


class SamplingParams(msgspec.Struct, frozen=True, kw_only=True):
    """A request's sampling parameters. None leaves the choice to the checkpoint's generation config."""

    n: Annotated[int, Meta(ge=1, le=128)] = 1
    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**62)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: Seed | None = None
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] | None = None
    max_tokens: PositiveCount | None = None
    min_tokens: Count = 0
    stop: str | list[str] = []
    stop_token_ids: list[Count] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    prompt_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    logit_bias: dict[Count, Annotated[float, Meta(ge=-1e308, le=1e308)]] = {}
    allowed_token_ids: Annotated[list[Count], Meta(min_length=1)] | None = None
    bad_words: Annotated[list[_BadWord], Meta(max_length=128)] = []
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    lora_name: str | None = None
    structured_outputs: StructuredOutputs | None = None
    repetition_detection: RepetitionDetection | None = None
    prediction: str = ""
    # These eight shape the prompt and the reply of `messages`.
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Annotated[str, Meta(pattern=r"\A[a-z]{1,16}\Z")] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    separate_reasoning: bool | None = None
    mm_processor_kwargs: dict[str, Any] = {}
    language: str | None = None
    task: Literal["transcribe", "translate"] | None = None
    # These say which requests share cached work; see cache_scope.py.
    cache_salt: str = ""
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    skip_reading_prefix_cache: bool = False
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] = 0  # a lower one is served sooner

    @property
    def repetition_limit(self) -> RepetitionLimit | None:
        if (asked := self.repetition_detection) is None:
            return None
        pattern_sizes = range(max(asked.min_pattern_size, 1), asked.max_pattern_size + 1)
        return RepetitionLimit(pattern_sizes, asked.min_count)

    @property
    def separates_reasoning(self) -> bool:
        return self.chat_options.separates_reasoning

    @property
    def chat_options(self) -> ChatOptions:
        return ChatOptions(
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            separate_reasoning=self.separate_reasoning,
            structured_outputs=self.structured_outputs,
        )

    @property
    def stop_strings(self) -> list[str]:
        return list(filter(None, self.stop if isinstance(self.stop, list) else [self.stop]))


_TYPES = field_types(SamplingParams)


def parse_sampling_params(values: Mapping[str, Any]) -> SamplingParams:
    ours, problems = translate_params(values)
    return SamplingParams(**parse_fields(ours, _TYPES, "sampling parameters", InvalidRequest, problems))


def _token_ids(value: int | list[int] | None) -> frozenset[int]:
    return frozenset([value] if isinstance(value, int) else value or [])


def _banning(token_ids: list[int]) -> TokenFilter | None:
    """As in transformers, a negative id bans nothing."""
    banned = tuple(token_id for token_id in token_ids if token_id >= 0)
    return TokenFilter(banned) if banned else None


class GenerationDefaults:
    def __init__(self, family: Family, settings: Settings, tokenizer_eos_id: int | None) -> None:
        config = family.checkpoint.read_json("generation_config.json")
        if settings.generation_config not in ("auto", "vllm"):
            path = Path(settings.generation_config) / "generation_config.json"
            if (config := read_json(path)) is None:
                raise LoadError(
                    f"settings: `generation_config` must be auto, vllm or a folder; there is no {path}"
                )
        if config is None:
            if (eos_ids := getattr(family.config, "eos_token_id", None)) is None:
                eos_ids = family.config.get_text_config().eos_token_id
            config = {"eos_token_id": eos_ids}

        types = {key: _TYPES[key] for key in _WITH_DEFAULTS}
        types |= {"do_sample": bool, **_TOKEN_LISTS}
        known = {key: config[key] for key in types if key in config}
        values = parse_fields(known, types, "generation_config.json", LoadError)
        if settings.generation_config == "vllm":
            values = {"do_sample": True} | {key: values[key] for key in _TOKEN_LISTS if key in values}
        types["max_new_tokens"] = PositiveCount
        overrides = parse_fields(
            settings.override_generation_config, types, "override_generation_config", LoadError
        )
        if overrides.keys() & _TURN_SAMPLING_ON:
            values["do_sample"] = True
        self._values = values | overrides
        self.max_tokens: int | None = overrides.get("max_new_tokens")
        self.end_token_ids = _token_ids(self._values.get("eos_token_id")) | _token_ids(tokenizer_eos_id)
        always = self._values.get("suppress_tokens", [])
        at_first = self._values.get("begin_suppress_tokens", [])
        self.filters = _banning(always + at_first), _banning(always)  # for the first token, and the rest

    def sampling(self, params: SamplingParams, spare_seed: int, choice: int = 0) -> Sampling:
        def chosen(name: str, neutral: float) -> Any:
            own = getattr(params, name)
            return self._values.get(name, neutral) if own is None else own

        is_requested = params.n > 1 or any(getattr(params, name) is not None for name in _TURN_SAMPLING_ON)
        temperature = chosen("temperature", 1.0) if self._values.get("do_sample") or is_requested else 0.0
        top_p = chosen("top_p", 1.0)  # 0 leaves the likeliest token, as greedy sampling does
        return Sampling(
            temperature=temperature if temperature >= _MIN_TEMPERATURE and top_p > 0 else 0.0,
            top_k=max(chosen("top_k", 0), 0),
            top_p=top_p or 1.0,
            min_p=chosen("min_p", 0.0),
            seed=spare_seed if params.seed is None else (params.seed + choice + 2**63) % 2**64 - 2**63,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=chosen("repetition_penalty", 1.0),
            num_logprobs=params.logprobs,
        )
