"""The `messages` input: its prompts against transformers', and its refusals."""

import base64
import io
import json

import pytest
import transformers as hf
from PIL import Image

from despina import Engine, InvalidRequest, LoadError
from despina.engine.chat.message_reader import read_messages
from despina.engine.chat.messages import Attachment
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.models.native import idefics3
from despina.engine.scheduler.scheduler import Scheduler
from tests.engine.inputs.test_prompt import IMAGE, UNTILED, new_builder
from tests.support.cases import CLIPS, SQUARE, TALL, WIDE
from tests.support.harness import SMALL
from tests.support.media import image_part, text_part, turn
from tests.support.oracle import Case, assert_output_matches
from tests.support.real_models import ONE_TILE, SMOLLM2, SMOLVLM

pytestmark = pytest.mark.usefixtures("shared_decoders")

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "Why?"},
]
LISTED = [turn(message["role"], message["content"]) for message in CHAT]
EACH = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]CONTENT{% endfor %}[assistant]"
PARTS = "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text | trim }}{% endfor %}"
TEMPLATES = {
    "adds strings": EACH.replace("CONTENT", "{{ '' + m.content }}"),
    "prints strings": EACH.replace("CONTENT", "{{ m.content | trim }}"),
    "walks lists": EACH.replace("CONTENT", PARTS),
    "lists from users only": EACH.replace(
        "CONTENT", "{% if m.role == 'user' %}" + PARTS + "{% else %}{{ m.content }}{% endif %}"
    ),
}


def tokens(builder, messages):
    (part,) = builder.build(RawInput("", messages=json.dumps(messages).encode()), SamplingParams(), 2000)
    assert not part.as_sent
    return part.prompt.token_ids


def text(builder, messages):
    return builder.tokenizer.decode(tokens(builder, messages))


def audio_part(clip):
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(clip).decode(), "format": "wav"}}


@pytest.fixture(scope="module")
def builder(tiny):
    return new_builder(tiny("idefics3"), mm_processor_kwargs=UNTILED, chat_template=TEMPLATES["walks lists"])


def test_smollm2_gets_transformers_tokens_from_strings_and_from_parts():
    expected = hf.AutoTokenizer.from_pretrained(SMOLLM2).apply_chat_template(CHAT, add_generation_prompt=True)
    builder, developer = new_builder(SMOLLM2), [CHAT[0] | {"role": "developer"}, *CHAT[1:]]
    assert tokens(builder, CHAT) == tokens(builder, LISTED) == expected["input_ids"]
    assert tokens(builder, developer) == expected["input_ids"]


def test_smolvlm_gets_transformers_tokens_with_parts_in_any_order():
    def chat(image):
        first = turn("user", "Is", image(WIDE), "like", image(TALL), "this", " one?")
        return [CHAT[0], first, CHAT[2], turn("user", image(SQUARE), "And this?")]

    processor = hf.AutoProcessor.from_pretrained(SMOLVLM)
    # Some revisions of the template drop content that is a string, so the oracle gets the same text as parts.
    listed = chat(lambda _: {"type": "image"})
    listed[0], listed[2] = LISTED[0], LISTED[2]
    prompt = processor.apply_chat_template(listed, add_generation_prompt=True)
    assert "Be brief." in prompt and "Hello." in prompt
    images = [Image.open(io.BytesIO(file)) for file in (WIDE, TALL, SQUARE)]
    (expected,) = processor(text=prompt, images=[images], **ONE_TILE)["input_ids"]
    assert tokens(new_builder(SMOLVLM, mm_processor_kwargs=ONE_TILE), chat(image_part)) == list(expected)


@pytest.mark.parametrize("name", ["paligemma", "fuyu", "llava", "pixtral", "mllama", "gemma3", "qwen2_vl"])
def test_one_turn_has_the_processors_tokens_with_or_without_a_template(tiny, oracle, name):
    (expected,) = oracle(name).inputs(Case("Why?", (WIDE,), is_bare=True))["input_ids"].tolist()
    builder = new_builder(tiny(name))
    assert tokens(builder, [turn("user", WIDE, "Why?")]) == expected
    if name == "paligemma":  # its format has the images first, and no turns
        assert tokens(builder, [turn("user", "Why?", WIDE)]) == expected
        assert text(builder, [turn("user", "A", WIDE), *CHAT[2:]]).endswith("<image><bos>A\nHello.\nWhy?\n")


def test_audio_parts(tiny, oracle):
    case = Case("Compare", audio=(CLIPS[2], CLIPS[0]), is_bare=True)
    messages = [turn("user", *map(audio_part, case.audio), case.text)]
    (expected,) = oracle("qwen2_audio").inputs(case)["input_ids"].tolist()
    assert tokens(new_builder(tiny("qwen2_audio")), messages) == expected


@pytest.mark.parametrize("template", TEMPLATES)
def test_each_kind_of_template_gets_the_content_that_it_expects(tiny, template):
    expected = "<s>[system]Be brief.[user]Hi[assistant]Hello.[user]Why?[assistant]"
    for name, settings in (("llama", {}), ("idefics3", {"mm_processor_kwargs": UNTILED})):
        builder = new_builder(tiny(name), chat_template=TEMPLATES[template], **settings)
        assert text(builder, CHAT) == text(builder, LISTED) == expected
    assert text(builder, [turn("user", "A", SQUARE, "B")]) == f"<s>[user]A{IMAGE}B[assistant]"


@pytest.mark.parametrize(
    "typed", [["<s>a</s>"], ["<image>"], ["<end_of_", "utterance>"], ["< ", " /", "s>"], ["<</s>/s>"]]
)
def test_typed_special_tokens_stay_text_even_across_parts(builder, typed):
    token_ids = tokens(builder, [turn("user", *typed), turn("assistant", *typed)])
    joined = "".join(part.strip() for part in typed)
    assert builder.tokenizer.decode(token_ids) == f"<s>[user]{joined}[assistant]{joined}[assistant]"
    assert builder.tokenizer.special_ids.isdisjoint(token_ids[1:])


def test_an_image_in_a_tools_result_follows_it(builder):
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look"}}]}
    result = turn("tool", "Here.", SQUARE) | {"tool_call_id": "a"}
    assert text(builder, [CHAT[1], call, result]).endswith(f"question.[user]{IMAGE}[assistant]")


def test_no_second_bos_behind_a_stray_line_break(tiny):
    builder = new_builder(tiny("idefics3"), chat_template="\n" + TEMPLATES["walks lists"])
    assert text(builder, CHAT[1:2]) == "<s>[user]Hi[assistant]"


def test_the_parts_that_vllms_clients_send(builder):
    url = "data:audio/wav;base64,AAAA"
    parts = [{"type": "audio_url", "audio_url": {"url": url}}, {"type": "refusal", "refusal": "No."}]
    (message,) = read_messages(
        json.dumps([{"role": "user", "content": parts}]).encode(), builder.settings, 99
    )
    assert message.content == [Attachment("audio", url, "messages[0].content[0]"), "No."]


def test_an_answer_can_be_sent_back_as_the_client_got_it(builder):
    extras = {"refusal": None, "annotations": [], "audio": None, "tool_calls": [], "function_call": None}
    assert tokens(builder, [CHAT[1], CHAT[2] | extras]) == tokens(builder, CHAT[1:3])


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "the prompt is empty"),
        ([turn("user", "")], "the prompt is empty"),
        ({"role": "user"}, "must be a JSON list"),
        ([{"role": "user"}], "the prompt is empty"),
        ([{"role": "user", "content": 5}], r"got `int` at `messages\[0\].content`"),
        ([turn("user", "\ud800")], r"\\ud800 is half of a surrogate pair"),
        (
            [CHAT[1], {"role": "critic", "content": "5"}],
            r"`messages\[1\]`: the role `critic` is not supported",
        ),
        (
            [{"role": "assistant", "tool_calls": [{"id": "a"}]}],
            r"`messages\[0\].tool_calls\[0\]` has neither `function` nor `custom`",
        ),
        ([{"role": "assistant", "audio": {"id": "a"}}], "`audio` is not supported"),
        (
            [turn("user", "a", {"type": "image_embeds"})],
            r"content\[1\]`: the type `image_embeds` is not supported",
        ),
        ([turn("user", {"type": "image_url"})], "but no key `image_url`"),
        ([turn("user", audio_part(CLIPS[0]))], "takes no `audio` input"),
        (
            [turn("user", SQUARE), turn("user", "a", b"\0")],
            r"image 1 \(`messages\[1\].content\[1\]`\): this is",
        ),
        ([turn("user", *[b"\0"] * 65)], "65 items, but `limit_mm_per_prompt` allows 64"),
        ([turn("user", "a", "b")] * 1000, "has 2000 parts, but the context holds 2000"),
        ([turn("user", *[b"\0"] * 500)], "more than 192 media items"),
    ],
)
def test_refusals(builder, messages, message):
    with pytest.raises(InvalidRequest, match=message):
        tokens(builder, messages)


def test_the_limit_on_text_leaves_media_aside(tiny):
    builder = new_builder(tiny("idefics3"), max_text_bytes=200)
    assert len(image_part(SQUARE)["image_url"]["url"]) > 200
    tokens(builder, [turn("user", SQUARE, "a")])
    for messages in ([turn("user", SQUARE, "a" * 200)], [turn("user", text_part('"url": "' + "a" * 200))]):
        with pytest.raises(InvalidRequest, match=r"over the limit of 200 \(`max_text_bytes`\)"):
            tokens(builder, messages)


def test_what_a_template_lacks_or_refuses_is_named(tiny):
    with pytest.raises(InvalidRequest, match="has no chat template"):
        tokens(new_builder(tiny("llama")), CHAT)
    with pytest.raises(LoadError, match="`chat_template` is no file"):
        new_builder(tiny("llama"), chat_template="missing.jinja")
    picky = "{% if messages | length > 3 %}{{ raise_exception('too chatty') }}{% endif %}" + EACH.replace(
        "CONTENT", "{{ m.content if m.role != 'system' }}"
    )
    builder = new_builder(tiny("llama"), chat_template=picky)
    assert text(builder, CHAT[:2]) == "<s>[user]Be brief.\n\nHi[assistant]"
    with pytest.raises(InvalidRequest, match="too chatty"):
        tokens(builder, CHAT[1:] * 2)


def test_a_later_turn_reuses_the_earlier_turns_kv_and_image_embeddings(tiny, oracle, monkeypatch):
    encodings, counts, forward, schedule = [], [], idefics3.SiglipEncoder.forward, Scheduler.schedule

    def counting(self):
        scheduled = schedule(self)
        counts.extend(end - start for _, start, end in scheduled.chunks)
        return scheduled

    monkeypatch.setattr(
        idefics3.SiglipEncoder, "forward", lambda *a, **k: encodings.append(1) or forward(*a, **k)
    )
    monkeypatch.setattr(Scheduler, "schedule", counting)
    sampling = {"max_tokens": 1, "logprobs": 3}
    with Engine(tiny("idefics3"), block_size=4, **SMALL) as engine:
        chat = [turn("user", SQUARE, "What is this?")]
        first = engine.generate(messages=chat, **sampling)
        assert_output_matches(first, oracle("idefics3").answer(Case("What is this?", (SQUARE,), True), 1))
        assert (len(encodings), sum(counts)) == (1, first.num_input_tokens)

        counts.clear()
        second = engine.generate(messages=json.dumps([*chat, *CHAT[2:]]), **sampling)
        whole = "<s>User:<image>What is this?User:Hello.User:Why?<end_of_utterance>Assistant:"
        assert_output_matches(second, oracle("idefics3").answer(Case(whole, (SQUARE,)), 1))
        num_shared = first.num_input_tokens - len(
            engine._frontend.input_processor.prompts.tokenizer.encode("</s>Assistant:", False)
        )
        assert (len(encodings), sum(counts)) == (1, second.num_input_tokens - num_shared // 4 * 4)

        # Behind another start no KV can serve, but the embeddings still do.
        engine.generate(messages=[CHAT[0], *chat], **sampling)
        assert len(encodings) == 1
        for request in ({"text": "a", "messages": chat}, {"messages": [{"role": object()}]}, {"text": chat}):
            with pytest.raises(InvalidRequest, match="`messages`"):
                engine.generate(**request)
