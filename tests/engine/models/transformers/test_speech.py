"""Language models that hear, in transformers' code, against transformers."""

import base64
import json
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from despina import Engine, InvalidRequest, LoadError
from tests.support.cases import SQUARE, TALL, WIDE
from tests.support.checkpoints import edited_copy
from tests.support.harness import SMALL, Harness
from tests.support.oracle import Case, assert_output_matches
from tests.support.ranks import engine_on_ranks
from tests.support.sound import RATE, melody, samples_of, wav_of
from tests.support.speech_models import SPEECH_MODELS, SpeechOracle
from tests.support.sweep_media import compare_media
from tests.support.sweep_media_models import save_media_model

pytestmark = pytest.mark.device
SHORT, OTHER, LONG = melody(1.3, 1), melody(1.3, 2), melody(4.1, 3)
OPTIONS = {"max_tokens": 6, "logprobs": 5, "ignore_eos": True}
# What each model is asked, where it has no request of its own for a transcript.
INSTRUCTIONS = {
    "granite_speech": "can you transcribe the speech into a written format?",
    "qwen3_omni_moe": "Transcribe the German audio into text.",
}


def asking(*clips, images=()):
    return Case("What is said?", images, is_bare=True, audio=clips)


@pytest.fixture(scope="module")
def transformers(tiny):
    return cache(lambda name: SpeechOracle(tiny(name)))


@pytest.fixture(scope="module", params=SPEECH_MODELS)
def served(request, tiny):
    with Engine(tiny(request.param), **SMALL) as engine:
        yield request.param, engine


@pytest.mark.parametrize("name", SPEECH_MODELS)
def test_exact_in_a_batch_in_chunks_from_the_cache_and_after_a_preemption(name, tiny, transformers):
    oracle = transformers(name)
    cases = [asking(SHORT), asking(OTHER), asking(LONG), Case("no sound at all")]
    if name != "qwen3_asr":  # which takes one clip in a prompt
        cases.append(asking(OTHER, SHORT))
    first, second = (oracle.answer(case, 6).logprobs[0] for case in cases[:2])
    assert (first - second).abs().max() > 0.05, "the sound does not matter"
    compare_media(Harness(tiny(name)), oracle, cases)


def test_the_thinker_takes_images_and_clips_in_one_prompt_and_in_one_batch(tiny, transformers):
    image = "<|vision_start|><|image_pad|><|vision_end|>"
    clip = "<|audio_start|><|audio_pad|><|audio_end|>"
    cases = [
        asking(images=(SQUARE,)),
        asking(SHORT),
        asking(LONG, images=(TALL, WIDE)),
        Case(f"Hear {clip} and see {image}, then {clip}.", (WIDE,), audio=(SHORT, OTHER)),
    ]
    compare_media(Harness(tiny("qwen3_omni_moe")), transformers("qwen3_omni_moe"), cases)


def test_two_ranks_share_the_thinker_with_its_positions_and_its_features(tiny, transformers):
    case = asking(LONG, images=(TALL, WIDE))
    with engine_on_ranks(tiny("qwen3_omni_moe")) as engine:
        output = engine.generate(**case.request, **OPTIONS)
    assert_output_matches(output, transformers("qwen3_omni_moe").answer(case, 6))


def test_a_chat_with_a_clip(served, transformers):
    name, engine = served
    clip = {"type": "input_audio", "input_audio": {"data": base64.b64encode(SHORT).decode(), "format": "wav"}}
    messages = [{"role": "user", "content": [clip, {"type": "text", "text": "What is said?"}]}]
    if name == "qwen3_asr":
        messages = [{"role": "system", "content": "What is said?"}, {"role": "user", "content": [clip]}]
    output = engine.generate(messages=messages, **OPTIONS)
    assert_output_matches(output, transformers(name).answer(asking(SHORT), 6))
    with pytest.raises(InvalidRequest, match="`language` and `task` are for a transcript"):
        engine.generate(messages=messages, language="de")


def test_context_for_a_transcript_is_never_answered_as_a_question(served):
    name, engine = served
    if name == "qwen3_asr":
        assert engine.generate("Despina", audio=[SHORT], text_is_context=True, **OPTIONS).token_ids
        return
    with pytest.raises(InvalidRequest, match="takes no context for a transcript"):
        engine.generate("Despina", audio=[SHORT], text_is_context=True, **OPTIONS)


def test_a_clip_alone_is_transcribed_by_the_models_own_request(served, transformers):
    name, engine = served
    case = Case(INSTRUCTIONS.get(name, ""), audio=(SHORT,), is_bare=True, language="de")
    for language in ("de", "German"):
        output = engine.generate(audio=[SHORT], language=language, **OPTIONS)
        assert_output_matches(output, transformers(name).answer(case, 6))
    detecting = replace(case, text=case.text.replace("German ", ""), language=None)
    output = engine.generate(audio=[SHORT], **OPTIONS)
    assert_output_matches(output, transformers(name).answer(detecting, 6))


def test_a_translation_is_asked_for_or_refused(served, transformers):
    name, engine = served
    instructions = {
        "voxtral": "Translate this audio into English.",
        "granite_speech": "translate the speech to English.",
        "qwen3_omni_moe": "Translate the audio into English text.",
    }
    if name not in instructions:
        with pytest.raises(InvalidRequest, match="cannot translate"):
            engine.generate(audio=[SHORT], task="translate")
        return
    expected = transformers(name).answer(Case(instructions[name], audio=(SHORT,), is_bare=True), 6)
    assert_output_matches(engine.generate(audio=[SHORT], task="translate", **OPTIONS), expected)


def test_silence_has_no_text_and_bad_requests_are_refused(served):
    _, engine = served
    output = engine.generate(audio=[wav_of(np.zeros(RATE))])
    assert (output.text, output.finish_reason) == ("", "stop")
    with pytest.raises(InvalidRequest, match="`language` 'Elvish' is not"):
        engine.generate(audio=[SHORT], language="Elvish")
    with pytest.raises(InvalidRequest, match="no `prompt_logprobs`"):
        engine.generate(audio=[SHORT], prompt_logprobs=1)
    with pytest.raises(InvalidRequest, match="audio 0"):
        engine.generate(audio=[b"no sound"])


def test_a_long_recording_is_cut_at_a_pause_and_its_windows_are_joined(tiny):
    parts = [samples_of(melody(25, 1)), np.zeros(RATE, np.float32), samples_of(melody(9, 2))]
    recording = wav_of(np.concatenate(parts))
    with Engine(tiny("qwen3_asr"), override_generation_config={"max_new_tokens": 3}, **SMALL) as engine:
        letters = {"allowed_token_ids": list(range(64, 90)), "language": "en"}
        whole = engine.generate(audio=[recording], **letters)
        streamed = [delta.text for delta in engine.stream(audio=[recording], **letters)]
    assert [len(word) for word in whole.text.split(" ")] == [3, 3]
    assert "".join(streamed) == whole.text


def test_granite_speech_hears_through_its_own_adapter(tiny, tmp_path):
    """Up to version 3.3, the adapter lies beside the weights, and is on only for a prompt with a clip."""
    oracle = SpeechOracle(tiny("granite_speech"))
    text = Case("no sound at all")
    without_adapter = oracle.answer(text, 6)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    edited_copy(tiny("granite_speech"), tmp_path, "config.json", has_lora_adapter=True)
    peft.get_peft_model(oracle.model, config).save_pretrained(tmp_path)
    with Engine(tmp_path, runtime_lora_dir=str(tmp_path), enable_lora=True, **SMALL) as engine:
        engine.load_lora_adapter("speech", tmp_path)
        output = engine.generate(**asking(SHORT).request, lora_name="speech", **OPTIONS)
        assert_output_matches(output, oracle.answer(asking(SHORT), 6))
        assert_output_matches(engine.generate(text.text, **OPTIONS), without_adapter)
        for question in ("", "What is said?"):
            with pytest.raises(InvalidRequest, match="only through the LoRA adapter in its own folder"):
                engine.generate(question, audio=[SHORT])


def test_qwen3_asr_in_its_makers_layout_is_refused(tiny, tmp_path):
    edited_copy(tiny("qwen3_asr"), tmp_path, "config.json", thinker_config={"text_config": {}})
    with pytest.raises(LoadError, match="whose name ends in -hf"):
        Engine(tmp_path, **SMALL)


@pytest.mark.parametrize("name", ["granite_speech", "qwen3_omni_moe"])
def test_a_clip_that_is_shorter_than_a_frame_is_refused_as_that(name, tiny):
    with pytest.raises(InvalidRequest, match="audio 0: it is too short for this model: 100 samples"):
        Harness(tiny(name)).prompt(asking(wav_of(samples_of(SHORT)[:100])))


def test_qwen2_5_omni_loads_under_its_published_name(tmp_path):
    thinker = save_media_model("qwen2_5_omni_thinker", tmp_path / "thinker")
    whole = shutil.copytree(thinker, tmp_path / "whole")
    weights = load_file(thinker / "model.safetensors")
    save_file({f"thinker.{name}": weight for name, weight in weights.items()}, whole / "model.safetensors")
    config = {"architectures": ["Qwen2_5OmniModel"], "model_type": "qwen2_5_omni"}
    config["thinker_config"] = json.loads((thinker / "config.json").read_text())
    (whole / "config.json").write_text(json.dumps(config))
    harness = Harness(whole)
    harness.check(harness.new_core(), [asking(SHORT, images=(WIDE,))], SpeechOracle(thinker), 4)
