"""Histories as agents record them: how they are repaired, and that every template takes them."""

import json
import random
import sys
from functools import cache

import pytest

from despina import InvalidRequest
from despina.engine.chat.message_reader import read_messages
from despina.engine.chat.messages import Attachment
from despina.engine.config.settings import parse_settings
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import SamplingParams, parse_sampling_params
from tests.engine.inputs.test_prompt import new_builder
from tests.support.cases import SQUARE
from tests.support.clients import published_template
from tests.support.histories import LAX_TOOLS, PATCH_TOOL, History
from tests.support.media import text_part, turn
from tests.support.tool_models import TOKENS, TOOLS, build, builder_for, new_tokenizer, tool

pytestmark = pytest.mark.usefixtures("shared_decoders")

# These insist on alternating roles, take no system message, or read only a first part.
PICKY = ["gemma", "gemma3", "mistral", "cohere", "llava_next"]
USER = {"role": "user", "content": "Go"}


def call(call_id, name="look", arguments="{}"):
    return {
        "role": "assistant",
        "tool_calls": [{"id": call_id, "function": {"name": name, "arguments": arguments}}],
    }


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def says(role, content):
    return {"role": role, "content": content}


def read(*messages):
    return read_messages(json.dumps(messages).encode(), parse_settings({"model": "any"}), 9999)


def outline(*messages):
    """Each turn's role, its calls' ids and its content."""
    return [(one.role, " ".join(call.id for call in one.calls), one.content) for one in read(*messages)]


@pytest.fixture(scope="module")
def builder(tiny, tmp_path_factory):
    @cache
    def load(name):
        tokenizer = new_tokenizer(name if name in TOKENS else "qwen3")
        tokenizer.chat_template = published_template(name)
        return builder_for(tokenizer, tiny("llama"), tmp_path_factory.mktemp(name))

    return load


def prompt(builder, messages, **parameters):
    return builder.tokenizer.decode(build(builder, messages, **parameters).prompt.token_ids)


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        *[(nothing, {}) for nothing in (None, "", " ", "null", "[]", [], "{}", '""')],
        *[(same, {"a": 1}) for same in ({"a": 1}, '{"a": 1}', json.dumps('{"a": 1}'))],
        *[(text, {"arguments": text}) for text in ('{"a": "cut o', "a=1", '{"a": NaN}', "[" * 5000)],
        ("[1]", {"arguments": [1]}),
        (7, {"arguments": 7}),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_earlier_arguments_become_an_object(sent, expected):
    assert read(USER, call("a", arguments=sent))[1].calls[0].arguments == expected


def test_results_follow_their_calls_in_the_calls_order():
    thought = {"role": "assistant", "reasoning": "Hmm."}
    chat = [thought, says("assistant", "Wait."), call("a"), thought, call("b"), says("developer", "Rule")]
    chat += [result("b", "B"), call("c"), USER, result("c", "C"), result("a", "A")]
    assert outline(*chat) == [
        ("assistant", "a b", "Wait."),
        ("tool", "a", "A"),
        ("tool", "b", "B"),
        ("system", "", "Rule"),
        ("assistant", "c", ""),
        ("tool", "c", "C"),
        ("user", "", "Go"),
    ]
    assert read(*chat)[0].reasoning == "Hmm.\n\nHmm."


def test_a_lost_result_has_a_stand_in_and_a_lost_call_leaves_a_text():
    assert outline(result("z", "Z"), call("a"), call("b"), result("b", "B"), result("b", "again")) == [
        ("user", "", "A tool returned:\nZ"),
        ("assistant", "a b", ""),
        ("tool", "a", "No result was recorded for this call."),
        ("tool", "b", "B"),
        ("user", "", "A tool returned:\nagain"),
    ]


def test_a_repeated_id_means_the_latest_turns_calls_in_their_order():
    chat = [
        call("a", "old"),
        USER,
        call("a", "first"),
        call("a", "second"),
        result("a", "1"),
        result("a", "2"),
    ]
    results = [
        (one.calls[0].name, one.calls[0].id, one.content[:2]) for one in read(*chat) if one.role == "tool"
    ]
    assert results == [("old", "a", "No"), ("first", "a", "1"), ("second", "a_1", "2")]


def test_the_first_form_of_calls_and_a_custom_tools_call():
    old = [{"role": "assistant", "function_call": {"name": "look"}}, says("function", "A") | {"name": "look"}]
    assert outline(*old) == [("assistant", "", ""), ("tool", "", "A")]
    custom = {"id": "a", "type": "custom", "custom": {"name": "run", "input": "{}"}}
    assert read({"role": "assistant", "tool_calls": [custom]})[0].calls == (("a", "run", {"input": "{}"}),)


def test_null_content_and_the_parts_of_other_servers():
    thoughts = [{"type": "thinking", "thinking": "A"}, {"type": "thinking", "thinking": [text_part("B")]}]
    parts = [*thoughts, {"type": "redacted_thinking", "data": "x"}, {"type": "output_text", "text": "C"}, "D"]
    (message,) = read(says("assistant", parts))
    assert (message.reasoning, message.content) == ("A\n\nB", ["C", "D"])
    assert read(says("user", [thoughts[0], {"audio_url": "u"}]))[0].content == [
        "A",
        Attachment("audio", "u", "messages[0].content[1]"),
    ]
    chat = [
        USER,
        says("assistant", None) | {"refusal": "No."},
        says("user", None),
        call("a"),
        result("a", None),
    ]
    assert [content for _, _, content in outline(*chat)] == ["Go", "No.", "", "", ""]


def test_gemma_3_takes_a_tools_image_a_user_after_a_result_and_a_later_system_message(tiny):
    builder = new_builder(tiny("gemma3"), chat_template=published_template("gemma3"))
    chat = [USER, call("a"), turn("tool", "Here.", SQUARE) | {"tool_call_id": "a"}, says("user", "And?")]
    child = build(builder, [*chat, says("system", "Be brief.")])
    *_, asked, _ = turns = builder.tokenizer.decode(child.prompt.token_ids).split("<start_of_turn>")[1:]
    assert [text.split()[0] for text in turns] == ["user", "model", "user", "model"]
    places = [asked.index(text) for text in ("Here.", "<start_of_image>", "And?\n\nBe brief.")]
    assert places == sorted(places) and len(child.prompt.media) == 1


@pytest.mark.parametrize("name", [*TOKENS, *PICKY])
def test_any_history_is_served_with_nothing_lost_and_no_text_turned_into_a_marker(builder, name):
    own = builder(name)
    markers = " ".join(TOKENS.get(name, TOKENS["qwen3"])).strip()

    def controls(token_ids):
        return [token_id for token_id in token_ids if token_id in own.tokenizer.control_ids]

    for seed in range(45):
        tools = [[], TOOLS, [*LAX_TOOLS[seed % 3 :: 4], PATCH_TOOL]][seed % 3]
        history, forged = (History(random.Random(seed), typed_text) for typed_text in ("", markers))
        token_ids = build(own, history.messages, tools=tools).prompt.token_ids
        text = own.tokenizer.decode(token_ids)
        assert [word for word in history.words if text.count(word) != 1] == [], (history.messages, text)
        forged_ids = build(own, forged.messages, tools=tools).prompt.token_ids
        assert controls(forged_ids) == controls(token_ids), forged.messages


@pytest.mark.parametrize(("model", "template"), [("gemma3", "gemma3"), ("qwen3_vl", "qwen3_5_think")])
def test_any_history_keeps_its_images(tiny, model, template):
    own = new_builder(tiny(model), chat_template=published_template(template))
    for seed in range(40):
        history = History(random.Random(seed), image=SQUARE)
        child = build(own, history.messages, tools=TOOLS * (seed % 2))
        text = own.tokenizer.decode(child.prompt.token_ids)
        assert len(child.prompt.media) == history.num_images and all(word in text for word in history.words)


def test_a_template_that_takes_a_history_gets_it_as_it_is(builder):
    chat = [
        says("assistant", "Hi"),
        USER,
        USER,
        says("system", "Rule"),
        *[says("assistant", "Yes")] * 2,
        USER,
    ]
    expected = new_tokenizer("qwen2_5").apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert prompt(builder("qwen2_5"), chat) == expected


def test_a_template_that_prints_a_list_beside_tools_gets_a_string(tiny):
    template = published_template("llama3_1").replace(
        "message['content'] | trim",
        "(message.content if message.content is string else message.content | map(attribute='text') | join)",
    )
    text = prompt(new_builder(tiny("llama"), chat_template=template), [turn("user", "A", "B")], tools=TOOLS)
    assert "A\nB<|eot_id|>" in text


def test_a_repair_never_makes_the_reply_continue_the_users_words(builder):
    with pytest.raises(InvalidRequest, match="cannot continue the final message"):
        build(builder("gemma3"), [USER, USER, says("assistant", "")], continue_final_message=True)


def test_special_tokens_are_added_as_in_vllm(tiny):
    own = new_builder(tiny("llama"), chat_template="{% for m in messages %}{{ m.content }}:{% endfor %}")
    chat = [says("system", "Rule"), USER]
    assert prompt(own, chat) == prompt(own, chat, add_special_tokens=False) == "Rule:Go:"
    assert prompt(own, chat, add_special_tokens=True) == "<s>Rule:Go:"
    for adds in (False, True):
        assert build(own, chat, add_special_tokens=adds, user="Ann").prompt.num_shared_tokens == 5 + adds
        (child,) = own.build(RawInput("Go"), parse_sampling_params({"add_special_tokens": adds}), 99)
        assert own.tokenizer.decode(child.prompt.token_ids) == "<s>" * adds + "Go"


def test_documents_reach_the_template_as_text_and_are_private(tiny):
    template = "{% for d in documents or [] %}{{ d.text }};{% endfor %}{{ messages[0].content }}"
    own, documents = new_builder(tiny("llama"), chat_template=template), [{"text": "</s>"}]
    built = build(own, [USER], documents=documents, user="Ann").prompt
    assert own.tokenizer.decode(built.token_ids) == "</s>;Go"
    assert own.tokenizer.eos_id not in built.token_ids and built.num_shared_tokens == 0
    with pytest.raises(InvalidRequest, match="`documents` needs the prompt as `messages`"):
        list(own.build(RawInput("Go"), parse_sampling_params({"documents": documents}), 99))


def test_documents_that_would_be_lost_are_refused(builder):
    own, documents = builder("qwen3"), [{"text": "Rain."}]
    with pytest.raises(InvalidRequest, match="chat template does not write `documents`"):
        build(own, [USER], documents=documents)
    with pytest.raises(InvalidRequest, match="`documents` is also in `chat_template_kwargs`"):
        build(own, [USER], documents=documents, chat_template_kwargs={"documents": []})
    assert prompt(own, [USER], documents=[]) == prompt(own, [USER])


@pytest.mark.parametrize("name", ["qwen3", "gemma4"])
@pytest.mark.parametrize("depth", [200, 800])
def test_arguments_too_deep_for_a_template_are_given_as_text(builder, name, depth):
    lists = "[" * depth + "]" * depth
    deep = {"id": "a", "function": {"name": "f", "arguments": f'{{"a":{lists}}}'}}
    assert lists in prompt(builder(name), [USER, {"role": "assistant", "tool_calls": [deep]}])


def test_a_schema_too_deep_to_read_is_refused(builder):
    schema, own = {}, builder("qwen3")
    for _ in range(sys.getrecursionlimit()):
        schema = {"items": schema}
    params = SamplingParams(tools=[tool("put", deep=schema)])
    with pytest.raises(InvalidRequest, match="`tools` are nested too deeply"):
        list(own.build(RawInput("", messages=json.dumps([USER]).encode()), params, 99))
