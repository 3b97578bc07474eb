"""Texts get the tokens that transformers' tokenizer gives, also when they are truncated."""

import base64
import json
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import tokenizers
from tokenizers.processors import ByteLevel, TemplateProcessing
from transformers import TokenizersBackend

from despina.engine.config.recipe import last_token_recipe
from despina.engine.pooling.lengths import keep, share_room, text_of_tokens, useful_part
from despina.engine.pooling.plan import LengthRule, make_plan
from despina.engine.pooling.texts import TextEncoder
from despina.engine.pooling.wire import EmbeddingRequest, read_embedding_request
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.errors import InvalidRequest
from tests.support.tokenizers import byte_level

WORDS = ["<s>", "</s>", "a", *(f"w{number}" for number in range(50))]


def tokenizer_with(pair, side="right"):
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "a")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.post_processor = TemplateProcessing("<s> $A </s>", pair, [("<s>", 0), ("</s>", 1)])
    return TokenizersBackend(tokenizer_object=backend, truncation_side=side)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("pair", ["<s> $A </s> $B:1 </s>:1", "<s> $A </s> </s> $B </s>", "<s> $A <s>:1 $B:1"])
def test_a_pair_is_joined_and_cut_as_by_transformers(pair, side):
    source = tokenizer_with(pair, side)
    tokenizer = Tokenizer(source)
    frame = tokenizer.pair_frame
    rng = random.Random(0)
    for _ in range(200):
        texts = [" ".join(rng.choices(WORDS[3:], k=rng.randint(1, 15))) for _ in range(2)]
        limit = rng.randint(6, 24)
        expected = source(*texts, truncation="longest_first", max_length=limit, return_token_type_ids=True)
        first, second = tokenizer.encode_many(texts, add_special_tokens=False)
        num_first, num_second = share_room(len(first), len(second), limit - frame.num_tokens)
        first = keep(first, num_first, tokenizer.truncation_side)
        second = keep(second, num_second, tokenizer.truncation_side)
        assert frame.before + first + frame.between + second + frame.after == expected["input_ids"]
        if ":1" in pair:
            assert len(first) + frame.num_first_type == expected["token_type_ids"].index(1)


@pytest.mark.parametrize("side", ["left", "right"])
def test_only_the_useful_part_of_a_huge_text_is_tokenised(side):
    tokenizer = Tokenizer(tokenizer_with("$A $B"))
    words = " ".join(random.Random(0).choices(WORDS[3:], k=100_000))
    text = "w1" + " " * 40_000 + words + " " * 40_000 + "w2"
    part = useful_part(text, tokenizer, LengthRule(100, truncates=True, side=side))
    assert len(part) < len(text) / 4
    whole_ids, part_ids = tokenizer.encode_many([text, part], add_special_tokens=False)
    assert keep(part_ids, 100, side) == keep(whole_ids, 100, side)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("trims_offsets", [False, True])
def test_cutting_a_text_always_drops_tokens(side, trims_offsets):
    """Or a template would be rendered for ever. A trimmed space has an offset of no width."""
    source = byte_level(adds_bos=False)
    source.backend_tokenizer.post_processor = ByteLevel(trim_offsets=trims_offsets)
    tokenizer = Tokenizer(source)
    text = " the  cat 東京 is in "
    num_tokens = len(tokenizer.token_offsets(text))
    for count in range(num_tokens):
        part = text_of_tokens(text, tokenizer, count, side)
        assert text.startswith(part) if side == "right" else text.endswith(part)
        assert count - 2 <= len(tokenizer.token_offsets(part)) <= count


def text_encoder(recipe):
    family = SimpleNamespace(
        num_segments=1, generates=False, pooling_text=lambda text, _: text, pooling_tokens=list
    )
    limits = SimpleNamespace(check_token_ids=len)
    tokenizer = Tokenizer(byte_level(specials=["[SEP]"]))
    return tokenizer, TextEncoder(family, recipe, SimpleNamespace(tokenizer=tokenizer, limits=limits), None)


def test_lower_case_is_the_tokenizers_as_in_sentence_transformers():
    """It spares special tokens, and knows no final sigma."""
    recipe = replace(last_token_recipe(8), lowers_case=True)
    tokenizer, encoder = text_encoder(recipe)
    plan = make_plan(EmbeddingRequest(), recipe, 50, "right")
    (token_ids,) = encoder.texts(["Title[SEP]ΟΔΟΣ"], plan.inputs, plan)
    assert tokenizer.decode(token_ids) == "<s>title[SEP]οδοσ"
    assert tokenizer.decode(tokenizer.encode("Title", add_special_tokens=False)) == "Title"


def test_a_huge_prompt_is_not_tokenised_whole_with_each_text():
    recipe = last_token_recipe(8)
    _, encoder = text_encoder(recipe)
    plan = make_plan(EmbeddingRequest(prompt="x" * 100_000), recipe, 50, "right")
    with pytest.raises(InvalidRequest, match=r"at least \d{5} tokens"):
        next(encoder.texts(["a"], plan.inputs, plan))


def test_a_prompt_that_is_not_pooled_still_has_its_tokens_rows():
    recipe = replace(last_token_recipe(8), pools_prompt=False)
    _, encoder = text_encoder(recipe)
    for task, count in [("embed", 3), ("token_embed", 0)]:
        plan = make_plan(EmbeddingRequest(task=task, prompt="q:"), recipe, 50, "right")
        assert encoder.count_unpooled(plan.inputs, plan) == count


def test_a_side_without_a_prompt_does_not_get_the_default():
    recipe = replace(last_token_recipe(8), prompts={"query": "Ask: "}, default_prompt_name="query")

    def plan_of(**fields):
        return make_plan(EmbeddingRequest(input=["a"], **fields), recipe, 50, "right")

    assert plan_of().inputs.prompt == plan_of(query="b").queries.prompt == "Ask: "
    assert not plan_of(prompt_name="document").inputs.prompt
    assert not plan_of(query="b").inputs.prompt


def test_files_do_not_count_as_text():
    def read(text, images):
        data = json.dumps({"input": [text, {"images": images}]}).encode()
        return read_embedding_request(data, max_bytes=3000)

    file = base64.b64encode(random.Random(0).randbytes(30_000)).decode()
    images = [file, f"data:application/pdf;base64,{file}"]
    assert read("word " * 300, images).input[1].images == images
    for text, many in [("word " * 400, images), ("a", [file[:600]] * 10), ("a", ["AAAA"] * 1000)]:
        with pytest.raises(InvalidRequest, match="files aside it is over `max_text_bytes` of 3000"):
            read(text, many)
