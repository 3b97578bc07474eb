"""The shipped unary proxy, with `tritonclient.http` and `perf_analyzer`, before a tiny vision model."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.http as http
from tritonclient.utils import InferenceServerException

from tests.support.cases import SQUARE
from tests.support.perf_analyzer import perf_analyzer
from tests.support.server import EVERY_OUTPUT, TIMEOUT, wait_for

EIGHT = {"max_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def client(server):
    server.load_proxy("front", "roomy")
    with http.InferenceServerClient(server.http_url, concurrency=64, network_timeout=TIMEOUT) as client:
        yield client
    server.client.unload_model("front")
    wait_for(lambda: "successfully unloaded 'front'" in server.log, 30)


def tensors(**inputs):
    arrays = {
        name: np.array([value], bool if isinstance(value, bool) else object) for name, value in inputs.items()
    }
    return [
        http.InferInput(name, [1], "BOOL" if array.dtype == bool else "BYTES").set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


def outputs_of(result):
    arrays = {entry["name"]: result.as_numpy(entry["name"]) for entry in result.get_response()["outputs"]}
    return {
        name: [x.decode() if isinstance(x, bytes) else x for x in array.tolist()]
        for name, array in arrays.items()
    }


def test_it_has_the_same_tensors_and_is_not_decoupled(client):
    front, behind = map(client.get_model_config, ("front", "roomy"))
    assert (front["input"], front["output"]) == (behind["input"], behind["output"])
    assert not front.get("model_transaction_policy", {}).get("decoupled")
    with pytest.raises(InferenceServerException, match="decoupled"):
        client.infer("roomy", tensors(text_input="the"))


@pytest.mark.parametrize(
    "inputs",
    [
        {"text_input": "the café"},
        {"text_input": "what is this", "image": SQUARE, "exclude_input_in_output": True},
        {"text_input": "the", "exclude_input_in_output": False, "stream": False},
        {"messages": json.dumps([{"role": "user", "content": "the"}])},
    ],
    ids=["text", "image", "flags", "messages"],
)
def test_the_answer_is_that_of_the_model_behind(server, client, inputs):
    inputs = inputs | EVERY_OUTPUT | {"sampling_parameters": json.dumps(EIGHT | {"logprobs": 2})}
    (expected,) = server.ask("roomy", **inputs)
    found = {name: value for name, (value,) in outputs_of(client.infer("front", tensors(**inputs))).items()}
    for answer in (expected, found):  # the second one comes from the prefix cache, and rounds otherwise
        answer["logprobs"] = str([list(token) for token in json.loads(answer["logprobs"])])
    assert found == pytest.approx(expected, abs=1e-3) and found["num_output_tokens"] == 8


def test_request_parameters_and_the_choice_of_outputs_are_honoured(client):
    result = client.infer(
        "front",
        tensors(text_input="the", stream=True, **EVERY_OUTPUT),
        outputs=[http.InferRequestedOutput("num_output_tokens")],
        parameters={"max_tokens": 5, "ignore_eos": True, "temperature": "0.5"},
    )
    assert outputs_of(result) == {"num_output_tokens": [5]}


def test_choices_embeddings_and_queries_pass_through(server, client):
    sampled = {"text_input": "the", "sampling_parameters": json.dumps(EIGHT | {"n": 3, "seed": 0})}
    query = {"text_input": "the", "tokenizer_request": "{}"}
    for inputs in (sampled, {"embedding_request": '{"input": "the"}'}, query):
        assert [outputs_of(client.infer("front", tensors(**inputs)))] == server.start("roomy", **inputs).rest(
            whole=True
        )


def test_a_refusal_keeps_its_words_and_its_status(client):
    with pytest.raises(InferenceServerException, match=r"Error generating stream: image 0") as caught:
        client.infer("front", tensors(text_input="the", image=b"no image"))
    assert caught.value.status() == "400"


def test_an_output_that_would_be_lost_is_refused_as_by_the_model(client):
    only_text = [http.InferRequestedOutput("text_output")]
    with pytest.raises(InferenceServerException, match="needs the output `prompt_logprobs`"):
        client.infer("front", tensors(text_input="the"), outputs=only_text, parameters={"prompt_logprobs": 1})


def test_many_short_answers_pass_beside_long_ones(server, client):
    """This mix meets both races of BLS that `despina.backend.bls` steers round."""
    lengths = ([300] + [1, 2, 3] * 20) * 10

    def length_found(length):
        inputs = tensors(text_input="the", **EVERY_OUTPUT)
        with http.InferenceServerClient(server.http_url, network_timeout=TIMEOUT) as own:  # one to a thread
            result = own.infer("front", inputs, parameters=EIGHT | {"max_tokens": length})
        return outputs_of(result)["num_output_tokens"][0]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(length_found, lengths)) == lengths


def test_a_wrong_target_is_named(server, client):
    with pytest.raises(InferenceServerException, match="name the streaming model in config"):
        server.load_proxy("circular", "circular")
    server.load_proxy("astray", "absent")
    with pytest.raises(InferenceServerException, match="absent"):
        client.infer("astray", tensors(text_input="the"))
    server.client.unload_model("astray")


def test_perf_analyzer_over_http(server, client, tmp_path):
    flags = ["-m", "front", "-u", server.http_url, "-i", "http", "--concurrency-range", "2"]
    for answer in perf_analyzer("image", flags, tmp_path):
        assert len(answer) > 8


def test_long_answers_hold_up_no_other_caller_and_end_with_the_engine(server, client):
    """More of them than Triton has threads for BLS, and too long to end by themselves.

    Last, so that no test waits for the restart.
    """

    def count(model):
        return int(client.get_inference_statistics(model)["model_stats"][0]["execution_count"])

    before = count("roomy")
    inputs, endless = tensors(text_input="the"), EIGHT | {"max_tokens": 90_000}
    slow = [client.async_infer("front", inputs, parameters=endless) for _ in range(40)]
    try:
        wait_for(lambda: count("roomy") == before + 40)
        client.infer("front", inputs, parameters=EIGHT)
        assert not any(call._greenlet.ready() for call in slow)  # tritonclient has no public way to ask
    finally:
        (engine,) = server.engine_processes()
        engine.kill()
    for call in slow:
        with pytest.raises(InferenceServerException, match="Model is unavailable"):
            call.get_result()
