"""Steps with proposals are in flight together, and gain as much as steps that wait for each other."""

import shutil
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file, save_file

from despina.engine.runner.transfer import Transfer
from despina.engine.scheduler.request import LogitsProcessors, Prompt, Request, Sampling, TokenFilter
from despina.engine.spec_decode.device_lookup import continuations
from tests.support.mtp import with_mtp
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


def add_noise(folder, suffix, scale):
    weights = load_file(folder / "model.safetensors")
    for name in sorted(weights):
        if name.endswith(suffix):
            weights[name] += scale * weights[name].std() * torch.randn_like(weights[name])
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("method", ["ngram", "draft_model", "mtp"])
def test_steps_with_proposals_overlap_and_as_many_are_accepted(method, tiny, tmp_path, monkeypatch):
    """With few tokens to choose from, the model repeats itself. Noise makes the drafts wrong at times."""
    folder = add_noise(
        with_mtp(tiny("glm4_moe"), tmp_path / "model", copies_tokens=True), "eh_proj.weight", 0.5
    )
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
        ("a-cXYZ.b-cQRS.a+c", "XYZ."),  # then the one that also agrees before its first difference
        ("-abXYZW-abQRST-ab", "QRST"),  # then the latest
        ("xyzababa", "baba"),  # a pattern goes on
    ],
)
def test_the_device_finds_what_followed_the_most_similar_place(text, expected):
    rejected = text[-3:] + "!!!!"  # past the end, where no match may be found
    texts = torch.tensor([list(f"###{text}{rejected}".encode())], device=DEVICE)
    ends = torch.tensor([3 + len(text)], device=DEVICE)
    assert bytes(continuations(texts, ends, 1, 3, 4)[0].tolist()).decode() == expected
