"""Turns Dynamo's `PreprocessedRequest` into the engine's input and sampling parameters."""

from collections.abc import Mapping
from typing import Any

from despina.dynamo.fields import refuse_unknown_fields, section_of
from despina.engine.frontend.frontend import Frontend
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import SamplingParams, parse_sampling_params

_SAMPLING = "n temperature top_p top_k min_p seed presence_penalty frequency_penalty repetition_penalty"


def stop_ids_of(request: Mapping[str, Any]) -> set[int]:
    """Return the tokens at which the front end ends an answer."""
    conditions = section_of(request, "stop_conditions")
    token_ids = set()
    for name in ("stop_token_ids", "stop_token_ids_visible", "stop_token_ids_hidden"):
        token_ids.update(conditions.get(name) or ())
    return token_ids


def read_request(request: Mapping[str, Any], frontend: Frontend) -> tuple[RawInput, SamplingParams]:
    refuse_unknown_fields(request)
    sampling = section_of(request, "sampling_options")
    conditions = section_of(request, "stop_conditions")
    values = {name: sampling.get(name) for name in _SAMPLING.split()}
    values |= {name: conditions.get(name) for name in ("max_tokens", "min_tokens", "ignore_eos")}
    values["max_tokens"] = values["max_tokens"] or frontend.core.context_length
    values["stop_token_ids"] = sorted(stop_ids_of(request))
    values["cache_salt"] = section_of(request, "routing").get("cache_salt")
    given = {name: value for name, value in values.items() if value is not None}
    return RawInput("", token_ids=request["token_ids"]), parse_sampling_params(given)
