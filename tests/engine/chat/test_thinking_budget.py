"""`thinking_token_budget` and `include_reasoning`."""

import numpy as np
import pytest
import torch

from despina import Engine, InvalidRequest
from despina.engine.chat.thinking_budget import ThinkingBudget, marker_of
from despina.engine.tokenization.tokenizer import Tokenizer
from tests.support.shared_servers import save_reasoning_model
from tests.support.tokenizers import byte_level, sentence_piece
from tests.support.tool_models import TOOLS, build, builder_for, new_tokenizer

QUESTION = [{"role": "user", "content": "Why?"}]
LETTER, CLOSE = new_tokenizer("qwen3_5_think").convert_tokens_to_ids(["m", "</think>"])
ENDLESS = {"messages": QUESTION, "logit_bias": {LETTER: 100}, "temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module", params=[None, {"method": "ngram", "num_speculative_tokens": 3}])
def engine(tiny, tmp_path_factory, request):
    folder = save_reasoning_model(tmp_path_factory.mktemp("thinker"), tiny, context_length=4096)
    with Engine(str(folder), speculative_config=request.param) as engine:
        yield engine


@pytest.mark.parametrize("budget", [0, 7])
@pytest.mark.parametrize("options", [{"separate_reasoning": True}, {"tools": TOOLS}])
def test_a_thought_ends_at_its_budget(engine, budget, options):
    output = engine.generate(**ENDLESS, **options, thinking_token_budget=budget)
    assert (output.reasoning, output.text) == ("m" * budget, "m" * (11 - budget))


def test_a_budget_holds_only_a_thought(engine):
    assert engine.generate(**ENDLESS, thinking_token_budget=2).token_ids[:4] == [
        LETTER,
        LETTER,
        CLOSE,
        LETTER,
    ]
    assert engine.generate(**ENDLESS, thinking_token_budget=-1).text == "m" * 12
    assert engine.generate(**ENDLESS, thinking_token_budget=2, reasoning_effort="none").text == "m" * 12


def test_a_structured_answer_follows_a_spent_budget(engine):
    options = {"structured_outputs": {"choice": ["yes"]}, "separate_reasoning": True, "logprobs": 1}
    output = engine.generate(**ENDLESS | {"max_tokens": 20}, **options, thinking_token_budget=5)
    assert (output.reasoning, output.text, output.finish_reason) == ("mmmmm", "yes", "stop")
    assert len(output.logprobs) == len(output.token_ids)


def test_the_reasoning_can_be_left_out(engine):
    output = engine.generate(**ENDLESS, thinking_token_budget=7, include_reasoning=False)
    assert (output.reasoning, output.text, len(output.token_ids)) == ("", "mmmm", 12)


@pytest.mark.parametrize("option", [{"thinking_token_budget": 0}, {"include_reasoning": False}])
def test_both_need_messages(engine, option):
    with pytest.raises(InvalidRequest, match=f"`{next(iter(option))}` needs the prompt as `messages`"):
        engine.generate("Why?", **option)


@pytest.mark.parametrize("new_source", [byte_level, sentence_piece])
def test_markers_of_several_tokens(new_source):
    source = new_source()
    source.add_tokens([".<"])
    tokenizer = Tokenizer(source)
    start, close = (marker_of(text, tokenizer, source) for text in ("<think>", "</think>"))
    rule = ThinkingBudget(3, start, close, is_open=False, lead_ids=None)

    def allowed(text, banned=None):
        logits = torch.zeros(1, len(source))
        if banned:
            logits[0, source.convert_tokens_to_ids(banned)] = -torch.inf
        rule.apply(logits, {0: np.array(tokenizer.encode(text, False))}, None)
        token_ids = logits[0].isfinite().nonzero().flatten().tolist()
        return tokenizer.decode(token_ids) if len(token_ids) == 1 else len(token_ids)

    assert [allowed(text) for text in ("<think>123", "<think>123<", "<think>123</think")] == ["<", "/", ">"]
    for text in ("no thought at all", "<think>12", "<think>123</think>", "<think>1.</think> and an answer"):
        assert allowed(text) == len(source)
    assert allowed("<think>123", banned="<") == len(source) - 1


@pytest.mark.parametrize(
    ("reply", "is_thought"),
    [
        ("<think>1234", True),
        ("\n <think>1234", True),
        ("The <think> tag is", False),
        ("<think>1</think>The <think> tag is", False),
    ],
)
def test_an_answer_that_mentions_the_marker_is_no_thought(tiny, tmp_path, reply, is_thought):
    builder = builder_for(new_tokenizer("qwen3"), tiny("llama"), tmp_path)
    rule, logits = build(builder, QUESTION, thinking_token_budget=3).rule, torch.zeros(1, 400)
    rule.apply(logits, {0: np.array(builder.tokenizer.encode(reply, False))}, None)
    assert logits.isfinite().sum() == (1 if is_thought else 400)
