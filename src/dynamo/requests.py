"""Turns Dynamo's `PreprocessedRequest` into the engine's input and sampling parameters."""

from collections.abc import Mapping
from typing import Any

import msgspec

from despina.dynamo.fields import refuse_unknown_fields, section_of
from despina.dynamo.migration import prompt_length_of
from despina.dynamo.model_card import served_names
from despina.engine.config.parsing import read_parameters
from despina.engine.frontend.frontend import Frontend
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.relay import Relay
from despina.engine.inputs.sampling_params import SamplingParams, parse_sampling_params
from despina.errors import InvalidRequest

Request = Mapping[str, Any]

# The fields that are sampling parameters of ours under the same name, by the object that has them.
_SAME_NAMES = {
    "": "mm_processor_kwargs",
    "sampling_options": "n temperature top_p top_k min_p seed presence_penalty frequency_penalty "
    "repetition_penalty",
    "stop_conditions": "ignore_eos",
    "output_options": "logprobs prompt_logprobs",
    "extra_args.sampling_options": "allowed_token_ids logit_bias skip_reading_prefix_cache",
    "extra_args.nvext": "cache_salt",
    "routing": "cache_salt",
}
_GRAMMAR_FIELDS = ("json", "regex", "choice", "grammar", "whitespace_pattern")
_ENGINE_EXTRAS = ("engine_data", "routed_experts")  # the other `extra_fields` are the front end's to fill


def read_request(request: Request, frontend: Frontend) -> tuple[RawInput, SamplingParams]:
    """Return what to submit for `request`, or raise an InvalidRequest that names a field."""
    refuse_unknown_fields(request)
    _refuse_unmet_values(request)
    prompt_length = prompt_length_of(request)
    prompt_ids = request["token_ids"][:prompt_length]
    earlier_output = request["token_ids"][prompt_length:]
    params = _read_params(request, frontend, num_earlier=len(earlier_output))

    structural_tag = section_of(request, "sampling_options.guided_decoding").get("structural_tag")
    if structural_tag and params.structured_outputs:
        raise InvalidRequest("`guided_decoding` has both a `structural_tag` and another grammar")
    has_grammar = bool(structural_tag or params.structured_outputs)
    has_thought = section_of(request, "extra_args").get("reasoning_ended")
    relay = Relay(
        earlier_output=earlier_output,
        structural_tag=structural_tag,
        may_think=bool(has_grammar and request.get("require_reasoning") and not has_thought),
        thinking_token_budget=section_of(request, "stop_conditions").get("max_thinking_tokens"),
    )
    if any(section_of(request, "multi_modal_data").values()):
        return _input_with_media(request, prompt_ids, relay), params
    return RawInput("", token_ids=prompt_ids, relay=relay), params


def stop_ids_of(request: Request) -> set[int]:
    """Return the tokens at which the front end ends an answer. It finds the stop strings by itself."""
    conditions = section_of(request, "stop_conditions")
    token_ids: set[int] = set()
    for name in ("stop_token_ids", "stop_token_ids_visible", "stop_token_ids_hidden"):
        token_ids.update(conditions.get(name) or ())
    if not conditions.get("ignore_eos"):
        token_ids.update(request.get("eos_token_ids") or ())
    return token_ids


def _refuse_unmet_values(request: Request) -> None:
    """Refuse the fields that are honoured only with the values that change nothing."""
    sampling = section_of(request, "sampling_options")
    if sampling.get("best_of") not in (None, sampling.get("n") or 1):
        raise InvalidRequest("`best_of` is supported only where it equals `n`")
    if sampling.get("length_penalty") not in (None, 1):
        raise InvalidRequest("`length_penalty` is not supported, since there is no beam search")
    backend = section_of(sampling, "guided_decoding").get("backend")
    if backend not in (None, "auto", "guidance", "llguidance"):
        raise InvalidRequest(f"`guided_decoding_backend` is {backend!r:.100}, but this worker has llguidance")
    for name in section_of(request, "extra_args.nvext").get("extra_fields") or ():
        if name in _ENGINE_EXTRAS:
            raise InvalidRequest(f"this worker has no `{name}` for `nvext.extra_fields`")


def _read_params(request: Request, frontend: Frontend, num_earlier: int) -> SamplingParams:
    values: dict[str, Any] = {}
    for path, names in _SAME_NAMES.items():
        section = section_of(request, path)
        values |= {name: section[name] for name in names.split() if section.get(name) is not None}
    values |= _lengths(request, frontend, num_earlier)
    values["stop_token_ids"] = sorted(stop_ids_of(request))
    if num_earlier:  # they came with the first token
        values.pop("prompt_logprobs", None)

    guide = section_of(request, "sampling_options.guided_decoding")
    grammar = {name: guide[name] for name in _GRAMMAR_FIELDS if guide.get(name) is not None}
    if grammar:
        values["structured_outputs"] = grammar

    routing = section_of(request, "routing")
    settings = frontend.supervisor.load.settings
    if routing.get("priority"):
        if settings.scheduling_policy != "priority":
            raise InvalidRequest("`priority` needs a worker with `--scheduling-policy priority`")
        values["priority"] = -routing["priority"]  # Dynamo serves a higher one sooner
    name = routing.get("lora_name") or request.get("model")
    if name and name not in served_names(settings):
        values["lora_name"] = name

    as_json = msgspec.json.encode(values | {"structural_tag": guide.get("structural_tag")})
    read_parameters(as_json, "sampling_options", settings.max_parameter_bytes, settings.max_parameter_depth)
    return parse_sampling_params(values)


def _lengths(request: Request, frontend: Frontend, num_earlier: int) -> dict[str, int]:
    """Return the limits on the whole output. The front end has taken the earlier tokens off its own."""
    conditions = section_of(request, "stop_conditions")
    min_tokens = conditions.get("min_tokens") or 0
    if min_tokens:
        min_tokens += num_earlier
    if conditions.get("max_tokens") is None:
        default = frontend.input_processor.defaults.max_tokens or frontend.core.context_length
        max_tokens = max(default, min_tokens)
    else:
        max_tokens = conditions["max_tokens"] + num_earlier
    if num_earlier and max_tokens <= num_earlier:
        raise InvalidRequest("the migrated request has had all its `max_tokens`")
    return {"min_tokens": min_tokens, "max_tokens": max_tokens}


def _input_with_media(request: Request, prompt_ids: list[int], relay: Relay) -> RawInput:
    """Start from the rendered text, as the engine's own chats do. Each family tokenises it in its own way."""
    text = section_of(request, "extra_args").get("formatted_prompt")
    if not text:
        raise InvalidRequest("`multi_modal_data` needs `extra_args.formatted_prompt`, the rendered chat")
    # For some families the router expands the placeholders itself, and then pads the result to whole blocks.
    routing = section_of(request, "mm_routing_info")
    expanded_ids = routing.get("routing_token_ids", [])[: routing.get("expanded_prompt_len") or None]
    return RawInput(
        text,
        images=_urls(request, "image_url"),
        audio=_urls(request, "audio_url"),
        videos=_urls(request, "video_url"),
        relay=relay._replace(routing_token_ids=expanded_ids or prompt_ids),
    )


def _urls(request: Request, kind: str) -> list[str]:
    urls = []
    for item in section_of(request, "multi_modal_data").get(kind) or ():
        if "Url" not in item:
            raise InvalidRequest(f"`multi_modal_data.{kind}` takes only URLs, not {list(item)!r:.100}")
        urls.append(item["Url"])
    return urls
