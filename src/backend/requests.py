"""Reads a Triton request's input tensors and parameters."""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import msgspec
import triton_python_backend_utils as pb_utils

from despina.backend.gates import closed_gates
from despina.engine.config.parsing import read_parameters
from despina.engine.config.settings import Settings
from despina.engine.inputs.cache_scope import SCOPE_PARAMS
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import SamplingParams, parse_sampling_params
from despina.engine.outputs.declarations import OUTPUTS, Call, Declaration
from despina.engine.outputs.elements import ReplyFormat
from despina.engine.pooling.inputs import POOLING_PARAMS
from despina.errors import InvalidRequest
from despina.wire_parameters import CONTROL_PARAMETER, GATEWAY_PARAMETER, PARAMETER_PREFIX, PROXY_PARAMETER

_closed_gates = cache(closed_gates)


class Caller(NamedTuple):
    """What Despina's own programs say in a request's parameters. Other clients say none of it."""

    is_gateway: bool = False  # directly, or through the unary proxy
    is_proxy: bool = False
    control_message: bytes | None = None


class ParsedRequest(NamedTuple):
    """A request in the engine's terms, and how its responses are to look."""

    raw_input: RawInput
    params: SamplingParams
    reply: ReplyFormat
    embedding_request: bytes | None = None  # JSON. Of `raw_input`, only the images then count


def read_caller(request: Any) -> Caller:
    """Find out who has sent `request`. For an ordinary client, this parses nothing."""
    text = request.parameters()
    if PARAMETER_PREFIX not in text:
        return Caller()
    parameters = msgspec.json.decode(text)
    message = parameters.get(CONTROL_PARAMETER)
    gets_text = "text_output" in request.requested_output_names()  # in which the proxy's errors come
    return Caller(
        is_gateway=parameters.get(GATEWAY_PARAMETER) is True,
        is_proxy=parameters.get(PROXY_PARAMETER) is True and gets_text,
        control_message=None if message is None else str(message).encode(),
    )


def read_query(request: Any) -> bytes | None:
    """Return the JSON of the `tokenizer_request`, or None if the request has none."""
    return _single(request, "tokenizer_request")


def read_request(request: Any, settings: Settings, is_from_gateway: bool) -> ParsedRequest:
    """Check and read a request that is no control message. Its media and messages are parsed later."""
    raw_input = _raw_input(request)
    stream = bool(_single(request, "stream"))
    exclude_input = _single(request, "exclude_input_in_output")
    if stream and exclude_input is False:
        raise InvalidRequest("When streaming, `exclude_input_in_output` = False is not allowed.")

    params = _sampling_params(request, settings)
    if not is_from_gateway:
        _refuse_scope_beside_query(request, params)
    elif raw_input.messages and params.separate_reasoning is None:
        has_reasoning_output = "reasoning" in request.requested_output_names()
        params = msgspec.structs.replace(params, separate_reasoning=has_reasoning_output)
    embedding_request = _single(request, "embedding_request")
    call = Call(params, bool(raw_input.audio), is_from_gateway, is_pooled=embedding_request is not None)
    outputs = _choose_outputs(request, call)

    if embedding_request is not None:
        return _as_embedding_request(embedding_request, raw_input, params, outputs)
    reply = ReplyFormat(
        stream=stream,
        echo="" if stream or exclude_input else raw_input.text,
        outputs=outputs,
        shows_logprobs=params.logprobs is not None,
    )
    return ParsedRequest(raw_input, _with_needs_of(outputs, params), reply)


def _elements(request: Any, name: str) -> list[Any]:
    tensor = pb_utils.get_input_tensor_by_name(request, name)
    if tensor is None:
        return []
    return tensor.as_numpy().ravel().tolist()


def _single(request: Any, name: str) -> Any:
    """Return the one element of the input `name`, or None if the request has none."""
    elements = _elements(request, name)
    if len(elements) > 1:
        raise InvalidRequest(f"`{name}` has {len(elements)} elements, but takes one")
    return elements[0] if elements else None


def _text(request: Any, name: str) -> str:
    data = _single(request, name) or b""
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"`{name}` is not valid UTF-8, at byte {error.start}") from error


def _token_ids(request: Any) -> Sequence[int]:
    """Return `prompt_token_ids` without making a list, which would hold up this thread for a long one."""
    tensor = pb_utils.get_input_tensor_by_name(request, "prompt_token_ids")
    if tensor is None:
        return ()
    return memoryview(tensor.as_numpy().flatten())


def _raw_input(request: Any) -> RawInput:
    return RawInput(
        text=_text(request, "text_input"),
        messages=_single(request, "messages") or b"",
        images=_elements(request, "image"),
        audio=_elements(request, "audio"),
        videos=_elements(request, "video"),
        token_ids=_token_ids(request),
        closed_inputs=_closed_gates(),
    )


def _sampling_params(request: Any, settings: Settings) -> SamplingParams:
    """Read `sampling_parameters`, or else the Triton parameters. A salt or a user counts in either place."""
    tensor_json = _single(request, "sampling_parameters")
    triton_json = request.parameters() or "{}"
    values = read_parameters(
        tensor_json or triton_json.encode(),
        name="sampling_parameters",
        max_bytes=settings.max_parameter_bytes,
        max_depth=settings.max_parameter_depth,
    )
    if tensor_json:
        for name, value in json.loads(triton_json).items():
            if name in SCOPE_PARAMS and not values.get(name):
                values[name] = str(value)
    else:
        values.pop(GATEWAY_PARAMETER, None)
        values.pop(PROXY_PARAMETER, None)
    return parse_sampling_params(values)


def _refuse_scope_beside_query(request: Any, params: SamplingParams) -> None:
    """Refuse a salt or a user beside a `tokenizer_request`.

    That reads only its own parameters, so these would keep nothing private.
    """
    named = [name for name in SCOPE_PARAMS if getattr(params, name)]
    if named and read_query(request) is not None:
        raise InvalidRequest(f"`{named[0]}` belongs in the `parameters` of the `tokenizer_request`")


def _choose_outputs(request: Any, call: Call) -> frozenset[str]:
    """Return the names of the outputs to send.

    They are only among those that Triton will pass on to the client. Triton 2.51 frees any other output
    without the GIL, which corrupts the heap.
    """
    passed_on = request.requested_output_names()
    chosen = []
    for name, output in OUTPUTS.items():
        is_switched_on = output.has_switch and _single(request, output.switch)
        is_required = _is_required(output, call.params)
        if name in passed_on:
            if is_switched_on or is_required or output.is_sent_to(call):
                chosen.append(name)
        elif is_required:
            raise InvalidRequest(
                f"`{output.parameter}` needs the output `{name}`, in the request and in config.pbtxt"
            )
    return frozenset(chosen)


def _is_required(output: Declaration, params: SamplingParams) -> bool:
    if not output.parameter:
        return False
    value = getattr(params, output.parameter)
    return value is not None and value is not False and value != []


def _with_needs_of(outputs: frozenset[str], params: SamplingParams) -> SamplingParams:
    """Set the parameters that `outputs` need, where the request has left them out."""
    for name in outputs:
        for parameter, value in OUTPUTS[name].needs.items():
            if getattr(params, parameter) is None:
                params = msgspec.structs.replace(params, **{parameter: value})
    return params


def _as_embedding_request(
    data: bytes, raw_input: RawInput, params: SamplingParams, outputs: frozenset[str]
) -> ParsedRequest:
    # Clients of the vLLM backend have to send a `text_input` beside it, which means nothing.
    if raw_input.audio or raw_input.videos or raw_input.messages or raw_input.token_ids:
        raise InvalidRequest(
            "beside `embedding_request`, only `image` is read: put `messages` and token ids into its `input`"
        )
    kept = {name: getattr(params, name) for name in POOLING_PARAMS}
    return ParsedRequest(
        raw_input=RawInput("", images=raw_input.images, closed_inputs=raw_input.closed_inputs),
        params=SamplingParams(max_tokens=1, temperature=0, **kept),
        reply=ReplyFormat(outputs=outputs),
        embedding_request=data,
    )
