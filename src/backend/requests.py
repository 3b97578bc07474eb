"""Parsing of a Triton request's input tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec
import triton_python_backend_utils as pb_utils

from despina.backend.gates import closed_gates
from despina.backend.schema import OPTIONAL_OUTPUTS
from despina.engine.config.parsing import read_parameters
from despina.engine.config.settings import Settings
from despina.engine.inputs.prompt import RawInput
from despina.engine.inputs.sampling_params import SamplingParams, parse_sampling_params
from despina.errors import InvalidRequest

_closed_gates = cache(closed_gates)


@dataclass(frozen=True)
class ReplyFormat:
    stream: bool = False
    echo: str = ""  # goes before the generated text
    outputs: frozenset[str] = frozenset()
    shows_logprobs: bool = False
    token_bytes: Callable[[int], bytes] | None = (
        None  # given if logprobs should have partial characters' bytes
    )


def _elements(request: Any, name: str) -> list[Any]:
    tensor = pb_utils.get_input_tensor_by_name(request, name)
    return [] if tensor is None else tensor.as_numpy().ravel().tolist()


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
    data = _single(request, "sampling_parameters") or request.parameters().encode() or b"{}"
    max_bytes, max_depth = settings.max_parameter_bytes, settings.max_parameter_depth
    return parse_sampling_params(read_parameters(data, "sampling_parameters", max_bytes, max_depth))


def _outputs(request: Any) -> frozenset[str]:
    """Return the names of the outputs to send: only those that Triton will pass on to the client."""
    # Triton 2.51 frees any other output without the GIL, which corrupts the heap.
    returned = {"text_output", *(name for name in OPTIONAL_OUTPUTS if _single(request, f"return_{name}"))}
    return frozenset(returned.intersection(request.requested_output_names()))


def read_request(request: Any, settings: Settings) -> tuple[RawInput, SamplingParams, ReplyFormat]:
    text, messages = _text(request, "text_input"), _single(request, "messages") or b""
    images, audio = _elements(request, "image"), _elements(request, "audio")
    raw_input = RawInput(text, images, audio, messages, _closed_gates())
    stream, exclude_input = bool(_single(request, "stream")), _single(request, "exclude_input_in_output")
    if stream and exclude_input is False:
        raise InvalidRequest("When streaming, `exclude_input_in_output` = False is not allowed.")
    params = _parameters(request, settings)
    echo = "" if stream or exclude_input else text
    reply = ReplyFormat(stream, echo, _outputs(request), shows_logprobs=params.logprobs is not None)
    if (embedding := _single(request, "embedding_request")) is not None:
        # Clients of the vLLM backend have to send a `text_input` beside it, which means nothing.
        if images or audio or messages:
            raise InvalidRequest("`embedding_request` takes text or token ids: send no media or `messages`")
        params = SamplingParams(max_tokens=1, temperature=0, lora_name=params.lora_name)
        return RawInput("", embedding_request=embedding), params, ReplyFormat(outputs=reply.outputs)
    if "cumulative_logprob" in reply.outputs and params.logprobs is None:
        params = msgspec.structs.replace(params, logprobs=0)
    return raw_input, params, reply
