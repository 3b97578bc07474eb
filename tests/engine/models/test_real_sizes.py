"""Weight names and shapes at the published sizes, on the meta device."""

import copy
import json
import re

import pytest
import torch
import transformers as hf

from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings, read_model_json
from despina.engine.kv_cache.pool import KVLayout
from despina.engine.models.native.building import build_model
from despina.engine.models.native.filling import fill_weights
from despina.engine.models.registry import load_family
from despina.engine.ops.reference import REFERENCE_OPS
from despina.engine.request import Prompt, Request
from despina.engine.scheduler.limits import SchedulerLimits
from despina.engine.scheduler.output import ModelRunnerOutput
from despina.engine.scheduler.scheduler import Scheduler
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


# These are laid out as published, which transformers converts on reading.
MROPE = {"rope_theta": 1e6, "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
PUBLISHED = {
    "qwen2_vl": {
        "model_type": "qwen2_vl",
        **sizes(1536, 28, 12, 8960, num_key_value_heads=2, vocab_size=151936, **MROPE),
        "tie_word_embeddings": True,
        "use_sliding_window": False,
        "sliding_window": 32768,
        "vision_config": {"embed_dim": 1280, "hidden_size": 1536, "in_chans": 3},
    },
    "qwen2_5_vl": {
        "model_type": "qwen2_5_vl",
        **sizes(3584, 28, 28, 18944, num_key_value_heads=4, vocab_size=152064, **MROPE),
        "vision_config": {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584},
    },
    "gemma3": {
        "model_type": "gemma3",
        "text_config": {
            "model_type": "gemma3_text",
            **sizes(2560, 34, 8, 10240, sliding_window=1024),
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        "vision_config": sizes(
            1152,
            27,
            16,
            4304,
            model_type="siglip_vision_model",
            image_size=896,
            patch_size=14,
            vision_use_head=False,
        ),
    },
    "gemma3_text": {
        "model_type": "gemma3_text",
        **sizes(1152, 26, 4, 6912, num_key_value_heads=1, vocab_size=262144, sliding_window=512),
        **{"rope_theta": 1e6, "rope_local_base_freq": 1e4, "rope_scaling": None, "sliding_window_pattern": 6},
    },
}


def published(name):
    return lambda: hf.AutoConfig.for_model(**copy.deepcopy(PUBLISHED[name]))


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
    "qwen2_vl": (published("qwen2_vl"), 2.2),
    "qwen2_5_vl": (published("qwen2_5_vl"), 8.3),
    "gemma3": (published("gemma3"), 4.3),
    "gemma3_text": (published("gemma3_text"), 1.0),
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
    if model.config.model_type in ("qwen2_vl", "qwen2_5_vl"):
        return name.replace("model.visual.", "visual.").replace("language_model.", "")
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


def test_the_published_layouts_give_the_right_positions(tmp_path):
    def spec_of(name, architecture):
        (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name] | {"architectures": [architecture]}))
        return family_in(tmp_path).decoder_spec()

    for name, prefix in [("qwen2_vl", "Qwen2VL"), ("qwen2_5_vl", "Qwen2_5_VL")]:
        qwen = spec_of(name, f"{prefix}ForConditionalGeneration")
        assert qwen.rotary.axes == (0,) * 16 + (1,) * 24 + (2,) * 24
        assert qwen.rotary.frequencies[32] == pytest.approx(1e-3)
        assert (qwen.sliding_window, qwen.tied_head) == (None, name == "qwen2_vl")
    gemma = spec_of("gemma3", "Gemma3ForConditionalGeneration")
    assert gemma.rotary.frequencies[64] == pytest.approx(1e-3 / 8)
    assert gemma.sliding_rotary.frequencies[64] == pytest.approx(1e-2)
    assert set(range(34)) - gemma.sliding_layers == {5, 11, 17, 23, 29}


def test_kv_costs(tmp_path):
    def spec_of(name):
        meta_model(name).config.save_pretrained(tmp_path / name)
        return family_in(tmp_path / name).decoder_spec()

    assert KVLayout(spec_of("fuyu").attention_layers, 1).bytes_per_block == 576 << 10
    mllama = KVLayout(spec_of("mllama").attention_layers, 16)
    assert mllama.bytes_per_block == 16 * 128 << 10  # 32 layers: the cross layers keep no text
    assert mllama.groups[1].block_tokens == 64  # so a cross key costs only its own 8 layers


def test_each_family_has_a_valid_sample():
    samples = {path.parent.name: path for path in (ROOT / "samples/models").glob("*/model.json")}
    assert samples.keys() >= {*CONFIGS, "pixtral_mistral_format"}
    assert all(parse_settings(read_model_json(path)).model for path in samples.values())


def test_gemma3_27b_holds_over_four_times_as_many_32k_contexts_as_it_would_without_groups(tmp_path):
    text = sizes(5376, 62, 32, 21504, num_key_value_heads=16, head_dim=128, sliding_window=1024)
    hf.Gemma3Config(architectures=["Gemma3ForConditionalGeneration"], text_config=text).save_pretrained(
        tmp_path
    )
    layout, pool_bytes = KVLayout(family_in(tmp_path).decoder_spec().attention_layers, 16), 64 << 30
    num_blocks = pool_bytes // layout.bytes_per_block
    scheduler = Scheduler(SchedulerLimits(num_blocks, 16, 256, 8192, False, kv_groups=layout.groups))
    for request_id in range(30):
        scheduler.add(Request(request_id, Prompt([0] * 32_000), 768))
    decoding = set()
    for _ in range(130):
        scheduled = scheduler.schedule()
        ends = {index: 0 for index, _, end in scheduled.chunks if end >= 32_000}
        decoding = {token.request_id for token in scheduler.update(scheduled, ModelRunnerOutput(ends)).tokens}
    assert len(decoding) * 32_000 >= 4 * pool_bytes // (62 * 2 * 16 * 128 * 2)
