"""The models with experts or recurrent layers, as they are published: at full size, on the meta device."""

import json
import math
import re
from functools import cache

import pytest
import torch
import transformers as hf

from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.frontend.prompt_builders import prompt_builder
from despina.engine.inputs.generation_defaults import GenerationDefaults
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.layers.experts import FusedExperts
from despina.engine.layers.spec import Shard
from despina.engine.models.native.building import build_model
from despina.engine.models.native.filling import fill_weights
from despina.engine.models.registry import load_family
from despina.engine.models.transformers.family import HfFamily
from despina.engine.models.transformers.loader import empty_hf_model
from despina.engine.models.transformers.source import _read
from despina.engine.models.transformers.tower import build_encoder, take_tower
from despina.engine.ops.reference import REFERENCE_OPS
from despina.engine.startup.sizing import Sizing
from tests.support.checkpoints import save_checkpoint
from tests.support.published import PUBLISHED

OURS = ["mixtral", "qwen3_moe", "glm4_moe", "qwen3_vl", "qwen3_vl_moe"]
LAYER_NUMBER = re.compile(r"(?:model\.layers\.(\d+))?")
KIB, GIB = 1 << 10, 1 << 30


def opened(folder, **options):
    settings = parse_settings({"model": str(folder), **options})
    return load_family(Checkpoint.open(settings)), settings


@pytest.fixture
def published(tmp_path):
    def open_published(name, **options):
        (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name].config))
        return opened(tmp_path, **options)

    return open_published


def stored_weights(name):
    _, listing, stored = PUBLISHED[name]
    shapes = listing()
    assert stored in (None, sum(map(math.prod, shapes.values())))
    empty = cache(lambda shape: torch.empty(shape, device="meta", dtype=torch.bfloat16))
    return {key: empty(shape) for key, shape in shapes.items()}


@pytest.mark.parametrize(
    ("name", "shard"),
    [*((name, Shard()) for name in OURS), ("mixtral", Shard(1, 2)), ("mixtral", Shard(7, 8, True))],
)
def test_our_families_load_with_none_missing_or_left_over(name, shard, published):
    family, _ = published(name)
    assert not isinstance(family, HfFamily)
    model = build_model(family, REFERENCE_OPS, torch.device("meta"), torch.bfloat16, True, shard)
    fill_weights(model, family, stored_weights(name).items())


@pytest.mark.parametrize("name", [name for name in PUBLISHED if name not in OURS])
def test_the_others_load_in_transformers_code_with_none_missing(name, published, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # threads only slow it, with nothing to read
    family, _ = published(name, model_impl="transformers")
    weights = stored_weights(name)
    if name in ("deepseek_v3", "qwen3_next"):  # each layer has a thousand tensors, and four show every kind
        repeated = {str(index) for index in range(4, family.config.num_hidden_layers)}
        weights = {key: weights[key] for key in weights if LAYER_NUMBER.match(key)[1] not in repeated}
        family, _ = published(name, model_impl="transformers", hf_overrides={"num_hidden_layers": 4})
    options = {"dtype": torch.bfloat16, "device_map": "meta", "use_kernels": False}
    model, report = family.model_class.from_pretrained(
        None, config=family.config, state_dict=weights, output_loading_info=True, **options
    )
    assert not any(report.values())
    if name.startswith("qwen3_5"):  # our tower takes the place of transformers'
        tower = take_tower(family, model)
        encoder = build_encoder(family, model, tower, REFERENCE_OPS)
        assert sum(map(torch.numel, encoder.parameters())) == sum(map(torch.numel, tower.values()))


def test_transformers_swaps_in_no_kernels_from_the_hub(tmp_path, monkeypatch):
    """By default it does, wherever the `kernels` package is installed."""
    family, _ = opened(save_checkpoint("lfm2", tmp_path))
    asked = []
    monkeypatch.setattr(hf.PreTrainedModel, "set_use_kernels", lambda _, use, *rest: asked.append(use))
    _read(family, torch.float32, torch.device("cpu"))
    assert asked == [False]


# Layers with experts, and the weights of one layer's experts.
EXPERTS = {
    "deepseek_v3": (58, 256 * 3 * 7168 * 2048),
    "gpt_oss": (24, 32 * 3 * 2880 * 2880),
    "nemotron_h": (23, 128 * 2 * 2688 * 1856),
    "qwen3_next": (48, 512 * 3 * 2048 * 512),
    "qwen3_5_moe": (40, 256 * 3 * 2048 * 512),
    "gemma4_moe": (30, 128 * 3 * 2816 * 704),
    "llama4": (48, 16 * 3 * 5120 * 8192),
}


@pytest.mark.parametrize(
    ("name", "shard"),
    [
        *((name, Shard(1, 2)) for name in EXPERTS),
        ("gpt_oss", Shard(7, 8, True)),
        ("llama4", Shard(7, 8, True)),
    ],
)
def test_each_layers_experts_are_fused_and_divided_among_ranks(name, shard, published):
    model = empty_hf_model(published(name, model_impl="transformers")[0], torch.bfloat16, shard)
    fused = [one for one in model.modules() if isinstance(one, FusedExperts)]
    count, size = EXPERTS[name]
    assert [one.up.weight.numel() + one.down.weight.numel() for one in fused] == [
        size // shard.num_ranks
    ] * count


# A token's KiB in the layers with no window and in those with one, and the floats of a recurrent state.
COSTS = {
    "mixtral": (128, 0, 0),
    "qwen3_moe": (96, 0, 0),
    "glm4_moe": (184, 0, 0),
    "qwen3_vl": (144, 0, 0),
    "deepseek_v3": (61 * (512 + 64) * 2 / KIB, 0, 0),  # only latents and rotary keys
    "gpt_oss": (24, 24, 0),
    "phi3": (0, 384, 0),
    "llama4": (48, 144, 0),
    "gemma4_31b": (80, 800, 0),
    "gemma4_e2b": (6, 12, 0),  # only the first 15 layers keep KV
    "lfm2": (12, 0, 10 * 2 * 2048),
    "nemotron_h": (6, 0, 23 * (3 * 6144 + 64 * 64 * 128)),
    "qwen3_next": (24, 0, 36 * (3 * 8192 + 32 * 128 * 128)),
    "qwen3_5": (12, 0, 18 * (3 * 6144 + 16 * 128 * 128)),
}


@pytest.mark.parametrize("name", COSTS)
def test_the_plan_has_the_right_kv_and_state(name, published):
    sizing = Sizing.of(*published(name))
    kv = (sizing.kv_per_token(in_window) / KIB for in_window in (False, True))
    assert (*kv, sum(math.prod(state.sizes) for state in sizing.layout.states)) == COSTS[name]


@pytest.mark.parametrize(("name", "kib"), [("gemma4_moe", 100), ("gpt_oss", 24), ("phi3", 384)])
def test_the_plan_divides_kv_among_ranks_only_where_attention_is_divided(name, kib, published):
    """In transformers' code, gpt-oss's sinks and Phi-3's joint projection keep their attention whole."""
    sizing = Sizing.of(*published(name, tensor_parallel_size=2, model_impl="transformers"))
    assert sizing.kv_per_token(in_window=True) == kib * KIB


def test_qwen3_next_fits_four_gpus_of_80_gib(published):
    """It has two KV heads, but half of its weights leave no room on such a GPU."""
    assert Sizing.of(*published("qwen3_next", tensor_parallel_size=4)).num_blocks(80 * GIB, 0.9) > 0


@pytest.mark.parametrize(
    ("name", "listed", "tokenizers", "expected"),
    [
        ("glm4_moe", None, 151329, {151329, 151336, 151338}),
        ("llama4", None, 200008, {200001, 200007, 200008}),  # under `text_config`
        ("qwen3_5", None, 248046, {248044, 248046}),  # only the tokenizer names the end of a turn
        ("gemma4_31b", None, 1, {1, 106}),  # `text_config` lacks the end of a turn
        ("gemma4_e2b", [1, 106, 50], 1, {1, 50, 106}),
        ("phi3", [32000, 32001, 32007], 32000, {32000, 32001, 32007}),
    ],
)
def test_end_tokens(name, listed, tokenizers, expected, published, tmp_path):
    if listed:
        (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": listed}))
    assert GenerationDefaults(*published(name), tokenizers).end_token_ids == expected


def test_a_system_message_in_parts_suits_a_template_that_takes_parts_only_from_the_user(tmp_path):
    """Gemma 4's published template is of this kind. It would print a system message's list as Python does."""
    template = (
        "{{ bos_token }}{% for one in messages %}<|turn>"
        "{% if one.role == 'system' or one.content is string %}"
        "{{ one.content }}{% else %}{% for part in one.content %}"
        "{{ part.text or '<|' + part.type + '|>' }}{% endfor %}{% endif %}{% endfor %}"
    )
    (save_checkpoint("gemma4_audio", tmp_path) / "chat_template.jinja").write_text(template)
    builder = prompt_builder(*opened(tmp_path))
    turns = {"system": "Be brief", "user": "Hello"}
    messages = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns.items()]
    (child,) = builder.build(RawInput("", messages=json.dumps(messages).encode()), SamplingParams(), 99)
    assert child.prompt.token_ids == builder.tokenizer.encode("<s><|turn>Be brief<|turn>Hello", False)
