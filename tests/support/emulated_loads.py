"""Loads a model on the emulated GPU, and checks what it serves."""

import triton

from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.frontend.prompt_builders import prompt_builder
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import parse_sampling_params
from despina.engine.models.registry import load_family
from despina.engine.request import Prompt
from despina.engine.startup.engine_core import load_engine_core
from tests.support.harness import run_prompts
from tests.support.oracle import logprob_errors

CONTEXT_LENGTH = 512
SETTINGS = {
    "dtype": "bfloat16",
    "max_model_len": CONTEXT_LENGTH,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 64,
    "enable_prefix_caching": False,
}
NUM_TOKENS = 4


class Loaded:
    def __init__(self, gpu, folder, adapters=None, **changes):
        settings = parse_settings({"model": str(folder), **SETTINGS, **changes})
        family = load_family(Checkpoint.open(settings))
        self.gpu = gpu
        self.max_step_tokens = settings.max_num_batched_tokens
        self.builder = prompt_builder(family, settings)
        self.core = load_engine_core(family, settings, "auto", adapters)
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
        sizes_of_batches = [[9, 7], [48]] if self.max_step_tokens >= 48 else [[9, 7]]
        batches = [[Prompt(list(range(5, 5 + size))) for size in sizes] for sizes in sizes_of_batches]
        replayed = [self.serve(prompts) for prompts in batches]
        self.core.runner.graphs = None
        self.core.runner.model.decoder.can_drop_rows = False  # A graph runs the last MLP on all rows too.
        assert [run_prompts(self.core, prompts, NUM_TOKENS) for prompts in batches] == replayed
