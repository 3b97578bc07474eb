import pytest
from tokenizers import Tokenizer as Backend
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from despina.engine.core.request import NewToken
from despina.engine.output import AnswerWriter
from despina.engine.sampling_params import SamplingParams
from despina.engine.tokenizer import Tokenizer


@pytest.mark.parametrize(("spaces", "expected"), [(True, " a <s> </s> a"), (False, " a <s></s> a")])
def test_spaces_between_special_tokens(spaces, expected):
    """With no decoder of its own, a tokenizer joins all its tokens by spaces."""
    words = Backend(WordLevel({"a": 0, "<s>": 1, "</s>": 2}, "a"))
    tokenizer = Tokenizer(PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", eos_token="</s>"))
    writer = AnswerWriter(
        tokenizer, SamplingParams(skip_special_tokens=False, spaces_between_special_tokens=spaces)
    )
    assert (
        "".join(writer.add(NewToken(0, id_, None, None), [0], True).text for id_ in (0, 1, 2, 0)) == expected
    )
