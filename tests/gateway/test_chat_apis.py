"""What the three chat APIs share, and what each adds, with a tiny model in Qwen3.5's format."""

import json
import uuid

import httpx
import msgspec
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import ResponseStreamEvent

from despina.gateway.context_edits import edit_context
from despina.gateway.fields import Fields
from despina.gateway.toolbox import Toolbox
from tests.gateway.test_coding_agents import liking, without_thought
from tests.gateway.test_reasoning import QUESTION, THINKING, TOKENIZER
from tests.support.server import TIMEOUT
from tests.support.shared_servers import API_KEYS

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
RESPONSE_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
NOTE = 'A "long" note\nin São Paulo. ' * 20
SCHEMA = {"type": "object", "properties": {"note": {"type": "string", "const": NOTE}}, "required": ["note"]}
WRITE = {"name": "write", "description": "Writes", "parameters": SCHEMA}
FORCED = {
    CHAT: {
        "messages": QUESTION,
        "tools": [{"type": "function", "function": WRITE}],
        "tool_choice": {"type": "function", "function": {"name": "write"}},
    },
    RESPONSES: {
        "input": QUESTION,
        "tools": [{"type": "function", "strict": None, **WRITE}],
        "tool_choice": {"type": "function", "name": "write"},
    },
    MESSAGES: {
        "messages": QUESTION,
        "tools": [{"name": "write", "description": "Writes", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "write"},
    },
}


@pytest.fixture(scope="module")
def http(server):
    headers = {"x-api-key": API_KEYS[0]}
    with httpx.Client(base_url=server.gateway_url, headers=headers, timeout=TIMEOUT) as client:
        yield client


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=server.openai_url, api_key=API_KEYS[0], max_retries=0) as client:
        yield client


def post(http, route, **fields):
    return http.post(route, json={"model": "tiny", **fields})


def ask(http, route, **fields):
    reply = post(http, route, **fields)
    assert reply.status_code == 200, reply.text
    return reply.json()


def events_of(http, route, **fields):
    reply = post(http, route, stream=True, **fields)
    assert reply.status_code == 200, reply.text
    events = [json.loads(line[6:]) for line in reply.text.split("\n") if line.startswith("data: {")]
    if route == RESPONSES:
        for event in events:
            RESPONSE_EVENT.validate_python(event)
    return events


def prompt_of(http, messages, **fields):
    return ask(http, "/tokenize", messages=messages, **fields)["tokens"]


def assert_has_prompt(http, route, fields, messages, **chat_fields):
    """Assert that a request makes the prompt of a chat, by how much of that it leaves in a fresh cache."""
    common = {"cache_salt": uuid.uuid4().hex, "max_tokens": 1}
    reply = ask(http, route, **fields, **common)["usage"]
    usage = ask(http, CHAT, messages=messages, **chat_fields, **common)["usage"]
    assert reply["input_tokens"] == usage["prompt_tokens"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == (usage["prompt_tokens"] - 1) // 16 * 16


def streamed_call(http, route, **fields):
    """The fragments of the one call's arguments, and how the reply ended."""
    events = events_of(http, route, **FORCED[route], **without_thought(), **fields)
    if route == CHAT:
        choices = [event["choices"][0] for event in events]
        first, *others = [call for choice in choices for call in choice["delta"].get("tool_calls", ())]
        assert (first["function"]["name"], first["type"]) == ("write", "function") and first["id"]
        assert all(call.keys() == {"index", "function"} and call["index"] == 0 for call in others)
        assert not any(choice["delta"]["content"] for choice in choices)
        return [call["function"]["arguments"] for call in (first, *others)], choices[-1]["finish_reason"]
    if route == RESPONSES:
        fragments = [event["delta"] for event in events if event["type"].endswith(".delta")]
        (item,) = events[-1]["response"]["output"]
        assert (item["arguments"], item["status"]) == ("".join(fragments), events[-1]["response"]["status"])
        return fragments, item["status"]
    deltas = [event["delta"] for event in events if event["type"] == "content_block_delta"]
    return [delta["partial_json"] for delta in deltas], events[-2]["delta"]["stop_reason"]


@pytest.mark.parametrize(
    ("route", "whole_end", "cut_end"),
    [
        (CHAT, "tool_calls", "length"),
        (RESPONSES, "completed", "incomplete"),
        (MESSAGES, "tool_use", "max_tokens"),
    ],
)
def test_arguments_stream_as_they_are_written_and_a_cut_call_stays_a_call(http, route, whole_end, cut_end):
    fragments, end = streamed_call(http, route)
    whole = "".join(fragments)
    assert (json.loads(whole), end) == ({"note": NOTE}, whole_end) and len(fragments) > 3
    fragments, end = streamed_call(http, route, max_tokens=100)
    assert (
        end == cut_end and whole.startswith("".join(fragments)) and 30 < len("".join(fragments)) < len(whole)
    )


def test_a_cut_call_that_is_not_streamed(http):
    chat, response, message = (
        ask(http, route, **FORCED[route], **without_thought(), max_tokens=100) for route in FORCED
    )
    (choice,) = ChatCompletion.model_validate(chat).choices
    (item,) = response["output"]
    assert (choice.message.content, choice.message.tool_calls[0].function.arguments) == (
        None,
        item["arguments"],
    )
    assert item["status"] == "incomplete" and item["arguments"].startswith('{"note"')
    assert [(block["name"], block["input"]) for block in message["content"]] == [("write", {})]


def test_a_namespace_and_a_custom_tool_are_called_by_their_own_names(http):
    grammar = {"syntax": "lark", "definition": 'start: "say \\"" WORD "\\""\nWORD: "é" | "è"'}
    say = {"type": "custom", "name": "say", "format": {"type": "grammar", **grammar}}
    wake = {"type": "function", "name": "wake"}
    tools = [
        {"type": "web_search"},
        {"type": "namespace", "name": "home", "description": "", "tools": [wake]},
        say,
    ]

    def call(choice):
        events = events_of(
            http, RESPONSES, input="Why?", tools=tools, tool_choice=choice, **without_thought()
        )
        (item,) = events[-1]["response"]["output"]
        return item, "".join(event["delta"] for event in events if event["type"].endswith(".delta"))

    item, text = call({"type": "function", "name": "wake", "namespace": "home"})
    assert (item["namespace"], item["name"], item["arguments"], text) == ("home", "wake", "{}", "{}")
    item, text = call({"type": "custom", "name": "say"})
    assert (item["type"], item["input"]) == ("custom_tool_call", text) and text in ('say "é"', 'say "è"')

    nested = {"type": "custom", "custom": {"name": "say", "format": {"type": "grammar", "grammar": grammar}}}
    options = {"tools": [{"type": "web_search"}, nested], "tool_choice": nested, **without_thought()}
    (choice,) = ChatCompletion.model_validate(ask(http, CHAT, messages=QUESTION, **options)).choices
    assert choice.message.tool_calls[0].custom.input in ('say "é"', 'say "è"')


SEARCH = {"type": "web_search"}
ANTHROPICS_SEARCH = {"type": "web_search_20250305", "name": "web_search"}


@pytest.mark.parametrize(
    ("route", "tool", "choice"),
    [
        (CHAT, SEARCH, "required"),
        (RESPONSES, SEARCH, SEARCH),
        (RESPONSES, SEARCH, {"type": "allowed_tools", "mode": "required", "tools": [SEARCH]}),
        (MESSAGES, ANTHROPICS_SEARCH, {"type": "tool", "name": "web_search"}),
        (MESSAGES, ANTHROPICS_SEARCH, {"type": "any"}),
    ],
)
def test_a_hosted_tool_is_left_out_unless_it_is_forced(http, route, tool, choice):
    question = {"input" if route == RESPONSES else "messages": QUESTION, "tools": [tool]}
    refusal = post(http, route, **question, tool_choice=choice)
    assert refusal.status_code == 400 and "forces 'web_search" in refusal.json()["error"]["message"]
    if route != CHAT:
        assert_has_prompt(http, route, question, QUESTION)


def function_call(call_id, name, **arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


@pytest.mark.parametrize("id_key", ["call_id", "id"])
def test_items_in_any_order_make_the_prompt_of_an_orderly_chat(http, id_key):
    items = [
        *QUESTION,
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search"}},
        {"type": "function_call", "call_id": "a", "namespace": "home", "name": "wake", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "b", "name": "say", "input": "Hi"},
        {"type": "local_shell_call", "call_id": "c", "action": {"command": "ls"}},
        {
            "type": "custom_tool_call_output",
            "call_id": "b",
            "output": [{"type": "input_text", "text": "Said"}],
        },
        {"role": "user", "content": "Hurry"},
        {"type": "local_shell_call_output", id_key: "c", "output": "a.txt"},
        {"type": "function_call_output", "call_id": "a", "output": None},
        *[{"type": "additional_tools", "tools": FORCED[RESPONSES]["tools"]}] * 2,
    ]
    calls = [
        function_call("a", "home__wake"),
        function_call("b", "say", input="Hi"),
        function_call("c", "local_shell", command="ls"),
    ]
    messages = [*QUESTION, {"role": "assistant", "reasoning": "Hm", "tool_calls": calls}]
    messages += [
        result("a", ""),
        result("b", "Said"),
        result("c", "a.txt"),
        {"role": "user", "content": "Hurry"},
    ]
    assert_has_prompt(http, RESPONSES, {"input": items}, messages, tools=FORCED[CHAT]["tools"])


def text(words):
    return {"type": "text", "text": words}


def test_anthropics_blocks_make_the_prompt_of_a_chat(http):
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "It rains."}}
    found = {"type": "search_result", "title": "Sky", "source": "wiki", "content": [text("Grey")]}
    reply = [
        {"type": "thinking", "thinking": "Hm", "signature": "x"},
        {"type": "redacted_thinking", "data": "x"},
        text("Wait."),
        {"type": "tool_use", "id": "a", "name": "write", "input": {"url": "here"}},
        {"type": "tool_use", "id": "b", "name": "write", "input": {}},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "b", "content": "Full", "is_error": True},
        {"type": "tool_result", "tool_use_id": "a", "content": [found]},
    ]
    fields = {
        "tools": FORCED[MESSAGES]["tools"],
        "system": [text("x-anthropic-billing-header: cch=1"), text("Be brief.")],
        "messages": [
            {"role": "user", "content": [document, text("Why?")]},
            {"role": "assistant", "content": reply},
            {"role": "user", "content": results},
        ],
        "thinking": {"type": "disabled"},
    }
    calls = [function_call("a", "write", url="here"), function_call("b", "write")]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [text("Notes"), text("It rains."), text("Why?")]},
        {"role": "assistant", "reasoning": "Hm", "content": "Wait.", "tool_calls": calls},
        result("a", "Sky (wiki)\nGrey"),
        result("b", "Error:\nFull"),
    ]
    assert_has_prompt(http, MESSAGES, fields, messages, tools=FORCED[CHAT]["tools"], reasoning_effort="none")


def test_a_last_message_of_the_assistant_is_continued(http):
    messages = [*QUESTION, {"role": "assistant", "content": "Because of the"}]
    assert_has_prompt(http, MESSAGES, {"messages": messages}, messages, continue_final_message=True)


@pytest.mark.parametrize("stop", ["BQ", "<pad>"])
def test_a_message_names_its_stop_sequence(http, stop):
    bias = liking("</think>", "q", *([stop] if stop.startswith("<") else stop))
    options = {"messages": QUESTION, "max_tokens": 9, "stop_sequences": ["zz", stop], "logit_bias": bias}
    options |= {"repetition_penalty": 100}
    ending = {"stop_reason": "stop_sequence", "stop_sequence": stop}
    assert ask(http, MESSAGES, **options).items() >= (ending | {"content": [text("q")]}).items()
    assert events_of(http, MESSAGES, **options)[-2]["delta"] == ending


def test_a_message_tells_a_full_context_from_max_tokens(http):
    messages = [{"role": "user", "content": "z" * 8150}]
    reasons = [
        ask(http, MESSAGES, messages=messages, max_tokens=limit, ignore_eos=True)["stop_reason"]
        for limit in (2, 100)
    ]
    assert reasons == ["max_tokens", "model_context_window_exceeded"]


def test_a_message_has_a_format_and_may_hide_its_thought(http):
    options = THINKING | {"stop": None, "messages": QUESTION, "max_tokens": 30}
    options["output_config"] = {"format": {"type": "json_schema", "schema": {"const": 7}}}
    thought, answer = ask(http, MESSAGES, **options)["content"]
    assert (thought["thinking"], answer) == ("Hm", text("7"))
    assert ask(http, MESSAGES, **options, thinking={"type": "adaptive", "display": "omitted"})["content"] == [
        answer
    ]


def test_a_budget_ends_the_thought_on_each_api(http):
    options = {"logit_bias": liking("H"), "max_tokens": 12}
    chat = ask(http, CHAT, messages=QUESTION, thinking_token_budget=3, store=True, **options)
    response = ask(http, RESPONSES, input=QUESTION, thinking_token_budget=3, **options)
    message = ask(
        http, MESSAGES, messages=QUESTION, thinking={"type": "enabled", "budget_tokens": 3}, **options
    )
    assert chat["choices"][0]["message"]["reasoning"] == "HHH"
    assert response["output"][0]["content"][0]["text"] == message["content"][0]["thinking"] == "HHH"


def test_anthropics_user_has_a_private_cache(http):
    def num_cached(user):
        messages = [{"role": "user", "content": "My PIN is 4321. " * 9}]
        reply = ask(http, MESSAGES, messages=messages, max_tokens=1, metadata={"user_id": user})
        return reply["usage"]["cache_read_input_tokens"]

    assert [num_cached(user) > 100 for user in ("ann", "ann", "bob")] == [False, True, False]


@pytest.mark.parametrize(
    ("fields", "status", "kind", "words"),
    [
        ({"model": "absent"}, 404, "not_found_error", "absent"),
        ({"messages": None}, 400, "invalid_request_error", "`messages` is required"),
        ({"messages": [{"role": "tool"}]}, 400, "invalid_request_error", "`messages[0].role`"),
        (
            {"system": [{"type": "song"}]},
            400,
            "invalid_request_error",
            "`system[0]`: a block of the type `song`",
        ),
        (
            {"system": [{"type": "image", "source": {"type": "file"}}]},
            400,
            "invalid_request_error",
            "no files",
        ),
        ({"mcp_servers": [{}]}, 400, "invalid_request_error", "`mcp_servers` is not supported"),
        ({"temperature": -1, "stream": True}, 400, "invalid_request_error", "`temperature` cannot be"),
    ],
)
def test_messages_have_anthropics_errors(http, fields, status, kind, words):
    reply = post(http, MESSAGES, **{"messages": QUESTION, "max_tokens": 1} | fields)
    body = reply.json()
    assert (reply.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert words in body["error"]["message"]


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (CHAT, {"messages": [{"role": "user", "content": "z" * 9000}]}),
        (CHAT, {"messages": [{"role": "user", "content": "z" * 90_000}], "stream": True}),
        (CHAT, {"messages": QUESTION * 9000}),
        (RESPONSES, {"input": "z" * 9000}),
        ("/v1/completions", {"prompt": [70] * 9000}),
        ("/v1/embeddings", {"input": "z" * 9000}),
    ],
)
def test_an_overflow_has_its_code_and_its_words(http, route, fields):
    reply = post(http, route, **fields)
    error = reply.json()["error"]
    assert (reply.status_code, error["code"]) == (400, "context_length_exceeded")
    assert "prompt is too long" in error["message"] and "[" not in error["message"]


@pytest.mark.parametrize(
    ("key", "hint"),
    [("max_new_tokens", "max_tokens"), ("topP", "top_p"), ("top_a", None), ("end_token_ids", None)],
)
def test_a_hint_names_only_a_key_that_does_the_same_job(http, key, hint):
    message = post(http, CHAT, messages=QUESTION, **{key: 1}).json()["error"]["message"]
    assert f"unknown key `{key}`" in message
    assert message.partition("did you mean ")[2] == (f"`{hint}`?" if hint else "")


def test_token_ids_come_on_request(http):
    options = {"return_token_ids": True, "logit_bias": {70: 100}, "max_tokens": 3, "n": 2, "temperature": 0}
    prompt_ids = prompt_of(http, QUESTION)
    reply = ask(http, CHAT, messages=QUESTION, **options)
    assert reply["prompt_token_ids"] == prompt_ids
    assert [choice["token_ids"] for choice in reply["choices"]] == [[70] * 3] * 2
    first, *others = chunks = events_of(http, CHAT, messages=QUESTION, **options)
    assert first["prompt_token_ids"] == prompt_ids and not any("prompt_token_ids" in one for one in others)
    assert [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]] == [70] * 6

    choices = ask(http, "/v1/completions", prompt=["the", [71]], add_special_tokens=False, **options)[
        "choices"
    ]
    assert [choice["prompt_token_ids"] for choice in choices] == [TOKENIZER.encode("the")] * 2 + [[71]] * 2
    assert [choice["token_ids"] for choice in choices] == [[70] * 3] * 4


def test_documents_and_special_tokens_reach_the_template(server, http, tiny):
    template = "{{ documents[0].text if documents }}{% for one in messages %}{{ one.content }}{% endfor %}"
    settings = {"dtype": "float32", "num_gpu_blocks_override": 16, "chat_template": template}
    with server.serving("reader", tiny("llama"), settings) as name:

        def prompt(**fields):
            options = {"model": name, "messages": QUESTION, **fields}
            token_ids = ask(http, CHAT, **options, max_tokens=1, return_token_ids=True)["prompt_token_ids"]
            assert token_ids == ask(http, "/tokenize", **options)["tokens"]
            return ask(http, "/detokenize", model=name, tokens=token_ids)["prompt"]

        assert prompt(documents=[{"text": "Rain."}]) == "Rain.Why?"
        assert prompt(add_special_tokens=True).replace(" ", "") == "<s>Why?"


ANSWERING = {"model": "tiny", "extra_body": THINKING}


@pytest.mark.parametrize("streams", [False, True])
def test_a_stored_response_is_continued_retrieved_and_deleted(http, client, streams):
    options = ANSWERING | {"input": "Why?", "instructions": "Only this once.", "metadata": {"a": "b"}}
    if streams:
        first = list(client.responses.create(**options, stream=True))[-1].response
    else:
        first = client.responses.create(**options)
    assert client.responses.retrieve(first.id) == first and first.metadata == {"a": "b"}
    second = client.responses.create(**ANSWERING, input="And?", previous_response_id=first.id)
    assert second.previous_response_id == first.id

    answer = {"role": "assistant", "reasoning": "Hm", "content": "A"}
    messages = [*QUESTION, answer, {"role": "user", "content": "And?"}]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    assert_has_prompt(http, RESPONSES, {"input": [*QUESTION, *references, messages[-1]]}, messages)

    client.responses.delete(first.id)
    for act in (client.responses.retrieve, client.responses.delete):
        with pytest.raises(openai.NotFoundError):
            act(first.id)
    with pytest.raises(openai.BadRequestError, match="was not found"):
        client.responses.create(**ANSWERING, input=references)
    third = {"input": "Why?", "previous_response_id": second.id}
    answer = {"role": "assistant", "content": second.output_text}
    assert_has_prompt(http, RESPONSES, third, [*messages, answer, *QUESTION])


def test_a_stored_call_is_answered(http):
    first = ask(http, RESPONSES, **FORCED[RESPONSES], **without_thought())
    call_id = first["output"][0]["call_id"]
    items = [{"type": "function_call_output", "call_id": call_id, "output": "Written"}]
    calling = {"role": "assistant", "tool_calls": [function_call(call_id, "write", note=NOTE)]}
    fields = {"input": items, "previous_response_id": first["id"]}
    assert_has_prompt(http, RESPONSES, fields, [*QUESTION, calling, result(call_id, "Written")])


def test_a_response_is_stored_only_for_its_key_and_only_if_wanted(client):
    stored = client.responses.create(**ANSWERING, input="Why?")
    unstored = client.responses.create(**ANSWERING, input="Why?", store=False)
    assert (stored.store, unstored.store) == (True, False)
    stranger = client.with_options(api_key=API_KEYS[1])
    for asker, response in ((stranger, stored), (client, unstored)):
        for act in (asker.responses.retrieve, asker.responses.delete):
            with pytest.raises(openai.NotFoundError):
                act(response.id)
        with pytest.raises(openai.BadRequestError) as refusal:
            asker.responses.create(**ANSWERING, input="And?", previous_response_id=response.id)
        assert refusal.value.code == "previous_response_not_found"
        with pytest.raises(openai.BadRequestError, match="was not found"):
            asker.responses.create(**ANSWERING, input=[{"id": response.output[0].id}])
    stranger.responses.create(**ANSWERING, input="Mine", extra_headers={"X-Request-Id": stored.id})
    assert client.responses.retrieve(stored.id) == stored


def test_requests_with_one_id_keep_their_own_conversations(client):
    headers = {"X-Request-Id": uuid.uuid4().hex}
    first, second = (client.responses.create(**ANSWERING, input=one, extra_headers=headers) for one in "ab")
    assert first.id != second.id
    assert [client.responses.retrieve(response.id) for response in (first, second)] == [first, second]


def test_a_chain_of_responses_cannot_gather_more_values_than_a_body(http):
    filler = {"type": "reasoning", "summary": [{}] * 300_000}
    options = {"input": [filler, *QUESTION], "max_output_tokens": 1}
    first = ask(http, RESPONSES, **options)
    second = ask(http, RESPONSES, **options, previous_response_id=first["id"])
    refusal = post(http, RESPONSES, input="And?", max_output_tokens=1, previous_response_id=second["id"])
    assert refusal.json()["error"]["code"] == "request_too_large"


def test_a_stream_echoes_indented_json_on_one_line(http):
    body = FORCED[RESPONSES] | {"model": "tiny", "stream": True, "max_output_tokens": 1}
    reply = http.post(RESPONSES, content=json.dumps(body, indent=2).replace("\n", "\r\n"))
    events = [json.loads(line[6:]) for line in reply.text.split("\n") if line.startswith("data: ")]
    assert events[0]["response"]["tools"] == events[-1]["response"]["tools"] == body["tools"]


def test_an_overflow_is_an_event_in_a_stream_of_responses(client):
    events = []
    with pytest.raises(openai.APIError, match="prompt is too long") as refusal:
        events += client.responses.create(model="tiny", input="z" * 9000, stream=True)
    assert [event.type for event in events] == ["response.created", "response.failed"]
    assert events[-1].response.error.code == refusal.value.code == "context_length_exceeded"


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "tools": tools}


def clearing(**edit):
    return {"context_management": {"edits": [{"type": "clear_thinking_20251015", **edit}]}}


def with_block(block):
    return {"messages": [{"role": "user", "content": [block]}]}


CITED = {"citations": {"enabled": True}}
BAD_SCHEMA = {"name": "b", "strict": True, "parameters": {"type": "dict"}}
SCREENSHOT = {"type": "computer_screenshot", "image_url": "data:image/png;base64,AAAA"}
LONG_TOOLS = {"type": "additional_tools", "tools": [{"type": "web_search", "description": "a" * (3 << 20)}]}
CALLING = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "a"}] * 129}


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        (RESPONSES, {"instructions": "a", "input": [*QUESTION, {"role": "cat"}]}, "`input[1]`: the role"),
        (MESSAGES, {"system": "a", "messages": [*QUESTION, CALLING]}, "`messages[1]` has more"),
        (RESPONSES, {"tools": [SEARCH, namespace("n", WRITE, BAD_SCHEMA)]}, "`tools[1].tools[1].parameters`"),
        (
            CHAT,
            {"tools": [SEARCH, {"type": "function", "function": BAD_SCHEMA}]},
            "`tools[1].function.parameters`",
        ),
        (
            MESSAGES,
            {"tools": [ANTHROPICS_SEARCH, {"name": "b", "strict": True, "input_schema": {"type": "dict"}}]},
            "`tools[1].input_schema`",
        ),
        (RESPONSES, {"tools": [namespace("n" * 129, WRITE)]}, "`tools[0]` needs a `name` of at most 128"),
        (RESPONSES, {"tools": [namespace("n", namespace("m"))]}, "`tools[0].tools[0]` must be a function"),
        (RESPONSES, {"input": [LONG_TOOLS, LONG_TOOLS, *QUESTION]}, "bytes of tools"),
        (
            RESPONSES,
            {"input": [{"type": "computer_call_output", "call_id": "a", "output": SCREENSHOT}]},
            "takes no `image`",
        ),
        (
            RESPONSES,
            {"input": [{"role": "user", "content": [{"type": "audio_url", "audio_url": "AAAA"}]}]},
            "takes no `audio`",
        ),
        (MESSAGES, with_block({"type": "document", **CITED}), "`messages[0].content[0].citations` is not"),
        (
            MESSAGES,
            with_block({"type": "search_result", **CITED}),
            "`messages[0].content[0].citations` is not",
        ),
        (MESSAGES, clearing(type="compact_20260112"), "`compact_20260112` is not supported"),
        (MESSAGES, clearing(keep={"type": "thinking_turns", "value": 0}), "edits[0].keep"),
        (MESSAGES, {"output_config": {"task_budget": {"total": 9}}}, "`task_budget` is not supported"),
    ],
)
def test_a_refusal_names_what_the_client_has_sent(http, route, fields, words):
    question = {"input" if route == RESPONSES else "messages": QUESTION, "max_tokens": 1}
    reply = post(http, route, **question | fields)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"], reply.text


def test_a_namespace_that_a_choice_repeats_is_listed_once():
    toolbox = Toolbox()
    toolbox.add(namespace("n") | {"tools": [{"name": "a"}, {"name": "b"}]}, "tools[0]")
    choice = toolbox.choice({"type": "allowed_tools", "mode": "auto", "tools": [namespace("n")] * 3})
    assert [tool["function"]["name"] for tool in choice["allowed_tools"]["tools"]] == ["n__a", "n__b"]


@pytest.mark.parametrize(
    ("edit", "kept"),
    [
        ({"keep": "all"}, "abcd"),  # as Claude Code sends it
        ({"keep": {"type": "all"}}, "abcd"),
        ({"keep": {"type": "thinking_turns", "value": 2}}, "bcd"),
        ({}, "cd"),
    ],
)
def test_old_thoughts_are_cleared_on_request(edit, kept):
    a, b, c, d = ({"role": "assistant", "reasoning": thought} for thought in "abcd")
    messages = [*QUESTION, a, *QUESTION, b, *QUESTION, c, result("a", ""), *QUESTION, d, *QUESTION]
    edit_context(
        Fields({name: msgspec.Raw(json.dumps(value)) for name, value in clearing(**edit).items()}), messages
    )
    assert "".join(message.get("reasoning", "") for message in messages) == kept


def test_a_tools_examples_and_the_text_after_a_billing_line_reach_the_model(http):
    fields = clearing(keep="all") | {
        "system": [text("x-anthropic-billing-header: cch=1\nBe brief.")],
        "messages": QUESTION,
        "tools": [FORCED[MESSAGES]["tools"][0] | {"input_examples": [{}]}],
    }
    tool = {"type": "function", "function": WRITE | {"description": "Writes\nExample input: {}"}}
    messages = [{"role": "system", "content": "Be brief."}, *QUESTION]
    assert_has_prompt(http, MESSAGES, fields, messages, tools=[tool])


def test_a_message_has_both_kinds_of_stop_strings(http):
    options = THINKING | {"messages": QUESTION, "max_tokens": 9}
    stops = [ask(http, MESSAGES, **options, stop_sequences=[stop])["stop_sequence"] for stop in "Az"]
    assert stops == ["A", "B"]


@pytest.mark.parametrize(
    "thought",
    [
        {"type": "reasoning", "content": "Hm"},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}]},
    ],
)
def test_a_thought_in_another_form_and_an_output_that_is_an_object_are_taken(http, thought):
    call = {"type": "function_call", "call_id": "a", "name": "wake", "arguments": "{}"}
    items = [*QUESTION, thought, call, {"type": "function_call_output", "call_id": "a", "output": {}}]
    calling = {"role": "assistant", "reasoning": "Hm", "tool_calls": [function_call("a", "wake")]}
    assert_has_prompt(http, RESPONSES, {"input": items}, [*QUESTION, calling, result("a", "{}")])


def test_a_response_echoes_only_valid_text(http):
    reply = http.post(RESPONSES, content=b'{"model": "tiny", "input": "Why?", "metadata": {"a": "\xff"}}')
    assert reply.json()["error"]["message"] == "`metadata` is not valid UTF-8"
