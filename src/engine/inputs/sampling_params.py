"""A request's sampling parameters."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from despina.engine.chat.options import ChatOptions
from despina.engine.config.parsing import Count, PositiveCount, Seed, field_types, parse_fields
from despina.engine.inputs.vllm_params import translate_params
from despina.engine.request import RepetitionLimit
from despina.engine.structured_output.params import StructuredOutputs
from despina.errors import InvalidRequest

_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_BadWord = Annotated[str, Meta(pattern=r"\S", max_length=1024)]


class RepetitionDetection(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Ends an output once a pattern of tokens has come `min_count` times in a row."""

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
    return_token_ids: bool = False
    logit_bias: dict[Count, Annotated[float, Meta(ge=-1e308, le=1e308)]] = {}
    allowed_token_ids: Annotated[list[Count], Meta(min_length=1)] | None = None
    bad_words: Annotated[list[_BadWord], Meta(max_length=128)] = []
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    lora_name: str | None = None
    structured_outputs: StructuredOutputs | None = None
    repetition_detection: RepetitionDetection | None = None
    prediction: str = ""
    # These eleven shape the prompt and the reply of `messages`.
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Annotated[str, Meta(pattern=r"\A[a-z]{1,16}\Z")] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    separate_reasoning: bool | None = None
    include_reasoning: bool = True
    thinking_token_budget: Annotated[int, Meta(ge=-1, lt=2**62)] | None = None  # -1 is no limit, as in vLLM
    documents: list[dict[str, Any]] = []
    add_special_tokens: bool | None = None  # by default, to a text and not to `messages`
    mm_processor_kwargs: dict[str, Any] = {}
    language: str | None = None
    task: Literal["transcribe", "translate"] | None = None
    text_is_context: bool = False  # the text beside a clip has names and spellings, and is no question
    # These say which requests share cached work; see cache_scope.py.
    cache_salt: str = ""
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    skip_reading_prefix_cache: bool = False
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] = 0  # a lower one is served sooner

    @property
    def repetition_limit(self) -> RepetitionLimit | None:
        asked = self.repetition_detection
        if asked is None:
            return None
        smallest = max(asked.min_pattern_size, 1)
        pattern_sizes = range(smallest, asked.max_pattern_size + 1)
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
            documents=self.documents,
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            separate_reasoning=self.separate_reasoning,
            include_reasoning=self.include_reasoning,
            thinking_token_budget=None if self.thinking_token_budget == -1 else self.thinking_token_budget,
            structured_outputs=self.structured_outputs,
        )

    @property
    def stop_strings(self) -> list[str]:
        stops = self.stop if isinstance(self.stop, list) else [self.stop]
        return [stop for stop in stops if stop]


PARAM_TYPES = field_types(SamplingParams)


def parse_sampling_params(values: Mapping[str, Any]) -> SamplingParams:
    """Check a client's `values`, which may have vLLM's names. One error lists every problem."""
    ours, problems = translate_params(values)
    fields = parse_fields(ours, PARAM_TYPES, "sampling parameters", InvalidRequest, problems)
    return SamplingParams(**fields)
