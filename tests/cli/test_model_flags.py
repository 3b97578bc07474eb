"""Words that argparse would misread by itself."""

import shlex

import pytest

from despina.cli.model_flags import read_model_flags


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("--served-model-name=a b", {"served_model_name": ["a", "b"]}),
        ("--hf-overrides.bias -1e-5", {"hf_overrides": {"bias": -1e-5}}),
        ("--pooler-config.pooling_type MEAN", {"pooler_config": {"pooling_type": "MEAN"}}),
        (
            """--convert classify --override-pooler-config '{"softmax": false}'""",
            {"convert": "classify", "override_pooler_config": '{"softmax": false}'},
        ),
        ("--chat-template '--- {{ text }}'", {"chat_template": "--- {{ text }}"}),
        ("--chat-template ' {{ text }}'", {"chat_template": " {{ text }}"}),
    ],
)
def test_a_flag_gets_every_value_after_it(line, settings):
    assert read_model_flags(shlex.split(f"m {line}")) == ({"model": "m", **settings}, [])


def test_tritons_words_stay_whole_and_in_order():
    words = ["--log-file=a b", "--log-verbose", "1", "-quiet"]
    assert read_model_flags(["m", "-q", "int8", *words]) == ({"model": "m", "quantization": "int8"}, words)
