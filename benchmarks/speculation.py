"""What speculative decoding gains and costs on the CPU, against the same engine without it.

python -m benchmarks.speculation
"""

import argparse
import itertools
import random
import statistics
import time
from pydoc_data.topics import topics

from transformers import AutoTokenizer

from benchmarks import peers_install
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.executor.core import EngineCore
from despina.engine.models.registry import load_family
from despina.engine.request import Prompt, Request, Sampling
from despina.engine.startup.engine_core import load_engine_core

_TEXT = " ".join(topics["objects"].split()[5:135])
EDITS = [f'Copy this text, but replace the word "object" by "item". Give only the new text.\n\n{_TEXT}']
FREE = [
    "Write a short story about a lighthouse keeper.",
    "Explain to a child why the sky is blue, and why sunsets are red.",
    "What should I consider when I choose a first bicycle?",
]
_LONG_TEXT = " ".join(topics["specialnames"].split()[:1400])
AFTER_LONG = [f"{_LONG_TEXT}\n\nIn your own words, write an essay on why special methods matter."]
_THINGS = ("rivers", "bread", "chess", "volcanoes", "trains", "bees", "glass", "maps")
MANY = [
    f"Tell me about the {side} of {thing}."
    for side in ("history", "science", "future", "dangers")
    for thing in _THINGS
]
_WORDS = sorted(set(topics["types"].split()))
RANDOM = [" ".join(random.Random(seed).choices(_WORDS, k=24)) for seed in range(32)]
# The prompts, how many run at once, and the tokens of each answer.
WORK = {
    "repeating with edits": (EDITS, 1, 128),
    "free writing": (FREE, 1, 48),
    "32 streams": (MANY, 32, 24),
    "32 streams of random words": (RANDOM, 32, 24),
    "free writing after a long prompt": (AFTER_LONG, 1, 64),
}
_ids = itertools.count()


def decode_rate(
    core: EngineCore, prompts: list[list[int]], at_once: int, count: int, sampling: Sampling
) -> float:
    """Return the tokens a second from when all the open requests have their first, to their end."""
    num_tokens, seconds = 0, 0.0
    for first in range(0, len(prompts), at_once):
        for token_ids in prompts[first : first + at_once]:
            # A salt, so that a draft reads each prompt anew.
            id_, has_draft = next(_ids), bool(core.speculator and core.speculator.drafter)
            core.scheduler.add(
                Request(id_, Prompt(token_ids), count, sampling, cache_salt=b"%d" % id_ * has_draft)
            )
        started = set()
        while len(started) < at_once:
            started |= {token.request_id for token in core.step().tokens}
        start = time.perf_counter()
        while core.scheduler.has_work:
            num_tokens += len(core.step().rows)
        seconds += time.perf_counter() - start
    return num_tokens / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--methods", nargs="+", choices=["default", "ngram", "draft"], default=["default", "draft"]
    )
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--quantization")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    model, sampling = peers_install.checkpoint(arguments.model), Sampling(arguments.temperature)
    tokenizer = AutoTokenizer.from_pretrained(model)
    for method in arguments.methods:
        config = {}
        if method == "ngram":
            config = {"method": "ngram", "num_speculative_tokens": 5}
        if method == "draft":
            config = {"model": peers_install.checkpoint(arguments.draft), "num_speculative_tokens": 4}
        values = {"model": model, "max_model_len": 4096, "quantization": arguments.quantization}
        settings = parse_settings(values | {"speculative_config": config})
        core = load_engine_core(load_family(Checkpoint.open(settings)), settings, "cpu")
        speculator, counts = core.speculator, core.scheduler.counts
        for name in arguments.work:
            texts, *sizes = WORK[name]
            if method == "draft" and texts in (EDITS, AFTER_LONG):
                continue
            chats = [[{"role": "user", "content": text}] for text in texts]
            prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
            rates, counts.num_draft_tokens, counts.num_accepted_tokens = [], 0, 0
            for core.speculator in (None, speculator) * arguments.rounds:  # in turn, since machines drift
                rates.append(decode_rate(core, prompts, *sizes, sampling))
            ratios = sorted(on / off for off, on in zip(rates[::2], rates[1::2], strict=True))
            print(
                f"{method}, {name}: {statistics.median(ratios):.2f} ({ratios[0]:.2f}-{ratios[-1]:.2f}) times "
                f"{statistics.median(rates[::2]):.1f} tokens/s; "
                f"{counts.num_accepted_tokens} of {counts.num_draft_tokens} proposed tokens accepted",
                flush=True,
            )
        del core, speculator


if __name__ == "__main__":
    main()
