import pytest

from tests.support.gguf_models import MODELS, answer_of, logprob_errors, model_of_checkpoint
from tests.support.gguf_tools import quantize
from tests.support.harness import Harness


@pytest.mark.parametrize("name", MODELS)
def test_a_file_in_f32_computes_what_its_checkpoint_does(name, gguf_files):
    answer = answer_of(Harness(gguf_files.converted(name)))
    model = model_of_checkpoint(gguf_files.checkpoint(name))
    assert logprob_errors(answer.token_ids, answer.logprobs, model).max() < 1e-3


@pytest.mark.parametrize(
    ("name", "mixture"),
    [("gemma4", "Q4_K_M"), ("gemma4_moe", "Q5_K_M"), ("gpt-oss", "MXFP4_MOE"), ("qwen35", "Q3_K_M")],
)
def test_a_quantised_file_computes_what_llama_cpp_unpacks_it_to(
    name, mixture, gguf_files, tmp_path, monkeypatch
):
    """transformers misreads these files, or cannot read them."""
    monkeypatch.setenv("DESPINA_OPS", "reference")  # which round no activations
    path = gguf_files.quantized(name, mixture)
    answer = answer_of(Harness(path))
    expected = answer_of(Harness(quantize(path, tmp_path / "unpacked.gguf", "F32", "--allow-requantize")))
    assert answer.token_ids == expected.token_ids
    for step, expected_step in zip(answer.logprobs, expected.logprobs, strict=True):
        assert step == pytest.approx(expected_step, abs=1e-3)
