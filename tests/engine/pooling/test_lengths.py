"""Truncation gives the tokens that transformers' tokenizer does."""

import base64
import json
import random

import pytest
import tokenizers
from tokenizers.processors import TemplateProcessing
from transformers import TokenizersBackend

from despina.engine.pooling.lengths import keep, share_room, useful_part
from despina.engine.pooling.plan import LengthRule
from despina.engine.pooling.wire import read_embedding_request
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.errors import InvalidRequest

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
