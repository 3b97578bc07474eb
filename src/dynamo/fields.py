"""What becomes of each field of Dynamo's `PreprocessedRequest`. One that is not listed here is refused."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from despina.errors import InvalidRequest


class _Section(NamedTuple):
    """The fields of one object in a request."""

    read: str = ""  # these are honoured
    elsewhere: str = ""  # the front end or the router acts on these, and they ask nothing of an engine


# By the path of the object. The names are separated by spaces.
_SECTIONS = {
    "": _Section(
        read="model token_ids multi_modal_data mm_routing_info mm_processor_kwargs stop_conditions "
        "sampling_options output_options eos_token_ids routing prefill_result migration_link extra_args "
        "require_reasoning _HEALTH_CHECK",
        # The last two name entries of a cache of media. Ours goes by a file's content, within its tenant.
        elsewhere="mdc_sum annotations router router_config_override agent_context request_timestamp_ms "
        "multi_modal_uuids image_cache_scope",
    ),
    "multi_modal_data": _Section(read="image_url audio_url video_url"),
    "stop_conditions": _Section(
        read="max_tokens min_tokens ignore_eos stop_token_ids stop_token_ids_visible stop_token_ids_hidden "
        "max_thinking_tokens",
        elsewhere="stop",
    ),
    "sampling_options": _Section(
        read="n best_of temperature top_p top_k min_p seed presence_penalty frequency_penalty "
        "repetition_penalty length_penalty guided_decoding",
        elsewhere="include_stop_str_in_output",
    ),
    "sampling_options.guided_decoding": _Section(
        read="json regex choice grammar structural_tag whitespace_pattern backend"
    ),
    "output_options": _Section(
        read="logprobs prompt_logprobs return_tokens_as_token_ids",
        elsewhere="skip_special_tokens formatted_prompt no_stop_trim",
    ),
    "routing": _Section(
        read="lora_name cache_salt priority",
        elsewhere="backend_instance_id prefill_worker_id decode_worker_id dp_rank prefill_dp_rank "
        "expected_output_tokens priority_jump strict_priority allowed_worker_ids routing_constraints",
    ),
    "extra_args": _Section(
        read="formatted_prompt sampling_options nvext reasoning_ended mm_hashes",
        # The front end has made the prompt from these.
        elsewhere="messages reasoning_parser_kwargs",
    ),
    "extra_args.sampling_options": _Section(
        read="allowed_token_ids logit_bias skip_reading_prefix_cache", elsewhere="detokenize"
    ),
    "extra_args.nvext": _Section(read="cache_salt extra_fields", elsewhere="token_in"),
}
_KNOWN = {path: {*section.read.split(), *section.elsewhere.split()} for path, section in _SECTIONS.items()}


def _is_set(value: Any) -> bool:
    """Return whether `value` asks for anything. A zero does."""
    return value is not False and value not in (None, "", [], {})


def section_of(request: Mapping[str, Any], path: str) -> Mapping[str, Any]:
    """Return the object at the dotted `path` in `request`, which is empty if there is none."""
    section = request
    for name in filter(None, path.split(".")):
        section = section.get(name) or {}
        if not isinstance(section, Mapping):
            raise InvalidRequest(f"`{path}` must be an object")
    return section


def refuse_unknown_fields(request: Mapping[str, Any]) -> None:
    """Name all the fields of `request` that are set, and that nothing would act on."""
    unknown = []
    for path, known in _KNOWN.items():
        for name, value in section_of(request, path).items():
            if name not in known and _is_set(value):
                unknown.append(f"{path}.{name}".lstrip("."))
    if unknown:
        names = ", ".join(f"`{name}`" for name in unknown)
        raise InvalidRequest(f"this worker does not support {names:.1000}")
