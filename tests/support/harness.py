"""Drives the scheduler and the runner by hand, so that a test decides exactly what shares a batch."""

from dataclasses import dataclass, field

import torch

from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.executor.core import EngineCore
from despina.engine.frontend.prompt_builders import prompt_builder
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import parse_sampling_params
from despina.engine.kv_cache.pool import KVLayout
from despina.engine.models.registry import load_family
from despina.engine.request import LogitsProcessors, Request, Sampling
from despina.engine.runner.model_runner import ModelRunner
from despina.engine.scheduler.limits import SchedulerLimits
from despina.engine.scheduler.scheduler import Scheduler
from despina.engine.startup.engine_core import load_engine_core
from tests.support.oracle import assert_matches

# On a GPU, the default pool would take nearly all its memory, and the default batch many graphs.
SMALL = {"dtype": "float32", "num_gpu_blocks_override": 256, "max_num_seqs": 8}
CONTEXT_LENGTH = 2048
GREEDY = Sampling(num_logprobs=20)
# These tiny models differ from another only in how they load, or in numbers. A step runs the same code.
_TWINS = ("llama3", "mistral", "gemma3_text", "smolvlm", "paligemma2", "pixtral_mistral")


def without_twins(names):
    return [name for name in names if name not in _TWINS]


@dataclass
class Answer:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    failure: str | None = None


class Harness:
    def __init__(self, model, adapters=None, **settings):
        self.settings = parse_settings({"model": str(model), **SMALL, "enforce_eager": True, **settings})
        self.family = load_family(Checkpoint.open(self.settings))
        self.builder = prompt_builder(self.family, self.settings)
        runner = load_engine_core(self.family, self.settings, "auto", adapters).runner
        self.model, self.adapters = runner.model, runner.adapters

    def part(self, case):
        params = parse_sampling_params(case.sampling)
        (part,) = self.builder.build(
            RawInput(case.text, case.images, case.audio, videos=case.videos), params, CONTEXT_LENGTH
        )
        return part

    def prompt(self, case):
        return self.part(case).prompt

    def new_core(
        self,
        num_blocks=256,
        block_size=16,
        max_num_reqs=8,
        token_budget=CONTEXT_LENGTH,
        overlaps=None,
        is_exact=False,
        **switches,
    ):
        """Steps overlap, as on a GPU, for half of the block sizes and budgets that tests use."""
        overlaps = (block_size + token_budget) % 2 == 0 if overlaps is None else overlaps
        layout = KVLayout.of(self.model.decoder.spec, block_size, self.model.kv_dtype)
        num_blocks = num_blocks if is_exact else layout.blocks_to_keep(num_blocks * block_size)
        runner = ModelRunner(self.model, num_blocks, block_size, max_num_reqs, CONTEXT_LENGTH, self.adapters)
        runner.pool.cells.fill_(float("nan"))  # so that reading a slot before it is written cannot go unseen
        switches["num_adapter_slots"] = self.adapters.num_slots if self.adapters else 0
        switches["encoder_adapters"] = frozenset(self.adapters.variants if self.adapters else ())
        switches["adapter_identities"] = dict(self.adapters.identities if self.adapters else {})
        limits = SchedulerLimits(
            num_blocks,
            block_size,
            max_num_reqs,
            token_budget,
            kv_groups=runner.pool.layout.groups,
            **switches,
        )
        return EngineCore(Scheduler(limits, runner.encoder_cache.cost), runner, CONTEXT_LENGTH, overlaps)

    def run(self, core, cases, max_tokens, sampling=GREEDY):
        parts = [self.part(case) for case in cases]
        return run_prompts(core, [part.prompt for part in parts], max_tokens, sampling, parts[0].filters)

    def check(self, core, cases, oracle, max_tokens):
        """Run the cases together. Each must have transformers' prompt, tokens and log-probabilities."""
        for case, answer in zip(cases, self.run(core, cases, max_tokens), strict=True):
            expected = oracle.answer(case, max_tokens)
            assert self.prompt(case).token_ids == expected.prompt_ids
            assert answer.failure is None
            assert_matches(answer.token_ids, answer.logprobs, expected)

    def tight_core(self, cases, block_size, spare_blocks=0, **options):
        """A pool that holds all the prompts at once, and hardly more: decoding has to preempt."""
        probe = self.new_core(
            token_budget=10**6, num_blocks=4096 // block_size, block_size=block_size, prefix_caching=False
        )
        for index, case in enumerate(cases):
            probe.scheduler.add(Request(index, self.prompt(case), 1))
        assert len(probe.scheduler.schedule().admissions) == len(cases)
        pool = probe.scheduler.pool
        return self.new_core(
            pool.num_blocks - pool.num_free + spare_blocks, block_size, 16, is_exact=True, **options
        )


def embed(engine, token_ids):
    return torch.from_numpy(engine.embed([token_ids])[0])


def run_prompts(core, prompts, max_tokens, sampling=GREEDY, filters=(None, None), adapters=None):
    answers = [Answer() for _ in prompts]
    for index, prompt in enumerate(prompts):
        adapter = adapters[index] if adapters else 0
        core.scheduler.add(
            Request(
                index,
                prompt,
                max_tokens,
                sampling,
                logits_processors=filters and LogitsProcessors(filters),
                adapter=adapter,
            )
        )
    for _ in range(100_000):
        if not core.scheduler.has_work:
            break
        output = core.step()
        for token in output.tokens:
            answers[token.request_id].token_ids.append(token.token_id)
            answers[token.request_id].logprobs.append(
                {id_: logprob for id_, logprob, _ in token.logprobs or ()}
            )
        for index, cause in output.failures.items():
            answers[index].failure = str(cause)
    assert core.scheduler.pool.num_free == core.scheduler.pool.num_blocks
    assert not core.runner.request_table.prompts
    return answers
