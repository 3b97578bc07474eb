"""Reads Triton's responses. Reading the protobuf messages costs far less than tritonclient's arrays."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from despina.engine.outputs.declarations import OUTPUTS, Declaration, Join, Type
from despina.engine.outputs.elements import NULL
from despina.engine.outputs.joining import join_values

_NUMBER_BYTES = 4  # of a count, a float, and the length that stands ahead of each string


class Delta(NamedTuple):
    """One choice's part of a response. A field with an output's name gets that output's value."""

    prompt_index: int
    choice_index: int  # among the choices of all the prompts
    text: str
    finish_reason: str | None
    num_input_tokens: int
    num_output_tokens: int
    num_cached_tokens: int = 0
    logprobs: bytes | None = None  # the backend's JSON
    reasoning: str = ""
    tool_calls: Sequence[dict[str, Any]] = ()
    prompt_logprobs: bytes | None = None  # the backend's JSON, once for each prompt
    segments: Sequence[dict[str, Any]] | None = None  # None if the model has no such output
    audio_seconds: float = 0.0


# The field of Delta for each output that the gateway uses.
_FIELDS = {name: name for name in OUTPUTS if name in Delta._fields}
_FIELDS["text_output"] = "text"


class Usage:
    """The token counts of one HTTP request. A prompt counts once, however many choices it has."""

    def __init__(self) -> None:
        self.num_input_tokens = 0
        self.num_output_tokens = 0
        self.num_cached_tokens = 0
        self._prompt_lengths: dict[int, int] = {}

    def add(self, delta: Delta) -> None:
        if delta.prompt_index not in self._prompt_lengths:
            self.num_cached_tokens += delta.num_cached_tokens
        # A transcript's prompt tokens grow with each window.
        num_counted = self._prompt_lengths.get(delta.prompt_index, 0)
        self.num_input_tokens += delta.num_input_tokens - num_counted
        self._prompt_lengths[delta.prompt_index] = delta.num_input_tokens
        self.num_output_tokens += delta.num_output_tokens

    def as_json(self, input_name: str, output_name: str | None = None) -> dict[str, int]:
        counts = {input_name: self.num_input_tokens}
        if output_name:
            counts[output_name] = self.num_output_tokens
        counts["total_tokens"] = self.num_input_tokens + self.num_output_tokens
        return counts


class WholeChoice:
    """Joins one choice's deltas as they come, since a million single ones would take too much memory."""

    def __init__(self) -> None:
        self._parts: list[Delta] = []  # each has more tokens than the next

    def add(self, delta: Delta) -> None:
        # Joining only parts of like size keeps a long output from being copied again for each token.
        parts = self._parts
        while parts and parts[-1].num_output_tokens <= delta.num_output_tokens:
            delta = _join_deltas([parts.pop(), delta])
        parts.append(delta)

    def as_delta(self) -> Delta:
        return _join_deltas(self._parts)


def _join_deltas(deltas: list[Delta]) -> Delta:
    if len(deltas) == 1:
        return deltas[0]
    joined = {}
    for name, field in _FIELDS.items():
        values = [getattr(delta, field) for delta in deltas]
        joined[field] = join_values(OUTPUTS[name], values)
    return deltas[-1]._replace(**joined)


def read_text(response: Any) -> bytes:
    """Return the `text_output` of a response that has one choice."""
    names = [tensor.name for tensor in response.outputs]
    content = response.raw_output_contents[names.index("text_output")]
    (text,) = _strings(content)
    return text


def read_deltas(response: Any, prompt_index: int) -> Iterator[Delta]:
    """Yield a delta for each choice in `response`."""
    tensors = {}
    for tensor, content in zip(response.outputs, response.raw_output_contents, strict=True):
        name = tensor.name
        if name in _FIELDS:
            tensors[name] = _read_values(OUTPUTS[name], content)

    num_choices = len(tensors["text_output"])
    for choice in range(num_choices):
        fields = {}
        for name, values in tensors.items():
            if choice < len(values):
                fields[_FIELDS[name]] = values[choice]
            elif OUTPUTS[name].join is Join.LATEST:  # a fact of the request, which holds for every choice
                fields[_FIELDS[name]] = values[0]
        yield Delta(prompt_index, prompt_index * num_choices + choice, **fields)


def _read_values(output: Declaration, content: bytes) -> Sequence[Any]:
    """Return the value of each element in a tensor's `content`."""
    if output.type is Type.COUNT:
        return struct.unpack(f"<{len(content) // _NUMBER_BYTES}I", content)
    if output.type is Type.FLOAT:
        return struct.unpack(f"<{len(content) // _NUMBER_BYTES}f", content)
    strings = _strings(content)
    if output.type is Type.TEXT:
        return [text.decode() for text in strings]
    if output.type is Type.WORD:
        return [None if word == b"None" else word.decode() for word in strings]
    if output.is_large:
        return [None if data == NULL else data for data in strings]
    return [msgspec.json.decode(data) for data in strings]


def _strings(content: bytes) -> list[bytes]:
    strings = []
    end = 0
    while end < len(content):
        start = end + _NUMBER_BYTES
        length = int.from_bytes(content[end:start], "little")
        end = start + length
        strings.append(content[start:end])
    return strings
