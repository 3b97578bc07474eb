"""Tools with lax schemas, and custom tools, in each way of writing arguments."""

import json
import random
from functools import cache

import pytest

from despina import InvalidRequest
from despina.engine.outputs.joining import join_outputs
from tests.engine.chat.test_call_streams import FORMATS as ALL_FORMATS
from tests.engine.chat.test_call_streams import written as written_in_history
from tests.engine.chat.test_formats import QUESTION, Model, written_by_template
from tests.support.call_templates import OWN_TEMPLATES, tokenizer_for
from tests.support.clients import published_template
from tests.support.histories import LAX, PATCH, PATCH_GRAMMAR, custom_tool
from tests.support.tool_models import (
    build,
    builder_for,
    new_tokenizer,
    stream_reply,
    strict_tool,
    tool,
    typed,
)

FORMATS = ["qwen2_5", "qwen3_coder", "glm4moe", "gemma4"]
NESTED = r"""
?start: value
value.2: "[" [value ("," value)*] "]" | LINE "\n" | SIGNED_NUMBER | "nil"i | ("a".."c")~2..3
LINE: "#" /.*/
%import common (SIGNED_NUMBER, WS_INLINE)
%ignore WS_INLINE
"""
# A syntax and a definition, with texts that match and texts that do not.
GRAMMARS = {
    "text": (None, "", ['a "b"\n\\n\t😀 ', "12", ""], []),
    "regex": ("regex", r'^\d{2}"(\n|x)\\$', ['12"\n\\', '00"x\\'], ['12"n\\', ' 12"x\\', '12"x\\y']),
    "lark": ("lark", PATCH_GRAMMAR, [PATCH, PATCH[:-1]], [PATCH.replace("+\n", "\n"), PATCH[:-3], ""]),
    "recursive": (
        "lark",
        NESTED,
        ['[[#a\\"</b>\n, -1.5], NIL, [], abc]', "#\n"],
        ["[[1]", "[#a]", "a b c d"],
    ),
}


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    @cache
    def load(name):
        tokenizer = new_tokenizer(name)
        return Model(builder_for(tokenizer, tiny("llama"), tmp_path_factory.mktemp(name)), tokenizer)

    return load


@pytest.fixture(scope="module")
def any_model(tiny, tmp_path_factory):
    @cache
    def load(name):
        tokenizer = tokenizer_for(OWN_TEMPLATES.get(name) or published_template(name))
        return Model(builder_for(tokenizer, tiny("llama"), tmp_path_factory.mktemp(name)), tokenizer)

    return load


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("case", LAX)
def test_a_lax_part_is_left_free_and_the_rest_still_holds(model, name, case):
    own, (schema, value) = model(name), LAX[case]
    tools = [tool("put", ["odd", "count"], odd=schema, count=typed("integer", maximum=9))]
    child = build(own.builder, QUESTION, tools=tools)
    good, bad = ([("put", {"odd": value, "count": count})] for count in (9, 10))
    written = written_by_template(own, name, good)
    assert own.allows(child, written) and own.read(child, written)[2] == good
    assert not own.allows(child, written_by_template(own, name, bad))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "parameters",
    [
        {"type": "dict", "properties": {"a": typed("integer")}, "required": None},
        {"type": "array", "properties": None},
        {"$ref": "#/$defs/Gone"},
        {"properties": {"a": typed("integer")}, "required": ["a", "b"], "additionalProperties": False},
        {"properties": {"a": typed("integer")}, "patternProperties": {"(": True}},
    ],
)
def test_a_lax_schema_of_the_arguments_as_a_whole(model, name, parameters):
    own, calls = model(name), [("put", {"a": 1, "b": 2} if parameters.get("required") else {"a": 1})]
    tools = [{"type": "function", "function": {"name": "put", "parameters": parameters}}]
    child, written = build(own.builder, QUESTION, tools=tools), written_by_template(own, name, calls)
    assert own.allows(child, written) and own.read(child, written)[2] == calls


def test_only_the_faulty_member_of_an_argument_is_freed(model):
    own, members = model("qwen2_5"), {"odd": LAX["contradiction"][0], "count": typed("integer")}
    place = typed("object", properties=members, required=[*members])
    child = build(own.builder, QUESTION, tools=[tool("put", ["at"], at=place)])
    for count in (1, "one"):
        written = written_by_template(own, "qwen2_5", [("put", {"at": {"odd": [], "count": count}})])
        assert own.allows(child, written) == (count == 1)


@pytest.mark.parametrize(
    "case", ["unknown type", "dangling reference", "circular reference", "bound as text"]
)
def test_a_strict_tool_is_refused_for_a_lax_part(model, case):
    own = model("qwen2_5")
    with pytest.raises(InvalidRequest, match=r"`tools\[0\].function.parameters` is not valid"):
        own.matcher(build(own.builder, QUESTION, tools=[strict_tool("put", odd=LAX[case][0])]))


def streamed(own, child, token_ids, reason="stop"):
    """The output of a reply whose tokens come one by one."""
    return join_outputs(stream_reply(own.builder, child, token_ids, lambda: 1, reason))


@pytest.mark.parametrize("name", ALL_FORMATS)
@pytest.mark.parametrize("kind", GRAMMARS)
def test_a_custom_tools_text_is_held_to_its_grammar_and_comes_back_as_text(any_model, name, kind):
    own, (syntax, definition, good, bad) = any_model(name), GRAMMARS[kind]
    tools, choice = [tool("other"), custom_tool("run", syntax, definition)], custom_tool("run")
    child = build(own.builder, QUESTION, tools=tools, tool_choice=choice)

    def reply_with(text):
        reply = written_in_history(own, [("run", {"input": "TEXT"})], tools)
        if "='TEXT'" in reply:  # in Python's form, a grammar's text has JSON's quotes
            return reply.replace("'TEXT'", json.dumps(text))
        return written_in_history(own, [("run", {"input": text})], tools)

    assert not own.allows(child, written_in_history(own, [("other", {})], tools))
    assert [text for text in bad if own.allows(child, reply_with(text))] == []
    for text in good:
        assert own.allows(child, reply_with(text)), reply_with(text)
        output = streamed(own, child, own.encode(reply_with(text)))
        (call,) = output.tool_calls
        assert call.as_openai() == {"id": call.id, "type": "custom", "custom": {"name": "run", "input": text}}
        pieces = [delta.as_json()["input"] for delta in output.tool_call_deltas]
        assert "".join(pieces) == text and len(pieces) > len(text) // 4


def test_a_text_that_a_recursive_grammar_lets_hold_the_closing_tag_is_an_error(any_model):
    own, tools = any_model("qwen3_coder"), [custom_tool("run", "lark", NESTED)]
    child = build(own.builder, QUESTION, tools=tools)
    reply = written_in_history(own, [("run", {"input": "[#a</parameter>b\n]"})], tools)
    assert own.allows(child, reply)
    with pytest.raises(InvalidRequest, match="the text for the tool run has </parameter>"):
        streamed(own, child, own.encode(reply))


@pytest.mark.parametrize("name", FORMATS)
def test_a_custom_call_that_is_cut_off_has_the_start_of_its_text(model, name):
    own, texts = model(name), set()
    child = build(own.builder, QUESTION, tools=[custom_tool("run")])
    token_ids = own.encode(written_by_template(own, name, [("run", {"input": 'a"\nb'})]))
    for end in range(1, len(token_ids)):
        texts.update(call.arguments for call in streamed(own, child, token_ids[:end], "length").tool_calls)
    assert {"", 'a"', 'a"\nb'} <= texts and all('a"\nb\n'.startswith(text) for text in texts)


def test_the_model_reads_the_grammar_and_may_escape_any_character(model):
    own = model("qwen2_5")
    child = build(own.builder, QUESTION, tools=[custom_tool("patch", "lark", PATCH_GRAMMAR), tool("other")])
    assert "%import common.LF" in own.builder.tokenizer.decode(child.prompt.token_ids)
    written = written_by_template(own, "qwen2_5", [("patch", {"input": PATCH}), ("other", {})])
    written = written.replace("😀", r"\ud83d\uDE00").replace("é", r"\u00e9")
    assert own.allows(child, written)
    calls = streamed(own, child, own.encode(written)).tool_calls
    assert [(call.is_custom, call.arguments) for call in calls] == [(True, PATCH), (False, "{}")]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "gemma4"])
def test_whatever_a_recursive_grammar_allows_matches_it(model, name):
    own, rng = model(name), random.Random(0)
    tools = [custom_tool("run", "lark", r'start: "\"" start "\n" | "\\"')]
    child = build(own.builder, QUESTION, tools=tools, tool_choice="required", parallel_tool_calls=False)
    texts = {streamed(own, child, own.babble(child, rng)).tool_calls[0].arguments for _ in range(12)}
    assert len(texts) > 1
    assert all(text == '"' * (len(text) // 2) + "\\" + "\n" * (len(text) // 2) for text in texts)


@pytest.mark.parametrize(
    ("syntax", "definition", "message"),
    [
        ("lark", 'begin: "a"', "does not define start"),
        ("lark", 'start: "a"\nother: ("b"', "in line 2 of the grammar"),
        ("lark", "start: %json {}", "'%json' is not supported"),
        ("lark", "start: /a(?=b)/", "a look-around"),
        ("lark", "start: A\n%import common.A", "`common` does not have"),
        ("regex", "(a", "brackets do not match"),
        ("ebnf", "a", "Invalid enum value 'ebnf'"),
    ],
)
def test_a_custom_tools_bad_grammar_is_named(model, syntax, definition, message):
    own = model("qwen2_5")
    with pytest.raises(InvalidRequest, match=rf"`tools\[0\](.custom.format)?` is not valid: .*{message}"):
        own.matcher(build(own.builder, QUESTION, tools=[custom_tool("run", syntax, definition)]))
