"""Weight names and shapes at the published sizes, on the meta device."""

import re

import pytest
import torch
import transformers as hf

from despina.engine.checkpoint import Checkpoint
from despina.engine.models.registry import load_family
from despina.engine.ops.reference import REFERENCE_OPS
from despina.engine.runner.kv_pool import bytes_per_block, cross_block_size
from despina.engine.runner.weights import build_model, fill_weights
from despina.engine.settings import parse_settings, read_model_json
from tests.support.media import ROOT
from tests.support.mistral_format import mistral_weights, write_params


def sizes(hidden, layers, heads, mlp, **more):
    return {
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "intermediate_size": mlp,
        **more,
    }


def paligemma(text_config):
    tower = sizes(1152, 27, 16, 4304, model_type="siglip_vision_model", patch_size=14, vision_use_head=False)
    return hf.PaliGemmaConfig(
        text_config=text_config, vision_config=tower, projection_dim=text_config["hidden_size"]
    )


def pixtral():
    text = sizes(
        5120, 40, 32, 14336, num_key_value_heads=8, head_dim=128, vocab_size=131072, sliding_window=None
    )
    tower = sizes(1024, 24, 16, 4096, model_type="pixtral", hidden_act="silu")
    return hf.LlavaConfig(text_config={"model_type": "mistral", **text}, vision_config=tower)


def qwen2_audio():
    return hf.Qwen2AudioConfig(
        text_config={"model_type": "qwen2", "intermediate_size": 11008, "vocab_size": 156032}
    )


GEMMA = sizes(2048, 18, 8, 16384, num_key_value_heads=1, head_dim=256, vocab_size=257216)
# The config, and the billions of parameters that show it to be the real one.
CONFIGS = {
    "paligemma": (lambda: paligemma({"model_type": "gemma", **GEMMA}), 2.9),
    "paligemma2": (
        lambda: paligemma({"model_type": "gemma2", "hidden_size": 2304, "vocab_size": 257216}),
        3.0,
    ),
    "pixtral": (pixtral, 12.7),
    "llava": (hf.LlavaConfig, 7.1),
    "fuyu": (hf.FuyuConfig, 9.4),
    "mllama": (lambda: hf.MllamaConfig(vision_config={"image_size": 560}), 10.7),
    "qwen2_audio": (qwen2_audio, 8.4),
    "gemma": (hf.GemmaConfig, 8.5),
    "gemma2": (hf.Gemma2Config, 2.6),
    "persimmon": (hf.PersimmonConfig, 9.4),
}


def meta_model(name):
    config = CONFIGS[name][0]()
    with torch.device("meta"):
        if name == "qwen2_audio":
            model = hf.Qwen2AudioForConditionalGeneration(config)
        else:
            is_vision = hasattr(config, "text_config")
            model = (hf.AutoModelForImageTextToText if is_vision else hf.AutoModelForCausalLM).from_config(
                config
            )
    config.architectures = [type(model).__name__]
    return model


def published_name(name, model):
    if not hasattr(model.config, "text_config"):
        return name
    name = re.sub(
        r"^lm_head", "language_model.lm_head", name.replace("model.language_model", "language_model.model")
    )
    name = name.removeprefix("model.")
    is_nested = getattr(model.config, "vision_config", model.config).model_type in (
        "clip_vision_model",
        "siglip_vision_model",
    )
    return name.replace("vision_tower.", "vision_tower.vision_model.") if is_nested else name


def family_in(folder):
    return load_family(Checkpoint.open(parse_settings({"model": str(folder)})))


def load(folder, weights):
    family = family_in(folder)
    model = build_model(family, REFERENCE_OPS, torch.device("meta"), torch.bfloat16, stores_head=False)
    fill_weights(model, family, weights)
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
    return round(sum(weight.numel() for weight in model.parameters()) / 1e9, 1)


@pytest.mark.parametrize("name", CONFIGS)
def test_both_spellings_load_with_none_missing_or_left_over(name, tmp_path):
    model = meta_model(name)
    model.config.dtype = (
        torch.float32
    )  # what a config says must not override the number type that is asked for
    model.config.save_pretrained(tmp_path)
    weights = dict(
        model.requires_grad_(False).named_parameters()
    )  # a tied head is not among them, as in the published files
    assert load(tmp_path, weights.items()) == CONFIGS[name][1]
    assert (
        load(tmp_path, ((published_name(key, model), weight) for key, weight in weights.items()))
        == CONFIGS[name][1]
    )


def test_pixtral_loads_in_mistrals_own_spelling(tmp_path):
    model = meta_model("pixtral")
    write_params(model.config, tmp_path)
    weights = dict(mistral_weights(model))
    assert weights.keys() >= {
        "tok_embeddings.weight",
        "layers.39.attention.wq.weight",
        "layers.0.feed_forward.w3.weight",
        "vision_encoder.transformer.layers.23.attention.wo.weight",
        "vision_language_adapter.w_in.bias",
        "output.weight",
    }
    assert load(tmp_path, weights.items()) == 12.7


def test_kv_costs(tmp_path):
    def spec_of(name):
        meta_model(name).config.save_pretrained(tmp_path / name)
        return family_in(tmp_path / name).decoder_spec()

    assert bytes_per_block(spec_of("fuyu"), 1, torch.bfloat16) == 576 << 10
    mllama = spec_of("mllama")
    assert bytes_per_block(mllama, 1, torch.bfloat16) == 128 << 10  # 32 layers: the cross layers keep no text
    assert cross_block_size(mllama, 16) == 64  # so a cross key costs only its own 8 layers


def test_each_family_has_a_valid_sample():
    samples = {path.parent.name: path for path in (ROOT / "samples/models").glob("*/model.json")}
    assert samples.keys() >= {*CONFIGS, "pixtral_mistral_format"}
    assert all(parse_settings(read_model_json(path)).model for path in samples.values())
