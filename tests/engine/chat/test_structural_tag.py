"""The grammars of structural tags, in the shapes that Dynamo's tool parsers ask for."""

import pytest
from llguidance import LLMatcher, LLTokenizer

from despina.engine.chat.reply_grammar import ReplyGrammar
from despina.engine.structured_output.grammar_source import write_grammars
from despina.engine.structured_output.lark import SpecialTokens
from tests.support.tokenizers import byte_level

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<arg_key>", "</arg_key>"]


def node(kind, **fields):
    return {"type": kind, **fields}


def value(style="json", schema=SCHEMA):
    return node("json_schema", json_schema=schema, style=style)


def tag(begin, content, end):
    return node("tag", begin=begin, content=content, end=end)


def constant(text):
    return node("const_string", value=text)


def triggered(one_tag, trigger="<tool_call>", **options):
    return node("triggered_tags", triggers=[trigger], tags=[one_tag], **options)


def allows(markers, form, text, stage="answer"):
    tokenizer = byte_level(markers, adds_bos=False)
    as_json = tokenizer.backend_tokenizer.to_str()
    native = LLTokenizer(as_json, eos_token=tokenizer.eos_token_id)
    grammar = ReplyGrammar("think", stage, None, structural_tag=node("structural_tag", format=form))
    specials = SpecialTokens(native, as_json, [tokenizer.eos_token_id])
    matcher = LLMatcher(native, write_grammars(grammar, specials).texts[0], log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(tokenizer.encode(text)) and matcher.is_accepting()


HERMES = tag('<tool_call>\n{"name": "f", "arguments": ', value(), "}\n</tool_call>")
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
QWEN = tag("<tool_call>\n<function=f>\n", value("qwen_xml"), "\n</function>\n</tool_call>")
QWEN_CALL = "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
GLM_CALL = "<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"
DSML = "\uff5cDSML\uff5c"
DEEPSEEK = tag("<f>\n", value("deepseek_xml"), "</f>\n")
DEEPSEEK_CALL = f'<f>\n<{DSML}parameter name="a" string="false">1</{DSML}parameter>\n</f>\n'
NUMBERED = tag("f:", node("sequence", elements=[node("regex", pattern=r"\d+"), constant("="), value()]), ";")
THOUGHT = tag("<think>", node("any_text", excludes=["no"]), ["</think>", "</tool_call>"])

# Each form, the replies that it allows, and some that it does not.
CASES = {
    "auto": (
        triggered(HERMES),
        ["", "a < b <think>", CALL, f"Well: {CALL} and {CALL}."],
        ["<tool_call>", CALL.replace("1", '"1"'), CALL.replace('"f"', '"g"'), f"{CALL}<tool_call> x"],
    ),
    "required": (triggered(HERMES, at_least_one=True), [CALL, f"{CALL}\n{CALL}"], ["", "x", f"x{CALL}"]),
    "single": (triggered(HERMES, stop_after_first=True), ["x", f"x{CALL}"], [CALL * 2, f"{CALL}x"]),
    "named": (triggered(HERMES, at_least_one=True, stop_after_first=True), [CALL], ["x", CALL * 2]),
    "qwen_xml": (
        triggered(QWEN, "<tool_call>\n<function="),
        ["x", f"x{QWEN_CALL}\n{QWEN_CALL}"],
        [QWEN_CALL.replace("1", "one"), QWEN_CALL.replace("=a", "=b")],
    ),
    "lax": (
        triggered(QWEN | {"content": value("qwen_xml", True)}),
        [QWEN_CALL, QWEN_CALL.replace("=a", "=b").replace("1", "one")],
        [QWEN_CALL.replace("=f", "=g")],
    ),
    "glm_xml": (
        triggered(tag("<tool_call>f", value("glm_xml"), "</tool_call>"), excludes=MARKERS[1:]),
        ["x", f"x{GLM_CALL}{GLM_CALL}"],
        ["x</tool_call>", "<think>", GLM_CALL.replace("1", "one")],
    ),
    "deepseek_xml": (
        node("tags_with_separator", tags=[DEEPSEEK], separator="", at_least_one=True),
        [DEEPSEEK_CALL, DEEPSEEK_CALL * 2],
        ["", DEEPSEEK_CALL.replace("1", "one")],
    ),
    "list": (
        node("tags_with_separator", tags=[NUMBERED], separator=","),
        ["", 'f:0={"a": 1};,f:12={"a": 2};'],
        ['f:={"a": 1};', 'f:0={"a": 1};,'],
    ),
    "text in a tag": (
        node("sequence", elements=[node("optional", content=THOUGHT), node("plus", content=constant("a"))]),
        ["a", "<think>yes</think>aa", "<think></tool_call>a"],
        ["", "<think>no</think>a", "<think>yes", "<think></think>b"],
    ),
    "text before a tag": (
        node("or", elements=[node("sequence", elements=[node("any_text"), HERMES]), constant("none")]),
        [CALL, f"So {CALL}", "none"],
        ["So"],
    ),
}


@pytest.mark.parametrize("markers", [[], MARKERS], ids=["plain", "special"])
@pytest.mark.parametrize("name", CASES)
def test_a_tag_allows_its_replies_and_no_others(markers, name):
    form, good, bad = CASES[name]
    assert [text for text in good if not allows(markers, form, text)] == []
    assert [text for text in bad if allows(markers, form, text)] == []


def test_a_thought_may_come_first():
    form = triggered(HERMES, at_least_one=True)
    assert allows(MARKERS, form, f"<think>So.</think>\n\n{CALL}", stage="start")
    assert allows(MARKERS, form, f"So.</think>{CALL}", stage="thought")
    assert not allows(MARKERS, form, CALL, stage="thought")


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        (node("token", token=3), "token"),
        (value() | {"any_order": True}, "any_order"),
        (value(schema={"type": "array", "uniqueItems": True}), "uniqueItems"),
        (triggered(HERMES, "<call>"), "no trigger"),
        (node("sequence", elements=[node("any_text"), value()]), "free text"),
    ],
)
def test_what_cannot_be_enforced_is_refused(form, cause):
    with pytest.raises(ValueError, match=cause):
        allows([], form, "")
