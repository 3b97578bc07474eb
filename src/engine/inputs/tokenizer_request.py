"""Answers the `tokenizer_request` input: tokenising, detokenising, and what a client may know of a model."""

from threading import Event
from typing import Any

import msgspec

from despina.engine.config.parsing import Count
from despina.engine.inputs.input_processor import InputProcessor
from despina.engine.inputs.prompt_builder import PromptBuilder
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import parse_sampling_params
from despina.errors import InvalidRequest, describe_bad_json

_MAX_TOKENS = 1 << 20  # a client tokenises in order to cut, so a text may be longer than the context


class _Query(msgspec.Struct, forbid_unknown_fields=True):
    prompt: str | None = None
    messages: msgspec.Raw = msgspec.Raw()
    tokens: list[Count] | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False
    parameters: dict[str, Any] = {}  # sampling parameters that shape the prompt of `messages`


def _tokenize(query: _Query, prompts: PromptBuilder, context_length: int, has_ended: Event) -> list[int]:
    if query.prompt is None:
        raw = RawInput("", messages=bytes(query.messages), has_ended=has_ended)
        (child,) = prompts.build(raw, parse_sampling_params(query.parameters), 2 * context_length)
        return child.prompt.token_ids
    prompts.limits.check_text(query.prompt, _MAX_TOKENS)
    if query.add_special_tokens and not prompts.transcribes:
        return prompts.tokenize(query.prompt, prompts.tokenizer)
    return prompts.tokenizer.encode(query.prompt, query.add_special_tokens)


def _answer(query: _Query, inputs: InputProcessor, context_length: int, has_ended: Event) -> dict[str, Any]:
    prompts = inputs.prompts
    if (count := (query.prompt is not None) + bool(query.messages) + (query.tokens is not None)) > 1:
        raise InvalidRequest("give only one of `prompt`, `messages` and `tokens`")
    if query.tokens is not None:
        prompts.limits.check_token_ids(query.tokens)
        return {"prompt": prompts.tokenizer.decode(query.tokens)}
    if count:
        token_ids = _tokenize(query, prompts, context_length, has_ended)
        spellings = prompts.tokenizer.spellings(token_ids) if query.return_token_strs else None
        return {
            "count": len(token_ids),
            "max_model_len": context_length,
            "tokens": token_ids,
            "token_strs": spellings,
        }
    names = prompts.settings.served_model_name
    return prompts.special_tokens | {
        "chat_template": prompts.template.source_text,
        "max_model_len": context_length,
        "served_model_names": [names] if isinstance(names, str) else names,
        "lora_names": inputs.adapter_names,
        "loads_adapters": prompts.settings.runtime_lora_dir is not None,
    }


def answer_query(
    data: bytes, inputs: InputProcessor, context_length: int, has_ended: Event
) -> dict[str, Any]:
    if len(data) > (limit := inputs.prompts.settings.max_text_bytes):
        raise InvalidRequest(f"`tokenizer_request` has {len(data)} bytes, over `max_text_bytes` of {limit}")
    try:
        query = msgspec.json.decode(data, type=_Query, strict=False)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise InvalidRequest(f"`tokenizer_request` is not valid: {describe_bad_json(error, data)}") from error
    return _answer(query, inputs, context_length, has_ended)
