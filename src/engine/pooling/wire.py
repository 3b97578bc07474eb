"""The request for vectors or scores, which Triton's `embedding_request` holds as JSON."""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from despina.engine.config.parsing import Count, PositiveCount
from despina.errors import InvalidRequest, describe_bad_json

Side = Literal["left", "right"]
_CountInList = Annotated[list[PositiveCount], Meta(min_length=1, max_length=1)]
_START_OF_FILE = re.compile(rb'"(?:data:[^",]{0,200},)?[A-Za-z0-9+/\\_-]{512}')  # a string of base64


class Item(msgspec.Struct, forbid_unknown_fields=True):
    """An input that is more than a text: a text with images, or a conversation."""

    text: str = ""
    images: list[Any] = []  # each is a file's bytes, its base64, a data URL or a URL
    messages: msgspec.Raw = msgspec.Raw()
    add_generation_prompt: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}

    def __post_init__(self) -> None:
        if not all(isinstance(image, bytes | str) for image in self.images):
            raise ValueError("each of `images` must be a file's base64 or a URL")


Input = str | list[Count] | Item
# A list of numbers is one input's token ids, and any other list holds several inputs.
Inputs = str | Item | list[Count | Input]


class PoolingParams(msgspec.Struct, forbid_unknown_fields=True):
    """Changes to what the checkpoint's recipe would compute."""

    dimensions: _CountInList | PositiveCount | None = None  # the vLLM backend takes it in a list
    use_activation: bool | None = None

    @property
    def size(self) -> int | None:
        if isinstance(self.dimensions, list):
            return self.dimensions[0]
        return self.dimensions


class EmbeddingRequest(msgspec.Struct, forbid_unknown_fields=True):
    """docs/protocol.md describes each field."""

    input: Inputs = []
    query: Inputs | None = None
    task: Literal["embed", "classify", "token_embed", "token_classify", "score"] | None = None
    pooling_params: PoolingParams | None = None
    prompt_name: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None  # -1 is the model's limit
    truncation_side: Side | None = None
    max_tokens_per_query: PositiveCount | None = None
    max_tokens_per_doc: PositiveCount | None = None

    @property
    def has_vllm_form(self) -> bool:
        """Whether it is what the vLLM backend takes: one text or one list of token ids, and no task."""
        is_single = isinstance(self.input, str) or _is_token_ids(self.input)
        return is_single and self.task is None and self.query is None

    @property
    def is_one_text(self) -> bool:
        """Whether it is as quick to prepare as a search's query."""
        inputs = self.input if isinstance(self.input, list) else [self.input]
        return self.query is None and len(inputs) == 1 and isinstance(inputs[0], str)


def _is_token_ids(inputs: Inputs) -> bool:
    return isinstance(inputs, list) and bool(inputs) and isinstance(inputs[0], int)


def listed(inputs: Inputs, name: str) -> list[Any]:
    """Return the one or many `inputs` of the field `name` as a list."""
    if not isinstance(inputs, list):
        return [inputs]
    num_numbers = sum(isinstance(entry, int) for entry in inputs)
    if 0 < num_numbers < len(inputs):
        raise InvalidRequest(f"`{name}` mixes token ids with other inputs; put each input's ids in a list")
    return [inputs] if num_numbers else inputs


def _fits_without_files(data: bytes, max_bytes: int) -> bool:
    """Return whether `data` has at most `max_bytes` apart from its files, which have limits of their own."""
    position = 0
    room = max_bytes
    while len(data) - position > room:
        file = _START_OF_FILE.search(data, position, position + room)
        if file is None:
            return False
        room -= file.end() - position
        position = data.find(b'"', file.end())
        if position < 0:
            return False
    return True


def read_embedding_request(data: bytes, max_bytes: int) -> EmbeddingRequest:
    """Parse the JSON in `data`. Its size is checked first, since parsing can take many times its memory."""
    if not _fits_without_files(data, max_bytes):
        raise InvalidRequest(
            f"`embedding_request` has {len(data)} bytes, and files aside it is over `max_text_bytes` of "
            f"{max_bytes}"
        )
    try:
        return msgspec.json.decode(data, type=EmbeddingRequest, strict=False)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise InvalidRequest(f"`embedding_request` is not valid: {describe_bad_json(error, data)}") from error
