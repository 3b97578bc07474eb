"""Serves random requests alone and in random company, and requires the same bits of both.

To try every tiny family of ours, in these precisions and perhaps as built for another processor:

python -m tests.support.same_bits [--march haswell] [--precisions float32 int8] [names]
"""

import argparse
import random
import tempfile
from collections import Counter, defaultdict
from itertools import count
from pathlib import Path

import torch

from despina.engine.ops.cpu import compiler
from despina.engine.request import LogitsProcessors, Prompt, Request, Sampling
from despina.engine.runner.model_runner import ModelRunner
from despina.engine.spec_decode.speculator import Speculator
from despina.engine.spec_decode.step_cost import StepCost
from tests.support.cases import CASES, MIXER_CASES
from tests.support.checkpoints import save_checkpoint
from tests.support.harness import CONTEXT_LENGTH, Harness
from tests.support.speculation import Scripted

PRECISIONS = {
    "float32": {},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "fp8": {"quantization": "fp8"},
    "fp8 cache": {"dtype": "bfloat16", "kv_cache_dtype": "fp8"},
}
# What the trials of one model must have had, or they would show nothing.
EVENTS = ("cache hits", "preemptions", "accepted", "rejected", "replays", "split prompts", "mixed steps")
_NUM_REQUESTS = 7
_MAX_REQUESTS = 8
_MAX_OUTPUT = 24
_MAX_SPECULATIVE_ROWS = 16


def _random_sampling(rng):
    return Sampling(
        temperature=rng.choice([0, 0.8, 1.3]),
        top_k=rng.choice([0, 0, 20]),
        top_p=rng.choice([1, 1, 0.9]),
        min_p=rng.choice([0, 0, 0.02]),
        seed=rng.getrandbits(40),
        frequency_penalty=rng.choice([0, 0, 0.5]),
        num_logprobs=rng.choice([1, 3, 20]),
    )


def random_requests(harness, cases, rng):
    """Some requests have the `cases`' prompts, and the others share parts of a random text."""
    parts = [harness.part(case) for case in cases]
    shared = rng.choices(range(250), k=150)
    num_adapters = harness.adapters.num_slots + 1 if harness.adapters else 1
    needs_media = harness.model.decoder.spec.cross_attention_in_each_layer
    requests = []
    for index in range(_NUM_REQUESTS):
        prompt = Prompt(shared[: rng.randint(40, 150)] + rng.choices(range(250), k=rng.randint(1, 9)))
        processors = None
        if parts and (index % 3 or needs_media):
            part = parts[index % len(parts)]
            prompt = part.prompt
            processors = LogitsProcessors(part.filters) if part.filters else None
        request = Request(
            index,
            prompt,
            max_tokens=rng.randint(_MAX_OUTPUT // 2, _MAX_OUTPUT),
            sampling=_random_sampling(rng),
            logits_processors=processors,
            adapter=index % num_adapters,
            num_prompt_logprobs=2 if index in (1, 3) else None,
        )
        requests.append(request)
    return requests


def serve(core, requests, arrivals):
    """Return each request's tokens, and its prompt's scores. `arrivals` has the step at which each comes."""
    tokens = defaultdict(list)
    scores = {}
    waiting = list(zip(arrivals, requests, strict=True))
    for step in count():
        while waiting and waiting[0][0] <= step:
            _, request = waiting.pop(0)
            core.scheduler.add(request)
        if not (waiting or core.scheduler.has_work):
            return tokens, scores
        output = core.step()
        assert not output.failures
        for token in output.tokens:
            tokens[token.request_id].append(token)
        for prompt in output.prompts:
            scores[prompt.request_id] = prompt.logprobs


def _alone(harness, requests):
    """Serve each request on an engine of its own, with its prompt in one chunk."""
    tokens = {}
    scores = {}
    for request in requests:
        core = harness.new_core(64, overlaps=False, prefix_caching=False)
        own_tokens, own_scores = serve(core, [request], arrivals=[0])
        tokens |= own_tokens
        scores |= own_scores
    return tokens, scores


def _counting_steps(runner, events):
    """Count the kinds of steps that `runner` is given from now on."""
    launch = runner.launch

    def counted_launch(step):
        lengths = {end - start for _, start, end in step.scheduled.chunks}
        events["mixed steps"] += 1 in lengths and max(lengths) > 8
        result = launch(step)
        for req_index, _, end in step.scheduled.chunks:
            events["split prompts"] += int(end < runner.request_table.num_prompt_tokens[req_index])
        return result

    runner.launch = counted_launch


def _counting_replays(record, events):
    def counted_record(step, max_rows):
        replay = record(step, max_rows)

        def counted_replay(num_rows):
            events["replays"] += 1
            replay(num_rows)

        return counted_replay

    return counted_record


def _tight_pool(limits, requests, num_fitting):
    """Count the blocks in which the prompts of `num_fitting` requests fit, but not all their output."""
    needs = []
    for request in requests:
        prompt = request.prompt
        longest_span = max((end - start for start, end in prompt.bidirectional_spans), default=0)
        length = len(prompt.token_ids) + _MAX_OUTPUT
        text_blocks = limits.num_text_blocks(length, limits.token_budget + longest_span)
        needs.append(text_blocks + limits.num_cross_blocks(prompt))
    output_blocks = limits.num_text_blocks(_MAX_OUTPUT, limits.token_budget)
    return max(max(needs) + 1, num_fitting * min(needs) - output_blocks)


def _crowded_core(harness, requests, rng, events, is_tight):
    """Make a core with random limits. A tight one has small chunks and few blocks, and no replays."""
    block_size = rng.choice([4, 16])
    budget = rng.choice([5, 13, 29] if is_tight else [64, 200, 512])
    core = harness.new_core(4096 // block_size, block_size, _MAX_REQUESTS, budget, overlaps=False)
    limits = core.scheduler.limits
    if is_tight:
        num_blocks = _tight_pool(limits, requests, num_fitting=rng.randint(1, 2))
        return harness.new_core(num_blocks, block_size, _MAX_REQUESTS, budget, overlaps=False, is_exact=True)
    core.runner = ModelRunner(
        harness.model,
        limits.num_blocks,
        block_size,
        _MAX_REQUESTS,
        CONTEXT_LENGTH,
        harness.adapters,
        max_speculative_rows=_MAX_SPECULATIVE_ROWS,
    )
    core.runner.pool.cells.fill_(torch.nan)
    core.runner.capture_graphs(_counting_replays(harness.model.ops.record, events))
    return core


def check_same_bits(harness, cases, seed):
    """Run trials until each of EVENTS has happened, and at least two. Return how often each did."""
    assert harness.model.is_batch_invariant
    rng = random.Random(seed)
    requests = random_requests(harness, cases, rng)
    expected_tokens, expected_scores = _alone(harness, requests)
    assert any(expected_scores.values())
    events = Counter()
    for trial in range(12):
        core = _crowded_core(harness, requests, rng, events, is_tight=trial % 2)
        _counting_steps(core.runner, events)
        cost = StepCost({1: 1, 64: 1}, min(_MAX_SPECULATIVE_ROWS, core.scheduler.limits.token_budget))
        proposers = [Scripted(expected_tokens, rng)]
        can_roll_back = core.runner.can_roll_back
        core.speculator = Speculator(
            rng.randint(2, 5), cost, proposers, None, 10**6, can_roll_back=can_roll_back
        )
        order = rng.sample(requests, len(requests))
        arrivals = sorted(rng.randrange(10) for _ in order)
        tokens, scores = serve(core, order, arrivals)
        # Python's floats hold float32 exactly, so this compares every bit of the logprobs.
        for request in requests:
            assert scores[request.id] == expected_scores[request.id], (trial, request.id)
            assert tokens[request.id] == expected_tokens[request.id], (trial, request.id)
        counts = core.scheduler.counts
        events["cache hits"] += counts.num_cached_tokens
        events["preemptions"] += counts.num_preemptions
        events["accepted"] += counts.num_accepted_tokens
        events["rejected"] += counts.num_draft_tokens - counts.num_accepted_tokens
        if trial and all(events[name] for name in EVENTS):
            return events
    raise AssertionError(f"some events never happened: {events}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(CASES | MIXER_CASES))
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--march")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.march:
        compiler._COMMAND += (f"-march={arguments.march}",)
    for name in arguments.names:
        cases = [case for case in (CASES | MIXER_CASES)[name] if case.images or case.audio]
        with tempfile.TemporaryDirectory() as folder:
            save_checkpoint(name, Path(folder))
            for precision in arguments.precisions:
                harness = Harness(folder, **PRECISIONS[precision])
                if not harness.model.is_batch_invariant:
                    print(f"{name}: not promised", flush=True)
                    break
                try:
                    check_same_bits(harness, cases, arguments.seed)
                except AssertionError as error:
                    print(f"{name}, {precision}: FAILED {error}", flush=True)
                else:
                    print(f"{name}, {precision}: the same bits", flush=True)


if __name__ == "__main__":
    main()
