"""Published weights in transformers' code."""

from despina import Engine
from tests.support.harness import SMALL
from tests.support.oracle import Case, assert_output_matches

GPT2 = "openai-community/gpt2"


def test_gpt2_gives_transformers_tokens(oracle):
    case = Case("The three largest cities of Japan are")
    with Engine(GPT2, **SMALL) as engine:
        output = engine.generate(case.text, max_tokens=16, ignore_eos=True, logprobs=5)
    expected = oracle(GPT2).answer(case, 16)
    assert_output_matches(output, expected)
    assert output.text == expected.text


def test_real_gpt2_passes_the_proof_in_bfloat16():
    with Engine(GPT2, dtype="bfloat16", num_gpu_blocks_override=8) as engine:
        assert engine.generate("One, two, three, four,", max_tokens=1).text == " five"
