"""The fields of OpenAI's and vLLM's servers, and of vllm-router, that all or some routes here lack.

Such a field is taken at a value that asks for nothing, and refused at any other.
"""

from typing import Any, NamedTuple

LEAVE_OUT = "leave it out"


class Lacking(NamedTuple):
    """A field that we lack: the values that ask for nothing, and the advice for any other."""

    neutral: list[Any]
    instead: str = LEAVE_OUT


# No value of these changes an answer.
IGNORED = (
    "client_metadata",
    "metadata",
    "mm_payload",  # for vLLM's routes that only render
    "prompt_cache_options",
    "prompt_cache_retention",
    "return_mm_kwargs",  # the same
    "service_tier",
    "session_id",  # for routers
)

_TOOLS = "use `tools` and `tool_choice`"
_IN_CHAT = "use /v1/chat/completions"
_IN_PROMPT = "put such words in `prompt`"
_NO_TRANSFER = "each server computes its own prompts, so route to it without disaggregation"

# A route that has one of these names it when it is made.
LACKING = {
    # OpenAI's
    "audio": Lacking([]),
    "best_of": Lacking([1], "set `n`, and choose by `logprobs`"),
    "chunking_strategy": Lacking(["auto"]),
    "function_call": Lacking(["none", "auto"], _TOOLS),
    "functions": Lacking([[]], _TOOLS),
    "include": Lacking([]),
    "keywords": Lacking([], _IN_PROMPT),
    "known_speaker_names": Lacking([]),
    "known_speaker_references": Lacking([]),
    "languages": Lacking([], "use `language`"),
    "modalities": Lacking([["text"]]),
    "moderation": Lacking([]),
    "parallel_tool_calls": Lacking([True, False], _IN_CHAT),
    "reasoning_effort": Lacking(["none"], _IN_CHAT),
    "store": Lacking([False]),
    "suffix": Lacking([""], "write the model's own fill-in-the-middle tokens into `prompt`"),
    "timestamp_granularities": Lacking([]),
    "tool_choice": Lacking(["none", "auto"], _IN_CHAT),
    "tools": Lacking([[]], _IN_CHAT),
    "verbosity": Lacking(["medium"], "ask for it in the prompt"),
    "web_search_options": Lacking([]),
    # vLLM's
    "chat_template": Lacking([], "set `chat_template` in the model's settings"),
    "documents": Lacking([[]], _IN_CHAT),
    "ec_transfer_params": Lacking([{}], _NO_TRANSFER),
    "enable_response_messages": Lacking([False], "read `output`"),
    "hotwords": Lacking([""], _IN_PROMPT),
    "kv_transfer_params": Lacking([{}], _NO_TRANSFER),
    "media_io_kwargs": Lacking([{}], "use `mm_processor_kwargs`, or the model's settings"),
    "previous_input_messages": Lacking([[]], "send the whole conversation as `input`"),
    "prompt_embeds": Lacking([[]], "send text or token ids as `prompt`"),
    "return_prompt_text": Lacking([False], "ask /tokenize, and then /detokenize"),
    "return_token_ids": Lacking([False], "use /v1/chat/completions or /v1/completions"),
    "return_token_offsets": Lacking([False], "read `text_offset` in a completion's `logprobs`"),
    "return_weight_versions": Lacking([False]),
    "transcript_mode": Lacking([]),
    "truncate_prompt_tokens": Lacking([], "shorten the prompt, with the help of /tokenize"),
    "truncation_side": Lacking(["left", "right"]),  # it does nothing without `truncate_prompt_tokens`
    "vllm_xargs": Lacking([{}]),
    # vllm-router adds these to each request.
    "no_stop_trim": Lacking([False], "use `include_stop_str_in_output`"),
    "return_hidden_states": Lacking([False]),
    "stream_reasoning": Lacking([True], "join the chunks' `reasoning`"),
}

# For the chat APIs whose reply is one choice, with no log-probabilities.
ONE_CHOICE = {
    "logprobs": Lacking([False], _IN_CHAT),
    "n": Lacking([1], _IN_CHAT),
    "prompt_logprobs": Lacking([], _IN_CHAT),
    "top_logprobs": Lacking([0], _IN_CHAT),
}
