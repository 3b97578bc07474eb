"""Vectors and scores through a real Triton, with real weights, beside sentence-transformers."""

import json

import numpy as np
import pytest
import tritonclient.http as http
from tritonclient.grpc import InferRequestedOutput
from tritonclient.utils import InferenceServerException

from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from tests.support.clients import run_client
from tests.support.metrics import read_metrics
from tests.support.server import Call, wait_for
from tests.support.shared_servers import RETRIEVAL_MODELS

QUERY = "How many people live in Berlin?"
LONG = "The river runs past the old mill, and on to the sea. " * 60
TEXTS = [
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "a",
    "",
    "  Ünïcödé, 東京 and an emoji 🙂\r\non two lines\t",
    "A text may spell [SEP] or [CLS].",
    LONG[:900],
    LONG,  # which is past the limit of each model
]
ORACLE = """
import json, sys
from sentence_transformers import CrossEncoder, SentenceTransformer

folders, query, texts, long = map(json.loads, sys.argv[1:])
results = {}
for name in ("minilm", "e5"):
    model = SentenceTransformer(folders[name], device="cpu")
    results[name] = model.encode(texts).tolist()
results["cosines"] = model.similarity(model.encode([query]), model.encode(texts))[0].tolist()
marco = CrossEncoder(folders["marco"], device="cpu")
results["marco"] = marco.predict([(query, text) for text in texts]).tolist()
results["long pairs"] = marco.predict([(long, text) for text in texts]).tolist()
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def expected(server):
    """The server has fetched the files."""
    folders = {}
    for name, model in RETRIEVAL_MODELS.items():
        folders[name] = str(Checkpoint.open(parse_settings({"model": model})).folder)
    return run_client(ORACLE, *map(json.dumps, (folders, QUERY, TEXTS, LONG)), HF_HUB_OFFLINE="1")


def ask(server, model, outputs=None, **request):
    inputs = {"embedding_request": json.dumps(request), "return_num_input_tokens": True}
    (response,) = Call(server.grpc_url, model, inputs, outputs=outputs).rest(whole=True)
    return response


@pytest.mark.parametrize("model", ["minilm", "e5"])
def test_vectors_equal_those_of_sentence_transformers(server, expected, model):
    response = ask(server, model, input=TEXTS, truncate_prompt_tokens=-1)
    np.testing.assert_allclose(response["vectors"], expected[model], rtol=0, atol=1e-4)
    assert response["row_counts"] == [1] * len(TEXTS)
    assert response["input_indices"] == list(range(len(TEXTS)))
    token_counts = json.loads(response["text_output"][0])["token_counts"]
    assert token_counts[1:3] == [3, 2] and token_counts[-1] == {"minilm": 256, "e5": 512}[model]
    assert response["num_input_tokens"] == [sum(token_counts)]


def test_scores_equal_those_of_the_cross_encoder(server, expected):
    response = ask(server, "marco", query=QUERY, input=TEXTS, truncate_prompt_tokens=-1)
    np.testing.assert_allclose(np.ravel(response["scores"]), expected["marco"], rtol=0, atol=1e-3)
    response = ask(server, "marco", query=[LONG] * len(TEXTS), input=TEXTS, truncate_prompt_tokens=-1)
    np.testing.assert_allclose(np.ravel(response["scores"]), expected["long pairs"], rtol=0, atol=1e-3)


def test_an_embedder_scores_by_the_cosine(server, expected):
    response = ask(server, "e5", query=QUERY, input=TEXTS, truncate_prompt_tokens=-1)
    np.testing.assert_allclose(np.ravel(response["scores"]), expected["cosines"], rtol=0, atol=1e-4)


def test_the_tensors_are_fp32(server):
    outputs = server.client.get_model_metadata("minilm").outputs
    found = {output.name: (output.datatype, list(output.shape)) for output in outputs}
    assert found["vectors"] == found["scores"] == ("FP32", [-1, -1])


def test_the_vllm_backends_request_gets_json(server, expected):
    request = json.dumps({"input": TEXTS[0], "pooling_params": {}})
    (response,) = server.ask("minilm", text_input="", embedding_request=request)
    assert response.keys() == {"text_output"}
    np.testing.assert_allclose(json.loads(response["text_output"]), expected["minilm"][0], rtol=0, atol=1e-4)


def test_a_client_that_cannot_get_the_tensors_gets_them_as_json(server):
    whole = ask(server, "minilm", input=TEXTS[:2])
    response = ask(server, "minilm", [InferRequestedOutput("text_output")], input=TEXTS[:2])
    fields = json.loads(response["text_output"][0])
    for name in ("vectors", "row_counts", "input_indices"):
        np.testing.assert_allclose(fields[name], whole[name], atol=1e-6)


def test_http_clients_get_vectors(server, expected):
    request = json.dumps({"input": TEXTS[:2]})
    status, (response,) = server.post("minilm", "generate", {"embedding_request": request})
    assert status == 200
    np.testing.assert_allclose(response["vectors"], np.ravel(expected["minilm"][:2]), rtol=0, atol=1e-4)

    server.load_proxy("front", "minilm")
    tensor = http.InferInput("embedding_request", [1], "BYTES")
    tensor.set_data_from_numpy(np.array([request.encode()], np.object_))
    with http.InferenceServerClient(server.http_url) as client:
        vectors = client.infer("front", [tensor]).as_numpy("vectors")
    np.testing.assert_allclose(vectors, expected["minilm"][:2], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("model", "request_fields", "message"),
    [
        ("minilm", {"input": TEXTS}, r"`input\[6\]`: the prompt is too long: .* the limit is 256"),
        ("marco", {"query": QUERY, "input": TEXTS}, r"`input\[6\]`: the prompt is too long"),
        ("marco", {"input": "a"}, "does not have the task `embed`. It can classify .* and score"),
        ("marco", {"query": ["a", "b"], "input": ["c"] * 3}, "`query` has 2 inputs"),
        ("minilm", {"input": ["a"], "task": "classify"}, "does not have the task `classify`. It can embed"),
        ("minilm", {"input": [{"images": ["AAAA"]}]}, r"`input\[0\]`: .*takes no `image`"),
        ("minilm", {"input": ["a"] * 200_000}, "the results would take at least .* send fewer"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(server, model, request_fields, message):
    with pytest.raises(InferenceServerException, match=message):
        ask(server, model, **request_fields)


def test_an_encoder_that_is_asked_to_generate_says_what_it_can_do(server):
    with pytest.raises(InferenceServerException, match=r"does not generate text\. It can embed an input"):
        server.ask("minilm", text_input="Once upon a time")


def test_a_query_passes_a_long_list_and_a_cancelled_list_stops(server, expected):
    def num_open():
        metrics = read_metrics(server, "minilm")
        return metrics["vllm:num_requests_running"] + metrics["vllm:num_requests_waiting"]

    backlog = server.start("minilm", embedding_request=json.dumps({"input": [LONG[:900]] * 3000}))
    wait_for(lambda: num_open() > 100, 60)
    response = ask(server, "minilm", input=TEXTS[:1])
    np.testing.assert_allclose(response["vectors"], expected["minilm"][:1], rtol=0, atol=1e-4)
    assert backlog.is_drained
    backlog.cancel()
    wait_for(lambda: num_open() == 0, 30)
