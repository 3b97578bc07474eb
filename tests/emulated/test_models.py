"""Whole loads on the emulated GPU, in bfloat16: the profile run, the graphs, and overlapped steps."""

from functools import cache

import pytest
import triton

from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.executor.core import load_engine_core
from despina.engine.inputs.input_processor import prompt_builder
from despina.engine.inputs.prompt import RawInput
from despina.engine.inputs.sampling_params import parse_sampling_params
from despina.engine.models.registry import load_family
from despina.engine.ops import selection
from despina.engine.runner import encoder_runner, graphs
from despina.engine.scheduler.request import Prompt
from tests.support.cases import CASES, MIXER_CASES, TEXT_CASES
from tests.support.harness import run_prompts
from tests.support.oracle import Oracle, logprob_errors
from tests.support.quantized_checkpoints import FORMATS

CONTEXT_LENGTH = 512
SETTINGS = {
    "dtype": "bfloat16",
    "max_model_len": CONTEXT_LENGTH,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 64,
    "enable_prefix_caching": False,
}
SMALL_POOL = {"num_gpu_blocks_override": 128}
NUM_TOKENS = 4
both_ways = pytest.mark.parametrize("way", ["auto", "transformers"])
self_test_once = cache(selection.compare_with_reference)


@pytest.fixture(autouse=True)
def few_graphs(monkeypatch):
    monkeypatch.setattr(selection, "compare_with_reference", self_test_once)
    monkeypatch.setattr(graphs, "MIXED_SIZES", (16, 48, 64))
    monkeypatch.setattr(encoder_runner, "_MAX_GRAPHS", 2)
    monkeypatch.setitem(encoder_runner._MAX_BATCH_ROWS, "cuda", 256)


class Loaded:
    def __init__(self, gpu, folder, **changes):
        settings = parse_settings({"model": str(folder), **SETTINGS, **changes})
        family = load_family(Checkpoint.open(settings))
        self.gpu = gpu
        self.builder = prompt_builder(family, settings)
        self.core = load_engine_core(family, settings, "auto")
        assert self.core.runner.model.device.type == "cuda"
        assert self.core.overlaps and self.core.runner.graphs

    def prompt(self, case):
        params = parse_sampling_params(case.sampling)
        (part,) = self.builder.build(RawInput(case.text, case.images), params, CONTEXT_LENGTH)
        return part.prompt

    def serve(self, prompts):
        """Each step must be a graph, none may wait for all queued work, and no kernel may be new."""
        stream, new_kernels = self.gpu.stream, []
        num_waits, num_replays = stream.num_waits, stream.num_replays
        with triton.knobs.runtime.scope():
            triton.knobs.runtime.jit_cache_hook = lambda repr, **_: new_kernels.append(repr)
            answers = run_prompts(self.core, prompts, NUM_TOKENS)
        assert [answer.failure for answer in answers] == [None] * len(prompts)
        assert stream.num_replays - num_replays >= NUM_TOKENS
        assert stream.num_waits == num_waits
        assert new_kernels == []
        return answers

    def check_against(self, oracle, cases, tolerance):
        answers = self.serve([self.prompt(case) for case in cases])
        for case, answer in zip(cases, answers, strict=True):
            # The median, as rounding makes a router choose another expert for a few tokens.
            assert logprob_errors(answer, oracle.score(case, answer.token_ids)).median() < tolerance

    def check_graphs_equal_eager_steps(self):
        """These batches fill their graphs, so both ways make the same sums, and must give the same bits."""
        batches = [[Prompt(list(range(5, 5 + size))) for size in sizes] for sizes in ([9, 7], [48])]
        replayed = [self.serve(prompts) for prompts in batches]
        self.core.runner.graphs = None
        self.core.runner.model.decoder.can_drop_rows = False  # A graph runs the last MLP on all rows too.
        assert [run_prompts(self.core, prompts, NUM_TOKENS) for prompts in batches] == replayed


@pytest.mark.parametrize(
    ("name", "way"),
    [
        *[(name, way) for name in ("llama", "qwen3_moe", "smolvlm") for way in ("auto", "transformers")],
        ("qwen3_next", "transformers"),  # Recurrent models have no family of ours.
        ("nemotron_h", "transformers"),
    ],
)
def test_a_model_is_captured_and_gives_transformers_answers(name, way, gpu, tiny, oracle):
    loaded = Loaded(gpu, tiny(name), model_impl=way, gpu_memory_utilization=0.105)
    assert way == "transformers" or loaded.core.stats().num_fallbacks == 0
    cases = (CASES | MIXER_CASES)[name][:2]
    if way == "transformers":  # There a tower is a slow path, which waits. This fills the encoder cache.
        run_prompts(loaded.core, [loaded.prompt(case) for case in cases if case.images], 1)
    loaded.check_against(oracle(name), cases, 0.25)
    loaded.check_graphs_equal_eager_steps()


@both_ways
@pytest.mark.parametrize("name", FORMATS)
def test_a_published_format_is_captured(name, way, gpu, quantized):
    loaded = Loaded(gpu, quantized / name, model_impl=way, **SMALL_POOL)
    loaded.check_against(Oracle(quantized / f"{name}_read"), TEXT_CASES[2:], 0.25)
    loaded.check_graphs_equal_eager_steps()


@both_ways
@pytest.mark.parametrize(("name", "kind"), [("llama", "int8"), ("llama", "int4"), ("qwen3_moe", "fp8")])
def test_a_model_that_is_quantised_at_load_is_captured(name, kind, way, gpu, tiny):
    loaded = Loaded(gpu, tiny(name), model_impl=way, quantization=kind, kv_cache_dtype="fp8", **SMALL_POOL)
    loaded.check_graphs_equal_eager_steps()


@both_ways
def test_random_weights_are_drawn_on_the_gpu(way, gpu, quantized):
    """The timed parts of ci/gpu.sh load their models so."""
    loaded = Loaded(gpu, quantized / "fp8_moe", model_impl=way, load_format="dummy", **SMALL_POOL)
    assert loaded.core.runner.model.is_quantized
    loaded.check_graphs_equal_eager_steps()
