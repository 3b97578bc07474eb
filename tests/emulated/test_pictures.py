"""M-RoPE and deep-stack features of a model in transformers' code, in graphs on the emulated GPU."""

import pytest

from tests.support.cases import SQUARE, WIDE
from tests.support.emulated_loads import Loaded
from tests.support.harness import run_prompts
from tests.support.oracle import Case
from tests.support.speech_models import SpeechOracle

pytestmark = pytest.mark.usefixtures("short_loads")


def test_a_model_with_both_and_with_a_tower_for_audio_is_captured(gpu, tiny):
    loaded = Loaded(gpu, tiny("qwen3_omni_moe"), gpu_memory_utilization=0.105)
    cases = [Case("What?", (image,), is_bare=True) for image in (SQUARE, WIDE)]
    # The tower is a slow path, which waits. This fills the encoder cache.
    run_prompts(loaded.core, [loaded.prompt(case) for case in cases], 1)
    loaded.check_against(SpeechOracle(tiny("qwen3_omni_moe")), cases, 0.25)


def test_a_model_that_blanks_its_placeholders_by_a_mask_is_captured(gpu, tiny):
    loaded = Loaded(
        gpu, tiny("granite_speech"), gpu_memory_utilization=0.105, limit_mm_per_prompt={"audio": 0}
    )
    loaded.check_against(SpeechOracle(tiny("granite_speech")), [Case("no sound at all")], 0.25)
