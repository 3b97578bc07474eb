"""The options of a request that shape the prompt and the reply of a conversation."""

from typing import Any, NamedTuple

from despina.engine.chat.tools import read_tools
from despina.engine.structured_output.params import StructuredOutputs
from despina.errors import InvalidRequest

_ONLY_FOR_MESSAGES = (
    "tools",
    "documents",
    "chat_template_kwargs",
    "continue_final_message",
    "separate_reasoning",
)


class ChatOptions(NamedTuple):
    """Each field is the sampling parameter of the same name."""

    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any] | None
    parallel_tool_calls: bool
    documents: list[dict[str, Any]]
    chat_template_kwargs: dict[str, Any]
    reasoning_effort: str | None
    add_generation_prompt: bool | None
    continue_final_message: bool
    separate_reasoning: bool | None
    include_reasoning: bool
    thinking_token_budget: int | None
    structured_outputs: StructuredOutputs | None

    @property
    def separates_reasoning(self) -> bool:
        """Whether the reply is taken apart into reasoning, text and tool calls."""
        return bool(self.tools or self.separate_reasoning or not self.include_reasoning)


def refuse_chat_options(options: ChatOptions) -> None:
    """Refuse the options that would be lost on a prompt which is not made from `messages`."""
    for name in _ONLY_FOR_MESSAGES:
        if getattr(options, name):
            raise InvalidRequest(f"`{name}` needs the prompt as `messages`")
    if not options.include_reasoning:
        raise InvalidRequest("to leave the reasoning out, `include_reasoning` needs the prompt as `messages`")
    if options.thinking_token_budget is not None:
        raise InvalidRequest("`thinking_token_budget` needs the prompt as `messages`")
    read_tools([], options.tool_choice, is_parallel=True)  # refuses a choice that asks for a call
