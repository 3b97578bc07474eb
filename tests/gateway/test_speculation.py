"""Speculative decoding with real weights, through Triton and OpenAI's client."""

import openai
import pytest

from tests.support.harness import SMALL
from tests.support.metrics import parameter, read_metrics
from tests.support.real_models import SMOLLM2
from tests.support.server import wait_for

COPY = "Repeat this list three times: red fox, blue whale, green frog, grey wolf, brown bear."
PLAIN = "plain"
MODELS = [PLAIN, "fast"]


@pytest.fixture(scope="module")
def served(server):
    settings = SMALL | {"speculative_config": {"method": "ngram", "num_speculative_tokens": 5}}
    without = SMALL | {"speculative_config": {"num_speculative_tokens": 0}}
    with (
        server.serving(PLAIN, SMOLLM2, without, config=parameter("REPORT_CUSTOM_METRICS")),
        server.serving("fast", SMOLLM2, settings, config=parameter("REPORT_CUSTOM_METRICS")),
        openai.OpenAI(base_url=server.openai_url, api_key="unused", max_retries=5) as client,
    ):
        yield server, client
    wait_for(lambda: not any(map(server.client.is_model_ready, MODELS)))


def ask(client, model, text, **options):
    messages = [{"role": "user", "content": text}]
    reply = client.chat.completions.create(model=model, messages=messages, logprobs=True, **options)
    (choice,), tokens = reply.choices, reply.choices[0].logprobs.content
    counts = reply.usage.prompt_tokens, reply.usage.completion_tokens
    return choice.message.content, choice.finish_reason, counts, [one.token for one in tokens]


def counts(server, model):
    metrics = read_metrics(server, model)
    names = ("generation_tokens", "spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens")
    return [metrics[f"vllm:{name}_total"] for name in names]


def test_answers_and_metrics_are_as_without_it(served):
    server, client = served
    schema = {
        "type": "object",
        "properties": {"name_of_the_first_animal": {"enum": ["red fox", "grey wolf"]}},
    }
    schema |= {"required": [*schema["properties"]], "additionalProperties": False}
    for options in (
        {"temperature": 0},
        {"temperature": 0, "stop": ["ey wo"]},
        {"temperature": 0.7, "seed": 3, "presence_penalty": 0.2},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "animal", "schema": schema}}},
    ):
        plain, fast = (ask(client, model, COPY, max_tokens=45, **options) for model in MODELS)
        assert plain == fast
    wait_for(lambda: counts(server, "fast")[2] > 0, 20)
    wait_for(lambda: counts(server, "fast")[0] == counts(server, PLAIN)[0], 20)
    assert counts(server, "fast")[1] >= counts(server, "fast")[2] and counts(server, PLAIN)[1:] == [0, 0]


def test_a_prediction_is_proposed(served):
    (server, client), options = served, {"temperature": 0, "max_tokens": 50}
    expected, before = ask(client, PLAIN, "Why is the sky blue?", **options), counts(server, "fast")[2]
    parts = [
        {"type": "text", "text": text} for text in (expected[0][:90], " so <|im_end|> ", expected[0][90:])
    ]
    for model in MODELS:
        prediction = {"type": "content", "content": parts}
        assert ask(client, model, "Why is the sky blue?", prediction=prediction, **options) == expected
    wait_for(lambda: counts(server, "fast")[2] > before + 20, 20)
