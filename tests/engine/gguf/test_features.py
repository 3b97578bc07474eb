"""A GGUF file with the engine's other features."""

import pytest
import torch

from despina import Engine
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.layers.spec import Shard
from despina.engine.models.registry import load_backend, load_family
from tests.support.adapters import save_adapter
from tests.support.gguf_models import (
    PROMPT_IDS,
    answer_of,
    assert_within_rounding,
    logprob_errors,
    model_of_checkpoint,
    model_of_file,
    rewritten,
)
from tests.support.harness import SMALL, Harness
from tests.support.ranks import engine_on_ranks


def generate(engine, **options):
    options = {"max_tokens": 12, "ignore_eos": True, "logprobs": 20, "temperature": 0} | options
    return engine.generate(prompt_token_ids=PROMPT_IDS, **options)


def tokens_and_logprobs(output):
    logprobs = [{token_id: entry.logprob for token_id, entry in step.items()} for step in output.logprobs]
    return output.token_ids, logprobs


@pytest.mark.parametrize("name", ["llama", "qwen35moe"])
def test_two_ranks_cut_the_blocks_of_a_k_type_in_half(name, gguf_files):
    path = gguf_files.quantized(name, "Q4_K_M")
    model = model_of_file(path)
    with engine_on_ranks(path) as engine:
        assert_within_rounding(*tokens_and_logprobs(generate(engine)), model)


def test_an_adapter_for_the_checkpoint_fits_the_files_reordered_rows(gguf_files, tmp_path):
    path = gguf_files.quantized("llama", "Q4_K_M")
    adapted = save_adapter(model_of_file(path), tmp_path / "adapter", seed=1)
    with Engine(path, enable_lora=True, runtime_lora_dir=str(tmp_path), **SMALL) as engine:
        engine.load_lora_adapter("adapter", tmp_path / "adapter")
        assert_within_rounding(*tokens_and_logprobs(generate(engine, lora_name="adapter")), adapted)
        assert logprob_errors(*tokens_and_logprobs(generate(engine)), adapted).mean() > 1


def test_a_file_drafts_for_another(gguf_files):
    target = gguf_files.converted("llama")
    draft = {"model": str(gguf_files.quantized("llama", "Q4_K_M")), "num_speculative_tokens": 3}
    with Engine(target, speculative_config=draft, **SMALL) as engine:
        output = generate(engine)
    assert logprob_errors(*tokens_and_logprobs(output), model_of_file(target)).max() < 1e-3


def test_a_file_in_16_bits_is_quantised_at_load_as_its_checkpoint_is(gguf_files):
    from_file = Harness(gguf_files.converted("llama"), quantization="int8")
    from_checkpoint = Harness(gguf_files.checkpoint("llama"), quantization="int8")
    assert from_file.model.is_quantized
    assert answer_of(from_file) == answer_of(from_checkpoint)


def test_hf_overrides_change_the_files_config(gguf_files):
    answer = answer_of(Harness(gguf_files.converted("llama"), hf_overrides={"rms_norm_eps": 0.1}))
    model = model_of_checkpoint(gguf_files.checkpoint("llama"))
    for module in model.modules():
        module.variance_epsilon = 0.1
    assert logprob_errors(answer.token_ids, answer.logprobs, model).max() < 1e-3


def test_another_tokenizer_stands_in_for_one_that_we_cannot_read(gguf_files, tmp_path):
    path = rewritten(gguf_files.converted("llama"), tmp_path / "a.gguf", {"tokenizer.ggml.pre": "unheard-of"})
    folder = gguf_files.checkpoint("llama")
    with Engine(path, tokenizer=str(folder), **SMALL) as engine, Engine(folder, **SMALL) as expected:
        assert (
            engine.generate("the cat", max_tokens=4).text == expected.generate("the cat", max_tokens=4).text
        )


def test_the_files_sampling_is_the_default(gguf_files, tmp_path):
    sampling = {"general.sampling.temp": 5.0, "general.sampling.top_p": 0.9, "general.sampling.top_k": 50}
    source = gguf_files.converted("llama")
    path = rewritten(source, tmp_path / "a.gguf", sampling)
    options = {"prompt_token_ids": PROMPT_IDS, "max_tokens": 12, "seed": 1, "ignore_eos": True}
    with Engine(path, **SMALL) as engine, Engine(source, **SMALL) as plain:
        expected = plain.generate(**options, temperature=5.0, top_p=0.9, top_k=50)
        assert engine.generate(**options).token_ids == expected.token_ids
        assert plain.generate(**options).token_ids != expected.token_ids


def test_the_layers_for_multi_token_prediction_are_left_out(gguf_files, tmp_path):
    source = gguf_files.converted("qwen35")
    counts = {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}
    path = rewritten(
        source, tmp_path / "a.gguf", counts, {"blk.2.nextn.enorm.weight": torch.ones(256).numpy()}
    )
    assert answer_of(Harness(path)) == answer_of(Harness(source))


def test_a_plan_counts_the_files_bytes(gguf_files):
    path = gguf_files.quantized("qwen2", "Q4_K_M")
    family = load_family(Checkpoint.open(parse_settings({"model": str(path)})))
    size = load_backend(family).size(torch.bfloat16, Shard(0, 2))
    assert size.weight_bytes == pytest.approx(path.stat().st_size, rel=0.02)
    assert size.rank_weight_bytes == pytest.approx(size.weight_bytes / 2, rel=0.02)
