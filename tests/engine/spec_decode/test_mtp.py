"""MTP layers under their published names, against transformers' MtpModel."""

import json
import os
import random
import shutil
import subprocess
import sys

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from despina.engine.ops.interface import MAX_SHORT_CHUNK
from despina.engine.request import Prompt, Request, Sampling
from despina.engine.scheduler.output import DRAFTED
from despina.engine.spec_decode.step_cost import StepCost
from despina.engine.startup.draft_loading import DRAFT_TOKEN_BUDGET
from despina.errors import LoadError
from tests.support.adapters import adapted_oracle
from tests.support.media import ROOT
from tests.support.mtp import with_mtp
from tests.support.speculation import Scripted, assert_same, load_core, run

pytestmark = pytest.mark.device
MTP = {"method": "mtp", "num_speculative_tokens": 3}
NAMES = ["deepseek_v3", "glm4_moe", "qwen3_next", "qwen3_5", "qwen3_5_moe"]


def with_stacked_experts(source, folder):
    """Of Qwen3.5's two ways to store the MTP layer's experts, transformers reads only this one."""
    weights, start = (
        load_file(shutil.copytree(source, folder) / "model.safetensors"),
        "mtp.layers.0.mlp.experts.",
    )
    count = sum(name.startswith(start) for name in weights) // 3
    gate, up, down = (
        torch.stack([weights.pop(f"{start}{at}.{part}_proj.weight") for at in range(count)])
        for part in ("gate", "up", "down")
    )
    weights |= {f"{start}gate_up_proj": torch.cat([gate, up], dim=1), f"{start}down_proj": down}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@torch.no_grad()
def oracle_drafts(folder, token_ids, count):
    """Draft `count` tokens after `token_ids` with transformers' layer, with no cache."""
    from transformers.modeling_layers import MtpModel

    has_tower = "vision_config" in json.loads((folder / "config.json").read_text())
    model = (hf.AutoModelForImageTextToText if has_tower else hf.AutoModelForCausalLM).from_pretrained(folder)
    text = model.config.get_text_config()
    if text.model_type.startswith("qwen"):  # whose configs do not announce the layer
        text.num_mtp_layers, text.mtp_layer_types = 1, ["full_attention"]
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\.", rf"model\.layers\.{text.num_hidden_layers}\."]
    mtp, tokens = MtpModel.from_pretrained(model), list(token_ids)
    hidden = model.get_decoder()(input_ids=torch.tensor([tokens[:-1]])).last_hidden_state
    for _ in range(count):
        positions = torch.arange(1, len(tokens))[None]
        positions = positions.expand(4, 1, -1) if has_tower else positions
        last = mtp.forward_layer(0, hidden, positions, None, input_ids=torch.tensor([tokens[1:]]))[:, -1:]
        tokens.append(int(model.lm_head(last).argmax()))
        hidden = torch.cat([hidden, last], dim=1)
    return tokens[len(token_ids) :]


def note_drafts(core):
    drafter, notes = core.speculator.drafter, []
    draft = drafter.draft

    def noting(wanted):
        drafted = draft(wanted)
        notes.extend((one.request_id, list(one.token_ids), ids) for one, ids in drafted.items())
        return drafted

    note_ahead = core.speculator.note_drafts

    def noting_ahead(scheduled, proposals, running):
        for req_index, sequence in running.items():
            if DRAFTED in scheduled.proposals.get(req_index, ()):
                notes.append((sequence.request_id, list(sequence.token_ids), proposals[req_index]))
        note_ahead(scheduled, proposals, running)

    drafter.draft, core.speculator.note_drafts = noting, noting_ahead
    return notes


@pytest.mark.parametrize("name", NAMES)
def test_drafts_are_those_of_the_published_layer(name, tiny, tmp_path):
    folder, rng = with_mtp(tiny(name), tmp_path / "model"), random.Random(0)
    core = load_core(folder, MTP, max_num_batched_tokens=64, block_size=4, num_gpu_blocks_override=1024)
    prompts, notes = [rng.choices(range(250), k=length) for length in (150, 9)], note_drafts(core)
    run(core, [Request(at, Prompt(prompt), 7) for at, prompt in enumerate(prompts)])
    core.overlaps = True
    run(core, [Request(2, Prompt([*prompts[0], 5]), 6)])  # from both prefix caches
    assert core.scheduler.counts.num_cached_tokens > 0
    folder = with_stacked_experts(folder, tmp_path / "stacked") if name == "qwen3_5_moe" else folder
    for request_id in range(3):
        own = [note for note in notes if note[0] == request_id]
        for _, token_ids, drafted in (own[0], own[-1]):
            assert drafted == oracle_drafts(folder, token_ids, len(drafted))
    assert max(len(drafted) for *_, drafted in notes) == 3


def test_each_request_keeps_its_hidden_states_when_a_long_chunk_moves_behind_a_short_one(
    tiny, tmp_path, monkeypatch
):
    """The second step has the long rest of one prompt, and then a short prompt."""
    monkeypatch.setitem(DRAFT_TOKEN_BUDGET, "cpu", DRAFT_TOKEN_BUDGET["cuda"])
    folder, rng = with_mtp(tiny("deepseek_v3"), tmp_path), random.Random(0)
    budget = MAX_SHORT_CHUNK + 64
    core = load_core(
        folder, MTP, max_num_batched_tokens=budget, hf_overrides={"max_position_embeddings": 2048}
    )
    notes = note_drafts(core)
    lengths = (budget + MAX_SHORT_CHUNK + 8, 40)
    run(core, [Request(at, Prompt(rng.choices(range(250), k=size)), 6) for at, size in enumerate(lengths)])
    for request_id in range(2):
        _, token_ids, drafted = next(note for note in notes if note[0] == request_id)
        assert drafted == oracle_drafts(folder, token_ids, len(drafted))


@pytest.mark.parametrize("name", ["glm4_moe", "qwen3_5"])
def test_drafts_after_proposals_in_flight_are_those_of_an_engine_that_waits(
    name, tiny, tmp_path, monkeypatch
):
    """Random weights make each draft depend on the hidden states. A script gives the accepted proposals."""
    monkeypatch.setattr(
        "despina.engine.spec_decode.acceptance._PRIOR_TRIALS", 10**6
    )  # never give up drafting
    folder, rng = with_mtp(tiny(name), tmp_path), random.Random(0)
    requests = [Request(at, Prompt(rng.choices(range(250), k=9)), 90) for at in range(3)]

    def drafts_of(overlaps, proposers):
        core = load_core(folder, MTP, block_size=4)
        core.overlaps, core.speculator._proposers = overlaps, proposers
        notes = note_drafts(core)
        answers = run(core, requests)
        return {tuple(token_ids): drafted for _, token_ids, drafted in notes}, answers, core.scheduler.counts

    waited, expected, _ = drafts_of(False, [])
    ahead, _, counts = drafts_of(True, [Scripted(expected, rng)])
    compared = ahead.keys() & waited.keys()
    assert len(compared) > 30 and counts.num_accepted_tokens > 20
    for token_ids in compared:
        length = min(len(ahead[token_ids]), len(waited[token_ids]))
        assert ahead[token_ids][:length] == waited[token_ids][:length]


@pytest.mark.filterwarnings("ignore:::peft")
def test_the_layer_shares_embeddings_and_a_head_that_an_adapter_changes(tiny, tmp_path):
    folder = with_mtp(tiny("glm4_moe"), tmp_path / "model", copies_tokens=True)
    config = {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}
    adapted = adapted_oracle(folder, tmp_path / "own", 0, **config)
    core = load_core(folder, MTP, {"own": tmp_path / "own"}, enable_lora=True)
    core.overlaps, token_ids = True, list(range(5, 14))
    answers = run(core, [Request(at, Prompt(token_ids), 12, adapter=at) for at in range(2)])
    expected = adapted.model.generate(torch.tensor([token_ids]), max_new_tokens=12, eos_token_id=None)
    assert [token.token_id for token in answers[1]] == expected[0, len(token_ids) :].tolist()
    assert core.scheduler.counts.num_draft_tokens > 0


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_5"])
def test_a_layer_that_predicts_well_is_accepted(name, tiny, tmp_path):
    folder, rng = with_mtp(tiny(name), tmp_path, copies_tokens=True), random.Random(0)
    core = load_core(folder, MTP, max_num_batched_tokens=48, block_size=4, num_gpu_blocks_override=1024)
    samplings = [
        Sampling(num_logprobs=1),
        Sampling(1.0, seed=3),
        Sampling(0.6, seed=4, repetition_penalty=1.5),
    ]
    requests = [
        Request(at, Prompt(rng.choices(range(250), k=60)), 45, one) for at, one in enumerate(samplings)
    ]
    speculator, core.speculator = core.speculator, None
    expected = run(core, requests)
    # The target now has the prompts cached, and the MTP layer does not.
    core.speculator, counts = speculator, core.scheduler.counts
    for core.overlaps in (False, True):
        for id_, answer in run(core, requests).items():
            assert_same(answer, expected[id_])
    assert counts.num_accepted_tokens > 0.8 * counts.num_draft_tokens > 100


def test_a_restart_inside_the_output_keeps_the_targets_noise(tiny, tmp_path):
    core = load_core(with_mtp(tiny("glm4_moe"), tmp_path, copies_tokens=True), MTP)
    core.scheduler.add(Request(0, Prompt([5, 6, 7]), 120, Sampling(1.0, seed=1)))
    for _ in range(3):
        core.step()
    core.speculator.drafter.free(*core.scheduler.running)
    run(core, [])
    assert core.scheduler.counts.num_accepted_tokens > 0.8 * core.scheduler.counts.num_draft_tokens > 50


def test_a_full_batch_runs_the_layer_in_few_steps(tiny, tmp_path):
    core = load_core(with_mtp(tiny("glm4_moe"), tmp_path, copies_tokens=True), MTP)
    core.speculator.cost, runner = StepCost({1: 1, 64: 64}, 64), core.speculator.drafter.runner
    launch, launches = runner.launch, []
    runner.launch = lambda step: launches.append(step) or launch(step)
    run(core, [Request(at, Prompt([5] * (1 + 4 * at)), 70) for at in range(8)])
    assert core.scheduler.counts.num_drafts == 0 and 2 <= len(launches) <= 3


ON_TWO_RANKS = """
import json, os, sys
from dataclasses import replace
from despina.engine.request import Prompt, Request, Sampling
from tests.support.speculation import assert_same, load_core, run

core = load_core(sys.argv[1], json.loads(sys.argv[2]), tensor_parallel_size=2)
requests = [Request(at, Prompt([5, 6, at]), 30, Sampling(at / 2, seed=at)) for at in range(3)]
speculator, core.speculator, counts = core.speculator, None, core.scheduler.counts
expected = run(core, [replace(request, cache_salt=b"own") for request in requests])
core.speculator = speculator
for core.overlaps in (False, True):
    counts.num_accepted_tokens = 0
    for id_, answer in run(core, requests).items():
        assert_same(answer, expected[id_])
    assert counts.num_accepted_tokens > 30
os._exit(0)
"""


@pytest.mark.parametrize("method", ["mtp", "draft_model"])
def test_rank_0_drafts_for_two_ranks(method, tiny, tmp_path):
    folder = with_mtp(tiny("glm4_moe"), tmp_path, copies_tokens=True)
    config = json.dumps({"method": method, "model": str(folder)})
    on_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": "", "DESPINA_OPS": "auto"}
    subprocess.run(
        [sys.executable, "-c", ON_TWO_RANKS, folder, config], cwd=ROOT, env=on_cpu, check=True, timeout=300
    )


@pytest.mark.parametrize(
    ("name", "cause"),
    [("glm4_moe", "has no MTP layer"), ("llama", "not supported for a model of the type llama")],
)
def test_a_checkpoint_without_the_layer_is_refused(name, cause, tiny):
    with pytest.raises(LoadError, match=cause):
        load_core(tiny(name), MTP)
