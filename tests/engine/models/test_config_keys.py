"""A key of a config changes nothing in transformers, or we follow it, or the load is refused."""

import json

import pytest

from despina import LoadError
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.models.registry import FAMILIES, load_family
from tests.support.cases import CASES
from tests.support.checkpoints import edited_copy
from tests.support.config_keys import OWN_FAMILIES, Bench, Change
from tests.support.harness import Harness
from tests.support.oracle import Oracle

LINEAR_ROPE = {"rope_type": "linear", "factor": 3.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}


def family_of(folder, **settings):
    return load_family(Checkpoint.open(parse_settings({"model": str(folder), **settings})))


def test_every_architecture_of_ours_has_its_keys_tried(tiny):
    configs = (json.loads((tiny(name) / "config.json").read_text()) for name in OWN_FAMILIES)
    assert {config["architectures"][0] for config in configs} == set(FAMILIES)


@pytest.mark.parametrize("name", OWN_FAMILIES)
def test_no_key_that_only_transformers_reads_makes_us_wrong(name, tiny, oracle, tmp_path):
    bench = Bench(name, tiny(name), oracle(name), tmp_path / "copy")
    assert len(changes := bench.unread_changes()) > 5
    assert bench.wrong_among(changes) == []


def test_a_key_that_we_stop_reading_is_found(tiny, oracle, tmp_path, monkeypatch):
    monkeypatch.setattr("despina.engine.models.family.check_any_model", lambda *_: None)
    bench = Bench("gemma", tiny("gemma"), oracle("gemma"), tmp_path / "copy")
    assert Change("", "is_causal", False) in bench.wrong_among(bench.unread_changes())


@pytest.mark.parametrize(
    ("name", "changes", "key"),
    [
        ("qwen3_moe", {"is_causal": False}, "is_causal"),
        ("phi3", {"is_causal": False}, "is_causal"),
        ("llava", {"is_causal": False}, "is_causal"),
        ("qwen2_vl", {"text_config": {"is_causal": False}}, "is_causal"),
        ("qwen3_5", {"vision_config": {"is_causal": True}}, "vision_config.is_causal"),
        ("gemma", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4", {"text_config": {"use_bidirectional_attention": "all"}}, "use_bidirectional_attention"),
        ("llama", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("llama", {"sliding_window": 3}, "sliding_window"),
        ("llama", {"attention_chunk_size": 3}, "attention_chunk_size"),
        ("llama", {"sliding_window": 3, "layer_types": ["sliding_attention"] * 2}, "sliding_window"),
    ],
)
def test_what_we_compute_in_neither_way_is_refused_by_name(name, changes, key, tiny):
    with pytest.raises(LoadError, match=f"`{key}`"):
        Harness(tiny(name), hf_overrides=changes)


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (
            {"per_layer_config": {"1": {"intermediate_size": 80, "attention_dropout": 0.5}}},
            "per_layer_config",
        ),
    ],
)
def test_what_only_our_family_lacks_runs_in_transformers_code(changes, key, tiny, tmp_path):
    folder = edited_copy(tiny("llama"), tmp_path, "config.json", **changes)
    with pytest.raises(LoadError, match=f"`{key}`"):
        family_of(folder, model_impl="despina")
    assert family_of(folder).backend_name == "transformers"


@pytest.mark.parametrize("changes", [{"is_causal": True}, {"sliding_window": 1024}, {"sliding_window": None}])
def test_a_value_that_changes_nothing_keeps_our_family(changes, tiny):
    assert family_of(tiny("llama"), hf_overrides=changes).backend_name == "native"


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("persimmon", {"rope_parameters": LINEAR_ROPE | {"rope_theta": 7.0, "partial_rotary_factor": 0.5}}),
    ],
)
def test_an_override_means_what_it_would_in_the_file(name, changes, tiny, tmp_path):
    oracle = Oracle(edited_copy(tiny(name), tmp_path, "config.json", **changes))
    harness = Harness(tiny(name), hf_overrides=changes)
    harness.check(harness.new_core(), CASES[name][:1], oracle, 4)


@pytest.mark.parametrize("rope", [LINEAR_ROPE, YARN])
@pytest.mark.parametrize("name", ["llava", "qwen3_vl"])
def test_an_override_at_the_top_reaches_the_language_model(name, rope, tiny):
    changes = {"rope_scaling": rope, "rms_norm_eps": 0.1}
    at_top, in_part, stored = (
        family_of(tiny(name), hf_overrides=overrides).decoder_spec()
        for overrides in (changes, {"text_config": changes}, {})
    )
    assert at_top == in_part
    assert at_top.rotary != stored.rotary and at_top.norm_style != stored.norm_style


@pytest.mark.parametrize("name", ["fuyu", "whisper"])
@pytest.mark.parametrize(
    ("scaling", "cause"),
    [
        (YARN, "no `max_position_embeddings` to scale"),
        ({"rope_type": "yarn", "factor": 4.0}, "original_max_position_embeddings"),
    ],
)
def test_a_scaling_that_a_config_cannot_take_is_refused_by_name(name, scaling, cause, tiny, tmp_path):
    """Fuyu's config may have RoPE's key at the top, though only its language model has positions."""
    stored = json.loads((tiny(name) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(stored | {"rope_scaling": None}))
    with pytest.raises(LoadError, match=f"`hf_overrides`.*{cause}"):
        family_of(tmp_path, hf_overrides={"rope_scaling": scaling})


def test_a_new_scaling_keeps_the_sections_that_transformers_4_stored(tiny, tmp_path):
    stored = {"rope_parameters": None, "rope_scaling": {"type": "mrope", "mrope_section": [2, 2, 2]}}
    folder = edited_copy(tiny("llama"), tmp_path, "config.json", **stored)
    checkpoint = Checkpoint.open(
        parse_settings({"model": str(folder), "hf_overrides": {"rope_scaling": YARN}})
    )
    assert checkpoint.read_config()["rope_scaling"] == YARN | {"mrope_section": [2, 2, 2]}


@pytest.mark.parametrize("model_impl", ["despina", "transformers"])
def test_yarn_stretches_the_context(model_impl, tiny, tmp_path):
    yarn = YARN | {"original_max_position_embeddings": 8}
    changes = {"max_position_embeddings": 10, "rope_parameters": yarn | {"rope_theta": 100.0}}
    folder = edited_copy(tiny("qwen3"), tmp_path, "config.json", **changes)
    harness = Harness(folder, model_impl=model_impl, max_model_len=32)
    assert harness.family.decoder_spec().max_positions == 32
    harness.check(harness.new_core(), CASES["qwen3"][:1], Oracle(folder), 12)


def test_gemma_3_marks_an_image_with_its_tokenizers_ids(tiny, oracle):
    harness, case = Harness(tiny("gemma3"), hf_overrides={"eoi_token_index": 7}), CASES["gemma3"][0]
    assert harness.prompt(case).token_ids == oracle("gemma3").answer(case, 1).prompt_ids


@pytest.mark.parametrize("layers", [[-1, 0], [1, 0], [0, 3]])
def test_deep_stack_layers_that_transformers_would_skip_or_sort_are_refused(layers, tiny):
    overrides = {"vision_config": {"deepstack_visual_indexes": layers}}
    with pytest.raises(LoadError, match="`deepstack_visual_indexes`"):
        family_of(tiny("qwen3_vl"), hf_overrides=overrides, model_impl="despina")


def test_mistrals_format_takes_no_overrides(tiny):
    with pytest.raises(LoadError, match="`hf_overrides`"):
        family_of(tiny("pixtral_mistral"), hf_overrides={"max_position_embeddings": 64})
