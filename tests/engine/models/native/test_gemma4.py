"""What is particular to Gemma 4: images and audio in one prompt, and where an image's tokens look ahead.

test_parity.py has its batches, chunks and caches, and test_fused_layers.py what it shares with gpt-oss.
"""

from dataclasses import replace

import pytest
from safetensors import safe_open

from despina import Engine, InvalidRequest, LoadError
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.models.registry import load_family
from tests.support.adapters import adapted_oracle
from tests.support.cases import CLIPS, GEMMA4_AUDIO_CASES, MIXER_CASES, NO_IMAGE, SCALES, SQUARE
from tests.support.checkpoints import edited_copy
from tests.support.harness import SMALL, Harness, run_prompts
from tests.support.oracle import assert_matches

pytestmark = pytest.mark.device


def test_each_modality_has_its_own_placeholders_limit_and_numbering(tiny):
    with Engine(tiny("gemma4_audio"), **SMALL, limit_mm_per_prompt={"audio": 1}) as engine:
        for request, message in [
            (
                {"text": "<|image|>", "images": [SQUARE], "audio": CLIPS[:1]},
                r"holds 0 <\|audio\|> placeholders",
            ),
            ({"text": "Why?", "images": [SQUARE], "audio": [SQUARE]}, "audio 0: "),
            (GEMMA4_AUDIO_CASES[0].request, "`audio` has 2 items, but `limit_mm_per_prompt` allows 1"),
        ]:
            with pytest.raises(InvalidRequest, match=message):
                engine.generate(**request)
    with Engine(tiny("gemma4"), **SMALL) as engine, pytest.raises(InvalidRequest, match="takes no `audio`"):
        engine.generate(**GEMMA4_AUDIO_CASES[2].request)


@pytest.mark.parametrize("name", ["gemma4", "gemma4_unified"])
def test_an_image_looks_ahead_only_in_the_layers_with_a_window(name, tiny, oracle):
    harness = Harness(tiny(name), model_impl="despina")
    prompt = harness.prompt(SCALES[0])
    in_all_layers = replace(prompt, spans_need_window=False)
    right, wrong = run_prompts(harness.new_core(prefix_caching=False), [prompt, in_all_layers], 2)
    expected = oracle(name).answer(SCALES[0], 2)
    assert_matches(right.token_ids, right.logprobs, expected)
    with pytest.raises(AssertionError):
        assert_matches(wrong.token_ids, wrong.logprobs, expected)


@pytest.mark.parametrize("name", ["gemma4", "gemma4_audio"])
def test_it_also_runs_in_transformers_code(name, tiny, oracle):
    harness = Harness(tiny(name), model_impl="transformers")
    harness.check(harness.new_core(token_budget=29), MIXER_CASES[name][:2], oracle(name), 4)


def test_the_unified_checkpoint_has_the_published_names(tiny):
    """transformers renames these as it loads them. The parity tests show that we do too."""
    with safe_open(tiny("gemma4_unified") / "model.safetensors", "pt") as file:
        names = set(file.keys())
    assert {"model.vision_embedder.pos_embedding", "model.embed_vision.embedding_projection.weight"} < names


def test_the_language_model_loads_from_a_checkpoint_with_towers(tiny, oracle, tmp_path):
    folder = edited_copy(tiny("gemma4_audio"), tmp_path, "config.json", architectures=["Gemma4ForCausalLM"])
    harness = Harness(folder, model_impl="despina")
    assert harness.model.encoder is None
    harness.check(harness.new_core(), [NO_IMAGE], oracle("gemma4_audio"), 4)


@pytest.mark.filterwarnings("ignore:::peft")
def test_lora_on_the_towers_and_the_decoder(tiny, oracle, tmp_path):
    adapted = adapted_oracle(tiny("gemma4_audio"), tmp_path, 0, target_modules="all-linear")
    harness = Harness(tiny("gemma4_audio"), {"own": tmp_path}, model_impl="despina")
    case = GEMMA4_AUDIO_CASES[0]
    answers = run_prompts(harness.new_core(), [harness.prompt(case)] * 2, 4, adapters=[0, 1])
    for answer, expected in zip(answers, (oracle("gemma4_audio"), adapted), strict=True):
        assert_matches(answer.token_ids, answer.logprobs, expected.answer(case, 4))


def test_a_layer_that_reads_anothers_kv_takes_its_scales(tiny, oracle):
    """The cache is not FP8, so the scales change nothing if each is undone."""
    harness = Harness(tiny("gemma4_audio"), model_impl="despina")
    harness.model.decoder.set_kv_scales({0: (2.0, 0.5), 1: (0.25, 4.0), 3: (8.0, 8.0)})
    harness.check(harness.new_core(), [NO_IMAGE], oracle("gemma4_audio"), 4)


PARTLY_ROTATED = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"rope_parameters": {"full_attention": PARTLY_ROTATED}}, "partial_rotary_factor"),
        ({"per_layer_config": {"1": {"head_dim": 8}}}, "per_layer_config"),
        ({"per_layer_config": {"0": {"sliding_window": 3}, "2": {"sliding_window": 3}}}, "per_layer_config"),
        ({"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ({"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
    ],
)
def test_a_variant_that_the_family_lacks_is_refused_by_its_key(changes, key, tiny):
    settings = {"model": str(tiny("gemma4_text")), "hf_overrides": changes, "model_impl": "despina"}
    with pytest.raises(LoadError, match=f"`{key}`"):
        load_family(Checkpoint.open(parse_settings(settings)))
