"""The names, files and keys of adapters, against PEFT."""

import dataclasses
import json
import re

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from despina import LoadError
from despina.engine.lora.layers import LoRALinear
from despina.engine.lora.peft_config import read_config
from tests.support.adapters import adapted_oracle, save_adapter
from tests.support.cases import CASES, MIXER_CASES, NO_IMAGE, SCALES, TEXT_CASES
from tests.support.harness import Harness, run_prompts
from tests.support.oracle import Oracle, assert_matches

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
PLAIN = {"target_modules": ["q_proj", "v_proj"]}
# Transformers 4's names, from 5's.
OLD_NAMES = (
    (r"\.model\.model\.language_model\.", ".model.language_model.model."),
    (r"model\.lm_head\.", "model.language_model.lm_head."),
    (r"model\.model\.(vision_tower|multi_modal_projector)\.", r"model.\1."),
)


def edit_tensors(folder, change):
    path = folder / "adapter_model.safetensors"
    save_file(change({name: one.clone() for name, one in load_file(path).items()}), path)


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def renamed(tensors, renames):
    for pattern, replacement in renames:
        tensors = {re.sub(pattern, replacement, name): one for name, one in tensors.items()}
    return tensors


def check(checkpoint, oracles, case, **settings):
    """`oracles` has one for each adapter's folder. All of them share a batch."""
    harness = Harness(checkpoint, {folder.name: folder for folder in oracles}, **settings)
    part, numbers = harness.part(case), range(1, len(oracles) + 1)
    core = harness.new_core(1024)
    answers = run_prompts(core, [part.prompt] * len(oracles), 3, filters=part.filters, adapters=numbers)
    for answer, oracle in zip(answers, oracles.values(), strict=True):
        assert_matches(answer.token_ids, answer.logprobs, oracle.answer(case, 3))
    return harness


def test_trained_on_the_language_model_of_a_multimodal_checkpoint(tiny, tmp_path):
    oracle = Oracle(tiny("qwen3_5"))
    oracle.model = hf.AutoModelForCausalLM.from_pretrained(tiny("qwen3_5"), dtype=torch.float32)
    assert not hasattr(oracle.model.model, "visual")
    save_adapter(oracle.model, tmp_path, 0, target_modules="all-linear", modules_to_save=["lm_head"])
    check(tiny("qwen3_5"), {tmp_path: oracle}, NO_IMAGE)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen2_audio", "llama"])
def test_trained_without_the_head(name, tiny, tmp_path):
    """Qwen2-Audio's tower names its layers as its language model does."""
    whole, text = Oracle(tiny(name)), Oracle(tiny(name))
    assert type(whole.model.model) is hf.MODEL_MAPPING[type(whole.model.config)]  # AutoModel's class
    save_adapter(whole.model.model, tmp_path / "whole", 0, target_modules="all-linear")
    save_adapter(text.model.get_decoder(), tmp_path / "text", 1, **PLAIN)
    check(tiny(name), {tmp_path / "whole": whole, tmp_path / "text": text}, (CASES | MIXER_CASES)[name][0])


@pytest.mark.parametrize("way", ["auto", "transformers"])
def test_with_the_names_of_transformers_4(way, tiny, tmp_path):
    config = {"target_modules": ["q_proj", "v_proj", "linear_1", "lm_head"]}
    oracle = adapted_oracle(tiny("llava"), tmp_path, 0, **config)
    renames = [*OLD_NAMES, (r"vision_tower\.(vision_model\.)?", "vision_tower.vision_model.")]
    edit_tensors(tmp_path, lambda tensors: renamed(tensors, renames))
    assert not any(".model.model." in name for name in load_file(tmp_path / "adapter_model.safetensors"))
    check(tiny("llava"), {tmp_path: oracle}, SCALES[0], model_impl=way)


@pytest.mark.parametrize("way", ["auto", "transformers"])
def test_tied_embeddings_and_other_keys_give_what_peft_loads(way, tiny, tmp_path):
    configs = {
        "table": {"modules_to_save": ["embed_tokens"], "safe_serialization": False},
        "tied_table": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        "tied_lora": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        "trained_base": {"target_modules": ["embed_tokens"]},
        "mica": {**PLAIN, "init_lora_weights": "mica", "layers_to_transform": 1},
        "nora": {**PLAIN, "init_lora_weights": "nora", "exclude_modules": ["1.self_attn.q_proj"]},
    }
    oracles, checkpoint = {}, tiny("gemma")
    for seed, (name, config) in enumerate(configs.items()):
        save_adapter(Oracle(checkpoint).model, tmp_path / name, seed, **config)
        if name in ("trained_base", "mica", "nora"):
            edit_tensors(
                tmp_path / name, lambda old: {key: t + 0.02 * torch.randn_like(t) for key, t in old.items()}
            )
        oracles[tmp_path / name] = oracle = Oracle(checkpoint)
        peft.PeftModel.from_pretrained(oracle.model, tmp_path / name)
    assert (tmp_path / "table/adapter_model.bin").is_file()
    check(checkpoint, oracles, TEXT_CASES[0], model_impl=way)


@pytest.mark.parametrize("name", ["gemma", "llama"])
def test_the_unchanged_matrices_that_peft_saves_are_not_kept(name, tiny, tmp_path):
    oracle = adapted_oracle(tiny(name), tmp_path, 0, target_modules=["embed_tokens", "lm_head"])
    assert sum("base_layer" in key for key in load_file(tmp_path / "adapter_model.safetensors")) == 2
    decoder = check(tiny(name), {tmp_path: oracle}, TEXT_CASES[0]).model.decoder
    assert isinstance(decoder.lm_head, LoRALinear)
    assert not decoder.lm_head._matrices and not decoder.embed_tokens._copies


REFUSED_KEYS = [
    "trainable_token_indices",
    "use_dora",
    "velora_config",
    "alora_invocation_tokens",
    "use_qalora",
    "monteclora_config",
    "layer_replication",
    "target_parameters",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
]


def test_each_variant_of_lora_is_refused_by_its_key(tmp_path):
    for key in REFUSED_KEYS:
        peft.LoraConfig().save_pretrained(tmp_path)
        edit_config(tmp_path, **{key: None})
        read_config(tmp_path)
        edit_config(tmp_path, **{key: [1]})
        with pytest.raises(LoadError, match=f"`{key}` is not supported"):
            read_config(tmp_path)


@pytest.mark.parametrize("version", [None, "0.18.1", "0.22.1.dev0@UNKNOWN"])
def test_a_trainers_own_keys_are_ignored_as_in_peft(version, tmp_path):
    peft.LoraConfig(r=4).save_pretrained(tmp_path)
    edit_config(tmp_path, peft_version=version, unsloth_training_method="qlora", num_layers=16)
    assert read_config(tmp_path).r == peft.PeftConfig.from_pretrained(tmp_path).r == 4


def test_an_unknown_key_of_a_later_peft_is_refused_unless_it_is_empty(tmp_path):
    peft.LoraConfig().save_pretrained(tmp_path)
    edit_config(tmp_path, peft_version="9.0.0", unsloth_training_method="qlora", a_later_variant=None)
    read_config(tmp_path)
    edit_config(tmp_path, a_later_variant=True)
    with pytest.raises(LoadError, match="`a_later_variant` is not supported"):
        read_config(tmp_path)


def test_no_other_key_of_peft_is_unknown(tmp_path):
    for key in {field.name for field in dataclasses.fields(peft.LoraConfig)} - {*REFUSED_KEYS, "peft_type"}:
        (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_version": "9.0.0", key: [[1]]}))
        try:
            read_config(tmp_path)
        except LoadError as error:
            assert f"$.{key}" in str(error)  # it is read, and has another type


@pytest.mark.parametrize("init", ["pissa", "pissa_niter_4", "olora", "loftq", "corda", "lora_ga", "astra"])
def test_an_initialisation_that_changes_the_base_weights_is_refused(init, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"init_lora_weights": init}))
    with pytest.raises(LoadError, match=f"is {init}, which changes the base weights"):
        read_config(tmp_path)


Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


def adding(name, tensor):
    return lambda tensors: tensors | {name: tensor}


@pytest.mark.parametrize(
    ("keys", "change", "message"),
    [
        ({"peft_type": "IA3"}, dict, "only LORA"),
        ({"r": 8}, dict, "do not have the rank that `r`"),
        ({"lora_alpha": "six"}, dict, "lora_alpha"),
        ({"target_modules": ["q_proj"]}, dict, "v_proj, which its `target_modules` leaves out"),
        ({"exclude_modules": ".*v_proj"}, dict, "v_proj, which its `exclude_modules` leaves out"),
        ({"layers_to_transform": [0]}, dict, "which its `layers_to_transform` leaves out"),
        ({}, lambda _: {}, "holds no weights"),
        ({}, adding(f"{Q_PROJ}.lora_B.weight", torch.full((32, 4), torch.nan)), "q_proj hold NaN"),
        ({}, adding("base_model.model.score.weight", torch.ones(2, 32)), "holds score.weight"),
        ({}, adding(f"{Q_PROJ}.lora_magnitude_vector", torch.ones(32)), "holds .*lora_magnitude_vector"),
        ({}, adding("base_model.model.lm_head.weight", torch.ones(999, 32)), r"lm_head.*shape: \[999, 32\]"),
        ({}, lambda old: {key: old[key] for key in old if "lora_B" not in key}, "but not .*lora_B"),
        ({}, lambda old: {key: old[key] for key in old if "lora_A" not in key}, "holds .*lora_B"),
        ({}, lambda old: renamed(old, [(r"model\.layers\.1", "layers.0")]), "under two names"),
    ],
)
def test_an_adapter_that_cannot_be_applied_fails_the_load(keys, change, message, tiny, tmp_path):
    adapted_oracle(tiny("llama"), tmp_path, 0, **PLAIN)
    edit_config(tmp_path, **keys)
    edit_tensors(tmp_path, change)
    with pytest.raises(LoadError, match=f"adapter 'odd' cannot be used.*{message}"):
        Harness(tiny("llama"), {"odd": tmp_path})


def test_another_models_adapter_a_large_one_or_none_fails_the_load(tiny, tmp_path):
    with pytest.raises(LoadError, match=r"has no adapter_config\.json"):
        Harness(tiny("llama"), {"odd": tmp_path})
    adapted_oracle(tiny("gemma"), tmp_path, 0)
    with pytest.raises(LoadError, match="do not have this model's shape"):
        Harness(tiny("llama"), {"odd": tmp_path})
    with pytest.raises(LoadError, match="rank is 4, over `max_lora_rank` of 2"):
        Harness(tiny("gemma"), {"odd": tmp_path}, max_lora_rank=2)
    (tmp_path / "adapter_model.safetensors").unlink()
    torch.save({"path": tmp_path}, tmp_path / "adapter_model.bin")  # a pickle of more than tensors
    with pytest.raises(LoadError, match=r"cannot read adapter_model\.bin.*Weights only"):
        Harness(tiny("gemma"), {"odd": tmp_path})
