"""Declares each of a model's output tensors: its name, its type, how it is asked for and how it joins.

The model's config, the responses, the unary proxy, the gateway and the library all follow from `OUTPUTS`.
Auto-complete and the gateway import this module, so it must import neither torch nor transformers.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from despina.engine.outputs.elements import (
    NULL,
    ReplyFormat,
    json_list,
    logprobs_element,
    prompt_logprobs_element,
    text_element,
)
from despina.engine.outputs.output import Output
from despina.engine.outputs.pooled_elements import pooled_array


class Type(Enum):
    """What an element of a tensor holds."""

    TEXT = auto()  # UTF-8
    WORD = auto()  # a word from a fixed set, or `None`
    JSON_LIST = auto()  # or `null`
    COUNT = auto()
    FLOAT = auto()
    # With these two, the one choice's element is the whole tensor, or None to leave the tensor out.
    COUNTS = auto()
    FLOAT_ROWS = auto()


class Join(Enum):
    """How the deltas of a stream make up the whole output."""

    ADD = auto()  # each has only what is new. Texts and lists are concatenated, and numbers are summed
    LATEST = auto()  # each has the value so far


class Call(NamedTuple):
    """What is known of a request when its outputs are chosen."""

    params: Any  # its SamplingParams
    has_audio: bool
    is_from_gateway: bool
    is_pooled: bool = False  # it asks for vectors or scores


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """One output tensor. docs/adding-an-output.md shows how to add another."""

    name: str
    type: Type
    join: Join
    fields: list[str]  # the fields of `Output` that it is made from. They join in the same way
    element: Callable[[Output, ReplyFormat], Any]  # writes it for one choice: bytes or a number
    is_per_choice: bool = True  # if not, the tensor has only the first choice's element
    is_large: bool = False  # the gateway then passes its JSON on without parsing it

    # A request gets the output if any of these three holds.
    has_switch: bool = False  # the input `return_<name>` is true
    parameter: str = ""  # this sampling parameter is set. A request that would lose the output is refused
    is_sent_to: Callable[[Call], bool] = lambda call: False

    # The sampling parameters that the engine needs for it. They are used where the request has None.
    needs: dict[str, Any] = field(default_factory=dict)

    @property
    def is_array(self) -> bool:
        return self.type in (Type.COUNTS, Type.FLOAT_ROWS)

    @property
    def switch(self) -> str:
        return f"return_{self.name}"


# The gateway cannot ask for Despina's own outputs by their switches, since a config that is not
# auto-completed may lack those inputs.
def _is_gateways(call: Call) -> bool:
    return call.is_from_gateway


def _is_gateways_with_audio(call: Call) -> bool:
    return call.is_from_gateway and call.has_audio


def _is_gateways_with_tools(call: Call) -> bool:
    return call.is_from_gateway and bool(call.params.tools)


def _pooled_output(name: str, array_type: Type) -> Declaration:
    return Declaration(
        name=name,
        type=array_type,
        join=Join.LATEST,
        fields=["pooled"],
        element=lambda output, _: pooled_array(output.pooled, name),
        is_sent_to=lambda call: call.is_pooled,
    )


_DECLARATIONS = [
    Declaration(
        name="text_output",
        type=Type.TEXT,
        join=Join.ADD,
        fields=["text"],
        element=text_element,
        is_sent_to=lambda call: True,
    ),
    Declaration(
        name="finish_reason",
        type=Type.WORD,
        join=Join.LATEST,
        fields=["finish_reason"],
        element=lambda output, _: str(output.finish_reason).encode(),
        has_switch=True,
    ),
    Declaration(
        name="cumulative_logprob",
        type=Type.FLOAT,
        join=Join.LATEST,
        fields=["cumulative_logprob"],
        element=lambda output, _: output.cumulative_logprob or 0.0,
        has_switch=True,
        needs={"logprobs": 0},
    ),
    Declaration(
        name="logprobs",
        type=Type.JSON_LIST,
        join=Join.ADD,
        fields=["logprobs"],
        element=logprobs_element,
        is_large=True,
        has_switch=True,
    ),
    Declaration(
        name="num_input_tokens",
        type=Type.COUNT,
        join=Join.LATEST,
        fields=["num_input_tokens"],
        element=lambda output, _: output.num_input_tokens,
        is_per_choice=False,
        has_switch=True,
    ),
    Declaration(
        name="num_output_tokens",
        type=Type.COUNT,
        join=Join.ADD,
        fields=["token_ids"],
        element=lambda output, _: len(output.token_ids),
        has_switch=True,
    ),
    Declaration(
        name="num_cached_tokens",
        type=Type.COUNT,
        join=Join.LATEST,
        fields=["num_cached_tokens"],
        element=lambda output, _: output.num_cached_tokens,
        is_per_choice=False,
        has_switch=True,
        is_sent_to=_is_gateways,
    ),
    Declaration(
        name="segments",
        type=Type.JSON_LIST,
        join=Join.ADD,
        fields=["segments"],
        element=lambda output, _: json_list(segment._asdict() for segment in output.segments),
        has_switch=True,
        is_sent_to=_is_gateways_with_audio,
    ),
    Declaration(
        name="audio_seconds",
        type=Type.FLOAT,
        join=Join.LATEST,
        fields=["audio_seconds"],
        element=lambda output, _: output.audio_seconds,
        is_per_choice=False,
        has_switch=True,
        is_sent_to=_is_gateways_with_audio,
    ),
    Declaration(
        name="reasoning",
        type=Type.TEXT,
        join=Join.ADD,
        fields=["reasoning"],
        element=lambda output, _: output.reasoning.encode(),
        is_sent_to=lambda call: call.params.separates_reasoning,
    ),
    Declaration(
        name="tool_calls",
        type=Type.JSON_LIST,
        join=Join.ADD,
        fields=["tool_calls"],
        element=lambda output, _: json_list(call.as_openai() for call in output.tool_calls),
        parameter="tools",
    ),
    Declaration(
        name="tool_call_deltas",
        type=Type.JSON_LIST,
        join=Join.ADD,
        fields=["tool_call_deltas"],
        element=lambda output, _: json_list(delta.as_json() for delta in output.tool_call_deltas),
        has_switch=True,
        is_sent_to=_is_gateways_with_tools,
    ),
    Declaration(
        name="stop_string",
        type=Type.TEXT,
        join=Join.ADD,
        fields=["stop_string"],
        element=lambda output, _: output.stop_string.encode(),
        is_sent_to=lambda call: call.is_from_gateway and bool(call.params.stop),
    ),
    Declaration(
        name="input_token_ids",
        type=Type.JSON_LIST,
        join=Join.ADD,
        fields=["prompt_token_ids"],
        element=lambda output, _: json_list(output.prompt_token_ids) if output.prompt_token_ids else NULL,
        is_per_choice=False,
        is_large=True,
        parameter="return_token_ids",
    ),
    Declaration(
        name="output_token_ids",
        type=Type.JSON_LIST,
        join=Join.ADD,
        fields=["token_ids"],
        element=lambda output, _: json_list(output.token_ids),
        parameter="return_token_ids",
    ),
    Declaration(
        name="prompt_logprobs",
        type=Type.JSON_LIST,
        join=Join.ADD,
        fields=["prompt_token_ids", "prompt_logprobs", "prompt_logprobs_json"],
        element=prompt_logprobs_element,
        is_per_choice=False,
        is_large=True,
        parameter="prompt_logprobs",
    ),
    _pooled_output("vectors", Type.FLOAT_ROWS),
    _pooled_output("scores", Type.FLOAT_ROWS),
    _pooled_output("row_counts", Type.COUNTS),
    _pooled_output("input_indices", Type.COUNTS),
]

OUTPUTS = {declaration.name: declaration for declaration in _DECLARATIONS}
