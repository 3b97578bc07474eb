"""Compares an image-text or audio-text model in the engine with transformers' own `generate`."""

import traceback

import transformers as hf

from despina import InvalidRequest, LoadError
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.models.media_family import MediaFamily
from despina.engine.models.registry import load_family
from tests.support.harness import Harness
from tests.support.media import picture
from tests.support.oracle import Case, Oracle
from tests.support.sound import melody
from tests.support.sweep_media_models import CLASS_NAMES, save_media_model

EXACT, REFUSED, NOT_SHRUNK, WRONG = "exact", "refused", "not shrunk", "wrong"
NUM_TOKENS = 6
_LEAST_EFFECT = 0.02  # of an item's content on a log-probability: 20 times the tolerance
_QUESTION = "Say what this is, and then what is odd about it."
_FIELDS = {"image": "images", "audio": "audio"}


def _items(modality):
    """Return two items that differ only in their content, and one of another shape."""
    if modality == "image":
        return picture(130, 70, 1), picture(130, 70, 2), picture(64, 150, 3)
    return melody(1.3, 1), melody(1.3, 2), melody(2.1, 3)


def _asking(**media):
    return Case(_QUESTION, is_bare=True, **media)


class MediaOracle(Oracle):
    """Gives the whole request to the processor, as a model's card does."""

    def __init__(self, source):
        super().__init__(source)
        self.processor = hf.AutoProcessor.from_pretrained(source)
        self.tokenizer = self.processor.tokenizer
        self.model = getattr(self.model, "thinker", self.model)
        self.modalities = []
        for modality, names in (
            ("image", ["image_processor"]),
            ("audio", ["feature_extractor", "audio_processor"]),
        ):
            if any(getattr(self.processor, name, None) for name in names):
                self.modalities.append(modality)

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
        several.append(_asking(**{name: (other_shape, first)}))
    if len(modalities) > 1:
        several.append(_asking(images=_items("image")[2:], audio=_items("audio")[2:]))
    return single, several


def _takes(harness, case):
    try:
        harness.prompt(case)
    except InvalidRequest as error:
        if "this model takes 1 in a prompt" not in str(error):
            raise
        return False
    return True


def compare_media(harness, oracle, cases):
    """Run `cases` in one batch, in chunks, from the prefix cache and with preemptions. All must match."""
    prompts = [harness.prompt(case) for case in cases]
    for case, prompt in zip(cases, prompts, strict=True):
        assert bool(prompt.media) == bool(case.images or case.audio), "its items are not in the prompt"
    longest = max(len(prompt.token_ids) for prompt in prompts)
    core = harness.new_core(len(cases) * longest, block_size=2, token_budget=longest // 3)
    for _ in range(2):
        harness.check(core, cases, oracle, NUM_TOKENS)
    if not harness.family.bidirectional_prompt:
        assert core.scheduler.counts.num_cached_tokens > 0, "no cached prefix"
    core = harness.tight_core(cases, block_size=2, prefix_caching=False)
    harness.check(core, cases, oracle, NUM_TOKENS)
    has_long_blocks = bool(harness.model.decoder.spec.states)  # which a few tokens may not fill
    assert has_long_blocks or core.scheduler.counts.num_preemptions > 0, "no preemption"


def _cause(error, folder):
    cause = str(error).rpartition("in transformers' code: ")[2]
    return cause.replace(str(folder), "it")


def _refusal_by_config(model_type, folder):
    """Return why the config alone is refused, for a model that does not shrink."""
    try:
        hf.CONFIG_MAPPING[model_type](architectures=[CLASS_NAMES[model_type]]).save_pretrained(folder)
        load_family(Checkpoint.open(parse_settings({"model": str(folder)})))
    except LoadError as error:
        if "in transformers' code: " in str(error):
            return _cause(error, folder)
    except Exception:
        return None
    return None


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
        return (REFUSED, cause) if cause else (NOT_SHRUNK, repr(error))
    try:
        harness = Harness(folder, model_impl=model_impl)
    except LoadError as error:
        if shows_errors:
            traceback.print_exc(limit=-4)
        return REFUSED, _cause(error, folder)
    family = harness.family
    served = family.modalities if isinstance(family, MediaFamily) else {}
    lacking = [modality for modality in oracle.modalities if modality not in served]
    if lacking:
        return REFUSED, f"it is served without its {' and '.join(lacking)} input"
    try:
        single, several = media_cases(oracle.modalities)
        cases = single + [case for case in several if _takes(harness, case)]
        compare_media(harness, oracle, [Case("no picture or sound at all"), *cases])
    except Exception as error:
        if shows_errors:
            traceback.print_exc(limit=-4)
        return WRONG, repr(error)
    return EXACT, ""
