import pytest
import torch
import torch.nn.functional as F

from despina import Engine, EngineError, InvalidRequest
from despina.engine.layers.decoder import Decoder
from despina.engine.models.native import mllama
from despina.engine.request import Request
from tests.support.cases import CASES, NO_IMAGE, SQUARE, TALL, WIDE
from tests.support.harness import SMALL, Harness
from tests.support.oracle import Case, assert_output_matches

KEYS_PER_IMAGE = 4 * 10


def force_tokens(monkeypatch, token_ids):
    """Make the model say these, since random weights will not."""
    remaining = iter(token_ids)

    def logits(self, hidden):
        return F.one_hot(torch.tensor([next(remaining)], device=hidden.device), self.spec.vocab_size).float()

    monkeypatch.setattr(Decoder, "logits", logits)


@pytest.fixture(scope="module")
def harness(tiny):
    return Harness(tiny("mllama"))


def test_requests_with_and_without_images_share_steps_and_cross_kv_returns_to_the_pool(harness):
    core = harness.new_core(num_blocks=64, block_size=4, prefix_caching=False, overlaps=False)
    prompts = [harness.prompt(case) for case in (CASES["mllama"][0], NO_IMAGE)]
    for request_id, prompt in enumerate(prompts):
        core.scheduler.add(Request(request_id, prompt, 3))
    assert len(core.step().tokens) == 2
    # Four text layers and two cross layers: a block holds 4 tokens, or 8 cross keys.
    num_text_blocks = sum(-(-len(prompt.token_ids) // 4) for prompt in prompts)
    assert core.scheduler.pool.num_free == 64 - num_text_blocks - KEYS_PER_IMAGE // 8
    storages = {
        part.untyped_storage().data_ptr() for layer in core.runner.pool.layers for part in layer.pages
    }
    assert len(storages) == 1  # one pool for both kinds of layer
    assert [len(core.step().tokens) for _ in range(2)] == [2, 2]
    assert core.scheduler.pool.num_free == 64


def test_text_ahead_of_an_image_is_not_shared_with_another_image(harness, oracle):
    core = harness.new_core(block_size=4)
    cases = [
        Case("<|begin_of_text|>A long lead-in, the same in both <|image|>Why?", (image,))
        for image in (WIDE, TALL)
    ]
    for case in cases:
        harness.check(core, [case], oracle("mllama"), 4)
    assert core.scheduler.counts.num_cached_tokens == 0


@pytest.fixture(scope="module")
def engine(tiny):
    with Engine(tiny("mllama"), **SMALL) as engine:
        yield engine


def test_a_bare_question_gets_the_template_and_each_end_token_stops_it(engine, oracle, monkeypatch):
    end_ids, tokenizer = oracle("mllama").model.generation_config.eos_token_id, oracle("mllama").tokenizer
    assert len(set(end_ids)) == 3
    assert tokenizer.decode(oracle("mllama").answer(CASES["mllama"][0], 1).prompt_ids).endswith(
        "assistant<|end_header_id|>"
    )
    for end_id in end_ids:
        force_tokens(monkeypatch, [40, 41, end_id, 42])
        output = engine.generate("What is this?", images=[SQUARE])
        assert (output.token_ids, output.finish_reason) == ([40, 41, end_id], "stop")


def test_a_raw_prompt_without_turn_tokens_logs_one_warning(tiny, caplog):
    with Engine(tiny("mllama"), **SMALL) as engine:
        for text in ("Why?", "<|start_header_id|>user<|end_header_id|><|image|>Why?<|eot_id|>"):
            engine.generate(text, images=[SQUARE], max_tokens=1)
        assert "turn tokens" not in caplog.text
        for _ in range(2):
            engine.generate("<|image|>A secret", images=[SQUARE], max_tokens=1)
    assert caplog.text.count("none of the chat template's turn tokens") == 1
    assert "secret" not in caplog.text


def test_penalties_allow_for_the_image_token_that_the_head_lacks(engine, oracle):
    case = CASES["mllama"][0]
    assert (
        max(oracle("mllama").answer(case, 1).prompt_ids)
        == oracle("mllama").model.config.text_config.vocab_size
    )
    options = {"repetition_penalty": 1e6, "max_tokens": 20, "ignore_eos": True}
    assert len(set(engine.generate(case.text, images=case.images, **options).token_ids)) == 20


def test_cross_keys_count_against_the_pool(tiny):
    with Engine(tiny("mllama"), **SMALL | {"num_gpu_blocks_override": 4}) as engine:
        output = engine.generate("<|image|>", images=[SQUARE], max_tokens=99, ignore_eos=True)
        assert len(output.token_ids) == (4 - 2) * 16 + 1 - 2
        with pytest.raises(InvalidRequest, match="can never fit the KV pool of 4 blocks: its media need 4"):
            engine.generate("", images=[SQUARE, WIDE, TALL])


def test_a_tower_fault_harms_no_other_request(tiny, oracle, monkeypatch):
    monkeypatch.setattr(mllama.MllamaEncoder, "forward", lambda self, *_, **__: 1 / 0)
    with Engine(tiny("mllama"), **SMALL) as engine:
        other = engine.stream(NO_IMAGE.text, max_tokens=36, logprobs=1, ignore_eos=True)
        with pytest.raises(EngineError, match="ZeroDivisionError"):
            engine.generate("Why?", images=[SQUARE])
        assert_output_matches(other.result(), oracle("mllama").answer(NO_IMAGE, 36))


@pytest.mark.parametrize(
    ("detection", "tokens", "num_kept"),
    [
        ({"max_pattern_size": 3, "min_count": 3}, [9, 1, 2, 1, 2, 1, 2, 1], 7),
        ({"max_pattern_size": 3, "min_count": 2}, [9, 1, 1, 5], 3),
        ({"min_pattern_size": 3, "max_pattern_size": 4, "min_count": 2}, [1, 1, 2, 1, 1, 2, 7], 6),
        ({"max_pattern_size": 2, "min_count": 2}, [1, 2, 3, 1, 2, 3, 1], None),
        ({"max_pattern_size": 0}, [1, 1, 1, 1], None),
    ],
)
def test_repetition_detection_ends_a_loop(engine, monkeypatch, detection, tokens, num_kept):
    force_tokens(monkeypatch, tokens)
    output = engine.generate("Why?", images=[SQUARE], max_tokens=len(tokens), repetition_detection=detection)
    assert (output.token_ids, output.finish_reason) == (
        tokens[:num_kept],
        "repetition" if num_kept else "length",
    )
