"""A checkpoint that was copied without its vocabulary must not lose a request's text in silence."""

import pytest
import transformers as hf

from despina import Engine, InvalidRequest
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.inputs.prompt_builder import PromptBuilder
from despina.engine.models.registry import load_family


def warns(folder, caplog):
    settings = parse_settings({"model": str(folder)})
    PromptBuilder(load_family(Checkpoint.open(settings, needs_weights=False)), settings)
    return "The tokenizer has no vocabulary" in caplog.text


@pytest.mark.parametrize(
    ("config_type", "architecture"), [(hf.Qwen2Config, "Qwen2ForCausalLM"), (hf.BertConfig, "BertModel")]
)
def test_a_tokenizer_with_only_special_tokens_is_reported(config_type, architecture, tmp_path, caplog):
    config_type(architectures=[architecture]).save_pretrained(tmp_path)
    assert warns(tmp_path, caplog)


@pytest.mark.parametrize("name", ["llama", "opt"])
def test_a_whole_one_is_not(name, tiny, caplog):
    assert not warns(tiny(name), caplog)


def test_its_texts_are_refused_and_its_token_ids_are_served(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    hf.Qwen2Config(architectures=["Qwen2ForCausalLM"], **sizes, **heads).save_pretrained(tmp_path)
    settings = {"load_format": "dummy", "max_model_len": 64, "num_gpu_blocks_override": 16}
    with Engine(str(tmp_path), chat_template="<|endoftext|>{{ messages[0].content }}", **settings) as engine:
        with pytest.raises(InvalidRequest, match="no vocabulary"):
            engine.generate("Hello")
        with pytest.raises(InvalidRequest, match="no vocabulary"):
            engine.generate(messages=[{"role": "user", "content": "Hello"}])
        with pytest.raises(InvalidRequest, match="no vocabulary"):
            engine.embed(["Hello"])
        assert engine.embed([[5, 6, 7]]).shape == (1, 32)
