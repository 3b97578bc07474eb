"""The routes for vectors and scores. The real models' results are those that Triton's own clients get."""

import base64
import io
import json

import httpx
import numpy as np
import pypdf
import pypdfium2
import pytest
import torch

from despina.gateway.vectors import with_few_digits
from tests.support.image_retrievers import Retriever
from tests.support.media import image_part, picture, text_part, turn
from tests.support.pdfs import bytes_of, pdf_of
from tests.support.server import TIMEOUT, Call, add_model, wait_for
from tests.support.shared_servers import API_KEYS, SMALL_TEXT_BYTES
from tests.support.text_encoders import TinyEncoder

QUERY = "How many people live in Berlin?"
TEXTS = ["Cats sleep for much of the day.", "Berlin has 3.7 million inhabitants.", "", "Berlin is a city. 🙂"]
LONG = "The river runs past the old mill, and on to the sea. " * 60
EMBEDDINGS = "/v1/embeddings"
SMALLEST = {
    EMBEDDINGS: {"model": "minilm", "input": "a"},
    "/pooling": {"model": "minilm", "input": "a"},
    "/classify": {"model": "marco", "input": "a"},
    **{route: {"model": "marco", "text_1": "a", "text_2": "b"} for route in ("/score", "/v1/score")},
    **{f"{at}/rerank": {"model": "marco", "query": "a", "documents": ["b"]} for at in ("", "/v1", "/v2")},
    **{f"{at}/embed": {"model": "minilm", "texts": ["a"]} for at in ("/v1", "/v2")},
}
# Its config is as one that was stored whole before there were tensors for vectors and scores.
WITHOUT_TENSORS = """
from despina.backend import schema
from despina.model import TritonPythonModel

for name in ("vectors", "scores", "row_counts", "input_indices"):
    schema.OUTPUTS.pop(name, None)
"""


def pdf_with(num_pages):
    writer = pypdf.PdfWriter()
    for number in range(num_pages):
        writer.append(io.BytesIO(pdf_of(f"{number / 3} 0.2 0.7 rg {20 * number} 5 40 50 re f", (90, 70))))
    return bytes_of(writer)


def as_base64(file):
    return base64.b64encode(file).decode()


PDF = pdf_with(3)
PAGES = [page.render(scale=2).to_pil() for page in pypdfium2.PdfDocument(PDF)]
PDF_PART = {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{as_base64(PDF)}"}}
IMAGE = picture(50, 70)


@pytest.fixture(scope="module")
def http(server):
    headers = {"Authorization": f"Bearer {API_KEYS[0]}"}
    with httpx.Client(base_url=server.gateway_url, headers=headers, timeout=TIMEOUT) as client:
        yield client


@pytest.fixture(scope="module")
def clip(server, tmp_path_factory):
    """The model `clip`, whose results come as JSON."""
    reference = Retriever("clip", tmp_path_factory.mktemp("clip"))
    settings = {"model": reference.folder, "dtype": "float32"}
    add_model(server.repository, "clip", settings, "python", source=WITHOUT_TENSORS)
    server.client.load_model("clip")
    outputs = server.client.get_model_config("clip").config.output
    assert "vectors" not in [output.name for output in outputs]
    return reference


def post(http, route, **fields):
    return http.post(route, json=SMALLEST[route] | fields)


def ask(http, route, **fields):
    reply = post(http, route, **fields)
    assert reply.status_code == 200, reply.text
    return reply.json()


def column(entries, key):
    return [entry.get(key) for entry in entries]


def vectors(http, **fields):
    return column(ask(http, EMBEDDINGS, **fields)["data"], "embedding")


def from_triton(server, model, **request):
    (response,) = Call(server.grpc_url, model, {"embedding_request": json.dumps(request)}).rest(whole=True)
    return np.array(response.get("vectors") or response["scores"], np.float32)


def assert_close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def test_nine_digits_give_back_any_float32():
    bits = np.random.default_rng(0).integers(0, 2**32, 200_000, dtype=np.uint32)
    info = np.finfo(np.float32)
    edges = np.array([0, info.max, info.min, info.smallest_subnormal, 1, 0.1, 1000], np.float32)
    values = np.concatenate([bits.view(np.float32), edges])
    values = values[np.isfinite(values)]
    assert np.array_equal(with_few_digits(values).astype(np.float32), values)
    assert with_few_digits(np.array([-1 / 3, 0.5], np.float32)).tolist() == [-0.333333343, 0.5]


def test_a_list_is_embedded_in_one_call(server, http):
    def num_requests():
        return server.client.get_inference_statistics("minilm").model_stats[0].inference_stats.success.count

    before = num_requests()
    expected = from_triton(server, "minilm", input=TEXTS)
    reply = ask(http, EMBEDDINGS, input=TEXTS * 50)
    assert_close(column(reply["data"], "embedding"), np.tile(expected, (50, 1)))
    assert column(reply["data"], "index") == list(range(200)) and "page" not in reply["data"][0]
    wait_for(lambda: num_requests() >= before + 2)
    assert num_requests() == before + 2
    counts = [
        http.post("/tokenize", json={"model": "minilm", "prompt": text}).json()["count"] for text in TEXTS
    ]
    assert reply["usage"] == {"prompt_tokens": 50 * sum(counts), "total_tokens": 50 * sum(counts)}


@pytest.mark.parametrize(
    ("fields", "own"),
    [
        ({"dimensions": 16}, {"pooling_params": {"dimensions": 16}}),
        ({"use_activation": False}, {"pooling_params": {"use_activation": False}}),
        ({"normalize": False}, {"pooling_params": {"use_activation": False}}),
        ({"add_special_tokens": False}, None),
        ({"prompt": "query: "}, None),
        ({"truncate_prompt_tokens": 5}, None),
        ({"truncate_prompt_tokens": 5, "truncation_side": "left"}, None),
    ],
)
def test_an_option_reaches_the_model(server, http, fields, own):
    expected = from_triton(server, "minilm", input=[QUERY], **(own or fields))
    assert_close(vectors(http, input=QUERY, **fields), expected)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("float32", torch.float32),
        ("float16", torch.float16),
        ("bfloat16", torch.bfloat16),
        ("fp8_e4m3", torch.float8_e4m3fn),
        ("fp8_e5m2", torch.float8_e5m2),
    ],
)
@pytest.mark.parametrize("endianness", ["little", "big"])
def test_base64_holds_torchs_rounding_of_the_floats(http, name, dtype, endianness):
    expected = torch.tensor(vectors(http)).to(dtype).view(torch.uint8).reshape(-1, dtype.itemsize)
    if endianness == "big":
        expected = expected.flip(1)
    (written,) = vectors(http, encoding_format="base64", embed_dtype=name, endianness=endianness)
    assert base64.b64decode(written) == expected.numpy().tobytes()


def test_pooling_gives_a_row_for_each_token_in_every_format(server, http):
    texts = [QUERY, LONG[:900]] * 40  # which takes several calls
    expected = from_triton(
        server, "minilm", input=texts[:2], task="token_embed", pooling_params={"dimensions": 8}
    )
    fields = {"input": texts, "task": "token_embed", "dimensions": 8}
    reply = ask(http, "/pooling", **fields)
    listed = column(reply["data"], "data")
    assert_close(np.concatenate(listed), np.tile(expected, (40, 1)))
    assert reply["usage"]["prompt_tokens"] == 40 * len(expected)

    fields["input"] = texts[:2]
    for entry in ask(http, "/pooling", **fields, encoding_format="base64")["data"]:
        rows = np.frombuffer(base64.b64decode(entry["data"]), np.float32).reshape(entry["shape"])
        assert_close(rows, listed[entry["index"]])
    binary = post(http, "/pooling", **fields, encoding_format="bytes")
    for entry, rows in zip(json.loads(binary.headers["metadata"])["data"], listed[:2], strict=True):
        data = binary.content[entry["start"] : entry["end"]]
        assert_close(np.frombuffer(data, entry["embed_dtype"]).reshape(entry["shape"]), rows)
    bare = post(http, "/pooling", **fields, encoding_format="bytes_only")
    assert len(bare.content) == len(binary.content) and "metadata" not in bare.headers
    assert_close(column(ask(http, "/pooling")["data"], "data"), vectors(http))


def test_a_classifier_names_its_label(server, http, tmp_path):
    reference = TinyEncoder("bert pairs", tmp_path)
    texts = ["a", "zzzz", "the rain", "0123", "? ?", "Hello"]
    logits = [reference.model(**reference.tokenizer(text, return_tensors="pt")).logits[0] for text in texts]
    logits = torch.stack(logits)
    with server.serving("labels", tmp_path, {"dtype": "float32"}):
        data = ask(http, "/classify", model="labels", input=texts)["data"]
        raw = ask(http, "/classify", model="labels", input=texts, use_activation=False)["data"]
    assert_close(column(data, "probs"), logits.softmax(1))
    assert_close(column(raw, "probs"), logits)
    assert column(data, "label") == [f"LABEL_{index}" for index in logits.argmax(1)]
    assert column(data, "num_classes") == [3] * len(texts) and logits.argmax(1).any()


@pytest.mark.parametrize(
    "names", [("text_1", "text_2"), ("data_1", "data_2"), ("queries", "documents"), ("queries", "items")]
)
def test_score_takes_one_query_or_one_for_each_document(server, http, names):
    for queries in (QUERY, TEXTS[::-1]):
        reply = http.post(
            "/score", json={"model": "marco", **dict(zip(names, (queries, TEXTS), strict=True))}
        )
        expected = from_triton(server, "marco", query=queries, input=TEXTS)
        assert_close(column(reply.json()["data"], "score"), expected[:, 0])


@pytest.mark.parametrize("model", ["marco", "minilm"])
def test_rerank_sorts_documents_of_every_form(server, http, model):
    scores = from_triton(server, model, query=QUERY, input=TEXTS)[:, 0]
    parts = [text_part(TEXTS[3])]
    documents = [TEXTS[0], {"text": TEXTS[1], "id": 7}, TEXTS[2], {"content": parts}]
    results = ask(http, "/v1/rerank", model=model, query=QUERY, documents=documents)["results"]
    assert column(results, "index") == np.argsort(-scores).tolist()
    assert_close(column(results, "relevance_score"), np.sort(scores)[::-1])
    assert column(results[:2], "document") == [documents[1], {"multi_modal": parts}]

    fields = {"model": model, "query": QUERY, "documents": TEXTS, "top_n": 1, "return_documents": False}
    (best,) = ask(http, "/rerank", **fields)["results"]
    assert best.keys() == {"index", "relevance_score"} and best["index"] == 1


@pytest.mark.parametrize(
    ("route", "fields", "own"),
    [
        ("/v1/rerank", {"max_tokens_per_doc": 9, "max_tokens_per_query": 2}, None),
        (
            "/v1/rerank",
            {"truncate_prompt_tokens": 30, "max_tokens_per_doc": 0},
            {"truncate_prompt_tokens": 30},
        ),
        ("/v2/rerank", {}, {"truncate_prompt_tokens": -1}),
        ("/v2/rerank", {"instruction": "Find: "}, {"truncate_prompt_tokens": -1, "prompt": "Find: "}),
    ],
)
def test_a_long_document_is_cut_on_request(server, http, route, fields, own):
    (result,) = ask(http, route, query=QUERY, documents=[LONG], **fields)["results"]
    expected = from_triton(server, "marco", query=QUERY, input=[LONG], **(own or fields))
    assert_close([[result["relevance_score"]]], expected)


def test_a_pdf_gets_a_vector_for_each_page(http, clip):
    inputs = ["a cat", {"content": [PDF_PART]}, {"image": as_base64(IMAGE)}, {"pdf": as_base64(pdf_with(1))}]
    data = ask(http, EMBEDDINGS, model="clip", input=inputs)["data"]
    assert column(data, "index") == [0, 1, 1, 1, 2, 3]
    assert column(data, "page") == [None, 1, 2, 3, None, 1]
    expected = [clip.vector(given) for given in ("a cat", *PAGES, IMAGE, PAGES[0])]
    assert_close(column(data, "embedding"), torch.stack(expected))
    messages = [turn("user", IMAGE)]
    assert_close(vectors(http, model="clip", input=None, messages=messages), clip.vector(IMAGE)[None])


def test_a_pdf_is_ranked_by_its_best_page(http, clip):
    image = io.BytesIO()
    PAGES[1].save(image, "PNG")
    query = {"content": [image_part(image.getvalue())]}
    documents = [{"content": [image_part(IMAGE)]}, {"content": [PDF_PART]}]
    best, other = ask(http, "/rerank", model="clip", query=query, documents=documents)["results"]
    assert (best["index"], best["page"], "page" in other) == (1, 2, False)
    cosines = [1, clip.vector(IMAGE) @ clip.vector(PAGES[1])]
    assert_close(column([best, other], "relevance_score"), cosines)
    reply = post(http, "/v2/embed", model="clip", texts=None, images=[as_base64(PDF)])
    assert "`images[0]` has several pages" in reply.json()["error"]["message"]


def test_messages_are_embedded_as_their_prompt_is(http):
    def of(**fields):
        return vectors(http, **{"model": "chat", "input": None, **fields})

    chats = [[{"role": "user", "content": text}] for text in ("Why?", "How?")]
    options = {"chat_template_kwargs": {"end": "!"}}
    expected = of(input=["user: Why?!", "user: How?!"], add_special_tokens=False)
    for name in ("messages", "input"):
        assert_close(of(**{name: chats}, **options), expected)
        assert_close(of(**{name: chats[1]}, **options), expected[1:])


def test_a_list_over_the_models_limit_on_bytes_is_split(http):
    texts = [f"{number} " * (SMALL_TEXT_BYTES // 8) for number in range(9)]
    reply = ask(http, EMBEDDINGS, model="chat", input=texts)
    alone = [ask(http, EMBEDDINGS, model="chat", input=text) for text in texts]
    assert_close(column(reply["data"], "embedding"), [each["data"][0]["embedding"] for each in alone])
    assert reply["usage"]["prompt_tokens"] == sum(each["usage"]["prompt_tokens"] for each in alone)

    scores = ask(http, "/score", model="chat", text_1=texts[::-1], text_2=texts)["data"]
    rows = np.array(column(reply["data"], "embedding"))
    assert_close(column(scores, "score"), (rows * rows[::-1]).sum(1))
    error = post(http, EMBEDDINGS, model="chat", input=[*texts, [10**6]]).json()["error"]
    assert error["message"].startswith("`input[9]`: ") and "vocabulary" in error["message"]
    error = post(http, EMBEDDINGS, model="chat", input=[*texts, "a " * SMALL_TEXT_BYTES]).json()["error"]
    assert error["message"].startswith("`input[9]`: it has") and "`max_text_bytes`" in error["message"]


def test_an_embedder_is_listed_with_the_length_that_it_takes(http):
    assert http.get("/v1/models/minilm").json()["max_model_len"] == 256  # of its 512 positions


@pytest.mark.parametrize(
    ("route", "read"),
    [
        ("/pooling", lambda reply: reply["data"][0]["data"]),
        ("/rerank", lambda reply: reply["results"][0]["relevance_score"]),
        ("/v2/embed", lambda reply: reply["embeddings"]["float"][0]),
    ],
)
def test_an_adapter_is_named_as_the_model(http, route, read):
    by_name = read(ask(http, route, model="doll"))
    # The last digit depends on whether a query and its document share a step.
    assert by_name == pytest.approx(read(ask(http, route, model="chat", lora_name="doll")), abs=1e-5)
    assert by_name != pytest.approx(read(ask(http, route, model="chat")), abs=1e-3)


def test_the_unary_proxy_serves_vectors(server, http):
    server.load_proxy("minilm_http", "minilm")
    assert_close(vectors(http, model="minilm_http", input=TEXTS), vectors(http, input=TEXTS))


@pytest.mark.parametrize("route", SMALLEST)
def test_a_route_is_guarded_counted_and_logged(server, http, route):
    assert httpx.post(server.gateway_url + route, json=SMALLEST[route]).status_code == 401
    name = f"mine{route}"
    assert ask(http, route, request_id=name, user="ann", cache_salt="a")["id"].endswith(f"-{name}")
    wait_for(lambda: name in server.log)
    assert f'code="401",handler="{route}"' in http.get("/metrics").text
    for field, value, words in [
        ("priority", 1, "scheduling_policy"),
        ("top_k", 1, "`top_k` is not supported"),
    ]:
        assert words in post(http, route, **{field: value}).json()["error"]["message"]


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        (EMBEDDINGS, {"input": ["a", LONG]}, "`input[1]`: the prompt is too long"),
        (EMBEDDINGS, {"input": LONG}, "`input`: the prompt is too long"),
        (EMBEDDINGS, {"input": [["a"]]}, "`input[0]` is not valid"),
        (EMBEDDINGS, {"input": ["a", {}]}, "`input[1]` needs `text`"),
        (EMBEDDINGS, {"input": [{"content": [{"type": "audio_url"}]}]}, "at `input[0].content[0].type`"),
        (EMBEDDINGS, {"input": [{"image": as_base64(IMAGE)}]}, "`input[0]`: this model takes no `image`"),
        (EMBEDDINGS, {"input": None}, "`input` is required"),
        (EMBEDDINGS, {"messages": [turn("user", "a")]}, "only one of `input` and `messages`"),
        (EMBEDDINGS, {"input": None, "messages": ["a"]}, "`messages[0]` must be a list of messages"),
        (
            EMBEDDINGS,
            {"input": [turn("user", "a")], "chat_template_kwargs": 3},
            "`chat_template_kwargs` is not",
        ),
        (
            EMBEDDINGS,
            {"input": [[turn("user", "a")]] * 2048, "chat_template_kwargs": {"a": "a" * 2**16}},
            "counted once for each conversation",
        ),
        (EMBEDDINGS, {"add_generation_prompt": True}, "it is for `messages`"),
        (EMBEDDINGS, {"input_type": "poem"}, "`input_type` is 'poem'"),
        (EMBEDDINGS, {"prompt_name": "poem"}, "`prompt_name` is 'poem'"),
        (EMBEDDINGS, {"normalize": True, "use_activation": False}, "they differ"),
        (EMBEDDINGS, {"model": "marco"}, "It can classify"),
        ("/classify", {"model": "minilm"}, "It can embed"),
        ("/pooling", {"task": "plugin"}, "`task` is not valid"),
        ("/score", {"text_2": None}, "needs `queries` and `documents`, or"),
        ("/score", {"text_1": ["a", "b"]}, "`text_1` has 2 inputs"),
        ("/score", {"text_2": ["a", LONG]}, "`text_2[1]`: the prompt is too long"),
        ("/score", {"chat_template_kwargs": {"a": 1}}, "`chat_template_kwargs` is not valid"),
        ("/v1/rerank", {"documents": ["a", LONG]}, "`documents[1]`: the prompt is too long"),
        ("/v1/rerank", {"model": "minilm", "query": LONG}, "`query`: the prompt is too long"),
        ("/v1/rerank", {"documents": []}, "an empty `documents`"),
        ("/v1/rerank", {"documents": ["a"] * 2049}, "`documents` is over the limit of 2048"),
        ("/v1/rerank", {"documents": [{"title": "a"}]}, "`documents[0]` needs `text`"),
        ("/v1/rerank", {"documents": [{"text": "a"}], "rank_fields": ["b"]}, "none of the keys"),
        ("/v1/rerank", {"max_chunks_per_doc": 3}, "`max_chunks_per_doc` is not supported"),
        ("/v1/rerank", {"model": None}, "`model` is required, since"),
        ("/v2/embed", {"images": ["a"]}, "exactly one of"),
        ("/v2/embed", {"embedding_types": ["int8"]}, "`embedding_types` has `int8`"),
        ("/v2/embed", {"output_dimension": 999}, "`output_dimension` is 999"),
        ("/v2/embed", {"truncation_side": "left"}, "set `truncate`"),
        ("/v2/embed", {"max_tokens": 999}, "`max_tokens` is 999"),
        ("/v2/embed", {"texts": [LONG], "truncate": "NONE"}, "set `truncate` to END"),
        ("/v2/embed", {"texts": [QUERY], "truncate": "NONE", "max_tokens": 3}, "over `max_tokens`"),
    ],
)
def test_a_refusal_names_the_clients_field(http, route, fields, words):
    reply = post(http, route, **fields)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"], reply.text[:1000]


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/v1/chat/completions", {"messages": [turn("user", "Hello")]}),
        ("/v1/completions", {"prompt": "Hello", "stream": True}),
        ("/v1/responses", {"input": "Hello"}),
    ],
)
def test_an_encoder_that_is_asked_to_write_says_what_it_can_do(http, route, fields):
    reply = http.post(route, json={"model": "minilm", **fields})
    assert reply.status_code == 400 and EMBEDDINGS in reply.json()["error"]["message"]
