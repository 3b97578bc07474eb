"""The workload and the arithmetic, with no server."""

import asyncio
import io
import wave

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer

from despina.bench.load import Run, Trace, run_load
from despina.bench.report import summarise
from despina.bench.workload import Workload
from tests.support.real_models import SMOLLM2


def test_a_seed_fixes_the_work_and_lengths_cover_their_ranges():
    jobs = Workload((3, 5), (7, 8), seed=1).jobs(100)
    assert jobs == Workload((3, 5), (7, 8), seed=1).jobs(100) != Workload((3, 5), (7, 8), seed=2).jobs(100)
    assert {len(job.text.split()) for job in jobs} == {3, 4, 5}
    assert {job.max_tokens for job in jobs} == {7, 8}


def test_a_word_is_a_token():
    (job,) = Workload((2000, 2000)).jobs(1)
    assert len(Tokenizer.from_pretrained(SMOLLM2).encode(job.text)) == 2000


@pytest.mark.parametrize("media", ["image", "audio"])
def test_media_are_new_unless_the_same_is_asked_for(media):
    new, same = (
        Workload(media=media, same_media=flag, image_size=(40, 30), audio_seconds=0.5).jobs(3)
        for flag in (False, True)
    )
    assert len({job.file for job in new}) == len({job.text for job in same}) == 3
    assert len({job.file for job in same}) == 1
    file = io.BytesIO(new[0].file)
    assert Image.open(file).size == (40, 30) if media == "image" else wave.open(file).getnframes() == 8000  # noqa: SIM115


def test_tokens_are_counted_and_not_responses():
    traces = [Trace(10, [11, 11.1, 11.9], [2, 1, 4], 5), Trace(10, [10.5], [9], 5, "broke")]
    summary = summarise(Run(traces, start=10, seconds=2, client_cpu_seconds=0))
    assert (summary["output_tokens"], summary["tokens_per_second"]) == (7, 3.5)
    assert (summary["failed"], summary["errors"]) == (1, {"broke": 1})
    assert summary["first_token_ms"]["p50"] == pytest.approx(1000)
    assert summary["inter_token_ms"] == pytest.approx(dict(mean=180, p50=200, p90=200, p99=200, max=200))  # noqa: C408
    assert summary["inter_response_ms"]["max"] == pytest.approx(800)


class Sleeper:
    def __init__(self, seconds):
        self.seconds, self.running, self.peak, self.jobs = seconds, 0, 0, []

    async def open(self): ...

    async def close(self): ...

    async def stream(self, job, trace):
        self.jobs.append(job)
        self.running += 1
        self.peak = max(self.peak, self.running)
        await asyncio.sleep(self.seconds)
        self.running -= 1
        trace.add(job.max_tokens)


def test_concurrency_is_reached_and_kept_and_the_warm_up_is_left_out():
    client, jobs = Sleeper(0.001), Workload().jobs(12)
    run = run_load(client, jobs, concurrency=3, warm_up=2)
    assert (client.peak, client.jobs) == (3, jobs)
    assert [trace.counts for trace in run.traces] == [[job.max_tokens] for job in jobs[2:]]


def test_a_rate_does_not_wait_for_answers_and_late_ones_fail():
    client = Sleeper(60)
    run = run_load(client, Workload().jobs(100), rate=200, timeout=0.1)
    assert 0.35 < np.ptp([trace.start for trace in run.traces]) < 5  # one at a time would take 10 s
    assert summarise(run)["errors"] == {"the answer took over 0.1 s": 100}
