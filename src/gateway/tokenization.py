"""vLLM's /tokenize, /detokenize and /tokenizer_info."""

from typing import Any

import msgspec

from despina.gateway import limits
from despina.gateway.calls import CallGroup
from despina.gateway.chat_tools import translate_tools
from despina.gateway.errors import ApiError
from despina.gateway.fields import Fields
from despina.gateway.models import query_one


async def tokenize(fields: Fields, calls: CallGroup) -> Any:
    """Answer with the tokens of a `prompt`, or of the prompt that the model would get for `messages`."""
    translate_tools(fields)
    fields.drop("response_format")  # the model never sees it
    question = {}
    for name in ("prompt", "messages", "add_special_tokens", "return_token_strs"):
        value = fields.take(name, msgspec.Raw, None)
        if value is not None:
            question[name] = value
    if "prompt" not in question and "messages" not in question:
        raise ApiError(400, "`prompt` or `messages` is required", "prompt")
    question["parameters"] = msgspec.Raw(fields.sampling_parameters())
    return await query_one(calls, fields.model, question)


async def detokenize(fields: Fields, calls: CallGroup) -> Any:
    """Answer with the text of `tokens`, special tokens included."""
    tokens = fields.take_token_ids("tokens", limits.TOKENS_TO_DECODE)
    fields.refuse_the_rest()
    return await query_one(calls, fields.model, {"tokens": tokens})


async def tokenizer_info(fields: Fields, calls: CallGroup) -> Any:
    """Answer with the model's special tokens, chat template, context length and names."""
    return await query_one(calls, fields.model, question={})
