"""A checkpoint that was copied without its vocabulary must not lose a request's text in silence."""

import pytest
import transformers as hf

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
