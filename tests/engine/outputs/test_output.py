import random
from itertools import pairwise

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.outputs.joining import join_outputs
from despina.engine.outputs.writer import OutputWriter
from despina.engine.request import NewToken, RankedToken
from despina.engine.tokenization.tokenizer import Tokenizer
from tests.support.tokenizers import byte_level


@pytest.mark.parametrize(("spaces", "expected"), [(True, " a <s> </s> a"), (False, " a <s></s> a")])
def test_spaces_between_special_tokens(spaces, expected):
    """With no decoder of its own, a tokenizer joins all its tokens by spaces."""
    words = Backend(WordLevel({"a": 0, "<s>": 1, "</s>": 2}, "a"))
    tokenizer = Tokenizer(PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", eos_token="</s>"))
    writer = OutputWriter(
        tokenizer, SamplingParams(skip_special_tokens=False, spaces_between_special_tokens=spaces)
    )
    assert (
        "".join(writer.add([NewToken(0, id_, None, None)], [0], True).text for id_ in (0, 1, 2, 0))
        == expected
    )


def written(tokenizer, params, tokens, cuts):
    writer, deltas = OutputWriter(tokenizer, params), []
    for start, end in pairwise([0, *cuts, len(tokens)]):
        deltas.append(writer.add(tokens[start:end], [0], True))
        if deltas[-1].finish_reason:
            return join_outputs(deltas)
    raise AssertionError("the answer did not end")


def test_an_answer_is_the_same_however_its_tokens_are_grouped():
    tokenizer, rng, reasons = Tokenizer(byte_level()), random.Random(0), set()
    for _ in range(300):
        token_ids = tokenizer.encode("".join(rng.choices(["the", " a", "東", "🌧", "</s>"], k=12)), False)
        tokens = [NewToken(0, id_, [RankedToken(id_, -rng.random(), 1)], None) for id_ in token_ids]
        tokens[-1] = tokens[-1]._replace(finish_reason=rng.choice(["stop", "repetition"]))
        params = SamplingParams(
            stop=rng.choice([[], ["東 a"], ["🌧the", "a東"]]),
            max_tokens=rng.randint(1, 50),
            include_stop_str_in_output=rng.random() < 0.5,
        )
        singly = written(tokenizer, params, tokens, range(1, len(tokens)))
        cuts = sorted(rng.sample(range(1, len(tokens)), rng.randint(0, 3)))
        assert written(tokenizer, params, tokens, cuts) == singly
        reasons.add(singly.finish_reason)
    assert reasons == {"stop", "length", "repetition"}


@pytest.mark.parametrize(
    ("stop", "generated", "expected"),
    [
        ("<s>", "the<s> a", ("the", "stop")),
        ("<s> a", "the<s>the<s> a", ("thethe", "stop")),
        ("the<s>", " athe<s>", (" a", "stop")),
        ("<s>", "the</s> a", ("the a", "length")),
        ("<s> a", "the<s>", ("the", "length")),
        ("<", "the<s> a", ("the a", "length")),  # a part of a special token is not in the output
        ("the a", "the<s> a", ("", "stop")),
    ],
)
def test_a_stop_string_may_name_a_special_token_that_the_output_leaves_out(stop, generated, expected):
    tokenizer = Tokenizer(byte_level())
    tokens = [NewToken(0, id_, None, None) for id_ in tokenizer.encode(generated, False)]
    output = written(
        tokenizer, SamplingParams(stop=stop, max_tokens=len(tokens)), tokens, range(1, len(tokens))
    )
    assert (output.text, output.finish_reason) == expected
