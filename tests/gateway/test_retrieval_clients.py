"""LangChain's embeddings and Cohere's client, unchanged, where they can reach only the gateway."""

import base64
import json
import shutil

import httpx
import numpy as np
import openai
import pytest

from tests.support.clients import CL100K_BASE, run_isolated_client
from tests.support.server import TIMEOUT, gateway_alone
from tests.support.shared_servers import API_KEYS, with_tiktoken_cache

QUERY = "How many people live in Berlin?"
TEXTS = [
    "Cats sleep all day.",
    "Berlin has 3.7 million inhabitants.",
    "",
    "<|endoftext|>",
    "a",
    "Ünï, 東京 🙂\r\n  def f(): pass",
]
LONG = "The river runs past the old mill, and on to the sea. " * 60
REMEDY = "check_embedding_ctx_length=False"
CLIENTS = """
import asyncio, json, shutil, sys
import cohere, openai
from langchain_openai import OpenAIEmbeddings

url, key, vocabulary, servers_cache, query, texts, long = json.loads(sys.argv[1])
results = {}

def embeddings(model="minilm", **options):
    return OpenAIEmbeddings(base_url=f"{url}/v1", api_key=key, model=model, **options)

def refusal(call):
    try:
        call()
    except (openai.BadRequestError, cohere.BadRequestError) as error:
        return str(error)

results["no vocabulary"] = [
    refusal(lambda: embeddings(model).embed_documents(given))
    for model, given in [("minilm", texts), ("minilm", ["a"]), ("chat", texts)]
]
results["as text"] = embeddings(check_embedding_ctx_length=False).embed_documents(texts)
shutil.copy(vocabulary, servers_cache)
results["documents"] = embeddings().embed_documents(texts)
results["queries"] = [embeddings().embed_query(text) for text in texts]
results["async"] = asyncio.run(embeddings().aembed_documents(texts))
results["floats"] = embeddings(model_kwargs={"encoding_format": "float"}).embed_documents(texts)
special = {"extra_body": {"add_special_tokens": True}}
results["special"] = embeddings(model_kwargs=special).embed_documents(texts)
results["decoder"] = embeddings("chat").embed_documents([query])
results["other ids"] = refusal(lambda: embeddings(tiktoken_model_name="gpt-4o").embed_documents(texts))
results["too long"] = refusal(lambda: embeddings().embed_query(long))
results["cut"] = embeddings(model_kwargs={"extra_body": {"truncate_prompt_tokens": -1}}).embed_query(long)
results["chunks"] = embeddings(embedding_ctx_length=140).embed_query(long.strip())

first, second = (kind(api_key=key, base_url=url) for kind in (cohere.Client, cohere.ClientV2))
titled = [{"title": text, "text": "nothing"} for text in texts]
replies = {
    "v1 rerank": first.rerank(model="marco", query=query, documents=texts, top_n=2, return_documents=True),
    "v1 fields": first.rerank(model="marco", query=query, documents=titled, top_n=2, rank_fields=["title"]),
    "v2 rerank": second.rerank(model="marco", query=query, documents=[*texts, long], top_n=2),
    "v1 embed": first.embed(model="minilm", texts=texts * 20, input_type="search_document"),
    "v2 embed": second.embed(
        model="minilm",
        texts=[*texts, long],
        input_type="classification",
        embedding_types=["float", "base64", "binary", "ubinary"],
    ),
    "v2 inputs": second.embed(
        model="minilm", inputs=[{"content": [{"type": "text", "text": query}]}], input_type="search_query"
    ),
}
results |= {name: json.loads(reply.json()) for name, reply in replies.items()}
results["v2 refusal"] = refusal(lambda: second.rerank(model="marco", query=query, documents=[]))
print(json.dumps(results))
"""
KEYWORDS = ["train station", "water"]  # whose ids both tokenizers give back
QUERIES = """
import json, sys
import openai
from langchain_openai import OpenAIEmbeddings

url, key, queries = json.loads(sys.argv[1])

def answer(query):
    try:
        return OpenAIEmbeddings(base_url=url, api_key=key, model="minilm").embed_query(query)
    except openai.BadRequestError as error:
        return str(error)

print(json.dumps([answer(query) for query in queries]))
"""


@pytest.fixture(scope="module")
def results(server, tmp_path_factory):
    """What the clients got. The gateway has OpenAI's vocabulary from then on."""
    clients_cache = tmp_path_factory.mktemp("tiktoken")
    shutil.copytree(CL100K_BASE.parent, clients_cache, dirs_exist_ok=True)
    arguments = [server.gateway_url, API_KEYS[0], CL100K_BASE, server.tiktoken_cache, QUERY, TEXTS, LONG]
    return run_isolated_client(
        CLIENTS,
        server.openai_port,
        json.dumps(arguments, default=str),
        TIKTOKEN_CACHE_DIR=str(clients_cache),
        LANGSMITH_TRACING="false",
    )


@pytest.fixture(scope="module")
def ask(server):
    headers = {"Authorization": f"Bearer {API_KEYS[0]}"}
    with httpx.Client(base_url=server.gateway_url, headers=headers, timeout=TIMEOUT) as client:
        yield lambda route, **fields: client.post(route, json=fields).raise_for_status().json()


def vectors(ask, inputs, model="minilm"):
    data = ask("/v1/embeddings", model=model, input=inputs, truncate_prompt_tokens=-1)["data"]
    return np.array([entry["embedding"] for entry in data])


def assert_close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["documents", "queries", "async", "floats", "special", "as text"])
def test_langchain_gets_the_vectors_of_its_texts(results, ask, name):
    assert_close(results[name], vectors(ask, TEXTS))


def test_langchain_gets_a_decoders_vectors(results, ask):
    assert_close(results["decoder"], vectors(ask, [QUERY], "chat"))


def test_without_the_vocabulary_langchain_is_told_what_to_set(results):
    for message in results["no vocabulary"]:
        assert REMEDY in message and "TIKTOKEN_CACHE_DIR" in message


def test_ids_of_a_third_vocabulary_are_refused(results):
    assert "lack this model's special tokens" in results["other ids"] and REMEDY in results["other ids"]


def test_langchains_long_text_is_refused_cut_or_averaged(results, ask):
    assert "truncate_prompt_tokens" in results["too long"]
    assert_close([results["cut"]], vectors(ask, [LONG]))
    assert_close([results["chunks"]], vectors(ask, [LONG[: len(LONG) // 6]]))  # its six chunks are alike


def test_a_models_own_ids_are_embedded_as_they_are(server, results, ask):
    def of_ids(model, token_ids, **options):
        data = client.embeddings.create(model=model, input=token_ids, extra_body=options).data
        return [entry.embedding for entry in data]

    with openai.OpenAI(base_url=server.openai_url, api_key=API_KEYS[0]) as client:
        for model, texts in [("minilm", TEXTS), ("minilm", ["a"]), ("chat", [QUERY])]:
            token_ids = [ask("/tokenize", model=model, prompt=text)["tokens"] for text in texts]
            assert_close(of_ids(model, token_ids), vectors(ask, texts, model))
        assert_close(of_ids("minilm", [[1037]], add_special_tokens=False), vectors(ask, [[1037]]))
        assert_close(of_ids("minilm", [1037]), vectors(ask, [[1037]]))


def test_a_models_own_ids_without_its_special_tokens_are_never_read_as_openais(server, results, ask):
    with openai.OpenAI(base_url=server.openai_url, api_key=API_KEYS[0]) as client:
        for text in ["river", "train station", QUERY, LONG[:300]]:
            token_ids = ask("/tokenize", model="minilm", prompt=text, add_special_tokens=False)["tokens"]
            with pytest.raises(openai.BadRequestError, match="add_special_tokens: false"):
                client.embeddings.create(model="minilm", input=[token_ids])


def test_a_server_for_langchain_reads_its_keywords_that_another_refuses(server, results, ask):
    def answers_at(port):
        arguments = json.dumps([f"http://127.0.0.1:{port}/v1", API_KEYS[0], KEYWORDS])
        variables = {"TIKTOKEN_CACHE_DIR": str(server.tiktoken_cache), "LANGSMITH_TRACING": "false"}
        return run_isolated_client(QUERIES, port, arguments, **variables)

    assert all("--openai-langchain" in answer for answer in answers_at(server.openai_port))
    environment = with_tiktoken_cache(server.tiktoken_cache)
    with gateway_alone(server.grpc_url, "--openai-langchain", env=environment) as (_, port):
        assert_close(answers_at(port), vectors(ask, KEYWORDS))


@pytest.mark.parametrize("name", ["v1 rerank", "v1 fields", "v2 rerank"])
def test_coheres_client_reranks(results, ask, name):
    documents = [*TEXTS, LONG] if name == "v2 rerank" else TEXTS
    data = ask("/score", model="marco", queries=QUERY, documents=documents, truncate_prompt_tokens=-1)["data"]
    expected = sorted(data, key=lambda entry: -entry["score"])[:2]
    ranked = results[name]["results"]
    assert [result["index"] for result in ranked] == [entry["index"] for entry in expected]
    assert_close([result["relevance_score"] for result in ranked], [entry["score"] for entry in expected])
    assert results["v1 rerank"]["results"][0]["document"]["text"] == TEXTS[1]
    assert "an empty `documents`" in results["v2 refusal"]


def test_coheres_client_embeds(results, ask):
    assert_close(results["v1 embed"]["embeddings"], vectors(ask, TEXTS * 20))  # which it sends in two parts
    assert results["v1 embed"]["texts"] == TEXTS * 20
    assert_close(results["v2 inputs"]["embeddings"]["float"], vectors(ask, [QUERY]))

    by_type = results["v2 embed"]["embeddings"]
    floats = np.array(by_type["float"], np.float32)
    assert_close(floats, vectors(ask, [*TEXTS, LONG]))
    assert b"".join(map(base64.b64decode, by_type["base64"])) == floats.tobytes()
    assert np.array_equal(np.unpackbits(np.array(by_type["ubinary"], np.uint8), axis=1), floats > 0)
    assert np.array_equal(np.array(by_type["binary"]) + 128, by_type["ubinary"])
