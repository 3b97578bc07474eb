"""The backend's log-probabilities, in OpenAI's two shapes."""

import json
from itertools import accumulate
from typing import Any

_LOWEST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks

_Entry = tuple[str, float]


def _steps(backend_json: bytes) -> list[list[_Entry]]:
    """Parse `backend_json` into a list for each new token: that token, and then the likeliest others."""
    return [
        [(entry["decoded_token"], max(_LOWEST, entry["logprob"])) for entry in step.values()]
        for step in json.loads(backend_json)  # unlike msgspec, it reads -Infinity
    ]


def _likeliest_first(step: list[_Entry]) -> list[_Entry]:
    return sorted(step, key=lambda entry: -entry[1])


def _described(token: str, logprob: float) -> dict[str, Any]:
    is_whole = "\N{REPLACEMENT CHARACTER}" not in token  # the bytes of half a character do not reach us
    return {"token": token, "logprob": logprob, "bytes": list(token.encode()) if is_whole else None}


def chat_logprobs(backend_json: bytes, num_top: int) -> dict[str, Any]:
    content = [
        _described(*step[0])
        | {"top_logprobs": [_described(*one) for one in _likeliest_first(step)[:num_top]]}
        for step in _steps(backend_json)
    ]
    return {"content": content, "refusal": None}


def text_logprobs(backend_json: bytes, offset: int) -> tuple[dict[str, Any], int]:
    """Return the /v1/completions `logprobs` of tokens that start at `offset`, and the next token's offset."""
    steps = _steps(backend_json)
    *offsets, next_offset = accumulate((len(step[0][0]) for step in steps), initial=offset)
    return {
        "tokens": [step[0][0] for step in steps],
        "token_logprobs": [step[0][1] for step in steps],
        # Of tokens with the same text, the likeliest stays.
        "top_logprobs": [dict(reversed(_likeliest_first(step))) for step in steps],
        "text_offset": offsets,
    }, next_offset
