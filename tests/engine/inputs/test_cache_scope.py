"""What different salts and users share: where a prompt's private part begins, and the caches."""

import json
from functools import partial

import pytest

from despina import Engine
from despina.engine.inputs.media_processor import MediaProcessor
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.kv_cache.block_hashes import BlockHashes
from despina.engine.request import CacheScope, Prompt, Request, Span
from despina.engine.runner.encoder_runner import EncoderRunner
from tests.engine.inputs.test_prompt import UNTILED, new_builder
from tests.support.cases import CLIPS, SQUARE
from tests.support.harness import SMALL
from tests.support.media import picture, turn
from tests.support.tool_models import (
    CALLS,
    TOKENS,
    TOOLS,
    build,
    builder_for,
    calling,
    new_tokenizer,
    results,
)

SYSTEM = {"role": "system", "content": "Answer for the shop, and be brief about it."}
SECRET = {"role": "user", "content": "Zebra 4711 is my password, so keep it safe."}
LATER = [{"role": "assistant", "content": "Noted."}, {"role": "user", "content": "Again?"}]
TURNS = "{% for m in messages[1:] %}[{{ m.role }}]BEFORE{{ m.content }}{% endfor %}[assistant]"
IN_FIRST_TURN = TURNS.replace("BEFORE", "{% if loop.first %}{{ messages[0].content }} {% endif %}")
IN_LAST_TURN = TURNS.replace("BEFORE", "{% if loop.last %}{{ messages[0].content }} {% endif %}")
PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
ALL_SYSTEM_FIRST = "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}" + PLAIN
NEEDS_DOCUMENTS = "{{ raise_exception('no') if 'shop' in messages[0].content and not documents }}" + PLAIN
TEXT = SYSTEM["content"]


def shared_text(builder, messages, **parameters):
    prompt = build(builder, messages, user="alice", **parameters).prompt
    assert prompt.token_ids == build(builder, messages, **parameters).prompt.token_ids
    return builder.tokenizer.decode(prompt.token_ids[: prompt.num_shared_tokens])


@pytest.mark.parametrize("name", TOKENS)
def test_a_published_template_shares_the_system_text_and_tools_and_no_word_of_the_user(name, tiny, tmp_path):
    builder = builder_for(new_tokenizer(name), tiny("llama"), tmp_path)
    first = shared_text(builder, [SYSTEM, SECRET], tools=TOOLS)
    assert TEXT in first and "wake-up" in first and "Zebra" not in first
    # With the same boundary in later turns, the user finds the earlier turns' blocks.
    longer = [SYSTEM, SECRET, calling(CALLS[:1]), *results(CALLS[:1]), *LATER]
    assert shared_text(builder, longer, tools=TOOLS) == first


def test_a_recurrent_model_finds_the_end_of_the_system_text_without_a_user(tiny, tmp_path):
    """It saves its state there."""
    builder = builder_for(new_tokenizer(next(iter(TOKENS))), tiny("lfm2"), tmp_path)
    prompt = build(builder, [SYSTEM, SECRET]).prompt
    head = builder.tokenizer.decode(prompt.token_ids[: prompt.num_shared_tokens])
    assert TEXT in head and "Zebra" not in head


@pytest.mark.parametrize(
    ("template", "messages", "options", "expected"),
    [
        (IN_FIRST_TURN, [SYSTEM, SECRET, *LATER], {}, f"[user]{TEXT}"),
        (IN_LAST_TURN, [SYSTEM, SECRET], {}, f"[user]{TEXT}"),
        (IN_LAST_TURN, [SYSTEM, SYSTEM | {"role": "user"}, *LATER], {}, "[user]"),
        (PLAIN, [SECRET | {"content": "DespinaStandsIn"}], {}, "[user]"),
        (PLAIN, [SYSTEM, LATER[0], SECRET], {}, f"[system]{TEXT}["),
        (ALL_SYSTEM_FIRST, [SYSTEM, SECRET, SECRET | {"role": "system"}], {}, TEXT),
        ("Last: {{ messages[-1].content }}" + PLAIN, [SYSTEM, SECRET], {}, "Last:"),
        ("{{ mood }}{{ documents or '' }}" + PLAIN, [SECRET], {"mood": "Calm", "documents": [{}]}, "Calm["),
        (NEEDS_DOCUMENTS, [SYSTEM, SECRET], {"documents": [{}]}, ""),
    ],
)
def test_an_odd_template_shares_nothing_of_the_users(tiny, tmp_path, template, messages, options, expected):
    tokenizer = new_tokenizer("smollm2")
    # A template that has no system message to move writes its turns plainly.
    tokenizer.chat_template = (
        "{% if messages[0].role == 'system' or mood %}" + template + "{% else %}" + PLAIN + "{% endif %}"
    )
    builder = builder_for(tokenizer, tiny("llama"), tmp_path)
    assert shared_text(builder, messages, chat_template_kwargs=options).rstrip() == expected


@pytest.mark.parametrize(("spans", "num_shared_blocks"), [([], 2), ([Span(5, 10)], 2), ([Span(5, 12)], 1)])
def test_a_block_is_private_if_any_of_its_tokens_sees_a_private_one(spans, num_shared_blocks):
    def hashes(user):
        prompt = Prompt([7] * 20, bidirectional_spans=spans, num_shared_tokens=10)
        request = Request(0, prompt, 1, scope=CacheScope(user=user))
        return set(BlockHashes(request, 4).of_full_blocks(prompt.token_ids, 20))

    assert len(hashes(b"alice") & hashes(b"bob")) == len(hashes(b"alice") & hashes(b"")) == num_shared_blocks


@pytest.fixture(scope="module")
def engine(tiny):
    settings = SMALL | {"block_size": 4, "chat_template": PLAIN, "mm_processor_kwargs": UNTILED}
    with Engine(tiny("idefics3"), **settings) as engine:
        yield engine


def num_cached(engine, **request):
    return engine.generate(max_tokens=1, **request).num_cached_tokens


def test_a_right_guess_at_another_users_turn_finds_no_more_than_a_wrong_one(engine):
    ask = partial(num_cached, engine, cache_salt="guesses")
    right = [SYSTEM, SECRET]
    wrong = [SYSTEM, SECRET | {"content": "Other words"}]
    assert ask(messages=right, user="alice") == 0
    num_shared = ask(messages=wrong, user="bob")
    assert num_shared >= 16
    for others in (
        {"user": "carol"},
        {},
        {"safety_identifier": "alice"},
        {"user": "alice", "prompt_cache_key": "a"},
        {"user": "ali", "safety_identifier": "ce"},
        {"user": "dave"},  # after a request without a user has sent it too
    ):
        assert ask(messages=right, **others) == num_shared
    assert ask(messages=[*right, *LATER], user="alice") > num_shared + 16
    assert ask(messages=right, user="alice", cache_salt="another") == 0
    assert ask(messages=right, user="alice", cache_salt=None) == 0


@pytest.mark.parametrize("prompt", [{"text": TEXT}, {"prompt_token_ids": list(range(30, 60))}])
def test_a_raw_prompt_is_private_as_a_whole(engine, prompt):
    ask = partial(num_cached, engine, **prompt)
    assert [ask(user="alice"), ask(user="bob"), ask(), ask(cache_salt="alice")] == [0, 0, 0, 0]
    assert ask(user="alice") == ask() > 0


def test_an_image_is_processed_and_encoded_once_for_each_salt_and_user(engine, monkeypatch):
    work = []

    def count_calls(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kw: work.append(name) or original(*args, **kw))

    count_calls(MediaProcessor, "_decode_and_process")
    count_calls(EncoderRunner, "start")
    messages = [SYSTEM, turn("user", picture(64, 64, 77), "Who is this?")]
    found = []
    for scope in ({"user": "alice"}, {"user": "bob"}, {}, {"cache_salt": "alice"}):
        work.clear()
        found.append(num_cached(engine, messages=messages, **scope))
        num_cached(engine, messages=[SYSTEM, *LATER[::-1], messages[1]], **scope)
        assert work == ["_decode_and_process", "start"]
    text_only = num_cached(engine, messages=[SYSTEM, SECRET], user="erin")
    assert found[1:] == [text_only, text_only, 0] and text_only > 0


@pytest.mark.parametrize(
    ("name", "raw"),
    [
        ("whisper", RawInput("", audio=[CLIPS[0]])),
        ("mllama", RawInput("", messages=json.dumps([turn("user", SQUARE, "Why?")]).encode())),
    ],
)
def test_media_for_cross_attention_have_a_key_for_each_salt_and_user(tiny, name, raw):
    builder = new_builder(tiny(name))

    def key(**scope):
        child = next(builder.build(raw, SamplingParams(**scope), 400))
        return child.prompt.all_media[0].key

    keys = [key(), key(user="a"), key(user="b"), key(cache_salt="a"), key(user="a")]
    assert len(set(keys)) == 4 and keys[1] == keys[4]


def test_a_salt_does_not_turn_prefix_caching_on(tiny):
    with Engine(tiny("llama"), enable_prefix_caching=False, block_size=4, **SMALL) as engine:
        assert [num_cached(engine, text=TEXT, cache_salt="a", user="a") for _ in range(2)] == [0, 0]
