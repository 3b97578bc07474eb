import random

import pytest

from despina.engine.detokenizer import Detokenizer, StopStrings
from despina.engine.tokenizer import Tokenizer
from tests.support.tokenizers import byte_level, sentence_piece

WORDS = [
    "the",
    " the",
    " a",
    " ",
    "  ",
    "\n",
    ".é",
    "東京",
    "🌧",
    "👩‍👩‍👧",
    "\N{REPLACEMENT CHARACTER}",
    "</s>",
    "x",
]


@pytest.fixture(params=[byte_level, sentence_piece], scope="module")
def tokenizer(request):
    return Tokenizer(request.param())


@pytest.mark.parametrize("skip_special_tokens", [False, True])
def test_pieces_join_to_the_text_that_follows_the_prompt(tokenizer, skip_special_tokens):
    rng = random.Random(0)
    for _ in range(300):
        prompt = "the" + rng.choice(["", "東", "🌧", "</s>"])
        answer = "".join(rng.choices(WORDS, k=rng.randint(1, 12)))
        prompt_ids = tokenizer.encode(prompt, True)
        token_ids = tokenizer.encode(prompt + answer, True)
        assert token_ids[: len(prompt_ids)] == prompt_ids
        detokenizer = Detokenizer(tokenizer, prompt_ids, skip_special_tokens)
        text = "".join(map(detokenizer.add, token_ids[len(prompt_ids) :])) + detokenizer.flush()
        assert text == (answer.replace("</s>", "") if skip_special_tokens else answer)


def test_a_character_is_given_when_its_last_byte_comes(tokenizer):
    detokenizer = Detokenizer(tokenizer, tokenizer.encode("the", True), True)
    token_ids = tokenizer.encode("a🌧🌧", False)[-8:]
    assert [detokenizer.add(token_id) for token_id in token_ids[:6]] == ["", "", "", "🌧", "", ""]
    assert set(detokenizer.flush()) == {"\N{REPLACEMENT CHARACTER}"}


def test_the_work_for_a_token_does_not_grow_with_the_answer(tokenizer, monkeypatch):
    lengths, decode = [], tokenizer.decode
    monkeypatch.setattr(
        tokenizer, "decode", lambda token_ids: lengths.append(len(token_ids)) or decode(token_ids)
    )
    detokenizer = Detokenizer(tokenizer, [], True)
    for token_id in tokenizer.encode("the 東京 🌧 " * 100, False):
        detokenizer.add(token_id)
    assert max(lengths) <= 12


def test_a_tokens_text_keeps_its_leading_space():
    tokenizer = Tokenizer(sentence_piece())
    assert tokenizer.token_text(tokenizer.token_id("▁the")) == " the"


@pytest.mark.parametrize("include", [False, True])
def test_stop_strings_give_the_same_text_however_it_is_cut(include):
    rng = random.Random(1)
    for _ in range(2000):
        text = "".join(rng.choices("abc", k=rng.randint(1, 14)))
        stops = ["".join(rng.choices("abc", k=rng.randint(1, 5))) for _ in range(rng.randint(0, 3))]
        end = next((end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))), None)
        hidden = (
            0 if include or end is None else max(len(stop) for stop in stops if text[:end].endswith(stop))
        )
        matcher, given, at, stopped = StopStrings(stops, include), "", 0, False
        while at < len(text) and not stopped:
            size = rng.randint(1, 4)
            piece, stopped = matcher.add(text[at : at + size], is_last=at + size >= len(text))
            given, at = given + piece, at + size
            held = text[len(given) : at]
            assert stopped or not held or any(stop.startswith(held) for stop in stops)
        assert (given, stopped) == (text if end is None else text[: end - hidden], end is not None)
