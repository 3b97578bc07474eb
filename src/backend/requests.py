"""Parsing of a Triton request's input tensors."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec
import triton_python_backend_utils as pb_utils

from despina.backend.gates import closed_gates
from despina.backend.schema import OPTIONAL_OUTPUTS
from despina.engine.config.parsing import read_parameters
from despina.engine.config.settings import Settings
from despina.engine.inputs.cache_scope import SCOPE_PARAMS
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import SamplingParams, parse_sampling_params
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.errors import InvalidRequest

_closed_gates = cache(closed_gates)
_EMBEDDING_PARAMS = ("lora_name", "priority", "skip_reading_prefix_cache", *SCOPE_PARAMS)


@dataclass(frozen=True)
class ReplyFormat:
    stream: bool = False
    echo: str = ""  # goes before the generated text
    outputs: frozenset[str] = frozenset()
    shows_logprobs: bool = False
    tokenizer: Tokenizer | None = None  # for the gateway, whose logprobs have more about their tokens


def _elements(request: Any, name: str) -> list[Any]:
    tensor = pb_utils.get_input_tensor_by_name(request, name)
    return [] if tensor is None else tensor.as_numpy().ravel().tolist()


def _token_ids(request: Any) -> Sequence[int]:
    """Return `prompt_token_ids` without making a list, which would hold up this thread for a long one."""
    tensor = pb_utils.get_input_tensor_by_name(request, "prompt_token_ids")
    return () if tensor is None else memoryview(tensor.as_numpy().flatten())


def _single(request: Any, name: str) -> Any:
    elements = _elements(request, name)
    if len(elements) > 1:
        raise InvalidRequest(f"`{name}` has {len(elements)} elements, but takes one")
    return elements[0] if elements else None


def _text(request: Any, name: str) -> str:
    try:
        return (_single(request, name) or b"").decode()
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"`{name}` is not valid UTF-8, at byte {error.start}") from error


def _parameters(request: Any, settings: Settings) -> SamplingParams:
    """Read `sampling_parameters`, or else the Triton parameters. A salt or a user counts in either place."""
    sent = _single(request, "sampling_parameters")
    beside = request.parameters() or "{}"
    max_bytes = settings.max_parameter_bytes
    max_depth = settings.max_parameter_depth
    values = read_parameters(sent or beside.encode(), "sampling_parameters", max_bytes, max_depth)
    if sent:
        for name, value in json.loads(beside).items():
            if name in SCOPE_PARAMS and not values.get(name):
                values[name] = str(value)
    return parse_sampling_params(values)


def _outputs(request: Any, params: SamplingParams, is_from_gateway: bool, has_audio: bool) -> frozenset[str]:
    """Return the names of the outputs to send: only those that Triton will pass on to the client."""
    # Triton 2.51 frees any other output without the GIL, which corrupts the heap.
    requested = request.requested_output_names()
    asked = {name: _single(request, f"return_{name}") for name in OPTIONAL_OUTPUTS} | {"text_output": True}
    # The gateway cannot ask, since a config that is not auto-completed may lack the input.
    for name in ("num_cached_tokens", *(["segments", "audio_seconds"] if has_audio else [])):
        asked[name] = asked[name] or is_from_gateway
    for name, parameter in (("tool_calls", "tools"), ("prompt_logprobs", "prompt_logprobs")):
        asked[name] = getattr(params, parameter) not in (None, [])
        if asked[name] and name not in requested:
            raise InvalidRequest(
                f"`{parameter}` needs the output `{name}`, in the request and in config.pbtxt"
            )
    asked["reasoning"] = params.separates_reasoning
    return frozenset(name for name in requested if asked.get(name))


def read_query(request: Any) -> bytes | None:
    return _single(request, "tokenizer_request")


def _refuse_scope_beside_query(request: Any, params: SamplingParams) -> None:
    """A `tokenizer_request` reads only its own parameters, so a salt beside it would keep nothing private."""
    named = [name for name in SCOPE_PARAMS if getattr(params, name)]
    if named and read_query(request) is not None:
        raise InvalidRequest(f"`{named[0]}` belongs in the `parameters` of the `tokenizer_request`")


def read_request(
    request: Any, settings: Settings, is_from_gateway: bool
) -> tuple[RawInput, SamplingParams, ReplyFormat]:
    text = _text(request, "text_input")
    messages = _single(request, "messages") or b""
    images, audio, videos = (_elements(request, name) for name in ("image", "audio", "video"))
    raw_input = RawInput(
        text, images, audio, messages, _closed_gates(), token_ids=_token_ids(request), videos=videos
    )
    stream = bool(_single(request, "stream"))
    exclude_input = _single(request, "exclude_input_in_output")
    if stream and exclude_input is False:
        raise InvalidRequest("When streaming, `exclude_input_in_output` = False is not allowed.")
    params = _parameters(request, settings)
    if not is_from_gateway:
        _refuse_scope_beside_query(request, params)
    if is_from_gateway and messages and params.separate_reasoning is None:
        params = msgspec.structs.replace(
            params, separate_reasoning="reasoning" in request.requested_output_names()
        )
    echo = "" if stream or exclude_input else text
    outputs = _outputs(request, params, is_from_gateway, bool(audio))
    reply = ReplyFormat(stream, echo, outputs, shows_logprobs=params.logprobs is not None)
    if (embedding := _single(request, "embedding_request")) is not None:
        # Clients of the vLLM backend have to send a `text_input` beside it, which means nothing.
        if raw_input.has_media or messages or raw_input.token_ids:
            raise InvalidRequest("`embedding_request` takes text or token ids: send no media or `messages`")
        kept = {name: getattr(params, name) for name in _EMBEDDING_PARAMS}
        params = SamplingParams(max_tokens=1, temperature=0, **kept)
        return RawInput("", embedding_request=embedding), params, ReplyFormat(outputs=reply.outputs)
    if "cumulative_logprob" in reply.outputs and params.logprobs is None:
        params = msgspec.structs.replace(params, logprobs=0)
    return raw_input, params, reply
