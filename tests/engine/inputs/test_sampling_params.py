import json
import shutil

import pytest

from despina import InvalidRequest
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.inputs.generation_defaults import GenerationDefaults
from despina.engine.inputs.sampling_params import SamplingParams, parse_sampling_params
from despina.engine.models.registry import load_family

SAMPLES = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}


def test_strings_are_read_as_meant():
    values = {
        "temperature": "0.1",
        "max_tokens": "16",
        "ignore_eos": "false",
        "stop_token_ids": "[1, 2]",
        "n": "1",
    }
    expected = SamplingParams(temperature=0.1, max_tokens=16, stop_token_ids=[1, 2], stop="16", top_k=5)
    assert parse_sampling_params({**values, "stop": "16", "top_k": 5.0, "seed": None}) == expected
    assert parse_sampling_params({"stop": '["a", "b"]'}).stop_strings == ["a", "b"]
    for stop in ("null", "[DONE]", "true", '["', "[]"):
        assert parse_sampling_params({"stop": stop}).stop_strings == [stop]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("temperature", -1),
        ("temperature", "nan"),
        ("temperature", float("inf")),
        ("top_p", -0.1),
        ("top_k", 1.5),
        ("max_tokens", 0),
        ("max_tokens", True),
        ("logprobs", 21),
        ("seed", 2**63),
        ("stop", [7]),
        ("stop_token_ids", "[-1]"),
        ("ignore_eos", "perhaps"),
        ("n", 0),
        ("bad_words", [" "]),
        ("allowed_token_ids", []),
        ("logit_bias", {"a": 1}),
        ("logit_bias", {"1": "nan"}),
        ("repetition_detection", {"max_pattern_size": 3}),
        ("repetition_detection", {"min_pattern_size": 4, "max_pattern_size": 3, "min_count": 2}),
        ("repetition_detection", '{"max_size": 3}'),
    ],
)
def test_a_bad_value_is_named(key, value):
    with pytest.raises(InvalidRequest, match=f"`{key}` cannot be"):
        parse_sampling_params({key: value})


@pytest.fixture
def defaults(tiny, tmp_path):
    def load(generation_config, /, **settings):
        folder = shutil.copytree(tiny("llama"), tmp_path, dirs_exist_ok=True)
        (folder / "generation_config.json").unlink()
        if generation_config is not None:
            (folder / "generation_config.json").write_text(json.dumps(generation_config))
        settings = parse_settings({"model": str(folder), **settings})
        return GenerationDefaults(load_family(Checkpoint.open(settings)), settings, tokenizer_eos_id=7)

    return load


@pytest.mark.parametrize(
    ("config", "settings", "request_", "expected"),
    [
        ({}, {}, {}, (0, 1, 1)),
        ({"temperature": 0.6}, {}, {}, (0, 1, 1)),
        ({"temperature": 0.6}, {}, {"seed": 0}, (0.6, 1, 1)),
        ({}, {}, {"top_p": 0.5}, (1, 0.5, 1)),
        ({}, {}, {"temperature": 1e-30}, (0, 1, 1)),
        (SAMPLES, {}, {}, (0.6, 0.9, 1.1)),
        (SAMPLES, {}, {"temperature": 0, "repetition_penalty": 1}, (0, 0.9, 1)),
        (SAMPLES, {"generation_config": "vllm"}, {}, (1, 1, 1)),
        ({}, {"override_generation_config": {"temperature": 0.3}}, {}, (0.3, 1, 1)),
    ],
)
def test_defaults_come_from_the_generation_config(defaults, config, settings, request_, expected):
    sampling = defaults(config, **settings).sampling(parse_sampling_params(request_), spare_seed=5)
    assert (sampling.temperature, sampling.top_p, sampling.repetition_penalty) == expected
    assert sampling.seed == request_.get("seed", 5)


def test_the_end_tokens_are_the_generation_configs_and_the_tokenizers(defaults, oracle):
    assert defaults({"eos_token_id": [3, 4]}).end_token_ids == {3, 4, 7}
    assert defaults({"eos_token_id": 3}, generation_config="vllm").end_token_ids == {3, 7}
    assert defaults({}).end_token_ids == {7}
    assert defaults(None).end_token_ids == {oracle("llama").model.config.eos_token_id, 7}
