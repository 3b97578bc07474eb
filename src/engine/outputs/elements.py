"""Writes the parts of an `Output` as elements of Triton's string tensors."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import msgspec

from despina.engine.outputs.output import Logprob, Output, TokenLogprobs
from despina.engine.outputs.pooled_elements import pooled_json

NULL = b"null"
_TOKENS_AT_ONCE = 32


class Spellings(Protocol):
    """The part of the tokenizer that is needed here."""

    def token_text(self, token_id: int) -> str: ...

    def token_bytes(self, token_id: int) -> bytes: ...


@dataclass(frozen=True)
class ReplyFormat:
    """What a client wants of its responses."""

    stream: bool = False
    echo: str = ""  # goes before the generated text
    outputs: frozenset[str] = frozenset()  # the names of the tensors to send
    shows_logprobs: bool = False
    tokenizer: Spellings | None = None  # for the gateway, whose logprobs have more about their tokens


def json_list(items: Iterable[Any]) -> bytes:
    """Return an element of the type `JSON_LIST`."""
    return json.dumps(list(items)).encode()


def join_json_lists(parts: Iterable[bytes]) -> bytes:
    """Concatenate JSON lists without parsing them. A `null` is skipped, unless all are `null`."""
    lists = [part for part in parts if part != NULL]
    if not lists:
        return NULL
    pieces: list[bytes | memoryview] = []
    for part in lists:
        items = memoryview(part)[1:-1]
        if items:
            pieces += [b", ", items]
    return b"".join([b"[", *pieces[1:], b"]"])


def text_element(output: Output, reply: ReplyFormat) -> bytes:
    """Return `text_output`. An embedding or an answer goes there as JSON, as in Triton's vLLM backend."""
    if output.pooled:
        return output.pooled_json or pooled_json(output.pooled, reply.outputs)
    if output.answer is not None:
        return msgspec.json.encode(output.answer, enc_hook=str)
    return (reply.echo + output.text).encode()


def logprobs_element(output: Output, reply: ReplyFormat) -> bytes:
    """Return `logprobs`, which is `null` unless the client itself has set that parameter."""
    if not reply.shows_logprobs:
        return NULL
    return _logprobs_json(output.logprobs or (), reply.tokenizer)


def prompt_logprobs_element(output: Output, reply: ReplyFormat) -> bytes:
    """Return `prompt_logprobs`, which is `null` in all but a request's first delta."""
    if output.prompt_logprobs_json:
        return output.prompt_logprobs_json
    if not (output.prompt_logprobs and output.prompt_token_ids):
        return NULL
    tokens = list(output.prompt_logprobs)
    if reply.tokenizer:  # the first token has no log-probability, but the gateway needs its text
        first_id = output.prompt_token_ids[0]
        tokens[0] = {first_id: Logprob(0.0, 0, reply.tokenizer.token_text(first_id))}
    # In pieces, since the encoder holds the GIL until it is done.
    pieces = []
    for start in range(0, len(tokens), _TOKENS_AT_ONCE):
        pieces.append(_logprobs_json(tokens[start : start + _TOKENS_AT_ONCE], reply.tokenizer))
    return join_json_lists(pieces)


def encode_large_parts(output: Output, reply: ReplyFormat) -> Output:
    """Write now what would take too long on the sender's thread, which serves every request."""
    if output.pooled:
        return replace(output, pooled_json=pooled_json(output.pooled, reply.outputs))
    if not output.prompt_logprobs:
        return output
    encoded = prompt_logprobs_element(output, reply)
    return replace(output, prompt_logprobs=None, prompt_logprobs_json=encoded)


def _logprobs_json(tokens: Sequence[TokenLogprobs | None], tokenizer: Spellings | None) -> bytes:
    objects = [_logprobs_object(token, tokenizer) if token else None for token in tokens]
    return json.dumps(objects).encode()


def _logprobs_object(token: TokenLogprobs, tokenizer: Spellings | None) -> dict[int, dict[str, Any]]:
    entries = {}
    for token_id, logprob in token.items():
        entry = logprob._asdict()
        if tokenizer:
            data = tokenizer.token_bytes(token_id)
            if data != logprob.decoded_token.encode():  # as for a part of a character
                entry["bytes"] = list(data)
        entries[token_id] = entry
    return entries
