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
    add_special_tokens: bool | None = None  # by default, to a `prompt` and not to `messages`
    return_token_strs: bool = False
    parameters: dict[str, Any] = {}  # sampling parameters that shape the prompt of `messages`


def answer_query(
    data: bytes, inputs: InputProcessor, context_length: int, has_ended: Event, abilities: dict[str, Any]
) -> dict[str, Any]:
    """Answer the JSON in `data`. A query with no text and no tokens asks for a description of the model.

    That description includes the entries of `abilities`.
    """
    prompts = inputs.prompts
    query = _read_query(data, prompts.settings.max_text_bytes)
    if query.tokens is not None:
        prompts.limits.check_token_ids(query.tokens)
        return {"prompt": prompts.tokenizer.decode(query.tokens)}
    if query.prompt is not None:
        token_ids = _tokenize_text(query.prompt, query.add_special_tokens is not False, prompts)
    elif query.messages:
        token_ids = _tokenize_messages(query, prompts, context_length, has_ended)
    else:
        return _describe_model(inputs, context_length) | abilities

    spellings = None
    if query.return_token_strs:
        spellings = prompts.tokenizer.spellings(token_ids)
    return {
        "count": len(token_ids),
        "max_model_len": context_length,
        "tokens": token_ids,
        "token_strs": spellings,
    }


def _read_query(data: bytes, max_bytes: int) -> _Query:
    if len(data) > max_bytes:
        raise InvalidRequest(
            f"`tokenizer_request` has {len(data)} bytes, over `max_text_bytes` of {max_bytes}"
        )
    try:
        query = msgspec.json.decode(data, type=_Query, strict=False)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise InvalidRequest(f"`tokenizer_request` is not valid: {describe_bad_json(error, data)}") from error
    subjects = (query.prompt, query.messages or None, query.tokens)
    given = [subject for subject in subjects if subject is not None]
    if len(given) > 1:
        raise InvalidRequest("give only one of `prompt`, `messages` and `tokens`")
    return query


def _tokenize_text(text: str, add_special_tokens: bool, prompts: PromptBuilder) -> list[int]:
    prompts.limits.check_text(text, _MAX_TOKENS)
    if add_special_tokens and not prompts.transcribes:
        return prompts.tokenize(text, prompts.tokenizer)
    return prompts.tokenizer.encode(text, add_special_tokens)


def _tokenize_messages(
    query: _Query, prompts: PromptBuilder, context_length: int, has_ended: Event
) -> list[int]:
    raw = RawInput("", messages=bytes(query.messages), has_ended=has_ended)
    params = parse_sampling_params(query.parameters)
    if query.add_special_tokens is not None:
        params = msgspec.structs.replace(params, add_special_tokens=query.add_special_tokens)
    # Twice the context lets a client learn by how much a conversation is too long.
    (child,) = prompts.build(raw, params, 2 * context_length)
    return child.prompt.token_ids


def _describe_model(inputs: InputProcessor, context_length: int) -> dict[str, Any]:
    prompts = inputs.prompts
    names = prompts.settings.served_model_name
    if isinstance(names, str):
        names = [names]
    return prompts.special_tokens | {
        "chat_template": prompts.template.source_text,
        "max_model_len": context_length,
        "served_model_names": names,
        "lora_names": inputs.adapter_names,
        "loads_adapters": prompts.settings.runtime_lora_dir is not None,
    }
