"""Tries the models of transformers, tiny and random, and lists them in docs/model-types.md.

Run it from the repository's root: python -m tests.support.sweep [--only text|media] [MODEL_TYPE ...]
"""

import argparse
import logging
import random
import re
import sys
import tempfile
import textwrap
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from despina import LoadError
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.models.registry import load_family
from despina.engine.request import Prompt
from despina.engine.startup.engine_core import load_engine_core
from tests.support.harness import SMALL, run_prompts
from tests.support.media import ROOT
from tests.support.sweep_media import (
    EXACT,
    NOT_SHRUNK,
    REFUSED,
    UNFORESEEN,
    WRONG,
    refusal_by_plan,
    try_media_model,
)
from tests.support.sweep_media_models import MEDIA_TYPES
from tests.support.sweep_models import MODEL_TYPES, save_tiny_model

NUM_TOKENS, TOLERANCE = 6, 1e-3
_START = "<!-- The sweep writes the {} models from here. -->\n"
_END = "<!-- The sweep writes the {} models up to here. -->"


def own_logprobs(model, token_ids):
    with torch.no_grad():
        return model(input_ids=torch.tensor([token_ids]), use_cache=False).logits[0].log_softmax(-1)


def compare(model, core):
    """Run prompts together in chunks, and again from the prefix cache. Raise unless they match `model`."""
    rng = random.Random(0)
    shared = rng.choices(range(20, 300), k=41)
    prompts = [Prompt(shared[:length] + rng.choices(range(20, 300), k=3)) for length in (41, 22, 1)]
    for _ in range(2):
        for prompt, output in zip(prompts, run_prompts(core, prompts, NUM_TOKENS), strict=True):
            expected = own_logprobs(model, prompt.token_ids + output.token_ids[:-1])[-NUM_TOKENS:]
            for token_id, ours, theirs in zip(output.token_ids, output.logprobs, expected, strict=True):
                assert theirs[token_id] > theirs.max() - TOLERANCE, "another token"
                assert all(abs(theirs[id_] - value) < TOLERANCE for id_, value in ours.items()), (
                    "other logprobs"
                )
    assert core.scheduler.counts.num_cached_tokens > 0, "no cached prefix"


def try_model(model_type, folder, **changes):
    """Return the outcome, and its cause."""
    try:
        save_tiny_model(model_type, folder, **changes)
        model_class = getattr(hf, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])
        model = model_class.from_pretrained(folder, attn_implementation="eager")
        assert own_logprobs(model, list(range(20, 70))).isfinite().any(dim=-1).all()
    except Exception as error:
        return NOT_SHRUNK, repr(error)
    options = {"model_impl": "transformers", "block_size": 2, "max_num_batched_tokens": 13, "max_num_seqs": 4}
    if model_type.startswith("qwen4"):  # its indexer scores four tokens together
        options["block_size"] = 4
    options["limit_mm_per_prompt"] = {"image": 0, "audio": 0}  # these checkpoints have no processor
    settings = parse_settings({"model": str(folder), **SMALL, **options})
    try:
        core = load_engine_core(load_family(Checkpoint.open(settings)), settings, "auto")
    except LoadError as error:
        return REFUSED, str(error).rpartition("in transformers' code: ")[2].replace(str(folder), "it")
    try:
        compare(model, core)
    except Exception as error:
        return WRONG, repr(error)
    return EXACT, ""


def try_and_plan_model(model_type, folder):
    """Return as `try_model` does, but a model is wrong too if it loads and `despina plan` refuses it."""
    outcome, cause = try_model(model_type, folder)
    planned = refusal_by_plan(folder) if outcome != NOT_SHRUNK else None
    if outcome == EXACT and planned:
        return WRONG, f"it loads, but `despina plan` refuses it: {planned}"
    if outcome == REFUSED and planned != cause:
        cause = f"{cause} {UNFORESEEN}"
    return outcome, cause


def _try_in_scratch(try_one, model_type):
    torch.set_num_threads(1)
    logging.disable()
    hf.logging.disable_progress_bar()
    start = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        try:
            outcome, cause = try_one(model_type, Path(folder))
        except Exception as error:
            outcome, cause = WRONG, f"at load, {error!r}"
    seconds = time.process_time() - start
    print(f"{model_type:28} {seconds:3.0f} s {outcome:10} {' '.join(cause.split()):.200}", flush=True)
    return outcome, cause


def listing(results):
    by_cause = defaultdict(list)
    for model_type, (outcome, cause) in results.items():
        is_unforeseen = cause.endswith(UNFORESEEN)
        cause = cause.removesuffix(f" {UNFORESEEN}")
        cause = re.sub(r"^it is not supported: ", "", cause)
        cause = re.sub(r"^the architecture of it .*", "it does not generate text token by token", cause)
        cause = re.sub(r" of the type .*", " of a type that we lack", cause)
        cause = re.sub(r"; (for full attention|to serve only text).*", "", cause)
        cause = re.sub(r"^(in a short run).*", "its logits differ in the short run", cause)
        cause = "its code fails in the proof" if re.match(r"\w+Error", cause) else cause
        name = f"{model_type}†" if is_unforeseen else model_type
        by_cause[{EXACT: "", NOT_SHRUNK: "~"}.get(outcome, cause)].append(name)
    titles = {
        "": f"Exact in transformers {hf.__version__}",
        "~": "Not tried, since the sweep cannot shrink them",
    }
    lines = (
        f"- **{titles.get(cause, f'Refused, since {cause}')}** ({len(types)}): {', '.join(types)}."
        for cause, types in sorted(by_cause.items())
    )
    return "".join(
        textwrap.fill(line, 130, subsequent_indent="  ", break_on_hyphens=False) + "\n" for line in lines
    )


def _sweep(try_one, model_types, num_jobs):
    with ProcessPoolExecutor(num_jobs) as pool:
        results = list(pool.map(partial(_try_in_scratch, try_one), model_types))
    outcomes = [outcome for outcome, _ in results]
    print({outcome: outcomes.count(outcome) for outcome in (EXACT, REFUSED, NOT_SHRUNK, WRONG)})
    if WRONG in outcomes:
        sys.exit(1)
    return dict(zip(model_types, results, strict=True))


def _write_list(kind, results):
    page = ROOT / "docs/model-types.md"
    before, start, rest = page.read_text().partition(_START.format(kind))
    after = rest[rest.index(_END.format(kind)) :]
    page.write_text(before + start + listing(results) + after)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="try only these, and leave the page as it is")
    parser.add_argument("--only", choices=["text", "media"])
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--model-impl", default="auto", help="for the media models")
    parser.add_argument("--tracebacks", action="store_true", help="of the media models' errors")
    arguments = parser.parse_args()
    unknown = set(arguments.model_types) - {*MODEL_TYPES, *MEDIA_TYPES}
    if unknown:
        parser.error(f"unknown model types: {', '.join(sorted(unknown))}")
    try_media = partial(try_media_model, model_impl=arguments.model_impl, shows_errors=arguments.tracebacks)
    for kind, try_one, all_types in (
        ("text", try_and_plan_model, MODEL_TYPES),
        ("media", try_media, MEDIA_TYPES),
    ):
        model_types = [name for name in arguments.model_types or all_types if name in all_types]
        if not model_types or arguments.only not in (None, kind):
            continue
        results = _sweep(try_one, model_types, arguments.jobs)
        if not arguments.model_types:
            _write_list(kind, results)


if __name__ == "__main__":
    main()
