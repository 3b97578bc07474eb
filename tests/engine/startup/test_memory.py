from dataclasses import replace

import psutil
import pytest
import torch

from despina import LoadError
from despina.engine.runner.model_runner import ModelRunner
from despina.engine.startup.engine_core import load_engine_core
from despina.engine.startup.memory import GpuProfile, dummy_batch, gpu_share, profile_gpu, profile_run
from tests.support.cases import CASES
from tests.support.checkpoints import VISION_MODELS
from tests.support.harness import Harness
from tests.support.media import picture

GIB = 1 << 30
SAME_PROCESSOR = ("smolvlm", "paligemma2")  # as idefics3 and paligemma


@pytest.mark.device
@pytest.mark.parametrize("name", [name for name in VISION_MODELS if name not in SAME_PROCESSOR])
def test_the_dummy_batch_is_the_budget_plus_the_largest_image(name, tiny):
    harness = Harness(tiny(name))
    scheduled = dummy_batch(harness.family, harness.settings, token_budget=64, context_length=1024)
    (largest,) = [item for admission in scheduled.admissions for item in admission.request.prompt.all_media]
    for size in [(900, 900), (1920, 1080), (2000, 60), (60, 2000), (8, 8)]:
        (item,) = harness.prompt(replace(CASES[name][0], images=(picture(*size),))).all_media
        assert len(item.positions) <= len(largest.positions)
    assert sum(end for _, _, end in scheduled.chunks) >= 64 + (
        1 if name == "mllama" else len(largest.positions)
    )
    assert len(scheduled.chunks) > harness.settings.max_num_seqs
    profile_run(harness.model, scheduled, 16)


@pytest.mark.device
@pytest.mark.parametrize(("name", "num_embeddings"), [("whisper", 150), ("qwen2_audio", 75)])
def test_the_dummy_batch_has_the_longest_clip(name, num_embeddings, tiny):
    harness = Harness(tiny(name))
    scheduled = dummy_batch(harness.family, harness.settings, token_budget=64, context_length=448)
    assert [len(item.positions) for one in scheduled.admissions for item in one.request.prompt.all_media] == [
        num_embeddings
    ]
    profile_run(harness.model, scheduled, 16)


@pytest.mark.parametrize(("name", "chunked"), [("llama", False), ("paligemma", True)])
def test_the_dummy_batch_holds_a_whole_context_when_a_prompt_cannot_be_split(tiny, name, chunked):
    harness = Harness(tiny(name), enable_chunked_prefill=chunked)
    assert dummy_batch(harness.family, harness.settings, 64, 1000).chunks[-1][2] == 999


def test_the_pool_takes_what_is_left_of_our_share_or_of_the_free_memory():
    alone = GpuProfile(total=80 * GIB, free=63 * GIB, weights=16 * GIB, activations=2 * GIB)
    assert alone.pool_bytes(0.5, has_encoder=False) == (40 - 16 - 2 - 0.75) * GIB
    assert alone.pool_bytes(0.5, has_encoder=True) == (40 - 16 - 2 - 1) * GIB
    assert replace(alone, free=10 * GIB).pool_bytes(0.9, has_encoder=True) == (10 - 2 - 1) * GIB
    assert replace(alone, overhead=3 * GIB).pool_bytes(0.5, has_encoder=True) == (40 - 16 - 3 - 2 - 1) * GIB


def test_instances_divide_the_gpu_only_where_their_own_shares_cannot_fit():
    assert [gpu_share(0.9, 1), gpu_share(0.9, 2), gpu_share(0.4, 2), gpu_share(1.0, 1)] == [0.9, 0.45, 0.4, 1]


def test_the_profile_reads_the_peak_of_the_rehearsal(tiny, monkeypatch):
    harness = Harness(tiny("llama"))
    scheduled = dummy_batch(harness.family, harness.settings, 64, 1000)
    mib = 1 << 20
    readings = {
        "max_memory_reserved": 7000 * mib,
        "memory_reserved": 4000 * mib,
        "mem_get_info": (9000 * mib, 16000 * mib),
    }
    for name in (*readings, "empty_cache", "reset_peak_memory_stats", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda name=name: readings.get(name))
    # 3,000 MiB are in use outside torch. What was there before the load is our context, then others'.
    for used_at_start, overhead in [(500, 3000), (2800, 640 + 200), (5000, 640)]:
        expected = GpuProfile(*(size * mib for size in (16000, 9000, 4000, 3000, overhead)))
        assert profile_gpu(harness.model, scheduled, 16, used_at_start * mib) == expected

    def runs_out(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(harness.model.decoder, "forward", runs_out)
    with pytest.raises(LoadError, match="lower `max_num_batched_tokens`"):
        profile_gpu(harness.model, scheduled, 16, 0)


def test_a_cpu_pool_is_bounded_untouched_and_needs_no_profile(tiny, monkeypatch):
    harness = Harness(tiny("idefics3"), num_gpu_blocks_override=None)
    monkeypatch.setenv("DESPINA_OPS", "auto")
    monkeypatch.setattr(ModelRunner, "launch", None)
    before = psutil.Process().memory_info().rss
    core = load_engine_core(harness.family, harness.settings, "cpu")
    pool_bytes = core.runner.pool.cells.nbytes
    assert 1 * GIB < pool_bytes < 4.01 * GIB
    assert psutil.Process().memory_info().rss - before < pool_bytes / 20
