"""`dtype` on a CPU, and what a load costs there."""

import subprocess
import sys

import pytest
import torch

from despina.engine.models.native.loader import load_model
from despina.engine.ops import quantized_check
from despina.engine.ops.cpu import native
from despina.engine.startup.device import choose_dtype
from tests.support.cases import CASES, MIXER_CASES
from tests.support.harness import Harness
from tests.support.oracle import logprob_errors
from tests.support.real_models import SMOLLM2


@pytest.mark.parametrize("is_native", [False, True])
def test_auto_follows_a_bfloat16_checkpoint_where_the_processor_has_it(is_native, monkeypatch):
    monkeypatch.setattr(native, "HAS_BFLOAT16", is_native)
    stored = (torch.bfloat16, torch.float16, torch.float32, None)
    chosen = [choose_dtype("auto", one, torch.device("cpu")) for one in stored]
    assert chosen == [torch.bfloat16 if is_native else torch.float32, *[torch.float32] * 3]
    assert choose_dtype("float32", torch.bfloat16, torch.device("cpu")) == torch.float32


@pytest.mark.parametrize("name", ["gemma2", "whisper", "mllama", "glm4_moe", "qwen3_next"])
def test_bfloat16_has_the_kernels_their_replays_and_a_cache_of_16_bits(name, tiny, oracle):
    harness, case = Harness(tiny(name), dtype="bfloat16"), (CASES | MIXER_CASES)[name][0]
    core = harness.new_core(max_num_reqs=2, token_budget=13)
    assert harness.model.ops is native.BFLOAT16_OPS and core.runner.pool.cells.dtype == torch.bfloat16
    decoder = harness.model.decoder
    if not (decoder.capture_obstacle or decoder.replay_obstacle):
        core.runner.capture_graphs(harness.model.ops.record)
    (answer,) = harness.run(core, [case], 8)
    assert 1e-4 < logprob_errors(answer, oracle(name).score(case, answer.token_ids)).median() < 0.15


def run(program):
    return subprocess.check_output([sys.executable, "-c", program], text=True).split()


OPEN = """
import sys
import despina.engine.worker  # the shortcuts come too late if this imports transformers
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.models.transformers.compat import skip_unused_imports
from despina.engine.config.settings import Settings
settings = Settings(model={!r}, num_gpu_blocks_override=8, dtype="float32")
skip_unused_imports(checkpoint := Checkpoint.open(settings))
from despina.engine.models.registry import load_family
family = load_family(checkpoint)
"""


@pytest.fixture(scope="module")
def cold_load():
    """What a new process says of transformers' scan of its models, and of a text model's load."""
    program = """
import psutil
from transformers import models
from transformers.utils import import_utils
scan = import_utils.define_import_structure
before = scan.cache_info()
own = import_utils._LazyModule(models.__name__, models.__file__, scan(models.__file__))
print(before.hits, scan.cache_info().misses - before.misses, own._class_to_module == models._class_to_module)

from despina.engine.startup.engine_core import load_engine_core
before = psutil.Process().memory_info().rss
load_engine_core(family, settings, "cpu")
peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
print((peak - before) / checkpoint.weight_files()[0].stat().st_size)
unused = {"torchvision", "torch._dynamo", "sympy", "accelerate", "kernels", "despina.multimodal.video"}
print(*sys.modules.keys() & unused)
"""
    words = run(OPEN.format(SMOLLM2) + program)
    return {"scan": words[:3], "load": words[3:]}


def test_weights_never_pass_through_float32_and_a_tied_head_is_kept_once(cold_load):
    share, *imported = cold_load["load"]
    assert 1 < float(share) < 1.6 and not imported  # in float32, it would be over 2


def test_transformers_scans_its_models_once_and_indexes_them_as_it_would(cold_load):
    assert cold_load["scan"] == ["1", "1", "True"]


def test_the_frontend_imports_no_models_code(tiny):
    program = """
from despina.engine.frontend.frontend import InputProcessor
from despina.engine.frontend.prompt_builders import prompt_builder
InputProcessor(family, settings, [], prompt_builder(family, settings))
print("torchvision" in sys.modules, *(name for name in sys.modules if "modeling_idefics3" in name))
"""
    assert run(OPEN.format(str(tiny("idefics3"))) + program) == ["True"]


def test_a_tied_head_whose_kernel_fails_its_check_still_gives_embeddings(tiny, oracle, monkeypatch):
    monkeypatch.setattr(quantized_check, "_passes", lambda *_: False)
    harness, case = Harness(tiny("gemma"), quantization="int8"), CASES["gemma"][0]
    assert harness.model.decoder.lm_head is None and hasattr(harness.model.decoder.embed_tokens, "weight")
    (answer,) = harness.run(harness.new_core(), [case], 4)
    assert logprob_errors(answer, oracle("gemma").score(case, answer.token_ids)).median() < 0.3


def test_a_load_holds_few_maps_of_the_file(tiny):
    harness = Harness(tiny("llama"))
    model = load_model(harness.family, native.NATIVE_OPS, torch.device("cpu"), torch.float32)
    waiting = [
        path for path, one in model.named_modules() if getattr(getattr(one, "method", None), "parts", None)
    ]
    assert 0 < len(waiting) <= 2, waiting
