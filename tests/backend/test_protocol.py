"""The contract with clients, through the real server, on a tiny vision model."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from tritonclient.grpc import InferRequestedOutput
from tritonclient.utils import InferenceServerException

from despina.engine.outputs.declarations import OUTPUTS
from despina.wire_parameters import PROXY_PARAMETER
from tests.support.cases import CASES, SQUARE
from tests.support.media import SPEECH
from tests.support.server import EVERY_OUTPUT, Call, assert_responses_match, text_of

MODEL = "tiny"
EIGHT = {"max_tokens": 8, "ignore_eos": True}


def test_a_bare_config_is_completed(server):
    config = server.client.get_model_config(MODEL, as_json=True)["config"]
    assert config["model_transaction_policy"] == {"decoupled": True}
    assert config.get("max_batch_size", 0) == 0
    inputs = {tensor.pop("name"): tensor for tensor in config["input"]}
    assert all(tensor["optional"] for tensor in inputs.values())
    assert (
        inputs["image"] == inputs["audio"] == {"data_type": "TYPE_STRING", "dims": ["-1"], "optional": True}
    )
    assert inputs.keys() >= {
        "text_input",
        "stream",
        "sampling_parameters",
        "exclude_input_in_output",
        *EVERY_OUTPUT,
    }
    assert {tensor["name"]: (tensor["data_type"], *tensor["dims"]) for tensor in config["output"]} == {
        "text_output": ("TYPE_STRING", "-1"),
        "finish_reason": ("TYPE_STRING", "-1"),
        "cumulative_logprob": ("TYPE_FP32", "-1"),
        "logprobs": ("TYPE_STRING", "-1"),
        "num_input_tokens": ("TYPE_UINT32", "1"),
        "num_output_tokens": ("TYPE_UINT32", "-1"),
        "num_cached_tokens": ("TYPE_UINT32", "1"),
        "segments": ("TYPE_STRING", "-1"),
        "audio_seconds": ("TYPE_FP32", "1"),
        "reasoning": ("TYPE_STRING", "-1"),
        "tool_calls": ("TYPE_STRING", "-1"),
        "tool_call_deltas": ("TYPE_STRING", "-1"),
        "stop_string": ("TYPE_STRING", "-1"),
        "input_token_ids": ("TYPE_STRING", "1"),
        "output_token_ids": ("TYPE_STRING", "-1"),
        "prompt_logprobs": ("TYPE_STRING", "1"),
        "vectors": ("TYPE_FP32", "-1", "-1"),
        "scores": ("TYPE_FP32", "-1", "-1"),
        "row_counts": ("TYPE_UINT32", "-1"),
        "input_indices": ("TYPE_UINT32", "-1"),
    }


def test_concurrent_requests_on_every_route_match_transformers(server, oracle):
    work = [(route, case) for route in ("grpc", "generate", "generate_stream") for case in CASES["idefics3"]]
    with ThreadPoolExecutor(len(work)) as pool:
        answers = list(pool.map(lambda job: server.ask_by(job[0], MODEL, job[1], **EIGHT), work))
    for (_, case), responses in zip(work, answers, strict=True):
        assert_responses_match(responses, oracle("idefics3").answer(case, 8))


def test_streamed_pieces_join_to_the_whole_answer(server):
    request = {
        "text_input": "the",
        "sampling": {"max_tokens": 200, "ignore_eos": True, "logprobs": 0},
        **EVERY_OUTPUT,
    }
    deltas = server.ask(MODEL, stream=True, **request)
    (whole,) = server.ask(MODEL, exclude_input_in_output=True, **request)
    assert len(deltas) > 1 and text_of(deltas) == whole["text_output"]
    assert [delta["finish_reason"] for delta in deltas] == ["None"] * (len(deltas) - 1) + ["length"]
    assert min(delta["num_output_tokens"] for delta in deltas) >= 1
    assert sum(delta["num_output_tokens"] for delta in deltas) == whole["num_output_tokens"] == 200
    total = 0
    for delta in deltas:
        total += sum(entry["logprob"] for step in json.loads(delta["logprobs"]) for entry in step.values())
        assert delta["cumulative_logprob"] == pytest.approx(total, rel=1e-5)


def test_the_input_is_echoed_as_sent_unless_excluded(server):
    request = {"text_input": "Ünï?", "image": [SQUARE], "sampling": EIGHT}
    answer = text_of(server.ask(MODEL, exclude_input_in_output=True, **request))
    assert text_of(server.ask(MODEL, **request)) == "Ünï?" + answer
    assert text_of(server.ask(MODEL, exclude_input_in_output=False, **request)) == "Ünï?" + answer


@pytest.mark.parametrize("name", [name for name, output in OUTPUTS.items() if output.has_switch])
def test_each_return_input_adds_just_its_output(server, name):
    flags = dict.fromkeys(EVERY_OUTPUT, False) | {f"return_{name}": True}
    for response in server.ask(MODEL, text_input="the", stream=True, sampling=EIGHT, **flags):
        assert response.keys() == {"text_output", name}


def test_a_client_that_chooses_its_outputs_gets_just_those(server):
    inputs = {"text_input": "the", **EVERY_OUTPUT}
    call = Call(server.grpc_url, MODEL, inputs, EIGHT, outputs=[InferRequestedOutput("finish_reason")])
    assert call.rest() == [{"finish_reason": "length"}]


def test_the_front_models_streams_come_in_two_responses_at_most(server):
    inputs = {"text_input": "the", "stream": True, **EVERY_OUTPUT}
    parameters = EIGHT | {"max_tokens": 400, "temperature": "0"}
    deltas = Call(server.grpc_url, MODEL, inputs, parameters | {PROXY_PARAMETER: True}).rest()
    assert len(deltas) <= 2 and sum(delta["num_output_tokens"] for delta in deltas) == 400
    assert text_of(deltas) == text_of(server.ask(MODEL, parameters=parameters, **inputs))


def test_logprobs_are_null_unless_asked_for_but_their_sum_is_real(server):
    (plain,) = server.ask(MODEL, text_input="the", sampling=EIGHT, **EVERY_OUTPUT)
    (asked,) = server.ask(MODEL, text_input="the", sampling=EIGHT | {"logprobs": 2}, **EVERY_OUTPUT)
    assert plain["logprobs"] == "null"
    assert plain["cumulative_logprob"] == pytest.approx(asked["cumulative_logprob"], abs=1e-3)
    step = json.loads(asked["logprobs"])[0]
    assert [entry["rank"] for entry in step.values()] == [1, 2]
    assert all(entry.keys() == {"logprob", "rank", "decoded_token"} for entry in step.values())


def test_parameters_come_from_the_tensor_or_else_from_the_request(server):
    def count(**request):
        return server.ask(MODEL, text_input="the", return_num_output_tokens=True, **request)[0][
            "num_output_tokens"
        ]

    parameters = {"max_tokens": "3", "ignore_eos": "true"}
    assert count(parameters=parameters) == 3
    assert count(parameters=parameters, sampling=EIGHT) == 8
    assert count(sampling={"ignore_eos": True}) == 16
    body = {
        "text_input": "the",
        "return_num_output_tokens": True,
        "parameters": {"stream": False, "temperature": 0, **EIGHT},
    }
    assert server.post(MODEL, "generate", body)[1][0]["num_output_tokens"] == 8


def test_each_spelling_of_an_image_gives_the_same_answer(server):
    encoded = base64.b64encode(SQUARE)
    spellings = [SQUARE, encoded, b"data:image/png;base64," + encoded]
    assert len({text_of(server.ask(MODEL, image=[image], sampling=EIGHT)) for image in spellings}) == 1


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (
            {"text_input": "a", "stream": True, "exclude_input_in_output": False},
            "^Error generating stream: When streaming, `exclude_input_in_output` = False is not allowed.$",
        ),
        ({"stream": True}, "the prompt is empty"),
        ({"text_input": b"\xff"}, "`text_input` is not valid UTF-8"),
        ({"text_input": "a", "sampling_parameters": "{"}, "not valid JSON"),
        ({"text_input": "a", "sampling_parameters": "[]"}, "must be a JSON object"),
        ({"text_input": "a", "sampling": {"temprature": 1}}, "did you mean `temperature`"),
        ({"text_input": "a", "sampling": {"\ud800": 1}}, "unknown key"),
        ({"text_input": "a", "image": [SQUARE, SQUARE[:80]]}, "image 1: the image cannot be decoded"),
        ({"text_input": "<image><image>", "image": [SQUARE]}, "2 <image> placeholders, but `image` has 1"),
        ({"text_input": "a", "audio": [SPEECH]}, "takes no `audio` input"),
        ({"text_input": "a", "sampling": {"lora_name": "doll"}}, r"^LoRA feature is not enabled\.$"),
    ],
)
def test_bad_input_is_refused_with_its_cause_and_harms_no_other_request(server, oracle, inputs, message):
    case = CASES["idefics3"][3]
    other = server.start(MODEL, text_input=case.text, sampling=EIGHT | {"logprobs": 1}, **EVERY_OUTPUT)
    with pytest.raises(InferenceServerException, match=message):
        server.ask(MODEL, **inputs)
    assert_responses_match(other.rest(), oracle("idefics3").answer(case, 8))


@pytest.mark.parametrize("route", ["generate", "generate_stream"])
def test_bad_input_has_http_status_400(server, route):
    status, (response,) = server.post(MODEL, route, {"text_input": "a", "image": "bm90IGFuIGltYWdl"})
    assert status == 400 and "image 0: this is not an image" in response["error"]


def test_a_user_cannot_confirm_a_guess_at_anothers_turn(server):
    def num_cached(user, text):
        messages = json.dumps([{"role": "user", "content": text}])
        sampling = {"user": user, "max_tokens": 1}
        (response,) = server.ask(MODEL, messages=messages, sampling=sampling, return_num_cached_tokens=True)
        return response["num_cached_tokens"]

    secret = "My account's password is Zebra 4711, and nobody else may know it."
    num_cached("alice", secret)
    assert num_cached("bob", secret) == num_cached("carol", secret[::-1]) < num_cached("alice", secret)


def test_a_salt_or_user_among_the_triton_parameters_counts_beside_sampling_parameters(server):
    def num_cached(parameters):
        text = "My other account's password is Tiger 1147, and nobody else may know that one either."
        (response,) = server.ask(
            MODEL,
            text_input=text,
            parameters=parameters,
            sampling={"max_tokens": 1},
            return_num_cached_tokens=True,
        )
        return response["num_cached_tokens"]

    scopes = [{"cache_salt": "a"}, {"cache_salt": "b"}, {"user": 7}, {"unrelated": "a"}]
    assert [num_cached(scope) for scope in scopes] == [0, 0, 0, 0]
    assert all(num_cached(scope) for scope in scopes)


def test_an_embeddings_cache_is_private_to_its_salt_and_user(server):
    def num_cached(**sampling):
        request = json.dumps({"input": list(range(40, 80))})
        (response,) = server.ask(
            MODEL, embedding_request=request, sampling=sampling, return_num_cached_tokens=True
        )
        return response["num_cached_tokens"]

    scopes = [{"user": "alice"}, {"user": "bob"}, {}, {"cache_salt": "alice"}]
    assert [num_cached(**scope) for scope in scopes] == [0, 0, 0, 0]
    assert [num_cached(**scope) for scope in scopes] == [32, 32, 32, 32]


def test_a_salt_that_a_tokenizer_request_would_not_read_is_refused(server):
    with pytest.raises(InferenceServerException, match="`cache_salt` belongs in the `parameters`"):
        server.ask(MODEL, tokenizer_request='{"prompt": "a"}', sampling={"cache_salt": "a"})
