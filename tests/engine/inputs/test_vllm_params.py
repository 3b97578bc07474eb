"""Sampling parameters as vLLM's clients and NVIDIA's OpenAI front end send them."""

import json

import pytest

from despina import InvalidRequest
from despina.engine.inputs.sampling_params import parse_sampling_params

SCHEMA = '{"type": "object"}'
UNSET = dict.fromkeys(["regex", "choice", "grammar", "json_object", "whitespace_pattern", "structural_tag"])
UNSET |= {"disable_any_whitespace": False, "disable_additional_properties": False}
GUIDED = UNSET | {"json": SCHEMA, "backend": None, "backend_was_auto": False, "disable_fallback": False}
STRUCTURED = UNSET | {"json": SCHEMA, "_backend": None, "_backend_was_auto": False}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"logprobs": False, "best_of": 1, "n": 1}, {}),
        ({"logprobs": True, "top_logprobs": 3}, {"logprobs": 3}),
        ({"best_of": "2", "n": 2, "use_beam_search": False, "length_penalty": 1.0}, {"n": 2}),
        ({"detokenize": "True", "output_kind": 1, "truncate_prompt_tokens": None}, {}),
        ({"guided_decoding": json.dumps(GUIDED)}, {"structured_outputs": {"json": SCHEMA}}),
        ({"structured_outputs": json.dumps(STRUCTURED)}, {"structured_outputs": {"json": SCHEMA}}),
        (
            {"guided_choice": ["a"], "guided_decoding_backend": "xgrammar"},
            {"structured_outputs": {"choice": ["a"]}},
        ),
    ],
)
def test_what_they_mean(theirs, ours):
    assert parse_sampling_params(theirs) == parse_sampling_params(ours)


def test_one_refusal_names_all_bad_keys():
    bad = {"best_of": 3, "use_beam_search": True, "top_p": 2, "guided_regex": "a"}
    with pytest.raises(InvalidRequest) as raised:
        parse_sampling_params(bad | {"structured_outputs": {"regex": "a", "structural_tag": "{}"}})
    for name in ("best_of", "use_beam_search", "top_p", "guided_", "structural_tag"):
        assert f"`{name}`" in str(raised.value)
