"""Compares an image-text or audio-text model in the engine with transformers' own `generate`."""

import argparse
import io
import traceback
from contextlib import redirect_stdout, suppress
from dataclasses import replace

import transformers as hf

from despina import InvalidRequest, LoadError
from despina.cli import plan
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.models.media_family import MediaFamily
from tests.support.footage import moving
from tests.support.harness import Harness
from tests.support.media import picture
from tests.support.oracle import Case
from tests.support.sound import melody
from tests.support.speech_models import SpeechOracle
from tests.support.sweep_media_models import CLASS_NAMES, save_media_model

EXACT, REFUSED, NOT_SHRUNK, WRONG = "exact", "refused", "not shrunk", "wrong"
UNFORESEEN = "(which only the load finds)"
NUM_TOKENS = 6
_LEAST_EFFECT = 0.02  # of an item's content on a log-probability: 20 times the tolerance
_QUESTION = "Say what this is, and then what is odd about it."
_LIMITS = ("this model takes 1 in a prompt", "does more to a text than to expand")
_MAX_BATCH = 8  # of a Harness
_FIELDS = {"image": "images", "audio": "audio"}


def _items(modality):
    """Return two items that differ only in their content, and one of another shape."""
    if modality == "image":
        return picture(130, 70, 1), picture(130, 70, 2), picture(64, 150, 3)
    return melody(1.3, 1), melody(1.3, 2), melody(2.1, 3)


def _asking(**media):
    return Case(_QUESTION, is_bare=True, **media)


def _for_got_ocr2(case):
    """Its processor writes only a few fixed questions."""
    return replace(case, text=" OCR across multi pages: " if len(case.images) > 1 else "")


class MediaOracle(SpeechOracle):
    """Gives the whole request to the processor, as a model's card does."""

    def __init__(self, source):
        super().__init__(source)
        self.modalities = []
        for modality, names in (
            ("image", ["image_processor"]),
            ("audio", ["feature_extractor", "audio_processor"]),
        ):
            if any(getattr(self.processor, name, None) for name in names):
                self.modalities.append(modality)
        if getattr(self.model.config, "audio_config", True) is None:  # the processor has what the model lacks
            self.modalities = ["image"]

    def hears_or_sees(self, modality):
        """Say whether an item's content changes the answer."""
        logprobs = []
        for item in _items(modality)[:2]:
            case = _asking(**{_FIELDS[modality]: (item,)})
            logprobs.append(self.answer(case, NUM_TOKENS).logprobs[0].nan_to_num(neginf=0))
        return (logprobs[0] - logprobs[1]).abs().max() > _LEAST_EFFECT


def media_cases(modalities):
    """Return the cases with one item, and then those with several."""
    single = []
    several = []
    for modality in modalities:
        name = _FIELDS[modality]
        first, second, other_shape = _items(modality)
        single += [_asking(**{name: (first,)}), _asking(**{name: (second,)})]
        if modality == "image":
            several.append(_asking(images=(other_shape, first)))
        else:  # A processor pads the shorter of two clips, which changes its features. We take each alone.
            single.append(_asking(audio=(other_shape,)))
            several.append(_asking(audio=(second, first)))
    if len(modalities) > 1:
        several.append(_asking(images=_items("image")[2:], audio=_items("audio")[2:]))
    return single, several


def video_cases(harness, oracle):
    """Return cases with one video and with two, if the engine takes video and transformers answers them."""
    video = harness.family.video
    if not video:
        return []
    cases = []
    for videos in [(moving(20),), (moving(20, seed=1), moving(20))]:
        text = f"See {video.placeholders(1)}" * len(videos) + "What happens?"
        case = Case(text, videos=videos, options={"fps": 2})
        with suppress(Exception):  # the tiny model's recipe is for images
            oracle.answer(case, NUM_TOKENS)
            cases.append(case)
    return cases


def _takes(harness, case):
    try:
        raw = RawInput(case.text, case.images, case.audio, videos=case.videos)
        if len(case.audio) > 1 and harness.builder.is_transcription(raw, SamplingParams()):
            return False  # each clip has a prompt of its own
        harness.prompt(case)
    except InvalidRequest as error:
        if not any(limit in str(error) for limit in _LIMITS):
            raise
        return False
    return True


def compare_media(harness, oracle, cases):
    """Run `cases` in one batch, in chunks, from the prefix cache and with preemptions. All must match."""
    prompts = [harness.prompt(case) for case in cases]
    for case, prompt in zip(cases, prompts, strict=True):
        assert bool(prompt.all_media) == bool(case.images or case.audio or case.videos), (
            "its items are not in the prompt"
        )
    longest = max(len(prompt.token_ids) for prompt in prompts)
    layers = harness.model.decoder.spec.attention_layers
    block_size = 4 if any(layer.has_indexer for layer in layers) else 2  # Qwen4 scores four tokens together
    core = harness.new_core(len(cases) * longest, block_size, token_budget=longest // 3)
    for _ in range(2):
        harness.check(core, cases, oracle, NUM_TOKENS)
    if not harness.family.bidirectional_prompt:
        assert core.scheduler.counts.num_cached_tokens > 0, "no cached prefix"
    cases = cases[-_MAX_BATCH:]
    core = harness.tight_core(cases, block_size, prefix_caching=False)
    harness.check(core, cases, oracle, NUM_TOKENS)
    has_long_blocks = bool(harness.model.decoder.spec.states)  # which a few tokens may not fill
    assert has_long_blocks or core.scheduler.counts.num_preemptions > 0, "no preemption"


def _cause(error, folder):
    cause = str(error).rpartition("in transformers' code: ")[2]
    cause = cause.removeprefix("the media encoder failed: ValueError: ")
    return cause.replace(str(folder), "it")


def refusal_by_plan(folder):
    """Return the cause for which `despina plan` refuses a model, if it does."""
    parser = argparse.ArgumentParser()
    plan.add_arguments(parser)
    try:
        with redirect_stdout(io.StringIO()):
            plan.run(parser.parse_args([str(folder)]))
    except LoadError as error:
        return _cause(error, folder)
    return None


def _refusal_by_config(model_type, folder):
    """Return why the config alone is refused, for a model that does not shrink."""
    try:
        hf.CONFIG_MAPPING[model_type](architectures=[CLASS_NAMES[model_type]]).save_pretrained(folder)
    except Exception:
        return None
    return refusal_by_plan(folder)


def _shrink(model_type, folder):
    """Return the oracle of a tiny checkpoint, once that has answered every case by itself."""
    save_media_model(model_type, folder)
    oracle = MediaOracle(folder)
    assert oracle.modalities, "its processor takes no media"
    for modality in oracle.modalities:
        assert oracle.hears_or_sees(modality), f"its {modality} changes nothing"
    return oracle


def try_media_model(model_type, folder, model_impl="auto", shows_errors=False):
    """Return the outcome, and its cause."""
    try:
        oracle = _shrink(model_type, folder)
    except Exception as error:
        if shows_errors:
            traceback.print_exc(limit=-4)
        cause = _refusal_by_config(model_type, folder / "config only")
        is_refused = cause and not cause.startswith("cannot read")  # as with the defaults of some configs
        return (REFUSED, cause) if is_refused else (NOT_SHRUNK, repr(error))
    planned = refusal_by_plan(folder)
    try:
        harness = Harness(folder, model_impl=model_impl)
    except LoadError as error:
        if shows_errors:
            traceback.print_exc(limit=-4)
        cause = _cause(error, folder)
        return REFUSED, cause if planned == cause else f"{cause} {UNFORESEEN}"
    if planned:
        return WRONG, f"it loads, but `despina plan` refuses it: {planned}"
    family = harness.family
    served = family.modalities if isinstance(family, MediaFamily) else {}
    lacking = [modality for modality in oracle.modalities if modality not in served]
    if lacking:
        return REFUSED, f"it is served without its {' and '.join(lacking)} input"
    try:
        single, several = media_cases(oracle.modalities)
        several += video_cases(harness, oracle)
        cases = single + [case for case in several if _takes(harness, case)]
        if model_type == "got_ocr2":
            cases = list(map(_for_got_ocr2, cases))
        compare_media(harness, oracle, [Case("no picture or sound at all"), *cases])
    except Exception as error:
        if shows_errors:
            traceback.print_exc(limit=-4)
        return WRONG, repr(error)
    return EXACT, "with video" if cases[-1].videos else ""
