import itertools
import shutil

import numpy as np
import pytest
import torch
from mistral_common.protocol.instruct.chunk import ImageChunk, TextChunk
from mistral_common.protocol.instruct.messages import UserMessage
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers import image as mistral_image
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from despina import Engine, InvalidRequest, LoadError
from despina.engine.layers.rotary import Rotary, RotaryEmbedding
from despina.engine.ops.reference import rotate
from despina.engine.startup.memory import dummy_batch, profile_run
from despina.multimodal.image import decode_image
from tests.support.cases import SCALES, SHAPES, SQUARE, TALL, WIDE
from tests.support.checkpoints import edited_copy
from tests.support.harness import SMALL, Harness
from tests.support.mistral_format import write_tekken
from tests.support.oracle import Case, assert_output_matches

# Each value of a setting meets each value of every other.
COMBINATIONS = [
    (None, None, None, False),
    (None, {"image": 1}, 64, True),
    (1, None, 64, True),
    (1, {"image": 1}, None, False),
    (20, None, 64, False),
    (20, {"image": 1}, None, True),
]


@pytest.mark.parametrize(("budget", "limit", "max_length", "chunked"), COMBINATIONS)
def test_any_combination_of_settings_loads_profiles_and_serves(
    tiny, oracle, budget, limit, max_length, chunked
):
    settings = {"max_num_batched_tokens": budget, "limit_mm_per_prompt": limit, "max_model_len": max_length}
    settings |= {"enable_chunked_prefill": chunked, **SMALL}
    harness, case = Harness(tiny("pixtral"), **settings), SCALES[0]
    profile_run(
        harness.model, dummy_batch(harness.family, harness.settings, budget or 512, max_length or 1024), 16
    )
    with Engine(tiny("pixtral"), **settings) as engine:
        output = engine.generate(case.text, images=case.images, max_tokens=3, logprobs=1, ignore_eos=True)
    assert_output_matches(output, oracle("pixtral").answer(case, 3))


def test_a_context_too_short_for_the_largest_image_still_loads_and_serves_a_small_one(tiny):
    harness = Harness(tiny("pixtral"), max_model_len=30)
    profile_run(harness.model, dummy_batch(harness.family, harness.settings, 16, 30), 16)
    with Engine(tiny("pixtral"), max_model_len=30, **SMALL) as engine:
        assert engine.generate(images=SCALES[2].images, max_tokens=1).num_input_tokens == 9
        with pytest.raises(InvalidRequest, match=r"has 45 tokens.*holds 30"):
            engine.generate(images=[SQUARE])


def test_an_image_can_be_cut_at_every_token(tiny, oracle):
    harness = Harness(tiny("pixtral"))
    prompt = harness.prompt(SCALES[0])
    assert harness.builder.tokenizer.decode(prompt.token_ids).count("[IMG]" * 6 + "[IMG_BREAK]") == 5
    for token_budget in range(1, len(prompt.token_ids) + 1):
        harness.check(harness.new_core(16, token_budget=token_budget), [SCALES[0]], oracle("pixtral"), 2)
    for case, token_budget in itertools.product(SHAPES, range(1, 9)):
        harness.check(harness.new_core(16, token_budget=token_budget), [case], oracle("pixtral"), 2)


def test_a_request_may_lower_the_resolution_but_not_raise_it(tiny, oracle):
    harness, smaller = Harness(tiny("pixtral")), Case("Why?", (SQUARE,), True, {"size": {"longest_edge": 32}})
    assert len(harness.prompt(smaller).media[0].positions) == 4
    harness.check(harness.new_core(), [smaller], oracle("pixtral"), 4)
    with pytest.raises(LoadError, match="is 97, over this model's 96"):
        Harness(tiny("pixtral"), mm_processor_kwargs={"size": {"longest_edge": 97}})


def test_mistrals_format_gives_mistral_commons_prompt(tiny, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny("pixtral_mistral"), tmp_path / "copy")
    theirs = MistralTokenizer.from_file(write_tekken(folder, lists_specials=False))
    monkeypatch.setattr(mistral_image, "transform_image", lambda *_: np.zeros(1))  # the pixels need OpenCV
    harness = Harness(folder, tokenizer_mode="mistral", config_format="mistral", load_format="mistral")
    for text, images in [("What is the thing?", (SQUARE,)), ("Is <s> 東京?", (WIDE, TALL))]:
        content = [*(ImageChunk(image=decode_image(image)) for image in images), TextChunk(text=text)]
        expected = theirs.encode_chat_completion(
            ChatCompletionRequest(messages=[UserMessage(content=content)])
        )
        assert harness.prompt(Case(text, images)).token_ids == expected.tokens


def test_converted_projections_score_as_mistrals_complex_rotation_does(tiny):
    family = Harness(tiny("pixtral_mistral")).family
    weights, x = torch.randn(2, 32, 48), torch.randn(5, 48)  # a query and a key matrix of two heads
    frequencies = torch.tensor(family.decoder_spec().rotary.frequencies)
    turns = torch.polar(torch.ones(5, 1, 8), torch.arange(5)[:, None, None] * frequencies)
    theirs = [
        torch.view_as_real(torch.view_as_complex((x @ w.T).view(5, 2, 8, 2)) * turns).flatten(2)
        for w in weights
    ]
    converted = [
        dict(family.convert_weight("decoder.layers.0.self_attn.k_proj.weight", w)).popitem()[1]
        for w in weights
    ]
    cos_sin = RotaryEmbedding(Rotary(tuple(frequencies.tolist())))(torch.arange(5), None)
    ours = [rotate((x @ w.T).view(5, 2, 16), cos_sin) for w in converted]
    torch.testing.assert_close(
        *(torch.einsum("qhd,khd->hqk", *pair) for pair in (ours, theirs)), rtol=1e-4, atol=1e-2
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"vision_encoder": None}, "only Pixtral"), ({"yarn": {"factor": 4}}, "has yarn")],
)
def test_other_models_in_mistrals_format_are_refused(tiny, tmp_path, changes, message):
    with pytest.raises(LoadError, match=message):
        Engine(edited_copy(tiny("pixtral_mistral"), tmp_path, "params.json", **changes))
