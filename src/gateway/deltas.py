"""Reads Triton's responses. Reading the protobuf messages costs far less than tritonclient's arrays."""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from despina.engine.outputs.declarations import OUTPUTS, Declaration, Join, Type
from despina.engine.outputs.elements import NULL
from despina.engine.outputs.joining import join_values

_LENGTH = struct.Struct("<I")  # ahead of each string in a tensor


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
    tool_call_deltas: Sequence[dict[str, Any]] | None = None  # None if the model has not sent this output
    stop_string: str = ""
    input_token_ids: bytes | None = None  # the backend's JSON, once for each prompt
    output_token_ids: Sequence[int] = ()
    prompt_logprobs: bytes | None = None  # the backend's JSON, once for each prompt
    segments: Sequence[dict[str, Any]] | None = None  # None if the model has no such output
    audio_seconds: float = 0.0
    # The bytes of the tensors that answer an `embedding_request`.
    vectors: bytes | None = None
    scores: bytes | None = None
    row_counts: bytes | None = None
    input_indices: bytes | None = None

    @property
    def num_characters(self) -> int:
        """The length of its text, its thought and its calls."""
        num_in_calls = sum(len(text_of_call(fragment)) for fragment in self.tool_call_deltas or ())
        return len(self.text) + len(self.reasoning) + num_in_calls


# The field of Delta for each output that the gateway uses.
_FIELDS = {name: name for name in OUTPUTS if name in Delta._fields}
_FIELDS["text_output"] = "text"
_STATE_FIELDS = {field for name, field in _FIELDS.items() if OUTPUTS[name].join is Join.LATEST}


def text_of_call(fragment: dict[str, Any]) -> str:
    """Return what one of `tool_call_deltas` adds to a function's arguments, or to a custom tool's input."""
    return fragment["input"] if "input" in fragment else fragment["arguments"]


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
    tensors = response.outputs[:]  # protobuf makes a list sooner than it iterates over a field
    contents = response.raw_output_contents[:]
    columns = {}  # the values of each field of Delta, for the choices that have one
    for tensor, content in zip(tensors, contents, strict=True):
        name = tensor.name
        if name in _FIELDS:
            columns[_FIELDS[name]] = _READERS[name](content)

    num_choices = len(columns["text"])
    for choice in range(num_choices):
        fields = {}
        for field, values in columns.items():
            if choice < len(values):
                fields[field] = values[choice]
            elif field in _STATE_FIELDS:  # a fact of the request, which holds for every choice
                fields[field] = values[0]
        yield Delta(prompt_index, prompt_index * num_choices + choice, **fields)


def _read_counts(content: bytes) -> Sequence[int]:
    return memoryview(content).cast("I")


def _read_floats(content: bytes) -> Sequence[float]:
    return memoryview(content).cast("f")


def _read_whole(content: bytes) -> list[bytes]:
    return [content]


def _read_texts(content: bytes) -> list[str]:
    return list(map(bytes.decode, _strings(content)))


def _read_words(content: bytes) -> list[str | None]:
    return [None if word == b"None" else word.decode() for word in _strings(content)]


def _read_json(content: bytes) -> list[Any]:
    return [msgspec.json.decode(data) for data in _strings(content)]


def _read_unparsed_json(content: bytes) -> list[bytes | None]:
    return [None if data == NULL else data for data in _strings(content)]


def _reader_of(output: Declaration) -> Callable[[bytes], Sequence[Any]]:
    """Return the function that reads the value of each element from a tensor's content."""
    match output.type:
        case Type.COUNT:
            return _read_counts
        case Type.FLOAT:
            return _read_floats
        case Type.COUNTS | Type.FLOAT_ROWS:
            return _read_whole
        case Type.TEXT:
            return _read_texts
        case Type.WORD:
            return _read_words
        case Type.JSON_LIST:
            return _read_unparsed_json if output.is_large else _read_json


_READERS = {name: _reader_of(OUTPUTS[name]) for name in _FIELDS}


def _strings(content: bytes) -> list[bytes]:
    strings = []
    end = 0
    while end < len(content):
        (length,) = _LENGTH.unpack_from(content, end)
        start = end + _LENGTH.size
        end = start + length
        strings.append(content[start:end])
    return strings
