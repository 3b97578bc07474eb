"""Answers of several parts, on a tiny Whisper whose window is 3 s."""

import time

import numpy as np
import pytest

from despina import DespinaError, Engine, EngineError, InvalidRequest
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.models.native import whisper
from tests.engine.inputs.test_prompt import new_builder
from tests.support.cases import CLIPS, SQUARE
from tests.support.checkpoints import edited_copy
from tests.support.harness import SMALL, Harness
from tests.support.oracle import Case, assert_output_matches
from tests.support.sound import RATE, melody, wav_of

SILENCE = wav_of(np.zeros(7 * RATE))


@pytest.fixture(scope="module")
def engine(tiny):
    """A short context, since random weights never end a window."""
    with Engine(tiny("whisper"), max_model_len=24, **SMALL) as engine:
        yield engine


def test_the_language_is_detected_as_transformers_detects_it(engine, oracle):
    for seed in range(12):
        case = Case("Hi" * (seed % 2), audio=(melody(0.25 * (seed + 1), seed),))
        expected = oracle("whisper").answer(case, 5)
        assert oracle("whisper").tokenizer.decode(expected.prompt_ids[-3]) != "<|en|>"  # not just the default
        assert_output_matches(
            engine.generate(**case.request, max_tokens=5, logprobs=1, ignore_eos=True), expected
        )


def test_clips_are_transcribed_in_order_however_many_run_at_once(engine):
    clips = [melody(0.3 + 0.2 * seed, seed) for seed in range(12)]
    alone = [engine.generate(audio=[clip], logprobs=0) for clip in clips]
    assert len({output.text for output in alone}) > 6
    deltas = list(engine.stream(audio=[SILENCE, *clips, SILENCE], logprobs=0))
    assert [delta.token_ids[0] for delta in deltas] == [
        token for output in alone for token in output.token_ids
    ]
    assert "".join(delta.text for delta in deltas) == "".join(output.text for output in alone)
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + ["length"]
    assert deltas[-1].num_input_tokens == 4 * len(clips)
    assert deltas[-1].cumulative_logprob == pytest.approx(
        sum(output.cumulative_logprob for output in alone), rel=1e-4
    )


def test_a_requests_limits_hold_for_the_whole_answer(engine):
    whole = engine.generate(audio=CLIPS, ignore_eos=True)
    assert len(whole.token_ids) == 3 * 20
    limited = engine.generate(audio=CLIPS, ignore_eos=True, max_tokens=27)
    assert (limited.token_ids, limited.finish_reason) == (whole.token_ids[:27], "length")
    stopped = engine.generate(audio=CLIPS, stop_token_ids=whole.token_ids[:1])
    assert (stopped.token_ids, stopped.finish_reason) == (whole.token_ids[:1], "stop")


def test_silence_is_one_end_token_and_no_text(engine, oracle):
    output = engine.generate(audio=[SILENCE, SILENCE])
    assert (output.text, output.token_ids, output.finish_reason) == (
        "",
        [oracle("whisper").tokenizer.eos_token_id],
        "stop",
    )


def test_only_a_few_windows_are_held_and_cancelling_stops_the_decoding(tiny, monkeypatch):
    made, process = [], whisper.Whisper.process
    monkeypatch.setattr(whisper.Whisper, "process", lambda *arguments: made.append(1) or process(*arguments))
    with Engine(tiny("whisper"), **SMALL) as engine:
        stream = engine.stream(audio=[melody(300, 0)], ignore_eos=True)
        for _ in range(100):
            next(stream)
        stream.cancel()
        assert engine.generate(audio=CLIPS[:1], max_tokens=1).token_ids
        num_made = len(made)
        time.sleep(0.3)
        assert len(made) == num_made < 30


def test_a_fault_in_one_window_ends_the_answer_once(engine, monkeypatch):
    monkeypatch.setattr(whisper._Encoder, "forward", lambda *_, **__: 1 / 0)
    for language in (None, "en"):
        stream = engine.stream(audio=[melody(8, 77)], language=language)
        with pytest.raises(EngineError, match="ZeroDivisionError"):
            stream.result()
    assert not engine._frontend.output_processor.parents


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"text": "Hello"}, "send `audio`"),
        ({"images": [SQUARE]}, "takes no `image` input"),
        ({"audio": [CLIPS[0], CLIPS[1][:44]]}, "audio 1: the audio is empty"),
        (
            {"audio": CLIPS, "language": "Klingon"},
            "`language` cannot be 'Klingon'; this model knows en, zh, de",
        ),
        ({"audio": CLIPS, "task": "sing"}, "`task` cannot be 'sing'"),
        ({"audio": CLIPS, "text": "<|startoftranscript|>", "language": "en"}, "is taken as sent"),
        ({"audio": CLIPS, "mm_processor_kwargs": {"size": 1}}, "unknown key `size`"),
    ],
)
def test_refusals_come_before_any_text(engine, request_, message):
    with pytest.raises(InvalidRequest, match=message):
        next(engine.stream(**request_))


def test_control_tokens_typed_into_the_context_stay_text(tiny):
    harness = Harness(tiny("whisper"))
    token_ids = harness.prompt(Case("a <|de|> b", audio=CLIPS[:1], language="<|en|>")).token_ids
    assert harness.builder.tokenizer.token_id("<|de|>") not in token_ids
    expected = "<|startofprev|> a <|de|> b<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    assert harness.builder.tokenizer.decode(token_ids) == expected


@pytest.mark.parametrize("length", [222, 223, 300])
def test_a_long_context_keeps_its_last_223_tokens(tiny, length):
    harness, context = Harness(tiny("whisper")), ("abcdefghij" * 30)[:length]
    token_ids = harness.prompt(Case(context, audio=CLIPS[:1], language="en")).token_ids
    assert harness.builder.tokenizer.decode(token_ids[:-4]) == "<|startofprev|>" + f" {context}"[-223:]


def test_a_fine_tunes_language_and_task_are_the_default(tiny, oracle, tmp_path):
    names = oracle("whisper").tokenizer.convert_tokens_to_ids(["<|de|>", "<|translate|>", "<|notimestamps|>"])
    forced = {"forced_decoder_ids": [[at, token_id] for at, token_id in enumerate(names, 1)]}

    def control_tokens(folder, **choices):
        builder, raw = new_builder(folder), RawInput("", audio=CLIPS[:1])
        (child,) = builder.build(raw, SamplingParams(**choices), 64)
        is_detected = child.origin.plan.language_position is not None
        return builder.tokenizer.decode(child.prompt.token_ids[1 + is_detected : 3])

    tuned = edited_copy(tiny("whisper"), tmp_path / "tuned", "generation_config.json", **forced)
    assert control_tokens(tuned) == "<|de|><|translate|>"
    assert control_tokens(tuned, language="zh", task="transcribe") == "<|zh|><|transcribe|>"
    newer = edited_copy(tuned, tmp_path / "newer", "generation_config.json", language="chinese")
    assert control_tokens(newer) == "<|zh|><|transcribe|>"
    stock = edited_copy(tiny("whisper"), tmp_path / "stock", "config.json", **forced, is_multilingual=True)
    assert control_tokens(stock) == "<|transcribe|>"
    (stock / "generation_config.json").unlink()
    assert control_tokens(stock) == "<|transcribe|>"


def test_an_english_only_model_gets_no_language_or_task(tiny, tmp_path):
    harness = Harness(edited_copy(tiny("whisper"), tmp_path, "generation_config.json", is_multilingual=False))
    for language in (None, "English"):
        token_ids = harness.prompt(Case("", audio=CLIPS[:1], language=language)).token_ids
        assert harness.builder.tokenizer.decode(token_ids) == "<|startoftranscript|><|notimestamps|>"
    for choice in ({"language": "de"}, {"task": "translate"}):
        with pytest.raises(InvalidRequest, match="knows"):
            harness.prompt(Case("", audio=CLIPS[:1], **choice))


def test_other_models_refuse_a_language(tiny):
    with pytest.raises(InvalidRequest, match="for a model that transcribes"):
        Harness(tiny("llama")).prompt(Case("Hi", language="en"))


def test_a_request_that_has_ended_decodes_no_further_window(tiny):
    builder, raw = new_builder(tiny("whisper")), RawInput("", audio=[melody(20.0, 0)])
    windows = builder.build(raw, SamplingParams(language="en"), 64)
    next(windows)
    raw.has_ended.set()
    with pytest.raises(DespinaError, match="the request has ended"):
        next(windows)
