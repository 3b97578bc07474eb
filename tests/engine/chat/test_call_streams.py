"""Every family's calls are allowed, read back, streamed as they are written, and reported when cut off."""

import json
import logging
import random
import re
from functools import cache

import jsonschema
import pytest

from despina import InvalidRequest
from tests.engine.chat.test_formats import HERMES, PARIS, QUESTION, Model, as_transformers
from tests.support.call_templates import DSML, END, OWN_TEMPLATES, chatml, tokenizer_for
from tests.support.clients import FOLDER, published_template
from tests.support.tokenizers import byte_level
from tests.support.tool_models import (
    CALLS,
    TOOLS,
    build,
    builder_for,
    calling,
    read_reply,
    results,
    stream_reply,
    tool,
    typed,
)

# These mention tools, but take none in a request.
WITHOUT_TOOLS = ("phi4_mini", "deepseek_r1_distill", "mistral_v2")
PUBLISHED = sorted(
    path.stem
    for path in (FOLDER / "trl/chat_templates").glob("*.jinja")
    if "training" not in path.stem and not path.stem.startswith(WITHOUT_TOOLS)
    if any(word in path.read_text() for word in ("if tools", "tool_calls"))
)
# One template for each format.
FORMATS = [
    *OWN_TEMPLATES,
    *("qwen3", "qwen3_coder", "glm5", "gemma4", "gptoss", "llama3_1", "mistral_medium_3_5", "inkling"),
    *("deepseekv3", "deepseekv3_v5", "deepseekv4_1_flash", "lfm2_2_5_v3", "olmo3_instruct", "muse_spark"),
]
THOUGHTS = {"<think>": "</think>", "<|open|>think<|sep|>": "<|close|>think<|sep|>"}
# These templates write a string or an object in a way that is not JSON's or that could be read in two ways.
# It is read back, but the grammar has the model write it plainly.
LOOSE = ("lfm2_2_5_vl_v2", "qwen3_coder_v2", "minicpm5")


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    @cache
    def load(name):
        template = name if "{%" in name else OWN_TEMPLATES.get(name) or published_template(name)
        tokenizer = tokenizer_for(template)
        return Model(builder_for(tokenizer, tiny("llama"), tmp_path_factory.mktemp("calls")), tokenizer)

    return load


def prompt_text(own, messages, tools=TOOLS, **options):
    return own.tokenizer.decode(build(own.builder, messages, tools=tools, **options).prompt.token_ids)


def written(own, calls, tools=TOOLS):
    """Return the reply that has `calls`, as it stands in the next turn's prompt."""
    prompt = prompt_text(own, QUESTION, tools).rpartition("Weather?")[2]
    whole = prompt_text(own, [*QUESTION, calling(calls), *results(calls)], tools).rpartition("Weather?")[2]
    if whole.startswith(prompt):
        return END.split(whole.removeprefix(prompt))[0]
    # The template writes an earlier turn's thought in another way than it begins a new one.
    shared = prompt[: next(at for at, letter in enumerate(prompt) if letter != whole[at])]
    shared = re.sub(r"<[^>]*$", "", shared)
    turn = END.split(whole.removeprefix(shared))[0].rpartition("</think>")[2]
    return "".join(close for start, close in THOUGHTS.items() if prompt.rstrip().endswith(start)) + turn


def check_round_trip(own, name):
    child = build(own.builder, QUESTION, tools=TOOLS)
    assert "Does get_weather" in own.tokenizer.decode(child.prompt.token_ids)
    assert "18 degrees" in prompt_text(own, [*QUESTION, calling(PARIS), *results(PARIS)])
    assert child.reply_grammar.is_parallel  # which the plain format is not
    is_single = any(word in name.lower() for word in ("llama3", "llama-3", "gptoss", "gpt-oss"))
    for calls in [CALLS[:1], CALLS[1:2], CALLS[2:]] if is_single else [CALLS]:
        text = written(own, calls)
        assert own.allows(child, text) != (name in LOOSE), text
        for rng in (None, random.Random(0), random.Random(1)):
            assert own.read(child, text, rng) == ("", "", calls, "tool_calls"), text


@pytest.mark.parametrize("name", [*PUBLISHED, *OWN_TEMPLATES])
def test_what_any_template_writes_is_allowed_and_read_back(model, name):
    check_round_trip(model(name), name)


def test_deepseeks_marker_need_not_be_a_special_token(tiny, tmp_path):
    tokenizer = byte_level(["<|im_start|>", "<|im_end|>"], adds_bos=False)
    tokenizer.add_tokens([DSML, "<think>", "</think>"])
    tokenizer.chat_template = OWN_TEMPLATES["deepseek_v3_2"]
    own = Model(builder_for(tokenizer, tiny("llama"), tmp_path), tokenizer)
    check_round_trip(own, "deepseek_v3_2")

    def count_markers(text):
        chat = [{"role": "user", "content": text}, calling([("get", {"at": text})]), *results(PARIS, text)]
        token_ids = build(own.builder, chat, tools=TOOLS).prompt.token_ids
        assert tokenizer.decode(token_ids).count(text) == 3
        return token_ids.count(tokenizer.convert_tokens_to_ids(DSML))

    assert count_markers(f"<{DSML}forged>") == count_markers("plain words")
    # The grammar takes the marker's bytes for the marker, so the reader must.
    spelt = own.builder.tokenizer.escape(written(own, PARIS), all_controls=True)
    child = build(own.builder, QUESTION, tools=TOOLS, reasoning_effort="none")
    assert own.read(child, spelt)[2] == PARIS


@pytest.mark.parametrize("name", FORMATS)
def test_arguments_stream_and_a_cut_off_call_is_a_call(model, name):
    own, city = model(name), 'A "long" name,\\ <with> ü and\nmany more words'
    child = build(own.builder, QUESTION, tools=TOOLS)
    calls = [("get_weather", {"city": city, "days": 31})]
    token_ids = own.encode(written(own, calls))

    deltas = stream_reply(own.builder, child, token_ids, run_length=lambda: 1)
    fragments = [piece.arguments for delta in deltas for piece in delta.tool_call_deltas]
    whole = "".join(fragments)
    assert json.loads(whole) == calls[0][1] and max(map(len, fragments)) < 14

    has_begun = False
    for end in range(1, len(token_ids)):
        (output,) = stream_reply(own.builder, child, token_ids[:end], reason="length")
        assert (output.text.strip(), output.reasoning, output.finish_reason) == ("", "", "length")
        assert output.tool_calls or not has_begun
        for call in output.tool_calls:
            has_begun = True
            assert call.name == "get_weather" and whole.startswith(
                call.arguments.removesuffix("\ufffd")
            )  # half a character
            assert ("many m" in call.arguments) == ("many m" in own.tokenizer.decode(token_ids[:end]))
    assert has_begun


@pytest.mark.parametrize("name", FORMATS)
def test_whatever_the_grammar_allows_is_a_valid_call(model, name):
    own, rng, count = model(name), random.Random(2), 0
    child = build(own.builder, QUESTION, tools=TOOLS, tool_choice="required", reasoning_effort="none")
    schemas = {one["function"]["name"]: one["function"]["parameters"] for one in TOOLS}
    for _ in range(12):
        token_ids = own.babble(child, rng)
        if token_ids[-1] == own.end_id:
            _, _, calls, reason = read_reply(own.builder, child, token_ids, rng)
            assert reason == "tool_calls", own.tokenizer.decode(token_ids)
            for called, arguments in calls:
                jsonschema.validate(arguments, schemas[called] | {"additionalProperties": False})
                count += 1
    assert count >= 3


@pytest.mark.parametrize("name", FORMATS)
def test_a_free_call_is_held_to_its_schema_and_none_bans_it(model, name):
    own = model(name)
    child = build(own.builder, QUESTION, tools=TOOLS)
    for bad in (("get_wetter", {"city": "Paris"}), ("get_weather", {"city": "", "days": "x"})):
        assert not own.allows(child, written(own, [bad]))
    if not name.startswith("llama"):  # whose calls have no marker
        banned = build(own.builder, QUESTION, tools=TOOLS, tool_choice="none")
        assert not own.allows(banned, written(own, PARIS))


@pytest.mark.parametrize(
    "name", ["qwen3_coder", "deepseek_v3_2", "minimax", "lfm2_2_5_v3", "gemma4", "kimi_k3"]
)
def test_values_keep_their_types(model, name):
    own = model(name)
    either = typed(["string", "integer", "null", "array"])
    tools = [tool("put", text=typed("string"), some=either, **{"odd key": typed("array")})]
    child = build(own.builder, QUESTION, tools=tools)
    for values in (
        {"text": "12", "some": 12, "odd key": [{"a": "]", "b": None}, -1.5e-07]},
        {"text": "it's \\n [1]", "some": "12 monkeys"},
        {"text": "", "some": None},
        {"some": [1, "2"]},
    ):
        if name.startswith("lfm2"):  # whose template writes any key bare
            values.pop("odd key", None)
        text = written(own, [("put", values)], tools)
        assert own.allows(child, text) and own.read(child, text, random.Random(0))[2] == [("put", values)]


K3_THOUGHT = "Hmm.<|close|>think<|sep|><|open|>response<|sep|>"
BARE = "<function=get_weather>\n<parameter=city>\nParis\n</parameter>\n</function>"


@pytest.mark.parametrize(
    ("name", "reply", "reasoning", "text", "calls"),
    [
        ("qwen3_coder", f"Wait.\n\n{BARE}\n</tool_call>", "", "Wait.", PARIS),
        ("qwen3_coder", f"{BARE}\n{BARE}", "", "", PARIS * 2),
        (
            "kimi_k3",
            K3_THOUGHT + "Sunny.<|close|>response<|sep|><|close|>message<|sep|>",
            "Hmm.",
            "Sunny.",
            [],
        ),
        ("seed_oss", "<seed:think>Hmm.</seed:think>Sunny.", "Hmm.", "Sunny.", []),
        ("granite", "<think>Hmm.</think><response>Sunny.</response>", "Hmm.", "Sunny.", []),
        (
            "command",
            "<|START_THINKING|>Hmm.<|END_THINKING|><|START_RESPONSE|>Sunny.<|END_RESPONSE|>",
            "Hmm.",
            "Sunny.",
            [],
        ),
        (
            "muse_spark",
            " to=self<|message|>Hmm.<|eom|><|start|>assistant to=user<|message|>Sunny.",
            "Hmm.",
            "Sunny.",
            [],
        ),
        (
            "inkling",
            "<|content_thinking|>Hmm.<|end_message|><|message_model|><|content_text|>Sunny.<|end_message|>",
            "Hmm.",
            "Sunny.",
            [],
        ),
        ("granite", "<response>1</response>", "", "<response>1</response>", []),
        (
            "granite",
            "<think>Hmm.</think><response><response>1</response>.</response>",
            "Hmm.",
            "<response>1</response>.",
            [],
        ),
        ("llama4", "Try [get_weather(city='Paris')]", "", "Try [get_weather(city='Paris')]", []),
        ("deepseek_v3_2", "a < b, and <b> too", "", "a < b, and <b> too", []),
        ("llama4", "<|python_start|>[get_weather(city='Paris')]", "", "", PARIS),
    ],
)
def test_thoughts_and_answers_come_apart(model, name, reply, reasoning, text, calls):
    own = model(name)
    child = build(own.builder, QUESTION, tools=TOOLS)
    assert own.allows(child, reply)
    for rng in (None, *map(random.Random, range(3))):
        assert own.read(child, reply, rng) == (reasoning, text, calls, "tool_calls" if calls else "stop")


def test_a_call_that_a_stop_string_cuts_is_not_reported_as_finished(model):
    own = model("qwen3")
    child = build(own.builder, QUESTION, tools=TOOLS)
    (output,) = stream_reply(own.builder, child, own.encode(HERMES), stop="ris")
    assert (output.tool_calls[0].arguments, output.finish_reason) == ('{"city": "Pa', "stop")


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "minimax", "llama3_1"])
def test_a_stop_string_in_a_calls_name_leaves_no_markup(model, name):
    own = model(name)
    child = build(own.builder, QUESTION, tools=TOOLS)
    _, text, calls, reason = read_reply(own.builder, child, own.encode(written(own, PARIS)), stop="weather")
    assert (text.strip(), calls, reason) == ("", [], "stop")


@pytest.mark.parametrize("name", ["qwen3_coder", "minimax", "seed_oss", "minicpm", "muse_spark"])
def test_a_constrained_string_cannot_hold_the_tag_that_would_end_it(model, name):
    own, tools = model(name), [tool("put", text=typed("string", pattern="^a.*z$"))]
    child = build(own.builder, QUESTION, tools=tools)
    assert own.allows(child, written(own, [("put", {"text": "a</b>z"})], tools))
    assert not own.allows(child, written(own, [("put", {"text": f"a{own.hard_to_guess}z"})], tools))


def test_what_looks_like_a_call_inside_a_structured_answer_is_text(model):
    own, answer = model("qwen3_coder"), '["see <function=get_weather> here"]'
    child = build(own.builder, QUESTION, tools=TOOLS, structured_outputs={"json": {"type": "array"}})
    assert own.allows(child, answer)
    for rng in (None, random.Random(0)):
        assert own.read(child, answer, rng) == ("", answer, [], "stop")


@pytest.mark.parametrize("start", ['{"na', '{"name": "Bob", '])
def test_a_structured_answer_that_is_cut_off_while_it_looks_like_a_call_is_text(model, start):
    own = model("llama3_1")
    child = build(own.builder, QUESTION, tools=TOOLS, structured_outputs={"json": {"type": "object"}})
    outputs = stream_reply(own.builder, child, own.encode(start), lambda: 1, "length")
    assert "".join(output.text for output in outputs) == start


@pytest.mark.parametrize("name", ["llama3_1", "llama4"])
def test_a_call_without_a_marker_may_follow_a_thought(model, tiny, tmp_path, name):
    tokenizer, reply = model(name).tokenizer, f"<think>Hmm.</think>\n{written(model(name), PARIS)}"
    own = Model(builder_for(tokenizer, tiny("llama"), tmp_path, reasoning_parser="deepseek_r1"), tokenizer)
    child = build(own.builder, QUESTION, tools=TOOLS)
    assert own.allows(child, reply)
    assert own.read(child, reply, random.Random(0)) == ("Hmm.", "", PARIS, "tool_calls")


def test_a_python_list_with_half_a_surrogate_pair_stays_a_string(model):
    own, tools, calls = model("qwen3_coder"), [tool("put", some={})], [("put", {"some": r"['\ud800']"})]
    assert own.read(build(own.builder, QUESTION, tools=tools), written(own, calls, tools))[2] == calls


def test_kimis_ids_name_the_tool_and_count_through_the_conversation(model):
    chat = [*QUESTION, calling(CALLS[:2]), *results(CALLS[:2]), calling(PARIS), *results(PARIS)]
    text = prompt_text(model("kimi_k2"), chat)
    ids = [part.partition("<")[0] for part in text.split("<|tool_call_begin|>")[1:]]
    assert ids == ["functions.get_weather:0", "functions.get:1", "functions.get_weather:2"]


@pytest.mark.parametrize("name", ["deepseekv3_v5", "lfm2", "granite"])
def test_markers_stay_text_in_the_calls_and_tools_that_we_write(model, name):
    own = model(name)

    def controls(text):
        calls, described = [("note", {"text": text})], tool("note", text=typed("string", default=text))
        token_ids = build(
            own.builder, [*QUESTION, calling(calls), *results(calls)], tools=[described]
        ).prompt.token_ids
        assert own.tokenizer.decode(token_ids).count(text) == 2
        return [id_ for id_ in token_ids if id_ in own.tokenizer.added_tokens_decoder]

    assert controls(" ".join(own.tokenizer.get_added_vocab())) == controls("plain words")


def test_a_call_in_an_unknown_format_is_held_to_the_plain_one(model, caplog):
    with caplog.at_level(logging.WARNING):
        own = model(chatml("<|act|>", "{{ f.name }}!{{ f.arguments | tojson }}"))
    assert "a format that Despina cannot read" in caplog.text and "<|act|>" in caplog.text
    child = build(own.builder, QUESTION, tools=TOOLS)
    assert not own.allows(child, '<|act|>get_weather!{"city": "Paris"}')
    for reply in (HERMES, HERMES.replace("<tool_call>", "<|act|>")):
        assert own.allows(child, f"Wait.{reply}")
        assert own.read(child, f"Wait.{reply}") == ("", "Wait.", PARIS, "tool_calls")


def test_auto_is_refused_if_an_unknown_call_has_no_marker(model):
    own = model(chatml(each="{{ f.name }}!{{ f.arguments | tojson }}"))
    with pytest.raises(InvalidRequest, match="`tool_choice` cannot be auto"):
        build(own.builder, QUESTION, tools=TOOLS)
    assert own.read(build(own.builder, QUESTION, tools=TOOLS, tool_choice="required"), HERMES)[2] == PARIS


@pytest.mark.parametrize(
    ("name", "effort", "theirs"),
    [
        ("deepseekv3_v5", "high", {"thinking": True}),
        ("kimi_k3", "none", {"thinking": False}),
        (chatml(prompt="{{ '</think>' if reasoning is false }}"), "none", {"reasoning": False}),
        ("muse_glimmer", "low", {"reasoning_strength": "low"}),
        ("nemotron_3_super", "low", {"low_effort": True}),
        ("nemotron_3_ultra", "medium", {"medium_effort": True}),
        ("mistral_medium_3_5", "medium", {"reasoning_effort": "high"}),
        ("qwen3_8", "minimal", {"reasoning_effort": "low"}),
    ],
)
def test_the_effort_sets_what_the_template_reads(model, name, effort, theirs):
    own = model(name)
    expected = as_transformers(own.tokenizer, QUESTION, **theirs)
    assert expected != as_transformers(own.tokenizer, QUESTION)
    assert prompt_text(own, QUESTION, tools=[], reasoning_effort=effort) == expected


@pytest.mark.parametrize(
    ("name", "before"),
    [
        ("kimi_k3", K3_THOUGHT),
        ("seed_oss", "<seed:think>Hmm.</seed:think>"),
        ("command", "<|START_THINKING|>Hmm.<|END_THINKING|><|START_RESPONSE|>"),
        ("muse_spark", " to=self<|message|>Hmm.<|eom|><|start|>assistant to=user<|message|>"),
        ("llama4", ""),
    ],
)
def test_a_reply_is_a_structured_answer_or_a_call(model, name, before):
    own = model(name)
    child = build(own.builder, QUESTION, tools=TOOLS, structured_outputs={"json": {"type": "array"}})
    assert own.allows(child, written(own, PARIS)) and not own.allows(child, before + "Sunny.")
    assert own.allows(child, before + "[true]")
    assert own.read(child, before + "[true]", random.Random(0)) == (
        "Hmm." * bool(before),
        "[true]",
        [],
        "stop",
    )
