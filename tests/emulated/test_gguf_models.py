"""Files that llama-quantize wrote are captured on the emulated GPU, and give transformers' numbers."""

import pytest

from despina.engine.request import Prompt
from tests.emulated.test_quantized_models import SMALL_POOL, short_steps
from tests.support.emulated_loads import Loaded
from tests.support.gguf_models import PROMPT_IDS, logprob_errors, model_of_file

pytestmark = pytest.mark.usefixtures("short_loads")


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"), [("llama", "float16", 0.02), ("qwen3moe", "bfloat16", 0.05)]
)
def test_a_file_in_q4_k_m_is_captured(name, dtype, tolerance, gpu, gguf_files, monkeypatch):
    """Llama's head is tied to its embeddings."""
    path = gguf_files.quantized(name, "Q4_K_M")
    loaded = Loaded(gpu, path, dtype=dtype, **SMALL_POOL, **short_steps(monkeypatch))
    assert not hasattr(loaded.core.runner.model.decoder.embed_tokens, "weight")
    (answer,) = loaded.serve([Prompt(PROMPT_IDS)])
    model = model_of_file(path, gguf_files.checkpoint(name) if name == "qwen3moe" else None)
    errors = logprob_errors(answer.token_ids, answer.logprobs, model)
    assert errors.median() < tolerance
    loaded.check_graphs_equal_eager_steps()
