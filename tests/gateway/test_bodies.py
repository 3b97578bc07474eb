"""Large requests, large replies, vLLM's fields and private caches, with the gateway under a cap on memory."""

import asyncio
import json
import random
import resource
from functools import partial

import httpx
import psutil
import pytest
from starlette.requests import Request

from despina.gateway import limits
from despina.gateway.errors import ApiError
from despina.gateway.exchange import Exchange
from despina.gateway.fields import _salt_of, read_json
from despina.gateway.keys import _digest
from despina.gateway.logprobs import LogprobWriter
from tests.support.server import TIMEOUT, add_model, wait_for
from tests.support.shared_servers import API_KEYS
from tests.support.tool_models import new_tokenizer
from tests.support.vllm_requests import FROM_ROUTER, VLLM_DEFAULTS

MEMORY_CAP = 640 << 20  # beyond what the gateway takes at rest
TOKENIZER = new_tokenizer("qwen3_5_think")
QUESTION = [{"role": "user", "content": "Why?"}]
CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
EMBEDDINGS, TOKENIZE, DETOKENIZE = "/v1/embeddings", "/tokenize", "/detokenize"
SMALLEST = {
    CHAT: {"messages": QUESTION, "max_tokens": 3},
    COMPLETIONS: {"prompt": "the rain", "max_tokens": 3},
    RESPONSES: {"input": "Why?", "max_output_tokens": 3},
    EMBEDDINGS: {"input": "the rain"},
    TOKENIZE: {"messages": QUESTION},
    DETOKENIZE: {"tokens": [70]},
}
# A real model would take minutes to write as much. A text or vector has 1 MiB, a response 1,000 tokens.
FLOOD_MODEL = """
import json
import numpy as np
import triton_python_backend_utils as pb_utils
from despina.backend import schema

def response(text, *others):
    values = {"text_output": text, "finish_reason": "None", "logprobs": "[]"}
    tensors = [pb_utils.Tensor(name, np.array([value], object)) for name, value in values.items()]
    counts = ("num_input_tokens", "num_output_tokens")
    tensors += [pb_utils.Tensor(name, np.array([1000], np.uint32)) for name in counts]
    return pb_utils.InferenceResponse([*tensors, *others])

def vectors(count):
    answer = json.dumps({"task": "embed", "labels": [], "token_counts": [1] * count})
    arrays = {"vectors": np.full((count, 2**18), 0.123456789, np.float32)}
    arrays |= {"row_counts": np.ones(count, np.uint32), "input_indices": np.arange(count, dtype=np.uint32)}
    return response(answer, *(pb_utils.Tensor(name, array) for name, array in arrays.items()))

class TritonPythonModel:
    auto_complete_config = staticmethod(schema.complete)

    def execute(self, requests):
        for request in requests:
            given = {tensor.name(): tensor.as_numpy()[0] for tensor in request.inputs()}
            sender = request.get_response_sender()
            final = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            if "sampling_parameters" not in given:  # a control message
                sender.send(pb_utils.InferenceResponse([], pb_utils.TritonError("unknown")), flags=final)
                continue
            if "embedding_request" in given:
                sender.send(vectors(len(json.loads(given["embedding_request"])["input"])), flags=final)
                continue
            parameters = json.loads(given["sampling_parameters"])
            count = parameters["max_tokens"] // 1000 if given.get("stream") else 1
            for _ in range(count - 1):
                sender.send(response(b"7" * 2**20))
            sender.send(response(b"7" * 2**20), flags=final)
            print("flooded", parameters.get("user"), flush=True)
"""


@pytest.fixture(scope="module")
def served(server):
    add_model(server.repository, "flood", {}, "python", source=FLOOD_MODEL)
    server.client.load_model("flood")
    gateway = server.gateway_process()
    cap = gateway.memory_info().data + MEMORY_CAP
    gateway.rlimit(psutil.RLIMIT_DATA, (cap, resource.RLIM_INFINITY))
    yield server
    assert server.gateway_process() == gateway


@pytest.fixture(scope="module")
def http(served):
    headers = {"Authorization": f"Bearer {API_KEYS[0]}"}
    with httpx.Client(base_url=served.gateway_url, headers=headers, timeout=TIMEOUT) as client:
        yield client


def post(http, route, headers=None, **fields):
    return http.post(route, json={"model": "tiny", **SMALLEST[route], **fields}, headers=headers)


def ask(http, route, headers=None, **fields):
    reply = post(http, route, headers, **fields)
    assert reply.status_code == 200, reply.text
    return reply.json()


def refusal(reply):
    assert reply.status_code == 400 and len(reply.content) < 2000, reply.text[:2000]
    return reply.json()["error"]["message"]


def words_of(limit):
    return f"over the limit of {limit.most} {limit.name}"


def many(item, count):
    return b"[%b%b]" % (item, (b"," + item) * (count - 1))


def keys(count):
    return b"0," + b",".join(b'"%d":0' % number for number in range(count))


PART = b'{"type":"input_text","text":""}'
LARGE_FIELDS = [
    (RESPONSES, "input", lambda: many(b"{}", (16 << 20) // 3), words_of(limits.BODY_ITEMS)),
    (RESPONSES, "input", lambda: many(b"{}", 400_000), words_of(limits.RESPONSE_ITEMS)),
    (RESPONSES, "input", lambda: many(b"{}", 30_000), "`input[0]` needs a `role`"),
    (RESPONSES, "input", lambda: b'[{"role":"user"},{"role":7},8]', "at `input[1].role`"),
    (RESPONSES, "input", lambda: b'[{"content":%b}]' % many(PART, 200_000), words_of(limits.BODY_ITEMS)),
    (RESPONSES, "tools", lambda: many(b'{"type":"function"}', 40_000), words_of(limits.RESPONSE_ITEMS)),
    (RESPONSES, "tools", lambda: b'[{"a":%b}]' % many(b"0.5", 2_000_000), words_of(limits.TOOL_BYTES)),
    (RESPONSES, "text", lambda: b'{"format":{"type":"%b"}}' % (b"a" * 2**22), "`text` is not valid"),
    (CHAT, "messages", lambda: many(b'{"role":"user"}', 400_000), words_of(limits.BODY_ITEMS)),
    (CHAT, "stop", lambda: many(b'""', 2_000_000), words_of(limits.BODY_ITEMS)),
    (CHAT, "seed", lambda: keys(1000), words_of(limits.FIELDS)),
    (CHAT, "seed", lambda: keys(600_000), words_of(limits.BODY_ITEMS)),
    (CHAT, "functions", lambda: many(b"0.5", 2_000_000), "`functions` is not supported"),
    (CHAT, "model", lambda: b'"%b"' % (b"a" * 2**22), words_of(limits.NAME_BYTES)),
    (COMPLETIONS, "prompt", lambda: many(b"7", 21_000_000), words_of(limits.BODY_VALUES)),
    (COMPLETIONS, "prompt", lambda: many(b"7", 5_000_000), words_of(limits.TOKEN_IDS)),
    (COMPLETIONS, "prompt", lambda: many(many(b"7", 8000), 600), words_of(limits.TOKEN_IDS)),
    (EMBEDDINGS, "input", lambda: b"[[7],%b" % many(b"7", 19_000_000)[1:], "at `input[1]`"),
    (COMPLETIONS, "prompt", lambda: many(b"[7]", 400_000), words_of(limits.PROMPTS)),
    (
        COMPLETIONS,
        "prompt",
        lambda: b'%b,"stop":"%b"' % (many(b'"a"', 64), b"a" * 2**24),
        words_of(limits.SHARED_PARAMETER_BYTES),
    ),
    (EMBEDDINGS, "input", lambda: many(b'"a"', 400_000), words_of(limits.PROMPTS)),
    (DETOKENIZE, "tokens", lambda: many(b"7", 2_000_000), words_of(limits.TOKENS_TO_DECODE)),
]


@pytest.mark.parametrize(("route", "name", "make_value", "words"), LARGE_FIELDS)
def test_a_large_field_is_refused_by_its_limit(http, route, name, make_value, words):
    others = {key: value for key, value in ({"model": "tiny"} | SMALLEST[route]).items() if key != name}
    body = b'%b,"%b":%b}' % (json.dumps(others)[:-1].encode(), name.encode(), make_value())
    assert words in refusal(http.post(route, content=body))


def test_a_form_has_few_fields(http):
    fields = {f"field{number}": (None, "a") for number in range(1000)}
    assert str(limits.FIELDS.most) in refusal(http.post("/v1/audio/transcriptions", files=fields))


def num_items(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(num_items, value.values()))
    if isinstance(value, list):
        return 1 + sum(map(num_items, value))
    return isinstance(value, str)


@pytest.mark.parametrize("piece_size", [1, 2, 3, 7, 10_000])
def test_a_body_is_counted_exactly_wherever_it_is_cut(monkeypatch, piece_size):
    chance = random.Random(0)
    texts = ["".join(chance.choices('\\\\""{[,a\n', k=chance.randrange(6))) for _ in range(100)]
    value = [{text: [text, 1, {}]} for text in texts]
    data = json.dumps(value).encode()
    monkeypatch.setattr(limits, "BODY_ITEMS", limits.BODY_ITEMS._replace(most=num_items(value)))
    counter = limits.BodyCounter()
    for start in range(0, len(data), piece_size):
        counter.add(data[start : start + piece_size])
    with pytest.raises(ApiError, match="strings, lists and objects"):
        counter.add(b"[")


def test_a_full_batch_of_token_ids_is_read(http):
    """To embed them would take minutes, so the last field that the gateway checks is a bad one."""
    inputs = many(many(b"300", 8192), limits.PROMPTS.most)
    reply = http.post(EMBEDDINGS, content=b'{"model":"tiny","input":%b,"unknown":1}' % inputs)
    assert "`unknown` is not supported" in refusal(reply)


def test_json_inside_a_text_is_no_item(http):
    text = json.dumps([{"a": ""}] * 300_000)
    assert ask(http, CHAT, metadata={"file": text})["choices"]


def test_an_agents_long_conversation_is_served(http):
    call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
    items = [
        {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm"}]}
    ] * 20_000
    items += [*QUESTION, call, {"type": "function_call_output", "call_id": "a", "output": "7"}]
    assert ask(http, RESPONSES, input=items)["usage"]["output_tokens"] == 3


SCORING = {"echo": True, "logprobs": 20, "n": 24, "max_tokens": 1}


@pytest.mark.parametrize(
    "fields",
    [
        SCORING | {"prompt": [70] * 8000},
        SCORING | {"prompt": "\x01" * 8000},
        SCORING | {"prompt": [70] * 8000, "stream": True},
        SCORING | {"prompt": [[70] * 8000] * 24, "n": 1},
        {"prompt": [70] * 8000, "prompt_logprobs": 20, "n": 24},
    ],
)
def test_too_many_scores_are_refused(http, fields):
    assert words_of(limits.LOGPROBS) in refusal(post(http, COMPLETIONS, **fields))


def test_a_chat_is_scored_if_only_its_json_is_long(http):
    messages = [QUESTION[0] | {"unread": "a" * 100_000}]
    reply = ask(http, CHAT, messages=messages, prompt_logprobs=20)
    first, *steps = reply["prompt_logprobs"]
    assert first is None and len(steps) == reply["usage"]["prompt_tokens"] - 1
    assert all(len(step) >= 20 for step in steps)


def test_the_most_scores_that_are_allowed_fit_in_memory(http):
    # By its characters the text might be over the limit, so it is counted first.
    reply = post(http, COMPLETIONS, **SCORING | {"prompt": "\x01" * 700, "n": 128})
    assert reply.status_code == 200 and reply.content.count(b'"text_offset"') == 128
    first, _ = json.JSONDecoder().raw_decode(
        reply.content[: 4 << 20].decode(errors="ignore").split("[", 1)[1]
    )
    assert first["logprobs"]["text_offset"] == list(range(701))
    assert [len(first["logprobs"][name]) for name in ("tokens", "top_logprobs")] == [701, 701]


def test_a_batch_of_an_evaluation_is_scored(http):
    prompts = [[70 + number] * 200 for number in range(32)]
    reply = ask(http, COMPLETIONS, prompt=prompts, echo=True, logprobs=1, max_tokens=1)
    for choice in reply["choices"]:
        scores = choice["logprobs"]["token_logprobs"]
        assert len(scores) == 201 and [score is None for score in scores].count(True) == 1


def test_other_work_runs_while_scores_are_written():
    step = {str(rank): {"logprob": -rank, "rank": rank, "decoded_token": "a"} for rank in range(21)}

    async def count_turns():
        writing = asyncio.create_task(LogprobWriter().of_chat(json.dumps([step] * 2000).encode(), 20))
        num_turns = 0
        while not writing.done():
            num_turns += 1
            await asyncio.sleep(0)
        return num_turns

    assert asyncio.run(count_turns()) > 10


def test_an_echo_of_too_much_text_is_refused(http):
    reply = post(http, COMPLETIONS, prompt=["a" * 8000] * 512, echo=True, n=128)
    assert words_of(limits.REPLY_BYTES) in refusal(reply)


def test_a_reply_that_comes_in_pieces_is_the_same(http):
    """With no `max_tokens` its log-probabilities might be too many, so the gateway joins a stream."""
    options = {"n": 2, "seed": 0, "logprobs": True, "top_logprobs": 20, "min_tokens": 9}
    options["logit_bias"] = {TOKENIZER.eos_token_id: 100, TOKENIZER.convert_tokens_to_ids("\u010d"): 4}
    joined = ask(http, CHAT, **options, max_tokens=None)
    whole = ask(http, CHAT, **options, max_tokens=20)
    assert joined["usage"]["completion_tokens"] == whole["usage"]["completion_tokens"] == 20
    for ours, expected in zip(joined["choices"], whole["choices"], strict=True):
        assert (ours["message"], ours["finish_reason"]) == (expected["message"], "stop")
        steps = [choice["logprobs"]["content"] for choice in (ours, expected)]
        assert [step["token"] for step in steps[0]] == [step["token"] for step in steps[1]]


def test_generated_logprobs_stop_at_the_limit(http):
    reply = post(http, COMPLETIONS, model="flood", logprobs=20, max_tokens=100_000)
    assert words_of(limits.LOGPROBS) in refusal(reply)


def test_embeddings_stop_at_the_size_of_a_reply(http):
    reply = post(http, EMBEDDINGS, model="flood", input=["a"] * 100)
    assert words_of(limits.REPLY_BYTES) in refusal(reply)


def test_the_vectors_of_tokens_stop_at_the_size_of_a_reply(http):
    """Two gigabytes would come, if the whole list were sent at once."""
    body = {
        "model": "flood",
        "input": ["a" * 1000] * 2000,
        "task": "token_embed",
        "encoding_format": "base64",
    }
    assert words_of(limits.REPLY_BYTES) in refusal(http.post("/pooling", json=body))


def test_a_stream_that_is_not_read_ends_with_an_error(served, http):
    body = {"model": "flood", "prompt": "a", "stream": True, "max_tokens": 330_000, "user": "slow"}
    with http.stream("POST", COMPLETIONS, json=body) as reply:
        wait_for(lambda: "flooded slow" in served.log)
        wait_for(lambda: served.gateway_process().cpu_percent(0.5) == 0)  # it has read them all
        *_, error, done, _ = reply.read().rsplit(b"\n\n", 3)
    assert words_of(limits.UNREAD_BYTES).encode() in error[:1000] and done == b"data: [DONE]"


def answer_of(reply):
    if "output" in reply:
        return [item["content"] for item in reply["output"]]
    return reply.get("choices") or reply.get("data") or reply["tokens"]


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, RESPONSES, EMBEDDINGS, TOKENIZE])
def test_vllms_fields_are_taken_at_their_defaults(http, route):
    fields = VLLM_DEFAULTS[route] | FROM_ROUTER.get(route, {})
    ask(http, route)  # so that both find the same in the cache
    assert answer_of(ask(http, route, **fields)) == answer_of(ask(http, route))


@pytest.mark.parametrize(
    ("route", "name", "value", "instead"),
    [
        (CHAT, "no_stop_trim", True, "include_stop_str_in_output"),
        (CHAT, "return_hidden_states", True, "leave it out"),
        (CHAT, "stream_reasoning", False, "join"),
        (CHAT, "chat_template", "{{ messages }}", "settings"),
        (RESPONSES, "return_token_ids", True, CHAT),
        (CHAT, "vllm_xargs", {"a": 1}, "leave it out"),
        (CHAT, "kv_transfer_params", {"do_remote_decode": True}, "disaggregation"),
        (CHAT, "request_id", "a\r\nb", "not valid"),
        (COMPLETIONS, "documents", [{"text": "a"}], CHAT),
        (RESPONSES, "prompt_logprobs", 1, CHAT),
        (COMPLETIONS, "truncate_prompt_tokens", 5, "shorten"),
        (EMBEDDINGS, "padding", "max_length", "needs padding"),
        (EMBEDDINGS, "embed_dtype", "float16", "base64"),
    ],
)
def test_another_value_is_refused_with_what_to_do(http, route, name, value, instead):
    message = refusal(post(http, route, **{name: value}))
    assert f"`{name}`" in message and instead in message


@pytest.mark.parametrize(
    ("route", "prefix"),
    [(CHAT, "chatcmpl-"), (COMPLETIONS, "cmpl-"), (RESPONSES, "resp_"), (EMBEDDINGS, "embd-")],
)
def test_a_client_names_its_request(http, route, prefix):
    for headers, wanted in [(None, "mine"), ({"X-Request-Id": "header"}, "header")]:
        reply = post(http, route, headers, request_id="mine")
        assert (reply.json()["id"], reply.headers["X-Request-Id"]) == (prefix + wanted, wanted)


def test_tokens_are_shown_as_their_ids(http):
    options = {"return_tokens_as_token_ids": True, "logit_bias": {70: 100}, "max_tokens": 1}
    (choice,) = ask(http, COMPLETIONS, prompt=[71], echo=True, logprobs=0, **options)["choices"]
    assert choice["logprobs"]["tokens"] == ["token_id:71", "token_id:70"]
    (choice,) = ask(http, CHAT, logprobs=True, **options)["choices"]
    assert choice["logprobs"]["content"][0]["token"] == "token_id:70"


def test_reasoning_is_left_out_on_request(http):
    tokens = TOKENIZER.convert_tokens_to_ids(["H", "m", "</think>", "A"])
    options = {"logit_bias": {token: 100 - at for at, token in enumerate(tokens)}, "repetition_penalty": 100}
    options["include_reasoning"] = False
    (choice,) = ask(http, CHAT, **options, max_tokens=4)["choices"]
    assert choice["message"] == {"role": "assistant", "content": "A"}
    response = ask(http, RESPONSES, **options, max_output_tokens=4)
    assert [item["content"][0]["text"] for item in response["output"]] == ["A"]
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == 2


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, RESPONSES, EMBEDDINGS, TOKENIZE])
def test_the_parameters_for_sharing_reach_the_model(http, route):
    names = {"cache_salt": "a", "user": 7, "safety_identifier": "b", "prompt_cache_key": "c"}
    ask(http, route, **names, priority=-1, skip_reading_prefix_cache=True)
    for name in ("priority", "skip_reading_prefix_cache"):
        assert f"`{name}` cannot be" in refusal(post(http, route, **{name: "soon"}))


def num_cached(http, route, secret, key=API_KEYS[0], system="Be brief. ", **fields):
    """How many tokens of a conversation about `secret` come from the cache."""
    messages = [{"role": "system", "content": system * 20}, {"role": "user", "content": secret * 20}]
    prompt = {
        CHAT: {"messages": messages},
        RESPONSES: {"input": messages},
        COMPLETIONS: {"prompt": secret * 20},
    }
    usage = ask(http, route, {"Authorization": f"Bearer {key}"}, **prompt[route], **fields)["usage"]
    return (usage.get("prompt_tokens_details") or usage["input_tokens_details"])["cached_tokens"]


@pytest.mark.parametrize(
    ("route", "name"), [(CHAT, "user"), (CHAT, "safety_identifier"), (RESPONSES, "prompt_cache_key")]
)
def test_a_user_cannot_confirm_anothers_prompt(http, route, name):
    num_cached(http, route, "My PIN is 1234. ", **{name: "ann"})
    own = num_cached(http, route, "My PIN is 1234. ", **{name: "ann"})
    right_guess = num_cached(http, route, "My PIN is 1234. ", **{name: "bob"})
    wrong_guess = num_cached(http, route, "My PIN is 9876. ", **{name: "eve"})
    assert 0 < right_guess == wrong_guess < own  # the system text stays shared


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, RESPONSES])
def test_no_salt_reaches_the_cache_of_another_key(http, route):
    secret = f"A secret of {route}. "
    count = partial(num_cached, http, route, secret, system=f"{route}. ")
    for salt in ("", "pepper"):
        count(cache_salt=salt)
        assert count(cache_salt=salt) > 100
    assert count(skip_reading_prefix_cache=True) == 0
    tenant = _digest(API_KEYS[0].encode())
    guesses = ["", "pepper", tenant, _salt_of(tenant, "")]
    assert [count(API_KEYS[1], cache_salt=salt) for salt in guesses] == [0] * 4


def test_a_client_with_no_key_cannot_forge_a_tenant():
    def salt_for(tenant, **body):
        async def receive():
            return {"type": "http.request", "body": json.dumps(body).encode()}

        scope = {"type": "http", "headers": [], "state": {"exchange": Exchange(tenant=tenant)}}
        fields = asyncio.run(read_json(Request(scope, receive)))
        return json.loads(fields.sampling_parameters()).get("cache_salt")

    theirs = salt_for("tenant")
    guesses = ["tenant", theirs, '["tenant",""]']
    assert theirs not in [None, *(salt_for("", cache_salt=guess) for guess in guesses)]
    assert salt_for("") is None  # it shares with Triton's own clients
