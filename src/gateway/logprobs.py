"""The backend's log-probabilities, in OpenAI's two shapes."""

import json
from codecs import getincrementaldecoder
from typing import Any, NamedTuple

_LOWEST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class _Entry(NamedTuple):
    token: str
    logprob: float
    bytes: list[int]


def _entry(decoded_token: str, logprob: float, **others: Any) -> _Entry:
    data = others.get("bytes") or list(decoded_token.encode())
    if "bytes" in others:  # it holds part of a character, which OpenAI spells so
        decoded_token = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
    return _Entry(decoded_token, max(_LOWEST, logprob), data)


def _steps(backend_json: bytes) -> list[list[_Entry]]:
    """Parse `backend_json` into a list for each new token: that token, and then the likeliest others."""
    # Unlike msgspec, json reads -Infinity.
    return [[_entry(**entry) for entry in step.values()] for step in json.loads(backend_json)]


def _likeliest_first(step: list[_Entry]) -> list[_Entry]:
    return sorted(step, key=lambda entry: -entry.logprob)


def chat_logprobs(backend_json: bytes, num_top: int) -> dict[str, Any]:
    content = [
        step[0]._asdict() | {"top_logprobs": [one._asdict() for one in _likeliest_first(step)[:num_top]]}
        for step in _steps(backend_json)
    ]
    return {"content": content, "refusal": None}


class TextLogprobs:
    """Writes one choice's `logprobs` for /v1/completions. Its first token starts at character `offset`."""

    def __init__(self, offset: int) -> None:
        self.offset, self._decoder = offset, getincrementaldecoder("utf-8")("replace")

    def add(self, backend_json: bytes) -> dict[str, Any]:
        steps, offsets = _steps(backend_json), []
        for chosen, *_ in steps:
            offsets.append(self.offset)
            self.offset += len(self._decoder.decode(bytes(chosen.bytes)))
        return {
            "tokens": [step[0].token for step in steps],
            "token_logprobs": [step[0].logprob for step in steps],
            # Of tokens with the same text, the likeliest stays.
            "top_logprobs": [dict(one[:2] for one in reversed(_likeliest_first(step))) for step in steps],
            "text_offset": offsets,
        }


def echoed_logprobs(backend_json: bytes, prompt_length: int) -> dict[str, Any]:
    """Return a prompt's `logprobs` for /v1/completions. Its text has `prompt_length` characters."""
    logprobs = (writer := TextLogprobs(0)).add(backend_json)
    hidden = writer.offset - prompt_length  # such as a BOS, which the text does not show
    logprobs["text_offset"] = [max(0, offset - hidden) for offset in logprobs["text_offset"]]
    logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
    return logprobs


def prompt_logprobs(backend_json: bytes) -> list[Any]:
    """Return vLLM's `prompt_logprobs`."""
    steps = json.loads(backend_json)[1:]
    return [
        None,
        *(
            {id_: one | {"logprob": max(_LOWEST, one["logprob"])} for id_, one in step.items()}
            for step in steps
        ),
    ]
