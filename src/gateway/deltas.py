"""Reads Triton's responses. Reading the protobuf messages costs far less than tritonclient's arrays."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec


class Delta(NamedTuple):
    """One choice's part of a response."""

    prompt_index: int
    choice_index: int  # among the choices of all the prompts
    text: str
    finish_reason: str | None
    logprobs: bytes | None  # the backend's JSON
    num_input_tokens: int
    num_output_tokens: int
    num_cached_tokens: int = 0
    reasoning: str = ""
    tool_calls: Sequence[dict[str, Any]] = ()
    prompt_logprobs: bytes | None = None  # the backend's JSON, once for each prompt
    segments: Sequence[dict[str, Any]] | None = None  # None if the model has no such output
    audio_seconds: float = 0.0


class Usage:
    """The token counts of one HTTP request. A prompt counts once, however many choices it has."""

    def __init__(self) -> None:
        self.num_input_tokens = self.num_output_tokens = self.num_cached_tokens = 0
        self._prompt_lengths: dict[int, int] = {}

    def add(self, delta: Delta) -> None:
        self.num_cached_tokens += delta.num_cached_tokens * (delta.prompt_index not in self._prompt_lengths)
        self.num_input_tokens += delta.num_input_tokens - self._prompt_lengths.get(delta.prompt_index, 0)
        self._prompt_lengths[delta.prompt_index] = delta.num_input_tokens
        self.num_output_tokens += delta.num_output_tokens

    def as_json(self, input_name: str, output_name: str | None = None) -> dict[str, int]:
        output = {output_name: self.num_output_tokens} if output_name else {}
        total = self.num_input_tokens + self.num_output_tokens
        return {input_name: self.num_input_tokens, **output, "total_tokens": total}


def _strings(content: bytes) -> Iterator[bytes]:
    end = 0
    while end < len(content):
        start = end + 4
        end = start + int.from_bytes(content[end:start], "little")
        yield content[start:end]


def read_text(response: Any) -> bytes:
    """Return the `text_output` of a response that has one choice."""
    names = [output.name for output in response.outputs]
    (text,) = _strings(response.raw_output_contents[names.index("text_output")])
    return text


def read_deltas(response: Any, prompt_index: int) -> Iterator[Delta]:
    raw = {one.name: data for one, data in zip(response.outputs, response.raw_output_contents, strict=True)}
    texts = list(_strings(raw["text_output"]))
    reasons = list(_strings(raw["finish_reason"]))
    logprobs, thoughts, calls, scores, segments = (
        list(_strings(raw[name])) if name in raw else None
        for name in ("logprobs", "reasoning", "tool_calls", "prompt_logprobs", "segments")
    )
    for choice, (num_output_tokens,) in enumerate(struct.iter_unpack("<I", raw["num_output_tokens"])):
        yield Delta(
            prompt_index,
            prompt_index * len(texts) + choice,
            texts[choice].decode(),
            None if reasons[choice] == b"None" else reasons[choice].decode(),
            logprobs[choice] if logprobs else None,
            int.from_bytes(raw["num_input_tokens"], "little"),
            num_output_tokens,
            int.from_bytes(raw.get("num_cached_tokens", b""), "little"),
            thoughts[choice].decode() if thoughts else "",
            msgspec.json.decode(calls[choice]) if calls else (),
            scores[0] if scores and not choice and scores[0] != b"null" else None,
            msgspec.json.decode(segments[choice]) if segments else None,
            *struct.unpack("<f", raw.get("audio_seconds", bytes(4))),
        )
