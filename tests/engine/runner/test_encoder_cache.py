"""Encoder calls are batched, spread over steps or replayed, and one bad item fails alone."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from despina.engine.layers.pixels import PIXEL_TABLE, RAW_PIXELS, normalise
from despina.engine.request import Prompt, Request
from despina.engine.runner import encoder_cache
from despina.engine.runner.recorder import cuda_recorder
from despina.multimodal.image import decode_image
from tests.support.cases import CASES
from tests.support.checkpoints import MEDIA_MODELS, VISION_MODELS
from tests.support.harness import Harness, run_prompts, without_twins
from tests.support.media import picture
from tests.support.oracle import assert_matches
from tests.support.replays import counting, run_again
from tests.support.shapes import DEVICE
from tests.support.sound import melody

pytestmark = pytest.mark.device


@pytest.fixture(scope="module")
def loaded(tiny):
    """A model's harness, for the tests that only watch it. Each makes a core, and so caches, of its own."""
    return cache(lambda name: Harness(tiny(name)))


def alike(name):
    first = CASES[name][0]
    return [
        replace(first, images=(picture(96, 96, seed),))
        if first.images
        else replace(first, audio=(melody(1, seed),))
        for seed in range(3)
    ]


@pytest.mark.parametrize("name", ["idefics3", "paligemma", "llava", "fuyu", "mllama", "gemma3", "whisper"])
def test_items_of_one_shape_share_a_call(name, loaded, oracle):
    harness, calls = loaded(name), []
    harness.model.encoder.register_forward_hook(lambda *_: calls.append(1))
    core = harness.new_core()
    core.runner.encoder_cache.runner.keeps_bits = False  # as on a GPU
    harness.check(core, alike(name), oracle(name), 3)
    assert (len(calls), core.runner.encoder_cache.num_encoded) == (1, 3)


def test_an_item_that_breaks_its_batch_fails_alone(tiny, oracle):
    harness, cases = Harness(tiny("paligemma")), alike("paligemma")
    prompts = [harness.prompt(case) for case in cases]
    prompts[1].media[0].inputs["pixel_values"][:] = 123

    def refuse(_, __, inputs):
        assert not (inputs["pixel_values"].flatten(2).diff() == 0).flatten(1).all(1).any(), "bad pixels"

    harness.model.encoder.register_forward_pre_hook(refuse, with_kwargs=True)
    answers = run_prompts(harness.new_core(), prompts, 3)
    assert "bad pixels" in answers[1].failure
    for index in (0, 2):
        assert answers[index].token_ids == oracle("paligemma").answer(cases[index], 3).token_ids


@pytest.mark.parametrize("name", without_twins(MEDIA_MODELS))
def test_items_of_any_sizes_share_a_call_and_one_attention_for_each_layer(name, loaded, oracle):
    harness, calls, attentions = loaded(name), [], []
    encoder, cases = harness.model.encoder, CASES[name]
    encoder.register_forward_hook(lambda *_: calls.append(1))
    for module in encoder.modules():
        if hasattr(module, "qkv_proj"):
            module.register_forward_hook(lambda *_: attentions.append(1))
    core = harness.new_core(512, prefix_caching=False, token_budget=10_000)
    core.runner.encoder_cache.runner.max_batch_rows = 1 << 15
    core.runner.encoder_cache.runner.keeps_bits = False  # as on a GPU
    harness.check(core, cases, oracle(name), 2)
    assert len(calls) == 1 < core.runner.encoder_cache.num_encoded and len(attentions) <= encoder.num_layers


@pytest.mark.parametrize("name", VISION_MODELS)
def test_pixels_travel_as_bytes_and_become_the_processors_very_numbers(name, loaded):
    family = loaded(name).family
    image, processor = decode_image(picture(120, 50, 2)), family.processor.image_processor
    inputs = family.process(image, {}).inputs
    assert inputs["pixel_values"].dtype == np.uint8
    key = "images" if name == "fuyu" else "pixel_values"
    raw, expected = (
        processor([[image]], return_tensors="pt", **flags).get(key) for flags in (RAW_PIXELS, {})
    )
    if name.startswith("qwen"):  # patches of [3, frames, pixels]
        raw, expected = (x.unflatten(1, (3, -1)) for x in (raw, expected))
    else:  # of Mllama's tiles, the first two are real
        raw, expected = (x.flatten(0, -4)[:2] for x in (raw, expected))
    table = torch.from_numpy(inputs[PIXEL_TABLE]).to(DEVICE)
    assert torch.equal(normalise(raw.to(DEVICE, torch.uint8), table).cpu(), expected)


def run_beside_a_stream(harness, core, cases):
    """Start `cases` while another request decodes. Returns their answers, and the tower's layers by step."""
    layers_by_step, step = [], core.step
    for module in harness.model.encoder.modules():
        if hasattr(module, "qkv_proj"):
            module.register_forward_hook(lambda layer, *_: layers_by_step[-1].add(layer))

    def watched_step():
        layers_by_step.append(set())
        output = step()
        assert len(layers_by_step) < 400
        assert len(layers_by_step) < 3 or not core.scheduler.has_work or output.rows[0][0] == -1
        if core.scheduler.num_running + core.scheduler.num_waiting == 1 and len(layers_by_step) > 2:
            core.scheduler.remove(-1)
        return output._replace(rows=[row for row in output.rows if row[0] >= 0])

    core.scheduler.add(Request(-1, Prompt([5]), 440))
    watched_step(), watched_step()
    core.step = lambda: watched_step() if core.scheduler.num_running else step()
    return harness.run(core, cases, 4), [len(layers) for layers in layers_by_step]


# Every tower runs with overlapped steps. Without them, one has inline media and one has cross-attention.
@pytest.mark.parametrize(
    ("name", "overlaps"),
    [
        *((name, True) for name in without_twins(MEDIA_MODELS) if name != "fuyu"),
        ("idefics3", False),
        ("mllama", False),
    ],
)
def test_a_stream_gets_a_token_in_every_step_while_media_are_encoded(name, overlaps, loaded, oracle):
    harness, cases = loaded(name), CASES[name]
    core = harness.new_core(512, overlaps=overlaps, prefill_budget=2, max_num_reqs=16)
    cases = [cases[0], cases[-2]]
    answers, layers_by_step = run_beside_a_stream(harness, core, cases)
    for case, answer in zip(cases, answers, strict=True):
        assert_matches(answer.token_ids, answer.logprobs, oracle(name).answer(case, 4))
    assert max(layers_by_step) == 1
    keys = {item.key for case in cases for item in harness.prompt(case).all_media}
    assert core.runner.encoder_cache.num_encoded == len(keys)


def test_an_item_that_was_encoded_ahead_is_no_cache_hit(loaded):
    harness = loaded("mllama")
    core = harness.new_core(prefill_budget=2, prefix_caching=False)
    run_beside_a_stream(harness, core, CASES["mllama"][:1] * 2)
    assert (core.runner.encoder_cache.num_encoded, core.runner.encoder_cache.num_hits) == (1, 1)


def test_media_that_the_cache_cannot_hold_together_are_served_beside_a_stream(loaded, oracle, monkeypatch):
    monkeypatch.setattr(encoder_cache, "ENCODER_CACHE_BYTES", 100)
    harness, case = loaded("mllama"), CASES["mllama"][-2]
    core = harness.new_core(prefill_budget=2)
    core.runner.encoder_cache.runner.max_batch_rows = 1
    (answer,), _ = run_beside_a_stream(harness, core, [case])
    assert_matches(answer.token_ids, answer.logprobs, oracle("mllama").answer(case, 4))


def test_a_tower_that_fails_half_way_fails_its_request_and_not_the_stream(tiny):
    harness = Harness(tiny("paligemma"))
    harness.model.encoder.tower.layers[1].forward = lambda *_: 1 / 0
    answers, _ = run_beside_a_stream(harness, harness.new_core(prefill_budget=2), CASES["paligemma"][::7])
    assert "ZeroDivisionError" in answers[0].failure and len(answers[1].token_ids) == 4


@pytest.mark.parametrize("name", ["idefics3", "paligemma", "llava", "gemma3", "whisper"])
def test_a_tower_of_fixed_shape_replays_a_graph(name, tiny, oracle, monkeypatch):
    if DEVICE.type == "cpu":
        monkeypatch.setenv("DESPINA_OPS", "reference")
    harness, replays = Harness(tiny(name)), []
    core = harness.new_core()
    with torch.inference_mode():
        record = cuda_recorder() if DEVICE.type == "cuda" else run_again
        core.runner.encoder_cache.runner.capture_graphs(counting(record, replays))
    first, *others = alike(name)
    for cases in ([first], others, [replace(first, text="Again?")]):  # the last needs the first's embeddings
        harness.check(core, cases, oracle(name), 3)
    assert replays == ([5, 10] if name == "idefics3" else [1, 2])


def test_an_item_larger_than_the_cache_is_still_encoded_once(tiny, oracle, monkeypatch):
    monkeypatch.setattr(encoder_cache, "ENCODER_CACHE_BYTES", 100)
    core = (harness := Harness(tiny("qwen3_vl"))).new_core(token_budget=4)
    harness.check(core, CASES["qwen2_vl"][:1], oracle("qwen3_vl"), 2)
    assert core.runner.encoder_cache.num_encoded == 1
