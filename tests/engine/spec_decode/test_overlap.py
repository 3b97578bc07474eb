"""Steps with proposals are in flight together, and gain as much as steps that wait for each other."""

import random
import shutil
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from despina.engine.request import LogitsProcessors, Prompt, Request, Sampling, TokenFilter
from despina.engine.runner.transfer import Transfer
from despina.engine.scheduler.output import NO_PROPOSAL
from despina.engine.scheduler.sequence import Sequence
from despina.engine.spec_decode.device_lookup import continuations
from despina.engine.spec_decode.lookup import NgramProposer
from tests.support.mtp import add_noise, with_mtp
from tests.support.shapes import DEVICE
from tests.support.speculation import assert_same, load_core, run

pytestmark = pytest.mark.device


class Timeline:
    """Notes, for each step of the target, whether the host waited for it before it queued the next."""

    def __init__(self, core, monkeypatch):
        self.steps, self.awaited_alone = [], set()
        forward, download = core.runner._forward, Transfer.download

        def noted_forward(scheduled, *arguments):
            hidden = forward(scheduled, *arguments)
            self.steps.append(scheduled)
            return hidden

        def noted_download(transfer, tensors):
            wait, num_queued = download(transfer, tensors), len(self.steps)

            def noted_wait():
                if len(self.steps) == num_queued:
                    self.awaited_alone.add(self.steps[-1].number)
                return wait()

            return noted_wait

        monkeypatch.setattr(core.runner, "_forward", noted_forward)
        monkeypatch.setattr(Transfer, "download", noted_download)

    def overlaps(self):
        """List, for each step with proposals that the next has too, whether they were in flight together."""
        return [
            first.number not in self.awaited_alone
            for first, second in pairwise(self.steps)
            if first.proposals and second.proposals and second.number == first.number + 1
        ]


@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("ngram", "glm4_moe"),
        ("mtp", "glm4_moe"),
        ("draft_model", "qwen3_next"),
    ],
)
def test_steps_with_proposals_overlap_and_as_many_are_accepted(method, name, tiny, tmp_path, monkeypatch):
    """With few tokens to choose from, the model repeats itself. Noise makes the drafts wrong at times."""
    folder = with_mtp(tiny(name), tmp_path / "model", copies_tokens=True)
    add_noise(folder, ("eh_proj.weight", "mtp.fc.weight"), 0.5)
    config = {"method": method, "num_speculative_tokens": 3}
    if method == "draft_model":
        config["model"] = str(add_noise(shutil.copytree(folder, tmp_path / "draft"), "lm_head.weight", 0.5))
    few = LogitsProcessors((TokenFilter(tuple(range(20, 40)), keep=True),) * 2)
    samplings = [Sampling(num_logprobs=2), Sampling(0.2, seed=1), Sampling(0.5, seed=2, presence_penalty=0.3)]
    requests = [
        Request(at, Prompt([5, 6, 20 + at]), 60, sampling, logits_processors=few)
        for at, sampling in enumerate(samplings)
    ]
    core = load_core(folder, None)
    expected = run(core, requests)
    accepted = {}
    for overlaps in (False, True):
        core = load_core(folder, config, block_size=4)
        core.overlaps = overlaps
        with monkeypatch.context() as patch:
            timeline = Timeline(core, patch)
            answers = run(core, requests)
        for id_, answer in expected.items():
            assert_same(answers[id_], answer)
        assert len(timeline.overlaps()) > 10 and set(timeline.overlaps()) == {overlaps}
        counts = core.scheduler.counts
        assert counts.num_accepted_tokens < counts.num_draft_tokens - 20
        accepted[overlaps] = counts.num_accepted_tokens
    assert accepted[True] > 0.95 * accepted[False] > 50


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("abcXYZ.bcQRS.abc", "XYZ."),  # the longest match wins
        ("a-cXYZ.b-cQRS.a+c", "XYZ."),  # then the one where most tokens agree
        ("-abXYZW-abQRST-ab", "QRST"),  # then the latest
        ("xyzababa", "baba"),  # a pattern goes on
    ],
)
def test_the_device_finds_what_followed_the_most_similar_place(text, expected):
    rejected = text[-3:] + "!!!!"  # past the end, where no match may be found
    texts = torch.tensor([list(f"###{text}{rejected}".encode())], device=DEVICE)
    ends = torch.tensor([3 + len(text)], device=DEVICE)
    assert bytes(continuations(texts, ends, 1, 3, 4)[0].tolist()).decode() == expected


@pytest.mark.parametrize(("min_size", "max_size"), [(1, 1), (2, 5), (4, 4), (40, 64)])
def test_the_device_finds_a_match_exactly_when_the_host_does(min_size, max_size):
    rng = random.Random(0)
    outcomes = set()
    for _ in range(60):
        start = rng.choices(range(6), k=rng.randint(1, 2 * max_size + 2))
        text = [*start, 7, *start[-rng.randint(1, len(start)) :], *rng.choice([[], [], [8]])]
        sequence = Sequence(Request(0, Prompt(text), 9), 16)
        on_host = NgramProposer(min_size, max_size).propose(sequence, 2)
        texts = torch.tensor([[-1] * max_size + text], device=DEVICE)
        ends = torch.tensor([texts.shape[1]], device=DEVICE)
        on_device = continuations(texts, ends, min_size, max_size, 2)[0].tolist()
        assert (on_device == [NO_PROPOSAL] * 2) == (on_host is None)
        outcomes.add(on_host is None)
    assert outcomes == {False, True}


@pytest.mark.parametrize("name", ["llama", "qwen3_next"])
def test_only_matches_of_the_least_size_are_checked_and_counted(name, tiny):
    """With four tokens to choose from, a shorter match is nearly always there, and would often be right."""
    config = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 3}
    core = load_core(tiny(name), config)
    core.overlaps = True
    few = LogitsProcessors((TokenFilter((20, 21, 22, 23), keep=True),) * 2)
    request = Request(0, Prompt([5, 6]), 70, Sampling(50.0, seed=1), logits_processors=few)
    reserved, checked = [], []
    confirm = core.scheduler.confirm_proposals

    def noting(scheduled, proposals):
        reserved.extend(scheduled.proposals.values())
        for req_index, sequence in core.scheduler.running.items():
            if req_index in proposals:
                checked.append((bytes(sequence.token_ids), proposals[req_index]))
        confirm(scheduled, proposals)

    core.scheduler.confirm_proposals = noting
    run(core, [request])

    assert len(reserved) - 10 > len(checked) > 10
    for text, proposed in checked:
        assert text[-3:] + bytes(proposed[:1]) in text
    assert core.scheduler.counts.num_drafts == len(checked)
    assert core.scheduler.counts.num_draft_tokens == sum(len(proposed) for _, proposed in checked)


def test_drafts_from_a_stop_token_on_are_not_counted(tiny):
    """The draft is the model, so each token that counts as proposed is accepted."""
    core = load_core(tiny("llama"), {"model": str(tiny("llama")), "num_speculative_tokens": 4})
    request = Request(0, Prompt([5, 6]), 30, Sampling(2.0, seed=1))
    answer = run(core, [request])[0]
    core.overlaps = True
    for token in answer[6:11]:
        run(core, [replace(request, stop_token_ids=frozenset([token.token_id]))])
    assert core.scheduler.counts.num_accepted_tokens == core.scheduler.counts.num_draft_tokens > 40
